"""The REST routes that read the past, and follow it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Annotated, TypeVar

from fastapi import APIRouter, Depends, Header, Path, Query
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from tillerman_controller.api.context import LARGEST_ID, Context, TheContext, ThePage, TheToken, reader
from tillerman_controller.api.problems import Problem
from tillerman_controller.api.routes import READING
from tillerman_controller.model.events import StoredEvent
from tillerman_controller.model.operation import Operation
from tillerman_controller.model.records import Call
from tillerman_controller.store.interface import Page, StoreError
from tillerman_controller.store.serialising import to_json
from tillerman_core import advice
from tillerman_core.settings.controller import TokenSettings
from tillerman_core.settings.values import Severity
from tillerman_service.tasks import WakeUp, now

router = APIRouter(prefix="/v1", tags=["The past"], dependencies=[Depends(reader)], responses=READING)

MOST_STREAMS = 100
_KEEP_ALIVE = 5.0
_MOST_EVENTS, _MOST_OPERATIONS = 1000, 20
Item = TypeVar("Item")
Cursor = Annotated[int | None, Field(description="Pass it as `before` to get older ones. Null on the last page")]


class EventPage(BaseModel):
    events: list[StoredEvent]
    next: Cursor


class OperationPage(BaseModel):
    operations: list[Operation]
    next: Cursor


class CallPage(BaseModel):
    calls: list[Call]
    next: Cursor


class IncidentSummary(BaseModel):
    id: int
    cluster: str
    kind: str
    severity: Severity
    summary: str
    began_at: datetime
    ended_at: datetime | None


class IncidentPage(BaseModel):
    incidents: list[IncidentSummary]
    next: Cursor


class IncidentDocument(IncidentSummary):
    opening: str | None = Field(description="The alert. Null while it is being gathered or held back")
    closing: str | None
    runbook: str
    events: list[StoredEvent] = Field(description="The cluster's first 1,000 from its beginning to its end, in order")
    operations: list[Operation] = Field(description="The first 20 that those name")


async def _paged(
    read: Callable[[Page], Awaitable[list[Item]]], id_of: Callable[[Item], int], page: Page, token: TokenSettings
) -> tuple[list[Item], int | None]:
    """Of the clusters that the token covers."""
    wanted = token.clusters if page.cluster is None and token.clusters else [page.cluster]
    pages = [replace(page, cluster=name, limit=page.limit + 1) for name in wanted if token.covers(name)]
    found = sorted([item for wanted_page in pages for item in await read(wanted_page)], key=id_of, reverse=True)
    return found[: page.limit], id_of(found[page.limit - 1]) if len(found) > page.limit else None


@router.get("/events")
async def list_events(context: TheContext, token: TheToken, page: ThePage) -> EventPage:
    """The history, newest first."""
    events, cursor = await _paged(context.store.events, lambda event: event.id, page, token)
    return EventPage(events=events, next=cursor)


_STREAM_ITEM = {
    "type": "object",
    "required": ["data", "id"],
    "properties": {
        "id": {"type": "string"},
        "data": {
            "type": "string",
            "contentMediaType": "application/json",
            "contentSchema": {"$ref": "#/components/schemas/StoredEvent"},
        },
    },
}


@router.get(
    "/events/stream",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {"itemSchema": _STREAM_ITEM}}}},
)
async def stream_events(
    context: TheContext,
    token: TheToken,
    cluster: Annotated[str | None, Query(max_length=63)] = None,
    after: Annotated[int | None, Query(ge=0, le=LARGEST_ID, description="An event's id; by default the newest")] = None,
    seconds: Annotated[float, Query(ge=0, le=3600, description="The stream ends after so long")] = 3600,
    last_event_id: Annotated[int | None, Header(ge=0, le=LARGEST_ID, description="It overrides `after`")] = None,
) -> StreamingResponse:
    """Server-sent events: each event of the history as it is stored. A client that resumes from an id misses none."""
    if context.leadership.news.streams >= MOST_STREAMS:
        raise Problem(503, "too_many_streams", f"{MOST_STREAMS} streams are open already; close one")
    start = after if last_event_id is None else last_event_id
    if start is None:
        start = max((event.id for event in await context.store.events(Page(limit=1))), default=0)
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(
        _follow(context, token, Page(cluster, after=start), now() + seconds), 200, headers, "text/event-stream"
    )


async def _follow(context: Context, token: TokenSettings, page: Page, until: float) -> AsyncIterator[str]:
    """It reads the store, so a slow client holds nothing up and loses nothing. If that fails, the stream ends."""
    with context.leadership.news.waking(wake_up := WakeUp()), suppress(StoreError):
        while True:
            events = await context.store.events(page)
            shown = (f"id: {event.id}\ndata: {to_json(event)}\n\n" for event in events if token.covers(event.cluster))
            yield "".join(shown) or ": nothing new\n\n"
            page = replace(page, after=events[-1].id) if events else page
            if len(events) < page.limit:
                if now() >= until:
                    return
                await wake_up.wait(min(_KEEP_ALIVE, until - now()))


@router.get("/operations")
async def list_operations(context: TheContext, token: TheToken, page: ThePage) -> OperationPage:
    """Newest first, without the dry runs."""
    numbered, cursor = await _paged(context.store.operations, lambda pair: pair[0], page, token)
    return OperationPage(operations=[operation for _, operation in numbered], next=cursor)


@router.get("/operations/{operation_id}")
async def get_operation(context: TheContext, token: TheToken, operation_id: str) -> Operation:
    """Its state, its evidence and reasons, and its steps with their times."""
    operation = await context.store.operation(operation_id)
    if operation is None or not token.covers(operation.cluster):
        raise Problem(404, "unknown_operation", f"there is no operation {operation_id!r}")
    return operation


@router.get("/incidents")
async def list_incidents(context: TheContext, token: TheToken, page: ThePage) -> IncidentPage:
    """Newest first."""
    incidents, cursor = await _paged(context.store.incidents, lambda incident: incident.id, page, token)
    return IncidentPage(incidents=[IncidentSummary(**vars(incident)) for incident in incidents], next=cursor)


@router.get("/incidents/{incident_id}")
async def get_incident(
    context: TheContext, token: TheToken, incident_id: Annotated[int, Path(ge=1, le=LARGEST_ID)]
) -> IncidentDocument:
    """Its alerts, and its timeline."""
    incident = await context.store.incident(incident_id)
    if incident is None or not token.covers(incident.cluster):
        raise Problem(404, "unknown_incident", f"there is no incident {incident_id}")
    end = incident.last_event + 1 if incident.last_event else None
    events = await context.store.events(Page(incident.cluster, _MOST_EVENTS, before=end, after=incident.id - 1))
    named = list(dict.fromkeys(event.operation for event in events if event.operation))[:_MOST_OPERATIONS]
    operations = [operation for operation_id in named if (operation := await context.store.operation(operation_id))]
    return IncidentDocument(
        **vars(incident), runbook=advice.entry_of(incident.kind), events=events, operations=operations
    )


@router.get("/audit")
async def list_calls(context: TheContext, token: TheToken, page: ThePage) -> CallPage:
    """Who asked for which change, and what they were answered. Newest first, without the dry runs."""
    calls, cursor = await _paged(context.store.calls, lambda call: call.id, page, token)
    return CallPage(calls=calls, next=cursor)
