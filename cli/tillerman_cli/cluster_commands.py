"""The commands about a whole cluster: its primary, and whether tillerman acts on it."""

from typing import Annotated

import typer

from tillerman_cli import quiet, talk
from tillerman_cli.every_cluster import All, for_each
from tillerman_cli.output import Document, say, with_json
from tillerman_cli.talk import AnyCluster, ClusterName, DryRun, For, Reason, ServerName, Yes, path
from tillerman_core.errors import UsageError

cooldown = typer.Typer(help="The wait between automatic failovers.", no_args_is_help=True)

To = Annotated[
    str | None,
    typer.Option(
        metavar="SERVER", help="The server to promote; by default the best.", autocompletion=talk.complete_server
    ),
]
AcceptErrant = Annotated[
    str | None, typer.Option(metavar="GTIDS", help="Promote the named server in spite of exactly this errant set.")
]
AcceptDataLoss = Annotated[
    bool, typer.Option("--accept-data-loss", help="Go on although acknowledged writes may be lost.")
]
StrandFeeds = Annotated[
    bool, typer.Option("--strand-feeds", help="Go on although an outside channel stays on the old primary.")
]


@with_json
def switchover(
    cluster: ClusterName,
    to: To = None,
    reason: Reason = "",
    dry_run: DryRun = False,
    yes: Yes = False,
    accept_errant: AcceptErrant = None,
    cut_clients: Annotated[
        bool, typer.Option("--cut-clients", help="Disconnect clients that outlast drain_timeout, and go on.")
    ] = False,
    strand_feeds: StrandFeeds = False,
    wait_until_quiet: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="For up to this long, wait for what is in the way. No write is held."),
    ] = None,
) -> Document:
    """Move the primary role from a working primary to a replica."""
    body = {"to": to, "accept_errant": accept_errant, "cut_clients": cut_clients, "reason": reason}
    patience = 0.0 if wait_until_quiet is None else talk.checked_duration(wait_until_quiet, "--wait-until-quiet")
    return _promote(cluster, "switchover", body | {"strand_feeds": strand_feeds}, dry_run, yes, patience)


@with_json
def failover(
    cluster: ClusterName,
    to: To = None,
    reason: Reason = "",
    dry_run: DryRun = False,
    yes: Yes = False,
    accept_errant: AcceptErrant = None,
    accept_data_loss: AcceptDataLoss = False,
    strand_feeds: StrandFeeds = False,
) -> Document:
    """Promote a replica in place of a dead or stalled primary."""
    body = {"to": to, "accept_errant": accept_errant, "accept_data_loss": accept_data_loss, "reason": reason}
    return _promote(cluster, "failover", body | {"strand_feeds": strand_feeds}, dry_run, yes)


@with_json
def adopt(
    cluster: ClusterName,
    server: ServerName,
    reason: Reason = "",
    dry_run: DryRun = False,
    yes: Yes = False,
    accept_errant: AcceptErrant = None,
    accept_data_loss: AcceptDataLoss = False,
) -> Document:
    """Take a server that was promoted by hand as the primary, after the errant check."""
    body = {"to": server, "accept_errant": accept_errant, "accept_data_loss": accept_data_loss, "reason": reason}
    return _promote(cluster, "adopt", body, dry_run, yes)


@with_json
def cancel(
    what: Annotated[str, typer.Argument(metavar="CLUSTER|OPERATION", autocompletion=talk.complete_cluster)],
    dry_run: DryRun = False,
    yes: Yes = False,
) -> Document:
    """Stop an operation before its commit point. A cluster's name stands for the one that it is running."""
    api = talk.connect()
    for cluster in talk.clusters(api, None):
        if cluster["name"] == what:
            running = [
                job for job in (cluster["operation"], *(server["rebuild"] for server in cluster["servers"])) if job
            ]
            if len(running) != 1:
                listed = ", ".join(f"{job['id']} ({job['kind']})" for job in running)
                raise UsageError(
                    f"name one of the operations of {what}: {listed}" if running else f"{what} is running no operation"
                )
            what = running[0]["id"]
    plan = api.post(route := path("operations", what, "cancel"), {"dry_run": True})
    kind = plan["kind"].replace("_", " ")
    effects = {
        "failover": " There is then no writer, and no automatic failover.",
        "rebuild": " A copy is left half done.",
        "rewind": " From its step undo on, the server then needs a rebuild.",
    }
    say(f"Cancel the {kind} of {plan['cluster']}, which is at {plan['steps'][-1]['name']}.{effects.get(kind, '')}")
    if not talk.go_on_with_what_can_be_undone(dry_run, yes):
        return plan
    operation = api.post(route)
    outcome = {"running": "stops when its present step ends", "succeeded": "had succeeded by then"}
    say(f"The {kind} {what} {outcome.get(operation['state'], 'is cancelled')}.")
    return operation


