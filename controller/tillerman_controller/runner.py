"""One cluster's loop: observe, decide, act."""

from tillerman_controller.act import adopt, errant_repair, failover, rebuild, steps, switchover
from tillerman_controller.cluster import Cluster
from tillerman_controller.decide import promotion
from tillerman_controller.decide.verdict import decide
from tillerman_controller.state import Operation
from tillerman_core.errors import Refused
from tillerman_core.observation import ServerError
from tillerman_service.tasks import Lanes, first_of, now

_PROCEDURES = {
    "failover": failover.run,
    "switchover": switchover.run,
    "errant_repair": errant_repair.run,
    "adopt": adopt.run,
}


class Runner:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._rebuilds = Lanes(cluster.bell.ring)
        self._no_failover_before = 0.0

    async def recover(self) -> None:
        """Load the state. An operation that had not reached its commit point is undone."""
        await self.cluster.load()
        await rebuild.end_those_that_cannot_go_on(self.cluster)
        operation = self.cluster.state.operation
        if operation and not operation.committed:
            await steps.undo(self.cluster, "the controller stopped before the commit point", "interrupted")

    async def run(self) -> None:
        cluster = self.cluster
        try:
            await first_of(cluster.observer.run(), self._loop())
        finally:
            for background in (cluster.repairs, cluster.errant_reader.lanes, self._rebuilds):
                await background.stop()
            for database in cluster.databases.values():
                database.close()

    async def _loop(self) -> None:
        cluster = self.cluster
        if cluster.settings.managed:
            cluster.repairs.claim_all()
        while True:
            await cluster.bell.wait(cluster.settings.poll_interval)
            async with cluster.turn:
                operation = cluster.state.operation
                if operation is None or operation.committed:
                    await self._pass()
                operation = cluster.state.operation
                if operation and not operation.committed:
                    await self._operate(operation)

    async def _pass(self) -> None:
        cluster = self.cluster
        s = cluster.situation()
        verdict = decide(s)
        cluster.problems = verdict.problems
        await cluster.save(verdict.state, verdict.events, verdict.finished)
        for name, track in s.snapshot.servers.items():
            acker = verdict.state.ackers.get(name)
            noted = acker is None or acker.boot is None
            if track.lost_ground_at is not None and noted and track is cluster.observer.tracks.get(name):
                cluster.observer.forget_lost_ground(name)
        cluster.repairs.start(verdict.changes, verdict.row)
        cluster.errant_reader.start(verdict.inspections)
        if verdict.failover and now() >= self._no_failover_before:
            await steps.record(cluster, steps.new_operation(cluster, "failover", promotion.AUTOMATIC, verdict.failover))
        elif verdict.rebuild:
            await steps.record(cluster, steps.new_operation(cluster, "rebuild", promotion.AUTOMATIC, verdict.rebuild))
        for name in cluster.state.rebuilds.keys() - self._rebuilds.busy():
            self._rebuilds.start(name, rebuild.Rebuild(cluster, name).run())

    async def _operate(self, operation: Operation) -> None:
        cluster = self.cluster
        await cluster.repairs.stop()
        try:
            await _PROCEDURES[operation.kind](cluster)
        except (Refused, ServerError) as error:
            await steps.undo(cluster, str(error), error.code if isinstance(error, Refused) else "server_error")
            if operation.kind == "failover":
                self._no_failover_before = now() + 2 * cluster.settings.failure_timeout
        cluster.repairs.claim_all()
        cluster.observer.hurry(cluster.settings.poll_interval * 3)
