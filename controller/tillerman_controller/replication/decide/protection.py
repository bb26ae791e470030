"""The acker set, barriers and `degrade`.

While the cluster is protected, two things hold:
- every replica that can acknowledge a commit is in the stored set;
- every acknowledged write has reached `acks` members of the set.
So any `members - acks + 1` proven members hold all acknowledged writes between them.
"""

from collections.abc import Iterable
from dataclasses import replace

from tillerman_controller.model.changes import CommitRow, ReleaseReceived
from tillerman_controller.model.operation import Request
from tillerman_controller.model.protection import Acker
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.snapshot import Barrier
from tillerman_controller.replication.decide.assessment import ReplicaAssessment
from tillerman_core.observation import ServerStatus
from tillerman_core.refusals import Refusal

# A commit that has waited this long with ackers connected may have missed its acknowledgement.
_NUDGE_AFTER_POLLS = 3
# In units of failure_timeout: how long without a commit until a probe row is written, and until protection ends.
_PROBE_AFTER, _RUNS_OUT_AFTER = 0.5, 2
# In seconds. A server gives its start time only to the second.
_START_TIMES_DIFFER_AFTER = 1.0


def wanted_ackers(situation: Situation) -> set[str]:
    """The reachable replicas that should acknowledge. One with a shortcoming does only if the others are too few."""
    if not situation.wants_semi_sync:
        return set()
    assessed, acks = {name: ReplicaAssessment(situation, name) for name in situation.others}, situation.settings.acks
    able = {name for name, replica in assessed.items() if not replica.bar_to_acknowledging()}
    sound = {name for name in able if not assessed[name].shortcoming_as_acker()}
    # Without a primary nobody hears one. While it lives, only a replica that hears it can stand in for another.
    if sum(_hears_the_primary(situation, name) or not situation.primary_is_open for name in sound) >= acks:
        return sound
    clean = {name for name in able if not situation.errant(name)}
    return clean if len(clean) >= acks else able


def connected_ackers(situation: Situation) -> list[str]:
    return [
        name
        for name, status in situation.replicas()
        if name in situation.state.protection.ackers
        and status.source
        and status.source.receiver == "running"
        and status.semi_sync.replica_on
    ]


def is_proven(situation: Situation, name: str) -> bool:
    """Whether this acker still holds everything that it has acknowledged."""
    acker, status = situation.state.protection.ackers.get(name), situation.status(name)
    if acker is None or status is None or acker.boot is None:
        return False
    lost_ground = situation.snapshot.servers[name].lost_ground_at is not None
    if situation.state.tenure.revoked and name in situation.state.channels.interrupted:
        # The failover itself may have pointed this replica at a donor, with semi-sync off.
        return acker.boot == status.boot and not lost_ground
    # Servers start with semi-sync off, which reveals even a restart too quick to change the start time.
    switched_off = acker.standing == "proven" and not status.semi_sync.replica_on
    restarted = acker.boot != status.boot or (switched_off and name in wanted_ackers(situation))
    return not (restarted or lost_ground) and situation.follows_primary(status)


def review(situation: Situation, may_degrade: bool = True) -> Situation:
    if not (situation.settings.managed and situation.wants_semi_sync):
        return situation.with_parts(situation.state.protection.left_alone())
    situation = note_relay_logs(_review_members(situation))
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
    barrier = current_barrier(situation)
    can_pass = semi_sync_is_strict(situation, primary) and not evidence_has_run_out(situation)
    return _pass_barrier(situation, primary, barrier) if barrier and can_pass else situation


def _may_make_strict(situation: Situation, primary: ServerStatus) -> bool:
    """Whether to make the semi-sync that was found on strict. Turning it off would release the waiting commits.

    Laxer settings stay if strict ones would block commits that now succeed, unless `without_ackers` is block.
    """
    settings = situation.settings
    found = primary.semi_sync
    is_as_strict = found.source_lossless and found.wait_count >= settings.acks
    stops_nothing = (
        is_as_strict or _enough_keep_up(situation) or commits_have_waited(situation) >= settings.failure_timeout
    )
    return can_wait_for_acks(situation, primary) and (stops_nothing or settings.without_ackers == "block")


