"""What the agent asks of a proxy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from tillerman_core.errors import ProxyError
from tillerman_core.route import Route

Place = TypeVar("Place")


@dataclass(frozen=True)
class Places(Generic[Place]):
    """One cluster's hostgroups, backends or services. The readers' are by group."""

    writer: Place
    readers: Mapping[str, Place]


@dataclass(frozen=True)
class Reader:
    weight: int = 1
    draining: bool = False
    # The proxy's own lag limit in seconds, where it has one. 0 turns it off.
    backstop: int = 0


@dataclass(frozen=True)
class Routing:
    """The wanted routing, with servers named as in the route. A reader group that is not listed is left alone."""

    writer: str | None = None
    hold: bool = False
    readers: dict[str, dict[str, Reader]] = field(default_factory=dict)
    cut: bool = False


@dataclass(frozen=True)
class LagReading:
    seconds: float
    age: float


@dataclass(frozen=True)
class LiveRouting:
    writers: tuple[str, ...] = ()
    # By group: the readers that take new work, and those that a person has drained.
    readers: dict[str, tuple[str, ...]] = field(default_factory=dict)
    parked: dict[str, frozenset[str]] = field(default_factory=dict)
    # By group: the servers that take no new work, and still have sessions.
    draining: dict[str, frozenset[str]] = field(default_factory=dict)
    writer_busy: int = 0
    writer_clients: tuple[str, ...] = ()
    # `writer_busy` counts statements, and misses a transaction between two of them.
    hides_transactions: bool = False
    # The proxy's own latest lag reading of each reader, and the seconds between two readings.
    lag_readings: dict[str, LagReading] = field(default_factory=dict)
    lag_interval: float = 0.0


@dataclass(frozen=True)
class TiedSession:
    """A client that cannot be moved to another writer as it is."""

    id: int
    client: str
    # Such as "a named lock".
    state: tuple[str, ...]
    # For how many seconds the session may have had that state, as far as the proxy can tell.
    age: float
    # The state is only a transaction or a statement, which ends while the session goes on.
    passes: bool = False

    @property
    def user_and_host(self) -> str:
        return self.client.rpartition(":")[0]

    def __str__(self) -> str:
        return f"{self.client} (session {self.id}) has {' and '.join(self.state)}"


class LocksUnknown(ProxyError):
    """The proxy would move sessions without their locks, and the agent cannot tell which sessions hold any."""


class ProxyDriver(Protocol):
    """Each method raises `ProxyError` on failure, and has a deadline. `probe` and `check` may run beside the rest."""

    async def probe(self) -> None:
        """Return if the proxy serves clients."""

    async def idle(self) -> None:
        """Return when the last probe's connection closes. The caller cancels it."""

    async def read(self, route: Route) -> LiveRouting: ...

    async def apply(self, route: Route, routing: Routing) -> list[str]:
        """Make the proxy match, writing only what differs. Returns a description of each change."""

    async def disconnect_reader(self, route: Route, group: str, server: str) -> None:
        """Move or close that group's sessions on a replica that is draining. Its other sessions stay."""

    async def tied_sessions(self, route: Route) -> list[TiedSession]:
        """List the sessions that are tied to the writer. This may run concurrently with the other methods."""

    async def check(self, routes: Sequence[Route], may_change: bool) -> dict[str, list[str]]:
        """By cluster: what is wrong with the proxy's set-up, each with its fix."""

    async def close(self) -> None: ...
