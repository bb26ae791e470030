"""The questions that each topology answers in its own way. Nothing else asks which topology a cluster has."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from tillerman_controller.model.events import Event
from tillerman_controller.model.operation import AUTOMATIC, Request
from tillerman_controller.model.state import ClusterState
from tillerman_controller.model.verdict import Verdict

if TYPE_CHECKING:
    from tillerman_controller.model.situation import Situation

Job = Literal["adding a server", "the errant check"]


@dataclass(frozen=True)
class Reads:
    # None disconnects the server's readers; 0 lets them finish.
    weight: int | None
    # Why the server gets no new reads, as words that follow its name: "is quarantined".
    obstacle: str | None = None


class Assessment(Protocol):
    """What one server may do. Routing, the set of ackers and the choice of a successor ask here, and nowhere else.

    Each obstacle is None, or the words that follow the server's name.
    """

    def reads(self, writer: str | None) -> Reads: ...

    def obstacle_to_acknowledging(self) -> str | None: ...

    def obstacle_to_promotion(self, request: Request = AUTOMATIC) -> str | None: ...

    def obstacle_to_commits(self) -> str | None:
        """Return why a primary that answers and is not read-only still cannot commit, or None."""

    def has_caught_up(self) -> bool:
        """Whether a server that is returning to service has caught up."""

    def is_replica(self) -> bool: ...

    def member_state(self) -> str | None:
        """Return the server's state in its Galera cluster or replication group, or None if it has no such state."""


@dataclass(frozen=True)
class Forecast:
    """What would happen if the primary died now. Status, `explain` and the alerts all show this one answer."""

    # The best successor, even if something prevents a failover, and the lines of its plan.
    candidate: str | None = None
    plan: list[str] = field(default_factory=list)
    # Obstacles to a failover: `faults` are wrong with the cluster, and `choices` come from settings or a person.
    faults: list[str] = field(default_factory=list)
    choices: list[str] = field(default_factory=list)
    # In seconds, for a primary that is killed. None where there is no candidate, or nothing to tell it by.
    outage: float | None = None

    @property
    def obstacles(self) -> list[str]:
        return self.choices + self.faults


@dataclass(frozen=True)
class NoPromotion:
    """The page that is sent when a lost primary is not replaced, and the reason that it gives."""

    page: Event
    cause: str


class Rules(Protocol):
    """A topology's decisions. `operations.topology.Topology` adds its operations."""

    # Whether the servers replicate by binlog, and so have semi-sync, GTIDs to compare, and roles to change.
    replicates_binlogs: bool

    def find_primary(self, situation: "Situation", /) -> "Situation":
        """Choose a primary if none is stored, and update what is stored about the primary."""

    def review(self, situation: "Situation", verdict: Verdict, /) -> "Situation":
        """Run the rest of a pass over a cluster that has a primary. The actions to take are put in `verdict`."""

    def assess(self, situation: "Situation", name: str, /) -> Assessment: ...

    def forecast(self, situation: "Situation", so_far: Forecast, /) -> Forecast:
        """Complete the forecast. `so_far` has the obstacles that apply to every topology."""

    def is_lossless(self, situation: "Situation", /) -> bool:
        """Whether it is proved that a failover now would lose no acknowledged write."""

    def rehearse_loss(self, situation: "Situation", /) -> "tuple[Situation, NoPromotion] | None":
        """The situation with the primary dead, and the page that would then be sent."""

    def conditions(self, situation: "Situation", /) -> Iterable[Event]: ...

    def notices(self, before: ClusterState, situation: "Situation", /) -> Iterable[Event]:
        """Return the events that announce the change from `before` to the current state."""

    def check_offers(self, situation: "Situation", job: Job, /) -> None:
        """Raise `Refused` if `job` is not available for this cluster."""
