"""The lab's own servers and ProxySQL, with nothing of tillerman's running."""

from collections.abc import Callable

from tillerman_lab import access, estate, lifecycle, settings
from tillerman_lab.bench.contender import PRIMARY
from tillerman_lab.databases import Seeds
from tillerman_lab.model import READER_HOSTGROUP, WRITER_HOSTGROUP, Lab
from tillerman_lab.processes import wait_for
from tillerman_mysql.dialect import NO_TIMEOUT
from tillerman_mysql.mariadb import Mariadb
from tillerman_mysql.mysql import Mysql


def semi_sync(lab: Lab) -> tuple[str, str]:
    """How the variables of the source's side begin, and those of the replica's."""
    words = ("source", "replica") if lab.options.database == "mysql" else ("master", "slave")
    return f"rpl_semi_sync_{words[0]}", f"rpl_semi_sync_{words[1]}"


def build_cluster(lab: Lab, seeds: Seeds, *first: str, **source_options: float) -> None:
    """Semi-sync is as tillerman sets it, so that each contender's commits cost the same until the fault."""
    lifecycle.build_servers(lab, seeds)
    source, replica = semi_sync(lab)
    wait_point = (Mysql if lab.options.database == "mysql" else Mariadb).wait_point
    waits = f"SET GLOBAL {source}_timeout = {NO_TIMEOUT}, GLOBAL {source}_wait_point = {wait_point}"
    source_options |= {"ssl": 1} if lab.options.tls else {}
    primary, *replicas = lab.names("database")
    access.sql(lab, primary, *first, waits, f"SET GLOBAL {source}_enabled = 1")
    for name in replicas:
        change = estate.change_source(lab, primary, lab.accounts[f"repl_{name}"], **source_options)
        access.sql(lab, name, *first, waits, f"SET GLOBAL {replica}_enabled = 1", change, "START REPLICA")
    connected = f"SHOW STATUS LIKE '{source}_clients'"
    wait_for("the replicas to connect", lambda: int(access.sql(lab, primary, connected)[0]["Value"]) == len(replicas))
    access.sql(lab, primary, "SET GLOBAL read_only = 0")
    # An account's first login to MySQL is slow, and needs a public key that orchestrator does not ask for.
    for name in lab.names("database"):
        for account in (lab.app, *(lab.accounts[f"repl_{other}"] for other in lab.names("database"))):
            access.connect(lab, lab.nodes[name].address, 3306, account).close()


def start_proxysql(lab: Lab, *statements: str, **variables: object) -> None:
    """On each proxy host, with the first server as the writer. `statements` may change the servers' tables."""
    rows = ", ".join(
        f"({WRITER_HOSTGROUP if name == PRIMARY else READER_HOSTGROUP}, '{lab.nodes[name].address}')"
        for name in lab.names("database")
    )
    setup = [
        *(f"SET mysql-{name} = '{value}'" for name, value in variables.items()),
        "LOAD MYSQL VARIABLES TO RUNTIME",
        f"INSERT INTO mysql_servers (hostgroup_id, hostname) VALUES {rows}",
        *statements,
        "LOAD MYSQL SERVERS TO RUNTIME",
    ]
    for name in lab.names("proxy"):
        settings.write_proxysql(lab, lab.folder / name)
        lifecycle.start_process(lab, name, "proxy")
    for name in lab.names("proxy"):
        wait_for("ProxySQL to start", lambda: access.proxysql_admin(lab, name, "SELECT 1"))  # noqa: B023
        access.proxysql_admin(lab, name, *setup)


def write_quick_keepalived(lab: Lab, name: str, checks_the_proxy: bool = False) -> None:
    estate.write_from_template(lab, name, "tuned/keepalived.conf", checks_the_proxy=checks_the_proxy)


def raise_address(lab: Lab, write_settings: Callable[[Lab, str], None] = write_quick_keepalived) -> None:
    for name in lab.names("proxy"):
        write_settings(lab, name)
        lifecycle.start_process(lab, name, "keepalived")
    wait_for("a write through the floating IP", lambda: access.writer_behind(lab), pause=0.2)
