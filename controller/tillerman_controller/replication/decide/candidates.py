"""Which replica is the best successor, and why each other one is not."""

from dataclasses import replace

from tillerman_controller.model.operation import Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import healing
from tillerman_controller.replication.decide.assessment import ReplicaAssessment, accepts
from tillerman_controller.rules import permission
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet


def errant_refusal(s: Situation, server: str) -> Refused:
    errant = s.errant(server)
    return Refused(
        "errant_transactions",
        f"{server} has errant transactions: {errant}. {healing.advice(s, server)}. "
        f"To promote it regardless, name it and add `--accept-errant '{errant}'`",
        server=server,
        errant=str(errant),
    )


def check_target(s: Situation, request: Request) -> None:
    """The target is checked before anything else."""
    permission.check_server_is_known(s, request)
    if request.to is not None and not accepts(request, request.to, s.errant(request.to)):
        raise errant_refusal(s, request.to)


def far_failover(s: Situation, request: Request) -> str | None:
    """What a person may do, and an automatic failover may not."""
    able = [
        name
        for name in s.others
        if not ReplicaAssessment(s, name).obstacle_to_promotion(replace(request, to=name, automatic=False))
    ]
    best = next(iter(best_first(s, able, by_received=True)), None)
    return f"tillerman failover {s.name} --to {best}" if best and s.primary is None else None


def received(s: Situation, name: str) -> GtidSet:
    status = s.status(name)
    assert status is not None
    return s.clean_received(name, status)


def best_first(s: Situation, names: list[str], by_received: bool) -> list[str]:
    """With a live primary every replica will get everything, so what each has received is no guide."""
    oldest = min((status.version[:2] for _, status in s.replicas()), default=())

    def rank(name: str) -> tuple[int, ...]:
        status, priority = s.status(name), s.settings.servers[name].priority
        assert status is not None
        return (
            received(s, name).size() if by_received else 0,
            _is_applying(s, name),
            priority if isinstance(priority, int) else -1,
            permission.is_at_primarys_site(s, name),
            status.version[:2] <= oldest,
            (status.executed - s.errant(name)).size(),
        )

    return sorted(names, key=rank, reverse=True)


def _is_applying(s: Situation, name: str) -> bool:
    status = s.status(name)
    return bool(status and status.source and status.source.applier_running and not s.is_stuck(name))


def errant_failover(s: Situation) -> str | None:
    """With the primary gone nothing can be repaired or rebuilt, so this is the one way on."""
    overrides = {
        name: Request(by="", to=name, accept_errant=str(s.errant(name))) for name in s.others if s.errant(name)
    }
    able = [
        name
        for name, request in overrides.items()
        if s.primary is None and not ReplicaAssessment(s, name).obstacle_to_promotion(request)
    ]
    best = next(iter(best_first(s, able, by_received=True)), None)
    return best and f"tillerman failover {s.name} --to {best} --accept-errant '{s.errant(best)}'"


def choose(s: Situation, request: Request, by_received: bool) -> Plan:
    obstacles = {name: ReplicaAssessment(s, name).obstacle_to_promotion(request) for name in s.others}
    eligible = best_first(s, [name for name, obstacle in obstacles.items() if not obstacle], by_received)
    if request.to is not None and request.to not in eligible:
        obstacle = obstacles.get(request.to, "is the primary already")
        raise Refused("target_not_eligible", f"{request.to} {obstacle}", server=request.to)
    if not eligible:
        listed = "; ".join(f"{name} {obstacle}" for name, obstacle in obstacles.items())
        command = far_failover(s, request) or errant_failover(s)
        way_on = f". To go on regardless, run `{command}`" if command else ""
        raise Refused("no_candidate", f"no replica can be promoted: {listed or 'there is none'}{way_on}")
    chosen = request.to or eligible[0]
    reasons = [f"{chosen} was asked for" if request.to else f"{chosen} is the best eligible replica"]
    for name, obstacle in obstacles.items():
        if name != chosen and (obstacle or not request.to):
            reasons.append(f"{name} was passed over: it {obstacle or _why_second(s, name, chosen, by_received)}")
    return Plan(chosen, reasons + permission.site_change(s, chosen))


def _why_second(s: Situation, name: str, chosen: str, by_received: bool) -> str:
    status, winner = s.status(name), s.status(chosen)
    assert status is not None and winner is not None
    if by_received and (behind := received(s, chosen).size() - received(s, name).size()) > 0:
        return f"has received {behind} transaction(s) fewer"
    if not _is_applying(s, name):
        return "is not applying what it receives"
    if s.settings.servers[name].priority != s.settings.servers[chosen].priority:
        return "has a lower priority"
    if permission.is_at_primarys_site(s, chosen) and not permission.is_at_primarys_site(s, name):
        return "is in another site"
    if status.version[:2] > winner.version[:2]:
        return "has a newer version than a server that would follow it"
    return f"is as good, but has applied no more than {chosen}"
