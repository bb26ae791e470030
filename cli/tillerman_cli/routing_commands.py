"""The commands about where clients go: the lag limits, and the floating IP."""

from collections.abc import Callable
from typing import Annotated, Literal

import typer

from tillerman_cli import talk
from tillerman_cli.output import Document, with_json
from tillerman_cli.talk import ClusterName, DryRun, Reason, Yes, path
from tillerman_core.errors import UsageError

limits = typer.Typer(help="The lag limits of a cluster's readers.", no_args_is_help=True)
vip = typer.Typer(help="The floating IP, and the proxy hosts that may hold it.", no_args_is_help=True)

Group = Annotated[str, typer.Option(metavar="NAME", help="The reader group.")]
Lag = Annotated[str | None, typer.Option(metavar="DURATION")]
HostName = Annotated[str, typer.Argument(metavar="HOST", autocompletion=talk.complete_host)]


@limits.command("set")
@with_json
def set_limits(
    cluster: ClusterName,
    group: Group = "default",
    max_lag: Lag = None,
    hard_max_lag: Lag = None,
    min_readers: int | None = None,
    read_from_primary: Literal["fallback", "never"] | None = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> Document:
    """Change limits on every proxy host. They outlast a restart, until `limits reset`."""
    body = {"max_lag": max_lag, "hard_max_lag": hard_max_lag}
    given = body | {"min_readers": min_readers, "read_from_primary": read_from_primary}
    if all(value is None for value in given.values()):
        raise UsageError("give --max-lag, --hard-max-lag, --min-readers or --read-from-primary")
    api, route = talk.connect(), path("clusters", cluster, "limits")
    return _change_limits(lambda dry: api.patch(route, given | {"group": group, "dry_run": dry}), dry_run, yes)


@limits.command()
@with_json
def reset(cluster: ClusterName, group: Group = "default", dry_run: DryRun = False, yes: Yes = False) -> Document:
    """Go back to the limits of the settings file."""
    api, route = talk.connect(), path("clusters", cluster, "limits")
    return _change_limits(lambda dry: api.delete(route, {"group": group, "dry_run": dry}), dry_run, yes)


def _change_limits(call: Callable[[bool], Document], dry_run: bool, yes: bool) -> Document:
    if not (done := talk.control(call, dry_run, yes))["dry_run"]:
        print("Those limits are in force.")
    return done


@vip.command()
@with_json
def move(
    to: Annotated[
        str | None,
        typer.Option(metavar="HOST", help="By default another that is fit.", autocompletion=talk.complete_host),
    ] = None,
    address: Annotated[str | None, typer.Option(metavar="IP", help="Which, if there are several.")] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> Document:
    """Move the address to another proxy host. That disconnects its clients."""
    api = talk.connect()
    plan = api.post(path("vip", "move"), {"to": to, "address": address, "dry_run": True})
    if plan["new_holder"] is None:
        print(f"{to} holds {plan['address']} already.")
    elif _agreed(plan, dry_run, yes):
        _show_holder(plan := api.post(path("vip", "move"), {"to": plan["new_holder"], "address": plan["address"]}))
    return plan


@vip.command()
@with_json
def drain(host: HostName, reason: Reason = "", dry_run: DryRun = False, yes: Yes = False) -> Document:
    """Keep the address off a proxy host while another is fit, and fail the host's HTTP check."""
    api, route = talk.connect(), path("agents", host, "drain")
    outcome = f"{host} is drained until `tillerman vip undrain {host}`."
    return _carry_out(lambda dry: api.post(route, {"reason": reason, "dry_run": dry}), outcome, dry_run, yes)


@vip.command()
@with_json
def undrain(host: HostName, dry_run: DryRun = False, yes: Yes = False) -> Document:
    """End a drain. The address returns only to its preferred holder."""
    api, route = talk.connect(), path("agents", host, "drain")
    return _carry_out(
        lambda dry: api.delete(route, {"dry_run": dry}), f"{host} may hold the address again.", dry_run, yes
    )


def _carry_out(call: Callable[[bool], Document], outcome: str, dry_run: bool, yes: bool) -> Document:
    if not _agreed(plan := call(True), dry_run, yes):
        return plan
    if (done := call(False))["new_holder"]:
        _show_holder(done)
    print(outcome)
    return done


def _agreed(plan: Document, dry_run: bool, yes: bool) -> bool:
    if plan["new_holder"] is None:
        print("The address stays where it is, and no connection is cut.")
        return talk.go_on_with_what_can_be_undone(dry_run, yes)
    route = f"{plan['address']} from {plan['old_holder']} to {plan['new_holder']}"
    print(f"Moving {route} cuts {plan['connections']} connection(s).", flush=True)
    return talk.go_on(dry_run, yes)


def _show_holder(done: Document) -> None:
    print(f"{done['address']} goes to {done['new_holder']}.")
