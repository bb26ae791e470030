"""What the routes depend on: who is calling, and about which cluster and server."""

import asyncio
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Path, Query, Request, Response, Security
from fastapi.security import HTTPBearer
from starlette.requests import HTTPConnection

from tillerman_controller.api import problems
from tillerman_controller.api.agent_link import AgentLinks
from tillerman_controller.api.peers import FORWARDED, Elsewhere, Peers
from tillerman_controller.api.problems import Problem
from tillerman_controller.api.tokens import TokenCheck
from tillerman_controller.api.views import ClusterDocument
from tillerman_controller.cluster.leadership import Leadership
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.store.interface import Page, Store
from tillerman_core.settings.controller import TokenSettings
from tillerman_service.tasks import first_of, now

LARGEST_ID = 2**53
# Longer than a handover.
_LEADER_PATIENCE = 1.0
_FORWARD_PATIENCE = 45.0


@dataclass(frozen=True)
class Context:
    leadership: Leadership
    links: AgentLinks
    gate: TokenCheck
    peers: Peers
    # By cluster: the newest look at one that nobody leads, and when it began.
    glances: dict[str, tuple[float, asyncio.Task[ClusterDocument]]] = field(default_factory=dict)

    @property
    def store(self) -> Store:
        return self.leadership.store

    def clusters_of(self, token: TokenSettings) -> list[str]:
        return [name for name in self.leadership.settings.clusters if token.covers(name)]

    def check_is_known(self, name: str, token: TokenSettings) -> None:
        """One that the token does not cover is as one that does not exist."""
        if name not in (known := self.clusters_of(token)):
            raise Problem(404, "unknown_cluster", f"there is no cluster {name!r}; there are: {', '.join(known)}")

    async def find_leader(self, name: str) -> Cluster | str | None:
        """The cluster, if it is led from here; or its leader's URL."""
        deadline = now() + _LEADER_PATIENCE
        while True:
            if (led_cluster := self.leadership.led.get(name)) and not led_cluster.hand_over.is_set():
                await led_cluster.cluster.until_first_look()
                return led_cluster.cluster
            if (url := self.leadership.elections.standing.leader_url(name)) or now() > deadline:
                return url
            await asyncio.sleep(0.01)

    async def led_cluster(self, name: str, request: Request) -> Cluster:
        found = await self.find_leader(name)
        if isinstance(found, Cluster):
            if request.method not in ("GET", "HEAD"):
                found.asked_at = now()
            return found
        if found and FORWARDED not in request.headers:
            raise Elsewhere(name, found)
        raise Problem(503, "no_leader", self.why_no_leader(name))

    def why_no_leader(self, name: str) -> str:
        if cause := self.leadership.alarm.cause(name):
            return f"no controller leads {name}, so nothing is promoted or repaired: {cause}"
        return f"no leader of {name} answers just now. Another takes over within {self.leadership.settings.lease} s"


async def context_of(connection: HTTPConnection) -> Context:
    context: Context = connection.app.state.context
    return context


async def pass_on(request: Request, elsewhere: Exception) -> Response:
    """A leader that is frozen is waited for only until it has been replaced."""
    assert isinstance(elsewhere, Elsewhere)
    context = await context_of(request)

    async def until_replaced() -> None:
        while context.leadership.elections.standing.leader_url(elsewhere.cluster) == elsewhere.url:
            await asyncio.sleep(0.1)
        await asyncio.sleep(_LEADER_PATIENCE)

    asking = asyncio.ensure_future(context.peers.ask(elsewhere.url, request, _FORWARD_PATIENCE))
    await first_of(asking, until_replaced())
    if not asking.cancelled() and (answer := asking.result()):
        return answer
    message = f"{context.why_no_leader(elsewhere.cluster)}. The old one may have acted; repeat the request with its key"
    return await problems.answer(request, Problem(503, "no_leader", message))


TheContext = Annotated[Context, Depends(context_of)]
# It only names the scheme in the OpenAPI document. The errors are our own.
_Bearer = Annotated[object, Security(HTTPBearer(scheme_name="token", auto_error=False))]


async def reader(context: TheContext, request: Request, _: _Bearer) -> TokenSettings:
    return context.gate.holder_of(request, "viewer", "operator")


async def operator(context: TheContext, request: Request, _: _Bearer) -> str:
    return context.gate.holder_of(request, "operator").name


TheToken = Annotated[TokenSettings, Depends(reader)]


async def unscoped(token: TheToken) -> None:
    """For what touches every cluster."""
    if token.clusters is not None:
        raise Problem(403, "scope_forbids", "this needs a token that is not limited to some clusters")


async def _page(
    cluster: Annotated[str | None, Query(max_length=63, description="Only this cluster's")] = None,
    before: Annotated[int | None, Query(ge=1, le=LARGEST_ID, description="The `next` of the page before")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Page:
    return Page(cluster, limit, before)


async def _name(context: TheContext, token: TheToken, name: Annotated[str, Path(description="The cluster")]) -> str:
    context.check_is_known(name, token)
    return name


TheName = Annotated[str, Depends(_name)]


async def _cluster(context: TheContext, request: Request, name: TheName) -> Cluster:
    return await context.led_cluster(name, request)


TheCluster = Annotated[Cluster, Depends(_cluster)]


async def _server(cluster: TheCluster, server: str) -> str:
    if server not in cluster.settings.servers:
        servers = ", ".join(cluster.settings.servers)
        raise Problem(404, "unknown_server", f"{cluster.name} has no server {server!r}; its servers are {servers}")
    return server


ThePage = Annotated[Page, Depends(_page)]
TheServer = Annotated[str, Depends(_server)]
By = Annotated[str, Depends(operator)]
