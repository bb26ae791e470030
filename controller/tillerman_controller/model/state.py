"""All that is stored about one cluster. It is made of small parts, and each is changed as a whole."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self, get_args

from tillerman_controller.model.controls import Announced, Controls
from tillerman_controller.model.errant import Errant
from tillerman_controller.model.members import Channels, Members, Rebuilds, without
from tillerman_controller.model.operation import Operation
from tillerman_controller.model.primary import Component, History, Schedule, Tenure
from tillerman_controller.model.protection import Protection
from tillerman_core.route import Route
from tillerman_core.topology import ForeignKind

# before_commit: an operation is running and can still be undone. after_commit: repair opens the new primary.
# finishing: repair brings the other servers into line after an operation, even during a pause.
Phase = Literal["steady", "before_commit", "after_commit", "finishing"]


@dataclass(frozen=True, kw_only=True)
class Foreign:
    """Why tillerman cannot manage this cluster."""

    kind: ForeignKind
    evidence: str


@dataclass(frozen=True, kw_only=True)
class ClusterState:
    # `epoch` rises with each new primary. `journal_epoch` equals it once that primary has committed its journal row.
    epoch: int = 0
    journal_epoch: int = 0
    primary: str | None = None
    route: Route | None = None
    foreign: Foreign | None = None
    operation: Operation | None = None
    # Repair has yet to finish or undo the last operation.
    unfinished: bool = False
    # The promotions whose after_promotion command has yet to end, oldest first.
    hooks_due: list[Operation] = field(default_factory=list)

    tenure: Tenure = field(default_factory=Tenure)
    protection: Protection = field(default_factory=Protection)
    errant: Errant = field(default_factory=Errant)
    history: History = field(default_factory=History)
    schedule: Schedule = field(default_factory=Schedule)
    component: Component = field(default_factory=Component)
    members: Members = field(default_factory=Members)
    rebuilds: Rebuilds = field(default_factory=Rebuilds)
    channels: Channels = field(default_factory=Channels)
    controls: Controls = field(default_factory=Controls)
    announced: Announced = field(default_factory=Announced)

    @property
    def phase(self) -> Phase:
        if self.operation:
            return "after_commit" if self.operation.committed else "before_commit"
        return "finishing" if self.unfinished else "steady"

    def with_parts(self, *parts: "Part") -> Self:
        """Replace each part of the state with the given part of the same type. Return `self` if nothing differs."""
        changed = {_PLACES[type(part)]: part for part in parts if part != getattr(self, _PLACES[type(part)])}
        return replace(self, **changed) if changed else self  # type: ignore[arg-type]

    def with_primary(self, name: str, epoch: int, tenure: Tenure) -> Self:
        """Make `name` the primary, and drop what was known of the previous one. Every new primary is set here."""
        return replace(
            self,
            epoch=epoch,
            primary=name,
            tenure=tenure,
            component=replace(self.component, history_doubt=None),
            members=self.members.in_service(name),
            channels=replace(self.channels, interrupted=without(self.channels.interrupted, name)),
        )

    def without_primary(self) -> Self:
        """Forget the primary, and also the route, so that the old writer is not published again under a new epoch."""
        return replace(self, primary=None, route=None, protection=self.protection.unprotected())

    def recording(self, operation: Operation) -> Self:
        """Record that an operation has begun, progressed or ended. Rebuilds and rewinds run beside the one other."""
        if operation.runs_beside_the_loop:
            return self.with_parts(self.rebuilds.recording(operation))
        if operation.state != "running":
            return replace(self, operation=None)
        return replace(self, operation=operation, unfinished=True)


Part = (
    Tenure | Protection | Errant | History | Schedule | Component | Members | Rebuilds | Channels | Controls | Announced
)
_PLACES = {kind: kind.__name__.lower() for kind in get_args(Part)}
