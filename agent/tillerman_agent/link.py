"""The agent's connection to a controller: reports go up, routes come down."""

import asyncio
import itertools
from collections.abc import Callable

import structlog
from pydantic import ValidationError
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from tillerman_core.route import MAX_MESSAGE_BYTES, Report, Route, RoutePush
from tillerman_core.settings.agent import ControllerLinkSettings
from tillerman_service.tasks import Bell, first_of

log = structlog.get_logger()

TIMEOUT = 3.0
RETRY_AFTER = 0.25


class Link:
    def __init__(self, name: str, settings: ControllerLinkSettings, on_routes: Callable[[list[Route]], None]) -> None:
        self._name = name
        self._settings = settings
        self._on_routes = on_routes
        self._report: Report | None = None
        self._bell = Bell()
        self._complaints: dict[str, str] = {}

    def send(self, report: Report) -> None:
        """Only the newest report waits to be sent."""
        self._report = report
        self._bell.ring()

    async def run(self) -> None:
        for url in itertools.cycle(self._settings.urls):
            try:
                await self._talk(url)
            except InvalidStatus as error:
                refused = error.response.status_code == 403
                self._complain(url, "it refuses the token; check controller.token" if refused else str(error))
            except (OSError, EOFError, WebSocketException, ValidationError) as error:
                self._complain(url, str(error) or "no answer")
            await asyncio.sleep(RETRY_AFTER)

    async def _talk(self, url: str) -> None:
        async with connect(
            f"ws{url.removeprefix('http').rstrip('/')}/v1/agents/{self._name}/link",
            additional_headers={"Authorization": f"Bearer {self._settings.token.get_secret_value()}"},
            proxy=None,
            compression=None,
            open_timeout=TIMEOUT,
            ping_interval=1,
            ping_timeout=TIMEOUT,
            close_timeout=0.1,
            max_size=16 * MAX_MESSAGE_BYTES,
        ) as socket:
            log.info("connected to a controller", url=url)
            self._complaints.pop(url, None)
            await first_of(self._report_up(socket), self._hear_routes(socket))

    async def _report_up(self, socket: ClientConnection) -> None:
        while True:
            if self._report:
                await socket.send(self._report.model_dump_json())
            await self._bell.wait()

    async def _hear_routes(self, socket: ClientConnection) -> None:
        while True:
            self._on_routes(RoutePush.model_validate_json(await socket.recv()).routes)

    def _complain(self, url: str, complaint: str) -> None:
        if self._complaints.get(url) != complaint:
            log.warning(f"no link to the controller at {url}: {complaint}")
        self._complaints[url] = complaint
