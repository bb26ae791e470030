"""What the commands that are clients of the REST API share: arguments, asking, and following."""

import sys
import time
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tillerman_core.errors import TillermanError, UsageError

if TYPE_CHECKING:
    from tillerman_cli.api import Api

Document = dict[str, Any]

ClusterName = Annotated[str, typer.Argument(metavar="CLUSTER")]
AnyCluster = Annotated[str | None, typer.Argument(metavar="[CLUSTER]")]
ServerName = Annotated[str, typer.Argument(metavar="SERVER")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check and show the plan, and change nothing.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask. Safety checks still apply.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the API's document.")]
For = Annotated[str, typer.Option("--for", metavar="DURATION", help="When it runs out, such as 30m or 2h.")]


def connect() -> "Api":
    from tillerman_cli.api import Api

    return Api()


def path(*parts: str) -> str:
    from urllib.parse import quote

    return "/v1/" + "/".join(quote(part, safe="", errors="replace") for part in parts)


def clusters(api: "Api", name: str | None) -> list[Document]:
    return [api.get(path("clusters", name))] if name else list(api.get(path("clusters"))["clusters"])


def checked_gtids(text: str) -> str:
    from tillerman_core.gtid import GtidSet

    return str(GtidSet.parse(text))


def checked_duration(text: str) -> float:
    from tillerman_core.settings.values import parse_duration

    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise UsageError(f"--for {error}") from None
    if not seconds:
        raise UsageError("--for must be longer than 0s")
    return seconds


def show_time(text: str) -> str:
    return f"{datetime.fromisoformat(text):%Y-%m-%d %H:%M:%S} UTC"


def wait_for_cluster(api: "Api", cluster: str, waits_for: Callable[[Document], str | None]) -> None:
    """Poll until `waits_for` has nothing more to say, and show what it says meanwhile."""
    said_at = time.monotonic()
    while waiting := waits_for(api.get(path("clusters", cluster))):
        if time.monotonic() - said_at > 2:
            print(f"       ...  {waiting}", flush=True)
            said_at = time.monotonic()
        time.sleep(0.1)


def go_on(dry_run: bool, yes: bool) -> bool:
    if dry_run:
        print("A dry run: nothing was changed.")
        return False
    if not yes and not sys.stdin.isatty():
        raise UsageError("there is no terminal to ask on, so nothing was changed; add --yes")
    return yes or typer.confirm("Go on?", abort=True)


def follow(api: "Api", operation: Document) -> Document:
    """Print each step as it ends, and the progress of one that takes long."""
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
