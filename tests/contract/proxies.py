"""Each proxy on loopback, with its driver, and the things that a person might do to it."""

import asyncio
import socket
import subprocess
from contextlib import ExitStack, asynccontextmanager, closing

import pymysql
import pytest

from tests.contract.maxscale_double import MaxscaleDouble
from tests.contract.proxysql_double import ProxysqlDouble
from tests.support import PROXIES_USED, free_port
from tests.unit.clusters import cluster
from tillerman_core.errors import ProxyError
from tillerman_core.proxy import Places, Reader, Routing
from tillerman_core.route import RouteServer
from tillerman_core.settings.agent import HaproxySettings, MaxscaleSettings, ProxysqlSettings
from tillerman_core.settings.values import Address
from tillerman_deploy.files import render
from tillerman_haproxy.driver import HaproxyDriver
from tillerman_haproxy.runtime_api import RuntimeApi
from tillerman_lab import programs
from tillerman_lab.model import Account
from tillerman_maxscale.driver import MaxscaleDriver
from tillerman_maxscale.rest import Call, Rest
from tillerman_mysql.connection import Connection, Login
from tillerman_proxysql.driver import ProxysqlDriver

ADMIN = Account(user="agent", password="it's \\ ü")
READERS = {"db2": Reader(backstop=3), "db3": Reader(weight=5, backstop=3)}
NAMED = Places("w", {"default": "r", "reports": "reports"})


def routing(writer, hold=False, reports=None, **readers):
    return Routing(writer, hold, {"default": readers} | ({"reports": reports} if reports else {}))


USUAL = routing("db1", **READERS)


