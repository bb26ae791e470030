"""Replaces a server's data with another's."""

import asyncio

from tillerman_controller.model.operation import Operation
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.act.server_work import ServerWork, Steps
from tillerman_controller.replication.decide import errant, rebuilds
from tillerman_core.database import Upstream
from tillerman_core.errors import TillermanError
from tillerman_core.observation import ServerError
from tillerman_core.refusals import Refusal
from tillerman_service.tasks import first_of, now

_PROGRESS_EVERY = 0.5


class Rebuild(ServerWork):
    _FAILURE = "copy_failed"
    _progress = ""

    def _steps(self) -> Steps:
        return {"leave": self._leave, "save": self._save, "copy": self._copy, "restart": self._restart}

    def _after(self, situation: Situation, ended: Operation, error: TillermanError | None) -> Situation:
        return rebuilds.ended(situation, ended)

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
            erased = rebuilds.about_to_be_erased(self._cluster.situation(), self._operation)
            await self._cluster.save(erased.state)
        await first_of(self._copy_data(), self._show_progress())

    async def _copy_data(self) -> None:
        cluster, settings = self._cluster, self._cluster.settings
        seconds = self._deadline - now()
        if settings.rebuild_command:
            servers = {"SERVER": self._name, "PRIMARY": cluster.state.primary, "DONOR": self._operation.donor}
            rate = {"RATE": str(settings.rebuild_rate)}
            await cluster.run_with(settings.rebuild_command, servers, rate, self._name, seconds, self._hear)
            return
        address = settings.servers[self._operation.donor or ""].replication_address
        donor = Upstream(
            address.host, address.port, settings.user, settings.password.get_secret_value(), 0, settings.replication_ca
        )
        before = cluster.situation().snapshot.servers[self._name].last
        await self._database.clone_from(donor, seconds, settings.rebuild_rate)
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
