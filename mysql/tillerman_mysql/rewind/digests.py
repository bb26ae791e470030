"""Has the server say what rows hold, as a digest each, and finds rows again by their primary keys."""

from collections.abc import Iterator, Sequence

from tillerman_mysql.connection import Connection, Row, identifier, quote
from tillerman_mysql.rewind.tables import Column, TableName

# A row's primary key. Each part is the hexadecimal form of a string's bytes, or of any other value's text.
Key = tuple[str, ...]

# Times are read and looked up as text. Only in UTC is that never ambiguous, and a table may hold the 31st of February.
SESSION_SETTINGS = "SET time_zone = '+00:00', sql_mode = 'ALLOW_INVALID_DATES'"
_INTEGERS = ("tinyint", "smallint", "mediumint", "int", "bigint")
_INTEGERS_INSIDE = ("bit", "enum", "year")
_NUMBERS = (*_INTEGERS, *_INTEGERS_INSIDE, "set", "decimal", "float", "double")
_WRITTEN_AS_TEXT = ("date", "time", "datetime", "timestamp", "inet4", "inet6", "uuid")
# Larger lists may exceed range_optimizer_max_mem_size, and the server would then read the whole table.
_KEYS_IN_A_QUERY = 200


def select_list(key_columns: Sequence[Column], columns: Sequence[Column]) -> str:
    """What to select for `key_in` and for a row's `digest`."""
    values = ", ".join(f"IFNULL(SHA2({_exact(column)}, 256), 'NULL')" for column in columns)
    parts = ", ".join(f"HEX(CONCAT({_exact(column)}))" for column in key_columns)
    return f"CONCAT_WS(',', {parts}) AS row_key, SHA2(CONCAT_WS(',', {values}), 256) AS digest"


def key_in(row: Row) -> Key:
    return tuple(row["row_key"].split(","))


async def read(
    connection: Connection,
    table: TableName,
    key_columns: Sequence[Column],
    columns: Sequence[Column],
    keys: Sequence[Key],
    locking: str = "",
) -> dict[Key, str]:
    """The digest of each row that one of `keys` finds, under its own key, which may differ in case or accents."""
    digests = {}
    for condition in _conditions(key_columns, keys):
        rows = await connection.query(
            f"SELECT {select_list(key_columns, columns)} FROM {table.sql} FORCE INDEX (PRIMARY)"
            f" WHERE {condition} {locking}"
        )
        digests.update({key_in(row): row["digest"] for row in rows})
    return digests


def _exact(column: Column) -> str:
    """An expression whose text tells any two values of the column apart."""
    name = identifier(column.name)
    if column.data_type in ("float", "double"):
        # A FLOAT is shown with only six digits. MySQL also cuts a DOUBLE's text to 22 characters, except in JSON.
        # MariaDB needs no such cast, and skips these comments.
        return f"/*!80000 CAST( */ CAST({name} AS DOUBLE) /*!80000 AS JSON) */"
    if column.data_type == "set":
        return f"CAST({name} AS SIGNED)"  # A SET is compared as a signed number, which shows with its 64th member.
    if column.data_type in _INTEGERS_INSIDE:
        return f"CAST({name} AS UNSIGNED)"
    return name


def _conditions(key_columns: Sequence[Column], keys: Sequence[Key]) -> Iterator[str]:
    for first in range(0, len(keys), _KEYS_IN_A_QUERY):
        yield " OR ".join(
            " AND ".join(
                f"{identifier(column.name)} = {_literal(column, bytes.fromhex(part))}"
                for column, part in zip(key_columns, key, strict=True)
            )
            for key in keys[first : first + _KEYS_IN_A_QUERY]
        )


def _literal(column: Column, value: bytes) -> str:
    if column.data_type in _NUMBERS:
        # A number in quotes would be compared as a DOUBLE, which cannot tell large integers apart.
        float(value)  # Raises unless it is a number.
        return value.decode()
    if column.data_type in _WRITTEN_AS_TEXT:
        return quote(value.decode())
    return f"_{column.character_set or 'binary'} X'{value.hex()}'"
