"""`tillerman errant`."""

import json
from typing import Annotated

import typer

from tillerman_cli import talk
from tillerman_cli.talk import AnyCluster, AsJson, ClusterName, Document, DryRun, Yes, path
from tillerman_core.errors import Refused, UsageError

errant = typer.Typer(help="Transactions that did not come through the primary.", no_args_is_help=True)

AnyServer = Annotated[str | None, typer.Argument(metavar="[SERVER]")]


def _errant_servers(cluster: Document, server: str | None) -> list[str]:
    return [server] if server else [one["name"] for one in cluster["servers"] if one["errant"]]


@errant.command()
def show(cluster: AnyCluster = None, server: AnyServer = None, as_json: AsJson = False) -> None:
    """List errant transactions from the binlogs: their time, tables and statements."""
    api = talk.connect()
    found = [
        api.get(path("clusters", one["name"], "servers", name, "errant")) | {"cluster": one["name"]}
        for one in talk.clusters(api, cluster)
        for name in _errant_servers(one, server)
    ]
    if as_json:
        print(json.dumps({"servers": found}, indent=2))
        return
    from tillerman_cli.tables import console, errant_view

    for document in found:
        console().print(errant_view(document))
    if not found:
        print("No server has errant transactions.")


@errant.command()
def repair(
    cluster: ClusterName,
    server: AnyServer = None,
    gtids: Annotated[
        str | None, typer.Option(metavar="GTIDS", help="The exact set, if it may have changed data.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Clear errant transactions that changed no data, or an exact set. No row is changed."""
    if gtids is not None and server is None:
        raise UsageError("--gtids is for one server; name it")
    body = {"gtids": None if gtids is None else talk.checked_gtids(gtids)}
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
        plans[name] = plan["request"]["accept_errant"]
        caveat = plan["reasons"][0] if gtids is None else "this does not make its data equal to the primary's"
        print(f"Clear {plans[name]} on {name}: {caveat}.")
    if plans and talk.go_on(dry_run, yes):
        for name, confirmed in plans.items():
            talk.follow(api, api.post(routes[name], {"gtids": confirmed}))
            print(f"{name} has no errant transactions.")
    if refusals:
        raise Refused(refusals[0].code, " ".join(map(str, refusals)))
    if not routes:
        print("No server has errant transactions.")


@errant.command()
def ack(arguments: Annotated[list[str], typer.Argument(metavar="[CLUSTER] SET")]) -> None:
    """Silence the alert for an errant set that is meant. It still bars promotion."""
    from tillerman_core.gtid import GtidSet

    *named, text = arguments
    gtids, api = GtidSet.parse(text), talk.connect()

    def is_on(cluster: Document) -> bool:
        found = [GtidSet.parse(one["errant"]) for one in cluster["servers"]]
        return any(one.flavor == gtids.flavor and gtids <= one for one in found)

    names = named or [cluster["name"] for cluster in talk.clusters(api, None) if is_on(cluster)]
    if len(names) != 1:
        raise UsageError("no one cluster has that errant set; run `tillerman errant ack CLUSTER SET`")
    api.post(path("clusters", names[0], "errant", "ack"), {"gtids": str(gtids)})
    print(f"{gtids} raises no more alerts in {names[0]}. A server that has it is still not promoted.")
