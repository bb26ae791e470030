"""What is stored about semi-sync: which replicas may acknowledge, and what has been proved of them."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

# strict: each commit must wait for its ackers. off: semi-sync is turned off, because there are too few ackers.
# as_found: tillerman has not taken charge of semi-sync yet, and leaves it alone.
SemiSyncMode = Literal["strict", "off", "as_found"]


@dataclass(frozen=True, kw_only=True)
class Acker:
    # joining: may acknowledge, and has not passed a barrier. proven: has passed a barrier.
    # leaving: cannot acknowledge, and stays in the set until a barrier has followed.
    standing: Literal["joining", "proven", "leaving"] = "joining"
    # The start time of the server process that is known to hold all that it has acknowledged.
    boot: int | None = None
    # These identify the relay log that holds the acknowledged writes. A new controller checks that it is still there.
    relay_log_marks: list[str] = field(default_factory=list)

    @property
    def is_newcomer(self) -> bool:
        """Whether it has just been let in, and has lost nothing that it may have acknowledged since."""
        return self.standing == "joining" and self.boot is not None


@dataclass(frozen=True, kw_only=True)
class Protection:
    ackers: dict[str, Acker] = field(default_factory=dict)
    protected: bool = False
    # How many ackers each write had to reach when the cluster was last protected.
    protected_acks: int = 1
    semi_sync: SemiSyncMode = "strict"
    # A barrier counts only if it was requested in this round. Anything that puts protection in doubt starts a round.
    barrier_round: int = 0
    # The primary's count of commits released without an acknowledgement, when the round began.
    unacknowledged_commits: int = 0
    # For each server: the replicas whose accounts are locked there, or are about to be, and those accounts.
    locks: dict[str, dict[str, str]] = field(default_factory=dict)

    @property
    def degraded(self) -> bool:
        return self.semi_sync != "strict"

    def with_ackers(self, ackers: dict[str, Acker]) -> Self:
        """Replace the ackers and start a new round, because an earlier barrier proves nothing about the new set."""
        return replace(self, ackers=ackers, barrier_round=self.barrier_round + 1)

    def with_semi_sync(self, mode: SemiSyncMode) -> Self:
        protected = self.protected and mode == "strict"
        return replace(self, semi_sync=mode, protected=protected, barrier_round=self.barrier_round + 1)

    def counting_from(self, unacknowledged_commits: int) -> Self:
        return replace(self, unacknowledged_commits=unacknowledged_commits, barrier_round=self.barrier_round + 1)

    def unprotected(self) -> Self:
        return replace(self, protected=False)

    def starting_over(self, ackers: list[str], mode: SemiSyncMode) -> Self:
        """Discard all proof and mark the cluster unprotected, as is needed under a new primary."""
        unproven = self.with_ackers(dict.fromkeys(ackers, Acker()))
        return replace(unproven, protected=False, semi_sync=mode)

    def left_alone(self) -> Self:
        return replace(self, ackers={}, protected=False, semi_sync="as_found")

    def with_marks(self, marks: dict[str, list[str]]) -> Self:
        marked = {name: replace(self.ackers[name], relay_log_marks=marks[name]) for name in marks.keys() & self.ackers}
        return replace(self, ackers=self.ackers | marked)

    def with_locks_copied(self, primary: str | None, copies: list[str]) -> Self:
        """Record the primary's account locks for each copy too, because a rebuild may have copied them."""
        copied = {name: self.locks.get(name, {}) | self.locks.get(primary or "", {}) for name in copies}
        return replace(self, locks={server: held for server, held in (self.locks | copied).items() if held})
