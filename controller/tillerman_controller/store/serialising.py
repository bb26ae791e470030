"""Stored records as JSON."""

from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

from tillerman_controller.model.events import Event, StoredEvent
from tillerman_controller.model.operation import Operation
from tillerman_controller.model.state import ClusterState

Kept = TypeVar("Kept")


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def to_json(record: object) -> str:
    kind: type = type(record)
    return _adapter(kind).dump_json(record).decode()


def from_json(kind: type[Kept], text: str | bytes) -> Kept:
    """Raises `ValueError` for a damaged record."""
    record: Kept = _adapter(kind).validate_json(text)  # type: ignore[arg-type]
    return record


# To build an adapter takes milliseconds, which the first failover must not spend.
for _kind in (ClusterState, Operation, Event, StoredEvent):
    _adapter(_kind)
