"""How fast a replica applies, as measured while it has had work waiting."""

from dataclasses import dataclass, replace
from typing import Self

from tillerman_core.gtid import Flavor
from tillerman_core.observation import ServerStatus, bytes_between

# The averages cover about this many seconds of work.
_WINDOW = 5.0
# A transaction of up to this many bytes costs about as much as its commit. Beyond that, its rows count.
_SMALL_TRANSACTION, _LARGE_TRANSACTION = 4096, 4 << 20


@dataclass(frozen=True)
class Rate:
    amount: float
    seconds: float

    def seconds_for(self, amount: float) -> float:
        return amount * self.seconds / self.amount

    def adding(self, amount: float, seconds: float) -> "Rate":
        kept = max(0.0, min(1.0, (_WINDOW - seconds) / self.seconds))
        return Rate(self.amount * kept + amount, self.seconds * kept + seconds) if amount else self


@dataclass(frozen=True)
class ApplierSpeed:
    # The first values are those of a usual server, and soon give way to measured ones.
    commits: Rate = Rate(100, seconds=0.1)
    row_bytes: Rate = Rate(1.5e6, seconds=0.1)
    # For how long it has worked with no commit and behind no lock. A large transaction shows no progress until its end.
    at_work_for: float = 0.0

    @classmethod
    def usual_for(cls, flavor: Flavor) -> Self:
        return cls(row_bytes=Rate(3e6, seconds=0.1)) if flavor == "mariadb" else cls()

    def after(self, before: ServerStatus, status: ServerStatus, seconds: float) -> Self:
        """Take in two answers that are `seconds` apart."""
        if before.source is None or status.source is None or not before.has_backlog:
            return replace(self, at_work_for=0.0) if self.at_work_for else self
        count, worked = status.executed.size() - before.executed.size(), self.at_work_for + seconds
        is_held_up = before.source.applier_waits_for_lock or not before.source.applier_running or before.source.delay
        if count <= 0 or is_held_up:
            return replace(self, at_work_for=0.0 if is_held_up else worked)
        size = bytes_between(before.source.applied_to, status.source.applied_to)
        # It may have waited for a lock that was not seen, or run out of work. Beside many rows, that counts for little.
        may_have_idled = self.at_work_for or status.has_applied(before.received)
        if size is None or (may_have_idled and _in_rows(count, size) < _LARGE_TRANSACTION):
            return replace(self, at_work_for=0.0)
        # Share the time out between the commits and the rows as it was expected to fall.
        for_commits, for_rows = self.seconds_for_commits(count), self.seconds_for_rows(count, size)
        slowness = worked / (for_commits + for_rows)
        return type(self)(
            self.commits.adding(count, for_commits * slowness),
            self.row_bytes.adding(_in_rows(count, size), for_rows * slowness),
        )

    def seconds_for_commits(self, transactions: int) -> float:
        return self.commits.seconds_for(transactions)

    def seconds_for_rows(self, transactions: int, size: int) -> float:
        return self.row_bytes.seconds_for(_in_rows(transactions, size))


def _in_rows(transactions: int, size: int) -> int:
    return max(0, size - transactions * _SMALL_TRANSACTION)
