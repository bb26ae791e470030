"""What MySQL and MariaDB have in common. Each subclass holds the statements in which they differ."""

import asyncio
import contextlib
import re
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from tillerman_core.database import Upstream
from tillerman_core.gtid import GtidError, GtidSet
from tillerman_core.observation import STOP_LOCK, DiskSyncs, JournalRow, SemiSync, ServerError, ServerStatus
from tillerman_core.topology import BinlogReader, ForeignKind
from tillerman_mysql import galera, journal
from tillerman_mysql.connection import Connection, Row, quote
from tillerman_mysql.threads import GLOBAL_LOCK, SERVERS_OWN, Thread, commit_obstacle_among

# The longest semi-sync timeout that both servers take: 49 days.
NO_TIMEOUT = 4294967295
_COUNTERS = [
    *(
        f"Rpl_semi_sync_{side}_{name}"
        for side in ("source", "master")
        for name in ("status", "clients", "wait_sessions", "yes_tx", "no_tx")
    ),
    *(f"Rpl_semi_sync_{side}_status" for side in ("replica", "slave")),
    "Threads_connected",
    "Innodb_data_fsyncs",
    "Innodb_data_pending_fsyncs",
    "Slave_open_temp_tables",
    "Replica_open_temp_tables",
]
OUR_COUNTERS = f"Variable_name IN ({', '.join(map(quote, _COUNTERS))})"
_SEMI_SYNC_SWITCHES = "SHOW GLOBAL VARIABLES WHERE Variable_name LIKE 'rpl_semi_sync_%_enabled'"
NO_BINLOG = 1381
_NO_SUCH_BINLOG = 1220
_UNKNOWN_THREAD = 1094
_NO_SUCH_CHANNEL = {1617, 3074}
_DUMPS = ("Binlog Dump", "Binlog Dump GTID")
_MOST_READERS = 128
_KILL_ROUNDS, _KILL_PAUSE = 200, 0.01


@dataclass(frozen=True)
class Facts:
    """Facts about a server that are read once, when the connection opens."""

    version: tuple[int, ...]
    boot: int
    journal: JournalRow
    # The semi-sync variables' words for the two roles, or None without the plugins.
    role_words: tuple[str, str] | None
    # Galera's evs.inactive_timeout in seconds. None unless the server is a Galera member.
    view_timeout: float | None

    @property
    def is_galera(self) -> bool:
        return self.view_timeout is not None


