"""The agent's connections, one to each controller: reports go up to all, and routes come down from the leaders."""

import asyncio
import ssl
from collections.abc import Callable, Collection
from datetime import UTC, datetime

import structlog
from pydantic import ValidationError
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from tillerman_core.expiry import Expiries
from tillerman_core.route import MAX_MESSAGE_BYTES, Report, RoutePush
from tillerman_core.settings.agent import ControllerLinkSettings
from tillerman_service.tasks import WakeUp, first_of, now

log = structlog.get_logger()

TIMEOUT = 3.0
RETRY_AFTER = 0.25
_REFUSED = "it refuses the token; check controller.token, and that its entry there has this agent's name"


class Link:
    def __init__(
        self,
        name: str,
        settings: ControllerLinkSettings,
        clusters: Collection[str],
        on_push: Callable[[RoutePush], None],
    ) -> None:
        # The clusters that no linked controller leads.
        self.unled_since = dict.fromkeys(clusters, now())
        self._name = name
        self._settings = settings
        self._clusters = clusters
        self._on_push = on_push
        self._report: str | None = None
        self._wake_ups = {url: WakeUp() for url in settings.urls}
        self._leads: dict[str, Collection[str]] = {}
        self._complaints: dict[str, str] = {}
        self._certificate_ends: dict[str, datetime] = {}

    @property
    def down_since(self) -> float | None:
        return min(self.unled_since.values(), default=None)

    def expiries(self) -> Expiries:
        """When the certificates of controllers that lead nothing expire. A leader warns of its own."""
        idle = (url for url in self._certificate_ends if not self._leads.get(url))
        return {f"the certificate of the controller at {url}": self._certificate_ends[url] for url in idle}

    def send(self, report: Report) -> None:
        """Queue the report for every controller, replacing any report that has not been sent yet."""
        self._report = report.model_dump_json()
        for wake_up in self._wake_ups.values():
            wake_up.wake()

    async def run(self) -> None:
        await first_of(*map(self._keep_linked, self._wake_ups))

    async def _keep_linked(self, url: str) -> None:
        while True:
            try:
                await self._talk(url)
            except InvalidStatus as error:
                self._complain(url, _REFUSED if error.response.status_code == 403 else str(error))
            except (OSError, EOFError, WebSocketException, ValidationError) as error:
                self._complain(url, str(error) or "no answer")
            self._note_leads(url, ())
            await asyncio.sleep(RETRY_AFTER)

    async def _talk(self, url: str) -> None:
        tls = self._settings.tls
        async with connect(
            f"ws{url.removeprefix('http').rstrip('/')}/v1/agents/{self._name}/link",
            additional_headers={"Authorization": f"Bearer {self._settings.token.get_secret_value()}"},
            ssl=tls.context if tls else url.startswith("https") or None,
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
            if certificate := socket.transport.get_extra_info("peercert"):
                self._certificate_ends[url] = datetime.fromtimestamp(
                    ssl.cert_time_to_seconds(certificate["notAfter"]), UTC
                )
            await first_of(self._report_up(url, socket), self._hear_routes(url, socket))

    async def _report_up(self, url: str, socket: ClientConnection) -> None:
        while True:
            if self._report:
                await socket.send(self._report)
            await self._wake_ups[url].wait()

    async def _hear_routes(self, url: str, socket: ClientConnection) -> None:
        while True:
            push = RoutePush.model_validate_json(await socket.recv())
            self._note_leads(url, push.leads)
            self._on_push(push)

    def _note_leads(self, url: str, leads: Collection[str]) -> None:
        self._leads[url] = leads
        led = {name for own in self._leads.values() for name in own}
        self.unled_since = {name: self.unled_since.get(name, now()) for name in self._clusters if name not in led}

    def _complain(self, url: str, complaint: str) -> None:
        if self._complaints.get(url) != complaint:
            log.warning(f"no link to the controller at {url}: {complaint}")
        self._complaints[url] = complaint
