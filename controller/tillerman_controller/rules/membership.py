"""Who is who: the members, the primary that tillerman did not choose, and identities."""

from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import ClusterState
from tillerman_controller.replication.decide import history
from tillerman_controller.routing import limits
from tillerman_core.observation import ServerStatus
from tillerman_core.recognition import mixture
from tillerman_core.settings.controller import ClusterSettings, ServerSettings

# No agent may push the epoch beyond what the journal can hold.
_LARGEST_LEAP = 1_000_000


def in_force(from_file: ClusterSettings, state: ClusterState) -> ClusterSettings:
    """The file's settings with the servers that were added or removed at run time. The file's entry wins."""
    added = {name: ServerSettings(**dict(entry)) for name, entry in state.added.items()}
    servers = from_file.servers | {name: one for name, one in added.items() if name not in from_file.servers}
    # A primary or an acker that is struck from the file still leaves in the proper way.
    leaving = {name for name, entry in state.maintenance.items() if entry.phase == "removing"}
    for name, known in state.route.servers.items() if state.route and from_file.managed else ():
        is_listed = any((one.host, one.port) == (known.host, known.port) for one in servers.values())
        if name in {state.primary, *state.ackers, *leaving} and not is_listed:
            place = known.model_dump(include={"host", "port", "site", "channel"})
            account = given.account if (given := state.passwords.get(name)) else None
            servers.setdefault(name, ServerSettings(**place, replication_user=account, priority="never"))
    members = {name: one for name, one in servers.items() if name not in state.removed}
    mode = "follow" if state.foreign and from_file.managed else from_file.mode
    return limits.in_force(from_file, state.limits).model_copy(update={"servers": members, "mode": mode})


def forget_renamed(s: Situation) -> Situation:
    """A replica that the file now lists under another name and address must not be sent away under its old one."""
    listed = {status.server_id for name in s.settings.servers if name not in s.struck and (status := s.status(name))}
    renamed = {name for name in s.struck - {s.state.primary} if s.state.server_ids.get(name) in listed}
    if not renamed:
        return s
    return s.storing(
        ackers={name: acker for name, acker in s.state.ackers.items() if name not in renamed},
        maintenance={name: entry for name, entry in s.state.maintenance.items() if name not in renamed},
        protected=False,
        barrier_round=s.state.barrier_round + 1,
    )


def identity_clash(s: Situation) -> str | None:
    # The members of Galera may share a server id.
    answers = {name: status for name in s.settings.servers if (status := s.status(name)) and not status.galera}
    return _twins_among(answers)


def clash_among(statuses: dict[str, ServerStatus]) -> str | None:
    """Two entries that are one server, copies of one, or of different kinds."""
    if evidence := mixture(statuses):
        return f"{evidence}; a cluster is of one kind"
    return _twins_among(statuses)


def _twins_among(statuses: dict[str, ServerStatus]) -> str | None:
    seen: dict[object, str] = {}
    for name, status in statuses.items():
        for label, value in (("server id", status.server_id), ("UUID", status.origin)):
            if (twin := seen.setdefault((label, value), name)) != name:
                return f"{twin} and {name} have the same {label}, {value}; list each server once, with its own"
    return None


def writable_roots(s: Situation) -> list[str]:
    """The writable servers that replicate from no other member."""

    def is_root(status: ServerStatus) -> bool:
        # A group's old primary stays writable in a minority, where it can commit nothing.
        if status.group:
            return status.group.serves
        # Another tool may promote a server and leave its old source set.
        stopped = not s.settings.managed and status.source is not None and status.source.receiver == "stopped"
        return stopped or s.source_of(status) is None

    return [
        name for name in s.settings.servers if (status := s.status(name)) and not status.read_only and is_root(status)
    ]


def is_zombie(s: Situation, name: str) -> bool:
    """A replaced primary that is still the process which was replaced, and was never fenced."""
    status = s.status(name)
    if status is None or name not in s.state.unfenced:
        return False
    # Servers boot with semi-sync off, so that tells it too where the start time is not known.
    boot = s.state.unfenced[name]
    return status.semi_sync.source_on if boot is None else boot == status.boot


