"""The floor: a script that is told of the fault, and runs only the statements that a lossless promotion needs.

It detects nothing, records nothing and checks for no errant transaction. Its client has no proxy, and is told too.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import uvloop

from tillerman_core.gtid import GtidSet
from tillerman_core.settings.values import Address
from tillerman_lab.bench import bare
from tillerman_lab.bench.contender import FAULTS, OF_THE_PROXY, PRIMARY, Contender, without_proxysql
from tillerman_lab.client import CheckingClient
from tillerman_lab.databases import Seeds
from tillerman_lab.model import Lab, Options
from tillerman_lab.network import inside
from tillerman_mysql.connection import Connection, Login

# Longer than MySQL waits for the rest of half a transaction.
_TIMEOUT = 90


@dataclass(frozen=True)
class Floor(Contender):
    # What the cluster has been through before the fault.
    past: Callable[[Lab], None] | None = None

    def why_absent(self, scenario: str, options: Options, mysql_home: Path | None) -> str | None:
        return without_proxysql(options) if scenario in OF_THE_PROXY else None

    def build(self, scenario: str, lab: Lab, seeds: Seeds) -> None:
        bare.build_cluster(lab, seeds)
        if self.past:
            self.past(lab)
        if scenario in OF_THE_PROXY:
            bare.start_proxysql(lab)

    def client(self, scenario: str, lab: Lab, rate: int) -> CheckingClient:
        writes, reads = _ports_of(lab, "proxy1") if scenario in OF_THE_PROXY else (_at(lab, PRIMARY), _at(lab, "db3"))
        return CheckingClient(lab, target=writes, read_target=reads, fixed_rate=rate)

    def meet(self, scenario: str, lab: Lab, client: CheckingClient, holder: str) -> None:
        if scenario in OF_THE_PROXY:
            FAULTS[scenario](lab, PRIMARY, "proxy1")
            client.move_to(*_ports_of(lab, "proxy2"))
            return
        with inside(lab.client_netns):
            uvloop.run(_strike_and_promote(scenario, lab, client))


def _at(lab: Lab, server: str) -> Address:
    return Address(lab.nodes[server].address, 3306)


def _ports_of(lab: Lab, host: str) -> tuple[Address, Address]:
    return Address(lab.nodes[host].address, lab.write_port), Address(lab.nodes[host].address, lab.read_port)


async def _strike_and_promote(scenario: str, lab: Lab, client: CheckingClient) -> None:
    logins = {name: Login(_at(lab, name), lab.admin.user, lab.admin.password) for name in lab.names("database")}
    replicas = {name: await Connection.open(login, _TIMEOUT) for name, login in logins.items()}
    primary = replicas.pop(PRIMARY)
    script = _OnMysql() if lab.options.database == "mysql" else _OnMariadb(scenario.endswith(("frozen", "silent")))
    try:
        if scenario == "switchover":
            await replicas["db2"].query("FLUSH LOCAL BINARY LOGS")
            await script.drain(replicas["db2"], await script.close(primary))
        else:
            FAULTS[scenario](lab, PRIMARY, "")
        received = dict(zip(replicas, await asyncio.gather(*map(script.stop, replicas.values())), strict=True))
        chosen = max(received, key=lambda name: GtidSet.parse(received[name]).size())
        await script.drain(replicas[chosen], received[chosen])
        await asyncio.gather(
            replicas[chosen].batch("STOP REPLICA", f"SET GLOBAL {bare.semi_sync(lab)[0]}_enabled = 1"),
            *(
                script.follow(replica, lab.nodes[chosen].address)
                for name, replica in replicas.items()
                if name != chosen
            ),
        )
        await replicas[chosen].query("SET GLOBAL read_only = 0")
        client.move_to(_at(lab, chosen))
    finally:
        for connection in (primary, *replicas.values()):
            connection.quit()


class _OnMysql:
    async def close(self, primary: Connection) -> str:
        _, [row] = await primary.batch("SET GLOBAL super_read_only = 1", "SELECT @@gtid_executed AS gtids")
        return str(row["gtids"])

    async def stop(self, replica: Connection) -> str:
        _, [row] = await replica.batch("STOP REPLICA IO_THREAD", "SHOW REPLICA STATUS")
        return str(row["Retrieved_Gtid_Set"])

    async def drain(self, replica: Connection, gtids: str) -> None:
        await replica.query(f"SELECT WAIT_FOR_EXECUTED_GTID_SET('{gtids}')")

    async def follow(self, replica: Connection, host: str) -> None:
        await replica.batch(f"CHANGE REPLICATION SOURCE TO SOURCE_HOST = '{host}'", "START REPLICA IO_THREAD")


@dataclass(frozen=True)
class _OnMariadb:
    source_is_silent: bool

    async def close(self, primary: Connection) -> str:
        _, [row] = await primary.batch("SET GLOBAL read_only = 1", "SELECT @@gtid_binlog_pos AS gtids")
        return str(row["gtids"])

    async def stop(self, replica: Connection) -> str:
        # A plain STOP would spend 2 s on saying goodbye.
        if self.source_is_silent:
            [thread] = (row["Id"] for row in await replica.query("SHOW PROCESSLIST") if row["Command"] == "Slave_IO")
            await replica.query(f"KILL {thread}")
            await asyncio.sleep(0.02)
        _, [row] = await replica.batch("STOP SLAVE IO_THREAD", "SHOW SLAVE STATUS")
        return str(row["Gtid_IO_Pos"])

    async def drain(self, replica: Connection, gtids: str) -> None:
        await replica.query(f"SELECT MASTER_GTID_WAIT('{gtids}')")

    async def follow(self, replica: Connection, host: str) -> None:
        await replica.batch("STOP SLAVE", f"CHANGE MASTER TO MASTER_HOST = '{host}'", "START SLAVE")
