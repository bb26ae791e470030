"""Lag, its limits, and the backstop that outlives the agent."""

import pytest

from tests.support import (
    HOSTS,
    cli,
    configure,
    edited,
    event,
    events,
    http_check,
    one_message,
    problem,
    proxysql_admin,
    reads_go_to,
    run,
    stop,
    until,
    who_serves,
    write_on_replica,
)
from tillerman_lab import access, faults, lifecycle, processes
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for

VIEW = "mysql-monitor_replication_lag_use_percona_heartbeat"


def until_limits_are(lab, expected):
    query = "SELECT * FROM runtime_mysql_servers WHERE status = 'ONLINE' ORDER BY hostgroup_id, hostname"

    def limits(host):
        return [int(row["max_replication_lag"]) for row in proxysql_admin(lab, host, query)]

    wait_for(f"the limits {expected}", lambda: all(limits(host) == expected for host in HOSTS))


@pytest.mark.one_database
@pytest.mark.shares_lab
def test_lagging_replica_leaves_the_readers_cuts_no_transaction_and_returns(routed_lab):
    lab = routed_lab
    reads_go_to(lab, {"db2", "db3"})
    sessions = [access.connect(lab, lab.vip, lab.read_port, lab.app) for _ in range(20)]
    where = [access.execute(one, "BEGIN", "SELECT @@server_id AS id")[0]["id"] for one in sessions]
    assert http_check(lab, "proxy1", "/clusters/lab/lag", "HEAD") == 200
    with faults.lagging(lab, "db3"):
        until(lab, lambda now: [agent["readers"] for agent in now["agents"]] == [["db2"], ["db2"]])
        assert access.execute(sessions[where.index(3)], "SELECT @@server_id AS id") == [{"id": 3}]
        assert [who_serves(lab, host, lab.read_port, clients=20) for host in HOSTS] == [{"db2"}, {"db2"}]
        assert access.status(lab)["servers"][2]["lag_seconds"] > 0.5
        paths = ("lag", "lag?max=10m", "servers/db3/reader", "servers/db2/reader", "servers/db1/writer")
        assert [http_check(lab, "proxy1", f"/clusters/lab/{path}") for path in paths] == [503, 200, 503, 200, 200]
    # HAProxy gives each new client to the server with the fewest, so an uneven split of these would hide one.
    for one in sessions:
        one.close()
    reads_go_to(lab, {"db2", "db3"})


@pytest.mark.one_proxy
def test_clients_go_on_with_every_replica_lagging_and_with_no_heartbeat(make_lab, proxy):
    lab = make_lab(proxy=proxy)
    run(lab, "limits", "set", "lab", "--hard-max-lag", "2s")
    with CheckingClient(lab, writers=1) as client:
        with faults.lagging(lab, "db2"), faults.lagging(lab, "db3"):
            reads_go_to(lab, {"db1"})
            event(lab, "no_fit_reader")
        reads_go_to(lab, {"db2", "db3"})
        stop(lab, "db1", "heartbeat")
        event(lab, "heartbeat_stale")
        reads_go_to(lab, {"db2", "db3"})
        client.wait_for_writes(20)
    assert (client.failed_writes, client.failed_reads, client.last_error) == (0, 0, "")
    assert http_check(lab, "proxy1", "/clusters/lab/lag") == 503


def test_lag_is_right_with_a_former_primarys_row_and_a_clock_in_another_zone(any_lab):
    lab = any_lab
    stop(lab, "db1", "heartbeat")
    beats = "REPLACE INTO meta.heartbeat VALUES (NOW(6) + INTERVAL {} HOUR, {})"
    access.sql(lab, "db1", beats.format(-9000, 2), beats.format(9000, 3))
    # The beats are in local time, seven hours from everyone else's.
    settings = lab.folder / "db1" / "heartbeat.conf"
    settings.write_text(settings.read_text().replace("utc\n", ""))
    heartbeat = lifecycle.command_of(lab, "db1", "heartbeat")
    processes.start(lab.nodes["db1"], "heartbeat", ["env", "TZ=XXX-7", *heartbeat])
    skew = "SELECT TIMESTAMPDIFF(MINUTE, UTC_TIMESTAMP(), ts) AS skew FROM meta.heartbeat WHERE server_id = 1"
    wait_for("the beats", lambda: access.sql(lab, "db3", skew)[0]["skew"] > 400)
    with faults.lagging(lab, "db3"):
        reads_go_to(lab, {"db2"})
        assert access.status(lab)["servers"][2]["lag_seconds"] < 600
    reads_go_to(lab, {"db2", "db3"})


