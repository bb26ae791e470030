"""One database server, as the controller drives it.

It has three connections. One watches. One makes changes, and holds a named lock, so that a change
which timed out is known to be over before the next begins. One commits rows, because a commit that
waits for an acknowledgement cannot always be killed, and must not stand in the way of a change.
"""

import asyncio
from typing import Literal

from tillerman_core.database import Upstream
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerError, ServerStatus
from tillerman_mysql import journal
from tillerman_mysql.connection import Connection, Login
from tillerman_mysql.dialect import Dialect, read_facts
from tillerman_mysql.mariadb import Mariadb
from tillerman_mysql.mysql import Mysql

Purpose = Literal["watch", "change", "commit"]

CHANGE_TIMEOUT = 10.0
COMMIT_TIMEOUT = 2.0
_CHANGE_LOCK = "'tillerman.change'"


class Server:
    def __init__(self, cluster: str, login: Login, watch_timeout: float) -> None:
        self._cluster = cluster
        self._login = login
        self._watch_timeout = watch_timeout
        self._sessions: dict[Purpose, Dialect] = {}
        self._boot: int | None = None
        self._barriers = 0

    async def status(self) -> ServerStatus:
        return await (await self._session("watch")).status()

    async def idle(self) -> None:
        session = self._sessions.get("watch")
        if session is None or session.connection.closed:
            await asyncio.Event().wait()
        else:
            await session.connection.until_closed()

    async def claim(self) -> None:
        await (await self._session("change")).connection.query("DO 0")

    async def stop_receiver(self) -> ServerStatus:
        session = await self._session("change")
        await session.stop_receiver()
        return await session.status()

    async def wait_until_applied(self, gtids: GtidSet, seconds: float) -> ServerStatus:
        session = await self._session("change")
        if missing := gtids - await session.executed():
            await session.wait_until_applied(missing, seconds)
        return await session.status()

    async def attach(self, upstream: Upstream, *, acknowledge: bool, start_applier: bool) -> None:
        await (await self._session("change")).attach(upstream, acknowledge, start_applier)

    async def restart_receiver(self, *, acknowledge: bool) -> None:
        session = await self._session("change")
        await session.stop_receiver()
        await session.set_acknowledging(acknowledge)
        await session.connection.query("START REPLICA IO_THREAD")

    async def stop_acknowledging(self) -> None:
        await (await self._session("change")).set_acknowledging(False)

    async def lead(self, acks: int) -> None:
        session = await self._session("change")
        status = await session.status()
        # With source-side semi-sync on, an applier would wait for an acknowledgement for ever.
        if status.read_only and status.source:
            await session.stop_replication()
        await session.set_acknowledging(False)
        if acks:
            if status.semi_sync.source_on and not status.semi_sync.source_lossless:
                # Only a fresh start ends a fall-back to asynchronous at once.
                await session.stop_waiting_for_acks()
            await session.wait_for_acks(acks)

    async def stop_waiting_for_acks(self) -> None:
        await (await self._session("change")).stop_waiting_for_acks()

    async def forget_source(self) -> None:
        session = await self._session("change")
        await session.stop_replication()
        await session.connection.query("RESET REPLICA ALL")

    async def write_journal(self, cluster: str, epoch: int, primary: str) -> GtidSet:
        session = await self._session("commit")
        await session.allow_own_writes()
        await journal.write_journal(session.connection, cluster, epoch, primary, COMMIT_TIMEOUT)
        return await session.executed()

    async def write_barrier(self, cluster: str) -> GtidSet:
        session = await self._session("commit")
        self._barriers += 1
        await journal.write_barrier(session.connection, cluster, self._barriers, COMMIT_TIMEOUT)
        return await session.executed()

    async def make_writable(self) -> None:
        await (await self._session("change")).make_writable()

    async def make_read_only(self) -> ServerStatus:
        session = await self._session("change")
        await session.make_read_only()
        return await session.status()

    async def fence(self) -> None:
        await (await self._session("change")).fence()

    async def switchover_blockers(self, longer_than: float) -> list[str]:
        # A connection of its own, since a repair may be using the others.
        session = await self._open("watch")
        try:
            return await session.switchover_blockers(longer_than)
        finally:
            session.connection.quit()

    async def commit_empty_transactions(self, gtids: GtidSet) -> None:
        session = await self._session("commit")
        assert isinstance(session, Mysql)
        await session.commit_empty_transactions(gtids)

    async def replace_binlog_state(self, gtids: GtidSet, primary: GtidSet, *, detached: bool) -> None:
        session = await self._session("change")
        assert isinstance(session, Mariadb)
        await session.replace_binlog_state(gtids, primary, detached)

    def close(self) -> None:
        for session in self._sessions.values():
            session.connection.quit()

    async def _session(self, purpose: Purpose) -> Dialect:
        session = self._sessions.get(purpose)
        # A host that lost power has closed no connection, so one from before a restart may look open.
        if session is None or session.connection.closed or session.facts.boot != self._boot:
            if session:
                session.connection.close()
            session = self._sessions[purpose] = await self._open(purpose)
            self._boot = session.facts.boot
        return session

    async def _open(self, purpose: Purpose) -> Dialect:
        timeout = self._watch_timeout if purpose == "watch" else CHANGE_TIMEOUT
        connection = await Connection.open(self._login, timeout, connect_timeout=self._watch_timeout)
        try:
            is_mariadb, facts = await read_facts(connection, self._cluster)
            session = Mariadb(connection, facts) if is_mariadb else Mysql(connection, facts)
            if purpose == "change":
                await _take_change_lock(session)
        except BaseException:
            connection.close()
            raise
        return session


async def _take_change_lock(session: Dialect) -> None:
    holder = await session.connection.value(f"SELECT IS_USED_LOCK({_CHANGE_LOCK})")
    if holder:
        await session.kill(holder)
    if not await session.connection.value(f"SELECT GET_LOCK({_CHANGE_LOCK}, 5)"):
        raise ServerError("error", f"an earlier change, in connection {holder}, has not ended yet")
