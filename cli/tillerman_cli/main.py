"""The entry point. Commands import what they need when they run, so that the light ones start fast."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tillerman_cli import cluster_commands, errant_commands, lab_commands, server_commands
from tillerman_core.errors import Refused, TillermanError, UsageError

app = typer.Typer(
    help="High availability for MySQL and MariaDB behind ProxySQL or HAProxy.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    # A traceback with local variables could show a secret.
    pretty_exceptions_enable=False,
)
gtid = typer.Typer(help="Arithmetic on GTID sets, MySQL's or MariaDB's.", no_args_is_help=True)
keepalived = typer.Typer(help="The floating IP's set-up.", no_args_is_help=True)

Config = Annotated[Path, typer.Option(metavar="FILE", help="The TOML settings file.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tillerman {version('tillerman')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def controller(config: Config) -> None:
    """Run the controller."""
    from tillerman_core.settings.controller import ControllerSettings
    from tillerman_core.settings.load import load_settings

    settings = load_settings(config, ControllerSettings)
    from tillerman_controller.daemon import serve
    from tillerman_service.tasks import run_daemon

    run_daemon(lambda: serve(settings))


@app.command()
def agent(config: Config) -> None:
    """Run the agent of a proxy host."""
    from tillerman_core.settings.agent import AgentSettings
    from tillerman_core.settings.load import load_settings

    settings = load_settings(config, AgentSettings)
    from tillerman_agent.daemon import serve
    from tillerman_service.tasks import run_daemon

    run_daemon(lambda: serve(settings))


@gtid.command()
def subtract(a: str, b: str) -> None:
    """Print the transactions of A that B lacks."""
    from tillerman_core.gtid import GtidSet

    print(GtidSet.parse(a) - GtidSet.parse(b))


@keepalived.command()
def render(
    config: Annotated[Path, typer.Option(metavar="FILE", help="The agent's settings file.")],
    into: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("/etc/keepalived"),
) -> None:
    """Write keepalived's include file, and the check that it runs."""
    from tillerman_core.settings.agent import AgentSettings
    from tillerman_core.settings.load import load_settings
    from tillerman_keepalived.render import INCLUDE_NAME, write

    write(load_settings(config, AgentSettings), into.absolute())
    print(f"Add `include {into.absolute() / INCLUDE_NAME}` to keepalived.conf, and reload keepalived.")


for command in (
    cluster_commands.status,
    cluster_commands.switchover,
    cluster_commands.failover,
    cluster_commands.adopt,
    cluster_commands.cancel,
    cluster_commands.pause,
    cluster_commands.resume,
    server_commands.rebuild,
    lab_commands.demo,
):
    app.command()(command)
app.add_typer(cluster_commands.cooldown, name="cooldown")
app.add_typer(errant_commands.errant, name="errant")
app.add_typer(server_commands.maintenance, name="maintenance")
app.add_typer(server_commands.servers, name="server")
app.add_typer(gtid, name="gtid")
app.add_typer(keepalived, name="keepalived")
app.add_typer(lab_commands.lab, name="lab")


def main() -> None:
    try:
        app(prog_name="tillerman")
    except Refused as refusal:
        _fail(f"refused ({refusal.code}): {refusal}", 3)
    except UsageError as error:
        _fail(str(error), 2)
    except (TillermanError, OSError) as error:
        _fail(str(error), 1)


def _fail(message: str, status: int) -> None:
    print(f"tillerman: {message}", file=sys.stderr)
    sys.exit(status)
