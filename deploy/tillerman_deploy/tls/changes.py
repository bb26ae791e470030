"""What a `tls` command is about to write."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from tillerman_core.errors import TillermanError
from tillerman_service.files import replace_durably


@dataclass
class Changes:
    # In the order in which they are written, so that no settings name a file that is not there yet.
    files: dict[Path, str] = field(default_factory=dict, repr=False)
    notes: list[str] = field(default_factory=list)
    # What a person has to do afterwards.
    steps: list[str] = field(default_factory=list)

    def put(self, path: Path, text: str) -> None:
        if not path.exists() or path.read_bytes() != text.encode():
            self.files[path] = text

    def write(self, owned_like: Path) -> None:
        """A file that is replaced keeps its owner and mode. Only its owner can read a new one that holds a key."""
        try:
            for path, text in self.files.items():
                _write(path.resolve(), text, owned_like.stat())
        except OSError as error:
            raise TillermanError(f"cannot write {error.filename}: {error.strerror}; run this as root") from None


def holds_a_key(text: str) -> bool:
    return "PRIVATE KEY-----" in text


def _write(path: Path, text: str, usual: os.stat_result) -> None:
    before = path.stat() if path.exists() else None
    # A daemon's account may own the settings, and has no use for the authority's key or a server's.
    is_for_the_daemon = path.parent.suffix == ".credentials" or not holds_a_key(text)
    if not path.parent.exists():
        path.parent.mkdir(0o700)
        if is_for_the_daemon:
            _give(path.parent, usual)
    replace_durably(path, text, before.st_mode & 0o777 if before else 0o600 if holds_a_key(text) else 0o644)
    if before or is_for_the_daemon:
        _give(path, before or usual)


def _give(path: Path, owner: os.stat_result) -> None:
    if os.geteuid() == 0:
        os.chown(path, owner.st_uid, owner.st_gid)
