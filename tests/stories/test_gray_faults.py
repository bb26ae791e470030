"""Servers that are alive and of no use, and those that only look so."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import (
    HOSTS,
    INSERT,
    ackers,
    assert_nothing_lost,
    configure,
    event,
    events,
    outlast,
    post,
    refusal,
    server,
    until,
    until_replaced,
    until_whole,
    wait_until_equal,
    write_on_replica,
)
from tillerman_core.settings.values import Address
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for

EVERYONE = ["db1", "db2", "db3"]


def direct_client(lab, name):
    return CheckingClient(lab, writers=2, readers=0, target=Address(lab.nodes[name].address, 3306))


def test_primary_whose_disk_hangs_is_left_and_that_bars_no_failover(lab):
    configure(lab, failover_cooldown="10m")
    lifecycle.wait_until_ready(lab)
    with CheckingClient(lab) as client, direct_client(lab, "db1") as direct:
        direct.wait_for_writes()
        with faults.slow_disk(lab, "db1"):
            second = until_replaced(lab, "db1")["primary"]
            client.wait_for_writes()
        assert "its commits wait for its disk" in event(lab, "failover")["message"]
        assert events(lab, "stalled") == []
        until_whole(lab)

        with faults.slow_disk(lab, second):
            until(lab, lambda now: any("has only just taken over" in problem for problem in now["problems"]))
            faults.kill(lab, second)
        until_replaced(lab, second)
        client.wait_for_writes()
        assert_nothing_lost(client)
        assert_nothing_lost(direct)


def test_primary_that_no_replica_receives_from_is_left_and_never_degraded(lab):
    with CheckingClient(lab) as client, direct_client(lab, "db1") as direct:
        direct.wait_for_writes()
        faults.cut(lab, "db1", ["db2", "db3"])
        until_replaced(lab, "db1")
        client.wait_for_writes()
        until(lab, lambda now: now["protected"])
        assert "no replica receives from db1" in event(lab, "failover")["message"]
        assert events(lab, "unprotected", severity="page") == []
        faults.heal(lab)
        until_whole(lab)
        assert_nothing_lost(client)
        assert_nothing_lost(direct)
    wait_until_equal(lab, EVERYONE)


@pytest.mark.one_database
def test_server_that_no_proxy_reaches_is_not_promoted_and_does_not_stay_the_primary(routed_lab):
    lab = routed_lab
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        faults.cut(lab, "db2", HOSTS)
        assert event(lab, "hidden_from_proxy")["server"] == "db2"
        until(lab, lambda now: server(now, "db2")["obstacles"]["to_promotion"] == "is reached by no proxy host")
        assert refusal(post(lab, "switchover", to="db2")) == "target_not_eligible"

        faults.cut(lab, "db1", HOSTS)
        assert until_replaced(lab, "db1")["primary"] == "db3"
        client.wait_for_writes()
        assert "no proxy host reaches db1" in event(lab, "switchover")["message"]
        faults.heal(lab)
        until_whole(lab)
        assert_nothing_lost(client)
    wait_until_equal(lab, EVERYONE)


def test_manual_mode_pages_for_a_primary_that_no_proxy_reaches(any_lab):
    configure(any_lab, mode="manual")
    faults.cut(any_lab, "db1", HOSTS)
    assert event(any_lab, "primary_cut_off")["severity"] == "page"
    cluster = access.status(any_lab)
    assert (cluster["primary"], cluster["health"]) == ("db1", "page")


@pytest.mark.parametrize("fault", ["broken", "blocked"])
def test_acker_that_applies_nothing_leaves_and_holds_up_no_failover(lab, fault):
    access.sql(lab, "db1", "CREATE TABLE app.trap (id INT PRIMARY KEY)")
    wait_until_equal(lab, EVERYONE)
    with CheckingClient(lab) as client, access.as_admin(lab, "db3", 60) as backup:
        if fault == "broken":
            wait_for("the table", lambda: access.sql(lab, "db3", "SHOW TABLES FROM app LIKE 'trap'"))
            write_on_replica(lab, "db3", "SET sql_log_bin = 0", "INSERT INTO app.trap VALUES (1)")
            access.sql(lab, "db1", "INSERT INTO app.trap VALUES (1)")
        else:
            access.execute(backup, "FLUSH TABLES WITH READ LOCK")
        until(lab, lambda now: ackers(now) == ["db2"] and now["failover_ready"]["ready"])
        # The last commits reach only the replica that cannot pass them on.
        faults.cut(lab, "db2", ["db1"])
        outlast(0.1)
        faults.kill(lab, "db1")
        assert until_replaced(lab, "db1")["primary"] == "db2"
        client.wait_for_writes()
        assert_nothing_lost(client)


def test_flush_on_every_replica_is_repaired_unasked(lab):
    with CheckingClient(lab) as client:
        for name in ("db2", "db3"):
            faults.plant_errant(lab, name)
        for name in ("db2", "db3"):
            event(lab, "errant_cleared", server=name)
        lifecycle.wait_until_ready(lab)
        faults.kill(lab, "db1")
        until_replaced(lab, "db1")
        client.wait_for_writes()
        assert_nothing_lost(client)


def test_slow_disk_a_lock_and_the_commit_of_a_long_transaction_move_nothing(lab):
    with CheckingClient(lab) as client, access.as_admin(lab, "db1", 60) as batch, ThreadPoolExecutor() as pool:
        access.execute(batch, "BEGIN", INSERT)
        with faults.slow_disk(lab, "db1", seconds_per_sync=0.1):
            outlast(3)
        with faults.lagging(lab, "db1"):
            assert "global read lock" in event(lab, "stalled")["message"]
            outlast(1.5)
        client.wait_for_writes()
        with faults.slow_disk(lab, "db1"):
            commit = pool.submit(access.execute, batch, "COMMIT")
            until(lab, lambda now: any("wait for its disk" in problem for problem in now["problems"]))
            outlast(1.5)
        commit.result()
        client.wait_for_writes()
    assert access.get(lab, "/v1/operations")["operations"] == []
