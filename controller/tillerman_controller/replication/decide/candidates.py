"""Which replica is the best successor, and why each other one is not."""

from dataclasses import replace

from tillerman_controller.model.operation import Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import backlog, healing, preparedness
from tillerman_controller.replication.decide.assessment import ReplicaAssessment, accepts
from tillerman_controller.routing import reach
from tillerman_controller.rules import permission
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet
from tillerman_core.refusals import Refusal

# The seconds that a replica with a higher priority may add to an outage.
_WORTH_WAITING = 1.0


def errant_refusal(situation: Situation, server: str) -> Refused:
    errant = situation.errant(server)
    return Refusal.ERRANT_CANDIDATE(server=server, errant=errant, advice=healing.advice(situation, server))


def check_target(situation: Situation, request: Request) -> None:
    """Refuse a target that is unknown, or that has errant transactions which the request does not accept."""
    permission.check_server_is_known(situation, request)
    if request.to is not None and not accepts(request, request.to, situation.errant(request.to)):
        raise errant_refusal(situation, request.to)


def far_failover(situation: Situation, request: Request) -> str | None:
    """Return the command for a failover that a person may request, such as to another site, or None."""
    able = [
        name
        for name in situation.others
        if not ReplicaAssessment(situation, name).obstacle_to_promotion(replace(request, to=name, automatic=False))
    ]
    best = next(iter(best_first(situation, able, by_received=True)), None)
    return f"tillerman failover {situation.name} --to {best}" if best and situation.primary is None else None


def received(situation: Situation, name: str) -> GtidSet:
    status = situation.status(name)
    assert status is not None
    return situation.clean_received(name, status)


def best_first(situation: Situation, names: list[str], by_received: bool) -> list[str]:
    """Sort the candidates, best first. Pass `by_received=False` if the primary lives, since all will catch up."""
    oldest = min((status.version[:2] for _, status in situation.replicas()), default=())

    def rank(name: str) -> tuple[int, ...]:
        status, priority = situation.status(name), situation.settings.servers[name].priority
        assert status is not None
        return (
            not _would_only_hold_up(situation, name),
            received(situation, name).size() if by_received else 0,
            _is_applying(situation, name),
            -len(reach.hosts_cut_from(situation, name)),
            not _is_far_behind(situation, name, names),
            not preparedness.refused_followers(situation, name),
            not preparedness.lacks_heartbeat(situation, name),
            priority if isinstance(priority, int) else -1,
            permission.is_at_primarys_site(situation, name),
            status.version[:2] <= oldest,
            (status.executed - situation.errant(name)).size(),
        )

    return sorted(names, key=rank, reverse=True)


def _is_far_behind(situation: Situation, name: str, rivals: list[str]) -> bool:
    """Whether another would be ready so much sooner that it counts for more than a priority."""
    seconds = backlog.seconds_left(situation, name)
    return seconds > _WORTH_WAITING and any(
        seconds > 2 * backlog.seconds_left(situation, rival) + _WORTH_WAITING
        for rival in rivals
        if _is_applying(situation, rival)
    )


def _would_only_hold_up(situation: Situation, name: str) -> bool:
    """Whether its applier is blocked, and what only it has received was provably never acknowledged."""
    protection = situation.state.protection
    return situation.is_stuck(name) and protection.protected and name not in protection.ackers


def _is_applying(situation: Situation, name: str) -> bool:
    status = situation.status(name)
    return bool(status and status.source and status.source.applier_running and not situation.is_stuck(name))


def errant_failover(situation: Situation) -> str | None:
    """Return the command that promotes an errant replica, or None. Without a primary it cannot be repaired first."""
    overrides = {
        name: Request(by="", to=name, accept_errant=str(situation.errant(name)))
        for name in situation.others
        if situation.errant(name)
    }
    able = [
        name
        for name, request in overrides.items()
        if situation.primary is None and not ReplicaAssessment(situation, name).obstacle_to_promotion(request)
    ]
    best = next(iter(best_first(situation, able, by_received=True)), None)
    return best and f"tillerman failover {situation.name} --to {best} --accept-errant '{situation.errant(best)}'"


def choose(situation: Situation, request: Request, by_received: bool) -> Plan:
    obstacles = {name: ReplicaAssessment(situation, name).obstacle_to_promotion(request) for name in situation.others}
    eligible = best_first(situation, [name for name, obstacle in obstacles.items() if not obstacle], by_received)
    if request.to is not None and request.to not in eligible:
        obstacle = obstacles.get(request.to, "is the primary already")
        raise Refusal.NOT_ELIGIBLE(server=request.to, obstacle=obstacle)
    if not eligible:
        listed = "; ".join(f"{name} {obstacle}" for name, obstacle in obstacles.items())
        command = far_failover(situation, request) or errant_failover(situation)
        way_on = f". To go on regardless, run `{command}`" if command else ""
        raise Refusal.NO_CANDIDATE(obstacles=listed or "there is none", way_on=way_on)
    chosen = request.to or eligible[0]
    reasons = [f"{chosen} was asked for" if request.to else f"{chosen} is the best eligible replica"]
    if shortcoming := preparedness.shortcoming(situation, chosen):
        reasons.append(f"{chosen} {shortcoming}")
    for name, obstacle in obstacles.items():
        if name != chosen and (obstacle or not request.to):
            reasons.append(
                f"{name} was passed over: it {obstacle or _why_second(situation, name, chosen, by_received)}"
            )
    return Plan(chosen, reasons + permission.site_change(situation, chosen))


def _why_second(situation: Situation, name: str, chosen: str, by_received: bool) -> str:
    status, winner = situation.status(name), situation.status(chosen)
    assert status is not None and winner is not None
    if by_received and (behind := received(situation, chosen).size() - received(situation, name).size()) > 0:
        return f"has received {behind} transaction(s) fewer"
    if not _is_applying(situation, name):
        return "is not applying what it receives"
    if len(hosts := reach.hosts_cut_from(situation, name)) > len(reach.hosts_cut_from(situation, chosen)):
        return f"is not reached by {' and '.join(hosts)}"
    if _is_far_behind(situation, name, [chosen]):
        return f"would take about {backlog.seconds_left(situation, name):.0f} s to apply its backlog"
    if shortcoming := preparedness.shortcoming(situation, name):
        return shortcoming
    if situation.settings.servers[name].priority != situation.settings.servers[chosen].priority:
        return "has a lower priority"
    if permission.is_at_primarys_site(situation, chosen) and not permission.is_at_primarys_site(situation, name):
        return "is in another site"
    if status.version[:2] > winner.version[:2]:
        return "has a newer version than a server that would follow it"
    return f"is as good, but has applied no more than {chosen}"
