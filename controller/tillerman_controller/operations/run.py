"""Runs an operation. The lock `Cluster.turn` is held meanwhile, so nothing else changes the state."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence

from tillerman_controller.model.events import Event
from tillerman_controller.model.operation import Operation, OperationKind, OperationState, Plan, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.state import Part
from tillerman_controller.operations.cluster import Cluster
from tillerman_controller.rules import announce, outcomes
from tillerman_core.observation import ServerError, ServerStatus
from tillerman_service.tasks import now


class Run(ABC):
    """A running operation. Its steps read and change only `state`, which is ahead of the store until `store` runs.

    Each write to the store lengthens an outage by milliseconds. So a change on which no call to a server depends is
    kept in memory, and is saved with the next write.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.state = cluster, cluster.state
        # These servers have answered the last call made through `ask`, so that call is no longer running on them.
        self.answered: set[str] = set()

    @abstractmethod
    async def carry_out(self) -> None:
        """Run the operation. Raise `Refused` or `ServerError` if it has to be undone."""

    @property
    def operation(self) -> Operation:
        assert self.state.operation is not None
        return self.state.operation

    @property
    def old_primary(self) -> str:
        return self.operation.old_primary or ""

    @property
    def target(self) -> str:
        return self.operation.target or ""

    def look(self) -> Situation:
        return self.cluster.situation().with_state(self.state)

    def change(self, *parts: Part) -> None:
        self.state = self.state.with_parts(*parts)

    def note_step(self, name: str, detail: str = "") -> None:
        self.state = self.state.recording(self.operation.in_step(name, self.cluster.wall_clock(), detail))

    async def store(self, events: Sequence[Event] = ()) -> None:
        await self.cluster.save(self.state, events)

    async def begin(self, name: str, detail: str = "") -> None:
        """Store the step before it starts, together with every change of state that it depends on."""
        self.stop_if_cancelled()
        self.note_step(name, detail)
        await self.store()

    async def show_progress(self, detail: str, events: Sequence[Event] = ()) -> None:
        self.state = self.state.recording(self.operation.with_detail(detail))
        await self.store(events)

    def stop_if_cancelled(self) -> None:
        self.cluster.stop_if_cancelled(self.operation)

    async def ask(self, server: str, call: Awaitable[ServerStatus]) -> ServerStatus:
        """Await a call to a server, and record its status or error as the server's latest poll."""
        observer = self.cluster.observer
        self.answered.discard(server)
        try:
            status = observer.completed(server, await call)
        except ServerError as error:
            observer.report(server, now(), error)
            raise ServerError(error.kind, f"{server}: {error}", error.number) from None
        observer.report(server, now(), status)
        self.answered.add(server)
        return status


def new_operation(
    situation: Situation, kind: OperationKind, request: Request, plan: Plan, operation_id: str | None = None
) -> Operation:
    operation = Operation(
        id=operation_id or uuid.uuid4().hex[:16],
        cluster=situation.name,
        kind=kind,
        request=request,
        epoch=situation.state.epoch,
        old_primary=situation.state.primary,
        target=plan.candidate,
        reasons=plan.reasons,
        outage_began_at=situation.primary_last_seen_at_work() if kind == "failover" else None,
        started_at=situation.snapshot.wall,
    )
    return operation.in_step("check", situation.snapshot.wall)


async def undo(cluster: Cluster, error: str, code: str) -> None:
    """End the stored operation, which has not reached its commit point."""
    operation = cluster.state.operation
    assert operation is not None
    outcome: OperationState = "failed" if operation.kind == "errant_repair" else "rolled_back"
    ended = operation.ended(outcome, cluster.wall_clock(), error, code)
    state = outcomes.undone(cluster.state, ended, cluster.cancellations.get(operation.id))
    await cluster.save(state, [announce.outcome(ended, state)], ended)
