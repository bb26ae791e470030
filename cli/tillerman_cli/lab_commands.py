"""`tillerman lab` and `tillerman demo`."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tillerman_core.errors import TillermanError, UsageError

if TYPE_CHECKING:
    from tillerman_lab.model import Lab, Options

lab = typer.Typer(help="A real cluster in network namespaces, to try things on. Needs root.", no_args_is_help=True)

Flavor = Literal["mariadb", "mysql"]
ProxyName = Literal["proxysql", "maxscale", "haproxy"]
Scenario = Literal["kill-primary", "freeze-primary", "silence-primary", "isolate-primary", "kill-proxy", "switchover"]
Folder = Annotated[Path, typer.Option("--dir", metavar="DIR", help="The lab's own folder.")]
Database = Annotated[Flavor | None, typer.Option(help="By default mariadb, or mysql with --mysql-home.")]
MysqlHome = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder that holds MySQL's bin/mysqld.")]
Proxy = Annotated[ProxyName | None, typer.Option(help="By default proxysql if it is on PATH, else haproxy.")]
Timing = Annotated[Literal["fast", "steady"], typer.Option()]
Servers = Annotated[int, typer.Option(min=2, max=9)]
Acks = Annotated[int, typer.Option(min=1, help="How many replicas each commit waits for.")]
NodeName = Annotated[str, typer.Argument(metavar="NODE")]


def _options(database: Flavor | None, mysql_home: Path | None, proxy: ProxyName | None) -> "Options":
    from tillerman_lab import programs
    from tillerman_lab.model import Options

    if proxy == "maxscale":
        raise UsageError("there is no MaxScale driver yet; use --proxy proxysql or --proxy haproxy")
    programs.require_root()
    # Ending by an exception takes a half-built or temporary lab down again.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    flavor = database or ("mysql" if mysql_home else "mariadb")
    return Options(database=flavor, proxy=programs.choose_proxy(proxy, print))


def _load(folder: Path) -> "Lab":
    from tillerman_lab import programs
    from tillerman_lab.model import Lab

    programs.require_root()
    return Lab.load(folder)


def demo(database: Database = None, mysql_home: MysqlHome = None, proxy: Proxy = None) -> None:
    """Break a lab cluster five ways under load, and account for every write. Needs root."""
    from tillerman_cli import demo_view
    from tillerman_lab.measure import explained, fresh_lab

    options = _options(database, mysql_home, proxy)
    if database is None and mysql_home is None:
        print("This uses MariaDB. For MySQL, give --mysql-home DIR, or --database mysql with micromamba on PATH.")
    print(f"Starting a lab: 3 {options.database} servers, 2 hosts with {options.proxy} and keepalived.", flush=True)
    with fresh_lab(options, mysql_home, print) as started, explained(started):
        demo_view.show(started)


@lab.command()
def up(
    folder: Folder,
    database: Database = None,
    mysql_home: MysqlHome = None,
    proxy: Proxy = None,
    servers: Servers = 3,
    proxies: Annotated[int, typer.Option(min=1, max=9)] = 2,
    controllers: Annotated[int, typer.Option(min=1, max=1)] = 1,
    timing: Timing = "fast",
    acks: Acks = 1,
    rejoin: Annotated[Literal["quarantine", "rebuild"], typer.Option()] = "quarantine",
    ipv6: Annotated[bool, typer.Option("--ipv6", help="Give the database servers IPv6 addresses.")] = False,
    alert_url: Annotated[str | None, typer.Option(metavar="URL", help="An Apprise URL for the alerts.")] = None,
) -> None:
    """Start a lab, and return when it is ready for a failover."""
    from tillerman_lab import lifecycle

    sizes = {"servers": servers, "proxies": proxies, "timing": timing, "alert_url": alert_url}
    sizes |= {"acks": acks, "rejoin": rejoin, "ipv6": ipv6}
    started = lifecycle.up(folder, _options(database, mysql_home, proxy).model_copy(update=sizes), mysql_home)
    print(f"The lab is ready; {started.folder / 'lab.json'} describes it. To look at it, run")
    print(f"  tillerman lab exec --dir {started.folder} client -- tillerman status")


@lab.command()
def start(folder: Folder, node: NodeName, mysql_home: MysqlHome = None) -> None:
    """Start whatever of a node is not running. With --mysql-home, the node runs that MySQL from now on."""
    from tillerman_lab import lifecycle

    running = _load(folder)
    if mysql_home:
        lifecycle.install_mysql(running, node, mysql_home)
    lifecycle.start(running, node)


@lab.command()
def fault(
    folder: Folder,
    kind: Annotated[Literal["kill", "stop", "freeze", "cut", "errant"], typer.Argument()],
    node: NodeName,
    process: Annotated[str | None, typer.Option(help="By default the node's main one.")] = None,
    peers: Annotated[list[str] | None, typer.Option("--from", help="For cut; by default from everyone.")] = None,
) -> None:
    """Kill, stop or freeze a process, cut a node off, or plant an errant transaction."""
    from tillerman_lab import faults

    running = _load(folder)
    if kind == "cut":
        faults.cut(running, node, peers or ())
    elif kind == "errant":
        faults.plant_errant(running, node)
    else:
        {"kill": faults.kill, "stop": faults.shut_down, "freeze": faults.freeze}[kind](running, node, process)


@lab.command()
def heal(folder: Folder) -> None:
    """Mend every link and thaw every process."""
    from tillerman_lab import faults

    faults.heal(_load(folder))


@lab.command("exec", context_settings={"ignore_unknown_options": True})
def execute(
    folder: Folder, node: NodeName, command: Annotated[list[str], typer.Argument(metavar="COMMAND...")]
) -> None:
    """Run a command on a node, or on `client`, with TILLERMAN_URL and TILLERMAN_TOKEN set."""
    from tillerman_lab.network import inside

    running = _load(folder)
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    environment = os.environ | {"TILLERMAN_URL": running.api[0], "TILLERMAN_TOKEN": running.token, "PATH": search}
    with inside(running.client_netns if node == "client" else running.node(node).netns):
        try:
            os.execvpe(command[0], command, environment)
        except OSError as error:
            raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None


@lab.command()
def down(folder: Folder) -> None:
    """End the lab's processes, and remove its namespaces and files."""
    from tillerman_lab import lifecycle

    print("The lab is gone." if lifecycle.down(folder) else f"There is no lab in {folder}.")


