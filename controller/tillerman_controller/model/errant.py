"""What is stored about errant transactions. GTID sets are stored as text."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Self

from tillerman_controller.model.primary import PrimaryRecord
from tillerman_core.transactions import Effect


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What was found by reading a server's errant transactions from its binlogs."""

    gtids: str
    effect: Effect = "data"
    summary: str = ""
    # True if some of the transactions are no longer in any binlog.
    incomplete: bool = False
    # The transactions that were still in the relay log, and so not yet in a binlog.
    unapplied: str = ""
    saved_to: str | None = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class ErrantNote:
    gtids: str
    since: datetime
    changed_at: datetime
    finding: Finding | None = None


@dataclass(frozen=True, kw_only=True)
class FormerPrimary:
    """What is known of the old primary's commits that a failover left out: whether a client may know of them."""

    # Why they are not undone unasked. Empty while no client can have been told OK for one.
    doubt: str = ""
    # A rewind has read them, and found that they cannot be undone.
    cannot_be_undone: bool = False
    # Its process's start time as the primary, and how many commits it had released with no acknowledgement by then.
    boot: int | None = None
    unacknowledged_commits: int = 0
    # Its semi-sync was seen unbroken just before tillerman began to fence it. And its GTIDs once that had ended.
    fence_begun: bool = False
    fenced_with: str | None = None
    # The last of its binlogs that a replica read from. A restart begins another.
    binlog: str = ""
    # Those who read its binlog and are no members. They may have received what no replica did.
    consumers: list[str] = field(default_factory=list)
    # Set if the server is a replica, which may have received those commits: the name of that primary. And the commits
    # that have been undone there, because its binlog showed that they were still waiting.
    received_from: str = ""
    undone_there: str = ""


@dataclass(frozen=True, kw_only=True)
class Errant:
    # The errant GTID set of each server.
    sets: dict[str, str] = field(default_factory=dict)
    notes: dict[str, ErrantNote] = field(default_factory=dict)
    # Errant GTIDs that an operator has acknowledged. They raise no alert, but still prevent a promotion.
    silenced: str = ""
    quarantined: list[str] = field(default_factory=list)
    # Quarantined replicas whose extra transactions were provably never acknowledged to a client.
    ahead_unacknowledged: list[str] = field(default_factory=list)
    # For a failover's old primary and each server that was unreachable then: the old GTIDs that the new primary kept.
    missed: dict[str, PrimaryRecord] = field(default_factory=dict)
    # The primaries that a promotion has replaced, and the replicas that may have more of them, until each has rejoined.
    former: dict[str, FormerPrimary] = field(default_factory=dict)

    def doubting(self, name: str, doubt: str, cannot_be_undone: bool) -> Self:
        known = replace(self.former.get(name, FormerPrimary()), doubt=doubt, cannot_be_undone=cannot_be_undone)
        return replace(self, former=self.former | {name: known})

    def with_sets(self, sets: dict[str, str]) -> Self:
        """Replace the errant sets. A server that no longer has errant transactions leaves quarantine."""
        return replace(self, sets=sets, quarantined=[name for name in self.quarantined if name in sets])

    def quarantining(self, sets: dict[str, str]) -> Self:
        return replace(self, sets=self.sets | sets, quarantined=sorted({*self.quarantined, *sets}))

    def with_finding(self, name: str, finding: Finding) -> Self:
        """Store the finding, unless the errant set has changed since or a finding without an error is stored."""
        note = self.notes.get(name)
        if note is None or note.gtids != finding.gtids or (note.finding and not note.finding.error):
            return self
        return replace(self, notes=self.notes | {name: replace(note, finding=finding)})
