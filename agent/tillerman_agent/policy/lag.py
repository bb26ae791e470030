"""How far behind each replica is. Times are the agent's monotonic clock, so no two servers' clocks are compared.

A replica is *current at* a time if it has all that the primary had then. pt-heartbeat's rows show that, and so do the
GTIDs while the heartbeat is late. Its lag is the time from then to the newest state of the primary that is known.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tillerman_core.gtid import GtidSet
from tillerman_core.observation import HeartbeatReading, ServerError
from tillerman_core.route import Route
from tillerman_core.topology import MemberState

GAPS_KEPT = 5
POSITIONS_KEPT = 64


@dataclass(frozen=True)
class Position:
    gtids: GtidSet
    # The last time at which the primary had no more than these.
    seen_at: float


@dataclass(frozen=True)
class ServerReading:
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
    # The GTID sets that it has had while writable, since the heartbeat was last on time, oldest first.
    positions: tuple[Position, ...] = ()
    # When it was last current. Kept across a promotion, since its copy of the new primary's row may be months old.
    current_at: float | None = None
    # When the first unanswered reading of the present run began, and the first unanswered login.
    silent_since: float | None = None
    logins_silent_since: float | None = None
    # The errors of the last two logins, while they fail for a reason that is not the agent's account.
    refusals: tuple[str, ...] = ()

    def failed(self, error: ServerError, asked_at: float) -> "ServerReading":
        return replace(self, error=error, silent_since=None if error.answered else self.silent_since or asked_at)

    def after_login(self, error: ServerError | None, asked_at: float) -> "ServerReading":
        is_silent = error is not None and not error.answered
        is_refused = error is not None and error.kind == "error" and not error.rejects_queries
        return replace(
            self,
            logins_silent_since=(self.logins_silent_since or asked_at) if is_silent else None,
            refusals=(*self.refusals[-1:], str(error)) if is_refused else (),
        )

    @property
    def refusal(self) -> str:
        """Why it turns new clients away. A single refusal may only mean that it was starting or stopping."""
        return self.refusals[-1] if len(self.refusals) > 1 else ""

    def silent_for(self, now: float) -> float:
        return now - min(filter(None, (self.silent_since, self.logins_silent_since, now)), default=now)

    @property
    def reachable(self) -> bool:
        return self.reading is not None and self.error is None

    @property
    def writable(self) -> bool:
        return self.reading is not None and self.error is None and self.reading.writable

    @property
    def shows_its_gtids(self) -> bool:
        return self.writable and bool(self.positions)

    @property
    def member_state(self) -> MemberState | None:
        return (
            "rejecting" if self.error and self.error.rejects_queries else self.reading.galera if self.reading else None
        )

    def after(self, reading: HeartbeatReading, now: float) -> "ServerReading":
        before = self.reading.beats if self.reading else None
        advanced_at = {row: at for row, at in self.advanced_at.items() if row in reading.beats}
        advanced_at |= {
            row: now for row, beat in reading.beats.items() if before is not None and before.get(row) != beat
        }
        waiting = reading.commits_wait_under and before == reading.beats
        steps = [
            (beat - before[row]).total_seconds() for row, beat in reading.beats.items() if before and row in before
        ]
        return ServerReading(
            reading,
            advanced_at=advanced_at,
            read_at=now,
            waiting_since=(self.waiting_since or now) if waiting else None,
            gaps=(*self.gaps, *filter(None, steps))[-GAPS_KEPT:],
            positions=self._positions_after(reading, now),
            # A row that goes back means that the server has been restored from a backup.
            current_at=None if any(step < 0 for step in steps) else self.current_at,
            # A reading that follows a failure has come over a new connection.
            logins_silent_since=None if self.silent_since else self.logins_silent_since,
            refusals=() if self.error else self.refusals,
        )

    def _positions_after(self, reading: HeartbeatReading, now: float) -> tuple[Position, ...]:
        if not reading.writable:
            return self.positions
        if not reading.gtids or self.reading is None:
            return ()
        kept = self.positions if self.reading.writable else ()
        # MariaDB's position includes commits that wait for an acknowledgement. No client can read those yet.
        if reading.commits_wait_under and self.reading.gtids in (None, reading.gtids):
            return kept
        kept = kept[:-1] if kept and kept[-1].gtids == reading.gtids else kept
        if len(kept) >= POSITIONS_KEPT:
            # Thinning the older half makes a long lag less exact, and never too short.
            kept = kept[: POSITIONS_KEPT // 2 : 2] + kept[POSITIONS_KEPT // 2 :]
        return *kept, Position(reading.gtids, now)


def heartbeat_age(route: Route, primary: str | None, readings: Mapping[str, ServerReading], now: float) -> float | None:
    """Seconds since the primary's heartbeat row last advanced on the primary. None if it was never seen to."""
    at = _last_beat_at(route, primary, readings)
    return None if at is None else now - at


