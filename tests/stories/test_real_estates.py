"""What backups, stock settings and everyday administration must not do to a working cluster."""

import signal
import tomllib

import pytest
import tomlkit

from tests.support import (
    ackers,
    assert_nothing_lost,
    cli,
    configure,
    event,
    events,
    outlast,
    problem,
    replication,
    run,
    stop,
    until,
    until_replaced,
    wait_until_equal,
)
from tillerman_lab import access, faults, lifecycle, processes
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for

SERVERS = ["db1", "db2", "db3"]


def reload_with(lab, change):
    path = lab.folder / "ctl1" / "controller.toml"
    settings = tomllib.loads(path.read_text())
    change(settings["clusters"][lab.cluster])
    path.write_text(tomlkit.dumps(settings))
    processes.send([processes.pid_of(lab.nodes["ctl1"], "controller")], signal.SIGHUP)


def test_switchover_to_a_replica_under_a_backup_goes_through_or_holds_no_write(lab):
    with CheckingClient(lab, writers=4) as client, faults.backup_lock(lab, "db2"):
        client.wait_for_writes(50)
        if lab.options.database == "mysql":
            assert "db2 is locked for a backup" in cli(lab, "switchover", "lab", "--to", "db2", "--dry-run").stderr
            assert client.failed_writes == 0
            assert access.operate(lab, "switchover")["target"] == "db3"
        else:
            access.operate(lab, "switchover", to="db2")
        client.wait_for_writes(50)
        assert_nothing_lost(client)


def test_failover_takes_the_free_replica_though_the_one_under_a_backup_has_more(make_lab, mysql):
    lab = make_lab(mysql)
    with CheckingClient(lab, writers=4) as client, faults.backup_lock(lab, "db2"):
        client.wait_for_writes(50)
        faults.cut(lab, "db3", ["db1"])
        client.wait_for_writes(20)
        faults.kill(lab, "db1")
        assert until_replaced(lab, "db1")["primary"] == "db3"
        assert "db2 was passed over: it is locked for a backup" in event(lab, "failover")["message"]
        client.wait_for_writes(50)
        assert_nothing_lost(client)


def test_failover_passes_over_an_idle_replica_under_a_global_read_lock(lab):
    run(lab, "pause", "lab", "--for", "5m", "--reason", "a test", "--yes")
    stop(lab, "db1", "database")
    event(lab, "promotion_refused")
    wait_until_equal(lab, ["db2", "db3"])
    wait_for(
        "db2 to have applied all", lambda: "read all relay log" in replication(lab, "db2")["Replica_SQL_Running_State"]
    )
    with faults.lagging(lab, "db2"):
        operation = access.operate(lab, "failover")
    assert operation["target"] == "db3"
    assert "db2 was passed over: it takes no write" in " ".join(operation["reasons"])


def test_new_primary_that_cannot_be_opened_hands_on_in_spite_of_the_cooldown(make_lab, mysql, tmp_path):
    lab = make_lab(mysql)
    asked, may_go_on = tmp_path / "asked", tmp_path / "go"
    hook = ["sh", "-c", f"touch {asked}; until [ -e {may_go_on} ]; do sleep 0.02; done"]
    configure(lab, failover_cooldown="1h", before_promotion=hook)
    lifecycle.wait_until_ready(lab)
    with CheckingClient(lab, writers=4) as client:
        client.wait_for_writes(50)
        faults.kill(lab, "db1")
        wait_for("the hook", asked.exists)
        first = access.status(lab)["operation"]["target"]
        with faults.backup_lock(lab, first):
            may_go_on.touch()
            client.wait_for_writes(50)
            assert access.status(lab)["primary"] not in ("db1", first)
        assert_nothing_lost(client)


def test_clone_waits_out_a_backup_and_a_long_read_on_the_server_that_it_rebuilds(make_lab, mysql):
    lab = make_lab(mysql)
    with access.as_admin(lab, "db3") as reader:
        access.execute(reader, "BEGIN", "SELECT * FROM app.ledger")
        with faults.backup_lock(lab, "db3"):
            operation = access.ask_for(lab, "servers/db3/rebuild")
            outlast(2)
        outlast(2)
        assert access.get(lab, f"/v1/operations/{operation}")["state"] == "running"
    wait_for("the rebuild", lambda: lifecycle.start(lab, "db3") or events(lab, "rebuild"), pause=0.2)
    assert not events(lab, "rebuild_failed")


