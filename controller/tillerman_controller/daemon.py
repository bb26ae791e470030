"""Puts the controller together and runs it."""

import contextlib

import structlog

from tillerman_controller.api import server
from tillerman_controller.api.agent_link import AgentLinks
from tillerman_controller.api.context import Context
from tillerman_controller.api.peers import Peers
from tillerman_controller.api.tokens import TokenCheck
from tillerman_controller.cluster.leadership import Leadership
from tillerman_controller.store.opening import opened
from tillerman_core.settings.controller import ControllerSettings
from tillerman_service.chat import Chat
from tillerman_service.logs import warn_of_plain_links
from tillerman_service.tasks import first_of

log = structlog.get_logger()


class Controller:
    def __init__(self, settings: ControllerSettings) -> None:
        self._settings = settings
        self._leadership: Leadership | None = None
        self.reload_error = ""

    async def run(self) -> None:
        settings, chat = self._settings, Chat(self._settings.alerts)
        async with opened(settings) as (store, elections), contextlib.aclosing(Peers(settings.api)) as peers:
            with server.listen(settings.api.listen) as listener:
                leadership = self._leadership = Leadership(settings, store, elections, chat, lambda: self.reload_error)
                context = Context(leadership, AgentLinks(leadership), TokenCheck(settings.api.tokens), peers)
                log.info(
                    "the controller is listening", address=settings.api.listen, clusters=",".join(settings.clusters)
                )
                warn_of_plain_links(settings.http_links())
                await first_of(server.serve(context, listener), chat.run(), leadership.run())

    def turned_at(self) -> float | None:
        return self._leadership.turned_at() if self._leadership else None

    def is_busy(self) -> bool:
        return bool(
            self._leadership
            and any(led_cluster.cluster.state.operation for led_cluster in self._leadership.led.values())
        )
