"""The commands that are clients of the REST API."""

import json
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tillerman_core.errors import TillermanError, UsageError

if TYPE_CHECKING:
    from tillerman_cli.api import Api, Document

errant = typer.Typer(help="Transactions that did not come through the primary.", no_args_is_help=True)

ClusterName = Annotated[str, typer.Argument(metavar="CLUSTER")]
To = Annotated[str | None, typer.Option(metavar="SERVER", help="The server to promote; by default the best.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and show the plan, and change nothing.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask. Safety checks still apply.")]
AcceptErrant = Annotated[
    str | None, typer.Option(metavar="GTIDS", help="Promote the --to server in spite of exactly this errant set.")
]


def status(
    cluster: Annotated[str | None, typer.Argument(metavar="[CLUSTER]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the API's document.")] = False,
) -> None:
    """Show one cluster, or all."""
    from tillerman_cli.api import Api, path

    document = Api().get(path("clusters", cluster) if cluster else path("clusters"))
    if as_json:
        print(json.dumps(document, indent=2))
        return
    from tillerman_cli.tables import cluster_view, console

    for one in [document] if cluster else document["clusters"]:
        console().print(cluster_view(one))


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
    accept_data_loss: Annotated[
        bool, typer.Option("--accept-data-loss", help="Go on although acknowledged writes may be lost.")
    ] = False,
) -> None:
    """Promote a replica in place of a dead primary."""
    body = {"to": to, "accept_errant": accept_errant, "accept_data_loss": accept_data_loss}
    _promote(cluster, "failover", body, dry_run, yes)


@errant.command()
def repair(
    cluster: ClusterName,
    server: Annotated[str, typer.Argument(metavar="SERVER")],
    gtids: Annotated[str, typer.Option(metavar="GTIDS", help="The server's exact errant set.")],
    dry_run: DryRun = False,
    yes: Yes = False,
) -> None:
    """Clear a replica's errant transactions. Rows that they changed stay changed."""
    from tillerman_cli.api import Api, path

    gtids = _checked(gtids)
    api, route = Api(), path("clusters", cluster, "servers", server, "errant", "repair")
    api.post(route, {"gtids": gtids, "dry_run": True})
    print(f"Clear {gtids} on {server}. This does not make its data equal to the primary's.")
    if _go_on(dry_run, yes):
        _follow(api, api.post(route, {"gtids": gtids}))
        print(f"{server} has no errant transactions.")


def _checked(gtids: str) -> str:
    from tillerman_core.gtid import GtidSet

    return str(GtidSet.parse(gtids))


def _promote(cluster: str, kind: str, body: dict[str, Any], dry_run: bool, yes: bool) -> None:
    from tillerman_cli.api import Api, path

    if body["accept_errant"] is not None:
        body["accept_errant"] = _checked(body["accept_errant"])
        if body["to"] is None:
            raise UsageError("--accept-errant is for one server; name it with --to")
    api, route = Api(), path("clusters", cluster, kind)
    if dry_run or not yes:
        plan = api.post(route, body | {"dry_run": True})
        _show_plan(plan)
        if not _go_on(dry_run, yes):
            return
        # What was confirmed is this server, not whichever is best by now.
        operation = api.post(route, body | {"to": plan["target"]})
    else:
        operation = api.post(route, body)
        _show_plan(operation)
    print(f"{_follow(api, operation)['target']} is the primary of {cluster}.")


def _show_plan(operation: "Document") -> None:
    print(f"{operation['kind'].capitalize()} from {operation['old_primary']} to {operation['target']}:")
    for reason in operation["reasons"]:
        print(f"  {reason}")


def _go_on(dry_run: bool, yes: bool) -> bool:
    if dry_run:
        print("A dry run: nothing was changed.")
        return False
    if not yes and not sys.stdin.isatty():
        raise UsageError("there is no terminal to ask on, so nothing was changed; add --yes")
    return yes or typer.confirm("Go on?", abort=True)


def _follow(api: "Api", operation: "Document") -> "Document":
    """Print each step as it ends, and the progress of one that takes long."""
    from datetime import datetime

    from tillerman_cli.api import path

    shown, progress_at = 0, time.monotonic()
    while True:
        for step in operation["steps"][shown:]:
            if step["finished_at"]:
                took = datetime.fromisoformat(step["finished_at"]) - datetime.fromisoformat(step["started_at"])
                print(f"{took.total_seconds() * 1000:7.0f} ms  {step['name']}  {step['detail']}".rstrip(), flush=True)
                shown, progress_at = shown + 1, time.monotonic()
            elif time.monotonic() - progress_at > 2:
                print(f"       ...  {step['name']}  {step['detail']}", flush=True)
                progress_at = time.monotonic()
        if operation["state"] == "succeeded":
            return operation
        if operation["state"] != "running":
            ending = "was rolled back" if operation["state"] == "rolled_back" else "failed"
            raise TillermanError(f"operation {operation['id']} {ending} ({operation['code']}): {operation['error']}")
        time.sleep(0.1)
        operation = api.get(path("operations", operation["id"]))
