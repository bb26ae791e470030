"""Serves the HTTP checks: one request a connection, answered from memory."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from http import HTTPStatus
from urllib.parse import parse_qsl, unquote

import h11

from tillerman_agent.policy.checks import Answer
from tillerman_core.errors import TillermanError
from tillerman_core.settings.values import Address

MAX_CLIENTS = 256
_MAX_REQUEST_BYTES = 8192
_TIMEOUT = 2.0


class CheckServer:
    def __init__(self, address: Address, answer: Callable[[list[str], Mapping[str, str]], Answer]) -> None:
        self._address = address
        self._answer = answer
        self._clients = 0

    async def run(self) -> None:
        failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            try:
                await self._serve(reader, writer)
            except Exception as error:
                if not failed.done():
                    failed.set_exception(error)

        try:
            server = await asyncio.start_server(serve, self._address.host, self._address.port)
        except OSError as error:
            raise TillermanError(f"cannot listen on {self._address}: {error.strerror}; check checks.listen") from None
        with contextlib.closing(server):
            await failed

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients += 1
        try:
            with contextlib.closing(writer), contextlib.suppress(OSError, h11.RemoteProtocolError):
                if self._clients <= MAX_CLIENTS:
                    async with asyncio.timeout(_TIMEOUT):
                        await self._exchange(reader, writer)
        finally:
            self._clients -= 1

    async def _exchange(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        http = h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_REQUEST_BYTES)
        while (request := http.next_event()) is h11.NEED_DATA:
            http.receive_data(await reader.read(_MAX_REQUEST_BYTES))
        if not isinstance(request, h11.Request) or writer.is_closing():
            return
        path, _, query = request.target.decode().partition("?")
        status, text = 405, "use GET"
        # gh-ost sends HEAD, and HAProxy OPTIONS.
        if request.method in (b"GET", b"HEAD", b"OPTIONS"):
            status, text = self._answer([unquote(part) for part in path.strip("/").split("/")], dict(parse_qsl(query)))
        body = f"{text}\n".encode()
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8", "Content-Length": str(len(body))}
        headers |= {"Cache-Control": "no-store", "Connection": "close"}
        head = http.send(h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=[*headers.items()]))
        writer.write(head + (b"" if request.method == b"HEAD" else body))
