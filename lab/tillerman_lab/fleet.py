"""One controller with many clusters: what they cost it, and whether they hold the real one up."""

import signal
import statistics
import sys
import time
import tomllib
from collections.abc import Iterator

import psutil
import tomlkit

from tillerman_lab import access, faults, lifecycle, processes, stand_ins
from tillerman_lab.client import CheckingClient
from tillerman_lab.model import CLIENT_ADDRESS, Lab
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for

_SILENT_SHARE = 0.3
_SETTLE_FOR, _SAMPLE_FOR = 5.0, 20.0


def measure(lab: Lab, clusters: int, minutes: float, runs: int) -> Iterator[str]:
    silent = round(clusters * _SILENT_SHARE)
    alone = _outages(lab, runs)
    yield f"1 cluster: {_cost(lab, _SAMPLE_FOR)}; {alone}"
    pid = start_stand_ins(lab, clusters - 1, silent)
    for size in sorted({max(2, clusters // 10), max(2, clusters // 2)} - {clusters}):
        watch(lab, size - 1)
        yield f"{size} clusters: {_cost(lab, _SAMPLE_FOR)}"
    watch(lab, clusters - 1)
    parts = max(1, round(minutes / 5))
    for part in range(1, parts + 1):
        yield f"{clusters} clusters, at minute {minutes * part / parts:g}: {_cost(lab, minutes * 60 / parts)}"
    yield f"{clusters} clusters: {_outages(lab, runs)}"
    processes.send([pid], signal.SIGUSR1)
    wait_for("the silence to show", lambda: _count(lab, reachable=False) == silent, pause=1)
    yield f"{clusters} clusters, {silent} of them silent: {_cost(lab, _SAMPLE_FOR)}; {_outages(lab, runs)}"


def start_stand_ins(lab: Lab, count: int, to_silence: int) -> int:
    pidfile, hosts = lab.folder / "ctl1" / "stand-ins.pid", [lab.nodes[name].address for name in lab.names("database")]
    with inside(lab.client_netns):
        processes.spawn(pidfile, [sys.executable, "-m", stand_ins.__name__, str(count), str(to_silence), *hosts])
    wait_for("the stand-ins", lambda: "listening" in pidfile.with_suffix(".log").read_text())
    return int(pidfile.read_text())


def name_of(cluster: int) -> str:
    return f"stand-in-{cluster}"


def watch(lab: Lab, count: int, servers_of_first: int | None = None) -> None:
    """So many clusters of stand-ins. They cannot be changed, so they are in follow mode."""
    _restart_with(lab, count, servers_of_first)
    lifecycle.wait_until_ready(lab)


def record_at_rest(lab: Lab) -> None:
    """Have every stand-in learn its answers now. One that learnt them later than its primary would seem errant."""
    primary = access.status(lab)["primary"]
    faults.freeze(lab, primary, "heartbeat")
    _restart_with(lab, 1, stand_ins.MOST_SERVERS)
    faults.thaw(lab, primary, "heartbeat")


def _restart_with(lab: Lab, count: int, servers_of_first: int | None) -> None:
    path = lab.folder / "ctl1" / "controller.toml"
    settings = tomllib.loads(path.read_text())
    settings["clusters"] = {lab.cluster: settings["clusters"][lab.cluster]}
    for cluster in range(count):
        size = servers_of_first if servers_of_first and cluster == 0 else lab.options.servers
        servers = {
            f"db{number + 1}": {"host": CLIENT_ADDRESS, "port": stand_ins.port_of(cluster, number)}
            for number in range(size)
        }
        login = lab.accounts["tillerman"].model_dump()
        settings["clusters"][name_of(cluster)] = {"mode": "follow", "servers": servers, "tls": False, **login}
    path.write_text(tomlkit.dumps(settings))
    faults.shut_down(lab, "ctl1")
    lifecycle.start(lab, "ctl1")
    wait_for("every cluster to be seen", lambda: _count(lab, reachable=True) == count + 1, pause=1)


def _count(lab: Lab, reachable: bool) -> int:
    clusters = access.get(lab, "/v1/clusters")["clusters"]
    return sum(
        bool(cluster["primary"]) and all(server["reachable"] == reachable for server in cluster["servers"])
        for cluster in clusters
    )


def _cost(lab: Lab, seconds: float) -> str:
    controller = psutil.Process(processes.pid_of(lab.nodes["ctl1"], "controller"))
    time.sleep(_SETTLE_FOR)
    return f"{controller.cpu_percent(seconds):.1f}% of a core, {controller.memory_info().rss / 1e6:.1f} MB"


def _outages(lab: Lab, runs: int) -> str:
    outages, lost = [], 0
    for _ in range(runs):
        old = access.status(lab)["primary"]
        with CheckingClient(lab) as client:
            client.wait_for_writes(600)
            struck = time.monotonic()
            faults.kill(lab, old)
            client.wait_for_writes(600)
            outages.append(client.write_outage(struck) * 1000)
            lost += len(client.account().lost)
        lifecycle.start(lab, old)
        wait_for("it to rejoin", lambda: lifecycle.is_ready(lab), 120, pause=0.5)
    spread = f"{statistics.median(outages):.0f} ms ({min(outages):.0f} to {max(outages):.0f})"
    return f"a killed primary costs a median of {spread}, {lost} lost"
