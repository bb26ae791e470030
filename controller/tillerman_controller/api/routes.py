"""The REST routes that read the present."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel, Field

from tillerman_controller.api import metrics, overview, problems, views
from tillerman_controller.api.context import TheCluster, TheContext, TheName, TheServer, TheToken, operator, reader
from tillerman_controller.api.problems import Problem
from tillerman_controller.api.views import ClusterDocument, ClusterList, ErrantDocument, ForecastDocument
from tillerman_controller.cluster import requests
from tillerman_controller.cluster.trend import Reading
from tillerman_core.gtid import GtidSet
from tillerman_core.settings.controller import Role
from tillerman_service import runbook
from tillerman_service.metrics import CONTENT_TYPE

READING = problems.responses(401, 403, 404, 422, 429, 503)
router = APIRouter(tags=["The present"], dependencies=[Depends(reader)], responses=READING)


class Caller(BaseModel):
    name: str
    role: Role
    clusters: list[str] | None = Field(description="Null stands for all")


class TrendDocument(BaseModel):
    readings: list[Reading]


class GtidDocument(BaseModel):
    gtids: str


class RunbookDocument(BaseModel):
    entries: dict[str, str]


@router.get("/v1/clusters")
async def list_clusters(context: TheContext, token: TheToken, request: Request) -> ClusterList:
    """Every cluster, the worst first."""
    documents = await overview.documents(context, request, context.clusters_of(token))
    return ClusterList(
        clusters=sorted(documents, key=lambda document: ("page", "warning", "ok").index(document.health))
    )


@router.get("/v1/clusters/{name}")
async def get_cluster(context: TheContext, name: TheName, request: Request) -> ClusterDocument:
    """Its servers and proxy hosts, what is wrong, and whether a failover could succeed now."""
    for document in await overview.documents(context, request, [name]):
        return document
    raise Problem(503, "no_leader", context.why_no_leader(name))


@router.get("/v1/clusters/{name}/forecast")
async def get_forecast(cluster: TheCluster) -> ForecastDocument:
    """What would happen if the primary died now."""
    return views.describe_forecast(cluster.situation())


@router.get("/v1/clusters/{name}/trend")
async def get_trend(context: TheContext, cluster: TheCluster) -> TrendDocument:
    """Lag and readiness for each second of the last five minutes, or since the controller started."""
    led_cluster = context.leadership.led.get(cluster.name)
    return TrendDocument(readings=list(led_cluster.trend.readings) if led_cluster else [])


@router.get(
    "/v1/clusters/{name}/servers/{server}/errant", dependencies=[Depends(operator)], responses=problems.responses(409)
)
async def show_errant(cluster: TheCluster, server: TheServer) -> ErrantDocument:
    """The first 1,000 errant transactions. For operators only, since statements hold the application's data."""
    extract, found = await requests.read_errant(cluster, server)
    return views.describe_errant(cluster.situation(), server, found.gtids, extract)


@router.get("/v1/caller")
async def get_caller(token: TheToken) -> Caller:
    """Whose token this is."""
    return Caller(name=token.name, role=token.role, clusters=token.clusters)


@router.get("/v1/gtid/subtract")
async def subtract_gtids(
    a: Annotated[str, Query(examples=["0-1-9,0-2-3"])], b: Annotated[str, Query(examples=["0-1-9"])]
) -> GtidDocument:
    """The transactions of `a` that `b` lacks."""
    return GtidDocument(gtids=str(GtidSet.parse(a) - GtidSet.parse(b)))


@router.get("/v1/runbook")
async def get_runbook() -> RunbookDocument:
    """Each entry as Markdown, by the name that alerts give it."""
    return RunbookDocument(entries=runbook.entries())


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(context: TheContext, token: TheToken) -> Response:
    """In Prometheus's text format, for the clusters that this controller leads."""
    led = [led_cluster for name, led_cluster in context.leadership.led.items() if token.covers(name)]
    text = await metrics.scrape([led_cluster.cluster for led_cluster in led], context.leadership)
    return Response(text, media_type=CONTENT_TYPE)
