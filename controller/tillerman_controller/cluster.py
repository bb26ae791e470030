"""One cluster's live parts, and the one place where its state is stored."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime

from tillerman_controller.act.repairs import Repairs
from tillerman_controller.decide.situation import Situation
from tillerman_controller.decide.snapshot import Snapshot
from tillerman_controller.observe.agents import AgentRegistry
from tillerman_controller.observe.servers import Observer
from tillerman_controller.state import ClusterState, Event, Operation
from tillerman_controller.store.interface import Store
from tillerman_core.database import Database
from tillerman_core.settings.controller import ClusterSettings
from tillerman_service.tasks import Bell, now

_CALM_TRIES, _CALM_PAUSE = 20, 0.025


class Cluster:
    def __init__(
        self,
        name: str,
        settings: ClusterSettings,
        databases: Mapping[str, Database],
        store: Store,
        on_event: Callable[[str, Event], None],
        wall_clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self.name = name
        self.settings = settings
        self.databases = databases
        self.wall_clock = wall_clock
        self._store = store
        self._on_event = on_event
        self._version = 0
        self.state = ClusterState()
        self.problems: list[str] = []
        self.bell = Bell()
        # Held by whoever decides and stores: a pass, a request's checks, or an operation.
        self.turn = asyncio.Lock()
        self.route_listeners: set[Bell] = set()
        self.observer = Observer(settings, databases, self.bell.ring)
        self.agents = AgentRegistry(self.bell.ring)
        self.repairs = Repairs(name, settings, databases, self.observer, self.bell.ring)

    async def load(self) -> None:
        self.state, self._version = await self._store.load(self.name)

    def situation(self) -> Situation:
        snapshot = Snapshot(
            now=now(),
            wall=self.wall_clock(),
            servers=dict(self.observer.tracks),
            agents=dict(self.agents.sightings),
            changing=self.repairs.changing(),
            barrier=self.repairs.barrier,
            repair_errors=dict(self.repairs.errors),
        )
        return Situation(self.name, self.settings, self.state, snapshot)

    async def save(self, state: ClusterState, events: Sequence[Event] = (), ended: Operation | None = None) -> None:
        """Store first. Only then is a route pushed, or an event told."""
        if state == self.state and not events and ended is None:
            return
        operations = [operation for operation in (state.operation, ended) if operation]
        self._version = await self._store.save(self.name, state, self._version, self.wall_clock(), events, operations)
        before, self.state = self.state, state
        if state.route != before.route:
            for listener in self.route_listeners:
                listener.ring()
        for event in events:
            self._on_event(self.name, event)
        self.bell.ring()

    async def look_afresh(self) -> None:
        """Read the replicas first and the primary second, as the errant check requires."""
        await self.observer.refresh(name for name in self.settings.servers if name != self.state.primary)
        await self.observer.refresh([self.state.primary])

    async def look_when_calm(self) -> None:
        """A request is not refused for a receiver that one of our own repairs is restarting."""
        for _ in range(_CALM_TRIES):
            await self.look_afresh()
            s = self.situation()
            unsettled = any(s.status(name) for name in s.snapshot.changing)
            connecting = any(one.source and one.source.receiver == "connecting" for _, one in s.replicas())
            if s.primary is None or not (unsettled or connecting):
                return
            await asyncio.sleep(_CALM_PAUSE)
