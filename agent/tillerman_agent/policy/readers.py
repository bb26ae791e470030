"""Which servers take reads, and what the proxy's own lag limit should be."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tillerman_core.proxy import LagReading, LiveRouting, Reader, Routing
from tillerman_core.route import DEFAULT_GROUP, ReaderGroup, Route
from tillerman_core.topology import MemberState

# A drained reader returns only well under the limit, so that it does not flap.
RETURN_FRACTION = 0.5
# Each step of a ramp is a write to the proxy, so there are few.
RAMP_STEPS = 4
# ProxySQL rounds its reading, and its shun cuts open transactions. So it must come well after a drain.
BACKSTOP_MARGIN = 2
# The largest limit that ProxySQL takes. It measures a reader only while the reader has a limit,
# and with this one it shuns nothing before its reading has been compared with ours.
TRIAL_BACKSTOP = 126_144_000
# The "fit since" time of a reader that was serving before the agent started.
ALWAYS = -math.inf
_READING_OVERDUE = 30.0


@dataclass(frozen=True)
class Evidence:
    now: float
    primary: str | None
    lags: Mapping[str, float | None]
    heartbeat_stale: bool
    # The primary has only just changed, or the agent started: missing beats say nothing yet.
    settling: bool
    live: LiveRouting
    unreachable: frozenset[str] = frozenset()
    # The state of each Galera member, as the agent itself sees it.
    member_states: Mapping[str, MemberState] = field(default_factory=dict)
    site: str | None = None
    # The primary's GTIDs are being read, so lag can be measured without the heartbeat.
    primary_shows_gtids: bool = False


@dataclass(frozen=True)
class Choice:
    routing: Routing = field(default_factory=Routing)
    # By group: the replicas within the limit in force, and since when.
    fit_since: dict[str, dict[str, float]] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    # By group: the limit in force, and since when the readers have been measured against it.
    limits: dict[str, tuple[float, float]] = field(default_factory=dict)
    stale_at: float = ALWAYS
    # By group: the replicas on which no session may remain for long, and since when.
    unfit_since: dict[str, dict[str, float]] = field(default_factory=dict)


def choose(route: Route, evidence: Evidence, before: Choice) -> Choice:
    readers, fit_since, unfit_since, limits = {}, {}, {}, {}
    problems: dict[str, str] = {}
    stale_at = evidence.now if evidence.heartbeat_stale else before.stale_at
    # A heartbeat that comes and goes must not turn the backstop on and off.
    for_backstop = replace(evidence, heartbeat_stale=evidence.now - stale_at < 2 * route.tightest_lag)
    for group in route.groups:
        # Readers that the proxy has now stay until there is a measure of their lag.
        serving = dict.fromkeys(evidence.live.readers.get(group) or route.members(group), ALWAYS)
        fit_since[group], limit = _fit_readers(route, group, evidence, before.fit_since.get(group, serving))
        unfit = _unfit_for_sessions(route, group, evidence, fit_since[group], limit)
        unfit_since[group] = {name: before.unfit_since.get(group, {}).get(name, evidence.now) for name in unfit}
        earlier_limit, measured_since = before.limits.get(group, (limit, ALWAYS))
        unmeasured = evidence.heartbeat_stale or evidence.settling or limit < earlier_limit
        limits[group] = (limit, evidence.now if unmeasured else measured_since)
        within_since = {name: max(since, limits[group][1]) for name, since in fit_since[group].items()}
        readers[group] = _readers(route, group, for_backstop, fit_since[group], limit, within_since)
        problems |= _problems(route, group, for_backstop, within_since, readers[group])
    routing = Routing(route.writer, route.hold, readers, route.cut)
    return Choice(routing, fit_since, problems, limits, stale_at, unfit_since)


def past_their_grace(route: Route, choice: Choice, now: float) -> dict[str, set[str]]:
    """By group: the replicas unfit for `reader_grace`. Their sessions are closed, or a pool would keep them."""
    return {
        group: {name for name, since in unfit.items() if now - since >= route.reader_grace}
        for group, unfit in choice.unfit_since.items()
    }


def _unfit_for_sessions(
    route: Route, group: str, evidence: Evidence, fit_since: dict[str, float], limit: float
) -> list[str]:
    """The replicas whose sessions must end. Spares the primary, and a parked replica for as long as it keeps up."""
    members, parked = route.members(group), evidence.live.parked.get(group, frozenset())
    keeping_up = {name for name in parked if (lag := evidence.lags.get(name)) is not None and lag <= limit}
    spared = {evidence.primary, *fit_since, *(name for name in keeping_up if members.get(name))}
    # A server that is no member at all has been cut off already, unless it is parked.
    return [name for name in route.servers if (name in members or name in parked) and name not in spared]


def _fit_readers(
    route: Route, group: str, evidence: Evidence, before: dict[str, float]
) -> tuple[dict[str, float], float]:
    """Return the readers that are fit, each with the time since when, and the lag limit in force."""
    limits, parked = route.groups[group], evidence.live.parked.get(group, frozenset())
    out = parked | evidence.unreachable | {name for name, state in evidence.member_states.items() if state != "synced"}
    eligible = [name for name, weight in route.members(group).items() if weight and name not in out]
    fit = [name for name in eligible if _is_fit(limits, evidence, name, name in before)]
    # While too few readers would remain, the least lagging stay, up to `hard_max_lag`.
    spare = {
        name: lag
        for name in eligible
        if name not in fit and (lag := evidence.lags.get(name)) is not None and lag <= limits.hard_max_lag
    }
    # A reader that already serves has a head start, so that two equally late readers do not take turns.
    order = sorted(spare, key=lambda name: spare[name] - (limits.max_lag if name in before else 0))
    kept = order[: max(0, limits.min_readers - len(fit))]
    limit = limits.hard_max_lag if any(spare[name] > limits.max_lag for name in kept) else limits.max_lag
    return {name: before.get(name, evidence.now) for name in [*fit, *kept]}, limit


def _is_fit(limits: ReaderGroup, evidence: Evidence, name: str, was_fit: bool) -> bool:
    lag = evidence.lags.get(name)
    if was_fit and evidence.settling:
        return True
    if lag is None:
        # While the heartbeat or the GTIDs can measure lag, a replica with no measurement counts as lagging.
        return was_fit and evidence.heartbeat_stale and not evidence.primary_shows_gtids
    return lag <= limits.max_lag * (1 if was_fit else RETURN_FRACTION)


def _readers(
    route: Route,
    group: str,
    evidence: Evidence,
    fit_since: dict[str, float],
    limit: float,
    within_since: dict[str, float],
) -> dict[str, Reader]:
    # Do not ramp during a hold: each step is a write to the proxy, and could delay the write that ends the hold.
    serving = _nearest(route, group, evidence, fit_since)
    shares = _ramp(route.ramp, evidence.now, serving) if route.writer and not route.hold else {}
    readers = {
        name: Reader(
            weight=(weight or 1) * shares.get(name, 1),
            draining=name not in serving,
            backstop=_backstop(evidence, limit, evidence.live.lag_readings.get(name), within_since.get(name)),
        )
        for name, weight in route.members(group).items()
    }
    if evidence.primary in route.servers and evidence.primary not in readers:
        readers[evidence.primary] = Reader(draining=bool(fit_since) or not _may_fall_back(route, group))
    return readers


def _nearest(route: Route, group: str, evidence: Evidence, fit_since: dict[str, float]) -> dict[str, float]:
    """The fit readers in this host's site if there are enough of them, and otherwise all fit readers."""
    local = {name: since for name, since in fit_since.items() if route.servers[name].site == evidence.site}
    return local if len(local) >= max(1, route.groups[group].min_readers) else fit_since


