"""Drives HAProxy through its runtime API.

The backends declare every server, under tillerman's name for it and `disabled`. The agent drains a
reader by giving it weight 0, so the `drain` state stays free for people to use.
"""

import asyncio
import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tillerman_core.errors import ProxyError
from tillerman_core.proxy import LiveRouting, Places, Reader, Routing, TiedSession
from tillerman_core.route import Route
from tillerman_core.settings.agent import HaproxySettings
from tillerman_haproxy import configuration
from tillerman_haproxy.runtime_api import RuntimeApi

ADMIN_TIMEOUT = 3.0
_FORCED_MAINTENANCE = 0x01
_FORCED_DRAIN = 0x08
_MAX_WEIGHT = 256


@dataclass(frozen=True)
class _Server:
    enabled: bool
    parked: bool
    weight: int
    sessions: int
    address: tuple[str, int]

    @property
    def serving(self) -> bool:
        return self.enabled and not self.parked and self.weight > 0

    @property
    def draining(self) -> bool:
        return self.sessions > 0 and not self.serving


class HaproxyDriver:
    def __init__(self, settings: HaproxySettings, backends: Mapping[str, Places[str]], probe_timeout: float) -> None:
        self._backends = backends
        self._admin = RuntimeApi(settings.admin, ADMIN_TIMEOUT)
        self._checker = RuntimeApi(settings.admin, ADMIN_TIMEOUT)
        self._prober = RuntimeApi(settings.admin, probe_timeout)

    async def probe(self) -> None:
        # The client port would test the database instead, and count against its max_connect_errors.
        frontends = _table(await self._prober.command("show stat -1 1 -1"))
        if not any(frontend["status"] in ("OPEN", "FULL") for frontend in frontends):
            # After a reload, this connection leads to the old process.
            self._prober.close()
            frontends = _table(await self._prober.command("show stat -1 1 -1"))
            if not any(frontend["status"] in ("OPEN", "FULL") for frontend in frontends):
                raise ProxyError("HAProxy has no open frontend")

    async def idle(self) -> None:
        await self._prober.until_closed()

    async def read(self, route: Route) -> LiveRouting:
        backends = self._backends[route.cluster]
        # A new connection each time reaches the newest process.
        self._admin.close()
        writers = await _servers(self._admin, backends.writer)
        readers = {group: (await _servers(self._admin, backends.readers[group])).items() for group in route.groups}
        return LiveRouting(
            writers=tuple(name for name, server in writers.items() if server.enabled),
            readers={group: tuple(name for name, row in own if row.serving) for group, own in readers.items()},
            parked={group: frozenset(name for name, row in own if row.parked) for group, own in readers.items()},
            draining={group: frozenset(name for name, row in own if row.draining) for group, own in readers.items()},
        )

    async def apply(self, route: Route, routing: Routing) -> list[str]:
        backends = self._backends[route.cluster]
        # HAProxy cannot hold a client, so a hold disconnects the writer's.
        wanted = {backends.writer: {routing.writer: 1} if routing.writer and not routing.hold else {}}
        wanted |= {backends.readers[group]: _weights(readers) for group, readers in routing.readers.items()}
        changes: list[str] = []
        # The writer's backend comes first, so that a fault in a readers' backend cannot keep the writer from moving.
        for backend, weights in wanted.items():
            present = await _servers(self._admin, backend)
            weights = {name: weight for name, weight in weights.items() if weight or name in present}
            changes += await self._declare(route, backend, present, weights)
            for command in _commands(backend, present, weights, may_park=backend != backends.writer):
                await self._change(command)
                changes.append(command)
            # Not listed as a change: HAProxy counts a session for a while after its end, which would look like an edit.
            for name in present.keys() - weights.keys():
                if present[name].sessions and not present[name].enabled:
                    await self._change(f"shutdown sessions server {backend}/{name}")
        return changes

    async def disconnect_reader(self, route: Route, group: str, server: str) -> None:
        await self._change(f"shutdown sessions server {self._backends[route.cluster].readers[group]}/{server}")

    async def tied_sessions(self, route: Route) -> list[TiedSession]:
        """Always empty: a switchover disconnects every client, so none can block it or lose state unnoticed."""
        return []

    async def _change(self, command: str) -> None:
        if complaint := await self._admin.command(command):
            raise ProxyError(f"HAProxy refused `{command}`: {complaint}")

    async def _declare(
        self, route: Route, backend: str, present: dict[str, _Server], wanted: dict[str, int]
    ) -> list[str]:
        """Catch up with servers that have joined or moved since HAProxy's settings were written."""
        commands = []
        for name in sorted(wanted.keys() - present.keys()):
            server = route.servers[name]
            try:
                commands.append(await _addition(self._admin, route, backend, name))
            except ProxyError:
                if backend == self._backends[route.cluster].writer:
                    raise
                continue  # The other readers serve without it, and `check` names it.
            if "registered" not in (answer := await self._admin.command(commands[-1])):
                raise ProxyError(_undeclared(route, backend, name, answer[:80]))
            present[name] = _Server(
                enabled=False, parked=False, weight=1, sessions=0, address=(server.host, server.port)
            )
        for name in sorted(wanted.keys() & present.keys()):
            server = route.servers[name]
            if _is_ip(server.host) and present[name].address != (server.host, server.port):
                commands += [
                    f"set server {backend}/{name} addr {server.host} port {server.port}",
                    f"shutdown sessions server {backend}/{name}",
                ]
                for command in commands[-2:]:
                    await self._admin.command(command)
        return commands

    async def check(self, routes: Sequence[Route], may_change: bool) -> dict[str, list[str]]:
        self._checker.close()
        shared = []
        if await self._checker.command("show cli level") != "admin":
            shared.append("HAProxy's stats socket cannot change servers; give it `level admin`")
        problems = {route.cluster: list(shared) for route in routes}
        for route in routes:
            backends = self._backends[route.cluster]
            needed = {backends.writer: list(route.servers)}
            needed |= {
                backends.readers[name]: group.members or list(route.servers) for name, group in route.groups.items()
            }
            for backend, names in needed.items():
                missing = (set(names) & route.servers.keys()) - (await _servers(self._checker, backend)).keys()
                for name in sorted(missing):
                    try:
                        await _addition(self._checker, route, backend, name)
                    except ProxyError as error:
                        problems[route.cluster].append(str(error))
        return problems

    async def close(self) -> None:
        for connection in (self._admin, self._checker, self._prober):
            connection.close()


