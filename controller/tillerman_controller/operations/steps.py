"""What the operations share: recording a step, and the steps that end in a promotion."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Iterable

from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import Operation, OperationKind, OperationState, Request
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.replication.decide import promotion
from tillerman_controller.replication.decide.death import evidence_of_death, last_seen_at_work, source_may_be_silent
from tillerman_controller.replication.decide.errant import ErrantVerdict
from tillerman_controller.replication.decide.promotion import Plan
from tillerman_controller.rules import announce
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerError, ServerStatus
from tillerman_service.tasks import now

_WAIT_SLICE = 0.5
_MOST_HOOKS_DUE = 16


def new_operation(
    cluster: Cluster, kind: OperationKind, request: Request, plan: Plan, operation_id: str | None = None
) -> Operation:
    at = cluster.wall_clock()
    operation = Operation(
        id=operation_id or uuid.uuid4().hex[:16],
        cluster=cluster.name,
        kind=kind,
        request=request,
        old_primary=cluster.state.primary,
        target=plan.candidate,
        reasons=plan.reasons,
        outage_began_at=last_seen_at_work(cluster.situation()) if kind == "failover" else None,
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
    await cluster.save(noted(cluster, s or cluster.situation(), name, detail).state)


def noted(cluster: Cluster, s: Situation, name: str, detail: str = "") -> Situation:
    """A step that sends nothing to a server can be stored together with the next."""
    assert s.state.operation is not None
    return s.storing(operation=s.state.operation.in_step(name, cluster.wall_clock(), detail))


async def ask(cluster: Cluster, server: str, call: Awaitable[ServerStatus]) -> ServerStatus:
    """Make a call whose answer is also the newest knowledge of the server."""
    cluster.settled_by_operation.discard(server)
    try:
        status = await call
    except ServerError as error:
        cluster.observer.report(server, now(), error)
        raise ServerError(error.kind, f"{server}: {error}", error.number) from None
    status = cluster.observer.completed(server, status)
    cluster.observer.report(server, now(), status)
    cluster.settled_by_operation.add(server)
    return status


async def revoke(cluster: Cluster, s: Situation, but_for: str | None = None) -> dict[str, ServerStatus]:
    """Stop every reachable receiver, and no applier. Returns those that are known to have stopped."""
    replicas = {
        name: status.source
        for name in s.others
        if (status := s.status(name)) and status.source and s.in_replica_role(name, status)
    }
    ours = {name: source.applier_running for name, source in replicas.items() if source.receiver != "stopped"}
    await begin(cluster, "revoke", ", ".join(replicas), s.storing(interrupted=ours | s.state.interrupted))
    return await stop_receivers(cluster, [name for name in replicas if name != but_for])


async def stop_receivers(cluster: Cluster, names: Iterable[str]) -> dict[str, ServerStatus]:
    stopped, s = {}, cluster.situation()

    async def stop(name: str) -> None:
        try:
            # A receiver that is trying to reach a silent host takes 2 s to stop.
            async with asyncio.timeout(cluster.settings.failure_timeout + 2):
                call = cluster.databases[name].stop_receiver(may_be_silent=source_may_be_silent(s, name))
                stopped[name] = await ask(cluster, name, call)
        except (ServerError, TimeoutError):
            return

    await asyncio.gather(*map(stop, names))
    return stopped


async def obstacle_to_leading(cluster: Cluster, name: str, beside_repairs: bool = False) -> str:
    """The commit point comes last, so whatever could fail on the candidate is tried before it."""
    try:
        return await cluster.databases[name].obstacle_to_leading(beside_changes=beside_repairs)
    except ServerError as error:
        return f"could not be tried ({error})"


async def plan_for_one_that_can_lead(
    cluster: Cluster, s: Situation, plan: Callable[[Situation], Plan], beside_repairs: bool = False
) -> Plan:
    """Each candidate is tried once. One that is passed over can still hand on what it has received."""
    obstacles: dict[str, str] = {}
    while True:
        chosen = plan(s.passing_over(obstacles))
        if not (obstacle := await obstacle_to_leading(cluster, chosen.candidate, beside_repairs)):
            return chosen
        obstacles = obstacles | {chosen.candidate: obstacle}


async def apply(
    cluster: Cluster,
    server: str,
    gtids: GtidSet,
    deadline: float | None = None,
    unless: Callable[[], Awaitable[object]] | None = None,
) -> ServerStatus:
    """Wait until `server` has applied `gtids`, showing progress. Nothing is restarted or discarded."""
    page_at: float | None = now() + 2 * cluster.settings.failure_timeout
    while True:
        status = await ask(cluster, server, cluster.databases[server].wait_until_applied(gtids, _WAIT_SLICE))
        if status.has_applied(gtids) or (unless and await unless()):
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
        if deadline is None:
            stop_if_primary_is_back(cluster)
        events = []
        if deadline is None and page_at is not None and now() > page_at:
            events, page_at = [announce.slow_failover(running(cluster), progress)], None
        await cluster.save(cluster.state.but(operation=running(cluster).with_detail(progress)), events)


def stop_if_primary_is_back(cluster: Cluster) -> None:
    s = cluster.situation()
    was_there_all_along = any(step.name == "fence_stalled" for step in running(cluster).steps)
    if s.primary is not None and not was_there_all_along and not evidence_of_death(s):
        raise Refused("primary_alive", f"{cluster.state.primary} is back, and resumes")


async def commit(cluster: Cluster, s: Situation, status: ServerStatus, verdict: ErrantVerdict) -> None:
    """Store the new primary. Ordinary repair opens it."""
    request = running(cluster).request
    promoted = promotion.promote(s, request, status, verdict)
    proved = s.lossless and not request.accept_data_loss and promotion.doubt_about_data(s) is None
    if running(cluster).kind == "failover":
        promoted = promoted.storing(last_failover_at=cluster.wall_clock())
    await store_commit(cluster, promoted, f"{verdict.server} at {status.executed.abridged()}", proved)


async def store_commit(cluster: Cluster, promoted: Situation, detail: str, lossless: bool) -> None:
    operation, at = promoted.state.operation, cluster.wall_clock()
    assert operation is not None
    stop_if_cancelled(cluster, operation)
    operation = operation.in_step("commit", at, detail).in_step("open", at)
    state = promoted.state.but(operation=operation.but(committed=True))
    if operation.kind == "failover":
        state = state.but(operation=operation.but(committed=True, lossless=lossless))
    if cluster.settings.after_promotion:
        state = state.but(hooks_due=[*state.hooks_due, operation][-_MOST_HOOKS_DUE:])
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
    if operation.kind == "switchover" and operation.request.is_automatic and code == "target_not_eligible":
        state = state.but(tried=sorted({*state.tried, operation.target or ""}))
    if operation.kind == "failover" and code == "cancelled":
        state = state.but(cancelled_by=cluster.cancellations[operation.id])
    await cluster.save(state, [announce.outcome(ended, state)], ended)