def _may_fall_back(route: Route, group: str) -> bool:
    """Whether reads may go to the primary. Not without a writer: a replaced primary may hold discarded rows."""
    return route.groups[group].read_from_primary == "fallback" and route.writer is not None


def _ramp(seconds: float, now: float, fit_since: dict[str, float]) -> dict[str, int]:
    """What to multiply each weight by. Weights are whole numbers, so a share is lowered by raising the others."""
    steps = {
        name: RAMP_STEPS if now - since >= seconds else 1 + int((RAMP_STEPS - 1) * (now - since) / seconds)
        for name, since in fit_since.items()
    }
    return steps if len(set(steps.values())) > 1 else {}


def _backstop(evidence: Evidence, limit: float, reading: LagReading | None, within_since: float | None) -> int:
    if evidence.heartbeat_stale:
        return 0
    if reading is None:
        return TRIAL_BACKSTOP
    # A shun lasts until the proxy's next lag check, so the limit is at least the interval between checks.
    backstop = max(math.ceil(limit) + BACKSTOP_MARGIN, math.ceil(evidence.live.lag_interval))
    if within_since is None or abs(reading.seconds) <= backstop:
        return backstop
    # A reading from before the reader was known to be within this limit proves no disagreement.
    return 0 if evidence.now - reading.age >= within_since else TRIAL_BACKSTOP


def _problems(
    route: Route, group: str, evidence: Evidence, within_since: dict[str, float], readers: dict[str, Reader]
) -> dict[str, str]:
    problems = {}
    unguarded = [name for name in route.members(group) if readers[name].backstop == 0]
    # ProxySQL does not measure a reader that has no limit, so a reading that disagreed eventually goes missing.
    patience = max(_READING_OVERDUE, 3 * evidence.live.lag_interval)
    unguarded += [
        name
        for name, since in within_since.items()
        if evidence.live.lag_interval and name not in evidence.live.lag_readings and evidence.now - since > patience
    ]
    if unguarded and not evidence.heartbeat_stale:
        problems["backstop_off"] = (
            f"the proxy's own lag reading of {', '.join(unguarded)} is missing, or disagrees with pt-heartbeat, so "
            "its limit is off. Point ProxySQL's "
            "mysql-monitor_replication_lag_use_percona_heartbeat at a view of the newest beat, in local time"
        )
    # A state transfer takes two members away, and is no fault.
    is_expected = evidence.settling or ("donor" in evidence.member_states.values() and _may_fall_back(route, group))
    if not within_since and len(route.servers) > 1 and not is_expected:
        where = "go to the primary" if _may_fall_back(route, group) else "have nowhere to go"
        whose = "" if group == DEFAULT_GROUP else f" of group {group}"
        problems[f"no_fit_reader:{group}"] = f"no replica{whose} is fit for reads, so they {where}"
    return problems
