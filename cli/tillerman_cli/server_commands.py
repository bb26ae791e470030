"""The commands about one server: maintenance, rebuild, and joining or leaving a cluster."""

from typing import TYPE_CHECKING, Annotated

import typer

from tillerman_cli import talk
from tillerman_cli.talk import ClusterName, Document, DryRun, For, ServerName, Yes, path
from tillerman_core.errors import TillermanError, UsageError

if TYPE_CHECKING:
    from tillerman_cli.api import Api

maintenance = typer.Typer(help="Take a replica out of service for a while.", no_args_is_help=True)
servers = typer.Typer(help="Add a server to a cluster, or remove one.", no_args_is_help=True)

Unprotected = Annotated[
    bool, typer.Option("--accept-data-loss", help="Go on although the cluster is unprotected without this server.")
]
UntilInService = Annotated[bool, typer.Option("--wait", help="Return once it has caught up and is in service.")]


def _entry(cluster: Document, server: str) -> Document | None:
    return next((one for one in cluster["servers"] if one["name"] == server), None)


def _wait_until_in_service(api: "Api", cluster: str, server: str) -> None:
    def waits_for(document: Document) -> str | None:
        entry = _entry(document, server)
        if entry is None or entry["role"] == "quarantined" or entry["needs_rebuild"]:
            raise TillermanError(f"{server} cannot return by itself; see `tillerman status {cluster}`")
        if entry["maintenance"] is None:
            return None
        return (
            f"{server} is {entry['lag_seconds'] or 0:.1f} s behind"
            if entry["reachable"]
            else f"{server} is unreachable"
        )

    talk.wait_for_cluster(api, cluster, waits_for)
    print(f"{server} is in service.")


@maintenance.command()
def start(
    cluster: ClusterName,
    server: ServerName,
    duration: For,
    reason: Annotated[str, typer.Option(help="Shown in status and in the history.")],
    wait: Annotated[bool, typer.Option("--wait", help="Return once it is safe to stop the server.")] = False,
    accept_data_loss: Unprotected = False,
) -> None:
    """Drain a replica's reads, take it out of the ackers and the candidates, and suspend its repair."""
    body = {"duration": talk.checked_duration(duration), "reason": reason, "accept_data_loss": accept_data_loss}
    api = talk.connect()
    entry = _entry(api.post(path("clusters", cluster, "servers", server, "maintenance"), body), server)
    assert entry is not None
    print(f"{server} is in maintenance until {talk.show_time(entry['maintenance']['until'])}.")

    def waits_for(document: Document) -> str | None:
        entry = _entry(document, server)
        if entry is None or entry["maintenance"] is None or entry["maintenance"]["phase"] != "away":
            raise TillermanError(f"the maintenance of {server} ended before it was drained")
        return None if entry["drained"] else f"{server} is still {'an acker' if entry['acker'] else 'a reader'}"

    if wait:
        talk.wait_for_cluster(api, cluster, waits_for)
        print(f"{server} serves no reads and is no acker.")


@maintenance.command()
def end(cluster: ClusterName, server: ServerName, wait: UntilInService = False) -> None:
    """Let a replica return, once it has caught up."""
    api = talk.connect()
    api.delete(path("clusters", cluster, "servers", server, "maintenance"))
    print(f"{server} returns once it has caught up.")
    if wait:
        _wait_until_in_service(api, cluster, server)


def rebuild(
    cluster: ClusterName,
    server: ServerName,
    dry_run: DryRun = False,
    yes: Yes = False,
    accept_data_loss: Annotated[
        bool,
        typer.Option("--accept-data-loss", help="Go on if it is the last acker, or its transactions cannot be saved."),
    ] = False,
) -> None:
    """Replace all of a server's data with a copy of the primary's."""
    api, route = talk.connect(), path("clusters", cluster, "servers", server, "rebuild")
    body = {"accept_data_loss": accept_data_loss}
    print(f"Rebuild {server}: {'; '.join(api.post(route, body | {'dry_run': True})['reasons'])}.")
    if talk.go_on(dry_run, yes):
        talk.follow(api, api.post(route, body))
        print(f"{server} is rebuilt, and returns once it has caught up.")


@servers.command()
def add(
    cluster: ClusterName,
    server: ServerName,
    host: Annotated[str, typer.Option(help="Where the controller, the agents and the proxies reach it.")],
    port: int = 3306,
    replication_host: Annotated[str | None, typer.Option(help="Where other servers reach it.")] = None,
    replication_user: Annotated[str | None, typer.Option(help="Its own account, with the cluster's password.")] = None,
    priority: Annotated[str, typer.Option(help="0 to 1000, or never.")] = "100",
    spare: Annotated[bool, typer.Option("--spare", help="It serves no reads.")] = False,
    erase: Annotated[bool, typer.Option("--rebuild", help="Replace its data, whatever it holds.")] = False,
    wait: UntilInService = False,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Add a read-only server. It catches up from the binlogs if it can, and is rebuilt if not."""
    if priority != "never" and not (priority.isascii() and priority.isdigit() and len(priority) < 5):
        raise UsageError("--priority must be 0 to 1000, or never")
    body = {
        "name": server,
        "host": host,
        "port": port,
        "replication_host": replication_host,
        "replication_user": replication_user,
        "priority": priority if priority == "never" else int(priority),
        "spare": spare,
        "rebuild": erase,
    }
    api, route = talk.connect(), path("clusters", cluster, "servers")
    reason = api.post(route, body | {"dry_run": True})["rebuild_reason"]
    how = f"All its data is replaced with the primary's, since {reason}" if reason else "It catches up from the binlogs"
    print(f"Add {server} to {cluster}. {how}.")
    if not talk.go_on(dry_run, yes):
        return
    if operation := api.post(route, body)["rebuild"]:
        talk.follow(api, operation)
    print(f"{server} is added, and serves once it has caught up.")
    if wait:
        _wait_until_in_service(api, cluster, server)


@servers.command()
def remove(cluster: ClusterName, server: ServerName, yes: Yes = False, accept_data_loss: Unprotected = False) -> None:
    """Drain a replica, stop its receiver, and forget it. Its data is left as it is."""
    api = talk.connect()
    print(f"Remove {server} from {cluster}.")
    talk.go_on(dry_run=False, yes=yes)
    api.delete(path("clusters", cluster, "servers", server) + ("?accept_data_loss=true" if accept_data_loss else ""))
    talk.wait_for_cluster(
        api, cluster, lambda now: f"{server} is leaving the readers and the ackers" if _entry(now, server) else None
    )
    print(f"{server} is removed.")
