"""Drives HAProxy through its runtime API.

Both backends declare every server, under tillerman's name for it and `disabled`. The agent drains a
reader by giving it weight 0, so the `drain` state stays free for people to use.
"""

import csv
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tillerman_core.errors import ProxyError
from tillerman_core.proxy import LiveRouting, Routing
from tillerman_core.route import Route
from tillerman_core.settings.agent import HaproxySettings
from tillerman_haproxy.runtime_api import RuntimeApi

ADMIN_TIMEOUT = 3.0
_FORCED_MAINTENANCE = 0x01
_FORCED_DRAIN = 0x08


@dataclass(frozen=True)
class Backends:
    writer: str
    reader: str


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


class HaproxyDriver:
    def __init__(self, settings: HaproxySettings, backends: Mapping[str, Backends], probe_timeout: float) -> None:
        self._backends = backends
        self._admin = RuntimeApi(settings.admin, ADMIN_TIMEOUT)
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
        writers, readers = await self._servers(backends.writer), await self._servers(backends.reader)
        return LiveRouting(
            writers=tuple(name for name, server in writers.items() if server.enabled),
            readers=tuple(name for name, server in readers.items() if server.serving),
            parked=frozenset(name for name, server in readers.items() if server.enabled and server.parked),
        )

    async def apply(self, route: Route, routing: Routing) -> list[str]:
        backends = self._backends[route.cluster]
        writers, readers = await self._servers(backends.writer), await self._servers(backends.reader)
        # HAProxy cannot hold a client, so a hold disconnects the writer's.
        writer = {routing.writer: 1} if routing.writer and not routing.hold else {}
        weights = {name: 0 if reader.draining else reader.weight for name, reader in routing.readers.items()}
        added = await self._declare(route, backends.writer, writers, writer) + await self._declare(
            route, backends.reader, readers, weights
        )
        commands = [
            *_commands(backends.writer, writers, writer, False),
            *_commands(backends.reader, readers, weights, True),
        ]
        for command in commands:
            if complaint := await self._admin.command(command):
                raise ProxyError(f"HAProxy refused `{command}`: {complaint}")
        return added + commands

    async def _declare(
        self, route: Route, backend: str, present: dict[str, _Server], wanted: dict[str, int]
    ) -> list[str]:
        """Catch up with servers that have joined or moved since HAProxy's settings were written."""
        commands = []
        for name in sorted(wanted.keys() - present.keys()):
            server = route.servers[name]
            commands.append(f"add server {backend}/{name} {server.host}:{server.port}")
            if "registered" not in (answer := await self._admin.command(commands[-1])):
                raise ProxyError(f"{_undeclared(route, backend, name)} ({answer[:80]})")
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

    async def check(self, route: Route) -> list[str]:
        backends = self._backends[route.cluster]
        problems = []
        # A server that is given by its IP address can be added at run time.
        by_name = [name for name, server in route.servers.items() if not _is_ip(server.host)]
        for backend in (backends.writer, backends.reader):
            declared = await self._servers(backend)
            problems += [_undeclared(route, backend, name) for name in by_name if name not in declared]
        if await self._admin.command("show cli level") != "admin":
            problems.append("HAProxy's stats socket cannot change servers; give it `level admin`")
        return problems

    def close(self) -> None:
        self._admin.close()
        self._prober.close()

    async def _servers(self, backend: str) -> dict[str, _Server]:
        answer = await self._admin.command(f"show servers state {backend}")
        version, _, table = answer.partition("\n")
        if version != "1":
            raise ProxyError(f"HAProxy has no backend {backend} ({answer[:80]}); check the agent's settings")
        sessions = {
            row["svname"]: int(row["scur"]) for row in _table(await self._admin.command(f"show stat {backend} 4 -1"))
        }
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


def _commands(backend: str, present: dict[str, _Server], weights: dict[str, int], may_park: bool) -> Iterator[str]:
    """Removals come first, so that there are never two writers."""
    for name, server in present.items():
        if name not in weights and server.enabled:
            yield f"set server {backend}/{name} state maint"
        if name not in weights and (server.enabled or server.sessions):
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


def _undeclared(route: Route, backend: str, name: str) -> str:
    server = route.servers[name]
    return f"HAProxy's backend {backend} lacks {name}; add `server {name} {server.host}:{server.port} disabled`"
