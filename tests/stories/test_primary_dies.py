import pytest

from tests.support import (
    ackers,
    assert_nothing_lost,
    cli,
    configure,
    event,
    one_message,
    post,
    server,
    stop,
    until,
    until_replaced,
    wait_until_equal,
)
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.bench import ageing
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for


def test_primary_killed_under_load_loses_no_write(routed_lab):
    lab = routed_lab
    with CheckingClient(lab) as client:
        client.wait_for_writes(500)
        faults.kill(lab, "db1")
        cluster = until_replaced(lab, "db1")
        client.wait_for_writes(500)
        assert_nothing_lost(client)

    assert cluster["epoch"] == 2
    wait_until_equal(lab, ["db2", "db3"])
    until(lab, lambda now: now["failover_ready"]["ready"] and [one["epoch"] for one in now["agents"]] == [2, 2])
    operation = access.get(lab, f"/v1/operations/{event(lab, 'failover')['operation']}")
    steps = [step["name"] for step in operation["steps"]]
    assert steps == ["check", "bar_writes", "revoke", "apply", "commit", "open", "route"]
    assert all(step["started_at"] <= step["finished_at"] for step in operation["steps"])
    assert "db1 refuses connections" in operation["reasons"][0]
    assert "was passed over" in operation["reasons"][-1]
    journal = access.sql(lab, cluster["primary"], "SELECT epoch, primary_name FROM tillerman.journal ORDER BY epoch")
    assert [tuple(row.values()) for row in journal] == [(1, "db1"), (2, cluster["primary"])]


@pytest.mark.parametrize("controllers", [1, 2], ids=["sqlite", "etcd"])
def test_cluster_with_a_large_gtid_set_is_switched_and_failed_over(make_lab, mysql, controllers):
    lab = make_lab(mysql, controllers=controllers)
    for name in lab.names("controller"):
        stop(lab, name, "controller")
    ageing.lengthen_gtid_set(lab)
    for name in lab.names("controller"):
        lifecycle.start(lab, name)
    lifecycle.wait_until_ready(lab)

    def until_it_has_no_channel(name):
        wait_for("the channel to go", lambda: not access.sql(lab, name, "SHOW REPLICA STATUS"))

    with CheckingClient(lab, fixed_rate=100) as client:
        access.ask_for(lab, "switchover")
        second = until_replaced(lab, "db1")["primary"]
        until_it_has_no_channel(second)
        lifecycle.wait_until_ready(lab)
        faults.kill(lab, second)
        until_it_has_no_channel(until_replaced(lab, second)["primary"])
        client.wait_for_writes(100)
        assert_nothing_lost(client)
    assert "disarm_channel=True" in "".join(path.read_text() for path in lab.folder.glob("*/controller.log"))


def test_clean_old_primary_rejoins(lab):
    stop(lab, "db1", "heartbeat")
    wait_for("the last beat to arrive", lambda: len({one["gtids"] for one in access.status(lab)["servers"]}) == 1)
    faults.kill(lab, "db1")
    primary = until_replaced(lab, "db1")["primary"]
    lifecycle.start(lab, "db1")
    lifecycle.wait_until_ready(lab)
    cluster = access.status(lab)
    assert (server(cluster, "db1")["source"], server(cluster, "db1")["errant"]) == (primary, "")
    assert "db1" in ackers(cluster)


def test_last_replica_is_promoted_unprotected(make_lab, database):
    lab = make_lab(database, servers=2)
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        faults.kill(lab, "db1")
        cluster = until_replaced(lab, "db1")
        client.wait_for_writes()
        assert_nothing_lost(client)
    assert not cluster["protected"]
    assert "unprotected" in event(lab, "failover")["message"]


def test_manual_mode_waits_to_be_asked(lab):
    configure(lab, mode="manual")
    alive = post(lab, "failover")
    assert (alive.status_code, alive.json()["code"]) == (409, "primary_alive")
    assert "primary_alive" in one_message(cli(lab, "failover", "lab", "--yes"), 3)

    with CheckingClient(lab) as client:
        client.wait_for_writes()
        faults.kill(lab, "db1")
        assert "tillerman failover lab" in event(lab, "promotion_refused", severity="page")["message"]
        assert "dry run" in cli(lab, "failover", "lab", "--dry-run").stdout
        assert access.status(lab)["primary"] == "db1"
        done = cli(lab, "failover", "lab", "--to", "db3", "--yes")
        assert done.stdout.endswith("db3 is the primary of lab.\n"), done.stderr
        client.wait_for_writes()
        assert_nothing_lost(client)


def test_candidate_catches_up_from_a_replica_that_may_not_lead(lab):
    configure(lab, servers={"db3": {"priority": "never"}})
    lifecycle.wait_until_ready(lab)
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        faults.cut(lab, "db2", ["db1"])
        client.wait_for_writes()
        faults.kill(lab, "db1")
        assert until_replaced(lab, "db1")["primary"] == "db2"
        client.wait_for_writes()
        assert_nothing_lost(client)
    assert "db2 first catches up from db3" in event(lab, "failover")["message"]


def test_primary_and_an_acker_dead_together_promotes_nothing_unasked(lab):
    faults.kill(lab, "db3")
    faults.kill(lab, "db1")
    message = event(lab, "promotion_refused")["message"]
    assert "db3 is unreachable" in message
    assert "tillerman failover lab --accept-data-loss" in message
    assert post(lab, "failover").json()["code"] == "ackers_missing"
    assert access.status(lab)["primary"] == "db1"

    assert cli(lab, "failover", "lab", "--accept-data-loss", "--yes").returncode == 0
    assert access.status(lab)["primary"] == "db2"
    assert "dba accepted a loss of data" in event(lab, "failover")["message"]


def test_restarted_primary_resumes_with_semi_sync_on(lab):
    configure(lab, mode="manual")
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        stop(lab, "db1", "database")
        lifecycle.start(lab, "db1")
        client.wait_for_writes()
        cluster = until(lab, lambda now: now["protected"] and server(now, "db1")["read_only"] is False)
        assert_nothing_lost(client)
    assert (cluster["primary"], cluster["epoch"]) == ("db1", 1)
    wait_until_equal(lab, ["db1", "db2", "db3"])
