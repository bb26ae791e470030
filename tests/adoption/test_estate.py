"""From an estate as it is found to protected, and back."""

import json
import re
import threading
from contextlib import contextmanager

import pytest

from tests.adoption import person
from tests.adoption.person import config_of, findings, on
from tests.support import (
    HOSTS,
    INSERT,
    assert_nothing_lost,
    events,
    post,
    replication,
    run,
    stop,
    until,
    until_replaced,
    until_whole,
)
from tillerman_lab import access, faults, lifecycle, settings
from tillerman_lab.client import CheckingClient
from tillerman_lab.network import holders
from tillerman_lab.processes import wait_for

SERVERS = ("db1", "db2", "db3")
# These change by themselves.
_MOVING = re.compile(r"gtid_|timestamp|rand_seed|pseudo_thread|innodb_buffer_pool_.*status")


@contextmanager
def watching_the_address(lab):
    counts, ended = set(), threading.Event()

    def watch():
        while not ended.wait(0.02):
            # The hosts are read one after the other, so only what is seen twice was so at one moment.
            counts.add(len(set(holders(lab)) & set(holders(lab))))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield counts
    finally:
        ended.set()
        thread.join()


def of_proxies(lab, *tables):
    return [
        access.proxysql_admin(lab, host, f"SELECT * FROM {table} ORDER BY 1, 2") for host in HOSTS for table in tables
    ]


def variables(lab):
    found = {
        (name, row["Variable_name"]): row["Value"]
        for name in SERVERS
        for row in access.sql(lab, name, "SHOW GLOBAL VARIABLES")
        if not _MOVING.match(row["Variable_name"])
    }
    for host in HOSTS:
        rows = access.proxysql_admin(lab, host, "SELECT * FROM runtime_global_variables")
        found |= {(host, row["variable_name"]): row["variable_value"] for row in rows}
    return found


def inventory(lab, name):
    users = access.sql(lab, name, "SELECT User, Host FROM mysql.user ORDER BY 1, 2")
    tables = access.sql(lab, name, "SHOW TABLES FROM percona")
    return users, tables, access.sql(lab, name, "SHOW DATABASES"), access.sql(lab, name, "SHOW GRANTS FOR monitor")


def channel(lab, name):
    status = replication(lab, name)
    return [status.get(key) for key in ("Source_User", "Connect_Retry", "Source_Retry_Count", "Replica_SQL_Running")]


def observe(lab):
    before, rows = variables(lab), of_proxies(lab, "mysql_servers")
    made, said = person.init(lab)
    assert "The durability is async, and the mode is observe" in said
    assert "The heartbeat table is percona.heartbeat" in said
    person.install(lab, made)
    until(lab, lambda now: len(now["agents"]) == 2 and access.server(now, "db3")["errant"])
    assert {"errant", "heartbeat_writer", "boot_read_only", "bypass_read_only"} <= {
        one["check"] for one in findings(lab)
    }
    assert (variables(lab), of_proxies(lab, "mysql_servers")) == (before, rows)

    shown = "".join(
        on(lab, node, *person.doctor_arguments(lab, node), "--fix", "--yes", status=(0, 1)) for node in ("ctl1", *HOSTS)
    )
    changed = {key for (_, key), _ in variables(lab).items() - before.items()}
    # MariaDB has two names for this one.
    shown = shown.replace("slave_parallel_threads", "slave_parallel_threads slave_parallel_workers")
    # A plugin brings its variables along.
    assert {key for key in changed if key not in shown and not re.match("rpl_semi_sync|clone_", key)} == set()
    assert "mysql-query_retries_on_failure" in changed
    assert [one for one in findings(lab) if one["safe"]] == []
    assert of_proxies(lab, "mysql_servers") == rows
    person.replace_heartbeat(lab, made)


def follow(lab):
    person.set_mode(lab, "follow")
    for host in HOSTS:
        person.take_over(lab, host)
    wait_for(
        "the hosts to be fit", lambda: all(int((lab.folder / host / "run" / "track").read_text()) > 0 for host in HOSTS)
    )
    person.change_over(lab, lambda host: f"include {lab.folder / host / 'tillerman.conf'}")
    assert [one for host in HOSTS for one in findings(lab, host) if one["severity"] == "error"] == []


