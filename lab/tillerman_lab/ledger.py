"""Accounts for every row that the checking client tried to write."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Account:
    acknowledged: int
    # Acknowledged, and not there.
    lost: list[int]
    # There more than once.
    doubled: list[int]
    # There, though never sent.
    invented: list[int]
    # Sent with no answer, or with an error. Either outcome is right.
    unanswered_present: int
    unanswered_absent: int

    def __add__(self, other: "Account") -> "Account":
        return Account(**{key: value + getattr(other, key) for key, value in vars(self).items()})

    @property
    def balances(self) -> bool:
        return not (self.lost or self.doubled or self.invented)


def account(sent: int, acknowledged: Iterable[int], found: Iterable[int]) -> Account:
    """Rows are numbered from 1 to `sent`. One that was sent again is acknowledged if any try was."""
    copies, confirmed = Counter(found), set(acknowledged)
    unanswered = set(range(1, sent + 1)) - confirmed
    return Account(
        acknowledged=len(confirmed),
        lost=sorted(confirmed - copies.keys()),
        doubled=sorted(number for number, count in copies.items() if count > 1),
        invented=sorted(number for number in copies if not 1 <= number <= sent),
        unanswered_present=len(unanswered & copies.keys()),
        unanswered_absent=len(unanswered - copies.keys()),
    )


def longest_gap(successes: Sequence[float], start: float, end: float) -> float:
    began, ended = ends_of_longest_gap(successes, start, end)
    return ended - began


def ends_of_longest_gap(successes: Sequence[float], start: float, end: float) -> tuple[float, float]:
    """Of the longest time without a success that overlaps `start` to `end`. `successes` is in order."""
    first, last = bisect.bisect_right(successes, start), bisect.bisect_right(successes, end)
    moments = [successes[first - 1] if first else start, *successes[first:last], end]
    return max(itertools.pairwise(moments), key=lambda gap: gap[1] - gap[0])
