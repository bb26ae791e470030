import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import (
    INSERT,
    assert_nothing_lost,
    cli,
    one_message,
    post,
    until,
    until_replaced,
    wait_until_equal,
    who_serves,
    writes_go_to,
)
from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle, styles, timings
from tillerman_lab.client import CheckingClient
from tillerman_lab.network import holders
from tillerman_lab.processes import wait_for


@pytest.mark.one_proxy
def test_switchovers_under_load_leave_equal_rows(routed_lab):
    lab = routed_lab
    with CheckingClient(lab) as client:
        for target in ("db2", "db3", "db1"):
            client.wait_for_writes()
            while "target_lagging" in (done := cli(lab, "switchover", "lab", "--to", target, "--yes")).stderr:
                client.wait_for_writes()
            assert done.returncode == 0, done.stderr
            lifecycle.wait_until_ready(lab)
            assert who_serves(lab, "proxy1", lab.write_port) == who_serves(lab, "proxy2", lab.write_port) == {target}
        assert_nothing_lost(client)
    if lab.options.proxy != "haproxy":
        assert client.failed_writes == 0, client.last_error
    wait_until_equal(lab, ["db1", "db2", "db3"])
    assert [one["errant"] for one in access.status(lab)["servers"]] == ["", "", ""]


def test_candidate_starts_a_binlog_that_its_new_replicas_need_not_read_through(lab):
    before = access.sql(lab, "db2", "SHOW BINARY LOGS")
    access.operate(lab, "switchover", to="db2")
    assert len(access.sql(lab, "db2", "SHOW BINARY LOGS")) == len(before) + 1


@pytest.mark.shares_lab
def test_nothing_changes_without_a_yes(any_lab):
    lab = any_lab
    assert "Switchover from db1 to" in cli(lab, "switchover", "lab", "--dry-run").stdout
    assert "--yes" in one_message(cli(lab, "switchover", "lab"), 2)
    assert "db1, db2, db3" in one_message(cli(lab, "switchover", "lab", "--to", "db9", "--yes"), 2)
    assert post(lab, "switchover", dryrun=True).status_code == 422
    assert post(lab, "switchover", to="db1").json()["code"] == "target_not_eligible"
    assert access.status(lab)["epoch"] == 1


@pytest.fixture(params=["proxysql", "maxscale"])
def holding_proxy(request):
    """HAProxy cannot hold writes: it disconnects the writer's clients instead."""
    return request.param


@pytest.mark.timeout(900)
@pytest.mark.parametrize("times", [4, pytest.param(50, marks=pytest.mark.soak)])
def test_clients_of_every_style_notice_no_switchover(make_lab, database, holding_proxy, times):
    lab = make_lab(database, holding_proxy)
    timings.split_by_regex(lab)
    # MaxScale's read port ties a client to one server, and closes it when that server is demoted.
    with CheckingClient(lab, readers=0 if holding_proxy == "maxscale" else 2, ways=styles.ALL) as client:
        assert len(list(timings.switch_over_repeatedly(lab, client, times))) == times
        assert_nothing_lost(client)
    assert (client.failed_writes, client.failed_reads, client.last_error) == (0, 0, "")


def test_open_transaction_is_named_and_aborts_the_switchover_or_is_cut(make_lab, database, holding_proxy):
    lab = make_lab(database, proxy=holding_proxy)
    with CheckingClient(lab) as client, access.connect(lab, lab.vip, lab.write_port, lab.app) as slow:
        access.execute(slow, "BEGIN", INSERT)
        operation = access.outcome(lab, post(lab, "switchover").json()["id"])
        assert (operation["state"], operation["code"]) == ("rolled_back", "drain_timeout")
        assert "app@10.77.0." in operation["error"]
        access.execute(slow, "COMMIT")
        client.wait_for_writes()
        assert access.status(lab)["primary"] == "db1"

        access.execute(slow, "BEGIN", "INSERT INTO app.ledger (run, number) VALUES (0, 1)")
        operation = access.operate(lab, "switchover", cut_clients=True)
        assert "app@10.77.0." in next(step["detail"] for step in operation["steps"] if step["name"] == "cut")
        # MaxScale may replay it on the new primary.
        committed = succeeds(slow, "COMMIT")
        client.wait_for_writes()
        assert_nothing_lost(client)
    lifecycle.wait_until_ready(lab)
    wait_until_equal(lab, ["db1", "db2", "db3"])
    assert len(access.sql(lab, "db1", "SELECT id FROM app.ledger WHERE run = 0 AND number = 1")) == committed
    assert (client.failed_writes, client.last_error) == (0, "")


