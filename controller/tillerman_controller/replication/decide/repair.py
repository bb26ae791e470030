"""The next change that brings each server closer to the stored state."""

from dataclasses import replace

from tillerman_controller.model.changes import (
    AnyChange,
    Attach,
    Degrade,
    DropRelayLog,
    Fence,
    Lead,
    MakeReadOnly,
    MakeWritable,
    RestartReceiver,
    RestoreBeat,
    StopAcknowledging,
)
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import (
    assessment,
    chains,
    channel_tls,
    eviction,
    feeds,
    healing,
    history,
    passwords,
    protection,
    scheduled_events,
)
from tillerman_controller.replication.decide.primary import is_zombie, promoted_by_hand
from tillerman_core.observation import ServerStatus, Source

_STOP_THREADS = (StopAcknowledging, DropRelayLog)
_USUAL_STEP = 0.2
# MySQL reads a row for each interval before it resets a channel: a quarter of a second for 100,000.
_INTERVALS_THAT_SLOW_A_RESET = 5000


def plan(s: Situation) -> tuple[Situation, list[AnyChange]]:
    """The changes to make, and the state to store before they start."""
    primary, name = s.primary, s.state.primary
    # With the primary out of action, a writable server may be someone's promotion, and a relay log
    # may hold the only copy of a write. So nothing else is touched.
    if primary is None or name is None or closed_by_hand(s) or history.bars_writes(s) or promoted_by_hand(s):
        return s, fences(s)
    changes = []
    if s.settled(name):
        changes.append(
            _for_primary(s, name, primary)
            or eviction.next_change(s, name)
            or _late_reset(s, name, primary)
            or protection.release_of_received(s, primary)
            or scheduled_events.next_change(s, name, primary)
        )
    ackers = protection.wanted_ackers(s)
    others = [other for other in s.others if not _can_wait_for_the_opening(s, other, ackers)]
    changes += [_for_other(s, other, status, primary, ackers) for other in others if (status := s.settled(other))]
    wanted = [change for change in changes if change]
    interrupted = {
        other: start
        for other, start in s.state.channels.interrupted.items()
        if other in s.others and not _is_replicating_again(s, other)
    }
    for change in wanted:
        status = s.status(change.server)
        if isinstance(change, Attach):
            interrupted[change.server] = change.start_applier
        elif isinstance(change, _STOP_THREADS) and status and status.source and status.source.applier_running:
            interrupted.setdefault(change.server, True)
    s = protection.without_proof(s, [change.server for change in wanted if _may_discard_relay_log(s, change)])
    # A former primary may have to wait for a newer look at its successor, or miss a look while it is fenced.
    is_one_detached = any((status := s.status(other)) is None or status.source is None for other in s.others)
    busy = bool(wanted) or any(map(s.status, s.snapshot.changing)) or is_one_detached
    overdue = (
        s.state.tenure.opened_at is None or s.seconds_since(s.state.tenure.opened_at) > 3 * s.settings.failure_timeout
    )
    finished = s.primary_is_open and (overdue or not busy)
    if finished and s.state.phase == "finishing":
        s = s.with_state(replace(s.state, unfinished=False))
    return s.storing(replace(s.state.channels, interrupted=interrupted)), wanted


def _can_wait_for_the_opening(s: Situation, name: str, ackers: set[str]) -> bool:
    """A switchover's old primary is closed already. While writes are held, it is attached only if they need it."""
    operation, status = s.state.operation, s.status(name)
    if operation is None or operation.kind != "switchover" or name != operation.old_primary:
        return False
    is_early = s.seconds_since(operation.steps[-1].started_at) < _USUAL_STEP
    return is_early and status is not None and status.read_only and len(ackers - {name}) >= s.settings.acks


def fences(s: Situation) -> list[AnyChange]:
    """Nothing exempts a server from these: no pause, and no maintenance."""
    if not s.settings.manages_replication:
        return []
    to_bar = s.state.history.broken is not None and s.state.history.broken.writes == "to_bar"
    names = [name for name in s.others if _is_unfenced(s, name)] + [s.primary_name] * to_bar
    return [Fence(name) for name in names if s.settled(name)]


def _is_unfenced(s: Situation, name: str) -> bool:
    """One that has restarted is writable by its own options, or by a person who takes it for the primary."""
    status, has_a_writer = s.status(name), s.primary is not None and not s.primary.read_only
    is_second_writer = has_a_writer and name in s.state.members.unfenced and status is not None and not status.read_only
    return is_second_writer or is_zombie(s, name)