@with_json
def pause(
    duration: For,
    cluster: AnyCluster = None,
    every: All = False,
    reason: Reason = "",
    dry_run: DryRun = False,
    yes: Yes = False,
) -> Document:
    """Stop failover and repair for a while. Routing goes on."""
    api, body = talk.connect(), {"duration": talk.checked_duration(duration), "reason": reason}
    return for_each(
        cluster,
        every,
        lambda name, dry: api.post(path("clusters", name, "pause"), body | {"dry_run": dry}),
        lambda after: f"{after['name']} is paused until {talk.show_time(after['pause']['until'])}.",
        dry_run,
        yes,
    )


@with_json
def resume(cluster: AnyCluster = None, every: All = False, dry_run: DryRun = False, yes: Yes = False) -> Document:
    """End a pause, and allow automatic failover after one was cancelled."""
    api = talk.connect()
    return for_each(
        cluster,
        every,
        lambda name, dry: api.post(path("clusters", name, "resume"), {"dry_run": dry}),
        lambda after: f"{after['name']} is resumed.",
        dry_run,
        yes,
    )


@cooldown.command()
@with_json
def clear(cluster: ClusterName, dry_run: DryRun = False, yes: Yes = False) -> Document:
    """Allow the next automatic failover now."""
    api, route = talk.connect(), path("clusters", cluster, "cooldown", "clear")
    if not (done := talk.control(lambda dry: api.post(route, {"dry_run": dry}), dry_run, yes))["dry_run"]:
        say(f"The cooldown of {cluster} is cleared.")
    return done


def _promote(cluster: str, kind: str, body: Document, dry_run: bool, yes: bool, patience: float = 0.0) -> Document:
    if body["accept_errant"] is not None:
        body["accept_errant"] = str(talk.read_gtids(body["accept_errant"]))
        if body["to"] is None:
            raise UsageError("--accept-errant is for one server; name it with --to")
    api, route = talk.connect(), path("clusters", cluster, kind)
    if patience and not dry_run:
        say(f"The primary of {cluster} moves to {body['to'] or 'the best replica'} as soon as nothing is in the way.")
        talk.go_on(dry_run, yes)
        _show_plan(operation := quiet.start_when_quiet(api, route, body, patience))
    elif dry_run or not yes:
        from tillerman_cli import tables

        say(*["A dry run does not wait."] * bool(patience))
        plan = api.post(route, body | {"dry_run": True})
        tables.console().print(tables.servers_tree(before := api.get(path("clusters", cluster))), "")
        _show_plan(plan)
        say(_consequence(plan, before["topology"]))
        if not talk.go_on(dry_run, yes):
            return plan
        # What was confirmed is this change of primary, not whichever is best by now.
        operation = api.post(route, body | {"to": plan["target"], "expected_epoch": plan["epoch"]})
    else:
        operation = api.post(route, body)
        _show_plan(operation)
    operation = talk.follow(api, operation)
    say(f"{operation['target']} is the primary of {cluster}.")
    return operation


def _show_plan(operation: Document) -> None:
    kind = "Change" if operation["kind"] == "adopt" else operation["kind"].capitalize()
    say(
        f"{kind} from {operation['old_primary']} to {operation['target']}:",
        *(f"  {reason}" for reason in operation["reasons"]),
    )


def _consequence(plan: Document, topology: str) -> str:
    old = plan["old_primary"]
    if topology == "galera":
        return f"Only the proxies change: writes go to {plan['target']}, and {old} serves reads when it is synced."
    if plan["kind"] == "switchover":
        return f"Writes pause for a moment, and {old} becomes a replica."
    risk = " Writes that only it has are lost to the cluster." * plan["request"]["accept_data_loss"]
    return f"{old} does not resume as the primary: it is fenced, and rejoins only if it is clean.{risk}"
