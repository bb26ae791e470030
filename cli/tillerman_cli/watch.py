"""`status --watch`."""

import json
import time
from collections.abc import Iterator

from rich.console import Group
from rich.live import Live
from rich.text import Text

from tillerman_cli import tables
from tillerman_cli.api import Api, NoAnswer
from tillerman_cli.output import Document

_EVERY, _PATIENCE = 1.0, 2.0


def keep_showing(route: str, first: Document, as_json: bool) -> None:
    """A terminal is drawn over. A file or a pipe gets each new state, and with `as_json` a line a second."""
    console, looks = tables.console(), _looks(route, first)
    if as_json:
        for document, stale in looks:
            print(json.dumps({"code": "failed", "detail": stale} if stale else document), flush=True)
    elif console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for document, stale in looks:
                live.update(Group(_heading(stale), tables.clusters_view(document)), refresh=True)
    else:
        shown = None
        for document, stale in looks:
            with console.capture() as drawn:
                console.print(tables.clusters_view(document))
            if shown != (shown := (drawn.get(), bool(stale))):
                console.print(_heading(stale), Text(drawn.get()), sep="\n")


def _heading(stale: str | None) -> Text:
    return Text(stale, "bold white on red") if stale else Text(time.strftime("%H:%M:%S UTC", time.gmtime()), "dim")


def _looks(route: str, document: Document) -> Iterator[tuple[Document, str | None]]:
    """The newest document, and what to say if it is old."""
    api, seen_at, stale = Api(timeout=_PATIENCE), time.monotonic(), None
    while True:
        yield document, stale
        time.sleep(_EVERY)
        try:
            document, seen_at, stale = api.get(route), time.monotonic(), None
        except NoAnswer:
            stale = f"STALE: the controller does not answer, and this is {time.monotonic() - seen_at:.0f} s old"
