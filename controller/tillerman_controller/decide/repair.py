"""The next change that brings each server closer to the stored state."""

from tillerman_controller.decide import protection
from tillerman_controller.decide.actions import (
    AnyChange,
    Attach,
    Degrade,
    Fence,
    ForgetSource,
    Lead,
    MakeReadOnly,
    MakeWritable,
    RestartReceiver,
    StopAcknowledging,
)
from tillerman_controller.decide.errant import read_before_primary
from tillerman_controller.decide.situation import Situation
from tillerman_core.observation import ServerStatus, Source


def plan(s: Situation) -> tuple[Situation, list[AnyChange]]:
    """The changes to make, and the state to store before they start."""
    primary, name = s.primary, s.state.primary
    # With the primary out of action, a writable server may be someone's promotion, and a relay log
    # may hold the only copy of a write. So nothing is touched.
    if primary is None or name is None or closed_by_hand(s):
        return s, []
    changes = [_for_primary(s, name, primary)] if s.settled(name) else []
    changes += [_for_replica(s, other, status, primary) for other in s.others if (status := s.settled(other))]
    wanted = [change for change in changes if change]
    interrupted = {
        other: start
        for other, start in s.state.interrupted.items()
        if other in s.others and not _is_replicating_again(s, other)
    }
    interrupted |= {change.server: change.start_applier for change in wanted if isinstance(change, Attach)}
    s = protection.without_proof(s, [change.server for change in wanted if _may_discard_relay_log(s, change)])
    return s.storing(interrupted=interrupted), wanted


def _may_discard_relay_log(s: Situation, change: AnyChange) -> bool:
    status = s.status(change.server)
    applying = status is not None and status.source is not None and status.source.applier_running
    return isinstance(change, Attach) or (isinstance(change, RestartReceiver) and not applying)


def closed_by_hand(s: Situation) -> bool:
    """The primary took writes, has not restarted, and someone else has made it read-only."""
    return s.primary is not None and s.primary.read_only and s.primary_is_open


def _is_replicating_again(s: Situation, name: str) -> bool:
    status = s.settled(name)
    if status is None or status.source is None or not s.follows_primary(status):
        return False
    applier_as_wanted = status.source.applier_running or status.source.applier_error or not s.state.interrupted[name]
    return status.source.receiver != "stopped" and bool(applier_as_wanted)


def _for_primary(s: Situation, name: str, primary: ServerStatus) -> AnyChange | None:
    waits_for_acks = s.lossless and not s.state.degraded
    follows_a_member = s.source_of(primary) is not None
    source = primary.source
    running = source is not None and (source.applier_running or source.receiver != "stopped")
    if (primary.read_only and running) or primary.semi_sync.replica_on:
        return Lead(name, s.settings.acks if waits_for_acks else 0)
    if waits_for_acks and not protection.is_lossless(s, primary):
        return Lead(name, s.settings.acks)
    if s.lossless and s.state.degraded and primary.semi_sync.source_on:
        return Degrade(name)
    if primary.read_only:
        ready = s.state.journal_epoch == s.state.epoch and _replicas_were_compared(s)
        return MakeWritable(name) if ready else None
    return ForgetSource(name) if follows_a_member and s.state.operation is None else None


def _replicas_were_compared(s: Situation) -> bool:
    """A restarted primary resumes only after it was seen to hold what the replicas received."""
    if s.state.operation is not None:
        return True
    return all(read_before_primary(s, name) for name, _ in s.replicas())


def _for_replica(s: Situation, name: str, status: ServerStatus, primary: ServerStatus) -> AnyChange | None:
    source = status.source
    if status.semi_sync.source_on and (s.lossless or source is None):
        return Fence(name)
    if not status.read_only:
        return MakeReadOnly(name) if source else Fence(name)
    if name in s.state.quarantined:
        return None
    acker = s.state.ackers.get(name)
    acknowledge = name in protection.wanted_ackers(s) and acker is not None and acker.standing != "leaving"
    if not s.lossless:
        acknowledge = status.semi_sync.replica_on
    if source and source.receiver == "stopped" and not source.applier_running and name not in s.state.interrupted:
        # Someone stopped it. It stays stopped, and must not acknowledge when they start it.
        return StopAcknowledging(name) if status.semi_sync.replica_on and s.lossless else None
    if source is None or _needs_attaching(s, name, status, source):
        if not _primary_has_all_of(s, name, status, primary):
            return None
        start_applier = s.state.interrupted.get(name, source is None or source.applier_running)
        return Attach(name, s.state.primary or "", acknowledge, start_applier)
    if source.receiver_gave_up:
        return StopAcknowledging(name) if status.semi_sync.replica_on and s.lossless else None
    if source.receiver != "stopped" and not _acknowledges_wrongly(status, source, acknowledge):
        return None
    # On MariaDB, a receiver that restarts while the applier is stopped discards the relay log.
    safe = source.applier_running or _primary_has_all_of(s, name, status, primary)
    return RestartReceiver(name, acknowledge) if safe else None


def _needs_attaching(s: Situation, name: str, status: ServerStatus, source: Source) -> bool:
    if not s.follows_primary(status) or not source.uses_gtids:
        return True
    applier_left_stopped = s.state.interrupted.get(name) and not (source.applier_running or source.applier_error)
    return bool(applier_left_stopped) or not 0 < source.heartbeat_period <= s.settings.failure_timeout / 4


def _acknowledges_wrongly(status: ServerStatus, source: Source, acknowledge: bool) -> bool:
    if status.semi_sync.replica_on != acknowledge:
        return True
    return source.receiver == "running" and status.semi_sync.replica_active != acknowledge


def _primary_has_all_of(s: Situation, name: str, status: ServerStatus, primary: ServerStatus) -> bool:
    """Then the server's relay log holds the only copy of nothing, and it has not diverged."""
    if s.state.operation is None and not s.primary_is_open:
        return False
    earlier = read_before_primary(s, name) if s.follows_primary(status) else status
    if earlier is None:
        return False
    return s.clean_received(name, earlier) <= primary.executed | primary.in_flight
