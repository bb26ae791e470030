"""One pass over a replicating cluster: bring the stored state up to date, and then fail over, page, or repair."""

from dataclasses import replace

from tillerman_controller.model.operation import AUTOMATIC, Plan
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.topology import NoPromotion
from tillerman_controller.model.verdict import Verdict
from tillerman_controller.replication.decide import (
    backlog,
    barriers,
    channel_tls,
    death,
    errant,
    errant_notes,
    eviction,
    feeds,
    former_primaries,
    passwords,
    promotion,
    protection,
    rebuilds,
    repair,
    rewinds,
    scheduled_events,
    sickness,
)
from tillerman_controller.replication.decide.primary import promoted_by_hand
from tillerman_controller.routing import routes
from tillerman_controller.rules import outcomes, permission
from tillerman_controller.rules.conditions import not_promoted
from tillerman_core.conditions import Condition
from tillerman_core.errors import Refused
from tillerman_core.refusals import Refusal


def review(situation: Situation, verdict: Verdict) -> Situation:
    situation = _review(backlog.review(situation), verdict)
    # Of several changes to one server, the first is made.
    verdict.changes = [*backlog.restorations(situation), *verdict.changes]
    return situation


def _review(situation: Situation, verdict: Verdict) -> Situation:
    situation = errant_notes.review(errant.review(feeds.review(channel_tls.review(situation))))
    situation = eviction.review(passwords.review(former_primaries.review(situation)))
    # One pass chooses between leaving the primary and degrading it, so the two never race.
    situation = _route(protection.review(situation, may_degrade=sickness.move(situation) is None))
    situation, missed_events = scheduled_events.review(situation)
    verdict.events += missed_events
    if situation.state.operation:
        situation = outcomes.follow(situation, verdict, _sign_of_loss(situation), death.will_not_open(situation))
    verdict.inspections, verdict.changes = errant_notes.inspections(situation), repair.fences(situation)
    if not _sign_of_loss(situation):
        return _repair(situation, verdict)
    answer = answer_to_loss(situation)
    if isinstance(answer, NoPromotion):
        verdict.wrong.append(answer.page)
    else:
        verdict.failover = answer
    return situation


def _route(situation: Situation) -> Situation:
    """Publish the route. A primary becomes the writer once it takes writes; until then the old writer stays."""
    old = situation.state.route
    if situation.primary and situation.primary.group and not situation.primary.group.has_majority:
        return routes.publish(situation, None)
    if situation.primary and situation.primary_is_open and not situation.primary.read_only:
        return routes.publish(situation, situation.state.primary)
    return (
        routes.publish(situation, old.writer if old.writer in situation.settings.servers else None, old.hold)
        if old
        else situation
    )


def _sign_of_loss(situation: Situation) -> str | None:
    return death.evidence_of_death(situation) or death.unconfirmed_silence(situation)


def _repair(situation: Situation, verdict: Verdict) -> Situation:
    if situation.may_repair:
        situation, verdict.changes = repair.plan(situation)
        verdict.row = None if promoted_by_hand(situation) else barriers.row_to_commit(situation)
        if due := rebuilds.next_rebuild(situation, AUTOMATIC):
            verdict.rebuild = Plan(due[0], [f"{due[1]}, and rejoin is rebuild"])
        verdict.rewind = rewinds.next_rewind(situation)
        verdict.switchover, verdict.move = promotion.replace_closed_primary(situation), sickness.move(situation)
    verdict.row = verdict.row or barriers.probe_to_commit(situation)
    return situation


def answer_to_loss(situation: Situation) -> Plan | NoPromotion | None:
    """Return a failover plan, or the page that says why not. None after a promotion by hand, which has its own page."""
    if promoted_by_hand(situation):
        return None
    evidence = death.evidence_of_death(situation)
    if situation.state.foreign and situation.state.foreign.kind == "group_replication":
        outlook = "If the group has a majority it elects another primary, which is followed"
    elif evidence is None:
        advice = f". If it is, run `tillerman failover {situation.name}`" if situation.settings.managed else ""
        outlook = f"No replica is placed to confirm that it is dead, so nothing is promoted{advice}"
    elif situation.settings.mode != "auto":
        return not_promoted(situation, Refusal.MODE_IS_NOT_AUTO(outlook=_what_auto_would_do(situation)), evidence)
    else:
        try:
            return promotion.plan_failover(situation, AUTOMATIC)
        except Refused as refusal:
            return not_promoted(situation, refusal, evidence)
    sign = _sign_of_loss(situation)
    page = situation.report(Condition.PRIMARY_UNREACHABLE, situation.state.primary, evidence=sign, outlook=outlook)
    return NoPromotion(page, page.message)


def _what_auto_would_do(situation: Situation) -> str:
    settings = situation.settings
    if unmanaged := permission.why_unmanaged(situation):
        return unmanaged
    mode = f"the mode is {settings.mode}"
    try:
        plan = promotion.choose_successor(situation, replace(AUTOMATIC, accept_data_loss=not settings.managed))
    except Refused as refusal:
        return f"{mode}, and {refusal}"
    command = f"; to do so, run `tillerman failover {situation.name}`" if settings.managed else ""
    return f"{mode}. The replica to promote is {plan.candidate}{command}"
