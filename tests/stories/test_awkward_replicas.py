"""Replicas that lag, are stopped, delayed or filtered, or point at the wrong source."""

import threading

import pytest

from tests.support import (
    INSERT,
    ackers,
    assert_nothing_lost,
    change_source,
    configure,
    event,
    events,
    outlast,
    post,
    problem,
    purge_binlogs,
    refusal,
    replication,
    run,
    server,
    stop,
    until,
    until_replaced,
    until_whole,
    wait_until_equal,
    write_on_replica,
)
from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for


def test_winner_applies_its_whole_backlog_with_progress_shown(lab):
    with CheckingClient(lab) as client:
        with faults.lagging(lab, "db2"), faults.lagging(lab, "db3"):
            client.wait_for_writes(1000)
            faults.kill(lab, "db1")
            assert event(lab, "failover_waiting")["severity"] == "page"
            cluster = access.status(lab)
            assert "transaction(s) to apply" in cluster["operation"]["steps"][-1]["detail"]
            assert cluster["primary"] == "db1"
            assert [replication(lab, name)["Replica_SQL_Running"] for name in ("db2", "db3")] == ["Yes", "Yes"]
        until_replaced(lab, "db1")
        client.wait_for_writes()
        assert_nothing_lost(client)
    wait_until_equal(lab, ["db2", "db3"])


def test_of_two_locked_replicas_the_first_to_come_free_is_promoted(make_lab, mysql):
    lab = make_lab(mysql)
    configure(lab, servers={"db2": {"priority": 500}})
    with CheckingClient(lab) as client, faults.backup_lock(lab, "db2"):
        with faults.lagging(lab, "db3"):
            client.wait_for_writes(50)
            # Under a backup lock, a schema change holds the applier up.
            access.sql(lab, "db1", "CREATE TABLE app.late (id INT PRIMARY KEY)")
            faults.kill(lab, "db1")
            event(lab, "failover_waiting")
        assert until_replaced(lab, "db1")["primary"] == "db3"
        client.wait_for_writes()
        assert_nothing_lost(client)


def test_replica_that_stopped_long_ago_is_not_promoted(lab):
    access.sql(lab, "db3", "STOP REPLICA")
    until(lab, lambda now: ackers(now) == ["db2"])
    access.sql(lab, "db1", *[INSERT] * 100)
    faults.kill(lab, "db2")
    event(lab, "server_unreachable")
    faults.kill(lab, "db1")
    message = problem(lab, "nothing is promoted")
    assert int(message.split("db3 lacks at least ")[1].split()[0]) >= 100
    assert access.status(lab)["primary"] == "db1"


def test_delayed_replica_is_never_promoted_or_waited_for_and_keeps_its_delay(lab):
    configure(lab, servers={"db3": {"priority": 500}})
    change_source(lab, "db3", "SOURCE_DELAY = 3600")
    until(lab, lambda now: ackers(now) == ["db2"] and now["failover_ready"]["ready"])
    assert refusal(post(lab, "switchover", to="db3")) == "target_not_eligible"
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        # It alone receives the last commits, which nobody acknowledges.
        faults.cut(lab, "db2", ["db1"])
        outlast(0.3)
        faults.kill(lab, "db1")
        assert until_replaced(lab, "db1")["primary"] == "db2"
        client.wait_for_writes()
        assert_nothing_lost(client)
    cluster = until(lab, lambda now: server(now, "db3")["source"] == "db2" and server(now, "db3")["role"] == "replica")
    wait_for(
        "both threads",
        lambda: (
            replication(lab, "db3")["Replica_IO_Running"] == "Yes" == replication(lab, "db3")["Replica_SQL_Running"]
        ),
    )
    assert (replication(lab, "db3")["SQL_Delay"], ackers(cluster)) == (3600, [])
    assert "db3 was passed over: it is delayed by 3600 s" in event(lab, "failover")["message"]


def test_filtered_replica_is_no_candidate(lab):
    configure(lab, servers={"db3": {"priority": 500}})
    mysql = "CHANGE REPLICATION FILTER REPLICATE_IGNORE_TABLE = (app.other)"
    statement = mysql if lab.options.database == "mysql" else "SET GLOBAL replicate_ignore_table = 'app.other'"
    wait_for("the filter", lambda: access.sql(lab, "db3", "STOP REPLICA", statement, "START REPLICA") == [])
    until(lab, lambda now: ackers(now) == ["db2"] and now["failover_ready"]["ready"])
    faults.kill(lab, "db1")
    assert until_replaced(lab, "db1")["primary"] == "db2"
    assert "db3 was passed over: it has a replication filter" in event(lab, "failover")["message"]


