"""Plain files, which hold no data: the page gets that from the REST API, with a token."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

_FOLDER = Path(__file__).with_name("static")
# The browser itself refuses anything from elsewhere, and any script that is not in a file.
_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_HEADERS = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer", "Cache-Control": "no-cache"}


class _Files(StaticFiles):
    def file_response(
        self, full_path: str | os.PathLike[str], stat_result: os.stat_result, scope: Scope, status_code: int = 200
    ) -> Response:
        response = super().file_response(full_path, stat_result, scope, status_code)
        response.headers.update(_HEADERS | {"Content-Security-Policy": _POLICY})
        return response


def _page(name: str, policy: str) -> Callable[[Request], Awaitable[Response]]:
    async def serve(_request: Request) -> Response:
        return FileResponse(_FOLDER / name, headers=_HEADERS | {"Content-Security-Policy": policy})

    return serve


def install(app: FastAPI) -> None:
    app.add_route("/", _page("index.html", _POLICY), include_in_schema=False)
    app.add_route("/docs", _page("docs.html", f"{_POLICY}; style-src 'self' 'unsafe-inline'"), include_in_schema=False)
    app.mount("/static", _Files(directory=_FOLDER))
    app.mount("/swagger", _Files(packages=[("fastapi_offline", "static")]))
