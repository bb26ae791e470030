"""A connection to ProxySQL's admin port, and changes through it that publish nobody else's edits."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import structlog

from tillerman_core.errors import ProxyError
from tillerman_core.observation import ServerError
from tillerman_core.settings.agent import ProxysqlSettings
from tillerman_core.settings.tls import is_loopback
from tillerman_core.settings.values import Address
from tillerman_core.trust import if_offered
from tillerman_mysql.connection import Connection, Login, Row
from tillerman_proxysql import unloaded
from tillerman_proxysql.rows import ServerRow, among, as_configured, quote, read_row
from tillerman_proxysql.unloaded import Swap

log = structlog.get_logger()

TIMEOUT = 3.0
# The tables that give ProxySQL's own monitor hostgroups to move servers between.
MONITORED_TABLES = tuple(
    f"mysql_{kind}_hostgroups" for kind in ("replication", "group_replication", "galera", "aws_aurora")
)
_LOADED_WITH_SERVERS = (*MONITORED_TABLES, "mysql_hostgroup_attributes", "mysql_servers_ssl_params")


@dataclass(frozen=True)
class OwnRows:
    memory: list[ServerRow]
    live: list[ServerRow]
    edits_of_others: Swap
    # The other tables that a LOAD would publish, and that have rows.
    loaded_with_them: list[str]

    @property
    def shelved(self) -> list[ServerRow]:
        loaded = {row.key for row in self.live}
        return [row for row in self.memory if row.status == "OFFLINE_HARD" and row.key not in loaded]


def login_to(address: Address, user: str, password: str) -> Login:
    """A login with unverified TLS, since ProxySQL's certificate names no host. On loopback, with no TLS."""
    return Login(address, user, password, None if is_loopback(address.host) else if_offered())


