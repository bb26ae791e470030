"""The rows that tillerman commits as proof: a barrier, which a proven acker holds, and a probe of an idle primary."""

from dataclasses import replace

from tillerman_controller.model.changes import CommitRow
from tillerman_controller.model.protection import Acker
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.snapshot import Barrier
from tillerman_controller.replication.decide import acknowledgements
from tillerman_core.observation import ServerStatus

# A commit that has waited this long with ackers connected may have missed its acknowledgement.
_NUDGE_AFTER_POLLS = 3
# In units of failure_timeout: how long without a commit until a probe row is written, and until protection ends.
_PROBE_AFTER, _RUNS_OUT_AFTER = 0.5, 2


def _unproven_for(situation: Situation) -> float:
    """Return how long the primary has shown no logged and acknowledged commit, in units of failure_timeout."""
    track = situation.primary_track
    if track.status is None or track.last is None or track.unproven_since is None:
        return 0.0
    return (track.last.answered_at - track.unproven_since) / situation.settings.failure_timeout


def evidence_has_run_out(situation: Situation) -> bool:
    """Whether a writable primary has for too long shown no logged and acknowledged commit, not even a probe."""
    return _unproven_for(situation) >= _RUNS_OUT_AFTER


def probe_to_commit(situation: Situation) -> CommitRow | None:
    """Return a probe row if the primary is idle. Any commit is evidence, so a busy primary needs no probe."""
    state = situation.state
    is_due = situation.primary is not None and situation.primary_is_open and _unproven_for(situation) >= _PROBE_AFTER
    if not (is_due and situation.settings.manages_replication and state.journal_epoch == state.epoch):
        return None
    return CommitRow(
        situation.primary_name, state.epoch, state.protection.barrier_round, is_journal=False, is_probe=True
    )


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


def pass_barrier(situation: Situation, primary: ServerStatus, barrier: Barrier) -> Situation:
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
    if acknowledgements.has_unknown_ackers(situation, primary, kept):
        return situation.with_parts(replace(protection, ackers=ackers))
    return situation.with_parts(replace(protection, ackers=kept, protected=True, protected_acks=settings.acks))


def row_to_commit(situation: Situation) -> CommitRow | None:
    """Return the row to commit, if any: the journal row once per epoch, or a barrier when one is needed."""
    protection = situation.state.protection
    primary, name = situation.settled(situation.state.primary), situation.state.primary
    if primary is None or name is None or (primary.read_only and has_old_source(situation, primary)):
        return None
    is_as_meant = (
        not primary.semi_sync.source_on
        if protection.degraded
        else acknowledgements.semi_sync_is_strict(situation, primary)
    )
    if situation.wants_semi_sync and not (is_as_meant or protection.semi_sync == "as_found"):
        return None
    row = CommitRow(name, situation.state.epoch, protection.barrier_round, is_journal=False)
    can_pass = not protection.degraded and len(acknowledgements.connected_ackers(situation)) >= situation.settings.acks
    if (
        can_pass
        and acknowledgements.commits_have_waited(situation) >= _NUDGE_AFTER_POLLS * situation.settings.poll_interval
    ):
        return row if len(acknowledgements.have_all_that_waits(situation)) >= situation.settings.acks else None
    is_new = situation.state.journal_epoch < situation.state.epoch
    is_closed = (primary.read_only and not situation.primary_is_open) or primary.offline
    if is_new or (is_closed and needs_a_barrier_to_reopen(situation)):
        if situation.settings.without_ackers == "block" and not (protection.degraded or can_pass):
            return None  # The commit would only wait for an acker, and block a clone meanwhile.
        return replace(row, is_journal=is_new) if not (primary.read_only and situation.primary_is_open) else None
    unsettled = any(acker.standing != "proven" for acker in protection.ackers.values())
    wanted = (
        unsettled or not protection.protected or protection.protected_acks != situation.settings.acks
    ) and not acknowledgements.has_unknown_ackers(situation, primary, protection.ackers)
    return row if can_pass and wanted and not primary.read_only and current_barrier(situation) is None else None


def has_old_source(situation: Situation, primary: ServerStatus) -> bool:
    """Whether the primary still has its channel from when it was a replica. Any other source is a feed.

    Just after a promotion any source counts, because the channel may know the old primary by another address.
    """
    promoted = situation.state.operation is not None and situation.state.operation.kind in ("failover", "switchover")
    was_a_replica = promoted and not situation.primary_is_open
    return primary.source is not None and (was_a_replica or situation.source_of(primary) is not None)
