"""Delivers alerts to each target in order, without ever holding up the caller."""

import asyncio
import heapq
from collections.abc import Awaitable, Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import UTC, datetime

import structlog

from tillerman_core import alerts
from tillerman_core.alerts import Alert, QueuedAlert
from tillerman_core.settings.values import AlertSettings
from tillerman_service.notifier import Failure, Notifier
from tillerman_service.tasks import WakeUp, first_of

log = structlog.get_logger()

RETRY_PAUSES = (1.0, 2.0, 5.0, 15.0, 30.0)
# Slack allows one message a second.
PACE = 1.0
_TRIES_IN_TURN = 3
_LATE_AFTER = 60.0


async def _keep_nothing() -> None:
    pass


@dataclass
class Outbox:
    """Alerts that wait to be sent. `keep` stores them, and is called after each delivery."""

    letters: list[QueuedAlert] = field(default_factory=list)
    keep: Callable[[], Awaitable[None]] = _keep_nothing


@dataclass
class Target:
    name: str
    url: str = field(repr=False)
    wake_up: WakeUp = field(default_factory=WakeUp)
    sent: int = 0
    failed: int = 0
    dropped: int = 0
    failure: Failure | None = None


class Chat:
    def __init__(self, settings: AlertSettings) -> None:
        self.settings = settings
        self.targets = {
            name: Target(name, target.url.get_secret_value()) for name, target in settings.by_name().items()
        }
        self._outboxes: list[Outbox] = []

    def open(self, outbox: Outbox) -> Outbox:
        """Start delivering from this outbox. Drop what waits for a target that is no longer in the settings."""
        for letter in outbox.letters:
            letter.to = [name for name in letter.to if name in self.targets]
        outbox.letters = [letter for letter in outbox.letters if letter.to]
        self._outboxes.append(outbox)
        for target in self.targets.values():
            target.wake_up.wake()
        return outbox

    def close(self, outbox: Outbox) -> None:
        self._outboxes = [other for other in self._outboxes if other is not outbox]

    def post(self, outbox: Outbox, alert: Alert, clusters: Collection[str]) -> None:
        if to := self.settings.recipients(alert.severity, clusters):
            outbox.letters.append(QueuedAlert(alert=alert, to=to))
        if extra := alerts.one_too_many(outbox.letters):
            for name in list(extra.to):
                self._drop(self.targets[name], outbox, extra, "too many wait")
        for name in to:
            self.targets[name].wake_up.wake()

    def waiting(self, name: str) -> int:
        return sum(name in letter.to for outbox in self._outboxes for letter in outbox.letters)

    async def run(self) -> None:
        """Deliver until cancelled. Each target has its own loop, so that a dead service delays no other."""
        await first_of(asyncio.Event().wait(), *map(self._serve, self.targets.values()))

    async def test(self, about: str, names: Collection[str]) -> dict[str, Failure | None]:
        """Open and close a test incident at each named target, bypassing the queue."""
        time = datetime.now(UTC)
        body = "This is a test, and nothing is wrong."
        opening = Alert(about=about, kind="test", severity="notice", body=body, time=time, incident=f"test {time}")

        async def try_one(url: str) -> Failure | None:
            async with aclosing(Notifier()) as notifier:
                if failure := await notifier.notify(url, opening):
                    return failure
                await asyncio.sleep(PACE)
                return await notifier.notify(url, opening.model_copy(update={"closes": True}))

        return dict(zip(names, await asyncio.gather(*(try_one(self.targets[name].url) for name in names)), strict=True))

    async def _serve(self, target: Target) -> None:
        while True:
            async with aclosing(Notifier()) as notifier:
                failures = 0
                while queue := self._queue_of(target.name):
                    # While the service fails, a message that it keeps refusing lets the next one be tried.
                    turn = min(queue, key=lambda waiting: waiting[1].refusals.get(target.name, 0) // _TRIES_IN_TURN)
                    outbox, letter = turn if failures else queue[0]
                    failure = await self._try(target, notifier, outbox, letter, service_works=not failures)
                    failures = failures + 1 if failure else 0
                    if failure:
                        pause = RETRY_PAUSES[min(failures, len(RETRY_PAUSES)) - 1]
                        await asyncio.sleep(max(pause, failure.retry_after))
                    else:
                        await outbox.keep()
                        await asyncio.sleep(PACE)
            await target.wake_up.wait()

    def _queue_of(self, name: str) -> list[tuple[Outbox, QueuedAlert]]:
        """The alerts that wait for a target, merged by time, with each outbox's own order kept."""
        queues = ([(outbox, letter) for letter in outbox.letters if name in letter.to] for outbox in self._outboxes)
        return list(heapq.merge(*queues, key=lambda waiting: waiting[1].alert.time))

    async def _try(
        self, target: Target, notifier: Notifier, outbox: Outbox, letter: QueuedAlert, service_works: bool
    ) -> Failure | None:
        """Try to send one alert. Return the failure, or None if the alert was delivered or dropped."""
        age = datetime.now(UTC) - letter.alert.time
        if age > alerts.OLDEST_SENT:
            self._drop(target, outbox, letter, "it has waited for a day")
            return None
        failure = await notifier.notify(target.url, _dated(letter.alert, age.total_seconds()))
        before, target.failure = target.failure, failure
        if failure is None:
            target.sent += 1
            _strike(outbox, letter, target.name)
            return None
        target.failed += 1
        if before is None:
            log.warning(f"alerts wait, since a target fails: {failure.cause}", target=target.name)
        if failure.may_be_the_messages_fault:
            letter.refusals[target.name] = letter.refusals.get(target.name, 0) + 1
            if service_works and letter.refusals[target.name] > _TRIES_IN_TURN:
                self._drop(target, outbox, letter, f"{failure.cause}, and takes others")
                return None
        return failure

    def _drop(self, target: Target, outbox: Outbox, letter: QueuedAlert, why: str) -> None:
        log.error(f"an alert is dropped: {why}", target=target.name, title=letter.alert.title)
        target.dropped += 1
        _strike(outbox, letter, target.name)


def _strike(outbox: Outbox, letter: QueuedAlert, name: str) -> None:
    letter.to = [other for other in letter.to if other != name]
    outbox.letters = [queued for queued in outbox.letters if queued.to]


def _dated(alert: Alert, age: float) -> Alert:
    late = f"\nThis message is {alerts.show_duration(age)} late; check that it still holds."
    return alert.model_copy(update={"body": alert.body + late}) if age > _LATE_AFTER else alert
