"""`tillerman init`, `lossless` and `release`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tillerman_cli import administrator, agent_commands, talk
from tillerman_cli.administrator import AdminUser, EitherConfig, OptionFiles, Skip
from tillerman_cli.output import Document, with_json
from tillerman_cli.talk import AnyCluster, ClusterName, DryRun, ProxyName, Yes
from tillerman_core.errors import UsageError

if TYPE_CHECKING:
    from tillerman_core.settings.agent import AgentSettings
    from tillerman_core.settings.controller import ClusterSettings
    from tillerman_core.settings.tls import ServerTlsSettings
    from tillerman_core.settings.values import Address
    from tillerman_deploy.admin import Administrator
    from tillerman_deploy.steps import Step

_ADMIN_PORTS = {"proxysql": 6032, "maxscale": 8989, "haproxy": 1}
_RELOAD_WITHIN = 600.0


def _address(text: str, port: int, what: str) -> "Address":
    from tillerman_core.settings.values import Address, parse_address, parse_host

    try:
        return Address(parse_host(text), port)
    except ValueError:
        try:
            return parse_address(text)
        except ValueError:
            raise UsageError(f"{what} must be HOST or HOST:PORT") from None


def _name(text: str, what: str) -> str:
    from pydantic import TypeAdapter, ValidationError

    from tillerman_core.settings.values import Name

    try:
        return TypeAdapter(Name).validate_python(text)
    except ValidationError:
        raise UsageError(f"{what} must be at most 63 letters, digits, '_', '.' or '-'") from None


def _tls(options: str, **files: Path | None) -> "ServerTlsSettings | None":
    from pydantic import ValidationError

    from tillerman_core.settings.tls import ServerTlsSettings

    if not any(files.values()):
        return None
    if not all(files.values()):
        raise UsageError(f"give {options} together")
    try:
        return ServerTlsSettings.model_validate(files)
    except ValidationError as error:
        raise UsageError(f"{options}: the command {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None


@with_json
def init(
    cluster: ClusterName,
    server: Annotated[str, typer.Option(metavar="HOST[:PORT]", help="Any server of the cluster.")],
    proxy: Annotated[
        list[str], typer.Option(metavar="[NAME=]HOST[:PORT]", help="Each proxy host, with its admin port.")
    ],
    into: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for what is written.")],
    admin_user: AdminUser = None,
    proxy_user: Annotated[str, typer.Option(help="The proxies' admin account. Its password is asked for.")] = "",
    keepalived: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A copy of one host's keepalived.conf.")
    ] = None,
    vip: Annotated[str | None, typer.Option(help="Which floating IP, if that file has several.")] = None,
    proxy_kind: ProxyName = "proxysql",
    writer: Annotated[str | None, typer.Option(help="The writer's hostgroup, service or backend.")] = None,
    reader: Annotated[str | None, typer.Option(help="The readers'.")] = None,
    monitor: Annotated[str | None, typer.Option(help="MaxScale's monitor.")] = None,
    probe_user: Annotated[str | None, typer.Option(help="One of ProxySQL's users, for the agent's probe.")] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="The controller; by default this host.")
    ] = None,
    account_host: Annotated[str, typer.Option(help="From where the new accounts may log in.")] = "%",
    timing: Annotated[Literal["steady", "fast"], typer.Option()] = "steady",
    portable: Annotated[bool, typer.Option("--portable", help="Keep each daemon's state beside its settings.")] = False,
    ca: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own authority, for --certificate.")] = None,
    certificate: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own, for the controller.")] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="The key of --certificate.")] = None,
    server_ca: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Verify the servers against this, from the first login on.")
    ] = None,
) -> Document:
    """Find a running cluster, and write the settings, tokens and SQL for it. It changes no server and no proxy."""
    import asyncio

    from tillerman_deploy.init import discovery, output
    from tillerman_deploy.steps import printable

    hosts = {}
    for number, (name, _, host) in enumerate((pair.rpartition("=") for pair in proxy), start=1):
        hosts[_name(name or f"proxy{number}", "a proxy host's name")] = _address(
            host, _ADMIN_PORTS[proxy_kind], "--proxy"
        )
    if len(set(hosts.values())) < len(proxy):
        raise UsageError("each --proxy needs its own name and host")
    if not proxy_user and proxy_kind != "haproxy":
        raise UsageError("give --proxy-user; ProxySQL lets `admin` in only from its own host, so choose another")
    request = discovery.Request(
        _name(cluster, "CLUSTER"),
        _address(server, 3306, "--server"),
        hosts,
        proxy_kind=proxy_kind,
        proxy_user=proxy_user,
        probe_user=probe_user,
        writer=writer,
        reader=reader,
        monitor=monitor,
        keepalived=keepalived,
        vip=vip,
        listen=_address(listen, discovery.API_PORT, "--listen") if listen else None,
        account_host=account_host,
        timing=timing,
        portable=portable,
        api_tls=_tls("--ca, --certificate and --key", ca=ca, certificate=certificate, key=key),
    )
    output.check_folder(into)
    admin = replace(administrator.administrator(admin_user), tls=_tls("--server-ca", ca=server_ca))
    found = asyncio.run(discovery.discover(request, admin, administrator.ask_password))
    kept = output.write(into, request, found)
    print(*map(printable, found.describe()), sep="\n")
    print(f"The durability is {kept.durability}, and the mode is observe. Nothing was changed.")
    print(f"\n{into} has a folder for each host, to copy into its /etc/tillerman. Next:")
    print(f"  1. Read {into / 'accounts.sql'}, and run it on {found.primary}.")
    print("  2. Copy each folder to its host, and start its service, as docs/adopt.md says.")
    print(f"  3. tillerman doctor --config {shlex.quote(str(into / output.CONTROLLER / 'controller.toml'))}")
    servers = {name: str(member.address) for name, member in found.members.items()}
    return {
        "folder": str(into),
        "primary": found.primary,
        "servers": servers,
        "durability": kept.durability,
        "notes": found.notes,
    }


@with_json
def lossless(
    cluster: ClusterName,
    config: EitherConfig = None,
    admin_user: AdminUser = None,
    options: OptionFiles = None,
    skip: Skip = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> Document:
    """Give each server its own replication account, turn lossless durability on, and show what a commit costs."""
    import asyncio

    from tillerman_core.settings.controller import ControllerSettings
    from tillerman_core.settings.load import load_settings, read_text
    from tillerman_deploy import lossless, steps
    from tillerman_deploy.doctor.servers import ServerDoctor

    path = config or administrator.USUAL_FILES[0]
    clusters = administrator.chosen_clusters(load_settings(path, ControllerSettings), cluster)
    files, admin = administrator.read_option_files(options, clusters), administrator.administrator(admin_user)
    estate = asyncio.run(ServerDoctor(path, cluster, clusters[cluster], admin, files).look())
    lossless.check(estate, skip or ())
    change, users = lossless.Change(path, admin.of(estate.settings), estate), lossless.own_users(estate)
    if lossless.is_in_the_file(estate.settings):
        users = {name: estate.settings.replication_account(name) for name in users}
        print(f"{path} says so already. If the controller has not read it yet, reload it.", flush=True)
    else:
        print("Each commit will wait for a replica. If none answers, writes stop for degrade_after.")
        print("The servers have been checked. For the proxies, run `tillerman doctor` on each host.\n")
        print(steps.describe([change.step()]), f"and then in {path}:", sep="\n")
        print(*(f"    {line}" for line in lossless.describe_edit(read_text(path), change.new_text())), sep="\n")
        if not talk.go_on(dry_run, yes):
            return {"cluster": cluster, "lossless": False, "commit_seconds": None}
        asyncio.run(change.prepare())
        move = shlex.join(["mv", str(change.proposal), str(path)])
        print("\nThe accounts are there. The file is yours to change, so run this in another terminal:")
        print(f"    {move} && systemctl reload tillerman-controller\nWaiting for the controller.", flush=True)
    otherwise = f"the controller has not turned it on; see `tillerman status {cluster}`, and then run this again"
    now = asyncio.run(change.wait(otherwise, lambda now: lossless.is_in_force(now, users), _RELOAD_WITHIN))
    cost = None if dry_run else asyncio.run(change.commit_time(now))
    print(f"{cluster} is lossless.", change.describe_cost(cost) if cost else "")
    return {"cluster": cluster, "lossless": True, "commit_seconds": cost}


@with_json
def release(
    cluster: AnyCluster = None,
    config: EitherConfig = None,
    admin_user: AdminUser = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> Document:
    """Undo tillerman's changes: on this proxy host with an agent's file, on the servers with the controller's."""
    from tillerman_core.settings.agent import AgentSettings
    from tillerman_core.settings.load import load_either
    from tillerman_deploy import steps

    path = administrator.config_path(config)
    settings = load_either(path)
    if isinstance(settings, AgentSettings):
        left = _release_host(path, settings, cluster, dry_run, yes)
    else:
        chosen, admin = administrator.chosen_clusters(settings, cluster), administrator.administrator(admin_user)
        left = [
            step
            for name, chosen_settings in chosen.items()
            for step in _release_servers(path, name, chosen_settings, admin.of(chosen_settings), dry_run, yes)
        ]
    print(f"\nThis is left to you:\n{steps.describe(left) or 'nothing'}")
    return {"dry_run": dry_run, "left_to_you": [step.document() for step in left]}


