"""One suite for every driver: on the real program where it is installed, and on ProxySQL's double."""

import asyncio
import socket
import subprocess
from contextlib import ExitStack, closing

import pytest

from tests.contract.proxysql_double import ProxysqlDouble
from tests.support import free_port
from tests.unit.clusters import cluster
from tillerman_core.errors import ProxyError
from tillerman_core.proxy import Reader, Routing
from tillerman_core.route import RouteServer
from tillerman_core.settings.agent import HaproxySettings, ProxysqlSettings
from tillerman_core.settings.values import Address
from tillerman_deploy.files import render
from tillerman_haproxy.driver import Backends, HaproxyDriver
from tillerman_haproxy.runtime_api import RuntimeApi
from tillerman_lab import programs
from tillerman_lab.model import Account
from tillerman_mysql.connection import Connection, Login
from tillerman_proxysql.driver import ProxysqlDriver
from tillerman_proxysql.rows import Hostgroups

USUAL = Routing("db1", readers={"db2": Reader(backstop=3), "db3": Reader(weight=5, backstop=3)})
ADMIN = Account(user="agent", password="it's \\ ü")


class RealProgram:
    def __init__(self, folder, route):
        self.folder, self.route = folder, route
        self.ports = {"write_port": free_port(), "read_port": free_port()}

    def spawn(self, name, *arguments):
        if not programs.which(name):
            pytest.skip(f"{name} is not on PATH")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen([programs.which(name), *arguments], cwd=self.folder, **quiet)

    def stop(self):
        self.process.kill()
        self.process.wait()


class Haproxy(RealProgram):
    async def start(self):
        groups = {"writer_backend": "w", "reader_backend": "r", "servers": self.route.servers}
        self.admin = Address("127.0.0.1", free_port())
        text = render("haproxy.cfg", admin=self.admin, bind="127.0.0.1", **groups, **self.ports)
        (self.folder / "haproxy.cfg").write_text(text)
        self.spawn("haproxy", "-db", "-f", "haproxy.cfg")
        return HaproxyDriver(HaproxySettings(admin=str(self.admin)), {"main": Backends("w", "r")}, 5)

    async def by_hand(self, *commands):
        with closing(RuntimeApi(self.admin, 5)) as api:
            assert [await api.command(command) for command in commands] == [""] * len(commands)

    async def park(self, name):
        await self.by_hand(f"set server r/{name} state drain")

    async def add_writer(self, name):
        await self.by_hand(f"set server w/{name} state ready")

    async def writer_ports(self):
        with closing(RuntimeApi(self.admin, 5)) as api:
            _, header, *lines = (await api.command("show servers state w")).splitlines()
        rows = [dict(zip(header.split()[1:], line.split(), strict=True)) for line in lines]
        return [int(row["srv_port"]) for row in rows if row["srv_admin_state"] == "0"]


class Proxysql(RealProgram):
    async def start(self):
        self.admin = Address("127.0.0.1", free_port())
        groups = {"writer_hostgroup": 10, "reader_hostgroup": 20, "server_version": "8.0.11", "bind": "127.0.0.1"}
        probe = Account(user="probe", password="probe")
        accounts = {"admin": ADMIN, "monitor": probe, "users": [probe]}
        text = render("proxysql.cnf", admin_port=self.admin.port, **accounts, **groups, **self.ports)
        # The backends are closed ports, which the monitor would shun.
        (self.folder / "proxysql.cnf").write_text(text.replace("threads = 2", "threads = 1\nmonitor_enabled = false"))
        self.spawn("proxysql", "--no-version-check", "-f", "-c", "proxysql.cnf", "-D", self.folder)
        return self.driver(Address("127.0.0.1", self.ports["write_port"]), ADMIN.password, "probe")

    def driver(self, client, admin_password, probe_password):
        self.login = Login(self.admin, ADMIN.user, admin_password)
        logins = {"admin_user": ADMIN.user, "admin_password": admin_password, "probe_user": "probe"}
        settings = ProxysqlSettings(admin=self.admin, client=client, probe_password=probe_password, **logins)
        return ProxysqlDriver(settings, {"main": Hostgroups(10, 20)}, 5)

    async def by_hand(self, *statements):
        with closing(await Connection.open(self.login, 5)) as connection:
            return [await connection.query(statement) for statement in statements][-1]

    async def edit(self, statement):
        await self.by_hand(statement, "LOAD MYSQL SERVERS TO RUNTIME")

    async def park(self, name):
        await self.edit(
            f"UPDATE mysql_servers SET status = 'OFFLINE_SOFT' WHERE port = {self.route.servers[name].port}"
        )

    async def add_writer(self, name):
        values = f"10, '127.0.0.1', {self.route.servers[name].port}"
        await self.edit(f"INSERT INTO mysql_servers (hostgroup_id, hostname, port) VALUES ({values})")

    async def writer_ports(self):
        rows = await self.by_hand(
            "SELECT port FROM runtime_mysql_servers WHERE hostgroup_id = 10 AND status = 'ONLINE'"
        )
        return [int(row["port"]) for row in rows]


class Double(Proxysql):
    async def start(self):
        self.admin, self.double = Address("127.0.0.1", free_port()), ProxysqlDouble()
        await self.double.start(self.admin.port)
        return self.driver(self.admin, "", "")

    def stop(self):
        self.double.stop()


