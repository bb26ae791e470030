"""What one database server said about itself, or why it said nothing."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Literal

from tillerman_core.errors import TillermanError
from tillerman_core.gtid import EMPTY, Flavor, GtidSet

# refused: nothing listens. silent: no answer in time, or no route. closed: an open connection ended.
# denied and error: the server answered, which is a sign of life.
FailureKind = Literal["refused", "silent", "closed", "denied", "error"]
Receiver = Literal["running", "connecting", "stopped"]


class ServerError(TillermanError):
    def __init__(self, kind: FailureKind, message: str, number: int = 0) -> None:
        super().__init__(message)
        self.kind = kind
        self.number = number

    @property
    def answered(self) -> bool:
        return self.kind in ("denied", "error")


@dataclass(frozen=True)
class Source:
    """A server's default replication channel."""

    host: str
    port: int
    user: str = ""
    origin: str = ""
    receiver: Receiver = "running"
    applier_running: bool = True
    receiver_error: str = ""
    # The source refused to send what this server needs; trying again cannot help.
    receiver_gave_up: bool = False
    applier_error: str = ""
    applier_state: str = ""
    fetched: GtidSet = EMPTY
    # MariaDB's position in the replicated history. Unlike its binlog's, no local write moves it.
    applied: GtidSet = EMPTY
    # Changes with every event and every replication heartbeat, also within a large transaction.
    progress: str = ""
    heartbeat_period: float = 0.0
    uses_gtids: bool = True
    delay: int = 0
    filtered: bool = False
    lag_seconds: float | None = None


@dataclass(frozen=True)
class SemiSync:
    installed: bool = True
    source_on: bool = False
    # On, not fallen back, with no timeout and the safe wait point.
    source_lossless: bool = False
    wait_count: int = 1
    clients: int = 0
    waiting_commits: int = 0
    acknowledged_commits: int = 0
    unacknowledged_commits: int = 0
    replica_on: bool = False
    # The receiver's present connection acknowledges. It follows `replica_on` only at a reconnect.
    replica_active: bool = False


@dataclass(frozen=True)
class ServerStatus:
    flavor: Flavor
    version: tuple[int, ...]
    # What this server's own transactions are marked with: its UUID, or its MariaDB server id.
    origin: str
    server_id: int
    # When the server started, by its own clock. A change means a restart.
    boot: int
    read_only: bool
    executed: GtidSet
    # Logged, and perhaps sent to replicas, but not yet committed.
    in_flight: GtidSet = EMPTY
    source: Source | None = None
    semi_sync: SemiSync = SemiSync()
    # The newest journal row's epoch when the connection was opened.
    journal_epoch: int = 0
    # It writes what it replicates to its own binlog, and so can pass it on.
    logs_updates: bool = True
    # The server ids of the replicas that are connected to it.
    followers: tuple[int, ...] = ()
    # What it has executed and no longer has in a binlog.
    purged: GtidSet = EMPTY
    # The position of a MariaDB server that was restored from a backup, and has neither source nor binlog.
    restored_at: GtidSet = EMPTY
    # What holds commits up. Looked for only once a writable server has committed nothing for a while.
    commits_wait_for: str = ""
    connections_full: bool = False

    @cached_property
    def received(self) -> GtidSet:
        return self.executed | self.source.fetched if self.source else self.executed | self.restored_at

    def has_applied(self, gtids: GtidSet) -> bool:
        return (self.source.applied if self.source else self.restored_at).reaches(gtids - self.executed)

    def has_received(self, gtids: GtidSet) -> bool:
        return (self.source.fetched if self.source else self.restored_at).reaches(gtids - self.executed)

    @cached_property
    def has_backlog(self) -> bool:
        return not self.has_applied(self.received)

    @property
    def can_acknowledge(self) -> bool:
        connected = self.source is not None and self.source.receiver != "stopped"
        return self.semi_sync.replica_on or (connected and self.semi_sync.replica_active)


@dataclass(frozen=True)
class HeartbeatReading:
    """An agent's look at one server."""

    writable: bool
    # pt-heartbeat's rows by server id; empty when the table cannot be read.
    beats: dict[int, datetime] = field(default_factory=dict)
    # The replica's own figure, asked for only while the heartbeat is stale.
    reported_lag: float | None = None
    problem: str = ""
