"""The next change that brings each server closer to the stored state."""

import math
from dataclasses import replace

from tillerman_controller.model.changes import (
    AnyChange,
    Attach,
    ClearErrant,
    Degrade,
    DropRelayLog,
    Fence,
    Lead,
    MakeReadOnly,
    MakeWritable,
    RestartReceiver,
    RestoreBeat,
    StartApplier,
    StopAcknowledging,
)
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import (
    acker_set,
    acknowledgements,
    assessment,
    barriers,
    chains,
    channel_tls,
    eviction,
    feeds,
    healing,
    history,
    passwords,
    scheduled_events,
)
from tillerman_controller.replication.decide.primary import is_zombie, promoted_by_hand
from tillerman_core.observation import ServerStatus, Source

_STOP_THREADS = (StopAcknowledging, DropRelayLog)
_USUAL_STEP = 0.2
# In units of failure_timeout.
_RETRY_APPLIER_EVERY = 5
# MySQL reads a row for each interval before it resets a channel: a quarter of a second for 100,000.
_INTERVALS_THAT_SLOW_A_RESET = 5000


def plan(situation: Situation) -> tuple[Situation, list[AnyChange]]:
    """The changes to make, and the state to store before they start."""
    primary, name = situation.primary, situation.state.primary
    # With the primary out of action, a writable server may be someone's promotion, and a relay log
    # may hold the only copy of a write. So nothing else is touched.
    if (
        primary is None
        or name is None
        or closed_by_hand(situation)
        or history.bars_writes(situation)
        or promoted_by_hand(situation)
    ):
        return situation, fences(situation)
    changes = []
    if situation.settled(name):
        changes.append(
            _for_primary(situation, name, primary)
            or eviction.next_change(situation, name)
            or _late_reset(situation, name, primary)
            or acknowledgements.release_of_received(situation, primary)
            or scheduled_events.next_change(situation, name, primary)
        )
    ackers = acker_set.wanted_ackers(situation)
    others = [other for other in situation.others if not _can_wait_for_the_opening(situation, other, ackers)]
    changes += [
        _for_other(situation, other, status, primary, ackers)
        for other in others
        if (status := situation.settled(other))
    ]
    wanted = [change for change in changes if change]
    interrupted = {
        other: start
        for other, start in situation.state.channels.interrupted.items()
        if other in situation.others and not _is_replicating_again(situation, other)
    }
    for change in wanted:
        status = situation.status(change.server)
        if isinstance(change, Attach):
            interrupted[change.server] = change.start_applier
        elif _restarts_both_threads(change):
            interrupted[change.server] = True
        elif isinstance(change, _STOP_THREADS) and status and status.source and status.source.applier_running:
            interrupted.setdefault(change.server, True)
    situation = acker_set.without_proof(
        situation, [change.server for change in wanted if _may_discard_relay_log(situation, change)]
    )
    # A former primary may still be detached: it waits for a newer poll of the primary, or missed one while fenced.
    is_one_detached = any(
        (status := situation.status(other)) is None or status.source is None for other in situation.others
    )
    busy = bool(wanted) or any(map(situation.status, situation.snapshot.changing)) or is_one_detached
    overdue = (
        situation.state.tenure.opened_at is None
        or situation.seconds_since(situation.state.tenure.opened_at) > 3 * situation.settings.failure_timeout
    )
    finished = situation.primary_is_open and (overdue or not busy)
    if finished and situation.state.phase == "finishing":
        situation = situation.with_state(replace(situation.state, unfinished=False))
    return situation.with_parts(replace(situation.state.channels, interrupted=interrupted)), wanted


def _can_wait_for_the_opening(situation: Situation, name: str, ackers: set[str]) -> bool:
    """Whether attaching a switchover's read-only old primary can wait, because there are enough other ackers."""
    operation, status = situation.state.operation, situation.status(name)
    if operation is None or operation.kind != "switchover" or name != operation.old_primary:
        return False
    is_early = situation.seconds_since(operation.steps[-1].started_at) < _USUAL_STEP
    return is_early and status is not None and status.read_only and len(ackers - {name}) >= situation.settings.acks


