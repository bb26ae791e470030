"""Runs the contenders in turn, each on a fresh lab, so that a slow spell of the machine falls on them all."""

import contextlib
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import psutil

from tillerman_core.errors import TillermanError, UsageError
from tillerman_lab import access, faults, measure, network, programs, timings
from tillerman_lab.bench import ageing, maxscale, orchestrator, recipes, rejoining
from tillerman_lab.bench.contender import (
    OF_A_READER,
    OF_A_RETURN,
    OF_THE_PRIMARY,
    OF_THE_PROXY,
    PRIMARY,
    SCENARIOS,
    Contender,
)
from tillerman_lab.bench.floor import Floor
from tillerman_lab.bench.own import Tillerman
from tillerman_lab.bench.results import Outcome, Row, row_of
from tillerman_lab.client import CheckingClient
from tillerman_lab.databases import Seeds
from tillerman_lab.model import Lab, Options
from tillerman_lab.processes import wait_for

# With this failure_timeout, a frozen primary costs half a second. A soak test runs it on saturated cores.
TIGHTEST_TIMEOUT = 0.35
USUAL: tuple[Contender, ...] = (
    Floor("floor", OF_THE_PRIMARY + OF_THE_PROXY, cycle=0),
    Tillerman("tillerman", SCENARIOS, cycle=0.25, timing="fast"),
    Tillerman("tillerman-steady", SCENARIOS, cycle=1, timing="steady"),
    Tillerman("tillerman-tightest", OF_THE_PRIMARY, cycle=0.1, timing="fast", failure_timeout=TIGHTEST_TIMEOUT),
    Tillerman("tillerman-rebuild", OF_A_RETURN, cycle=0, timing="fast", rejoin="rebuild"),
    *orchestrator.CONTENDERS,
    *maxscale.CONTENDERS,
    *recipes.CONTENDERS,
)
ON_REQUEST: tuple[Contender, ...] = (
    Floor("floor-large-gtid-set", OF_THE_PRIMARY, 0, ageing.lengthen_gtid_set),
    Tillerman("tillerman-large-gtid-set", OF_THE_PRIMARY, 0.25, "fast", ageing.lengthen_gtid_set),
    *(
        Tillerman(f"tillerman-{rejoin}-{size}", OF_A_RETURN, 0, "fast", rejoin=rejoin, megabytes=many)
        for rejoin in ("rewind", "rebuild")
        for size, many in (("200mb", 200), ("2gb", 2000))
    ),
)
# Seconds after which a contender counts as never recovering. Each is well over the slowest one's timeouts.
_PATIENCE = dict.fromkeys(OF_THE_PRIMARY, 120) | dict.fromkeys(OF_THE_PROXY, 15)


def choose(scenarios: Sequence[str], names: Sequence[str]) -> list[tuple[str, Contender]]:
    """With none named, all."""
    known = {contender.name: contender for contender in USUAL + ON_REQUEST}
    for kind, asked, choices in (("scenario", scenarios, SCENARIOS), ("contender", names, tuple(known))):
        if unknown := [name for name in asked if name not in choices]:
            raise UsageError(f"{unknown[0]!r} is no {kind}; choose from {', '.join(choices)}")
    contenders = [contender for name, contender in known.items() if name in names] or USUAL
    wanted = [scenario for scenario in SCENARIOS if scenario in scenarios or not scenarios]
    pairs = [
        (scenario, contender) for scenario in wanted for contender in contenders if scenario in contender.scenarios
    ]
    if not pairs:
        raise UsageError(
            "none of those contenders takes part in those scenarios; leave out --contender to see who does"
        )
    return pairs


