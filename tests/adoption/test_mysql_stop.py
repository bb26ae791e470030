"""MySQL's drop-in as `init` writes it, and the checks of what goes unlogged or errant at a restart."""

import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.adoption import person
from tests.adoption.test_doctor import patient  # noqa: F401
from tests.support import INSERT, stop, tillerman
from tillerman_core.errors import TillermanError
from tillerman_deploy import record
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for

COMMITTING = "SELECT 1 FROM information_schema.PROCESSLIST WHERE INFO LIKE 'INSERT INTO app.ledger%'"


def run_init(lab, into):
    """The lab's controller has an account whose name `init` wants."""
    stop(lab, "ctl1", "controller")
    address = lab.nodes["db1"].address
    access.sql(lab, "db1", "DROP USER tillerman")
    proxy = ["--proxy", lab.nodes["proxy1"].address, "--proxy-kind", "haproxy", "--writer", "w", "--reader", "r"]
    environment = access.variables(lab) | {"TILLERMAN_REPLICATION_PASSWORD": lab.accounts["repl_db2"].password}
    with inside(lab.client_netns):
        done = tillerman("init", "shop", "--server", address, *proxy, "--into", into, **environment)
    assert done.returncode == 0, done.stderr
    access.sql(lab, "db1", *(into / "accounts.sql").read_text().splitlines())


def told_at_shutdown(lab, before_the_signal):
    """What an application and an administrator hear of commits that no replica has."""
    clients = [access.connect(lab, lab.nodes["db1"].address, 3306, one) for one in (lab.app, lab.admin) * 4]
    with ThreadPoolExecutor(len(clients)) as pool:
        answers = [pool.submit(access.execute, client, INSERT) for client in clients]
        wait_for("the commits to wait", lambda: len(access.sql(lab, "db1", COMMITTING)) == len(clients))
        assert not any(one.done() for one in answers)
        before_the_signal()
        faults.shut_down(lab, "db1")
    for client in clients:
        client.close()
    return ["error" if one.exception() else "ok" for one in answers]


def test_waiting_commits_get_an_error_with_the_drop_in_and_ok_without(make_lab, mysql, tmp_path):
    lab, made = make_lab(mysql, "haproxy", servers=2, proxies=1), tmp_path / "made"
    run_init(lab, made)
    assert "tillerman_stop" in record.load(made / "controller" / "shop.adoption.json").users
    [text] = {(made / "db1" / f"{unit}.service.d" / "tillerman-stop.conf").read_text() for unit in ("mysql", "mysqld")}
    command = shlex.split(text.partition("ExecStop=-")[2].replace("/etc/tillerman", str(made / "db1")))

    def exec_stop():
        with inside(lab.nodes["db1"].netns):
            return subprocess.run(command, capture_output=True, text=True, timeout=30)

    def with_the_drop_in():
        done = exec_stop()
        assert (done.returncode, done.stderr) == (0, "")
        with pytest.raises(TillermanError, match="READ ONLY transaction"):
            access.sql(lab, "db1", INSERT)

    stop(lab, "db2", "database")
    assert told_at_shutdown(lab, with_the_drop_in) == ["error"] * 8
    assert "the clients are not closed" in exec_stop().stderr

    lifecycle.start(lab, "db1")
    terms = "rpl_semi_sync_source_timeout = 4294967295, GLOBAL rpl_semi_sync_source_enabled = 1"
    access.sql(lab, "db1", f"SET GLOBAL {terms}", "SET GLOBAL read_only = 0")
    assert "ok" in told_at_shutdown(lab, lambda: None)

    lifecycle.start(lab, "db1")
    faults.freeze(lab, "db1")
    assert exec_stop().returncode != 0


def test_memory_tables_and_an_ignored_binlog_error_are_errors(patient):  # noqa: F811
    def errors():
        return {(one.check, one.where) for one in patient.findings() if one.severity == "error"}

    patient.sql("db1", "CREATE TABLE app.cache (n INT) ENGINE = MEMORY", "CREATE TABLE app.old (n INT) ENGINE = MyISAM")
    assert errors() == {("memory_tables", "db1")}
    for check in ("memory_tables", "non_innodb"):
        patient.cure(check, "db1")
    if patient.is_mysql:
        patient.sql("db2", "SET GLOBAL binlog_error_action = IGNORE_ERROR")
        person.set_options(patient.lab, "db3", "binlog_error_action = ignore_error")
        assert {("binlog_error_action", "db2"), ("binlog_error_action", "db3")} <= errors()
        for name in ("db2", "db3"):
            patient.cure("binlog_error_action", name)
