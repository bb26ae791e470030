"""What the servers show of semi-sync: which commits wait, and which ackers hear the primary and keep up."""

from collections.abc import Iterable

from tillerman_controller.model.changes import ReleaseReceived
from tillerman_controller.model.situation import Situation
from tillerman_core.observation import ServerStatus


def connected_ackers(situation: Situation) -> list[str]:
    return [
        name
        for name, status in situation.replicas()
        if name in situation.state.protection.ackers
        and status.source
        and status.source.receiver == "running"
        and status.semi_sync.replica_on
    ]


def is_unheard(situation: Situation) -> bool:
    """Whether commits wait, and too few ackers hear the primary. What was acknowledged before is still safe."""
    if situation.primary is None or commits_have_waited(situation) < situation.settings.failure_timeout:
        return False
    return sum(hears_the_primary(situation, name) for name in connected_ackers(situation)) < situation.settings.acks


def semi_sync_is_strict(situation: Situation, primary: ServerStatus) -> bool:
    """Whether the cluster is not degraded, and the primary waits for `acks` replicas with no timeout."""
    semi_sync = primary.semi_sync
    return (
        not situation.state.protection.degraded
        and semi_sync.source_lossless
        and semi_sync.wait_count == situation.settings.acks
    )


def has_unknown_ackers(situation: Situation, primary: ServerStatus, members: Iterable[str]) -> bool:
    """Whether the primary has more semi-sync clients than there are `members` connected to it."""
    ids = {situation.state.members.server_ids.get(name) for name in members}
    return primary.semi_sync.clients > sum(follower in ids for follower in primary.followers)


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
    return len({*arriving, *(have_all_that_waits(situation) if arriving else ())}) >= situation.settings.acks


def have_all_that_waits(situation: Situation) -> list[str]:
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
        for name in have_all_that_waits(situation)
        if hears_the_primary(situation, name) and not _may_be_about_to_acknowledge(situation, name)
    ]
    return ReleaseReceived(situation.primary_name, primary.executed) if holders else None


def _may_be_about_to_acknowledge(situation: Situation, name: str) -> bool:
    """Whether it has only just received something, as at the end of a large transaction."""
    received_at = situation.snapshot.servers[name].received_at
    return received_at is not None and situation.snapshot.now - received_at < situation.settings.failure_timeout / 2


def hears_the_primary(situation: Situation, name: str) -> bool:
    snapshot = situation.snapshot
    return snapshot.now - snapshot.servers[name].quiet_since < situation.settings.failure_timeout / 2


def can_wait_for_acks(situation: Situation, primary: ServerStatus) -> bool:
    return primary.semi_sync.installed and (primary.flavor == "mysql" or situation.settings.acks == 1)


def commits_have_waited(situation: Situation) -> float:
    track = situation.primary_track
    if track.status is None or track.last is None or track.waiting_since is None:
        return 0.0
    return track.last.answered_at - track.waiting_since


def keeps_up(situation: Situation, name: str) -> bool:
    """Whether the replica is close enough to the primary that waiting for it would not delay commits."""
    primary, status = situation.primary_track, situation.settled(name)
    if status is None or primary.previous is None:
        return False
    return hears_the_primary(situation, name) and situation.has_got(name, status, primary.previous.status.executed)
