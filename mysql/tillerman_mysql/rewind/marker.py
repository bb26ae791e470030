"""The table `tillerman.rewind`, which exists only on a server that is being rewound, and is never logged.

Its rows commit together with the undo. So they tell whether that committed, and they keep the keys of the rows that
it touched once the binlogs are gone.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tillerman_core.observation import ServerError
from tillerman_mysql.connection import Connection, literal, quote
from tillerman_mysql.journal import NO_SUCH_TABLE
from tillerman_mysql.rewind.digests import Key
from tillerman_mysql.rewind.tables import Table, TableName

TABLE = TableName("tillerman", "rewind")
CREATE = (
    "CREATE DATABASE IF NOT EXISTS tillerman",
    f"CREATE TABLE IF NOT EXISTS {TABLE.sql} (plan_id VARBINARY(64) NOT NULL, part INT UNSIGNED NOT NULL,"
    " touched LONGBLOB NULL, PRIMARY KEY (plan_id, part)) ENGINE=InnoDB",
)
_KEYS_IN_A_PART = 200


@dataclass(frozen=True)
class TouchedRows:
    table: TableName
    # The primary key's definition, since the keys mean nothing under another.
    key_definition: list[str]
    keys: Sequence[Key]


def key_definition_of(table: Table) -> list[str]:
    return [f"{column.name} {column.data_type} {column.character_set or ''}".strip() for column in table.key_columns]


def inserts(plan_id: str, touched: Sequence[TouchedRows]) -> Iterator[str]:
    """Part 0 says that the undo has committed. Each further part has some keys of one table, as JSON."""
    yield f"DELETE FROM {TABLE.sql}"
    parts = [
        json.dumps([rows.table, rows.key_definition, rows.keys[first : first + _KEYS_IN_A_PART]]).encode()
        for rows in touched
        for first in range(0, len(rows.keys), _KEYS_IN_A_PART)
    ]
    for number, part in enumerate([None, *parts]):
        yield f"INSERT INTO {TABLE.sql} VALUES ({quote(plan_id)}, {number}, {literal(part)})"


async def is_undone(connection: Connection, plan_id: str) -> bool:
    try:
        return bool(await connection.value(f"SELECT 1 FROM {TABLE.sql} WHERE plan_id = {quote(plan_id)} AND part = 0"))
    except ServerError as error:
        if error.number not in NO_SUCH_TABLE:
            raise
        return False


async def touched_rows(connection: Connection, plan_id: str) -> list[TouchedRows]:
    """One entry for each part, so a table may have several."""
    rows = await connection.query(
        f"SELECT touched FROM {TABLE.sql} WHERE plan_id = {quote(plan_id)} AND part > 0 ORDER BY part"
    )
    parts = (json.loads(row["touched"]) for row in rows)
    return [TouchedRows(TableName(*table), definition, list(map(tuple, keys))) for table, definition, keys in parts]
