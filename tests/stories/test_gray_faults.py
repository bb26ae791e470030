"""Servers that are alive and of no use, and those that only look so."""

import shlex
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.adoption import person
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
    problem,
    refusal,
    replication,
    server,
    stop,
    tillerman,
    until,
    until_replaced,
    until_whole,
    wait_until_equal,
    write_on_replica,
)
from tillerman_core.settings.values import Address
from tillerman_deploy import files
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.client import CheckingClient
from tillerman_lab.network import inside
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


def test_pause_of_the_agents_is_not_held_against_the_servers(any_lab):
    lab = any_lab
    for paused in ([*HOSTS], [*HOSTS, "ctl1"]):
        # The pause has to begin while the agents wait for an answer.
        faults.freeze(lab, "db1")
        outlast(0.4)
        for name in paused:
            faults.freeze(lab, name, "agent" if name in HOSTS else "controller")
        faults.thaw(lab, "db1")
        outlast(4)
        faults.heal(lab)
        until_whole(lab)
        outlast(1)
    assert (events(lab, "hidden_from_proxy"), access.get(lab, "/v1/operations")["operations"]) == ([], [])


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


def test_slow_disk_on_which_the_redo_log_is_recycled_moves_nothing(lab):
    access.sql(lab, "db1", "CREATE TABLE app.wide (id INT AUTO_INCREMENT PRIMARY KEY, words TEXT)")
    hundred_kilobytes = "INSERT INTO app.wide (words) VALUES " + ", ".join(["(REPEAT('x', 10000))"] * 10)
    with CheckingClient(lab, writers=2) as client, faults.slow_disk(lab, "db1", seconds_per_sync=0.1):
        client.wait_for_writes(20)
        with ThreadPoolExecutor(40) as pool:
            # More than the redo log holds.
            list(pool.map(lambda _: access.sql(lab, "db1", hundred_kilobytes), range(400)))
    assert access.get(lab, "/v1/operations")["operations"] == []


def test_sessions_that_begin_read_only_are_paged_on_the_primary_and_end_with_a_promotion(lab):
    access.sql(lab, "db1", "SET GLOBAL TRANSACTION READ ONLY")
    assert "cannot write" in event(lab, "transaction_read_only", severity="page")["message"]
    assert access.status(lab)["health"] == "page"
    access.sql(lab, "db1", "SET GLOBAL TRANSACTION READ WRITE")
    access.sql(lab, "db2", "SET GLOBAL TRANSACTION READ ONLY")
    stop(lab, "ctl1", "controller")
    until_whole(lab)
    access.operate(lab, "switchover", to="db2")
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        assert_nothing_lost(client)


def test_primary_whose_init_connect_fails_is_not_ok_and_stays(lab):
    access.sql(lab, "db1", "SET GLOBAL init_connect = 'SELECT nothing'")
    assert "db1 turns new connections from proxy" in event(lab, "clients_refused")["message"]
    assert access.status(lab)["health"] != "ok"
    access.sql(lab, "db1", "SET GLOBAL init_connect = ''")
    wait_for("its health", lambda: access.status(lab)["health"] == "ok")
    assert access.get(lab, "/v1/operations")["operations"] == []


def test_primary_hands_over_before_its_host_stops_it_and_no_other_account_can_ask_for_that(lab, tmp_path):
    configure(lab, failover_cooldown="10m")
    access.sql(lab, "db1", "CREATE USER tillerman_stop@'127.0.0.1' IDENTIFIED BY 'secret'")
    written = files.before_stopping(lab.options.database, 3306, "secret")
    for name in ("hand-over", "mysql-stop.cnf"):
        (tmp_path / name).write_text(written[name])
    [drop_in] = {text for name, text in written.items() if name.endswith("tillerman-hand-over.conf")}
    command = shlex.split(drop_in.partition("ExecStop=-")[2].replace("/etc/tillerman", str(tmp_path)))

    def exec_stop(name):
        with inside(lab.nodes[name].netns):
            done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, "")

    with CheckingClient(lab) as client, ThreadPoolExecutor() as pool:
        with access.connect(lab, lab.nodes["db1"].address, 3306, lab.app) as application:
            access.execute(application, "DO GET_LOCK('tillerman.stop', 0)")
            outlast(1.5)
        assert access.status(lab)["epoch"] == 1

        stopping_too = pool.submit(exec_stop, "db2")
        until(lab, lambda now: "about to be stopped" in (server(now, "db2")["obstacles"]["to_promotion"] or ""))
        exec_stop("db1")
        stopping_too.result()
        faults.shut_down(lab, "db1")
        client.wait_for_writes(50)
        assert (access.status(lab)["primary"], events(lab, "failover")) == ("db3", [])
        assert "the host of db1 is about to stop it" in event(lab, "switchover")["message"]
        assert_nothing_lost(client)
    if lab.options.proxy == "proxysql":
        assert (client.failed_writes, client.failed_reads) == (0, 0), client.last_error


