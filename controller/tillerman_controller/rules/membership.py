"""Which servers are members, and that each is a server of its own."""

from dataclasses import replace

from tillerman_controller.model.members import without
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import ClusterState
from tillerman_controller.routing import limits
from tillerman_core.observation import ServerStatus
from tillerman_core.recognition import mixture, twins_among
from tillerman_core.settings.controller import ClusterSettings, ServerSettings

# No agent may push the epoch beyond what the journal can hold.
_LARGEST_LEAP = 1_000_000


def in_force(from_file: ClusterSettings, state: ClusterState) -> ClusterSettings:
    """The file's settings with the servers that were added or removed at run time. The file's entry wins."""
    added = {name: ServerSettings(**vars(entry)) for name, entry in state.members.added.items()}
    servers = from_file.servers | {name: one for name, one in added.items() if name not in from_file.servers}
    # A primary or an acker that is struck from the file still leaves in the proper way.
    leaving = {name for name, entry in state.members.maintenance.items() if entry.phase == "removing"}
    for name, known in state.route.servers.items() if state.route and from_file.managed else ():
        is_listed = any((one.host, one.port) == (known.host, known.port) for one in servers.values())
        if name in {state.primary, *state.protection.ackers, *leaving} and not is_listed:
            place = known.model_dump(include={"host", "port", "site", "channel"})
            account = given.account if (given := state.channels.passwords.get(name)) else None
            servers.setdefault(name, ServerSettings(**place, replication_user=account, priority="never"))
    members = {name: one for name, one in servers.items() if name not in state.members.removed}
    mode = "follow" if state.foreign and from_file.managed else from_file.mode
    return limits.in_force(from_file, state.controls.limits).model_copy(update={"servers": members, "mode": mode})


def forget_renamed(s: Situation) -> Situation:
    """A replica that the file now lists under another name and address must not be sent away under its old one."""
    listed = {status.server_id for name in s.settings.servers if name not in s.struck and (status := s.status(name))}
    renamed = {name for name in s.struck - {s.state.primary} if s.state.members.server_ids.get(name) in listed}
    if not renamed:
        return s
    stored = s.state.protection
    return s.storing(
        stored.with_ackers(without(stored.ackers, *renamed)).unprotected(), s.state.members.in_service(*renamed)
    )


def identity_clash(s: Situation) -> str | None:
    return twins_among({name: status for name in s.settings.servers if (status := s.status(name))})


def clash_among(statuses: dict[str, ServerStatus]) -> str | None:
    """Two entries that are one server, copies of one, or of different kinds."""
    if evidence := mixture(statuses):
        return f"{evidence}; a cluster is of one kind"
    return twins_among(statuses)


def newest_journal_epoch(s: Situation) -> int:
    return max((track.status.journal_epoch for track in s.snapshot.servers.values() if track.status), default=0)


def overtake_agents(s: Situation) -> Situation:
    """Agents ignore a route older than their own. After the loss of the store, every route may be."""
    reports = [sighting.report.clusters[s.name] for sighting in s.live_agents().values()]
    credible = [(one.epoch, one.revision) for one in reports if one.epoch <= s.state.epoch + _LARGEST_LEAP]
    newest = max(credible, default=(0, 0))
    if s.state.route and newest > s.state.route.version:
        return s.with_state(replace(s.state, epoch=max(s.state.epoch, newest[0]) + 1))
    return s


def note_identities(s: Situation) -> Situation:
    """Each server's id, and which process of the primary takes writes."""
    known = s.state.members.server_ids
    ids = {name: known[name] for name in s.settings.servers if name in known}
    ids |= {name: status.server_id for name in s.settings.servers if (status := s.status(name))}
    primary, tenure = s.settled(s.state.primary), s.state.tenure
    if primary and not primary.read_only:
        tenure = tenure.seen_writable(primary.boot, s.snapshot.wall)
    return s.storing(replace(s.state.members, server_ids=ids), tenure)
