"""The clusters' documents, from wherever each is led. One that nobody leads is looked at from here."""

import asyncio
from collections.abc import Sequence

from fastapi import Request

from tillerman_controller.alerts.store_alarm import KIND
from tillerman_controller.api import views
from tillerman_controller.api.context import Context
from tillerman_controller.api.pacing import in_turns
from tillerman_controller.api.peers import FORWARDED
from tillerman_controller.api.views import ClusterDocument, ClusterList, Readiness
from tillerman_controller.model.events import Event
from tillerman_controller.operations.cluster import Cluster
from tillerman_service.tasks import now

_PEER_PATIENCE = 2.0
_GLANCE_LASTS = 2.0


def _describe(context: Context, cluster: Cluster) -> ClusterDocument:
    """While its store fails, a cluster is taken up again and again, and so is sometimes led."""
    if cause := context.leadership.alarm.cause(cluster.name):
        fault = Event(kind=KIND, severity="page", message=cause)
        return _unable(cluster, fault, "its store fails", cluster.dependencies.leader)
    return views.describe_cluster(cluster.situation(), cluster.wrong, cluster.dependencies.leader)


def _unable(cluster: Cluster, fault: Event, reason: str, leader: str | None = None) -> ClusterDocument:
    document = views.describe_cluster(cluster.situation(), [fault, *cluster.wrong], leader)
    not_ready = Readiness(ready=False, reasons=[reason], candidate=None, expected_outage_seconds=None)
    return document.model_copy(update={"protected": False, "failover_ready": not_ready})


async def documents(context: Context, request: Request, names: Sequence[str]) -> list[ClusterDocument]:
    """A request from another controller gets only those that are led from here."""
    if FORWARDED in request.headers:
        names = [name for name in names if name in context.leadership.led]
    leaders = await asyncio.gather(*map(context.find_leader, names))
    led = [leader for leader in leaders if isinstance(leader, Cluster)]
    found = {cluster.name: _describe(context, cluster) async for cluster in in_turns(led)}
    if FORWARDED not in request.headers:
        for own in await asyncio.gather(
            *(_of_peer(context, request, url) for url in set(leaders) if isinstance(url, str))
        ):
            found = {document.name: document for document in own} | found
        unled = [name for name in names if name not in found]
        found |= zip(unled, await asyncio.gather(*(_glance(context, name) for name in unled)), strict=True)
    return [found[name] for name in names if name in found]


async def _of_peer(context: Context, request: Request, url: str) -> list[ClusterDocument]:
    answer = await context.peers.ask(url, request, _PEER_PATIENCE)
    if answer is None or answer.status_code != 200:
        return []
    try:
        if "name" in request.path_params:
            return [ClusterDocument.model_validate_json(bytes(answer.body))]
        return ClusterList.model_validate_json(bytes(answer.body)).clusters
    except ValueError:
        return []


async def _glance(context: Context, name: str) -> ClusterDocument:
    """Requests share one, so that a crowd of them opens no crowd of connections."""
    began_at, looking = context.glances.get(name, (0.0, None))
    if looking is None or (looking.done() and now() - began_at >= _GLANCE_LASTS):
        context.glances[name] = (now(), looking := asyncio.create_task(_look(context, name)))
    return await asyncio.shield(looking)


async def _look(context: Context, name: str) -> ClusterDocument:
    async with context.leadership.glance(name) as cluster:
        why, is_failing = context.why_no_leader(name), context.leadership.alarm.cause(name)
        fault = Event(kind=KIND, severity="page" if is_failing else "warning", message=why)
        return _unable(cluster, fault, "it has no leader")
