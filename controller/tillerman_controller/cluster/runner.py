"""One cluster's loop: observe, decide, act."""

import contextlib
from dataclasses import replace

from tillerman_controller.cluster.verdict import decide
from tillerman_controller.galera import act
from tillerman_controller.model.state import Operation
from tillerman_controller.operations import hooks, steps
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.replication.act import adopt, errant_repair, failover, rebuild, switchover
from tillerman_controller.replication.decide import promotion
from tillerman_core.errors import Refused
from tillerman_core.observation import ServerError
from tillerman_service.tasks import Lanes, first_of, now

_PROCEDURES = {
    "failover": failover.run,
    "switchover": switchover.run,
    "errant_repair": errant_repair.run,
    "adopt": adopt.run,
}
# As long as a promotion usually takes up to its commit point, and from there to its end.
_STAND_BACK_FOR = 0.15


class Runner:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._rebuilds = Lanes(cluster.bell.ring)
        self._hooks = Lanes(cluster.bell.ring)
        self._no_failover_before = 0.0
        self._turned_at = 0.0
        self._operating = False

    def turned_at(self) -> float:
        """An operation may wait for hours, in steps that each have a deadline."""
        return now() if self._operating else self._turned_at

    async def recover(self) -> None:
        """Load the state. An operation that had not reached its commit point is undone."""
        await self.cluster.load()
        await rebuild.end_those_that_cannot_go_on(self.cluster)
        operation = self.cluster.state.operation
        if operation and not operation.committed:
            await steps.undo(self.cluster, "the controller stopped before the commit point", "interrupted")

    async def run(self) -> None:
        cluster = self.cluster
        # Each is stopped even if another raises, so nothing of a term outlives it.
        async with contextlib.AsyncExitStack() as ending:
            ending.callback(cluster.close_connections)
            for background in (self._hooks, self._rebuilds, cluster.errant_reader.lanes, cluster.repairs):
                ending.push_async_callback(background.stop)
            await first_of(cluster.observer.run(), self._loop())

    async def _loop(self) -> None:
        cluster = self.cluster
        if cluster.settings.managed:
            cluster.repairs.claim_all()
        while True:
            await cluster.bell.wait(cluster.settings.calm_interval)
            async with cluster.turn:
                operation = cluster.state.operation
                if operation is None or operation.committed:
                    await self._pass()
                operation = cluster.state.operation
                if operation and not operation.committed:
                    self._operating = True
                    await self._operate(operation)
            self._turned_at, self._operating = now(), False

    async def _pass(self) -> None:
        cluster = self.cluster
        cluster.agents.note_pass(longest_gap=cluster.settings.failure_timeout)
        s = cluster.situation()
        verdict = decide(s)
        cluster.wrong = verdict.wrong
        await cluster.save(verdict.state, verdict.events, verdict.finished)
        if verdict.finished:
            cluster.observer.stand_back(0)
            cluster.observer.hurry(cluster.settings.poll_interval)
        for name, track in s.snapshot.servers.items():
            acker = verdict.state.ackers.get(name)
            noted = acker is None or acker.boot is None
            if track.lost_ground_at is not None and noted and track is cluster.observer.tracks.get(name):
                cluster.observer.forget_lost_ground(name)
        cluster.repairs.forget_lifted_locks(verdict.state.locks)
        cluster.repairs.start(verdict.changes, verdict.row)
        cluster.errant_reader.start(verdict.inspections)
        if verdict.failover and now() >= self._no_failover_before:
            await steps.record(cluster, steps.new_operation(cluster, "failover", promotion.AUTOMATIC, verdict.failover))
        elif verdict.switchover and now() >= self._no_failover_before:
            request = promotion.AUTOMATIC.but(cut_clients=True)
            await steps.record(cluster, steps.new_operation(cluster, "switchover", request, verdict.switchover))
        elif verdict.rebuild:
            await steps.record(cluster, steps.new_operation(cluster, "rebuild", promotion.AUTOMATIC, verdict.rebuild))
        for name in cluster.state.rebuilds.keys() - self._rebuilds.busy():
            self._rebuilds.start(name, rebuild.Rebuild(cluster, name).run())
        if not self._hooks.busy() and hooks.is_after_promotion_due(replace(s, state=cluster.state)):
            self._hooks.start("after_promotion", hooks.after_promotion(cluster))

    async def _operate(self, operation: Operation) -> None:
        cluster = self.cluster
        await cluster.repairs.stop()
        cluster.settled_by_operation.clear()
        is_galera = cluster.settings.topology == "galera"
        writes_wait = operation.kind in ("failover", "switchover") and not is_galera
        cluster.observer.stand_back(_STAND_BACK_FOR * writes_wait)
        try:
            await (act.run if is_galera else _PROCEDURES[operation.kind])(cluster)
        except (Refused, ServerError) as error:
            writes_wait = False
            await steps.undo(cluster, str(error), error.code if isinstance(error, Refused) else "server_error")
            if operation.kind == "failover" or operation.request.is_automatic:
                self._no_failover_before = now() + 2 * cluster.settings.failure_timeout
        cluster.repairs.claim_all(but_for=cluster.settled_by_operation if writes_wait else ())
        cluster.observer.stand_back(_STAND_BACK_FOR * writes_wait)
        cluster.observer.hurry(cluster.settings.poll_interval * 3)