def _unproven_for(situation: Situation) -> float:
    """Return how long the primary has shown no logged and acknowledged commit, in units of failure_timeout."""
    track = situation.primary_track
    if track.status is None or track.last is None or track.unproven_since is None:
        return 0.0
    return (track.last.answered_at - track.unproven_since) / situation.settings.failure_timeout


def evidence_has_run_out(situation: Situation) -> bool:
    """Whether a writable primary has for too long shown no logged and acknowledged commit, not even a probe."""
    return _unproven_for(situation) >= _RUNS_OUT_AFTER


def is_unheard(situation: Situation) -> bool:
    """Whether commits wait, and too few ackers hear the primary. What was acknowledged before is still safe."""
    if situation.primary is None or commits_have_waited(situation) < situation.settings.failure_timeout:
        return False
    return sum(_hears_the_primary(situation, name) for name in connected_ackers(situation)) < situation.settings.acks


def probe_to_commit(situation: Situation) -> CommitRow | None:
    """Return a probe row if the primary is idle. Any commit is evidence, so a busy primary needs no probe."""
    state = situation.state
    is_due = situation.primary is not None and situation.primary_is_open and _unproven_for(situation) >= _PROBE_AFTER
    if not (is_due and situation.settings.manages_replication and state.journal_epoch == state.epoch):
        return None
    return CommitRow(
        situation.primary_name, state.epoch, state.protection.barrier_round, is_journal=False, is_probe=True
    )


def semi_sync_is_strict(situation: Situation, primary: ServerStatus) -> bool:
    """Whether the cluster is not degraded, and the primary waits for `acks` replicas with no timeout."""
    semi_sync = primary.semi_sync
    return (
        not situation.state.protection.degraded
        and semi_sync.source_lossless
        and semi_sync.wait_count == situation.settings.acks
    )


def without_proof(situation: Situation, names: Iterable[str]) -> Situation:
    """Mark these ackers unproven until the next barrier, because they are about to lose their relay logs."""
    protection = situation.state.protection
    ackers = dict(protection.ackers)
    for name in ackers.keys() & set(names):
        ackers[name] = replace(ackers[name], boot=None) if ackers[name].standing == "leaving" else Acker()
    return situation if ackers == protection.ackers else situation.with_parts(protection.with_ackers(ackers))


def _review_members(situation: Situation) -> Situation:
    wanted = wanted_ackers(situation)
    ackers = dict(situation.state.protection.ackers)
    protected = situation.state.protection.protected
    locked_out = situation.locked_out
    for name in ackers.keys() - set(situation.others):
        # It was removed from the settings. The primary's count of semi-sync clients shows if it still acknowledges.
        ackers[name] = Acker(standing="leaving")
    for name in situation.others:
        status, acker = situation.settled(name), ackers.get(name)
        if status is None:
            continue
        if acker is None:
            intrudes = status.can_acknowledge and situation.follows_primary(status) and name not in locked_out
            protected = protected and not intrudes
            # A protected cluster admits only a replica that keeps up, since an unproven acker can block a failover.
            if intrudes or (name in wanted and situation.primary and not protected):
                ackers[name] = Acker()
            elif name in wanted and situation.primary and _keeps_up(situation, name):
                ackers |= _let_in(situation, name, status)
        elif name not in wanted and not status.can_acknowledge:
            ackers[name] = (
                replace(acker, standing="leaving") if is_proven(situation, name) else Acker(standing="leaving")
            )
        elif not is_proven(situation, name) or (acker.standing == "leaving" and situation.primary):
            ackers[name] = Acker()
    if not protected:
        # Drop the leaving ackers now, because the barrier that restores protection will be passed without them.
        ackers = {name: acker for name, acker in ackers.items() if acker.standing != "leaving"}
    if ackers == situation.state.protection.ackers:
        return situation
    return situation.with_parts(replace(situation.state.protection.with_ackers(ackers), protected=protected))