def test_stopped_applier_is_left_stopped_and_named_when_it_alone_has_the_newest_writes(lab):
    access.sql(lab, "db3", "STOP REPLICA SQL_THREAD")
    until(lab, lambda now: all(agent["readers"] == ["db2"] for agent in now["agents"]))
    event(lab, "applier_stopped")
    assert replication(lab, "db3")["Replica_SQL_Running"] == "No"
    with CheckingClient(lab) as client:
        faults.cut(lab, "db2", ["db1"])
        client.wait_for_writes()
        faults.kill(lab, "db1")
        assert "only db3 has" in problem(lab, "a backlog and a stopped applier")
        access.sql(lab, "db3", "START REPLICA SQL_THREAD")
        assert until_replaced(lab, "db1")["primary"] == "db3"
        client.wait_for_writes()
        assert_nothing_lost(client)


def test_applier_that_a_backup_blocks_is_left_alone_and_is_the_last_choice(lab):
    configure(lab, servers={"db3": {"priority": 500}})
    with faults.lagging(lab, "db3"):
        assert "lock" in event(lab, "applier_blocked")["message"]
        until(lab, lambda now: all(agent["readers"] == ["db2"] for agent in now["agents"]))
        stop(lab, "db1", "heartbeat")
        outlast(0.3)
        faults.kill(lab, "db1")
        assert until_replaced(lab, "db1")["primary"] == "db2"
        assert replication(lab, "db3")["Replica_SQL_Running"] == "Yes"
        access.sql(lab, "db2", INSERT)
    assert "db3 was passed over: it is not applying" in event(lab, "failover")["message"]
    until(lab, lambda now: now["failover_ready"]["ready"])
    wait_until_equal(lab, ["db2", "db3"])


def test_replication_error_is_reported_and_never_skipped(lab):
    write_on_replica(lab, "db3", "SET sql_log_bin = 0", "INSERT INTO app.ledger VALUES (7, 1, 1)")
    access.sql(lab, "db1", "INSERT INTO app.ledger VALUES (7, 2, 2)", INSERT)
    assert "Duplicate entry '7'" in (message := event(lab, "applier_error")["message"])
    assert "(1062)" in message
    outlast(1)
    assert access.sql(lab, "db3", "SELECT run FROM app.ledger") == [{"run": 1}]
    assert replication(lab, "db3")["Replica_SQL_Running"] == "No"


@pytest.mark.shares_lab
def test_replica_that_points_at_the_wrong_source_is_put_right(lab):
    change_source(
        lab,
        "db3",
        f"SOURCE_HOST = '{lab.nodes['db2'].address}'"
        + (", MASTER_USE_GTID = slave_pos" if lab.options.database == "mariadb" else ""),
    )
    wait_for("the right source", lambda: replication(lab, "db3")["Source_Host"] == lab.nodes["db1"].address)
    lifecycle.wait_until_ready(lab)


def test_replica_fetches_purged_binlogs_from_another_and_is_rebuilt_on_request_if_none_has_them(lab):
    stop(lab, "db3", "database")
    until(lab, lambda now: ackers(now) == ["db2"])
    access.sql(lab, "db1", INSERT)
    wait_until_equal(lab, ["db1", "db2"])
    purge_binlogs(lab, "db1")
    outlast(1)
    until_whole(lab)
    wait_until_equal(lab, ["db1", "db2", "db3"])
    assert (events(lab, "needs_rebuild"), server(access.status(lab), "db3")["source"]) == ([], "db1")

    run(lab, "maintenance", "start", "lab", "db3", "--for", "5m", "--reason", "test", "--wait")
    access.sql(lab, "db3", "STOP REPLICA IO_THREAD")
    access.sql(lab, "db1", INSERT)
    wait_until_equal(lab, ["db1", "db2"])
    purge_binlogs(lab, "db2")
    purge_binlogs(lab, "db1")
    outlast(1)
    access.operate(lab, "switchover", to="db2")
    run(lab, "maintenance", "end", "lab", "db3")
    assert "which db2 has purged from its binlogs" in event(lab, "needs_rebuild")["message"]
    assert replication(lab, "db3")["Source_Host"] == lab.nodes["db1"].address

    assert post(lab, "servers/db3/rebuild").status_code == 202
    until_whole(lab)
    wait_until_equal(lab, ["db1", "db2", "db3"])


