"""One pass over a cluster."""

from dataclasses import dataclass, field

from tillerman_controller.cluster import controls
from tillerman_controller.galera.decide import health, view, writer
from tillerman_controller.model.changes import AnyChange, CommitRow, Inspect
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import ClusterState, Event, Operation
from tillerman_controller.replication.decide import (
    channel_tls,
    conditions,
    errant,
    eviction,
    feeds,
    foreign,
    healing,
    history,
    passwords,
    promotion,
    protection,
    readiness,
    repair,
    scheduled_events,
)
from tillerman_controller.replication.decide.conditions import Condition, condition
from tillerman_controller.replication.decide.death import evidence_of_death, unconfirmed_silence, will_not_open
from tillerman_controller.replication.decide.promotion import Plan
from tillerman_controller.routing import hosts, routes
from tillerman_controller.rules import announce, membership
from tillerman_core.errors import Refused

# In units of failure_timeout. A barrier or a restarted receiver takes less.
_ALERT_WHEN_NOT_READY_FOR = 2
NOT_PROMOTED = "the primary is dead and nothing is promoted: "


@dataclass
class Verdict:
    """`state` is stored before any change starts."""

    state: ClusterState
    events: list[Event] = field(default_factory=list)
    changes: list[AnyChange] = field(default_factory=list)
    row: CommitRow | None = None
    inspections: list[Inspect] = field(default_factory=list)
    failover: Plan | None = None
    switchover: Plan | None = None
    rebuild: Plan | None = None
    finished: Operation | None = None
    # What is wrong now, announced or not.
    wrong: list[Event] = field(default_factory=list)


def decide(s: Situation) -> Verdict:
    before = s.state
    verdict = Verdict(before)
    if not s.has_looked:
        return verdict
    wrong: dict[str, Event] = {}

    s = membership.forget_renamed(foreign.review(hosts.note_holders(s)))
    clash = membership.identity_clash(s)
    if not clash:
        s = writer.find(view.note_transfers(view.note_split(s))) if s.is_galera else membership.find_primary(s)
    if s.state.primary in s.settings.servers and not clash:
        s = membership.overtake_agents(membership.note_identities(history.review(s)))
        s, verdict.events = controls.review(s)
        s, found = (_review_galera if s.is_galera else _review_replication)(_note_journal(s), verdict)
        s, not_ready = _watch_readiness(s)
        wrong = dict(found + not_ready)

    wrong |= conditions.of(s)
    verdict.events += [announce.outcome(verdict.finished, s.state)] if verdict.finished else []
    verdict.events += announce.changes(before, s)
    verdict.wrong = [event.but(condition=key) for key, event in wrong.items()]
    verdict.events += [announce.ending(key) for key in before.announced if key not in wrong]
    verdict.events += [event for event in verdict.wrong if event.condition not in before.announced]
    if "not_ready" in before.announced and s.state.not_ready_since is None and not readiness.assess(s).reasons:
        verdict.events.append(Event(kind="ready", severity="notice", message="the cluster could fail over again"))
    verdict.state = s.storing(announced=sorted(wrong)).state
    return verdict


def _review_replication(s: Situation, verdict: Verdict) -> tuple[Situation, list[Condition]]:
    s = healing.review(errant.review(feeds.review(channel_tls.review(s))))
    s = routes.review(protection.review(eviction.review(passwords.review(s))))
    s, missed_events = scheduled_events.review(s)
    verdict.events += missed_events
    if s.state.operation:
        death = evidence_of_death(s) or unconfirmed_silence(s)
        s, verdict.finished = _follow_operation(s, death, will_not_open(s))
    verdict.inspections = healing.inspections(s)
    return respond(s, verdict)


def _review_galera(s: Situation, verdict: Verdict) -> tuple[Situation, list[Condition]]:
    at_work = writer.can_commit(s, s.state.primary)
    doubt = None if at_work else s.state.history_doubt or writer.doubt_about_history(s)
    s = s.storing(protected=health.is_protected(s), history_doubt=doubt, closed_since=None)
    s = s.storing(member_boots=writer.member_boots(s)) if at_work else s
    s, found = (s, []) if s.state.operation or view.split_may_pass(s) else _move_writer(s, verdict)
    no_quorum = None if view.primaries(s) else "there is no primary component"
    s, verdict.finished = _follow_operation(routes.review(s), writer.evidence_of_loss(s) or no_quorum, None)
    if s.settings.managed and s.state.journal_epoch < s.state.epoch and at_work:
        verdict.row = CommitRow(s.state.primary or "", s.state.epoch, s.state.barrier_round, is_journal=True)
    return s, found


