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
from tillerman_core.settings.values import Address
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.client import CheckingClient
from tillerman_lab.databases import Seeds
from tillerman_lab.ledger import Account
from tillerman_lab.model import Lab, Options
from tillerman_lab.processes import wait_for

WARM_UP = 2.0


@dataclass(frozen=True)
class Run:
    outage: float
    commits_per_second: float
    failed_writes: int
    account: Account


def _others(lab: Lab, primary: str) -> list[str]:
    return [name for name in lab.nodes if name != primary and lab.nodes[name].kind != "proxy"]


# Each is given the primary, and the host that holds the address.
SCENARIOS: dict[str, Callable[[Lab, str, str], object]] = {
    "kill-primary": lambda lab, primary, _: faults.kill(lab, primary),
    "freeze-primary": lambda lab, primary, _: faults.freeze(lab, primary),
    "silence-primary": lambda lab, primary, _: faults.cut(lab, primary),
    "isolate-primary": lambda lab, primary, _: faults.cut(lab, primary, _others(lab, primary)),
    "kill-proxy": lambda lab, _, holder: faults.kill(lab, holder, "proxy"),
    "switchover": lambda lab, *_: access.operate(lab, "switchover"),
}
# The old primary lives on, and must acknowledge nothing that the new one lacks.
_LEAVE_A_ZOMBIE = ("freeze-primary", "silence-primary", "isolate-primary")


@contextmanager
def fresh_lab(
    options: Options, mysql_home: Path | None, say: Callable[[str], None], seeds: Seeds | None = None
) -> Iterator[Lab]:
    folder = Path(tempfile.gettempdir(), f"tillerman-{secrets.token_hex(4)}")
    lab = lifecycle.up(folder, options, mysql_home, say, seeds)
    try:
        yield lab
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


@contextmanager
def explained(lab: Lab) -> Iterator[None]:
    """A temporary lab takes its logs with it, so a failure quotes them."""
    try:
        yield
    except TillermanError as error:
        raise TillermanError(f"{error}{lifecycle.last_words(lab)}") from None


def run_once(lab: Lab, scenario: str) -> Run:
    cluster = access.status(lab)
    primary, leaves_a_zombie = cluster["primary"], scenario in _LEAVE_A_ZOMBIE
    direct = CheckingClient(
        lab, writers=int(leaves_a_zombie), readers=0, target=Address(lab.nodes[primary].address, 3306)
    )
    with explained(lab), CheckingClient(lab) as client, direct:
        client.wait_for_writes()
        before, began = len(client.acknowledged), time.monotonic()
        time.sleep(WARM_UP)
        struck = time.monotonic()
        rate = (len(client.acknowledged) - before) / (struck - began)
        SCENARIOS[scenario](lab, primary, access.holder(cluster) or "")
        client.wait_for_writes(600)
        outage = client.write_outage(struck)
        if leaves_a_zombie:
            faults.heal(lab)
            wait_for("the old primary to be fenced", lambda: access.server(access.status(lab), primary)["read_only"])
        return Run(outage, rate, client.failed_writes, client.account() + direct.account())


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
