"""Reads a server's accounts, and lists the least privileges that each of tillerman's accounts needs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from tillerman_core.gtid import Flavor
from tillerman_mysql.connection import Connection, identifier, quote, table_name
from tillerman_mysql.groups import METADATA

EVERYTHING = "*.*"
# A privilege, and what it is on: `*.*`, `schema.*` or `schema.table`.
Grant = tuple[str, str]

_CONTROLLER: dict[Flavor, str] = {
    "mysql": "REPLICATION CLIENT, REPLICATION SLAVE, REPLICATION_SLAVE_ADMIN, SYSTEM_VARIABLES_ADMIN, "
    "CONNECTION_ADMIN, PROCESS, RELOAD, SYSTEM_USER, XA_RECOVER_ADMIN, CREATE USER, BACKUP_ADMIN, CLONE_ADMIN",
    "mariadb": "SLAVE MONITOR, BINLOG MONITOR, BINLOG ADMIN, CREATE USER, REPLICATION SLAVE, REPLICATION SLAVE ADMIN, "
    "REPLICATION MASTER ADMIN, READ_ONLY ADMIN, CONNECTION ADMIN, PROCESS, RELOAD",
}
BYPASS_READ_ONLY: dict[Flavor, list[Grant]] = {
    "mysql": [("SUPER", EVERYTHING), ("CONNECTION_ADMIN", EVERYTHING)],
    "mariadb": [("READ_ONLY ADMIN", EVERYTHING)],
}


@dataclass(frozen=True)
class Account:
    user: str
    # None for a role of MariaDB.
    host: str | None
    can_log_in: bool = True
    grants: frozenset[Grant] = frozenset()
    roles: tuple["Account", ...] = ()
    requires_tls: bool = False

    def __str__(self) -> str:
        return quote(self.user) + ("" if self.host is None else f"@{quote(self.host)}")

    def has(self, grant: Grant) -> bool:
        privilege, place = grant
        wider = {EVERYTHING, f"{place.split('.')[0]}.*", place}
        own = any((name, scope) in self.grants for scope in wider for name in (privilege, "ALL PRIVILEGES"))
        return own or any(role.has(grant) for role in self.roles)


def _on(place: str, privileges: str) -> list[Grant]:
    return [(privilege, place) for privilege in privileges.split(", ")]


def of_controller(flavor: Flavor, version: tuple[int, ...], heartbeat_table: str) -> list[Grant]:
    tags = ", TRANSACTION_GTID_TAG" if flavor == "mysql" and version >= (8, 3) else ""
    return [
        *_on(EVERYTHING, _CONTROLLER[flavor] + tags),
        ("SELECT", "performance_schema.*" if flavor == "mysql" else "mysql.*"),
        *[("SELECT", f"{METADATA}.*")] * (flavor == "mysql"),
        *for_scheduled_events(flavor, version),
        *_on("tillerman.*", "SELECT, INSERT, DELETE, CREATE"),
        *_on(heartbeat_table, "SELECT, INSERT, DELETE"),
        *for_rewinding(flavor),
        *for_catching_up(flavor),
    ]


def for_catching_up(flavor: Flavor) -> list[Grant]:
    """MariaDB has no narrower privilege for setting innodb_flush_log_at_trx_commit."""
    return [("SUPER", EVERYTHING)] * (flavor == "mariadb")


def for_rewinding(flavor: Flavor) -> list[Grant]:
    """What the controller needs to read any table's rows, apply row events, and drop its own scratch tables."""
    applies_row_events = "BINLOG REPLAY" if flavor == "mariadb" else "BINLOG_ADMIN"
    return [*_on(EVERYTHING, f"SELECT, {applies_row_events}"), ("DROP", "tillerman.*")]


def for_scheduled_events(flavor: Flavor, version: tuple[int, ...]) -> list[Grant]:
    """What the controller needs to enable an event on a new primary, under its own definer."""
    definer = "SET USER" if flavor == "mariadb" else "SET_ANY_DEFINER" if version >= (8, 2) else "SET_USER_ID"
    return _on(EVERYTHING, f"EVENT, {definer}")


def of_agent(flavor: Flavor, heartbeat_table: str) -> list[Grant]:
    return [*of_monitor(flavor, heartbeat_table), ("SELECT", "tillerman.*")]


def of_monitor(flavor: Flavor, heartbeat_table: str) -> list[Grant]:
    return [("REPLICATION CLIENT" if flavor == "mysql" else "SLAVE MONITOR", EVERYTHING), ("SELECT", heartbeat_table)]


