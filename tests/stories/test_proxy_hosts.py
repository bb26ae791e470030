import subprocess

import pytest

from tests.support import (
    assert_nothing_lost,
    configure,
    event,
    events,
    proxysql_admin,
    stop,
    until,
    until_replaced,
    who_serves,
)
from tillerman_lab import access, faults, lifecycle, programs
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for

HOSTS = ("proxy1", "proxy2")


def holders(lab):
    """From the interfaces, not from what the agents say."""
    ip = lab.programs["ip"]
    return [name for name in HOSTS if lab.vip in subprocess.getoutput(f"{ip} -n {lab.nodes[name].netns} addr")]


def reads_go_to(lab, servers):
    wait_for(f"reads on {servers}", lambda: all(who_serves(lab, host, lab.read_port) == servers for host in HOSTS))


def other(host):
    return HOSTS[host == HOSTS[0]]


@pytest.mark.parametrize("fault", [faults.kill, faults.freeze])
@pytest.mark.long_on_mysql
def test_address_leaves_a_broken_proxy_and_stays_away(routed_lab, fault):
    lab = routed_lab
    [first] = holders(lab)
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        fault(lab, first, "proxy")
        wait_for("the address to move", lambda: holders(lab) == [other(first)])
        client.wait_for_writes()
        faults.heal(lab)
        lifecycle.start(lab, first)
        lifecycle.wait_until_ready(lab)
        client.wait_for_writes(600)
        assert_nothing_lost(client)
    assert holders(lab) == [other(first)]
    assert who_serves(lab, first, lab.write_port) == {"db1"}
    [move] = events(lab, "address_moved")
    assert f"from {first} to {other(first)}" in move["message"]


def test_address_stays_somewhere_with_every_proxy_dead(any_lab):
    lab = any_lab
    for host in HOSTS:
        stop(lab, host, "proxy")
    tracks = [lab.folder / host / "run" / "track" for host in HOSTS]
    wait_for("both to be unfit", lambda: all(-254 < int(track.read_text()) < -100 for track in tracks))
    [holder] = wait_for("a holder", lambda: len(found := holders(lab)) == 1 and found)
    lifecycle.start(lab, other(holder))
    wait_for("the address to follow the working proxy", lambda: holders(lab) == [other(holder)])


def test_keepalived_covers_for_a_dead_agent(make_lab, proxy):
    lab = make_lab(proxy=proxy)
    [first] = holders(lab)
    stop(lab, first, "agent")
    stop(lab, first, "proxy")
    wait_for("the address to move", lambda: holders(lab) == [other(first)])


@pytest.mark.long_on_mysql
def test_lagging_replica_leaves_the_readers_and_returns(routed_lab):
    lab = routed_lab
    reads_go_to(lab, {"db2", "db3"})
    with faults.lagging(lab, "db3"):
        until(lab, lambda now: [agent["readers"] for agent in now["agents"]] == [["db2"], ["db2"]])
        assert [who_serves(lab, host, lab.read_port, clients=20) for host in HOSTS] == [{"db2"}, {"db2"}]
        assert access.status(lab)["servers"][2]["lag_seconds"] > 0.5
    reads_go_to(lab, {"db2", "db3"})


def test_reads_go_to_the_primary_when_no_replica_is_fit(make_lab, proxy):
    lab = make_lab(proxy=proxy)
    configure(lab, hard_max_lag="2s")
    with faults.lagging(lab, "db2"), faults.lagging(lab, "db3"):
        reads_go_to(lab, {"db1"})
        event(lab, "no_fit_reader")
    reads_go_to(lab, {"db2", "db3"})


@pytest.mark.long_on_mysql
def test_backstop_follows_the_limit_and_is_off_without_a_heartbeat(make_lab, database):
    if not programs.which("proxysql"):
        pytest.skip("proxysql is not on PATH")
    lab = make_lab(database, "proxysql")

    def limits_are(expected):
        query = "SELECT * FROM runtime_mysql_servers WHERE status = 'ONLINE' ORDER BY hostgroup_id, hostname"
        return all(
            [int(row["max_replication_lag"]) for row in proxysql_admin(lab, host, query)] == expected for host in HOSTS
        )

    wait_for("the backstop", lambda: limits_are([0, 3, 3]))
    configure(lab, max_lag="2.5s")
    wait_for("the new limit", lambda: limits_are([0, 5, 5]))
    stop(lab, "db1", "heartbeat")
    event(lab, "heartbeat_stale")
    wait_for("the backstop to be off", lambda: limits_are([0, 0, 0]))
    lifecycle.start(lab, "db1")
    wait_for("the backstop to return", lambda: limits_are([0, 5, 5]))


def test_restarted_proxy_gets_the_writer_that_it_missed(make_lab, proxy):
    lab = make_lab(proxy=proxy)
    spare = other(holders(lab)[0])
    stop(lab, spare, "proxy")
    faults.kill(lab, "db1")
    primary = until_replaced(lab, "db1")["primary"]
    lifecycle.start(lab, spare)
    wait_for("the new writer", lambda: who_serves(lab, spare, lab.write_port) == {primary})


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
