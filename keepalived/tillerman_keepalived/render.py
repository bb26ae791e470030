"""keepalived's settings for one proxy host."""

import shlex
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from tillerman_core.errors import UsageError
from tillerman_core.settings.agent import AgentSettings
from tillerman_keepalived import track

INCLUDE_NAME = "tillerman.conf"
SCRIPT_NAME = "tillerman-check"


def render(settings: AgentSettings, folder: Path) -> dict[str, str]:
    """The files to put in `folder`, by name: an include file, and the script that it names."""
    if settings.keepalived is None:
        raise UsageError("the agent's settings have no [keepalived] table; add one")
    if set(str(folder)) & set("\"'$\\#!{}@*?[]\n"):
        raise UsageError(f"keepalived cannot quote the path {str(folder)!r}; choose a plainer one")
    templates = Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["shell"] = lambda value: shlex.quote(str(value))
    values = {"settings": settings, "keepalived": settings.keepalived, "track": track, "script": folder / SCRIPT_NAME}
    return {name: templates.get_template(f"{name}.j2").render(values) for name in (INCLUDE_NAME, SCRIPT_NAME)}


def write(settings: AgentSettings, folder: Path) -> None:
    files = render(settings, folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / SCRIPT_NAME).chmod(0o755)