class Admin:
    """For one task at a time. It reconnects by itself."""

    def __init__(self, settings: ProxysqlSettings) -> None:
        self._login = login_to(settings.admin, settings.admin_user, settings.admin_password.get_secret_value())
        self._connection: Connection | None = None
        # The admin tables that this release of ProxySQL has.
        self._tables: frozenset[str] = frozenset()
        self.port = settings.admin.port

    async def query(self, sql: str) -> list[Row]:
        try:
            if self._connection is None or self._connection.closed:
                self.close()
                self._tables = frozenset()
                self._connection = await Connection.open(self._login, TIMEOUT)
            return await self._connection.query(sql)
        except ServerError as error:
            # Every admin error has the number of a refused login; only the text differs.
            fix = "; check admin_user and admin_password in [proxysql]" if "Access denied" in str(error) else ""
            raise ProxyError(f"ProxySQL's admin port at {self._login.address}: {error}{fix}") from None

    async def run(self, statements: Sequence[str]) -> None:
        for statement in statements:
            await self.query(statement)

    def close(self) -> None:
        if self._connection:
            self._connection.quit()

    async def variables(self) -> dict[str, str]:
        rows = await self.query("SELECT * FROM runtime_global_variables")
        return {row["variable_name"]: row["variable_value"] for row in rows}

    async def tables_with_rows(self, tables: Sequence[str]) -> list[str]:
        return str((await self.query(f"SELECT {await self._list_if_filled(tables)} AS names"))[0]["names"]).split()

    async def _list_if_filled(self, tables: Sequence[str]) -> str:
        """SQL that names the `tables` with a row in memory or at runtime. Tables this release lacks are skipped."""
        if not self._tables:
            self._tables = frozenset(row["name"] for row in await self.query("SELECT name FROM sqlite_master"))
        has_rows = "EXISTS (SELECT 1 FROM {0}) OR EXISTS (SELECT 1 FROM runtime_{0})".format
        present = [name for name in tables if name in self._tables]
        return " || ".join(["''", *(f"CASE WHEN {has_rows(name)} THEN '{name} ' ELSE '' END" for name in present)])

    async def both_copies(self, table: str, where: str = "1") -> tuple[list[Row], list[Row]]:
        """The table in memory, and the runtime's."""
        memory = await self.query(f"SELECT * FROM {table} WHERE {where}")
        return memory, await self.query(f"SELECT * FROM runtime_{table} WHERE {where}")

    async def differences(self, table: str, where: str = "1") -> tuple[list[Row], list[Row]]:
        """The rows that are only in memory, and those that are only in the runtime. For a table that may be large."""
        memory, runtime = (f"SELECT * FROM {copy}{table} WHERE {where}" for copy in ("", "runtime_"))
        return await self.query(f"{memory} EXCEPT {runtime}"), await self.query(f"{runtime} EXCEPT {memory}")

    async def own_rows(self, hostgroups: Sequence[int]) -> OwnRows:
        """Read the servers in one query, since ProxySQL rebuilds its runtime tables for each query that names one."""
        filled = await self._list_if_filled(_LOADED_WITH_SERVERS)
        both = "SELECT 'memory' AS copy, * FROM mysql_servers UNION ALL SELECT 'runtime', * FROM runtime_mysql_servers"
        # The join gives a row even where there is no server.
        found = await self.query(f"SELECT * FROM (SELECT {filled} AS filled) LEFT JOIN ({both})")
        copies = [
            [{key: row[key] for key in list(row)[2:]} for row in found if row["copy"] == copy]
            for copy in ("memory", "runtime")
        ]
        memory, runtime = ([row for row in map(read_row, copy) if row.hostgroup in hostgroups] for copy in copies)
        others = ([row for row in copy if read_row(row).hostgroup not in hostgroups] for copy in copies)
        return OwnRows(memory, as_configured(runtime), unloaded.of_servers(*others), found[0]["filled"].split())

    async def load_servers(self, statements: Sequence[str], own: OwnRows) -> None:
        """Run our edits and LOAD. That publishes whole tables, so others' edits step aside meanwhile."""
        swap = own.edits_of_others
        for table in own.loaded_with_them:
            swap += unloaded.of_table(table, *await self.both_copies(table))
        if swap.away:
            log.info("unloaded edits are kept out of a LOAD", restored_by="; ".join(swap.back)[:4000])
        async with self.set_aside(swap):
            await self.run([*statements, "LOAD MYSQL SERVERS TO RUNTIME"])

    async def save_servers(self, hostgroups: Sequence[int]) -> None:
        """Save only these hostgroups to disk. SAVE MYSQL SERVERS would write every hostgroup, loaded or not."""
        ours, key = among(hostgroups), "hostgroup_id, hostname, port"
        await self.query(
            f"DELETE FROM disk.mysql_servers WHERE {ours} AND ({key}) NOT IN (SELECT {key} FROM main.mysql_servers)"
        )
        await self.query(f"REPLACE INTO disk.mysql_servers SELECT * FROM main.mysql_servers WHERE {ours}")

    async def set_variable(self, name: str, value: str) -> None:
        await self.load_variable(name, value)
        await self.query(f"REPLACE INTO disk.global_variables VALUES ({quote(name)}, {quote(value)})")

    async def load_variable(self, name: str, value: str) -> None:
        """Set a variable at runtime without saving it, so that it lasts until ProxySQL restarts."""
        module = name.split("-")[0]
        others = f"variable_name LIKE '{module}-%' AND variable_name != {quote(name)}"
        memory, runtime = await self.both_copies("global_variables", others)
        row = f"global_variables VALUES ({quote(name)}, {quote(value)})"
        async with self.set_aside(unloaded.of_table("global_variables", memory, runtime)):
            await self.run([f"REPLACE INTO main.{row}", f"LOAD {module.upper()} VARIABLES TO RUNTIME"])
        # A value that is out of range answers OK too.
        if (await self.variables()).get(name) != value:
            raise ProxyError(f"ProxySQL did not take {name} = {value}")

    @contextlib.asynccontextmanager
    async def set_aside(self, swap: Swap) -> AsyncIterator[None]:
        try:
            await self.run(swap.away)
            yield
        finally:
            await self.run(swap.back)
