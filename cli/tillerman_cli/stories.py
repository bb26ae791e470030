"""The past, and a forecast, as a person reads them."""

from datetime import datetime
from textwrap import shorten

from rich.table import Table
from rich.text import Text

from tillerman_cli.output import Document, printable, say
from tillerman_cli.tables import COLOURS, cell, console, table
from tillerman_cli.talk import seconds_of, show_time

_STATES = {"succeeded": "green", "running": "yellow", "failed": "red", "rolled_back": "red"}
_BAR = 24


def show_event(event: Document) -> None:
    severity = (f"{event['severity']:<7}", COLOURS[event["severity"]])
    operation = (f"  [{event['operation']}]" if event["operation"] else "", "dim")
    line = Text.assemble(
        show_time(event["time"]), "  ", severity, f"  {event['cluster']}  ", printable(event["message"]), operation
    )
    console().print(line, soft_wrap=True)


def mention_older(page: Document, what: str) -> None:
    if page["next"]:
        console().print(f"For older {what}, add --before {page['next']}.", style="dim")
    elif not page[what]:
        say(f"There are no {what}.")


def _show_page(page: Document, what: str, listed: Table) -> None:
    if page[what]:
        console().print(listed)
    mention_older(page, what)


def _lasted(incident: Document) -> str:
    if not incident["ended_at"]:
        return "open"
    lasted = datetime.fromisoformat(incident["ended_at"]) - datetime.fromisoformat(incident["began_at"])
    return str(lasted).partition(".")[0]


def show_incidents(page: Document) -> None:
    listed = table("id", "began", "lasted", "cluster", "what")
    for incident in reversed(page["incidents"]):
        what = Text.assemble(
            (incident["kind"].replace("_", " "), COLOURS[incident["severity"]]),
            ": ",
            cell(shorten(incident["summary"], 120)),
        )
        listed.add_row(
            str(incident["id"]), show_time(incident["began_at"]), _lasted(incident), incident["cluster"], what
        )
    _show_page(page, "incidents", listed)


def _what(operation: Document) -> str:
    if operation["kind"] in ("rebuild", "rewind", "errant_repair"):
        return f"{operation['kind'].replace('_', ' ')} of {operation['target']}"
    return f"{operation['kind']} from {operation['old_primary']} to {operation['target']}"


def _outcome(operation: Document) -> Text:
    took = "" if (seconds := seconds_of(operation)) is None else f" in {seconds:.2f} s"
    return Text(operation["state"].replace("_", " ") + took, _STATES[operation["state"]])


def show_operations(page: Document) -> None:
    listed = table("id", "began", "cluster", "what", "by", "outcome")
    for operation in reversed(page["operations"]):
        listed.add_row(
            operation["id"],
            show_time(operation["started_at"]),
            operation["cluster"],
            _what(operation),
            operation["request"]["by"],
            _outcome(operation),
        )
    _show_page(page, "operations", listed)


def show_calls(page: Document) -> None:
    listed = table("time", "token", "user", "from", "request", "answer")
    for call in reversed(page["calls"]):
        given = " ".join(
            f"{key}={value}" for key, value in (call["body"] or {}).items() if value not in (None, False, "")
        )
        answer = Text(call["code"] or call["operation"] or "done", "red" if call["code"] else "")
        request = cell(f"{call['method']} {call['path']} {given}")
        listed.add_row(show_time(call["time"]), call["by"], cell(call["user"]), cell(call["address"]), request, answer)
    _show_page(page, "calls", listed)


def show_operation(operation: Document) -> None:
    request, out = operation["request"], console()
    out.print(Text.assemble((f"{operation['cluster']}: {_what(operation)}", "bold"), ", ", _outcome(operation)))
    asked = "It was automatic" if request["by"] == "tillerman" else f"{request['by']} asked for it"
    reason = f": {request['reason']}" if request["reason"] else ""
    say(f"It began at {show_time(operation['started_at'])}. {asked}{reason}.")
    accepted = [f"the errant set {request['accept_errant']}"] * bool(request["accept_errant"])
    accepted += ["a loss of data"] * request["accept_data_loss"]
    say(
        *(f"{request['by']} accepted {risk}." for risk in accepted),
        "",
        "Why:",
        *(f"  {reason}" for reason in operation["reasons"]),
        "",
    )
    steps, longest = table("step", "took", "", "detail"), max(seconds_of(taken) or 0 for taken in operation["steps"])
    for step in operation["steps"]:
        took = seconds_of(step)
        bar = Text("█" * round(_BAR * took / longest), "cyan") if took and longest else ""
        steps.add_row(step["name"], "running" if took is None else f"{took * 1000:.0f} ms", bar, cell(step["detail"]))
    out.print(steps, "")
    if operation["error"]:
        say(f"It stopped ({operation['code']}): {operation['error']}.")
    if operation["lossless"] is not None:
        say("No acknowledged write was lost." if operation["lossless"] else "Acknowledged writes may have been lost.")


def show_incident(incident: Document) -> None:
    what = f"{incident['kind'].replace('_', ' ')} ({_lasted(incident)})"
    console().print(f"Incident {incident['id']} of {incident['cluster']}: {what}", style="bold")
    for message in filter(None, (incident["opening"] or incident["summary"], incident["closing"])):
        say(message, "")
    for event in incident["events"]:
        show_event(event)
    for operation in incident["operations"]:
        say("")
        show_operation(operation)


def show_forecast(forecast: Document) -> None:
    supposing = f"If {forecast['primary'] or 'the primary'} died now, "
    outcome = (f"{forecast['candidate']} would be promoted.", "bold green")
    if forecast["topology"] == "group_replication":
        outcome = ("you would be paged, and the group would elect another if it kept a majority.", "bold")
    elif not forecast["candidate"]:
        outcome = ("nothing would be promoted, and you would be paged.", "bold red")
    console().print(Text.assemble(supposing, outcome))
    say(*(f"  {reason}" for reason in forecast["reasons"]))
    if forecast["candidate"]:
        loss = "No acknowledged write would be lost." if forecast["lossless"] else "Acknowledged writes could be lost."
        of_replicas = (
            f"{loss} A replica that has received more by then goes first.",
            f"A killed server is replaced at once, and a silent one after {forecast['failure_timeout']:g} s.",
        )
        say(*((loss,) if forecast["topology"] == "galera" else of_replicas))
    elif forecast["commands"]:
        say("The page would advise:", *(f"    {command}" for command in forecast["commands"]))
