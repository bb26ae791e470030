"""Every error as an RFC 9457 problem document with a stable `code`."""

from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tillerman_controller.store.interface import StoreError
from tillerman_core.errors import Refused
from tillerman_core.gtid import GtidError

MAX_BODY_BYTES = 1 << 20


class Problem(Exception):
    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code


def _document(status: int, code: str, detail: str, **facts: str) -> JSONResponse:
    body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "code": code}
    detail = detail.encode(errors="replace").decode()
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JSONResponse(body | {"detail": detail} | facts, status, headers, "application/problem+json")


async def _answer(_request: Request, error: Exception) -> JSONResponse:
    match error:
        case Problem():
            return _document(error.status, error.code, str(error))
        case Refused():
            return _document(409, error.code, str(error), **error.facts)
        case GtidError():
            return _document(422, "invalid_gtid_set", str(error))
        case RequestValidationError():
            faults = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()[:5])
            return _document(422, "invalid_request", "; ".join(faults))
        case HTTPException():
            return _document(error.status_code, HTTPStatus(error.status_code).name.lower(), error.detail)
        case _:
            return _document(503, "store_failed", str(error))


class _BodyLimit:
    """Refuses an oversized body before any of it is read."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"]) if scope["type"] == "http" else {}
        answer = self._app
        if b"transfer-encoding" in headers:
            answer = _document(411, "length_required", "send the body with a Content-Length")
        elif int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            answer = _document(413, "request_too_large", "a request body may have at most 1 MiB")
        await answer(scope, receive, send)


def install(app: FastAPI) -> None:
    for kind in (Problem, Refused, GtidError, RequestValidationError, HTTPException, StoreError):
        app.add_exception_handler(kind, _answer)
    app.add_middleware(_BodyLimit)
