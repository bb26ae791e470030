"""The application: the REST routes, and the agents' link."""

from typing import Annotated

from fastapi import FastAPI, Path, WebSocket

from tillerman_controller.api import problems, routes
from tillerman_controller.api.agent_link import AgentLinks
from tillerman_controller.api.context import Context
from tillerman_controller.api.problems import Problem
from tillerman_controller.api.tokens import holder_of


def create_app(context: Context) -> FastAPI:
    app = FastAPI(title="tillerman", docs_url=None, redoc_url=None, openapi_url=None)
    app.state.context = context
    problems.install(app)
    app.include_router(routes.reading)
    app.include_router(routes.acting)
    links = AgentLinks(context.clusters)

    @app.websocket("/v1/agents/{name}/link")
    async def agent_link(socket: WebSocket, name: Annotated[str, Path(pattern=r"^[\w.-]{1,63}$")]) -> None:
        try:
            holder_of(context.tokens, socket.headers.get("authorization"), "agent")
        except Problem:
            await socket.close()
            return
        await links.serve(name, socket)

    return app
