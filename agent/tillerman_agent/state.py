"""What the agent keeps on disk: the newest routes, and people's instructions for this host."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, ValidationError, model_validator

from tillerman_core.errors import TillermanError
from tillerman_core.observation import JournalRow
from tillerman_core.route import Route
from tillerman_service.files import Versioned, format_of, replace_durably


class KeptRoute(BaseModel):
    route: Route
    # The last writer that any route named.
    last_writer: str | None
    # The boot of this host in which a controller last confirmed the route.
    confirmed_in_boot: str
    followed: JournalRow | None = None


class AgentState(Versioned):
    routes: dict[str, KeptRoute] = {}
    # The `serial` of the controls that are in force.
    controls_applied: int = 0


# The commands that pause the agent themselves, and the reason that each shows.
Command = Literal["take-over", "hand-back"]
REASONS: dict[Command, str] = {"take-over": "for a take-over", "hand-back": "handed back to ProxySQL"}


class Instruction(BaseModel):
    by: str
    since: datetime
    reason: str = ""
    command: Command | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_before_commands_were_stored(cls, stored: object) -> object:
        commands = {reason: command for command, reason in REASONS.items()}
        return {"command": commands.get(str(stored.get("reason")))} | stored if isinstance(stored, dict) else stored

    def describe(self) -> str:
        return f"by {self.by} at {self.since:%Y-%m-%d %H:%M:%S} UTC" + (f" ({self.reason})" if self.reason else "")

    @property
    def ends_by_itself(self) -> bool:
        return self.command == "take-over" and datetime.now(UTC) - self.since < timedelta(seconds=30)


class Pin(Instruction):
    server: str


class Controls(Versioned):
    """Pauses, pins and the drain. They have their own file, which a command can write while the agent is down."""

    serial: int = 0
    paused: dict[str, Instruction] = {}
    pinned: dict[str, Pin] = {}
    drained: Instruction | None = None


Stored = TypeVar("Stored", bound=Versioned)


def this_boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class StateFile(Generic[Stored]):
    def __init__(self, path: Path, model: type[Stored], if_removed: str) -> None:
        self.path = path
        self._model = model
        self._format = model().format_version
        self._if_removed = if_removed

    def load(self) -> Stored:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not self.path.exists():
                return self._model()
            format_of(text := self.path.read_bytes(), self.path, self._format)
            return self._model.model_validate_json(text)
        except OSError as error:
            raise TillermanError(f"cannot read {self.path}: {error.strerror}; check state_dir") from None
        except ValidationError:
            raise TillermanError(f"{self.path} is damaged; remove it, and {self._if_removed}") from None

    def save(self, stored: Stored) -> None:
        stored.format_version = self._format
        try:
            replace_durably(self.path, stored.model_dump_json(indent=1))
        except OSError as error:
            raise TillermanError(f"cannot write {self.path}: {error.strerror}") from None

    def stamp(self) -> tuple[int, int] | None:
        """A value that changes with every save, and with the file's owner or mode. None if there is no file."""
        try:
            stat = self.path.stat()
        except OSError:
            return None
        return stat.st_ino, stat.st_ctime_ns

    @contextlib.contextmanager
    def editing(self) -> Iterator[Stored]:
        """Load the file, yield its contents and save them, under a lock that excludes editors in any process."""
        self.load()
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            stored = self.load()
            yield stored
            self.save(stored)
        finally:
            os.close(folder)


def state_file(folder: Path) -> StateFile[AgentState]:
    return StateFile(folder / "agent.json", AgentState, "a controller sends the route again")


def controls_file(folder: Path) -> StateFile[Controls]:
    return StateFile(folder / "controls.json", Controls, "give any pause, pin or drain again")
