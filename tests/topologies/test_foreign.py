"""What tillerman recognises, and only follows."""

import re
import shutil

import pytest

from tests.support import (
    HOSTS,
    assert_nothing_lost,
    change_source,
    configure,
    event,
    post,
    problem,
    reads_go_to,
    refusal,
    run,
    stop,
    until,
    until_replaced,
    until_whole,
    writes_go_to,
)
from tests.topologies.looks import findings, page_shows
from tillerman_lab import access, faults, lifecycle, programs
from tillerman_lab.client import CheckingClient
from tillerman_lab.databases import Seeds, prepare
from tillerman_lab.processes import wait_for

pytestmark = pytest.mark.timeout(600)


def assert_only_followed(lab, topology, words):
    cluster = until(lab, lambda now: now["topology"] == topology)
    assert (cluster["mode"], cluster["failover_ready"]["ready"]) == ("follow", False)
    assert words in problem(lab, "nothing fails over")
    assert [refusal(post(lab, action)) for action in ("switchover", "failover")] == ["not_managed"] * 2
    assert words in run(lab, "explain", "lab")
    assert [one.severity for one in findings(lab) if words in one.problem] == ["error"]


def changes_by_the_controller(lab, name):
    query = "SELECT CONVERT(argument USING utf8mb4) AS text FROM mysql.general_log WHERE user_host LIKE 'tillerman[%'"
    sent = [row["text"] for row in access.sql(lab, name, query + " AND command_type = 'Query'")]
    assert sent
    return [text for text in sent if not text.startswith(("SELECT", "SHOW", "SET SESSION", "DO 0"))]


def test_proxies_follow_the_elections_of_group_replication(make_lab, mysql):
    lab = make_lab(mysql, topology="group-replication")
    assert re.search(r"(?s)mode, Group Replication.*db2 .* member +online.*is Group Replication", run(lab, "status"))
    assert "the group would elect" in run(lab, "explain", "lab")
    assert [(one.check, one.severity) for one in findings(lab)] == [("not_managed", "note")]
    page_shows(lab, "group-replication", db1="primary", db2="online")
    configure(lab, mode="auto")
    assert_only_followed(lab, "group_replication", "Group Replication")
    for name in lab.names("database"):
        access.sql(lab, name, "SET GLOBAL log_output = 'TABLE'", "SET GLOBAL general_log = 1")
    with CheckingClient(lab, writers=4) as client:
        # Cut off, the old primary stays writable.
        for strike in (faults.kill, lambda lab, old: faults.cut(lab, old, sorted({"db1", "db2", "db3"} - {old}))):
            old = access.status(lab)["primary"]
            strike(lab, old)
            new = until_replaced(lab, old)["primary"]
            for host in HOSTS:
                writes_go_to(lab, host, new)
            reads_go_to(lab, {"db1", "db2", "db3"} - {old, new})
            client.wait_for_writes(20)
            if strike is faults.kill:
                assert "elects another primary" in event(lab, "primary_unreachable")["message"]
                assert changes_by_the_controller(lab, new) == []
                until_whole(lab)
        assert_nothing_lost(client)


def test_mysql_shells_metadata_is_recognised_and_so_is_its_end(make_lab, mysql):
    """The tables have the columns that matter of MySQL Shell's, which is not run."""
    lab, schema = make_lab(mysql), "mysql_innodb_cluster_metadata"
    access.sql(
        lab,
        "db1",
        f"CREATE DATABASE {schema}",
        f"CREATE TABLE {schema}.clusters (cluster_type ENUM('gr', 'ar') PRIMARY KEY)",
        f"INSERT INTO {schema}.clusters VALUES ('ar')",
    )
    assert_only_followed(lab, "replica_set", "InnoDB ReplicaSet")
    access.sql(lab, "db1", f"CREATE TABLE {schema}.clustersets (id INT PRIMARY KEY) SELECT 1 AS id")
    assert_only_followed(lab, "cluster_set", "InnoDB ClusterSet")
    access.sql(lab, "db1", f"DELETE FROM {schema}.clustersets", f"DELETE FROM {schema}.clusters")
    assert until(lab, lambda now: now["failover_ready"]["ready"])["mode"] == "auto"


def test_replication_without_gtids_is_followed_and_not_failed_over(lab):
    stop(lab, "ctl1", "controller")
    for name in ("db2", "db3"):
        change_source(
            lab, name, "SOURCE_AUTO_POSITION = 0" if lab.options.database == "mysql" else "SOURCE_USE_GTID = no"
        )
    for mode in ("ON_PERMISSIVE", "OFF_PERMISSIVE") if lab.options.database == "mysql" else ():
        for name in lab.names("database"):
            access.sql(lab, name, f"SET GLOBAL gtid_mode = {mode}")
    lifecycle.start(lab, "ctl1")
    assert_only_followed(lab, "no_gtids", "replication without GTIDs")
    stop(lab, "db1", "database")
    assert "only observes or follows" in event(lab, "promotion_refused", severity="page")["message"]
    access.sql(lab, "db2", "STOP REPLICA", "SET GLOBAL read_only = 0")
    writes_go_to(lab, "proxy1", "db2")


def test_mysql_and_mariadb_mixed_are_followed(make_lab, mysql, tmp_path):
    lab = make_lab(mysql)
    for process in ("heartbeat", "database"):
        stop(lab, "db3", process)
    other = lab.model_copy(
        update={
            "folder": tmp_path,
            "options": lab.options.model_copy(update={"database": "mariadb"}),
            "programs": programs.find("mariadb", lab.options.proxy, None, print),
        }
    )
    shutil.copytree(lab.ca.parent, tmp_path / "tls")
    prepare(other, Seeds(tmp_path / "seed"))
    lifecycle.start_process(other, "db3", "database")
    wait_for("MariaDB", lambda: access.sql(lab, "db3", "FLUSH PRIVILEGES") == [])
    assert_only_followed(lab, "mixed", "MySQL and MariaDB mixed")
    reads_go_to(lab, {"db2"})
    stop(lab, "db1", "database")
    access.sql(lab, "db3", "SET GLOBAL read_only = 0")
    until_replaced(lab, "db1")
    assert "primary db3" in run(lab, "status")