async def _addition(api: RuntimeApi, route: Route, backend: str, name: str) -> str:
    """The `add server` command, with options copied from the files, since not even `default-server` applies to it."""
    server = route.servers[name]
    try:
        if not _is_ip(server.host):
            raise ProxyError("HAProxy looks up no name at run time")
        files = (await api.command("show env HAPROXY_CFGFILES")).partition("=")[2]
        options = configuration.connection_options(await asyncio.to_thread(configuration.read, files), backend)
    except ProxyError as error:
        raise ProxyError(_undeclared(route, backend, name, str(error))) from None
    return " ".join([f"add server {backend}/{name} {server.host}:{server.port}", *options])


async def _servers(api: RuntimeApi, backend: str) -> dict[str, _Server]:
    answer = await api.command(f"show servers state {backend}")
    version, _, table = answer.partition("\n")
    if version != "1":
        raise ProxyError(f"HAProxy has no backend {backend} ({answer[:80]}); check the agent's settings")
    sessions = {row["svname"]: int(row["scur"]) for row in _table(await api.command(f"show stat {backend} 4 -1"))}
    return {
        row["srv_name"]: _Server(
            enabled=not int(row["srv_admin_state"]) & _FORCED_MAINTENANCE,
            parked=bool(int(row["srv_admin_state"]) & _FORCED_DRAIN),
            weight=int(row["srv_uweight"]),
            sessions=sessions.get(row["srv_name"], 0),
            address=(row["srv_addr"], int(row["srv_port"])),
        )
        for row in _table(table, delimiter=" ")
    }


def _weights(readers: dict[str, Reader]) -> dict[str, int]:
    heaviest = max([_MAX_WEIGHT, *(reader.weight for reader in readers.values())])
    return {
        name: 0 if reader.draining else max(1, reader.weight * _MAX_WEIGHT // heaviest)
        for name, reader in readers.items()
    }


def _commands(backend: str, present: dict[str, _Server], weights: dict[str, int], may_park: bool) -> Iterator[str]:
    """Removals come first, so that there are never two writers."""
    for name, server in present.items():
        if name not in weights and may_park and server.parked:
            continue  # Maintenance would erase a person's drain.
        if name not in weights and server.enabled:
            yield f"set server {backend}/{name} state maint"
            yield f"shutdown sessions server {backend}/{name}"
    for name, server in present.items():
        if name in weights and server.weight != weights[name]:
            yield f"set server {backend}/{name} weight {weights[name]}"
        if name in weights and (not server.enabled or (server.parked and not may_park)):
            yield f"set server {backend}/{name} state ready"


def _is_ip(host: str) -> bool:
    return bool(re.fullmatch(r"[0-9.]+|.*:.*", host))


def _table(text: str, delimiter: str = ",") -> list[dict[str, str]]:
    return list(csv.DictReader(text.removeprefix("# ").splitlines(), delimiter=delimiter))


def _undeclared(route: Route, backend: str, name: str, why: str) -> str:
    line = f"server {name} {route.servers[name].host}:{route.servers[name].port} disabled"
    return f"HAProxy's backend {backend} lacks {name}, which cannot be added now ({why}); add `{line}`"
