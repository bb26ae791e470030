"""Reads pt-heartbeat's rows from one server, for the agent."""

from datetime import datetime

from tillerman_core.observation import HeartbeatReading, ServerError
from tillerman_mysql.connection import Connection, Login, Row

_MAX_ROWS = 1000


class HeartbeatReader:
    def __init__(self, login: Login, table: str, timeout: float) -> None:
        self._login = login
        self._table = ".".join(f"`{part.replace('`', '``')}`" for part in table.split("."))
        self._timeout = timeout
        self._connection: Connection | None = None

    async def read(self, *, ask_replica: bool) -> HeartbeatReading:
        if self._connection is None or self._connection.closed:
            self.close()
            self._connection = await Connection.open(self._login, self._timeout)
            # A query that waits behind a table lock must not outlive our own deadline by much.
            await self._connection.query("SET SESSION autocommit = 1, lock_wait_timeout = 1")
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
        return HeartbeatReading(
            writable=server["read_only"] in (0, "OFF"),
            beats=_beats(rows),
            reported_lag=await _reported_lag(connection) if ask_replica else None,
            problem=problem,
        )

    def close(self) -> None:
        if self._connection:
            self._connection.quit()


def _beats(rows: list[Row]) -> dict[int, datetime]:
    beats = {}
    for row in rows:
        try:
            beats[row["server_id"]] = datetime.fromisoformat(str(row["ts"])).replace(tzinfo=None)
        except ValueError:
            continue  # A row that is no beat counts as missing.
    return beats


async def _reported_lag(connection: Connection) -> float | None:
    try:
        rows = await connection.query("SHOW REPLICA STATUS")
    except ServerError as error:
        if not error.answered:
            raise
        return None
    lag = rows[0].get("Seconds_Behind_Source", rows[0].get("Seconds_Behind_Master")) if rows else None
    return None if lag is None else float(lag)
