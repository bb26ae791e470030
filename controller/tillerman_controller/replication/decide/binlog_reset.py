"""Whether a server's binlogs may be erased unasked. A rewind erases them, and so does a repair of MariaDB's GTIDs."""

from tillerman_controller.model.situation import Situation
from tillerman_controller.rules import consumers
from tillerman_core.observation import ServerStatus


def who_needs_them(situation: Situation, name: str) -> str | None:
    """Say who would miss the server's binlogs, as words that follow its name."""
    if readers := consumers.of(situation, name):
        return f"has a consumer of its binlogs, {readers[0].user}@{readers[0].host}"
    for other, seen in situation.last_seen.items():
        if other == name or situation.cannot_be_compared(other):
            continue
        # A replica of a former primary is re-pointed, unless the settings chain it there.
        if situation.source_of(seen) == name == situation.settings.servers[other].source:
            return f"is the source of {other}"
        if _sources_for(situation, other, seen) == [name] and other != situation.state.primary:
            return f"has the only binlogs from which {other} could catch up"
    return None


def has_the_only_copy(situation: Situation, name: str, status: ServerStatus) -> bool:
    """Whether its binlogs go back further than those of any other server."""
    others = (seen for other, seen in situation.reachable.items() if other != name and seen.logs_updates)
    return not any(status.purged.reaches(seen.purged) for seen in others)


def _sources_for(situation: Situation, name: str, status: ServerStatus) -> list[str]:
    """The primary counts even while it is out of sight, since nothing is erased until there is one again."""
    known = {other: seen for other, seen in situation.last_seen.items() if other == situation.state.primary}
    return [
        other
        for other, source in (known | situation.reachable).items()
        if other != name and situation.can_follow(name, status, source)
    ]
