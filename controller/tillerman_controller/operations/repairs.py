"""Runs repairs in the background, one at a time on each server."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import assert_never

import structlog

from tillerman_controller.model import changes
from tillerman_controller.model.changes import AnyChange, CommitRow
from tillerman_controller.model.snapshot import Barrier
from tillerman_controller.observe.servers import Observer
from tillerman_core.database import Database, LoginResult
from tillerman_core.gtid import EMPTY
from tillerman_core.observation import LOCK_WAIT_TIMEOUT, ServerError, ServerStatus
from tillerman_core.settings.controller import ClusterSettings
from tillerman_service.tasks import BackgroundJobs, now

log = structlog.get_logger()

# Rows are committed in a job of their own, so that a waiting commit cannot block `Degrade` on the same server.
_ROW_JOB = ""


class Repairs:
    def __init__(
        self,
        cluster: str,
        settings: Callable[[], ClusterSettings],
        databases: Mapping[str, Database],
        observer: Observer,
        on_change: Callable[[], None],
    ) -> None:
        self._cluster = cluster
        self._settings_now = settings
        self._databases = databases
        self._observer = observer
        self._on_change = on_change
        # A change ends with a poll of its server, which wakes the loop. A pass before that could decide nothing.
        self._jobs = BackgroundJobs(on_end=lambda: None)
        self._changed_at: dict[str, float] = {}
        self._last_change: dict[str, tuple[AnyChange, float]] = {}
        self.barrier: Barrier | None = None
        self.locked: dict[tuple[int, str, str], bool] = {}
        self._change_errors: dict[str, str] = {}
        self._row_errors: dict[str, str] = {}
        self.events_started = False
        self.event_failures: dict[str, tuple[float, str]] = {}
        self.passwords_given: dict[str, str] = {}
        self.logins: dict[str, tuple[float, LoginResult]] = {}
        self.applier_started_at: dict[str, float] = {}
        self.syncing_restored: set[str] = set()

    @property
    def _settings(self) -> ClusterSettings:
        return self._settings_now()

    @property
    def errors(self) -> dict[str, str]:
        return self._row_errors | self._change_errors

    def changing(self) -> frozenset[str]:
        tracks = self._observer.tracks
        stale = {name for name, at in self._changed_at.items() if (tracks[name].asked_at or 0.0) < at}
        return frozenset(stale | self._jobs.busy() - {_ROW_JOB})

    def claim_all(self, but_for: Collection[str] = ()) -> None:
        """Treat each server as changing until every earlier change to it is known to have ended."""
        for name in self._databases:
            if name not in but_for:
                self._jobs.start(name, self._claim(name))

    def forget(self, name: str) -> None:
        self._jobs.cancel(name)
        for known in (
            self._changed_at,
            self._last_change,
            self._change_errors,
            self.event_failures,
            self.passwords_given,
            self.logins,
            self.applier_started_at,
        ):
            known.pop(name, None)

    def forget_lifted_locks(self, stored: Mapping[str, Mapping[str, str]]) -> None:
        """Forget the locks that are no longer stored, so that an old unlock is not taken for that of a later lock."""
        self.locked = {key: is_so for key, is_so in self.locked.items() if key[2] in stored.get(key[1], {})}

    def start(self, changes: list[AnyChange], row: CommitRow | None) -> None:
        for name in self._change_errors.keys() - {change.server for change in changes} - self.changing():
            del self._change_errors[name]
        for change in changes:
            if change.server in self._databases:
                self._jobs.start(change.server, self._make(change))
        self._row_errors = {name: error for name, error in self._row_errors.items() if row and name == row.server}
        # The journal row may have been committed since the decision to write it was made.
        is_written = (
            row and row.is_journal and self.barrier and self.barrier.is_journal and self.barrier.epoch == row.epoch
        )
        if row and not is_written:
            self._jobs.start(_ROW_JOB, self._commit(row))

    async def stop(self) -> None:
        await self._jobs.stop()
        # An operation follows, which may disable the events or relax a server again.
        self.events_started, self.event_failures, self.syncing_restored = False, {}, set()

    async def _claim(self, name: str) -> None:
        while True:
            try:
                if self._observer.tracks[name].failure is None:
                    await self._databases[name].claim()
                    break
            except ServerError as error:
                if error.kind == "error" and not error.rejects_queries:
                    self._change_errors[name] = str(error)
            await asyncio.sleep(self._settings.poll_interval)
        self._changed_at[name] = now()
        self._observer.look_again(name)

    async def _make(self, change: AnyChange) -> None:
        name = change.server
        last, at = self._last_change.get(name, (None, 0.0))
        if change == last and now() - at < self._settings.failure_timeout:
            # The same change was just made and is needed again. Wait, and let the next pass decide.
            await asyncio.sleep(self._settings.poll_interval)
            self._on_change()
            return
        log.info("repair", cluster=self._cluster, change=change)
        try:
            await self._send(change, self._databases[name])
            self._change_errors.pop(name, None)
            self._changed_at[name] = now()
        except ServerError as error:
            log.warning("a repair failed", cluster=self._cluster, change=change, error=error)
            if error.answered:
                self._change_errors[name] = str(error)
            await self._claim(name)
        self._last_change[name] = (change, now())
        self._observer.look_again(name)
        self._observer.look_often(self._settings.poll_interval)

    async def _send(self, change: AnyChange, database: Database) -> None:
        match change:
            case changes.Attach():
                upstream = replace(self._settings.upstream(change.server, change.source), tls=change.tls)
                # The source may be an intermediate replica that has never answered.
                last = self._observer.tracks[change.source].last
                history = last.status.executed if last else EMPTY
                await database.attach(
                    upstream,
                    acknowledge=change.acknowledge,
                    start_applier=change.start_applier,
                    history=history,
                    was_reset=change.was_reset,
                )
                self.passwords_given[change.server] = self._settings.password_fingerprint(change.server)
            case changes.TryLogin():
                upstream = self._settings.upstream(change.server, change.primary)
                self.logins[change.server] = (now(), await self._databases[change.primary].try_login(upstream))
            case changes.SwitchEvents():
                await self._switch_events(change, database)
            case changes.ReleaseReceived():
                await database.release_received(change.received)
            case changes.RestartReceiver():
                await database.restart_receiver(
                    acknowledge=change.acknowledge, only_beside_applier=change.only_beside_applier
                )
            case changes.StartApplier():
                self.applier_started_at[change.server] = now()
                await database.start_applier()
            case changes.StopAcknowledging():
                await database.stop_acknowledging()
            case changes.Lead():
                if change.disarm_channel:
                    await database.disarm_channel()
                await database.lead(change.acks, forget_source=change.forget_source)
            case changes.Degrade():
                await database.stop_waiting_for_acks()
            case changes.MakeWritable():
                await database.make_writable(change.boot)
            case changes.MakeReadOnly():
                await database.make_read_only()
            case changes.Fence():
                await database.fence()
            case changes.DropRelayLog():
                await database.drop_relay_log()
            case changes.SetLock():
                await self._set_lock(change, database)
            case changes.Heal():
                await self._heal(change, database)
            case changes.ClearErrant():
                await self._repair_gtids(change, database)
            case changes.RestoreBeat():
                table, server_id = self._settings.heartbeat_table, self._last_status(change.primary).server_id
                rows = await self._databases[change.primary].read_housekeeping(table, server_id)
                await database.restore_beat(table, server_id, rows)
            case changes.RestoreSyncing():
                await database.restore_syncing(change.relaxed)
                self.syncing_restored.add(change.server)
            case _:
                assert_never(change)

    def _last_status(self, name: str) -> ServerStatus:
        last = self._observer.tracks[name].last
        assert last is not None
        return last.status

    async def _switch_events(self, change: changes.SwitchEvents, database: Database) -> None:
        """Enable or disable events. An error such as a missing privilege is noted apart, and blocks no other repair."""
        try:
            await database.switch_events(change.events, on=change.on)
        except ServerError as error:
            if not error.answered:
                raise
            self.event_failures[change.server] = (now(), str(error))
        else:
            self.event_failures.pop(change.server, None)
            self.events_started |= change.on

    async def _set_lock(self, change: changes.SetLock, database: Database) -> None:
        key = (change.epoch, change.server, change.replica)
        self.locked = {
            other: is_so for other, is_so in self.locked.items() if other != key and other[0] == change.epoch
        }
        await (database.lock_out if change.locked else database.let_in)(change.account)
        self.locked[key] = change.locked

    async def _heal(self, change: changes.Heal, database: Database) -> None:
        """Fix the rows and then the GTIDs, because after the GTID repair nothing would show that the rows are wrong."""
        primary, table = self._databases[change.primary], self._settings.heartbeat_table
        server_id = self._last_status(change.server).server_id
        await database.write_housekeeping(table, server_id, await primary.read_housekeeping(table, server_id))
        await self._repair_gtids(change, database)

    async def _repair_gtids(self, change: changes.Heal | changes.ClearErrant, database: Database) -> None:
        if change.gtids.flavor == "mysql":
            await self._databases[change.primary].commit_empty_transactions(change.gtids)
        else:
            heal = change if isinstance(change, changes.Heal) else None
            await database.replace_binlog_state(
                change.gtids,
                self._last_status(change.primary).executed,
                detached=bool(heal),
                was_reset=bool(heal and heal.was_reset),
            )
        await self._observer.refresh([change.server])
        await self._observer.refresh([change.primary])

    async def _commit(self, row: CommitRow) -> None:
        await self._write_row(row)
        self._on_change()

    async def _write_row(self, row: CommitRow) -> None:
        database = self._databases[row.server]
        try:
            if row.is_probe:
                await database.write_probe()
                # Poll now, so that the next pass sees this probe and does not send another.
                await self._observer.refresh([row.server])
                await asyncio.sleep(self._settings.poll_interval)
                return
            if row.is_journal:
                position = await database.write_journal(self._cluster, row.epoch, row.server)
            else:
                position = await database.write_barrier()
        except ServerError as error:
            # A lock wait is expected while an earlier try still holds the row and waits for its acknowledgement.
            if error.answered and error.number != LOCK_WAIT_TIMEOUT and not error.rejects_queries:
                fix = "; grant the account all privileges on tillerman.*" if error.kind == "denied" else ""
                self._row_errors = {row.server: f"{error}{fix}"}
            await asyncio.sleep(self._settings.poll_interval)
            return
        self._row_errors = {}
        self.barrier = Barrier(row.round, row.epoch, now(), position, row.is_journal)
        self._observer.look_often(self._settings.poll_interval)
