"""The store's one small interface."""

from collections.abc import Sequence
from datetime import datetime
from typing import Protocol

from tillerman_controller.state import ClusterState, Event, Operation, StoredEvent
from tillerman_core.errors import TillermanError


class StoreError(TillermanError):
    pass


class Store(Protocol):
    async def load(self, cluster: str) -> tuple[ClusterState, int]:
        """The state and its version, which is 0 for a cluster that was never stored."""

    async def save(
        self,
        cluster: str,
        state: ClusterState,
        version: int,
        at: datetime,
        events: Sequence[Event],
        operations: Sequence[Operation],
    ) -> int:
        """Store all or nothing, if the stored version is still `version`. Returns the new version."""

    async def operation(self, operation_id: str) -> Operation | None: ...

    async def events(self, cluster: str | None, before: int | None, limit: int) -> list[StoredEvent]:
        """Newest first."""
