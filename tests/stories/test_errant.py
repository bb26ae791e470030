from tests.support import (
    ackers,
    assert_nothing_lost,
    cli,
    configure,
    event,
    events,
    one_message,
    post,
    server,
    until,
    until_replaced,
    wait_until_equal,
)
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.client import CheckingClient


def plant(lab, name):
    """Make one errant transaction, and return its GTID as the server itself names it."""
    if lab.options.database == "mariadb":
        return access.sql(lab, name, "FLUSH PRIVILEGES", "SELECT @@last_gtid AS gtid")[0]["gtid"]
    return access.sql(lab, name, "FLUSH PRIVILEGES", "SELECT CONCAT(@@server_uuid, ':1') AS gtid")[0]["gtid"]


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
        refusal = post(lab, kind, to="db2").json()
        assert (refusal["code"], refusal["errant"]) == ("errant_transactions", gtid)


def test_repair_takes_the_exact_set_and_makes_a_candidate_again(lab):
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        gtid = plant(lab, "db3")
        assert f"tillerman errant repair lab db3 --gtids '{gtid}'" in event(lab, "errant_transactions")["message"]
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
    assert (operation["request"]["by"], operation["request"]["accept_errant"]) == ("lab", gtid)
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
