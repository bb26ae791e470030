"""Serves the API. Connections that ask for nothing are closed, so that they cannot keep the others out."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterator
from functools import partial

import h11
import structlog
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from tillerman_controller.api.app import create_app
from tillerman_controller.api.context import Context
from tillerman_core.errors import TillermanError
from tillerman_core.route import MAX_MESSAGE_BYTES
from tillerman_core.settings.values import Address
from tillerman_service.tasks import first_of

log = structlog.get_logger()

# Seconds for the TLS handshake, and again for each whole request. The oldest gives way when more connections wait.
PATIENCE, MOST_WAITING = 10.0, 512
_UNREAD_ANSWER_MS = 30_000
_LAST_REQUESTS, _ACCEPT_PAUSE = 1.0, 1.0


class _Lobby:
    """The connections that have yet to send a whole request, oldest first, each with a way to close it."""

    def __init__(self) -> None:
        self._waiting: dict[object, tuple[asyncio.TimerHandle, Callable[[], object]]] = {}

    def enter(self, connection: object, close: Callable[[], object]) -> None:
        self.leave(connection)
        if len(self._waiting) >= MOST_WAITING:
            self._turn_out(next(iter(self._waiting)))
        self._waiting[connection] = (asyncio.get_running_loop().call_later(PATIENCE, self._turn_out, connection), close)

    def leave(self, connection: object) -> None:
        if waiting := self._waiting.pop(connection, None):
            waiting[0].cancel()

    def close(self) -> None:
        for connection in list(self._waiting):
            self._turn_out(connection)

    def _turn_out(self, connection: object) -> None:
        _, close = self._waiting[connection]
        self.leave(connection)
        close()


class _Connection(H11Protocol):
    def __init__(self, server: uvicorn.Server, lobby: _Lobby) -> None:
        super().__init__(server.config, server.server_state, app_state={})
        self._lobby = lobby

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._lobby.enter(self, transport.abort)

    def handle_events(self) -> None:
        super().handle_events()
        if self.conn.their_state not in (h11.IDLE, h11.SEND_BODY):
            self._lobby.leave(self)

    def handle_websocket_upgrade(self, event: h11.Request) -> None:
        self._lobby.leave(self)
        super().handle_websocket_upgrade(event)

    def on_response_complete(self) -> None:
        if not self.transport.is_closing():
            self._lobby.enter(self, self.transport.abort)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lobby.leave(self)
        super().connection_lost(exc)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The daemon handles signals itself."""
        yield


def listen(address: Address) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        listener = socket.create_server((address.host, address.port), family=family, backlog=2048)
    except OSError as error:
        raise TillermanError(f"cannot listen on {address}: {error.strerror}; check api.listen") from None
    listener.setblocking(False)
    # Each connection inherits these. The second ends one whose client has stopped reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_ANSWER_MS)
    return listener


async def serve(context: Context, listener: socket.socket) -> None:
    tls = context.leadership.settings.api.tls
    config = uvicorn.Config(
        create_app(context),
        http=H11Protocol,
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
    config.load()
    server, lobby = _Server(config), _Lobby()
    try:
        await first_of(server.serve([]), _accept(listener, server, lobby))
    finally:
        # After a reload, no agent or request may go on with the old clusters.
        lobby.close()
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        # They end before the store is closed under them.
        await first_of(asyncio.gather(*server.server_state.tasks), timeout=_LAST_REQUESTS)


async def _accept(listener: socket.socket, server: uvicorn.Server, lobby: _Lobby) -> None:
    """uvicorn's own accepting hears of a connection only after its TLS handshake, which a silent one never ends."""
    loop = asyncio.get_running_loop()

    async def shake_hands(client: socket.socket) -> None:
        with contextlib.suppress(OSError):
            await loop.connect_accepted_socket(partial(_Connection, server, lobby), client, ssl=server.config.ssl)

    async with asyncio.TaskGroup() as handshakes:
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError as error:
                log.warning(f"the API could not accept a connection: {error}")
                await asyncio.sleep(_ACCEPT_PAUSE)
                continue
            handshake = handshakes.create_task(shake_hands(client))
            lobby.enter(handshake, handshake.cancel)
            handshake.add_done_callback(lobby.leave)
