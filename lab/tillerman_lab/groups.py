"""A lab's servers as members of Galera, or of a Group Replication."""

import time
import uuid

from tillerman_lab import access
from tillerman_lab.model import Lab
from tillerman_lab.processes import wait_for
from tillerman_mysql.connection import quote

_GROUP_PORT = 33061


def galera_options(lab: Lab, name: str, server_id: int) -> str:
    """Galera's timeouts are its defaults."""
    addresses = ",".join(lab.nodes[member].address for member in lab.names("database"))
    return f"""[mysqld]
server_id = {server_id}
binlog_format = ROW
innodb_autoinc_lock_mode = 2
wsrep_on = ON
wsrep_provider = {lab.programs["galera"]}
wsrep_provider_options = "gcache.size=32M"
wsrep_cluster_address = gcomm://{addresses}
wsrep_node_name = {name}
wsrep_node_address = {lab.nodes[name].address}
wsrep_slave_threads = 4
wsrep_sst_method = mariabackup
wsrep_sst_auth = {lab.admin.user}:{lab.admin.password}
"""


def time_of_view_without(lab: Lab, lost: str) -> float:
    """The last moment at which a survivor still showed the old view."""
    survivor = next(name for name in lab.names("database") if name != lost)
    asked = [time.monotonic()]
    with access.as_admin(lab, survivor) as connection:

        def has_shrunk() -> bool:
            asked.append(time.monotonic())
            [row] = access.execute(connection, "SHOW GLOBAL STATUS LIKE 'wsrep_cluster_size'")
            return int(row["Value"]) < lab.options.servers

        wait_for("Galera's new view", has_shrunk, pause=0.01)
    return asked[-2]


def group_options(lab: Lab, name: str) -> str:
    seeds = ",".join(f"{lab.nodes[member].address}:{_GROUP_PORT}" for member in lab.names("database"))
    return f"""plugin_load_add = group_replication.so
report_host = {lab.nodes[name].address}
group_replication_group_name = {uuid.uuid5(uuid.NAMESPACE_URL, str(lab.folder))}
group_replication_local_address = {lab.nodes[name].address}:{_GROUP_PORT}
group_replication_group_seeds = {seeds}
group_replication_start_on_boot = OFF
group_replication_recovery_get_public_key = ON
group_replication_message_cache_size = 128M
"""


def form_group(lab: Lab) -> None:
    for name in lab.names("database"):
        account, is_first = lab.accounts[f"repl_{name}"], name == lab.names("database")[0]
        access.sql(
            lab,
            name,
            f"CHANGE REPLICATION SOURCE TO SOURCE_USER = {quote(account.user)},"
            f" SOURCE_PASSWORD = {quote(account.password)} FOR CHANNEL 'group_replication_recovery'",
            f"SET GLOBAL group_replication_bootstrap_group = {int(is_first)}",
            "START GROUP_REPLICATION",
            "SET GLOBAL group_replication_bootstrap_group = 0",
            "SET PERSIST group_replication_start_on_boot = 1",
        )
    online = "SELECT 1 FROM performance_schema.replication_group_members WHERE MEMBER_STATE = 'ONLINE'"
    wait_for("the group", lambda: len(access.sql(lab, "db1", online)) == lab.options.servers)