def _let_in(situation: Situation, name: str, status: ServerStatus) -> dict[str, Acker]:
    """A newcomer has acknowledged nothing, and so has lost nothing. A failover need not wait for its first barrier.

    That holds only if a restart would show. So a server that has just appeared waits, unless commits need it.
    """
    track = situation.snapshot.servers[name]
    if situation.snapshot.now - track.watched_since >= _START_TIMES_DIFFER_AFTER and not status.can_acknowledge:
        return {name: Acker(boot=status.boot, relay_log_marks=sorted(track.relay_log_marks))}
    return {name: Acker()} if is_unheard(situation) or status.can_acknowledge else {}


def note_relay_logs(situation: Situation) -> Situation:
    """Store the marks of each relay log that has been watched without a break, for the next controller to check."""
    changed = {
        name: marks
        for name, acker in situation.state.protection.ackers.items()
        if name in situation.others
        and (marks := sorted(situation.snapshot.servers[name].relay_log_marks)) != acker.relay_log_marks
        and is_proven(situation, name)
    }
    return situation.with_parts(situation.state.protection.with_marks(changed)) if changed else situation


def _review_semi_sync(situation: Situation, primary: ServerStatus) -> Situation:
    """Mark the cluster unprotected if the primary may have acknowledged a write that the ackers lack.

    The signs are a lax semi-sync, a commit with no acknowledgement, an unknown acker, and no recent proof of a commit.
    """
    protection = situation.state.protection
    semi_sync = primary.semi_sync
    counter_moved = semi_sync.unacknowledged_commits != protection.unacknowledged_commits
    if primary.read_only and not situation.primary_is_open:
        # The primary has taken no client's write since it started, so the ackers still hold every write.
        is_outdated = counter_moved or (current_barrier(situation) and not semi_sync_is_strict(situation, primary))
        recounted = protection.counting_from(semi_sync.unacknowledged_commits)
        return situation.with_parts(recounted) if is_outdated else situation
    # A replica that reconnects is counted twice for a moment, so two polls must agree.
    before = situation.primary_track.previous
    stranger = all(
        _has_unknown_ackers(situation, status, protection.ackers)
        for status in (primary, before.status if before else primary)
    )
    doubt = not semi_sync_is_strict(situation, primary) or stranger or evidence_has_run_out(situation)
    if (counter_moved and not doubt) or (doubt and (protection.protected or current_barrier(situation))):
        return situation.with_parts(protection.counting_from(semi_sync.unacknowledged_commits).unprotected())
    return situation


def _has_unknown_ackers(situation: Situation, primary: ServerStatus, members: Iterable[str]) -> bool:
    """Whether the primary has more semi-sync clients than there are `members` connected to it."""
    ids = {situation.state.members.server_ids.get(name) for name in members}
    return primary.semi_sync.clients > sum(follower in ids for follower in primary.followers)


def _review_degrade(situation: Situation, primary: ServerStatus) -> Situation:
    protection, settings = situation.state.protection, situation.settings
    if not situation.may_repair:
        return situation
    if protection.degraded:
        blocks = settings.without_ackers == "block" and situation.state.journal_epoch > 0
        may_wait_again = can_wait_for_acks(situation, primary) and (_enough_keep_up(situation) or blocks)
        return situation.with_parts(protection.with_semi_sync("strict")) if may_wait_again else situation
    waited_out = commits_have_waited(situation) >= settings.degrade_after and not ackers_are_receiving(situation)
    sent_away = any(map(situation.is_away, protection.ackers)) and len(staying(situation)) < settings.acks
    if settings.without_ackers == "degrade" and (waited_out or sent_away):
        return situation.with_parts(protection.with_semi_sync("off"))
    return situation


def _enough_keep_up(situation: Situation) -> bool:
    in_service = [
        name for name in connected_ackers(situation) if not (situation.is_away(name) or situation.is_quarantined(name))
    ]
    return sum(_keeps_up(situation, name) for name in in_service) >= situation.settings.acks


def ackers_are_receiving(situation: Situation) -> bool:
    """Whether data still reaches an acker, and `acks` of them are receiving or have all the waiting commits.

    A large transaction takes time to arrive, so a long wait alone is no reason to turn semi-sync off.
    """
    arriving = [
        name
        for name in connected_ackers(situation)
        if (at := situation.snapshot.servers[name].received_at) is not None
        and situation.snapshot.now - at < situation.settings.degrade_after
    ]
    return len({*arriving, *(_have_all_that_waits(situation) if arriving else ())}) >= situation.settings.acks


