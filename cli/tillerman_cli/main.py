"""The entry point. Only what a command needs is imported, so that the light ones start fast."""

import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from tillerman_cli.output import message_of, printable
from tillerman_core.errors import Refused, TillermanError, UsageError

_COMMANDS = {
    "look_commands": ("status", "explain", "history", "incidents", "operations", "audit", "runbook"),
    "cluster_commands": ("switchover", "failover", "adopt", "cancel", "pause", "resume", "cooldown"),
    "server_commands": ("rewind", "rebuild", "maintenance", "server"),
    "errant_commands": ("errant",),
    "routing_commands": ("limits", "vip"),
    "alert_commands": ("alerts",),
    "adoption_commands": ("init", "lossless", "release"),
    "doctor_commands": ("doctor", "config"),
    "agent_commands": ("agent", "keepalived"),
    "store_commands": ("store",),
    "token_commands": ("token",),
    "tls_commands": ("tls",),
    "controller_commands": ("controller",),
    "gtid_commands": ("gtid",),
    "lab_commands": ("demo", "lab"),
}


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tillerman {version('tillerman')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def create_app(wanted: str = "") -> typer.Typer:
    """With that one command if there is such a one, and otherwise with all."""
    app = typer.Typer(
        help="High availability for MySQL and MariaDB behind ProxySQL, MaxScale or HAProxy.",
        no_args_is_help=True,
        rich_markup_mode=None,
        # A traceback with local variables could show a secret.
        pretty_exceptions_enable=False,
    )
    app.callback()(_options)
    modules = {name: module for module, names in _COMMANDS.items() for name in names}
    for name in [wanted] if wanted in modules else modules:
        command = getattr(import_module(f"tillerman_cli.{modules[name]}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command()(command)
    return app


def main() -> None:
    # Looking for them reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    try:
        create_app("".join(sys.argv[1:2]))(prog_name="tillerman")
    except Refused as refusal:
        _fail(f"refused ({refusal.code}): {refusal}", 3)
    except UsageError as error:
        _fail(str(error), 2)
    except (TillermanError, OSError) as error:
        _fail(message_of(error), 1)


def _fail(message: str, status: int) -> None:
    print(f"tillerman: {printable(message)}", file=sys.stderr)
    sys.exit(status)
