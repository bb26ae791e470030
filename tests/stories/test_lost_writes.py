"""Ways in which a real estate could lose a write that a client was told of."""

import contextlib
import shutil
import time

import pytest

from tests.support import (
    INSERT,
    ackers,
    assert_nothing_lost,
    cli,
    configure,
    event,
    events,
    outlast,
    post,
    problem,
    replication,
    server,
    stop,
    until,
    until_replaced,
    until_whole,
    wait_until_equal,
    waiting_commits,
    write_that_reaches_no_replica,
)
from tillerman_core.errors import TillermanError
from tillerman_core.settings.values import Address
from tillerman_lab import access, faults, lifecycle, styles
from tillerman_lab.client import CheckingClient, RetryingClient
from tillerman_lab.processes import wait_for

SERVERS, REPLICAS = ["db1", "db2", "db3"], ["db2", "db3"]


def value(lab, name, expression):
    return access.sql(lab, name, f"SELECT {expression} AS value")[0]["value"]


def refusal_of_failover(lab):
    return wait_for("the refusal", lambda: events(lab, "promotion_refused", severity="page"), pause=0.1)[0]["message"]


def rebuild(lab, name):
    access.ask_for(lab, f"servers/{name}/rebuild", accept_data_loss=True)

    def is_rebuilt():
        lifecycle.start(lab, name)  # A clone ends by stopping the server.
        return events(lab, "rebuild", server=name)

    wait_for(f"{name} to be rebuilt", is_rebuilt, 120, pause=0.2)


def test_primary_that_stops_logging_is_barred_and_resumes_with_every_write_after_a_restart(make_lab):
    lab = make_lab(rejoin="rebuild")
    with CheckingClient(lab, writers=4) as client:
        client.wait_for_writes(50)
        faults.stop_logging(lab, "db1")
        assert "stopped writing its binlog" in event(lab, "history_broken", severity="page")["message"]
        wait_for("the writes to be barred", lambda: value(lab, "db1", "@@read_only"))
        cluster = access.status(lab)
        assert (cluster["protected"], cluster["failover_ready"]["ready"]) == (False, False)

        stop(lab, "db1", "database")
        assert "stopped writing its binlog" in refusal_of_failover(lab)
        lifecycle.start(lab, "db1")
        client.wait_for_writes(50)
        assert not events(lab, "rebuild")
        assert "--accept-data-loss" in cli(lab, "rebuild", "lab", "db2", "--yes").stderr
        for name in REPLICAS:
            rebuild(lab, name)
        until_whole(lab)
        assert_nothing_lost(client)
    wait_until_equal(lab, SERVERS)


def test_switchover_is_rolled_back_if_the_primary_has_just_stopped_logging(make_lab, tmp_path):
    lab = make_lab()
    # The hook keeps the switchover waiting, after its checks.
    wait = f"until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    configure(lab, before_promotion=["/bin/sh", "-c", wait], hook_timeout="2m", failure_timeout="20s")
    lifecycle.wait_until_ready(lab)
    started = post(lab, "switchover", to="db2").json()
    faults.stop_logging(lab, "db1")
    access.sql(lab, "db1", INSERT)
    (tmp_path / "go").touch()
    operation = access.outcome(lab, started["id"])
    assert (operation["state"], operation["code"]) == ("rolled_back", "primary_unavailable")
    assert "stopped writing its binlog" in event(lab, "history_broken", severity="page")["message"]


def test_primary_that_stops_logging_and_dies_unseen_is_neither_replaced_unasked_nor_taken_for_clean(make_lab):
    lab = make_lab()
    stop(lab, "ctl1", "controller")
    faults.stop_logging(lab, "db1")
    access.sql(lab, "db1", "INSERT INTO app.ledger (run, number) VALUES (0, 1)")
    # Killed before it has sent that announcement, it would leave no trace outside its own disk.
    wait_for("a replica to hear of the next binlog", lambda: replication(lab, "db2")["Read_Source_Log_Pos"] == 4)
    stop(lab, "db1", "database")
    lifecycle.start(lab, "ctl1")
    assert "binlog" in refusal_of_failover(lab)

    assert access.operate(lab, "failover", accept_data_loss=True)["lossless"] is False
    lifecycle.start(lab, "db1")
    assert "a history of its own" in problem(lab, "db1 needs a rebuild")
    cluster = access.status(lab)
    assert (server(cluster, "db1")["role"], "db1" in ackers(cluster)) == ("quarantined", False)
    assert value(lab, "db1", "(SELECT COUNT(*) FROM app.ledger WHERE number = 1)") == 1


