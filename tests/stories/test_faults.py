"""Each of the lab's faults has its real effect. With no controller, unless the fault is done through it."""

import tomllib

import pytest

from tests.support import (
    INSERT,
    assert_nothing_lost,
    outlast,
    replication,
    stop,
    until,
    until_replaced,
    wait_until_equal,
    waiting_commits,
)
from tillerman_core.errors import TillermanError
from tillerman_core.settings.values import Address
from tillerman_lab import access, faults, lifecycle, styles
from tillerman_lab.client import RetryingClient
from tillerman_lab.processes import wait_for


def value(lab, name, expression):
    return access.sql(lab, name, f"SELECT {expression} AS value")[0]["value"]


def rows(lab, name):
    return value(lab, name, "(SELECT COUNT(*) FROM app.ledger)")


def gtids(lab, name):
    return value(lab, name, "@@global.gtid_executed" if lab.options.database == "mysql" else "@@gtid_binlog_pos")


def test_locks_retries_and_a_broken_history(make_lab, database):
    lab = make_lab(database, "haproxy", proxies=1)
    is_mysql = lab.options.database == "mysql"
    stop(lab, "ctl1", "controller")
    stop(lab, "db1", "heartbeat")

    with faults.backup_lock(lab, "db2"):
        access.sql(lab, "db1", INSERT, styles.KEYED)
        waits = "(SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE STATE = 'Waiting for backup lock')"
        wait_for("the schema change to wait", lambda: value(lab, "db2", waits))
        assert rows(lab, "db2") == 1

    with RetryingClient(lab, target=Address(lab.nodes["db1"].address, 3306)) as client:
        client.wait_for_writes(10)
        faults.cut(lab, "db1", ["db2", "db3"])
        wait_for("a commit to wait", lambda: waiting_commits(lab, "db1"))
        blocked = "(SELECT COUNT(*) FROM information_schema.PROCESSLIST WHERE INFO LIKE 'SET GLOBAL%read_only = 1')"
        with faults.blocked_read_only(lab, "db1"):
            wait_for("a write to be sent again", lambda: client.retries)
            assert value(lab, "db1", blocked) == 1
        wait_for("it to be given up", lambda: not value(lab, "db1", blocked))
        faults.heal(lab)
        client.wait_for_writes(10)
        assert_nothing_lost(client, "db1")
        assert client.account("db1").acknowledged == client.sent

    with faults.temporary_table(lab, "db1"):
        access.sql(lab, "db1", "SET GLOBAL read_only = 1")
        before = gtids(lab, "db1")
    if is_mysql:
        outlast(0.3)
        assert gtids(lab, "db1") == before
    else:
        wait_for("the DROP to be logged", lambda: gtids(lab, "db1") != before)
    access.sql(lab, "db1", "SET GLOBAL read_only = 0", INSERT)

    before = gtids(lab, "db1")
    faults.reset_binlogs(lab, "db1")
    assert before and gtids(lab, "db1") == ""
    if not is_mysql:
        faults.stop_logging(lab, "db1")
        access.sql(lab, "db1", INSERT)
        assert (rows(lab, "db1"), gtids(lab, "db1")) == (3, "")
        assert "Turning logging off" in (lab.folder / "db1" / "database.log").read_text()
        faults.shut_down(lab, "db1")
        lifecycle.start(lab, "db1")
        assert rows(lab, "db1") == 3 and access.sql(lab, "db1", "SHOW MASTER STATUS")


def test_maintenance_a_new_password_and_restarted_replicas(make_lab, database):
    lab = make_lab(database, "haproxy", proxies=1)
    faults.cut(lab, "db1")
    primary = until_replaced(lab, "db1")["primary"]
    [replica] = {"db2", "db3"} - {primary}
    with faults.in_maintenance(lab, "db1"):
        assert access.server(access.status(lab), "db1")["maintenance"]["phase"] == "away"
    until(lab, lambda cluster: (access.server(cluster, "db1")["maintenance"] or {}).get("phase") != "away")

    account, address = lab.accounts[f"repl_{replica}"], lab.nodes[primary].address
    old, log = account.model_copy(), lab.folder / "ctl1" / "controller.log"
    faults.rotate_replication_password(lab, primary)
    access.connect(lab, address, 3306, account).close()
    with pytest.raises(TillermanError, match="Access denied"):
        access.connect(lab, address, 3306, old)
    settings = tomllib.loads(log.with_suffix(".toml").read_text())
    assert settings["clusters"][lab.cluster]["replication_password"] == account.password
    wait_for("the reload", lambda: log.read_text().count("the controller is listening") == 2)

    stop(lab, "ctl1", "controller")
    wait_until_equal(lab, [primary, replica])
    lag = faults.lagging(lab, replica)
    lag.__enter__()
    access.sql(lab, primary, *[INSERT] * 20)
    stop(lab, primary, "database")
    faults.restart_replication(lab, replica, unblock=lambda: lag.__exit__(None, None, None))
    assert replication(lab, replica)["Replica_SQL_Running"] == "Yes"
    if lab.options.database == "mysql":
        wait_for("the relay log to be applied", lambda: rows(lab, replica) == 20)
    else:
        outlast(1)
        assert rows(lab, replica) < 20
