"""One pass over a replicating cluster: bring the stored state up to date, and then fail over, page, or repair."""

from dataclasses import replace

from tillerman_controller.model.events import condition
from tillerman_controller.model.operation import AUTOMATIC, Plan
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.topology import NoPromotion
from tillerman_controller.model.verdict import Verdict
from tillerman_controller.replication.decide import (
    channel_tls,
    death,
    errant,
    errant_notes,
    eviction,
    feeds,
    passwords,
    promotion,
    protection,
    rebuilds,
    repair,
    scheduled_events,
)
from tillerman_controller.replication.decide.primary import promoted_by_hand
from tillerman_controller.routing import routes
from tillerman_controller.rules import outcomes, permission
from tillerman_controller.rules.conditions import not_promoted
from tillerman_core.errors import Refused


def review(s: Situation, verdict: Verdict) -> Situation:
    s = errant_notes.review(errant.review(feeds.review(channel_tls.review(s))))
    s = _route(protection.review(eviction.review(passwords.review(s))))
    s, missed_events = scheduled_events.review(s)
    verdict.events += missed_events
    if s.state.operation:
        s = outcomes.follow(s, verdict, _sign_of_loss(s), death.will_not_open(s))
    verdict.inspections, verdict.changes = errant_notes.inspections(s), repair.fences(s)
    if not _sign_of_loss(s):
        return _repair(s, verdict)
    answer = answer_to_loss(s)
    if isinstance(answer, NoPromotion):
        verdict.wrong.append(answer.page)
    else:
        verdict.failover = answer
    return s


def _route(s: Situation) -> Situation:
    """A primary becomes the writer once it takes writes. Until then the route's writer stays."""
    old = s.state.route
    if s.primary and s.primary.group and not s.primary.group.has_majority:
        return routes.publish(s, None)
    if s.primary and s.primary_is_open and not s.primary.read_only:
        return routes.publish(s, s.state.primary)
    return routes.publish(s, old.writer if old.writer in s.settings.servers else None, old.hold) if old else s


def _sign_of_loss(s: Situation) -> str | None:
    return death.evidence_of_death(s) or death.unconfirmed_silence(s)


def _repair(s: Situation, verdict: Verdict) -> Situation:
    if s.may_repair:
        s, verdict.changes = repair.plan(s)
        verdict.row = None if promoted_by_hand(s) else protection.row_to_commit(s)
        if due := rebuilds.next_rebuild(s, AUTOMATIC):
            verdict.rebuild = Plan(due[0], [f"{due[1]}, and rejoin is rebuild"])
        verdict.switchover = promotion.replace_closed_primary(s)
    verdict.row = verdict.row or protection.probe_to_commit(s)
    return s


def answer_to_loss(s: Situation) -> Plan | NoPromotion | None:
    """None if someone has promoted a server by hand, which has a page of its own."""
    if promoted_by_hand(s):
        return None
    evidence = death.evidence_of_death(s)
    if s.state.foreign and s.state.foreign.kind == "group_replication":
        outlook = "If the group has a majority it elects another primary, which is followed"
    elif evidence is None:
        advice = f". If it is, run `tillerman failover {s.name}`" if s.settings.managed else ""
        outlook = f"No replica is placed to confirm that it is dead, so nothing is promoted{advice}"
    elif s.settings.mode != "auto":
        return not_promoted(s, Refused("mode_forbids", _what_auto_would_do(s)), evidence)
    else:
        try:
            return promotion.plan_failover(s, AUTOMATIC)
        except Refused as refusal:
            return not_promoted(s, refusal, evidence)
    message = f"{_sign_of_loss(s)}. {outlook}"
    return NoPromotion(condition("primary_unreachable", "page", message, s.state.primary), message)


def _what_auto_would_do(s: Situation) -> str:
    if unmanaged := permission.why_unmanaged(s):
        return unmanaged
    mode = f"the mode is {s.settings.mode}"
    try:
        plan = promotion.choose_successor(s, replace(AUTOMATIC, accept_data_loss=not s.settings.managed))
    except Refused as refusal:
        return f"{mode}, and {refusal}"
    command = f"; to do so, run `tillerman failover {s.name}`" if s.settings.managed else ""
    return f"{mode}. The replica to promote is {plan.candidate}{command}"
