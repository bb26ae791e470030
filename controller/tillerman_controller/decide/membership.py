"""Who is who: the members, the primary that tillerman did not choose, identities, and the address's holder."""

from tillerman_controller.decide.situation import Situation
from tillerman_controller.state import ClusterState
from tillerman_core.observation import ServerStatus
from tillerman_core.settings.controller import ClusterSettings, ServerSettings


def in_force(from_file: ClusterSettings, state: ClusterState) -> ClusterSettings:
    """The file's settings with the servers that were added or removed at run time. The file's entry wins."""
    added = {name: ServerSettings(**dict(entry)) for name, entry in state.added.items()}
    servers = from_file.servers | {name: one for name, one in added.items() if name not in from_file.servers}
    # A primary that is struck from the file is still replaced in the proper way.
    known = state.route.servers.get(state.primary or "") if state.route and from_file.managed else None
    if known and not any((one.host, one.port) == (known.host, known.port) for one in servers.values()):
        servers.setdefault(state.primary or "", ServerSettings(host=known.host, port=known.port, priority="never"))
    return from_file.model_copy(update={"servers": {n: one for n, one in servers.items() if n not in state.removed}})


def identity_clash(s: Situation) -> str | None:
    return clash_among({name: status for name in s.settings.servers if (status := s.status(name))})


def clash_among(statuses: dict[str, ServerStatus]) -> str | None:
    """Two entries that are one server, copies of one, or of different kinds."""
    seen: dict[object, str] = {}
    flavors: dict[str, str] = {}
    for name, status in statuses.items():
        for label, value in (("server id", status.server_id), ("UUID", status.origin)):
            if (twin := seen.setdefault((label, value), name)) != name:
                return f"{twin} and {name} have the same {label}, {value}; list each server once, with its own"
        flavors[status.flavor] = name
    if len(flavors) > 1:
        return f"{flavors['mysql']} is MySQL and {flavors['mariadb']} is MariaDB; a cluster is of one kind"
    return None


def writable_roots(s: Situation) -> list[str]:
    """The writable servers that replicate from no other member."""
    return [
        name
        for name in s.settings.servers
        if (status := s.status(name)) and not status.read_only and s.source_of(status) is None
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
    if not s.settings.managed or s.state.operation or (s.primary and not s.primary.read_only):
        return []
    return [
        name
        for name in s.others
        if (status := s.status(name)) and not (status.read_only or is_zombie(s, name) or s.is_left_alone(name))
    ]


def find_primary(s: Situation) -> Situation:
    """Take the one writable server as the primary: at first sight, or whenever another tool leads."""
    journal = max((track.status.journal_epoch for track in s.snapshot.servers.values() if track.status), default=0)
    # A journal that is ahead shows that the store is an old copy.
    if s.state.primary not in s.settings.servers or journal > s.state.epoch:
        s = s.storing(primary=None, protected=False)
    if s.settings.managed and s.state.primary is not None:
        return s
    roots = writable_roots(s)
    if len(roots) != 1 or roots[0] == s.state.primary:
        return s
    if s.settings.managed and s.errant(roots[0]) and journal <= s.state.epoch:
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
        "operation",
    )
    blank = {key: getattr(ClusterState(), key) for key in of_the_old_primary}
    return s.storing(**blank, epoch=max(s.state.epoch, journal) + 1, primary=roots[0], degraded=True)


def overtake_agents(s: Situation) -> Situation:
    """Agents ignore a route older than their own. After the loss of the store, every route may be."""
    reports = [sighting.report.clusters[s.name] for sighting in s.live_agents().values()]
    newest = max(((report.epoch, report.revision) for report in reports), default=(0, 0))
    if s.state.route and newest > s.state.route.version and writable_roots(s) == [s.state.primary]:
        return s.storing(epoch=max(s.state.epoch, newest[0]) + 1)
    return s


def note_identities(s: Situation) -> Situation:
    ids = {name: s.state.server_ids[name] for name in s.settings.servers if name in s.state.server_ids}
    ids |= {name: status.server_id for name in s.settings.servers if (status := s.status(name))}
    unfenced = {
        name: boot
        for name, boot in s.state.unfenced.items()
        if name in s.others and not ((status := s.settled(name)) and status.read_only)
    }
    s = s.storing(server_ids=ids, unfenced=unfenced)
    primary = s.settled(s.state.primary)
    if primary and not primary.read_only:
        opened_at = s.state.opened_at if s.primary_is_open else s.snapshot.wall
        s = s.storing(opened_boot=primary.boot, opened_at=opened_at, revoked=False, cancelled_by=None)
    being_opened = s.primary is not None and not s.primary_is_open and s.may_repair and not promoted_by_hand(s)
    return s.storing(closed_since=(s.state.closed_since or s.snapshot.wall) if being_opened else None)


def note_vip_holders(s: Situation) -> Situation:
    claims: dict[str, list[str]] = {}
    for name, sighting in s.live_agents().items():
        if sighting.report.holds_vip and sighting.report.vip:
            claims.setdefault(sighting.report.vip, []).append(name)
    sole = {vip: names[0] for vip, names in claims.items() if len(names) == 1}
    return s.storing(vip_holders=s.state.vip_holders | sole)