def _move_writer(s: Situation, verdict: Verdict) -> tuple[Situation, list[Condition]]:
    evidence = writer.evidence_of_loss(s)
    try:
        if evidence and s.settings.mode == "manual":
            raise Refused("mode_forbids", f"the mode is manual; run `tillerman failover {s.name}`")
        verdict.failover = writer.plan_failover(s, promotion.AUTOMATIC) if evidence else None
    except Refused as refusal:
        return s, [_refusal(s, refusal, evidence or "")]
    if s.settings.mode != "manual" and not (evidence or promotion.hindrance_to_automatic(s)):
        verdict.switchover = writer.relief(s)
    # In observe mode, the route shows what would be done.
    if not s.may_operate and (plan := verdict.failover or verdict.switchover):
        verdict.failover = verdict.switchover = None
        s = writer.promote(s, plan.candidate)
    return s, []


def _refusal(s: Situation, refusal: Refused, evidence: str) -> Condition:
    message = f"{NOT_PROMOTED}{refusal}. Evidence: {evidence}"
    return f"refused:{refusal.code}", condition("promotion_refused", "page", message, s.state.primary)[1]


def respond(s: Situation, verdict: Verdict) -> tuple[Situation, list[Condition]]:
    """Fail over, or say why not, or repair."""
    evidence = evidence_of_death(s)
    silence = None if s.primary else unconfirmed_silence(s)
    verdict.changes = repair.fences(s)
    if not (evidence or silence):
        if s.may_repair:
            s, verdict.changes = repair.plan(s)
            verdict.row = None if membership.promoted_by_hand(s) else protection.row_to_commit(s)
            if due := healing.next_rebuild(s, promotion.AUTOMATIC):
                verdict.rebuild = Plan(due[0], [f"{due[1]}, and rejoin is rebuild"])
            verdict.switchover = promotion.replace_closed_primary(s)
        verdict.row = verdict.row or protection.probe_to_commit(s)
        return s, []
    if membership.promoted_by_hand(s):
        return s, []
    if s.state.foreign and s.state.foreign.kind == "group_replication":
        message = f"{evidence or silence}. If the group has a majority it elects another primary, which is followed"
        return s, [condition("primary_unreachable", "page", message, s.state.primary)]
    if evidence is None:
        advice = f". If it is, run `tillerman failover {s.name}`" if s.settings.managed else ""
        message = f"{silence}. No replica is placed to confirm that it is dead, so nothing is promoted{advice}"
        return s, [condition("primary_unreachable", "page", message, s.state.primary)]
    try:
        if s.settings.mode != "auto":
            raise Refused("mode_forbids", _what_auto_would_do(s))
        verdict.failover = promotion.plan_failover(s, promotion.AUTOMATIC)
    except Refused as refusal:
        return s, [_refusal(s, refusal, evidence)]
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


def _follow_operation(s: Situation, death: str | None, closure: str | None) -> tuple[Situation, Operation | None]:
    """Past its commit point, an operation is finished by ordinary repair."""
    operation, route = s.state.operation, s.state.route
    if operation is None or route is None:
        return s, None
    if death:
        return s.storing(operation=None), operation.ended("failed", s.snapshot.wall, death, "primary_died")
    if closure:
        return s.storing(operation=None), operation.ended("failed", s.snapshot.wall, closure, "primary_closed")
    if route.writer != s.state.primary or route.epoch != s.state.epoch:
        return s, None
    if operation.steps[-1].name != "route":
        return s.storing(operation=operation.in_step("route", s.snapshot.wall)), None
    waited = (s.snapshot.wall - operation.steps[-1].started_at).total_seconds()
    reports = {name: one.report.clusters[s.name] for name, one in s.live_agents().items() if one.report.proxy_healthy}
    behind = [name for name, report in reports.items() if report.writer != route.writer]
    if behind and waited < s.settings.failure_timeout:
        return s, None
    operation = operation.but(
        proxy_seconds={name: one.proxy_seconds for name, one in reports.items() if name not in behind}
    )
    if behind:
        operation = operation.with_detail(f"not confirmed by {', '.join(behind)}")
    return s.storing(operation=None), operation.ended("succeeded", s.snapshot.wall)


def _what_auto_would_do(s: Situation) -> str:
    if unmanaged := foreign.describe(s):
        return unmanaged
    mode = f"the mode is {s.settings.mode}"
    try:
        plan = promotion.choose_successor(s, promotion.AUTOMATIC.but(accept_data_loss=not s.settings.managed))
    except Refused as refusal:
        return f"{mode}, and {refusal}"
    command = f"; to do so, run `tillerman failover {s.name}`" if s.settings.managed else ""
    return f"{mode}. The replica to promote is {plan.candidate}{command}"
