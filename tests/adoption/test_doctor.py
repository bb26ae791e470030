"""Each check: the thing is broken on a real server, named, mended by the printed fix, and passes."""

import asyncio
import contextlib
import dataclasses
import os
import re
import shlex
import ssl
import subprocess
from datetime import UTC, datetime

import httpx
import pytest
import tomlkit

from tests import reruns
from tests.adoption import person
from tests.adoption.person import config_of, restart, set_options
from tests.support import (
    INSERT,
    assert_nothing_lost,
    change_source,
    events,
    free_port,
    replication,
    run,
    stop,
    until,
    wait_until_equal,
    write_on_replica,
)
from tillerman_core.errors import TillermanError
from tillerman_core.settings.controller import ClusterSettings
from tillerman_core.settings.load import load_either
from tillerman_deploy import appliers, record, release
from tillerman_deploy.admin import Administrator
from tillerman_deploy.boot import parse_options
from tillerman_deploy.doctor.host import HostDoctor
from tillerman_deploy.doctor.servers import ServerDoctor
from tillerman_lab import access, faults, lifecycle, processes, programs
from tillerman_lab.client import CheckingClient
from tillerman_lab.model import PROXY_ADMIN_PORT
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for

SERVERS = ("db1", "db2", "db3")


class Patient:
    def __init__(self, lab, node="ctl1"):
        self.lab, self.node, self.with_options = lab, node, True
        self.is_mysql = lab.options.database == "mysql"

    def doctor(self):
        lab, path = self.lab, config_of(self.lab, self.node)
        if self.node == "ctl1":
            options = {
                name: parse_options((lab.folder / name / "my.cnf").read_text()) for name in SERVERS if self.with_options
            }
            admin = Administrator(lab.admin.user, lab.admin.password)
            return ServerDoctor(path, lab.cluster, load_either(path).clusters[lab.cluster], admin, options)
        return HostDoctor(path, load_either(path), path.with_name("keepalived.conf"))

    def run(self, coroutine):
        with inside(self.lab.nodes[self.node].netns):
            return asyncio.run(coroutine)

    def findings(self):
        return self.run(self.doctor().examine())

    def cure(self, check, where, by_hand=lambda said: None):
        """`by_hand` gets the text of each step that is not SQL, an option or a restart."""
        finding, *_ = wait_for(
            check, lambda: [one for one in self.findings() if (one.check, one.where) == (check, where)], 20
        )
        for step in finding.fix:
            person.follow(self.lab, [dataclasses.asdict(step)])
            if step.kind in ("by_hand", "shell"):
                by_hand("\n".join(step.lines))
        wait_for(
            f"{check} to pass", lambda: (check, where) not in {(one.check, one.where) for one in self.findings()}, 20
        )

    def assert_well(self):
        with contextlib.suppress(TillermanError):
            wait_for("no finding", lambda: not self.findings(), 20)
            return
        assert self.findings() == []

    def sql(self, name, *statements):
        return access.sql(self.lab, name, *statements)


@pytest.fixture
def patient(lab, request):
    """With no controller to mend things first."""
    stop(lab, "ctl1", "controller")
    person.apply_in_parallel(lab)
    patient = Patient(lab)
    patient.assert_well()
    yield patient
    if not reruns.has_failed(request.node):
        patient.assert_well()


def edit_cluster(lab, change):
    path = config_of(lab, "ctl1")
    document = tomlkit.parse(path.read_text())
    change(document["clusters"][lab.cluster])
    path.write_text(tomlkit.dumps(document))


