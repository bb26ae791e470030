"""A primary that is alive and of no use to clients, and the plan to leave it.

While it logs its commits and waits for an acker, stopping the receivers makes a failover lossless. So it need not be
dead to be replaced, and the plan asks for the same proof as after a death. A slow primary is not sick, nor is one that
a person has locked.
"""

from dataclasses import replace
from typing import NamedTuple

from tillerman_controller.model.operation import HAND_OVER, MOVE, OperationKind, Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import (
    acker_set,
    acknowledgements,
    death,
    preparedness,
    primary,
    promotion,
)
from tillerman_controller.replication.decide.assessment import ReplicaAssessment
from tillerman_controller.routing import reach
from tillerman_controller.rules import permission
from tillerman_core.errors import Refused
from tillerman_core.refusals import Refusal

# In units of failure_timeout. A stall is first seen when no commit has ended for most of another.
_WAITING_FOR, _STALLED_FOR = 2, 1.2
# To log a transaction takes no longer than it took to make. This many times as long is allowed.
_COMMIT_PER_WORK = 2
# In seconds.
_LARGE_COMMIT_IS_PAGED_AFTER = 60


class Sickness(NamedTuple):
    remedy: OperationKind
    evidence: str
    request: Request = MOVE


def of_disk(situation: Situation) -> Sickness | None:
    """No commit ends, because of a hung or full disk."""
    status, track = situation.primary, situation.primary_track
    if status is None or status.waits_for_disk_after is None or track.last is None or track.stalled_since is None:
        return None
    patience = _STALLED_FOR * situation.settings.failure_timeout + _COMMIT_PER_WORK * status.waits_for_disk_after
    is_overdue = track.last.answered_at - track.stalled_since >= patience
    return Sickness("failover", cause) if is_overdue and (cause := death.stall(situation)) else None


def may_be_a_large_commit(situation: Situation) -> bool:
    """Whether commits wait behind one whose transaction ran for long enough to explain that, for the time being."""
    status, since = situation.primary, situation.primary_track.stalled_since
    if status is None or since is None or not status.waits_for_disk_after or of_disk(situation):
        return False
    return situation.snapshot.now - since < _LARGE_COMMIT_IS_PAGED_AFTER


def of_replication(situation: Situation) -> Sickness | None:
    """Its commits wait, because the network lets no replica receive them. This is due no later than a degrade."""
    settings, waited = situation.settings, acknowledgements.commits_have_waited(situation)
    patience = min(_WAITING_FOR * settings.failure_timeout, settings.degrade_after)
    if situation.primary is None or situation.primary.connections_full or not waited or waited < patience:
        return None
    trying = {name: source for name, source in death.listeners(situation).items() if name not in situation.locked_out}
    is_cut = all(situation.quiet_for(name) >= patience / 2 and not own.source_answered for name, own in trying.items())
    evidence = f"no replica receives from {situation.state.primary}, and its commits have waited {patience:g} s"
    return Sickness("failover", evidence) if trying and is_cut else None


def of_proxies(situation: Situation) -> Sickness | None:
    name = situation.primary_name
    if not reach.is_cut_from_every_host(situation, name):
        return None
    return Sickness("switchover", f"no proxy host reaches {name} ({', '.join(reach.hosts_cut_from(situation, name))})")


def of_shutdown(situation: Situation) -> Sickness | None:
    if situation.primary is None or not situation.primary.is_stopping:
        return None
    return Sickness("switchover", f"the host of {situation.state.primary} is about to stop it", HAND_OVER)


def move(situation: Situation) -> tuple[OperationKind, Request, Plan] | None:
    """The operation that leaves a sick primary now, if any."""
    found = of_disk(situation) or of_replication(situation) or of_proxies(situation) or of_shutdown(situation)
    answer = found and plan_or_refusal(situation, found)
    return (found.remedy, found.request, answer) if found and isinstance(answer, Plan) else None


def is_about_to_be_left(situation: Situation) -> bool:
    """Whether a stall will be answered with a move in a moment, so that nobody has to be paged for it."""
    is_plain_stall = situation.primary is not None and situation.primary.waits_for_disk_after == 0
    return is_plain_stall and isinstance(plan_or_refusal(situation, Sickness("failover", "")), Plan)


def plan_or_refusal(situation: Situation, sickness: Sickness) -> Plan | Refused | None:
    """None where nothing is ever moved unasked: outside `auto`, or while a person or repair has the primary closed."""
    is_open = situation.primary is not None and situation.primary_is_open and not situation.primary.read_only
    if situation.settings.mode != "auto" or not is_open or primary.promoted_by_hand(situation):
        return None
    try:
        permission.check_may_operate(situation)
        if hindrance := permission.hindrance_to_automatic(situation, sickness.request):
            return hindrance
        if sickness.remedy == "switchover":
            return replace(promotion.plan_switchover(situation, sickness.request), evidence=sickness.evidence)
        permission.check_proxies_would_follow(situation)
        plan = promotion.choose_successor(situation, sickness.request)
    except Refused as refusal:
        return refusal
    if sickness == of_replication(situation) and not _can_be_protected(situation, plan.candidate):
        return Refusal.NO_BETTER_PLACE(server=plan.candidate)
    return replace(plan, evidence=sickness.evidence)


def _can_be_protected(situation: Situation, candidate: str) -> bool:
    """Whether enough ackers would be left. A successor that had to degrade at once would be no better a place."""
    others = acker_set.wanted_ackers(situation) - {candidate}
    sound = [name for name in others if not ReplicaAssessment(situation, name).shortcoming_as_acker()]
    return len(sound) >= situation.settings.acks and not preparedness.refused_followers(situation, candidate)
