"""Has the server decode row images, by inserting them into a scratch table with the same columns."""

from dataclasses import dataclass

from tillerman_mysql.connection import Connection, identifier
from tillerman_mysql.rewind import digests
from tillerman_mysql.rewind.binlog_statements import BinlogWriter
from tillerman_mysql.rewind.changes import TableChanges
from tillerman_mysql.rewind.column_types import LONG, LoggedType
from tillerman_mysql.rewind.digests import Key
from tillerman_mysql.rewind.row_events import Image, RowChange
from tillerman_mysql.rewind.tables import Column, Table, TableName

# Not a temporary table, because a row event cannot be applied to one.
SCRATCH = TableName("tillerman", "rewind_scratch")
_NUMBER = "tillerman_image_number"
_ROWS_IN_A_QUERY = 1000


@dataclass(frozen=True)
class ExpectedRows:
    """What a table's touched keys should find: a digest for each row that exists."""

    keys: list[Key]
    before_undo: dict[Key, str]
    after_undo: dict[Key, str]


async def work_out(connection: Connection, writer: BinlogWriter, changed: TableChanges) -> ExpectedRows:
    histories = changed.rows.values()
    last = [row.last for row in histories if row.last is not None]
    first = [row.first for row in histories if row.first is not None]
    short_lived = [row.any_image for row in histories if row.first is None and row.last is None]
    decoded = await _decode(connection, writer, changed, last + first + short_lived)
    return ExpectedRows(
        keys=sorted({key for key, _ in decoded}),
        before_undo=dict(decoded[: len(last)]),
        after_undo=dict(decoded[len(last) : len(last) + len(first)]),
    )


async def _decode(
    connection: Connection, writer: BinlogWriter, changed: TableChanges, images: list[Image]
) -> list[tuple[Key, str]]:
    """The key and the digest of each image, in order."""
    table = changed.table
    types = [LoggedType(LONG), *(changed.types[position] for position in table.stored)]
    inserts = (RowChange(None, _numbered(table, image, number)) for number, image in enumerate(images))
    columns = ", ".join(map(_definition, table.stored_columns))
    await connection.batch(
        # Strict mode refuses a table whose rows could be too large, although these rows have fitted.
        "SET innodb_strict_mode = 0",
        f"DROP TABLE IF EXISTS {SCRATCH.sql}",
        f"CREATE TABLE {SCRATCH.sql} ({_NUMBER} INT PRIMARY KEY, {columns}) ENGINE=InnoDB ROW_FORMAT=DYNAMIC",
        "BEGIN",
    )
    for statement in writer.statements(SCRATCH, types, inserts):
        await connection.query(statement)
    decoded = []
    for first in range(0, len(images), _ROWS_IN_A_QUERY):
        rows = await connection.query(
            f"SELECT {digests.select_list(table.key_columns, table.stored_columns)} FROM {SCRATCH.sql}"
            f" WHERE {_NUMBER} >= {first} ORDER BY {_NUMBER} LIMIT {_ROWS_IN_A_QUERY}"
        )
        decoded += [(digests.key_in(row), row["digest"]) for row in rows]
    await connection.batch("COMMIT", f"DROP TABLE {SCRATCH.sql}")
    return decoded


def _numbered(table: Table, image: Image, number: int) -> Image:
    return dict(enumerate([number.to_bytes(4, "little"), *(image[position] for position in table.stored)]))


def _definition(column: Column) -> str:
    character_set = f" CHARACTER SET {identifier(column.character_set)}" if column.character_set else ""
    return f"{identifier(column.name)} {column.column_type}{character_set} NULL"
