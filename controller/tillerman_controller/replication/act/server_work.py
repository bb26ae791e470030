"""What a rebuild and a rewind share. Each runs beside the loop, so a failover never waits for it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from tillerman_controller.model.operation import Operation
from tillerman_controller.model.situation import Situation
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.replication.decide import errant, errant_notes
from tillerman_controller.routing import routes
from tillerman_controller.rules import announce
from tillerman_core.errors import Refused, TillermanError
from tillerman_core.gtid import EMPTY
from tillerman_core.observation import ServerError
from tillerman_core.refusals import Refusal
from tillerman_service.tasks import now

Steps = dict[str, Callable[[], Awaitable[None]]]


class ServerWork(ABC):
    """Each step is safe to repeat, so a restarted controller resumes at the stored step."""

    # The operation's code when a server or a command fails.
    _FAILURE = "server_error"

    def __init__(self, cluster: Cluster, name: str) -> None:
        self._cluster = cluster
        self._name = name
        self._database = cluster.databases[name]
        self._deadline = now() + cluster.settings.rebuild_timeout
        self._saved = EMPTY

    @property
    def _operation(self) -> Operation:
        return self._cluster.state.rebuilds.running[self._name]

    @abstractmethod
    def _steps(self) -> Steps: ...

    @abstractmethod
    def _after(self, situation: Situation, ended: Operation, error: TillermanError | None) -> Situation: ...

    async def run(self) -> None:
        done = [step.name for step in self._operation.steps[:-1]]
        try:
            for name, step in self._steps().items():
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

    async def _until(self, holds: Callable[[Situation], bool], waiting: str) -> None:
        while not holds(self._cluster.situation()):
            await self._pause(waiting)

    async def _pause(self, waiting: str) -> None:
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
                code = error.code if isinstance(error, Refused) else self._FAILURE
                ended = self._operation.ended("failed", situation.snapshot.wall, str(error), code)
            state = self._after(situation, ended, error).state
            await self._cluster.save(state, [announce.outcome(ended, state)], ended)


async def end_those_that_cannot_go_on(cluster: Cluster) -> None:
    """Fail each stored rebuild that the settings no longer allow. They may have changed since it began."""
    for name, operation in cluster.state.rebuilds.running.items():
        if name not in cluster.settings.servers or not cluster.settings.managed:
            error = f"the settings no longer let tillerman change {name}"
            ended = operation.ended("failed", cluster.wall_clock(), error, "mode_forbids")
            state = cluster.state.recording(ended)
            await cluster.save(state, [announce.outcome(ended, state)], ended)
