"""Events, which make up a cluster's history, and conditions, which are faults that last for some time."""

from dataclasses import dataclass
from datetime import datetime

from tillerman_controller.model.operation import Record
from tillerman_core.settings.values import Severity

# The keys of two conditions that are opened by an event, and not by `Situation.report`.
DEGRADED, OUTAGE = "degraded", "outage"


@dataclass(frozen=True, kw_only=True)
class Event(Record):
    kind: str
    severity: Severity
    message: str
    server: str | None = None
    operation: str | None = None
    # The key of the condition, if the event reports a fault that lasts.
    condition: str | None = None


@dataclass(frozen=True, kw_only=True)
class StoredEvent(Event):
    id: int
    cluster: str
    time: datetime


def notice(kind: str, message: str, server: str | None = None) -> Event:
    return Event(kind=kind, severity="notice", message=message, server=server)
