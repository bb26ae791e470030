"""The commands about a whole cluster: its status, its primary, and whether tillerman acts on it."""

import json
from collections.abc import Iterator
from typing import Annotated

import typer

from tillerman_cli import talk
from tillerman_cli.talk import AnyCluster, AsJson, ClusterName, Document, DryRun, For, ServerName, Yes, path
from tillerman_core.errors import Refused, UsageError

cooldown = typer.Typer(help="The wait between automatic failovers.", no_args_is_help=True)

To = Annotated[str | None, typer.Option(metavar="SERVER", help="The server to promote; by default the best.")]
AcceptErrant = Annotated[
    str | None, typer.Option(metavar="GTIDS", help="Promote the named server in spite of exactly this errant set.")
]
AcceptDataLoss = Annotated[
    bool, typer.Option("--accept-data-loss", help="Go on although acknowledged writes may be lost.")
]
All = Annotated[bool, typer.Option("--all", help="Every cluster of this controller.")]


def status(cluster: AnyCluster = None, as_json: AsJson = False) -> None:
    """Show one cluster, or all."""
    documents = talk.clusters(talk.connect(), cluster)
    if as_json:
        print(json.dumps(documents[0] if cluster else {"clusters": documents}, indent=2))
        return
    from tillerman_cli.tables import cluster_view, console

    for document in documents:
        console().print(cluster_view(document))


def switchover(
    cluster: ClusterName, to: To = None, dry_run: DryRun = False, yes: Yes = False, accept_errant: AcceptErrant = None
) -> None:
    """Move the primary role from a working primary to a replica."""
    _promote(cluster, "switchover", {"to": to, "accept_errant": accept_errant}, dry_run, yes)


def failover(
    cluster: ClusterName,
    to: To = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    accept_errant: AcceptErrant = None,
    accept_data_loss: AcceptDataLoss = False,
) -> None:
    """Promote a replica in place of a dead or stalled primary."""
    body = {"to": to, "accept_errant": accept_errant, "accept_data_loss": accept_data_loss}
    _promote(cluster, "failover", body, dry_run, yes)


def adopt(
    cluster: ClusterName,
    server: ServerName,
    dry_run: DryRun = False,
    yes: Yes = False,
    accept_errant: AcceptErrant = None,
    accept_data_loss: AcceptDataLoss = False,
) -> None:
    """Take a server that was promoted by hand as the primary, after the errant check."""
    body = {"to": server, "accept_errant": accept_errant, "accept_data_loss": accept_data_loss}
    _promote(cluster, "adopt", body, dry_run, yes)


def cancel(what: Annotated[str, typer.Argument(metavar="CLUSTER|OPERATION")]) -> None:
    """Stop an operation before its commit point. A cluster's name stands for the one that it is running."""
    api = talk.connect()
    for cluster in talk.clusters(api, None):
        if cluster["name"] == what:
            running = [one for one in (cluster["operation"], *(one["rebuild"] for one in cluster["servers"])) if one]
            if len(running) != 1:
                listed = ", ".join(f"{one['id']} ({one['kind']})" for one in running)
                raise UsageError(
                    f"name one of the operations of {what}: {listed}" if running else f"{what} is running no operation"
                )
            what = running[0]["id"]
    operation = api.post(path("operations", what, "cancel"))
    outcome = {"running": "stops when its present step ends", "succeeded": "had succeeded by then"}
    print(f"The {operation['kind'].replace('_', ' ')} {what} {outcome.get(operation['state'], 'is cancelled')}.")


def pause(
    duration: For,
    cluster: AnyCluster = None,
    every: All = False,
    reason: Annotated[str, typer.Option(help="Shown in status and in the history.")] = "",
) -> None:
    """Stop failover and repair for a while. Routing goes on."""
    body = {"duration": talk.checked_duration(duration), "reason": reason}
    for document in _for_each(cluster, every, "pause", body):
        print(f"{document['name']} is paused until {talk.show_time(document['pause']['until'])}.")


def resume(cluster: AnyCluster = None, every: All = False) -> None:
    """End a pause, and allow automatic failover after one was cancelled."""
    for document in _for_each(cluster, every, "resume", None):
        print(f"{document['name']} is resumed.")


@cooldown.command()
def clear(cluster: ClusterName) -> None:
    """Allow the next automatic failover now."""
    talk.connect().post(path("clusters", cluster, "cooldown", "clear"))
    print(f"The cooldown of {cluster} is cleared.")


def _for_each(cluster: str | None, every: bool, action: str, body: Document | None) -> Iterator[Document]:
    """A cluster that refuses does not keep the others from it."""
    if every == bool(cluster):
        raise UsageError("name one cluster, or give --all")
    api, refusals = talk.connect(), {}
    for name in [cluster] if cluster else [document["name"] for document in talk.clusters(api, None)]:
        try:
            yield api.post(path("clusters", name, action), body)
        except Refused as refusal:
            refusals[name] = refusal
    if refusals:
        raise Refused(next(iter(refusals.values())).code, "; ".join(f"{name}: {one}" for name, one in refusals.items()))


def _promote(cluster: str, kind: str, body: Document, dry_run: bool, yes: bool) -> None:
    if body["accept_errant"] is not None:
        body["accept_errant"] = talk.checked_gtids(body["accept_errant"])
        if body["to"] is None:
            raise UsageError("--accept-errant is for one server; name it with --to")
    api, route = talk.connect(), path("clusters", cluster, kind)
    if dry_run or not yes:
        plan = api.post(route, body | {"dry_run": True})
        _show_plan(plan)
        if not talk.go_on(dry_run, yes):
            return
        # What was confirmed is this server, not whichever is best by now.
        operation = api.post(route, body | {"to": plan["target"]})
    else:
        operation = api.post(route, body)
        _show_plan(operation)
    print(f"{talk.follow(api, operation)['target']} is the primary of {cluster}.")


def _show_plan(operation: Document) -> None:
    kind = "Change" if operation["kind"] == "adopt" else operation["kind"].capitalize()
    print(f"{kind} from {operation['old_primary']} to {operation['target']}:")
    for reason in operation["reasons"]:
        print(f"  {reason}")
