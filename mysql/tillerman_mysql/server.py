"""One database server, as the controller drives it.

It keeps three connections. One watches. One makes changes, and holds a named lock, so that a change
which timed out is known to be over before the next begins. One commits rows, because a commit that
waits for an acknowledgement cannot always be killed, and must not stand in the way of a change.
Whatever may run beside those opens a connection of its own.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from tillerman_core.database import Housekeeping, Upstream
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerError, ServerStatus
from tillerman_core.transactions import Extract
from tillerman_mysql import binlog, housekeeping, journal
from tillerman_mysql.connection import Connection, Login, quote
from tillerman_mysql.dialect import Dialect, making_sense, read_facts
from tillerman_mysql.mariadb import Mariadb
from tillerman_mysql.mysql import Mysql

Purpose = Literal["watch", "change", "commit"]

CHANGE_TIMEOUT = 10.0
COMMIT_TIMEOUT = 2.0


class Server:
    def __init__(self, cluster: str, login: Login, watch_timeout: float) -> None:
        self._cluster = cluster
        self._login = login
        self._watch_timeout = watch_timeout
        self._sessions: dict[Purpose, Dialect] = {}
        self._boot: int | None = None
        self._barriers = 0
        self._applier_obstacle = ""
        self._executed, self._executed_since = EMPTY, time.monotonic()
        self._purged, self._purged_at = EMPTY, 0.0

    async def status(self) -> ServerStatus:
        session = await self._session("watch")
        status, now = await session.status(), time.monotonic()
        moved = status.executed != self._executed
        if moved:
            self._executed, self._executed_since = status.executed, now
        quiet = now - self._executed_since >= self._watch_timeout
        # Listing the threads is costly on a busy server, and a busy one is not stalled.
        obstacle = await session.commit_obstacle() if quiet and not status.read_only else ""
        self._applier_obstacle = await session.applier_obstacle() if quiet and status.has_backlog else ""
        # Listing the binlogs waits for as long as a write to them does.
        due = now - self._purged_at >= self._watch_timeout and (moved or quiet) and not obstacle
        if due and status.flavor == "mariadb" and status.logs_updates:
            self._purged_at = now
            self._purged = (await session.binlog_starts(most=1))[0][1]
        return replace(self._completed(status), commits_wait_for=obstacle)

    def _completed(self, status: ServerStatus) -> ServerStatus:
        """Add what the watcher has found out at leisure."""
        if status.source and self._applier_obstacle:
            status = replace(status, source=replace(status.source, applier_state=self._applier_obstacle))
        return replace(status, purged=self._purged) if status.flavor == "mariadb" else status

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
        return self._completed(await session.status())

    async def wait_until_applied(self, gtids: GtidSet, seconds: float) -> ServerStatus:
        session = await self._session("change")
        if missing := gtids - await session.executed():
            await session.wait_until_applied(missing, seconds)
        return self._completed(await session.status())

    async def attach(
        self, upstream: Upstream, *, acknowledge: bool, start_applier: bool, history: GtidSet = EMPTY
    ) -> None:
        await (await self._session("change")).attach(upstream, acknowledge, start_applier, history)

    async def drop_relay_log(self) -> None:
        await (await self._session("change")).drop_relay_log()

    async def restart_receiver(self, *, acknowledge: bool) -> None:
        session = await self._session("change")
        await session.stop_receiver()
        await session.set_acknowledging(acknowledge)
        await session.connection.query("START REPLICA IO_THREAD")

    async def stop_acknowledging(self) -> None:
        session = await self._session("change")
        await session.stop_receiver()
        await session.set_acknowledging(False)

    async def lock_out(self, account: str) -> None:
        session = await self._session("change")
        await session.set_account_lock(account, locked=True)
        await session.close_connections_of(account)

    async def let_in(self, account: str) -> None:
        await (await self._session("change")).set_account_lock(account, locked=False)

    async def lead(self, acks: int, *, forget_source: bool) -> None:
        session = await self._session("change")
        status = await session.status()
        # With source-side semi-sync on, an applier would wait for an acknowledgement for ever.
        if status.source and (status.read_only or forget_source):
            await session.stop_replication()
        if forget_source:
            await session.connection.query("RESET REPLICA ALL")
        await session.set_acknowledging(False)
        if acks:
            if status.semi_sync.source_on and not status.semi_sync.source_lossless:
                # Only a fresh start ends a fall-back to asynchronous at once.
                await session.stop_waiting_for_acks()
            await session.wait_for_acks(acks)

    async def stop_waiting_for_acks(self) -> None:
        await (await self._session("change")).stop_waiting_for_acks()

    async def write_journal(self, cluster: str, epoch: int, primary: str) -> GtidSet:
        session = await self._session("commit")
        await session.allow_own_writes()
        await journal.write_journal(session.connection, cluster, epoch, primary, COMMIT_TIMEOUT)
        return await session.executed()

    async def write_barrier(self) -> GtidSet:
        session = await self._session("commit")
        self._barriers += 1
        await session.allow_own_writes()
        await journal.write_barrier(session.connection, self._barriers, COMMIT_TIMEOUT)
        return await session.executed()

    async def make_writable(self) -> None:
        await (await self._session("change")).make_writable()

    async def make_read_only(self) -> ServerStatus:
        session = await self._session("change")
        await session.make_read_only()
        return self._completed(await session.status())

    async def fence(self) -> None:
        await (await self._session("change")).fence()

    async def switchover_blockers(self, longer_than: float) -> list[str]:
        async with self._own_session(self._watch_timeout) as session:
            return await session.switchover_blockers(longer_than)

    async def commit_empty_transactions(self, gtids: GtidSet) -> None:
        async with self._own_session() as session:
            assert isinstance(session, Mysql)
            await session.commit_empty_transactions(gtids)

    async def replace_binlog_state(self, gtids: GtidSet, primary: GtidSet, *, detached: bool) -> None:
        session = await self._session("change")
        assert isinstance(session, Mariadb)
        await session.replace_binlog_state(gtids, primary, detached)

    async def read_transactions(
        self, gtids: GtidSet, known: GtidSet, heartbeat_table: str, save_to: Path | None = None
    ) -> Extract:
        async with self._own_session() as session:
            return await binlog.read(session, gtids, known, heartbeat_table, save_to)

    async def read_housekeeping(self, heartbeat_table: str, server_id: int) -> Housekeeping:
        async with self._own_session() as session:
            return await housekeeping.read(session.connection, heartbeat_table, server_id)

    async def write_housekeeping(self, heartbeat_table: str, server_id: int, rows: Housekeeping) -> None:
        session = await self._session("change")
        present = await housekeeping.read(session.connection, heartbeat_table, server_id)
        await session.run_unlogged(
            "BEGIN", *housekeeping.statements(heartbeat_table, server_id, present, rows), "COMMIT"
        )

    async def clone_from(self, donor: Upstream, seconds: float) -> None:
        async with self._own_session() as session:
            assert isinstance(session, Mysql)
            await _take_lock(session, "tillerman.clone")
            await session.clone_from(donor, seconds)

    async def clone_progress(self) -> str:
        async with self._own_session() as session:
            assert isinstance(session, Mysql)
            return await session.clone_progress()

    async def start_afresh(self) -> None:
        async with self._own_session() as session:
            await session.stop_replication()
            await session.connection.query("RESET REPLICA ALL")
            if isinstance(session, Mariadb):
                await session.connection.query("RESET MASTER")

    def close(self) -> None:
        for session in self._sessions.values():
            session.connection.quit()

    async def _session(self, purpose: Purpose) -> Dialect:
        session = self._sessions.get(purpose)
        # A host that lost power has closed no connection, so one from before a restart may look open.
        if session is None or session.connection.closed or session.facts.boot != self._boot:
            if session:
                session.connection.close()
            timeout = self._watch_timeout if purpose == "watch" else CHANGE_TIMEOUT
            session = await self._open(timeout, "tillerman.change" if purpose == "change" else None)
            self._sessions[purpose], self._boot = session, session.facts.boot
        return session

    @contextlib.asynccontextmanager
    async def _own_session(self, timeout: float = CHANGE_TIMEOUT) -> AsyncIterator[Dialect]:
        session = await self._open(timeout)
        try:
            with making_sense():
                yield session
        finally:
            session.connection.quit()

    async def _open(self, timeout: float, lock: str | None = None) -> Dialect:
        connection = await Connection.open(self._login, timeout, connect_timeout=self._watch_timeout)
        try:
            with making_sense():
                is_mariadb, facts = await read_facts(connection, self._cluster)
            session = Mariadb(connection, facts) if is_mariadb else Mysql(connection, facts)
            if lock:
                await _take_lock(session, lock)
        except BaseException:
            connection.close()
            raise
        return session


async def _take_lock(session: Dialect, name: str) -> None:
    holder = await session.connection.value(f"SELECT IS_USED_LOCK({quote(name)})")
    if holder:
        await session.kill(holder)
    if not await session.connection.value(f"SELECT GET_LOCK({quote(name)}, 5)"):
        raise ServerError("error", f"an earlier change, in connection {holder}, has not ended yet")
