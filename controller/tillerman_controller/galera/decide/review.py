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
from tillerman_core.refusals import Refusal


def find_primary(situation: Situation) -> Situation:
    # The settings may have had the other topology until now.
    situation = situation.with_state(replace(situation.state, foreign=None)) if situation.state.foreign else situation
    situation = membership.forget_renamed(
        situation.with_parts(History(), replace(situation.state.tenure, closed_since=None))
    )
    if membership.identity_clash(situation):
        return situation
    situation = writer.find(view.note_transfers(view.note_split(situation)))
    return (
        membership.overtake_agents(membership.note_identities(situation))
        if situation.state.primary in situation.settings.servers
        else situation
    )


def review(situation: Situation, verdict: Verdict) -> Situation:
    component, is_at_work = situation.state.component, view.can_commit(situation, situation.state.primary)
    if is_at_work:
        component = replace(component, history_doubt=None, member_boots=writer.member_boots(situation))
    else:
        component = replace(component, history_doubt=component.history_doubt or writer.doubt_about_history(situation))
    situation = situation.with_parts(
        component, replace(situation.state.protection, protected=health.is_protected(situation))
    )
    situation = (
        situation if situation.state.operation or view.split_may_pass(situation) else _move_writer(situation, verdict)
    )
    no_quorum = None if view.primaries(situation) else "there is no primary component"
    situation = outcomes.follow(_route(situation), verdict, writer.evidence_of_loss(situation) or no_quorum)
    if situation.settings.managed and situation.state.journal_epoch < situation.state.epoch and is_at_work:
        verdict.row = CommitRow(
            situation.primary_name, situation.state.epoch, situation.state.protection.barrier_round, is_journal=True
        )
    return situation


def _route(situation: Situation) -> Situation:
    """Publish the route. A writer that only the controller cannot reach keeps its clients."""
    had_none = situation.state.route is not None and situation.state.route.writer is None
    is_lost = situation.primary is not None or writer.evidence_of_loss(situation) is not None or had_none
    return routes.publish(
        situation,
        situation.state.primary if view.can_commit(situation, situation.state.primary) or not is_lost else None,
    )


def _move_writer(situation: Situation, verdict: Verdict) -> Situation:
    evidence = writer.evidence_of_loss(situation)
    try:
        if evidence and situation.settings.mode == "manual":
            raise Refusal.MODE_IS_MANUAL(situation)
        verdict.failover = writer.plan_failover(situation, AUTOMATIC) if evidence else None
    except Refused as refusal:
        verdict.wrong.append(not_promoted(situation, refusal, evidence or "").page)
        return situation
    if situation.settings.mode != "manual" and not (evidence or permission.hindrance_to_automatic(situation)):
        verdict.switchover = writer.relief(situation)
    # In observe mode, the route shows what would be done.
    if not situation.may_operate and (plan := verdict.failover or verdict.switchover):
        verdict.failover = verdict.switchover = None
        return writer.promote(situation, plan.candidate)
    return situation
