"""Which server a rebuild copies. A fit replica spares the primary that work."""

from tillerman_controller.model.operation import Request
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide.assessment import ReplicaAssessment
from tillerman_core.refusals import Refusal


def choose(situation: Situation, recipient: str, request: Request) -> str:
    if request.donor:
        if obstacle := _obstacle(situation, request.donor, recipient):
            raise Refusal.UNFIT_DONOR(server=request.donor, obstacle=obstacle)
        return request.donor
    servers, primary = situation.settings.servers, situation.primary_name
    fit = [name for name in situation.others if not _obstacle(situation, name, recipient)]
    # Above all within the recipient's site. Then a replica, and the one that is least wanted for other work.
    return min(
        [*fit, primary],
        key=lambda name: (
            servers[name].site != servers[recipient].site,
            name == primary,
            name in situation.state.protection.ackers,
            servers[name].weight,
        ),
    )


def _obstacle(situation: Situation, name: str, recipient: str) -> str | None:
    if name == situation.state.primary:
        return None
    if name not in situation.settings.servers:
        return f"is no server of {situation.name}"
    if name == recipient:
        return "is the server to be rebuilt"
    assessment, status = ReplicaAssessment(situation, name), situation.status(name)
    if obstacle := assessment.obstacle_to_passing_on() or ("is in maintenance" * situation.is_away(name)):
        return obstacle
    if status is None or situation.primary is None or not assessment.has_caught_up():
        return "has not caught up"
    if status.other_channels:
        return "has a channel that is not tillerman's"
    return "is of another release series" if status.version[:2] != situation.primary.version[:2] else None


def check_is_no_donor(situation: Situation, name: str) -> None:
    """Refuse to change the data of a server that is being copied."""
    for recipient, work in situation.state.rebuilds.running.items():
        if work.donor == name and work.steps[-1].name == "copy":
            raise Refusal.IS_BEING_COPIED(server=name, recipient=recipient, operation=work.id)