class RealProgram:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.ports = {"write_port": free_port(), "read_port": free_port()}
        self.admin = Address("127.0.0.1", free_port())
        servers = {f"db{number}": self.new_server(number) for number in (1, 2, 3)}
        self.route = cluster().state.route.model_copy(update={"servers": servers})

    def new_server(self, number):
        """A closed port that nothing else can take."""
        held = self.stack.enter_context(socket.socket())
        held.bind(("127.0.0.1", 0))
        return RouteServer(host="127.0.0.1", port=held.getsockname()[1])

    async def promote(self, server):
        """Only a proxy that looks at the servers needs this to be true."""

    def spawn(self, *command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = self.stack.enter_context(subprocess.Popen(command, cwd=self.folder, **quiet))
        self.stack.callback(self.process.kill)

    def stop(self):
        self.process.kill()
        self.process.wait()


def installed(name):
    return programs.which(name) or pytest.skip(f"{name} is not on PATH")


class Haproxy(RealProgram):
    default_server = ""

    async def start(self):
        groups = {"writer_backend": "w", "reader_backend": "r", "servers": self.route.servers}
        text = render("haproxy.cfg", admin=self.admin, bind="127.0.0.1", **groups, **self.ports)
        text = text.replace("    retries 0\n", f"    retries 0\n    default-server inter 2s {self.default_server}\n")
        (self.folder / "haproxy.cfg").write_text(text + "backend reports\n    balance leastconn\n")
        self.spawn(installed("haproxy"), "-db", "-f", self.folder / "haproxy.cfg")
        return HaproxyDriver(HaproxySettings(admin=str(self.admin)), {"main": NAMED}, 5)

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
        return [int(row["srv_port"]) for row in rows if not int(row["srv_admin_state"]) & 1]


class Proxysql(RealProgram):
    async def start(self):
        groups = {"writer_hostgroup": 10, "reader_hostgroup": 20, "server_version": "8.0.11", "bind": "127.0.0.1"}
        probe = Account(user="probe", password="probe")
        accounts = {"admin": ADMIN, "monitor": probe, "users": [probe]}
        text = render("proxysql.cnf", admin_port=self.admin.port, **accounts, **groups, **self.ports)
        # The backends are closed ports, which the monitor would shun.
        (self.folder / "proxysql.cnf").write_text(text.replace("threads = 2", "threads = 1\nmonitor_enabled = false"))
        self.spawn(installed("proxysql"), "--no-version-check", "-f", "-c", "proxysql.cnf", "-D", self.folder)
        PROXIES_USED.add("proxysql")
        return self.driver(Address("127.0.0.1", self.ports["write_port"]), ADMIN.password, "probe")

    def driver(self, client, admin_password, probe_password):
        self.login = Login(self.admin, ADMIN.user, admin_password)
        logins = {"admin_user": ADMIN.user, "admin_password": admin_password, "probe_user": "probe"}
        self.settings = ProxysqlSettings(admin=self.admin, client=client, probe_password=probe_password, **logins)
        return ProxysqlDriver(self.settings, {"main": Places(10, {"default": 20, "reports": 21})}, 5)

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


class FakeProxysql(Proxysql):
    async def start(self):
        self.double = ProxysqlDouble()
        self.stack.callback(self.stop)
        await self.double.start(self.admin.port)
        return self.driver(self.admin, "", "")

    def stop(self):
        self.double.stop()


class Maxscale(RealProgram):
    """Its monitor chooses the writer, so it gets real servers."""

    def __init__(self, folder, stack):
        self.program, self.backends = self.find_program(), []
        super().__init__(folder, stack)

    def find_program(self):
        return installed("maxscale")

    def new_server(self, number):
        port, data = free_port(), self.folder / f"db{number}-{len(self.backends)}"
        data.mkdir()
        options = f"--datadir={data} --socket=s --port={port} --bind-address=127.0.0.1 --server-id={port} --user=root"
        light = "--skip-grant-tables --skip-innodb --default-storage-engine=MyISAM --read-only --log-bin"
        self.spawn(installed("mariadbd"), "--no-defaults", *options.split(), *light.split())
        self.backends.append(port)
        return RouteServer(host="127.0.0.1", port=port)

    async def promote(self, server):
        for port in self.backends:
            while True:
                try:
                    with pymysql.connect(host="127.0.0.1", port=port, user="root") as connection:
                        connection.query(f"SET GLOBAL read_only = {int(port != server.port)}")
                    break
                except pymysql.OperationalError:
                    await asyncio.sleep(0.05)

    async def start(self):
        places = {"monitor": "mon", "writer_service": "w", "reader_service": "r", "servers": self.route.servers}
        account = Account(user="root", password="unchecked")
        text = render(
            "maxscale.cnf", admin_port=self.admin.port, account=account, bind="127.0.0.1", **places, **self.ports
        )
        reports = "[reports]\ntype = service\nrouter = readconnroute\nuser = root\npassword = unchecked\n"
        (self.folder / "maxscale.cnf").write_text(text + reports)
        self.spawn(*programs.maxscale_command(self.program, self.folder / "maxscale.cnf", self.folder))
        return self.driver()

    def driver(self):
        client = Address("127.0.0.1", self.ports["write_port"])
        self.settings = MaxscaleSettings(
            admin=f"http://{self.admin}", admin_user="admin", admin_password="mariadb", client=client
        )
        return MaxscaleDriver(self.settings, {"main": NAMED}, {"main": "mon"}, 5, {"main": NoLocks()})

    async def by_hand(self, method, path, body=None):
        rest = Rest(self.settings)
        try:
            response = await rest.send(Call(method, path, body))
        finally:
            await rest.close()
        return response.json()["data"] if response.content else None

    async def park(self, name):
        await self.by_hand("PUT", f"servers/{name}/set?state=maintenance")

    async def add_writer(self, name):
        kept = [{"id": other, "type": "servers"} for other in self.route.servers if other != name]
        await self.by_hand("PATCH", "monitors/mon/relationships/servers", {"data": kept})
        await self.by_hand("PUT", f"servers/{name}/set?state=master")

    async def writer_ports(self):
        servers = [one["attributes"] for one in await self.by_hand("GET", "servers")]
        return [one["parameters"]["port"] for one in servers if one["state"] == "Master, Running"]


class NoLocks:
    """No client is connected in these tests."""

    async def holders(self, address):
        return {}

    def close(self):
        pass


class FakeMaxscale(Maxscale):
    new_server = RealProgram.new_server

    def find_program(self):
        self.double = MaxscaleDouble()

    async def promote(self, server):
        self.double.writable = {(server.host, server.port)}

    async def start(self):
        places = {name: (server.host, server.port) for name, server in self.route.servers.items()}
        self.double.set_up(places, ["w", "r", "reports"])
        await self.double.start(self.admin.port, self.ports["write_port"])
        self.stack.callback(self.stop)
        return self.driver()

    def stop(self):
        self.double.stop()


async def eventually(look, expected):
    """MaxScale's monitor takes a tick."""
    for _ in range(200):
        if (found := await look()) == expected:
            return
        await asyncio.sleep(0.05)
    assert found == expected


async def until_seen(driver, route, writers, readers, group="default"):
    async def look():
        live = await driver.read(route)
        return live.writers, tuple(sorted(live.readers[group]))

    await eventually(look, (writers, readers))


@asynccontextmanager
async def started(kind, folder):
    with ExitStack() as stack:
        program = kind(folder, stack)
        async with asyncio.timeout(60):
            await program.promote(program.route.servers["db1"])
            driver = await program.start()
            while True:
                try:
                    await driver.probe()
                    await driver.apply(program.route, USUAL)
                    break
                except ProxyError:
                    await asyncio.sleep(0.05)
        try:
            await until_seen(driver, program.route, ("db1",), ("db2", "db3"))
            yield program, driver, program.route
        finally:
            await driver.close()
