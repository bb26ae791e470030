"""Reads, with an administrator's account, all that `init`, `doctor` and `release` need to know about a server."""

import asyncio
import time
from dataclasses import dataclass, replace
from datetime import datetime

from tillerman_core.observation import ServerStatus
from tillerman_mysql import accounts
from tillerman_mysql.accounts import Account
from tillerman_mysql.connection import Connection, Row, quote, table_name
from tillerman_mysql.dialect import Dialect, making_sense
from tillerman_mysql.heartbeat import read_beats
from tillerman_mysql.replica_status import FILTERS
from tillerman_mysql.threads import Thread

MOST_LISTED = 100
SEMI_SYNC_ROLES = ("rpl_semi_sync_source_enabled", "rpl_semi_sync_replica_enabled")
SEMI_SYNC_TERMS = (
    "rpl_semi_sync_source_timeout",
    "rpl_semi_sync_source_wait_point",
    "rpl_semi_sync_source_wait_no_replica",
    "rpl_semi_sync_source_wait_for_replica_count",
)
READ_ONLY = ("read_only", "super_read_only")
_VARIABLES = (
    *SEMI_SYNC_ROLES,
    *SEMI_SYNC_TERMS,
    *READ_ONLY,
    "binlog_error_action",
    "binlog_expire_logs_seconds",
    "binlog_format",
    "binlog_row_image",
    "binlog_transaction_dependency_tracking",
    "event_scheduler",
    "gtid_mode",
    "hostname",
    "innodb_flush_log_at_trx_commit",
    "log_bin",
    "log_replica_updates",
    "replica_net_timeout",
    "replica_parallel_mode",
    "replica_parallel_threads",
    "replica_parallel_type",
    "replica_parallel_workers",
    "replica_preserve_commit_order",
    "sync_binlog",
    "transaction_write_set_extraction",
    "wsrep_cluster_address",
    "wsrep_provider_options",
    "wsrep_sst_method",
)
_SERVERS_OWN_SCHEMAS = "('mysql', 'information_schema', 'performance_schema', 'sys')"


@dataclass(frozen=True)
class Variable:
    # The variable's name as this server spells it.
    name: str
    value: str
    # Nobody has set it since the server started.
    as_booted: bool = True
    persisted: str | None = None


@dataclass(frozen=True)
class Channel:
    user: str
    heartbeat_period: float
    connect_retry: int
    # None where the server has no such limit to set.
    retry_count: int | None
    # MariaDB's Using_Gtid; for MySQL, Auto_Position.
    positioning: str


@dataclass(frozen=True)
class ScheduledEvent:
    schema: str
    name: str
    definer: str


@dataclass(frozen=True)
class Inspection:
    status: ServerStatus
    # By the names that MySQL 8.4 gives them.
    variables: dict[str, Variable]
    channel: Channel | None
    # The replication and binlog filters: each option, and its value.
    filters: dict[str, str]
    plugins: frozenset[str]
    accounts: list[Account]
    threads: list[Thread]
    # Each schema, with the number of tables and views in it.
    schemas: dict[str, int]
    # Schema, table and engine. The MEMORY tables come first, so that no others crowd them out.
    tables_not_innodb: list[tuple[str, str, str]]
    enabled_events: list[ScheduledEvent]
    # The tables and views whose names have `heartbeat` in them, and their columns.
    heartbeat_tables: dict[str, list[str]]
    follower_ports: frozenset[int]
    # MariaDB's init_rpl_role is SLAVE.
    truncates_binlog: bool
    # The certificate chain that the server presents, as PEM.
    certificates: tuple[str, ...] = ()
    # Looked for only in Galera.
    tables_without_a_key: tuple[str, ...] = ()
    # How many threads MySQL's applier has, if it runs. It takes a new number only when it starts.
    running_workers: int | None = None

    def value(self, name: str) -> str | None:
        return self.variables[name].value if name in self.variables else None

    @property
    def is_mysql(self) -> bool:
        return self.status.flavor == "mysql"

    @property
    def connected_users(self) -> set[str]:
        return {thread.user for thread in self.threads if thread.command not in ("Daemon", "Killed")}


def modern(name: str) -> str:
    return name.lower().replace("master", "source").replace("slave", "replica")


