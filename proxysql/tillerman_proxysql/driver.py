"""Drives ProxySQL through its admin port. It touches only the rows of its own hostgroups."""

import asyncio
import time
from collections.abc import Mapping

from tillerman_core.errors import ProxyError
from tillerman_core.observation import ServerError
from tillerman_core.proxy import LagReading, LiveRouting, Routing
from tillerman_core.route import Route
from tillerman_core.settings.agent import ProxysqlSettings
from tillerman_mysql.connection import Connection, Login, Row
from tillerman_proxysql import rows
from tillerman_proxysql.rows import Hostgroups, ServerRow

ADMIN_TIMEOUT = 3.0
# ProxySQL answers exactly this text itself. Any other query waits for a backend.
PROBE = "select @@version_comment limit 1"
_LAG_READINGS_KEPT_FOR = 60


class ProxysqlDriver:
    def __init__(self, settings: ProxysqlSettings, hostgroups: Mapping[str, Hostgroups], probe_timeout: float) -> None:
        self._admin_login = Login(settings.admin, settings.admin_user, settings.admin_password.get_secret_value())
        self._probe_login = Login(settings.client, settings.probe_user, settings.probe_password.get_secret_value())
        self._hostgroups = hostgroups
        self._probe_timeout = probe_timeout
        self._admin: Connection | None = None
        self._probed: Connection | None = None
        self._probe_complaint = ""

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
        groups = self._hostgroups[route.cluster]
        live = await self._rows("runtime_mysql_servers", groups)
        readers = [row for row in live if row.hostgroup == groups.reader]
        return LiveRouting(
            writers=tuple(
                _name(route, row.host, row.port) for row in rows.as_configured(live) if row.hostgroup == groups.writer
            ),
            readers=tuple(_name(route, row.host, row.port) for row in readers if row.status == "ONLINE"),
            parked=frozenset(_name(route, row.host, row.port) for row in readers if row.parked),
            writer_busy=await self._connections_in_use(groups.writer) if route.hold else 0,
            lag_readings=await self._lag_readings(route),
        )

    async def apply(self, route: Route, routing: Routing) -> list[str]:
        groups = self._hostgroups[route.cluster]
        live = rows.as_configured(await self._rows("runtime_mysql_servers", groups))
        wanted = rows.wanted_rows(route, routing, groups, live)
        changes = rows.describe_changes(live, wanted)
        if changes:
            for statement in rows.statements(await self._rows("mysql_servers", groups), wanted):
                await self._query(statement)
            await self._query("LOAD MYSQL SERVERS TO RUNTIME")
            await self._query("SAVE MYSQL SERVERS TO DISK")
        return changes

    async def check(self, route: Route) -> list[str]:
        groups = self._hostgroups[route.cluster]
        problems = [self._probe_complaint] if self._probe_complaint else []
        [retries] = await self._query(
            "SELECT variable_value FROM runtime_global_variables WHERE variable_name = 'mysql-query_retries_on_failure'"
        )
        if retries["variable_value"] != "0":
            problems.append(
                "ProxySQL would run an in-flight write again on the next writer; run SET "
                "mysql-query_retries_on_failure = 0, LOAD MYSQL VARIABLES TO RUNTIME and SAVE MYSQL VARIABLES TO DISK"
            )
        ours = f"IN ({groups.writer}, {groups.reader})"
        if await self._query(
            "SELECT 1 FROM runtime_mysql_replication_hostgroups"
            f" WHERE writer_hostgroup {ours} OR reader_hostgroup {ours}"
        ):
            problems.append(
                f"ProxySQL's monitor moves servers between hostgroups {groups.writer} and {groups.reader} too; "
                "delete their row from mysql_replication_hostgroups, then load and save the servers"
            )
        return problems

    def close(self) -> None:
        for connection in (self._admin, self._probed):
            if connection:
                connection.quit()

    async def _rows(self, table: str, groups: Hostgroups) -> list[ServerRow]:
        found = await self._query(f"SELECT * FROM {table} WHERE hostgroup_id IN ({groups.writer}, {groups.reader})")
        return [rows.read_row(row) for row in found]

    async def _connections_in_use(self, hostgroup: int) -> int:
        pools = await self._query(f"SELECT ConnUsed FROM stats_mysql_connection_pool WHERE hostgroup = {hostgroup}")
        return sum(int(pool["ConnUsed"]) for pool in pools)

    async def _lag_readings(self, route: Route) -> dict[str, LagReading]:
        now = time.time()
        # With MAX, SQLite takes the other columns from the newest row.
        readings = await self._query(
            "SELECT hostname, port, MAX(time_start_us) AS taken, repl_lag"
            " FROM monitor.mysql_server_replication_lag_log"
            f" WHERE time_start_us > {int((now - _LAG_READINGS_KEPT_FOR) * 1e6)} AND repl_lag IS NOT NULL"
            " GROUP BY hostname, port"
        )
        return {
            _name(route, row["hostname"], int(row["port"])): LagReading(
                seconds=float(row["repl_lag"]), age=now - int(row["taken"]) / 1e6
            )
            for row in readings
        }

    async def _query(self, sql: str) -> list[Row]:
        login = self._admin_login
        try:
            if self._admin is None or self._admin.closed:
                if self._admin:
                    self._admin.close()
                self._admin = await Connection.open(login, ADMIN_TIMEOUT)
            return await self._admin.query(sql)
        except ServerError as error:
            # Every admin error has the number of a refused login; only the text differs.
            fix = "; check admin_user and admin_password in [proxysql]" if "Access denied" in str(error) else ""
            raise ProxyError(f"ProxySQL's admin port at {login.address}: {error}{fix}") from None


def _name(route: Route, host: str, port: int) -> str:
    for name, server in route.servers.items():
        if (server.host, server.port) == (host, port):
            return name
    return f"{host}:{port}"
