"""For `doctor`: faults that do no harm while ProxySQL and the agent run, but show at a restart or a slow switchover."""

from collections.abc import Mapping

import psutil

from tillerman_proxysql.admin import Admin
from tillerman_proxysql.setup import HEARTBEAT_VARIABLE, NEEDED, Fault

HOLD_VARIABLE, INTERVAL_VARIABLE = "mysql-connect_timeout_server_max", "mysql-monitor_replication_lag_interval"
_SHORTEST_HOLD = 10_000
_LONGEST_INTERVAL = 5_000


async def faults(admin: Admin, variables: Mapping[str, str], view: str | None, table: str | None) -> list[Fault]:
    saved = {
        row["variable_name"]: row["variable_value"] for row in await admin.query("SELECT * FROM disk.global_variables")
    }
    found = [
        Fault("unsaved", f"{name} is not saved, and after a restart {harm}", (name, value))
        for name, (value, harm) in NEEDED.items()
        if variables.get(name) == value and _as_number(saved.get(name, value)) != _as_number(value)
    ]
    if (hold := int(variables[HOLD_VARIABLE])) < _SHORTEST_HOLD:
        harm = f"clients get an error once a switchover has held them for {hold} ms"
        found.append(Fault("hold_limit", harm, (HOLD_VARIABLE, str(_SHORTEST_HOLD))))
    if (interval := int(variables[INTERVAL_VARIABLE])) > _LONGEST_INTERVAL:
        harm = f"ProxySQL measures lag every {interval} ms, so its own limit can be no tighter"
        found.append(Fault("lag_interval", harm, (INTERVAL_VARIABLE, "1000")))
    if view and variables[HEARTBEAT_VARIABLE] == table != view:
        harm = f"ProxySQL reads the oldest row of {table}, so after a promotion it would shun every reader"
        found.append(Fault("heartbeat_view", harm, (HEARTBEAT_VARIABLE, view)))
    found += await _statements_that_need_the_last_one(admin)
    if _was_started_with_initial(admin.port):
        harm = "ProxySQL runs with --initial, so each restart discards the saved routing"
        found.append(Fault("initial", harm, advice="take --initial off its command line, and restart it"))
    return found


async def _statements_that_need_the_last_one(admin: Admin) -> list[Fault]:
    """Find uses of LAST_INSERT_ID() or ROW_COUNT() that reach a server, maybe on another client's connection."""
    found = await admin.query(
        "SELECT username, MIN(digest_text) AS text FROM stats_mysql_query_digest WHERE hostgroup >= 0"
        " AND (digest_text LIKE '%LAST_INSERT_ID()%' OR digest_text LIKE '%ROW_COUNT()%') AND username NOT IN"
        " (SELECT username FROM runtime_mysql_query_rules WHERE active = 1 AND multiplex = 0 AND username NOT NULL)"
        " GROUP BY username LIMIT 5"
    )
    return [
        Fault(
            "last_statement",
            f"{row['username']!r} runs `{row['text'][:80]}`, which outside a transaction may get a wrong value",
            advice="run it in one transaction with the statement before, or give that user a rule with multiplex = 0",
        )
        for row in found
    ]


def _as_number(value: str) -> str:
    return {"true": "1", "false": "0"}.get(value.lower(), value)


def _was_started_with_initial(port: int) -> bool:
    pids = {
        connection.pid
        for connection in psutil.net_connections("tcp")
        if connection.status == "LISTEN" and connection.laddr and connection.laddr.port == port
    }
    return any(
        "--initial" in (process.info["cmdline"] or ())
        for process in psutil.process_iter(["cmdline"])
        if process.pid in pids
    )
