"""`init` on estates that differ from the usual one."""

import os
import re
import subprocess

import pytest

from tests.adoption.person import on
from tests.support import change_source, stop, tillerman
from tillerman_core.settings.load import load_either
from tillerman_lab import access, lifecycle, processes, programs
from tillerman_lab.model import Lab
from tillerman_lab.processes import wait_for


@pytest.fixture
def estate(as_root, tmp_path):
    if not programs.which("proxysql"):
        pytest.skip("proxysql is not on PATH")
    done = tillerman("lab", "up", "--dir", tmp_path / "lab", "--unmanaged")
    assert done.returncode == 0, done.stderr
    yield Lab.load(tmp_path / "lab")
    lifecycle.down(tmp_path / "lab")


@pytest.fixture
def strict_umask():
    usual = os.umask(0o077)
    yield
    os.umask(usual)


def test_other_proxies_a_stock_or_local_heartbeat_and_refusals(estate, strict_umask, tmp_path):
    lab = estate

    def init(name, *arguments, status=(0,)):
        found = ["--server", lab.nodes["db1"].address, "--proxy", f"edge={lab.nodes['proxy1'].address}"]
        return on(lab, "ctl1", "init", "shop.eu", *found, "--into", tmp_path / name, *arguments, status=status)

    def beat_again(*environment, without=""):
        command = [part for part in lifecycle.command_of(lab, "db1", "old-heartbeat") if part != without]
        stop(lab, "db1", "old-heartbeat")
        processes.start(lab.nodes["db1"], "old-heartbeat", ["env", *environment, *command])

    loaded = tillerman("lab", "load", "--dir", lab.folder, "--for", "1s").stdout
    assert re.search(r"Writes: [1-9]\d* acknowledged, 0 lost, 0 doubled, by the rows of db1", loaded)
    assert "check --proxy-user" in init("denied", "--proxy-user", "nobody", status=(2,))

    haproxy = ["--proxy-kind", "haproxy", "--writer", "w", "--reader", "r"]
    beat_again("TZ=XXX-7", without="--utc")
    wait_for(
        "local time",
        lambda: access.sql(lab, "db1", "SELECT 1 FROM percona.heartbeat WHERE ts > UTC_TIMESTAMP() + INTERVAL 1 HOUR"),
    )
    change_source(lab, "db3", f"SOURCE_HOST = '{lab.nodes['db2'].address}'")
    wait_for("the chain", lambda: access.sql(lab, "db2", "SHOW SLAVE HOSTS"))
    assert "The heartbeat table is meta.heartbeat" in init("local", *haproxy)
    servers = load_either(tmp_path / "local/controller/controller.toml").clusters["shop.eu"].servers
    assert [one.source for one in servers.values()] == [None, None, "db2"]
    assert load_either(tmp_path / "local/edge/agent.toml").places()["shop.eu"].writer == "w"
    modes = [
        (tmp_path / "local/edge" / name).stat().st_mode & 0o777 for name in ("", "agent.toml", "agent.credentials")
    ]
    assert modes == [0o755, 0o644, 0o700]
    assert "not an empty folder" in init("local", *haproxy, status=(2,))

    change_source(lab, "db3", "SOURCE_USER = 'percona', SOURCE_PASSWORD = '" + lab.accounts["percona"].password + "'")
    assert "several_accounts" in init("refused", "--proxy-user", lab.proxy_admin.user, status=(3,))
    assert not (tmp_path / "refused").exists()
    change_source(lab, "db3", f"SOURCE_USER = 'repl', SOURCE_PASSWORD = '{lab.replication.password}'")

    stock = "ADD file TEXT, ADD position BIGINT, ADD relay_master_log_file TEXT, ADD exec_master_log_pos BIGINT"
    access.sql(lab, "db1", f"ALTER TABLE percona.heartbeat {stock}")
    beat_again()
    wait_for("a beat", lambda: access.sql(lab, "db1", "SELECT 1 FROM percona.heartbeat WHERE position"))
    maxscale = ["--proxy-kind", "maxscale", "--proxy-user", "admin", "--writer", "rw", "--monitor", "mon"]
    assert "The heartbeat table is percona.heartbeat" in init("stock", *maxscale)
    assert "with maxscale for shop.eu" in tillerman("config", "check", tmp_path / "stock/edge/agent.toml").stdout
    access.sql(lab, "db1", *(tmp_path / "stock/accounts.sql").read_text().splitlines())
    subprocess.run(["cp", "-a", f"{tmp_path}/stock/db1/.", lab.folder / "db1"], check=True)
    stop(lab, "db1", "old-heartbeat")
    access.sql(lab, "db1", "DELETE FROM percona.heartbeat")
    lifecycle.start(lab, "db1")
    wait_for("a beat", lambda: access.sql(lab, "db1", "SELECT 1 FROM percona.heartbeat WHERE position"))
    assert "already_adopted" in init("again", *haproxy, status=(3,))
