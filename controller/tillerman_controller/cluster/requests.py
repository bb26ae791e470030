"""What people ask of a cluster. Each request is checked against a fresh look."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial

from tillerman_controller.cluster import controls
from tillerman_controller.galera.decide import writer
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import AddedServer, Event, Finding, Operation, OperationKind, Request
from tillerman_controller.operations import steps
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.replication.decide import adoption, candidates, channel_tls, errant, healing, promotion
from tillerman_controller.replication.decide.promotion import Plan
from tillerman_controller.routing import clients
from tillerman_controller.rules import announce, membership
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerError
from tillerman_core.route import Answer
from tillerman_core.schema_changes import OnlineSchemaChange
from tillerman_core.settings.values import Address
from tillerman_core.transactions import Extract
from tillerman_service.tasks import now

_PROMOTIONS = ("failover", "switchover", "adopt")
_CANCEL_PATIENCE = _TURN_PATIENCE = 15.0
READ_PATIENCE = 20.0


@contextlib.asynccontextmanager
async def _turn(cluster: Cluster, check_first: Callable[[Situation], None] = lambda _: None) -> AsyncIterator[None]:
    """One request at a time asks for the turn, so that no crowd of them keeps the loop from a failover."""
    deadline = now() + _TURN_PATIENCE
    while cluster.turn.locked() or cluster.requests_turn.locked():
        if cluster.state.operation:
            # An operation may keep its turn for long, so the answer comes from what is stored.
            check_first(cluster.situation())
            promotion.check_may_operate(cluster.situation())
        if now() > deadline:
            raise Refused("operation_in_progress", "other requests keep the controller busy; try again")
        await asyncio.sleep(0.005)
    async with cluster.requests_turn, cluster.turn:
        yield


async def _look(cluster: Cluster) -> Situation:
    await cluster.look_when_calm()
    s = cluster.situation()
    if clash := membership.identity_clash(s):
        raise Refused("identity_clash", clash)
    if s.state.primary in s.settings.servers:
        s = healing.review(errant.review(channel_tls.review(s)))
        await cluster.save(s.state, announce.changes(cluster.state, s))
    return s


async def look_at_clients(cluster: Cluster, answers: Awaitable[Mapping[str, Answer | None]]) -> clients.Clients:
    """Outside the turn: it can take seconds, and a failover must not wait for it."""

    async def schema_changes() -> list[OnlineSchemaChange] | str:
        s = cluster.situation()
        try:
            return await cluster.databases[s.state.primary or ""].online_schema_changes() if s.primary else []
        except ServerError as error:
            return str(error)

    return clients.Clients(*await asyncio.gather(answers, schema_changes()))


async def operate(
    cluster: Cluster,
    kind: OperationKind,
    request: Request,
    dry_run: bool,
    operation_id: str | None = None,
    seen: clients.Clients | None = None,
) -> Operation:
    if kind == "errant_repair" and request.accept_errant is None and request.to:
        await read_errant(cluster, request.to)
    async with _turn(cluster, lambda s: candidates.check_target(s, request) if kind in _PROMOTIONS else None):
        s = await _look(cluster)
        try:
            plan = await _with_clients(_plan(cluster, kind, s, request), seen or clients.Clients(), request)
        except Refused as refusal:
            if kind in _PROMOTIONS and not dry_run and refusal.code != "unknown_server":
                message = f"the {kind} that {request.by} asked for was refused: {refusal}"
                await cluster.save(s.state, [Event(kind="promotion_refused", severity="warning", message=message)])
            raise
        if kind == "errant_repair":
            request = request.but(accept_errant=str(s.errant(plan.candidate)))
        return await _start(cluster, steps.new_operation(cluster, kind, request, plan, operation_id), dry_run)


async def _with_clients(planning: Awaitable[Plan], seen: clients.Clients, request: Request) -> Plan:
    try:
        plan = await planning
    except Refused as refusal:
        # The primary sees only the proxy's address, and not the other sessions that are in the way.
        if refusal.code == "primary_busy":
            try:
                clients.check(seen, request)
            except Refused as more:
                raise Refused(refusal.code, f"{refusal}. Also, {more}") from None
        raise
    return replace(plan, reasons=plan.reasons + clients.check(seen, request))


async def _start(cluster: Cluster, operation: Operation, dry_run: bool) -> Operation:
    if dry_run:
        operation = operation.but(dry_run=True).ended("succeeded", cluster.wall_clock())
        await cluster.save(cluster.state, ended=operation)
    else:
        await steps.record(cluster, operation)
    return operation


async def _plan(cluster: Cluster, kind: OperationKind, s: Situation, request: Request) -> Plan:
    if s.is_galera:
        plan = writer.plan(s, kind, request)
        if kind == "switchover":
            await _check_primary_is_free(cluster, s, request)
        return plan
    if kind == "failover":
        return await _plan_failover(cluster, s, request)
    if kind == "adopt":
        return adoption.plan_adoption(s, request)
    if kind == "switchover":
        plan = await steps.plan_for_one_that_can_lead(
            cluster, s, partial(promotion.plan_switchover, request=request), beside_repairs=True
        )
        await _check_primary_is_free(cluster, s, request)
        return plan
    name = request.to or ""
    promotion.check_may_operate(s)
    if kind == "rebuild":
        healing.check_rebuild(s, name, request)
        if s.state.pause:
            raise Refused("paused", f"a rebuild needs repair to be on; run `tillerman resume {s.name}`")
        saved = [f"{s.errant(name)} is saved to a file first"] if s.errant(name) else []
        return Plan(name, [f"all data on {name} is replaced with a copy of {s.state.primary}", *saved])
    named = None if request.accept_errant is None else GtidSet.parse(request.accept_errant)
    healing.check_repair(s, name, named)
    found = healing.finding(s, name)
    return Plan(
        name,
        [
            f"no data changed ({found.summary})"
            if named is None and found
            else f"{request.by} named the exact errant set of {name}"
        ],
    )


async def _plan_failover(cluster: Cluster, s: Situation, request: Request) -> Plan:
    plan = partial(promotion.plan_failover, request=request)
    try:
        return await steps.plan_for_one_that_can_lead(cluster, s, plan, beside_repairs=True)
    except Refused:
        # With every candidate locked, the failover waits for the best one's backlog, if it has one.
        best = plan(s)
        status = s.status(best.candidate)
        if status is None or status.has_applied(candidates.received(s, best.candidate)):
            raise
        return best


async def _check_primary_is_free(cluster: Cluster, s: Situation, request: Request) -> None:
    try:
        database = cluster.databases[s.state.primary or ""]
        blockers = await database.switchover_blockers(
            longer_than=math.inf if request.cut_clients else s.settings.drain_timeout
        )
    except ServerError as error:
        raise Refused("primary_unavailable", f"{s.state.primary}: {error}") from None
    if blockers:
        raise Refused("primary_busy", f"on {s.state.primary}, {'; '.join(blockers)}. Try again when that has ended")


async def read_errant(cluster: Cluster, name: str) -> tuple[Extract, Finding]:
    async with _turn(cluster):
        s = await _look(cluster)
    if not s.compares_gtids:
        code = "not_for_galera" if s.is_galera else "not_managed"
        raise Refused(code, f"{s.name} is not checked for errant transactions, since it is no plain GTID replication")
    if not s.errant(name):
        return Extract(), Finding(gtids="", effect="no_data")
    try:
        # Outside the turn: a failover must not wait for a long binlog.
        async with asyncio.timeout(READ_PATIENCE):
            extract, found = await cluster.errant_reader.read(healing.what_to_read(s, name, save=False))
    except (ServerError, TimeoutError) as error:
        cause = str(error) or f"no end within {READ_PATIENCE:g} s"
        raise Refused("server_unreachable", f"the binlogs of {name} could not be read: {cause}") from None
    async with _turn(cluster):
        note = cluster.state.errant_notes.get(name)
        if note and note.gtids == found.gtids and (note.finding is None or note.finding.error):
            await cluster.save(
                cluster.state.but(errant_notes=cluster.state.errant_notes | {name: note.but(finding=found)})
            )
    return extract, found


async def control(
    cluster: Cluster, change: Callable[[Situation], controls.Outcome], dry_run: bool = False
) -> tuple[Situation, Situation]:
    """Returns the situations before and after the change."""
    async with _turn(cluster):
        s, event = change(before := cluster.situation())
        if not dry_run:
            await cluster.save(s.state, [event])
        return before, s


async def cancel(cluster: Cluster, operation_id: str, by: str, dry_run: bool = False) -> None:
    """Returns once the operation has stopped, or has been given long enough to."""

    def running() -> Operation | None:
        return next(
            (
                one
                for one in (cluster.state.operation, *cluster.state.rebuilds.values())
                if one and one.id == operation_id
            ),
            None,
        )

    if running() is None:
        raise Refused("operation_ended", f"operation {operation_id} has ended already")
    if not dry_run:
        cluster.cancellations[operation_id] = by
    deadline = now() + _CANCEL_PATIENCE
    while (operation := running()) and now() < deadline:
        if operation.committed:
            raise Refused(
                "past_commit_point",
                f"{operation.target} is the primary already, so the {operation.kind} can only be finished",
            )
        if dry_run:
            return
        await asyncio.sleep(0.02)


async def add_server(
    cluster: Cluster, request: Request, entry: AddedServer, may_rebuild: bool, dry_run: bool
) -> tuple[str | None, Operation | None]:
    """Returns why it has to be rebuilt, and that rebuild."""
    name = request.to or ""
    listed = cluster.from_file.servers.get(name)
    controls.check_new_server(cluster.situation(), name, entry, listed)
    database = cluster.surroundings.connect(Address(entry.host, entry.port))
    try:
        status = await database.status()
    except ServerError as error:
        raise Refused(
            "server_unreachable", f"{name}: {error}. It needs the account {cluster.settings.user!r}"
        ) from None
    finally:
        database.close()
    async with _turn(cluster):
        s = await _look(cluster)
        controls.check_new_server(s, name, entry, listed)
        reason = controls.plan_addition(s, name, status, may_rebuild)
        if dry_run:
            return reason, None
        s, event = controls.add_server(s, request.by, name, entry, status, to_rebuild=reason is not None)
        rebuild = steps.new_operation(cluster, "rebuild", request, Plan(name, [reason])) if reason else None
        await cluster.save(s.state.but(rebuilds=s.state.rebuilds | ({name: rebuild} if rebuild else {})), [event])
        return reason, rebuild
