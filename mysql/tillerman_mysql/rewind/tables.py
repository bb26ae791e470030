"""Reads a table's definition as it is now."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tillerman_core.observation import ServerError
from tillerman_mysql.connection import Row, identifier, quote
from tillerman_mysql.dialect import Dialect
from tillerman_mysql.journal import NO_SUCH_TABLE

# Bits of TYPE in InnoDB's list of foreign keys. Each pair is CASCADE and SET NULL.
_ACTS_ON_DELETE, _ACTS_ON_UPDATE = 1 | 2, 4 | 8
_PARTS_OF_SIZE: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("char", "binary", "varchar", "varbinary"), ("bytes",)),
    **dict.fromkeys(("time", "datetime", "timestamp"), ("fraction",)),
    "decimal": ("digits", "scale"),
    "bit": ("digits",),
}


class TableName(NamedTuple):
    schema: str
    name: str

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"

    @property
    def sql(self) -> str:
        return f"{identifier(self.schema)}.{identifier(self.name)}"


@dataclass(frozen=True)
class Column:
    name: str
    # As in information_schema: "decimal", and "decimal(10,2) unsigned".
    data_type: str
    column_type: str
    character_set: str | None
    is_virtual: bool
    # A CHAR's or VARCHAR's most bytes, a DECIMAL's precision and scale, a BIT's bits, or the digits of a second.
    size: tuple[int, ...]


@dataclass(frozen=True)
class ForeignKey:
    """A foreign key that refers to a table, and changes its own rows along with that table's."""

    name: str
    acts_on_delete: bool
    # The positions of the columns whose update it follows.
    followed_columns: tuple[int, ...]


@dataclass(frozen=True)
class Table:
    name: TableName
    table_type: str
    engine: str
    columns: tuple[Column, ...]
    # Positions in `columns`.
    primary_key: tuple[int, ...]
    # MariaDB logs a hidden column for each UNIQUE key that is too long for a B-tree, after the others.
    hash_columns: int

    @cached_property
    def stored(self) -> tuple[int, ...]:
        """The positions of the columns that are not virtual."""
        return tuple(position for position, column in enumerate(self.columns) if not column.is_virtual)

    @property
    def stored_columns(self) -> list[Column]:
        return [self.columns[position] for position in self.stored]

    @property
    def key_columns(self) -> list[Column]:
        return [self.columns[position] for position in self.primary_key]


async def read(session: Dialect, name: TableName) -> Table | None:
    """None if there is no such table."""
    try:
        # information_schema hides what the account may not read, which must not be taken for a dropped table.
        await session.connection.query(f"SELECT * FROM {name.sql} LIMIT 0")
    except ServerError as error:
        if error.number not in NO_SUCH_TABLE:
            raise
        return None
    where = f"WHERE TABLE_SCHEMA = {quote(name.schema)} AND TABLE_NAME = {quote(name.name)}"
    found, columns, indexes = await session.connection.batch(
        f"SELECT TABLE_TYPE AS type, ENGINE AS engine FROM information_schema.TABLES {where}",
        "SELECT COLUMN_NAME AS name, DATA_TYPE AS data_type, COLUMN_TYPE AS column_type, EXTRA AS extra,"
        " CHARACTER_OCTET_LENGTH AS bytes, NUMERIC_PRECISION AS digits, NUMERIC_SCALE AS scale,"
        " DATETIME_PRECISION AS fraction,"
        f" CHARACTER_SET_NAME AS character_set FROM information_schema.COLUMNS {where} ORDER BY ORDINAL_POSITION",
        "SELECT INDEX_NAME AS name, INDEX_TYPE AS type, COLUMN_NAME AS column_name"
        f" FROM information_schema.STATISTICS {where} ORDER BY SEQ_IN_INDEX",
    )
    if not found:
        return None
    names = [column["name"] for column in columns]
    return Table(
        name=name,
        table_type=found[0]["type"],
        engine=found[0]["engine"] or "none",
        columns=tuple(map(_column, columns)),
        primary_key=tuple(
            names.index(part["column_name"])
            for part in indexes
            if part["name"] == "PRIMARY" and part["column_name"] in names
        ),
        hash_columns=len({part["name"] for part in indexes if part["type"] == "HASH"}),
    )


def _column(row: Row) -> Column:
    size = tuple(int(row[part]) for part in _PARTS_OF_SIZE.get(row["data_type"], ()))
    is_virtual = "VIRTUAL" in row["extra"]
    return Column(row["name"], row["data_type"], row["column_type"], row["character_set"], is_virtual, size)


async def cascading_foreign_keys(session: Dialect, table: Table) -> list[ForeignKey]:
    """Ask InnoDB's dictionary, because MariaDB opens every table to fill REFERENTIAL_CONSTRAINTS."""
    view = "information_schema.INNODB_SYS_FOREIGN" if session.is_mariadb else "information_schema.INNODB_FOREIGN"
    # MariaDB's dictionary spells names as it does in file names.
    spelling = "CONVERT(CAST(CONVERT({} USING filename) AS BINARY) USING utf8mb3)" if session.is_mariadb else "{}"
    schema, name = (spelling.format(quote(part)) for part in table.name)
    rows = await session.connection.query(
        f"SELECT ID AS id, TYPE AS type, REF_COL_NAME AS column_name FROM {view} JOIN {view}_COLS USING (ID)"
        f" WHERE REF_NAME = CONCAT({schema}, '/', {name}) AND TYPE & {_ACTS_ON_DELETE | _ACTS_ON_UPDATE}"
    )
    foreign_keys = []
    for key_id, key_type in sorted({(row["id"], row["type"]) for row in rows}):
        referenced = {row["column_name"].lower() for row in rows if row["id"] == key_id}
        positions = [at for at, column in enumerate(table.columns) if column.name.lower() in referenced]
        followed = tuple(positions) if key_type & _ACTS_ON_UPDATE else ()
        foreign_keys.append(ForeignKey(key_id.replace("/", ".", 1), bool(key_type & _ACTS_ON_DELETE), followed))
    return foreign_keys
