"""A store's contents as one JSON file: for a backup, and for moving between SQLite and etcd."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from tillerman_controller.model.state import ClusterState
from tillerman_controller.store.interface import FORMAT_VERSION, Contents, Page, Store
from tillerman_controller.store.migration import upgraded
from tillerman_core.errors import Refused, UsageError

Item = TypeVar("Item")
_PAGE = 1000


class _Versioned(BaseModel):
    format_version: int


class _Backup(_Versioned):
    made_at: datetime
    contents: Contents


async def _every(read: Callable[[Page], Awaitable[list[Item]]], id_of: Callable[[Item], int]) -> list[Item]:
    found: list[Item] = []
    while page := await read(Page(limit=_PAGE, before=id_of(found[-1]) if found else None)):
        found += page
    return found[::-1]


async def read(store: Store) -> Contents:
    """It may be in use meanwhile. The states are read first, so the history has all that they name."""
    names = await store.clusters()
    return Contents(
        states={name: (await store.load(name))[0] for name in names},
        desks={name: await store.load_desk(name) for name in names},
        incidents=await _every(store.incidents, lambda one: one.id),
        operations=[one for _, one in await _every(store.operations, lambda one: one[0])],
        events=await _every(store.events, lambda one: one.id),
        calls=await _every(store.calls, lambda one: one.id),
    )


def as_text(contents: Contents) -> str:
    return _Backup(format_version=FORMAT_VERSION, made_at=datetime.now(UTC), contents=contents).model_dump_json()


def parse(text: bytes, name: str) -> Contents:
    try:
        if (version := _Versioned.model_validate_json(text).format_version) > FORMAT_VERSION:
            raise UsageError(f"{name} has format {version}, from a newer tillerman; upgrade")
        contents = _Backup.model_validate_json(text).contents
    except ValidationError:
        raise UsageError(f"{name} is not a whole file of `tillerman store export`") from None
    return replace(contents, states={cluster: upgraded(one, version) for cluster, one in contents.states.items()})


def distrusted(state: ClusterState) -> ClusterState:
    """The primary and the ackers may have changed since, so both are found afresh. Nothing under way is resumed."""
    return state.but(primary=None, protected=False, ackers={}, operation=None, hooks_due=[], rebuilds={})


async def check_is_empty(store: Store) -> None:
    if present := await store.clusters():
        message = (
            f"the store has {', '.join(present)} already; stop every controller, and move it away or choose another"
        )
        raise Refused("store_not_empty", message)


async def restore(store: Store, contents: Contents) -> None:
    await check_is_empty(store)
    states = {name: distrusted(state) for name, state in contents.states.items()}
    operations = [
        one.ended("failed", one.started_at, "it was under way when the backup was made", "interrupted")
        if one.state == "running"
        else one
        for one in contents.operations
    ]
    await store.fill(replace(contents, states=states, operations=operations))