def promoted_by_hand(s: Situation) -> list[str]:
    """The servers that are writable while the stored primary is not."""
    if not s.settings.manages_replication or s.state.operation or (s.primary and not s.primary.read_only):
        return []
    return [
        name
        for name in s.others
        if (status := s.status(name)) and not (status.read_only or is_zombie(s, name) or s.is_left_alone(name))
    ]


def newest_journal_epoch(s: Situation) -> int:
    return max((track.status.journal_epoch for track in s.snapshot.servers.values() if track.status), default=0)


def doubt_about(s: Situation, root: str) -> str | None:
    """Why the one writable server is not taken. With no store to say so, it may be a primary that was replaced."""
    journal, status = newest_journal_epoch(s), s.status(root)
    if status is None or not s.settings.managed:
        return None
    if s.errant(root) and journal <= s.state.epoch:
        return "has errant transactions"
    if status.journal_epoch < journal:
        return f"lacks epoch {journal} of the journal, so it has been replaced"
    unseen = [name for name in s.settings.servers if not s.status(name)]
    is_followed = any(s.source_of(other) == root for name in s.settings.servers if (other := s.status(name)))
    if journal and unseen and not is_followed:
        return f"no replica follows it, and {' or '.join(unseen)} may have replaced it"
    return None


def find_primary(s: Situation) -> Situation:
    """Take the one writable server as the primary: at first sight, or whenever another tool leads."""
    journal = newest_journal_epoch(s)
    # A journal that is ahead shows that the store is an old copy.
    if s.state.primary not in s.settings.servers or journal > s.state.epoch:
        # Its route's writer must not go out again under a new epoch.
        s = s.storing(primary=None, protected=False, route=None)
    if s.settings.managed and s.state.primary is not None:
        return s
    roots = writable_roots(s)
    if len(roots) != 1 or roots[0] == s.state.primary or doubt_about(s, roots[0]):
        return s
    of_the_old_primary = (
        "primary_record",
        "opened_boot",
        "journal_epoch",
        "ackers",
        "protected",
        "quarantined",
        "interrupted",
        "revoked",
        "fence_begun",
        "tried",
        "operation",
    )
    blank = {key: getattr(ClusterState(), key) for key in of_the_old_primary}
    epoch = max(s.state.epoch, journal) + 1
    return s.storing(**blank, epoch=epoch, primary=roots[0], degraded=True, taking_charge=True)


def overtake_agents(s: Situation) -> Situation:
    """Agents ignore a route older than their own. After the loss of the store, every route may be."""
    reports = [sighting.report.clusters[s.name] for sighting in s.live_agents().values()]
    credible = [(one.epoch, one.revision) for one in reports if one.epoch <= s.state.epoch + _LARGEST_LEAP]
    newest = max(credible, default=(0, 0))
    if s.state.route and newest > s.state.route.version and (s.is_galera or writable_roots(s) == [s.state.primary]):
        return s.storing(epoch=max(s.state.epoch, newest[0]) + 1)
    return s


def note_identities(s: Situation) -> Situation:
    ids = {name: s.state.server_ids[name] for name in s.settings.servers if name in s.state.server_ids}
    ids |= {name: status.server_id for name in s.settings.servers if (status := s.status(name))}
    unfenced = {
        name: boot
        for name, boot in s.state.unfenced.items()
        # MySQL shows read_only as on while a SET of it still waits for commits.
        if name in s.others
        and not ((status := s.settled(name)) and status.read_only and not status.semi_sync.source_on)
    }
    s = s.storing(server_ids=ids, unfenced=unfenced)
    primary = s.settled(s.state.primary)
    if primary and not primary.read_only:
        opened_at = s.state.opened_at if s.primary_is_open else s.snapshot.wall
        s = s.storing(opened_boot=primary.boot, opened_at=opened_at, revoked=False, cancelled_by=None, tried=[])
    if primary and not primary.offline:
        s = s.storing(fence_begun=False)
    is_meant = s.may_repair and not (promoted_by_hand(s) or history.bars_writes(s))
    being_opened = s.primary is not None and not s.primary_is_open and is_meant
    return s.storing(closed_since=(s.state.closed_since or s.snapshot.wall) if being_opened else None)
