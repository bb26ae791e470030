"""The manual's runbook, so that it is at hand where the manual is not."""

import re
from importlib.resources import files


def entries() -> dict[str, str]:
    """Each entry's Markdown, by the name that alerts give it."""
    text = (files("tillerman_service") / "runbook.md").read_text(encoding="utf-8")
    # A terminal cannot follow a link.
    text = re.sub(r"\[([^]]+)\]\(([\w-]+\.md)[^)]*\)", r"\1 (see docs/\2)", text)
    return {name: body.strip() for name, body in re.findall(r"(?ms)^### (\w+)\n(.*?)(?=^##|\Z)", text)}
