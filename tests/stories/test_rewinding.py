"""A server's own transactions are undone, so that it rejoins with no copy, or it stays as it is and says why."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import (
    INSERT,
    assert_nothing_lost,
    die_after,
    event,
    events,
    post,
    problem,
    refusal,
    run,
    server,
    stop,
    until,
    until_replaced,
    until_whole,
    wait_until_equal,
    write_on_replica,
    write_that_reaches_no_replica,
)
from tillerman_lab import access, faults, lifecycle, processes, programs
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for

EVERYONE = ["db1", "db2", "db3"]
STEPS = ["check", "leave", "save", "plan", "undo", "reset", "compare"]


def count(lab, name, rows="app.ledger WHERE number = 424242"):
    return access.sql(lab, name, f"SELECT COUNT(*) AS found FROM {rows}")[0]["found"]


def crash_with_a_waiting_commit(lab, *statement):
    thread, told = write_that_reaches_no_replica(lab, *statement)
    stop(lab, "db1", "database")
    thread.join()
    assert told == ["error"]
    primary = until_replaced(lab, "db1")["primary"]
    faults.heal(lab)
    return primary


def until_the_dry_run_says(lab, name, text):
    """It leaves out what the binlogs say if they cannot be read at once."""

    def answer():
        found = post(lab, f"servers/{name}/rewind", dry_run=True)
        return text in found.text and [found]

    return wait_for(f"a plan that says {text!r}", answer, pause=0.2)[0]


def test_crashed_primary_is_rewound_wakes_nobody_and_can_lead_again(lab):
    primary = crash_with_a_waiting_commit(lab)
    # On MariaDB, the new primary passes the number of the lost transaction.
    access.sql(lab, primary, *[INSERT] * 20)
    until_whole(lab)

    told = event(lab, "rewind", severity="notice")
    steps = access.outcome(lab, told["operation"])["steps"]
    assert [step["name"] for step in steps] == STEPS
    saved = Path(re.search(r" in (/\S+);", told["message"])[1])
    assert "@3=424242" in programs.run("mariadb-binlog", "--force-read", "--verbose", saved)
    assert (count(lab, "db1"), events(lab, "rebuild"), events(lab, "quarantined")) == (0, [], [])

    with CheckingClient(lab) as client:
        access.operate(lab, "switchover", to="db1")
        client.wait_for_writes(50)
        lifecycle.wait_until_ready(lab)
        assert_nothing_lost(client)
    wait_until_equal(lab, EVERYONE)
    assert [one["errant"] for one in access.status(lab)["servers"]] == ["", "", ""]


def test_commit_that_cannot_be_undone_stays_with_the_reason(lab):
    access.sql(lab, "db1", "CREATE TABLE app.keyless (n INT)")
    crash_with_a_waiting_commit(lab, "INSERT INTO app.keyless VALUES (1)")
    lifecycle.start(lab, "db1")
    assert "db1" in problem(lab, "app.keyless, which has no primary key")
    assert (server(access.status(lab), "db1")["role"], count(lab, "db1", "app.keyless")) == ("quarantined", 1)
    assert "no primary key" in event(lab, "quarantined")["message"]
    assert refusal(until_the_dry_run_says(lab, "db1", "no primary key")) == "cannot_rewind"
    assert len(events(lab, "rewind_failed")) == 1


def test_write_that_a_degraded_primary_acknowledged_is_undone_only_on_request(lab):
    for name in ("db2", "db3"):
        stop(lab, name, "database")
    access.sql(lab, "db1", "INSERT INTO app.ledger (run, number) VALUES (0, 424242)")
    stop(lab, "db1", "database")
    for name in ("db2", "db3"):
        lifecycle.start(lab, name)
    until(lab, lambda now: all(server(now, name)["role"] != "unreachable" for name in ("db2", "db3")))
    access.operate(lab, "failover", accept_data_loss=True)
    lifecycle.start(lab, "db1")
    assert "no proof against loss" in event(lab, "quarantined")["message"]
    assert (count(lab, "db1"), events(lab, "rewind")) == (1, [])

    assert "db1 is rewound" in run(lab, "rewind", "lab", "db1", "--yes")
    until_whole(lab)
    wait_until_equal(lab, EVERYONE)


def test_write_between_a_restart_and_a_second_crash_is_not_taken_for_a_waiting_commit(lab):
    stop(lab, "db1", "heartbeat")
    wait_until_equal(lab, EVERYONE)
    stop(lab, "db1", "database")
    until_replaced(lab, "db1")
    faults.cut(lab, "db1", ["ctl1"])
    lifecycle.start(lab, "db1")
    write_on_replica(lab, "db1", "INSERT INTO app.ledger (run, number) VALUES (0, 424242)")
    stop(lab, "db1", "database")
    lifecycle.start(lab, "db1")
    faults.heal(lab)
    assert "clients may have been told OK" in event(lab, "rewind_failed")["message"]
    assert (server(access.status(lab), "db1")["role"], count(lab, "db1")) == ("quarantined", 1)


def test_errant_rows_of_a_replica_are_undone_on_request_under_load(lab):
    access.sql(
        lab,
        "db1",
        "CREATE TABLE app.prices (id INT PRIMARY KEY, cents INT)",
        "INSERT INTO app.prices VALUES (1, 5), (2, 7)",
    )
    wait_for("the prices", lambda: count(lab, "db3", "app.prices") == 2)
    write_on_replica(lab, "db3", "UPDATE app.prices SET cents = 0", "DELETE FROM app.prices WHERE id = 2")
    until_the_dry_run_says(lab, "db3", "3 row change(s) of 2 transaction(s) in app.prices")
    assert count(lab, "db3", "app.prices") == 1

    with CheckingClient(lab) as client:
        client.wait_for_writes(50)
        with access.as_admin(lab, "db3", 60) as report:
            access.execute(report, "BEGIN", "SELECT * FROM app.prices LOCK IN SHARE MODE")
            post(lab, "servers/db3/rewind")
            until(lab, lambda now: "a lock that a client holds" in server(now, "db3")["rebuild"]["steps"][-1]["detail"])
        until_whole(lab)
        assert_nothing_lost(client)
    assert access.have_equal_rows(lab, EVERYONE, "app.prices")
    wait_until_equal(lab, EVERYONE)


@pytest.mark.timeout(300)
def test_rewind_goes_on_though_the_controller_and_the_server_are_killed_after_each_step(lab):
    crash_with_a_waiting_commit(lab)
    for step in STEPS[1:]:
        die_after(lab, step)
        lifecycle.start(lab, "db1")
        wait_for(f"the controller to die after {step}", lambda: not processes.pid_of(lab.nodes["ctl1"], "controller"))
        stop(lab, "db1", "database")
    until_whole(lab)
    assert (count(lab, "db1"), len(events(lab, "rewind")), events(lab, "rebuild")) == (0, 1, [])
    wait_until_equal(lab, EVERYONE)


def test_replica_that_alone_received_a_waiting_commit_is_rewound_after_the_old_primary(lab):
    run(lab, "maintenance", "start", "lab", "db3", "--for", "10m", "--reason", "a backup", "--wait")
    stop(lab, "db1", "heartbeat")
    wait_until_equal(lab, EVERYONE)
    faults.cut(lab, "db3", ["ctl1"])
    faults.cut(lab, "db1", ["db2"])
    with ThreadPoolExecutor() as pool:
        write = pool.submit(access.sql, lab, "db1", "INSERT INTO app.ledger (run, number) VALUES (0, 424242)")
        wait_for("db3 to have the row", lambda: count(lab, "db3"))
        stop(lab, "db1", "database")
    assert write.exception()
    assert until_replaced(lab, "db1")["primary"] == "db2"
    faults.heal(lab)
    run(lab, "maintenance", "end", "lab", "db3")
    until_whole(lab)
    assert ([count(lab, name) for name in EVERYONE], events(lab, "rebuild")) == ([0, 0, 0], [])
    access.operate(lab, "switchover", to="db3")
    access.sql(lab, "db3", INSERT)
    wait_until_equal(lab, EVERYONE)
