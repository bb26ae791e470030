"""A routing as rows of `mysql_servers`, and the statements that get from some rows to others."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tillerman_core.proxy import Places, Reader, Routing
from tillerman_core.route import Route

# Tells a reader that the agent drained from one that a person did.
DRAINED_MARK = "[drained by tillerman]"
# The columns that the DBA sets. A server keeps their values when it moves to another hostgroup.
CARRIED_COLUMNS = ("gtid_port", "compression", "max_connections", "use_ssl", "max_latency_ms")

Key = tuple[int, str, int]


@dataclass(frozen=True)
class ServerRow:
    hostgroup: int
    host: str
    port: int
    status: str = "ONLINE"
    weight: int = 1
    max_replication_lag: int = 0
    comment: str = ""
    carried: tuple[tuple[str, int], ...] = ()
    # The route's name for it, if it has one.
    server: str | None = field(default=None, compare=False)

    @property
    def key(self) -> Key:
        return self.hostgroup, self.host, self.port

    @property
    def name(self) -> str:
        return self.server or f"{self.host}:{self.port}"

    @property
    def parked(self) -> bool:
        return self.status == "OFFLINE_SOFT" and DRAINED_MARK not in self.comment

    @property
    def own_comment(self) -> str:
        return self.comment.replace(DRAINED_MARK, "").strip() if DRAINED_MARK in self.comment else self.comment

    def columns(self) -> dict[str, object]:
        place = {"hostgroup_id": self.hostgroup, "hostname": self.host, "port": self.port, "status": self.status}
        rest = {"weight": self.weight, "max_replication_lag": self.max_replication_lag, "comment": self.comment}
        return {**place, **rest, **dict(self.carried)}


def quote(text: str) -> str:
    """Quote a string as SQLite does. The admin port takes a backslash literally."""
    return "'" + text.replace("'", "''") + "'"


def literal(value: object) -> str:
    return "NULL" if value is None else quote(str(value))


def insert(table: str, *rows: Mapping[str, object]) -> str:
    """One REPLACE statement for the rows, which must all have the same columns."""
    values = ", ".join(f"({', '.join(map(literal, row.values()))})" for row in rows)
    return f"REPLACE INTO {table} ({', '.join(rows[0])}) VALUES {values}"


def hostgroups(places: Places[int], groups: Iterable[str] | None = None) -> list[int]:
    return [places.writer, *(places.readers[group] for group in (places.readers if groups is None else groups))]


def among(numbers: Iterable[int], column: str = "hostgroup_id") -> str:
    return f"{column} IN ({', '.join(map(str, numbers))})"


def where(row: ServerRow) -> str:
    return f"hostgroup_id = {row.hostgroup} AND hostname = {quote(row.host)} AND port = {row.port}"


def read_row(row: dict[str, str]) -> ServerRow:
    return ServerRow(
        hostgroup=_number(row["hostgroup_id"]),
        host=row["hostname"],
        port=_number(row["port"]),
        status=row["status"].upper(),
        weight=_number(row["weight"]),
        max_replication_lag=_number(row["max_replication_lag"]),
        comment=row["comment"],
        carried=tuple((column, _number(row[column])) for column in CARRIED_COLUMNS),
    )


def _number(text: str) -> int:
    """Parse a number as LOAD does, since SQLite lets any value into a column."""
    try:
        return int(float(text))
    except (ValueError, OverflowError):
        return 0


def as_configured(runtime: Iterable[ServerRow]) -> list[ServerRow]:
    """The runtime's rows with SHUNNED read as ONLINE, and without the OFFLINE_HARD rows of removed servers."""
    return [
        replace(row, status="ONLINE") if row.status == "SHUNNED" else row
        for row in runtime
        if row.status != "OFFLINE_HARD"
    ]


def wanted_rows(route: Route, routing: Routing, places: Places[int], present: Sequence[ServerRow]) -> list[ServerRow]:
    """The rows for a routing. A member's unused row stays as OFFLINE_HARD, to keep its columns and host name."""

    def start_from(hostgroup: int, name: str) -> ServerRow:
        own = [row for row in present if row.server == name]
        if in_place := [row for row in own if row.hostgroup == hostgroup]:
            return in_place[0]
        if own:
            return ServerRow(hostgroup, own[0].host, own[0].port, carried=own[0].carried, server=name)
        # A new server copies another's columns, so that it is not reached without TLS.
        server, like_the_others = route.servers[name], present[0].carried if present else ()
        return ServerRow(hostgroup, server.host, server.port, carried=like_the_others, server=name)

    rows = []
    if routing.writer:
        status = "OFFLINE_SOFT" if routing.hold else "ONLINE"
        rows.append(replace(start_from(places.writer, routing.writer), status=status, max_replication_lag=0))
    rows += [
        replace(row, status="OFFLINE_HARD")
        for row in present
        if row.hostgroup == places.writer and row.server and row.server != routing.writer
    ]
    for group, readers in routing.readers.items():
        hostgroup = places.readers[group]
        rows += [_as_reader(start_from(hostgroup, name), reader) for name, reader in readers.items()]
        rows += [
            row if row.parked else replace(row, status="OFFLINE_HARD")
            for row in present
            if row.hostgroup == hostgroup and row.server and row.server not in readers
        ]
    return rows


def _as_reader(row: ServerRow, reader: Reader) -> ServerRow:
    row = replace(row, weight=reader.weight, max_replication_lag=reader.backstop)
    if row.parked:
        return row
    if reader.draining:
        return replace(row, status="OFFLINE_SOFT", comment=f"{row.own_comment} {DRAINED_MARK}".strip())
    return replace(row, status="ONLINE", comment=row.own_comment)


def statements(present: Sequence[ServerRow], wanted: Sequence[ServerRow]) -> list[str]:
    """SQL that turns `present` into `wanted`. Removals come first, so a LOAD halfway never has two writers."""
    keep = {row.key for row in wanted}
    result = [f"DELETE FROM mysql_servers WHERE {where(row)}" for row in present if row.key not in keep]
    changed = sorted((row for row in wanted if row not in present), key=lambda row: row.status != "OFFLINE_HARD")
    alike = itertools.groupby((row.columns() for row in changed), key=list)
    return result + [insert("mysql_servers", *group) for _, group in alike]


def describe_changes(live: Sequence[ServerRow], wanted: Sequence[ServerRow]) -> list[str]:
    loaded = as_configured(wanted)
    keep = {row.key for row in loaded}
    gone = [f"hostgroup {row.hostgroup}: {row.name} removed" for row in live if row.key not in keep]
    return gone + [
        f"hostgroup {row.hostgroup}: {row.name} {row.status}, weight {row.weight}, "
        f"max_replication_lag {row.max_replication_lag}"
        for row in loaded
        if row not in live
    ]