def test_replica_that_was_down_during_a_reset_is_not_trusted_when_the_numbers_have_passed_it(make_lab, database):
    lab = make_lab(database, rejoin="rebuild")
    with CheckingClient(lab, writers=4) as client:
        client.wait_for_writes(50)
        stop(lab, "db3", "database")
        before = len(client.acknowledged)
        faults.reset_binlogs(lab, "db1")
        assert "gone back" in event(lab, "history_broken", severity="page")["message"]
        client.wait_for_writes(before + 300)
        lifecycle.start(lab, "db3")
        problem(lab, "db3 needs a rebuild")
        assert not access.status(lab)["failover_ready"]["ready"]
        stop(lab, "db1", "database")
        assert "gone back" in refusal_of_failover(lab)

        lifecycle.start(lab, "db1")
        client.wait_for_writes(50)
        assert not events(lab, "rebuild")
        for name in REPLICAS:
            rebuild(lab, name)
        until_whole(lab)
        assert_nothing_lost(client)
    wait_until_equal(lab, SERVERS)


@pytest.mark.parametrize(
    ("domains", "has_a_last_beat"), [("one domain", False), ("one domain", True), ("a domain each", False)]
)
def test_primary_that_was_reset_rejoins_at_its_place_in_the_new_history(make_lab, domains, has_a_last_beat):
    lab = make_lab()
    configure(lab, servers={"db3": {"priority": "never"}})
    for name in SERVERS if domains == "a domain each" else ():
        access.sql(lab, name, f"SET GLOBAL gtid_domain_id = {name[-1]}")
    access.sql(lab, "db1", *[INSERT] * 600)
    access.operate(lab, "switchover", to="db2")
    lifecycle.wait_until_ready(lab)
    faults.reset_binlogs(lab, "db2")
    event(lab, "history_broken")
    for name in ("db1", "db3"):
        rebuild(lab, name)
    until_whole(lab)

    # db1 passes the number that db2 still has from its time as db1's replica.
    if has_a_last_beat:
        for name in ("db1", "db3"):
            faults.deafen(lab, name, ["db2"])
        outlast(0.4)
    stop(lab, "db2", "database")
    assert until_replaced(lab, "db2")["primary"] == "db1"
    faults.heal(lab)
    access.sql(lab, "db1", *[INSERT] * 2000)
    until_whole(lab)
    wait_until_equal(lab, SERVERS)


def test_replicas_are_kept_when_the_primary_comes_back_writable_from_an_old_copy(make_lab, database):
    lab = make_lab(database, rejoin="rebuild")
    data, old_copy = lab.folder / "db1" / "data", lab.folder / "db1" / "old"
    faults.freeze(lab, "db1")
    shutil.copytree(data, old_copy, ignore=shutil.ignore_patterns("*.sock*", "*.pid"))
    faults.thaw(lab, "db1")
    until_whole(lab)
    if access.status(lab)["primary"] != "db1":
        access.operate(lab, "switchover", to="db1")
    with CheckingClient(lab, writers=4) as client:
        client.wait_for_writes()
    stop(lab, "ctl1", "controller")
    stop(lab, "db1", "database")
    shutil.rmtree(data)
    old_copy.rename(data)
    lifecycle.start(lab, "db1")
    access.sql(lab, "db1", "SET GLOBAL read_only = 0")
    lifecycle.start(lab, "ctl1")

    assert "has restarted without" in event(lab, "history_broken", severity="page")["message"]
    wait_for("the writes to be barred", lambda: value(lab, "db1", "@@read_only"))
    access.operate(lab, "failover", accept_data_loss=True)
    until(lab, lambda cluster: cluster["protected"], "the other replica to follow")
    assert not events(lab, "rebuild")
    assert_nothing_lost(client)


