"""A routing as calls to MaxScale.

Its monitor chooses the writer, and knows nothing of epochs. So it is given only the writer and that one's replicas,
and every other server is put into maintenance. Maintenance on a monitored server is a person's. While there is no
writer the monitor is stopped, or it would take the replicas' role away, and close their connections.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import quote

from tillerman_core.proxy import Places, Reader, Routing
from tillerman_core.route import Route
from tillerman_maxscale.rest import Call
from tillerman_maxscale.sessions import Session

# A backstop above this is sent as no limit, because MaxScale needs no limit in order to measure lag.
_LONGEST_LIMIT = 30 * 86400


@dataclass(frozen=True)
class Server:
    id: str
    # The route's name for it, if it has one.
    name: str | None
    states: frozenset[str]
    monitors: frozenset[str]
    services: frozenset[str]
    lag: int | None = None
    operations: int = 0
    # Its parameters for TLS and the PROXY protocol.
    connection: tuple[tuple[str, object], ...] = ()

    @property
    def in_maintenance(self) -> bool:
        return "Maintenance" in self.states

    @property
    def parked(self) -> bool:
        return self.in_maintenance and bool(self.monitors)

    @property
    def drained(self) -> bool:
        return bool(self.states & {"Draining", "Drained"})

    @property
    def is_master(self) -> bool:
        return "Master" in self.states and not self.in_maintenance


@dataclass(frozen=True)
class Present:
    """One cluster's part of MaxScale."""

    monitor: str
    monitoring: bool
    places: Places[str]
    servers: list[Server]
    # By service, in seconds. None where the router has no such limit.
    lag_limits: Mapping[str, float | None]
    # Servers that the monitor has taken for the Master against this route.
    usurpers: frozenset[str] = frozenset()

    def id_of(self, name: str | None) -> str:
        """MaxScale's name for a server of the route."""
        return next((server.id for server in self.servers if server.name == name), "")


def additions(route: Route, present: Present) -> Iterator[Call]:
    """Catch up with servers that have joined or moved."""
    known, strangers = (
        {entry.name for entry in present.servers},
        {entry.id for entry in present.servers if entry.name is None},
    )
    # A new server copies the others' connection parameters, so that it is not reached without TLS.
    like_the_others = max((dict(entry.connection) for entry in present.servers), key=len, default={})
    for name, server in route.servers.items():
        if name in known:
            continue
        method, path = ("PATCH", f"servers/{name}") if name in strangers else ("POST", "servers")
        parameters = {"address": server.host, "port": server.port} | ({} if name in strangers else like_the_others)
        data = {"id": name, "type": "servers", "attributes": {"parameters": parameters}}
        yield Call(method, path, {"data": data}, f"{name} is at {server.host}:{server.port}")


def calls(
    route: Route, routing: Routing, present: Present, closed: frozenset[str]
) -> tuple[list[Call], frozenset[str]]:
    """Return the calls that apply `routing`, and the new `closed`: the unused servers whose connections are closed."""
    inside = [server for server in present.servers if _is_monitored(route, routing, present, server)]
    outside = [server for server in present.servers if server not in inside]
    # Open transactions may end on a writer that is only held.
    to_close = frozenset(
        entry.id for entry in outside if not (routing.hold and entry.name == routing.writer and not routing.cut)
    )
    monitor, is_open = f"monitors/{present.monitor}", routing.writer is not None and not routing.hold
    result = [Call("PUT", f"{monitor}/stop", effect=f"{monitor}: stopped")] * (present.monitoring and not is_open)
    result += _services(routing, present, inside)
    for server in inside:
        if not server.monitors and server.in_maintenance:
            # A session whose connection merely goes out of use would lose its temporary tables unnoticed.
            if server.id not in closed and server.name != routing.writer:
                result.append(_state(server, "set", "maintenance", force=True))
            # While unmonitored, the server has kept its last role, so clear that.
            result += [_state(server, "clear", "master"), _state(server, "clear", "maintenance")]
        elif server.in_maintenance and server.name == routing.writer:
            result.append(_state(server, "clear", "maintenance"))
        result += _drain(routing, server)
    result += _link(monitor, inside, [entry for entry in present.servers if present.monitor in entry.monitors])
    for server in outside:
        force = server.id in to_close - closed
        if force or not server.in_maintenance:
            result.append(_state(server, "set", "maintenance", force=server.id in to_close))
    result += [Call("PUT", f"{monitor}/start", effect=f"{monitor}: started")] * (is_open and not present.monitoring)
    return result + list(_lag_limits(routing, present)), to_close


