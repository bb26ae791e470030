"""`tillerman tls`. It needs no running controller."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tillerman_cli import administrator, talk
from tillerman_cli.output import Document, say, with_json
from tillerman_cli.talk import DryRun, Yes
from tillerman_core.errors import UsageError

if TYPE_CHECKING:
    from tillerman_deploy.tls.changes import Changes

tls = typer.Typer(help="Certificates, from a private authority of tillerman's own.", no_args_is_help=True)

Config = Annotated[
    Path, typer.Option(metavar="FILE", help="The controller's settings. The authority lies beside them.")
]


@tls.command()
@with_json
def init(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The controller's or an agent's; by default all of this host's.")
    ] = None,
    host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A further name by which the controller is reached.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> Document:
    """Turn TLS on in this host's settings, and trust the certificates that the database servers show now."""
    import asyncio

    from tillerman_core.settings.agent import AgentSettings
    from tillerman_core.settings.load import load_either
    from tillerman_deploy.tls import setup

    hosts, controller_has_tls = _hosts(host or []), False
    written: list[str] = []
    present = [] if config else [path for path in administrator.USUAL_FILES if path.exists()]
    for path in present if len(present) > 1 else [administrator.config_path(config).absolute()]:
        if isinstance(settings := load_either(path), AgentSettings):
            if dry_run and written:
                say(f"{path} comes next, and needs those files.")
                break
            written += _carry_out(asyncio.run(setup.of_agent(path, settings, controller_has_tls)), path, dry_run, yes)
        else:
            written += _carry_out(asyncio.run(setup.of_controller(path, settings, hosts)), path, dry_run, yes)
            controller_has_tls = not isinstance(now := load_either(path), AgentSettings) and now.api.tls is not None
    return {"dry_run": dry_run, "files": written}


@tls.command()
@with_json
def renew(config: Config = administrator.USUAL_FILES[0], dry_run: DryRun = False, yes: Yes = False) -> Document:
    """Replace the certificates that tillerman made. Agents and clients need no change."""
    from tillerman_core.settings.controller import ControllerSettings
    from tillerman_core.settings.load import load_either
    from tillerman_deploy.tls import renewal

    if not isinstance(settings := load_either(config.absolute()), ControllerSettings):
        raise UsageError(
            f"{config} is an agent's, and an agent has nothing to renew; run this on the controller's host"
        )
    changes = renewal.plan(config.absolute(), settings)
    return {"dry_run": dry_run, "files": _carry_out(changes, config, dry_run, yes)}


@tls.command()
@with_json
def issue(
    hosts: Annotated[
        list[str], typer.Argument(metavar="HOST...", help="Its host in the settings, and any other name.")
    ],
    config: Config = administrator.USUAL_FILES[0],
    dry_run: DryRun = False,
    yes: Yes = False,
) -> Document:
    """Make a certificate for a database server."""
    from tillerman_deploy.doctor.encryption import installing
    from tillerman_deploy.steps import describe
    from tillerman_deploy.tls import names, setup
    from tillerman_deploy.tls.authority import Authority
    from tillerman_deploy.tls.changes import Changes

    hosts, changes = _hosts(hosts), Changes()
    file = config.parent / names.issued_for(hosts[0])
    changes.put(file, setup.for_a_server(Authority.load(config.parent), hosts))
    if (written := _carry_out(changes, config.parent, dry_run, yes)) and not dry_run:
        print(describe(installing(hosts[0], file), indent="  "))
    return {"dry_run": dry_run, "files": written}


def _hosts(given: list[str]) -> list[str]:
    from tillerman_core.settings.values import parse_host

    try:
        return list(map(parse_host, given))
    except ValueError as error:
        raise UsageError(f"each host {error}") from None


def _carry_out(changes: "Changes", owned_like: Path, dry_run: bool, yes: bool) -> list[str]:
    say(*changes.notes, *(f"{'Replace' if path.exists() else 'Write'} {path}." for path in changes.files))
    if not changes.files:
        say("Nothing has to change.")
    elif talk.go_on_with_what_can_be_undone(dry_run, yes):
        changes.write(owned_like)
        say("Done." + " Next:" * bool(changes.steps), *(f"  {step}" for step in changes.steps))
    return list(map(str, changes.files))
