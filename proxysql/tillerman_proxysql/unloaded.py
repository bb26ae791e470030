"""Statements that set aside, and then restore, someone's edits that are in memory but not loaded to runtime."""

from collections.abc import Sequence
from dataclasses import dataclass

from tillerman_mysql.connection import Row
from tillerman_proxysql.rows import ServerRow, as_configured, insert, literal, read_row, where


@dataclass(frozen=True)
class Swap:
    away: tuple[str, ...] = ()
    back: tuple[str, ...] = ()

    def __add__(self, other: "Swap") -> "Swap":
        return Swap(self.away + other.away, self.back + other.back)


def of_table(table: str, memory: Sequence[Row], runtime: Sequence[Row]) -> Swap:
    return _swap(table, [row for row in memory if row not in runtime], [row for row in runtime if row not in memory])


def of_servers(memory: Sequence[Row], runtime: Sequence[Row]) -> Swap:
    """Make memory match the runtime, so that a LOAD does not move back a server that ProxySQL's monitor has moved."""
    loaded = {row.key: row for row in as_configured(map(read_row, runtime))}
    stated = {row.key: row for row in as_configured(map(read_row, memory))}
    differing = {key for key in loaded.keys() | stated.keys() if loaded.get(key) != stated.get(key)}
    extra = [row for row in memory if read_row(row).key in differing]
    return _swap("mysql_servers", extra, [loaded[key].columns() for key in sorted(differing & loaded.keys())])


def of_own_rows(memory: Sequence[ServerRow], live: Sequence[ServerRow]) -> list[str]:
    """Statements that restore unloaded edits to the columns that the DBA sets."""
    loaded = {row.key: row.carried for row in live}
    return [
        f"UPDATE mysql_servers SET {column} = {value} WHERE {where(row)}"
        for row in memory
        for column, value in set(row.carried) - set(loaded.get(row.key, row.carried))
    ]


def delete(table: str, row: Row) -> str:
    return f"DELETE FROM {table} WHERE " + " AND ".join(
        f"{column} IS {literal(value)}" for column, value in row.items()
    )


def _swap(table: str, extra: Sequence[Row], missing: Sequence[Row]) -> Swap:
    def change(old: Sequence[Row], new: Sequence[Row]) -> tuple[str, ...]:
        return *(delete(table, row) for row in old), *(insert(table, row) for row in new)

    return Swap(change(extra, missing), change(missing, extra))