def _release_servers(
    path: Path, name: str, settings: "ClusterSettings", admin: "Administrator", dry_run: bool, yes: bool
) -> list["Step"]:
    import asyncio

    from tillerman_core.settings.load import credentials_of, read_text
    from tillerman_deploy import record, release, steps
    from tillerman_deploy.init.servers import Member, check_replication_login

    if (kept := record.load(record.path_of(path, name))) is None:
        message = f"there is no {record.path_of(path, name)}, which `tillerman init` writes"
        raise UsageError(f"{message}; the manual lists every change, to undo by hand")
    estate = asyncio.run(admin.survey(name, settings))
    release.check(estate, kept, is_for_real=not dry_run)
    password = read_text(credentials_of(path) / record.shared_password_of(name)).rstrip("\r\n")
    primary = Member(settings.servers[estate.primary or ""].address, estate.servers[estate.primary or ""])
    if doubt := asyncio.run(check_replication_login(admin, primary, kept.replication_user, password)):
        print(doubt)
    plan = release.plan(estate, kept, password)
    runnable = [step for step in plan if step.can_be_run]
    print(steps.describe(runnable) or f"The servers of {name} are as they were found.")
    if runnable and talk.go_on(dry_run, yes):
        # The accounts go last, and only once the replicas are seen to do without them.
        asyncio.run(admin.run(settings, runnable[:-1]))
        asyncio.run(admin.until_receiving(estate))
        asyncio.run(admin.run(settings, runnable[-1:]))
        print(f"{name} is released, and {estate.primary} stays its primary.")
    return [step for step in plan if not step.can_be_run]


