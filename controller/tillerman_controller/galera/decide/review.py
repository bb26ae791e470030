"""One pass over a Galera cluster: note what the members say, and move the writer if it is lost or out of sync."""

from dataclasses import replace

from tillerman_controller.galera.decide import health, view, writer
from tillerman_controller.model.changes import CommitRow
from tillerman_controller.model.operation import AUTOMATIC
from tillerman_controller.model.primary import History
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.verdict import Verdict
from tillerman_controller.routing import routes
from tillerman_controller.rules import membership, outcomes, permission
from tillerman_controller.rules.conditions import not_promoted
from tillerman_core.errors import Refused


def find_primary(s: Situation) -> Situation:
    # The settings may have had the other topology until now.
    s = s.with_state(replace(s.state, foreign=None)) if s.state.foreign else s
    s = membership.forget_renamed(s.storing(History(), replace(s.state.tenure, closed_since=None)))
    if membership.identity_clash(s):
        return s
    s = writer.find(view.note_transfers(view.note_split(s)))
    return membership.overtake_agents(membership.note_identities(s)) if s.state.primary in s.settings.servers else s


def review(s: Situation, verdict: Verdict) -> Situation:
    component, is_at_work = s.state.component, view.can_commit(s, s.state.primary)
    if is_at_work:
        component = replace(component, history_doubt=None, member_boots=writer.member_boots(s))
    else:
        component = replace(component, history_doubt=component.history_doubt or writer.doubt_about_history(s))
    s = s.storing(component, replace(s.state.protection, protected=health.is_protected(s)))
    s = s if s.state.operation or view.split_may_pass(s) else _move_writer(s, verdict)
    no_quorum = None if view.primaries(s) else "there is no primary component"
    s = outcomes.follow(_route(s), verdict, writer.evidence_of_loss(s) or no_quorum)
    if s.settings.managed and s.state.journal_epoch < s.state.epoch and is_at_work:
        verdict.row = CommitRow(s.primary_name, s.state.epoch, s.state.protection.barrier_round, is_journal=True)
    return s


def _route(s: Situation) -> Situation:
    """A writer that only the controller cannot reach keeps its clients."""
    had_none = s.state.route is not None and s.state.route.writer is None
    is_lost = s.primary is not None or writer.evidence_of_loss(s) is not None or had_none
    return routes.publish(s, s.state.primary if view.can_commit(s, s.state.primary) or not is_lost else None)


def _move_writer(s: Situation, verdict: Verdict) -> Situation:
    evidence = writer.evidence_of_loss(s)
    try:
        if evidence and s.settings.mode == "manual":
            raise Refused("mode_forbids", f"the mode is manual; run `tillerman failover {s.name}`")
        verdict.failover = writer.plan_failover(s, AUTOMATIC) if evidence else None
    except Refused as refusal:
        verdict.wrong.append(not_promoted(s, refusal, evidence or "").page)
        return s
    if s.settings.mode != "manual" and not (evidence or permission.hindrance_to_automatic(s)):
        verdict.switchover = writer.relief(s)
    # In observe mode, the route shows what would be done.
    if not s.may_operate and (plan := verdict.failover or verdict.switchover):
        verdict.failover = verdict.switchover = None
        return writer.promote(s, plan.candidate)
    return s
