import contextlib
import json
import threading
from datetime import UTC, datetime
from functools import partial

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
    outlast,
    post,
    problem,
    purge_binlogs,
    refusal,
    run,
    server,
    until,
    until_replaced,
    wait_until_equal,
    write_on_replica,
)
from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for


@pytest.fixture
def make_lab(make_lab):
    """These stories are about what a person does with a harmless errant transaction, so it is left to them."""
    return partial(make_lab, errant_repair="on_request")


def plant(lab, name):
    """Make one errant transaction, and return its GTID as the server itself names it."""
    if lab.options.database == "mariadb":
        return access.sql(lab, name, "FLUSH PRIVILEGES", "SELECT @@last_gtid AS gtid")[0]["gtid"]
    return access.sql(lab, name, "FLUSH PRIVILEGES", "SELECT CONCAT(@@server_uuid, ':1') AS gtid")[0]["gtid"]


@pytest.mark.one_proxy
def test_errant_replica_is_refused_and_passed_over(routed_lab):
    lab = routed_lab
    configure(lab, servers={"db2": {"priority": 200}})
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        gtid = plant(lab, "db2")
        for kind in ("switchover", "failover"):
            response = post(lab, kind, to="db2")
            assert (response.status_code, response.headers["content-type"]) == (409, "application/problem+json")
            assert (response.json()["code"], response.json()["errant"]) == ("errant_transactions", gtid)
            line = one_message(cli(lab, kind, "lab", "--to", "db2", "--yes"), 3)
            assert "errant_transactions" in line
            assert f"db2 has errant transactions: {gtid}." in line
        cluster = until(lab, lambda now: ackers(now) == ["db3"] and now["failover_ready"]["ready"])
        assert [one["errant"] for one in cluster["servers"]] == ["", gtid, ""]
        until(lab, lambda now: all("db2" in agent["readers"] for agent in now["agents"]))

        # Otherwise it might hold a last, unacknowledged commit that db3 lacks, and be quarantined for that.
        faults.cut(lab, "db2", ["db1"])
        client.wait_for_writes(50)
        faults.kill(lab, "db1")
        assert until_replaced(lab, "db1")["primary"] == "db3"
        client.wait_for_writes()
        assert_nothing_lost(client)
    assert f"db2 was passed over: it has errant transactions: {gtid}" in event(lab, "failover")["message"]
    assert post(lab, "switchover", to="db2").json()["errant"] == gtid
    wait_until_equal(lab, ["db2", "db3"])


def test_errant_target_is_refused_while_the_primary_is_dead(lab):
    configure(lab, mode="manual")
    faults.kill(lab, "db1")
    gtid = plant(lab, "db2")
    for kind in ("failover", "switchover"):
        answer = post(lab, kind, to="db2").json()
        assert (answer["code"], answer["errant"]) == ("errant_transactions", gtid)


def test_repair_takes_the_exact_set_and_makes_a_candidate_again(lab):
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        gtid = plant(lab, "db3")
        assert gtid in event(lab, "errant_transactions")["message"]
        wrong = cli(lab, "errant", "repair", "lab", "db3", "--gtids", gtid + "0", "--yes")
        assert "errant_set_differs" in one_message(wrong, 3)
        done = cli(lab, "errant", "repair", "lab", "db3", "--gtids", gtid, "--yes")
        assert done.returncode == 0, done.stderr
        lifecycle.wait_until_ready(lab)
        access.operate(lab, "switchover", to="db3")
        client.wait_for_writes()
        assert_nothing_lost(client)
    wait_until_equal(lab, ["db1", "db2", "db3"])
    assert len(events(lab, "errant_transactions")) == 1


def test_repair_restarts_an_applier_that_strict_mode_stopped(make_lab):
    lab = make_lab(("mariadb", None))
    access.sql(lab, "db3", "SET GLOBAL gtid_strict_mode = ON")
    gtid = plant(lab, "db3")
    assert "1950" in event(lab, "applier_error")["message"]
    access.operate(lab, "servers/db3/errant/repair", gtids=gtid)
    lifecycle.wait_until_ready(lab)


def test_override_names_the_exact_set_and_is_recorded(lab):
    gtid = plant(lab, "db2")
    assert post(lab, "switchover", to="db2", accept_errant=gtid + "0").json()["code"] == "errant_transactions"
    operation = access.operate(lab, "switchover", to="db2", accept_errant=gtid)
    assert (operation["request"]["by"], operation["request"]["accept_errant"]) == ("dba", gtid)
    lifecycle.wait_until_ready(lab)
    assert server(access.status(lab), "db2")["role"] == "primary"


def test_accepted_errant_set_with_a_high_number_hides_no_backlog(make_lab):
    lab = make_lab(("mariadb", None), servers=2)
    configure(lab, mode="manual")
    access.sql(lab, "db2", "SET gtid_seq_no = 9000000", "FLUSH PRIVILEGES")
    with CheckingClient(lab) as client:
        with faults.lagging(lab, "db2"):
            client.wait_for_writes()
            faults.kill(lab, "db1")
            event(lab, "promotion_refused")
            started = post(lab, "failover", to="db2", accept_errant="0-2-9000000").json()
            assert "transaction(s) to apply" in event(lab, "failover_waiting")["message"]
        assert access.outcome(lab, started["id"])["state"] == "succeeded"
        assert_nothing_lost(client)


def shown(lab, name):
    return json.loads(run(lab, "errant", "show", "lab", name, "--json"))["servers"][0]


