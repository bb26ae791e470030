"""Whether the primary is dead."""

import math

from tillerman_controller.model.situation import Situation
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import Source


def evidence_of_death(situation: Situation) -> str | None:
    """Why the primary counts as dead, or None while it may be alive."""
    name = situation.state.primary
    if name is None:
        return None
    failure = situation.snapshot.servers[name].failure
    if failure is None:
        return _came_back_without_binlog(situation) or lost_transactions(situation)
    if failure.answered or (failure.kind == "closed" and not situation.is_down(name)):
        return None
    if situation.state.tenure.revoked:
        return f"{name} is still unreachable ({failure}), and an earlier failover has stopped the receivers"
    if failure.kind == "refused" and (evidence := _receivers_lost_it(situation)):
        return evidence
    return _nobody_hears_it(situation) or _silent_with_receivers_stopped(situation)


def has_ended(situation: Situation) -> bool:
    """Whether the primary refuses connections, which means that its process is gone and not merely silent."""
    failure = situation.primary_track.failure
    return failure is not None and failure.kind == "refused"


def grounds_for_failover(situation: Situation) -> str | None:
    """Return why a failover is allowed, or None. Every reason but death needs a person to request the failover."""
    if evidence := evidence_of_death(situation):
        return evidence
    name = situation.state.primary
    if cause := stall(situation) or will_not_open(situation):
        return cause
    if situation.state.history.broken:
        return f"{name} has begun a history that no replica shares"
    return unconfirmed_silence(situation)


def unconfirmed_silence(situation: Situation) -> str | None:
    name = situation.state.primary
    if name is None or not situation.is_down(name) or _somebody_hears_it(situation):
        return None
    return f"{name} is unreachable ({situation.snapshot.servers[name].failure}), and no replica or agent hears it"


def source_may_be_silent(situation: Situation, replica: str) -> bool:
    """Whether the replica's receiver may be connected to a source that would not answer it."""
    track = situation.snapshot.servers[replica]
    if track.status and track.status.source and track.status.source.receiver != "running":
        return False
    is_planned = situation.state.operation is not None and situation.state.operation.kind == "switchover"
    return not is_planned or situation.snapshot.now - track.quiet_since > situation.settings.failure_timeout / 2


def stall(situation: Situation) -> str | None:
    """Why the primary counts as stalled: it answers, and commits nothing."""
    track = situation.snapshot.servers.get(situation.primary_name)
    if track is None or track.status is None or track.last is None or track.stalled_since is None:
        return None
    if track.last.answered_at - track.stalled_since < situation.settings.failure_timeout:
        return None
    return f"{situation.state.primary} is stalled: its commits wait for {track.status.commits_wait_for}"


def will_not_open(situation: Situation) -> str | None:
    """Return why the primary cannot be made writable, once repair has failed or tried for too long. Otherwise None."""
    settings, snapshot, state = situation.settings, situation.snapshot, situation.state
    has_failed = state.primary in snapshot.repair_errors
    patience = settings.failure_timeout if has_failed else settings.degrade_after + 3 * settings.failure_timeout
    if (
        state.tenure.closed_since is None
        or situation.primary is None
        or situation.seconds_since(state.tenure.closed_since) < patience
    ):
        return None
    # Time in which no controller ran, or this one was frozen, does not count, because nobody tried to open it.
    has_tried = snapshot.now - snapshot.listening_since >= patience
    if not has_tried and f"no_writer:{state.primary}" not in state.announced.conditions:
        return None
    waits = (
        "no replica acknowledges its commits" if situation.primary.semi_sync.source_on else "see the controller's log"
    )
    return f"{state.primary} cannot be made writable: {snapshot.repair_errors.get(state.primary or '', waits)}"


def _came_back_without_binlog(situation: Situation) -> str | None:
    primary = situation.primary
    if (
        primary
        and primary.read_only
        and not (primary.has_binlog or situation.primary_is_open)
        and situation.settings.managed
    ):
        return f"{situation.state.primary} has come back without log_bin, so no replica would get its writes"
    return None