def test_half_received_transaction_is_rolled_back(lab):
    digits = "(SELECT 0 AS n" + "".join(f" UNION ALL SELECT {digit}" for digit in range(1, 10)) + ")"
    access.sql(lab, "db1", "CREATE TABLE app.big (id INT AUTO_INCREMENT PRIMARY KEY, filler MEDIUMTEXT)", INSERT)
    wait_until_equal(lab, ["db1", "db2", "db3"])
    before = {name: replication(lab, name)["Read_Source_Log_Pos"] for name in ("db2", "db3")}
    faults.freeze(lab, "ctl1")
    for name in before:
        faults.freeze(lab, name)

    def write():
        with pytest.raises(TillermanError):
            access.sql(
                lab,
                "db1",
                f"INSERT INTO app.big (filler) SELECT REPEAT('x', 30000) FROM {digits} a, {digits} b, {digits} c",
            )

    stop(lab, "db1", "heartbeat")
    writer = threading.Thread(target=write)
    writer.start()
    binlog = max((lab.folder / "db1" / "data").glob("binlog.0*"))
    # The frozen replicas' sockets take only a part of it.
    wait_for("it to be logged", lambda: binlog.stat().st_size > 30_000_000)
    sending = ("Sending to client", "Writing to net")
    wait_for(
        "both sockets to be full",
        lambda: sum(row["State"] in sending for row in access.sql(lab, "db1", "SHOW PROCESSLIST")) == 2,
    )
    faults.kill(lab, "db1")
    writer.join()
    for name in before:
        faults.thaw(lab, name)
    for name, position in before.items():
        wait_for("the rest", lambda name=name: replication(lab, name)["Replica_IO_Running"] != "Yes")
        assert position + 30_000 < replication(lab, name)["Read_Source_Log_Pos"] < 30_000_000
    faults.heal(lab)
    primary = until_replaced(lab, "db1")["primary"]
    access.sql(lab, primary, "INSERT INTO app.big (filler) VALUES ('')")
    wait_for(
        "the follower",
        lambda: [access.sql(lab, name, "SELECT COUNT(*) AS n FROM app.big") for name in before] == [[{"n": 1}]] * 2,
    )
    assert "a repair failed" not in (lab.folder / "ctl1" / "controller.log").read_text()


def test_schema_change_that_waits_is_no_stall_and_a_switchover_names_it(lab):
    stop(lab, "db1", "heartbeat")
    with access.as_admin(lab, "db1") as cut_over:
        access.execute(cut_over, "LOCK TABLES app.ledger WRITE")
        waiting = [
            threading.Thread(target=access.sql, args=(lab, "db1", statement))
            for statement in ("ALTER TABLE app.ledger ADD extra INT", INSERT)
        ]
        for thread in waiting:
            thread.start()
        outlast(3)
        routing = access.status(lab)["agents"]
        response = post(lab, "switchover")
        assert refusal(response) == "primary_busy"
        assert "ALTER is running" in response.json()["detail"]
        assert refusal(post(lab, "failover")) == "primary_alive"
        assert (access.status(lab)["agents"], events(lab, "stalled")) == (routing, [])
    for thread in waiting:
        thread.join()


@pytest.mark.parametrize("servers", [2, 3])
def test_failover_waits_while_the_only_copy_is_applied_by_hand_from_a_mariadb_relay_log(make_lab, servers):
    lab = make_lab(servers=servers)
    access.sql(lab, "db2", "STOP SLAVE SQL_THREAD")
    for other in lab.names("database")[2:]:
        faults.cut(lab, other, ["db1"])
    access.sql(lab, "db1", *[INSERT] * 3)
    faults.kill(lab, "db1")
    event(lab, "promotion_refused")
    access.sql(lab, "db2", "STOP SLAVE")
    place = "RELAY_LOG_FILE = '{Relay_Log_File}', RELAY_LOG_POS = {Relay_Log_Pos}".format_map(replication(lab, "db2"))
    access.sql(lab, "db2", f"CHANGE MASTER TO MASTER_USE_GTID = no, {place}")
    outlast(3)
    assert access.status(lab)["epoch"] == 1
    access.sql(lab, "db2", "START SLAVE SQL_THREAD")
    wait_for("the relay log", lambda: "has read all" in replication(lab, "db2")["Replica_SQL_Running_State"])
    access.sql(lab, "db2", "STOP SLAVE", "CHANGE MASTER TO MASTER_USE_GTID = slave_pos")
    promoted = until_replaced(lab, "db1")["primary"]
    assert access.sql(lab, promoted, "SELECT COUNT(*) AS n FROM app.ledger") == [{"n": 3}]
    assert events(lab, "not_managed") == []
