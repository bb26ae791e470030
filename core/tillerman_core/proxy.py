"""What the agent asks of a proxy."""

from dataclasses import dataclass, field
from typing import Protocol

from tillerman_core.route import Route


@dataclass(frozen=True)
class Reader:
    weight: int = 1
    draining: bool = False
    # The proxy's own lag limit in seconds, where it has one. 0 turns it off.
    backstop: int = 0


@dataclass(frozen=True)
class Routing:
    """Servers by the names that the route gives them."""

    writer: str | None = None
    hold: bool = False
    readers: dict[str, Reader] = field(default_factory=dict)


@dataclass(frozen=True)
class LagReading:
    seconds: float
    age: float


@dataclass(frozen=True)
class LiveRouting:
    writers: tuple[str, ...] = ()
    # The readers that take new work.
    readers: tuple[str, ...] = ()
    # The readers that a person has drained.
    parked: frozenset[str] = frozenset()
    writer_busy: int = 0
    # The proxy's own latest measure of each reader.
    lag_readings: dict[str, LagReading] = field(default_factory=dict)


class ProxyDriver(Protocol):
    """Each method raises `ProxyError` on failure, and has a deadline."""

    async def probe(self) -> None:
        """Return if the proxy serves clients."""

    async def idle(self) -> None:
        """Return when the last probe's connection closes. The caller cancels it."""

    async def read(self, route: Route) -> LiveRouting: ...

    async def apply(self, route: Route, routing: Routing) -> list[str]:
        """Make the proxy match, writing only what differs. Returns a description of each change."""

    async def check(self, route: Route) -> list[str]:
        """What is wrong with the proxy's set-up, each with its fix."""

    def close(self) -> None: ...
