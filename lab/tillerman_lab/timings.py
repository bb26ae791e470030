"""Figures that are no outage after a fault, each taken many times on one lab."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tillerman_core.errors import TillermanError
from tillerman_core.settings.values import TIMINGS
from tillerman_lab import access, faults, lifecycle, overhead, processes, styles
from tillerman_lab.client import CheckingClient
from tillerman_lab.model import CHECK_PORT, READER_HOSTGROUP, WRITER_HOSTGROUP, Lab
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for

_UNREAD_FOR = 1.5
_IDLE_FOR = 10.0


def split_by_regex(lab: Lab) -> None:
    """As most people set ProxySQL up: a SELECT on the write port goes to a reader."""
    rules = f"(2, 1, '^SELECT.*FOR UPDATE', {WRITER_HOSTGROUP}, 1), (3, 1, '^SELECT', {READER_HOSTGROUP}, 1)"
    insert = (
        f"INSERT INTO mysql_query_rules (rule_id, active, match_digest, destination_hostgroup, apply) VALUES {rules}"
    )
    for host in lab.names("proxy") if lab.options.proxy == "proxysql" else []:
        access.proxysql_admin(lab, host, insert, "LOAD MYSQL QUERY RULES TO RUNTIME")


def switch_over_repeatedly(lab: Lab, client: CheckingClient, times: int) -> Iterator[float]:
    """Yields each pause."""
    servers = lab.names("database")
    for _ in range(times):
        lifecycle.wait_until_ready(lab)
        client.wait_for_writes()
        target, began = servers[(servers.index(access.status(lab)["primary"]) + 1) % len(servers)], time.monotonic()
        access.operate(lab, "switchover", to=target)
        client.wait_for_writes()
        yield client.write_outage(began)


def _switchovers(lab: Lab, runs: int, without_controller: bool) -> str:
    split_by_regex(lab)
    with CheckingClient(lab, ways=styles.ALL) as client:
        pauses = list(switch_over_repeatedly(lab, client, runs))
        account = client.account()
    errors = f"{client.failed_writes + client.failed_reads} client error(s) {client.last_error}".strip()
    figures = f"pause {spread(pauses)}; {account.acknowledged} acknowledged, {errors}"
    if not account.balances:
        raise TillermanError(f"a write was lost or doubled; {figures}")
    return f"{figures}, 0 lost, 0 doubled"


def _stall_replica(lab: Lab, runs: int, without_controller: bool) -> str:
    five_beats = 5 * TIMINGS[lab.options.timing].beat_interval
    access.call(lab, "PATCH", f"/v1/clusters/{lab.cluster}/limits", {"max_lag": f"{five_beats:g}s"})
    hosts, times = lab.names("proxy"), []

    def is_read(host: str) -> bool:
        return "db3" in access.who_serves(lab, host, lab.read_port, clients=4)

    time.sleep(1)
    if without_controller:
        faults.kill(lab, "ctl1")
    for _ in range(runs):
        wait_for("db3 to serve reads", lambda: all(map(is_read, hosts)))
        # At its full weight, so that the reads here would find it.
        time.sleep(4)
        times.append(stall_and_watch(lab, hosts, "db3"))
    return f"last new read after {spread(times)}"


def stall_and_watch(lab: Lab, hosts: list[str], replica: str) -> float:
    """How long after its applier is blocked the replica last gets a new reader."""
    with faults.lagging(lab, replica):
        stalled = last_read = time.monotonic()

        def is_left_alone() -> bool:
            nonlocal last_read
            if any(replica in access.who_serves(lab, host, lab.read_port, clients=4) for host in hosts):
                last_read = time.monotonic()
            return time.monotonic() - last_read >= _UNREAD_FOR

        wait_for(f"reads to leave {replica}", is_left_alone, pause=0.01)
    return last_read - stalled


def _cut_off_agent(lab: Lab, runs: int, without_controller: bool) -> str:
    delays = []

    def routed_at(host: str, old: str) -> float:
        wait_for("the new writer", lambda: old not in access.who_serves(lab, host, lab.write_port, 1), pause=0.01)
        return time.monotonic()

    for _ in range(runs):
        old = access.status(lab)["primary"]
        faults.cut(lab, "proxy2", ["ctl1"])
        faults.kill(lab, old)
        with ThreadPoolExecutor() as pool:
            linked, cut_off = pool.map(routed_at, ["proxy1", "proxy2"], [old, old])
        delays.append(cut_off - linked)
        faults.heal(lab)
        lifecycle.start(lab, old)
        lifecycle.wait_until_ready(lab)
    return f"later than the other host by {spread(delays)}"


def _idle_agent(lab: Lab, runs: int, without_controller: bool) -> str:
    node = lab.nodes["proxy1"]
    agent, log = psutil.Process(processes.pid_of(node, "agent")), node.pidfiles["agent"].with_suffix(".log")
    # The first scrape loads the library for metrics.
    with inside(lab.client_netns):
        httpx.get(f"http://{node.address}:{CHECK_PORT}/metrics", trust_env=False, verify=False).raise_for_status()
    time.sleep(_IDLE_FOR)
    writes = log.read_text().count("routing changed")
    share = agent.cpu_percent(_IDLE_FOR * runs)
    writes = log.read_text().count("routing changed") - writes
    return f"{agent.memory_info().rss / 1e6:.1f} MB resident, {share:.1f}% of a core, {writes} write(s) to the proxy"


def _commands(lab: Lab, runs: int, without_controller: bool) -> str:
    def seconds(argument: str) -> float:
        return seconds_of(lambda: run_command(lab, argument))

    return "; ".join(
        f"{argument} takes {spread([seconds(argument) for _ in range(runs)])}" for argument in ("--help", "status")
    )


def run_command(lab: Lab, *arguments: str | Path) -> None:
    command, environment = [sys.executable, "-m", "tillerman_cli", *map(str, arguments)], access.variables(lab)
    with inside(lab.client_netns):
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    # `doctor` also exits with 1 when it has run to its end and found errors, but then it does not complain.
    if done.returncode and (done.stderr or arguments[0] != "doctor"):
        raise TillermanError(f"`tillerman {arguments[0]}` failed: {done.stderr}")


def seconds_of(act: Callable[[], object]) -> float:
    began = time.monotonic()
    act()
    return time.monotonic() - began


def spread(seconds: list[float]) -> str:
    times = [took * 1000 for took in seconds]
    return f"a median of {statistics.median(times):.0f} ms ({min(times):.0f} to {max(times):.0f})"


SERIES: dict[str, Callable[[Lab, int, bool], str]] = {
    "switchovers": _switchovers,
    "stall-replica": _stall_replica,
    "cut-off-agent": _cut_off_agent,
    "idle-agent": _idle_agent,
    "commands": _commands,
    "sysbench": overhead.measure,
}