def test_session_with_a_logged_temporary_table_makes_nobody_errant_in_a_switchover(lab):
    for old, new in (("db1", "db2"), ("db2", "db3")):
        access.sql(lab, old, "SET GLOBAL binlog_format = MIXED")
        with access.connect(lab, lab.nodes[old].address, 3306, lab.app) as session:
            access.execute(session, "CREATE TEMPORARY TABLE app.scratch (n INT)")
            access.operate(lab, "switchover", to=new)
        lifecycle.wait_until_ready(lab)
    outlast(1)
    assert [one["errant"] for one in access.status(lab)["servers"] if one["errant"]] == []
    assert events(lab, "errant_cleared") == []


@pytest.mark.parametrize("promotion", ["switchover", "failover"])
def test_others_follow_a_mariadb_that_was_restored_by_hand(make_lab, promotion):
    lab = make_lab()
    with CheckingClient(lab, writers=4) as client:
        access.operate(lab, "switchover", to="db2")
        lifecycle.wait_until_ready(lab)
        run(lab, "maintenance", "start", "lab", "db3", "--for", "5m", "--reason", "a restore", "--wait")
        access.sql(lab, "db3", "STOP SLAVE", "RESET MASTER", "START SLAVE")
        run(lab, "maintenance", "end", "lab", "db3", "--wait")
        lifecycle.wait_until_ready(lab)
        outlast(1)
        if promotion == "failover":
            run(lab, "pause", "lab", "--for", "5m", "--reason", "a test", "--yes")
            stop(lab, "db2", "database")
            event(lab, "promotion_refused")
        access.operate(lab, promotion, to="db3")
        run(lab, "resume", "lab", "--yes")
        stop(lab, "ctl1", "controller")
        lifecycle.start(lab, "ctl1")
        until(lab, lambda cluster: "db1" in ackers(cluster) and cluster["protected"])
        client.wait_for_writes(50)
        if promotion == "switchover":
            lifecycle.wait_until_ready(lab)
            access.operate(lab, "switchover", to="db1")
        assert_nothing_lost(client)
    assert events(lab, "errant_transactions") + events(lab, "quarantined") == []
    wait_until_equal(lab, ["db1", "db3"])


def enabled_events(lab, name):
    rows = access.sql(lab, name, "SELECT EVENT_NAME AS name FROM information_schema.EVENTS WHERE STATUS = 'ENABLED'")
    return {row["name"] for row in rows}


def definitions(lab, name):
    columns = "EVENT_NAME, DEFINER, EVENT_DEFINITION, SQL_MODE, TIME_ZONE, CHARACTER_SET_CLIENT, COLLATION_CONNECTION"
    return access.sql(lab, name, f"SELECT {columns} FROM information_schema.EVENTS ORDER BY 1")


@pytest.fixture
def scheduled(lab):
    for name in SERVERS:
        access.sql(lab, name, "SET GLOBAL event_scheduler = ON")
    access.sql(
        lab,
        "db1",
        "CREATE TABLE app.runs (id INT AUTO_INCREMENT PRIMARY KEY, event CHAR(9), server INT)",
        "SET sql_mode = 'PIPES_AS_CONCAT', time_zone = '+05:00', NAMES latin1",
        *(
            f"CREATE DEFINER = {definer} EVENT app.`{name}` ON SCHEDULE {schedule}"
            f" DO INSERT INTO app.runs (event, server) VALUES ('{name[:4]}', @@server_id)"
            for name, definer, schedule in [
                ("tick", "admin", "EVERY 1 SECOND"),
                ("a b;", "app", "EVERY 1 DAY STARTS NOW() + INTERVAL 1 DAY"),
                ("off", "app", "EVERY 1 SECOND DISABLE"),
                ("once", "app", "AT NOW() + INTERVAL 1 SECOND ON COMPLETION PRESERVE"),
                ("later", "app", "AT NOW() + INTERVAL 1 HOUR"),
            ]
        ),
    )
    wait_for("the one-off", lambda: access.sql(lab, "db1", "SELECT 1 FROM app.runs WHERE event = 'once'"))
    return {"tick", "a b;", "later"}


def until_it_ticks_on(lab, name):
    query = f"SELECT 1 FROM app.runs WHERE event = 'tick' AND server = {name[2:]}"
    wait_for(f"the event to run on {name}", lambda: access.sql(lab, name, query))


