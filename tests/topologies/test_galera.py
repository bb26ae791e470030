"""MariaDB Galera, with its own timeouts."""

import re
import shutil
import signal
from contextlib import suppress

import psutil
import pytest

from tests.support import (
    HOSTS,
    assert_nothing_lost,
    cli,
    configure,
    event,
    events,
    http_check,
    one_message,
    outlast,
    post,
    problem,
    reads_go_to,
    refusal,
    run,
    server,
    stop,
    until,
    until_replaced,
    until_whole,
    writes_go_to,
)
from tests.topologies.looks import checks, findings, page_shows
from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle, network, processes, programs, styles
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def galera(make_lab):
    try:
        programs.find_for("galera")
    except TillermanError as error:
        pytest.skip(str(error))
    return make_lab(topology="galera")


def both_write_to(lab, name):
    for host in HOSTS:
        writes_go_to(lab, host, name)


def synced_check(lab, name, query=""):
    return http_check(lab, "proxy1", f"/clusters/lab/servers/{name}/synced{query}")


def test_writer_is_switched_relieved_and_replaced_and_never_moved_back(galera):
    lab = galera
    assert findings(lab) == []
    assert refusal(post(lab, "failover")) == "primary_alive"
    assert run(lab, "errant", "show") == "lab is not checked for errant transactions: its topology is galera.\n"
    assert "not checked" in one_message(cli(lab, "lab", "fault", "--dir", lab.folder, "errant", "db3"), 2)
    assert "at once" not in run(lab, "explain", "lab")
    assert refusal(post(lab, "servers/db2/rebuild")) == "not_for_galera"
    with CheckingClient(lab, writers=4, ways=styles.ALL) as client:
        assert "Only the proxies change" in run(lab, "switchover", "lab", "--to", "db2", "--dry-run")
        access.operate(lab, "switchover", to="db2")
        both_write_to(lab, "db2")

        access.sql(lab, "db2", "SET GLOBAL wsrep_desync = ON")
        assert until_replaced(lab, "db2")["primary"] == "db1"
        reads_go_to(lab, {"db3"})
        assert "db2 is desynced" in event(lab, "switchover", server="db1")["message"]
        wait_for("the check", lambda: synced_check(lab, "db2") == 503)
        assert (synced_check(lab, "db2", "?available_when_donor=1"), synced_check(lab, "db3")) == (200, 200)
        assert re.search(r"db2 .* member +desynced", run(lab, "status"))
        assert checks(lab) == {("galera_member", "db2")}
        page_shows(lab, "galera", db1="synced", db2="desynced")
        access.sql(lab, "db2", "SET GLOBAL wsrep_desync = OFF")
        reads_go_to(lab, {"db2", "db3"})
        assert client.failed_writes == 0 or lab.options.proxy == "haproxy"

        faults.cut(lab, "db1", ["db2", "db3"])
        assert until_replaced(lab, "db1")["primary"] == "db2"
        both_write_to(lab, "db2")
        reads_go_to(lab, {"db3"})
        problem(lab, "db1 is non-primary")
        assert synced_check(lab, "db1", "?available_when_donor=1") == 503
        faults.heal(lab)
        assert until_whole(lab)["primary"] == "db2"
        client.wait_for_writes(20)
        assert_nothing_lost(client)


def test_writer_is_killed_frozen_and_silenced_under_load(galera):
    lab = galera
    with CheckingClient(lab) as client:
        for strike in (faults.kill, faults.freeze, faults.cut):
            old = access.status(lab)["primary"]
            strike(lab, old)
            new = until_replaced(lab, old)["primary"]
            both_write_to(lab, new)
            client.wait_for_writes()
            faults.heal(lab)
            if (writer := until_whole(lab)["primary"]) != new:
                # Galera may pick the writer as the donor of the member that returns, and it then hands over.
                handover = events(lab, "switchover")[-1]["message"]
                assert re.search(f"from {new} to {writer} .* {new} is (a donor|joining);", handover)
        assert_nothing_lost(client)
    assert [one["kind"] for one in events(lab, severity="page")] == ["failover"] * 3


def test_writer_stays_when_only_the_controller_loses_it_or_the_store_and_moves_in_follow_mode(galera):
    lab = galera
    access.operate(lab, "switchover", to="db3")
    wait_for("the journal", lambda: access.sql(lab, "db1", "SELECT 1 FROM tillerman.journal WHERE epoch = 2"))
    with CheckingClient(lab, writers=2) as client:
        faults.cut(lab, "db3", ["ctl1"])
        problem(lab, "db3 is unreachable")
        outlast(4)
        faults.heal(lab)
        stop(lab, "ctl1", "controller")
        for path in (lab.folder / "ctl1").glob("controller.db*"):
            path.unlink()
        cluster = until_whole(lab)
        assert (cluster["primary"], cluster["epoch"], client.failed_writes) == ("db3", 3, 0)

        # With no controller, a member that falls out of step still leaves the readers.
        stop(lab, "ctl1", "controller")
        access.sql(lab, "db1", "SET GLOBAL wsrep_desync = ON")
        reads_go_to(lab, {"db2"})
        lifecycle.start(lab, "ctl1")
        configure(lab, mode="follow")
        access.sql(lab, "db3", "SET GLOBAL wsrep_reject_queries = ALL")
        both_write_to(lab, "db2")
        assert server(access.status(lab), "db3")["member_state"] == "rejecting"
        assert "rejects queries" in next(one for one in findings(lab) if one.where == "db3").fix[0].lines[0]
        assert_nothing_lost(client)


