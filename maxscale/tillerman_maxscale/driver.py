"""Drives MaxScale through its REST API: the servers of one monitor for each cluster, and of its services."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tillerman_core.errors import ProxyError
from tillerman_core.proxy import LagReading, LiveRouting, Places, Routing, TiedSession
from tillerman_core.route import Route
from tillerman_core.settings.agent import MaxscaleSettings
from tillerman_maxscale import plan, sessions, setup
from tillerman_maxscale.guard import SessionGuard
from tillerman_maxscale.plan import Present, Server
from tillerman_maxscale.rest import Document, Rest, making_sense
from tillerman_mysql.locks import LockReader
from tillerman_mysql.spellings import Spellings

# An idle agent applies what it has just read, and asking again would double its work.
_REUSE_WITHIN = 0.003
_SERVERS = "servers?fields[servers]=state,parameters,replication_lag,monitors,services"


class MaxscaleDriver:
    def __init__(
        self,
        settings: MaxscaleSettings,
        places: Mapping[str, Places[str]],
        monitors: Mapping[str, str],
        probe_timeout: float,
        lock_readers: Mapping[str, LockReader],
    ) -> None:
        self._rest = Rest(settings)
        self._client = settings.client
        self._places = places
        self._monitors = monitors
        self._probe_timeout = probe_timeout
        self._spellings = Spellings()
        self._probed: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._just_read: tuple[Route, Present, float] | None = None
        # These are all keyed by cluster.
        self._guards = {
            name: SessionGuard(self._rest, place.writer, lock_readers[name]) for name, place in places.items()
        }
        # The writer on which sessions may have locks, and whether it is held.
        self._locks_on: dict[str, tuple[str | None, bool]] = {}
        self._closed: dict[str, frozenset[str]] = {}
        # The drained readers that have no session left, each as a group and MaxScale's name for the server.
        self._emptied: dict[str, set[tuple[str, str]]] = {}
        self._usurpers: dict[str, tuple[object, frozenset[str]]] = {}
        self._lags: dict[str, dict[str, LagReading]] = {}
        self._lag_limits: dict[str, dict[str, float | None]] = {}

    async def probe(self) -> None:
        """Read only the greeting. A login fails with no backend, and failed logins get this address blocked."""
        self._hang_up()
        try:
            async with asyncio.timeout(self._probe_timeout):
                self._probed = await asyncio.open_connection(self._client.host, self._client.port)
                length = int.from_bytes((await self._probed[0].readexactly(4))[:3], "little")
                await self._probed[0].readexactly(length)
        except (OSError, EOFError) as error:
            self._hang_up()
            raise ProxyError(f"MaxScale at {self._client}: {str(error) or 'no answer'}") from None

    async def idle(self) -> None:
        if self._probed is None:
            await asyncio.Event().wait()
        else:
            with contextlib.suppress(OSError):
                await self._probed[0].read(1)

    async def read(self, route: Route) -> LiveRouting:
        present = await self._present(route, afresh=True)
        if route.hold and self._locks_on.get(route.cluster) == (route.writer, True):
            await self._guards[route.cluster].look(route, present.id_of(route.writer))
        self._just_read = (route, present, time.monotonic())
        places, servers = present.places, {server.name or server.id: server for server in present.servers}
        writers = tuple(
            name for name, server in servers.items() if server.is_master and places.writer in server.services
        )
        # With no Master, MaxScale knows no lag. The last reading stands, so that the limit does not come and go.
        lags = self._lags.get(route.cluster, {}) | {
            n: LagReading(server.lag, 0) for n, server in servers.items() if server.lag is not None
        }
        self._lags[route.cluster] = {name: reading for name, reading in lags.items() if name in route.servers}

        def readers(service: str) -> Iterator[str]:
            for name, server in servers.items():
                usable = service in server.services and not (server.drained or server.in_maintenance)
                if usable and not (service == places.writer and server.is_master):
                    yield name

        serving = {group: tuple(readers(places.readers[group])) for group in route.groups}
        return LiveRouting(
            writers=writers,
            readers=serving,
            draining=await self._draining(route, present, serving),
            parked=dict.fromkeys(route.groups, frozenset(name for name, server in servers.items() if server.parked)),
            writer_busy=servers[route.writer].operations if route.hold and route.writer in servers else 0,
            hides_transactions=True,
            lag_readings=self._lags[route.cluster],
        )

    async def _draining(
        self, route: Route, present: Present, serving: Mapping[str, Sequence[str]]
    ) -> dict[str, frozenset[str]]:
        """By group: the drained readers with sessions. The long session list is not read again once all are empty."""
        replicas = {server.id: server.name for server in present.servers if server.name and server.name != route.writer}
        out = {
            (group, replica)
            for group in route.groups
            for replica, name in replicas.items()
            if name not in serving[group]
        }
        emptied = self._emptied.get(route.cluster, set()) & out
        if out - emptied and route.writer and not route.hold:
            in_use = {
                (session.service, server)
                for session in await sessions.read(self._rest)
                for server, _ in session.connections
            }
            emptied = {
                (group, server_id)
                for group, server_id in out
                if (present.places.readers[group], server_id) not in in_use
            }
        self._emptied[route.cluster] = emptied
        return {
            group: frozenset(name for replica, name in replicas.items() if (group, replica) in out - emptied)
            for group in route.groups
        }

    async def disconnect_reader(self, route: Route, group: str, server: str) -> None:
        present = await self._present(route)
        for call in plan.disconnections(present, group, server, await sessions.read(self._rest)):
            await self._rest.send(call)

    async def apply(self, route: Route, routing: Routing) -> list[str]:
        if refusal := setup.unsafe_pairing(route):
            raise ProxyError(refusal)
        changes = await self._guard_sessions(route, routing) + await self._apply_once(route, routing)
        # Apply twice: a server joins only a running monitor, and the next comparison would report that as an edit.
        return changes + await self._apply_once(route, routing) if changes and not routing.hold else changes

    async def _guard_sessions(self, route: Route, routing: Routing) -> list[str]:
        """When the writer or the hold changes, close the sessions that could lose their state unnoticed."""
        wanted = (routing.writer, routing.hold)
        if (before := self._locks_on.get(route.cluster)) == wanted:
            return []
        present, guard, changes = await self._present(route), self._guards[route.cluster], []
        # With the monitor stopped, an earlier agent was in the middle of a change.
        master = next((server.name for server in present.servers if server.is_master), routing.writer)
        writer, was_held = before or ((master, False) if present.monitoring else (routing.writer or "?", True))
        if writer == routing.writer and routing.hold and not was_held:
            await guard.look(route, present.id_of(writer))
        elif writer and writer != routing.writer:
            changes += await self._apply_once(route, replace(routing, writer=None, hold=False)) if not was_held else []
            changes += await guard.close_tied(stays=None)
        elif writer and was_held and not routing.hold:
            changes += await guard.close_tied(stays=present.id_of(writer))
        self._locks_on[route.cluster] = wanted
        return changes

    async def tied_sessions(self, route: Route) -> list[TiedSession]:
        present = await self._present(route)
        return await self._guards[route.cluster].tied(route, present.id_of(route.writer))

    async def _apply_once(self, route: Route, routing: Routing) -> list[str]:
        recent, self._just_read = self._just_read, None
        is_fresh = recent is not None and recent[0] is route and time.monotonic() - recent[2] < _REUSE_WITHIN
        present = recent[1] if recent and is_fresh else await self._present(route)
        added, refusals = list(plan.additions(route, present)), []
        for call in added:
            try:
                await self._rest.send(call)
            except ProxyError as error:
                refusals.append(error)  # One server that cannot be added must not keep the writer from moving.
        present = self._with_usurpers(route, routing, await self._present(route) if added else present)
        # An agent that has just started takes those in maintenance as closed, but not a writer that is held.
        found_closed = frozenset(
            server.id for server in present.servers if server.in_maintenance and server.name != routing.writer
        )
        calls, closed = plan.calls(route, routing, present, self._closed.get(route.cluster, found_closed))
        if calls:
            self._lag_limits.pop(route.cluster, None)
        for call in calls:
            await self._rest.send(call)
        self._closed[route.cluster] = closed
        if refusals:
            raise refusals[0]
        return [call.effect for call in added + calls]

    def _with_usurpers(self, route: Route, routing: Routing, present: Present) -> Present:
        """Add the servers wrongly seen as Master. Unmonitored they show no role, so remember them for this route."""
        under = (route.version, routing.writer)
        noted_under, known = self._usurpers.get(route.cluster, (under, frozenset[str]()))
        found = {server.id for server in present.servers if server.is_master and server.name != routing.writer}
        usurpers = (known if noted_under == under else frozenset()) | found
        self._usurpers[route.cluster] = (under, usurpers)
        return replace(present, usurpers=usurpers)

    async def check(self, routes: Sequence[Route], may_change: bool) -> dict[str, list[str]]:
        problems = {}
        with making_sense():
            version = (await self._rest.get("maxscale?fields[maxscale]=version"))["attributes"]["version"]
            for route in routes:
                monitor, service = self._monitors[route.cluster], self._places[route.cluster].writer
                found = setup.of_monitor(monitor, (await self._rest.get(f"monitors/{monitor}"))["attributes"])
                described = await self._rest.get(f"services/{service}?fields[services]=router,parameters")
                problems[route.cluster] = found + setup.of_writer_service(service, described["attributes"], version)
                problems[route.cluster] += await self._guards[route.cluster].faults(route)
                await self._spellings.learn(route, _hosts(await self._rest.get(_SERVERS)), again=True)
        return problems

    async def close(self) -> None:
        self._hang_up()
        for guard in self._guards.values():
            guard.close()
        await self._rest.close()

    def _hang_up(self) -> None:
        if self._probed:
            self._probed[1].close()
        self._probed = None

    async def _present(self, route: Route, afresh: bool = False) -> Present:
        places, monitor = self._places[route.cluster], self._monitors[route.cluster]
        services = {places.readers[group] for group in route.groups}
        with making_sense():
            # Use a local copy: a change of routing clears the cached limits, and may run beside `tied_sessions`.
            limits = self._lag_limits.get(route.cluster, {})
            if (afresh and not route.hold) or limits.keys() != services:
                limits = self._lag_limits[route.cluster] = {
                    service: await self._lag_limit(service) for service in services
                }
            found = await self._rest.get(_SERVERS + ",statistics" * route.hold)
            state = (await self._rest.get(f"monitors/{monitor}?fields[monitors]=state"))["attributes"]["state"]
            await self._spellings.learn(route, _hosts(found))
            servers = [self._read_server(route, entry) for entry in found]
        # Of two entries for one server, the one in use counts. Another monitor's servers are not ours to change.
        in_use = [
            server
            for server in servers
            if monitor in server.monitors or (not server.monitors and places.writer in server.services)
        ]
        spare = {server.name: server for server in servers if server.name and not server.monitors}
        in_use += [server for name, server in spare.items() if name not in {other.name for other in in_use}]
        if taken := [
            server for server in servers if server.name and server.name not in {other.name for other in in_use}
        ]:
            raise ProxyError(
                f"MaxScale's server {taken[0].id} belongs to another monitor than {monitor}; check `monitor`"
            )
        return Present(monitor, state == "Running", places, in_use, limits)

    async def _lag_limit(self, service: str) -> float | None:
        described = await self._rest.get(f"services/{service}?fields[services]=parameters")
        limit = described["attributes"]["parameters"].get("max_replication_lag")
        return None if limit is None else int(limit.removesuffix("ms")) / 1000

    def _read_server(self, route: Route, entry: Document) -> Server:
        attributes, parameters = entry["attributes"], entry["attributes"]["parameters"]

        def linked(kind: str) -> frozenset[str]:
            return frozenset(link["id"] for link in entry.get("relationships", {}).get(kind, {}).get("data", []))

        return Server(
            id=entry["id"],
            name=self._spellings.server_at(route, parameters["address"] or "", parameters["port"]),
            states=frozenset(attributes["state"].split(", ")),
            monitors=linked("monitors"),
            services=linked("services"),
            lag=lag if (lag := attributes.get("replication_lag", -1)) >= 0 else None,
            operations=attributes.get("statistics", {}).get("active_operations", 0),
            connection=tuple(
                (key, value)
                for key, value in parameters.items()
                if value and (key == "proxy_protocol" or (key.startswith("ssl") and parameters["ssl"]))
            ),
        )


def _hosts(servers: list[Document]) -> list[str]:
    return [host for entry in servers if (host := entry["attributes"]["parameters"]["address"])]