def of_heartbeat(heartbeat_table: str) -> list[Grant]:
    return _on(heartbeat_table, "SELECT, INSERT, UPDATE, DELETE")


def of_stock_heartbeat(flavor: Flavor) -> list[Grant]:
    """The extra privileges that pt-heartbeat needs to fill its standard table's binlog and replication columns."""
    return _on(EVERYTHING, "REPLICATION CLIENT" if flavor == "mysql" else "BINLOG MONITOR, SLAVE MONITOR")


def of_replica() -> list[Grant]:
    return [("REPLICATION SLAVE", EVERYTHING)]


def create(account: Account, password: str, grants: Iterable[Grant]) -> list[str]:
    return [f"CREATE USER IF NOT EXISTS {account} IDENTIFIED BY {quote(password)}", *give(account, grants)]


def give(account: Account, grants: Iterable[Grant]) -> list[str]:
    return [f"GRANT {what} TO {account}" for what in _by_place(grants)]


def take(account: Account, grants: Iterable[Grant]) -> list[str]:
    return [f"REVOKE {what} FROM {account}" for what in _by_place(grants)]


def take_role(account: Account, role: Account) -> str:
    return f"REVOKE {role} FROM {account}"


def _by_place(grants: Iterable[Grant]) -> list[str]:
    places: dict[str, list[str]] = {}
    for privilege, place in grants:
        places.setdefault(place, []).append(privilege)
    return [f"{', '.join(privileges)} ON {_quoted(place)}" for place, privileges in places.items()]


def _quoted(place: str) -> str:
    if place == EVERYTHING:
        return place
    return f"{identifier(place[:-2])}.*" if place.endswith(".*") else table_name(place)


async def read(connection: Connection, is_mysql: bool) -> list[Account]:
    if is_mysql:
        users = "SELECT User AS user, Host AS host, account_locked = 'N' AS open, ssl_type != '' AS tls FROM mysql.user"
        edges = (
            "SELECT TO_USER AS user, TO_HOST AS host, FROM_USER AS role, FROM_HOST AS role_host FROM mysql.role_edges"
        )
    else:
        users = (
            "SELECT User AS user, Host AS host, NOT (IFNULL(JSON_VALUE(Priv, '$.account_locked'), 0) IN ('1', 'true')"
            " OR JSON_EXISTS(Priv, '$.is_role')) AS open,"
            " IFNULL(JSON_VALUE(Priv, '$.ssl_type'), 0) > 0 AS tls FROM mysql.global_priv"
        )
        edges = "SELECT User AS user, Host AS host, Role AS role, '' AS role_host FROM mysql.roles_mapping"
    select = "SELECT GRANTEE AS grantee, PRIVILEGE_TYPE AS privilege, {} AS place FROM information_schema.{}_PRIVILEGES"
    rows, memberships, *privileges = await connection.batch(
        users,
        edges,
        select.format(quote(EVERYTHING), "USER"),
        select.format("CONCAT(REPLACE(TABLE_SCHEMA, '\\\\_', '_'), '.*')", "SCHEMA"),
        select.format("CONCAT(TABLE_SCHEMA, '.', TABLE_NAME)", "TABLE"),
    )
    grants: dict[str, set[Grant]] = {}
    for row in (row for table in privileges for row in table):
        grants.setdefault(row["grantee"], set()).add((row["privilege"], row["place"]))
    for role in {row["role"] for row in memberships} if not is_mysql else ():
        grants.setdefault(f"'{role}'@''", set()).update(await _global_grants_of_role(connection, role))
    roles: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for row in memberships:
        roles.setdefault((row["user"], row["host"]), []).append((row["role"], row["role_host"]))

    def account(user: str, host: str, can_log_in: bool, requires_tls: bool = False) -> Account:
        own = frozenset(grants.get(f"'{user}'@'{host}'", ()))
        held = tuple(account(*role, can_log_in=False) for role in roles.get((user, host), ()))
        return Account(user, host if is_mysql or host or can_log_in else None, can_log_in, own, held, requires_tls)

    return [account(row["user"], row["host"], bool(row["open"]), bool(row["tls"])) for row in rows]


async def _global_grants_of_role(connection: Connection, role: str) -> list[Grant]:
    """Read a role's global privileges from SHOW GRANTS, because MariaDB leaves them out of information_schema."""
    lines = (str(next(iter(row.values()))) for row in await connection.query(f"SHOW GRANTS FOR {identifier(role)}"))
    found = (re.match(r"GRANT ([A-Z_, ]+) ON \*\.\* TO ", line) for line in lines)
    return [grant for match in found if match for grant in _on(EVERYTHING, match[1])]
