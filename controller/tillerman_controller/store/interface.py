"""The store's one small interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from tillerman_controller.model.events import Event, StoredEvent
from tillerman_controller.model.operation import Operation
from tillerman_controller.model.records import AlerterState, Call, Incident, KeptAnswer
from tillerman_controller.model.state import ClusterState
from tillerman_core.errors import TillermanError

FORMAT_VERSION = 2
KEPT_EVENTS = 100_000
KEPT_OPERATIONS = KEPT_CALLS = 10_000


class StoreError(TillermanError):
    pass


class Deposed(StoreError):
    """This controller does not lead that cluster any more."""


# No repr: asyncio.run makes one of what it returns, which takes seconds for a full history.
@dataclass(frozen=True, repr=False)
class Contents:
    """All that is worth keeping. The lists are oldest first."""

    states: dict[str, ClusterState]
    # Each cluster's alerter, under the name that the stored formats have for it.
    desks: dict[str, AlerterState]
    operations: list[Operation]
    events: list[StoredEvent]
    incidents: list[Incident]
    calls: list[Call]


@dataclass(frozen=True)
class Page:
    """Selects a range of records by id. They come newest first; with `after`, oldest first."""

    cluster: str | None = None
    limit: int = 100
    before: int | None = None
    after: int | None = None
    # An urgent read does not queue behind the long pages that people ask for.
    urgent: bool = False


class Store(Protocol):
    async def load(self, cluster: str, may_be_old: bool = False) -> tuple[ClusterState, int]:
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
        """Store the state and the operations together, if the stored version is still `version`. Returns the new one.

        The events are stored with them, except that etcd takes those beyond the first 20 in further transactions.
        """

    async def operation(self, operation_id: str) -> Operation | None: ...

    async def operations(self, page: Page) -> list[tuple[int, Operation]]:
        """A page of operations, without the dry runs, each with its sequence number."""

    async def events(self, page: Page) -> list[StoredEvent]: ...

    async def load_alerter(self, cluster: str) -> AlerterState: ...

    async def save_alerter(self, cluster: str, alerter: AlerterState, incidents: Sequence[Incident]) -> None:
        """Store all or nothing."""

    async def incident(self, incident_id: int) -> Incident | None: ...

    async def incidents(self, page: Page) -> list[Incident]: ...

    async def save_call(self, call: Call, key: str | None, answer: KeptAnswer | None) -> None: ...

    async def calls(self, page: Page) -> list[Call]: ...

    async def kept_answer(self, key: str) -> KeptAnswer | None: ...

    async def note(self, cluster: str, at: datetime, event: Event) -> None:
        """Add to the history of a cluster, whoever leads it."""

    async def clusters(self) -> list[str]: ...

    async def fill(self, contents: Contents) -> None:
        """Fill an empty store. The states are written last, so a store that has them has everything."""

    async def try_writing(self) -> None:
        """Raise `StoreError` unless the store could record a failover now. No record changes."""

    async def tidy(self) -> None:
        """Delete the oldest records beyond the numbers that are kept."""
