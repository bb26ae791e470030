"""The files through which the agent tells keepalived how fit this host is."""

from pathlib import Path

from tillerman_core.errors import TillermanError
from tillerman_core.fitness import Fitness

# keepalived adds the track file's number to this. The nearer a priority is to 255, the sooner it takes over.
BASE_PRIORITY = 240
_OFFSETS = {Fitness.FIT: 10, Fitness.NO_WRITER: -10, Fitness.UNCONFIRMED: -90, Fitness.DEAD: -190}
_HOLDER_BONUS = 2
_PREFERRED_BONUS = 4
# Puts the instance into FAULT, which hands the address over without waiting for an election.
_FAULT = -254
# What each of keepalived's two checks of a silent agent takes off.
SILENT_AGENT_PENALTY = 100
UNKNOWN_OFFSET = _OFFSETS[Fitness.UNCONFIRMED]


def offset(fitness: Fitness, *, holds: bool, preferred: bool) -> int:
    if fitness is Fitness.HANDING_OVER:
        return _FAULT
    return _OFFSETS[fitness] + (_PREFERRED_BONUS if preferred else _HOLDER_BONUS if holds else 0)


def track_path(run_dir: Path) -> Path:
    return run_dir / "track"


def alive_path(run_dir: Path) -> Path:
    return run_dir / "alive"


class TrackFile:
    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir

    def write(self, value: int) -> None:
        """Also shows that the agent lives, so it is called at least once a second."""
        path = track_path(self._run_dir)
        try:
            self._run_dir.mkdir(parents=True, exist_ok=True)
            if not path.exists() or path.read_text() != f"{value}\n":
                # Written in place, the file would be empty for a moment.
                fresh = path.with_suffix(".new")
                fresh.write_text(f"{value}\n")
                fresh.replace(path)
            alive_path(self._run_dir).touch()
        except OSError as error:
            raise TillermanError(f"cannot write {path}: {error.strerror}; check keepalived.run_dir") from None
