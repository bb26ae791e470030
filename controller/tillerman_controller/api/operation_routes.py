"""The REST routes that start an operation, or stop one."""

from dataclasses import dataclass
from typing import Annotated

import fastapi
from fastapi import Depends, Response

from tillerman_controller.api import bodies
from tillerman_controller.api.audit import TheOperationId, changing_router
from tillerman_controller.api.context import By, TheCluster, TheContext, TheServer, TheToken, unscoped
from tillerman_controller.api.history_routes import get_operation
from tillerman_controller.api.views import AdditionDocument
from tillerman_controller.cluster import requests
from tillerman_controller.model.members import AddedServer
from tillerman_controller.model.operation import Operation, OperationKind, Request
from tillerman_controller.routing.clients import Clients

router = changing_router("Operations")


@dataclass
class _Starter:
    context: TheContext
    cluster: TheCluster
    by: By
    operation_id: TheOperationId
    response: Response

    async def start(self, kind: OperationKind, dry_run: bool, request: Request) -> Operation:
        chosen_id = None if dry_run else self.operation_id
        operation = await self.context.store.operation(chosen_id) if chosen_id else None
        if operation is None:
            seen = await self._look_at_clients() if kind == "switchover" else None
            operation = await requests.operate(self.cluster, kind, request, dry_run, chosen_id, seen)
        self.response.headers["Location"] = f"/v1/operations/{operation.id}"
        return operation

    async def _look_at_clients(self) -> Clients | None:
        if self.cluster.state.operation or not self.cluster.settings.managed:
            return None  # It is about to be refused.
        return await requests.look_at_clients(self.cluster, self.context.links.ask_about_sessions(self.cluster))


Starter = Annotated[_Starter, Depends()]


@router.post("/clusters/{name}/switchover", status_code=202)
async def switchover(starter: Starter, body: bodies.SwitchoverBody | None = None) -> Operation:
    """Move the primary role from a working primary to a replica."""
    body = body or bodies.SwitchoverBody()
    return await starter.start("switchover", body.dry_run, body.request(starter.by))


@router.post("/clusters/{name}/failover", status_code=202)
async def failover(starter: Starter, body: bodies.PromotionBody | None = None) -> Operation:
    """Promote a replica in place of a dead or stalled primary."""
    body = body or bodies.PromotionBody()
    return await starter.start("failover", body.dry_run, body.request(starter.by))


@router.post("/clusters/{name}/adopt", status_code=202)
async def adopt(starter: Starter, body: bodies.AdoptionBody) -> Operation:
    """Take a server that was promoted by hand as the primary, after the errant check."""
    return await starter.start("adopt", body.dry_run, body.request(starter.by))


@router.post("/clusters/{name}/servers/{server}/errant/repair", status_code=202)
async def repair_errant(starter: Starter, server: TheServer, body: bodies.ErrantRepairBody | None = None) -> Operation:
    """Clear errant transactions that changed no data, or exactly `gtids`. No row is changed."""
    body = body or bodies.ErrantRepairBody()
    return await starter.start(
        "errant_repair", body.dry_run, Request(by=starter.by, to=server, accept_errant=body.gtids)
    )


@router.post("/clusters/{name}/servers/{server}/rebuild", status_code=202)
async def rebuild(starter: Starter, server: TheServer, body: bodies.RebuildBody | None = None) -> Operation:
    """Replace all of a server's data with a copy of a fit replica's, or else of the primary's."""
    body = body or bodies.RebuildBody()
    request = Request(by=starter.by, to=server, donor=body.donor, accept_data_loss=body.accept_data_loss)
    return await starter.start("rebuild", body.dry_run, request)


@router.post("/clusters/{name}/servers/{server}/rewind", status_code=202)
async def rewind(starter: Starter, server: TheServer, body: bodies.RewindBody | None = None) -> Operation:
    """Save a server's errant transactions, and undo them from its binlogs. It rejoins with no copy."""
    body = body or bodies.RewindBody()
    request = Request(by=starter.by, to=server, accept_data_loss=body.accept_data_loss)
    return await starter.start("rewind", body.dry_run, request)


@router.post("/clusters/{name}/servers", dependencies=[fastapi.Depends(unscoped)])
async def add_server(cluster: TheCluster, by: By, body: bodies.NewServerBody) -> AdditionDocument:
    """Add a read-only server. It catches up from the binlogs if it can, and is rebuilt if not."""
    entry = AddedServer(
        **body.model_dump(exclude={"name", "spare", "rebuild", "dry_run"}), weight=0 if body.spare else 1
    )
    reason, operation = await requests.add_server(
        cluster, Request(by=by, to=body.name), entry, body.rebuild, body.dry_run
    )
    return AdditionDocument(rebuild_reason=reason, rebuild=operation)


@router.post("/operations/{operation_id}/cancel")
async def cancel(
    context: TheContext, token: TheToken, call: fastapi.Request, operation_id: str, body: bodies.Body | None = None
) -> Operation:
    """Stop an operation before its commit point. It answers once that has stopped, or after 15 s."""
    operation = await get_operation(context, token, operation_id)
    context.check_is_known(operation.cluster, token)
    cluster = await context.led_cluster(operation.cluster, call)
    await requests.cancel(cluster, operation_id, token.name, bool(body and body.dry_run))
    return await get_operation(context, token, operation_id)
