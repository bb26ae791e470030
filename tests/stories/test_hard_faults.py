"""Servers that freeze, networks that split, and faults that overlap."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support import (
    INSERT,
    ackers,
    assert_nothing_lost,
    configure,
    edited,
    event,
    events,
    outlast,
    post,
    problem,
    refusal,
    replication,
    run,
    server,
    stop,
    until,
    until_replaced,
    until_whole,
    wait_until_equal,
    who_serves,
)
from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle, measure, processes
from tillerman_lab.bench.run import TIGHTEST_TIMEOUT
from tillerman_lab.client import CheckingClient
from tillerman_lab.network import NETNS_FOLDER
from tillerman_lab.processes import wait_for


@pytest.mark.parametrize("scenario", ["freeze-primary", "silence-primary", "isolate-primary"])
def test_primary_that_lives_on_acknowledges_nothing_that_the_new_one_lacks(lab, scenario):
    account = measure.run_once(lab, scenario).account
    assert (account.lost, account.doubled, account.invented) == ([], [], [])
    cluster = access.status(lab)
    assert (cluster["epoch"], server(cluster, "db1")["read_only"]) == (2, True)
    assert "heard nothing from it" in event(lab, "failover")["message"]


def assert_no_failover(lab):
    faults.heal(lab)
    assert until(lab, lambda now: server(now, "db1")["reachable"])["epoch"] == 1
    assert [one for one in events(lab) if one["kind"].startswith("failover")] == []


@pytest.mark.shares_lab
def test_no_failover_when_only_the_controller_is_cut_off_from_an_idle_primary(lab):
    stop(lab, "db1", "heartbeat")
    faults.cut(lab, "ctl1", ["db1"])
    event(lab, "server_unreachable")
    outlast(3)
    assert refusal(post(lab, "failover")) == "primary_alive"
    assert_no_failover(lab)


@pytest.mark.shares_lab
def test_no_failover_when_the_controller_is_cut_off_or_frozen_under_load(lab):
    with CheckingClient(lab) as client:
        faults.cut(lab, "ctl1", ["db1"])
        client.wait_for_writes(1500)
        assert_no_failover(lab)
        faults.freeze(lab, "ctl1")
        client.wait_for_writes(1500)
        assert_no_failover(lab)
        client.wait_for_writes(600)
        assert_no_failover(lab)
        assert_nothing_lost(client)
    assert (client.failed_writes, events(lab, severity="page")) == (0, [])


@pytest.mark.soak
@pytest.mark.timeout(4200)
def test_no_failover_and_no_move_of_the_address_in_an_hour_with_every_core_saturated(make_lab, database):
    lab = make_lab(database, failure_timeout=TIGHTEST_TIMEOUT)
    with ExitStack() as stack, CheckingClient(lab) as client:
        for _ in range(os.cpu_count()):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        for _ in range(120):
            outlast(30)
            assert_no_failover(lab)
        assert events(lab, "address_moved") + events(lab, "keepalived_down") == []
        assert_nothing_lost(client)


def test_dead_replica_is_evicted_and_a_later_failover_goes_ahead(lab):
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        faults.kill(lab, "db3")
        assert "db3 is unreachable" in event(lab, "not_ready")["message"]
        cluster = until(lab, lambda now: now["failover_ready"]["ready"])
        assert (cluster["failover_ready"]["candidate"], server(cluster, "db3")["evicted"]) == ("db2", True)
        event(lab, "ready")
        faults.kill(lab, "db1")
        assert until_replaced(lab, "db1")["primary"] == "db2"
        client.wait_for_writes()
        assert_nothing_lost(client)


def test_evicted_replica_cannot_acknowledge_and_is_let_in_when_it_is_back(lab):
    with CheckingClient(lab) as client:
        faults.cut(lab, "db3", ["ctl1"])
        until(lab, lambda now: server(now, "db3")["evicted"])
        wait_for("its login to be refused", lambda: replication(lab, "db3")["Last_IO_Errno"] in (3118, 4151))
        # The lock stays on db1 while it is a replica, and must be gone when it leads again.
        until(lab, lambda now: server(now, "db2")["lag_seconds"] < 0.5)
        access.operate(lab, "switchover", to="db2")
        faults.heal(lab)
        lifecycle.wait_until_ready(lab)
        access.operate(lab, "switchover", to="db1")
        lifecycle.wait_until_ready(lab)
        assert_nothing_lost(client)
    assert not events(lab, "errant_transactions")
    wait_until_equal(lab, ["db1", "db2", "db3"])


def test_shared_account_is_never_locked_and_readiness_says_so(lab):
    configure(lab, evict_after="200ms", servers={"db3": {"replication_user": "repl_db2"}})
    wait_for("the new account", lambda: replication(lab, "db3")["Source_User"] == "repl_db2")
    lifecycle.wait_until_ready(lab)
    faults.kill(lab, "db3")
    assert "no replication account of its own" in event(lab, "not_ready")["message"]
    assert (ackers(access.status(lab)), events(lab, "evicted")) == (["db2", "db3"], [])


def test_acker_that_restarted_after_the_primary_died_proves_nothing(lab):
    faults.freeze(lab, "ctl1")
    stop(lab, "db1", "database")
    stop(lab, "db3", "database")
    lifecycle.start(lab, "db3")
    faults.heal(lab)
    problem(lab, "db3 has not passed a barrier since it joined, restarted or discarded its relay log")
    assert refusal(post(lab, "failover")) == "ackers_missing"


def test_cluster_comes_back_from_a_full_power_loss(lab):
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        everything = [processes.pid_of(node, one) for node in lab.nodes.values() for one in node.pidfiles]
        namespaces = [lab.nodes[name].netns for name in lab.nodes]
        processes.send(everything, signal.SIGSTOP)
        processes.kill_all_in([NETNS_FOLDER / name for name in namespaces])
        for name in ("ctl1", "db3", "db2"):
            lifecycle.start(lab, name)
        problem(lab, "nothing is promoted")
        cluster = until_whole(lab)
        client.wait_for_writes()
        assert_nothing_lost(client)
    assert (cluster["primary"], cluster["epoch"]) == ("db1", 1)
    wait_until_equal(lab, ["db1", "db2", "db3"])


def test_block_acknowledges_nothing_until_a_replica_is_back(lab):
    configure(lab, without_ackers="block", degrade_after="1s", mode="manual")
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        faults.cut(lab, "db1", ["db2", "db3"])
        assert event(lab, "writes_blocked")["severity"] == "page"
        before = len(client.acknowledged)
        outlast(1)
        assert (len(client.acknowledged), events(lab, "unprotected")) == (before, [])
        cluster = access.status(lab)
        assert (cluster["protected"], cluster["failover_ready"]["ready"], cluster["health"]) == (False, False, "page")
        faults.heal(lab)
        client.wait_for_writes()
        assert_nothing_lost(client)


def test_two_acks_of_five_servers_survive_the_primary_and_a_replica(make_lab, mysql):
    lab = make_lab(mysql, servers=5, acks=2)
    with CheckingClient(lab, writers=4) as client:
        client.wait_for_writes()
        faults.kill(lab, "db5")
        faults.kill(lab, "db1")
        primary = until_replaced(lab, "db1")["primary"]
        client.wait_for_writes()
        cluster = until(lab, lambda now: now["failover_ready"]["ready"] and "db5" not in ackers(now))
        assert_nothing_lost(client)
    assert len(ackers(cluster)) == 2
    count = access.sql(lab, primary, "SELECT @@rpl_semi_sync_source_wait_for_replica_count AS acks")
    assert count == [{"acks": 2}]


def test_asynchronous_cluster_fails_over_only_when_allowed_and_fenced(lab):
    fenced, gate = lab.folder / "ctl1" / "fenced", lab.folder / "ctl1" / "gate"
    script = 'test -e "$1" || { echo the power switch is stuck; exit 7; }; '
    script += 'echo "$TILLERMAN_SERVER $TILLERMAN_SERVER_HOST" >"$2"'
    configure(lab, durability="async", fence=["sh", "-c", script, "fence", str(gate), str(fenced)])
    faults.kill(lab, "db1")
    problem(lab, "replication is asynchronous")

    configure(lab, allow_data_loss=True)
    assert "status 7: the power switch is stuck" in event(lab, "failover_rolled_back")["message"]
    assert access.status(lab)["primary"] == "db1"
    gate.touch()
    primary = until_replaced(lab, "db1")["primary"]
    assert fenced.read_text() == f"db1 {lab.nodes['db1'].address}\n"
    wait_for("the new writer", lambda: who_serves(lab, "proxy1", lab.write_port) == {primary})


def test_lost_store_is_rebuilt_from_the_journal(lab):
    access.operate(lab, "switchover", to="db2")
    lifecycle.wait_until_ready(lab)
    with edited(lab, "ctl1", "controller") as settings:
        settings["store"]["path"] = "another.db"
    cluster = until(lab, lambda now: now["protected"] and [one["epoch"] for one in now["agents"]] == [3, 3])
    assert cluster["primary"] == "db2"


def test_primary_with_too_many_connections_is_alive(lab):
    access.sql(lab, "db1", "SET GLOBAL max_connections = 30")
    with ExitStack() as clients:
        witness = clients.enter_context(access.as_admin(lab, "db1"))
        # An administrator takes the one connection that is kept for them.
        with pytest.raises(TillermanError, match="Too many connections"):
            for _ in range(40):
                clients.enter_context(access.as_admin(lab, "db1"))
        assert "db1 is alive" in event(lab, "too_many_connections")["message"]
        stop(lab, "ctl1", "controller")
        # A place that came free after the second filling would let the next controller in.
        left = f"SELECT 1 FROM information_schema.PROCESSLIST WHERE HOST LIKE '{lab.nodes['ctl1'].address}:%'"
        wait_for("its connections to end", lambda: not access.execute(witness, left))
        wait_for("its place", lambda: clients.enter_context(access.as_admin(lab, "db1")))
        with pytest.raises(TillermanError, match="Too many connections"):
            for _ in range(40):
                clients.enter_context(access.as_admin(lab, "db1"))
        lifecycle.start(lab, "ctl1")
        assert "Too many connections" in event(lab, "server_error")["message"]
        outlast(2)
        assert refusal(post(lab, "failover")) == "primary_alive"
    assert_no_failover(lab)


@pytest.fixture
def small_disk(lab):
    """db1's binlogs and data, moved to a file system of their own."""
    data = lab.folder / "db1" / "data"
    run(lab, "pause", "lab", "--for", "5m")
    stop(lab, "db1", "database")
    old = data.rename(data.with_name("old"))
    data.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", data], check=True)
    try:
        subprocess.run(["cp", "-a", f"{old}/.", data], check=True)
        lifecycle.start(lab, "db1")
        run(lab, "resume", "lab")
        until(lab, lambda now: server(now, "db1")["read_only"] is False)
        lifecycle.wait_until_ready(lab)
        yield data
    finally:
        subprocess.run(["umount", "--lazy", data], check=True)