class Dialect(ABC):
    # Under AFTER_COMMIT a row shows before any replica has it. A client that retries is then told OK at once.
    wait_point = "AFTER_SYNC"
    is_mariadb = False
    # Whether to read gtid_purged. On MySQL it may be large, and only the watcher needs it.
    reads_purged = True
    # A query for the ids of the connections that hold FLUSH TABLES WITH READ LOCK or the like.
    holders_of_global_lock: str

    def __init__(self, connection: Connection, facts: Facts, channel: str = "") -> None:
        self.connection = connection
        self.channel = channel
        # Without FOR CHANNEL, a MySQL replication statement applies to every channel.
        self.own = for_channel(channel)
        self.facts = facts
        source, replica = facts.role_words or ("source", "replica")
        self.source = f"rpl_semi_sync_{source}"
        self.replica = f"rpl_semi_sync_{replica}"

    @abstractmethod
    async def read_status(self) -> ServerStatus: ...

    @abstractmethod
    async def executed(self) -> GtidSet: ...

    @abstractmethod
    async def stop_receiver(self, may_be_silent: bool = True) -> None: ...

    @abstractmethod
    async def stop_replication(self, *then: str) -> None:
        """Stop the receiver and the applier, and run the statements in `then` on the same channel."""

    @abstractmethod
    async def wait_until_applied(self, gtids: GtidSet, seconds: float) -> None: ...

    @abstractmethod
    async def attach(
        self, upstream: Upstream, acknowledge: bool, start_applier: bool, history: GtidSet, was_reset: bool
    ) -> None: ...

    @abstractmethod
    async def drop_relay_log(self) -> None: ...

    @abstractmethod
    async def start_of(self, binlog: str) -> GtidSet:
        """The GTIDs that had been logged before this binlog file."""

    @abstractmethod
    async def hosts_of(self, account: str) -> list[str]: ...

    @abstractmethod
    async def turn_semi_sync_on(self, acks: int) -> None: ...

    @abstractmethod
    def holding_commits(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Wait for the commits under way to end, and make new commits wait until the block is left."""

    @abstractmethod
    async def obstacle_to_leading(self) -> str: ...

    @abstractmethod
    async def allow_own_writes(self) -> list[str]:
        """Let tillerman's account write while applications still cannot. Returns the statements that undo it."""

    @abstractmethod
    async def make_writable(self) -> None: ...

    @abstractmethod
    async def make_read_only(self) -> None: ...

    @abstractmethod
    async def fence(self, another_session: "AnotherSession") -> None: ...

    @abstractmethod
    async def close_clients(self) -> None:
        """Close every client but tillerman's own connections."""

    async def status(self) -> ServerStatus:
        with making_sense():
            status, timeout = await self.read_status(), self.facts.view_timeout
            return status if timeout is None else replace(status, galera=await galera.read(self.connection, timeout))

    async def on_own_channel(self, *statements: str) -> None:
        """Run statements on tillerman's channel. If they only STOP or RESET it, a missing channel is no error."""
        try:
            await self.connection.batch(*(f"{statement} {self.own}" for statement in statements))
        except ServerError as error:
            only_ends_it = all(statement.startswith(("STOP", "RESET")) for statement in statements)
            if error.number not in _NO_SUCH_CHANNEL or not only_ends_it:
                raise

    async def shell_topology(self) -> ForeignKind | None:
        return None

    async def binlog_readers(self) -> tuple[BinlogReader, ...]:
        """List the binlog dump threads from the process list, since not every reader registers as a replica."""
        dumps = [thread for thread in await self.threads() if thread.command in _DUMPS]
        return tuple(
            BinlogReader(thread.user, thread.host.rpartition(":")[0] or thread.host) for thread in dumps[:_MOST_READERS]
        )

    async def has_gained_semi_sync(self) -> bool:
        if self.facts.role_words:
            return False
        return bool(_role_words(row["Variable_name"] for row in await self.connection.query(_SEMI_SYNC_SWITCHES)))

    async def set_acknowledging(self, on: bool) -> None:
        if self.facts.role_words:
            await self.connection.query(f"SET GLOBAL {self.replica}_enabled = {int(on)}")

    async def wait_for_acks(self, acks: int) -> None:
        [found] = await self.connection.query(
            f"SELECT @@{self.source}_enabled AS is_on, @@{self.source}_wait_point AS wait_point"
        )
        if not is_on(found["is_on"]) or (found["wait_point"] == self.wait_point and not await self._has_fallen_back()):
            await self.turn_semi_sync_on(acks)
            return
        # Hold commits, or one could slip between the old wait point and the new. Only turning semi-sync off and on ends
        # a fall-back to asynchronous replication at once, and that would release a waiting commit.
        async with self.holding_commits():
            if (await self.status()).semi_sync.waiting_commits:
                raise ServerError("error", "commits wait for an acknowledgement, so semi-sync is left as it is")
            if await self._has_fallen_back():
                await self.stop_waiting_for_acks()
            await self.turn_semi_sync_on(acks)

    async def _has_fallen_back(self) -> bool:
        [row] = await self.connection.query(f"SHOW GLOBAL STATUS LIKE '{self.source}_status'")
        return not is_on(row["Value"])

    async def stop_waiting_for_acks(self) -> None:
        if self.facts.role_words:
            await self.connection.query(f"SET GLOBAL {self.source}_enabled = 0")

    async def run_unlogged(self, *statements: str, afterwards: Iterable[str] = ()) -> None:
        """The statements in `afterwards` are run even if one of the others fails."""
        afterwards = ["ROLLBACK", "SET sql_log_bin = 1", *afterwards, *await self.allow_own_writes()]
        try:
            await self.connection.batch("SET sql_log_bin = 0", *statements, *afterwards)
        except ServerError:
            if not self.connection.closed:
                await self.connection.batch(*afterwards)
            raise

    async def set_account_lock(self, account: str, locked: bool) -> None:
        hosts = await self.hosts_of(account)
        if locked and not hosts:
            raise ServerError("error", f"there is no account {account!r} to lock")
        action = "LOCK" if locked else "UNLOCK"
        await self.run_unlogged(*(f"ALTER USER {quote(account)}@{quote(host)} ACCOUNT {action}" for host in hosts))

    async def threads(self, whole_statements: bool = False) -> list[Thread]:
        """List the other threads. information_schema would need a temporary table, which fails on a full disk."""
        own, rows = await self.connection.batch(
            "SELECT CONNECTION_ID() AS id", f"SHOW {'FULL ' * whole_statements}PROCESSLIST"
        )
        return [
            Thread(
                row["Id"], row["User"], row["Host"], row["Command"], row["State"] or "", str(row["Info"] or "")[:2000]
            )
            for row in rows
            if row["Id"] != own[0]["id"]
        ]

    async def close_connections_of(self, account: str) -> None:
        for _ in range(_KILL_ROUNDS):
            left = [thread for thread in await self.threads() if thread.user == account]
            if not left:
                return
            for thread in left:
                await self.kill(thread.id)
            await asyncio.sleep(_KILL_PAUSE)
        raise ServerError("error", f"a connection of {account!r} does not end")

    async def commit_obstacle(self) -> str:
        obstacle = commit_obstacle_among(threads := await self.threads())
        if obstacle != GLOBAL_LOCK:
            return obstacle
        try:
            ids = {row["id"] for row in await self.connection.query(self.holders_of_global_lock)}
        except ServerError as error:
            if not error.answered:
                raise
            return obstacle  # The server does not list its locks, or not to this account.
        holders = [f"connection {thread.id} ({thread.user}@{thread.host})" for thread in threads if thread.id in ids]
        return f"{obstacle}, held by {' and '.join(holders[:3])}" if holders else obstacle

    async def age_of_oldest_commit(self) -> float:
        """How many whole seconds ago the oldest transaction that is now committing began."""
        ids = [str(thread.id) for thread in await self.threads() if commit_obstacle_among([thread])]
        age = await self.connection.value(
            "SELECT TIMESTAMPDIFF(SECOND, MIN(trx_started), CONVERT_TZ(NOW(), @@time_zone, 'SYSTEM'))"
            f" FROM information_schema.INNODB_TRX WHERE trx_mysql_thread_id IN ({', '.join(ids) or 'NULL'})"
        )
        return float(age or 0)

    async def applier_obstacle(self) -> str:
        """The state of a replication thread that waits for a lock. Replica status shows only the coordinator's."""
        own = [thread for thread in await self.threads() if thread.user == SERVERS_OWN]
        if state := next((thread.state for thread in own if " lock" in thread.state), ""):
            return state
        try:
            # No state tells of a row lock.
            waits = await self.connection.value(
                "SELECT COUNT(*) FROM information_schema.INNODB_TRX WHERE trx_state = 'LOCK WAIT'"
                f" AND trx_mysql_thread_id IN ({', '.join(str(thread.id) for thread in own) or 'NULL'})"
            )
        except ServerError as error:
            if not error.answered:
                raise
            return ""  # The query needs a temporary table, which a full disk may refuse.
        return "Waiting for a row lock" if waits else ""

    async def binlog_starts(self) -> list[tuple[str, GtidSet]]:
        with making_sense():
            names = [row["Log_name"] for row in await self.connection.query("SHOW BINARY LOGS")]
            return [(name, await self.start_of(name)) for name in names]

    async def is_binlog_closed(self) -> bool:
        """Whether the server has stopped writing its binlog. `log_bin` does not show that: it stays on."""
        try:
            # A closed binlog shows no events, and an open one fails on the name. Neither waits for a hung write.
            await self.connection.query("SHOW BINLOG EVENTS IN 'tillerman: none'")
        except ServerError as error:
            if error.number != _NO_SUCH_BINLOG:
                raise
            return False
        return True

    async def first_event(self, binlog: str, kind: str, within: int = 3) -> str:
        rows = await self.connection.query(f"SHOW BINLOG EVENTS IN {quote(binlog)} LIMIT {within:d}")
        return next((row["Info"] for row in rows if row["Event_type"] == kind), "")

    async def clients(self, whole_statements: bool = False, killed_too: bool = False) -> list[Thread]:
        """The connections that could write: not the server's own, nor replicas'."""
        return [
            thread
            for thread in await self.threads(whole_statements)
            if thread.user not in (SERVERS_OWN, "event_scheduler")
            and thread.command not in ("Daemon", *_DUMPS)
            and (killed_too or thread.command != "Killed")
        ]

    async def kill(self, connection_id: int) -> None:
        try:
            await self.connection.query(f"KILL CONNECTION {int(connection_id)}")
        except ServerError as error:
            if error.number != _UNKNOWN_THREAD:
                raise

    async def own_user(self) -> str:
        return str(await self.connection.value("SELECT SUBSTRING_INDEX(USER(), '@', 1)"))

    async def until_gone(self, connection_ids: set[int]) -> None:
        """Wait until these connections have ended, and so have logged the DROP of their temporary tables."""
        for _ in range(_KILL_ROUNDS):
            if not (connection_ids := connection_ids & {thread.id for thread in await self.threads()}):
                return
            await asyncio.sleep(_KILL_PAUSE / 5)
        raise ServerError("error", f"connection {min(connection_ids)} does not end")

    async def others_clients(self) -> list[Thread]:
        """The logged-in clients of accounts other than tillerman's, which writes no application data."""
        spared = (await self.own_user(), "unauthenticated user")
        return [client for client in await self.clients() if client.user not in spared]

    async def run_with_password(self, statement: str, upstream: Upstream, timeout: float | None = None) -> None:
        try:
            await self.connection.query(statement, timeout)
        except ServerError as error:
            message = str(error)
            for form in (quote(upstream.password)[1:-1], upstream.password):
                message = message.replace(form, "***") if form else message
            raise ServerError(error.kind, message, error.number) from None

    @property
    def stop_lock_column(self) -> str:
        # Galera has no named locks.
        return f"{'NULL' if self.facts.is_galera else f'IS_USED_LOCK({quote(STOP_LOCK)})'} AS stop_lock_holder"

    def semi_sync_columns(self, wait_count: str) -> str:
        if not self.facts.role_words:
            return "NULL AS source_on"
        return (
            f"@@{self.source}_enabled AS source_on, @@{self.replica}_enabled AS replica_on,"
            f" @@{self.source}_timeout AS timeout, @@{self.source}_wait_point AS wait_point,"
            f" @@{self.source}_wait_no_{self.facts.role_words[1]} AS waits_alone, {wait_count} AS wait_count"
        )

    def read_semi_sync(self, variables: Row, status_rows: list[Row]) -> SemiSync:
        if variables["source_on"] is None:
            return SemiSync(installed=False)
        status = {row["Variable_name"].lower(): row["Value"] for row in status_rows}
        return SemiSync(
            source_on=is_on(variables["source_on"]),
            source_switch=f"{self.source}_enabled",
            source_lossless=is_on(variables["source_on"])
            and status[f"{self.source}_status"] == "ON"
            and int(variables["timeout"]) >= NO_TIMEOUT
            and variables["wait_point"] == self.wait_point
            and is_on(variables["waits_alone"]),
            wait_count=int(variables["wait_count"]),
            clients=int(status[f"{self.source}_clients"]),
            waiting_commits=int(status[f"{self.source}_wait_sessions"]),
            acknowledged_commits=int(status[f"{self.source}_yes_tx"]),
            unacknowledged_commits=int(status[f"{self.source}_no_tx"]),
            replica_on=is_on(variables["replica_on"]),
            replica_active=status[f"{self.replica}_status"] == "ON",
        )


AnotherSession = Callable[[], contextlib.AbstractAsyncContextManager[Dialect]]


@contextlib.contextmanager
def making_sense() -> Iterator[None]:
    """Turn an answer that cannot be parsed into a `ServerError`, so that it does not crash the controller."""
    try:
        yield
    except (GtidError, LookupError, TypeError, ValueError, struct.error) as error:
        raise ServerError("error", f"its answer is not understood ({error!r}); please report this") from None


def for_channel(name: str) -> str:
    return f"FOR CHANNEL {quote(name)}"


def is_full(variables: Row, status_rows: list[Row]) -> bool:
    [connected] = (int(row["Value"]) for row in status_rows if row["Variable_name"] == "Threads_connected")
    return connected >= int(variables["max_connections"])


def disk_syncs(status_rows: list[Row]) -> DiskSyncs:
    values = {row["Variable_name"]: row["Value"] for row in status_rows}
    return DiskSyncs(int(values["Innodb_data_fsyncs"]), int(values["Innodb_data_pending_fsyncs"]))


def replicated_temporary_tables(status_rows: list[Row]) -> int:
    return max((int(row["Value"]) for row in status_rows if row["Variable_name"].endswith("_temp_tables")), default=0)


def is_on(value: object) -> bool:
    return value not in (0, "0", "OFF")


async def read_facts(connection: Connection, cluster: str) -> tuple[bool, Facts]:
    """Whether the server is MariaDB, and the facts about it."""
    _, _, [server], variables = await connection.batch(
        "SET SESSION TRANSACTION READ WRITE",
        "SET SESSION sql_mode = '', autocommit = 1, lock_wait_timeout = 1, innodb_lock_wait_timeout = 1,"
        " wait_timeout = 2147483",
        "SELECT VERSION() AS version",
        f"{_SEMI_SYNC_SWITCHES} OR Variable_name = 'wsrep_provider_options'",
    )
    mariadb = "mariadb" in server["version"].lower()
    # Both terms are taken from the statement's start time, so the difference never wavers.
    boot = await connection.value(
        f"SELECT UNIX_TIMESTAMP() - VARIABLE_VALUE FROM {'information' if mariadb else 'performance'}"
        "_schema.global_status WHERE VARIABLE_NAME = 'Uptime'"
    )
    values = {row["Variable_name"]: row["Value"] for row in variables}
    view_timeout = galera.view_timeout(values.pop("wsrep_provider_options", ""))
    newest = await journal.newest_or_blank(connection, cluster)
    version = tuple(int(part) for part in re.findall(r"\d+", server["version"])[:3])
    return mariadb, Facts(version, int(boot), newest, _role_words(values), view_timeout)


def _role_words(switches: Iterable[str]) -> tuple[str, str] | None:
    present = {name.split("_")[3] for name in switches}
    return next((pair for pair in (("source", "replica"), ("master", "slave")) if present >= set(pair)), None)
