"""Drives ProxySQL through its admin port. It touches only the rows of its own hostgroups."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace

import structlog

from tillerman_core.errors import ProxyError
from tillerman_core.observation import ServerError
from tillerman_core.proxy import LagReading, LiveRouting, Places, Routing, TiedSession
from tillerman_core.route import Route
from tillerman_core.settings.agent import ProxysqlSettings
from tillerman_mysql.connection import Connection, Row
from tillerman_mysql.spellings import Spellings
from tillerman_proxysql import kills, multiplexing, rows, sessions, setup, unloaded
from tillerman_proxysql.admin import Admin, OwnRows, login_to
from tillerman_proxysql.rows import ServerRow

log = structlog.get_logger()

# ProxySQL answers exactly this text itself. Any other query waits for a backend.
PROBE = "select @@version_comment limit 1"
_LAG_READINGS_KEPT_FOR = 60
# ProxySQL lets go of a removed server's statements within milliseconds.
_LET_GO_WITHIN, _LET_GO_PAUSE = 0.5, 0.005
# Most holds have drained by then. Listing 1,000 sessions takes ProxySQL 50 ms, in which its threads serve no client.
_ONLY_COUNT_FOR = 0.2


class ProxysqlDriver:
    def __init__(
        self,
        settings: ProxysqlSettings,
        places: Mapping[str, Places[int]],
        probe_timeout: float,
        before_first_change: Callable[[Admin, str], Awaitable[None]] | None = None,
        before_setting: Callable[[str, str], Awaitable[None]] | None = None,
    ) -> None:
        """`before_setting` is given a variable that is about to change, and the value that it has."""
        self._before_setting = before_setting
        self._before_first_change = before_first_change
        self._met: set[str] = set()
        self._last_routing: dict[str, Routing] = {}
        self._probe_login = login_to(settings.client, settings.probe_user, settings.probe_password.get_secret_value())
        self._heartbeat_view = settings.heartbeat_view
        self._places = places
        self._probe_timeout = probe_timeout
        self._admin, self._checker, self._surveyor = Admin(settings), Admin(settings), Admin(settings)
        self._surveying = asyncio.Lock()
        self._spellings = Spellings()
        self._probed: Connection | None = None
        self._probe_complaint = ""
        self._lag_interval = 0.0
        self._lag_log: list[Row] = []
        # The clusters whose last LOAD may have been cut short.
        self._to_load: set[str] = set()
        # By cluster: why its rows are not on the disk, if that is a fault.
        self._unsaved: dict[str, str] = {}
        # By cluster: when a hold was loaded, and what was first read after that.
        self._held_at: dict[str, float] = {}
        self._read_in_hold: dict[str, LiveRouting] = {}

    async def probe(self) -> None:
        if self._probed:
            self._probed.quit()
        self._probed = None
        try:
            self._probed = await Connection.open(self._probe_login, self._probe_timeout)
            await self._probed.query(PROBE)
            self._probe_complaint = ""
        except ServerError as error:
            # An error is an answer: the proxy lives, and the fault is probably every host's.
            if not error.answered:
                raise ProxyError(f"ProxySQL at {self._probe_login.address}: {error}") from None
            self._probe_complaint = f"ProxySQL refuses the probe: {error}; check probe_user and probe_password"

    async def idle(self) -> None:
        if self._probed is None or self._probed.closed:
            await asyncio.Event().wait()
        else:
            await self._probed.until_closed()

    async def read(self, route: Route) -> LiveRouting:
        if not route.hold:
            return await self._read_servers(route)
        writer = self._places[route.cluster].writer
        is_young = time.monotonic() - self._held_at.get(route.cluster, -math.inf) < _ONLY_COUNT_FOR
        if not (is_young and route.cluster in self._read_in_hold):
            self._read_in_hold[route.cluster] = await self._read_servers(route)
        busy = await self._connections_in_use(writer)
        clients = await self._clients_of(writer) if busy and not is_young else []
        return replace(
            self._read_in_hold[route.cluster], writer_busy=busy, writer_clients=tuple(map(_describe_client, clients))
        )

    async def _read_servers(self, route: Route) -> LiveRouting:
        places = self._places[route.cluster]
        live = await self._runtime(self._admin, route)
        readers = {group: [row for row in live if row.hostgroup == places.readers[group]] for group in route.groups}
        # The writer's own row is nearly always drained, and its sessions may stay.
        replicas = {group: [row for row in own if row.name != route.writer] for group, own in readers.items()}
        return LiveRouting(
            writers=tuple(row.name for row in rows.as_configured(live) if row.hostgroup == places.writer),
            readers={group: tuple(row.name for row in own if row.status == "ONLINE") for group, own in readers.items()},
            parked={group: frozenset(row.name for row in own if row.parked) for group, own in readers.items()},
            draining={group: await self._draining(own) for group, own in replicas.items()},
            lag_readings=await self._lag_readings(route),
            lag_interval=self._lag_interval,
        )

    async def apply(self, route: Route, routing: Routing) -> list[str]:
        places = self._places[route.cluster]
        if route.cluster not in self._met:
            await self._meet(route)
        # A LOAD needs every hostgroup's rows. Read them now only if the routing is new, so that a LOAD is likely.
        is_new, self._last_routing[route.cluster] = self._last_routing.get(route.cluster) != routing, routing
        own = await self._own_rows(route) if is_new else None
        live = (
            await self._named(route, own.live) if own else rows.as_configured(await self._runtime(self._admin, route))
        )
        changes = rows.describe_changes(live, rows.wanted_rows(route, routing, places, live))
        if changes or route.cluster in self._to_load:
            await self._load(route, routing, own or await self._own_rows(route))
        elif route.cluster in self._unsaved:
            await self._save_late(route, own or await self._own_rows(route))
        if routing.cut and (clients := await self._clients_of(places.writer)):
            if kills.could_lose_writes(route):
                await self._cut_without_killing(route, routing)
            else:
                await self._disconnect(clients)
            changes += [f"disconnected {_describe_client(client)}" for client in clients]
        return changes

    async def disconnect_reader(self, route: Route, group: str, server: str) -> None:
        """Close the sessions that are tied to this reader. The others move by themselves at their next query."""
        clients = await self._clients_of(self._places[route.cluster].readers[group])
        await self._disconnect(
            [
                client
                for client in clients
                if self._spellings.server_at(route, client["srv_host"], int(client["srv_port"])) == server
            ]
        )

    async def tied_sessions(self, route: Route) -> list[TiedSession]:
        async with self._surveying:
            return await sessions.tied(self._surveyor, self._places[route.cluster].writer)

    async def _draining(self, readers: Sequence[ServerRow]) -> frozenset[str]:
        if not (drained := {row.key: row.name for row in readers if row.status == "OFFLINE_SOFT"}):
            return frozenset()
        pools = await self._admin.query(
            "SELECT srv_host, srv_port FROM stats_mysql_connection_pool"
            f" WHERE hostgroup = {readers[0].hostgroup} AND ConnUsed > 0"
        )
        in_use = {(readers[0].hostgroup, pool["srv_host"], int(pool["srv_port"])) for pool in pools}
        return frozenset(drained[key] for key in in_use & drained.keys())

    async def _disconnect(self, clients: Sequence[Row]) -> None:
        """Kill client sessions. If one is in a statement, ProxySQL always sends KILL QUERY to the server too."""
        for client in clients:
            with contextlib.suppress(ProxyError):  # It may have left by now.
                await self._admin.query(f"KILL CONNECTION {int(client['SessionID'])}")

    async def _cut_without_killing(self, route: Route, routing: Routing) -> None:
        """Cut the writer's clients off without a KILL on the server, by taking the writer's row out for a moment.

        ProxySQL then drops the clients that are in a statement, and no idle client can begin a commit.
        """
        writer, deadline = self._places[route.cluster].writer, time.monotonic() + _LET_GO_WITHIN
        await self._load(route, replace(routing, writer=None), await self._own_rows(route))
        try:
            while True:
                clients = await self._clients_of(writer)
                await self._disconnect([client for client in clients if client["command"] == "Sleep"])
                # Until ProxySQL has closed it, a disconnected client could still send its COMMIT.
                if not clients or time.monotonic() > deadline:
                    return
                await asyncio.sleep(_LET_GO_PAUSE)
        finally:
            await self._load(route, routing, await self._own_rows(route))

    async def _own_rows(self, route: Route) -> OwnRows:
        return await self._admin.own_rows(rows.hostgroups(self._places[route.cluster], route.groups))

    async def _meet(self, route: Route) -> None:
        live = rows.as_configured(await self._runtime(self._admin, route))
        if self._before_first_change:
            await self._before_first_change(self._admin, route.cluster)
        # An agent may have died between a LOAD and its save.
        writer = self._places[route.cluster].writer
        saved = await self._admin.query(f"SELECT * FROM disk.mysql_servers WHERE hostgroup_id = {writer}")
        if rows.as_configured(map(rows.read_row, saved)) != [row for row in live if row.hostgroup == writer]:
            self._to_load.add(route.cluster)
        self._met.add(route.cluster)

    async def _load(self, route: Route, routing: Routing, own: OwnRows) -> None:
        places = self._places[route.cluster]
        self._to_load.add(route.cluster)
        wanted = rows.wanted_rows(route, routing, places, await self._named(route, own.live + own.shelved))
        await self._admin.load_servers(rows.statements(own.memory, wanted), own)
        self._read_in_hold.pop(route.cluster, None)
        if routing.hold:
            self._held_at[route.cluster] = time.monotonic()
            # Do not save now: clients are waiting, and most holds end before the next comparison would save the rows.
            self._unsaved.setdefault(route.cluster, "")
        else:
            await self._save(route)
        await self._admin.run(unloaded.of_own_rows(own.memory, own.live))
        self._to_load.discard(route.cluster)

    async def _save_late(self, route: Route, own: OwnRows) -> None:
        """Save rows that were loaded earlier, keeping someone else's unloaded edits off the disk."""
        edits = unloaded.of_own_rows(own.memory, own.live)
        await self._admin.run(rows.statements(own.memory, own.live + own.shelved) if edits else [])
        await self._save(route)
        await self._admin.run(edits)

    async def _save(self, route: Route) -> None:
        """Save our rows to disk. A failure is only reported, since a full disk does not stop the routing."""
        try:
            await self._admin.save_servers(rows.hostgroups(self._places[route.cluster], route.groups))
            self._unsaved.pop(route.cluster, None)
        except ProxyError as error:
            self._unsaved[route.cluster] = (
                f"the routing is not saved, so a restart would bring back an old one: {error}"
            )

    async def check(self, routes: Sequence[Route], may_change: bool) -> dict[str, list[str]]:
        admin = self._checker
        variables = await admin.variables()
        self._lag_interval = int(variables["mysql-monitor_replication_lag_interval"]) / 1000
        shared = [self._probe_complaint] if self._probe_complaint else []
        shared += map(str, await setup.of_the_proxy(admin, variables) + await multiplexing.faults(admin))
        killing = await self._stop_killing(variables, may_change) if any(map(kills.must_be_prevented, routes)) else []
        shared += await self._feed_the_backstop(variables) if may_change else []
        problems = {}
        for route in routes:
            await self._spellings.learn(route, [row.host for row in await self._runtime(admin, route)], again=True)
            own = list(map(str, await setup.of_a_cluster(admin, rows.hostgroups(self._places[route.cluster]))))
            own += killing if kills.must_be_prevented(route) else []
            problems[route.cluster] = shared + own + list(filter(None, [self._unsaved.get(route.cluster)]))
        return problems

    async def _stop_killing(self, variables: Mapping[str, str], may_change: bool) -> list[str]:
        """Turn `kills.VARIABLE` off, again whenever someone turns it on. Returns the faults that remain."""
        faults = await kills.on_disconnect(self._checker, variables)
        if not (faults and may_change):
            return list(map(str, faults))
        if self._before_setting:
            await self._before_setting(kills.VARIABLE, variables[kills.VARIABLE])
        try:
            await self._checker.set_variable(kills.VARIABLE, "false")
        except ProxyError as error:
            return [f"{faults[0].harm}, and the agent cannot turn it off: {error}"]
        log.info(f"{kills.VARIABLE} is set to false, since a KILL on MariaDB can lose acknowledged writes")
        return []

    async def _feed_the_backstop(self, variables: Mapping[str, str]) -> list[str]:
        """Point ProxySQL's lag check at the heartbeat view, unless the variable is set. Returns any problem."""
        view = self._heartbeat_view
        if not view or variables[setup.HEARTBEAT_VARIABLE]:
            return []
        ours = [number for places in self._places.values() for number in rows.hostgroups(places)]
        obstacles = await setup.obstacles_to_heartbeat(self._checker, variables, view, ours)
        if obstacles is None:
            return []
        if obstacles:
            return [
                f"ProxySQL's own lag check does not use pt-heartbeat, since {setup.HEARTBEAT_VARIABLE} holds for "
                f"every cluster, and {obstacles[0]}. Let its monitor read {view} there, or set heartbeat_view = false"
            ]
        await self._checker.set_variable(setup.HEARTBEAT_VARIABLE, view)
        log.info(f"{setup.HEARTBEAT_VARIABLE} is set to {view}, which every server with a lag limit can read")
        return []

    async def close(self) -> None:
        for admin in (self._admin, self._checker, self._surveyor):
            admin.close()
        if self._probed:
            self._probed.quit()

    async def _runtime(self, admin: Admin, route: Route) -> list[ServerRow]:
        ours = rows.among(rows.hostgroups(self._places[route.cluster], route.groups))
        found = await admin.query(f"SELECT * FROM runtime_mysql_servers WHERE {ours}")
        return await self._named(route, [rows.read_row(row) for row in found])

    async def _named(self, route: Route, found: list[ServerRow]) -> list[ServerRow]:
        await self._spellings.learn(route, [row.host for row in found])
        return [replace(row, server=self._spellings.server_at(route, row.host, row.port)) for row in found]

    async def _connections_in_use(self, hostgroup: int) -> int:
        pools = await self._admin.query(
            f"SELECT ConnUsed FROM stats_mysql_connection_pool WHERE hostgroup = {hostgroup}"
        )
        return sum(int(pool["ConnUsed"]) for pool in pools)

    async def _clients_of(self, hostgroup: int) -> list[Row]:
        """The clients with a backend connection, so not the held ones. Statements are left out as possibly secret."""
        return await self._admin.query(
            "SELECT SessionID, user, cli_host, cli_port, srv_host, srv_port, command FROM stats_mysql_processlist"
            f" WHERE hostgroup = {hostgroup} AND srv_host != ''"
        )

    async def _lag_readings(self, route: Route) -> dict[str, LagReading]:
        now = time.time()
        since = now - max(_LAG_READINGS_KEPT_FOR, 2 * self._lag_interval)
        if route.writer and not route.hold:
            # With MAX, SQLite takes the other columns from the newest row.
            self._lag_log = await self._admin.query(
                "SELECT hostname, port, MAX(time_start_us) AS taken, repl_lag"
                " FROM monitor.mysql_server_replication_lag_log"
                f" WHERE time_start_us > {int(since * 1e6)} AND repl_lag IS NOT NULL"
                " GROUP BY hostname, port ORDER BY taken"
            )
        return {
            name: LagReading(seconds=float(row["repl_lag"]), age=now - int(row["taken"]) / 1e6)
            for row in self._lag_log
            if (name := self._spellings.server_at(route, row["hostname"], int(row["port"])))
        }


def _describe_client(client: Row) -> str:
    doing = "idle in a transaction, or with session state" if client["command"] == "Sleep" else "in a statement"
    return f"{sessions.client_of(client)} (session {client['SessionID']}, {doing})"
