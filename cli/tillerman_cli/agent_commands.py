"""`tillerman agent` and `tillerman keepalived`: the commands that run on a proxy host."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tillerman_cli import talk
from tillerman_cli.output import Document, say, with_json
from tillerman_cli.talk import AnyCluster, ClusterName, DryRun, Reason, ServerName, Yes
from tillerman_core.errors import UsageError

if TYPE_CHECKING:
    from tillerman_agent.local import Host
    from tillerman_core.settings.agent import AgentSettings

agent = typer.Typer(invoke_without_command=True)
keepalived = typer.Typer(help="The floating IP's set-up.", no_args_is_help=True)

DEFAULT_CONFIG = Path("/etc/tillerman/agent.toml")
Config = Annotated[
    Path, typer.Option(metavar="FILE", envvar="TILLERMAN_AGENT_CONFIG", help="The agent's settings file.")
]
LogFormat = Annotated[Literal["text", "json"], typer.Option(envvar="TILLERMAN_LOG_FORMAT")]


def _settings(config: Path) -> "AgentSettings":
    from tillerman_core.settings.agent import AgentSettings
    from tillerman_core.settings.load import load_settings

    return load_settings(config, AgentSettings)


def local_host(config: Path) -> "Host":
    from tillerman_agent.local import Host
    from tillerman_core.settings.agent import LocalSettings
    from tillerman_core.settings.load import load_settings

    return Host(load_settings(config, LocalSettings))


def _agreed(plan: str, dry_run: bool, yes: bool) -> bool:
    say(plan)
    return talk.go_on_with_what_can_be_undone(dry_run, yes)


def _confirm(host: "Host", outcome: str) -> None:
    print(
        outcome if host.has_been_applied() else "It is stored, but the agent has not taken it up: it will when it runs."
    )


@agent.callback()
def run(
    context: typer.Context,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Run the agent with this settings file.")] = None,
    log_format: LogFormat = "text",
) -> None:
    """Run the agent of a proxy host, or give it an order on that host."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"config": config}} if config else None
        return
    if config is None:
        raise UsageError("give --config FILE to run the agent, or see `tillerman agent --help`")
    from tillerman_agent.daemon import Agent
    from tillerman_core.settings.load import without_plain_http
    from tillerman_service.daemon import run_daemon
    from tillerman_service.notifier import checked

    run_daemon(lambda: without_plain_http(checked(_settings(config), config), config), Agent, log_format)


@agent.command()
@with_json
def status(config: Config = DEFAULT_CONFIG) -> Document:
    """Show the routes that this host has kept, and any pause, pin or drain."""
    say(*(host := local_host(config)).describe())
    return host.document()


