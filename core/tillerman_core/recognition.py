"""Tells from servers' answers which member a source is, and whether tillerman manages a cluster of their kind."""

from collections.abc import Collection, Iterable, Mapping

from tillerman_core.observation import ServerStatus, Source
from tillerman_core.settings.controller import ServerSettings
from tillerman_core.topology import Channel, ForeignKind

NAMES: dict[ForeignKind, str] = {
    "cluster_set": "part of an InnoDB ClusterSet",
    "replica_set": "an InnoDB ReplicaSet",
    "group_replication": "Group Replication",
    "galera": 'Galera without topology = "galera"',
    "mixed": "MySQL and MariaDB mixed",
    "no_gtids": "replication without GTIDs",
}


def member_at(
    source: Source | Channel, members: Mapping[str, ServerSettings], answers: Iterable[tuple[str, ServerStatus]]
) -> str | None:
    for name, server in members.items():
        if source.port == server.port and source.host in (server.host, server.replication_host):
            return name
    # The host may be spelled differently, so match by origin. That is from the last connection, and may be stale.
    return next((name for name, status in answers if status.origin == source.origin), None)


def mixture(servers: Mapping[str, ServerStatus]) -> str | None:
    flavors = {status.flavor: name for name, status in reversed(list(servers.items()))}
    return f"{flavors['mysql']} is MySQL and {flavors['mariadb']} is MariaDB" if len(flavors) > 1 else None


def twins_among(statuses: dict[str, ServerStatus]) -> str | None:
    """Describe two servers with the same server id or UUID, if there are any. Galera members may share an id."""
    seen: dict[object, str] = {}
    for name, status in statuses.items():
        if status.galera:
            continue
        for label, value in (("server id", status.server_id), ("UUID", status.origin)):
            if (twin := seen.setdefault((label, value), name)) != name:
                return f"{twin} and {name} have the same {label}, {value}; list each server once, with its own"
    return None


def recognise(
    servers: Mapping[str, ServerStatus], primary: str | None, replicas: Collection[str]
) -> tuple[ForeignKind, str] | None:
    """The unmanaged kind of topology, if any, and the evidence. `replicas` replicate from another of `servers`."""
    for name, status in servers.items():
        if status.shell_topology:
            return status.shell_topology, f"{name} has MySQL Shell's metadata"
    for name, status in servers.items():
        if status.group:
            return "group_replication", f"{name} is a member of a group"
        if status.galera:
            return "galera", f"{name} has a wsrep provider"
    if evidence := mixture(servers):
        return "mixed", evidence
    # One stray replica is no reason to stop protecting the others.
    for name, status in servers.items():
        if not status.has_gtids and primary in (None, name):
            return "no_gtids", f"gtid_mode is not ON on {name}"
    sources = [
        answer.source for name, answer in servers.items() if answer.source and name != primary and name in replicas
    ]
    if sources and all(source.by_file_position for source in sources):
        return "no_gtids", "each replica has Using_Gtid: No"
    return None
