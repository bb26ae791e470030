"""What people wait for, as a fleet and its history grow: the commands, the page and the API."""

import contextlib
import resource
import threading
import time
import tomllib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import tomlkit

from tillerman_core.errors import TillermanError
from tillerman_core.trust import client_context
from tillerman_lab import access, faults, fleet, history, lifecycle, processes, stand_ins
from tillerman_lab.bench import ageing
from tillerman_lab.model import Lab
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for
from tillerman_lab.timings import run_command, seconds_of, spread

# Nothing is repeated once it has taken this many seconds in all.
_ENOUGH = 3.0
_BETWEEN_PROBES = 0.005
_LARGE = fleet.name_of(0)


def measure(lab: Lab, clusters: int, runs: int, megabytes: int) -> Iterator[str]:
    # This puts operations, events and requests into the store, for `history.fill` to copy.
    for target in ("db2", "db1"):
        access.operate(lab, "switchover", to=target)
        lifecycle.wait_until_ready(lab)
    yield "1 cluster"
    yield from _everyday(lab, runs)

    fleet.start_stand_ins(lab, clusters - 1, 0)
    fleet.record_at_rest(lab)
    fleet.watch(lab, clusters - 1)
    yield f"{clusters} clusters"
    yield from _everyday(lab, runs)

    faults.shut_down(lab, "ctl1")
    history.fill(_config(lab).with_name("controller.db"), [lab.cluster, *map(fleet.name_of, range(clusters - 1))])
    lifecycle.start(lab, "ctl1")
    ageing.lengthen_gtid_set(lab)
    fleet.watch(lab, clusters - 1, servers_of_first=stand_ins.MOST_SERVERS)
    yield f"{clusters} clusters and a full history; lab has a large GTID set, {_LARGE} {stand_ins.MOST_SERVERS} servers"
    yield from _everyday(lab, runs)
    yield from _at_the_limits(lab, runs)

    fleet.watch(lab, 0)
    _hide_errant_transaction(lab, megabytes)
    yield f"1 cluster, with an errant transaction at the end of a binlog of {megabytes} MB"
    with _stopwatch(lab, runs) as stopwatch:
        yield stopwatch.command("errant", "show", lab.cluster, "db3")


def _everyday(lab: Lab, runs: int) -> Iterator[str]:
    with _stopwatch(lab, runs) as stopwatch:
        yield stopwatch.time("nothing, for comparison", lambda: time.sleep(0.2))
        yield stopwatch.command("status")
        yield stopwatch.command("status", lab.cluster)
        yield stopwatch.requests("the page of all clusters", "/v1/clusters", "/v1/incidents?limit=8")
        yield stopwatch.page_of(lab.cluster)
        yield stopwatch.get("/metrics")
        # Of one cluster only: `doctor` waits for heartbeats, and those of a stand-in stand still.
        yield stopwatch.command("doctor", lab.cluster, "--config", _config(lab))
        yield from _export_and_import(lab, stopwatch)


def _at_the_limits(lab: Lab, runs: int) -> Iterator[str]:
    with _stopwatch(lab, runs) as stopwatch:
        yield stopwatch.command("status", _LARGE)
        yield stopwatch.page_of(_LARGE)
        yield stopwatch.command("explain", lab.cluster)
        for records in ("events", "operations", "incidents", "audit"):
            yield stopwatch.get(f"/v1/{records}?limit=1000")
        yield stopwatch.get("/openapi.json")


def _export_and_import(lab: Lab, stopwatch: "_Stopwatch") -> Iterator[str]:
    file, config = _config(lab).with_name("backup.json"), _config(lab).with_name("importing.toml")
    config.write_text(tomlkit.dumps(tomllib.loads(_config(lab).read_text()) | {"store": {"path": "imported.db"}}))

    def import_afresh() -> None:
        for left in config.parent.glob("imported.db*"):
            left.unlink()
        run_command(lab, "store", "import", file, "--config", config, "--yes")

    # As in a nightly job, each export replaces an older one.
    run_command(lab, "store", "export", file, "--config", _config(lab))
    yield stopwatch.command("store", "export", file, "--config", _config(lab))
    yield stopwatch.time(f"store import, of {file.stat().st_size / 1e6:.1f} MB", import_afresh)


