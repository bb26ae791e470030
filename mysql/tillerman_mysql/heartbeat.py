"""The agent's look at one server: pt-heartbeat's rows, and the newest row of the journal."""

import time
from datetime import datetime

from tillerman_core.gtid import Flavor, GtidSet
from tillerman_core.observation import HeartbeatReading, JournalRow, ServerError
from tillerman_mysql import galera, journal
from tillerman_mysql.connection import Connection, Login, Row, table_name
from tillerman_mysql.dialect import for_channel, making_sense

_MAX_ROWS = 1000
_JOURNAL_EVERY = 1.0
_RENEW_AFTER = 5.0


class HeartbeatReader:
    def __init__(
        self, login: Login, cluster: str, table: str, timeout: float, channel: str = "", is_galera: bool = False
    ) -> None:
        self._channel = channel
        self._is_galera = is_galera
        self._login = login
        self._cluster = cluster
        self._table = table_name(table)
        self._timeout = timeout
        self._connection: Connection | None = None
        self._flavor: Flavor = "mysql"
        self._was_writable: bool | None = None
        self._journal: tuple[JournalRow | None, str] = (None, "")
        self._journal_read_at = self._opened_at = 0.0

    async def read(self, *, heartbeat_late: bool) -> HeartbeatReading:
        may_renew = time.monotonic() - self._opened_at >= _RENEW_AFTER
        if self._connection is None or self._connection.closed or (self._connection.is_outdated and may_renew):
            self.close()
            self._opened_at = time.monotonic()
            self._connection, self._was_writable = await Connection.open(self._login, self._timeout), None
            # A query that waits behind a table lock must not outlive our own deadline by much.
            _, [about] = await self._connection.batch(
                "SET SESSION autocommit = 1, lock_wait_timeout = 1, sql_mode = ''", "SELECT VERSION() AS version"
            )
            self._flavor = "mariadb" if "mariadb" in about["version"].lower() else "mysql"
        connection = self._connection
        problem = ""
        try:
            [server], rows = await connection.batch(
                "SELECT @@read_only AS read_only", f"SELECT server_id, ts FROM {self._table} LIMIT {_MAX_ROWS}"
            )
        except ServerError as error:
            if not error.answered:
                raise
            [server], rows, problem = (await connection.query("SELECT @@read_only AS read_only"), [], str(error))
        with making_sense():
            member = await galera.read(connection) if self._is_galera else None
        writable = server["read_only"] in (0, "OFF") and (member is None or member.can_commit)
        # Read the journal as soon as a server becomes writable: a new primary writes its row just before that.
        if writable != self._was_writable or time.monotonic() - self._journal_read_at >= _JOURNAL_EVERY:
            self._journal = await self._read_journal(connection)
            self._was_writable, self._journal_read_at = writable, time.monotonic()
        return HeartbeatReading(
            writable=writable,
            beats=read_beats(rows),
            reported_lag=await self._reported_lag(connection) if heartbeat_late else None,
            galera=member.state if member else None,
            problem=problem,
            journal=self._journal[0],
            journal_problem=self._journal[1],
            commits_wait_under=await _commits_wait_under(connection) if heartbeat_late and writable else "",
            gtids=await self._gtids(connection, writable) if heartbeat_late and not self._is_galera else None,
        )

    async def log_in_anew(self) -> None:
        """Come as a new client. A firewall or the server may let an old connection through, and no new one."""
        connection = await Connection.open(self._login, self._timeout)
        try:
            # A client learns only at its first statement that init_connect has failed.
            await connection.query("DO 0")
        except ServerError as error:
            # The login was answered, so none of this may count as silence.
            if error.kind != "silent":
                raise ServerError("error", f"right after the login, {error}", error.number) from None
        finally:
            connection.quit()

    async def _gtids(self, connection: Connection, writable: bool) -> GtidSet:
        if self._flavor == "mysql":
            position = "IF(@@gtid_mode = 'ON', @@global.gtid_executed, '')"
        else:
            position = "@@gtid_binlog_pos" if writable else "@@gtid_slave_pos"
        with making_sense():
            return GtidSet.parse(await connection.value(f"SELECT {position}"), self._flavor)

    async def _read_journal(self, connection: Connection) -> tuple[JournalRow | None, str]:
        try:
            return await journal.newest_row(connection, self._cluster), ""
        except ServerError as error:
            if not error.answered:
                raise
            return self._journal[0], str(error) if error.kind == "denied" else ""

    async def _reported_lag(self, connection: Connection) -> float | None:
        if self._is_galera:
            return 0.0  # Flow control keeps a synced member close, and only synced members take reads.
        try:
            rows = await connection.query(f"SHOW REPLICA STATUS {for_channel(self._channel)}")
        except ServerError as error:
            if not error.answered:
                raise
            return None
        lag = rows[0].get("Seconds_Behind_Source", rows[0].get("Seconds_Behind_Master")) if rows else None
        return None if lag is None else float(lag)

    def close(self) -> None:
        if self._connection:
            self._connection.quit()


async def _commits_wait_under(connection: Connection) -> str:
    rows = await connection.query("SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync_%_wait_sessions'")
    waiting = [row["Variable_name"].lower() for row in rows if row["Value"] != "0"]
    return waiting[0].replace("wait_sessions", "enabled") if waiting else ""


def read_beats(rows: list[Row]) -> dict[int, datetime]:
    beats = {}
    for row in rows:
        try:
            beats[row["server_id"]] = datetime.fromisoformat(str(row["ts"])).replace(tzinfo=None)
        except ValueError:
            continue  # A row whose timestamp cannot be parsed counts as missing.
    return beats
