"""The Event Scheduler of one server."""

from dataclasses import dataclass
from datetime import datetime

MOST_EVENTS = 1000


@dataclass(frozen=True)
class ScheduledEvent:
    schema: str
    name: str
    # When a one-time event is due, by the clock of the host that asked.
    due_at: datetime | None = None

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"


@dataclass(frozen=True)
class Schedule:
    # The enabled events, if the scheduler is on.
    running: tuple[ScheduledEvent, ...] = ()
    # Why that list may lack some.
    problem: str = ""