def lost_transactions(situation: Situation) -> str | None:
    """Describe the transactions that a restarted primary has lost, or return None. With any lost, it may not resume."""
    tenure = situation.state.tenure
    primary, name = situation.primary, situation.state.primary
    if (
        primary is None
        or name is None
        or not primary.read_only
        or situation.primary_is_open
        or not situation.compares_gtids
    ):
        return None
    if situation.state.history.broken:
        return None
    sample, record = situation.snapshot.servers[name].last, tenure.record
    if record and tenure.opened_boot and (lost := GtidSet.parse(record.gtids) - (primary.executed | primary.in_flight)):
        return f"{name} has come back without {lost}, which it had before"
    for replica, status in situation.replicas():
        track = situation.snapshot.servers[replica]
        earlier = [
            look for look in (track.last, track.previous) if look and sample and look.answered_at <= sample.asked_at
        ]
        if earlier and status.source and not situation.is_quarantined(replica):
            received = situation.clean_received(replica, earlier[0].status)
            if not (primary.executed | primary.in_flight).reaches(received):
                return f"{name} has come back without {received - primary.executed}, which {replica} received"
    return None


def _receivers_lost_it(situation: Situation) -> str | None:
    replicas = dict(situation.replicas())
    if not replicas or any(status.source and status.source.receiver == "running" for status in replicas.values()):
        return None
    return f"{situation.state.primary} refuses connections, and the receivers of {', '.join(replicas)} have lost it"


def listeners(situation: Situation) -> dict[str, Source]:
    """The channels of the replicas that receive from the primary, or try to."""
    return {
        name: status.source
        for name, status in situation.replicas()
        if status.source and status.source.receiver != "stopped"
    }


def _somebody_hears_it(situation: Situation) -> bool:
    timeout = situation.settings.failure_timeout
    reports = ((agent.heard_at, agent.report.clusters[situation.name]) for agent in situation.live_agents().values())
    beats = [at - report.heartbeat_age for at, report in reports if report.heartbeat_age is not None]
    last_beat = max(beats, default=-math.inf)
    for name in listeners(situation):
        track = situation.snapshot.servers[name]
        if track.last and track.last.asked_at - _start_of_silence(situation, track.quiet_since, last_beat) < timeout:
            return True
    # A heartbeat from before the primary began to refuse connections does not show that it still runs.
    refused_since = situation.primary_track.failing_since if has_ended(situation) else -math.inf
    return last_beat > max(situation.snapshot.now - timeout, refused_since)


def _start_of_silence(situation: Situation, polled_at: float, last_beat: float) -> float:
    """A receiver fell silent between two polls. If the beats ended about then, the agents know the moment better."""
    interval = situation.settings.calm_interval
    has_ended_then = polled_at - 2 * interval <= last_beat < polled_at
    return max(last_beat, polled_at - interval) if has_ended_then else polled_at


def _nobody_hears_it(situation: Situation) -> str | None:
    timeout = situation.settings.failure_timeout
    # A replica with a longer heartbeat period is no witness, because it could not tell an idle primary from a dead one.
    witnesses = [name for name, source in listeners(situation).items() if 0 < source.heartbeat_period <= timeout / 4]
    if not witnesses or _somebody_hears_it(situation):
        return None
    return (
        f"{situation.state.primary} does not answer; "
        f"{' and '.join(witnesses)} heard nothing from it for {timeout:g} s, "
        "and no agent saw its heartbeat advance"
    )


def _silent_with_receivers_stopped(situation: Situation) -> str | None:
    """A switchover that broke off has left no witness, and no receiver is started while the primary is out of sight."""
    stopped = [name for name, _ in situation.replicas() if name in situation.state.channels.interrupted]
    if not stopped or listeners(situation) or not (silence := unconfirmed_silence(situation)):
        return None
    return f"{silence}; tillerman had stopped the receivers of {' and '.join(stopped)}"
