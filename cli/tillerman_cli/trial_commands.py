"""The lab's commands that run a trial and report on it."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from tillerman_cli.lab_options import (
    Acks,
    Controllers,
    Database,
    MysqlHome,
    Proxy,
    Servers,
    Timing,
    Topology,
    lab_options,
    running_lab,
)
from tillerman_cli.output import AsJson, reporting_errors
from tillerman_core.errors import TillermanError, UsageError

Scenario = Literal[
    "kill-primary",
    "freeze-primary",
    "silence-primary",
    "isolate-primary",
    "stall-primary",
    "cut-primary-from-replicas",
    "cut-primary-from-proxies",
    "kill-primary-and-leader",
    "kill-proxy",
    "freeze-proxy",
    "silence-proxy-host",
    "switchover",
    "switchovers",
    "stall-replica",
    "cut-off-agent",
    "idle-agent",
    "commands",
    "forecast",
    "sysbench",
]
_NEED_NO_CONTROLLER = ("kill-proxy", "freeze-proxy", "silence-proxy-host", "stall-replica")


def measure(
    scenario: Annotated[Scenario, typer.Argument()],
    runs: Annotated[int, typer.Option(min=1, max=1000)] = 20,
    database: Database = None,
    mysql_home: MysqlHome = None,
    proxy: Proxy = None,
    topology: Topology = "replication",
    timing: Timing = "fast",
    without_controller: Annotated[
        bool, typer.Option("--without-controller", help="Kill the controller first.")
    ] = False,
    chat: Annotated[Literal["down", "hanging"] | None, typer.Option(help="Alerts go to a service that is so.")] = None,
) -> None:
    """Time what a fault costs. An outage is taken under load, on a fresh lab for each run."""
    from tillerman_lab import forecasts, measure, timings

    if without_controller and scenario not in _NEED_NO_CONTROLLER:
        raise UsageError(f"--without-controller is for {', '.join(_NEED_NO_CONTROLLER)}")
    if chat and scenario not in measure.SCENARIOS:
        raise UsageError(f"--chat is for {', '.join(measure.SCENARIOS)}")
    options = lab_options(database, mysql_home, proxy, topology).model_copy(
        update={
            "timing": timing,
            "alert_url": chat and measure.DEAD_CHAT,
            "controllers": 3 if "leader" in scenario else 1,
        }
    )
    heading = f"{scenario}, {options.database} behind {options.proxy}, {timing} timing"
    if scenario in timings.SERIES:
        with (
            measure.fresh_lab(options.model_copy(update={"rejoin": "rebuild"}), mysql_home, print) as lab,
            measure.explained(lab),
        ):
            print(f"{heading}, {runs} runs: {timings.SERIES[scenario](lab, runs, without_controller)}")
        return
    if scenario == "forecast":
        with_data = options.model_copy(update={"megabytes": forecasts.MEGABYTES})
        with contextlib.closing(measure.fresh_labs(runs, with_data, mysql_home, print)) as labs:
            trials = forecasts.try_each(labs, lambda line: print(line, flush=True))
        if not all(trial.account.balances for trial in trials):
            raise TillermanError("a write was lost or doubled")
        return
    results = []
    with contextlib.closing(measure.fresh_labs(runs, options, mysql_home, print)) as labs:
        for number, started in enumerate(labs, start=1):
            with measure.failing_chat(started, chat):
                results.append(measure.run_once(started, scenario, without_controller))
            print(f"run {number}: {measure.describe(results[-1])}", flush=True)
    print(f"{heading}, {measure.summarise(results)}")
    if not all(result.account.balances for result in results):
        raise TillermanError("a write was lost or doubled")


def bench(
    runs: Annotated[int, typer.Option(min=1, max=1000)] = 3,
    rate: Annotated[int, typer.Option(min=100, max=5000, help="The commits a second to try for.")] = 500,
    scenarios: Annotated[list[str] | None, typer.Option("--scenario", metavar="NAME", help="By default all.")] = None,
    contenders: Annotated[
        list[str] | None,
        typer.Option("--contender", metavar="NAME", help="By default all but those with large GTID sets or data."),
    ] = None,
    worn: Annotated[
        bool, typer.Option("--worn", help="On clusters with data, full logs, a large GTID set, TLS and idle clients.")
    ] = False,
    database: Database = None,
    mysql_home: MysqlHome = None,
    proxy: Proxy = None,
    as_json: AsJson = False,
) -> None:
    """Time each fault for tillerman, its peers and the floor, in turn and under the same load."""
    from tillerman_lab.bench import ageing, results, run

    with reporting_errors(as_json), contextlib.redirect_stdout(sys.stderr):
        pairs = run.choose(scenarios or (), contenders or ())
        options = lab_options(database, mysql_home, proxy)
        rows = run.bench(pairs, runs, rate, options, mysql_home, print, ageing.Wear() if worn else None)
        found = results.on_this_machine(options, mysql_home, rate, rows).model_copy(update={"worn": worn})
    print(found.model_dump_json(indent=2) if as_json else results.as_text(found))
    if any(row.lost or row.doubled for row in found.rows if row.contender.startswith("tillerman")):
        raise TillermanError("a write was lost or doubled")
    if any(row.failures for row in found.rows):
        raise TillermanError("a run could not be measured; the results say why, and hold the other runs")


def chart(files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="From `lab bench --json`.")]) -> None:
    """Print the benchmark's results as an SVG chart."""
    from tillerman_lab.bench import chart, results

    print(chart.draw([results.load(path) for path in files]))


