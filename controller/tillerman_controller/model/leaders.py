"""Which controller should lead a cluster. All controllers compute the same answer, so they need not negotiate."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

# Any controller may take a cluster that has had no leader for this many seconds.
_TAKE_AFTER = 1.0
# A controller must be up for this many seconds to get a cluster back, so one that keeps restarting gets none.
HAND_OVER_AFTER = 30.0


@dataclass(frozen=True)
class Member:
    url: str
    clusters: list[str]
    first_seen_at: float
    # Why it still has its old settings.
    reload_error: str = ""


@dataclass(frozen=True)
class Standing:
    """The controllers by their ids, and the id of each cluster's leader."""

    me: str | None = None
    members: Mapping[str, Member] = field(default_factory=dict)
    leaders: Mapping[str, str] = field(default_factory=dict)

    def leader_url(self, cluster: str) -> str | None:
        """Return the URL of the cluster's leader, or None if there is no leader or this controller leads."""
        leader = self.leaders.get(cluster, "")
        return self.members[leader].url if leader in self.members and leader != self.me else None


def first_choice(standing: Standing, cluster: str) -> str | None:
    """Pick the preferred leader by rendezvous hashing, so a controller that comes or goes moves only its own share."""
    able = [name for name, member in standing.members.items() if cluster in member.clusters]
    return max(
        able, key=lambda name: hashlib.sha256(f"{standing.members[name].url} {cluster}".encode()).digest(), default=None
    )


def should_stand(standing: Standing, cluster: str, vacant_for: float) -> bool:
    if standing.me not in standing.members or standing.leaders.get(cluster, standing.me) != standing.me:
        return False
    return first_choice(standing, cluster) == standing.me or vacant_for >= _TAKE_AFTER


def should_hand_over(standing: Standing, cluster: str, now: float, undisturbed_since: float) -> bool:
    choice = first_choice(standing, cluster)
    if choice is None or choice == standing.me:
        return False
    return now - max(standing.members[choice].first_seen_at, undisturbed_since) >= HAND_OVER_AFTER
