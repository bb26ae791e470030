"""A backlog is applied with syncing relaxed, and the replicas' logs are kept small."""

import contextlib
import itertools
from functools import partial

import pytest

from tests.support import (
    assert_nothing_lost,
    event,
    replication,
    server,
    stop,
    until,
    until_replaced,
    until_whole,
    wait_until_equal,
)
from tillerman_lab import access, forecasts, lifecycle
from tillerman_lab.bench import ageing
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for

REPLICAS = ("db2", "db3")
STRICT, RELAXED = [1, 1, 1], [0, 2, 0]


def syncing(lab, name):
    [row] = access.sql(lab, name, "SELECT @@sync_binlog, @@innodb_flush_log_at_trx_commit, @@relay_log_purge")
    return list(row.values())


def is_applying(cluster):
    return cluster["operation"] and cluster["operation"]["steps"][-1]["name"] == "apply"


def held_up_while_relaxed(lab, client, locks):
    """Kill the primary. Each replica applies a backlog up to a row that is locked. Returns the candidate."""
    rows = "INSERT INTO app.gates VALUES (1, 0), (2, 0)"
    access.sql(lab, "db1", "CREATE TABLE app.gates (id INT PRIMARY KEY, turn INT)", rows)
    with contextlib.ExitStack() as first_locks:
        for name, (gate, held) in itertools.product(REPLICAS, enumerate((first_locks, locks), start=1)):
            lock = f"SELECT * FROM app.gates WHERE id = {gate} LOCK IN SHARE MODE"
            wait_for("the rows", partial(access.sql, lab, name, lock))
            access.execute(held.enter_context(access.as_admin(lab, name, 120)), "BEGIN", lock)
        for gate in (1, 2):
            access.sql(lab, "db1", f"UPDATE app.gates SET turn = 1 WHERE id = {gate}")
            client.wait_for_writes(300)
        assert access.status(lab)["failover_ready"]["expected_outage_seconds"] > 0.15
        stop(lab, "db1", "database")
        until(lab, is_applying)
    [candidate] = wait_for("a relaxed replica", lambda: [name for name in REPLICAS if syncing(lab, name) == RELAXED])
    return candidate


def test_failover_turns_from_a_candidate_behind_a_row_lock_to_a_replica_that_has_applied_everything(lab):
    access.sql(lab, "db1", "CREATE TABLE app.gates (id INT PRIMARY KEY, turn INT)", "INSERT app.gates VALUES (1, 0)")
    with contextlib.ExitStack() as all_locks:
        locks = {name: all_locks.enter_context(access.as_admin(lab, name, 120)) for name in REPLICAS}
        for name, holder in locks.items():
            wait_for("the row", partial(access.sql, lab, name, "SELECT * FROM app.gates"))
            access.execute(holder, "BEGIN", "SELECT * FROM app.gates LOCK IN SHARE MODE")
        access.sql(lab, "db1", "UPDATE app.gates SET turn = 1")
        assert "row lock" in event(lab, "applier_blocked")["message"]
        until(lab, lambda cluster: "a lock holds up" in str(cluster["failover_ready"]["reasons"]))
        # So that both replicas have received the same.
        stop(lab, "db1", "heartbeat")
        stop(lab, "db1", "database")
        [other] = set(REPLICAS) - {until(lab, is_applying)["operation"]["target"]}
        access.execute(locks[other], "COMMIT")
        until(lab, lambda cluster: cluster["primary"] == other)
    assert access.sql(lab, other, "SELECT turn FROM app.gates") == [{"turn": 1}]
    until_whole(lab)
    wait_until_equal(lab, ["db1", *REPLICAS])


def test_controller_that_dies_in_the_catch_up_loses_nothing_and_leaves_no_server_relaxed(lab):
    with CheckingClient(lab) as client:
        with contextlib.ExitStack() as locks:
            held_up_while_relaxed(lab, client, locks)
            stop(lab, "ctl1", "controller")
            lifecycle.start(lab, "ctl1")
            until(lab, is_applying)
        until_replaced(lab, "db1")
        client.wait_for_writes()
        assert_nothing_lost(client)
    assert [one["errant"] for one in until_whole(lab)["servers"]] == ["", "", ""]
    assert [syncing(lab, name) for name in REPLICAS] == [STRICT, STRICT]
    wait_until_equal(lab, ["db1", *REPLICAS])


def test_candidate_that_crashes_while_relaxed_is_quarantined_and_keeps_its_relay_log(lab):
    with CheckingClient(lab) as client:
        with contextlib.ExitStack() as locks:
            candidate = held_up_while_relaxed(lab, client, locks)
            assert int(replication(lab, candidate)["Relay_Log_Space"]) > 100_000
            stop(lab, candidate, "database")
        lifecycle.start(lab, candidate)
        assert "syncing relaxed" in event(lab, "needs_rebuild")["message"]
        cluster = access.status(lab)
        assert (cluster["primary"], server(cluster, candidate)["role"]) == ("db1", "quarantined")
        lifecycle.start(lab, "db1")
        client.wait_for_writes()
        assert_nothing_lost(client)
    assert [syncing(lab, name) for name in REPLICAS] == [STRICT, STRICT]


@pytest.mark.shares_lab
def test_replicas_logs_are_kept_small_with_no_gtid_and_the_primarys_are_left_alone(lab):
    def newest_binlog(name):
        return access.sql(lab, name, "SHOW BINARY LOGS")[-1]["File_size"]

    def are_small():
        sizes = [(newest_binlog(name), replication(lab, name)["Relay_Log_Space"]) for name in REPLICAS]
        return max(map(max, sizes)) <= 16 << 20

    ageing.fill_logs(lab, megabytes=40)
    wait_for("the replicas' logs to be small", are_small, pause=0.2)
    assert newest_binlog("db1") > 38_000_000
    access.sql(lab, "db1", "DROP TABLE app.filler")
    assert [one["errant"] for one in until_whole(lab)["servers"]] == ["", "", ""]


def test_forecast_is_held_against_the_outage_that_follows(make_lab):
    trial = forecasts.try_once(make_lab(megabytes=1), forecasts.Backlog(transactions=200, rows_in_each=5))
    assert trial.account.balances and trial.forecast >= 0.15 and trial.outage > 0
