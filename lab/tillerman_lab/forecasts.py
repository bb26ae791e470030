"""Holds the forecast of an outage against the outage that follows, for backlogs of several sizes and kinds."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tillerman_lab import access, faults, measure, sysbench
from tillerman_lab.bench import ageing
from tillerman_lab.bench.contender import PRIMARY
from tillerman_lab.client import CheckingClient
from tillerman_lab.ledger import Account
from tillerman_lab.model import Lab

# The labs need a table of this many rows.
MEGABYTES = 56
_ROWS = MEGABYTES * sysbench.ROWS_IN_A_MEGABYTE
_RATE, _PATIENCE = 200, 600
# In units of failure_timeout. A backlog that has built up by itself has been applied from for longer.
_APPLYING_FOR = 1.5


@dataclass(frozen=True)
class Backlog:
    transactions: int
    rows_in_each: int

    def statements(self) -> list[str]:
        # An UPDATE also locks the row after its last, so leave one out.
        step = self.rows_in_each + 1
        firsts = (number * step % (_ROWS - step) for number in range(self.transactions))
        return [
            f"UPDATE app.sbtest1 SET k = k + 1 WHERE id > {first} AND id <= {first + self.rows_in_each}"
            for first in firsts
        ]


_OF_COMMITS = ((0, 1), (5_000, 1), (20_000, 1), (60_000, 1), (10_000, 20), (2_000, 200))
# MySQL applies rows less than half as fast. On either, the last takes about a minute on two cores.
_OF_ROWS = {
    "mariadb": ((500, 5_000), (1, 250_000), (4, 250_000), (20, 250_000)),
    "mysql": ((200, 5_000), (1, 250_000), (3, 250_000), (8, 250_000)),
}


@dataclass(frozen=True)
class Trial:
    backlog: Backlog
    forecast: float
    outage: float
    account: Account

    @property
    def is_close(self) -> bool:
        return abs(self.forecast - self.outage) <= 0.3 or self.outage / 2 <= self.forecast <= self.outage * 2

    def __str__(self) -> str:
        return (
            f"{self.backlog.transactions:,} transactions of {self.backlog.rows_in_each:,} row(s): "
            f"forecast {self.forecast:.2f} s, outage {self.outage:.2f} s; {len(self.account.lost)} lost"
        )


def try_once(lab: Lab, backlog: Backlog) -> Trial:
    with measure.explained(lab), CheckingClient(lab, fixed_rate=_RATE) as client:
        client.wait_for_writes()
        ageing.leave_unapplied(lab, backlog.statements())
        time.sleep(_APPLYING_FOR * lab.options.seconds_to_detect)
        forecast, struck = access.status(lab)["failover_ready"]["expected_outage_seconds"], time.monotonic()
        faults.kill(lab, PRIMARY)
        client.wait_for_writes(_RATE, _PATIENCE)
        return Trial(backlog, forecast, client.write_outage(struck), client.account())


def try_each(labs: Iterable[Lab], say: Callable[[str], None]) -> list[Trial]:
    trials = []
    for number, lab in enumerate(labs):
        sizes = _OF_COMMITS + _OF_ROWS[lab.options.database]
        trials.append(try_once(lab, Backlog(*sizes[number % len(sizes)])))
        say(str(trials[-1]))
    say(f"{sum(trial.is_close for trial in trials)} of {len(trials)} were within a factor of 2, or 0.3 s")
    return trials
