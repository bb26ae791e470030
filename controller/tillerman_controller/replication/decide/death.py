"""Whether the primary is dead."""

import math

from tillerman_controller.model.situation import Situation
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import Source


def evidence_of_death(s: Situation) -> str | None:
    """Why the primary counts as dead, or None while it may be alive."""
    name = s.state.primary
    if name is None:
        return None
    failure = s.snapshot.servers[name].failure
    if failure is None:
        return _came_back_without_binlog(s) or lost_transactions(s)
    if failure.answered or (failure.kind == "closed" and not s.is_down(name)):
        return None
    if s.state.tenure.revoked:
        return f"{name} is still unreachable ({failure}), and an earlier failover has stopped the receivers"
    if failure.kind == "refused" and (evidence := _receivers_lost_it(s)):
        return evidence
    return _nobody_hears_it(s)


def has_ended(s: Situation) -> bool:
    """The primary's process is gone, and not merely silent."""
    failure = s.primary_track.failure
    return failure is not None and failure.kind == "refused"


def grounds_for_failover(s: Situation) -> str | None:
    """Death; or, for a person to judge, a stall or a silence that no replica can confirm."""
    if evidence := evidence_of_death(s):
        return evidence
    name = s.state.primary
    if cause := stall(s) or will_not_open(s):
        return cause
    if s.state.history.broken:
        return f"{name} has begun a history that no replica shares"
    return unconfirmed_silence(s)


def unconfirmed_silence(s: Situation) -> str | None:
    name = s.state.primary
    if name is None or not s.is_down(name) or _somebody_hears_it(s):
        return None
    return f"{name} is unreachable ({s.snapshot.servers[name].failure}), and no replica or agent hears it"


def source_may_be_silent(s: Situation, replica: str) -> bool:
    """Whether the replica's receiver may be connected to a source that would not answer it."""
    track = s.snapshot.servers[replica]
    if track.status and track.status.source and track.status.source.receiver != "running":
        return False
    is_planned = s.state.operation is not None and s.state.operation.kind == "switchover"
    return not is_planned or s.snapshot.now - track.quiet_since > s.settings.failure_timeout / 2


def stall(s: Situation) -> str | None:
    """Why the primary counts as stalled: it answers, and commits nothing."""
    track = s.snapshot.servers.get(s.primary_name)
    if track is None or track.status is None or track.last is None or track.stalled_since is None:
        return None
    if track.last.answered_at - track.stalled_since < s.settings.failure_timeout:
        return None
    return f"{s.state.primary} is stalled: its commits wait for {track.status.commits_wait_for}"


def will_not_open(s: Situation) -> str | None:
    """The primary answers, and repair fails on it, or has tried for longer than it takes even without ackers."""
    has_failed = s.state.primary in s.snapshot.repair_errors
    patience = s.settings.failure_timeout if has_failed else s.settings.degrade_after + 3 * s.settings.failure_timeout
    if (
        s.state.tenure.closed_since is None
        or s.primary is None
        or s.seconds_since(s.state.tenure.closed_since) < patience
    ):
        return None
    # While no controller ran, or this one was frozen, nobody tried to open it.
    has_tried = s.snapshot.now - s.snapshot.listening_since >= patience
    if not has_tried and f"no_writer:{s.state.primary}" not in s.state.announced.conditions:
        return None
    waits = "no replica acknowledges its commits" if s.primary.semi_sync.source_on else "see the controller's log"
    return f"{s.state.primary} cannot be made writable: {s.snapshot.repair_errors.get(s.state.primary or '', waits)}"


def _came_back_without_binlog(s: Situation) -> str | None:
    primary = s.primary
    if primary and primary.read_only and not (primary.has_binlog or s.primary_is_open) and s.settings.managed:
        return f"{s.state.primary} has come back without log_bin, so no replica would get its writes"
    return None


def lost_transactions(s: Situation) -> str | None:
    """A restarted primary may resume only if it holds all that the replicas received."""
    primary, name = s.primary, s.state.primary
    if primary is None or name is None or not primary.read_only or s.primary_is_open or not s.compares_gtids:
        return None
    if s.state.history.broken:
        return None
    sample, record = s.snapshot.servers[name].last, s.state.tenure.record
    if (
        record
        and s.state.tenure.opened_boot
        and (lost := GtidSet.parse(record.gtids) - (primary.executed | primary.in_flight))
    ):
        return f"{name} has come back without {lost}, which it had before"
    for replica, status in s.replicas():
        track = s.snapshot.servers[replica]
        earlier = [one for one in (track.last, track.previous) if one and sample and one.answered_at <= sample.asked_at]
        if earlier and status.source and not s.is_quarantined(replica):
            received = s.clean_received(replica, earlier[0].status)
            if not (primary.executed | primary.in_flight).reaches(received):
                return f"{name} has come back without {received - primary.executed}, which {replica} received"
    return None


def _receivers_lost_it(s: Situation) -> str | None:
    replicas = dict(s.replicas())
    if not replicas or any(status.source and status.source.receiver == "running" for status in replicas.values()):
        return None
    return f"{s.state.primary} refuses connections, and the receivers of {', '.join(replicas)} have lost it"


def _listeners(s: Situation) -> dict[str, Source]:
    return {name: one.source for name, one in s.replicas() if one.source and one.source.receiver != "stopped"}


def _somebody_hears_it(s: Situation) -> bool:
    timeout = s.settings.failure_timeout
    for name in _listeners(s):
        track = s.snapshot.servers[name]
        if track.last and track.last.asked_at - track.quiet_since < timeout:
            return True
    # A beat from before the primary began to refuse connections does not show that it still runs.
    refused_since = s.primary_track.failing_since if has_ended(s) else -math.inf
    for sighting in s.live_agents().values():
        age = sighting.report.clusters[s.name].heartbeat_age
        if age is not None and sighting.heard_at - age > max(s.snapshot.now - timeout, refused_since):
            return True
    return False


def _nobody_hears_it(s: Situation) -> str | None:
    timeout = s.settings.failure_timeout
    # With rarer heartbeats, an idle primary is just as quiet.
    witnesses = [name for name, source in _listeners(s).items() if 0 < source.heartbeat_period <= timeout / 4]
    if not witnesses or _somebody_hears_it(s):
        return None
    return (
        f"{s.state.primary} does not answer; {' and '.join(witnesses)} heard nothing from it for {timeout:g} s, "
        "and no agent saw its heartbeat advance"
    )