def _may_discard_relay_log(s: Situation, change: AnyChange) -> bool:
    status = s.status(change.server)
    applying = status is not None and status.source is not None and status.source.applier_running
    return isinstance(change, Attach | DropRelayLog) or (isinstance(change, RestartReceiver) and not applying)


def closed_by_hand(s: Situation) -> bool:
    """The primary took writes, has not restarted, and someone else has made it read-only."""
    return s.primary is not None and s.primary.read_only and s.primary_is_open and not history.bars_writes(s)


def _is_replicating_again(s: Situation, name: str) -> bool:
    status = s.settled(name)
    if status is None or status.source is None or not chains.is_in_place(s, name, status):
        return False
    applier_as_wanted = (
        status.source.applier_running or status.source.applier_error or not s.state.channels.interrupted[name]
    )
    return status.source.receiver != "stopped" and bool(applier_as_wanted)


def _for_primary(s: Situation, name: str, primary: ServerStatus) -> AnyChange | None:
    acks = _acks(s)
    # Before it writes anything: after a restart it would replicate from the old primary again.
    if protection.has_old_source(s, primary):
        later = _reset_can_wait(s, primary)
        return Lead(name, acks, forget_source=not later, disarm_channel=later)
    if primary.semi_sync.replica_on:
        return Lead(name, acks)
    if acks and not protection.is_lossless(s, primary):
        return Lead(name, acks)
    if s.lossless and s.state.protection.semi_sync == "off" and primary.semi_sync.source_on:
        return Degrade(name)
    ready = s.state.journal_epoch == s.state.epoch and _replicas_were_compared(s)
    is_closed = primary.read_only or (primary.offline and s.state.tenure.fence_begun)
    return MakeWritable(name, primary.boot) if is_closed and ready else None


def _acks(s: Situation) -> int:
    return s.settings.acks if s.lossless and not s.state.protection.degraded else 0


def _late_reset(s: Situation, name: str, primary: ServerStatus) -> AnyChange | None:
    is_due = primary.has_disarmed_channel and not primary.read_only and s.state.operation is None
    return Lead(name, _acks(s), forget_source=True) if is_due else None


def _reset_can_wait(s: Situation, primary: ServerStatus) -> bool:
    """A restart would apply what is left in the relay log, so nothing may be."""
    is_slow = primary.flavor == "mysql" and primary.executed.intervals() >= _INTERVALS_THAT_SLOW_A_RESET
    return is_slow and s.state.operation is not None and not primary.has_backlog


def _replicas_were_compared(s: Situation) -> bool:
    """A restarted primary resumes only after it was seen to hold what the replicas received."""
    if s.state.operation is not None:
        return True
    return all(s.read_before_primary(name) for name, _ in s.replicas())


def _for_other(
    s: Situation, name: str, status: ServerStatus, primary: ServerStatus, ackers: set[str]
) -> AnyChange | None:
    source = status.source
    if _is_unfenced(s, name) and not (status.read_only and not status.semi_sync.source_on):
        return Fence(name)
    if status.read_only and (events := scheduled_events.next_change(s, name, status)):
        return events
    if s.is_left_alone(name):
        # It only has to get out of the set.
        must_leave = (
            name in s.state.protection.ackers and status.can_acknowledge and name not in s.state.rebuilds.running
        )
        if not must_leave or not _primary_has_all_of(s, name, status, primary):
            return None
        return RestartReceiver(name, False) if source and source.receiver != "stopped" else StopAcknowledging(name)
    if status.semi_sync.source_on and (s.lossless or source is None):
        return Fence(name)
    if not status.read_only:
        return MakeReadOnly(name) if source else Fence(name)
    if feeds.stays_detached(s, name, status):
        return None
    maintenance = s.state.members.maintenance.get(name)
    parting = name in s.state.rebuilds.running or (maintenance is not None and maintenance.phase == "removing")
    if parting or s.is_quarantined(name) or s.lacks_binlogs(name):
        if (source and source.receiver != "stopped") or (s.lossless and status.semi_sync.replica_on):
            return StopAcknowledging(name)
        is_diverged = name in s.state.errant.quarantined and not s.cannot_be_compared(name)
        return healing.next_change(s, name, status) if is_diverged else None
    change = _for_replica(s, name, status, primary, ackers) or eviction.next_change(s, name)
    change = change or passwords.next_change(s, name, status)
    return change or (RestoreBeat(name, s.primary_name) if misses_the_primarys_beat(s, name) else None)


