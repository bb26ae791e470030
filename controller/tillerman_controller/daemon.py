"""Puts the controller together and runs it."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import structlog
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from tillerman_controller.api.agent_link import AgentLinks
from tillerman_controller.api.app import create_app
from tillerman_controller.api.context import Context
from tillerman_controller.api.peers import Peers
from tillerman_controller.api.tokens import TokenCheck
from tillerman_controller.cluster.leadership import Leadership
from tillerman_controller.store.opening import opened
from tillerman_core.errors import TillermanError
from tillerman_core.route import MAX_MESSAGE_BYTES
from tillerman_core.settings.controller import ControllerSettings
from tillerman_core.settings.values import Address
from tillerman_service.chat import Chat
from tillerman_service.logs import warn_of_plain_links
from tillerman_service.tasks import first_of

log = structlog.get_logger()

_LAST_REQUESTS = 1.0


class _ApiServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The daemon handles signals itself."""
        yield


class Controller:
    def __init__(self, settings: ControllerSettings) -> None:
        self._settings = settings
        self._leadership: Leadership | None = None
        self.reload_error = ""

    async def run(self) -> None:
        settings, chat = self._settings, Chat(self._settings.alerts)
        async with opened(settings) as (store, elections), contextlib.aclosing(Peers(settings.api)) as peers:
            with _listen(settings.api.listen) as listener:
                leadership = self._leadership = Leadership(settings, store, elections, chat, lambda: self.reload_error)
                context = Context(leadership, AgentLinks(leadership), TokenCheck(settings.api.tokens), peers)
                log.info(
                    "the controller is listening", address=settings.api.listen, clusters=",".join(settings.clusters)
                )
                warn_of_plain_links(settings.http_links())
                await first_of(_serve_api(context, listener), chat.run(), leadership.run())

    def turned_at(self) -> float | None:
        return self._leadership.turned_at() if self._leadership else None

    def is_busy(self) -> bool:
        return bool(
            self._leadership
            and any(led_cluster.cluster.state.operation for led_cluster in self._leadership.led.values())
        )


async def _serve_api(context: Context, listener: socket.socket) -> None:
    tls = context.leadership.settings.api.tls

    class Connection(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            """One that was in its TLS handshake at a reload arrives only now."""
            super().connection_made(transport)
            if server.should_exit:
                transport.abort()

    config = uvicorn.Config(
        create_app(context),
        http=Connection,
        ssl_certfile=tls.certificate if tls else None,
        ssl_keyfile=tls.key if tls else None,
        # An address in a header must not get round the limit on failed logins.
        proxy_headers=False,
        log_config=None,
        access_log=False,
        server_header=False,
        lifespan="off",
        ws="websockets-sansio",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
    )
    server = _ApiServer(config)
    try:
        await server.serve([listener])
    finally:
        # After a reload, no agent or request may go on with the old clusters.
        server.should_exit = True
        for accepting in getattr(server, "servers", ()):
            accepting.close()
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        # They end before the store is closed under them.
        await first_of(asyncio.gather(*server.server_state.tasks), timeout=_LAST_REQUESTS)


def _listen(address: Address) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        raise TillermanError(f"cannot listen on {address}: {error.strerror}; check api.listen") from None
