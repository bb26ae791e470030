"""One pass over a cluster."""

from dataclasses import dataclass, field

from tillerman_controller.decide import announce, errant, membership, promotion, protection, repair, routing
from tillerman_controller.decide.actions import AnyChange, CommitRow
from tillerman_controller.decide.death import evidence_of_death, grounds_for_failover
from tillerman_controller.decide.promotion import Plan
from tillerman_controller.decide.situation import Situation
from tillerman_controller.state import ClusterState, Event, Operation
from tillerman_core.errors import Refused


@dataclass(frozen=True)
class Verdict:
    """`state` is stored before any change starts."""

    state: ClusterState
    events: list[Event] = field(default_factory=list)
    changes: list[AnyChange] = field(default_factory=list)
    row: CommitRow | None = None
    failover: Plan | None = None
    finished: Operation | None = None
    # What is wrong now, announced or not.
    problems: list[str] = field(default_factory=list)


def decide(s: Situation) -> Verdict:
    before = s.state
    if any(track.asked_at is None for track in s.snapshot.servers.values()):
        return Verdict(before)
    changes: list[AnyChange] = []
    row = failover = finished = None
    conditions: dict[str, Event] = {}

    s = membership.note_vip_holders(s)
    if not membership.identity_clash(s):
        s = membership.find_primary(s)
    if s.state.primary in s.settings.servers and not membership.identity_clash(s):
        s = membership.overtake_agents(membership.note_identities(s))
        s = errant.review(s)
        s = protection.review(_note_journal(s))
        s = routing.review(s)
        s, finished = _follow_operation(s)
        if evidence := evidence_of_death(s):
            failover, conditions = _respond_to_death(s, evidence)
        elif grounds := grounds_for_failover(s):
            conditions = {"unconfirmed": announce.unconfirmed_death(s, grounds)}
        elif s.settings.managed:
            s, changes = repair.plan(s)
            row = protection.row_to_commit(s)

    conditions |= announce.conditions(s)
    events = [announce.outcome(finished, s.state)] if finished else []
    events += announce.changes(before, s)
    events += [event for key, event in conditions.items() if key not in before.announced]
    state = s.state.but(announced=sorted(conditions))
    return Verdict(state, events, changes, row, failover, finished, [one.message for one in conditions.values()])


def _note_journal(s: Situation) -> Situation:
    barrier = s.snapshot.barrier
    if barrier and barrier.is_journal and barrier.epoch == s.state.epoch:
        return s.storing(journal_epoch=barrier.epoch)
    return s


def _follow_operation(s: Situation) -> tuple[Situation, Operation | None]:
    """Past its commit point, an operation is finished by ordinary repair."""
    operation, route = s.state.operation, s.state.route
    if operation is None or route is None:
        return s, None
    if evidence := grounds_for_failover(s):
        return s.storing(operation=None), operation.ended("failed", s.snapshot.wall, evidence, "primary_died")
    if route.writer != s.state.primary or route.epoch != s.state.epoch:
        return s, None
    if operation.steps[-1].name != "route":
        return s.storing(operation=operation.in_step("route", s.snapshot.wall)), None
    waited = (s.snapshot.wall - operation.steps[-1].started_at).total_seconds()
    behind = [
        name
        for name, sighting in s.live_agents().items()
        if sighting.report.proxy_healthy and sighting.report.clusters[s.name].writer != route.writer
    ]
    if behind and waited < s.settings.failure_timeout:
        return s, None
    if behind:
        operation = operation.with_detail(f"not confirmed by {', '.join(behind)}")
    return s.storing(operation=None), operation.ended("succeeded", s.snapshot.wall)


def _respond_to_death(s: Situation, evidence: str) -> tuple[Plan | None, dict[str, Event]]:
    try:
        if s.settings.mode != "auto":
            raise Refused("mode_forbids", _what_auto_would_do(s))
        if by_hand := [name for name in membership.writable_roots(s) if name not in s.state.quarantined]:
            raise Refused("promoted_by_hand", f"{by_hand[0]} is writable, so someone may have promoted it")
        return promotion.plan_failover(s, promotion.AUTOMATIC), {}
    except Refused as refusal:
        message = f"the primary is dead and nothing is promoted: {refusal}. Evidence: {evidence}"
        event = Event(kind="promotion_refused", severity="page", message=message, server=s.state.primary)
        return None, {f"refused:{refusal.code}": event}


def _what_auto_would_do(s: Situation) -> str:
    mode = f"the mode is {s.settings.mode}"
    try:
        plan = promotion.choose_successor(s, promotion.AUTOMATIC.but(accept_data_loss=not s.settings.managed))
    except Refused as refusal:
        return f"{mode}, and {refusal}"
    command = f"; to do so, run `tillerman failover {s.name}`" if s.settings.managed else ""
    return f"{mode}. The replica to promote is {plan.candidate}{command}"