def test_variables_and_replication(patient):
    lab = patient.lab
    for check, variable, value in (
        ("sync_binlog", "sync_binlog", 0),
        ("innodb_flush_log_at_trx_commit", "innodb_flush_log_at_trx_commit", 2),
        ("binlog_retention", "binlog_expire_logs_seconds", 600),
        ("binlog_row_image", "binlog_row_image", "MINIMAL"),
        ("net_timeout", "replica_net_timeout" if patient.is_mysql else "slave_net_timeout", 1),
        ("writable_replica", "read_only", 0),
    ):
        # It would beat on a writable replica.
        faults.freeze(lab, "db2", "heartbeat")
        patient.sql("db2", f"SET GLOBAL {variable} = {value}")
        patient.cure(check, "db2")
        faults.thaw(lab, "db2", "heartbeat")
    patient.sql("db2", "STOP REPLICA SQL_THREAD", "SET GLOBAL binlog_format = MIXED", "START REPLICA SQL_THREAD")
    patient.cure("binlog_format", "db2")
    change_source(lab, "db3", "SOURCE_HEARTBEAT_PERIOD = 30")
    plan = wait_for("a safe fix", lambda: [one for one in patient.findings() if one.safe and one.where == "db3"])
    patient.sql("db3", "STOP REPLICA")
    with pytest.raises(TillermanError, match="would discard its relay log"):
        patient.run(patient.doctor().treat(plan))
    assert replication(lab, "db3")["Replica_IO_Running"] == "No"
    for check, option in (
        ("replication_heartbeat", "SOURCE_HEARTBEAT_PERIOD = 30"),
        ("replication_retries", "SOURCE_CONNECT_RETRY = 60"),
        ("auto_position", "SOURCE_AUTO_POSITION = 0" if patient.is_mysql else "MASTER_USE_GTID = no"),
        ("direct_replica", f"SOURCE_HOST = '{lab.nodes['db2'].address}'"),
        *[("replication_retries", "SOURCE_RETRY_COUNT = 10")] * patient.is_mysql,
    ):
        change_source(lab, "db3", option)
        patient.cure(check, "db3")
    ignore = (
        "CHANGE REPLICATION FILTER REPLICATE_IGNORE_DB = (logs)"
        if patient.is_mysql
        else "SET GLOBAL replicate_ignore_db = logs"
    )
    patient.sql("db3", "STOP REPLICA", ignore, "START REPLICA")
    patient.cure("filters", "db3")
    change_source(lab, "db1", f"SOURCE_HOST = '{lab.nodes['db2'].address}', SOURCE_USER = 'nobody'")
    patient.cure("circular_replication", "db1")
    patient.sql("db1", "SET GLOBAL read_only = 1")
    patient.cure("one_primary", lab.cluster, lambda _: patient.sql("db1", "SET GLOBAL read_only = 0"))
    wait_for(
        "db3",
        lambda: (
            replication(lab, "db3")["Replica_IO_Running"] == replication(lab, "db3")["Replica_SQL_Running"] == "Yes"
        ),
    )


def threads_of(lab, name):
    status = replication(lab, name)
    return status["Replica_IO_Running"], status["Replica_SQL_Running"]


def workers_of(lab, name):
    if lab.options.database == "mysql":
        return len(access.sql(lab, name, "SELECT 1 FROM performance_schema.replication_applier_status_by_worker"))
    return sum(row["Command"] == "Slave_worker" for row in access.sql(lab, name, "SHOW PROCESSLIST"))


def receivers_of_the_primary(lab):
    """Each is another after any restart of a receiver."""
    return {row["Id"] for row in access.sql(lab, "db1", "SHOW PROCESSLIST") if "Binlog Dump" in row["Command"]}


def adopt_as_an_earlier_init_did(patient):
    """Its record has none of the appliers' variables."""
    lab, path = patient.lab, record.path_of(config_of(patient.lab, "ctl1"), patient.lab.cluster)
    estate = patient.run(patient.doctor().look())
    servers = {name: record.FoundServer.of(server) for name, server in estate.servers.items()}
    for found in servers.values():
        found.variables = {key: value for key, value in found.variables.items() if key not in appliers.VARIABLES}
    users = {f"{kind}_user": lab.accounts[kind].user for kind in ("agent", "heartbeat")}
    rest = {"primary": "db1", "durability": "lossless", "users": [], "objects": [], "account_host": "%"}
    rest |= {"replication_user": "repl_db1", **users}
    record.save(path, record.Record(format_version=1, adopted_at=datetime.now(UTC), servers=servers, **rest))