def test_primary_with_a_full_disk_is_stalled_and_a_person_can_force_a_failover(lab, small_disk):
    configure(lab, mode="manual")
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/filler", "bs=1M"], capture_output=True)
        alert = event(lab, "stalled")
        assert (alert["severity"], "disk" in alert["message"], "full" in alert["message"]) == ("page", True, True)
        cluster = access.status(lab)
        assert (cluster["primary"], server(cluster, "db1")["stalled"]) == ("db1", True)
        assert access.sql(lab, "db1", "SELECT MAX(id) AS id FROM app.ledger")[0]["id"]
        assert refusal(post(lab, "switchover")) == "primary_stalled"

        assert "db1 is stalled" in run(lab, "failover", "lab", "--yes")
        client.wait_for_writes()
        (small_disk / "filler").unlink()
        assert_nothing_lost(client)


@pytest.mark.one_database
def test_primary_with_a_full_disk_is_replaced_unasked(lab, small_disk):
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/filler", "bs=1M"], capture_output=True)
        assert "db1 is stalled" in event(lab, "failover")["message"]
        client.wait_for_writes()
        (small_disk / "filler").unlink()
        assert_nothing_lost(client)


@pytest.mark.one_proxy
def test_servers_with_ipv6_addresses(make_lab, database, proxy):
    lab = make_lab(database, proxy, ipv6=True, rejoin="rebuild")
    assert server(access.status(lab), "db1")["address"] == "[fd77::11]:3306"
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        wait_for("a switchover", lambda: access.operate(lab, "switchover", to="db2"))
        lifecycle.wait_until_ready(lab)
        faults.cut(lab, "db2", ["ctl1", "db1", "db3"])
        until_replaced(lab, "db2")
        client.wait_for_writes()
        faults.heal(lab)
        assert_nothing_lost(client)
    wait_until_equal(lab, ["db1", "db3"])
    if lab.options.database == "mysql":
        # Until it is fenced: MySQL answers nothing for up to a second while semi-sync is turned off.
        until(lab, lambda now: server(now, "db2")["read_only"])
        assert "cannot clone from an IPv6 address" in post(lab, "servers/db2/rebuild").json()["detail"]
    else:
        until_whole(lab)
        wait_until_equal(lab, ["db1", "db2", "db3"])


def test_one_server_under_two_names_is_an_error_that_names_both(make_lab, database):
    lab = make_lab(database, ipv6=True)
    with edited(lab, "ctl1", "controller") as settings:
        settings["clusters"]["lab"]["servers"]["twin"] = {"host": "10.77.0.12", "replication_user": "repl_db2"}
    assert "db2 and twin have the same server id" in event(lab, "identity_clash")["message"]
    assert refusal(post(lab, "switchover")) == "identity_clash"
    access.sql(lab, "db1", INSERT)


def test_person_can_go_past_a_fence_that_fails(lab):
    configure(lab, mode="manual", durability="async", fence=["false"])
    faults.kill(lab, "db1")
    event(lab, "promotion_refused")
    steps = access.operate(lab, "failover", accept_data_loss=True)["steps"]
    assert [step["detail"] for step in steps if step["name"] == "fence"] == [
        "failed: false ended with status 1: no output"
    ]
