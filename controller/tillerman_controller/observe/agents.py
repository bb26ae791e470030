"""What the agents of one cluster last reported."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from tillerman_controller.model.snapshot import AgentContact
from tillerman_core.route import Report
from tillerman_service.tasks import now

MAX_AGENTS = 256


class AgentRegistry:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._updated = asyncio.Event()
        self._passed_at = self.listening_since = 0.0
        self.contacts: dict[str, AgentContact] = {}

    def heard(self, name: str, report: Report) -> None:
        if name not in self.contacts and len(self.contacts) >= MAX_AGENTS:
            del self.contacts[min(self.contacts, key=lambda other: self.contacts[other].heard_at)]
        before = self.contacts.get(name)
        unchanged = before.holding_since if before and before.report.holds_vip == report.holds_vip else None
        self.contacts[name] = AgentContact(report, now(), holding_since=unchanged or now())
        self._changed()

    def lost(self, name: str) -> None:
        if name in self.contacts:
            self.contacts[name] = replace(self.contacts[name], connected=False)
            self._changed()

    def note_pass(self, longest_gap: float) -> None:
        """Restart `listening_since` after a long gap between passes, when the controller was frozen or operating."""
        if now() - self._passed_at > longest_gap:
            self.listening_since = now()
        self._passed_at = now()

    async def next_report(self) -> None:
        await self._updated.wait()

    def _changed(self) -> None:
        self._updated.set()
        self._updated = asyncio.Event()
        self._on_change()
