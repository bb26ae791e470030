"""When each server is polled next. A poll costs the server and the controller time, which a failover needs.

- In a calm cluster, a server is polled once in each `calm_interval`.
- For a while after a failure or a change, it is polled often.
- During a promotion, routine polls are postponed. The promotion asks for the polls that it needs.
- While another cluster of this controller may be losing its primary, a calm cluster skips a poll.
"""

from collections.abc import Iterable

from tillerman_controller.model.snapshot import Track
from tillerman_core.settings.controller import ClusterSettings
from tillerman_service.tasks import now

SHORTEST_INTERVAL = 0.02
# Pause longer after a slow poll: a large GTID set makes polls costly, and the server needs its time for a promotion.
_REST_PER_LOOK, _LONGEST_REST = 3, 0.1
_A_FAILOVER_LASTS = 0.6
# The usual time, in seconds, that a promotion takes to reach its commit point, and again from there to its end.
HALF_A_PROMOTION = 0.15


class FailureElsewhere:
    """Shared by all of a controller's clusters. Each notes here when one of its servers stops answering."""

    def __init__(self) -> None:
        self._until = 0.0

    def note(self) -> None:
        self._until = now() + _A_FAILOVER_LASTS

    def is_recent(self) -> bool:
        return now() < self._until


class Pace:
    def __init__(self, settings: ClusterSettings) -> None:
        self._settings = settings
        self._often_until = self._put_off_until = 0.0

    @property
    def is_quick(self) -> bool:
        return now() < self._often_until

    @property
    def put_off_for(self) -> float:
        return max(0.0, self._put_off_until - now())

    def quicken(self, seconds: float) -> None:
        self._often_until = max(self._often_until, now() + seconds)

    def put_off(self, seconds: float, tracks: Iterable[Track]) -> None:
        slowest = max(map(_shortest_pause, tracks), default=SHORTEST_INTERVAL)
        # Slow polls mean a slow promotion, so wait longer. The cap keeps answers close enough to prove a silence.
        longest = max(seconds, self._settings.failure_timeout / 3)
        self._put_off_until = now() + min(longest, seconds * slowest / SHORTEST_INTERVAL)

    def pause_after(self, track: Track) -> float:
        if track.failure and track.failure.kind == "denied":
            return self._settings.failure_timeout
        pause = _shortest_pause(track) if self.is_quick else self._settings.calm_interval
        # Poll again at the first moment at which the replica's answer can prove that the primary is silent.
        proof_at = track.quiet_since + self._settings.failure_timeout
        is_to_come = track.receiver is not None and (track.asked_at or 0.0) < proof_at
        return min(pause, max(0.0, proof_at - now()) + 0.001) if is_to_come else pause


def _shortest_pause(track: Track) -> float:
    took = track.last.answered_at - track.last.asked_at if track.last and track.failure is None else 0.0
    return max(SHORTEST_INTERVAL, min(_LONGEST_REST, _REST_PER_LOOK * took))
