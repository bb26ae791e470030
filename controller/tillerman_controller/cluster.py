"""One cluster's live parts, and the one place where its state is stored."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from tillerman_controller.act.repairs import Repairs
from tillerman_controller.decide import membership
from tillerman_controller.decide.situation import Situation
from tillerman_controller.decide.snapshot import Snapshot
from tillerman_controller.observe.agents import AgentRegistry
from tillerman_controller.observe.errant import ErrantReader
from tillerman_controller.observe.servers import Observer
from tillerman_controller.state import ClusterState, Event, Operation
from tillerman_controller.store.interface import Store
from tillerman_core.database import Database
from tillerman_core.settings.controller import ClusterSettings
from tillerman_core.settings.values import Address
from tillerman_service.commands import run_command
from tillerman_service.tasks import Bell, now

_CALM_TRIES, _CALM_PAUSE = 20, 0.025

RunCommand = Callable[[Sequence[str], Mapping[str, str], float, Path, Callable[[str], None]], Awaitable[None]]


@dataclass(frozen=True)
class Surroundings:
    """All that a cluster needs from outside."""

    store: Store
    connect: Callable[[Address], Database]
    on_event: Callable[[str, Event], None]
    # For saved transactions, and the locks of commands.
    folder: Path
    run_command: RunCommand = run_command
    wall_clock: Callable[[], datetime] = lambda: datetime.now(UTC)


class Cluster:
    def __init__(self, name: str, settings: ClusterSettings, surroundings: Surroundings) -> None:
        self.name = name
        self.surroundings = surroundings
        self.wall_clock = surroundings.wall_clock
        self.from_file = self.settings = settings
        self.databases: dict[str, Database] = {}
        self._version = 0
        self.state = ClusterState()
        self.problems: list[str] = []
        self.bell = Bell()
        # Held by whoever decides and stores: a pass, a request's checks, or an operation.
        self.turn = asyncio.Lock()
        # Who has asked to cancel an operation, by its id.
        self.cancellations: dict[str, str] = {}
        self.route_listeners: set[Bell] = set()
        self.observer = Observer(settings, self.databases, self.bell.ring)
        self.agents = AgentRegistry(self.bell.ring)
        self.repairs = Repairs(name, lambda: self.settings, self.databases, self.observer, self.bell.ring)
        self.errant_reader = ErrantReader(name, settings, self.databases, surroundings.folder, self.bell.ring)

    async def load(self) -> None:
        self.state, self._version = await self.surroundings.store.load(self.name)
        self._take_in_members()

    def _take_in_members(self) -> None:
        self.settings = membership.in_force(self.from_file, self.state)
        if self.settings.servers.keys() == self.databases.keys():
            return
        for name in self.databases.keys() - self.settings.servers.keys():
            self.repairs.forget(name)
            self.databases.pop(name).close()
        for name, server in self.settings.servers.items():
            if name not in self.databases:
                self.databases[name] = self.surroundings.connect(server.address)
        self.observer.take_in_members()

    def situation(self) -> Situation:
        snapshot = Snapshot(
            now=now(),
            wall=self.wall_clock(),
            servers=dict(self.observer.tracks),
            agents=dict(self.agents.sightings),
            changing=self.repairs.changing(),
            barrier=self.repairs.barrier,
            locked=dict(self.repairs.locked),
            findings=dict(self.errant_reader.findings),
            repair_errors=self.repairs.errors,
        )
        return Situation(self.name, self.settings, self.state, snapshot)

    async def save(self, state: ClusterState, events: Sequence[Event] = (), ended: Operation | None = None) -> None:
        """Store first. Only then is a route pushed, or an event told."""
        if not events and ended is None and (state is self.state or state == self.state):
            return
        # A caller that is cancelled must not leave the store ahead of what is known here.
        saving = asyncio.ensure_future(self._save(state, events, ended))
        try:
            await asyncio.shield(saving)
        except asyncio.CancelledError:
            await asyncio.wait([saving])
            raise

    async def _save(self, state: ClusterState, events: Sequence[Event], ended: Operation | None) -> None:
        operations = [operation for operation in (state.operation, *state.rebuilds.values(), ended) if operation]
        store = self.surroundings.store
        self._version = await store.save(self.name, state, self._version, self.wall_clock(), events, operations)
        before, self.state = self.state, state
        if (state.added, state.removed, state.primary) != (before.added, before.removed, before.primary):
            self._take_in_members()
        if state.route != before.route:
            for listener in self.route_listeners:
                listener.ring()
        for event in events:
            self.surroundings.on_event(self.name, event)
        if ended:
            self.cancellations.pop(ended.id, None)
        self.bell.ring()

    async def run_command(
        self, arguments: Sequence[str], server: str, seconds: float, on_line: Callable[[str], None] = lambda _: None
    ) -> None:
        """Run one of the settings' commands about `server`. Names reach it as variables, never as code."""
        variables = {"TILLERMAN_CLUSTER": self.name}
        for role, name in (("SERVER", server), ("PRIMARY", self.state.primary or "")):
            address = self.settings.servers[name].address
            variables |= {
                f"TILLERMAN_{role}": name,
                f"TILLERMAN_{role}_HOST": address.host,
                f"TILLERMAN_{role}_PORT": str(address.port),
            }
        lock = self.surroundings.folder / "locks" / self.name / server
        await self.surroundings.run_command(arguments, variables, seconds, lock, on_line)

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
