"""Loads under which a sound primary looks sick. None of them may move it, or turn its protection off."""

import contextlib
import itertools
import math
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.client import CheckingClient
from tillerman_lab.model import Lab
from tillerman_lab.processes import wait_for

_PRIMARY = "db1"
_LONGEST_LOAD, _RECOVERY_SECONDS = 20, 900
_ROW_BYTES = 10_000
# Counts up to 100,000 with no table to read.
_NUMBERS = "(SELECT a.n + 10 * b.n + 100 * c.n + 1000 * d.n + 10000 * e.n AS n FROM {}) AS numbers".format(
    ", ".join(f"({' UNION '.join(f'SELECT {digit} AS n' for digit in range(10))}) AS {name}" for name in "abcde")
)
# Each row then takes the server about a tenth of a second, so the whole table takes hours.
_SLOW_COLUMN = "digest CHAR(128) AS ({}) STORED".format("SHA2(REPEAT(" * 40 + "id" + ", 8000), 512)" * 40)


@dataclass
class Report:
    loads: Counter[str] = field(default_factory=Counter)
    # The longest gap in writes under each load.
    gaps: dict[str, float] = field(default_factory=dict)
    pages: Counter[str] = field(default_factory=Counter)
    acknowledged: int = 0
    broken_promises: list[str] = field(default_factory=list)


def run(lab: Lab, minutes: float, megabytes: int, say: Callable[[str], None]) -> Report:
    """Put the loads on the primary in turn, while one ALTER TABLE runs there from the start to the end."""
    seconds = min(_LONGEST_LOAD, minutes * 60 / 5)
    loads: dict[str, Callable[[], None]] = {
        "a slow disk": lambda: _slow_disk(lab, seconds),
        "a backup's lock": lambda: _backup(lab, seconds),
        "a connection storm": lambda: _connection_storm(lab, seconds),
        "a saturated host": lambda: _saturate(seconds),
        f"a transaction of {megabytes} MB": lambda: _large_transaction(lab, megabytes),
    }
    report, began, newest_event = Report(), time.monotonic(), 0
    with _endless_alter(lab), CheckingClient(lab) as client:
        for name, load in itertools.cycle(loads.items()):
            client.wait_for_writes(50, _RECOVERY_SECONDS)
            struck = time.monotonic()
            if report.broken_promises or (struck - began > minutes * 60 and len(report.loads) == len(loads)):
                break
            say(f"{struck - began:8.2f}  {name}")
            load()
            report.loads[name] += 1
            report.gaps[name] = max(report.gaps.get(name, 0), client.write_outage(struck))
            for event in reversed(access.get(lab, "/v1/events?limit=1000")["events"]):
                if event["id"] > newest_event:
                    newest_event = event["id"]
                    say(f"              {event['kind']}: {event['message']}")
                    report.pages.update([event["kind"]] * (event["severity"] == "page"))
            report.broken_promises += _moves(lab) + ["semi-sync was turned off"] * report.pages["unprotected"]
        account = client.account()
    report.acknowledged = account.acknowledged
    report.broken_promises += ["a write was lost or doubled"] * (not account.balances)
    return report


def _moves(lab: Lab) -> list[str]:
    """Even one that was undone has cost the clients a pause."""
    operations = access.get(lab, "/v1/operations")["operations"]
    return [f"a {operation['kind']} began: {'; '.join(operation['reasons'])}" for operation in operations]


@contextlib.contextmanager
def _endless_alter(lab: Lab) -> Iterator[None]:
    """It is killed at the end, so no replica has to repeat it."""
    table = f"CREATE TABLE app.altered (id INT PRIMARY KEY); INSERT INTO app.altered SELECT n FROM {_NUMBERS}"
    access.sql(lab, _PRIMARY, *table.split("; "))
    with access.as_admin(lab, _PRIMARY, seconds=86400) as connection, ThreadPoolExecutor(1) as pool:
        alter = pool.submit(access.execute, connection, f"ALTER TABLE app.altered ADD {_SLOW_COLUMN}")
        try:
            yield
            if alter.done():
                raise TillermanError(f"the ALTER TABLE did not last: {alter.exception()}")
        finally:
            access.sql(lab, _PRIMARY, f"KILL {connection.thread_id()}")  # type: ignore[no-untyped-call]


def _slow_disk(lab: Lab, seconds: float) -> None:
    with faults.slow_disk(lab, _PRIMARY, seconds_per_sync=0.1):
        time.sleep(seconds)


def _backup(lab: Lab, seconds: float) -> None:
    """The lock waits for the ALTER TABLE, and meanwhile stops every write."""
    with access.as_admin(lab, _PRIMARY, seconds + access.TIMEOUT) as backup, contextlib.suppress(TillermanError):
        access.execute(backup, f"SET lock_wait_timeout = {math.ceil(seconds / 2)}", "FLUSH TABLES WITH READ LOCK")
        time.sleep(seconds / 2)


def _connection_storm(lab: Lab, seconds: float) -> None:
    """Clients take every connection that the server has, and more keep trying."""
    address, ends_at = lab.nodes[_PRIMARY].address, time.monotonic() + seconds

    def take_connections() -> int:
        refusals = 0
        with contextlib.ExitStack() as held:
            while time.monotonic() < ends_at:
                try:
                    held.enter_context(access.connect(lab, address, 3306, lab.app))
                except TillermanError:
                    refusals += 1
        return refusals

    with ThreadPoolExecutor(8) as pool:
        if not sum(job.result() for job in [pool.submit(take_connections) for _ in range(8)]):
            raise TillermanError("the storm did not use up the server's connections")


def _saturate(seconds: float) -> None:
    spin = f"import time\nends_at = time.monotonic() + {seconds}\nwhile time.monotonic() < ends_at: pass"
    for process in [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(4 * (os.cpu_count() or 1))]:
        process.wait()


def _large_transaction(lab: Lab, megabytes: int) -> None:
    rows = f"SELECT n, REPEAT('x', {_ROW_BYTES}) FROM {_NUMBERS} WHERE n < {megabytes * 1_000_000 // _ROW_BYTES}"
    with access.as_admin(lab, _PRIMARY, _RECOVERY_SECONDS) as batch:
        table = "CREATE TABLE app.batch (id INT PRIMARY KEY, words TEXT)"
        access.execute(batch, table, f"INSERT INTO app.batch {rows}", "DROP TABLE app.batch")
    wait_for("the replicas to catch up", lambda: _moves(lab) or lifecycle.is_ready(lab), _RECOVERY_SECONDS, pause=1)
    # An hour of these would fill the disk.
    for name in lab.names("database"):
        access.sql(lab, name, "PURGE BINARY LOGS BEFORE NOW() - INTERVAL 5 MINUTE")


def describe(report: Report) -> str:
    pages = ", ".join(f"{kind} {count}" for kind, count in report.pages.most_common())
    return "\n".join(
        [
            *(
                f"{name}, {count} time(s): the longest gap in writes was {report.gaps[name]:.1f} s"
                for name, count in report.loads.items()
            ),
            f"Pages: {pages or 'none'}. Acknowledged: {report.acknowledged}",
            *(f"BROKEN: {promise}" for promise in report.broken_promises),
            f"{len(report.broken_promises)} broken promise(s).",
        ]
    )