def test_scheduled_events_follow_a_switchover_and_a_crash_and_a_one_off_runs_once(lab, scheduled):
    before = definitions(lab, "db1")
    wait_for("the plan to name them", lambda: "app.tick" in run(lab, "switchover", "lab", "--to", "db2", "--dry-run"))
    access.operate(lab, "switchover", to="db2")
    until_it_ticks_on(lab, "db2")
    lifecycle.wait_until_ready(lab)
    assert [enabled_events(lab, name) for name in SERVERS] == [set(), scheduled, set()]

    faults.kill(lab, "db2")
    new = until_replaced(lab, "db2")["primary"]
    wait_for("the events to start", lambda: enabled_events(lab, new) == scheduled)
    lifecycle.start(lab, "db2")
    access.sql(lab, "db2", "SET GLOBAL event_scheduler = ON")
    wait_for("them to stop on the old primary", lambda: not enabled_events(lab, "db2"))
    assert [definitions(lab, name) for name in SERVERS] == [before] * 3
    runs = access.sql(lab, new, "SELECT event, COUNT(*) AS times FROM app.runs WHERE event != 'tick' GROUP BY 1")
    assert runs == [{"event": "once", "times": 1}]


def test_missing_privilege_for_events_warns_and_bars_no_failover(lab, scheduled):
    wait_for("them to be stored", lambda: "app.tick" in run(lab, "switchover", "lab", "--dry-run"))
    access.sql(lab, "db1", "REVOKE EVENT ON *.* FROM tillerman")
    stop(lab, "ctl1", "controller")
    lifecycle.start(lab, "ctl1")
    problem(lab, "lacks the EVENT privilege")
    lifecycle.wait_until_ready(lab)
    faults.kill(lab, "db1")
    new = until_replaced(lab, "db1")["primary"]
    problem(lab, f"could not be started on {new}")
    access.sql(lab, new, "GRANT EVENT ON *.* TO tillerman")
    wait_for("the events to start", lambda: enabled_events(lab, new) == scheduled)


@pytest.mark.parametrize(
    "exemption", [("maintenance", "start", "lab", "db1"), ("pause", "lab")], ids=lambda one: one[0]
)
def test_nothing_exempts_a_replaced_primary_from_the_fence(lab, exemption):
    faults.cut(lab, "db1", ["db2", "db3", "ctl1", "proxy1", "proxy2"])
    until_replaced(lab, "db1")
    run(lab, *exemption, "--for", "1h", "--reason", "a repair", "--yes")
    faults.heal(lab)
    wait_for("the fence", lambda: access.sql(lab, "db1", "SELECT @@read_only AS closed")[0]["closed"])


def test_acker_that_is_struck_from_the_file_leaves_as_by_server_remove(lab):
    with CheckingClient(lab, writers=4) as client:
        reload_with(lab, lambda cluster: cluster["servers"].pop("db3"))
        event(lab, "server_removed", server="db3")
        cluster = until(lab, lambda cluster: cluster["failover_ready"]["ready"] and len(cluster["servers"]) == 2)
        assert (ackers(cluster), replication(lab, "db3")["Replica_IO_Running"]) == (["db2"], "No")
        assert not events(lab, "unprotected")
        faults.kill(lab, "db1")
        assert until_replaced(lab, "db1")["primary"] == "db2"
        assert_nothing_lost(client)


def test_last_acker_that_is_struck_from_the_file_stays_until_it_is_given_up_and_leaves_once(any_lab):
    lab = any_lab
    stop(lab, "db2", "database")
    event(lab, "evicted", server="db2")
    reload_with(lab, lambda cluster: cluster["servers"].pop("db3"))
    problem(lab, "stays until another replica acknowledges")
    assert access.status(lab)["protected"]

    run(lab, "server", "remove", "lab", "db3", "--accept-data-loss", "--yes")
    until(lab, lambda cluster: len(cluster["servers"]) == 2)
    lifecycle.start(lab, "db2")
    until(lab, lambda cluster: cluster["protected"] and ackers(cluster) == ["db2"])
    assert (len(events(lab, "server_removed")), replication(lab, "db3")["Replica_IO_Running"]) == (1, "No")


def test_replicas_are_brought_over_to_a_new_password_once_the_primary_takes_it(lab):
    def dump_threads():
        # The controller logs in with the replicas' accounts too, to try them.
        return {row["Id"] for row in access.sql(lab, "db1", "SHOW PROCESSLIST") if "Binlog Dump" in row["Command"]}

    with CheckingClient(lab, writers=4) as client:
        before = dump_threads()
        reload_with(lab, lambda cluster: cluster.update(replication_password="it's new"))
        problem(lab, "refuses the settings' password")
        assert dump_threads() == before

        access.sql(lab, "db1", *(f"ALTER USER repl_{name} IDENTIFIED BY 'it''s new'" for name in SERVERS))
        wait_for("both to log in anew", lambda: len(dump_threads() - before) == 2 and not dump_threads() & before)
        lifecycle.wait_until_ready(lab)
        access.sql(lab, "db1", *(f"KILL {one}" for one in dump_threads()))
        client.wait_for_writes()
        assert (events(lab, "unprotected", severity="page"), client.failed_writes) == ([], 0)
        assert_nothing_lost(client)
