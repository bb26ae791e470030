"""The commands about one server: maintenance, rebuild, and joining or leaving a cluster."""

from typing import TYPE_CHECKING, Annotated

import typer

from tillerman_cli import talk
from tillerman_cli.output import Document, say, with_json
from tillerman_cli.talk import ClusterName, DryRun, For, ServerName, Yes, path
from tillerman_core.errors import TillermanError, UsageError

if TYPE_CHECKING:
    from tillerman_cli.api import Api

maintenance = typer.Typer(help="Take a replica out of service for a while.", no_args_is_help=True)
server = typer.Typer(help="Add a server to a cluster, or remove one.", no_args_is_help=True)

Unprotected = Annotated[
    bool, typer.Option("--accept-data-loss", help="Go on although the cluster is unprotected without this server.")
]
UntilInService = Annotated[bool, typer.Option("--wait", help="Return once it has caught up and is in service.")]

AcceptLoss = Annotated[
    bool, typer.Option("--accept-data-loss", help="Go on if it is the last acker, or its transactions cannot be saved.")
]


def _entry(cluster: Document, server: str) -> Document | None:
    return next((member for member in cluster["servers"] if member["name"] == server), None)


def _wait_until_in_service(api: "Api", cluster: str, server: str) -> Document:
    def waits_for(document: Document) -> str | None:
        entry = _entry(document, server)
        if entry is None or entry["role"] == "quarantined" or entry["needs_rebuild"]:
            raise TillermanError(f"{server} cannot return by itself; see `tillerman status {cluster}`")
        if entry["maintenance"] is None:
            # Until then no other acker could be spared.
            return f"{server} is joining the ackers" if entry["joins_the_ackers"] and entry["reachable"] else None
        if entry["applier_error"]:
            raise TillermanError(f"{server} cannot catch up, since its applier has stopped: {entry['applier_error']}")
        return (
            f"{server} is {entry['lag_seconds'] or 0:.1f} s behind"
            if entry["reachable"]
            else f"{server} is unreachable"
        )

    document = talk.wait_for_cluster(api, cluster, waits_for)
    print(f"{server} is in service.")
    return document