def test_parallel_appliers_are_set_under_load_and_released(lab):
    patient, admin = Patient(lab), Administrator(lab.admin.user, lab.admin.password)

    def set_on(name, assignments):
        patient.sql(name, "STOP REPLICA SQL_THREAD", f"SET GLOBAL {assignments}")
        if name != "db1":
            patient.sql(name, "START REPLICA SQL_THREAD")

    def variables():
        query = "SHOW GLOBAL VARIABLES WHERE Variable_name REGEXP '_parallel_|commit_order'"
        persisted = ["SELECT * FROM performance_schema.persisted_variables"] * patient.is_mysql
        return [patient.sql(name, one) for name in SERVERS for one in (query, *persisted)]

    if patient.is_mysql:
        set_on("db2", "replica_preserve_commit_order = OFF")
        patient.cure("commit_order", "db2")
        if patient.sql("db2", "SHOW VARIABLES LIKE 'binlog_transaction_dependency_tracking'"):
            patient.sql("db2", "SET GLOBAL binlog_transaction_dependency_tracking = COMMIT_ORDER")
            patient.cure("dependency_tracking", "db2")
        patient.sql("db2", "RESET PERSIST")
        set_on("db2", "replica_parallel_workers = 0")
        patient.sql("db2", "SET GLOBAL replica_parallel_workers = 4")
        patient.cure("parallel_appliers", "db2")
        for name in SERVERS:
            set_on(name, "replica_parallel_workers = 1, replica_preserve_commit_order = OFF")
        if patient.sql("db2", "SHOW VARIABLES LIKE 'replica_parallel_type'"):
            set_on("db2", "replica_parallel_type = 'DATABASE'")
            patient.sql("db2", "SET PERSIST_ONLY replica_parallel_type = 'DATABASE'")
    else:
        set_on("db2", "slave_parallel_mode = none")
    adopt_as_an_earlier_init_did(patient)
    before, receivers, earlier = variables(), receivers_of_the_primary(lab), events(lab)

    with CheckingClient(lab, writers=2) as client:
        client.wait_for_writes(50)
        assert [(one.check, one.where, one.safe) for one in patient.findings()] == [
            ("parallel_appliers", name, True) for name in SERVERS
        ]
        said = person.on(lab, "ctl1", *person.doctor_arguments(lab, "ctl1"), "--fix", "--yes")
        assert f"{lab.cluster}: nothing found" in said
        assert [workers_of(lab, name) for name in SERVERS[1:]] == [8, 8]
        client.wait_for_writes(50)

        estate = patient.run(patient.doctor().look())
        patient.run(admin.of(estate.settings).run(estate.settings, release.plan(estate, estate.record, "")))
        assert variables() == before
        assert [workers_of(lab, name) for name in SERVERS[1:]] == [int(patient.is_mysql)] * 2
        client.wait_for_writes(50)
        assert_nothing_lost(client)
    wait_until_equal(lab, SERVERS)
    assert (client.failed_writes, receivers_of_the_primary(lab)) == (0, receivers)
    assert [one for one in events(lab) if one not in earlier and one["severity"] in ("warning", "page")] == []
    until(lab, lambda now: now["protected"] and now["failover_ready"]["ready"] and now["epoch"] == 1)


