"""Runs repairs in the background, one at a time on each server."""

import asyncio
from collections.abc import Callable, Mapping
from typing import assert_never

import structlog

from tillerman_controller.decide import actions
from tillerman_controller.decide.actions import AnyChange, CommitRow
from tillerman_controller.decide.snapshot import Barrier
from tillerman_controller.observe.servers import Observer
from tillerman_core.database import Database
from tillerman_core.observation import ServerError
from tillerman_core.settings.controller import ClusterSettings
from tillerman_service.tasks import Job, now

log = structlog.get_logger()

# Rows have a lane of their own: a commit that waits must not stand in the way of `degrade`.
_ROW_LANE = ""


class Repairs:
    def __init__(
        self,
        cluster: str,
        settings: ClusterSettings,
        databases: Mapping[str, Database],
        observer: Observer,
        on_change: Callable[[], None],
    ) -> None:
        self._cluster = cluster
        self._settings = settings
        self._databases = databases
        self._observer = observer
        self._on_change = on_change
        self._lanes: dict[str, asyncio.Task[None]] = {}
        self._changed_at: dict[str, float] = {}
        self._last_change: dict[str, tuple[AnyChange, float]] = {}
        self.barrier: Barrier | None = None
        self.errors: dict[str, str] = {}

    def changing(self) -> frozenset[str]:
        self._reap()
        tracks = self._observer.tracks
        stale = {name for name, at in self._changed_at.items() if (tracks[name].asked_at or 0.0) < at}
        return frozenset(stale | self._lanes.keys() - {_ROW_LANE})

    def claim_all(self) -> None:
        """No server counts as settled until every earlier change to it is known to be over."""
        for name in self._databases:
            self._start(name, self._claim(name))

    def start(self, changes: list[AnyChange], row: CommitRow | None) -> None:
        for name in self.errors.keys() - {change.server for change in changes} - self.changing():
            del self.errors[name]
        for change in changes:
            self._start(change.server, self._make(change))
        if row:
            self._start(_ROW_LANE, self._commit(row))

    async def stop(self) -> None:
        self._reap()
        for task in self._lanes.values():
            task.cancel()
        await asyncio.gather(*self._lanes.values(), return_exceptions=True)
        self._lanes.clear()

    def _start(self, lane: str, job: Job) -> None:
        self._reap()
        if lane in self._lanes:
            job.close()
        else:
            self._lanes[lane] = asyncio.create_task(job)
            self._lanes[lane].add_done_callback(lambda _: self._on_change())

    def _reap(self) -> None:
        for lane in [lane for lane, task in self._lanes.items() if task.done()]:
            self._lanes.pop(lane).result()

    async def _claim(self, name: str) -> None:
        while True:
            try:
                if self._observer.tracks[name].failure is None:
                    await self._databases[name].claim()
                    break
            except ServerError as error:
                if error.kind == "error":
                    self.errors[name] = str(error)
            await asyncio.sleep(self._settings.poll_interval)
        self._changed_at[name] = now()
        self._observer.look_again(name)

    async def _make(self, change: AnyChange) -> None:
        name = change.server
        last, at = self._last_change.get(name, (None, 0.0))
        if change == last and now() - at < self._settings.failure_timeout:
            # It did not hold. Wait, and decide afresh.
            await asyncio.sleep(self._settings.poll_interval)
            return
        log.info("repair", cluster=self._cluster, change=change)
        try:
            await self._send(change, self._databases[name])
            self.errors.pop(name, None)
            self._changed_at[name] = now()
        except ServerError as error:
            log.warning("a repair failed", cluster=self._cluster, change=change, error=error)
            if error.answered:
                self.errors[name] = str(error)
            await self._claim(name)
        self._last_change[name] = (change, now())
        self._observer.hurry(self._settings.poll_interval)

    async def _send(self, change: AnyChange, database: Database) -> None:
        match change:
            case actions.Attach():
                upstream = self._settings.upstream(change.server, change.source)
                await database.attach(upstream, acknowledge=change.acknowledge, start_applier=change.start_applier)
            case actions.RestartReceiver():
                await database.restart_receiver(acknowledge=change.acknowledge)
            case actions.StopAcknowledging():
                await database.stop_acknowledging()
            case actions.Lead():
                await database.lead(change.acks)
            case actions.Degrade():
                await database.stop_waiting_for_acks()
            case actions.MakeWritable():
                await database.make_writable()
            case actions.MakeReadOnly():
                await database.make_read_only()
            case actions.Fence():
                await database.fence()
            case actions.ForgetSource():
                await database.forget_source()
            case _:
                assert_never(change)

    async def _commit(self, row: CommitRow) -> None:
        database = self._databases[row.server]
        try:
            if row.is_journal:
                position = await database.write_journal(self._cluster, row.epoch, row.server)
            else:
                position = await database.write_barrier(self._cluster)
        except ServerError as error:
            if error.kind == "denied":
                self.errors[row.server] = f"{error}; grant the account all privileges on tillerman.*"
            await asyncio.sleep(self._settings.poll_interval)
            return
        self.barrier = Barrier(row.round, row.epoch, now(), position, row.is_journal)
        self._observer.hurry(self._settings.poll_interval)
