"""The sessions that ProxySQL has tied to a server, and what ties each."""

import asyncio
import json
from typing import Any

from tillerman_core.proxy import TiedSession
from tillerman_mysql.connection import Row
from tillerman_proxysql.admin import Admin

_EXTENDED = "mysql-show_processlist_extended"
_GLANCES, _BETWEEN_GLANCES = 3, 0.02
# By ProxySQL's flags for a connection to a server.
_STATE = {
    "get_lock": "a named lock",
    "lock_tables": "table locks",
    "temporary_table": "a temporary table",
    "user_variable": "a user variable",
    "prepared_statement": "an SQL PREPARE",
    "found_rows": "used SQL_CALC_FOUND_ROWS",
    "no_multiplex": "a temporary table, a HANDLER or other state that a rule with multiplex = 0 marks",
}


async def tied(admin: Admin, hostgroup: int) -> list[TiedSession]:
    """List the sessions that keep their backend connection over a few polls. Only then run the slow query for why."""
    listing = f"FROM stats_mysql_processlist WHERE hostgroup = {hostgroup} AND srv_host != ''"
    kept: set[tuple[str, str]] | None = None
    for _ in range(_GLANCES):
        await asyncio.sleep(0 if kept is None else _BETWEEN_GLANCES)
        found = set(map(_link_of, await admin.query(f"SELECT SessionID, l_srv_port {listing}")))
        if not (kept := found if kept is None else kept & found):
            return []
    # While this variable is on, every read of the process list is slow, including a switchover's.
    was_off = (await admin.variables())[_EXTENDED] == "0"
    try:
        if was_off:
            await admin.load_variable(_EXTENDED, "1")
        columns = "SessionID, l_srv_port, user, cli_host, cli_port, command, time_ms, extended_info"
        rows = await admin.query(f"SELECT {columns} {listing}")
    finally:
        if was_off:
            await admin.load_variable(_EXTENDED, "0")
    return [_read(row) for row in rows if kept and _link_of(row) in kept]


def client_of(row: Row) -> str:
    return f"{str(row['user'])[:80]}@{row['cli_host']}:{row['cli_port']}"


def _link_of(row: Row) -> tuple[str, str]:
    return row["SessionID"], row["l_srv_port"]


def _read(row: Row) -> TiedSession:
    info: dict[str, Any] = json.loads(row["extended_info"] or "{}")
    number, client, age = int(row["SessionID"]), client_of(row), info.get("age_ms", 0) / 1000
    flags = [backend.get("conn", {}).get("status", {}) for backend in info.get("backends", ())]
    words = _STATE
    if info.get("locked_on_hostgroup", -1) >= 0:
        # A lock on a hostgroup sets both flags.
        untracked = "a user variable, or a session variable that ProxySQL does not track"
        words = words | {"user_variable": untracked, "no_multiplex": untracked}
    if state := tuple(dict.fromkeys(text for flag, text in words.items() if any(own.get(flag) for own in flags))):
        return TiedSession(number, client, state, age)
    if info.get("active_transactions", 0) > 0:
        age = info["transaction_time_ms"] / 1e6  # In spite of its name, it counts microseconds.
        return TiedSession(number, client, (f"had a transaction open for {age:.0f} s",), age, passes=True)
    age = int(row["time_ms"] or 0) / 1000
    doing = "kept its connection to the server while idle" if row["command"] == "Sleep" else "been in a statement"
    return TiedSession(number, client, (f"{doing} for {age:.0f} s",), age, passes=True)