def test_fix_of_the_appliers_keeps_the_relay_log_and_what_a_person_has_stopped(make_lab, monkeypatch):
    patient = Patient(lab := make_lab())
    stop(lab, "ctl1", "controller")
    monkeypatch.setattr(appliers, "_PATIENCE", 0.5)

    def finding(name):
        [found] = [one for one in patient.findings() if (one.check, one.where) == ("parallel_appliers", name)]
        return found

    def treat(found, instead_of_the_set=None):
        if instead_of_the_set:
            first, *_, last = found.fix[0].lines
            found = dataclasses.replace(
                found, fix=[dataclasses.replace(found.fix[0], lines=(first, instead_of_the_set, last))]
            )
        patient.run(patient.doctor().treat([found]))

    planned = finding("db2")
    with pytest.raises(TillermanError, match="nonsense"):
        treat(planned, "SET GLOBAL nonsense = 1")
    assert threads_of(lab, "db2") == ("Yes", "Yes")

    with access.as_admin(lab, "db2") as backup:
        access.execute(backup, "FLUSH TABLES WITH READ LOCK")
        patient.sql("db1", INSERT)
        with pytest.raises(TillermanError, match="held up by a lock"):
            treat(planned)

    # As a failover does: after the plan was made, and then in the middle of the fix.
    patient.sql("db2", "STOP REPLICA IO_THREAD")
    assert not finding("db2").safe
    with pytest.raises(TillermanError, match="its receiver does not run"):
        treat(planned)
    assert threads_of(lab, "db2") == ("No", "Yes")
    patient.sql("db2", "START REPLICA IO_THREAD")
    wait_for("the receiver", lambda: threads_of(lab, "db2") == ("Yes", "Yes"))
    with pytest.raises(TillermanError, match="would discard its relay log"):
        treat(planned, "STOP REPLICA IO_THREAD")
    assert threads_of(lab, "db2") == ("No", "No")

    patient.sql("db2", "START REPLICA IO_THREAD")
    with pytest.raises(TillermanError, match="has stopped since"):
        treat(planned)
    treat(finding("db2"))
    assert patient.sql("db2", "SELECT @@slave_parallel_threads AS threads") == [{"threads": 8}]
    assert threads_of(lab, "db2")[1] == "No"
    patient.sql("db2", "START REPLICA SQL_THREAD")

    source = f"MASTER_HOST = '{lab.nodes['db1'].address}', MASTER_USE_GTID = slave_pos, MASTER_SSL = 1"
    login = f"MASTER_USER = 'repl_db3', MASTER_PASSWORD = '{lab.accounts['repl_db3'].password}'"
    patient.sql("db3", "STOP SLAVE", "RESET SLAVE ALL", f"CHANGE MASTER 'shop' TO {source}, {login}")
    patient.sql("db3", "SET GLOBAL shop.slave_parallel_mode = minimal", "START SLAVE 'shop'")
    edit_cluster(lab, lambda cluster: cluster["servers"]["db3"].update(channel="shop"))
    patient.sql("db3", "CHANGE MASTER 'feed' TO MASTER_HOST = '127.0.0.1', MASTER_PORT = 1")
    patient.sql("db3", "START SLAVE 'feed' SQL_THREAD")
    assert "'feed'" in (barred := finding("db3")).fix[0].lines[0] and not barred.safe
    patient.sql("db3", "STOP SLAVE 'feed'")
    treat(wait_for("the receiver", lambda: (found := finding("db3")).safe and found))
    channels = patient.sql("db3", "SHOW ALL SLAVES STATUS")
    running = [(one["Connection_name"], one["Parallel_Mode"]) for one in channels if one["Slave_SQL_Running"] == "Yes"]
    assert (running, workers_of(lab, "db3")) == ([("shop", "optimistic")], 8)
    wait_until_equal(lab, SERVERS)


