"""What a person can do: cancel, pause, clear the cooldown, adopt."""

import pytest

from tests.support import (
    INSERT,
    assert_nothing_lost,
    cli,
    configure,
    event,
    events,
    one_message,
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
    write_on_replica,
)
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for


def test_cancelled_failover_stays_cancelled_and_the_old_primary_resumes(lab):
    with CheckingClient(lab) as client:
        with faults.lagging(lab, "db2"), faults.lagging(lab, "db3"):
            client.wait_for_writes()
            stop(lab, "db1", "database")
            operation = event(lab, "failover_waiting")["operation"]
            assert "is cancelled" in run(lab, "cancel", operation)
            assert access.outcome(lab, operation)["code"] == "cancelled"
        problem(lab, "dba has cancelled the failover")
        outlast(2.5)
        assert refusal(access.call(lab, "POST", f"/v1/operations/{operation}/cancel")) == "operation_ended"
        cluster = until_whole(lab)
        client.wait_for_writes()
        assert_nothing_lost(client)
    assert (cluster["primary"], cluster["epoch"]) == ("db1", 1)


def test_operation_past_its_commit_point_cannot_be_cancelled(make_lab, database):
    lab = make_lab(database)
    configure(lab, without_ackers="block", degrade_after="1h", servers={"db3": {"priority": "never"}})
    stop(lab, "db1", "heartbeat")
    wait_for("equal servers", lambda: len({one["gtids"] for one in access.status(lab)["servers"]}) == 1)
    # With no replica to acknowledge its journal row, the new primary cannot open.
    faults.cut(lab, "db2", ["db3"])
    faults.kill(lab, "db1")
    until(lab, lambda now: now["primary"] == "db2")
    assert "past_commit_point" in one_message(cli(lab, "cancel", "lab"), 3)
    faults.heal(lab)
    until_replaced(lab, "db1")


def test_cooldown_holds_a_second_failover_until_it_is_cleared(make_lab, database):
    lab = make_lab(database, rejoin="rebuild")
    configure(lab, failover_cooldown="1h")
    faults.kill(lab, "db1")
    second = until_replaced(lab, "db1")["primary"]
    lifecycle.start(lab, "db1")
    until(lab, lambda now: server(now, "db1")["acker"] and len(now["failover_ready"]["reasons"]) == 1)
    faults.kill(lab, second)
    problem(lab, "tillerman cooldown clear lab")
    run(lab, "cooldown", "clear", "lab")
    assert until_replaced(lab, second)["epoch"] == 3


def test_pause_stops_repair_and_failover_outlives_a_restart_and_runs_out(lab):
    assert "--for must be a duration" in one_message(cli(lab, "pause", "lab", "--for", "soon"), 2)
    assert "--all" in one_message(cli(lab, "pause", "--for", "1h"), 2)
    assert "lab is paused until" in run(lab, "pause", "--all", "--for", "1h", "--reason", "moving racks")
    configure(lab)
    assert "moving racks" in run(lab, "status")
    access.sql(lab, "db3", "STOP REPLICA IO_THREAD")
    until(lab, lambda now: all(agent["readers"] == ["db2"] for agent in now["agents"]))
    assert replication(lab, "db3")["Replica_IO_Running"] == "No"
    faults.kill(lab, "db1")
    problem(lab, "dba has paused tillerman")

    assert post(lab, "pause", duration="1s").status_code == 200
    assert until_replaced(lab, "db1")["pause"] is None
    assert "has run out" in event(lab, "resumed")["message"]


def test_switchover_that_is_asked_for_during_a_pause_is_finished(lab):
    run(lab, "pause", "lab", "--for", "1h")
    access.operate(lab, "switchover", to="db2")
    until(lab, lambda now: now["protected"] and [one["source"] for one in now["servers"]] == ["db2", None, "db2"])


def promote_by_hand(lab, name):
    source = "rpl_semi_sync_replica_enabled" if lab.options.database == "mysql" else "rpl_semi_sync_slave_enabled"
    access.sql(
        lab, name, "STOP REPLICA", "RESET REPLICA ALL", f"SET GLOBAL {source} = 0", "SET GLOBAL read_only = 0", INSERT
    )


def test_promotion_made_by_hand_is_paged_not_fenced_and_adopted(lab):
    stop(lab, "ctl1", "controller")
    stop(lab, "db1", "heartbeat")
    access.sql(lab, "db1", INSERT)
    wait_until_equal(lab, ["db1", "db2", "db3"])
    stop(lab, "db1", "database")
    promote_by_hand(lab, "db3")
    lifecycle.start(lab, "ctl1")
    alert = event(lab, "promoted_by_hand")
    assert (alert["severity"], "tillerman adopt lab db3" in alert["message"]) == ("page", True)
    assert refusal(post(lab, "failover")) == "promoted_by_hand"
    assert refusal(post(lab, "adopt", to="db2")) == "target_not_eligible"

    # The old primary must not resume over it.
    lifecycle.start(lab, "db1")
    until(lab, lambda now: server(now, "db1")["reachable"])
    outlast(1)
    assert [one["read_only"] for one in access.status(lab)["servers"]] == [True, True, False]

    assert run(lab, "adopt", "lab", "db3", "--yes").endswith("db3 is the primary of lab.\n")
    lifecycle.wait_until_ready(lab)
    assert who_serves(lab, "proxy1", lab.write_port) == {"db3"}
    wait_until_equal(lab, ["db1", "db2", "db3"])
    assert events(lab, "quarantined") == []


