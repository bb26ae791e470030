"""One pass over a cluster: from a situation to a verdict."""

from dataclasses import replace

from tillerman_controller.cluster import controls, members
from tillerman_controller.model.events import Event, notice
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.verdict import Verdict
from tillerman_controller.routing import hosts
from tillerman_controller.rules import announce, conditions, controllers, membership, readiness


def decide(situation: Situation) -> Verdict:
    before = situation.state
    verdict = Verdict(before)
    if not situation.has_looked:
        return verdict

    situation = situation.topology.find_primary(hosts.note_holders(controllers.review(situation)))
    if situation.state.primary in situation.settings.servers and not membership.identity_clash(situation):
        for review in (controls.review, members.review):
            situation, events = review(situation)
            verdict.events += events
        situation, not_ready = readiness.review(situation.topology.review(_note_journal(situation), verdict))
        verdict.wrong += not_ready

    verdict.wrong += [*conditions.of_logins(situation), *situation.topology.conditions(situation)]
    verdict.wrong += [*conditions.of_certificates(situation), *hosts.conditions(situation)]
    verdict.wrong += controllers.conditions(situation)
    wrong = {event.condition or "": event for event in verdict.wrong}
    verdict.wrong = list(wrong.values())
    verdict.events += [announce.outcome(verdict.finished, situation.state)] if verdict.finished else []
    verdict.events += announce.changes(before, situation) + _news_of_conditions(
        before.announced.conditions, wrong, situation
    )
    verdict.state = situation.state.with_parts(replace(situation.state.announced, conditions=sorted(wrong)))
    return verdict


def _note_journal(situation: Situation) -> Situation:
    barrier = situation.snapshot.barrier
    if barrier and barrier.is_journal and situation.state.journal_epoch != barrier.epoch == situation.state.epoch:
        return situation.with_state(replace(situation.state, journal_epoch=barrier.epoch))
    return situation


def _news_of_conditions(announced: list[str], wrong: dict[str, Event], situation: Situation) -> list[Event]:
    events = [announce.ending(key) for key in announced if key not in wrong]
    events += [event for key, event in wrong.items() if key not in announced]
    if (
        "not_ready" in announced
        and situation.state.announced.not_ready_since is None
        and not readiness.forecast(situation).obstacles
    ):
        events.append(notice("ready", "the cluster could fail over again"))
    return events