def unreachable(route: Route, readings: Mapping[str, ServerReading], now: float) -> frozenset[str]:
    silent = {name: reading for name, reading in readings.items() if reading.error and not reading.error.answered}
    return frozenset(name for name, reading in silent.items() if now - reading.read_at > route.failure_timeout)


def is_late(route: Route, age: float | None) -> bool:
    """Whether the heartbeat is late. GTIDs are then read too, so that they can measure lag once it is stale."""
    return age is None or age > route.tightest_lag / 2


def is_stale(route: Route, age: float | None) -> bool:
    """Whether the heartbeat is older than the smallest `max_lag`, which means at least two missed beats."""
    return age is None or age > route.tightest_lag


def with_progress(route: Route, primary: str | None, readings: Mapping[str, ServerReading]) -> dict[str, ServerReading]:
    """Each reading, with the latest time at which that server is known to have been current."""
    return {
        name: replace(last_reading, current_at=_current_at(route, primary, readings, name))
        for name, last_reading in readings.items()
    }


def measure(
    route: Route, primary: str | None, readings: Mapping[str, ServerReading], now: float
) -> dict[str, float | None]:
    source, newest_at = readings.get(primary or "", ServerReading()), _last_beat_at(route, primary, readings)
    stale = is_stale(route, heartbeat_age(route, primary, readings, now))
    if stale and source.positions:
        newest_at = _latest(newest_at, source.positions[-1].seen_at)
    lags: dict[str, float | None] = {}
    for name, last_reading in readings.items():
        current_at = _current_at(route, primary, readings, name)
        behind = None if newest_at is None or current_at is None else max(0.0, round(newest_at - current_at, 6))
        if name == primary:
            lags[name] = 0.0
        elif not stale or source.shows_its_gtids:
            lags[name] = behind
        else:
            # A replica that hears nothing from its source reports no lag.
            reported = last_reading.reading.reported_lag if last_reading.reading and last_reading.reachable else None
            lags[name] = None if reported is None else max(reported, behind or 0.0)
    return lags


def _current_at(route: Route, primary: str | None, readings: Mapping[str, ServerReading], name: str) -> float | None:
    source, server = readings.get(primary or "", ServerReading()), readings[name]
    if name == primary:
        return server.read_at if server.writable else server.current_at
    row = route.servers[primary].server_id if primary in route.servers else None
    by_heartbeat = None if row is None else _by_heartbeat(source, server, row, route.tightest_lag)
    return _latest(server.current_at, by_heartbeat, _by_gtids(source, server))


def _by_heartbeat(source: ServerReading, replica: ServerReading, row: int, slack: float) -> float | None:
    if not (source.reading and replica.reading and row in source.advanced_at and row in replica.reading.beats):
        return None
    beat_at = source.advanced_at[row]
    current_at = beat_at - (source.reading.beats[row] - replica.reading.beats[row]).total_seconds()
    # A replica's row that lies in the future was written before the primary's clock was set back. Ignore it.
    return current_at if current_at <= max(beat_at, replica.read_at) + slack else None


def _by_gtids(source: ServerReading, replica: ServerReading) -> float | None:
    applied = replica.reading.gtids if replica.reading else None
    if not applied:
        return None
    comparable = (position for position in reversed(source.positions) if position.gtids.flavor == applied.flavor)
    return next((position.seen_at for position in comparable if applied.reaches(position.gtids)), None)


def _last_beat_at(route: Route, primary: str | None, readings: Mapping[str, ServerReading]) -> float | None:
    if primary not in route.servers or primary not in readings:
        return None
    server_id = route.servers[primary].server_id
    return None if server_id is None else readings[primary].advanced_at.get(server_id)


def _latest(*times: float | None) -> float | None:
    return max((time for time in times if time is not None), default=None)