async def status_in_full(session: Dialect) -> ServerStatus:
    """The server's status, with the binlog readers and MySQL Shell's topology, which a plain status leaves out."""
    readers, shell_topology = await session.binlog_readers(), await session.shell_topology()
    return replace(await session.status(), binlog_readers=readers, shell_topology=shell_topology)


async def inspect(session: Dialect) -> Inspection:
    connection, status = session.connection, await status_in_full(session)
    is_mysql = status.flavor == "mysql"
    binlog = "SHOW BINARY LOG STATUS" if is_mysql and status.version >= (8, 2) else "SHOW MASTER STATUS"
    channels, binlogs, plugins, schemas, tables, events, columns, followers, role = await connection.batch(
        "SHOW REPLICA STATUS" if is_mysql else "SHOW ALL SLAVES STATUS",
        binlog,
        "SELECT PLUGIN_NAME AS name FROM information_schema.PLUGINS WHERE PLUGIN_STATUS = 'ACTIVE'",
        "SELECT TABLE_SCHEMA AS name, COUNT(*) AS count FROM information_schema.TABLES GROUP BY 1"
        " UNION ALL SELECT SCHEMA_NAME, 0 FROM information_schema.SCHEMATA ORDER BY 2",
        "SELECT TABLE_SCHEMA AS db, TABLE_NAME AS name, ENGINE AS engine FROM information_schema.TABLES"
        f" WHERE TABLE_TYPE = 'BASE TABLE' AND ENGINE != 'InnoDB' AND TABLE_SCHEMA NOT IN {_SERVERS_OWN_SCHEMAS}"
        f" ORDER BY ENGINE != 'MEMORY', 1, 2 LIMIT {MOST_LISTED}",
        "SELECT EVENT_SCHEMA AS db, EVENT_NAME AS name, DEFINER AS definer FROM information_schema.EVENTS"
        f" WHERE STATUS = 'ENABLED' ORDER BY 1, 2 LIMIT {MOST_LISTED}",
        "SELECT TABLE_SCHEMA AS db, TABLE_NAME AS name, COLUMN_NAME AS field FROM information_schema.COLUMNS"
        " WHERE TABLE_NAME LIKE '%heartbeat%' ORDER BY 1, 2, ORDINAL_POSITION",
        "SHOW REPLICAS" if is_mysql else "SHOW SLAVE HOSTS",
        "SHOW GLOBAL STATUS LIKE 'Rpl_status'",
    )
    heartbeat_tables: dict[str, list[str]] = {}
    with making_sense():
        for row in columns:
            heartbeat_tables.setdefault(f"{row['db']}.{row['name']}", []).append(row["field"].lower())
        channel = next((row for row in channels if _name_of(row).lower() == status.channel.lower()), None)
        variables = await _variables(connection, is_mysql)
        # The global variable is the mode of MariaDB's default channel only.
        if channel and (mode := channel.get("Parallel_Mode")):
            variables["replica_parallel_mode"] = replace(variables["replica_parallel_mode"], value=mode)
        return Inspection(
            status=status,
            variables=variables,
            channel=_read_channel(channel, status),
            filters={
                option.lower(): str(row[option])
                for row in [*filter(None, [channel]), *binlogs]
                for option in (*FILTERS, "Binlog_Do_DB", "Binlog_Ignore_DB")
                if row.get(option)
            },
            plugins=frozenset(row["name"].lower() for row in plugins),
            accounts=await accounts.read(connection, is_mysql),
            threads=await session.threads(),
            schemas={row["name"]: row["count"] for row in schemas},
            tables_not_innodb=[(row["db"], row["name"], row["engine"]) for row in tables],
            enabled_events=[ScheduledEvent(row["db"], row["name"], row["definer"]) for row in events],
            heartbeat_tables=heartbeat_tables,
            follower_ports=frozenset(row["Port"] for row in followers),
            truncates_binlog=any("SLAVE" in row["Value"] for row in role),
            certificates=tuple(await connection.certificates()),
            tables_without_a_key=tuple(await _tables_without_a_key(connection) if status.galera else ()),
            running_workers=await _running_workers(connection, status),
        )


