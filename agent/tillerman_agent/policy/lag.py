"""How far behind each replica is. Times are the agent's monotonic clock."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from tillerman_core.observation import HeartbeatReading, ServerError
from tillerman_core.route import Route


@dataclass(frozen=True)
class Sighting:
    """The latest reading of one server, kept when it stops answering."""

    reading: HeartbeatReading | None = None
    error: ServerError | None = None
    # When each pt-heartbeat row was last seen to change.
    advanced_at: dict[int, float] = field(default_factory=dict)

    @property
    def reachable(self) -> bool:
        return self.reading is not None and self.error is None

    def after(self, reading: HeartbeatReading, now: float) -> "Sighting":
        before = self.reading.beats if self.reading else None
        advanced_at = {row: at for row, at in self.advanced_at.items() if row in reading.beats}
        advanced_at |= {
            row: now for row, beat in reading.beats.items() if before is not None and before.get(row) != beat
        }
        return Sighting(reading, None, advanced_at)


def heartbeat_age(route: Route, primary: str | None, sightings: Mapping[str, Sighting], now: float) -> float | None:
    """Seconds since the primary's own row advanced on the primary. None if it was never seen to."""
    if primary not in route.servers or primary not in sightings:
        return None
    server_id = route.servers[primary].server_id
    at = sightings[primary].advanced_at.get(server_id) if server_id is not None else None
    return None if at is None else now - at


def is_stale(route: Route, age: float | None) -> bool:
    """`max_lag` spans at least two beats, so this is two beats missed."""
    return age is None or age > route.limits.max_lag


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