def _have_all_that_waits(situation: Situation) -> list[str]:
    logged = situation.primary.executed | situation.primary.in_flight if situation.primary else None
    return [
        name
        for name in connected_ackers(situation)
        if logged
        and not situation.is_quarantined(name)
        and (status := situation.settled(name))
        and situation.has_got(name, status, logged)
    ]


def release_of_received(situation: Situation, primary: ServerStatus) -> ReleaseReceived | None:
    """On MariaDB, release commits that a replica received before it became an acker, and will never acknowledge.

    MySQL needs no release, because the next commit's acknowledgement covers them.
    """
    if primary.flavor != "mariadb" or commits_have_waited(situation) < situation.settings.failure_timeout:
        return None
    # Require a live link. If it was cut while the acknowledgement was in transit, a release would only end protection.
    holders = [
        name
        for name in _have_all_that_waits(situation)
        if _hears_the_primary(situation, name) and not _may_be_about_to_acknowledge(situation, name)
    ]
    return ReleaseReceived(situation.primary_name, primary.executed) if holders else None


def _may_be_about_to_acknowledge(situation: Situation, name: str) -> bool:
    """Whether it has only just received something, as at the end of a large transaction."""
    received_at = situation.snapshot.servers[name].received_at
    return received_at is not None and situation.snapshot.now - received_at < situation.settings.failure_timeout / 2


def _hears_the_primary(situation: Situation, name: str) -> bool:
    snapshot = situation.snapshot
    return snapshot.now - snapshot.servers[name].quiet_since < situation.settings.failure_timeout / 2


def can_wait_for_acks(situation: Situation, primary: ServerStatus) -> bool:
    return primary.semi_sync.installed and (primary.flavor == "mysql" or situation.settings.acks == 1)


def staying(situation: Situation) -> set[str]:
    return {
        name
        for name, acker in situation.state.protection.ackers.items()
        if acker.standing != "leaving" and not situation.is_away(name)
    }


def rests_on(situation: Situation, name: str) -> bool:
    """Whether this acker is connected, and too few ackers would be left without it."""
    at_work = staying(situation) & set(connected_ackers(situation))
    return name in at_work and not situation.state.protection.degraded and len(at_work) <= situation.settings.acks


def commits_have_waited(situation: Situation) -> float:
    track = situation.primary_track
    if track.status is None or track.last is None or track.waiting_since is None:
        return 0.0
    return track.last.answered_at - track.waiting_since


def _keeps_up(situation: Situation, name: str) -> bool:
    """Whether the replica is close enough to the primary that waiting for it would not delay commits."""
    primary, status = situation.primary_track, situation.settled(name)
    if status is None or primary.previous is None:
        return False
    return _hears_the_primary(situation, name) and situation.has_got(name, status, primary.previous.status.executed)


def current_barrier(situation: Situation) -> Barrier | None:
    barrier = situation.snapshot.barrier
    if barrier and (barrier.epoch, barrier.round) == (situation.state.epoch, situation.state.protection.barrier_round):
        return barrier
    return None


def needs_a_barrier_to_reopen(situation: Situation) -> bool:
    """Whether a closed primary may show rows that no acker has, since a crash or a fence ends the wait of commits.

    A client that sends such a write again may change nothing. It would then be told OK, with no replica asked.
    """
    tenure, barrier = situation.state.tenure, current_barrier(situation)
    has_been_open = tenure.opened_boot is not None or tenure.closed_boot is not None
    if not (has_been_open and situation.wants_semi_sync) or situation.state.protection.degraded:
        return False
    return barrier is None or barrier.committed_at < situation.primary_track.watched_since


