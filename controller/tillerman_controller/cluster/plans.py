"""Describes what an operator's control would do, for the confirmation prompt."""

from tillerman_controller.model.controls import Silence
from tillerman_controller.model.situation import Situation
from tillerman_controller.replication.decide import acker_set
from tillerman_controller.rules import readiness

PAUSE = "Nothing fails over unasked, and no server is repaired, until the pause ends. Routing and alerts go on"
RESUME = "Failover and repair go on. If the primary is dead, it is replaced at once"
CLEAR_COOLDOWN = "The next automatic failover may start at once"
ACKNOWLEDGE = "That errant set raises no more alerts. A server that has it is still not promoted"
END_SILENCE = "Alerts are sent again, first those for what is still wrong"


def of_silence(after: Situation) -> str:
    silence: Silence | None = after.state.controls.silence
    assert silence is not None
    held = "No alert is sent, not even a page," if silence.pages else "Only pages are sent"
    return f"{held} {silence.describe()}. Whatever is still wrong then is told"


def of_leaving(after: Situation, name: str) -> str:
    entry = after.state.members.maintenance[name]
    if entry.phase == "returning":
        return f"{name} is repaired again, and returns to service once it has caught up"
    how_long = (
        "for good. Its receiver is stopped, and its data stays" if entry.phase == "removing" else entry.describe()
    )
    return f"{name} serves no reads, and is no acker and no candidate, {how_long}"


def of_limits(after: Situation, group: str) -> str:
    limits = after.settings.groups()[group]
    return (
        f"Reader group {group} of {after.name}: max_lag {limits.max_lag:g} s, hard_max_lag {limits.hard_max_lag:g} s, "
        f"min_readers {limits.min_readers}, read_from_primary {limits.read_from_primary}"
    )


def consequences(before: Situation, after: Situation) -> list[str]:
    found = []
    if before.wants_semi_sync and len(acker_set.staying(after)) < after.settings.acks <= len(acker_set.staying(before)):
        found.append("Too few ackers stay, so the cluster is unprotected meanwhile")
    was, will = readiness.forecast(before), readiness.forecast(after)
    if will.obstacles and not was.obstacles:
        found.append(f"A dead primary would then not be replaced unasked: {'; '.join(will.obstacles)}")
    elif not will.obstacles and (was.obstacles or was.candidate != will.candidate):
        found.append(f"A dead primary would then be replaced with {will.candidate}")
    return found