def test_flush_on_every_replica_changes_no_data_and_one_command_repairs_it(lab):
    for name in ("db2", "db3"):
        plant(lab, name)
    for name in ("db2", "db3"):
        alert = event(lab, "errant_transactions", server=name)["message"]
        assert "No data changed (1 transaction(s); FLUSH PRIVILEGES)" in alert
        assert "`tillerman errant repair lab`" in alert
    # Each has been out of service until its transaction was read.
    cluster = until(lab, lambda now: [agent["readers"] for agent in now["agents"]] == [["db2", "db3"]] * 2)
    assert cluster["failover_ready"]["candidate"] is None
    assert run(lab, "errant", "show").count("no data changed") == 2
    run(lab, "errant", "repair", "lab", "--yes")
    lifecycle.wait_until_ready(lab)


def test_show_lists_time_tables_and_statements_and_repair_wants_the_exact_set(lab):
    began = datetime.now(UTC).replace(microsecond=0)
    with_statements = ["SET binlog_rows_query_log_events = ON"] if lab.options.database == "mysql" else []
    write_on_replica(
        lab,
        "db3",
        *with_statements,
        "INSERT INTO app.ledger VALUES (900, 1, 1)",
        "FLUSH LOCAL BINARY LOGS",
        "CREATE USER stray IDENTIFIED BY 'hunter2'",
        "ANALYZE TABLE app.ledger",
    )
    found = shown(lab, "db3")
    assert [(one["tables"], one["effect"]) for one in found["transactions"]] == [
        (["app.ledger"], "data"),
        ([], "data"),
        ([], "no_data"),
    ]
    insert, create, _ = found["transactions"]
    assert insert["statements"] == ["INSERT INTO app.ledger VALUES (900, 1, 1)"]
    assert create["statements"][0].endswith("IDENTIFIED ...")
    assert began <= datetime.fromisoformat(insert["time"]) <= datetime.now(UTC)
    assert "rows in app.ledger" in event(lab, "errant_transactions")["message"]

    wait_for("it to be at rest", lambda: not shown(lab, "db3")["growing"])
    assert "errant_changed_data" in one_message(cli(lab, "errant", "repair", "lab", "--yes"), 3)
    said = run(lab, "errant", "repair", "lab", "db3", "--gtids", found["errant"], "--yes")
    assert "does not make its data equal" in said
    assert access.sql(lab, "db3", "SELECT id FROM app.ledger") == [{"id": 900}]


def test_tagged_gtid_is_read_and_repaired(make_lab, mysql):
    lab = make_lab(mysql)
    if "8.0" in server(access.status(lab), "db1")["version"]:
        pytest.skip("MySQL 8.0 has no tags")
    gtid = "ffffffff-80ff-7f00-0001-0123456789ab:hotfix:70000"
    access.sql(lab, "db3", f"SET gtid_next = '{gtid}'", "BEGIN", "COMMIT")
    assert [(one["gtid"], one["effect"]) for one in shown(lab, "db3")["transactions"]] == [(gtid, "no_data")]
    run(lab, "errant", "repair", "lab", "--yes")
    lifecycle.wait_until_ready(lab)


def test_purged_errant_transaction_is_still_errant_and_show_says_that_it_is_gone(lab):
    gtid = plant(lab, "db3")
    purge_binlogs(lab, "db3")
    found = shown(lab, "db3")
    assert (found["errant"], found["gone"], found["transactions"]) == (gtid, gtid, [])
    assert "is gone, so its promotion would break the other replicas" in run(lab, "errant", "show", "lab")
    assert post(lab, "switchover", to="db3").json()["errant"] == gtid


def test_candidate_that_is_both_errant_and_behind_has_only_its_own_transaction_named(lab):
    access.sql(lab, "db3", "STOP REPLICA")
    access.sql(lab, "db1", INSERT, INSERT)
    gtid = plant(lab, "db3")
    assert post(lab, "switchover", to="db3").json()["errant"] == gtid


def test_acknowledged_set_raises_no_alert_and_still_bars_promotion(lab):
    gtid = plant(lab, "db3")
    problem(lab, gtid)
    assert "errant_set_differs" in one_message(cli(lab, "errant", "ack", "lab", gtid + "0"), 3)
    run(lab, "errant", "ack", gtid)
    until(lab, lambda now: not now["problems"])
    assert refusal(post(lab, "switchover", to="db3")) == "errant_transactions"
    problem(lab, plant(lab, "db3"))


def test_account_that_bypasses_read_only_keeps_writing_to_the_demoted_server(lab):
    done = threading.Event()

    def keep_writing():
        while not done.wait(0.05):
            with contextlib.suppress(TillermanError):
                access.sql(lab, "db1", "UPDATE app.ledger SET number = number + 1")

    access.sql(lab, "db1", INSERT)
    access.operate(lab, "switchover", to="db2")
    (writer := threading.Thread(target=keep_writing)).start()
    try:
        if lab.options.database == "mysql":
            outlast(1)
            lifecycle.wait_until_ready(lab)
            assert access.sql(lab, "db1", "SELECT number FROM app.ledger") == [{"number": 0}]
        else:
            assert "errant repair" not in problem(lab, "The set still grows")
            errant = server(access.status(lab), "db1")["errant"]
            assert refusal(post(lab, "servers/db1/errant/repair", gtids=errant)) == "errant_set_growing"
    finally:
        done.set()
        writer.join()
