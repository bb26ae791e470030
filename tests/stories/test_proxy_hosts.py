import re

import pytest

from tests.chats import Webhook
from tests.support import (
    HOSTS,
    INSERT,
    assert_nothing_lost,
    cli,
    configure,
    edited,
    event,
    on_host,
    one_message,
    other,
    outlast,
    post,
    problem,
    proxysql_admin,
    reads_go_to,
    refusal,
    run,
    stop,
    until,
    until_held_by,
    until_replaced,
    who_serves,
    writes_go_to,
)
from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle, processes
from tillerman_lab.client import CheckingClient
from tillerman_lab.network import holders
from tillerman_lab.processes import wait_for
from tillerman_proxysql.setup import SERVER_SYNC_VARIABLE


def test_restarted_proxy_gets_the_writer_that_it_missed(make_lab, proxy):
    lab = make_lab(proxy=proxy)
    spare = other(holders(lab)[0])
    stop(lab, spare, "proxy")
    faults.kill(lab, "db1")
    primary = until_replaced(lab, "db1")["primary"]
    lifecycle.start(lab, spare)
    wait_for("the new writer", lambda: who_serves(lab, spare, lab.write_port) == {primary})


@pytest.mark.one_proxy
@pytest.mark.shares_lab
def test_traffic_and_lag_policy_outlive_the_controller_and_an_agent_restart(make_lab, proxy):
    lab = make_lab(proxy=proxy)
    [holder] = holders(lab)
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        stop(lab, "ctl1", "controller")
        stop(lab, holder, "agent")
        lifecycle.start(lab, holder)
        with faults.lagging(lab, "db3"):
            reads_go_to(lab, {"db2"})
        reads_go_to(lab, {"db2", "db3"})
        lifecycle.start(lab, "ctl1")
        lifecycle.wait_until_ready(lab)
        client.wait_for_writes()
        assert_nothing_lost(client)
    assert (client.failed_writes, client.failed_reads, holders(lab)) == (0, 0, [holder])
    assert access.status(lab)["epoch"] == 1


@pytest.mark.one_proxy
def test_agent_that_is_cut_off_from_the_controller_follows_the_journal(make_lab, database, proxy):
    lab = make_lab(database, proxy=proxy)
    faults.cut(lab, "proxy2", ["ctl1"])
    faults.kill(lab, "db1")
    primary = until_replaced(lab, "db1")["primary"]
    writes_go_to(lab, "proxy2", primary)
    wait_for("the row to be kept", lambda: f"epoch 2, and the writer is {primary}" in on_host(lab, "proxy2", "status"))


def test_hold_lapses_when_the_controller_dies_in_it(make_lab):
    lab = make_lab(proxy="proxysql")
    with CheckingClient(lab) as client, access.connect(lab, lab.vip, lab.write_port, lab.app) as slow:
        access.execute(slow, "BEGIN", INSERT)
        post(lab, "switchover")
        held = "SELECT 1 FROM runtime_mysql_servers WHERE hostgroup_id = 10 AND status = 'OFFLINE_SOFT'"
        wait_for("the hold", lambda: all(proxysql_admin(lab, host, held) for host in HOSTS))
        stop(lab, "ctl1", "controller")
        client.wait_for_writes()
    assert client.failed_writes == 0


def test_with_no_controller_the_agents_page_with_a_way_out_that_works(make_lab, database):
    with Webhook() as chat:
        lab = make_lab(database, alert_url=chat.url)

        def page(title):
            def from_both():
                found = [
                    one
                    for one in chat.messages
                    if one["title"] == f"tillerman lab: {title}" and one["type"] == "failure"
                ]
                return found if {re.search(r"on (\w+):", one["message"])[1] for one in found} == set(HOSTS) else None

            return wait_for(f"both agents to page {title}", from_both)[0]["message"]

        stop(lab, "ctl1", "controller")
        stop(lab, "db2", "database")
        stop(lab, "db3", "database")
        access.sql(lab, "db1", re.search(r"SET GLOBAL \w+ = 0", page("writes blocked"))[0])
        with CheckingClient(lab, writers=1, readers=0) as client:
            client.wait_for_writes(5)

            stop(lab, "db1", "database")
            assert "tillerman agent pin-writer lab SERVER" in page("no writer")
            lifecycle.start(lab, "db2")
            access.sql(lab, "db2", "STOP REPLICA", "SET GLOBAL read_only = 0")
            for host in HOSTS:
                on_host(lab, host, "pin-writer", "lab", "db2", "--yes")
            client.wait_for_writes(5)


