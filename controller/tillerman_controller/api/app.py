"""The REST routes."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from fastapi import Depends, FastAPI, Header, Path, Query, Response, WebSocket

from tillerman_controller.api import problems
from tillerman_controller.api.agent_link import AgentLinks
from tillerman_controller.api.problems import Problem
from tillerman_controller.api.tokens import holder_of
from tillerman_controller.api.views import (
    ClusterDocument,
    ClusterList,
    ErrantRepairBody,
    EventPage,
    PromotionBody,
    describe_cluster,
)
from tillerman_controller.runner import Runner
from tillerman_controller.state import Operation, OperationKind, Request
from tillerman_controller.store.interface import Store
from tillerman_core.settings.controller import TokenSettings


def create_app(runners: Mapping[str, Runner], store: Store, tokens: Sequence[TokenSettings]) -> FastAPI:
    app = FastAPI(title="tillerman", docs_url=None, redoc_url=None, openapi_url=None)
    problems.install(app)
    links = AgentLinks({name: runner.cluster for name, runner in runners.items()})

    async def reader(authorization: Annotated[str | None, Header()] = None) -> None:
        holder_of(tokens, authorization, "viewer", "operator")

    async def operator(authorization: Annotated[str | None, Header()] = None) -> str:
        return holder_of(tokens, authorization, "operator").name

    def runner_of(name: str) -> Runner:
        if name not in runners:
            raise Problem(404, "unknown_cluster", f"there is no cluster {name!r}; there are: {', '.join(runners)}")
        return runners[name]

    def describe(name: str) -> ClusterDocument:
        cluster = runner_of(name).cluster
        return describe_cluster(cluster.situation(), cluster.problems)

    async def start(name: str, kind: OperationKind, request: Request, dry_run: bool, response: Response) -> Operation:
        operation = await runner_of(name).request(kind, request, dry_run)
        response.headers["Location"] = f"/v1/operations/{operation.id}"
        return operation

    async def promote(
        name: str, kind: OperationKind, by: str, body: PromotionBody | None, response: Response
    ) -> Operation:
        body = body or PromotionBody()
        request = Request(by=by, to=body.to, accept_errant=body.accept_errant, accept_data_loss=body.accept_data_loss)
        return await start(name, kind, request, body.dry_run, response)

    @app.get("/v1/clusters", dependencies=[Depends(reader)])
    async def list_clusters() -> ClusterList:
        return ClusterList(clusters=[describe(name) for name in runners])

    @app.get("/v1/clusters/{name}", dependencies=[Depends(reader)])
    async def get_cluster(name: str) -> ClusterDocument:
        return describe(name)

    @app.post("/v1/clusters/{name}/switchover", status_code=202)
    async def switchover(
        name: str, by: Annotated[str, Depends(operator)], response: Response, body: PromotionBody | None = None
    ) -> Operation:
        return await promote(name, "switchover", by, body, response)

    @app.post("/v1/clusters/{name}/failover", status_code=202)
    async def failover(
        name: str, by: Annotated[str, Depends(operator)], response: Response, body: PromotionBody | None = None
    ) -> Operation:
        return await promote(name, "failover", by, body, response)

    @app.post("/v1/clusters/{name}/servers/{server}/errant/repair", status_code=202)
    async def repair_errant(
        name: str, server: str, by: Annotated[str, Depends(operator)], response: Response, body: ErrantRepairBody
    ) -> Operation:
        if server not in runner_of(name).cluster.settings.servers:
            raise Problem(404, "unknown_server", f"{name} has no server {server!r}")
        request = Request(by=by, to=server, accept_errant=body.gtids)
        return await start(name, "errant_repair", request, body.dry_run, response)

    @app.get("/v1/operations/{operation_id}", dependencies=[Depends(reader)])
    async def get_operation(operation_id: str) -> Operation:
        operation = await store.operation(operation_id)
        if operation is None:
            raise Problem(404, "unknown_operation", f"there is no operation {operation_id!r}")
        return operation

    @app.get("/v1/events", dependencies=[Depends(reader)])
    async def list_events(
        cluster: str | None = None,
        before: Annotated[int | None, Query(ge=1, lt=2**63)] = None,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    ) -> EventPage:
        events = await store.events(cluster, before, limit + 1)
        return EventPage(events=events[:limit], next=events[limit - 1].id if len(events) > limit else None)

    @app.websocket("/v1/agents/{name}/link")
    async def agent_link(socket: WebSocket, name: Annotated[str, Path(pattern=r"^[\w.-]{1,63}$")]) -> None:
        try:
            holder_of(tokens, socket.headers.get("authorization"), "agent")
        except Problem:
            await socket.close()
            return
        await links.serve(name, socket)

    return app
