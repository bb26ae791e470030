"""What people ask of a cluster. Each request is checked against a fresh poll of the servers."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace

from tillerman_controller.cluster import controls, members, topologies
from tillerman_controller.model.errant import Finding
from tillerman_controller.model.events import Event
from tillerman_controller.model.members import AddedServer
from tillerman_controller.model.operation import Operation, OperationKind, Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.operations import writes
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.operations.run import new_operation
from tillerman_controller.replication.decide import candidates, channel_tls, errant, errant_notes
from tillerman_controller.routing import clients
from tillerman_controller.rules import announce, membership, permission
from tillerman_core.errors import Refused
from tillerman_core.observation import ServerError
from tillerman_core.refusals import Refusal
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
    """Take the cluster's lock. Only one request at a time queues for it, so many requests cannot delay a failover."""
    deadline = now() + _TURN_PATIENCE
    while cluster.turn.locked() or cluster.requests_turn.locked():
        if cluster.state.operation:
            # An operation may hold the lock for a long time, so refuse from the stored state without waiting.
            check_first(cluster.situation())
            permission.check_may_operate(cluster.situation())
        if now() > deadline:
            raise Refusal.CONTROLLER_IS_BUSY()
        await asyncio.sleep(0.005)
    async with cluster.requests_turn, cluster.turn:
        yield


async def _look(cluster: Cluster) -> Situation:
    await cluster.look_when_calm()
    situation = cluster.situation()
    if clash := membership.identity_clash(situation):
        raise Refusal.IDENTITY_CLASH(clash=clash)
    if situation.state.primary in situation.settings.servers:
        situation = errant_notes.review(errant.review(channel_tls.review(situation)))
        await cluster.save(situation.state, announce.changes(cluster.state, situation))
    return situation


async def look_at_clients(cluster: Cluster, answers: Awaitable[Mapping[str, Answer | None]]) -> clients.Clients:
    """Gather sessions and schema changes without the lock, because that can take seconds and would delay a failover."""

    async def schema_changes() -> list[OnlineSchemaChange] | str:
        situation = cluster.situation()
        try:
            return await cluster.databases[situation.primary_name].online_schema_changes() if situation.primary else []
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
    async with _turn(
        cluster, lambda situation: candidates.check_target(situation, request) if kind in _PROMOTIONS else None
    ):
        situation = await _look(cluster)
        try:
            plan = await _with_clients(_plan(cluster, kind, situation, request), seen or clients.Clients(), request)
        except Refused as refusal:
            if kind in _PROMOTIONS and not dry_run and refusal.code != "unknown_server":
                message = f"the {kind} that {request.by} asked for was refused: {refusal}"
                await cluster.save(
                    situation.state, [Event(kind="promotion_refused", severity="warning", message=message)]
                )
            raise
        if kind == "errant_repair":
            request = replace(request, accept_errant=str(situation.errant(plan.candidate)))
        return await _start(cluster, new_operation(cluster.situation(), kind, request, plan, operation_id), dry_run)


async def _with_clients(planning: Awaitable[Plan], seen: clients.Clients, request: Request) -> Plan:
    try:
        plan = await planning
    except Refused as refusal:
        # Add the proxies' findings, because the primary sees only the proxy's address and misses other sessions.
        if refusal.code == "primary_busy":
            try:
                clients.check(seen, request)
            except Refused as more:
                raise Refusal.PRIMARY_AND_CLIENTS_BUSY.around(refusal, more=more) from None
        raise
    return replace(plan, choice=plan.choice + clients.check(seen, request))


async def _start(cluster: Cluster, operation: Operation, dry_run: bool) -> Operation:
    if dry_run:
        operation = replace(operation, dry_run=True).ended("succeeded", cluster.wall_clock())
        await cluster.save(cluster.state, ended=operation)
    else:
        await cluster.save(cluster.state.recording(operation))
    return operation


async def _plan(cluster: Cluster, kind: OperationKind, situation: Situation, request: Request) -> Plan:
    permission.check_epoch(situation, request)
    plan = await topologies.of(situation.settings).plan(cluster, situation, kind, request)
    if kind == "switchover":
        await writes.check_primary_is_free(cluster, situation, request)
    return plan


async def read_errant(cluster: Cluster, name: str) -> tuple[Extract, Finding]:
    async with _turn(cluster):
        situation = await _look(cluster)
    situation.topology.check_offers(situation, "the errant check")
    if not situation.errant(name):
        return Extract(), Finding(gtids="", effect="no_data")
    try:
        # Read without the lock, because a failover must not wait for a long binlog.
        async with asyncio.timeout(READ_PATIENCE):
            extract, found = await cluster.errant_reader.read(errant_notes.what_to_read(situation, name, save=False))
    except (ServerError, TimeoutError) as error:
        cause = str(error) or f"no end within {READ_PATIENCE:g} s"
        raise Refusal.BINLOGS_UNREADABLE(server=name, cause=cause) from None
    async with _turn(cluster):
        await cluster.save(cluster.state.with_parts(cluster.state.errant.with_finding(name, found)))
    return extract, found


async def control(
    cluster: Cluster, change: Callable[[Situation], controls.Outcome], dry_run: bool = False
) -> tuple[Situation, Situation]:
    """Returns the situations before and after the change."""
    async with _turn(cluster):
        situation, event = change(before := cluster.situation())
        if not dry_run:
            await cluster.save(situation.state, [event])
        return before, situation


async def cancel(cluster: Cluster, operation_id: str, by: str, dry_run: bool = False) -> None:
    """Cancel an operation. Return once it has stopped, or after `_CANCEL_PATIENCE` seconds."""

    def running() -> Operation | None:
        operations = filter(None, (cluster.state.operation, *cluster.state.rebuilds.running.values()))
        return next((operation for operation in operations if operation.id == operation_id), None)

    if running() is None:
        raise Refusal.OPERATION_ENDED(operation=operation_id)
    if not dry_run:
        cluster.cancellations[operation_id] = by
    deadline = now() + _CANCEL_PATIENCE
    while (operation := running()) and now() < deadline:
        if operation.committed:
            raise Refusal.PAST_COMMIT_POINT(server=operation.target, kind=operation.kind)
        if dry_run:
            return
        await asyncio.sleep(0.02)


async def add_server(
    cluster: Cluster, request: Request, entry: AddedServer, may_rebuild: bool, dry_run: bool
) -> tuple[str | None, Operation | None]:
    """Add a server. Return why it needs a rebuild and that rebuild's operation, each None if there is none."""
    name = request.to or ""
    listed = cluster.from_file.servers.get(name)
    members.check_new_server(cluster.situation(), name, entry, listed)
    database = cluster.dependencies.connect(Address(entry.host, entry.port))
    try:
        status = await database.status()
    except ServerError as error:
        raise Refusal.NEW_SERVER_UNREACHABLE(server=name, error=error, user=cluster.settings.user) from None
    finally:
        database.close()
    async with _turn(cluster):
        situation = await _look(cluster)
        members.check_new_server(situation, name, entry, listed)
        reason = members.plan_addition(situation, name, status, may_rebuild)
        if dry_run:
            return reason, None
        situation, event = members.add_server(situation, request.by, name, entry, status, to_rebuild=reason is not None)
        rebuild = new_operation(cluster.situation(), "rebuild", request, Plan(name, [reason])) if reason else None
        await cluster.save(situation.state.recording(rebuild) if rebuild else situation.state, [event])
        return reason, rebuild