@lab.command()
def measure(
    scenario: Annotated[Scenario, typer.Argument()],
    runs: Annotated[int, typer.Option(min=1, max=1000)] = 20,
    database: Database = None,
    mysql_home: MysqlHome = None,
    proxy: Proxy = None,
    timing: Timing = "fast",
) -> None:
    """Time the outage that a fault causes under load, on a fresh lab for each run."""
    from tillerman_lab import measure

    options = _options(database, mysql_home, proxy).model_copy(update={"timing": timing})
    results = []
    with contextlib.closing(measure.fresh_labs(runs, options, mysql_home, print)) as labs:
        for number, started in enumerate(labs, start=1):
            results.append(measure.run_once(started, scenario))
            print(f"run {number}: {measure.describe(results[-1])}", flush=True)
    print(f"{scenario}, {options.database} behind {options.proxy}, {timing} timing, {measure.summarise(results)}")
    if not all(result.account.balances for result in results):
        raise TillermanError("a write was lost or doubled")


@lab.command()
def chaos(
    seed: Annotated[int, typer.Option(help="The same seed gives the same faults.")] = 1,
    minutes: Annotated[float, typer.Option(min=0.01, max=480)] = 5,
    folder: Annotated[
        Path | None, typer.Option("--dir", help="A lab with --rejoin rebuild; by default a fresh one.")
    ] = None,
    database: Database = None,
    mysql_home: MysqlHome = None,
    proxy: Proxy = None,
    servers: Servers = 3,
    acks: Acks = 1,
) -> None:
    """Strike a lab with random overlapping faults under load. Prints a timeline, and then a report."""
    from tillerman_lab import chaos, measure

    with contextlib.ExitStack() as stack:
        if folder:
            running = _load(folder)
        else:
            sizes = {"servers": servers, "acks": acks, "rejoin": "rebuild"}
            options = _options(database, mysql_home, proxy).model_copy(update=sizes)
            running = stack.enter_context(measure.fresh_lab(options, mysql_home, print))
        if running.options.rejoin != "rebuild":
            raise UsageError("chaos needs a lab that heals itself; start one with `lab up --rejoin rebuild`")
        report = chaos.Chaos(running, seed, lambda line: print(line, flush=True)).run(minutes)
    print(chaos.describe(report))
    if report.broken_promises:
        raise TillermanError(f"a promise was broken; --seed {seed} strikes the same faults again")
