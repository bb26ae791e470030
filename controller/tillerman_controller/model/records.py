"""What is stored for people: incidents, the alerts that wait, and who called what."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from tillerman_controller.model.events import StoredEvent
from tillerman_controller.model.operation import Record
from tillerman_core.alerts import QueuedAlert
from tillerman_core.settings.values import Severity


@dataclass(frozen=True, kw_only=True)
class Trouble(Record):
    event: StoredEvent
    # Null while it lasts. One that is no condition ends as it begins.
    ended_at: datetime | None


@dataclass(frozen=True, kw_only=True)
class Incident(Record):
    # That of its first event.
    id: int
    cluster: str
    began_at: datetime
    # These three are those of the trouble that leads it.
    kind: str
    severity: Severity
    summary: str
    troubles: list[Trouble]
    # What has been done about it.
    remedies: list[StoredEvent] = field(default_factory=list)
    # The messages. An incident has none while it is being gathered, or silenced.
    opening: str | None = None
    opened_at: datetime | None = None
    closing: str | None = None
    ended_at: datetime | None = None
    last_event: int | None = None


@dataclass(frozen=True, kw_only=True)
class AlerterState(Record):
    """One cluster's alerting. It follows the stored events, so no alert depends on a process that may die."""

    # The newest event that has been taken in.
    cursor: int = 0
    incidents: list[Incident] = field(default_factory=list)
    outbox: list[QueuedAlert] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Call(Record):
    """A request for a change, by the holder of an operator's token."""

    id: int = 0
    time: datetime
    # The token's name, and the login that the caller gave, which nobody has checked.
    by: str
    user: str | None
    address: str | None
    cluster: str | None
    method: str
    path: str
    body: dict[str, Any] | None
    status: int
    code: str | None
    operation: str | None


@dataclass(frozen=True, kw_only=True)
class KeptAnswer(Record):
    """What a repeat of a request with the same idempotency key gets."""

    fingerprint: str
    status: int
    body: str
    location: str | None