def fences(situation: Situation) -> list[AnyChange]:
    """Return the fences that are due. They apply even during a pause or maintenance."""
    if not situation.settings.manages_replication:
        return []
    to_bar = situation.state.history.broken is not None and situation.state.history.broken.writes == "to_bar"
    names = [name for name in situation.others if _is_unfenced(situation, name)] + [situation.primary_name] * to_bar
    return [Fence(name) for name in names if situation.settled(name)]


def _is_unfenced(situation: Situation, name: str) -> bool:
    """Whether a former primary needs fencing: it has not restarted or been fenced, or is a second writable server."""
    status, has_a_writer = situation.status(name), situation.primary is not None and not situation.primary.read_only
    is_second_writer = (
        has_a_writer and name in situation.state.members.unfenced and status is not None and not status.read_only
    )
    return is_second_writer or is_zombie(situation, name)


def _may_discard_relay_log(situation: Situation, change: AnyChange) -> bool:
    status = situation.status(change.server)
    applying = status is not None and status.source is not None and status.source.applier_running
    stops_both = isinstance(change, Attach | DropRelayLog) or _restarts_both_threads(change)
    return stops_both or (isinstance(change, RestartReceiver) and not applying)


def _restarts_both_threads(change: AnyChange) -> bool:
    return isinstance(change, ClearErrant) and change.gtids.flavor == "mariadb"


def closed_by_hand(situation: Situation) -> bool:
    """Whether someone else has made the primary read-only since it took writes, with no restart in between."""
    return (
        situation.primary is not None
        and situation.primary.read_only
        and situation.primary_is_open
        and not history.bars_writes(situation)
    )


def _is_replicating_again(situation: Situation, name: str) -> bool:
    status = situation.settled(name)
    if status is None or status.source is None or not chains.is_in_place(situation, name, status):
        return False
    applier_as_wanted = (
        status.source.applier_running or status.source.applier_error or not situation.state.channels.interrupted[name]
    )
    return status.source.receiver != "stopped" and bool(applier_as_wanted)


def _for_primary(situation: Situation, name: str, primary: ServerStatus) -> AnyChange | None:
    acks = _acks(situation)
    # Remove the old channel before any write, or after a restart it would replicate from the old primary again.
    if barriers.has_old_source(situation, primary):
        later = _reset_can_wait(situation, primary)
        return Lead(name, acks, forget_source=not later, disarm_channel=later)
    if primary.semi_sync.replica_on:
        return Lead(name, acks)
    if acks and not acknowledgements.semi_sync_is_strict(situation, primary):
        return Lead(name, acks)
    if situation.wants_semi_sync and situation.state.protection.semi_sync == "off" and primary.semi_sync.source_on:
        return Degrade(name)
    ready = situation.state.journal_epoch == situation.state.epoch and _replicas_were_compared(situation)
    is_closed = primary.read_only or (
        primary.offline and (situation.state.tenure.fence_begun or not primary.is_in_offline_mode)
    )
    may_open = is_closed and ready and not barriers.needs_a_barrier_to_reopen(situation)
    return MakeWritable(name, primary.boot) if may_open else None


def _acks(situation: Situation) -> int:
    return situation.settings.acks if situation.wants_semi_sync and not situation.state.protection.degraded else 0


def _late_reset(situation: Situation, name: str, primary: ServerStatus) -> AnyChange | None:
    is_free = situation.state.operation is None and not _has_just_opened(situation)
    is_due = primary.has_disarmed_channel and not primary.read_only and is_free
    return Lead(name, _acks(situation), forget_source=True) if is_due else None


def _has_just_opened(situation: Situation) -> bool:
    """Whether the proxies are probably still making their connections to a new primary."""
    opened_at = situation.state.tenure.opened_at
    return opened_at is not None and situation.seconds_since(opened_at) < _USUAL_STEP


