"""Carries out what people ask of this host through the controller."""

import asyncio
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime

from tillerman_agent.floating_ip import FloatingIp
from tillerman_agent.state import Controls, Instruction, StateFile
from tillerman_core.errors import TillermanError
from tillerman_core.route import Answer, Order
from tillerman_keepalived import connections
from tillerman_service.tasks import WakeUp

_KEPT = 8


class Orders:
    def __init__(
        self, controls: StateFile[Controls], floating_ip: FloatingIp | None, on_done: Callable[[], None]
    ) -> None:
        self.answers: deque[Answer] = deque(maxlen=_KEPT)
        self._waiting: deque[Order] = deque(maxlen=_KEPT)
        self._controls = controls
        self._floating_ip = floating_ip
        self._on_done = on_done
        self._wake_up = WakeUp()

    def take(self, orders: list[Order]) -> None:
        self._waiting.extend(orders)
        self._wake_up.wake()

    async def run(self) -> None:
        while True:
            await self._wake_up.wait()
            while self._waiting:
                order = self._waiting.popleft()
                try:
                    self.answers.append(Answer(order=order.id, connections=await self._carry_out(order)))
                except (TillermanError, OSError) as error:
                    self.answers.append(Answer(order=order.id, error=str(error)))
                self._on_done()

    async def _carry_out(self, order: Order) -> int:
        floating_ip = self._floating_ip
        if order.kind == "count":
            return len(await asyncio.to_thread(connections.established, floating_ip.ips)) if floating_ip else 0
        if order.kind != "take":
            await asyncio.to_thread(self._store_drain, order)
        elif floating_ip:
            floating_ip.call(order.by)
        return 0

    def _store_drain(self, order: Order) -> None:
        with self._controls.editing() as controls:
            instruction = Instruction(by=order.by, since=datetime.now(UTC), reason=order.reason, command=None)
            controls.drained = instruction if order.kind == "drain" else None
            controls.serial += 1
