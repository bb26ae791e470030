"""Alerts about a failing store. These alerts are queued in memory, since the store cannot keep them."""

from dataclasses import dataclass
from datetime import UTC, datetime

import structlog

from tillerman_core import advice
from tillerman_core.alerts import Alert, line, runbook_line, show_duration, show_time, way_on
from tillerman_core.settings.controller import ControllerSettings
from tillerman_service.chat import Chat, Outbox
from tillerman_service.tasks import now

log = structlog.get_logger()

KIND = "store_unavailable"


@dataclass
class _Fault:
    cause: str
    since: float
    opening: Alert | None = None


class StoreAlarm:
    """Tracks faults by cluster, with None for the whole store. Every controller alerts, as it may be the last left."""

    def __init__(self, settings: ControllerSettings, chat: Chat) -> None:
        self._settings, self._chat = settings, chat
        self._outbox = chat.open(Outbox())
        self._faults: dict[str | None, _Fault] = {}

    def cause(self, cluster: str | None = None) -> str | None:
        fault = self._faults.get(None) or self._faults.get(cluster)
        return fault.cause if fault else None

    def fails(self, cluster: str | None, cause: str) -> None:
        if cluster not in self._faults:
            log.error(cause, kind=KIND, **({"cluster": cluster} if cluster else {}))
            self._faults[cluster] = _Fault(cause, now())
        self._faults[cluster].cause = cause

    def works(self, cluster: str | None) -> None:
        if (fault := self._faults.pop(cluster, None)) is None:
            return
        log.info("the store works again", **({"cluster": cluster} if cluster else {}))
        if fault.opening:
            [body] = line(f"Over after {show_duration(now() - fault.since)}", "the store works again")
            self._post(
                cluster, fault.opening.model_copy(update={"body": body, "time": datetime.now(UTC), "closes": True})
            )

    def review(self) -> None:
        for cluster, fault in self._faults.items():
            # A fault of the whole store has already lasted a lease when it shows, and its alert covers every cluster.
            is_due = cluster is None or (None not in self._faults and now() - fault.since >= 2 * self._settings.lease)
            if is_due and not fault.opening:
                fault.opening = self._opening(cluster, fault.cause)
                self._post(cluster, fault.opening)

    def _opening(self, cluster: str | None, cause: str) -> Alert:
        guide, time, url = advice.of(KIND), datetime.now(UTC), self._settings.api.url
        body = [
            *line("What happened", cause),
            *line("What was done", guide.done),
            *line("What it cost", guide.cost),
            *way_on(guide.step, guide.commands),
            runbook_line(KIND),
            f"From the controller at {url}, at {show_time(time)}",
        ]
        key = f"{url}/{cluster}/{KIND}/{time:%Y%m%dT%H%M%S}"
        return Alert(
            about=cluster or "controller", kind=KIND, severity="page", body="\n".join(body), time=time, incident=key
        )

    def _post(self, cluster: str | None, alert: Alert) -> None:
        self._chat.post(self._outbox, alert, [cluster] if cluster else self._settings.clusters)
