"""What the agents of one cluster last reported."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from tillerman_controller.model.snapshot import AgentSighting
from tillerman_core.route import Report
from tillerman_service.tasks import now

MAX_AGENTS = 256


class AgentRegistry:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._updated = asyncio.Event()
        self._passed_at = self.listening_since = 0.0
        self.sightings: dict[str, AgentSighting] = {}

    def heard(self, name: str, report: Report) -> None:
        if name not in self.sightings and len(self.sightings) >= MAX_AGENTS:
            del self.sightings[min(self.sightings, key=lambda other: self.sightings[other].heard_at)]
        before = self.sightings.get(name)
        unchanged = before.holding_since if before and before.report.holds_vip == report.holds_vip else None
        self.sightings[name] = AgentSighting(report, now(), holding_since=unchanged or now())
        self._changed()

    def lost(self, name: str) -> None:
        if name in self.sightings:
            self.sightings[name] = replace(self.sightings[name], connected=False)
            self._changed()

    def note_pass(self, longest_gap: float) -> None:
        """A longer gap between two passes means that the controller was frozen, or in an operation."""
        if now() - self._passed_at > longest_gap:
            self.listening_since = now()
        self._passed_at = now()

    async def next_report(self) -> None:
        await self._updated.wait()

    def _changed(self) -> None:
        self._updated.set()
        self._updated = asyncio.Event()
        self._on_change()