def succeeds(connection, statement):
    try:
        access.execute(connection, statement)
    except TillermanError:
        return False
    return True


@pytest.mark.parametrize("how", ["switchover", "failover"])
def test_session_keeps_its_state_or_gets_an_error(make_lab, holding_proxy, how):
    lab = make_lab(proxy=holding_proxy)
    states = {
        "SELECT GET_LOCK('mine', 0)": "SELECT 7 * (IS_USED_LOCK('mine') = CONNECTION_ID()) AS kept",
        "SET @mine = 7": "SELECT @mine AS kept",
        "SET @here = @@server_id * 7": "SELECT @here AS kept",
        "CREATE TEMPORARY TABLE app.ledger AS SELECT 7 AS number": "SELECT MAX(number) AS kept FROM app.ledger",
        "SET SESSION group_concat_max_len = 7": "SELECT LENGTH(GROUP_CONCAT('0123456789')) AS kept",
    }
    sessions = {query: access.connect(lab, lab.vip, lab.write_port, lab.app) for query in states.values()}
    for statement, query in states.items():
        assert access.execute(sessions[query], statement, query) == [{"kept": 7}]
    if how == "switchover":
        access.operate(lab, "switchover", cut_clients=True)
    else:
        faults.cut(lab, "db1")
    writes_go_to(lab, holders(lab)[0], until_replaced(lab, "db1")["primary"])
    for query, session in sessions.items():
        with contextlib.suppress(TillermanError):
            assert access.execute(session, query) == [{"kept": 7}]


def test_write_in_flight_is_not_run_again_on_the_next_writer(make_lab, database, proxy):
    lab = make_lab(database, proxy=proxy)
    slow = "INSERT INTO app.ledger (run, number) SELECT 0, SLEEP(3)"
    with access.connect(lab, lab.vip, lab.write_port, lab.app) as session, ThreadPoolExecutor() as pool:
        outcome = pool.submit(succeeds, session, slow)
        wait_for("the write to begin", lambda: slow in str(access.sql(lab, "db1", "SHOW FULL PROCESSLIST")))
        faults.cut(lab, "db1", ["ctl1", "db2", "db3"])
        primary = until_replaced(lab, "db1")["primary"]
        assert not outcome.result()
    assert access.sql(lab, primary, "SELECT id FROM app.ledger") == []


def test_failure_after_read_only_reopens_the_old_primary(lab):
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        # A frozen agent keeps the switchover in its hold, so the candidate falls behind after the checks.
        faults.freeze(lab, "proxy2" if access.holder(access.status(lab)) == "proxy1" else "proxy1", "agent")
        started = post(lab, "switchover", to="db3").json()
        wait_for("the hold", lambda: len(access.get(lab, f"/v1/operations/{started['id']}")["steps"]) > 1, pause=0.01)
        with faults.lagging(lab, "db3"):
            access.sql(lab, "db1", "INSERT INTO app.ledger (run, number) VALUES (0, 0)")
            operation = access.outcome(lab, started["id"])
        assert (operation["state"], operation["code"]) == ("rolled_back", "target_lagging")
        assert "read_only" in [step["name"] for step in operation["steps"]]
        client.wait_for_writes()
        assert_nothing_lost(client)
    assert until(lab, lambda now: now["failover_ready"]["ready"])["primary"] == "db1"


def test_client_that_bypasses_read_only_is_stopped(lab):
    with access.as_admin(lab, "db1") as admin:
        access.operate(lab, "switchover")
        with pytest.raises(TillermanError):
            access.execute(admin, "INSERT INTO app.ledger (run, number) VALUES (0, 0)")
    lifecycle.wait_until_ready(lab)


def test_prepared_transaction_is_named_before_any_write_is_held(lab):
    with access.as_admin(lab, "db1") as admin:
        insert = "INSERT INTO app.ledger (run, number) VALUES (0, 0)"
        access.execute(admin, "XA START 'x'", insert, "XA END 'x'", "XA PREPARE 'x'")
        refusal = post(lab, "switchover").json()
        assert refusal["code"] == "primary_busy"
        assert "XA" in refusal["detail"]