def test_pause_and_pin_outlast_a_restart_and_are_alerted(any_lab):
    lab = any_lab
    [first] = holders(lab)
    assert "leaves the routing of lab alone" in on_host(lab, first, "pause", "--reason", "editing by hand")
    assert "editing by hand" in event(lab, "agent_paused")["message"]
    stop(lab, first, "agent")
    lifecycle.start(lab, first)
    until(lab, lambda now: all(one["connected"] for one in now["agents"]))
    assert refusal(post(lab, "switchover")) == "agent_paused"
    faults.kill(lab, "db1")
    primary = until_replaced(lab, "db1")["primary"]
    until_held_by(lab, other(first))
    assert {one["name"]: one["writer"] for one in access.status(lab)["agents"]} == {first: "db1", other(first): primary}
    assert "routes lab again" in on_host(lab, first, "resume")
    writes_go_to(lab, first, primary)
    assert "is not paused for lab" in on_host(lab, first, "resume")

    replica = "db3" if primary == "db2" else "db2"
    stop(lab, first, "agent")
    assert "when it runs" in on_host(lab, first, "pin-writer", "lab", replica, "--yes")
    lifecycle.start(lab, first)
    writes_go_to(lab, first, replica)
    assert f"to {replica}" in event(lab, "writer_pinned")["message"]
    on_host(lab, first, "unpin-writer", "lab")
    writes_go_to(lab, first, primary)


def test_follow_mode_follows_a_promotion_by_hand_and_changes_no_server(lab):
    configure(lab, mode="follow")
    for name in lab.names("database"):
        access.sql(
            lab, name, f"SET GLOBAL general_log_file = '{lab.folder / name}/all.log'", "SET GLOBAL general_log = 1"
        )
    source = "source" if lab.options.database == "mysql" else "master"
    by_hand = {
        "db1": [f"SET GLOBAL rpl_semi_sync_{source}_enabled = 0", "SET GLOBAL read_only = 1"],
        "db2": ["STOP REPLICA", "SET GLOBAL read_only = 0"],
        "db3": ["FLUSH PRIVILEGES"],
    }
    for name, statements in by_hand.items():
        access.sql(lab, name, *statements)
    for host in HOSTS:
        writes_go_to(lab, host, "db2")
    assert event(lab, "errant_transactions", server="db3")
    assert refusal(post(lab, "switchover")) == "mode_forbids"
    for name, statements in by_hand.items():
        log = (lab.folder / name / "all.log").read_text(errors="replace")
        of_replicas = re.findall(r"(\d+) Connect\trepl_", log)
        logged = [query for thread, query in re.findall(r"(\d+) Query\t(.*)", log) if thread not in of_replicas]
        reading = (
            r"\s*(SELECT|SHOW|SET (SESSION|NAMES|AUTOCOMMIT|wait_timeout|@[a-z])|BEGIN|COMMIT|REPLACE INTO `meta`)"
        )
        assert [one for one in logged if not re.match(reading, one, re.IGNORECASE)] == statements


def test_edit_by_hand_is_reverted_with_an_event(make_lab):
    lab = make_lab(proxy="proxysql")
    # While the readers of a new lab are ramped up, the right weights are others.
    configure(lab, ramp=0)
    lifecycle.wait_until_ready(lab)
    reads_go_to(lab, {"db2", "db3"})
    proxysql_admin(lab, "proxy1", "UPDATE mysql_servers SET weight = 99", "LOAD MYSQL SERVERS TO RUNTIME")
    assert "db2 ONLINE, weight 1" in event(lab, "edit_reverted")["message"]


def test_proxy_that_restarts_with_an_older_writer_gets_no_write_acknowledged_there(make_lab, database):
    lab = make_lab(database, proxy="proxysql")
    [first] = holders(lab)
    stop(lab, first, "agent")
    stop(lab, first, "proxy")
    faults.cut(lab, "db1", ["ctl1", "db2", "db3"])
    primary = until_replaced(lab, "db1")["primary"]
    processes.start(lab.nodes[first], "proxy", lifecycle.command_of(lab, first, "proxy"))
    writes_go_to(lab, first, "db1")
    with (
        pytest.raises(TillermanError),
        access.connect(lab, lab.nodes[first].address, lab.write_port, lab.app, 2) as client,
    ):
        access.execute(client, INSERT)
    until_held_by(lab, other(first))
    lifecycle.start(lab, first)
    writes_go_to(lab, first, primary)


def test_two_clusters_behind_one_proxy_are_routed_apart(make_lab):
    lab = make_lab(proxy="proxysql", servers=4)
    run(lab, "server", "remove", "lab", "db4", "--yes")
    until(lab, lambda now: len(now["servers"]) == 3)
    access.sql(lab, "db4", "STOP REPLICA", "RESET REPLICA ALL", "SET GLOBAL read_only = 0")
    with edited(lab, "ctl1", "controller") as settings:
        own = {"mode": "follow", "servers": {"db4": {"host": lab.nodes["db4"].address}}}
        settings["clusters"]["second"] = settings["clusters"]["lab"] | own
    with edited(lab, "proxy1", "agent") as settings:
        settings["clusters"]["second"] = settings["clusters"]["lab"] | {"writer_hostgroup": 30, "reader_hostgroup": 40}

    def writers():
        query = "SELECT * FROM runtime_mysql_servers WHERE hostgroup_id IN (10, 30) AND status = 'ONLINE' ORDER BY 1"
        return [f"db{row['hostname'][-1]}" for row in proxysql_admin(lab, "proxy1", query)]

    wait_for("both writers", lambda: writers() == ["db1", "db4"])
    until(lab, lambda now: now["failover_ready"]["ready"])
    faults.kill(lab, "db1")
    primary = until_replaced(lab, "db1")["primary"]
    wait_for("one new writer", lambda: writers() == [primary, "db4"])


