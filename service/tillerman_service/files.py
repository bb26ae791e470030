"""Files that are replaced whole."""

import os
from pathlib import Path

from pydantic import BaseModel

from tillerman_core.errors import UsageError


class Versioned(BaseModel):
    format_version: int = 1


def format_of(text: bytes, name: object, newest: int) -> int:
    """Return the format version of one of tillerman's JSON files. Raises `ValueError` if the file is damaged."""
    if (version := Versioned.model_validate_json(text).format_version) > newest:
        raise UsageError(f"{name} has format {version}, from a newer tillerman; upgrade")
    return version


def replace_durably(path: Path, text: str, mode: int = 0o644) -> None:
    """Replace a file atomically, so that a reader, even after a power loss, finds the old text or the new."""
    fresh = path.with_suffix(".new")
    fresh.unlink(missing_ok=True)
    with fresh.open("w") as file:
        # A command under sudo writes it, and the daemon reads it.
        os.fchmod(file.fileno(), mode)
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    fresh.replace(path)
