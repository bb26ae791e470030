"""`tillerman alerts`."""

from pathlib import Path
from typing import Annotated

import typer

from tillerman_cli import talk
from tillerman_cli.every_cluster import All, for_each
from tillerman_cli.output import Document, Failed, say, with_json
from tillerman_cli.talk import AnyCluster, DryRun, For, Reason, Yes, path
from tillerman_core.errors import UsageError

alerts = typer.Typer(help="Where alerts go, and holding them back.", no_args_is_help=True)


@alerts.command()
@with_json
def targets() -> Document:
    """Show where the controller's alerts go, and how many wait."""
    from tillerman_cli import tables

    found, listed = (
        talk.connect().get(path("alerts", "targets")),
        tables.table("target", "from", "clusters", "sent", "waiting", ""),
    )
    for target in found["targets"]:
        clusters, error = ", ".join(target["clusters"] or ["all"]), tables.cell(target["error"], "red")
        listed.add_row(
            target["name"], target["min_severity"], clusters, str(target["sent"]), str(target["waiting"]), error
        )
    tables.console().print(listed if found["targets"] else "Alerts go only to the log; set alerts.urls.")
    return found


@alerts.command()
@with_json
def test(
    target: Annotated[str | None, typer.Argument(metavar="[TARGET]")] = None,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Send from here, to the targets of an agent's or a controller's file."),
    ] = None,
) -> Document:
    """Open and close a test incident at each target, or at one. A pager will go off."""
    found = (
        _test_from_here(config, target) if config else talk.connect().post(path("alerts", "test"), {"target": target})
    )
    if not found["targets"]:
        raise UsageError("there is no target; set alerts.urls or [alerts.targets.NAME], and reload")
    say(*(f"{one['name']}: {one['error'] or 'it took both messages'}." for one in found["targets"]))
    if failed := [one["name"] for one in found["targets"] if one["error"]]:
        raise Failed(f"no alert would reach {', '.join(failed)}; check the URL, and the way to it", found)
    return found


def _test_from_here(config: Path, target: str | None) -> Document:
    import asyncio

    from tillerman_core.settings.load import load_either
    from tillerman_service.chat import Chat
    from tillerman_service.notifier import checked

    settings = checked(load_either(config), config)
    chat = Chat(settings.alerts)
    if target is not None and target not in chat.targets:
        raise UsageError(f"{config} has no target {target!r}; it has {', '.join(chat.targets) or 'none'}")
    failures = asyncio.run(chat.test(getattr(settings, "name", "controller"), [target] if target else chat.targets))
    return {
        "targets": [{"name": name, "error": failure.cause if failure else None} for name, failure in failures.items()]
    }


@alerts.command()
@with_json
def silence(
    duration: For,
    cluster: AnyCluster = None,
    every: All = False,
    reason: Reason = "",
    pages: Annotated[bool, typer.Option("--pages", help="Hold pages back too.")] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> Document:
    """Hold a cluster's alerts back during planned work. Whatever is still wrong afterwards is told then."""
    api, body = talk.connect(), {"duration": talk.checked_duration(duration), "reason": reason, "pages": pages}
    return for_each(
        cluster,
        every,
        lambda name, dry: api.post(path("clusters", name, "silence"), body | {"dry_run": dry}),
        lambda after: f"{after['name']} is silenced until {talk.show_time(after['silence']['until'])}.",
        dry_run,
        yes,
    )


@alerts.command()
@with_json
def unsilence(cluster: AnyCluster = None, every: All = False, dry_run: DryRun = False, yes: Yes = False) -> Document:
    """End a silence."""
    api = talk.connect()
    return for_each(
        cluster,
        every,
        lambda name, dry: api.delete(path("clusters", name, "silence"), {"dry_run": dry}),
        lambda after: f"{after['name']} is not silenced.",
        dry_run,
        yes,
    )
