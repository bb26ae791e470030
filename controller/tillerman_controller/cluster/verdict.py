"""One pass over a cluster: from a situation to a verdict."""

from dataclasses import replace

from tillerman_controller.cluster import controls, members
from tillerman_controller.model.events import Event, notice
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.verdict import Verdict
from tillerman_controller.routing import hosts
from tillerman_controller.rules import announce, conditions, membership, readiness


def decide(s: Situation) -> Verdict:
    before = s.state
    verdict = Verdict(before)
    if not s.has_looked:
        return verdict

    s = s.topology.find_primary(hosts.note_holders(s))
    if s.state.primary in s.settings.servers and not membership.identity_clash(s):
        for review in (controls.review, members.review):
            s, events = review(s)
            verdict.events += events
        s, not_ready = readiness.review(s.topology.review(_note_journal(s), verdict))
        verdict.wrong += not_ready

    verdict.wrong += [*conditions.of_logins(s), *s.topology.conditions(s)]
    verdict.wrong += [*conditions.of_certificates(s), *hosts.conditions(s)]
    wrong = {event.condition or "": event for event in verdict.wrong}
    verdict.wrong = list(wrong.values())
    verdict.events += [announce.outcome(verdict.finished, s.state)] if verdict.finished else []
    verdict.events += announce.changes(before, s) + _news_of_conditions(before.announced.conditions, wrong, s)
    verdict.state = s.state.with_parts(replace(s.state.announced, conditions=sorted(wrong)))
    return verdict


def _note_journal(s: Situation) -> Situation:
    barrier = s.snapshot.barrier
    if barrier and barrier.is_journal and s.state.journal_epoch != barrier.epoch == s.state.epoch:
        return s.with_state(replace(s.state, journal_epoch=barrier.epoch))
    return s


def _news_of_conditions(announced: list[str], wrong: dict[str, Event], s: Situation) -> list[Event]:
    events = [announce.ending(key) for key in announced if key not in wrong]
    events += [event for key, event in wrong.items() if key not in announced]
    if "not_ready" in announced and s.state.announced.not_ready_since is None and not readiness.forecast(s).obstacles:
        events.append(notice("ready", "the cluster could fail over again"))
    return events
