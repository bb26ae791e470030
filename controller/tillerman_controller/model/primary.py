"""What is stored about the primary, and about its history. GTID sets are stored as text."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal, Self

from tillerman_core.schedule import ScheduledEvent


@dataclass(frozen=True, kw_only=True)
class Feed:
    """A channel through which a server outside the cluster writes to the primary."""

    channel: str
    source: str
    # The origins (server UUIDs on MySQL, server ids on MariaDB) of the transactions that arrive on this channel.
    origins: list[str]
    # The MariaDB domains in which the feed has been seen to write, and whether they include the cluster's own.
    domains: list[str] = field(default_factory=list)
    shares_domain: bool = False

    def describe(self) -> str:
        return f"the {f'channel {self.channel!r}' if self.channel else 'unnamed channel'} from {self.source}"


@dataclass(frozen=True, kw_only=True)
class PrimaryRecord:
    """What the errant check needs to know about the primary once it is dead."""

    # The primary's own origin, and those of its feeds.
    origins: list[str]
    gtids: str
    feeds: list[Feed] = field(default_factory=list)
    # What MariaDB had applied when it was promoted, though its binlog state does not list it.
    inherited: str = ""


@dataclass(frozen=True, kw_only=True)
class Tenure:
    """What is stored about one server's time as the primary. Each new primary starts with a fresh `Tenure`."""

    record: PrimaryRecord | None = None
    # The start time of the primary's process when it was last seen to take writes.
    opened_boot: int | None = None
    opened_at: datetime | None = None
    # What `opened_boot` was before an operation that closed the primary was undone.
    closed_boot: int | None = None
    # Since when the primary has been reachable while repair has yet to make it writable.
    closed_since: datetime | None = None
    # A failover has stopped the receivers, so their silence is no longer evidence about the primary.
    revoked: bool = False
    # A failover has begun to fence the stalled primary, so tillerman may turn its offline_mode off again.
    fence_begun: bool = False
    # Who cancelled the last failover. No automatic one follows until the primary takes writes again.
    cancelled_by: str | None = None
    # These servers could not be promoted, or made writable. The list is emptied when a primary takes writes.
    tried: list[str] = field(default_factory=list)

    def seen_writable(self, boot: int, at: datetime) -> Self:
        opened_at = self.opened_at if boot == self.opened_boot else at
        return replace(self, opened_boot=boot, opened_at=opened_at, revoked=False, cancelled_by=None, tried=[])

    def with_record(self, record: PrimaryRecord | None) -> Self:
        return replace(self, record=record)


@dataclass(frozen=True, kw_only=True)
class HistoryBreak:
    """The primary's GTIDs have stopped describing its data."""

    server: str
    # unlogged: it committed without a binlog. reset: its GTIDs went back while it ran.
    # lost: it restarted with fewer, and was writable.
    cause: Literal["unlogged", "reset", "lost"]
    # The start time of the server process in which the break was seen.
    boot: int | None
    gone: str = ""
    writes: Literal["to_bar", "barred", "allowed"] = "allowed"
    # The replicas that still have the history from before the break, so that a failover can go back to it.
    heirs: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class History:
    """The cases in which a server's GTIDs cannot be trusted to describe its data."""

    broken: HistoryBreak | None = None
    # The start time of a primary that fell silent between two binlogs, and may have committed without one.
    silent_between_binlogs: int | None = None
    # Servers whose GTIDs went back while they were the primary, until they replicate again.
    reset_as_primary: list[str] = field(default_factory=list)
    # The servers whose GTIDs cannot be compared with the primary's, each with the reason. They need a rebuild.
    strangers: dict[str, str] = field(default_factory=dict)

    def setting_aside(self, reasons: dict[str, str]) -> Self:
        """Mark these servers as needing a rebuild. A server that is already marked keeps its first reason."""
        return replace(self, strangers=reasons | self.strangers)

    def letting_in(self, *names: str) -> Self:
        return replace(self, strangers={name: why for name, why in self.strangers.items() if name not in names})


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The scheduled events that run on the primary, and whether they have yet to be enabled there."""

    events: list[ScheduledEvent] = field(default_factory=list)
    to_start: bool = False

    def to_be_started(self) -> Self:
        return replace(self, to_start=bool(self.events))


@dataclass(frozen=True, kw_only=True)
class Component:
    """The state of a Galera primary component. All its members commit; the primary is only the chosen writer."""

    # The members that are receiving a state transfer, each with the time when it began.
    transfers: dict[str, datetime] = field(default_factory=dict)
    # Why the primary component may lack what the writer had committed.
    history_doubt: str | None = None
    # The start time of each member that was in a primary component when the writer could last commit.
    member_boots: dict[str, int] = field(default_factory=dict)
    split_since: datetime | None = None
