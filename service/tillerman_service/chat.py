"""Delivers alerts through Apprise, in order, without ever holding up the caller."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import apprise
import structlog

from tillerman_core.errors import UsageError
from tillerman_core.settings.controller import Severity
from tillerman_service.tasks import Bell, first_of

log = structlog.get_logger()

QUEUE_LIMIT = 200
RETRY_PAUSES = (1.0, 2.0, 5.0, 15.0, 30.0)
_NOTIFY_TYPES = {
    "info": apprise.NotifyType.INFO,
    "notice": apprise.NotifyType.SUCCESS,
    "warning": apprise.NotifyType.WARNING,
    "page": apprise.NotifyType.FAILURE,
}


@dataclass(frozen=True)
class Alert:
    severity: Severity
    title: str
    body: str


class Chat:
    def __init__(self, urls: Sequence[str]) -> None:
        # Apprise logs URLs, and they hold secrets.
        logging.getLogger("apprise").disabled = True
        self._targets = [_Target(number, url) for number, url in enumerate(urls, start=1)]

    def send(self, alert: Alert) -> None:
        for target in self._targets:
            target.enqueue(alert)

    async def run(self) -> None:
        await first_of(asyncio.Event().wait(), *(target.run() for target in self._targets))


class _Target:
    """One URL with a queue of its own, so that a dead service delays no other."""

    def __init__(self, number: int, url: str) -> None:
        self._name = f"alerts.urls[{number}]"
        self._apprise = apprise.Apprise()
        if not self._apprise.add(url):
            raise UsageError(f"{self._name} is not a URL that Apprise accepts, such as json://HOST:PORT/PATH")
        self._queue: deque[Alert] = deque(maxlen=QUEUE_LIMIT)
        self._bell = Bell()

    def enqueue(self, alert: Alert) -> None:
        if len(self._queue) == QUEUE_LIMIT:
            log.warning("too many alerts wait; the oldest is dropped", target=self._name)
        self._queue.append(alert)
        self._bell.ring()

    async def run(self) -> None:
        while True:
            while self._queue:
                await self._deliver(self._queue.popleft())
            await self._bell.wait()

    async def _deliver(self, alert: Alert) -> None:
        for pause in RETRY_PAUSES:
            # Apprise sets its own connect and read deadlines.
            if await asyncio.to_thread(
                self._apprise.notify,
                title=alert.title,
                body=alert.body,
                notify_type=_NOTIFY_TYPES[alert.severity],
                body_format=apprise.NotifyFormat.TEXT,
            ):
                return
            await asyncio.sleep(pause)
        log.error("an alert could not be delivered", target=self._name, title=alert.title)