def _hide_errant_transaction(lab: Lab, megabytes: int) -> None:
    for name in lab.names("database"):
        access.sql(lab, name, "FLUSH LOCAL BINARY LOGS")
    ageing.fill_logs(lab, megabytes)
    unlock = ["SET GLOBAL super_read_only = 0"] * (lab.options.database == "mysql")
    access.sql(lab, "db3", *unlock, "INSERT INTO app.filler VALUES (2, 0, 'errant')")
    wait_for(
        "the alert",
        lambda: any(found["kind"] == "errant_transactions" for found in access.status(lab)["conditions"]),
        120,
    )


def _config(lab: Lab) -> Path:
    return lab.folder / "ctl1" / "controller.toml"


@dataclass(frozen=True)
class _Stopwatch:
    lab: Lab
    runs: int
    client: httpx.Client

    def command(self, *arguments: str | Path) -> str:
        words = [word for word in arguments if isinstance(word, str) and not word.startswith("--")]
        return self.time(" ".join(words), lambda: run_command(self.lab, *arguments))

    def get(self, path: str) -> str:
        return self.requests(f"GET {path}", path)

    def page_of(self, cluster: str) -> str:
        paths = [f"/v1/clusters/{cluster}{part}" for part in ("", "/forecast", "/trend")]
        paths += [f"/v1/incidents?cluster={cluster}&limit=5", f"/v1/events?cluster={cluster}&limit=30"]
        return self.requests(f"the page of {cluster}", *paths)

    def requests(self, what: str, *paths: str) -> str:
        return self.time(what, lambda: [self.client.get(path).raise_for_status() for path in paths])

    def time(self, what: str, act: Callable[[], object]) -> str:
        controller = psutil.Process(processes.pid_of(self.lab.nodes["ctl1"], "controller"))

        def cpu_seconds() -> tuple[float, float]:
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), sum(controller.cpu_times()[:2])

        seconds: list[float] = []
        before, ended = cpu_seconds(), threading.Event()
        with inside(self.lab.client_netns), ThreadPoolExecutor(1) as pool:
            longest_wait = pool.submit(self._longest_wait, ended)
            try:
                while len(seconds) < self.runs and sum(seconds) < _ENOUGH:
                    seconds.append(seconds_of(act))
            finally:
                ended.set()
        own, controllers = (
            (late - early) * 1000 / len(seconds) for early, late in zip(before, cpu_seconds(), strict=True)
        )
        cpu = f"CPU {own:.0f} ms, and {controllers:.0f} ms of the controller's"
        return f"  {what}: {spread(seconds)}; {cpu}; others wait up to {longest_wait.result() * 1000:.0f} ms"

    def _longest_wait(self, ended: threading.Event) -> float:
        """For a request that asks for nothing. A failover would be held up for as long."""
        longest = 0.0
        while True:
            longest = max(longest, seconds_of(lambda: self.client.head("/v1/")))
            if ended.wait(_BETWEEN_PROBES):
                return longest


@contextlib.contextmanager
def _stopwatch(lab: Lab, runs: int) -> Iterator[_Stopwatch]:
    headers, verify = {"Authorization": f"Bearer {lab.token}"}, client_context(lab.ca)
    try:
        with httpx.Client(
            base_url=lab.api[0], headers=headers, verify=verify, trust_env=False, timeout=access.TIMEOUT
        ) as client:
            yield _Stopwatch(lab, runs, client)
    except httpx.HTTPError as error:
        raise TillermanError(f"a request to the lab's controller failed: {error}") from None
