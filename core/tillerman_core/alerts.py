"""A message to people: what it holds, how it reads, and how many may wait."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from pydantic import BaseModel, ConfigDict, Field

from tillerman_core import advice
from tillerman_core.settings.values import Severity

MOST_WAITING = 200
OLDEST_SENT = timedelta(hours=24)
_LONGEST_LINE = 1500
_MOST_LISTED = 6


class Alert(BaseModel):
    model_config = ConfigDict(frozen=True)

    # A cluster, or a proxy host.
    about: str
    kind: str
    # A closing message has its incident's severity, so that it goes to whoever got the opening.
    severity: Severity
    body: str
    time: datetime
    # The same in an incident's opening and closing.
    incident: str | None = None
    closes: bool = False

    @property
    def title(self) -> str:
        return f"tillerman {self.about}: {'resolved: ' * self.closes}{self.kind.replace('_', ' ')}"


class QueuedAlert(BaseModel):
    alert: Alert
    # The targets that have yet to take it.
    to: list[str]
    # How often each target has refused it. Not stored, so that a corrected URL starts afresh.
    refusals: dict[str, int] = Field(default={}, exclude=True)


def one_too_many(letters: Sequence[QueuedAlert]) -> QueuedAlert | None:
    """The alert to drop if too many wait: the oldest notice, or else the oldest warning, or else the oldest page."""
    if len(letters) <= MOST_WAITING:
        return None
    return min(letters, key=lambda letter: (letter.alert.severity == "page", letter.alert.severity == "warning"))


def line(label: str, text: str) -> list[str]:
    """Format a labelled line. Control characters become spaces, so that quoted text cannot start another line."""
    text = "".join(char if char.isprintable() else " " for char in text).removesuffix(".")
    text = text if len(text) <= _LONGEST_LINE else text[:_LONGEST_LINE] + ".."
    return [f"{label}: {text}."] if text else []


def lines(label: str, texts: Iterable[str]) -> list[str]:
    found = list(dict.fromkeys(texts))
    more = [f"{len(found) - _MOST_LISTED} more"] * (len(found) > _MOST_LISTED)
    return [row for text in found[:_MOST_LISTED] + more for row in line(label, text)]


def way_on(step: str, commands: Iterable[str]) -> list[str]:
    return [f"Next: {step}:", *(f"    {command}" for command in commands)]


def runbook_line(kind: str) -> str:
    return f"Runbook: tillerman runbook {advice.entry_of(kind)}"


def show_time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def show_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
