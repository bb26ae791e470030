"""`tillerman errant`."""

from typing import Annotated

import typer

from tillerman_cli import talk
from tillerman_cli.output import Document, say, with_json
from tillerman_cli.talk import AnyCluster, ClusterName, DryRun, Yes, path
from tillerman_core.errors import Refused, UsageError

errant = typer.Typer(help="Transactions that did not come through the primary.", no_args_is_help=True)

AnyServer = Annotated[str | None, typer.Argument(metavar="[SERVER]", autocompletion=talk.complete_server)]


def _errant_servers(cluster: Document, server: str | None) -> list[str]:
    return [server] if server else [member["name"] for member in cluster["servers"] if member["errant"]]


@errant.command()
@with_json
def show(cluster: AnyCluster = None, server: AnyServer = None) -> Document:
    """List errant transactions from the binlogs: their time, tables and statements."""
    api = talk.connect()
    clusters = talk.clusters(api, cluster)
    found = [
        api.get(path("clusters", one["name"], "servers", name, "errant")) | {"cluster": one["name"]}
        for one in clusters
        for name in _errant_servers(one, server)
    ]
    from tillerman_cli.tables import console, errant_view

    for document in found:
        console().print(errant_view(document))
    unchecked = [one for one in clusters if one["topology"] not in ("replication", "replica_set")]
    for shown in unchecked:
        print(f"{shown['name']} is not checked for errant transactions: its topology is {shown['topology']}.")
    if not found and len(unchecked) < len(clusters):
        print(f"No {'other ' * bool(unchecked)}server has errant transactions.")
    return {"servers": found}


@errant.command()
@with_json
def repair(
    cluster: ClusterName,
    server: AnyServer = None,
    gtids: Annotated[
        str | None, typer.Option(metavar="GTIDS", help="The exact set, if it may have changed data.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> Document:
    """Clear errant transactions that changed no data, or an exact set. No row is changed."""
    if gtids is not None and server is None:
        raise UsageError("--gtids is for one server; name it")
    body = {"gtids": None if gtids is None else str(talk.read_gtids(gtids))}
    api, plans, refusals = talk.connect(), {}, []
    routes = {
        name: path("clusters", cluster, "servers", name, "errant", "repair")
        for name in _errant_servers(api.get(path("clusters", cluster)), server)
    }
    for name, route in routes.items():
        try:
            plan = api.post(route, body | {"dry_run": True})
        except Refused as refusal:
            refusals.append(refusal)
            continue
        plans[name] = plan
        caveat = plan["reasons"][0] if gtids is None else "this does not make its data equal to the primary's"
        say(f"Clear {plan['request']['accept_errant']} on {name}: {caveat}.")
    if plans and talk.go_on(dry_run, yes):
        for name, plan in plans.items():
            plans[name] = talk.follow(api, api.post(routes[name], {"gtids": plan["request"]["accept_errant"]}))
            print(f"{name} has no errant transactions.")
    if refusals:
        raise Refused(refusals[0].code, " ".join(map(str, refusals)))
    if not routes:
        print("No server has errant transactions.")
    return {"operations": list(plans.values())}


@errant.command()
@with_json
def ack(
    arguments: Annotated[list[str], typer.Argument(metavar="[CLUSTER] SET")], dry_run: DryRun = False, yes: Yes = False
) -> Document:
    """Silence the alert for an errant set that is meant. It still bars promotion."""
    from tillerman_core.gtid import GtidSet

    *named, text = arguments
    gtids, api = talk.read_gtids(text), talk.connect()

    def is_on(cluster: Document) -> bool:
        found = [GtidSet.parse(server["errant"]) for server in cluster["servers"]]
        return any(part.flavor == gtids.flavor and gtids <= part for part in found)

    names = named or [cluster["name"] for cluster in talk.clusters(api, None) if is_on(cluster)]
    if len(names) != 1:
        raise UsageError("no one cluster has that errant set; run `tillerman errant ack CLUSTER SET`")
    route = path("clusters", names[0], "errant", "ack")
    if not (done := talk.control(lambda dry: api.post(route, {"gtids": str(gtids), "dry_run": dry}), dry_run, yes))[
        "dry_run"
    ]:
        print(f"{gtids} is acknowledged in {names[0]}.")
    return done
