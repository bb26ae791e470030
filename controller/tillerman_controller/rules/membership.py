"""Which servers are members, and the checks that no two members are the same server."""

from dataclasses import replace

from tillerman_controller.model.members import without
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import ClusterState
from tillerman_controller.routing import limits
from tillerman_core.observation import ServerStatus
from tillerman_core.recognition import mixture, twins_among
from tillerman_core.settings.controller import ClusterSettings, ServerSettings

# An agent's epoch that is further ahead than this is ignored, so that the epoch always fits in the journal.
_LARGEST_LEAP = 1_000_000


def in_force(from_file: ClusterSettings, state: ClusterState) -> ClusterSettings:
    """Return the file's settings with the run-time changes applied. A server's entry in the file takes precedence."""
    added = {name: ServerSettings(**vars(entry)) for name, entry in state.members.added.items()}
    servers = from_file.servers | {name: server for name, server in added.items() if name not in from_file.servers}
    # A primary or an acker that was deleted from the file stays a member until it has been removed safely.
    leaving = {name for name, entry in state.members.maintenance.items() if entry.phase == "removing"}
    for name, known in state.route.servers.items() if state.route and from_file.managed else ():
        is_listed = any((server.host, server.port) == (known.host, known.port) for server in servers.values())
        if name in {state.primary, *state.protection.ackers, *leaving} and not is_listed:
            place = known.model_dump(include={"host", "port", "site", "channel"})
            account = given.account if (given := state.channels.passwords.get(name)) else None
            servers.setdefault(name, ServerSettings(**place, replication_user=account, priority="never"))
    members = {name: server for name, server in servers.items() if name not in state.members.removed}
    mode = "follow" if state.foreign and from_file.managed else from_file.mode
    return limits.in_force(from_file, state.controls.limits).model_copy(update={"servers": members, "mode": mode})


def forget_renamed(situation: Situation) -> Situation:
    """Forget the old name of a replica that the file now lists under a new one, so that it is not removed."""
    members = situation.state.members
    listed = {status.server_id for name, status in situation.reachable.items() if name not in situation.struck}
    renamed = {name for name in situation.struck - {situation.state.primary} if members.server_ids.get(name) in listed}
    if not renamed:
        return situation
    stored = situation.state.protection
    return situation.with_parts(
        stored.with_ackers(without(stored.ackers, *renamed)).unprotected(), members.in_service(*renamed)
    )


def identity_clash(situation: Situation) -> str | None:
    return twins_among(situation.reachable)


def clash_among(statuses: dict[str, ServerStatus]) -> str | None:
    """Return a description of the clash if two entries are the same server, copies of one, or of different kinds."""
    if evidence := mixture(statuses):
        return f"{evidence}; a cluster is of one kind"
    return twins_among(statuses)


def newest_journal_epoch(situation: Situation) -> int:
    return max((track.status.journal_epoch for track in situation.snapshot.servers.values() if track.status), default=0)


def overtake_agents(situation: Situation) -> Situation:
    """Raise the epoch if an agent has a newer route, as after a lost store, because agents ignore older routes."""
    state = situation.state
    reports = [contact.report.clusters[situation.name] for contact in situation.live_agents().values()]
    credible = [(report.epoch, report.revision) for report in reports if report.epoch <= state.epoch + _LARGEST_LEAP]
    newest = max(credible, default=(0, 0))
    if state.route and newest > state.route.version:
        return situation.with_state(replace(state, epoch=max(state.epoch, newest[0]) + 1))
    return situation


def note_identities(situation: Situation) -> Situation:
    """Record each server's id, and the start time of the primary if it is writable."""
    known = situation.state.members.server_ids
    ids = {name: known[name] for name in situation.settings.servers if name in known}
    ids |= {name: status.server_id for name, status in situation.reachable.items()}
    primary, tenure = situation.settled(situation.state.primary), situation.state.tenure
    if primary and not primary.read_only:
        tenure = tenure.seen_writable(primary.boot, situation.snapshot.wall)
    return situation.with_parts(replace(situation.state.members, server_ids=ids), tenure)