@maintenance.command()
@with_json
def start(
    cluster: ClusterName,
    server: ServerName,
    duration: For,
    reason: Annotated[str, typer.Option(help="Shown in status and in the history.")],
    wait: Annotated[bool, typer.Option("--wait", help="Return once it is safe to stop the server.")] = False,
    accept_data_loss: Unprotected = False,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> Document:
    """Drain a replica's reads, take it out of the ackers and the candidates, and suspend its repair."""
    if not reason.strip():
        raise UsageError("--reason is empty; say why, for whoever finds the server out of service")
    body = {"duration": talk.checked_duration(duration), "reason": reason, "accept_data_loss": accept_data_loss}
    api, route = talk.connect(), path("clusters", cluster, "servers", server, "maintenance")
    if (done := talk.control(lambda dry: api.post(route, body | {"dry_run": dry}), dry_run, yes))["dry_run"]:
        return done
    entry = _entry(done, server)
    assert entry is not None
    print(f"{server} is in maintenance until {talk.show_time(entry['maintenance']['until'])}.")

    def waits_for(document: Document) -> str | None:
        entry = _entry(document, server)
        if entry is None or entry["maintenance"] is None or entry["maintenance"]["phase"] != "away":
            raise TillermanError(f"the maintenance of {server} ended before it was drained")
        return None if entry["drained"] else f"{server} is still {'an acker' if entry['acker'] else 'a reader'}"

    if wait:
        done = talk.wait_for_cluster(api, cluster, waits_for)
        print(f"{server} serves no reads and is no acker.")
    return done


@maintenance.command()
@with_json
def end(
    cluster: ClusterName, server: ServerName, wait: UntilInService = False, dry_run: DryRun = False, yes: Yes = False
) -> Document:
    """Let a replica return, once it has caught up."""
    api, route = talk.connect(), path("clusters", cluster, "servers", server, "maintenance")
    if (done := talk.control(lambda dry: api.delete(route, {"dry_run": dry}), dry_run, yes))["dry_run"]:
        return done
    print(f"The maintenance of {server} has ended.")
    return _wait_until_in_service(api, cluster, server) if wait else done


@with_json
def rewind(
    cluster: ClusterName,
    server: ServerName,
    dry_run: DryRun = False,
    yes: Yes = False,
    accept_data_loss: AcceptLoss = False,
) -> Document:
    """Save a server's errant transactions and undo them, so that it rejoins with no copy."""
    return _work_on(cluster, server, "rewind", dry_run, yes, {"accept_data_loss": accept_data_loss})


@with_json
def rebuild(
    cluster: ClusterName,
    server: ServerName,
    dry_run: DryRun = False,
    yes: Yes = False,
    accept_data_loss: AcceptLoss = False,
    donor: Annotated[
        str | None,
        typer.Option("--from", metavar="SERVER", help="The server to copy. By default a fit replica, or the primary."),
    ] = None,
) -> Document:
    """Replace all of a server's data with a copy of another's."""
    return _work_on(cluster, server, "rebuild", dry_run, yes, {"accept_data_loss": accept_data_loss, "donor": donor})


def _work_on(cluster: str, server: str, kind: str, dry_run: bool, yes: bool, body: Document) -> Document:
    api, route = talk.connect(), path("clusters", cluster, "servers", server, kind)
    operation = api.post(route, body | {"dry_run": True})
    say(f"{kind.capitalize()} {server}: {'; '.join(operation['reasons'])}.")
    if talk.go_on(dry_run, yes):
        operation = talk.follow(api, api.post(route, body))
        print(f"{server} is {'rewound' if kind == 'rewind' else 'rebuilt'}, and returns once it has caught up.")
    return operation


@server.command()
@with_json
def add(
    cluster: ClusterName,
    server: ServerName,
    host: Annotated[str, typer.Option(help="Where the controller, the agents and the proxies reach it.")],
    port: int = 3306,
    replication_host: Annotated[str | None, typer.Option(help="Where other servers reach it.")] = None,
    replication_user: Annotated[str | None, typer.Option(help="Its own account, with the cluster's password.")] = None,
    site: Annotated[str | None, typer.Option(help="Needed where the cluster has sites.")] = None,
    priority: Annotated[str, typer.Option(help="0 to 1000, or never.")] = "100",
    spare: Annotated[bool, typer.Option("--spare", help="It serves no reads.")] = False,
    erase: Annotated[bool, typer.Option("--rebuild", help="Replace its data, whatever it holds.")] = False,
    wait: UntilInService = False,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> Document:
    """Add a read-only server. It catches up from the binlogs if it can, and is rebuilt if not."""
    if priority != "never" and not (priority.isascii() and priority.isdigit() and len(priority) < 5):
        raise UsageError("--priority must be 0 to 1000, or never")
    body = {
        "name": server,
        "host": host,
        "port": port,
        "replication_host": replication_host,
        "replication_user": replication_user,
        "site": site,
        "priority": priority if priority == "never" else int(priority),
        "spare": spare,
        "rebuild": erase,
    }
    api, route = talk.connect(), path("clusters", cluster, "servers")
    reason = (plan := api.post(route, body | {"dry_run": True}))["rebuild_reason"]
    how = f"All its data is replaced with the primary's, since {reason}" if reason else "It catches up from the binlogs"
    print(f"Add {server} to {cluster}. {how}.")
    if not talk.go_on(dry_run, yes):
        return plan
    if (done := api.post(route, body))["rebuild"]:
        done["rebuild"] = talk.follow(api, done["rebuild"])
    print(f"{server} is added, and serves once it has caught up.")
    if wait:
        _wait_until_in_service(api, cluster, server)
    return done


@server.command()
@with_json
def remove(
    cluster: ClusterName,
    server: ServerName,
    accept_data_loss: Unprotected = False,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> Document:
    """Drain a replica, stop its receiver, and forget it. Its data is left as it is."""
    api, route, query = (
        talk.connect(),
        path("clusters", cluster, "servers", server),
        {"accept_data_loss": accept_data_loss},
    )
    plan = api.delete(route, query | {"dry_run": True})
    say(*(f"{line}." for line in plan["plan"]))
    if not talk.go_on(dry_run, yes):
        return plan
    api.delete(route, query)
    done = talk.wait_for_cluster(
        api, cluster, lambda now: f"{server} is leaving the readers and the ackers" if _entry(now, server) else None
    )
    print(f"{server} is removed.")
    return done