def _release_host(path: Path, settings: "AgentSettings", cluster: str | None, dry_run: bool, yes: bool) -> list["Step"]:
    from tillerman_agent.handover import Handover
    from tillerman_deploy import release

    host = agent_commands.local_host(path)
    clusters = host.clusters(cluster)
    handover = Handover(settings) if settings.proxysql else None
    routed = [name for name in clusters if handover and name in handover.originals().clusters]
    is_last = len(clusters) == len(settings.clusters)
    fixed = handover.originals().fixed if handover and is_last else {}
    for name in clusters:
        host.check_is_not_pinned(name)
    plan = [
        f"WARNING: {name} is still in {mode} mode, and this host will follow no promotion. Set follow mode first."
        for name, mode in host.modes().items()
        if name in clusters and mode in ("manual", "auto")
    ]
    plan += [f"The agent is paused for {', '.join(clusters)}."]
    plan += [f"The hostgroups of {name} get their old rows back, with today's writer." for name in routed]
    print(*plan, *(f"{name} goes back to {value!r}." for name, value in fixed.items()), sep="\n")
    if talk.go_on(dry_run, yes):
        with host.paused_for(clusters, "hand-back"):
            if handover:
                for lines in [*map(handover.hand_back, routed), *([handover.undo_fixes()] if fixed else [])]:
                    agent_commands.print_all(lines)
    return release.left_on_a_host(settings, is_last)