def discard_relay_log(lab, name, unblock):
    faults.restart_replication(lab, name, unblock)
    if lab.options.database == "mysql":
        access.sql(lab, name, "STOP REPLICA", "CHANGE REPLICATION SOURCE TO SOURCE_CONNECT_RETRY = 1", "START REPLICA")


def test_relay_logs_that_are_discarded_while_the_controller_is_away_bar_the_failover(lab):
    with CheckingClient(lab, writers=4) as client, contextlib.ExitStack() as stack:
        client.wait_for_writes(50)
        stop(lab, "ctl1", "controller")
        locks = {name: stack.enter_context(contextlib.ExitStack()) for name in REPLICAS}
        for name, lock in locks.items():
            lock.enter_context(faults.lagging(lab, name))
        client.wait_for_writes(50)
        stop(lab, "db1", "database")
        for name, lock in locks.items():
            discard_relay_log(lab, name, lock.close)
        lifecycle.start(lab, "ctl1")
        assert "discarded its relay log" in refusal_of_failover(lab)
        lifecycle.start(lab, "db1")
        until_whole(lab)
        assert_nothing_lost(client)


def test_new_controller_fails_over_by_itself_when_the_relay_logs_are_as_they_were(lab):
    with CheckingClient(lab, writers=4) as client:
        client.wait_for_writes(50)
        stop(lab, "ctl1", "controller")
        with faults.lagging(lab, "db2"), faults.lagging(lab, "db3"):
            client.wait_for_writes(50)
            stop(lab, "db1", "database")
        lifecycle.start(lab, "ctl1")
        until_replaced(lab, "db1")
        assert_nothing_lost(client)


def test_client_that_times_out_and_retries_is_not_told_ok_for_a_row_that_no_replica_has(routed_lab):
    lab, told_ok = routed_lab, []
    access.sql(lab, "db1", "CREATE TABLE app.pay (id INT PRIMARY KEY, paid INT)", "INSERT INTO app.pay VALUES (3, 0)")
    # Or the primary would be left, and the next one would rightly say OK.
    post(lab, "pause", duration="1h")
    faults.cut(lab, "db1", REPLICAS)
    for statement in (
        "INSERT IGNORE INTO app.pay VALUES (1, 1)",
        "INSERT INTO app.pay VALUES (2, 1) ON DUPLICATE KEY UPDATE paid = 1",
        "UPDATE app.pay SET paid = 1 WHERE id = 3",
        "REPLACE INTO app.pay VALUES (4, 1)",
    ):
        for _ in range(2):
            with contextlib.suppress(TillermanError), access.connect(lab, lab.vip, lab.write_port, lab.app, 0.4) as one:
                access.execute(one, statement)
                told_ok.append(statement)
    assert (told_ok, events(lab, "unprotected")) == ([], [])
    stop(lab, "db1", "database")
    post(lab, "resume")
    until_replaced(lab, "db1")


def test_fence_acknowledges_nothing_though_someone_has_begun_to_close_the_old_primary(lab):
    direct = Address(lab.nodes["db1"].address, 3306)
    with CheckingClient(lab, writers=8, readers=0, target=direct) as client:
        client.wait_for_writes(50)
        faults.cut(lab, "db1", [*REPLICAS, "ctl1", "proxy1", "proxy2"])
        wait_for("commits to wait", lambda: waiting_commits(lab, "db1"))
        with faults.blocked_read_only(lab, "db1"):
            until_replaced(lab, "db1")
            faults.heal(lab)
            wait_for("the fence", lambda: not waiting_commits(lab, "db1"))
        assert_nothing_lost(client)


@pytest.fixture
def semi_sync(lab):
    return "rpl_semi_sync_source" if lab.options.database == "mysql" else "rpl_semi_sync_master"


