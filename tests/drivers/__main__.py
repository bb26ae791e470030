"""Prints a proxy's table for the manual: python -m tests.drivers --proxy proxysql --database mysql"""

import argparse
import statistics
import sys
from collections import Counter

from tests.drivers.catalogue import DRIVERS
from tests.drivers.trials import Trials
from tillerman_core.route import READER_GRACE
from tillerman_core.settings.values import TIMINGS
from tillerman_lab import measure
from tillerman_lab.model import Options

HEADINGS = "Driver", "Switchover: pause", "errors", "Killed primary: pause", "errors", "Stalest read", "Lost", "Doubled"


def aside(text):
    print(text, file=sys.stderr, flush=True)


def cells(name, what, outcome):
    for text, count in Counter(one[:160] for one in outcome.write_errors + outcome.read_errors).most_common(4):
        aside(f"{name}, {what}: {count} of {text}")
    errors = f"{len(outcome.write_errors)} + {len(outcome.read_errors)}"
    return f"{statistics.median(outcome.pauses_ms):.0f} ms", errors


def rows(lab, names, switchovers, kills):
    with Trials(lab, names) as trials:
        lags = trials.hold_each_replica_back(TIMINGS["fast"].max_lag + READER_GRACE + 2)
        moves = trials.switch_over(switchovers)
        deaths, account = trials.kill_the_primary(kills), trials.lost_and_doubled()
    for name in names:
        cells(name, "a lagging reader", lags[name])
        stalest = max(one[name].staleness_ms for one in (moves, lags, deaths))
        yield (
            DRIVERS[name].title,
            *cells(name, "a switchover", moves[name]),
            *cells(name, "a killed primary", deaths[name]),
            f"{stalest / 1000:.1f} s",
            *account[name],
        )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.drivers", description=__doc__)
    parser.add_argument("--proxy", choices=("proxysql", "maxscale", "haproxy"), required=True)
    parser.add_argument("--database", choices=("mysql", "mariadb"), default="mariadb")
    parser.add_argument("--switchovers", type=int, default=20)
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--at-once", type=int, default=3, help="How many drivers share a lab.")
    parser.add_argument("--driver", action="append", choices=DRIVERS, help="By default all.")
    asked = parser.parse_args()
    names = asked.driver or list(DRIVERS)
    if missing := sorted({program for name in names for program in DRIVERS[name].missing}):
        parser.error(f"put {', '.join(missing)} on PATH, or choose drivers with --driver")
    print(f"| {' | '.join(HEADINGS)} |", "|---" * len(HEADINGS) + "|", sep="\n")
    options = Options(database=asked.database, proxy=asked.proxy, rejoin="rebuild")
    for first in range(0, len(names), asked.at_once):
        with measure.fresh_lab(options, None, aside) as lab:
            for row in rows(lab, names[first : first + asked.at_once], asked.switchovers, asked.kills):
                print(f"| {' | '.join(map(str, row))} |", flush=True)


main()
