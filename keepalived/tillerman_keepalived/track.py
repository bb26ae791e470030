"""The files through which the agent tells keepalived how fit this host is."""

import os
from pathlib import Path

from tillerman_core.errors import TillermanError
from tillerman_core.fitness import Fitness

# keepalived adds the track file's number to this. The nearer a priority is to 255, the sooner it takes over.
BASE_PRIORITY = 240
_OFFSETS = {Fitness.FIT: 10, Fitness.DRAINED: 0, Fitness.NO_WRITER: -10, Fitness.UNCONFIRMED: -90, Fitness.DEAD: -190}
# Outbids a holder. It is dropped once the address is here, so that a file left by a dead host takes nothing back.
_CALLING_BONUS = 4
HOLDER_BONUS = 2
# Decides between two holders after a split, and against a holder whose agent has stopped.
_NEW_EPOCH_BONUS = 1
# Puts the instance into FAULT, which hands the address over without waiting for an election.
_FAULT = -254
# What each keepalived check subtracts: one when the agent is long silent, one when it is silent and the proxy dead.
SILENT_AGENT_PENALTY = 100
# In seconds. BRIEF_SILENCE is longer than the agent's pauses, and LONG_SILENCE than any restart of the agent.
BRIEF_SILENCE, LONG_SILENCE = 2, 30
FIT_OFFSET, UNKNOWN_OFFSET = _OFFSETS[Fitness.FIT], _OFFSETS[Fitness.UNCONFIRMED]


def offset(fitness: Fitness, *, holds: bool, calling: bool, new_epoch: bool) -> int:
    if fitness is Fitness.HANDING_OVER:
        return _FAULT
    if calling and not holds and fitness is Fitness.FIT:
        return _OFFSETS[fitness] + _CALLING_BONUS
    return _OFFSETS[fitness] + HOLDER_BONUS * holds + _NEW_EPOCH_BONUS * new_epoch


def track_path(run_dir: Path) -> Path:
    return run_dir / "track"


def alive_path(run_dir: Path) -> Path:
    return run_dir / "alive"


class TrackFile:
    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir

    def write(self, value: int) -> None:
        """Write the priority offset, and touch the file that shows the agent alive. Call at least once a second."""
        path = track_path(self._run_dir)
        try:
            self._run_dir.mkdir(parents=True, exist_ok=True)
            if not os.access(path, os.R_OK) or path.read_text() != f"{value}\n":
                # Written in place, the file would be empty for a moment.
                _replace(path, f"{value}\n")
            try:
                alive_path(self._run_dir).touch()
            except PermissionError:
                _replace(alive_path(self._run_dir), "")  # It was left by an agent that ran as root.
        except OSError as error:
            raise TillermanError(f"cannot write {path}: {error.strerror}; check keepalived.run_dir") from None


def _replace(path: Path, text: str) -> None:
    fresh = path.with_suffix(".new")
    fresh.write_text(text)
    fresh.replace(path)
