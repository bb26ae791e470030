"""Every problem is logged when it begins. With no controller to pass it on, the agent also sends it to chat."""

from collections.abc import Mapping
from datetime import UTC, datetime

import structlog

from tillerman_agent.policy import incidents
from tillerman_agent.policy.incidents import Key, Told
from tillerman_core.settings.agent import AgentSettings
from tillerman_service.chat import Chat, Outbox

log = structlog.get_logger()


class Alerts:
    def __init__(self, settings: AgentSettings) -> None:
        self.chat = Chat(settings.alerts)
        self._outbox = self.chat.open(Outbox())
        self._settings = settings
        self._logged: set[Key] = set()
        self._told = Told()

    def review(self, problems: Mapping[Key, str], linked: bool, cut_off: bool) -> None:
        for key in problems.keys() - self._logged:
            log.warning(problems[key], about=key[0], kind=key[1].partition(":")[0])
        self._logged = set(problems)
        look = incidents.Look(self._settings.name, datetime.now(UTC), problems, linked, cut_off)
        self._told, alerts = incidents.review(self._told, look)
        clusters = self._settings.clusters
        for alert in alerts:
            self.chat.post(self._outbox, alert, [alert.about] if alert.about in clusters else clusters)
