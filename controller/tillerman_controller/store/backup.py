"""A store's contents as one JSON file: for a backup, and for moving between SQLite and etcd."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from tillerman_controller.model.state import ClusterState
from tillerman_controller.store.interface import FORMAT_VERSION, Contents, Page, Store
from tillerman_controller.store.migration import read_state
from tillerman_controller.store.serialising import from_json, to_json
from tillerman_core.errors import UsageError
from tillerman_core.refusals import Refusal
from tillerman_service.files import format_of

Item = TypeVar("Item")
_PAGE = 1000
# Several times a store whose history is full.
MAX_BYTES = 512 << 20


@dataclass(frozen=True)
class _AsStored(Contents):
    # In the shape of the file's format.
    states: dict[str, Any]


@dataclass
class _Backup:
    format_version: int
    made_at: datetime
    contents: Contents


@dataclass
class _StoredBackup(_Backup):
    contents: _AsStored


async def _every(read: Callable[[Page], Awaitable[list[Item]]], id_of: Callable[[Item], int]) -> list[Item]:
    found: list[Item] = []
    while page := await read(Page(limit=_PAGE, before=id_of(found[-1]) if found else None)):
        found += page
    return found[::-1]


async def read(store: Store) -> Contents:
    """Read a whole store, which may be in use. The states come first, so the history has all that they name."""
    names = await store.clusters()
    return Contents(
        states={name: (await store.load(name))[0] for name in names},
        desks={name: await store.load_alerter(name) for name in names},
        incidents=await _every(store.incidents, lambda incident: incident.id),
        operations=[operation for _, operation in await _every(store.operations, lambda pair: pair[0])],
        events=await _every(store.events, lambda event: event.id),
        calls=await _every(store.calls, lambda call: call.id),
    )


def as_text(contents: Contents) -> str:
    return to_json(_Backup(FORMAT_VERSION, datetime.now(UTC), contents))


def from_file(path: Path, name: str) -> Contents:
    """Read a backup. `name` is what an error calls the file."""
    with path.open("rb") as file:
        # A pipe has no size to ask for.
        if path.stat().st_size > MAX_BYTES or len(text := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise UsageError(f"{name} is over {MAX_BYTES >> 20} MiB; give a file of `tillerman store export`")
    return parse(text, name)


def parse(text: bytes, name: str) -> Contents:
    try:
        version, stored = format_of(text, name, FORMAT_VERSION), from_json(_StoredBackup, text).contents
        states = {key: read_state(json.dumps(state), version) for key, state in stored.states.items()}
        return Contents(states, stored.desks, stored.operations, stored.events, stored.incidents, stored.calls)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UsageError(f"{name} is not a whole file of `tillerman store export`") from None


def distrusted(state: ClusterState) -> ClusterState:
    """A backup's state without its primary, ackers and work under way, all of which may have changed since."""
    state = replace(state, primary=None, operation=None, hooks_due=[])
    return state.with_parts(replace(state.protection.unprotected(), ackers={}), replace(state.rebuilds, running={}))


async def check_is_empty(store: Store) -> None:
    if present := await store.clusters():
        raise Refusal.STORE_NOT_EMPTY(clusters=", ".join(present))


async def restore(store: Store, contents: Contents) -> None:
    await check_is_empty(store)
    states = {name: distrusted(state) for name, state in contents.states.items()}
    operations = [
        operation.ended("failed", operation.started_at, "it was under way when the backup was made", "interrupted")
        if operation.state == "running"
        else operation
        for operation in contents.operations
    ]
    await store.fill(replace(contents, states=states, operations=operations))
