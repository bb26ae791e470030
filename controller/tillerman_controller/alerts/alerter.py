"""Turns each cluster's stored events into incidents and alerts. This runs beside the loop, and never delays it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import structlog

from tillerman_controller.alerts import incidents, messages
from tillerman_controller.model.events import Event, StoredEvent
from tillerman_controller.model.operation import Operation
from tillerman_controller.model.records import AlerterState, Incident
from tillerman_controller.model.situation import Situation
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.store.interface import Page, Store, StoreError
from tillerman_core.alerts import OLDEST_SENT, Alert
from tillerman_service.chat import Chat, Outbox
from tillerman_service.tasks import WakeUp

log = structlog.get_logger()

_BATCH = 200
# Poll this often, in seconds, for events that another controller has stored.
_LOOK_EVERY = 10.0


class EventFeed:
    """Hears of each event once it is stored: logs it, counts it, and wakes whoever follows the history."""

    def __init__(self) -> None:
        # Each follower, with the cluster that it follows, or None for all clusters.
        self._followers: dict[WakeUp, str | None] = {}
        self.counts: Counter[tuple[str, str]] = Counter()

    def tell(self, cluster: str, event: Event) -> None:
        write = {"page": log.error, "warning": log.warning}.get(event.severity, log.info)
        about = {key: value for key in ("server", "operation") if (value := getattr(event, key))}
        write(event.message, cluster=cluster, kind=event.kind, **about)
        self.counts[cluster, event.severity] += 1
        for follower, wanted in self._followers.items():
            if wanted in (None, cluster):
                follower.wake()

    def wake(self) -> None:
        """Wake the followers of all clusters, because another controller has stored an event."""
        for follower in (wake_up for wake_up, wanted in self._followers.items() if wanted is None):
            follower.wake()

    @property
    def streams(self) -> int:
        return sum(wanted is None for wanted in self._followers.values())

    @contextmanager
    def waking(self, wake_up: WakeUp, cluster: str | None = None) -> Iterator[None]:
        self._followers[wake_up] = cluster
        try:
            yield
        finally:
            del self._followers[wake_up]


class Alerter:
    def __init__(self, cluster: Cluster, store: Store, chat: Chat, kept: AlerterState) -> None:
        self.incidents = kept.incidents
        self.wake_up = WakeUp()
        self._cluster, self._store, self._chat = cluster, store, chat
        self._cursor = kept.cursor
        self._outbox = chat.open(Outbox(kept.outbox, self._keep_what_waits))

    async def run(self) -> None:
        while True:
            events = await self._store.events(Page(self._cluster.name, _BATCH, after=self._cursor, urgent=True))
            named = [trouble.event for incident in self.incidents for trouble in incident.troubles]
            named += [event for incident in self.incidents for event in incident.remedies]
            operations = await self._operations([*events, *named])
            if (situation := self._cluster.situation()).has_looked:
                await self.turn(situation, events, operations)
            if len(events) < _BATCH or not situation.has_looked:
                await self.wake_up.wait(
                    situation.settings.failure_timeout / 4 if self.incidents or events else _LOOK_EVERY
                )

    async def _operations(self, events: Iterable[StoredEvent]) -> dict[str, Operation]:
        found = [
            await self._store.operation(operation_id)
            for operation_id in {event.operation for event in events}
            if operation_id
        ]
        return {operation.id: operation for operation in found if operation}

    async def turn(self, situation: Situation, events: list[StoredEvent], operations: messages.Operations) -> None:
        """Process events and review incidents. Only the last line awaits, so cursor and outbox are stored in step."""
        before = self.incidents
        for event in events:
            self._take(situation, event, operations.get(event.operation or ""))
        reviewed = [
            self._review(situation, incidents.with_endings(incident, situation), operations)
            for incident in self.incidents
        ]
        self.incidents = [incident for incident in reviewed if incident.ended_at is None]
        if events or reviewed != before:
            await self._keep([incident for incident in reviewed if incident not in before])

    def _take(self, situation: Situation, event: StoredEvent, operation: Operation | None) -> None:
        self._cursor = event.id
        if situation.snapshot.wall - event.time > OLDEST_SENT:
            return
        if (taken := incidents.take(self.incidents, event, operation, situation)) is not None:
            self.incidents = taken
        elif event.kind == "silenced" or not incidents.is_silenced(situation, event.severity):
            body = messages.notice(event)
            self._post(
                Alert(about=situation.name, kind=event.kind, severity=event.severity, body=body, time=event.time)
            )

    def _review(self, situation: Situation, incident: Incident, operations: messages.Operations) -> Incident:
        page_url = self._chat.settings.page_url
        if incidents.is_due(incident, situation):
            body = messages.opening(incident, situation, operations, page_url)
            self._post(_alert(incident, body, situation, closes=False))
            return replace(incident, opening=body, opened_at=situation.snapshot.wall)
        if (ended_at := incidents.over_since(incident, situation)) is None:
            return incident
        if incident.opened_at and incidents.needs_closing(incident):
            body = messages.closing(incident, ended_at, situation, operations, self._cluster.wrong, page_url)
            self._post(_alert(incident, body, situation, closes=True))
            incident = replace(incident, closing=body)
        return replace(incident, ended_at=ended_at, last_event=self._cursor)

    def _post(self, alert: Alert) -> None:
        self._chat.post(self._outbox, alert, [self._cluster.name])

    def close(self) -> None:
        """Stop sending. The next leader sends the alerts that are still queued."""
        self._chat.close(self._outbox)

    async def _keep_what_waits(self) -> None:
        # If the outbox cannot be stored, an alert may be sent twice. That is no reason to stop sending.
        with suppress(StoreError):
            await self._keep()

    async def _keep(self, changed: Iterable[Incident] = ()) -> None:
        state = AlerterState(cursor=self._cursor, incidents=self.incidents, outbox=self._outbox.letters)
        await self._store.save_alerter(self._cluster.name, state, list(changed))


def _alert(incident: Incident, body: str, situation: Situation, closes: bool) -> Alert:
    # The time tells this incident apart from one with the same id in a store that was lost.
    key = f"{incident.cluster}/{incident.id}/{incident.began_at:%Y%m%dT%H%M%S}"
    return Alert(
        about=incident.cluster,
        kind=incident.kind,
        severity=incident.severity,
        body=body,
        time=situation.snapshot.wall,
        incident=key,
        closes=closes,
    )
