"""What the commands that are clients of the REST API share: arguments, asking, and following."""

import sys
import time
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tillerman_cli.output import Document, Failed, say
from tillerman_core.errors import TillermanError, UsageError

if TYPE_CHECKING:
    from tillerman_cli.api import Api
    from tillerman_core.gtid import GtidSet

_RESTART_PATIENCE = 30.0


def _names(pick: Callable[[Document], Iterable[str]], incomplete: str, cluster: str | None = None) -> list[str]:
    """For the shell's completion, which must neither wait nor complain."""
    from tillerman_cli.api import Api

    try:
        return sorted(
            {
                name
                for document in clusters(Api(timeout=1), cluster)
                for name in pick(document)
                if name.startswith(incomplete)
            }
        )
    except TillermanError:
        return []


def complete_cluster(incomplete: str) -> list[str]:
    return _names(lambda document: [document["name"]], incomplete)


def complete_server(context: typer.Context, incomplete: str) -> list[str]:
    cluster = context.params.get("cluster") or next(iter(context.args), None)
    return _names(lambda document: [server["name"] for server in document["servers"]], incomplete, cluster)


def complete_host(incomplete: str) -> list[str]:
    return _names(lambda document: [agent["name"] for agent in document["agents"]], incomplete)


ProxyName = Literal["proxysql", "maxscale", "haproxy"]
ClusterName = Annotated[str, typer.Argument(metavar="CLUSTER", autocompletion=complete_cluster)]
AnyCluster = Annotated[str | None, typer.Argument(metavar="[CLUSTER]", autocompletion=complete_cluster)]
ServerName = Annotated[str, typer.Argument(metavar="SERVER", autocompletion=complete_server)]
Reason = Annotated[str, typer.Option(help="Why; it is shown to whoever finds this.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and show the plan, and change nothing.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask. Safety checks still apply.")]
For = Annotated[str, typer.Option("--for", metavar="DURATION", help="When it runs out, such as 30m or 2h.")]


def connect() -> "Api":
    from tillerman_cli.api import Api

    return Api()


def path(*parts: str) -> str:
    from urllib.parse import quote

    if odd := [part for part in parts if not part.strip(".") or "/" in part]:
        raise UsageError(f"{odd[0]!r} is no name; `tillerman status` shows the names")
    return "/v1/" + "/".join(quote(part, safe="", errors="replace") for part in parts)


def clusters(api: "Api", name: str | None) -> list[Document]:
    return [api.get(path("clusters", name))] if name else list(api.get(path("clusters"))["clusters"])


def read_gtids(argument: str) -> "GtidSet":
    """The set that a person gave, or for `-` the one on standard input."""
    from tillerman_core.gtid import MAX_TEXT_LENGTH, GtidSet

    if argument == "-":
        argument = sys.stdin.buffer.read(MAX_TEXT_LENGTH + 1).decode(errors="replace")
        if len(argument) > MAX_TEXT_LENGTH or not argument:
            raise UsageError(f"standard input must have a GTID set, of at most {MAX_TEXT_LENGTH:,} characters")
    return GtidSet.parse_pasted(argument)


def checked_duration(text: str, option: str = "--for") -> float:
    from tillerman_core.settings.values import parse_duration

    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise UsageError(f"{option} {error}") from None
    if not seconds:
        raise UsageError(f"{option} must be longer than 0s")
    return seconds


def show_time(text: str) -> str:
    return f"{datetime.fromisoformat(text):%Y-%m-%d %H:%M:%S} UTC"


def show_limits(group: Document) -> str:
    lags = f"max_lag {group['max_lag']:g} s, hard_max_lag {group['hard_max_lag']:g} s"
    return f"{lags}, min_readers {group['min_readers']}, read_from_primary {group['read_from_primary']}"


def seconds_of(entry: Document) -> float | None:
    """How long a step or an operation took."""
    if not entry["finished_at"]:
        return None
    return (datetime.fromisoformat(entry["finished_at"]) - datetime.fromisoformat(entry["started_at"])).total_seconds()


def _through_a_restart(api: "Api", route: str) -> Document:
    from tillerman_cli.api import NoAnswer

    deadline = time.monotonic() + _RESTART_PATIENCE
    while True:
        try:
            return api.get(route)
        except NoAnswer:
            if time.monotonic() > deadline:
                raise
        say("       ...  the controller does not answer")
        time.sleep(1)


def wait_for_cluster(api: "Api", cluster: str, waits_for: Callable[[Document], str | None]) -> Document:
    """Poll until `waits_for` has nothing more to say, and show what it says meanwhile."""
    said_at = time.monotonic()
    while waiting := waits_for(document := _through_a_restart(api, path("clusters", cluster))):
        if time.monotonic() - said_at > 2:
            say(f"       ...  {waiting}")
            said_at = time.monotonic()
        time.sleep(0.1)
    return document


def go_on(dry_run: bool, yes: bool) -> bool:
    if dry_run:
        print("A dry run: nothing was changed.")
        return False
    if not yes and not sys.stdin.isatty():
        raise UsageError("there is no terminal to ask on, so nothing was changed; add --yes")
    return yes or typer.confirm("Go on?", abort=True)


def go_on_with_what_can_be_undone(dry_run: bool, yes: bool) -> bool:
    """A person is asked. A script need not say --yes."""
    return go_on(dry_run, yes or not sys.stdin.isatty())


def control(call: Callable[[bool], Document], dry_run: bool, yes: bool) -> Document:
    """Show the controller's plan for a change that can be undone, ask, and make it. `call` takes `dry_run`."""
    plan = call(True)
    say(*(f"{line}." for line in plan["plan"]))
    return call(False) if go_on_with_what_can_be_undone(dry_run, yes) else plan


def follow(api: "Api", operation: Document) -> Document:
    """Print each step as it ends, and the progress of one that takes long."""
    shown, progress_at = 0, time.monotonic()
    while True:
        for step in operation["steps"][shown:]:
            if (took := seconds_of(step)) is not None:
                say(f"{took * 1000:7.0f} ms  {step['name']}  {step['detail']}".rstrip())
                shown, progress_at = shown + 1, time.monotonic()
            elif time.monotonic() - progress_at > 2:
                say(f"       ...  {step['name']}  {step['detail']}")
                progress_at = time.monotonic()
        if operation["state"] == "succeeded":
            return operation
        if operation["state"] != "running":
            ending = "was rolled back" if operation["state"] == "rolled_back" else "failed"
            raise Failed(f"operation {operation['id']} {ending} ({operation['code']}): {operation['error']}", operation)
        try:
            time.sleep(0.1)
            operation = _through_a_restart(api, path("operations", operation["id"]))
        except KeyboardInterrupt:
            raise Failed(
                f"the operation goes on; to stop it, run `tillerman cancel {operation['id']}`", operation
            ) from None