def _pass_barrier(situation: Situation, primary: ServerStatus, barrier: Barrier) -> Situation:
    protection, settings, snapshot = situation.state.protection, situation.settings, situation.snapshot
    sample = situation.primary_track.last
    if sample is None or sample.asked_at < barrier.committed_at:
        return situation  # Semi-sync has to be seen on after the barrier too.
    holders = {
        name: status
        for name, status in situation.replicas()
        if situation.settled(name)
        and not situation.is_quarantined(name)
        and (acker := protection.ackers.get(name))
        and acker.standing != "leaving"
        and status.semi_sync.replica_on
        and snapshot.servers[name].lost_ground_at is None
        and situation.has_got(name, status, barrier.position)
    }
    if len(holders) < settings.acks:
        return situation
    ackers = protection.ackers | {
        name: Acker(standing="proven", boot=status.boot, relay_log_marks=sorted(snapshot.servers[name].relay_log_marks))
        for name, status in holders.items()
    }
    kept = {name: acker for name, acker in ackers.items() if acker.standing != "leaving"}
    if _has_unknown_ackers(situation, primary, kept):
        return situation.with_parts(replace(protection, ackers=ackers))
    return situation.with_parts(replace(protection, ackers=kept, protected=True, protected_acks=settings.acks))


def row_to_commit(situation: Situation) -> CommitRow | None:
    """Return the row to commit, if any: the journal row once per epoch, or a barrier when one is needed."""
    protection = situation.state.protection
    primary, name = situation.settled(situation.state.primary), situation.state.primary
    if primary is None or name is None or (primary.read_only and has_old_source(situation, primary)):
        return None
    is_as_meant = not primary.semi_sync.source_on if protection.degraded else semi_sync_is_strict(situation, primary)
    if situation.wants_semi_sync and not (is_as_meant or protection.semi_sync == "as_found"):
        return None
    row = CommitRow(name, situation.state.epoch, protection.barrier_round, is_journal=False)
    can_pass = not protection.degraded and len(connected_ackers(situation)) >= situation.settings.acks
    if can_pass and commits_have_waited(situation) >= _NUDGE_AFTER_POLLS * situation.settings.poll_interval:
        return row if len(_have_all_that_waits(situation)) >= situation.settings.acks else None
    is_new = situation.state.journal_epoch < situation.state.epoch
    is_closed = (primary.read_only and not situation.primary_is_open) or primary.offline
    if is_new or (is_closed and needs_a_barrier_to_reopen(situation)):
        if situation.settings.without_ackers == "block" and not (protection.degraded or can_pass):
            return None  # The commit would only wait for an acker, and block a clone meanwhile.
        return replace(row, is_journal=is_new) if not (primary.read_only and situation.primary_is_open) else None
    unsettled = any(acker.standing != "proven" for acker in protection.ackers.values())
    wanted = (
        unsettled or not protection.protected or protection.protected_acks != situation.settings.acks
    ) and not _has_unknown_ackers(situation, primary, protection.ackers)
    return row if can_pass and wanted and not primary.read_only and current_barrier(situation) is None else None


def why_unprotected(situation: Situation) -> str:
    if situation.state.protection.degraded:
        return "semi-sync is off for want of ackers"
    if evidence_has_run_out(situation):
        return f"no commit on {situation.state.primary} is seen to be logged and acknowledged, not even tillerman's own"
    if situation.primary and _has_unknown_ackers(
        situation, situation.primary, situation.state.protection.ackers.keys() & set(situation.others)
    ):
        return "a replica that is no member acknowledges commits; turn its semi-sync off, and restart its receiver"
    return "no barrier has passed yet"


def has_old_source(situation: Situation, primary: ServerStatus) -> bool:
    """Whether the primary still has its channel from when it was a replica. Any other source is a feed.

    Just after a promotion any source counts, because the channel may know the old primary by another address.
    """
    promoted = situation.state.operation is not None and situation.state.operation.kind in ("failover", "switchover")
    was_a_replica = promoted and not situation.primary_is_open
    return primary.source is not None and (was_a_replica or situation.source_of(primary) is not None)


def check_can_spare(situation: Situation, name: str, request: Request) -> None:
    """Refuse to take away an acker that the cluster's protection rests on."""
    others = staying(situation) & set(connected_ackers(situation)) - {name}
    if name not in staying(situation) or situation.state.protection.degraded or len(others) >= situation.settings.acks:
        return
    if situation.settings.without_ackers == "block":
        raise Refusal.LAST_ACKER_UNDER_BLOCK(server=name)
    if not request.accept_data_loss:
        raise Refusal.LAST_ACKER(server=name)