def disconnections(present: Present, group: str, name: str, sessions: Iterable[Session]) -> Iterator[Call]:
    """End one group's use of a drained reader."""
    service = present.places.readers[group]
    for server in (entry for entry in present.servers if entry.name == name):
        if service != present.places.writer:
            doomed = (
                session for session in sessions if session.service == service and session.connections_to(server.id)
            )
            yield from (Call("DELETE", f"sessions/{session.id}", may_be_gone=True) for session in doomed)
            continue
        # These sessions write too. Each loses only this connection, and reads elsewhere.
        yield _state(server, "set", "maintenance", force=True)
        if not server.in_maintenance:
            yield _state(server, "clear", "maintenance")


def _is_monitored(route: Route, routing: Routing, present: Present, server: Server) -> bool:
    if server.name is None:
        return False
    if server.name == routing.writer:
        return not routing.hold
    if not (present.monitoring or server.monitors):
        return False  # Started with its old list, the monitor would for an instant restore its old Master.
    # A draining replica stays monitored, but one that has left returns only when it is a working replica.
    weight = route.readers.get(server.name)
    replicates = present.monitor in server.monitors and "Slave" in server.states
    return server.parked or (server.id not in present.usurpers and (bool(weight) or (weight == 0 and replicates)))


def _services(routing: Routing, present: Present, inside: list[Server]) -> Iterator[Call]:
    def members(service: str) -> list[Server]:
        return [server for server in present.servers if service in server.services]

    # A session can only ever use the servers that its service had when it began.
    writer = present.places.writer
    yield from _link(
        f"services/{writer}",
        [server for server in present.servers if server.name or writer in server.services],
        members(writer),
    )
    for group, readers in routing.readers.items():
        if (service := present.places.readers[group]) != writer:
            serving = [server for server in inside if _serves(readers, server)]
            yield from _link(f"services/{service}", serving, members(service))


def _serves(readers: Mapping[str, Reader], server: Server) -> bool:
    return not readers.get(server.name or "", Reader(draining=True)).draining


def _drain(routing: Routing, server: Server) -> Iterator[Call]:
    """Set or clear the drain state. It applies to every service, so it is set only if no group uses the server."""
    wanted = server.name != routing.writer and not any(_serves(readers, server) for readers in routing.readers.values())
    # MaxScale refuses to drain its Master, and may know of a new one before the route does.
    if wanted != server.drained and not (wanted and server.is_master and server.monitors):
        yield _state(server, "set" if wanted else "clear", "drain")


def _lag_limits(routing: Routing, present: Present) -> Iterator[Call]:
    for group, readers in routing.readers.items():
        service = present.places.readers[group]
        limits = [reader.backstop for name, reader in readers.items() if name != routing.writer and not reader.draining]
        wanted = min(limits, default=0) if min(limits, default=0) <= _LONGEST_LIMIT else 0
        if limits and present.lag_limits[service] not in (None, wanted):
            body = {"data": {"attributes": {"parameters": {"max_replication_lag": f"{wanted}s"}}}}
            yield Call("PATCH", f"services/{service}", body, f"{service}: max_replication_lag {wanted} s")


def _link(path: str, wanted: Iterable[Server], present: Iterable[Server]) -> Iterator[Call]:
    ids = sorted(server.id for server in wanted)
    if ids != sorted(server.id for server in present):
        body = {"data": [{"id": server_id, "type": "servers"} for server_id in ids]}
        yield Call("PATCH", f"{path}/relationships/servers", body, f"{path}: {', '.join(ids) or 'no server'}")


def _state(server: Server, verb: str, state: str, force: bool = False) -> Call:
    path = f"servers/{quote(server.id, safe='')}/{verb}?state={state}{'&force=yes' * force}"
    return Call("PUT", path, effect=f"{server.id}: {verb} {state}{', and close its connections' * force}")
