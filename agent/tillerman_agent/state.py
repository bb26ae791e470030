"""The newest route of each cluster, kept on disk."""

import os
from pathlib import Path

from pydantic import BaseModel, ValidationError

from tillerman_core.errors import TillermanError
from tillerman_core.route import Route

FORMAT_VERSION = 1


class _Versioned(BaseModel):
    format_version: int


class KeptRoute(BaseModel):
    route: Route
    # The last writer that any route named.
    last_writer: str | None
    # The boot of this host in which a controller last confirmed the route.
    confirmed_in_boot: str


class AgentState(_Versioned):
    format_version: int = FORMAT_VERSION
    routes: dict[str, KeptRoute] = {}


def this_boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class StateFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "agent.json"

    def load(self) -> AgentState:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if not self._path.exists():
                return AgentState()
            text = self._path.read_bytes()
            if (version := _Versioned.model_validate_json(text).format_version) > FORMAT_VERSION:
                raise TillermanError(f"{self._path} has format {version}, from a newer tillerman; upgrade")
            return AgentState.model_validate_json(text)
        except OSError as error:
            raise TillermanError(f"cannot read {self._path}: {error.strerror}; check state_dir") from None
        except ValidationError:
            raise TillermanError(
                f"{self._path} is damaged; remove it, and a controller sends the route again"
            ) from None

    def save(self, state: AgentState) -> None:
        fresh = self._path.with_suffix(".new")
        with fresh.open("w") as file:
            file.write(state.model_dump_json(indent=1))
            file.flush()
            os.fsync(file.fileno())
        fresh.replace(self._path)
