"""The controller's end of an agent's connection: routes and orders go down, reports come up."""

import asyncio
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field

from fastapi import WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from tillerman_controller.cluster import Cluster
from tillerman_controller.leadership import Leadership
from tillerman_controller.observe.agents import AgentRegistry
from tillerman_core.errors import Refused
from tillerman_core.route import Answer, Order, OrderKind, Report, RoutePush
from tillerman_core.settings.controller import TokenSettings
from tillerman_service.tasks import Bell, first_of

_POLICY_VIOLATION = 1008
_ANSWER_PATIENCE = 5.0


@dataclass
class _Link:
    socket: WebSocket
    token: TokenSettings
    bell: Bell = field(default_factory=Bell)
    # The clusters that the agent reports on, whoever leads them.
    serves: set[str] = field(default_factory=set)
    unsent: list[Order] = field(default_factory=list)
    awaited: dict[str, asyncio.Future[Answer]] = field(default_factory=dict)


class AgentLinks:
    """Each agent is linked to every controller, so a new leader knows them all, and has no link to wait for."""

    def __init__(self, leadership: Leadership) -> None:
        self.agents = AgentRegistry(lambda: None)
        self._leadership = leadership
        self._newest: dict[str, _Link] = {}
        leadership.on_seats_changed = self._introduce

    def _led(self, names: Iterable[str]) -> list[Cluster]:
        return [seat.cluster for name in names if (seat := self._leadership.seats.get(name))]

    def _introduce(self, name: str) -> None:
        links = [link for link in self._newest.values() if name in link.serves]
        for cluster in self._led([name]):
            cluster.agents.sightings |= {
                host: one for host, one in self.agents.sightings.items() if name in one.report.clusters
            }
            cluster.route_listeners |= {link.bell for link in links}
        for link in links:
            link.bell.ring()

    async def serve(self, token: TokenSettings, socket: WebSocket) -> None:
        await socket.accept()
        name = token.name
        link = self._newest[name] = _Link(socket, token)
        try:
            await first_of(self._hear(name, link), self._push(link))
        except (WebSocketDisconnect, RuntimeError):
            pass  # The agent has gone; Starlette raises RuntimeError for a send after that.
        finally:
            # An agent that reconnected may be heard again before its old connection is noticed to be dead.
            current = self._newest.get(name) is link
            if current:
                del self._newest[name]
                self.agents.lost(name)
            for cluster in self._led(link.serves):
                cluster.route_listeners.discard(link.bell)
                if current:
                    cluster.agents.lost(name)

    async def order(self, name: str, kind: OrderKind, by: str, reason: str = "") -> Answer:
        if (link := self._newest.get(name)) is None:
            raise Refused("agent_silent", f"the agent of {name} is not connected; restart it")
        order = Order(id=uuid.uuid4().hex[:16], kind=kind, by=by, reason=reason)
        link.awaited[order.id] = asyncio.get_running_loop().create_future()
        link.unsent.append(order)
        link.bell.ring()
        try:
            async with asyncio.timeout(_ANSWER_PATIENCE):
                answer = await link.awaited[order.id]
        except TimeoutError:
            message = f"the agent of {name} does not answer; it may yet act, so look at `tillerman status`"
            raise Refused("agent_silent", message) from None
        finally:
            del link.awaited[order.id]
            link.unsent = [other for other in link.unsent if other is not order]
        if answer.error:
            raise Refused("agent_failed", f"{name}: {answer.error}")
        return answer

    async def _hear(self, name: str, link: _Link) -> None:
        while True:
            try:
                report = Report.model_validate_json(await link.socket.receive_text())
            except (ValidationError, KeyError):
                await link.socket.close(_POLICY_VIOLATION, "not a report")
                return
            if self._newest.setdefault(name, link) is not link:
                continue  # After a cut, the old connection delivers reports that are long out of date.
            known = self._leadership.settings.clusters
            own = {key: one for key, one in report.clusters.items() if key in known and link.token.covers(key)}
            self.agents.heard(name, report := report.model_copy(update={"clusters": own}))
            for cluster in self._led(own):
                cluster.agents.heard(name, report)
                cluster.route_listeners.add(link.bell)
            if not own.keys() <= link.serves:
                link.serves |= own.keys()
                link.bell.ring()
            for answer in report.answers:
                if (awaited := link.awaited.get(answer.order)) and not awaited.done():
                    awaited.set_result(answer)

    async def _push(self, link: _Link) -> None:
        while True:
            await link.bell.wait()
            led = self._led(link.serves)
            routes, leads = [one.state.route for one in led if one.state.route], [one.name for one in led]
            orders, link.unsent = link.unsent, []
            await link.socket.send_text(RoutePush(routes=routes, orders=orders, leads=leads).model_dump_json())
