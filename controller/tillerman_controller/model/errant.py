"""What is stored about errant transactions. GTID sets are stored as text."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Self

from tillerman_controller.model.primary import PrimaryRecord
from tillerman_core.transactions import Effect


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What a server's binlogs said about its errant set."""

    gtids: str
    effect: Effect = "data"
    summary: str = ""
    # Some of it is in no binlog any more.
    incomplete: bool = False
    # What was still in the relay log, and so in no binlog yet.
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
class Errant:
    # By server.
    sets: dict[str, str] = field(default_factory=dict)
    notes: dict[str, ErrantNote] = field(default_factory=dict)
    # Errant on purpose: no alert, and still no promotion.
    silenced: str = ""
    quarantined: list[str] = field(default_factory=list)
    # Quarantined replicas that are ahead only by what was provably never acknowledged.
    ahead_unacknowledged: list[str] = field(default_factory=list)
    # For a failover's old primary, and each server that was unreachable then: what was kept of the old history.
    missed: dict[str, PrimaryRecord] = field(default_factory=dict)

    def with_sets(self, sets: dict[str, str]) -> Self:
        """A quarantine ends with the server's last errant transaction."""
        return replace(self, sets=sets, quarantined=[name for name in self.quarantined if name in sets])

    def quarantining(self, sets: dict[str, str]) -> Self:
        return replace(self, sets=self.sets | sets, quarantined=sorted({*self.quarantined, *sets}))

    def with_finding(self, name: str, finding: Finding) -> Self:
        """It counts only for the set that was read, and does not replace a good one."""
        note = self.notes.get(name)
        if note is None or note.gtids != finding.gtids or (note.finding and not note.finding.error):
            return self
        return replace(self, notes=self.notes | {name: replace(note, finding=finding)})