def test_accounts_tables_and_events(patient):
    lab = patient.lab
    patient.sql("db1", "REVOKE PROCESS ON *.* FROM tillerman")
    patient.cure("grants", "db1")
    write_on_replica(lab, "db3", "SET sql_log_bin = 0", "REVOKE DELETE ON meta.heartbeat FROM tillerman")
    patient.cure("grants", "db3")
    patient.sql("db3", "STOP REPLICA SQL_THREAD")
    patient.sql("db1", "CREATE USER late", "GRANT REPLICATION SLAVE ON *.* TO late")
    edit_cluster(lab, lambda cluster: cluster["servers"]["db1"].update(replication_user="late"))
    patient.cure("grants", "db3", lambda said: "catch up" in said and patient.sql("db3", "START REPLICA"))
    edit_cluster(lab, lambda cluster: cluster["servers"]["db1"].update(replication_user="repl_db1"))
    patient.sql("db1", "ALTER USER repl_db1 REQUIRE SSL")
    patient.assert_well()
    edit_cluster(patient.lab, lambda cluster: cluster.update(tls=False) or cluster.pop("replication_ca"))
    patient.cure("requires_tls", "db1")
    edit_cluster(patient.lab, lambda cluster: cluster.update(tls={"ca": str(patient.lab.ca)}))
    patient.sql("db1", "CREATE USER `o'dd`", "GRANT ALL ON *.* TO `o'dd`")
    patient.cure("bypass_read_only", "db1")
    patient.sql("db1", "CREATE ROLE boss", "GRANT ALL ON *.* TO boss", "GRANT boss TO app")
    patient.cure("bypass_read_only", "db1")
    patient.sql("db1", "CREATE TABLE app.`a``b` (n INT) ENGINE = MyISAM")
    patient.cure("non_innodb", "db1")
    patient.sql(
        "db1",
        "SET GLOBAL event_scheduler = ON",
        "CREATE DEFINER = app EVENT app.nightly ON SCHEDULE EVERY 1 DAY DO DO 1",
    )
    for replica in () if patient.is_mysql else ("db2", "db3"):
        patient.cure("scheduled_events", replica)
    assert [(one["Definer"], one["Status"]) for one in patient.sql("db1", "SHOW EVENTS FROM app")] == [
        ("app@%", "ENABLED")
    ]
    wait_for("the event", lambda: patient.sql("db2", "SHOW EVENTS FROM app"))
    write_on_replica(
        lab, "db2", "SET GLOBAL event_scheduler = ON", "SET sql_log_bin = 0", "ALTER EVENT app.nightly ENABLE"
    )
    patient.cure("scheduled_events", "db2")


def test_heartbeat(patient):
    lab, settings = patient.lab, patient.lab.folder / "db1" / "heartbeat.conf"

    def restart_with(old, new):
        settings.write_text(settings.read_text().replace(old, new))
        stop(lab, "db1", "heartbeat")
        lifecycle.start(lab, "db1")

    stop(lab, "db3", "heartbeat")
    patient.cure("heartbeat_writer", "db3", lambda _: lifecycle.start(lab, "db3"))
    restart_with("interval=0.1", "interval=1")
    patient.cure(
        "heartbeat_interval",
        "db1",
        lambda said: restart_with("interval=1", "interval=" + re.search(r"--interval (\S+)", said)[1]),
    )
    restart_with("interval=0.5", "interval=0.1")
    patient.sql("db1", "DROP TABLE meta.heartbeat")
    patient.cure("heartbeat_table", "db1")
    if patient.is_mysql:
        patient.sql("db1", "ALTER TABLE meta.heartbeat ADD file TEXT, ADD position BIGINT")
        patient.cure("heartbeat_table", "db1")
    for name in SERVERS:
        lifecycle.start(lab, name)


def test_what_shows_at_a_restart(patient):
    lab = patient.lab
    options = lab.folder / "db3" / "my.cnf"
    for check, *lines in (
        ("boot_read_only", "read_only = OFF", "loose_super_read_only = OFF"),
        ("sync_binlog", "sync-binlog = 100"),
        ("boot_semi_sync", f"rpl_semi_sync_{'replica' if patient.is_mysql else 'slave'}_enabled"),
    ):
        set_options(lab, "db3", *lines)
        patient.cure(check, "db3")
    patient.with_options = False
    patient.cure("boot_unseen", "db1", lambda _: setattr(patient, "with_options", True))

    # With the primary waiting for one replica, the other can go.
    stop(lab, "db3", "database")
    patient.cure("reachable", "db3", lambda _: lifecycle.start(lab, "db3"))
    assert patient.sql("db3", "SELECT @@read_only + @@sync_binlog AS sum") == [{"sum": 2}]
    set_options(lab, "db3", "log_slave_updates = OFF", *["init_rpl_role = SLAVE"] * (not patient.is_mysql))
    restart(lab, "db3")
    patient.cure("logs_updates", "db3")
    if not patient.is_mysql:
        patient.with_options = False
        patient.cure("init_rpl_role", "db3")
        patient.with_options = True
    set_options(lab, "db3", "binlog_ignore_db = logs")
    restart(lab, "db3")
    patient.cure(
        "filters", "db3", lambda _: options.write_text(options.read_text().replace("binlog_ignore_db = logs", ""))
    )


