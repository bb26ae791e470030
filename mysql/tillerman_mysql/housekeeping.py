"""The rows that a former primary wrote into pt-heartbeat's table and tillerman's own.

Each of those rows is written by one server only. So once another server is the primary, its copy is
final, and setting a row right cannot clash with what replication has yet to bring.
"""

from tillerman_core.database import Housekeeping
from tillerman_core.observation import ServerError
from tillerman_mysql.connection import Connection, Row, identifier, literal, quote, table_name
from tillerman_mysql.journal import NO_SUCH_TABLE

_BARRIERS = "tillerman.barrier"


async def read(connection: Connection, heartbeat_table: str, server_id: int) -> Housekeeping:
    heartbeat, barriers = [
        await _rows(connection, f"SELECT * FROM {table_name(table)} WHERE server_id = {server_id:d}")
        for table in (heartbeat_table, _BARRIERS)
    ]
    journal = await _rows(connection, "SELECT cluster, epoch FROM tillerman.journal")
    return Housekeeping(heartbeat, barriers, {(row["cluster"].decode(), row["epoch"]) for row in journal})


def statements(heartbeat_table: str, server_id: int, present: Housekeeping, wanted: Housekeeping) -> list[str]:
    result = [
        f"DELETE FROM tillerman.journal WHERE cluster = {quote(cluster)} AND epoch = {epoch:d}"
        for cluster, epoch in sorted(present.epochs - wanted.epochs)
    ]
    for table, have, want in (
        (heartbeat_table, present.heartbeat, wanted.heartbeat),
        (_BARRIERS, present.barriers, wanted.barriers),
    ):
        if have != want:
            result.append(f"DELETE FROM {table_name(table)} WHERE server_id = {server_id:d}")
            result += [_insert(table, row) for row in want]
    return result


def _insert(table: str, row: Row) -> str:
    columns, values = ", ".join(map(identifier, row)), ", ".join(map(literal, row.values()))
    return f"INSERT INTO {table_name(table)} ({columns}) VALUES ({values})"


async def _rows(connection: Connection, query: str) -> list[Row]:
    try:
        return await connection.query(query)
    except ServerError as error:
        if error.number not in NO_SUCH_TABLE:
            raise
        return []