def _reset_can_wait(situation: Situation, primary: ServerStatus) -> bool:
    """Whether to postpone a slow channel reset. The relay log must have no backlog, or a restart would apply it."""
    is_slow = primary.flavor == "mysql" and primary.executed.intervals() >= _INTERVALS_THAT_SLOW_A_RESET
    return is_slow and situation.state.operation is not None and not primary.has_backlog


def _replicas_were_compared(situation: Situation) -> bool:
    """Whether each replica was read before the primary, so that a restarted primary is known to lack nothing."""
    if situation.state.operation is not None:
        return True
    return all(situation.read_before_primary(name) for name, _ in situation.replicas())


def _for_other(
    situation: Situation, name: str, status: ServerStatus, primary: ServerStatus, ackers: set[str]
) -> AnyChange | None:
    state = situation.state
    source = status.source
    if _is_unfenced(situation, name) and not (status.read_only and not status.semi_sync.source_on):
        return Fence(name)
    if status.offline and not status.is_in_offline_mode:
        return Fence(name)  # One was broken off.
    if status.read_only and (events := scheduled_events.next_change(situation, name, status)):
        return events
    if situation.is_left_alone(name):
        # All that is left to do for such a server is to stop it acknowledging, so that it can leave the ackers.
        must_leave = name in state.protection.ackers and status.can_acknowledge and name not in state.rebuilds.running
        if not must_leave or not _primary_has_all_of(situation, name, status, primary):
            return None
        return RestartReceiver(name, False) if source and source.receiver != "stopped" else StopAcknowledging(name)
    if status.semi_sync.source_on and (situation.wants_semi_sync or source is None):
        return Fence(name)
    if not status.read_only:
        return MakeReadOnly(name) if source else Fence(name)
    if feeds.stays_detached(situation, name, status):
        return None
    maintenance = state.members.maintenance.get(name)
    parting = situation.is_leaving_for_work(name) or (maintenance is not None and maintenance.phase == "removing")
    is_left_behind = situation.lacks_binlogs(name) and not chains.detour(situation, name)
    if parting or situation.is_quarantined(name) or is_left_behind:
        if (source and source.receiver != "stopped") or (situation.wants_semi_sync and status.semi_sync.replica_on):
            return StopAcknowledging(name)
        is_diverged = name in state.errant.quarantined and not situation.cannot_be_compared(name)
        return healing.next_change(situation, name, status) if is_diverged else None
    change = _for_replica(situation, name, status, primary, ackers) or eviction.next_change(situation, name)
    change = change or passwords.next_change(situation, name, status) or _clearing(situation, name, status, primary)
    return change or _for_stopped_applier(situation, name, status)


def _for_stopped_applier(situation: Situation, name: str, status: ServerStatus) -> AnyChange | None:
    if misses_the_primarys_beat(situation, name):
        return RestoreBeat(name, situation.primary_name)
    source, tried_at = status.source, situation.snapshot.applier_started_at.get(name, -math.inf)
    # With its receiver stopped too, MariaDB would discard the relay log.
    if source is None or source.applier_running or not source.applier_error_may_pass or source.receiver == "stopped":
        return None
    is_due = situation.snapshot.now - tried_at >= _RETRY_APPLIER_EVERY * situation.settings.failure_timeout
    return StartApplier(name) if is_due else None


def _clearing(situation: Situation, name: str, status: ServerStatus, primary: ServerStatus) -> AnyChange | None:
    change = healing.next_to_clear(situation) if situation.errant(name) else None
    return (
        change if change and change.server == name and _primary_has_all_of(situation, name, status, primary) else None
    )


def misses_the_primarys_beat(situation: Situation, name: str) -> bool:
    """Whether a MariaDB replica's applier has stopped because the primary's heartbeat row is missing.

    A server that is promoted by hand may insert that row while it still applies, and its replicas may skip the insert.
    """
    status, primary = situation.status(name), situation.primary
    if status is None or primary is None or (source := status.source) is None or status.flavor != "mariadb":
        return False
    error = f"Update_rows_v1 event on table {situation.settings.heartbeat_table}; Can't find record"
    if source.receiver != "running" or source.applier_running or error not in source.applier_error:
        return False
    # This shows that the missing row is the current primary's, and not an earlier primary's.
    is_in_this_epoch = status.has_applied(primary.executed.without_origins([primary.origin]))
    return is_in_this_epoch and chains.is_in_place(situation, name, status)


