"""The one assessment of a member: whether it may serve reads, and be the writer, and why not."""

from dataclasses import dataclass

from tillerman_controller.galera.decide import view
from tillerman_controller.model.operation import AUTOMATIC, Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.model.topology import Reads
from tillerman_controller.rules import permission


@dataclass(frozen=True)
class MemberAssessment:
    """Implements `model.topology.Assessment` for Galera."""

    situation: Situation
    name: str

    def reads(self, writer: str | None) -> Reads:
        situation, name, state = self.situation, self.name, self.member_state()
        if name == writer:
            return Reads(None, "is the writer")
        if state is None:
            before = situation.state.route.readers.get(name) if situation.state.route else None
            weight = None if situation.is_down(name) or view.is_outside(situation, name) else before
            return Reads(weight, None if weight else "is unreachable")
        if state == "synced":
            return (
                Reads(0, "is in maintenance")
                if situation.is_away(name)
                else Reads(situation.settings.servers[name].weight)
            )
        return Reads(0 if state in ("donor", "desynced", "joining") else None, f"is {state}")

    def obstacle_to_acknowledging(self) -> str | None:
        return "uses no semi-sync"

    def obstacle_to_promotion(self, request: Request = AUTOMATIC) -> str | None:
        situation, name, state = self.situation, self.name, self.member_state()
        if name == situation.state.primary:
            return "is the writer already"
        if state is None:
            return situation.why_no_status(name)
        changes_sides = view.is_split(situation) and request.accept_data_loss and request.to == name
        if state not in ("synced", "donor") and not changes_sides:
            return f"is {state}"
        status = situation.status(name)
        return "is read-only" if status and status.read_only else permission.ruled_out(situation, name, request)

    def obstacle_to_commits(self) -> str | None:
        member = view.member(self.situation, self.name)
        return f"is {member.state}" if member and not member.can_commit else None

    def has_caught_up(self) -> bool:
        status = self.situation.settled(self.name)
        return bool(status and status.galera and status.galera.state == "synced")

    def is_replica(self) -> bool:
        return view.member(self.situation, self.name) is not None

    def member_state(self) -> str | None:
        return view.state_of(self.situation, self.name)
