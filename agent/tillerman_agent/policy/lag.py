"""How far behind each replica is. Times are the agent's monotonic clock."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from tillerman_core.observation import HeartbeatReading, ServerError
from tillerman_core.route import Route
from tillerman_core.topology import MemberState

GAPS_KEPT = 5


@dataclass(frozen=True)
class Sighting:
    """The latest reading of one server, kept when it stops answering."""

    reading: HeartbeatReading | None = None
    error: ServerError | None = None
    # When each pt-heartbeat row was last seen to change.
    advanced_at: dict[int, float] = field(default_factory=dict)
    read_at: float = 0.0
    # Since when commits have waited for an acknowledgement.
    waiting_since: float | None = None
    # The seconds between the last few beats that were seen.
    gaps: tuple[float, ...] = ()

    @property
    def reachable(self) -> bool:
        return self.reading is not None and self.error is None

    @property
    def writable(self) -> bool:
        return self.reading is not None and self.error is None and self.reading.writable

    @property
    def member_state(self) -> MemberState | None:
        return (
            "rejecting" if self.error and self.error.rejects_queries else self.reading.galera if self.reading else None
        )

    def after(self, reading: HeartbeatReading, now: float) -> "Sighting":
        before = self.reading.beats if self.reading else None
        advanced_at = {row: at for row, at in self.advanced_at.items() if row in reading.beats}
        advanced_at |= {
            row: now for row, beat in reading.beats.items() if before is not None and before.get(row) != beat
        }
        waiting = reading.commits_wait_under and before == reading.beats
        steps = [
            (beat - before[row]).total_seconds() for row, beat in reading.beats.items() if before and row in before
        ]
        gaps = (*self.gaps, *filter(None, steps))[-GAPS_KEPT:]
        return Sighting(reading, None, advanced_at, now, (self.waiting_since or now) if waiting else None, gaps)


def heartbeat_age(route: Route, primary: str | None, sightings: Mapping[str, Sighting], now: float) -> float | None:
    """Seconds since the primary's own row advanced on the primary. None if it was never seen to."""
    if primary not in route.servers or primary not in sightings:
        return None
    server_id = route.servers[primary].server_id
    at = sightings[primary].advanced_at.get(server_id) if server_id is not None else None
    return None if at is None else now - at


def unreachable(route: Route, sightings: Mapping[str, Sighting], now: float) -> frozenset[str]:
    silent = {name: one for name, one in sightings.items() if one.error and not one.error.answered}
    return frozenset(name for name, one in silent.items() if now - one.read_at > route.failure_timeout)


def is_stale(route: Route, age: float | None) -> bool:
    """`max_lag` spans at least two beats, so this is two beats missed."""
    return age is None or age > route.tightest_lag


def measure(
    route: Route, primary: str | None, sightings: Mapping[str, Sighting], now: float
) -> dict[str, float | None]:
    """The primary's pt-heartbeat time minus each replica's copy of that row. No two clocks are compared."""
    stale = is_stale(route, heartbeat_age(route, primary, sightings, now))
    server_id = route.servers[primary].server_id if primary in route.servers else None
    newest = _beat(sightings.get(primary or ""), server_id)
    lags: dict[str, float | None] = {}
    for name, sighting in sightings.items():
        if name == primary:
            lags[name] = 0.0
        elif stale:
            lags[name] = sighting.reading.reported_lag if sighting.reading and sighting.reachable else None
        elif newest and (copy := _beat(sighting, server_id)):
            lags[name] = max(0.0, (newest - copy).total_seconds())
        else:
            lags[name] = None
    return lags


def _beat(sighting: Sighting | None, server_id: int | None) -> datetime | None:
    if sighting is None or sighting.reading is None or server_id is None:
        return None
    return sighting.reading.beats.get(server_id)