def test_what_only_mysql_has(make_lab, mysql):
    lab = make_lab(mysql)
    stop(lab, "ctl1", "controller")
    patient = Patient(lab)
    for variable, value in (("sync_binlog", 0), ("rpl_semi_sync_source_enabled", "ON"), ("super_read_only", "OFF")):
        patient.sql("db3", f"SET PERSIST_ONLY {variable} = {value}")
        patient.cure("persisted", "db3")
    patient.sql("db1", "SET GLOBAL rpl_semi_sync_source_enabled = OFF")
    patient.sql("db3", "STOP REPLICA", "SET GLOBAL rpl_semi_sync_replica_enabled = OFF", "START REPLICA")
    for check, plugin in (("clone_plugin", "clone"), ("semi_sync_plugins", "rpl_semi_sync_source")):
        write_on_replica(lab, "db3", f"UNINSTALL PLUGIN {plugin}", "SET GLOBAL super_read_only = ON")
        patient.cure(check, "db3")
        assert patient.sql("db3", "SELECT @@super_read_only AS closed") == [{"closed": 1}]

    for name in SERVERS[1:]:
        change_source(lab, name, "SOURCE_AUTO_POSITION = 0")
    faults.freeze(lab, "db1", "heartbeat")
    wait_until_equal(lab, SERVERS)
    for mode in ("ON_PERMISSIVE", "OFF_PERMISSIVE"):
        for name in SERVERS:
            patient.sql(name, f"SET GLOBAL gtid_mode = {mode}")
    patient.cure("gtid_mode", "db1, db2, db3")
    faults.heal(lab)
    for name in SERVERS[1:]:
        patient.cure("auto_position", name)
    patient.assert_well()


def test_what_the_settings_or_the_controller_mend(make_lab):
    patient = Patient(lab := make_lab(errant_repair="on_request"))
    person.apply_in_parallel(lab)
    faults.plant_errant(lab, "db3")
    until(lab, lambda now: access.server(now, "db3")["errant"])
    patient.cure(
        "errant",
        "db3",
        lambda said: [run(lab, *shlex.split(line)[1:], *["--yes"] * ("repair" in line)) for line in said.splitlines()],
    )
    whole = config_of(lab, "ctl1").read_text()
    edit_cluster(lab, lambda cluster: cluster["servers"].pop("db3"))
    patient.cure("unlisted_replica", "db1", lambda _: config_of(lab, "ctl1").write_text(whole))
    patient.assert_well()


def test_shared_replication_account(lab):
    def share(cluster):
        for entry in cluster["servers"].values():
            entry["replication_user"] = "repl_db1"

    def by_hand(said):
        assert said == f"tillerman lossless {lab.cluster}"
        assert "is lossless" in person.make_lossless(lab)

    edit_cluster(lab, share)
    person.reload(lab, "ctl1", "controller")
    wait_for("the shared account", lambda: replication(lab, "db3")["Source_User"] == "repl_db1")
    Patient(lab).cure("own_replication_accounts", lab.cluster, by_hand)
    assert replication(lab, "db3")["Source_User"] == "tillerman_repl_3"


