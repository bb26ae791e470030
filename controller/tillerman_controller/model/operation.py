"""An operation: what was asked for, its plan, and the steps that it has taken."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal, Self

from pydantic import ConfigDict, model_validator

OperationKind = Literal["failover", "switchover", "errant_repair", "adopt", "rebuild", "rewind"]
OperationState = Literal["running", "succeeded", "failed", "rolled_back"]


class Record:
    """Something that is stored, and that the REST API shows with all of its fields."""

    __pydantic_config__ = ConfigDict(json_schema_serialization_defaults_required=True)


@dataclass(frozen=True, kw_only=True)
class Request(Record):
    """What a person, or the death of the primary, asked for."""

    by: str
    # True if tillerman started it by itself. `by` cannot show that, because a token may have the same name.
    automatic: bool = False
    # True if tillerman started it to leave a primary that is alive, and of no use to clients.
    leaves_sick_primary: bool = False
    # True for such a move if the primary still works, and its host is about to stop it.
    before_shutdown: bool = False
    to: str | None = None
    # For a rebuild: the server to copy.
    donor: str | None = None
    accept_errant: str | None = None
    accept_data_loss: bool = False
    # Clients that outlast a switchover's drain_timeout are disconnected, and do not abort it.
    cut_clients: bool = False
    strand_feeds: bool = False
    # The epoch in which the plan was shown. The request is refused in any other epoch.
    expected_epoch: int | None = None
    reason: str = ""

    @property
    def cannot_drain(self) -> bool:
        """Whether the primary's clients can no longer end their work."""
        return self.leaves_sick_primary and not self.before_shutdown

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: object) -> object:
        """Infer `automatic` from `by` for requests stored in format 1. Stored operations are never rewritten."""
        if not isinstance(stored, dict):
            return stored
        return {"automatic": stored.get("by") == "tillerman" and stored.get("to") is None} | stored


AUTOMATIC = Request(by="tillerman", automatic=True)
# No client of a sick primary can finish its work, so none may hold the move up.
MOVE = replace(AUTOMATIC, leaves_sick_primary=True, cut_clients=True)
HAND_OVER = replace(MOVE, before_shutdown=True)


@dataclass(frozen=True)
class Plan:
    """What an operation would do. The sentences are only shown to people; no decision depends on them."""

    candidate: str
    # Why this server was chosen, and why each other server was not.
    choice: list[str]
    # Why the primary is being replaced, and why that loses no acknowledged write.
    evidence: str = ""
    proof: str = ""
    # A replica that has received more, from which the candidate first catches up.
    donor: str | None = None

    @property
    def reasons(self) -> list[str]:
        catching_up = [f"{self.candidate} first catches up from {self.donor}"] if self.donor else []
        return [*filter(None, (self.evidence, self.proof)), *self.choice, *catching_up]


@dataclass(frozen=True, kw_only=True)
class Step(Record):
    name: str
    started_at: datetime
    finished_at: datetime | None = None
    detail: str = ""


@dataclass(frozen=True, kw_only=True)
class Operation(Record):
    id: str
    cluster: str
    kind: OperationKind
    state: OperationState = "running"
    dry_run: bool = False
    request: Request
    # The epoch in which the operation was planned. Null if it was stored without one.
    epoch: int | None = None
    old_primary: str | None
    target: str | None = None
    # For a rebuild: the server that is being copied.
    donor: str | None = None
    # The evidence, the rule, and why each other server was passed over.
    reasons: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    # Past the commit point the old primary is never restored.
    committed: bool = False
    # For a failover: when the old primary was last seen working, and whether it was proved that nothing is lost.
    outage_began_at: datetime | None = None
    lossless: bool | None = None
    # The seconds that each proxy host spent on changing its proxy during the step `route`.
    proxy_seconds: dict[str, float] = field(default_factory=dict)
    code: str | None = None
    error: str | None = None
    started_at: datetime
    finished_at: datetime | None = None

    @property
    def runs_beside_the_loop(self) -> bool:
        return self.kind in ("rebuild", "rewind")

    def has_begun(self, *names: str) -> bool:
        return any(step.name in names for step in self.steps)

    def in_step(self, name: str, at: datetime, detail: str = "") -> Self:
        return replace(self, steps=[*self._closed_steps(at), Step(name=name, started_at=at, detail=detail)])

    def with_detail(self, detail: str) -> Self:
        return replace(self, steps=[*self.steps[:-1], replace(self.steps[-1], detail=detail)])

    def ended(self, state: OperationState, at: datetime, error: str | None = None, code: str | None = None) -> Self:
        return replace(self, state=state, steps=self._closed_steps(at), finished_at=at, error=error, code=code)

    def _closed_steps(self, at: datetime) -> list[Step]:
        return [step if step.finished_at else replace(step, finished_at=at) for step in self.steps]
