"""`tillerman store`. It needs no running controller."""

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tillerman_cli import administrator, talk
from tillerman_cli.output import Document, with_json
from tillerman_cli.talk import DryRun, Yes
from tillerman_core.errors import UsageError

if TYPE_CHECKING:
    from tillerman_controller.store.interface import Contents
    from tillerman_core.settings.controller import ControllerSettings

store = typer.Typer(help="Back the controller's store up, or move it.", no_args_is_help=True)

Config = Annotated[Path, typer.Option(metavar="FILE", help="The controller's settings, which name the store.")]
Backup = Annotated[Path, typer.Argument(metavar="FILE")]


def _settings(config: Path) -> "ControllerSettings":
    from tillerman_core.settings.controller import ControllerSettings
    from tillerman_core.settings.load import load_settings

    return load_settings(config, ControllerSettings)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A full history is half a million objects, none of them garbage. Searching them takes a third of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _summary(contents: "Contents", what: str) -> Document:
    nouns = {"operations": "operation", "events": "event", "incidents": "incident", "calls": "request"}
    counts = {key: len(getattr(contents, key)) for key in nouns}
    listed = ", ".join(f"{counts[key]} {noun}(s)" for key, noun in nouns.items())
    print(f"{what} {', '.join(contents.states) or 'no cluster'}, with {listed}.")
    return {"clusters": list(contents.states), **counts}


@store.command()
@with_json
@_without_garbage_collection()
def export(file: Backup, config: Config = administrator.USUAL_FILES[0]) -> Document:
    """Write all that is stored into a file. The controllers may be running."""
    import asyncio

    from tillerman_controller.store import backup
    from tillerman_controller.store.opening import hand_to_the_service, opened
    from tillerman_service.files import replace_durably

    settings = _settings(config)
    if not settings.store.etcd and not settings.store.path.exists():
        raise UsageError(f"there is no store {settings.store.path}; run this on the controller's host")
    if not file.absolute().parent.is_dir():
        raise UsageError(f"there is no folder {file.parent}; make it, or choose another file")
    if file.exists():
        # So that a slip of the hand replaces nothing but an older backup.
        backup.from_file(file, f"{file} exists, and")

    async def read() -> "Contents":
        async with opened(settings, only_to_read=True) as (source, _):
            return await backup.read(source)

    replace_durably(file, backup.as_text(contents := asyncio.run(read())), mode=0o600)
    hand_to_the_service(settings)
    return _summary(contents, f"{file} has")


@store.command("import")
@with_json
@_without_garbage_collection()
def import_(
    file: Backup, config: Config = administrator.USUAL_FILES[0], dry_run: DryRun = False, yes: Yes = False
) -> Document:
    """Fill an empty store from such a file. Do so before any controller is started on it."""
    import asyncio

    from tillerman_controller.store import backup
    from tillerman_controller.store.opening import hand_to_the_service, opened

    settings, contents = _settings(config), backup.from_file(file, str(file))

    async def check() -> None:
        async with opened(settings, only_to_read=True) as (target, _):
            await backup.check_is_empty(target)

    async def fill() -> None:
        async with opened(settings) as (target, _):
            await backup.restore(target, contents)

    if settings.store.etcd or settings.store.path.exists():
        asyncio.run(check())
        hand_to_the_service(settings)
    summary = _summary(contents, f"{file} has")
    print("Each cluster's writable server is then taken as its primary, and is unprotected until a barrier has passed.")
    if talk.go_on_with_what_can_be_undone(dry_run, yes):
        asyncio.run(fill())
        hand_to_the_service(settings)
        print("It is imported. Start the controllers.")
    return summary
