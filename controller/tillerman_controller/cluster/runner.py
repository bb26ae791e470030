"""One cluster's loop: observe, decide, act."""

import asyncio
import contextlib
from dataclasses import replace

from tillerman_controller.cluster import topologies
from tillerman_controller.cluster.verdict import decide
from tillerman_controller.observe.pace import HALF_A_PROMOTION
from tillerman_controller.operations import hooks, log_rotation
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.operations.run import new_operation, undo
from tillerman_controller.replication.act import server_work
from tillerman_controller.replication.act.rebuild import Rebuild
from tillerman_controller.replication.act.rewind import Rewind
from tillerman_core.errors import Refused
from tillerman_core.observation import ServerError
from tillerman_service.tasks import BackgroundJobs, first_of, now

_TIME_TO_SEND = 0.001


class Runner:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._rebuilds = BackgroundJobs(cluster.wake_up.wake)
        self._hooks = BackgroundJobs(cluster.wake_up.wake)
        self._no_failover_before = self._no_move_before = 0.0
        self._turned_at = 0.0
        self._operating = False

    def turned_at(self) -> float:
        """Return when the loop last ran. A running operation counts as now, because it may rightly wait for hours."""
        return now() if self._operating else self._turned_at

    async def recover(self) -> None:
        """Load the state. An operation that had not reached its commit point is undone."""
        await self.cluster.load()
        await server_work.end_those_that_cannot_go_on(self.cluster)
        if self.cluster.state.phase == "before_commit":
            await undo(self.cluster, "the controller stopped before the commit point", "interrupted")

    async def run(self) -> None:
        cluster = self.cluster
        # Each job is stopped even if stopping another raises, so none outlives this controller's leadership.
        async with contextlib.AsyncExitStack() as ending:
            ending.callback(cluster.close_connections)
            for background in (self._hooks, self._rebuilds, cluster.errant_reader.jobs, cluster.repairs):
                ending.push_async_callback(background.stop)
            await first_of(
                cluster.observer.run(),
                cluster.examiner.run(lambda: cluster.state),
                log_rotation.run(lambda: cluster.settings, cluster.situation, cluster.databases),
                self._loop(),
            )

    async def _loop(self) -> None:
        cluster = self.cluster
        if cluster.settings.managed:
            cluster.repairs.claim_all()
        while True:
            await cluster.wake_up.wait(cluster.settings.calm_interval)
            stored = cluster.state
            async with cluster.turn:
                if cluster.state.phase != "before_commit":
                    await self._pass()
                if cluster.state.phase == "before_commit":
                    self._operating = True
                    await self._operate()
            has_a_pass_stored = not self._operating and cluster.state is not stored
            self._turned_at, self._operating = now(), False
            if has_a_pass_stored:
                # The write to the store calls for another pass. First let this one's statements and route go out.
                await asyncio.sleep(_TIME_TO_SEND)

    async def _pass(self) -> None:
        cluster = self.cluster
        cluster.agents.note_pass(longest_gap=cluster.settings.failure_timeout)
        situation = cluster.situation()
        verdict = decide(situation)
        cluster.wrong = verdict.wrong
        await cluster.save(verdict.state, verdict.events, verdict.finished)
        if verdict.finished:
            cluster.observer.put_off_routine_looks(0)
            cluster.observer.look_often(cluster.settings.poll_interval)
        for name, track in situation.snapshot.servers.items():
            acker = verdict.state.protection.ackers.get(name)
            noted = acker is None or acker.boot is None
            if track.lost_ground_at is not None and noted and track is cluster.observer.tracks.get(name):
                cluster.observer.forget_lost_ground(name)
        cluster.repairs.forget_lifted_locks(verdict.state.protection.locks)
        cluster.repairs.start(verdict.changes, verdict.row)
        cluster.errant_reader.start(verdict.inspections)
        if due := verdict.operation_to_start(now() >= self._no_failover_before, now() >= self._no_move_before):
            await cluster.save(cluster.state.recording(new_operation(cluster.situation(), *due)))
        for name in cluster.state.rebuilds.running.keys() - self._rebuilds.busy():
            work = Rewind if cluster.state.rebuilds.running[name].kind == "rewind" else Rebuild
            self._rebuilds.start(name, work(cluster, name).run())
        if not self._hooks.busy() and hooks.is_after_promotion_due(replace(situation, state=cluster.state)):
            self._hooks.start("after_promotion", hooks.after_promotion(cluster))

    async def _operate(self) -> None:
        cluster, topology = self.cluster, topologies.of(self.cluster.settings)
        await cluster.repairs.stop()
        operation = cluster.state.operation
        assert operation is not None
        run = topology.begin(cluster, operation.kind)
        writes_wait = operation.kind in ("failover", "switchover") and topology.replicates_binlogs
        cluster.observer.put_off_routine_looks(HALF_A_PROMOTION * writes_wait)
        try:
            await run.carry_out()
        except (Refused, ServerError) as error:
            writes_wait = False
            await undo(cluster, str(error), error.code if isinstance(error, Refused) else "server_error")
            self._no_move_before = now() + 2 * cluster.settings.failure_timeout
            # A move that was undone must not hold up the failover of a dead primary.
            if (
                operation.kind == "failover" or operation.request.automatic
            ) and not operation.request.leaves_sick_primary:
                self._no_failover_before = self._no_move_before
        cluster.repairs.claim_all(but_for=run.answered if writes_wait else ())
        cluster.observer.put_off_routine_looks(HALF_A_PROMOTION * writes_wait)
        cluster.observer.look_often(cluster.settings.poll_interval * 3)
