"""How long a server's disk takes for one sync, from InnoDB's counters."""

import statistics
from collections import deque

from tillerman_core.observation import DiskSyncs

_SAMPLES = 5


class SyncTime:
    """It takes only spans in which a commit ended, so a disk that hangs never looks like a slow one."""

    def __init__(self) -> None:
        self._last: tuple[DiskSyncs, float] | None = None
        self._samples = deque([0.0] * _SAMPLES, _SAMPLES)

    def note_commit(self, syncs: DiskSyncs, now: float) -> None:
        if self._last is not None:
            before, then = self._last
            if (begun := syncs.begun - before.begun) > 0:
                # Little's law: the time that each takes is the number under way, over their rate.
                self._samples.append((before.pending + syncs.pending) / 2 * (now - then) / begun)
        self._last = syncs, now

    @property
    def seconds(self) -> float:
        return statistics.median(self._samples)
