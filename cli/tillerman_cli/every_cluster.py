"""Commands that take one cluster, or `--all`."""

from collections.abc import Callable, Iterator
from typing import Annotated

import typer

from tillerman_cli import talk
from tillerman_cli.output import Document, say
from tillerman_core.errors import Refused, UsageError

All = Annotated[bool, typer.Option("--all", help="Every cluster of this controller.")]


def for_each(
    cluster: str | None,
    every: bool,
    call: Callable[[str, bool], Document],
    outcome: Callable[[Document], str],
    dry_run: bool,
    yes: bool,
) -> Document:
    """One question for them all. A cluster that refuses does not keep the others from it."""
    if every == bool(cluster):
        raise UsageError("name one cluster, or give --all")
    refusals: dict[str, Refused] = {}

    def ask(names: list[str], dry: bool) -> Iterator[Document]:
        for name in names:
            try:
                yield call(name, dry)
            except Refused as refusal:
                refusals[name] = refusal

    done = list(ask([cluster] if cluster else [listed["name"] for listed in talk.clusters(talk.connect(), None)], True))
    for plan in done:
        say(*(f"{plan['name']}: {line}." for line in plan["plan"]))
    if done and talk.go_on_with_what_can_be_undone(dry_run, yes):
        done = list(ask([plan["name"] for plan in done], False))
        say(*map(outcome, done))
    if refusals:
        raise Refused(
            next(iter(refusals.values())).code, "; ".join(f"{name}: {refusal}" for name, refusal in refusals.items())
        )
    return done[0] if cluster else {"clusters": done}