def fleet(
    clusters: Annotated[int, typer.Option(min=2, max=250)] = 100,
    minutes: Annotated[float, typer.Option(min=0.01, max=480, help="How long the controller is watched.")] = 30,
    runs: Annotated[int, typer.Option(min=1, max=100, help="Failovers, or timings, in each setting.")] = 5,
    time_waits: Annotated[
        bool, typer.Option("--waits", help="Time the commands, the page and the API instead, in a few minutes.")
    ] = False,
    megabytes: Annotated[int, typer.Option(min=1, max=1000, help="With --waits, the size of the binlog.")] = 1000,
    database: Database = None,
    mysql_home: MysqlHome = None,
    proxy: Proxy = None,
) -> None:
    """Measure one controller that watches many clusters: one real, and the others stand-ins."""
    from tillerman_lab import fleet, measure, waits

    # A rebuild would take away the errant transaction that is to be shown.
    settings = {"timing": "steady", "rejoin": "quarantine" if time_waits else "rebuild"}
    options = lab_options(database, mysql_home, proxy).model_copy(update=settings)
    with measure.fresh_lab(options, mysql_home, print) as started, measure.explained(started):
        for line in (
            waits.measure(started, clusters, runs, megabytes)
            if time_waits
            else fleet.measure(started, clusters, minutes, runs)
        ):
            print(line, flush=True)


def chaos(
    seed: Annotated[int, typer.Option(help="The same seed gives the same faults.")] = 1,
    minutes: Annotated[float, typer.Option(min=0.01, max=480)] = 5,
    folder: Annotated[Path | None, typer.Option("--dir", help="A running lab; by default a fresh one.")] = None,
    database: Database = None,
    mysql_home: MysqlHome = None,
    proxy: Proxy = None,
    servers: Servers = 3,
    acks: Acks = 1,
    controllers: Controllers = 1,
) -> None:
    """Strike a lab with random overlapping faults under load. Prints a timeline, and then a report."""
    from tillerman_lab import chaos, measure

    with contextlib.ExitStack() as stack:
        if folder:
            running = running_lab(folder)
        else:
            sizes = {"servers": servers, "acks": acks, "controllers": controllers}
            options = lab_options(database, mysql_home, proxy).model_copy(update=sizes)
            running = stack.enter_context(measure.fresh_lab(options, mysql_home, print))
        report = chaos.Chaos(running, seed, lambda line: print(line, flush=True)).run(minutes)
    print(chaos.describe(report))
    if report.broken_promises:
        raise TillermanError(f"a promise was broken; --seed {seed} strikes the same faults again")


def strain(
    minutes: Annotated[float, typer.Option(min=0.01, max=120)] = 5,
    megabytes: Annotated[int, typer.Option(min=1, max=1000, help="The size of the large transaction.")] = 1000,
    database: Database = None,
    mysql_home: MysqlHome = None,
    proxy: Proxy = None,
    timing: Timing = "fast",
) -> None:
    """Put loads on a sound primary that make it look sick, and check that nothing moves it."""
    from tillerman_lab import measure, strain

    options = lab_options(database, mysql_home, proxy).model_copy(update={"timing": timing})
    with measure.fresh_lab(options, mysql_home, print) as started, measure.explained(started):
        report = strain.run(started, minutes, megabytes, lambda line: print(line, flush=True))
    print(strain.describe(report))
    if report.broken_promises:
        raise TillermanError("a promise was broken")
