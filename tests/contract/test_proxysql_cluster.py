"""A take-over while ProxySQL Cluster is copying from a peer."""

import asyncio
from contextlib import closing, suppress

import pytest

from tests.contract import proxies
from tillerman_core.errors import ProxyError
from tillerman_mysql.connection import Login
from tillerman_proxysql import handover
from tillerman_proxysql.admin import Admin
from tillerman_proxysql.setup import SERVER_SYNC_VARIABLE

# More than a login over TLS takes, and fewer than a copy of the servers.
PACKETS_BEFORE_THE_STALL = 8


class StallingPeer:
    """A relay. The first connection compares checksums; each later one is a copy, which stalls until `released`."""

    def __init__(self, peer):
        self.peer, self.connections = peer, 0
        self.stalled, self.released = asyncio.Event(), asyncio.Event()

    async def relay(self, reader, writer):
        self.connections += 1
        is_copy = self.connections > 1
        peer_reader, peer_writer = await asyncio.open_connection(self.peer.host, self.peer.port)
        await asyncio.gather(self._carry(reader, peer_writer, is_copy), self._carry(peer_reader, writer, False))

    async def _carry(self, reader, writer, stalls):
        packets = 0
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(65536):
                packets += 1
                if stalls and packets > PACKETS_BEFORE_THE_STALL:
                    self.stalled.set()
                    await self.released.wait()
                writer.write(data)


async def pairs(program):
    return len(await program.by_hand("SELECT 1 FROM runtime_mysql_replication_hostgroups"))


@pytest.fixture
async def copying(tmp_path):
    """A ProxySQL in the middle of copying a row of mysql_replication_hostgroups, and the relay that holds it there."""
    (tmp_path / "peer").mkdir()
    async with (
        proxies.started(proxies.Proxysql, tmp_path) as (program, *_),
        proxies.started(proxies.Proxysql, tmp_path / "peer") as (peer, *_),
    ):
        stalling = StallingPeer(peer.admin)
        with closing(await asyncio.start_server(stalling.relay, "127.0.0.1", 0)) as server:
            await peer.by_hand("SET admin-admin_credentials = 'agent:sync'", "LOAD ADMIN VARIABLES TO RUNTIME")
            peer.login = Login(peer.admin, "agent", "sync")
            only_servers = ("admin_variables", "mysql_variables", "mysql_users", "proxysql_servers")
            await program.by_hand(
                *(f"SET admin-cluster_{table}_diffs_before_sync = 0" for table in only_servers),
                "SET admin-cluster_username = 'agent'",
                "SET admin-cluster_password = 'sync'",
                "SET admin-cluster_check_interval_ms = 50",
                "LOAD ADMIN VARIABLES TO RUNTIME",
            )
            # The later LOAD wins, and ProxySQL counts whole seconds.
            await asyncio.sleep(1.1)
            await peer.edit(
                "INSERT INTO mysql_replication_hostgroups (writer_hostgroup, reader_hostgroup) VALUES (10, 20)"
            )
            _, port = server.sockets[0].getsockname()
            await program.by_hand(
                f"INSERT INTO proxysql_servers (hostname, port) VALUES ('127.0.0.1', {port})",
                "LOAD PROXYSQL SERVERS TO RUNTIME",
            )
            await asyncio.wait_for(stalling.stalled.wait(), 30)
            yield program, stalling
            stalling.released.set()


async def test_take_over_waits_for_a_copy_that_outlives_the_variable(copying):
    program, stalling = copying
    with closing(Admin(program.settings)) as admin:
        await admin.set_variable(SERVER_SYNC_VARIABLE, "0")
        with pytest.raises(ProxyError, match="copying from a peer that has stalled"):
            await handover.stop_copying_servers(admin)
        assert await pairs(program) == 0

        stalling.released.set()
        assert not await handover.stop_copying_servers(admin)
        assert await pairs(program) == 1
        await handover.take_over(admin, [10, 20])
        assert await pairs(program) == 0
