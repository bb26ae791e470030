"""A routing as rows of `mysql_servers`, and the statements that get from some rows to others."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tillerman_core.proxy import Routing
from tillerman_core.route import Route

# Tells a reader that the agent drained from one that a person did.
DRAINED_MARK = "[drained by tillerman]"
# The columns that are the DBA's. A server takes them along into another hostgroup.
CARRIED_COLUMNS = ("gtid_port", "compression", "max_connections", "use_ssl", "max_latency_ms")

Key = tuple[int, str, int]


@dataclass(frozen=True)
class Hostgroups:
    writer: int
    reader: int


@dataclass(frozen=True)
class ServerRow:
    hostgroup: int
    host: str
    port: int
    status: str = "ONLINE"
    weight: int = 1
    max_replication_lag: int = 0
    comment: str = ""
    carried: tuple[tuple[str, int], ...] = field(default=(), compare=False)

    @property
    def key(self) -> Key:
        return self.hostgroup, self.host, self.port

    @property
    def parked(self) -> bool:
        return self.status == "OFFLINE_SOFT" and DRAINED_MARK not in self.comment


def quote(text: str) -> str:
    """SQLite's quoting. The admin port takes a backslash literally."""
    return "'" + text.replace("'", "''") + "'"


def read_row(row: dict[str, str]) -> ServerRow:
    return ServerRow(
        hostgroup=int(row["hostgroup_id"]),
        host=row["hostname"],
        port=int(row["port"]),
        status=row["status"].upper(),
        weight=int(row["weight"]),
        max_replication_lag=int(float(row["max_replication_lag"])),
        comment=row["comment"],
        carried=tuple((column, int(row[column])) for column in CARRIED_COLUMNS),
    )


def as_configured(runtime: Iterable[ServerRow]) -> list[ServerRow]:
    """Take the monitor's work, and the traces of removed servers, out of the runtime's rows."""
    return [
        replace(row, status="ONLINE") if row.status == "SHUNNED" else row
        for row in runtime
        if row.status != "OFFLINE_HARD"
    ]


def wanted_rows(route: Route, routing: Routing, groups: Hostgroups, present: list[ServerRow]) -> list[ServerRow]:
    def start_from(hostgroup: int, name: str) -> ServerRow:
        server = route.servers[name]
        same_server = [row for row in present if (row.host, row.port) == (server.host, server.port)]
        for row in same_server:
            if row.hostgroup == hostgroup:
                return row
        return ServerRow(hostgroup, server.host, server.port, carried=same_server[0].carried if same_server else ())

    rows = []
    if routing.writer:
        status = "OFFLINE_SOFT" if routing.hold else "ONLINE"
        rows.append(replace(start_from(groups.writer, routing.writer), status=status, max_replication_lag=0))
    for name, reader in routing.readers.items():
        row = replace(start_from(groups.reader, name), weight=reader.weight, max_replication_lag=reader.backstop)
        if not row.parked:
            comment = row.comment.replace(DRAINED_MARK, "").strip()
            if reader.draining:
                row = replace(row, status="OFFLINE_SOFT", comment=f"{comment} {DRAINED_MARK}".strip())
            else:
                row = replace(row, status="ONLINE", comment=comment)
        rows.append(row)
    return rows


def statements(present: list[ServerRow], wanted: list[ServerRow]) -> list[str]:
    """Removals come first: anyone's LOAD may publish a half-made edit, and that must not have two writers."""
    have = {row.key: row for row in present}
    keep = {row.key for row in wanted}
    result = [f"DELETE FROM mysql_servers WHERE {_where(row)}" for row in present if row.key not in keep]
    for row in wanted:
        values = {
            "status": quote(row.status),
            "weight": str(row.weight),
            "max_replication_lag": str(row.max_replication_lag),
            "comment": quote(row.comment),
        }
        if row.key not in have:
            values |= {"hostgroup_id": str(row.hostgroup), "hostname": quote(row.host), "port": str(row.port)}
            values |= {column: str(value) for column, value in row.carried}
            result.append(f"INSERT INTO mysql_servers ({', '.join(values)}) VALUES ({', '.join(values.values())})")
        elif have[row.key] != row:
            assignments = ", ".join(f"{column} = {value}" for column, value in values.items())
            result.append(f"UPDATE mysql_servers SET {assignments} WHERE {_where(row)}")
    return result


def describe_changes(present: list[ServerRow], wanted: list[ServerRow]) -> list[str]:
    keep = {row.key for row in wanted}
    gone = [f"hostgroup {row.hostgroup}: {row.host}:{row.port} removed" for row in present if row.key not in keep]
    return gone + [
        f"hostgroup {row.hostgroup}: {row.host}:{row.port} {row.status}, weight {row.weight}, "
        f"max_replication_lag {row.max_replication_lag}"
        for row in wanted
        if row not in present
    ]


def _where(row: ServerRow) -> str:
    return f"hostgroup_id = {row.hostgroup} AND hostname = {quote(row.host)} AND port = {row.port}"
