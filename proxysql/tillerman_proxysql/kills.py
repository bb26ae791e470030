"""Where ProxySQL sends KILL to a server by itself.

On MariaDB, killing a commit that waits for a replica tells the others of its commit group OK, though no replica has
their rows. MySQL keeps a killed commit waiting, and Galera has no such wait.
"""

from collections.abc import Mapping

from tillerman_core.route import Route
from tillerman_proxysql.admin import Admin
from tillerman_proxysql.setup import Fault, published

VARIABLE = "mysql-kill_backend_connection_when_disconnect"
_HARM = "and on MariaDB that can acknowledge other clients' writes that no replica has"
# Neither can be turned off. These are ProxySQL's defaults, in milliseconds.
_TIMEOUTS = {"mysql-default_query_timeout": 86_400_000, "mysql-max_transaction_time": 14_400_000}


def could_lose_writes(route: Route) -> bool:
    return route.topology == "replication" and any(server.flavor == "mariadb" for server in route.servers.values())


def must_be_prevented(route: Route) -> bool:
    """Whether ProxySQL must send no KILL. Only in manual and auto mode does tillerman keep commits waiting."""
    return could_lose_writes(route) and route.mode in ("manual", "auto")


async def on_disconnect(admin: Admin, variables: Mapping[str, str]) -> list[Fault]:
    if VARIABLE not in variables:
        return []
    saved = await admin.query(f"SELECT variable_value FROM disk.global_variables WHERE variable_name = '{VARIABLE}'")
    if variables[VARIABLE] != "false":
        when = ""
    elif not saved or saved[0]["variable_value"].lower() not in ("false", "0"):
        when = "after a restart, "
    else:
        return []
    harm = f"{when}ProxySQL kills the statement of a client that hangs up, {_HARM}"
    return [Fault("kill_on_disconnect", harm, (VARIABLE, "false"))]


def on_timeouts(variables: Mapping[str, str]) -> list[Fault]:
    return [
        Fault("kill_on_timeout", f"{name} has ProxySQL kill a commit after {limit} ms, {_HARM}", (name, str(usual)))
        for name, usual in _TIMEOUTS.items()
        if (limit := int(variables.get(name, usual))) < usual
    ]


async def by_rules(admin: Admin, writer_hostgroup: int) -> list[Fault]:
    """Find query rules whose timeout could kill a commit. Skip those for other hostgroups, or plainly for reads."""
    only_reads = " OR ".join(
        f"IFNULL({column}, '') LIKE '^SELECT%' AND {column} NOT LIKE '%|%'"
        for column in ("match_digest", "match_pattern")
    )
    found = await admin.query(
        "SELECT rule_id, timeout FROM runtime_mysql_query_rules WHERE active = 1 AND timeout > 0"
        f" AND IFNULL(destination_hostgroup, {writer_hostgroup}) = {writer_hostgroup}"
        f" AND (negate_match_pattern = 1 OR NOT ({only_reads})) ORDER BY rule_id LIMIT 5"
    )
    faults = []
    for rule in found:
        number = int(rule["rule_id"])
        harm = f"query rule {number} has ProxySQL kill a commit after {int(rule['timeout'])} ms, {_HARM}"
        change = published("QUERY RULES", f"UPDATE mysql_query_rules SET timeout = NULL WHERE rule_id = {number}")
        faults.append(Fault("kill_by_rule", harm, statements=change))
    return faults
