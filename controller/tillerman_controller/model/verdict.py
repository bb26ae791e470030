"""What one pass over a cluster has decided."""

from dataclasses import dataclass, field, replace

from tillerman_controller.model.changes import AnyChange, CommitRow, Inspect
from tillerman_controller.model.events import Event
from tillerman_controller.model.operation import AUTOMATIC, Operation, OperationKind, Plan, Request
from tillerman_controller.model.state import ClusterState


@dataclass
class Verdict:
    """The result of one pass. `state` is stored before any change starts."""

    state: ClusterState
    events: list[Event] = field(default_factory=list)
    changes: list[AnyChange] = field(default_factory=list)
    row: CommitRow | None = None
    inspections: list[Inspect] = field(default_factory=list)
    failover: Plan | None = None
    switchover: Plan | None = None
    # A move away from a sick primary.
    move: tuple[OperationKind, Request, Plan] | None = None
    rebuild: Plan | None = None
    rewind: Plan | None = None
    finished: Operation | None = None
    # The conditions that hold now, announced or not.
    wrong: list[Event] = field(default_factory=list)

    def operation_to_start(self, may_promote: bool, may_move: bool) -> tuple[OperationKind, Request, Plan] | None:
        if self.failover and may_promote:
            return "failover", AUTOMATIC, self.failover
        if self.move and may_move:
            return self.move
        if self.switchover and may_promote:
            # The primary cannot take writes, so its clients must not be able to abort the switchover.
            return "switchover", replace(AUTOMATIC, cut_clients=True), self.switchover
        if self.rewind:
            return "rewind", AUTOMATIC, self.rewind
        return ("rebuild", AUTOMATIC, self.rebuild) if self.rebuild else None
