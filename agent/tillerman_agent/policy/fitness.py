"""How fit this host is to hold the floating IP.

A fault that all hosts share must not move the address. So the holder is the last to lower its claim
for a lost writer, and the first to raise it again.
"""

from dataclasses import dataclass

from tillerman_core.fitness import Fitness

# Long enough for the peer to take over; then the address may return here if no host is better.
HAND_OVER_FOR = 0.5
NON_HOLDER_WAITS = 1.0
_BEST_FIRST = list(Fitness)


@dataclass(frozen=True)
class Condition:
    now: float
    holds: bool
    # Also False after a restart of the proxy, until its routing has been corrected.
    proxy_serves: bool
    route_in_force: bool
    # In units of the cluster's failure_timeout: a failover takes care of anything shorter.
    writer_lost_for: float
    drained: bool = False


@dataclass(frozen=True)
class Claim:
    fitness: Fitness
    since: float
    better_since: float | None = None


def next_claim(condition: Condition, before: Claim | None) -> Claim:
    now, found = condition.now, _assess(condition)
    if before is None:
        return Claim(found, now)
    if before.fitness is Fitness.HANDING_OVER and now - before.since < HAND_OVER_FOR:
        return before
    if found is Fitness.DEAD and condition.holds and _is_better(before.fitness, Fitness.DEAD):
        return Claim(Fitness.HANDING_OVER, now)
    if found is before.fitness:
        return Claim(found, before.since)
    if _is_better(found, before.fitness) and not condition.holds and before.fitness is not Fitness.HANDING_OVER:
        better_since = now if before.better_since is None else before.better_since
        if now - better_since < NON_HOLDER_WAITS:
            return Claim(before.fitness, before.since, better_since)
    return Claim(found, now)


def _assess(condition: Condition) -> Fitness:
    if not condition.proxy_serves:
        return Fitness.DEAD
    if not condition.route_in_force:
        return Fitness.UNCONFIRMED
    if condition.writer_lost_for > (3 if condition.holds else 2):
        return Fitness.NO_WRITER
    return Fitness.DRAINED if condition.drained else Fitness.FIT


def _is_better(fitness: Fitness, other: Fitness) -> bool:
    return _BEST_FIRST.index(fitness) < _BEST_FIRST.index(other)
