"""One cluster's connections and background work, and the only place where its state is saved."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import structlog

from tillerman_controller.model.events import Event
from tillerman_controller.model.operation import Operation
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.snapshot import Controllers, Snapshot
from tillerman_controller.model.state import ClusterState
from tillerman_controller.model.topology import Rules
from tillerman_controller.observe.agents import AgentRegistry
from tillerman_controller.observe.errant import ErrantReader
from tillerman_controller.observe.pace import FailureElsewhere
from tillerman_controller.observe.preparedness import Examiner
from tillerman_controller.observe.servers import Observer
from tillerman_controller.operations.repairs import Repairs
from tillerman_controller.rules import membership
from tillerman_controller.store.interface import Store
from tillerman_core.database import Database, LeaderLease
from tillerman_core.gtid import GtidSet
from tillerman_core.refusals import Refusal
from tillerman_core.settings.controller import ClusterSettings
from tillerman_core.settings.values import Address
from tillerman_service.commands import run_command
from tillerman_service.tasks import WakeUp, now

log = structlog.get_logger()

_CALM_TRIES, _STALLED_TRIES, _CALM_PAUSE = 20, 80, 0.025

RunCommand = Callable[[Sequence[str], Mapping[str, str], float, Path, Callable[[str], None]], Awaitable[None]]


@dataclass(frozen=True)
class Dependencies:
    """All that a cluster needs from outside."""

    store: Store
    connect: Callable[[Address], Database]
    on_event: Callable[[str, Event], None]
    # The folder for saved transactions and for the lock files of commands.
    folder: Path
    run_command: RunCommand = run_command
    wall_clock: Callable[[], datetime] = lambda: datetime.now(UTC)
    # This controller's URL, and its leader lease if there are several controllers.
    leader: str | None = None
    leader_lease: LeaderLease | None = None
    failure_elsewhere: FailureElsewhere = field(default_factory=FailureElsewhere)
    controllers: Callable[[], Controllers] = Controllers


class Cluster:
    def __init__(self, name: str, settings: ClusterSettings, topology: Rules, dependencies: Dependencies) -> None:
        self.name = name
        self._topology = topology
        self.dependencies = dependencies
        self.wall_clock = dependencies.wall_clock
        self.from_file = self.settings = settings
        self.databases: dict[str, Database] = {}
        self._version = 0
        self.state = ClusterState()
        # What the last pass found wrong.
        self.wrong: list[Event] = []
        self.wake_up = WakeUp()
        # Held by whoever decides and stores: a pass, a request's checks, or an operation.
        self.turn = asyncio.Lock()
        self.requests_turn = asyncio.Lock()
        # When a change was last requested. Such a request may wait for a long time before it holds either lock.
        self.asked_at = 0.0
        # Who has asked to cancel an operation, by its id.
        self.cancellations: dict[str, str] = {}
        # The operations that have ended since this process started, counted by kind and outcome.
        self.ended: Counter[tuple[str, str]] = Counter()
        self.last_ended: dict[str, Operation] = {}
        self.expiries: dict[str, datetime] = {}
        self.route_listeners: set[WakeUp] = set()
        self.observer = Observer(settings, self.databases, self.wake_up.wake, name, dependencies.failure_elsewhere)
        self.examiner = Examiner(lambda: self.settings, self.databases, self.observer)
        self.agents = AgentRegistry(self.wake_up.wake)
        self.repairs = Repairs(name, lambda: self.settings, self.databases, self.observer, self.wake_up.wake)
        self.errant_reader = ErrantReader(name, settings, self.databases, dependencies.folder, self.wake_up.wake)

    async def load(self) -> None:
        self.state, self._version = await self.dependencies.store.load(self.name)
        self.take_in_members()
        for name, acker in self.state.protection.ackers.items():
            self.observer.expect_relay_log(name, acker.relay_log_marks)

    def take_in_members(self) -> None:
        primary, record = self.state.primary, self.state.tenure.record
        self.observer.inherited = {primary: GtidSet.parse(record.inherited)} if primary and record else {}
        self.settings = membership.in_force(self.from_file, self.state)
        if self.settings.servers.keys() == self.databases.keys():
            return
        for name in self.databases.keys() - self.settings.servers.keys():
            self.repairs.forget(name)
            self.databases.pop(name).close()
        for name, server in self.settings.servers.items():
            if name not in self.databases:
                self.databases[name] = self.dependencies.connect(server.address)
        self.observer.take_in_members()

    def close_connections(self) -> None:
        for database in self.databases.values():
            database.close()

    def is_calm(self) -> bool:
        """Whether another controller could take over now without losing or delaying anything."""
        situation = self.situation()
        at_work = (
            self.state.operation or self.state.rebuilds.running or self.state.hooks_due or self.requests_turn.locked()
        )
        return not (at_work or situation.snapshot.changing) and (
            situation.primary is not None or self.state.primary is None
        )

    def situation(self) -> Situation:
        snapshot = Snapshot(
            now=now(),
            wall=self.wall_clock(),
            servers=dict(self.observer.tracks),
            agents=dict(self.agents.contacts),
            listening_since=self.agents.listening_since,
            changing=self.repairs.changing(),
            barrier=self.repairs.barrier,
            locked=dict(self.repairs.locked),
            findings=dict(self.errant_reader.findings),
            repair_errors=self.repairs.errors,
            events_started=self.repairs.events_started,
            event_failures=dict(self.repairs.event_failures),
            passwords_given=dict(self.repairs.passwords_given),
            logins=dict(self.repairs.logins),
            expiries=dict(self.expiries),
            controllers=self.dependencies.controllers(),
            applier_started_at=dict(self.repairs.applier_started_at),
            syncing_restored=frozenset(self.repairs.syncing_restored),
            preparedness=self.examiner.findings(),
        )
        return Situation(
            self.name,
            self.settings,
            self.state,
            snapshot,
            self._topology,
            self.settings.mode != self.from_file.mode,
            self._struck(),
        )

    def _struck(self) -> frozenset[str]:
        return frozenset(self.settings.servers.keys() - self.from_file.servers.keys() - self.state.members.added.keys())

    async def save(self, state: ClusterState, events: Sequence[Event] = (), ended: Operation | None = None) -> None:
        """Write the state to the store, and only then push a new route or announce the events."""
        if not events and ended is None and (state is self.state or state == self.state):
            return
        # Finish the write even if the caller is cancelled, or the store would be ahead of `self.state`.
        saving = asyncio.ensure_future(self._save(state, events, ended))
        try:
            await asyncio.shield(saving)
        except asyncio.CancelledError:
            saving.add_done_callback(self._log_failure)
            await asyncio.wait([saving])
            raise

    def stop_if_cancelled(self, operation: Operation) -> None:
        if by := self.cancellations.get(operation.id):
            raise Refusal.CANCELLED(by=by)

    def _log_failure(self, saving: "asyncio.Future[None]") -> None:
        """Log a failed write, because the caller was cancelled and cannot receive the error."""
        if not saving.cancelled() and (error := saving.exception()):
            log.warning(f"the last change was not stored: {error}", cluster=self.name)

    async def _save(self, state: ClusterState, events: Sequence[Event], ended: Operation | None) -> None:
        operations = [
            operation for operation in (state.operation, *state.rebuilds.running.values(), ended) if operation
        ]
        store = self.dependencies.store
        if self.dependencies.leader_lease:
            self.dependencies.leader_lease.check()
        self._version = await store.save(self.name, state, self._version, self.wall_clock(), events, operations)
        before, self.state = self.state, state
        has_new_history = before.tenure.record is not None and state.tenure.record is None
        if self._struck() or has_new_history or _membership_of(state) != _membership_of(before):
            self.take_in_members()
        if state.route != before.route:
            for listener in self.route_listeners:
                listener.wake()
        for event in events:
            self.dependencies.on_event(self.name, event)
        if ended and not ended.dry_run:
            self.ended[ended.kind, ended.state] += 1
            self.last_ended[ended.kind] = ended
        if ended:
            self.cancellations.pop(ended.id, None)
        self.wake_up.wake()

    async def run_command(self, arguments: Sequence[str], server: str, seconds: float) -> None:
        """Run a command from the settings, with `server` and the primary in its environment."""
        await self.run_with(arguments, {"SERVER": server, "PRIMARY": self.state.primary}, {}, server, seconds)

    async def run_with(
        self,
        arguments: Sequence[str],
        servers: Mapping[str, str | None],
        facts: Mapping[str, str],
        lock: str,
        seconds: float,
        on_line: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Run a command under a lock. Names and reasons are passed as environment variables, never as code."""
        values = {"CLUSTER": self.name, **facts}
        for role, name in servers.items():
            values[role] = name or ""
            if server := self.settings.servers.get(name or ""):
                values |= {f"{role}_HOST": server.host, f"{role}_PORT": str(server.port)}
        variables = {f"TILLERMAN_{key}": value for key, value in values.items()}
        path = self.dependencies.folder / "locks" / self.name / lock
        if self.dependencies.leader_lease:
            await self.dependencies.leader_lease.confirm()
        await self.dependencies.run_command(arguments, variables, seconds, path, on_line)

    async def until_first_look(self) -> None:
        """Wait until every server has been polled once, so that none is shown as unreachable just after a start."""
        deadline = now() + self.settings.failure_timeout
        while not self.situation().has_looked and now() < deadline:
            await asyncio.sleep(_CALM_PAUSE)

    async def look_afresh(self) -> None:
        """Read the replicas first and the primary second, as the errant check requires."""
        await self.observer.refresh(name for name in self.settings.servers if name != self.state.primary)
        await self.observer.refresh([self.state.primary])

    async def look_when_calm(self) -> None:
        """Poll until repairs and reconnecting receivers have settled, so that they do not get a request refused."""
        for tries in range(1, _STALLED_TRIES):
            await self.look_afresh()
            situation = self.situation()
            unsettled = any(situation.status(name) for name in situation.snapshot.changing)
            connecting = any(
                status.source and status.source.receiver == "connecting" for _, status in situation.replicas()
            )
            stalled = any(map(situation.is_stalled_by_a_change, situation.snapshot.servers))
            if situation.primary is None or not (stalled or ((unsettled or connecting) and tries < _CALM_TRIES)):
                return
            await asyncio.sleep(_CALM_PAUSE)


def _membership_of(state: ClusterState) -> object:
    """Return the parts of the state that `take_in_members` depends on, unless a member was deleted from the file."""
    return state.members.added, state.members.removed, state.primary, state.controls.limits, state.foreign