@agent.command()
@with_json
def pause(
    cluster: AnyCluster = None,
    reason: Reason = "",
    config: Config = DEFAULT_CONFIG,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> Document:
    """Leave this host's proxy alone until `resume`."""
    host = local_host(config)
    clusters = host.clusters(cluster)
    if _agreed("This host's proxy then follows neither lag nor a failover.", dry_run, yes):
        host.pause(clusters, reason)
        _confirm(host, f"The agent leaves the routing of {', '.join(clusters)} alone until `tillerman agent resume`.")
    return host.document()


@agent.command()
@with_json
def resume(
    cluster: AnyCluster = None, config: Config = DEFAULT_CONFIG, dry_run: DryRun = False, yes: Yes = False
) -> Document:
    """End a pause."""
    host = local_host(config)
    clusters, pauses = host.clusters(cluster), host.pauses()
    paused = [name for name in clusters if name in pauses]
    if not paused:
        print(f"The agent is not paused for {', '.join(clusters)}.")
    elif _agreed("The agent then puts back whatever was edited in the proxy meanwhile.", dry_run, yes):
        host.resume(paused)
        _confirm(host, f"The agent routes {', '.join(paused)} again.")
    return host.document()


@agent.command()
@with_json
def pin_writer(
    cluster: ClusterName,
    server: ServerName,
    reason: Reason = "",
    config: Config = DEFAULT_CONFIG,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> Document:
    """Send this host's writes to one server, whatever the controller says."""
    host = local_host(config)
    host.check_can_pin(cluster, server)
    say(f"Nothing checks that {server} has every write. No server is changed.")
    if talk.go_on(dry_run, yes):
        host.pin(cluster, server, reason)
        _confirm(
            host, f"This host sends the writes of {cluster} to {server}. They succeed only if {server} is writable."
        )
        print(f"Do the same on the other proxy hosts. To end it, run `tillerman agent unpin-writer {cluster}`.")
    return host.document()


@agent.command()
@with_json
def unpin_writer(
    cluster: ClusterName, config: Config = DEFAULT_CONFIG, dry_run: DryRun = False, yes: Yes = False
) -> Document:
    """Follow the newest route again."""
    host = local_host(config)
    if _agreed("This host's writes then go where its newest route says.", dry_run, yes):
        host.unpin(cluster)
        _confirm(host, f"This host follows the newest route of {cluster} again.")
    return host.document()


@agent.command()
@with_json
def take_over(
    cluster: AnyCluster = None, config: Config = DEFAULT_CONFIG, dry_run: DryRun = False, yes: Yes = False
) -> Document:
    """Take the hostgroups over from ProxySQL's monitor and ProxySQL Cluster's sync, and add the rules for pools."""
    from tillerman_agent.handover import Handover

    host, handover = local_host(config), Handover(_settings(config))
    clusters = host.clusters(cluster)
    for name in clusters:
        handover.check_agent_will_route(name)
    if not _agreed("ProxySQL then neither moves nor syncs these servers, and gets our query rules.", dry_run, yes):
        return host.document()
    # A person's own pause stays, and this one ends whatever happens.
    pauses = host.pauses()
    ours = [name for name in clusters if name not in pauses or pauses[name].command]
    with host.paused_for(ours, "take-over"):
        for name in clusters:
            print_all(handover.take_over(name))
    host.resume(ours)
    still = "" if ours == clusters else ", once `tillerman agent resume` has ended its pause"
    _confirm(host, f"The agent routes {', '.join(clusters)}{still}. `tillerman agent hand-back` undoes this.")
    return host.document()


@agent.command()
@with_json
def hand_back(
    cluster: AnyCluster = None, config: Config = DEFAULT_CONFIG, dry_run: DryRun = False, yes: Yes = False
) -> Document:
    """Undo `take-over`, and pause the agent."""
    from tillerman_agent.handover import Handover

    host, handover = local_host(config), Handover(_settings(config))
    clusters = host.clusters(cluster)
    for name in clusters:
        handover.check_was_taken_over(name)
        host.check_is_not_pinned(name)
    if _agreed("ProxySQL then routes these servers as it did before, and the agent is paused.", dry_run, yes):
        with host.paused_for(clusters, "hand-back"):
            for name in clusters:
                print_all(handover.hand_back(name))
        print(f"The agent stays paused for {', '.join(clusters)}.")
    return host.document()


def print_all(lines: AsyncIterator[str]) -> None:
    import asyncio

    async def show() -> None:
        async for line in lines:
            print(line)

    asyncio.run(show())


@keepalived.command()
@with_json
def render(
    config: Config = DEFAULT_CONFIG,
    into: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("/etc/keepalived"),
) -> Document:
    """Write keepalived's include file, and the check that it runs. No other file is changed."""
    from tillerman_keepalived.render import INCLUDE_NAME, clashes, write

    settings = _settings(config)
    write(settings, into.absolute())
    assert settings.keepalived is not None
    for clash in (found := list(clashes(settings.keepalived, into))):
        print(f"{clash}. If that instance is on the same interface, remove it before the reload.")
    print(f"Add `include {into.absolute() / INCLUDE_NAME}` to keepalived.conf, and reload keepalived.")
    return {"include": str(into.absolute() / INCLUDE_NAME), "clashes": found}