def test_laxer_semi_sync_is_made_strict_and_releases_no_commit_that_waits(lab, semi_sync):
    configure(lab, without_ackers="block")
    stop(lab, "ctl1", "controller")
    # MySQL also counts a beat that was being committed when the new lab's semi-sync was first turned on.
    released_before = access.sql(lab, "db1", count := f"SHOW GLOBAL STATUS LIKE '{semi_sync}_no_tx'")
    access.sql(lab, "db1", f"SET GLOBAL {semi_sync}_wait_point = AFTER_COMMIT")
    thread, told = write_that_reaches_no_replica(lab)
    lifecycle.start(lab, "ctl1")
    event(lab, "writes_blocked")
    assert (told, value(lab, "db1", f"@@{semi_sync}_wait_point")) == ([], "AFTER_COMMIT")

    faults.heal(lab)
    thread.join()
    with CheckingClient(lab, writers=4) as client:
        until(lab, lambda cluster: cluster["protected"])
        assert value(lab, "db1", f"@@{semi_sync}_wait_point") == "AFTER_SYNC"
        client.wait_for_writes(50)
    assert (told, client.failed_writes, access.sql(lab, "db1", count)) == (["ok"], 0, released_before)


def test_commits_that_a_restarted_replica_received_before_it_acknowledged_do_not_wait_for_ever(make_lab, database):
    lab = make_lab(database, servers=2)
    configure(lab, without_ackers="block")
    with CheckingClient(lab, writers=4) as client:
        client.wait_for_writes(50)
        stop(lab, "db2", "database")
        wait_for("commits to wait", lambda: waiting_commits(lab, "db1"))
        lifecycle.start(lab, "db2")
        client.wait_for_writes(50)
        # All that is left to say is that db2 would have no acker of its own.
        until(lab, lambda now: [why[:16] for why in now["failover_ready"]["reasons"]] == ["too few replicas"])
        faults.kill(lab, "db1")
        until_replaced(lab, "db1")
        client.abandon(1)
        assert_nothing_lost(client)


def test_large_transaction_on_a_slow_link_is_waited_for(lab):
    configure(lab, degrade_after="2s")
    lifecycle.wait_until_ready(lab)
    access.sql(lab, "db1", "CREATE TABLE app.big (id INT AUTO_INCREMENT PRIMARY KEY, filling BLOB)")
    for name in REPLICAS:
        faults.throttle(lab, name, megabits=16)
    digits = "(SELECT 1 UNION SELECT 2 UNION SELECT 3 UNION SELECT 4 UNION SELECT 5)"
    rows = ", ".join(f"{digits} AS t{number}" for number in range(5))
    began = time.monotonic()
    access.sql(lab, "db1", f"INSERT INTO app.big (filling) SELECT REPEAT('x', 4000) FROM {rows}")
    # Had it been released early, it would have been quicker than the link allows.
    assert time.monotonic() - began > 5
    assert (events(lab, "unprotected"), access.status(lab)["protected"]) == ([], True)


def test_idle_primary_whose_commits_cannot_be_shown_to_be_logged_is_not_called_protected(lab):
    stop(lab, "db1", "heartbeat")
    with access.as_admin(lab, "db1") as holder:
        outlast(3)
        assert not events(lab, "unprotected")
        access.execute(holder, "LOCK TABLES tillerman.barrier READ")
        assert "not even tillerman's own" in event(lab, "unprotected")["message"]
    until(lab, lambda cluster: cluster["protected"])


def test_write_that_is_sent_again_to_a_restarted_primary_gets_no_ok_before_a_replica_has_it(lab):
    access.sql(lab, "db1", styles.KEYED)
    with RetryingClient(lab, target=Address(lab.nodes["db1"].address, 3306)) as client:
        client.wait_for_writes(10)
        faults.freeze(lab, "ctl1")
        faults.cut(lab, "db1", ["db2", "db3"])
        wait_for("a write to be sent again", lambda: client.retries)
        faults.kill(lab, "db1")
        wait_for("the primary to start", lambda: lifecycle.start(lab, "db1") or access.sql(lab, "db1", "SELECT 1"))
        faults.thaw(lab, "ctl1")
        wait_for("a commit to wait again", lambda: waiting_commits(lab, "db1"))
        outlast(0.5)
        faults.kill(lab, "db1")
        until_replaced(lab, "db1")
        assert_nothing_lost(client)