def _for_replica(
    situation: Situation, name: str, status: ServerStatus, primary: ServerStatus, ackers: set[str]
) -> AnyChange | None:
    channels = situation.state.channels
    source = status.source
    acker = situation.state.protection.ackers.get(name)
    acknowledge = name in ackers and acker is not None and acker.standing != "leaving"
    may_switch = situation.wants_semi_sync and not status.has_running_channel
    if not may_switch:
        acknowledge = status.semi_sync.replica_on
    silence = StopAcknowledging(name) if status.semi_sync.replica_on and may_switch else None
    if source and source.receiver == "stopped" and not source.applier_running and name not in channels.interrupted:
        # Someone stopped this replica. It stays stopped, and must not acknowledge when they start it.
        return silence
    if source is None or _needs_attaching(situation, name, status, source):
        if assessment.cannot_be_moved(situation, name, status):
            return None if situation.follows_primary(status) else silence
        has_binlogs = situation.can_follow(name, status, primary) or chains.detour(situation, name)
        if not (has_binlogs and _primary_has_all_of(situation, name, status, primary)):
            return None
        start_applier = channels.interrupted.get(name, source is None or source.applier_running)
        wanted = chains.wanted_source(situation, name) or ""
        if wanted != situation.state.primary and situation.source_of(status) != wanted:
            # A source rejects a replica that is ahead of it, so stop the receiver until the new source has caught up.
            if source and source.receiver != "stopped":
                return StopAcknowledging(name)
            middle = situation.status(wanted)
            if middle is None or not middle.has_applied(situation.clean_received(name, status)):
                return None
        tls = channel_tls.to_set(situation, name, source)
        return Attach(name, wanted, acknowledge, start_applier, name in situation.state.history.reset_as_primary, tls)
    if source.receiver_gave_up:
        return silence
    if source.receiver != "stopped" and not _acknowledges_wrongly(status, source, acknowledge):
        return None
    # On MariaDB, a receiver that restarts while the applier is stopped discards the relay log.
    safe = source.applier_running or _primary_has_all_of(situation, name, status, primary)
    may_be_stopping = source.receiver == "stopped" and name not in channels.interrupted
    return RestartReceiver(name, acknowledge, only_beside_applier=may_be_stopping) if safe else None


def _needs_attaching(situation: Situation, name: str, status: ServerStatus, source: Source) -> bool:
    if not (chains.is_in_place(situation, name, status) and source.uses_gtids):
        return True
    if source.user != situation.settings.replication_account(name) or passwords.is_due(situation, name, status):
        return True
    if situation.settings.replication_ca not in (None, source.verified_by) or channel_tls.is_due(situation, source):
        return True
    applier_left_stopped = situation.state.channels.interrupted.get(name) and not (
        source.applier_running or source.applier_error
    )
    return bool(applier_left_stopped) or not 0 < source.heartbeat_period <= situation.settings.failure_timeout / 4


def _acknowledges_wrongly(status: ServerStatus, source: Source, acknowledge: bool) -> bool:
    if status.semi_sync.replica_on != acknowledge:
        return True
    return source.receiver == "running" and status.semi_sync.replica_active != acknowledge


def _primary_has_all_of(situation: Situation, name: str, status: ServerStatus, primary: ServerStatus) -> bool:
    """Whether the primary has all that the server received, so that its relay log can safely be discarded."""
    if not (situation.primary_is_open or _replicas_were_compared(situation)):
        return False
    earlier = (
        situation.read_before_primary(name)
        if situation.follows_primary(status) or chains.is_in_place(situation, name, status)
        else status
    )
    if earlier is None:
        return False
    return situation.clean_received(name, earlier) <= primary.executed | primary.in_flight
