"""What is stored about a cluster, its operations and its history. GTID sets are stored as text."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from tillerman_core.route import Route
from tillerman_core.settings.controller import Severity

OperationKind = Literal["failover", "switchover", "errant_repair"]
OperationState = Literal["running", "succeeded", "failed", "rolled_back"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Request(Record):
    """What a person, or the death of the primary, asked for."""

    by: str
    to: str | None = None
    accept_errant: str | None = None
    accept_data_loss: bool = False


class Step(Record):
    name: str
    started_at: datetime
    finished_at: datetime | None = None
    detail: str = ""


class Operation(Record):
    id: str
    cluster: str
    kind: OperationKind
    state: OperationState = "running"
    dry_run: bool = False
    request: Request
    old_primary: str | None
    target: str | None = None
    # The evidence, the rule, and why each other server was passed over.
    reasons: list[str] = []
    steps: list[Step] = []
    # Past the commit point the old primary is never restored.
    committed: bool = False
    code: str | None = None
    error: str | None = None
    started_at: datetime
    finished_at: datetime | None = None

    def in_step(self, name: str, at: datetime, detail: str = "") -> Self:
        return self.but(steps=[*self._closed_steps(at), Step(name=name, started_at=at, detail=detail)])

    def with_detail(self, detail: str) -> Self:
        return self.but(steps=[*self.steps[:-1], self.steps[-1].but(detail=detail)])

    def ended(self, state: OperationState, at: datetime, error: str | None = None, code: str | None = None) -> Self:
        return self.but(state=state, steps=self._closed_steps(at), finished_at=at, error=error, code=code)

    def _closed_steps(self, at: datetime) -> list[Step]:
        return [step if step.finished_at else step.but(finished_at=at) for step in self.steps]


class Acker(Record):
    # joining: may acknowledge, but what it holds is unproven. proven: has passed a barrier.
    # leaving: cannot acknowledge, and stays in the set until a barrier has followed.
    standing: Literal["joining", "proven", "leaving"] = "joining"
    # The start time of the server process that passed the barrier.
    boot: int | None = None


class PrimaryRecord(Record):
    """What the errant check needs to know about the primary once it is dead."""

    # The primary's own origin, and that of a source outside the cluster that feeds it.
    origins: list[str]
    gtids: str


class ClusterState(Record):
    epoch: int = 0
    primary: str | None = None
    primary_record: PrimaryRecord | None = None
    # The start time of the primary's process when it was last seen to take writes.
    opened_boot: int | None = None
    journal_epoch: int = 0

    ackers: dict[str, Acker] = {}
    protected: bool = False
    # Semi-sync is meant to be off, for want of ackers.
    degraded: bool = False
    # A barrier counts only if it was asked for in this round. Every new doubt starts a round.
    barrier_round: int = 0
    # The primary's count of commits released without an acknowledgement, when the round began.
    unacknowledged_commits: int = 0

    errant: dict[str, str] = {}
    quarantined: list[str] = []
    # Replicas whose threads tillerman has stopped or is about to, and whether to start the applier again.
    interrupted: dict[str, bool] = {}
    # A failover has stopped the receivers, so their silence is no longer evidence.
    revoked: bool = False

    server_ids: dict[str, int] = {}
    route: Route | None = None
    # The agent that was last the only holder of each floating IP.
    vip_holders: dict[str, str] = {}
    operation: Operation | None = None
    last_failover_at: datetime | None = None
    # The conditions that have been announced and still hold.
    announced: list[str] = []


class Event(Record):
    kind: str
    severity: Severity
    message: str
    server: str | None = None
    operation: str | None = None


class StoredEvent(Event):
    id: int
    cluster: str
    time: datetime
