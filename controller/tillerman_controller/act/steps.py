"""What the operations share: recording a step, and the steps that end in a promotion."""

import asyncio
import uuid
from collections.abc import Awaitable, Iterable

from tillerman_controller.cluster import Cluster
from tillerman_controller.decide import announce, promotion
from tillerman_controller.decide.death import evidence_of_death
from tillerman_controller.decide.errant import ErrantVerdict
from tillerman_controller.decide.promotion import Plan
from tillerman_controller.decide.situation import Situation
from tillerman_controller.state import Operation, OperationKind, OperationState, Request
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerError, ServerStatus
from tillerman_service.tasks import now

_WAIT_SLICE = 0.5


def new_operation(cluster: Cluster, kind: OperationKind, request: Request, plan: Plan) -> Operation:
    at = cluster.wall_clock()
    operation = Operation(
        id=uuid.uuid4().hex[:16],
        cluster=cluster.name,
        kind=kind,
        request=request,
        old_primary=cluster.state.primary,
        target=plan.candidate,
        reasons=plan.reasons,
        started_at=at,
    )
    return operation.in_step("check", at)


async def record(cluster: Cluster, operation: Operation) -> None:
    """Store an operation for the loop to carry out."""
    state = cluster.state
    if operation.kind == "rebuild":
        await cluster.save(state.but(rebuilds=state.rebuilds | {operation.target: operation}))
    else:
        await cluster.save(state.but(operation=operation, finishing=True))


def running(cluster: Cluster) -> Operation:
    assert cluster.state.operation is not None
    return cluster.state.operation


def stop_if_cancelled(cluster: Cluster, operation: Operation) -> None:
    if by := cluster.cancellations.get(operation.id):
        raise Refused("cancelled", f"{by} cancelled it")


async def begin(cluster: Cluster, name: str, detail: str = "", s: Situation | None = None) -> None:
    """Record a step before it starts, together with any change of state that it rests on."""
    stop_if_cancelled(cluster, running(cluster))
    state = s.state if s else cluster.state
    assert state.operation is not None
    await cluster.save(state.but(operation=state.operation.in_step(name, cluster.wall_clock(), detail)))


async def ask(cluster: Cluster, server: str, call: Awaitable[ServerStatus]) -> ServerStatus:
    """Make a call whose answer is also the newest knowledge of the server."""
    try:
        status = await call
    except ServerError as error:
        cluster.observer.report(server, now(), error)
        raise ServerError(error.kind, f"{server}: {error}", error.number) from None
    cluster.observer.report(server, now(), status)
    return status


async def revoke(cluster: Cluster, s: Situation) -> dict[str, ServerStatus]:
    """Stop every reachable receiver, and no applier. Returns those that are known to have stopped."""
    replicas = {
        name: status.source
        for name in s.others
        if (status := s.status(name)) and status.source and s.in_replica_role(name, status)
    }
    ours = {name: source.applier_running for name, source in replicas.items() if source.receiver != "stopped"}
    await begin(cluster, "revoke", ", ".join(replicas), s.storing(interrupted=ours | s.state.interrupted))
    return await _stop_receivers(cluster, replicas)


async def _stop_receivers(cluster: Cluster, names: Iterable[str]) -> dict[str, ServerStatus]:
    stopped = {}

    async def stop(name: str) -> None:
        try:
            # A receiver that is trying to reach a silent host takes 2 s to stop.
            async with asyncio.timeout(cluster.settings.failure_timeout + 2):
                stopped[name] = await ask(cluster, name, cluster.databases[name].stop_receiver())
        except (ServerError, TimeoutError):
            return

    await asyncio.gather(*map(stop, names))
    return stopped


async def apply(cluster: Cluster, server: str, gtids: GtidSet, deadline: float | None = None) -> ServerStatus:
    """Wait until `server` has applied `gtids`, showing progress. Nothing is restarted or discarded."""
    page_at: float | None = now() + 2 * cluster.settings.failure_timeout
    while True:
        status = await ask(cluster, server, cluster.databases[server].wait_until_applied(gtids, _WAIT_SLICE))
        if status.has_applied(gtids):
            return status
        stop_if_cancelled(cluster, running(cluster))
        source = status.source
        left = max(1, gtids.size() - (status.executed - cluster.situation().errant(server)).size())
        if source is None or not source.applier_running:
            cause = source.applier_error if source and source.applier_error else "it was stopped"
            raise Refused("applier_stopped", f"the applier of {server} is not running: {cause}")
        if source.receiver == "stopped" and not status.has_received(gtids):
            raise Refused(
                "catch_up_failed", f"{server} cannot get the rest: {source.receiver_error or 'it is stopped'}"
            )
        progress = f"{server} has {left} transaction(s) to apply ({source.applier_state})"
        if deadline is not None and now() > deadline:
            raise Refused("target_lagging", progress)
        if deadline is None and _primary_is_back(cluster):
            raise Refused("primary_alive", f"{cluster.state.primary} is back, and resumes")
        events = []
        if deadline is None and page_at is not None and now() > page_at:
            events, page_at = [announce.slow_failover(running(cluster), progress)], None
        await cluster.save(cluster.state.but(operation=running(cluster).with_detail(progress)), events)


def _primary_is_back(cluster: Cluster) -> bool:
    s = cluster.situation()
    was_there_all_along = any(step.name == "fence_stalled" for step in running(cluster).steps)
    return s.primary is not None and not was_there_all_along and not evidence_of_death(s)


async def commit(cluster: Cluster, s: Situation, status: ServerStatus, verdict: ErrantVerdict) -> None:
    """Store the new primary. Ordinary repair opens it."""
    operation = running(cluster)
    stop_if_cancelled(cluster, operation)
    promoted = promotion.promote(s, operation.request, status, verdict)
    at = cluster.wall_clock()
    operation = operation.in_step("commit", at, f"{verdict.server} at {status.executed}").in_step("open", at)
    state = promoted.state.but(operation=operation.but(committed=True))
    if operation.kind == "failover":
        state = state.but(last_failover_at=at)
    await cluster.save(state, announce.changes(cluster.state, promoted))


async def undo(cluster: Cluster, error: str, code: str) -> None:
    """End an operation before its commit point. Ordinary repair restores the old primary if it lives."""
    operation = running(cluster)
    outcome: OperationState = "failed" if operation.kind == "errant_repair" else "rolled_back"
    ended = operation.ended(outcome, cluster.wall_clock(), error, code)
    state = cluster.state.but(operation=None)
    if operation.kind != "adopt" and any(
        step.name in ("read_only", "fence_stalled", "revoke") for step in operation.steps
    ):
        state = state.but(opened_boot=None)
    if operation.kind == "failover" and code == "cancelled":
        state = state.but(cancelled_by=cluster.cancellations[operation.id])
    await cluster.save(state, [announce.outcome(ended, state)], ended)
