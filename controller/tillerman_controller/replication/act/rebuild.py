"""Replaces a server's data with the primary's. It runs beside the loop, so a failover never waits for it."""

import asyncio
from collections.abc import Callable

from tillerman_controller.model.operation import Operation
from tillerman_controller.model.situation import Situation
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.replication.decide import errant, errant_notes, rebuilds
from tillerman_controller.routing import routes
from tillerman_controller.rules import announce
from tillerman_core.database import Upstream
from tillerman_core.errors import Refused, TillermanError
from tillerman_core.gtid import EMPTY
from tillerman_core.observation import ServerError
from tillerman_core.refusals import Refusal
from tillerman_service.tasks import first_of, now

_PROGRESS_EVERY = 0.5


class Rebuild:
    """One rebuild. Each step is safe to repeat, so a restarted controller resumes at the stored step."""

    def __init__(self, cluster: Cluster, name: str) -> None:
        self._cluster = cluster
        self._name = name
        self._database = cluster.databases[name]
        self._deadline = now() + cluster.settings.rebuild_timeout
        self._progress = ""
        self._saved = EMPTY

    @property
    def _operation(self) -> Operation:
        return self._cluster.state.rebuilds.running[self._name]

    async def run(self) -> None:
        steps = {"leave": self._leave, "save": self._save, "copy": self._copy, "restart": self._restart}
        done = [step.name for step in self._operation.steps[:-1]]
        try:
            for name, step in steps.items():
                if name not in done:
                    await self._begin(name)
                    await step()
        except TillermanError as error:
            await self._end(error)
        else:
            await self._end(None)

    async def _leave(self) -> None:
        def has_left(situation: Situation) -> bool:
            status = situation.settled(self._name)
            at_rest = status and status.read_only and not (status.source and status.source.receiver != "stopped")
            return bool(at_rest) and routes.is_drained(situation, self._name)

        await self._until(has_left, "waiting for it to leave the readers and the ackers")

    async def _save(self) -> None:
        cluster, name = self._cluster, self._name
        await cluster.look_afresh()
        situation = errant.review(cluster.situation())
        if situation.errant(name) <= self._saved or situation.cannot_be_compared(name):
            return
        self._saved = situation.errant(name)
        found = errant_notes.finding(situation, name)
        try:
            if not (found and found.saved_to and not found.incomplete):
                _, found = await cluster.errant_reader.read(errant_notes.what_to_read(situation, name, save=True))
            fault = found.summary if found.incomplete else None
        except ServerError as error:
            fault = str(error)
        if fault and not self._operation.request.accept_data_loss:
            raise Refusal.NOT_SAVED(gtids=situation.errant(name), fault=fault)
        await self._note(f"not saved: {fault}" if fault or not found else f"{found.gtids} in {found.saved_to}")

    async def _copy(self) -> None:
        def may_begin(situation: Situation) -> bool:
            status = situation.status(self._name)
            # A writable server may have been promoted by hand, so it must not be erased.
            return bool(
                status and status.read_only and situation.primary_can_be_copied and not situation.state.controls.pause
            )

        while True:
            await self._until(may_begin, "waiting for a writable primary, this server read-only, and no pause")
            # Save again, because the server may have been written to during the wait.
            await self._save()
            if may_begin(self._cluster.situation()):
                break
        situation = self._cluster.situation()
        if (status := situation.status(self._name)) and situation.primary:
            rebuilds.check_can_copy(situation, self._name, status, situation.primary)
        async with self._cluster.turn:
            erased = rebuilds.about_to_be_erased(self._cluster.situation(), self._name, self._operation.request)
            await self._cluster.save(erased.state)
        await first_of(self._copy_data(), self._show_progress())

    async def _copy_data(self) -> None:
        cluster, settings = self._cluster, self._cluster.settings
        seconds = self._deadline - now()
        if settings.rebuild_command:
            await cluster.run_command(settings.rebuild_command, self._name, seconds, self._hear)
            return
        address = settings.servers[cluster.situation().primary_name].replication_address
        donor = Upstream(
            address.host, address.port, settings.user, settings.password.get_secret_value(), 0, settings.replication_ca
        )
        before = cluster.situation().snapshot.servers[self._name].last
        await self._database.clone_from(donor, seconds)
        boot = before.status.boot if before else None
        await self._until(lambda situation: (status := situation.status(self._name)) is None or status.boot != boot, "")

    def _hear(self, line: str) -> None:
        self._progress = line

    async def _show_progress(self) -> None:
        while True:
            await asyncio.sleep(_PROGRESS_EVERY)
            self._cluster.stop_if_cancelled(self._operation)
            if not self._cluster.settings.rebuild_command:
                try:
                    self._hear(await self._database.clone_progress())
                except ServerError:
                    continue  # The server restarts at the end of a clone.
            await self._note(self._progress)

    async def _restart(self) -> None:
        cluster, name = self._cluster, self._name
        while True:
            await self._until(lambda situation: situation.status(name) is not None, f"waiting for {name} to be started")
            try:
                await self._database.start_afresh()
                break
            except ServerError as error:
                if error.answered:
                    raise
                await asyncio.sleep(cluster.settings.poll_interval)
        # Poll twice, so that the errant check cannot use an answer from before the copy.
        for _ in range(2):
            await self._until(
                lambda situation: situation.primary_can_be_copied, "waiting for a primary to compare the copy with"
            )
            await cluster.look_afresh()
        situation = cluster.situation()
        status = situation.status(name)
        if status and situation.primary and (extra := errant.against_live_primary(status.received, situation.primary)):
            raise Refusal.COPY_DIVERGED(situation, extra=extra)

    async def _until(self, holds: Callable[[Situation], bool], waiting: str) -> None:
        while not holds(self._cluster.situation()):
            self._cluster.stop_if_cancelled(self._operation)
            if now() > self._deadline:
                raise Refusal.REBUILD_TIMEOUT(waiting=waiting)
            await self._note("waiting for `tillerman resume`" if self._cluster.state.controls.pause else waiting)
            await asyncio.sleep(self._cluster.settings.poll_interval)

    async def _begin(self, step: str) -> None:
        self._cluster.stop_if_cancelled(self._operation)
        if self._operation.steps[-1].name != step:
            await self._record(self._operation.in_step(step, self._cluster.wall_clock()))

    async def _note(self, detail: str) -> None:
        if detail and detail != self._operation.steps[-1].detail:
            await self._record(self._operation.with_detail(detail))

    async def _record(self, operation: Operation) -> None:
        async with self._cluster.turn:
            await self._cluster.save(self._cluster.state.recording(operation))

    async def _end(self, error: TillermanError | None) -> None:
        async with self._cluster.turn:
            situation = self._cluster.situation()
            ended = self._operation.ended("succeeded", situation.snapshot.wall)
            if error:
                code = error.code if isinstance(error, Refused) else "copy_failed"
                ended = self._operation.ended("failed", situation.snapshot.wall, str(error), code)
            state = rebuilds.ended(situation, ended).state
            await self._cluster.save(state, [announce.outcome(ended, state)], ended)


async def end_those_that_cannot_go_on(cluster: Cluster) -> None:
    """Fail each stored rebuild that the settings no longer allow. They may have changed since it began."""
    for name, operation in cluster.state.rebuilds.running.items():
        if name not in cluster.settings.servers or not cluster.settings.managed:
            error = f"the settings no longer let tillerman change {name}"
            ended = operation.ended("failed", cluster.wall_clock(), error, "mode_forbids")
            state = cluster.state.recording(ended)
            await cluster.save(state, [announce.outcome(ended, state)], ended)
