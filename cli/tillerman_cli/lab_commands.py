"""`tillerman lab` and `tillerman demo`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from tillerman_cli import trial_commands as trials
from tillerman_cli.lab_options import (
    Acks,
    Controllers,
    Database,
    Folder,
    MysqlHome,
    Proxy,
    Timing,
    Topology,
    lab_options,
    running_lab,
)
from tillerman_cli.talk import For, checked_duration
from tillerman_core.errors import TillermanError, UsageError

lab = typer.Typer(help="A real cluster in network namespaces, to try things on. Needs root.", no_args_is_help=True)

NodeName = Annotated[str, typer.Argument(metavar="NODE")]


def demo(database: Database = None, mysql_home: MysqlHome = None, proxy: Proxy = None) -> None:
    """Break a lab cluster five ways under load, and account for every write. Needs root."""
    from tillerman_cli import demo_view
    from tillerman_lab.measure import explained, fresh_lab

    options = lab_options(database, mysql_home, proxy)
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
    topology: Topology = "replication",
    servers: Annotated[int | None, typer.Option(min=2, max=9, help="By default 3, or 4 in two sites.")] = None,
    proxies: Annotated[int, typer.Option(min=1, max=9)] = 2,
    controllers: Controllers = 1,
    tls: Annotated[bool, typer.Option("--tls/--no-tls", help="TLS on every link of tillerman's.")] = True,
    timing: Timing = "fast",
    acks: Acks = 1,
    rejoin: Annotated[Literal["rewind", "quarantine", "rebuild"], typer.Option()] = "rewind",
    ipv6: Annotated[bool, typer.Option("--ipv6", help="Give the database servers IPv6 addresses.")] = False,
    alert_url: Annotated[str | None, typer.Option(metavar="URL", help="An Apprise URL for the alerts.")] = None,
    unmanaged: Annotated[bool, typer.Option("--unmanaged", help="An estate with no tillerman, to adopt.")] = False,
) -> None:
    """Start a lab, and return when it is ready for a failover."""
    from tillerman_lab import lifecycle

    sizes = {
        "proxies": proxies,
        "timing": timing,
        "alert_url": alert_url,
        "controllers": controllers,
        "tls": tls,
    }
    sizes |= {"acks": acks, "rejoin": rejoin, "ipv6": ipv6, "unmanaged": unmanaged}
    sizes |= {"servers": servers} if servers else {}
    started = lifecycle.up(
        folder, lab_options(database, mysql_home, proxy, topology).model_copy(update=sizes), mysql_home
    )
    if unmanaged:
        print(f"The estate serves; {started.folder / 'lab.json'} has its addresses and accounts, for `tillerman init`.")
        return
    print(f"The lab is ready; {started.folder / 'lab.json'} describes it. To look at it, run")
    print(f"  tillerman lab exec --dir {started.folder} client -- tillerman status")


@lab.command()
def start(folder: Folder, node: NodeName, mysql_home: MysqlHome = None) -> None:
    """Start whatever of a node is not running. With --mysql-home, the node runs that MySQL from now on."""
    from tillerman_lab import lifecycle

    running = running_lab(folder)
    if mysql_home:
        lifecycle.install_mysql(running, node, mysql_home)
    lifecycle.start(running, node)


@lab.command()
def fault(
    folder: Folder,
    kind: Annotated[Literal["kill", "stop", "freeze", "cut", "errant", "split"], typer.Argument()],
    node: Annotated[str, typer.Argument(metavar="NODE", help="A split has none.")] = "",
    process: Annotated[str | None, typer.Option(help="By default the node's main one.")] = None,
    peers: Annotated[list[str] | None, typer.Option("--from", help="For cut; by default from everyone.")] = None,
) -> None:
    """Kill, stop or freeze a process, cut a node off, plant an errant transaction, or split the two sites."""
    from tillerman_lab import faults, sites

    running = running_lab(folder)
    if kind == "split":
        sites.split(running)
    elif kind == "cut":
        faults.cut(running, node, peers or ())
    elif kind == "errant":
        if running.options.topology in ("galera", "group-replication"):
            raise UsageError("a group's members are not checked for errant transactions; use a lab that replicates")
        faults.plant_errant(running, node)
    else:
        {"kill": faults.kill, "stop": faults.shut_down, "freeze": faults.freeze}[kind](running, node, process)


@lab.command()
def heal(folder: Folder) -> None:
    """Mend every link and thaw every process."""
    from tillerman_lab import faults

    faults.heal(running_lab(folder))


@lab.command("exec", context_settings={"ignore_unknown_options": True})
def execute(
    folder: Folder, node: NodeName, command: Annotated[list[str], typer.Argument(metavar="COMMAND...")]
) -> None:
    """Run a command on a node, or on `client`, with the lab's URL, token and passwords in its environment."""
    from tillerman_lab import access
    from tillerman_lab.network import inside

    running = running_lab(folder)
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    environment = os.environ | access.variables(running) | {"PATH": search}
    if node in running.names("proxy"):
        environment["TILLERMAN_AGENT_CONFIG"] = str(running.folder / node / "agent.toml")
    with inside(running.client_netns if node == "client" else running.node(node).netns):
        try:
            os.execvpe(command[0], command, environment)
        except OSError as error:
            raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None


@lab.command()
def load(folder: Folder, duration: For = "720h") -> None:
    """Write through the floating IP until Ctrl-C, and then account for every write."""
    from tillerman_lab import measure

    said, balances = measure.under_load(running_lab(folder), checked_duration(duration))
    print(said)
    if not balances:
        raise TillermanError("a write was lost or doubled")


@lab.command()
def down(folder: Folder) -> None:
    """End the lab's processes, and remove its namespaces and files."""
    from tillerman_lab import lifecycle

    print("The lab is gone." if lifecycle.down(folder) else f"There is no lab in {folder}.")


for trial in (trials.measure, trials.bench, trials.chart, trials.fleet, trials.chaos, trials.strain):
    lab.command()(trial)
