"""How fast a replica applies, as measured while it has had work waiting."""

from dataclasses import dataclass, replace
from typing import Self

from tillerman_core.observation import ServerStatus, bytes_between

# The averages cover about this many seconds of work.
_WINDOW = 2.0
# A transaction of up to this many bytes costs about as much as its commit. Beyond that, its rows count.
_SMALL_TRANSACTION, _ENOUGH_BYTES = 4096, 4 << 20


@dataclass(frozen=True)
class ApplierSpeed:
    # The first values are those of a usual server, and soon give way to measured ones.
    seconds: float = 0.1
    transactions: float = 200
    bytes_per_second: float = 15e6

    def after(self, before: ServerStatus, status: ServerStatus, seconds: float, stood_still_for: float) -> Self:
        """Take in two answers that are `seconds` apart. Until the first, nothing had committed for a while."""
        if before.source is None or status.source is None or not before.has_backlog:
            return self
        count = status.executed.size() - before.executed.size()
        size = bytes_between(before.source.applied_to, status.source.applied_to) or 0
        if count > 0 and (in_rows := size - count * _SMALL_TRANSACTION) >= _ENOUGH_BYTES:
            return replace(self, bytes_per_second=in_rows / (seconds + stood_still_for))
        # An applier that ran out of work, or waited for a lock, shows nothing of its speed.
        if count <= 0 or stood_still_for or status.has_applied(before.received):
            return self
        kept = max(0.0, min(1.0, (_WINDOW - seconds) / self.seconds))
        return replace(self, seconds=self.seconds * kept + seconds, transactions=self.transactions * kept + count)

    def seconds_for_commits(self, transactions: int) -> float:
        return transactions * self.seconds / self.transactions

    def seconds_for_rows(self, transactions: int, size: int) -> float:
        return max(0, size - transactions * _SMALL_TRANSACTION) / self.bytes_per_second
