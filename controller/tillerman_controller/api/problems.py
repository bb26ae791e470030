"""Every error as an RFC 9457 problem document with a stable `code`."""

import asyncio
import contextlib
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from tillerman_controller.store.interface import Deposed, StoreError
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidError

MAX_BODY_BYTES = 1 << 20
MEDIA_TYPE = "application/problem+json"


class Problem(Exception):
    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code


class ProblemDocument(BaseModel):
    """RFC 9457. A refusal may add `server`, `errant` or `operation`."""

    model_config = ConfigDict(extra="allow")

    type: str
    title: str
    status: int
    code: str = Field(description="Stable; the manual lists them")
    detail: str = Field(description="The cause, and how to go on")


_MEANINGS = {
    400: "The body cannot be read",
    401: "The token is missing or unknown",
    403: "The token's role forbids it",
    404: "There is no such thing",
    409: "A safety check has refused it",
    411: "The body has no Content-Length",
    413: "The body is over 1 MiB",
    422: "The request is not valid",
    429: "Too many wrong tokens have come from this address",
    503: "The store has failed, the cluster has no leader, or the controller is too busy",
    504: "The address did not move",
}
HANDLED = (Problem, Refused, GtidError, RequestValidationError, HTTPException, StoreError)


def responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For the OpenAPI document."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": _MEANINGS[status], "content": content} for status in statuses}


def _document(status: int, code: str, detail: str, **facts: str) -> JSONResponse:
    body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "code": code}
    detail = detail.encode(errors="replace").decode()
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JSONResponse(body | {"detail": detail} | facts, status, headers, MEDIA_TYPE)


async def answer(_request: Request, error: Exception) -> JSONResponse:
    match error:
        case Problem():
            return _document(error.status, error.code, str(error))
        case Refused():
            return _document(409, error.code, str(error), **error.facts)
        case GtidError():
            return _document(422, "invalid_gtid_set", str(error))
        case RequestValidationError() if isinstance(error.body, bytes):
            return _document(422, "invalid_request", "send the body as JSON, with `Content-Type: application/json`")
        case RequestValidationError():
            faults = (
                f"{'.'.join(map(str, fault['loc'])).removeprefix('body.')}: "
                f"{fault['msg'].removeprefix('Value error, ')}"
                for fault in error.errors()[:5]
            )
            return _document(422, "invalid_request", "; ".join(faults))
        case HTTPException():
            document = _document(error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail)
            document.headers.update(error.headers or {})
            return document
        case _:
            return _document(503, "no_leader" if isinstance(error, Deposed) else "store_failed", str(error))


class _BodyLimit:
    """Refuses an oversized body before any of it is read."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"]) if scope["type"] == "http" else {}
        app = self._app
        if b"transfer-encoding" in headers:
            app = _document(411, "length_required", "send the body with a Content-Length")
        elif int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            app = _document(413, "request_too_large", "a request body may have at most 1 MiB")
        await app(scope, receive, send)


class _Abandoned:
    """A request is left unanswered when its caller hangs up, or the controller stops. Neither is a fault to log."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(ClientDisconnect, asyncio.CancelledError):
            await self._app(scope, receive, send)


def install(app: FastAPI) -> None:
    for kind in HANDLED:
        app.add_exception_handler(kind, answer)
    app.add_middleware(_BodyLimit)
    app.add_middleware(_Abandoned)