@pytest.mark.one_database
def test_applier_that_gave_up_on_a_lock_is_started_again_and_nobody_is_told_to_erase_it(lab):
    word = "replica" if lab.options.database == "mysql" else "slave"
    access.sql(
        lab, "db1", "CREATE TABLE app.prices (id INT PRIMARY KEY, cents INT)", "INSERT INTO app.prices VALUES (1, 5)"
    )
    wait_for("the row", lambda: access.sql(lab, "db3", "SELECT * FROM app.prices"))
    impatient = f"SET GLOBAL {word}_transaction_retries = 0, GLOBAL innodb_lock_wait_timeout = 1"
    access.sql(lab, "db3", "STOP REPLICA SQL_THREAD", impatient, "START REPLICA SQL_THREAD")
    with access.as_admin(lab, "db3", 60) as report:
        access.execute(report, "BEGIN", "SELECT * FROM app.prices LOCK IN SHARE MODE")
        access.sql(lab, "db1", "UPDATE app.prices SET cents = 6")
        until(lab, lambda now: any("a cause that can pass" in problem for problem in now["problems"]))
    wait_for("the new price", lambda: access.have_equal_rows(lab, EVERYONE, "app.prices"))
    assert events(lab, "applier_error") == []


def test_receiver_that_another_reader_has_displaced_is_started_again(make_lab, mysql):
    lab = make_lab(mysql)
    [own] = access.sql(lab, "db3", "SELECT @@server_uuid AS uuid, @@server_id AS id")
    with access.as_admin(lab, "db1") as reader:
        access.execute(reader, f"SET @replica_uuid = '{own['uuid']}', @source_binlog_checksum = 'NONE'")
        reader._execute_command(0x12, struct.pack("<IHI", 4, 0, own["id"]))
        log = lab.nodes["db3"].pidfiles["database"].with_suffix(".log")
        wait_for("the source to drop db3", lambda: "same server_uuid" in log.read_text())
    wait_for("the receiver", lambda: replication(lab, "db3")["Replica_IO_Running"] == "Yes")
    access.sql(lab, "db1", INSERT)
    wait_until_equal(lab, EVERYONE)
    assert events(lab, "needs_rebuild") == []


@pytest.mark.one_database
def test_page_names_who_holds_the_lock_that_stops_the_writes(make_lab, database):
    lab = make_lab(database, proxies=1)
    if lab.options.database == "mysql":
        person.set_options(lab, "db2", "performance_schema = ON")
        person.restart(lab, "db2")
        until_whole(lab)
    access.operate(lab, "switchover", to="db2")
    if lab.options.database == "mariadb":
        access.sql(lab, "db2", "INSTALL PLUGIN IF NOT EXISTS metadata_lock_info SONAME 'metadata_lock_info'")
    with faults.lagging(lab, "db2"):
        assert f"({lab.admin.user}@" in problem(lab, "held by connection")


def test_replica_that_others_could_not_follow_or_that_would_not_beat_is_named_and_passed_over(lab):
    configure(lab, servers={"db2": {"priority": 500}})
    account = lab.accounts["repl_db3"]
    user = f"{account.user}@'%'"
    changes = [
        (f"ALTER USER {user} ACCOUNT LOCK", f"ALTER USER {user} ACCOUNT UNLOCK", "has locked"),
        (f"REVOKE REPLICATION SLAVE ON *.* FROM {user}", f"GRANT REPLICATION SLAVE ON *.* TO {user}", "not granted"),
        (f"RENAME USER {user} TO gone@'%'", f"RENAME USER gone@'%' TO {user}", "has no account"),
        (*(f"ALTER USER {user} IDENTIFIED BY '{word}'" for word in ("other", account.password)), "another password"),
    ]
    for change, undoing, words in changes:
        write_on_replica(lab, "db2", "SET sql_log_bin = 0", change)
        assert words in post(lab, "switchover", to="db2").json()["detail"]
        assert "db3 could not replicate from it" in problem(lab, words)
        write_on_replica(lab, "db2", "SET sql_log_bin = 0", undoing)
    until(lab, lambda now: now["problems"] == [] and now["failover_ready"]["candidate"] == "db2")

    faults.kill(lab, "db2", "heartbeat")
    assert access.operate(lab, "switchover")["target"] == "db3"
    assert "db2 was passed over: it runs no pt-heartbeat" in event(lab, "switchover")["message"]
    assert event(lab, "no_heartbeat_writer")["server"] == "db2"


def test_strain_puts_every_load_on_the_primary_and_moves_nothing(as_root):
    done = tillerman("lab", "strain", "--minutes", "0.25", "--megabytes", "20")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("time(s): the longest gap in writes") == 5
