"""Every event is logged. Those that are severe enough also go to chat."""

from typing import get_args

import structlog

from tillerman_controller.state import Event
from tillerman_core.settings.controller import AlertSettings, Severity
from tillerman_service.chat import Alert, Chat

log = structlog.get_logger()

_SEVERITIES = get_args(Severity)


class Alerts:
    def __init__(self, settings: AlertSettings) -> None:
        self._least = _SEVERITIES.index(settings.min_severity)
        self.chat = Chat([url.get_secret_value() for url in settings.urls])

    def tell(self, cluster: str, event: Event) -> None:
        write = {"page": log.error, "warning": log.warning}.get(event.severity, log.info)
        write(event.message, cluster=cluster, kind=event.kind)
        if _SEVERITIES.index(event.severity) >= self._least:
            title = f"tillerman {cluster}: {event.kind.replace('_', ' ')}"
            self.chat.send(Alert(event.severity, title, event.message))
