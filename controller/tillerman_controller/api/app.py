"""The application: the REST routes, the pages, and the agents' link."""

import asyncio
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import FastAPI, Path, Request, Response, WebSocket
from fastapi.responses import JSONResponse

from tillerman_controller.api import (
    alert_routes,
    control_routes,
    history_routes,
    host_routes,
    operation_routes,
    problems,
    routes,
)
from tillerman_controller.api.context import Context, pass_on
from tillerman_controller.api.peers import Elsewhere
from tillerman_controller.api.problems import Problem, ProblemDocument
from tillerman_controller.web import pages

_DESCRIPTION = (
    "Send one of the controller's `api.tokens` as a bearer token: a `viewer` reads, and an `operator` also acts. "
    "Every error is an RFC 9457 problem document with a stable `code`."
)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["schemas"]["Problem"] = ProblemDocument.model_json_schema()
        return document


def create_app(context: Context) -> FastAPI:
    app = _App(
        title="tillerman",
        version=version("tillerman"),
        description=_DESCRIPTION,
        openapi_url=None,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.context = context
    problems.install(app)
    app.add_exception_handler(Elsewhere, pass_on)
    for module in (routes, history_routes, operation_routes, control_routes, host_routes):
        app.include_router(module.router)
    app.include_router(alert_routes.reading)
    app.include_router(alert_routes.changing)
    pages.install(app)
    describing = asyncio.Lock()

    async def describe_api(_request: Request) -> Response:
        """FastAPI's own route would hold up the event loop while the document is first worked out."""
        async with describing:
            return await asyncio.to_thread(lambda: JSONResponse(app.openapi()))

    app.add_route("/openapi.json", describe_api, include_in_schema=False)

    @app.websocket("/v1/agents/{name}/link")
    async def agent_link(socket: WebSocket, name: Annotated[str, Path(pattern=r"^[\w.-]{1,63}$")]) -> None:
        try:
            token = context.gate.holder_of(socket, "agent")
        except Problem:
            token = None
        # An agent's token reports for that agent alone.
        await (context.links.serve(token, socket) if token and token.name == name else socket.close())

    return app
