"""Files that are replaced whole."""

import os
from pathlib import Path


def replace_durably(path: Path, text: str, mode: int = 0o644) -> None:
    """A reader, or a loss of power, finds either the old text or the new."""
    fresh = path.with_suffix(".new")
    fresh.unlink(missing_ok=True)
    with fresh.open("w") as file:
        # A command under sudo writes it, and the daemon reads it.
        os.fchmod(file.fileno(), mode)
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    fresh.replace(path)
