"""One database server, as the controller drives it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import replace
from pathlib import Path

from tillerman_core.database import Housekeeping, LeaderLease, LoginResult, Relaxed, Upstream
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerError, ServerStatus, Source
from tillerman_core.rewind import RewindPlan, RowComparison
from tillerman_core.schedule import ScheduledEvent
from tillerman_core.schema_changes import OnlineSchemaChange
from tillerman_core.topology import Preparedness
from tillerman_core.transactions import Extract
from tillerman_mysql import (
    binlog,
    blockers,
    galera,
    housekeeping,
    journal,
    log_files,
    mariadb_commits,
    scheduler,
    schema_changes,
    syncing,
)
from tillerman_mysql.connection import Connection, Login
from tillerman_mysql.dialect import Dialect, making_sense
from tillerman_mysql.mariadb import Mariadb
from tillerman_mysql.mysql import Mysql
from tillerman_mysql.preparedness import Examination
from tillerman_mysql.replica_status import WRONG_PASSWORD
from tillerman_mysql.rewind import compare, gtid_state, limits, undo, waiting
from tillerman_mysql.rewind.plan import make_plan
from tillerman_mysql.sessions import Purpose, Sessions, take_lock
from tillerman_mysql.watch import Watch

COMMIT_TIMEOUT = 2.0
_READ_ONLY = 1290
_FIRST_CATCH_UP = 0.5


class Server:
    def __init__(
        self,
        cluster: str,
        login: Login,
        watch_timeout: float,
        leader_lease: LeaderLease | None = None,
        channel: str = "",
    ) -> None:
        self._login = login
        self._watch_timeout = watch_timeout
        self._sessions = Sessions(cluster, login, watch_timeout, leader_lease, channel)
        self._barriers = 0
        self._watch = Watch(watch_timeout)
        self._examination = Examination(self.try_login)

    async def status(self) -> ServerStatus:
        return await self._watch.look(await self._session("watch"))

    async def idle(self) -> None:
        session = self._sessions.watcher
        if session is None or session.connection.closed:
            await asyncio.Event().wait()
        else:
            await session.connection.until_closed()

    async def claim(self) -> None:
        await (await self._session("change")).connection.query("DO 0")
        await self._warm_up()

    async def _warm_up(self) -> None:
        """Open the commit connection before a promotion needs it. A failure is reported by the first write."""
        with contextlib.suppress(ServerError):
            await self._session("commit")

    async def stop_receiver(self, *, may_be_silent: bool = True) -> ServerStatus:
        session = await self._session("change")
        await session.stop_receiver(may_be_silent)
        return self._watch.completed(await session.status())

    async def wait_until_applied(self, gtids: GtidSet, seconds: float) -> ServerStatus:
        session = await self._session("change")
        # The wait ends at once if it has gone further since, and reading a large GTID set would take longer.
        if missing := gtids - self._watch.last_executed:
            await session.wait_until_applied(missing, seconds)
        return self._watch.completed(await session.status())

    async def attach(
        self,
        upstream: Upstream,
        *,
        acknowledge: bool,
        start_applier: bool,
        history: GtidSet = EMPTY,
        was_reset: bool = False,
    ) -> None:
        await (await self._session("change")).attach(upstream, acknowledge, start_applier, history, was_reset)
        await self._warm_up()

    async def drop_relay_log(self) -> None:
        await (await self._session("change")).drop_relay_log()

    async def start_applier(self) -> None:
        await (await self._session("change")).on_own_channel("START REPLICA SQL_THREAD")

    async def restart_receiver(self, *, acknowledge: bool, only_beside_applier: bool = False) -> None:
        session = await self._session("change")
        # This waits for a STOP REPLICA that is under way.
        await session.stop_receiver()
        if only_beside_applier and not ((source := (await session.status()).source) and source.applier_running):
            return
        await session.set_acknowledging(acknowledge)
        await session.on_own_channel("START REPLICA IO_THREAD")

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

    async def disarm_channel(self) -> None:
        session = await self._session("change")
        assert isinstance(session, Mysql)
        await session.disarm_channel()

    async def lead(self, acks: int, *, forget_source: bool) -> None:
        session = await self._session("change")
        if forget_source:
            await session.stop_replication("RESET REPLICA ALL")
        await session.set_acknowledging(False)
        if acks:
            await session.wait_for_acks(acks)

    async def obstacle_to_leading(self, *, beside_changes: bool) -> str:
        if beside_changes:
            async with self._sessions.of_its_own() as session:
                return await session.obstacle_to_leading()
        return await (await self._session("change")).obstacle_to_leading()

    async def try_login(self, upstream: Upstream) -> LoginResult:
        try:
            login = replace(self._login, user=upstream.user, password=upstream.password)
            (await Connection.open(login, self._watch_timeout)).quit()
        except ServerError as error:
            if not error.answered:
                raise
            if error.number != WRONG_PASSWORD:
                return "unknown"
            async with self._sessions.of_its_own(self._watch_timeout) as session:
                return "refused" if await session.hosts_of(upstream.user) == ["%"] else "unknown"
        return "accepted"

    async def preparedness(self, followers: Collection[Upstream], heartbeat_table: str) -> Preparedness:
        async with self._sessions.of_its_own(self._watch_timeout) as session:
            return await self._examination.run(session, followers, heartbeat_table)

    async def release_received(self, received: GtidSet) -> None:
        await mariadb_commits.release_received(await self._session("change"), received)

    async def catch_up_with_galera(self, seconds: float) -> ServerStatus:
        try:
            await galera.catch_up((session := await self._session("change")).connection, min(seconds, _FIRST_CATCH_UP))
        except ServerError:
            # A causal read that is sent just as the view changes may hang, where the next is answered at once.
            await galera.catch_up((session := await self._session("change")).connection, seconds)
        return self._watch.completed(await session.status())

    async def stop_waiting_for_acks(self) -> None:
        await (await self._session("change")).stop_waiting_for_acks()

    async def write_journal(self, cluster: str, epoch: int, primary: str) -> GtidSet:
        session = await self._session("commit")
        await session.allow_own_writes()
        await journal.write_journal(
            session.connection, cluster, epoch, primary, COMMIT_TIMEOUT, session.facts.is_galera
        )
        return await session.executed()

    async def write_barrier(self) -> GtidSet:
        session = await self._session("commit")
        await session.allow_own_writes()
        return await self._write_row(session, journal.write_barrier)

    async def write_probe(self) -> None:
        try:
            await self._write_row(await self._session("commit"), journal.write_probe)
        except ServerError as error:
            if error.number != _READ_ONLY:
                raise

    async def _write_row(self, session: Dialect, write: Callable[[Connection, int, float], Awaitable[None]]) -> GtidSet:
        self._barriers += 1
        before = await session.executed()
        await write(session.connection, self._barriers, COMMIT_TIMEOUT)
        after = await session.executed()
        if after == before and await session.is_binlog_closed():
            self._watch.binlog_closed_in = session.facts.boot
        return after

    async def make_writable(self, boot: int) -> None:
        session = await self._changing_since(boot)
        if self._watch.sessions_begin_read_only:
            await session.connection.query("SET GLOBAL TRANSACTION READ WRITE")
            # The sessions that the proxies keep in their pools would stay read-only.
            await session.close_clients()
        await session.make_writable()

    async def _changing_since(self, boot: int) -> Dialect:
        session = await self._session("change")
        if session.facts.boot != boot:
            raise ServerError("closed", "it has restarted since it was last seen")
        return session

    async def make_read_only(self) -> ServerStatus:
        session = await self._session("change")
        await session.make_read_only()
        status = await session.status()
        # The watcher may not have noticed a closed binlog yet. Only MariaDB runs on without one; MySQL shuts down.
        if session.is_mariadb and status.has_binlog and not await session.connection.query("SHOW MASTER STATUS"):
            self._watch.binlog_closed_in = status.boot
        return self._watch.completed(status)

    async def has_closed_its_binlog(self) -> bool:
        # Only MariaDB runs on without one.
        if (watcher := self._sessions.watcher) and not watcher.is_mariadb:
            return False
        try:
            async with self._sessions.of_its_own(self._watch_timeout) as session:
                if await session.is_binlog_closed():
                    self._watch.binlog_closed_in = session.facts.boot
                    return True
        except ServerError:
            pass  # The question waits while the next binlog is being created, and a closed binlog has no next one.
        return False

    async def fence(self) -> None:
        await (await self._session("change")).fence(self._sessions.of_its_own)

    async def close_clients(self) -> ServerStatus:
        session = await self._session("change")
        leaving = {client.id for client in await session.others_clients()}
        await session.close_clients()
        await session.until_gone(leaving)
        return self._watch.completed(await session.status())

    async def switch_events(self, events: Collection[ScheduledEvent], *, on: bool) -> None:
        try:
            with making_sense():
                await (scheduler.enable if on else scheduler.disable)(await self._session("change"), events)
        finally:
            self._watch.forget_schedule()

    async def read_schedule_afresh(self) -> ServerStatus:
        session = await self._session("change")
        await self._watch.read_schedule(session)
        return self._watch.completed(await session.status())

    async def switchover_blockers(self, longer_than: float) -> list[str]:
        async with self._sessions.of_its_own(self._watch_timeout) as session:
            return await blockers.before_the_hold(session, longer_than)

    async def online_schema_changes(self) -> list[OnlineSchemaChange]:
        async with self._sessions.of_its_own() as session:
            return await schema_changes.find(session)

    async def certificates(self) -> list[str]:
        async with self._sessions.of_its_own() as session:
            return await session.connection.certificates()

    async def rotate_binlog(self) -> None:
        await (await self._session("change")).connection.query("FLUSH LOCAL BINARY LOGS")

    async def rotate_large_logs(self, source: Source, limit: int) -> bool:
        async with self._sessions.of_its_own() as session:
            return await log_files.rotate_large_ones(session, source, limit)

    async def syncing_to_restore(self) -> Relaxed:
        session = await self._session("change")
        return Relaxed(session.facts.boot, await syncing.to_restore(session))

    async def relax_syncing(self, relaxed: Relaxed) -> None:
        await syncing.relax(await self._changing_since(relaxed.boot), relaxed.variables)

    async def restore_syncing(self, relaxed: Relaxed) -> ServerStatus:
        await syncing.restore(session := await self._changing_since(relaxed.boot), relaxed.variables)
        return self._watch.completed(await session.status())

    async def open_transactions(self) -> list[str]:
        return await blockers.open_transactions(await self._session("change"))

    async def commit_empty_transactions(self, gtids: GtidSet) -> None:
        async with self._sessions.of_its_own() as session:
            assert isinstance(session, Mysql)
            await session.commit_empty_transactions(gtids)

    async def replace_binlog_state(
        self, gtids: GtidSet, primary: GtidSet, *, detached: bool, was_reset: bool = False
    ) -> None:
        session = await self._session("change")
        assert isinstance(session, Mariadb)
        await session.replace_binlog_state(gtids, primary, detached, was_reset)

    async def read_transactions(
        self, gtids: GtidSet, known: GtidSet, heartbeat_table: str, save_to: Path | None = None
    ) -> Extract:
        async with self._sessions.of_its_own() as session:
            return await binlog.read(session, gtids, known, heartbeat_table, save_to)

    async def first_overtaken_write(self, status: ServerStatus, known: GtidSet, heartbeat_table: str) -> str | None:
        async with self._sessions.of_its_own() as session:
            return await binlog.first_overtaken_write(session, status, known, heartbeat_table)

    async def read_housekeeping(self, heartbeat_table: str, server_id: int) -> Housekeeping:
        async with self._sessions.of_its_own() as session:
            return await housekeeping.read(session.connection, heartbeat_table, server_id)

    async def write_housekeeping(self, heartbeat_table: str, server_id: int, rows: Housekeeping) -> None:
        session = await self._session("change")
        present = await housekeeping.read(session.connection, heartbeat_table, server_id)
        await session.run_unlogged(
            "BEGIN", *housekeeping.statements(heartbeat_table, server_id, present, rows), "COMMIT"
        )

    async def restore_beat(self, heartbeat_table: str, server_id: int, rows: Housekeeping) -> None:
        session = await self._session("change")
        present = await housekeeping.read(session.connection, heartbeat_table, server_id)
        if present.heartbeat or not rows.heartbeat:
            raise ServerError("error", f"its applier misses a row of {heartbeat_table} that is not the primary's")
        wanted = replace(present, heartbeat=rows.heartbeat)
        await session.run_unlogged(*housekeeping.statements(heartbeat_table, server_id, present, wanted))
        await session.on_own_channel("START REPLICA SQL_THREAD")

    async def plan_rewind(self, gtids: GtidSet, known: GtidSet, heartbeat_table: str) -> RewindPlan:
        async with self._rewind_step() as session:
            return await make_plan(session, self._patient_session, gtids, known, heartbeat_table)

    async def sign_of_an_answer(self, plan: RewindPlan) -> str:
        async with self._rewind_step():
            return await waiting.sign_of_an_answer(self._patient_session, plan)

    async def undo_transactions(self, plan: RewindPlan) -> None:
        async with self._rewind_step(changes_the_server=True) as session:
            await undo.run(session, self._patient_session, plan)

    async def rewind_gtid_state(self, plan: RewindPlan) -> None:
        async with self._rewind_step(changes_the_server=True) as session:
            await gtid_state.set_back(session, plan)

    async def compare_rewound_rows(self, plan: RewindPlan, primary: "Server") -> RowComparison:
        async with self._rewind_step() as session, primary._sessions.of_its_own() as on_primary:
            return await compare.with_primary(session, on_primary, plan)

    async def forget_rewind(self) -> None:
        async with self._rewind_step(changes_the_server=True) as session:
            await undo.forget(session)

    async def clone_from(self, donor: Upstream, seconds: float, rate: int) -> None:
        async with self._sessions.of_its_own() as session:
            assert isinstance(session, Mysql)
            await take_lock(session, "tillerman.clone")
            await session.clone_from(donor, seconds, rate)

    async def clone_progress(self) -> str:
        async with self._sessions.of_its_own() as session:
            assert isinstance(session, Mysql)
            return await session.clone_progress()

    async def start_afresh(self) -> None:
        async with self._sessions.of_its_own() as session:
            # The clone of a replica boots with that replica's channel running.
            await session.stop_receiver()
            await session.stop_replication("RESET REPLICA ALL")
            # A server with another channel is never rebuilt, so any other channel here was cloned from the donor.
            last = ["RESET MASTER"] if isinstance(session, Mariadb) else ["STOP REPLICA", "RESET REPLICA ALL"]
            await session.connection.batch(*last)

    def close(self) -> None:
        self._sessions.close()

    async def _session(self, purpose: Purpose) -> Dialect:
        if purpose == "change":
            self._watch.changed_at = time.monotonic()
        return await self._sessions.kept_for(purpose)

    def _patient_session(self) -> contextlib.AbstractAsyncContextManager[Dialect]:
        return self._sessions.of_its_own(limits.STATEMENT_SECONDS)

    @contextlib.asynccontextmanager
    async def _rewind_step(self, *, changes_the_server: bool = False) -> AsyncIterator[Dialect]:
        try:
            async with asyncio.timeout(limits.STEP_SECONDS), self._patient_session() as session:
                if changes_the_server:
                    # An attempt that was given up may still be running on the server.
                    await take_lock(session, "tillerman.rewind")
                yield session
        except TimeoutError:
            raise ServerError("error", f"a step of the rewind did not end within {limits.STEP_SECONDS} s") from None
