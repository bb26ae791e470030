"""One pass over a cluster."""

from dataclasses import dataclass, field

from tillerman_controller.decide import (
    announce,
    conditions,
    controls,
    errant,
    eviction,
    healing,
    membership,
    promotion,
    protection,
    readiness,
    repair,
    routing,
)
from tillerman_controller.decide.actions import AnyChange, CommitRow, Inspect
from tillerman_controller.decide.conditions import Condition, condition
from tillerman_controller.decide.death import evidence_of_death, grounds_for_failover, will_not_open
from tillerman_controller.decide.promotion import Plan
from tillerman_controller.decide.situation import Situation
from tillerman_controller.state import ClusterState, Event, Operation
from tillerman_core.errors import Refused

# In units of failure_timeout. A barrier or a restarted receiver takes less.
_ALERT_WHEN_NOT_READY_FOR = 2


@dataclass
class Verdict:
    """`state` is stored before any change starts."""

    state: ClusterState
    events: list[Event] = field(default_factory=list)
    changes: list[AnyChange] = field(default_factory=list)
    row: CommitRow | None = None
    inspections: list[Inspect] = field(default_factory=list)
    failover: Plan | None = None
    rebuild: Plan | None = None
    finished: Operation | None = None
    # What is wrong now, announced or not.
    problems: list[str] = field(default_factory=list)


def decide(s: Situation) -> Verdict:
    before = s.state
    verdict = Verdict(before)
    if any(track.asked_at is None for track in s.snapshot.servers.values()):
        return verdict
    wrong: dict[str, Event] = {}

    s = membership.note_vip_holders(s)
    clash = membership.identity_clash(s)
    s = s if clash else membership.find_primary(s)
    if s.state.primary in s.settings.servers and not clash:
        s = membership.overtake_agents(membership.note_identities(s))
        s, verdict.events = controls.review(s)
        s = healing.review(errant.review(s))
        s = protection.review(eviction.review(_note_journal(s)))
        s = routing.review(s)
        s, verdict.finished = _follow_operation(s)
        verdict.inspections = healing.inspections(s)
        s, found = _respond(s, verdict)
        s, not_ready = _watch_readiness(s)
        wrong = dict(found + not_ready)

    wrong |= conditions.of(s)
    verdict.events += [announce.outcome(verdict.finished, s.state)] if verdict.finished else []
    verdict.events += announce.changes(before, s)
    verdict.events += [event for key, event in wrong.items() if key not in before.announced]
    if "not_ready" in before.announced and s.state.not_ready_since is None and s.state.operation is None:
        verdict.events.append(Event(kind="ready", severity="notice", message="the cluster could fail over again"))
    verdict.state = s.storing(announced=sorted(wrong)).state
    verdict.problems = [event.message for key, event in wrong.items() if key != "not_ready"]
    return verdict


def _respond(s: Situation, verdict: Verdict) -> tuple[Situation, list[Condition]]:
    """Fail over, or say why not, or repair."""
    evidence = evidence_of_death(s)
    silence = None if s.primary else grounds_for_failover(s)
    if not (evidence or silence):
        if s.may_repair:
            s, verdict.changes = repair.plan(s)
            verdict.row = None if membership.promoted_by_hand(s) else protection.row_to_commit(s)
            if due := healing.next_rebuild(s, promotion.AUTOMATIC):
                verdict.rebuild = Plan(due[0], [f"{due[1]}, and rejoin is rebuild"])
        return s, []
    verdict.changes = repair.fence_zombies(s) if s.may_repair else []
    if membership.promoted_by_hand(s):
        return s, []
    if evidence is None:
        advice = f". If it is, run `tillerman failover {s.name}`" if s.settings.managed else ""
        message = f"{silence}. No replica is placed to confirm that it is dead, so nothing is promoted{advice}"
        return s, [condition("primary_unreachable", "page", message, s.state.primary)]
    try:
        if s.settings.mode != "auto":
            raise Refused("mode_forbids", _what_auto_would_do(s))
        verdict.failover = promotion.plan_failover(s, promotion.AUTOMATIC)
    except Refused as refusal:
        message = f"the primary is dead and nothing is promoted: {refusal}. Evidence: {evidence}"
        return s, [(f"refused:{refusal.code}", condition("promotion_refused", "page", message, s.state.primary)[1])]
    return s, []


def _watch_readiness(s: Situation) -> tuple[Situation, list[Condition]]:
    faults = readiness.assess(s).faults
    if not faults:
        return s.storing(not_ready_since=None), []
    since = s.state.not_ready_since or s.snapshot.wall
    lasts = s.seconds_since(since) >= _ALERT_WHEN_NOT_READY_FOR * s.settings.failure_timeout
    message = f"the cluster could not fail over now: {'; '.join(faults)}"
    return s.storing(not_ready_since=since), [condition("not_ready", "warning", message)] if lasts else []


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
    if evidence := evidence_of_death(s) if s.primary else grounds_for_failover(s):
        return s.storing(operation=None), operation.ended("failed", s.snapshot.wall, evidence, "primary_died")
    if cause := will_not_open(s):
        return s.storing(operation=None), operation.ended("failed", s.snapshot.wall, cause, "primary_closed")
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


def _what_auto_would_do(s: Situation) -> str:
    mode = f"the mode is {s.settings.mode}"
    try:
        plan = promotion.choose_successor(s, promotion.AUTOMATIC.but(accept_data_loss=not s.settings.managed))
    except Refused as refusal:
        return f"{mode}, and {refusal}"
    command = f"; to do so, run `tillerman failover {s.name}`" if s.settings.managed else ""
    return f"{mode}. The replica to promote is {plan.candidate}{command}"