def test_clustered_proxysqls_sync_users_and_rules_and_a_failover_sets_off_no_loop(make_lab):
    lab = make_lab(proxy="proxysql")
    login = lab.accounts["proxy_admin"]
    peers = ", ".join(f"('{lab.nodes[host].address}', 6032)" for host in HOSTS)
    for host in HOSTS:
        proxysql_admin(
            lab,
            host,
            f"SET admin-cluster_username = '{login.user}'",
            f"SET admin-cluster_password = '{login.password}'",
            "SET admin-cluster_check_interval_ms = 100",
            f"SET admin-mysql_ifaces = '127.0.0.1:6032;{lab.nodes[host].address}:6032'",
            "LOAD ADMIN VARIABLES TO RUNTIME",
            f"INSERT INTO proxysql_servers (hostname, port) VALUES {peers}",
            "INSERT INTO mysql_replication_hostgroups (writer_hostgroup, reader_hostgroup) VALUES (10, 20)",
            "LOAD PROXYSQL SERVERS TO RUNTIME",
            "LOAD MYSQL SERVERS TO RUNTIME",
        )
    # An agent's check may fall between two of those statements.
    problem(lab, "ProxySQL Cluster would copy")
    problem(lab, "a row of mysql_replication_hostgroups")
    pairs = "SELECT 1 FROM runtime_mysql_replication_hostgroups"
    sync = f"SELECT 1 FROM runtime_global_variables WHERE variable_name = '{SERVER_SYNC_VARIABLE}' AND variable_value"
    wait_for("both on both", lambda: all(proxysql_admin(lab, host, one) for host in HOSTS for one in (pairs, sync)))
    assert "out of mysql_replication_hostgroups" in on_host(lab, "proxy1", "take-over")
    # Its peer may have copied either change by now, and then has less to say.
    on_host(lab, "proxy2", "take-over")
    assert not any(proxysql_admin(lab, host, query) for host in HOSTS for query in (pairs, sync))
    until(lab, lambda now: not now["problems"])

    proxysql_admin(
        lab,
        "proxy1",
        "INSERT INTO mysql_users (username, password) VALUES ('late', 'late')",
        "INSERT INTO mysql_query_rules (rule_id, active, username) VALUES (77, 1, 'late')",
        "LOAD MYSQL USERS TO RUNTIME",
        "LOAD MYSQL QUERY RULES TO RUNTIME",
    )
    for table in ("users", "query_rules"):
        query = f"SELECT 1 FROM runtime_mysql_{table} WHERE username = 'late'"
        wait_for(f"the {table} to sync", lambda query=query: proxysql_admin(lab, "proxy2", query))

    faults.kill(lab, "db1")
    primary = until_replaced(lab, "db1")["primary"]

    def loads():
        query = "SELECT version FROM runtime_checksums_values WHERE name = 'mysql_servers'"
        return [proxysql_admin(lab, host, query) for host in HOSTS]

    wait_for("the writes to end", lambda: loads() == (outlast(4) or loads()), seconds=20)
    assert [who_serves(lab, host, lab.write_port) for host in HOSTS] == [{primary}] * 2

    # From another host it cannot reach the admin port, and must leave the agent at work.
    config = ["--config", lab.folder / "proxy1" / "agent.toml"]
    assert "refused" in one_message(cli(lab, "agent", "hand-back", *config), 1)
    assert "paused" not in on_host(lab, "proxy1", "status")
    assert "add --yes" in cli(lab, "agent", "pin-writer", "lab", primary, *config).stderr
    on_host(lab, "proxy1", "pin-writer", "lab", primary, "--yes")
    assert "unpin-writer" in one_message(cli(lab, "agent", "hand-back", *config), 2)
    on_host(lab, "proxy1", "unpin-writer", "lab")
    proxysql_admin(
        lab, "proxy1", "SET admin-cluster_mysql_servers_diffs_before_sync = 900", "LOAD ADMIN VARIABLES TO RUNTIME"
    )

    said = on_host(lab, "proxy1", "hand-back")
    assert "diffs_before_sync" not in said
    assert "agent resume" in one_message(cli(lab, "agent", "unpin-writer", "lab", *config), 2)
    assert "monitor moves its servers again" in said
    assert "use_percona_heartbeat is '' again" in said
    assert proxysql_admin(lab, "proxy1", pairs)
    assert "handed back" in problem(lab, "the agent was paused")
    writes_go_to(lab, "proxy1", primary)

    # A take-over ends the pause of a hand-back, and not a person's own.
    on_host(lab, "proxy2", "pause", "--reason", "mine")
    assert ["agent resume" in on_host(lab, host, "take-over") for host in HOSTS] == [False, True]
    until(lab, lambda now: ["mine" in one for one in now["problems"] if "paused" in one] == [True])
