import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import (
    ackers,
    assert_nothing_lost,
    configure,
    edited,
    event,
    events,
    outlast,
    post,
    server,
    stop,
    until,
    until_replaced,
)
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for


def source_semi_sync(lab):
    return "rpl_semi_sync_source" if lab.options.database == "mysql" else "rpl_semi_sync_master"


def variable(lab, name, which):
    return access.sql(lab, name, f"SELECT @@{which} AS value")[0]["value"]


def test_losing_every_acker_degrades_and_their_return_protects(lab):
    semi_sync = source_semi_sync(lab)
    assert variable(lab, "db1", f"{semi_sync}_wait_point") == "AFTER_SYNC"
    assert variable(lab, "db1", f"{semi_sync}_timeout") == 4294967295

    with CheckingClient(lab) as client:
        client.wait_for_writes()
        stop(lab, "db2", "database")
        stop(lab, "db3", "database")
        client.wait_for_writes()
        cluster = access.status(lab)
        assert not cluster["protected"]
        assert "unprotected" in cluster["failover_ready"]["reasons"][0]
        assert event(lab, "unprotected")["severity"] == "page"

        lifecycle.start(lab, "db2")
        lifecycle.start(lab, "db3")
        lifecycle.wait_until_ready(lab)
        assert variable(lab, "db1", f"{semi_sync}_enabled") in (1, "ON")
        assert not events(lab, "errant_transactions")
        faults.kill(lab, "db1")
        until_replaced(lab, "db1")
        client.wait_for_writes()
        assert_nothing_lost(client)


def test_lost_store_releases_no_commit_that_waits_for_an_acker(lab):
    configure(lab, without_ackers="block", mode="manual")
    faults.cut(lab, "db1", ["db2", "db3"])
    with access.as_admin(lab, "db1", 120) as session, ThreadPoolExecutor() as pool:
        commit = pool.submit(access.execute, session, "INSERT INTO app.ledger (run, number) VALUES (0, 0)")
        try:
            with edited(lab, "ctl1", "controller") as settings:
                settings["store"]["path"] = "another.db"
            until(lab, lambda now: now["primary"] == "db1")
            outlast(1)
            assert not commit.done()
        finally:
            faults.heal(lab)
        commit.result()
    until(lab, lambda now: now["protected"] and ackers(now) == ["db2", "db3"])


def test_unprotected_cluster_does_not_fail_over(lab):
    configure(lab, degrade_after="1s")
    # With one replica out of sight there is nowhere to go, so the primary stays, and degrades.
    faults.cut(lab, "db3", ["ctl1"])
    faults.cut(lab, "db1", ["db2", "db3"])
    event(lab, "unprotected")
    access.sql(lab, "db1", "INSERT INTO app.ledger (run, number) VALUES (0, 0)")
    faults.kill(lab, "db1")
    assert "unprotected" in event(lab, "promotion_refused")["message"]
    # An agent may still report a beat from just before the kill.
    wait_for("the refusal", lambda: post(lab, "failover").json()["code"] == "unprotected")
    assert access.status(lab)["primary"] == "db1"


def test_semi_sync_turned_off_by_hand_is_noticed_and_restored(lab):
    access.sql(lab, "db1", f"SET GLOBAL {source_semi_sync(lab)}_enabled = 0")
    event(lab, "unprotected")
    until(lab, lambda now: now["protected"])
    assert variable(lab, "db1", f"{source_semi_sync(lab)}_enabled") in (1, "ON")
    assert access.sql(lab, "db2", "SELECT * FROM tillerman.barrier")


@pytest.mark.shares_lab
def test_replica_that_a_person_stops_leaves_the_ackers_and_stays_stopped(lab):
    access.sql(lab, "db3", "STOP REPLICA")
    until(lab, lambda now: ackers(now) == ["db2"] and now["protected"])
    until(lab, lambda now: all(agent["readers"] == ["db2"] for agent in now["agents"]))
    [status] = access.sql(lab, "db3", "SHOW REPLICA STATUS")
    assert status.get("Replica_IO_Running", status.get("Slave_IO_Running")) == "No"
    access.sql(lab, "db3", "START REPLICA")
    lifecycle.wait_until_ready(lab)


@pytest.mark.shares_lab
def test_writable_replica_is_made_read_only(lab):
    stop(lab, "db3", "heartbeat")
    access.sql(lab, "db3", "SET GLOBAL read_only = 0")
    wait_for("read_only", lambda: variable(lab, "db3", "read_only") in (1, "ON"))
    assert server(access.status(lab), "db3")["role"] == "replica"


def test_observe_mode_changes_nothing(lab):
    configure(lab, mode="observe")
    access.sql(lab, "db1", f"SET GLOBAL {source_semi_sync(lab)}_enabled = 0")
    assert post(lab, "switchover").json()["code"] == "mode_forbids"
    assert variable(lab, "db1", f"{source_semi_sync(lab)}_enabled") in (0, "OFF")
    faults.kill(lab, "db3")
    event(lab, "server_unreachable")
    faults.kill(lab, "db1")
    assert "The replica to promote is db2" in event(lab, "promotion_refused", severity="page")["message"]
    cluster = access.status(lab)
    assert cluster["primary"] == "db1"
    assert [(agent["writer"], agent["readers"]) for agent in cluster["agents"]] == [("db1", ["db2", "db3"])] * 2


def test_commits_that_wait_in_follow_mode_are_paged_with_a_statement_that_frees_them(lab):
    configure(lab, mode="follow", degrade_after="1s")
    with CheckingClient(lab, writers=1, readers=0) as client:
        for name in ("db2", "db3"):
            stop(lab, name, "database")
        paged = event(lab, "writes_blocked", severity="page")["message"]
        access.sql(lab, "db1", re.search(r"SET GLOBAL \w+ = 0", paged)[0])
        client.wait_for_writes(5)
