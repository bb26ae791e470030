"""What is stored for people: incidents, queued alerts, and the audit trail of API calls."""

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
    # Null while the trouble lasts. An event that is not a condition ends at the moment when it begins.
    ended_at: datetime | None


@dataclass(frozen=True, kw_only=True)
class Incident(Record):
    # The id of the incident's first event.
    id: int
    cluster: str
    began_at: datetime
    # The kind, severity and summary are those of the incident's most important trouble.
    kind: str
    severity: Severity
    summary: str
    troubles: list[Trouble]
    # What has been done about it.
    remedies: list[StoredEvent] = field(default_factory=list)
    # The opening and closing messages. Neither is sent while the incident is being gathered or is silenced.
    opening: str | None = None
    opened_at: datetime | None = None
    closing: str | None = None
    ended_at: datetime | None = None
    last_event: int | None = None


@dataclass(frozen=True, kw_only=True)
class AlerterState(Record):
    """One cluster's alerting state. Alerts are made from stored events, so a controller's crash loses none."""

    # The id of the newest event that has been processed.
    cursor: int = 0
    incidents: list[Incident] = field(default_factory=list)
    outbox: list[QueuedAlert] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Call(Record):
    """A request for a change, by the holder of an operator's token."""

    id: int = 0
    time: datetime
    # The token's name, and the user name that the caller gave, which is not verified.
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
    """The stored response that is sent again when a request is repeated with the same idempotency key."""

    fingerprint: str
    status: int
    body: str
    location: str | None
