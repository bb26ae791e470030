"""Times outages under load, on a fresh lab each time."""

import secrets
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tillerman_core.errors import TillermanError
from tillerman_core.settings.values import Address
from tillerman_lab import access, faults, groups, lifecycle
from tillerman_lab.client import READERS, CheckingClient
from tillerman_lab.databases import Seeds
from tillerman_lab.ledger import Account
from tillerman_lab.model import CLIENT_ADDRESS, Lab, Options
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for

WARM_UP = 2.0
_CHAT_PORT = 7491
DEAD_CHAT = f"json://{CLIENT_ADDRESS}:{_CHAT_PORT}"


@dataclass(frozen=True)
class Run:
    outage: float
    commits_per_second: float
    failed_writes: int
    account: Account
    # In Galera: from its view without the writer to the next acknowledged write.
    after_view: float | None = None


def _others(lab: Lab, primary: str) -> list[str]:
    return [name for name in lab.nodes if name != primary and lab.nodes[name].kind != "proxy"]


# Each is given the primary, and the host that holds the address.
SCENARIOS: dict[str, Callable[[Lab, str, str], object]] = {
    "kill-primary": lambda lab, primary, _: faults.kill(lab, primary),
    "kill-primary-and-leader": lambda lab, primary, _: faults.kill_together(lab, [access.leader(lab), primary]),
    "freeze-primary": lambda lab, primary, _: faults.freeze(lab, primary),
    "silence-primary": lambda lab, primary, _: faults.cut(lab, primary),
    "isolate-primary": lambda lab, primary, _: faults.cut(lab, primary, _others(lab, primary)),
    "stall-primary": lambda lab, primary, _: faults.slow_down_disk(lab, primary),
    "cut-primary-from-replicas": lambda lab, primary, _: faults.cut(
        lab, primary, [name for name in lab.names("database") if name != primary]
    ),
    "cut-primary-from-proxies": lambda lab, primary, _: faults.cut(lab, primary, lab.names("proxy")),
    "kill-proxy": lambda lab, _, holder: faults.kill(lab, holder, "proxy"),
    "freeze-proxy": lambda lab, _, holder: faults.freeze(lab, holder, "proxy"),
    "silence-proxy-host": lambda lab, _, holder: faults.cut(lab, holder),
    "switchover": lambda lab, *_: access.operate(lab, "switchover"),
}
# The old primary lives on, and must acknowledge nothing that the new one lacks.
_LEAVE_A_ZOMBIE = ("freeze-primary", "silence-primary", "isolate-primary", "stall-primary", "cut-primary-from-replicas")


@contextmanager
def fresh_lab(
    options: Options,
    mysql_home: Path | None,
    say: Callable[[str], None],
    seeds: Seeds | None = None,
    build: Callable[[Lab, Seeds], None] | None = None,
) -> Iterator[Lab]:
    folder = Path(tempfile.gettempdir(), f"tillerman-{secrets.token_hex(4)}")
    lab = lifecycle.up(folder, options, mysql_home, say, seeds, build)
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


def run_once(lab: Lab, scenario: str, without_controller: bool = False) -> Run:
    cluster = access.status(lab)
    if without_controller:
        faults.kill(lab, "ctl1")
    primary, leaves_a_zombie = cluster["primary"], scenario in _LEAVE_A_ZOMBIE
    is_galera = lab.options.topology == "galera"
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
        view_at = groups.time_of_view_without(lab, primary) if is_galera and "primary" in scenario else None
        client.wait_for_writes(600)
        outage = client.write_outage(struck)
        after_view = view_at and client.longest_outage(struck)[1] - view_at
        if leaves_a_zombie:
            faults.heal(lab)
            wait_for("the old primary to be harmless", lambda: _is_harmless(access.server(access.status(lab), primary)))
        writer = primary if without_controller else None
        return Run(outage, rate, client.failed_writes, client.account(writer) + direct.account(writer), after_view)


def _is_harmless(server: access.Document) -> bool:
    return bool(server["read_only"] or server["member_state"] == "synced")


@contextmanager
def failing_chat(lab: Lab, how: Literal["down", "hanging"] | None) -> Iterator[None]:
    """For a lab whose alert URL is DEAD_CHAT. An alert is waiting, and being tried, when the fault strikes."""
    with ExitStack() as stack:
        if how == "hanging":
            with inside(lab.client_netns):
                stack.enter_context(socket.create_server((CLIENT_ADDRESS, _CHAT_PORT)))
        if how:
            access.call(lab, "POST", f"/v1/clusters/{lab.cluster}/cooldown/clear")
            wait_for("an alert to wait", lambda: access.get(lab, "/v1/alerts/targets")["targets"][0]["waiting"])
        yield


def describe(run: Run) -> str:
    account = run.account
    return (
        f"outage {run.outage * 1000:.0f} ms at {run.commits_per_second:.0f} commits/s; {account.acknowledged} "
        f"acknowledged, {run.failed_writes} failed, {len(account.lost)} lost, {len(account.doubled)} doubled"
    )


def _spread(milliseconds: list[float]) -> str:
    return f"{statistics.median(milliseconds):.0f} ms ({min(milliseconds):.0f} to {max(milliseconds):.0f})"


def summarise(runs: list[Run]) -> str:
    after_view = [run.after_view * 1000 for run in runs if run.after_view is not None]
    of_galera = f", ending {_spread(after_view)} after Galera's new view," if after_view else ""
    return (
        f"{len(runs)} runs: median outage {_spread([run.outage * 1000 for run in runs])}{of_galera} "
        f"at a median of {statistics.median(run.commits_per_second for run in runs):.0f} commits/s; "
        f"{sum(run.account.acknowledged for run in runs)} acknowledged, "
        f"{sum(run.failed_writes for run in runs)} failed, "
        f"{sum(len(run.account.lost) for run in runs)} lost, {sum(len(run.account.doubled) for run in runs)} doubled"
    )


def under_load(lab: Lab, seconds: float) -> tuple[str, bool]:
    """A report, and whether the writes balance. It needs no controller."""
    began = time.monotonic()
    with CheckingClient(lab, readers=0 if lab.options.unmanaged else READERS) as client:
        with suppress(KeyboardInterrupt):
            while (left := began + seconds - time.monotonic()) > 0:
                time.sleep(min(left, 5))
                print(f"{len(client.acknowledged):,} writes, {client.failed_writes} errors", flush=True)
        outage = client.write_outage(began)
        primary = access.writer_behind(lab)
        found = client.account(primary)
    counts = f"{found.acknowledged} acknowledged, {len(found.lost)} lost, {len(found.doubled)} doubled"
    return f"Writes: {counts}, by the rows of {primary}. The longest gap was {outage * 1000:.0f} ms.", found.balances