def bench(
    pairs: list[tuple[str, Contender]],
    runs: int,
    rate: int,
    options: Options,
    mysql_home: Path | None,
    say: Callable[[str], None],
    wear: ageing.Wear | None = None,
) -> list[Row]:
    # On a new cluster only tillerman pays for TLS, since only it has that by default.
    options = options.model_copy(update={"tls": bool(wear), "megabytes": wear.megabytes if wear else 0})
    # The floor's script shares this interpreter with the client, and must not wait for it.
    sys.setswitchinterval(0.0002)
    home = programs.find_mysql_home(mysql_home, say) if options.database == "mysql" else None
    absent = {
        (scenario, contender.name): contender.why_absent(scenario, options, home) for scenario, contender in pairs
    }
    outcomes: dict[tuple[str, str], list[Outcome]] = {key: [] for key in absent}
    failures: dict[tuple[str, str], list[str]] = {key: [] for key in absent}
    present = [(scenario, contender) for scenario, contender in pairs if not absent[scenario, contender.name]]
    with tempfile.TemporaryDirectory(prefix="tillerman-") as folder:
        seeds = Seeds(Path(folder))
        try:
            for number, (scenario, one) in itertools.product(range(runs), present):
                heading = f"run {number + 1}, {scenario}, {one.name}"
                try:
                    with measure.fresh_lab(one.options(options), home, say, seeds, partial(one.build, scenario)) as lab:
                        outcome = run_once(one, scenario, lab, rate, (number + 0.5) / runs, wear)
                except TillermanError as error:
                    # At the start it is the set-up that is wrong. Later, hours of other runs are worth keeping.
                    if not any(outcomes.values()):
                        raise
                    failures[scenario, one.name].append(str(error).partition("\n")[0])
                    say(f"{heading} could not be measured: {error}")
                    continue
                outcomes[scenario, one.name].append(outcome)
                say(f"{heading}: {outcome.describe()}")
        except KeyboardInterrupt:
            say("Interrupted; the results are those of the runs that had ended.")
    return [row_of(*key, outcomes[key], absent[key], failures[key]) for key in absent]


def run_once(
    contender: Contender, scenario: str, lab: Lab, rate: int, phase: float, wear: ageing.Wear | None
) -> Outcome:
    if wear:
        contender.age(lab, ageing.lengthen_gtid_set)
    if wear or scenario == "large-logs":
        ageing.fill_logs(lab, (wear or ageing.Wear()).logged_megabytes)
    # The copies of the data folder must not compete with the servers' syncs.
    os.sync()
    client = contender.client(scenario, lab, rate)
    with ageing.in_use(lab, client.target, wear) if wear else contextlib.nullcontext(), client:
        client.wait_for_writes(rate // 4)
        holder = _holder(lab) if client.target.host == lab.vip else ""
        before, began = len(client.acknowledged), time.monotonic()
        psutil.cpu_times_percent()  # The next call covers the time since this one.
        time.sleep(measure.WARM_UP + phase * contender.cycle)
        reached = (len(client.acknowledged) - before) / (time.monotonic() - began)
        if scenario == "backlog":
            ageing.build_backlog(lab)
        struck, errors_before = time.monotonic(), client.failed_writes + client.failed_reads
        seconds: float | None = None
        parts: dict[str, float] = {}
        if scenario in OF_A_READER:
            seconds = _stall_a_reader(lab, holder)
        elif scenario in OF_A_RETURN:
            seconds = rejoining.crash_and_return(lab, client)
        else:
            contender.meet(scenario, lab, client, holder)
            if _recovers(scenario, lab, client, writes=rate):
                start, end = client.longest_outage(struck)
                to_wall = time.time() - time.monotonic()
                seconds, parts = end - start, contender.breakdown(lab, start + to_wall, end + to_wall)
        stolen = psutil.cpu_times_percent().steal
        client.abandon(patience=1)
        if seconds is None:
            faults.heal(lab)
        writer = access.writer_behind(lab, client.target) if scenario in OF_THE_PRIMARY + OF_A_RETURN else PRIMARY
        errors = client.failed_writes + client.failed_reads - errors_before
        return Outcome(seconds, parts, reached, errors, client.account(writer), stolen)


def _holder(lab: Lab) -> str:
    return wait_for("one holder of the address", lambda: found[0] if len(found := network.holders(lab)) == 1 else None)


def _stall_a_reader(lab: Lab, holder: str) -> float:
    wait_for("db3 to serve reads", lambda: "db3" in access.who_serves(lab, holder, lab.read_port))
    return timings.stall_and_watch(lab, [holder], "db3")


def _recovers(scenario: str, lab: Lab, client: CheckingClient, writes: int) -> bool:
    try:
        client.wait_for_writes(writes, _PATIENCE[scenario])
        # Those writes may have come before the pause.
        if scenario == "switchover":
            wait_for("another primary", lambda: access.writer_behind(lab, client.target) != PRIMARY)
            client.wait_for_writes(writes // 4)
    except TillermanError:
        return False
    return True
