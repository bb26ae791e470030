"""The REST routes."""

from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from tillerman_controller import requests
from tillerman_controller.api import bodies, views
from tillerman_controller.api.context import By, TheCluster, TheContext, TheServer, operator, reader
from tillerman_controller.api.problems import Problem
from tillerman_controller.api.views import AdditionDocument, ClusterDocument, ClusterList, ErrantDocument, EventPage
from tillerman_controller.cluster import Cluster
from tillerman_controller.decide import controls
from tillerman_controller.decide.situation import Situation
from tillerman_controller.state import AddedServer, Operation, OperationKind, Request
from tillerman_core.gtid import GtidSet

reading = APIRouter(prefix="/v1", dependencies=[Depends(reader)])
acting = APIRouter(prefix="/v1", dependencies=[Depends(operator)])

_SERVER = "/clusters/{name}/servers/{server}"


def _describe(cluster: Cluster) -> ClusterDocument:
    return views.describe_cluster(cluster.situation(), cluster.problems)


@reading.get("/clusters")
async def list_clusters(context: TheContext) -> ClusterList:
    return ClusterList(clusters=[_describe(cluster) for cluster in context.clusters.values()])


@reading.get("/clusters/{name}")
async def get_cluster(cluster: TheCluster) -> ClusterDocument:
    return _describe(cluster)


@reading.get("/operations/{operation_id}")
async def get_operation(context: TheContext, operation_id: str) -> Operation:
    operation = await context.store.operation(operation_id)
    if operation is None:
        raise Problem(404, "unknown_operation", f"there is no operation {operation_id!r}")
    return operation


@reading.get("/events")
async def list_events(
    context: TheContext,
    cluster: str | None = None,
    before: Annotated[int | None, Query(ge=1, lt=2**63)] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> EventPage:
    events = await context.store.events(cluster, before, limit + 1)
    return EventPage(events=events[:limit], next=events[limit - 1].id if len(events) > limit else None)


async def _operate(
    cluster: Cluster, kind: OperationKind, request: Request, dry_run: bool, response: Response
) -> Operation:
    operation = await requests.operate(cluster, kind, request, dry_run)
    response.headers["Location"] = f"/v1/operations/{operation.id}"
    return operation


async def _promote(
    cluster: Cluster, kind: OperationKind, by: str, body: bodies.PromotionBody | None, response: Response
) -> Operation:
    body = body or bodies.PromotionBody()
    return await _operate(cluster, kind, Request(by=by, **body.model_dump(exclude={"dry_run"})), body.dry_run, response)


async def _control(cluster: Cluster, change: Callable[[Situation], controls.Outcome]) -> ClusterDocument:
    await requests.control(cluster, change)
    return _describe(cluster)


@acting.post("/clusters/{name}/switchover", status_code=202)
async def switchover(
    cluster: TheCluster, by: By, response: Response, body: bodies.PromotionBody | None = None
) -> Operation:
    return await _promote(cluster, "switchover", by, body, response)


@acting.post("/clusters/{name}/failover", status_code=202)
async def failover(
    cluster: TheCluster, by: By, response: Response, body: bodies.PromotionBody | None = None
) -> Operation:
    return await _promote(cluster, "failover", by, body, response)


@acting.post("/clusters/{name}/adopt", status_code=202)
async def adopt(cluster: TheCluster, by: By, response: Response, body: bodies.AdoptionBody) -> Operation:
    return await _promote(cluster, "adopt", by, body, response)


@acting.post("/operations/{operation_id}/cancel")
async def cancel(context: TheContext, by: By, operation_id: str) -> Operation:
    operation = await get_operation(context, operation_id)
    if operation.cluster not in context.clusters:
        raise Problem(404, "unknown_cluster", f"there is no cluster {operation.cluster!r} any more")
    await requests.cancel(context.clusters[operation.cluster], operation_id, by)
    return await get_operation(context, operation_id)


@acting.post("/clusters/{name}/pause")
async def pause(cluster: TheCluster, by: By, body: bodies.PauseBody) -> ClusterDocument:
    return await _control(cluster, lambda s: controls.pause(s, by, body.reason, body.duration))


@acting.post("/clusters/{name}/resume")
async def resume(cluster: TheCluster, by: By) -> ClusterDocument:
    return await _control(cluster, lambda s: controls.resume(s, by))


@acting.post("/clusters/{name}/cooldown/clear")
async def clear_cooldown(cluster: TheCluster, by: By) -> ClusterDocument:
    return await _control(cluster, lambda s: controls.clear_cooldown(s, by))


@acting.post("/clusters/{name}/errant/ack")
async def acknowledge_errant(cluster: TheCluster, by: By, body: bodies.ErrantAckBody) -> ClusterDocument:
    return await _control(cluster, lambda s: controls.silence_errant(s, by, GtidSet.parse(body.gtids)))


# For operators only, though it changes nothing: statements hold the application's data.
@acting.get(f"{_SERVER}/errant")
async def show_errant(cluster: TheCluster, server: TheServer) -> ErrantDocument:
    extract, found = await requests.read_errant(cluster, server)
    return views.describe_errant(cluster.situation(), server, found.gtids, extract)


@acting.post(f"{_SERVER}/errant/repair", status_code=202)
async def repair_errant(
    cluster: TheCluster, server: TheServer, by: By, response: Response, body: bodies.ErrantRepairBody | None = None
) -> Operation:
    body = body or bodies.ErrantRepairBody()
    return await _operate(
        cluster, "errant_repair", Request(by=by, to=server, accept_errant=body.gtids), body.dry_run, response
    )


@acting.post(f"{_SERVER}/rebuild", status_code=202)
async def rebuild(
    cluster: TheCluster, server: TheServer, by: By, response: Response, body: bodies.RebuildBody | None = None
) -> Operation:
    body = body or bodies.RebuildBody()
    return await _operate(
        cluster, "rebuild", Request(by=by, to=server, accept_data_loss=body.accept_data_loss), body.dry_run, response
    )


@acting.post(f"{_SERVER}/maintenance")
async def begin_maintenance(
    cluster: TheCluster, server: TheServer, by: By, body: bodies.MaintenanceBody
) -> ClusterDocument:
    request = Request(by=by, to=server, accept_data_loss=body.accept_data_loss)
    return await _control(cluster, lambda s: controls.begin_maintenance(s, request, body.reason, body.duration))


@acting.delete(f"{_SERVER}/maintenance")
async def end_maintenance(cluster: TheCluster, server: TheServer, by: By) -> ClusterDocument:
    return await _control(cluster, lambda s: controls.end_maintenance(s, by, server))


@acting.post("/clusters/{name}/servers")
async def add_server(cluster: TheCluster, by: By, body: bodies.NewServerBody) -> AdditionDocument:
    entry = AddedServer(**body.model_dump(include=set(AddedServer.model_fields)), weight=0 if body.spare else 1)
    reason, operation = await requests.add_server(
        cluster, Request(by=by, to=body.name), entry, body.rebuild, body.dry_run
    )
    return AdditionDocument(rebuild_reason=reason, rebuild=operation)


@acting.delete(_SERVER, status_code=202)
async def remove_server(
    cluster: TheCluster, server: TheServer, by: By, accept_data_loss: bool = False
) -> ClusterDocument:
    request = Request(by=by, to=server, accept_data_loss=accept_data_loss)
    return await _control(cluster, lambda s: controls.remove_server(s, request))