def release(lab, own_instances):
    assert "still_running" in on(lab, "ctl1", "release", "--config", config_of(lab, "ctl1"), "--yes", status=(3,))
    assert "WARNING: lab is still in auto" in on(
        lab, "proxy2", "release", "--config", config_of(lab, "proxy2"), "--dry-run"
    )
    person.set_mode(lab, "follow")
    person.change_over(lab, own_instances.get)
    for host in HOSTS:
        on(lab, host, "release", "--config", config_of(lab, host), "--yes")
    for node, process in (("ctl1", "controller"), *((host, "agent") for host in HOSTS)):
        faults.shut_down(lab, node, process)
    shared = lab.folder / "ctl1" / "controller.credentials" / "lab.shared-replication"
    shared.write_text("since changed")
    assert "refuses that password" in on(
        lab, "ctl1", "release", "--config", config_of(lab, "ctl1"), "--yes", status=(2,)
    )
    shared.write_text(lab.replication.password)
    said = on(lab, "ctl1", "release", "--config", config_of(lab, "ctl1"), "--yes")
    assert lab.replication.password not in said
    for name, lines in re.findall(r"option file of (\w+), set:\n((?:    .*\n)+)", said):
        person.set_options(lab, name, *map(str.strip, lines.splitlines()))
    for name in SERVERS:
        stop(lab, name, "heartbeat")
        (lab.folder / name / "heartbeat.conf").unlink()
    del lab.nodes["db1"].pidfiles["old-heartbeat"]
    assert "as they were found" in on(lab, "ctl1", "release", "--config", config_of(lab, "ctl1"), "--yes")


@pytest.mark.timeout(900)
@pytest.mark.one_database
def test_estate_is_adopted_under_load_survives_a_killed_primary_and_is_released(make_lab, database):
    lab = make_lab(database, "proxysql", unmanaged=True)
    access.sql(lab, "db1", "CREATE USER repl@'192.0.2.%'", "GRANT REPLICATION SLAVE ON *.* TO repl@'192.0.2.%'")
    own_instances = {
        host: re.search(r"(?s)vrrp_instance.*", (lab.folder / host / "keepalived.conf").read_text())[0]
        for host in HOSTS
    }
    proxies_tables = [
        f"{copy}mysql_{table}"
        for copy in ("", "runtime_", "disk.")
        for table in ("users", "query_rules", "replication_hostgroups")
    ]
    found = of_proxies(lab, *proxies_tables), inventory(lab, "db1"), channel(lab, "db2")
    proxies_variables = {key: value for key, value in variables(lab).items() if key[0] in HOSTS}
    appliers = {key: value for key, value in variables(lab).items() if "_parallel_" in key[1]}

    with watching_the_address(lab) as holder_counts, CheckingClient(lab) as client:
        observe(lab)
        follow(lab)
        assert (client.failed_writes, client.last_error, events(lab, "agent_paused")) == (0, "", [])
        person.manage(lab)
        print(cost := person.make_lossless(lab))
        assert re.search(r"is lossless. A commit takes [\d.]+ ms .* it took [\d.]+ ms", cost)
        own = access.sql(lab, "db3", "SELECT Host FROM mysql.user WHERE User = 'tillerman_repl_1' ORDER BY 1")
        assert own == [{"Host": "%"}, {"Host": "192.0.2.%"}]
        person.set_mode(lab, "auto")
        lifecycle.wait_until_ready(lab)
        assert [one for one in findings(lab) if one["severity"] == "error"] == []
        assert events(lab, "failover") == []

        old = access.status(lab)["primary"]
        faults.kill(lab, old)
        primary = until_replaced(lab, old)["primary"]
        client.wait_for_writes()
        run(lab, "cooldown", "clear", lab.cluster)
        lifecycle.start(lab, old)
        rejoin(lab, old)

        errors = client.failed_writes

        release(lab, own_instances)
        client.wait_for_writes()
        assert_nothing_lost(client, primary)
        assert client.failed_writes == errors, client.last_error
    assert max(holder_counts) == 1

    replicas = [name for name in SERVERS if name != primary]
    assert (of_proxies(lab, *proxies_tables), inventory(lab, primary), channel(lab, replicas[0])) == found
    assert (proxies_variables | appliers).items() <= variables(lab).items()
    wait_for("the replicas", lambda: access.have_equal_rows(lab, list(SERVERS)))
    for name in replicas:
        faults.shut_down(lab, name, "database")
    person.restart(lab, primary)
    wait_for("a write", lambda: access.execute(access.connect(lab, lab.vip, lab.write_port, lab.app), INSERT) == [])


def rejoin(lab, name):
    """It may have died with a write that reached no replica."""

    def settled(now):
        return access.server(now, name)["acker"] or any("quarantined" in one for one in now["problems"])

    if not access.server(until(lab, settled), name)["acker"]:
        if lab.options.database == "mariadb":
            path = config_of(lab, "ctl1")
            command = settings.rebuild_command(lab, "ctl1")
            path.write_text(
                path.read_text().replace('mode = "auto"', f'mode = "auto"\nrebuild_command = {json.dumps(command)}')
            )
            person.reload(lab, "ctl1", "controller")
        wait_for("the rebuild", lambda: post(lab, f"servers/{name}/rebuild").status_code == 202, pause=0.5)
    until_whole(lab)