def test_old_server_is_named_until_it_is_upgraded(as_root, mysql_homes, tmp_path):
    if not (old := os.environ.get("TILLERMAN_OLD_MYSQL_HOME")) or "8.4" not in mysql_homes:
        pytest.skip("it needs MySQL 8.4, and one older than 8.0.26 in TILLERMAN_OLD_MYSQL_HOME")
    port = free_port()
    settings = ClusterSettings(user="u", password="p", servers={"db1": {"host": "127.0.0.1", "port": port}})
    doctor = ServerDoctor(tmp_path / "controller.toml", "shop", settings, Administrator("root", ""), {})
    options = ["--no-defaults", "--user=root", f"--datadir={tmp_path}/data", "--bind-address=127.0.0.1"]
    options += [f"--port={port}", f"--socket={tmp_path}/socket", "--mysqlx=OFF"]

    def findings():
        found = {one.check: one for one in asyncio.run(doctor.examine())}
        return None if "reachable" in found else found

    def findings_under(home):
        with subprocess.Popen([f"{home}/bin/mysqld", *options]) as server:
            try:
                return wait_for("the server", findings, 120, pause=0.5)
            finally:
                server.terminate()

    programs.run(f"{old}/bin/mysqld", *options, "--initialize-insecure")
    assert findings_under(old)["version"].fix[0].lines == ("upgrade it to 8.0.26 or later",)
    assert "version" not in findings_under(mysql_homes["8.4"])


def test_maxscale(make_lab):
    lab = make_lab(proxy="maxscale")
    patient = Patient(lab, "proxy1")
    # An older release is named by the same check, and no setting cures that.
    findings = patient.findings
    patient.findings = lambda: [one for one in findings() if "upgrade to 24.02.4" not in repr(one)]

    def alter(kind, name, setting):
        """As maxctrl does."""
        key, value = setting.split("=")
        trust = ssl.create_default_context(cafile=lab.ca)
        with (
            inside(lab.nodes["proxy1"].netns),
            httpx.Client(trust_env=False, auth=("admin", "mariadb"), verify=trust) as client,
        ):
            change = {"data": {"attributes": {"parameters": {key: value == "true"}}}}
            client.patch(f"https://127.0.0.1:{PROXY_ADMIN_PORT}/v1/{kind}s/{name}", json=change).raise_for_status()

    for fault in (("monitor", "monitor", "auto_rejoin=true"), ("service", "writer", "transaction_replay=false")):
        alter(*fault)
        patient.cure("maxscale_setup", "proxy1", lambda said: alter(*re.search("maxctrl alter (.*)`", said)[1].split()))


def test_proxysql(make_lab):
    lab = make_lab(proxy="proxysql")
    patient = Patient(lab, "proxy1")
    assert [one.check for one in patient.findings()] == ["keepalived_reload_check"]

    def admin(*statements):
        access.proxysql_admin(lab, "proxy1", *statements)

    def by_hand(said):
        assert "tillerman agent take-over" in said
        person.on(lab, "proxy1", "agent", "take-over", "--config", config_of(lab, "proxy1"))

    for check, variable, value in (
        ("query_retries_on_failure", "query_retries_on_failure", 1),
        ("auto_increment_delay_multiplex", "auto_increment_delay_multiplex", 5),
        ("handle_warnings", "handle_warnings", 1),
        ("multiplexing", "multiplexing", "false"),
        ("query_digests", "query_digests", "false"),
        ("hold_limit", "connect_timeout_server_max", 2000),
        ("lag_interval", "monitor_replication_lag_interval", 10000),
        ("heartbeat_view", "monitor_replication_lag_use_percona_heartbeat", "'meta.heartbeat'"),
    ):
        admin(f"SET mysql-{variable} = {value}", "LOAD MYSQL VARIABLES TO RUNTIME")
        patient.cure(f"proxysql_{check}", "proxy1")
    for check, *statements in (
        (
            "unsaved",
            "UPDATE disk.global_variables SET variable_value = 1 WHERE variable_name = 'mysql-handle_warnings'",
        ),
        (
            "rule_repeats_writes",
            "INSERT INTO mysql_query_rules (rule_id, active, retries) VALUES (9, 1, 3)",
            "LOAD MYSQL QUERY RULES TO RUNTIME",
        ),
        ("pool_rules", "DELETE FROM mysql_query_rules WHERE rule_id = 0", "LOAD MYSQL QUERY RULES TO RUNTIME"),
        (
            "fast_forward",
            "UPDATE mysql_users SET fast_forward = 1 WHERE username = 'app'",
            "LOAD MYSQL USERS TO RUNTIME",
        ),
        (
            "monitored_hostgroups",
            "INSERT INTO mysql_replication_hostgroups (writer_hostgroup, reader_hostgroup) VALUES (10, 20)",
            "LOAD MYSQL SERVERS TO RUNTIME",
        ),
        (
            "cluster_sync",
            f"INSERT INTO proxysql_servers (hostname) VALUES ('{lab.nodes['proxy2'].address}')",
            "LOAD PROXYSQL SERVERS TO RUNTIME",
        ),
    ):
        admin(*statements)
        patient.cure(f"proxysql_{check}", "proxy1", by_hand)

    stop(lab, "proxy1", "proxy")
    patient.cure(
        "proxy_reachable",
        "proxy1",
        lambda _: processes.start(
            lab.nodes["proxy1"], "proxy", [*lifecycle.command_of(lab, "proxy1", "proxy"), "--initial"]
        ),
    )
    patient.cure("proxysql_initial", "proxy1", lambda _: (stop(lab, "proxy1", "proxy"), lifecycle.start(lab, "proxy1")))