def misses_the_primarys_beat(s: Situation, name: str) -> bool:
    """A MariaDB that is opened by hand beats while it still applies. Its followers may skip the row's insertion."""
    status, primary = s.status(name), s.primary
    if status is None or primary is None or (source := status.source) is None or status.flavor != "mariadb":
        return False
    error = f"Update_rows_v1 event on table {s.settings.heartbeat_table}; Can't find record"
    if source.receiver != "running" or source.applier_running or error not in source.applier_error:
        return False
    # So the row is not an earlier primary's.
    is_in_this_epoch = status.has_applied(primary.executed.without_origins([primary.origin]))
    return is_in_this_epoch and chains.is_in_place(s, name, status)


def _for_replica(
    s: Situation, name: str, status: ServerStatus, primary: ServerStatus, ackers: set[str]
) -> AnyChange | None:
    source = status.source
    acker = s.state.protection.ackers.get(name)
    acknowledge = name in ackers and acker is not None and acker.standing != "leaving"
    may_switch = s.lossless and not status.has_running_channel
    if not may_switch:
        acknowledge = status.semi_sync.replica_on
    silence = StopAcknowledging(name) if status.semi_sync.replica_on and may_switch else None
    if (
        source
        and source.receiver == "stopped"
        and not source.applier_running
        and name not in s.state.channels.interrupted
    ):
        # Someone stopped it. It stays stopped, and must not acknowledge when they start it.
        return silence
    if source is None or _needs_attaching(s, name, status, source):
        if assessment.cannot_be_moved(s, name, status):
            return None if s.follows_primary(status) else silence
        if not (_primary_has_all_of(s, name, status, primary) and s.can_follow(name, status, primary)):
            return None
        start_applier = s.state.channels.interrupted.get(name, source is None or source.applier_running)
        wanted = chains.wanted_source(s, name) or ""
        if wanted != s.state.primary and s.source_of(status) != wanted:
            # A replica that is ahead of its new source would be turned away, so it waits for that to pass it.
            if source and source.receiver != "stopped":
                return StopAcknowledging(name)
            middle = s.status(wanted)
            if middle is None or not middle.has_applied(s.clean_received(name, status)):
                return None
        tls = channel_tls.to_set(s, name, source)
        return Attach(name, wanted, acknowledge, start_applier, name in s.state.history.reset_as_primary, tls)
    if source.receiver_gave_up:
        return silence
    if source.receiver != "stopped" and not _acknowledges_wrongly(status, source, acknowledge):
        return None
    # On MariaDB, a receiver that restarts while the applier is stopped discards the relay log.
    safe = source.applier_running or _primary_has_all_of(s, name, status, primary)
    may_be_stopping = source.receiver == "stopped" and name not in s.state.channels.interrupted
    return RestartReceiver(name, acknowledge, only_beside_applier=may_be_stopping) if safe else None


def _needs_attaching(s: Situation, name: str, status: ServerStatus, source: Source) -> bool:
    if not (chains.is_in_place(s, name, status) and source.uses_gtids):
        return True
    if source.user != s.settings.replication_account(name) or passwords.is_due(s, name, status):
        return True
    if s.settings.replication_ca not in (None, source.verified_by) or channel_tls.is_due(s, source):
        return True
    applier_left_stopped = s.state.channels.interrupted.get(name) and not (
        source.applier_running or source.applier_error
    )
    return bool(applier_left_stopped) or not 0 < source.heartbeat_period <= s.settings.failure_timeout / 4


def _acknowledges_wrongly(status: ServerStatus, source: Source, acknowledge: bool) -> bool:
    if status.semi_sync.replica_on != acknowledge:
        return True
    return source.receiver == "running" and status.semi_sync.replica_active != acknowledge


def _primary_has_all_of(s: Situation, name: str, status: ServerStatus, primary: ServerStatus) -> bool:
    """Then the server's relay log holds the only copy of nothing, and it has not diverged."""
    if not (s.primary_is_open or _replicas_were_compared(s)):
        return False
    earlier = (
        s.read_before_primary(name) if s.follows_primary(status) or chains.is_in_place(s, name, status) else status
    )
    if earlier is None:
        return False
    return s.clean_received(name, earlier) <= primary.executed | primary.in_flight
