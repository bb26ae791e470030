"""Bringing a cluster back to full strength."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import (
    INSERT,
    ackers,
    assert_nothing_lost,
    cli,
    configure,
    event,
    events,
    one_message,
    post,
    problem,
    purge_binlogs,
    refusal,
    replication,
    run,
    server,
    stop,
    tillerman,
    until,
    until_replaced,
    until_whole,
    wait_until_equal,
    who_serves,
    write_on_replica,
    write_that_reaches_no_replica,
)
from tillerman_deploy.files import REBUILD_MARIADB
from tillerman_lab import access, faults, lifecycle, programs
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for

EVERYONE = ["db1", "db2", "db3"]


def rows(lab, name, table):
    return access.sql(lab, name, f"SELECT * FROM {table} WHERE server_id = 1")


def test_old_primary_that_is_ahead_only_by_a_heartbeat_is_put_right_and_rejoins(lab):
    thread, _ = write_that_reaches_no_replica(lab, "REPLACE INTO meta.heartbeat VALUES ('2001-01-01T00:00:00', 1)")
    stop(lab, "db1", "database")
    thread.join()
    primary = until_replaced(lab, "db1")["primary"]
    faults.heal(lab)
    until_whole(lab)
    assert "Heal(server='db1'" in (lab.folder / "ctl1" / "controller.log").read_text()
    assert rows(lab, "db1", "meta.heartbeat") == rows(lab, primary, "meta.heartbeat") != []
    assert events(lab, "rebuild") == events(lab, "quarantined") == []
    access.operate(lab, "switchover", to="db1")
    access.sql(lab, "db1", INSERT)
    lifecycle.wait_until_ready(lab)
    wait_until_equal(lab, EVERYONE)


def test_old_primary_with_a_write_of_its_own_is_quarantined_saved_and_rebuilt_on_request(make_lab, database):
    lab = make_lab(database, rejoin="quarantine")
    thread, told = write_that_reaches_no_replica(lab)
    faults.cut(lab, "db1", ["ctl1"])
    primary = until_replaced(lab, "db1")["primary"]
    # On MariaDB, the new primary passes the number of the lost transaction.
    access.sql(lab, primary, *[INSERT] * 20)
    faults.heal(lab)
    thread.join()
    assert told == ["error"]

    alert = event(lab, "quarantined")["message"]
    [found] = json.loads(run(lab, "errant", "show", "lab", "--json"))["servers"]
    [lost] = found["transactions"]
    assert (found["server"], found["errant"], lost["tables"], lost["effect"]) == (
        "db1",
        lost["gtid"],
        ["app.ledger"],
        "data",
    )
    assert lost["gtid"] in alert
    saved = Path(found["saved_to"])
    assert (str(saved) in alert, saved.stat().st_mode & 0o777) == (True, 0o600)
    assert "@3=424242" in programs.run("mariadb-binlog", "--force-read", "--verbose", saved)
    assert who_serves(lab, "proxy1", lab.read_port) != {"db1"}

    assert refusal(post(lab, f"servers/{primary}/rebuild")) == "server_is_primary"
    assert "is saved to a file first" in run(lab, "rebuild", "lab", "db1", "--dry-run")
    started = post(lab, "servers/db1/rebuild").json()
    until_whole(lab)
    steps = access.outcome(lab, started["id"])["steps"]
    assert [step["name"] for step in steps] == ["check", "leave", "save", "copy", "restart"]
    wait_until_equal(lab, EVERYONE)
    # A rebuilt server is as good as any.
    access.operate(lab, "switchover", to="db1")
    lifecycle.wait_until_ready(lab)
    assert [one["errant"] for one in access.status(lab)["servers"]] == ["", "", ""]


def test_mysql_shut_down_while_a_commit_waits_tells_the_client_ok_and_the_alert_says_so(make_lab, mysql):
    lab = make_lab(mysql)
    thread, told = write_that_reaches_no_replica(lab)
    faults.shut_down(lab, "db1")
    thread.join()
    until_replaced(lab, "db1")
    faults.heal(lab)
    lifecycle.start(lab, "db1")
    alert = event(lab, "quarantined")["message"]
    assert told == ["ok"]
    assert "Clients may have seen them succeed" in alert
    assert Path(re.search(r"saved in (\S+)\.", alert)[1]).stat().st_size > 200


def test_rebuild_shows_progress_can_be_cancelled_and_is_resumed_by_the_next_controller(make_lab):
    lab = make_lab(("mariadb", None))
    gate = lab.folder / "ctl1" / "gate"
    example = f"bash {REBUILD_MARIADB} {gate.with_name('rebuild.cnf')}"
    configure(
        lab,
        rebuild_command=[
            "sh",
            "-c",
            f"trap '' PIPE; until test -e {gate}; do echo 40 percent; sleep 0.1; done; {example}",
        ],
    )

    def start():
        started = post(lab, "servers/db3/rebuild").json()
        until(lab, lambda now: server(now, "db3")["rebuild"]["steps"][-1]["detail"] == "40 percent")
        return started["id"]

    start()
    assert "at copy 40 percent" in run(lab, "status")
    assert refusal(post(lab, "switchover")) == "rebuild_in_progress"
    assert "is cancelled" in run(lab, "cancel", "lab")
    assert "has not finished" in problem(lab, "db3 needs a rebuild")
    assert server(access.status(lab), "db3")["role"] == "quarantined"

    operation = start()
    stop(lab, "ctl1", "controller")
    lifecycle.start(lab, "ctl1")
    until(lab, lambda now: server(now, "db3")["rebuild"]["steps"][-1]["detail"] == "an earlier run has not ended")
    gate.touch()
    assert access.outcome(lab, operation)["state"] == "succeeded"
    lifecycle.wait_until_ready(lab)


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("count", [3, pytest.param(20, marks=pytest.mark.soak)])
def test_failovers_in_a_row_each_end_with_three_equal_servers(make_lab, database, count):
    lab = make_lab(database, rejoin="rebuild")
    strikes = [
        faults.kill,
        lambda lab, name: faults.cut(lab, name, ["ctl1", *(other for other in EVERYONE if other != name)]),
        faults.freeze,
        faults.cut,
        faults.shut_down,
    ]
    for number in range(count):
        primary = access.status(lab)["primary"]
        with CheckingClient(lab) as client:
            client.wait_for_writes(100 + random.Random(number).randrange(200))
            strikes[number % len(strikes)](lab, primary)
            until_replaced(lab, primary)
            client.wait_for_writes()
            faults.heal(lab)
            cluster = until_whole(lab)
            assert_nothing_lost(client)
        wait_until_equal(lab, EVERYONE)
        assert (cluster["epoch"], cluster["problems"]) == (number + 2, [])
    assert events(lab, "rebuild")


@pytest.mark.one_database
def test_server_is_removed_and_added_again_as_a_spare_and_by_rebuild(make_lab, database, proxy):
    lab = make_lab(database, proxy)
    add = [
        "server",
        "add",
        "lab",
        "fourth",
        "--host",
        lab.nodes["db3"].address,
        "--replication-user",
        "repl_db3",
        "--yes",
    ]
    assert "server_exists" in one_message(cli(lab, *add), 3)
    assert "server_is_primary" in one_message(cli(lab, "server", "remove", "lab", "db1", "--yes"), 3)
    run(lab, "server", "remove", "lab", "db3", "--yes")
    assert replication(lab, "db3")["Replica_IO_Running"] == "No"
    configure(lab)
    assert "Removed at run time: db3" in run(lab, "status")
    assert "last_acker" in one_message(cli(lab, "server", "remove", "lab", "db2", "--yes"), 3)
    access.sql(lab, "db1", INSERT)

    assert "It catches up from the binlogs" in run(lab, *add, "--spare", "--wait")
    cluster = until(lab, lambda now: ackers(now) == ["db2", "fourth"] and now["failover_ready"]["ready"])
    assert [agent["readers"] for agent in cluster["agents"]] == [["db2"], ["db2"]]
    wait_until_equal(lab, EVERYONE)

    run(lab, "server", "remove", "lab", "fourth", "--yes")
    access.sql(lab, "db1", INSERT)
    purge_binlogs(lab, "db1")
    wait_for("it to be known", lambda: "has purged" in run(lab, *add, "--dry-run"))
    assert post(lab, "servers", name="fourth", host=lab.nodes["db3"].address, replication_user="repl_db3").json()[
        "rebuild"
    ]
    until_whole(lab)
    wait_until_equal(lab, EVERYONE)
    access.operate(lab, "switchover", to="fourth")
    assert who_serves(lab, "proxy1", lab.write_port) == {"db3"}


def test_server_that_may_be_in_use_or_has_other_data_is_not_added_unasked(lab):
    run(lab, "server", "remove", "lab", "db3", "--yes")
    body = {"name": "db3", "host": lab.nodes["db3"].address, "replication_user": "repl_db3"}
    write_on_replica(lab, "db3", INSERT)
    assert refusal(post(lab, "servers", **body)) == "errant_transactions"
    access.sql(lab, "db3", "SET GLOBAL read_only = 0")
    assert refusal(post(lab, "servers", **body, rebuild=True)) == "server_writable"
    assert refusal(post(lab, "servers", **body | {"name": "db4", "port": 3307})) == "server_unreachable"
    assert post(lab, "servers", **body | {"host": "db3; shutdown"}).status_code == 422
    assert [one["name"] for one in access.status(lab)["servers"]] == ["db1", "db2"]


def test_wait_for_a_returning_server_ends_at_its_appliers_error(any_lab):
    lab = any_lab
    start = ["maintenance", "start", "lab", "db3", "--for", "10m", "--wait", "--reason"]
    assert "--reason is empty" in one_message(cli(lab, *start, " "), 2)
    run(lab, *start, "a slip of the hand")
    write_on_replica(lab, "db3", "SET sql_log_bin = 0", "DROP TABLE app.ledger")
    access.sql(lab, "db1", INSERT)
    until(lab, lambda now: server(now, "db3")["applier_error"])
    assert "its applier has stopped" in one_message(cli(lab, "maintenance", "end", "lab", "db3", "--wait"), 1)


@pytest.mark.shares_lab
def test_maintenance_drains_suspends_repair_and_ends_only_when_caught_up(lab):
    run(lab, "maintenance", "start", "lab", "db3", "--for", "10m", "--reason", "new disks", "--wait")
    cluster = access.status(lab)
    assert (ackers(cluster), [agent["readers"] for agent in cluster["agents"]]) == (["db2"], [["db2"], ["db2"]])
    assert "is in maintenance (new disks)" in post(lab, "switchover", to="db3").json()["detail"]
    assert refusal(post(lab, "servers/db2/maintenance", duration="1m", reason="too")) == "last_acker"
    access.sql(lab, "db3", "STOP REPLICA IO_THREAD")
    wait_for("time to pass", lambda: server(access.status(lab), "db3")["lag_seconds"] > 1.5)
    assert replication(lab, "db3")["Replica_IO_Running"] == "No"

    with faults.lagging(lab, "db3"):
        run(lab, "maintenance", "end", "lab", "db3")
        event(lab, "applier_blocked")
        cluster = access.status(lab)
        assert (server(cluster, "db3")["maintenance"]["phase"], ackers(cluster)) == ("returning", ["db2"])
    lifecycle.wait_until_ready(lab)

    assert post(lab, "servers/db2/maintenance", duration="1s", reason="brief").status_code == 200
    assert "has run out" in event(lab, "maintenance_ended", server="db2")["message"]
    lifecycle.wait_until_ready(lab)


def test_last_acker_goes_into_maintenance_without_holding_a_write_up(make_lab, database):
    lab = make_lab(database, servers=2)
    configure(lab, degrade_after="1h")
    with CheckingClient(lab) as client:
        run(
            lab,
            "maintenance",
            "start",
            "lab",
            "db2",
            "--for",
            "10m",
            "--reason",
            "patch",
            "--accept-data-loss",
            "--wait",
        )
        faults.shut_down(lab, "db2")
        client.wait_for_writes()
        lifecycle.start(lab, "db2")
        run(lab, "maintenance", "end", "lab", "db2", "--wait")
        lifecycle.wait_until_ready(lab)
        assert_nothing_lost(client)
    assert events(lab, severity="page") == []


@pytest.mark.timeout(900)
def test_rolling_upgrade_from_mysql_8_0_to_8_4(make_lab, mysql_homes):
    if not {"8.0", "8.4"} <= mysql_homes.keys():
        pytest.skip("it needs MySQL 8.0 and 8.4; give --mysql-home for each")
    lab = make_lab(("mysql", mysql_homes["8.0"]))

    def patch(name):
        run(lab, "maintenance", "start", "lab", name, "--for", "10m", "--reason", "upgrade", "--wait")
        for command in (["fault", "stop", name], ["start", name, "--mysql-home", mysql_homes["8.4"]]):
            done = tillerman("lab", *command, "--dir", lab.folder)
            assert done.returncode == 0, done.stderr
        run(lab, "maintenance", "end", "lab", name, "--wait")
        until(lab, lambda now: now["failover_ready"]["ready"] and len(ackers(now)) == 2)

    with CheckingClient(lab) as client:
        patch("db3")
        assert refusal(post(lab, "servers/db3/rebuild")) == "release_series_differ"
        patch("db2")
        wait_for("a switchover", lambda: access.operate(lab, "switchover"))
        until(lab, lambda now: now["failover_ready"]["ready"] and len(ackers(now)) == 2)
        patch("db1")
        client.wait_for_writes()
        assert_nothing_lost(client)
    wait_until_equal(lab, EVERYONE)
    cluster = access.status(lab)
    assert {one["version"][:9] for one in cluster["servers"]} == {"mysql 8.4"}
    assert (cluster["epoch"], events(lab, "failover"), events(lab, severity="page")) == (2, [], [])


def test_chaos_prints_a_timeline_and_a_report(as_root):
    done = tillerman("lab", "chaos", "--seed", "3", "--minutes", "0.2")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^ +\d+\.\d\d  mend every link", done.stdout, re.MULTILINE)
    assert re.search(r"Acknowledged: [1-9]\d+\n0 broken promise", done.stdout)


def supervised(lab, work):
    """MySQL stops at the end of a clone, and counts on a service manager to start it."""
    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        wait_for("the rebuild", lambda: working.done() or lifecycle.start(lab, "db3"), 200, pause=0.2)
        return working.result()


def test_rebuild_does_not_erase_what_it_cannot_save_unless_told_to(make_lab, database):
    lab = make_lab(database)
    write_on_replica(lab, "db3", "INSERT INTO app.ledger VALUES (900, 1, 1)")
    purge_binlogs(lab, "db3")
    assert "not_saved" in one_message(cli(lab, "rebuild", "lab", "db3", "--yes"), 1)
    assert access.sql(lab, "db3", "SELECT id FROM app.ledger") == [{"id": 900}]
    assert "not saved" in supervised(lab, lambda: run(lab, "rebuild", "lab", "db3", "--yes", "--accept-data-loss"))
    lifecycle.wait_until_ready(lab)
    wait_until_equal(lab, EVERYONE)


def test_stored_rebuild_ends_when_the_controller_is_restarted_to_observe(any_lab):
    lab = any_lab
    configure(lab, rebuild_command=["sleep", "5"])
    lifecycle.wait_until_ready(lab)
    started = post(lab, "servers/db3/rebuild").json()
    configure(lab, mode="observe")
    assert access.outcome(lab, started["id"])["code"] == "mode_forbids"


def test_rebuild_waits_out_a_pause_and_saves_what_was_written_meanwhile(make_lab, database):
    lab = make_lab(database)
    # A frozen agent keeps it among the readers, and so in its first step.
    faults.freeze(lab, "proxy2" if access.holder(access.status(lab)) == "proxy1" else "proxy1", "agent")
    started = post(lab, "servers/db3/rebuild").json()
    until(lab, lambda now: not server(now, "db3")["acker"] and replication(lab, "db3")["Replica_IO_Running"] == "No")
    post(lab, "pause", duration="10m")
    until(lab, lambda now: server(now, "db3")["rebuild"]["steps"][-1]["name"] == "copy")
    write_on_replica(lab, "db3", "INSERT INTO app.ledger VALUES (900, 1, 1)")
    post(lab, "resume")
    assert supervised(lab, lambda: access.outcome(lab, started["id"]))["state"] == "succeeded"
    assert [
        b"ledger" in path.read_bytes() for path in (lab.folder / "ctl1" / "saved").rglob("*") if path.is_file()
    ] == [True]


def test_rebuild_copies_a_replica_at_its_rate_and_that_one_can_still_take_over(make_lab, database):
    lab = make_lab(database)
    filler = "INSERT INTO app.filler VALUES ({}, REPEAT('x', 1000000))"
    access.sql(
        lab, "db1", "CREATE TABLE app.filler (id INT PRIMARY KEY, text MEDIUMTEXT)", *map(filler.format, range(6))
    )
    configure(lab, rebuild_rate=10 if lab.options.database == "mysql" else 1)
    lifecycle.wait_until_ready(lab)
    assert {refusal(post(lab, "servers/db3/rebuild", donor=name)) for name in ("db3", "nope")} == {"unfit_donor"}
    assert "a copy of db1" in run(lab, "rebuild", "lab", "db3", "--from", "db1", "--dry-run")
    wait_for("db2 to be fit", lambda: "a copy of db2" in post(lab, "servers/db3/rebuild", dry_run=True).text)

    with CheckingClient(lab, writers=1, fixed_rate=50) as client:
        started = post(lab, "servers/db3/rebuild").json()
        until(lab, lambda now: server(now, "db3")["rebuild"]["donor"])
        assert "is being copied to db3" in post(lab, "servers/db2/rebuild", accept_data_loss=True).text
        faults.kill(lab, "db1")
        assert until_replaced(lab, "db1")["primary"] == "db2"
        until_whole(lab)
        assert_nothing_lost(client)
    done = access.outcome(lab, started["id"])
    assert (done["state"], done["donor"]) == ("succeeded", "db2")
    wait_until_equal(lab, EVERYONE)
    assert access.have_equal_rows(lab, EVERYONE, "app.filler")
