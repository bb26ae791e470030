"""Which servers take reads, and what the proxy's own lag limit should be."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from tillerman_core.proxy import LagReading, LiveRouting, Reader, Routing
from tillerman_core.route import Route

# A drained reader returns only well under the limit, so that it does not flap.
RETURN_FRACTION = 0.5
# ProxySQL rounds its reading, and its shun cuts open transactions. So it must come well after a drain.
BACKSTOP_MARGIN = 2
# The largest limit that ProxySQL takes. It measures a reader only while the reader has a limit,
# and with this one it shuns nothing before its reading has been compared with ours.
TRIAL_BACKSTOP = 126_144_000


@dataclass(frozen=True)
class Evidence:
    now: float
    primary: str | None
    lags: Mapping[str, float | None]
    heartbeat_stale: bool
    # The primary has only just changed, or the agent started: missing beats say nothing yet.
    settling: bool
    live: LiveRouting


@dataclass(frozen=True)
class Choice:
    routing: Routing = field(default_factory=Routing)
    # The replicas within the limit in force, and since when.
    fit_since: dict[str, float] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)


def choose(route: Route, evidence: Evidence, before: Choice) -> Choice:
    eligible = [name for name, weight in route.readers.items() if weight and name not in evidence.live.parked]
    fit = [name for name in eligible if _is_fit(route, evidence, name, name in before.fit_since)]
    fit, limit = _raise_limit(route, evidence, eligible, fit, before)
    fit_since = {name: before.fit_since.get(name, evidence.now) for name in fit}

    problems = {}
    readers = {}
    for name, weight in route.readers.items():
        backstop = _backstop(evidence, limit, evidence.live.lag_readings.get(name), fit_since.get(name))
        readers[name] = Reader(weight or 1, draining=name not in fit, backstop=backstop)
        if backstop == 0 and not evidence.heartbeat_stale:
            problems["backstop_off"] = (
                f"the proxy's own lag reading of {name} disagrees with pt-heartbeat, so its limit is off. Point "
                "mysql-monitor_replication_lag_use_percona_heartbeat at a view of the newest beat, in local time"
            )
    if evidence.primary in route.servers and evidence.primary not in readers:
        # With no writer, the last one may have been replaced, and hold rows that the cluster has left behind.
        fall_back = not fit and route.limits.read_from_primary == "fallback" and route.writer is not None
        readers[evidence.primary] = Reader(draining=not fall_back)
    if not fit and len(route.servers) > 1 and not evidence.settling:
        where = (
            "go to the primary"
            if route.limits.read_from_primary == "fallback" and route.writer
            else "have nowhere to go"
        )
        problems["no_fit_reader"] = f"no replica is fit for reads, so they {where}"
    return Choice(Routing(route.writer, route.hold, readers), fit_since, problems)


def _is_fit(route: Route, evidence: Evidence, name: str, was_fit: bool) -> bool:
    lag = evidence.lags.get(name)
    if was_fit and evidence.settling:
        return True
    if lag is None:
        # With a live heartbeat, a replica without the primary's row has fallen behind it.
        return was_fit and evidence.heartbeat_stale
    return lag <= route.limits.max_lag * (1 if was_fit else RETURN_FRACTION)


def _raise_limit(
    route: Route, evidence: Evidence, eligible: list[str], fit: list[str], before: Choice
) -> tuple[list[str], float]:
    """While too few readers would remain, the least lagging stay, up to `hard_max_lag`."""
    limits = route.limits
    spare = {
        name: lag
        for name in eligible
        if name not in fit and (lag := evidence.lags.get(name)) is not None and lag <= limits.hard_max_lag
    }
    # One that serves already has a head start, so that two equally late readers do not take turns.
    order = sorted(spare, key=lambda name: spare[name] - (limits.max_lag if name in before.fit_since else 0))
    kept = order[: max(0, limits.min_readers - len(fit))]
    return [*fit, *kept], limits.hard_max_lag if any(spare[name] > limits.max_lag for name in kept) else limits.max_lag


def _backstop(evidence: Evidence, limit: float, reading: LagReading | None, fit_since: float | None) -> int:
    if evidence.heartbeat_stale:
        return 0
    if reading is None:
        return TRIAL_BACKSTOP
    backstop = math.ceil(limit) + BACKSTOP_MARGIN
    if fit_since is None or abs(reading.seconds) <= backstop:
        return backstop
    # A reading from before the reader returned would shun it again.
    return 0 if evidence.now - reading.age >= fit_since else TRIAL_BACKSTOP
