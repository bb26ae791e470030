"""The controller's end of an agent's connection: routes and orders go down, reports come up."""

import asyncio
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fastapi import WebSocket, WebSocketDisconnect
from pydantic import ValidationError

from tillerman_controller.cluster.leadership import Leadership
from tillerman_controller.observe.agents import AgentRegistry
from tillerman_controller.operations.cluster import Cluster
from tillerman_core.refusals import Refusal
from tillerman_core.route import Answer, Order, OrderKind, Question, Report, RoutePush
from tillerman_core.settings.controller import TokenSettings
from tillerman_service.tasks import WakeUp, first_of, now

_POLICY_VIOLATION = 1008
_ANSWER_PATIENCE = 5.0
# An agent reports five times as often.
_FROZEN_AFTER = 1.0


@dataclass
class _Link:
    socket: WebSocket
    token: TokenSettings
    wake_up: WakeUp = field(default_factory=WakeUp)
    # The clusters that the agent reports on, whoever leads them.
    serves: set[str] = field(default_factory=set)
    unsent: list[Order | Question] = field(default_factory=list)
    awaited: dict[str, asyncio.Future[Answer]] = field(default_factory=dict)


class AgentLinks:
    """Each agent is linked to every controller, so a new leader knows them all, and has no link to wait for."""

    def __init__(self, leadership: Leadership) -> None:
        self.agents = AgentRegistry(lambda: None)
        self._leadership = leadership
        self._newest: dict[str, _Link] = {}
        leadership.on_led_changed = self._introduce

    def _led(self, names: Iterable[str]) -> list[Cluster]:
        return [led_cluster.cluster for name in names if (led_cluster := self._leadership.led.get(name))]

    def _introduce(self, name: str) -> None:
        links = [link for link in self._newest.values() if name in link.serves]
        for cluster in self._led([name]):
            cluster.agents.contacts |= {
                host: agent for host, agent in self.agents.contacts.items() if name in agent.report.clusters
            }
            cluster.route_listeners |= {link.wake_up for link in links}
        for link in links:
            link.wake_up.wake()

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
                cluster.route_listeners.discard(link.wake_up)
                if current:
                    cluster.agents.lost(name)

    async def order(self, name: str, kind: OrderKind, by: str, reason: str = "") -> Answer:
        if (link := self._newest.get(name)) is None:
            raise Refusal.AGENT_NOT_CONNECTED(host=name)
        order = Order(id=uuid.uuid4().hex[:16], kind=kind, by=by, reason=reason)
        if (answer := await _send(link, order, _ANSWER_PATIENCE)) is None:
            raise Refusal.AGENT_DOES_NOT_ANSWER(host=name)
        if answer.error:
            raise Refusal.AGENT_FAILED(host=name, error=answer.error)
        return answer

    async def ask_about_sessions(self, cluster: Cluster) -> dict[str, Answer | None]:
        """By each host whose proxy serves. None if its agent does not answer."""
        patience, live = cluster.settings.drain_timeout, cluster.situation().live_agents()
        links = {name: self._newest[name] for name in live if name in self._newest and live[name].report.proxy_healthy}
        question = Question(id=uuid.uuid4().hex[:16], cluster=cluster.name, patience=patience)

        async def ask(name: str) -> Answer | None:
            return await _send(links[name], question, patience + _ANSWER_PATIENCE, lambda: self._is_heard(name))

        return dict(zip(links, await asyncio.gather(*map(ask, links)), strict=True))

    def _is_heard(self, name: str) -> bool:
        contact = self.agents.contacts.get(name)
        return contact is not None and contact.connected and now() - contact.heard_at < _FROZEN_AFTER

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
            own = {key: part for key, part in report.clusters.items() if key in known and link.token.covers(key)}
            self.agents.heard(name, report := report.model_copy(update={"clusters": own}))
            for cluster in self._led(own):
                cluster.agents.heard(name, report)
                cluster.route_listeners.add(link.wake_up)
            if not own.keys() <= link.serves:
                link.serves |= own.keys()
                link.wake_up.wake()
            for answer in report.answers:
                if (awaited := link.awaited.get(answer.order)) and not awaited.done():
                    awaited.set_result(answer)

    async def _push(self, link: _Link) -> None:
        while True:
            await link.wake_up.wait()
            led = self._led(link.serves)
            routes = [cluster.state.route for cluster in led if cluster.state.route]
            leads = [cluster.name for cluster in led]
            orders = [message for message in link.unsent if isinstance(message, Order)]
            questions, link.unsent = [question for question in link.unsent if isinstance(question, Question)], []
            push = RoutePush(routes=routes, orders=orders, questions=questions, leads=leads)
            await link.socket.send_text(push.model_dump_json())


async def _send(
    link: _Link, message: Order | Question, seconds: float, may_answer: Callable[[], bool] = lambda: True
) -> Answer | None:
    answer = link.awaited[message.id] = asyncio.get_running_loop().create_future()
    link.unsent.append(message)
    link.wake_up.wake()
    deadline = now() + seconds
    try:
        while not answer.done() and now() < deadline and may_answer():
            await asyncio.wait([answer], timeout=_FROZEN_AFTER / 10)
        return answer.result() if answer.done() else None
    finally:
        del link.awaited[message.id]
        link.unsent = [other for other in link.unsent if other is not message]
