"""What watching and semi-sync cost the primary, in sysbench's transactions a second.

The primary has one core to itself, as it has a host to itself outside the lab. On the others sysbench goes first, so
that the watchers take no time from it. Each cost comes from many short slices, with and without, because a
virtual machine's speed drifts by more than the cost. The processor time that is left for sysbench's connections does
not drift, so its loss is given too.

Virtual cores are not independent, so the watchers slow the primary merely by running on its machine. To tell that
from what they ask of it, a third kind of slice runs the watchers of an idle twin of the lab in their place.
"""

import contextlib
import itertools
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from tillerman_core.errors import TillermanError
from tillerman_core.settings.values import Address
from tillerman_lab import access, network, processes, programs, sysbench
from tillerman_lab.bench.bare import semi_sync
from tillerman_lab.measure import fresh_lab
from tillerman_lab.model import Lab

_PRIMARY = "db1"
_ROWS = 50_000
_SETTLE_FOR, _COUNT_FOR = 0.4, 1.0


class _Slice(NamedTuple):
    commits_per_second: float
    # What the threads that serve sysbench had of the primary's core.
    share_of_core: float


def measure(lab: Lab, runs: int, without_controller: bool) -> str:
    if len(os.sched_getaffinity(0)) < 2:
        raise TillermanError("this needs two cores")

    mysql_home = lab.programs["mysqld"].parents[1] if lab.options.database == "mysql" else None
    with fresh_lab(lab.options, mysql_home, print) as twin:
        return "".join(f"\n  {cost}" for cost in _costs(lab, twin, runs))


def _costs(lab: Lab, twin: Lab, rounds: int) -> Iterator[str]:
    def watch_only(watched: Lab | None) -> None:
        for each_lab in (lab, twin):
            processes.send(_watchers(each_lab), signal.SIGCONT if each_lab is watched else signal.SIGSTOP)

    def wait_for_acks(on: bool) -> None:
        access.sql(lab, _PRIMARY, f"SET GLOBAL {semi_sync(lab)[0]}_enabled = {on:d}")

    with network.inside(lab.client_netns):
        programs.run(*sysbench.command(lab, _primary(lab), _ROWS, "oltp_read_write", "prepare"))
    for workload in ("oltp_read_only", "oltp_read_write"):
        with _running(lab, twin, workload):
            watched, beside, alone = _slices(
                lab, rounds, [partial(watch_only, watched_lab) for watched_lab in (lab, twin, None)]
            )
        yield f"{workload}: against the twin's watchers, watching costs {_cost(watched, beside)}"
        yield f"{workload}: against no watchers, watching costs {_cost(watched, alone)}"
    # A controller would put semi-sync back.
    watch_only(None)
    with _running(lab, twin, "oltp_read_write"):
        waiting, free = _slices(lab, rounds, [partial(wait_for_acks, on) for on in (True, False)])
    yield f"oltp_read_write: semi-sync costs {_cost(waiting, free)}"


def _watchers(lab: Lab) -> list[int]:
    names = ("controller", "agent", "heartbeat")
    pids = (processes.pid_of(node, name) for node in lab.nodes.values() for name in names if name in node.pidfiles)
    return [pid for pid in pids if pid]


def _primary(lab: Lab) -> Address:
    return Address(lab.nodes[_PRIMARY].address, 3306)


@contextlib.contextmanager
def _running(lab: Lab, twin: Lab, workload: str) -> Iterator[None]:
    with sysbench.running(lab, _primary(lab), _ROWS, "--rand-type=uniform", workload) as pid:
        time.sleep(2)
        _give_the_primary_a_core(lab, twin)
        _put_first(pid)
        yield


def _put_first(pid: int) -> None:
    try:
        for thread in psutil.Process(pid).threads():
            os.sched_setscheduler(thread.id, os.SCHED_RR, os.sched_param(1))
    except psutil.NoSuchProcess:
        raise TillermanError("sysbench has stopped; run it by hand to see why") from None
    except PermissionError:
        raise TillermanError("sysbench may not have real-time priority here; run this outside a container") from None


def _give_the_primary_a_core(lab: Lab, twin: Lab) -> None:
    own, *others = sorted(os.sched_getaffinity(0))
    primary = processes.pid_of(lab.nodes[_PRIMARY], "database")
    for pid in processes.pids_in([*network.namespaces(lab.folder), *network.namespaces(twin.folder)]):
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            for thread in psutil.Process(pid).threads():
                os.sched_setaffinity(thread.id, [own] if pid == primary else others)


def _slices(lab: Lab, rounds: int, conditions: Sequence[Callable[[], None]]) -> list[list[_Slice]]:
    """A slice a round for each condition, in every order by turns."""
    pid = processes.pid_of(lab.nodes[_PRIMARY], "database")
    slices: list[list[_Slice]] = [[] for _ in conditions]
    orders = itertools.cycle(itertools.permutations(range(len(conditions))))
    with access.as_admin(lab, _PRIMARY) as connection:

        def count() -> tuple[int, float, dict[Path, float]]:
            [row] = access.execute(connection, "SHOW GLOBAL STATUS LIKE 'Com_commit'")
            return int(row["Value"]), time.monotonic(), _seconds_of_threads(pid)

        for order in itertools.islice(orders, max(2, rounds)):
            for index in order:
                conditions[index]()
                time.sleep(_SETTLE_FOR)
                before, began, used = count()
                time.sleep(_COUNT_FOR)
                after, ended, in_all = count()
                busiest = sorted(seconds - used.get(thread, 0) for thread, seconds in in_all.items())[
                    -sysbench.THREADS :
                ]
                slices[index].append(_Slice((after - before) / (ended - began), sum(busiest) / (ended - began)))
    return slices


def _cost(with_it: Sequence[_Slice], without: Sequence[_Slice]) -> str:
    (rates, shares), (rates_without, shares_without) = zip(*with_it, strict=True), zip(*without, strict=True)
    if not all(rates_without):
        raise TillermanError("sysbench commits nothing; the machine may be too busy")
    return (
        f"{_loss(rates, rates_without)} of {statistics.mean(rates_without):.0f} a second, and"
        f" {_loss(shares, shares_without)} of the {statistics.mean(shares_without):.0%} of a core that they get"
    )


def _seconds_of_threads(pid: int | None) -> dict[Path, float]:
    """psutil counts in hundredths of a second, which is as much as the cost."""
    seconds = {}
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            seconds[thread] = int((thread / "schedstat").read_text().split()[0]) / 1e9
    return seconds


def _loss(with_it: Sequence[float], without: Sequence[float]) -> str:
    base = statistics.mean(without)
    losses = [100 * (whole - rest) / base for rest, whole in zip(with_it, without, strict=True)]
    return f"{statistics.mean(losses):.1f}% (standard error {statistics.stdev(losses) / len(losses) ** 0.5:.1f})"
