"""One cluster's loop: observe, decide, act. Requests from people join it here."""

import asyncio
import uuid

from tillerman_controller.act import errant_repair, failover, steps, switchover
from tillerman_controller.cluster import Cluster
from tillerman_controller.decide import announce, candidates, errant, membership, promotion
from tillerman_controller.decide.promotion import Plan
from tillerman_controller.decide.situation import Situation
from tillerman_controller.decide.verdict import decide
from tillerman_controller.state import Event, Operation, OperationKind, Request
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerError
from tillerman_service.tasks import first_of, now

_PROCEDURES = {"failover": failover.run, "switchover": switchover.run, "errant_repair": errant_repair.run}


class Runner:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._no_failover_before = 0.0

    async def recover(self) -> None:
        """Load the state. An operation that had not reached its commit point is undone."""
        await self.cluster.load()
        operation = self.cluster.state.operation
        if operation and not operation.committed:
            await steps.undo(self.cluster, "the controller stopped before the commit point", "interrupted")

    async def run(self) -> None:
        try:
            await first_of(self.cluster.observer.run(), self._loop())
        finally:
            await self.cluster.repairs.stop()
            for database in self.cluster.databases.values():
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
            if track.lost_ground_at is not None and noted and track is cluster.observer.tracks[name]:
                cluster.observer.forget_lost_ground(name)
        cluster.repairs.start(verdict.changes, verdict.row)
        if verdict.failover and now() >= self._no_failover_before:
            operation = self._new_operation("failover", promotion.AUTOMATIC, verdict.failover)
            await cluster.save(cluster.state.but(operation=operation))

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

    async def request(self, kind: OperationKind, request: Request, dry_run: bool) -> Operation:
        """Check a person's request against a fresh look, and record it for the loop to carry out."""
        cluster = self.cluster
        while cluster.turn.locked():
            if cluster.state.operation:
                # An operation may keep its turn for long, so the answer comes from what is stored.
                if kind != "errant_repair":
                    candidates.check_target(cluster.situation(), request)
                promotion.check_may_operate(cluster.situation())
            await asyncio.sleep(0.005)
        async with cluster.turn:
            await cluster.look_when_calm()
            s = cluster.situation()
            if clash := membership.identity_clash(s):
                raise Refused("identity_clash", clash)
            if s.state.primary in s.settings.servers:
                s = errant.review(s)
                await cluster.save(s.state, announce.changes(cluster.state, s))
            try:
                plan = await self._plan(kind, s, request)
            except Refused as refusal:
                if kind != "errant_repair" and not dry_run:
                    message = f"the {kind} that {request.by} asked for was refused: {refusal}"
                    await cluster.save(s.state, [Event(kind="promotion_refused", severity="warning", message=message)])
                raise
            operation = self._new_operation(kind, request, plan)
            if dry_run:
                operation = operation.but(dry_run=True).ended("succeeded", cluster.wall_clock())
                await cluster.save(s.state, ended=operation)
            else:
                await cluster.save(s.state.but(operation=operation))
            return operation

    async def _plan(self, kind: OperationKind, s: Situation, request: Request) -> Plan:
        if kind == "failover":
            return promotion.plan_failover(s, request)
        if kind == "errant_repair":
            assert request.to is not None
            promotion.check_may_operate(s)
            errant.check_repair(s, request.to, GtidSet.parse(request.accept_errant or ""))
            return Plan(request.to, [f"{request.by} named the exact errant set of {request.to}"])
        plan = promotion.plan_switchover(s, request)
        try:
            database = self.cluster.databases[s.state.primary or ""]
            blockers = await database.switchover_blockers(longer_than=s.settings.drain_timeout)
        except ServerError as error:
            raise Refused("primary_unavailable", f"{s.state.primary}: {error}") from None
        if blockers:
            raise Refused("primary_busy", f"on {s.state.primary}, {'; '.join(blockers)}. Try again when that has ended")
        return plan

    def _new_operation(self, kind: OperationKind, request: Request, plan: Plan) -> Operation:
        at = self.cluster.wall_clock()
        operation = Operation(
            id=uuid.uuid4().hex[:16],
            cluster=self.cluster.name,
            kind=kind,
            request=request,
            old_primary=self.cluster.state.primary,
            target=plan.candidate,
            reasons=plan.reasons,
            started_at=at,
        )
        return operation.in_step("check", at)
