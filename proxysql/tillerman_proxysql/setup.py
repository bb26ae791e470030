"""What in ProxySQL's set-up fights the agent or doubles writes, and the variable behind the backstop."""

import asyncio
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tillerman_core.observation import ServerError
from tillerman_core.settings.values import Address
from tillerman_core.trust import if_offered
from tillerman_mysql.connection import Connection, Login, table_name
from tillerman_proxysql.admin import MONITORED_TABLES, TIMEOUT, Admin
from tillerman_proxysql.rows import ServerRow, among, as_configured, quote, read_row

HEARTBEAT_VARIABLE = "mysql-monitor_replication_lag_use_percona_heartbeat"
SERVER_SYNC_VARIABLE = "admin-cluster_mysql_servers_diffs_before_sync"
TAKE_OVER = "run `tillerman agent take-over`"
NEEDED = {
    "mysql-query_retries_on_failure": ("0", "ProxySQL would run an in-flight write again on the next writer"),
    "mysql-auto_increment_delay_multiplex": ("0", "after an INSERT, an idle client would hold up a switchover"),
    "mysql-handle_warnings": ("0", "after a warning, an idle client would hold up a switchover"),
    "mysql-query_digests": ("true", "ProxySQL would not see a session's state, and so lose it without an error"),
    "mysql-multiplexing": ("true", "every client would hold up a switchover"),
}


@dataclass(frozen=True)
class Fault:
    check: str
    harm: str
    # The fix is a variable and its value, or statements, or what a person has to do.
    variable: tuple[str, str] | None = None
    statements: tuple[str, ...] = ()
    advice: str = ""

    @property
    def fix(self) -> tuple[str, ...]:
        if self.variable is None:
            return self.statements
        name, value = self.variable
        word = value if value.isalnum() else quote(value)
        return f"SET {name} = {word}", "LOAD MYSQL VARIABLES TO RUNTIME", "SAVE MYSQL VARIABLES TO DISK"

    def __str__(self) -> str:
        return f"{self.harm}; {self.advice or 'run ' + '; '.join(self.fix)}"


def published(what: str, statement: str) -> tuple[str, ...]:
    return statement, f"LOAD MYSQL {what} TO RUNTIME", f"SAVE MYSQL {what} TO DISK"


async def of_the_proxy(admin: Admin, variables: Mapping[str, str]) -> list[Fault]:
    faults = [
        Fault(name.removeprefix("mysql-"), harm, (name, value))
        for name, (value, harm) in NEEDED.items()
        if variables.get(name, value) != value
    ]
    if await copies_servers_from_peers(admin, variables):
        advice = f"{TAKE_OVER} on each host, which sets {SERVER_SYNC_VARIABLE} = 0. Users and rules still sync"
        faults.append(
            Fault("cluster_sync", "ProxySQL Cluster would copy a peer's servers over the agent's", advice=advice)
        )
    return faults


async def copies_servers_from_peers(admin: Admin, variables: Mapping[str, str]) -> bool:
    return variables.get(SERVER_SYNC_VARIABLE, "0") != "0" and bool(
        await admin.query("SELECT 1 FROM runtime_proxysql_servers")
    )