@pytest.mark.shares_lab
def test_limit_that_is_set_at_run_time_reaches_every_host_and_outlasts_a_restart(any_lab):
    lab = any_lab
    assert "max_lag 600 s, hard_max_lag 600 s" in run(lab, "limits", "set", "lab", "--max-lag", "10m")
    assert "it has default" in one_message(cli(lab, "limits", "set", "lab", "--group", "x", "--max-lag", "1s"), 2)
    assert "must be a duration" in one_message(cli(lab, "limits", "set", "lab", "--max-lag", "soon"), 2)
    configure(lab)
    assert "Set at run time: max_lag" in run(lab, "status")
    with faults.lagging(lab, "db3"):
        until(lab, lambda now: (now["servers"][2]["lag_seconds"] or 0) > 2)
        reads_go_to(lab, {"db2", "db3"})
        run(lab, "limits", "reset", "lab")
        reads_go_to(lab, {"db2"})
    assert len(events(lab, "limits_changed")) == 2


def test_second_reader_hostgroup_has_its_own_limit_and_a_returning_reader_is_ramped(make_lab):
    lab = make_lab(proxy="proxysql")
    configure(lab, ramp="10m", reader_groups={"reports": {"members": ["db3"], "max_lag": "5m"}})
    assert "reports" in problem(lab, "only one of the controller and the agent")
    with edited(lab, "proxy1", "agent") as settings:
        settings["clusters"]["lab"]["reader_groups"] = {"reports": 30}

    def serving():
        query = "SELECT * FROM runtime_mysql_servers WHERE status = 'ONLINE' AND hostgroup_id > 10"
        rows = proxysql_admin(lab, "proxy1", query)
        return {(int(row["hostgroup_id"]), f"db{row['hostname'][-1]}"): int(row["weight"]) for row in rows}

    with faults.lagging(lab, "db3"):
        wait_for("db3 to serve only reports", lambda: serving() == {(20, "db2"): 1, (30, "db3"): 1})
    wait_for("db3 to return", lambda: serving() == {(20, "db2"): 4, (20, "db3"): 1, (30, "db3"): 1})


@pytest.mark.one_database
def test_backstop_follows_the_limit_and_is_off_without_a_heartbeat(make_lab, database):
    lab = make_lab(database, "proxysql")
    until_limits_are(lab, [0, 3, 3])
    run(lab, "limits", "set", "lab", "--max-lag", "2.5s")
    until_limits_are(lab, [0, 5, 5])
    stop(lab, "db1", "heartbeat")
    event(lab, "heartbeat_stale")
    until_limits_are(lab, [0, 0, 0])
    lifecycle.start(lab, "db1")
    until_limits_are(lab, [0, 5, 5])


def test_backstop_removes_a_lagging_replica_with_the_controller_and_the_agents_dead(make_lab, database):
    lab = make_lab(database, "proxysql")
    until_limits_are(lab, [0, 3, 3])
    # One writer: with no controller to ask, the full load would not ease off for replicas on a busy machine.
    with CheckingClient(lab, writers=1, readers=0) as client:
        for node, process in (("ctl1", "controller"), ("proxy1", "agent"), ("proxy2", "agent")):
            stop(lab, node, process)
        with faults.lagging(lab, "db3"):
            wait_for("the shun", lambda: all(who_serves(lab, host, lab.read_port, 20) == {"db2"} for host in HOSTS))
        reads_go_to(lab, {"db2", "db3"})
        client.wait_for_writes(20)
    assert client.failed_writes == 0


def test_heartbeat_variable_is_not_set_while_another_cluster_would_suffer(make_lab):
    lab = make_lab(proxy="proxysql")
    # Stands for a server of another cluster, on which the view shows an old beat.
    stranger = f"(hostgroup_id, hostname, max_replication_lag) VALUES (50, '{lab.nodes['db3'].address}', 5)"
    view = "CREATE OR REPLACE VIEW meta.heartbeat_latest AS SELECT NOW() - INTERVAL {} SECOND AS ts"
    write_on_replica(lab, "db3", "SET sql_log_bin = 0", view.format(90))
    proxysql_admin(lab, "proxy1", f"INSERT INTO mysql_servers {stranger}", "LOAD MYSQL SERVERS TO RUNTIME")
    proxysql_admin(lab, "proxy1", f"SET {VIEW} = ''", "LOAD MYSQL VARIABLES TO RUNTIME")
    assert "in hostgroup 50 would be shunned" in problem(lab, "holds for every cluster")
    query = f"SELECT variable_value AS value FROM runtime_global_variables WHERE variable_name = '{VIEW}'"
    assert proxysql_admin(lab, "proxy1", query) == [{"value": ""}]
    write_on_replica(lab, "db3", "SET sql_log_bin = 0", view.format(0))
    wait_for("the variable", lambda: proxysql_admin(lab, "proxy1", query) == [{"value": "meta.heartbeat_latest"}])