def test_lost_quorum_names_the_most_advanced_member_and_its_command_works(galera):
    lab = galera
    with CheckingClient(lab, writers=2) as client:
        faults.cut(lab, "db2", ["db1", "db3"])
        problem(lab, "db2 is non-primary")
        client.wait_for_writes(50)
        faults.kill(lab, "db1")
        page = event(lab, "no_quorum", severity="page")["message"]
        assert "db3 is the most advanced" in page and "Bring back db1" in page
        assert "pc.bootstrap" in cli(lab, "failover", "lab", "--yes").stderr
        outlast(3)
        cluster = access.status(lab)
        assert [server(cluster, name)["member_state"] for name in ("db2", "db3")] == ["non-primary"] * 2
        assert cluster["epoch"] == 1 and "Galera, no quorum" in run(lab, "status")

        name, command = re.search(r"run on (\w+) alone: (.*)", page).groups()
        access.sql(lab, name, command)
        both_write_to(lab, "db3")
        client.wait_for_writes(20)

        # A second bootstrap is the worst that a person can do.
        access.sql(lab, "db2", command)
        assert "The clients stay with db3" in event(lab, "split_brain")["message"]
        reads_go_to(lab, {"db3"})
        assert_nothing_lost(client)


def test_long_state_transfer_is_no_fault_and_a_donor_serves_when_it_is_the_last(galera):
    lab = galera

    def transfer_script():
        """Not the backup that it starts: if that is held up in its login, the server hangs up on it."""
        for pid in sorted(processes.pids_in([network.NETNS_FOLDER / lab.nodes["db2"].netns])):
            with suppress(psutil.Error):
                if "donor" in psutil.Process(pid).cmdline():
                    return pid
        return None

    faults.shut_down(lab, "db3")
    shutil.rmtree(lab.folder / "db3" / "data")
    (lab.folder / "db3" / "data").mkdir()
    with CheckingClient(lab, writers=1) as client:
        command = [*lifecycle.command_of(lab, "db3", "database"), "--wsrep-sst-donor=db2"]
        processes.start(lab.nodes["db3"], "database", command)
        processes.send([wait_for("the donor's script", transfer_script, pause=0.01)], signal.SIGSTOP)
        assert "from db2" in event(lab, "state_transfer", severity="notice")["message"]
        reads_go_to(lab, {"db1"})
        outlast(5)
        cluster = access.status(lab)
        assert (cluster["health"], cluster["conditions"]) == ("ok", [])
        assert re.search(r"(?s)db2 .* donor.*db3 .* receiving a state transfer", run(lab, "status"))
        page_shows(lab, "galera-transfer", db2="donor", db3="receiving a state transfer")

        faults.shut_down(lab, "db1")
        both_write_to(lab, "db2")
        reads_go_to(lab, {"db2"})
        client.wait_for_writes(5)
        faults.heal(lab)
        until(lab, lambda now: server(now, "db3")["member_state"] == "synced")
        assert "after a state transfer" in event(lab, "in_service")["message"]
        assert_nothing_lost(client)


def test_doctor_names_what_endangers_galera_and_a_missing_topology(galera, tmp_path):
    lab = galera
    found = ["--server", lab.nodes["db1"].address, "--proxy", lab.nodes["proxy1"].address, "--proxy-user", "dba"]
    assert "this is Galera" in one_message(cli(lab, "init", "shop", *found, "--into", tmp_path / "made"), 3)
    for check, where, harm in (
        ("galera_member", "db3", "SET GLOBAL read_only = ON"),
        ("galera_member", "db3", "SET GLOBAL wsrep_desync = ON"),
        ("galera_split_brain", "db2", "SET GLOBAL wsrep_provider_options = 'pc.ignore_sb=true'"),
        ("galera_transfer", "db2", "SET GLOBAL wsrep_sst_method = rsync"),
    ):
        access.sql(lab, where, harm)
        [found] = findings(lab)
        assert (found.check, found.where) == (check, where)
        access.sql(lab, where, *found.fix[0].lines)
        wait_for("it to pass", lambda: not findings(lab))
    for check, harm, cure in (
        ("galera_keys", "CREATE TABLE app.keyless (a INT)", "ALTER TABLE app.keyless ADD PRIMARY KEY (a)"),
        ("galera_server_id", "SET GLOBAL server_id = 2", "SET GLOBAL server_id = 1"),
    ):
        access.sql(lab, "db1", harm)
        assert check in {one.check for one in findings(lab)}
        access.sql(lab, "db1", cure)
    faults.shut_down(lab, "db3")
    assert [one.fix[0].lines for one in findings(lab) if one.check == "galera_quorum"] == [("start db3",)]
    until_whole(lab)
    assert findings(lab) == []

    configure(lab, topology="replication")
    assert 'without topology = "galera"' in problem(lab, "only observes or follows")
    assert ("not_managed", "lab") in checks(lab)
    assert [access.sql(lab, name, "SELECT @@read_only + 0 AS closed") for name in ("db1", "db2")] == [
        [{"closed": 0}]
    ] * 2