async def of_a_cluster(admin: Admin, hostgroups: Sequence[int]) -> list[Fault]:
    faults, writer = [], hostgroups[0]
    for table in await admin.tables_with_rows(MONITORED_TABLES):
        if await admin.query(f"SELECT 1 FROM runtime_{table} WHERE {naming(hostgroups)}"):
            harm = f"a row of {table} makes ProxySQL move servers between the agent's hostgroups too"
            removal = published("SERVERS", f"DELETE FROM {table} WHERE {naming(hostgroups)}")
            fix = Fault("monitored_hostgroups", harm, statements=removal)
            faults.append(replace(fix, statements=(), advice=TAKE_OVER) if table == MONITORED_TABLES[0] else fix)
    for rule in await admin.query(
        "SELECT rule_id, retries FROM runtime_mysql_query_rules WHERE active = 1 AND (mirror_hostgroup = "
        f"{writer} OR retries > 0 AND IFNULL(destination_hostgroup, {writer}) = {writer}) LIMIT 5"
    ):
        column, number = "retries" if int(rule["retries"] or 0) else "mirror_hostgroup", int(rule["rule_id"])
        change = published("QUERY RULES", f"UPDATE mysql_query_rules SET {column} = NULL WHERE rule_id = {number}")
        faults.append(Fault("rule_repeats_writes", f"query rule {number} can run a write twice", statements=change))
    for user in await admin.query(
        "SELECT DISTINCT username FROM runtime_mysql_users"
        f" WHERE fast_forward = 1 AND default_hostgroup = {writer} LIMIT 5"
    ):
        name = user["username"]
        change = published("USERS", f"UPDATE mysql_users SET fast_forward = 0 WHERE username = {quote(name)}")
        faults.append(Fault("fast_forward", f"the clients of {name!r} would hold up a switchover", statements=change))
    for table in await admin.tables_with_rows(["mysql_hostgroup_attributes"]):
        attributes = await admin.query(f"SELECT * FROM runtime_{table} WHERE hostgroup_id = {writer}")
        for assignment, harm in _overrides(attributes[0]) if attributes else ():
            update = f"UPDATE {table} SET {assignment} WHERE hostgroup_id = {writer}"
            harm = f"in hostgroup {writer}, {harm}"
            faults.append(Fault("hostgroup_attributes", harm, statements=published("SERVERS", update)))
    return faults


def _overrides(attributes: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The fix and the harm for each of a hostgroup's attributes that undoes a variable of NEEDED."""
    if attributes["multiplex"] == "0":
        yield "multiplex = 1", NEEDED["mysql-multiplexing"][1]
    if re.search(r'"handle_warnings"\s*:\s*1', attributes.get("hostgroup_settings") or ""):
        yield (
            "hostgroup_settings = JSON_REMOVE(hostgroup_settings, '$.handle_warnings')",
            NEEDED["mysql-handle_warnings"][1],
        )


def naming(hostgroups: Sequence[int]) -> str:
    return f"{among(hostgroups, 'writer_hostgroup')} OR {among(hostgroups, 'reader_hostgroup')}"


async def obstacles_to_heartbeat(
    admin: Admin, variables: Mapping[str, str], view: str, ours: Sequence[int]
) -> list[str] | None:
    """Why the monitor could not use `view` on some server. None if none of our own servers answers.

    The variable applies to every server with a lag limit, in any cluster, so each is queried as the monitor would. A
    dead server of our own is no obstacle: the others show whether the set-up works.
    """
    found = await admin.query(f"SELECT * FROM runtime_mysql_servers WHERE max_replication_lag > 0 OR {among(ours)}")
    rows = as_configured(map(read_row, found))
    query = f"SELECT MAX(TIMESTAMPDIFF(SECOND, ts, SYSDATE(6))) FROM {table_name(view)}"

    async def ask(row: ServerRow) -> list[str] | None:
        address = Address(row.host, row.port)
        login = Login(address, variables["mysql-monitor_username"], variables["mysql-monitor_password"], if_offered())
        try:
            connection = await Connection.open(login, TIMEOUT)
            try:
                lag = await connection.value(query)
            finally:
                connection.quit()
        except ServerError as error:
            is_dead = row.hostgroup in ours and not error.answered
            return None if is_dead else [f"{address} in hostgroup {row.hostgroup}: {error}"]
        if lag is None or (row.hostgroup not in ours and abs(lag) > row.max_replication_lag):
            state = "empty" if lag is None else f"{lag} s old"
            return [f"{address} in hostgroup {row.hostgroup} would be shunned, as the view is {state} there"]
        return []

    answers = await asyncio.gather(*map(ask, rows))
    if all(answer is None for row, answer in zip(rows, answers, strict=True) if row.hostgroup in ours):
        return None
    return [obstacle for answer in answers for obstacle in answer or []]
