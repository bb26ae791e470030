"""What would happen if the primary died now. This simulates the death, and asks for the plan of a failover."""

from collections.abc import Iterator
from dataclasses import replace

from tillerman_controller.model.operation import AUTOMATIC
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.snapshot import Track
from tillerman_controller.model.topology import Forecast, NoPromotion
from tillerman_controller.replication.decide import (
    acknowledgements,
    backlog,
    candidates,
    eviction,
    feeds,
    passwords,
    preparedness,
    promotion,
    review,
)
from tillerman_controller.replication.decide.assessment import ReplicaAssessment
from tillerman_core.errors import Refused
from tillerman_core.observation import ServerError


def of(situation: Situation, so_far: Forecast) -> Forecast:
    # Collect the faults separately, because a plan stops at its first obstacle and people want to see them all.
    faults, choices = [*so_far.faults, *_every_fault(situation)], list(so_far.choices)
    if not situation.wants_semi_sync and (doubt := promotion.doubt_about_data(situation)):
        choices.append(doubt.cause)
    if wait := _wait_for_an_acker(situation):
        # With too few members, that is what the settings ask for.
        (faults if len(situation.others) > situation.settings.acks else choices).append(wait)
    # The replicas were read at different moments, so which of them has received most says nothing yet.
    try:
        if faults or choices:
            best = candidates.choose(situation, AUTOMATIC, by_received=False).candidate
            return Forecast(best, [], faults, choices, backlog.expected_outage(situation, best))
        plan = promotion.plan_failover(_without_primary(situation), AUTOMATIC, by_received=False)
    except Refused as refusal:
        return Forecast(None, [], [*faults, str(refusal)], choices)
    return Forecast(
        plan.candidate, [plan.proof, *plan.choice], outage=backlog.expected_outage(situation, plan.candidate)
    )


def _every_fault(situation: Situation) -> Iterator[str]:
    if (effect := feeds.stranding(situation)) and not situation.settings.strand_feeds:
        yield f"{effect}; to allow that, set strand_feeds"
    if (doubt := promotion.doubt_about_data(situation) if situation.wants_semi_sync else None) is not None:
        yield doubt.cause
    elif acknowledgements.is_unheard(situation):
        yield f"commits on {situation.state.primary} wait, and too few ackers hear it"
    ackers = sorted(situation.state.protection.ackers.keys() & set(situation.others))
    if ackers and all(_is_behind_a_lock(situation, name) for name in ackers):
        yield f"it would wait for as long as a lock holds up the applier of {' and '.join(ackers)}"
    for name in ackers:
        if situation.status(name) is None:
            if doubt and eviction.shares_account(situation, name):
                yield f"{name} cannot be evicted, since it has no replication account of its own"
        elif obstacle := ReplicaAssessment(situation, name).obstacle_to_passing_on():
            # Even if it holds no such write now, it will after the next commit that it alone receives.
            yield f"{name} could be the only holder of an acknowledged write, and it {obstacle}"
        elif passwords.is_pending(situation, name) and situation.may_repair:
            yield f"{name} is being given a new replication password"
        elif ReplicaAssessment(situation, name).obstacle_to_promotion() and (
            obstacle := preparedness.refused_followers(situation, name)
        ):
            yield f"{name} could have to pass an acknowledged write on, and it {obstacle}"


def _wait_for_an_acker(situation: Situation) -> str | None:
    """Why a successor would be promoted, and then take no write."""
    settings = situation.settings
    if not (situation.wants_semi_sync and settings.without_ackers == "block"):
        return None
    bars = {name: ReplicaAssessment(situation, name).bar_to_acknowledging() for name in situation.others}
    # One that does not replicate yet may still turn out to have diverged.
    able = [name for name, status in situation.replicas() if situation.follows_primary(status) and not bars[name]]
    if len(able) > settings.acks:
        return None
    causes = "".join(f"; {name} {bar or 'does not replicate yet'}" for name, bar in bars.items() if name not in able)
    return f"too few replicas would be left to acknowledge a new primary's commits, and without_ackers is block{causes}"


def _is_behind_a_lock(situation: Situation, name: str) -> bool:
    status = situation.status(name)
    return bool(status and status.source and status.source.applier_waits_for_lock and situation.is_stuck(name))


def is_lossless(situation: Situation) -> bool:
    return situation.wants_semi_sync and promotion.doubt_about_data(situation) is None


def rehearse_loss(situation: Situation) -> tuple[Situation, NoPromotion] | None:
    dead = _without_primary(situation)
    answer = None if situation.state.foreign else review.answer_to_loss(dead)
    return (dead, answer) if isinstance(answer, NoPromotion) else None


def _without_primary(situation: Situation) -> Situation:
    snapshot = situation.snapshot
    name, now = situation.primary_name, snapshot.now
    tracks = dict(snapshot.servers) | {other: _orphaned(snapshot.servers[other]) for other, _ in situation.replicas()}
    tracks[name] = tracks[name].failed(now, ServerError("refused", "it refuses connections"), now)
    return replace(situation, snapshot=replace(snapshot, servers=tracks))


def _orphaned(track: Track) -> Track:
    assert track.last and track.last.status.source
    source = track.last.status.source
    source = replace(source, receiver="connecting") if source.receiver == "running" else source
    return replace(track, last=replace(track.last, status=replace(track.last.status, source=source)))
