"""Which controller should lead a cluster. Each works that out alike, so they spread with no talk between them."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

# Any controller takes a cluster that its first choice has left without a leader for so long.
_TAKE_AFTER = 1.0
# One that keeps restarting is given nothing back.
HAND_OVER_AFTER = 30.0


@dataclass(frozen=True)
class Member:
    url: str
    clusters: list[str]
    first_seen_at: float


@dataclass(frozen=True)
class Standing:
    """The controllers by their ids, and the id of each cluster's leader."""

    me: str | None = None
    members: Mapping[str, Member] = field(default_factory=dict)
    leaders: Mapping[str, str] = field(default_factory=dict)

    def leader_url(self, cluster: str) -> str | None:
        """Of another controller."""
        leader = self.leaders.get(cluster, "")
        return self.members[leader].url if leader in self.members and leader != self.me else None


def first_choice(standing: Standing, cluster: str) -> str | None:
    """Rendezvous hashing: when a controller comes or goes, only its own share moves."""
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
