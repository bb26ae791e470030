import pytest

from tests.support import assert_nothing_lost, cli, one_message, post, until, wait_until_equal, who_serves
from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.client import CheckingClient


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
    if lab.options.proxy == "proxysql":
        assert client.failed_writes == 0
    wait_until_equal(lab, ["db1", "db2", "db3"])
    assert [one["errant"] for one in access.status(lab)["servers"]] == ["", "", ""]


def test_nothing_changes_without_a_yes(any_lab):
    lab = any_lab
    assert "Switchover from db1 to" in cli(lab, "switchover", "lab", "--dry-run").stdout
    assert "--yes" in one_message(cli(lab, "switchover", "lab"), 2)
    assert "db1, db2, db3" in one_message(cli(lab, "switchover", "lab", "--to", "db9", "--yes"), 2)
    assert post(lab, "switchover", dryrun=True).status_code == 422
    assert post(lab, "switchover", to="db1").json()["code"] == "target_not_eligible"
    assert access.status(lab)["epoch"] == 1


def test_open_transaction_rolls_the_switchover_back(make_lab, proxy):
    if proxy == "haproxy":
        pytest.skip("HAProxy cannot hold writes: it disconnects such a client instead")
    lab = make_lab(proxy=proxy)
    with CheckingClient(lab) as client, access.connect(lab, lab.vip, lab.write_port, lab.app) as slow:
        access.execute(slow, "BEGIN", "INSERT INTO app.ledger (run, number) VALUES (0, 0)")
        operation = access.outcome(lab, post(lab, "switchover").json()["id"])
        assert (operation["state"], operation["code"]) == ("rolled_back", "drain_timeout")
        access.execute(slow, "COMMIT")
        client.wait_for_writes()
        assert_nothing_lost(client)
    assert (access.status(lab)["primary"], client.failed_writes) == ("db1", 0)


@pytest.mark.long_on_mysql
def test_failure_after_read_only_reopens_the_old_primary(lab):
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        # A frozen agent keeps the switchover in its hold, so the candidate falls behind after the checks.
        faults.freeze(lab, "proxy2" if access.holder(access.status(lab)) == "proxy1" else "proxy1", "agent")
        started = post(lab, "switchover", to="db3").json()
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
