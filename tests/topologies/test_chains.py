"""Chained replicas, and readers of the binlog that are no members."""

import re
import subprocess

import pytest

from tests.adoption.person import apply_in_parallel
from tests.support import (
    ackers,
    assert_nothing_lost,
    change_source,
    configure,
    events,
    post,
    refusal,
    run,
    server,
    stop,
    until,
    until_replaced,
    until_whole,
    wait_until_equal,
)
from tests.topologies.looks import checks, findings, page_shows
from tillerman_lab import access, faults, programs
from tillerman_lab.client import CheckingClient
from tillerman_lab.network import inside


def until_it_follows(lab, name, source):
    return until(lab, lambda now: server(now, name)["source"] == source, f"{name} to follow {source}")


@pytest.mark.one_database
def test_chained_replica_is_adopted_while_its_source_is_dead_and_goes_back(make_lab, database):
    lab = make_lab(database, servers=4, rejoin="rebuild")
    apply_in_parallel(lab)
    with CheckingClient(lab, writers=4) as client:
        configure(lab, servers={"db4": {"source": "db3"}})
        until_it_follows(lab, "db4", "db3")
        until(lab, lambda now: ackers(now) == ["db2", "db3"] and now["failover_ready"]["ready"])
        assert re.search(r"└─ db3 .*\n   └─ db4", run(lab, "status"))
        assert findings(lab) == []
        tops = page_shows(lab, "chain", db1="primary", db3="replica", db4="replica")
        assert tops["db1"] < tops["db3"] < tops["db4"]
        assert refusal(post(lab, "switchover", to="db4")) == "target_not_eligible"

        stop(lab, "db3", "database")
        until_it_follows(lab, "db4", "db1")
        until_whole(lab)
        until_it_follows(lab, "db4", "db3")
        until(lab, lambda now: ackers(now) == ["db2", "db3"] and now["failover_ready"]["ready"])

        stop(lab, "db1", "database")
        until_replaced(lab, "db1")
        until_whole(lab)
        until_it_follows(lab, "db4", "db3")
        assert_nothing_lost(client)
    wait_until_equal(lab, lab.names("database"))
    # On a busy machine, one look may be late.
    assert {one["kind"] for one in events(lab, server="db4", severity="warning")} <= {"server_unreachable"}


def test_chain_that_the_settings_do_not_name_is_named_by_doctor(any_lab):
    lab = any_lab
    configure(lab, mode="follow")
    change_source(lab, "db3", f"SOURCE_HOST = '{lab.nodes['db2'].address}'")
    until_it_follows(lab, "db3", "db2")
    assert [one.where for one in findings(lab) if 'source = "db2"' in one.problem] == ["db3"]
    configure(lab, servers={"db3": {"source": "db2"}})
    assert ("direct_replica", "db3") not in checks(lab)


@pytest.mark.one_database
def test_consumer_of_the_binlog_is_shown_and_outlives_a_switchover(make_lab, database):
    lab = make_lab(database)
    reader = programs.which("mariadb-binlog") if database[0] == "mariadb" else database[1] / "bin" / "mysqlbinlog"
    if not reader.exists():
        pytest.skip(f"there is no {reader}")
    first = access.sql(lab, "db1", "SHOW BINARY LOGS")[0]["Log_name"]
    login = [f"--host={lab.nodes['db1'].address}", f"--user={lab.admin.user}", "--read-from-remote-server"]
    with inside(lab.client_netns):
        consumer = subprocess.Popen(
            [reader, "--no-defaults", *login, "--stop-never", first],
            env={"MYSQL_PWD": lab.admin.password},
            stdout=subprocess.DEVNULL,
        )
    with consumer:
        try:
            shown = until(lab, lambda now: server(now, "db1")["consumers"])
            assert [one["consumers"] for one in shown["servers"]] == [["admin@10.77.0.41"], [], []]
            assert re.search(r"└─ admin@10.77.0.41 +consumer +left alone", run(lab, "status"))
            page_shows(lab, "consumer", db1="binlog read by admin@10.77.0.41")
            access.operate(lab, "switchover")
            until_whole(lab)
            faults.kill(lab, access.status(lab)["primary"])
            until(lab, lambda now: now["epoch"] == 3 and not now["operation"])
            assert consumer.poll() is None
        finally:
            consumer.kill()
