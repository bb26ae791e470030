"""Gives a controller's store as much history as it keeps."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import TypeVar

from tillerman_controller.model.events import StoredEvent
from tillerman_controller.model.records import AlerterState, Incident, Trouble
from tillerman_controller.store import backup
from tillerman_controller.store.interface import KEPT_CALLS, KEPT_EVENTS, KEPT_OPERATIONS, Contents
from tillerman_controller.store.sqlite import SqliteStore

Record = TypeVar("Record")
_EVENTS_IN_AN_INCIDENT = 10


def fill(path: Path, clusters: Sequence[str]) -> None:
    """Add copies of the store's own records, dealt out to `clusters`. It needs an operation that was asked for."""

    async def add_copies() -> None:
        with contextlib.closing(SqliteStore(path)) as store:
            await store.fill(_copies(await backup.read(store), clusters))

    asyncio.run(add_copies())


def _copies(real: Contents, clusters: Sequence[str]) -> Contents:
    def dealt(records: list[Record], count: int, in_a_row: int = 1) -> Iterator[tuple[int, str, Record]]:
        for number, record in zip(range(count), cycle(records)):
            yield number + 1, clusters[number // in_a_row % len(clusters)], record

    events = [
        replace(event, id=number, cluster=cluster)
        for number, cluster, event in dealt(real.events, KEPT_EVENTS, _EVENTS_IN_AN_INCIDENT)
    ]
    return Contents(
        states={},
        # So that the copies raise no alerts.
        desks=dict.fromkeys(clusters, AlerterState(cursor=KEPT_EVENTS)),
        operations=[
            replace(operation, id=f"{number:016x}", cluster=cluster)
            for number, cluster, operation in dealt(real.operations, KEPT_OPERATIONS)
        ],
        events=events,
        incidents=[
            _incident(events[first : first + _EVENTS_IN_AN_INCIDENT])
            for first in range(0, len(events), _EVENTS_IN_AN_INCIDENT)
        ],
        calls=[replace(call, id=number, cluster=cluster) for number, cluster, call in dealt(real.calls, KEPT_CALLS)],
    )


def _incident(events: list[StoredEvent]) -> Incident:
    first, last = events[0], events[-1]
    return Incident(
        id=first.id,
        cluster=first.cluster,
        began_at=first.time,
        kind="failover",
        severity="warning",
        summary=first.message,
        troubles=[Trouble(event=event, ended_at=last.time) for event in events[:2]],
        remedies=[last],
        opening="\n".join(event.message for event in events),
        opened_at=first.time,
        closing=last.message,
        ended_at=last.time,
        last_event=last.id,
    )