@pytest.fixture
def route():
    with ExitStack() as stack:
        servers = {}
        for name in ("db1", "db2", "db3"):
            held = stack.enter_context(socket.socket())
            held.bind(("127.0.0.1", 0))
            servers[name] = RouteServer(host="127.0.0.1", port=held.getsockname()[1])
        yield cluster().state.route.model_copy(update={"servers": servers})


@pytest.fixture(params=[Haproxy, Proxysql, Double])
async def running(request, tmp_path, route):
    program = request.param(tmp_path, route)
    driver = await program.start()
    try:
        async with asyncio.timeout(30):
            while True:
                try:
                    await driver.probe()
                    await driver.apply(route, USUAL)
                    break
                except ProxyError:
                    await asyncio.sleep(0.05)
        yield program, driver
    finally:
        driver.close()
        program.stop()


only_proxysql = pytest.mark.parametrize("running", [Proxysql, Double], indirect=True)


async def seen(driver, route):
    live = await driver.read(route)
    return live.writers, tuple(sorted(live.readers))


async def test_routing_is_applied_once(running, route):
    _, driver = running
    assert await seen(driver, route) == (("db1",), ("db2", "db3"))
    assert await driver.apply(route, USUAL) == []
    assert await driver.check(route) == []


async def test_writer_is_removed_and_replaced(running, route):
    _, driver = running
    await driver.apply(route, Routing(None, readers=USUAL.readers))
    assert await seen(driver, route) == ((), ("db2", "db3"))
    await driver.apply(route, Routing("db2", readers={"db3": Reader()}))
    assert await seen(driver, route) == (("db2",), ("db3",))


async def test_drained_reader_returns_but_one_that_a_person_parked_stays(running, route):
    program, driver = running
    await program.park("db2")
    await driver.apply(route, Routing("db1", readers=USUAL.readers | {"db3": Reader(draining=True)}))
    assert await seen(driver, route) == (("db1",), ())
    await driver.apply(route, USUAL)
    assert await seen(driver, route) == (("db1",), ("db3",))
    assert (await driver.read(route)).parked == {"db2"}


async def test_second_writer_is_taken_out(running, route):
    program, driver = running
    await program.add_writer("db2")
    assert await driver.apply(route, USUAL)
    assert (await driver.read(route)).writers == ("db1",)


async def test_death_of_the_proxy_wakes_the_probe(running, route):
    program, driver = running
    await driver.probe()
    program.stop()
    await driver.idle()
    with pytest.raises(ProxyError):
        await driver.probe()
    with pytest.raises(ProxyError):
        await driver.read(route)


@only_proxysql
async def test_rows_hold_and_limits(running, route):
    program, driver = running
    await driver.apply(route, Routing("db1", hold=True, readers={"db2": Reader(7, backstop=9)}))
    for table in ("runtime_mysql_servers", "disk.mysql_servers"):
        rows = await program.by_hand(
            f"SELECT hostgroup_id, status, weight, max_replication_lag FROM {table} ORDER BY 1"
        )
        assert [tuple(row.values()) for row in rows] == [("10", "OFFLINE_SOFT", "1", "0"), ("20", "ONLINE", "7", "9")]


@only_proxysql
async def test_nothing_is_loaded_while_nothing_differs(running, route):
    program, driver = running
    loads = "SELECT version FROM runtime_checksums_values WHERE name = 'mysql_servers'"
    before = await program.by_hand(loads)
    await driver.apply(route, USUAL)
    assert await program.by_hand(loads) == before


@only_proxysql
async def test_the_dbas_columns_and_other_hostgroups_are_kept(running, route):
    program, driver = running
    port = route.servers["db2"].port
    await program.edit(f"INSERT INTO mysql_servers (hostgroup_id, hostname, port) VALUES (30, '127.0.0.1', {port})")
    await program.edit("UPDATE mysql_servers SET max_connections = 77, comment = 'it''s a\\b' WHERE hostgroup_id = 20")
    await driver.apply(route, Routing("db2", readers={"db3": Reader(draining=True)}))
    await driver.apply(route, Routing("db2", readers={"db3": Reader()}))
    rows = await program.by_hand("SELECT hostgroup_id, max_connections, comment FROM runtime_mysql_servers ORDER BY 1")
    assert [tuple(row.values()) for row in rows] == [("10", "77", ""), ("20", "77", "it's a\\b"), ("30", "1000", "")]


@only_proxysql
async def test_monitor_that_would_fight_the_agent_is_named(running, route):
    program, driver = running
    await program.edit("INSERT INTO mysql_replication_hostgroups (writer_hostgroup, reader_hostgroup) VALUES (10, 20)")
    [problem] = await driver.check(route)
    assert "mysql_replication_hostgroups" in problem


async def test_server_that_joins_or_moves_is_routed_to_where_it_is(running, route):
    program, driver = running
    joined = route.servers | {"db4": RouteServer(host="127.0.0.1", port=free_port())}
    moved = joined | {"db4": RouteServer(host="127.0.0.1", port=free_port())}
    for servers in (joined, moved):
        route = route.model_copy(update={"servers": servers})
        await driver.apply(route, Routing("db4", readers=USUAL.readers))
        assert await seen(driver, route) == (("db4",), ("db2", "db3"))
        assert await program.writer_ports() == [servers["db4"].port]
        assert await driver.apply(route, Routing("db4", readers=USUAL.readers)) == []
