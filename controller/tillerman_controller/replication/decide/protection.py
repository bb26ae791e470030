"""Whether the cluster is protected, and when it degrades.

While the cluster is protected, two things hold:
- every replica that can acknowledge a commit is in the stored set;
- every acknowledged write has reached `acks` members of the set.
So any `members - acks + 1` proven members hold all acknowledged writes between them. `acker_set.py` keeps
the set, and `barriers.py` has the proof.
"""

from dataclasses import replace

from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import acker_set, acknowledgements, barriers
from tillerman_core.observation import ServerStatus


def review(situation: Situation, may_degrade: bool = True) -> Situation:
    if not (situation.settings.managed and situation.wants_semi_sync):
        return situation.with_parts(situation.state.protection.left_alone())
    situation = acker_set.note_relay_logs(acker_set.review_members(situation))
    primary = situation.settled(situation.state.primary)
    if primary is None:
        return situation
    if situation.state.protection.semi_sync == "as_found":
        if primary.semi_sync.source_on:
            # Stop here for this pass, so that a later degrade shows as a change of state and is paged.
            return (
                situation.with_parts(situation.state.protection.with_semi_sync("strict"))
                if _may_make_strict(situation, primary)
                else situation
            )
        situation = situation.with_parts(replace(situation.state.protection, semi_sync="off"))
    situation = _review_semi_sync(situation, primary)
    situation = _review_degrade(situation, primary) if may_degrade else situation
    barrier = barriers.current_barrier(situation)
    can_pass = acknowledgements.semi_sync_is_strict(situation, primary) and not barriers.evidence_has_run_out(situation)
    return barriers.pass_barrier(situation, primary, barrier) if barrier and can_pass else situation


def _may_make_strict(situation: Situation, primary: ServerStatus) -> bool:
    """Whether to make the semi-sync that was found on strict. Turning it off would release the waiting commits.

    Laxer settings stay if strict ones would block commits that now succeed, unless `without_ackers` is block.
    """
    settings = situation.settings
    found = primary.semi_sync
    is_as_strict = found.source_lossless and found.wait_count >= settings.acks
    stops_nothing = (
        is_as_strict
        or _enough_keep_up(situation)
        or acknowledgements.commits_have_waited(situation) >= settings.failure_timeout
    )
    return acknowledgements.can_wait_for_acks(situation, primary) and (
        stops_nothing or settings.without_ackers == "block"
    )


def _review_semi_sync(situation: Situation, primary: ServerStatus) -> Situation:
    """Mark the cluster unprotected if the primary may have acknowledged a write that the ackers lack.

    The signs are a lax semi-sync, a commit with no acknowledgement, an unknown acker, and no recent proof of a commit.
    """
    protection = situation.state.protection
    semi_sync = primary.semi_sync
    counter_moved = semi_sync.unacknowledged_commits != protection.unacknowledged_commits
    if primary.read_only and not situation.primary_is_open:
        # The primary has taken no client's write since it started, so the ackers still hold every write.
        is_outdated = counter_moved or (
            barriers.current_barrier(situation) and not acknowledgements.semi_sync_is_strict(situation, primary)
        )
        recounted = protection.counting_from(semi_sync.unacknowledged_commits)
        return situation.with_parts(recounted) if is_outdated else situation
    # A replica that reconnects is counted twice for a moment, so two polls must agree.
    before = situation.primary_track.previous
    stranger = all(
        acknowledgements.has_unknown_ackers(situation, status, protection.ackers)
        for status in (primary, before.status if before else primary)
    )
    doubt = (
        not acknowledgements.semi_sync_is_strict(situation, primary)
        or stranger
        or barriers.evidence_has_run_out(situation)
    )
    if (counter_moved and not doubt) or (doubt and (protection.protected or barriers.current_barrier(situation))):
        return situation.with_parts(protection.counting_from(semi_sync.unacknowledged_commits).unprotected())
    return situation


def _review_degrade(situation: Situation, primary: ServerStatus) -> Situation:
    protection, settings = situation.state.protection, situation.settings
    if not situation.may_repair:
        return situation
    if protection.degraded:
        blocks = settings.without_ackers == "block" and situation.state.journal_epoch > 0
        may_wait_again = acknowledgements.can_wait_for_acks(situation, primary) and (
            _enough_keep_up(situation) or blocks
        )
        return situation.with_parts(protection.with_semi_sync("strict")) if may_wait_again else situation
    waited_out = acknowledgements.commits_have_waited(
        situation
    ) >= settings.degrade_after and not acknowledgements.ackers_are_receiving(situation)
    sent_away = any(map(situation.is_away, protection.ackers)) and len(acker_set.staying(situation)) < settings.acks
    if settings.without_ackers == "degrade" and (waited_out or sent_away):
        return situation.with_parts(protection.with_semi_sync("off"))
    return situation


def _enough_keep_up(situation: Situation) -> bool:
    in_service = [
        name
        for name in acknowledgements.connected_ackers(situation)
        if not (situation.is_away(name) or situation.is_quarantined(name))
    ]
    return sum(acknowledgements.keeps_up(situation, name) for name in in_service) >= situation.settings.acks


def why_unprotected(situation: Situation) -> str:
    if situation.state.protection.degraded:
        return "semi-sync is off for want of ackers"
    if barriers.evidence_has_run_out(situation):
        return f"no commit on {situation.state.primary} is seen to be logged and acknowledged, not even tillerman's own"
    if situation.primary and acknowledgements.has_unknown_ackers(
        situation, situation.primary, situation.state.protection.ackers.keys() & set(situation.others)
    ):
        return "a replica that is no member acknowledges commits; turn its semi-sync off, and restart its receiver"
    return "no barrier has passed yet"
