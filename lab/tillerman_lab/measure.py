"""Times outages under load, on a fresh lab each time."""

import secrets
import statistics
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.client import CheckingClient
from tillerman_lab.databases import Seeds
from tillerman_lab.ledger import Account
from tillerman_lab.model import Lab, Options

WARM_UP = 2.0


@dataclass(frozen=True)
class Run:
    outage: float
    commits_per_second: float
    failed_writes: int
    account: Account


def kill_primary(lab: Lab) -> Callable[[], None]:
    primary = access.status(lab)["primary"]
    return lambda: faults.kill(lab, primary, "database")


def kill_proxy(lab: Lab) -> Callable[[], None]:
    holder = access.holder(access.status(lab)) or ""
    return lambda: faults.kill(lab, holder, "proxy")


def switchover(lab: Lab) -> Callable[[], object]:
    return lambda: access.operate(lab, "switchover")


# Each finds its target beforehand, and returns the fault itself.
SCENARIOS: dict[str, Callable[[Lab], Callable[[], object]]] = {
    "kill-primary": kill_primary,
    "kill-proxy": kill_proxy,
    "switchover": switchover,
}


@contextmanager
def fresh_lab(
    options: Options, mysql_home: Path | None, say: Callable[[str], None], seeds: Seeds | None = None
) -> Iterator[Lab]:
    folder = Path(tempfile.gettempdir(), f"tillerman-{secrets.token_hex(4)}")
    lab = lifecycle.up(folder, options, mysql_home, say, seeds)
    try:
        yield lab
    except TillermanError as error:
        # The logs go with the lab, and a daemon that has crashed is the likeliest cause.
        raise TillermanError(f"{error}{lifecycle.last_words(lab)}") from None
    finally:
        lifecycle.down(lab.folder)


def fresh_labs(
    count: int, options: Options, mysql_home: Path | None, say: Callable[[str], None]
) -> Generator[Lab, None, None]:
    with tempfile.TemporaryDirectory(prefix="tillerman-") as folder:
        seeds = Seeds(Path(folder))
        for _ in range(count):
            with fresh_lab(options, mysql_home, say, seeds) as lab:
                yield lab


def run_once(lab: Lab, scenario: str) -> Run:
    strike = SCENARIOS[scenario](lab)
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        before, began = len(client.acknowledged), time.monotonic()
        time.sleep(WARM_UP)
        struck = time.monotonic()
        rate = (len(client.acknowledged) - before) / (struck - began)
        strike()
        client.wait_for_writes(600)
        outage = client.write_outage(struck)
        return Run(outage, rate, client.failed_writes, client.account())


def describe(run: Run) -> str:
    account = run.account
    return (
        f"outage {run.outage * 1000:.0f} ms at {run.commits_per_second:.0f} commits/s; {account.acknowledged} "
        f"acknowledged, {run.failed_writes} failed, {len(account.lost)} lost, {len(account.doubled)} doubled"
    )


def summarise(runs: list[Run]) -> str:
    outages = sorted(run.outage * 1000 for run in runs)
    return (
        f"{len(runs)} runs: median outage {statistics.median(outages):.0f} ms ({outages[0]:.0f} to {outages[-1]:.0f}) "
        f"at a median of {statistics.median(run.commits_per_second for run in runs):.0f} commits/s; "
        f"{sum(run.account.acknowledged for run in runs)} acknowledged, "
        f"{sum(run.failed_writes for run in runs)} failed, "
        f"{sum(len(run.account.lost) for run in runs)} lost, {sum(len(run.account.doubled) for run in runs)} doubled"
    )
