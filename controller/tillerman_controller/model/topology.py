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
    # None cuts the server's readers off; 0 lets them finish.
    weight: int | None
    # Why it gets no new reads, to follow its name: "is quarantined".
    obstacle: str | None = None


class Assessment(Protocol):
    """What one server may do. Routing, the set of ackers and the choice of a successor ask here, and nowhere else.

    Each obstacle is None, or the words that follow the server's name.
    """

    def reads(self, writer: str | None) -> Reads: ...

    def obstacle_to_acknowledging(self) -> str | None: ...

    def obstacle_to_promotion(self, request: Request = AUTOMATIC) -> str | None: ...

    def obstacle_to_commits(self) -> str | None:
        """Of a primary that answers, and is not read-only."""

    def has_caught_up(self) -> bool:
        """Of a server that returns to service."""

    def is_replica(self) -> bool: ...

    def member_state(self) -> str | None:
        """Where the servers have a view of one another, its state in that."""


@dataclass(frozen=True)
class Forecast:
    """What would happen if the primary died now. Status, `explain` and the alerts all show this one answer."""

    # The best successor, even if something stands in the way; and the lines of its plan.
    candidate: str | None = None
    plan: list[str] = field(default_factory=list)
    # What is wrong with the cluster, and what its mode or a person has chosen.
    faults: list[str] = field(default_factory=list)
    choices: list[str] = field(default_factory=list)

    @property
    def obstacles(self) -> list[str]:
        return self.choices + self.faults


@dataclass(frozen=True)
class NoPromotion:
    """The page for a lost primary that is not replaced, and the part of it that says why not."""

    page: Event
    cause: str


class Rules(Protocol):
    """A topology's decisions. `operations.topology.Topology` adds its operations."""

    # Whether its servers pass a binlog on, so that they have semi-sync, GTIDs to compare, and roles to change.
    replicates_binlogs: bool

    def find_primary(self, situation: "Situation", /) -> "Situation":
        """Take a primary if none is stored, and note what has become of it."""

    def review(self, situation: "Situation", verdict: Verdict, /) -> "Situation":
        """The rest of a pass over a cluster that has a primary. What is to be done goes into the verdict."""

    def assess(self, situation: "Situation", name: str, /) -> Assessment: ...

    def forecast(self, situation: "Situation", so_far: Forecast, /) -> Forecast:
        """`so_far` has the obstacles that every topology shares."""

    def is_lossless(self, situation: "Situation", /) -> bool:
        """Whether it is proved that a failover now would lose no acknowledged write."""

    def rehearse_loss(self, situation: "Situation", /) -> "tuple[Situation, NoPromotion] | None":
        """The situation with the primary dead, and the page that would then be sent."""

    def conditions(self, situation: "Situation", /) -> Iterable[Event]: ...

    def notices(self, before: ClusterState, situation: "Situation", /) -> Iterable[Event]:
        """What people are told of the change from that state to this."""

    def check_offers(self, situation: "Situation", job: Job, /) -> None:
        """Raises `Refused` if not."""
