"""What replication's promotions share: stopping the receivers, waiting for an applier, and trying a candidate."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace

import structlog

from tillerman_controller.model.operation import Plan
from tillerman_controller.model.situation import Situation
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.operations.promotion import Promoted
from tillerman_controller.operations.run import Run
from tillerman_controller.replication.decide import backlog, commit, death, promotion
from tillerman_controller.replication.decide.errant import ErrantVerdict
from tillerman_controller.rules import announce
from tillerman_core.database import Relaxed
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerError, ServerStatus
from tillerman_core.refusals import Refusal
from tillerman_service.tasks import now

log = structlog.get_logger()

_FIRST_SLICE, WAIT_SLICE = 0.03, 0.5


async def revoke(run: Run, but_for: str | None = None) -> dict[str, ServerStatus]:
    """Stop every reachable receiver, but no applier. Return the status of each replica known to have stopped."""
    situation = run.look()
    replicas = {
        name: status.source
        for name in situation.others
        if (status := situation.status(name)) and status.source and situation.in_replica_role(name, status)
    }
    ours = {name: source.applier_running for name, source in replicas.items() if source.receiver != "stopped"}
    run.change(replace(situation.state.channels, interrupted=ours | situation.state.channels.interrupted))
    await run.begin("revoke", ", ".join(replicas))
    return await stop_receivers(run, [name for name in replicas if name != but_for])


async def stop_receivers(run: Run, names: Iterable[str]) -> dict[str, ServerStatus]:
    stopped, situation = {}, run.look()

    async def stop(name: str) -> None:
        with contextlib.suppress(ServerError, TimeoutError):
            # A receiver that is trying to reach a silent host takes 2 s to stop.
            async with asyncio.timeout(situation.settings.failure_timeout + 2):
                call = run.cluster.databases[name].stop_receiver(
                    may_be_silent=death.source_may_be_silent(situation, name)
                )
                stopped[name] = await run.ask(name, call)

    await asyncio.gather(*map(stop, names))
    return stopped


async def apply_quickly(
    run: Run, server: str, gtids: GtidSet, unless: Callable[[], Awaitable[object]] | None = None
) -> ServerStatus:
    """Wait until `server` has applied `gtids`, or `unless` returns something. It returns durable.

    Its syncing is relaxed meanwhile, if it has many to apply.
    """
    database, before = run.cluster.databases[server], run.look().status(server)

    async def between_waits(status: ServerStatus) -> object:
        nonlocal before
        if before and backlog.is_worth_relaxing(run.look(), server, before, status):
            before = None
            relaxed = run.state.channels.relaxed.get(server) or await database.syncing_to_restore()
            run.change(run.state.channels.with_relaxed(server, relaxed))
            await run.store()
            await _relax(run, server, relaxed)
        return unless and await unless()

    status = await apply(run, server, gtids, meanwhile=between_waits)
    if relaxed := run.state.channels.relaxed.get(server):
        status = await run.ask(server, database.restore_syncing(relaxed))
        run.change(run.state.channels.with_relaxed(server, None))
    return status


async def _relax(run: Run, server: str, relaxed: Relaxed) -> None:
    """A server that refuses is only slower, and the failover goes on."""
    run.answered.discard(server)
    try:
        await run.cluster.databases[server].relax_syncing(relaxed)
    except ServerError as error:
        if not error.answered:
            raise ServerError(error.kind, f"{server}: {error}", error.number) from None
        log.warning("its syncing could not be relaxed", cluster=run.cluster.name, server=server, error=error)


async def apply(
    run: Run,
    server: str,
    gtids: GtidSet,
    deadline: float | None = None,
    meanwhile: Callable[[ServerStatus], Awaitable[object]] | None = None,
) -> ServerStatus:
    """Wait until `server` has applied `gtids`, or `meanwhile` returns something.

    Without a deadline there is no writer, so a long wait is paged.
    """
    page_at = now() + 2 * run.cluster.settings.failure_timeout if deadline is None else math.inf
    boot, seconds = run.look().last_seen[server].boot, _FIRST_SLICE
    while True:
        status = await run.ask(server, run.cluster.databases[server].wait_until_applied(gtids, seconds))
        seconds = WAIT_SLICE
        # It may have lost its relay log, and would then be waited for in vain.
        if status.boot != boot:
            raise ServerError("closed", f"{server} has restarted")
        if status.has_applied(gtids) or (meanwhile and await meanwhile(status)):
            return status
        run.stop_if_cancelled()
        progress = promotion.progress_of_applier(run.look(), server, status, gtids)
        if deadline is None:
            stop_if_primary_is_back(run)
        elif now() > deadline:
            raise Refusal.CANDIDATE_DID_NOT_CATCH_UP(progress=progress)
        events = []
        if now() > page_at:
            events, page_at = [announce.slow_failover(run.operation, progress)], math.inf
        await run.show_progress(progress, events)


def stop_if_primary_is_back(run: Run) -> None:
    situation, was_there_all_along = run.look(), run.operation.has_begun("fence_stalled")
    if situation.primary is not None and not was_there_all_along and not death.evidence_of_death(situation):
        raise Refusal.PRIMARY_IS_BACK(situation)


async def obstacle_to_leading(cluster: Cluster, name: str, beside_repairs: bool = False) -> str:
    """Test the candidate before the commit point, and return why it cannot be the primary, or an empty string."""
    try:
        return await cluster.databases[name].obstacle_to_leading(beside_changes=beside_repairs)
    except ServerError as error:
        return f"could not be tried ({error})"


async def plan_for_one_that_can_lead(
    cluster: Cluster, situation: Situation, plan: Callable[[Situation], Plan], beside_repairs: bool = False
) -> Plan:
    """Plan for the best candidate that passes its test. One that fails can still pass on what it has received."""
    obstacles: dict[str, str] = {}
    while True:
        chosen = plan(situation.passing_over(obstacles))
        if not (obstacle := await obstacle_to_leading(cluster, chosen.candidate, beside_repairs)):
            return chosen
        obstacles = obstacles | {chosen.candidate: obstacle}


def promoted(run: Run, situation: Situation, candidate: ServerStatus, verdict: ErrantVerdict) -> Promoted:
    request = run.operation.request
    lossless = not request.accept_data_loss and situation.topology.is_lossless(situation)
    return Promoted(commit.promote(situation, request, candidate, verdict), candidate.executed.abridged(), lossless)