@pytest.mark.parametrize("writes_too_soon", [False, True])
def test_adopt_of_a_server_with_a_backlog(lab, writes_too_soon):
    run(lab, "pause", "lab", "--for", "1h")
    access.sql(lab, "db2", "STOP REPLICA SQL_THREAD")
    access.sql(lab, "db1", *[INSERT] * 5)
    wait_until_equal(lab, ["db1", "db3"])
    faults.kill(lab, "db1")
    too_soon = "INSERT INTO app.ledger (id, run, number) VALUES (1000, 0, 0)"
    access.sql(lab, "db2", "SET GLOBAL read_only = 0", *[too_soon] * writes_too_soon)
    event(lab, "promoted_by_hand")
    assert "own relay log (its applier is stopped: start it" in post(lab, "adopt", to="db2").json()["detail"]
    access.sql(lab, "db2", "START REPLICA SQL_THREAD")
    wait_for("the backlog", lambda: post(lab, "adopt", to="db2", dry_run=True).status_code < 300)
    access.sql(lab, "db2", INSERT)

    adopted = cli(lab, "adopt", "lab", "db2", "--yes")
    if writes_too_soon and lab.options.database == "mariadb":
        assert "before it had applied all that it received" in adopted.stderr
        access.operate(lab, "adopt", to="db2", accept_data_loss=True)
        run(lab, "resume", "lab")
        highest = "SELECT MAX(id) AS id FROM app.ledger"
        wait_for("the later write", lambda: access.sql(lab, "db3", highest) == access.sql(lab, "db2", highest))
        assert access.sql(lab, "db3", "SELECT id FROM app.ledger WHERE id = 1000") == []
        run(lab, "rebuild", "lab", "db3", "--yes", "--accept-data-loss")
    else:
        assert adopted.returncode == 0, adopted.stderr
        run(lab, "resume", "lab")
    wait_until_equal(lab, ["db2", "db3"])
    assert access.sql(lab, "db3", "SELECT COUNT(*) AS n FROM app.ledger") == [{"n": 6 + writes_too_soon}]


def test_follower_that_skips_the_first_beat_of_an_adopted_mariadb_is_given_the_row(any_lab):
    lab = any_lab
    run(lab, "pause", "lab", "--for", "1h")
    access.sql(lab, "db2", "STOP REPLICA SQL_THREAD")
    access.sql(lab, "db1", *[INSERT] * 50)
    wait_until_equal(lab, ["db1", "db3"])
    faults.kill(lab, "db1")
    access.sql(lab, "db2", "SET GLOBAL read_only = 0")
    beat = "SELECT ts FROM meta.heartbeat WHERE server_id = 2"
    wait_for("its first beat", lambda: access.sql(lab, "db2", beat))
    access.sql(lab, "db2", "START REPLICA SQL_THREAD")
    wait_for("the backlog", lambda: post(lab, "adopt", to="db2", dry_run=True).status_code < 300)
    run(lab, "adopt", "lab", "db2", "--yes")
    run(lab, "resume", "lab")
    access.sql(lab, "db2", INSERT)
    wait_until_equal(lab, ["db2", "db3"])
    wait_for("a beat", lambda: access.sql(lab, "db3", beat))
    assert "RestoreBeat(server='db3'" in (lab.folder / "ctl1" / "controller.log").read_text()
    assert not server(until(lab, lambda now: server(now, "db3")["acker"]), "db3")["errant"]


def test_adopt_runs_the_errant_check_and_names_what_would_be_lost(make_lab, database):
    lab = make_lab(database, errant_repair="on_request")
    write_on_replica(lab, "db3", "FLUSH PRIVILEGES")
    gtid = until(lab, lambda now: server(now, "db3")["errant"] and not server(now, "db3")["acker"])["servers"][2][
        "errant"
    ]
    run(lab, "pause", "lab", "--for", "1h")
    access.sql(lab, "db3", "STOP REPLICA")
    access.sql(lab, "db1", INSERT)
    promote_by_hand(lab, "db3")
    faults.kill(lab, "db1")
    wait_for("the page", lambda: events(lab, "promoted_by_hand"))
    response = post(lab, "adopt", to="db3")
    assert refusal(response) == "errant_transactions"
    errant = response.json()["errant"]
    assert errant.startswith(gtid[:4])
    assert refusal(post(lab, "adopt", to="db3", accept_errant=errant)) == "writes_out_of_reach"
    access.operate(lab, "adopt", to="db3", accept_errant=errant, accept_data_loss=True)
    assert server(access.status(lab), "db2")["role"] == "quarantined"
