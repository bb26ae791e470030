"""Events, which make up a cluster's history, and conditions, which are wrong for as long as they last."""

from dataclasses import dataclass
from datetime import datetime

from tillerman_controller.model.operation import Record
from tillerman_core.settings.values import Severity

# The keys of two conditions that begin with an event of their own.
DEGRADED, OUTAGE = "degraded", "outage"


@dataclass(frozen=True, kw_only=True)
class Event(Record):
    kind: str
    severity: Severity
    message: str
    server: str | None = None
    operation: str | None = None
    # If it tells of something that lasts: that condition's key.
    condition: str | None = None


@dataclass(frozen=True, kw_only=True)
class StoredEvent(Event):
    id: int
    cluster: str
    time: datetime


def notice(kind: str, message: str, server: str | None = None) -> Event:
    return Event(kind=kind, severity="notice", message=message, server=server)


def condition(kind: str, severity: Severity, message: str, server: str | None = None, key: str = "") -> Event:
    """It is announced when its key first appears, and has ended when a pass no longer finds that key."""
    key = key or (f"{kind}:{server}" if server else kind)
    return Event(kind=kind, severity=severity, message=message, server=server, condition=key)