def test_keepalived_and_haproxy(make_lab):
    lab = make_lab(proxy="haproxy")
    patient, folder = Patient(lab, "proxy1"), lab.folder / "proxy1"
    path = folder / "keepalived.conf"

    def by_hand(said):
        lines = path.read_text().splitlines()
        for line in said.splitlines():
            if found := re.fullmatch(r"remove lines (\d+) to (\d+) of .*", line):
                del lines[int(found[1]) - 1 : int(found[2])]
            elif found := re.fullmatch(r"add `(.*)` to .*", line):
                lines.append(found[1])
            elif found := re.fullmatch(r"at .*:(\d+), write (\w+)", line):
                lines[int(found[1]) - 1] = re.sub(r"^\w+", found[2], lines[int(found[1]) - 1])
            elif found := re.fullmatch(r"add (.*) to global_defs .*", line):
                lines[1:1] = found[1].split(" and ")
            elif line.startswith("correct that"):
                lines.remove("nonsense")
            elif line.startswith("tillerman"):
                person.on(lab, "proxy1", *shlex.split(line)[1:])
        path.write_text("\n".join([*lines, ""]))

    old = f"vrrp_instance VI_1\n{{ # ours\n interface eth0\n virtual_ipaddress {{ {lab.vip}/24 dev eth0 }}\n}}\n"
    path.write_text(
        f'global_defs {{\nscript_user root\n}}\nvrr_script chk {{\n script "service proxysql status # }}"\n}}\n{old}'
    )
    (folder / "tillerman.conf").unlink()
    for check in ("rendered", "changeover", "spelling", "reload_check"):
        patient.cure(f"keepalived_{check}", "proxy1", by_hand)
    assert "VI_1" not in path.read_text()
    faults.shut_down(lab, "proxy1", "keepalived")
    lifecycle.start(lab, "proxy1")
    until(lab, lambda now: not now["problems"])
    path.write_text(path.read_text() + "nonsense\n")
    patient.cure("keepalived_config", "proxy1", by_hand)
    patient.assert_well()

    settings = folder / "haproxy.cfg"
    settings.write_text(settings.read_text().replace("level admin", "level user"))
    stop(lab, "proxy1", "proxy")
    lifecycle.start(lab, "proxy1")

    def raise_level(said):
        settings.write_text(settings.read_text().replace("level user", re.search("`(.*)`", said)[1]))
        stop(lab, "proxy1", "proxy")
        lifecycle.start(lab, "proxy1")

    patient.cure("haproxy_setup", "proxy1", raise_level)

    stop(lab, "proxy1", "agent")
    (folder / "state" / "agent.json").unlink()
    patient.cure("no_route", "proxy1", lambda _: lifecycle.start(lab, "proxy1"))
