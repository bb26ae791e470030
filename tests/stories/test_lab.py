import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import TILLERMAN, cli, one_message, server, stop, tillerman, until
from tillerman_core.errors import TillermanError
from tillerman_core.settings.values import Address
from tillerman_lab import access, lifecycle, network, processes, programs
from tillerman_lab.client import CheckingClient
from tillerman_lab.model import Lab


@pytest.fixture
def folder(as_root, tmp_path):
    yield tmp_path / "lab"
    lifecycle.down(tmp_path / "lab")


def assert_gone(folder, pids):
    assert pids
    assert network.namespaces(folder) == []
    assert not folder.exists()
    assert [pid for pid in pids if Path(f"/proc/{pid}/ns/net").exists()] == []


def host_links():
    return sorted(path.name for path in Path("/sys/class/net").iterdir())


@pytest.mark.one_proxy
@pytest.mark.one_database
def test_demo(as_root, database, proxy):
    flavor, home = database
    done = tillerman("demo", "--database", flavor, "--proxy", proxy, *(["--mysql-home", home] if home else []))
    if (flavor, proxy) == ("mysql", "maxscale"):
        assert done.returncode == 2 and "use it with --database mariadb" in done.stderr
        return
    assert done.returncode == 0, done.stdout + done.stderr
    assert "refused: errant_transactions" in done.stdout
    assert len(re.findall(r"\d+ ms +\d+ ms", done.stdout)) == 5
    assert re.search(r"Writes: [1-9]\d+ acknowledged, 0 lost, 0 doubled", done.stdout)


@pytest.mark.one_database
@pytest.mark.shares_lab
def test_asking_for_the_writer_locks_no_row_and_a_replica_refuses_it(lab):
    with access.as_admin(lab, "db1") as locker:
        zero_is_an_id = "SET sql_mode = 'NO_AUTO_VALUE_ON_ZERO'"
        access.execute(locker, zero_is_an_id, "BEGIN", "INSERT INTO app.ledger VALUES (0, 0, 0)")
        assert access.writer_behind(lab) == "db1"
    with pytest.raises(TillermanError, match=r"read.only"):
        access.writer_behind(lab, Address(lab.nodes["db2"].address, 3306))


def test_two_labs_run_side_by_side_and_leave_nothing(folder, any_lab):
    links = host_links()
    assert tillerman("lab", "up", "--dir", folder).returncode == 0
    assert host_links() == links
    described = json.loads((folder / "lab.json").read_text())
    assert described["app"].keys() == {"user", "password", "schema"}
    assert list(described["nodes"]) == ["db1", "db2", "db3", "proxy1", "proxy2", "ctl1"]
    assert described["nodes"]["proxy1"]["pidfiles"].keys() == {"proxy", "agent", "keepalived"}
    pid = Path(described["nodes"]["db1"]["pidfiles"]["database"]).read_text().strip()
    assert Path(f"/proc/{pid}/comm").read_text() == "mariadbd\n"
    assert "lab down" in one_message(tillerman("lab", "up", "--dir", folder), 2)

    lab = Lab.load(folder)
    assert tillerman("lab", "fault", "--dir", folder, "cut", "db3").returncode == 0
    until(lab, lambda now: not server(now, "db3")["reachable"])
    assert server(access.status(any_lab), "db3")["reachable"]
    assert tillerman("lab", "heal", "--dir", folder).returncode == 0
    assert tillerman("lab", "fault", "--dir", folder, "kill", "db2").returncode == 0
    assert tillerman("lab", "start", "--dir", folder, "db2").returncode == 0
    lifecycle.wait_until_ready(lab)

    assert tillerman("lab", "fault", "--dir", folder, "freeze", "proxy1").returncode == 0
    pids = processes.pids_in(network.namespaces(folder))
    assert tillerman("lab", "down", "--dir", folder).returncode == 0
    assert_gone(folder, pids)
    assert "ready to fail over" in cli(any_lab, "status").stdout


@pytest.mark.parametrize("files_deleted", [False, True])
def test_down_cleans_up_after_a_crashed_up(folder, files_deleted):
    with subprocess.Popen([*TILLERMAN, "lab", "up", "--dir", folder]) as starting:
        processes.wait_for("a server to start", lambda: (folder / "db3" / "database.pid").exists(), pause=0.01)
        starting.send_signal(signal.SIGKILL)
    pids = processes.pids_in(network.namespaces(folder))
    if files_deleted:
        processes.send(pids, signal.SIGSTOP)
        shutil.rmtree(folder)
    assert tillerman("lab", "down", "--dir", folder).returncode == 0
    assert_gone(folder, pids)


def test_folder_with_other_files_is_left_alone(folder):
    (folder / "db1").mkdir(parents=True)
    assert "not an empty folder" in one_message(tillerman("lab", "up", "--dir", folder, "--proxy", "haproxy"), 2)
    assert "no lab" in tillerman("lab", "down", "--dir", folder).stdout
    assert (folder / "db1").exists()


def test_without_root_it_says_so(tmp_path):
    # Files are still opened as root, since the code may lie where only root can read it.
    drop = (
        "import ctypes, os, tillerman_cli.main as cli;"
        " os.geteuid() or os.seteuid(65534); ctypes.CDLL(None).setfsuid(0); cli.main()"
    )
    done = subprocess.run([sys.executable, "-c", drop, "lab", "up", "--dir", tmp_path], capture_output=True, text=True)
    assert "needs root; run the command under sudo" in one_message(done, 1)


def test_missing_programs_are_named_with_their_packages(monkeypatch, tmp_path):
    absent = {"keepalived", "pt-heartbeat", "proxysql", "micromamba"}
    monkeypatch.setattr(programs, "which", lambda name: None if name in absent else Path(name))
    said = []
    assert programs.choose_proxy(None, said.append) == "haproxy"
    assert "ProxySQL is not on PATH" in said[0]
    with pytest.raises(TillermanError, match="apt-get install keepalived percona-toolkit"):
        programs.find("mariadb", "haproxy", None, print)

    absent -= {"keepalived", "pt-heartbeat"}
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    with pytest.raises(TillermanError, match=r"--mysql-home DIR.*micromamba"):
        programs.find("mysql", "haproxy", None, print)


@pytest.mark.shares_lab
def test_checking_client_notices_a_lost_row_and_a_doubled_one(any_lab):
    lab = any_lab
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        assert client.account().balances
    lost, doubled = client.acknowledged[3], client.acknowledged[7]
    access.sql(
        lab,
        "db1",
        f"DELETE FROM app.ledger WHERE number = {lost}",
        f"INSERT INTO app.ledger (run, number) VALUES ({client.run}, {doubled})",
    )
    account = client.account()
    assert (account.lost, account.doubled, account.balances) == ([lost], [doubled], False)
    assert client.read_at


def test_checking_client_catches_a_promotion_that_loses_writes(any_lab):
    lab = any_lab
    stop(lab, "ctl1", "controller")
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        access.sql(lab, "db3", "STOP REPLICA")
        client.wait_for_writes(100)
        assert len(client.account("db3").lost) >= 100


def test_measure_reports_each_run(as_root):
    done = tillerman("lab", "measure", "kill-proxy", "--runs", "1")
    assert done.returncode == 0, done.stderr
    assert re.search(r"1 runs: median outage \d+ ms .* 0 lost, 0 doubled", done.stdout)