def _name_of(row: Row) -> str:
    return str(row.get("Channel_Name", row.get("Connection_name")))


async def _running_workers(connection: Connection, status: ServerStatus) -> int | None:
    if status.flavor != "mysql" or status.source is None or not status.source.applier_running:
        return None
    table = "performance_schema.replication_applier_status_by_worker"
    return int(await connection.value(f"SELECT COUNT(*) FROM {table} WHERE CHANNEL_NAME = {quote(status.channel)}"))


async def _tables_without_a_key(connection: Connection) -> list[str]:
    rows = await connection.query(
        "SELECT TABLE_SCHEMA AS db, TABLE_NAME AS name FROM information_schema.TABLES"
        f" WHERE TABLE_TYPE = 'BASE TABLE' AND TABLE_SCHEMA NOT IN {_SERVERS_OWN_SCHEMAS}"
        " AND (TABLE_SCHEMA, TABLE_NAME) NOT IN"
        " (SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.STATISTICS WHERE INDEX_NAME = 'PRIMARY')"
        f" ORDER BY 1, 2 LIMIT {MOST_LISTED}"
    )
    return [f"{row['db']}.{row['name']}" for row in rows]


def _read_channel(row: Row | None, status: ServerStatus) -> Channel | None:
    if row is None or status.source is None:
        return None
    return Channel(
        user=status.source.user,
        heartbeat_period=status.source.heartbeat_period,
        connect_retry=row["Connect_Retry"],
        retry_count=row.get("Source_Retry_Count"),
        positioning=str(row.get("Using_Gtid", row.get("Auto_Position"))),
    )


async def _variables(connection: Connection, is_mysql: bool) -> dict[str, Variable]:
    older = (name.replace("source", "master").replace("replica", "slave") for name in _VARIABLES)
    among = f"IN ({', '.join(map(quote, sorted({*_VARIABLES, *older})))})"
    values = await connection.query(f"SHOW GLOBAL VARIABLES WHERE Variable_name {among}")
    if is_mysql:
        changed, stored = await connection.batch(
            "SELECT VARIABLE_NAME AS name FROM performance_schema.variables_info WHERE VARIABLE_SOURCE = 'DYNAMIC'",
            "SELECT VARIABLE_NAME AS name, VARIABLE_VALUE AS value FROM performance_schema.persisted_variables"
            f" WHERE VARIABLE_NAME {among}",
        )
    else:
        stored = []
        changed = await connection.query(
            "SELECT VARIABLE_NAME AS name FROM information_schema.SYSTEM_VARIABLES WHERE GLOBAL_VALUE_ORIGIN = 'SQL'"
        )
    set_since = {modern(row["name"]) for row in changed}
    # Setting either of these two can change the other.
    set_since |= set(READ_ONLY) if set_since & set(READ_ONLY) else set()
    persisted = {modern(row["name"]): row["value"] for row in stored}
    found: dict[str, Variable] = {}
    for row in values:
        name = modern(row["Variable_name"])
        if name not in found or row["Variable_name"] == name:
            found[name] = Variable(row["Variable_name"], row["Value"], name not in set_since, persisted.get(name))
    return found


async def beat_interval(connection: Connection, table: str, server_id: int, patience: float) -> float | None:
    """The seconds between two of this server's beats. None if none came in time."""
    query, deadline = (
        f"SELECT server_id, ts FROM {table_name(table)} WHERE server_id = {server_id:d}",
        time.monotonic() + patience,
    )
    seen: list[datetime | None] = []
    while time.monotonic() < deadline:
        beat = read_beats(await connection.query(query)).get(server_id)
        seen += [beat] if beat not in seen else []
        # The first beat may be from long ago, so measure between the second and the third.
        if len(seen) == 3 and seen[1] and seen[2]:
            return abs((seen[2] - seen[1]).total_seconds())
        await asyncio.sleep(0.02)
    return None


async def beats_in_utc(connection: Connection, table: str, server_id: int) -> bool:
    query = f"SELECT ABS(TIMESTAMPDIFF(MINUTE, ts, UTC_TIMESTAMP())) < 10 FROM {table_name(table)}"
    return bool(await connection.value(f"{query} WHERE server_id = {server_id:d}"))
