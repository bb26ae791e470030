"""The commands that only look: at the present, at the past, and at what would happen."""

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from tillerman_cli import talk
from tillerman_cli.output import AsJson, Document, print_json, reporting_errors, say, with_json
from tillerman_cli.talk import AnyCluster, path
from tillerman_core.errors import UsageError

if TYPE_CHECKING:
    from tillerman_cli.api import Api

Limit = Annotated[int, typer.Option(min=1, max=1000, help="How many of the newest.")]
Before = Annotated[int | None, typer.Option(min=1, metavar="ID", help="Go on from an earlier page.")]


def status(
    cluster: AnyCluster = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date, until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show one cluster, or all with the worst first."""
    route = path("clusters", cluster) if cluster else path("clusters")
    with reporting_errors(as_json):
        document = talk.connect().get(route)
    if watch:
        from tillerman_cli.watch import keep_showing

        keep_showing(route, document, as_json)
    elif as_json:
        print_json(document)
    else:
        from tillerman_cli import tables

        tables.console().print(tables.clusters_view(document))


def history(
    cluster: AnyCluster = None,
    limit: Limit = 30,
    before: Before = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing events, until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """List what has happened, the newest last."""
    from tillerman_cli import stories

    if follow and before:
        raise UsageError("--follow goes on from the newest event; leave --before out")

    def show(event: Document) -> None:
        print(json.dumps(event), flush=True) if as_json else stories.show_event(event)

    with reporting_errors(as_json):
        api = talk.connect()
        page = _page(api, "events", cluster, limit, before)
    if as_json and not follow:
        print_json(page)
        return
    if not as_json:
        stories.mention_older(page, "events")
    for event in reversed(page["events"]):
        show(event)
    if follow:
        _follow(api, cluster, page["events"][0]["id"] if page["events"] else 0, show)


def _follow(api: "Api", cluster: str | None, after: int, show: Callable[[Document], None]) -> None:
    from tillerman_cli.api import NoAnswer

    has_complained = False
    while True:
        try:
            for event in api.stream(path("events", "stream"), {"cluster": cluster, "after": after}):
                after, has_complained = event["id"], False
                show(event)
        except NoAnswer:
            if not has_complained:
                typer.echo("The controller does not answer. Once it does, no event is missed.", err=True)
            has_complained = True
        time.sleep(1)


def _page(api: "Api", what: str, cluster: str | None, limit: int, before: int | None) -> Document:
    page = api.get(path(what), {"cluster": cluster, "limit": limit, "before": before})
    if cluster and not any(page.values()):
        # A misspelt name must not pass for a quiet cluster.
        talk.clusters(api, cluster)
    return page


@with_json
def incidents(cluster: AnyCluster = None, limit: Limit = 20, before: Before = None) -> Document:
    """List the incidents. `explain --incident` tells one."""
    from tillerman_cli import stories

    stories.show_incidents(page := _page(talk.connect(), "incidents", cluster, limit, before))
    return page


@with_json
def operations(cluster: AnyCluster = None, limit: Limit = 20, before: Before = None) -> Document:
    """List the failovers, switchovers, repairs and rebuilds. `explain` tells one."""
    from tillerman_cli import stories

    stories.show_operations(page := _page(talk.connect(), "operations", cluster, limit, before))
    return page


@with_json
def audit(cluster: AnyCluster = None, limit: Limit = 20, before: Before = None) -> Document:
    """List who asked for which change, and what they were answered."""
    from tillerman_cli import stories

    stories.show_calls(page := _page(talk.connect(), "audit", cluster, limit, before))
    return page


@with_json
def explain(
    what: Annotated[
        str | None, typer.Argument(metavar="[CLUSTER|OPERATION]", autocompletion=talk.complete_cluster)
    ] = None,
    incident: Annotated[int | None, typer.Option(min=1, metavar="ID", help="Tell an incident instead.")] = None,
) -> Document:
    """Say what would happen if a cluster's primary died now, or why an operation did what it did."""
    from tillerman_cli import stories

    api = talk.connect()
    if incident and what:
        raise UsageError("give either a cluster or an operation, or --incident")
    if incident:
        stories.show_incident(told := api.get(path("incidents", str(incident))))
        return told
    names = [cluster["name"] for cluster in talk.clusters(api, None)]
    if what is None and len(names) > 1:
        raise UsageError(f"name an operation, or one of the clusters: {', '.join(names)}")
    if what is None or what in names:
        stories.show_forecast(forecast := api.get(path("clusters", what or names[0], "forecast")))
        return forecast
    try:
        stories.show_operation(operation := api.get(path("operations", what)))
    except UsageError:
        advice = (
            f"for an incident, give --incident {what}" if what.isdigit() else f"the clusters are {', '.join(names)}"
        )
        raise UsageError(f"{what!r} is no operation; {advice}") from None
    return operation


def _complete_entry(incomplete: str) -> list[str]:
    from tillerman_service.runbook import entries

    return [name for name in entries() if name.startswith(incomplete)]


@with_json
def runbook(
    alert: Annotated[str | None, typer.Argument(metavar="[ALERT]", autocompletion=_complete_entry)] = None,
) -> Document:
    """Show the runbook's entry for an alert. It needs no controller."""
    import difflib

    from tillerman_service.runbook import entries

    known = entries()
    if alert is None:
        say(*known)
        return {"entries": known}
    if (name := alert.replace(" ", "_")) not in known:
        guess = "".join(f"did you mean {match}? " for match in difflib.get_close_matches(name, known, 1))
        raise UsageError(f"the runbook has no entry {alert!r}; {guess}`tillerman runbook` lists them")
    say(name, "", known[name])
    return {"entries": {name: known[name]}}
