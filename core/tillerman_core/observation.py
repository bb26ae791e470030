"""What one database server said about itself, or why it said nothing."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Literal

from tillerman_core.errors import TillermanError
from tillerman_core.gtid import EMPTY, Flavor, GtidSet
from tillerman_core.schedule import Schedule
from tillerman_core.topology import BinlogReader, Channel, ForeignKind, GaleraMember, GroupMember, MemberState

# refused: nothing listens. silent: no answer in time, or no route. closed: an open connection ended.
# denied and error: the server answered, which is a sign of life.
FailureKind = Literal["refused", "silent", "closed", "denied", "error"]
Receiver = Literal["running", "connecting", "stopped"]

# A database host says that it is about to stop its server by taking this named lock, with this account.
STOP_LOCK, STOP_USER = "tillerman.stop", "tillerman_stop"
LOCK_WAIT_TIMEOUT = 1205


class ServerError(TillermanError):
    def __init__(self, kind: FailureKind, message: str, number: int = 0) -> None:
        super().__init__(message)
        self.kind = kind
        self.number = number

    @property
    def answered(self) -> bool:
        return self.kind in ("denied", "error")

    @property
    def rejects_queries(self) -> bool:
        """Whether the error is that of a Galera member under wsrep_reject_queries, which refuses even its status."""
        return self.number == 1047


@dataclass(frozen=True)
class ChannelTls:
    """The options of an encrypted channel. The paths are on the replica."""

    verifies_source: bool = False
    ca: str = ""
    capath: str = ""
    cert: str = ""
    key: str = ""
    cipher: str = ""
    crl: str = ""
    crlpath: str = ""


@dataclass(frozen=True)
class Source:
    """The state of the replication channel that tillerman manages."""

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
    # It was a lock or a lack of space, and not a row that differs.
    applier_error_may_pass: bool = False
    applier_state: str = ""
    fetched: GtidSet = EMPTY
    # MariaDB's position in the replicated history. Unlike its binlog's, no local write moves it.
    applied: GtidSet = EMPTY
    # Changes with every event and every replication heartbeat, also within a large transaction.
    progress: str = ""
    # The receiver's place in its source's binlog: a file, and an offset.
    read_to: tuple[str, int] = ("", 0)
    # The applier's place in that binlog, and in the relay log; and the size of all the relay log's files.
    applied_to: tuple[str, int] = ("", 0)
    applying_at: tuple[str, int] = ("", 0)
    relay_log_bytes: int = 0
    # Values that all change when the relay log is discarded. If any is still there, the relay log was kept.
    relay_log_marks: frozenset[str] = frozenset()
    # The source refused the replica's login because of a wrong password.
    password_refused: bool = False
    # The receiver's last error came from the source, and so is no sign of a broken network.
    source_answered: bool = False
    heartbeat_period: float = 0.0
    uses_gtids: bool = True
    delay: int = 0
    filtered: bool = False
    lag_seconds: float | None = None
    tls: ChannelTls | None = None
    # MariaDB's Using_Gtid is No.
    by_file_position: bool = False

    @property
    def applier_waits_for_lock(self) -> bool:
        return " lock" in self.applier_state

    @property
    def unapplied_bytes(self) -> int:
        exactly = bytes_between(self.applied_to, self.read_to)
        return max(0, self.relay_log_bytes - self.applying_at[1] if exactly is None else exactly)

    @property
    def verified_by(self) -> str | None:
        """The CA file against which the replica verifies its source, or None if it does not verify."""
        return self.tls.ca if self.tls and self.tls.verifies_source else None


def bytes_between(start: tuple[str, int], end: tuple[str, int]) -> int | None:
    """None if the two places are in different files."""
    return end[1] - start[1] if start[0] == end[0] else None


def furthest_read(sources: Iterable[Source | None]) -> tuple[str, int]:
    """The furthest place in one server's binlogs that these receivers have read. A file's number can gain a digit."""
    places = [source.read_to for source in sources if source]
    return max(places, key=lambda place: (len(place[0]), place), default=("", 0))


@dataclass(frozen=True)
class SemiSync:
    installed: bool = True
    source_on: bool = False
    # The variable behind `source_on`, which has two spellings.
    source_switch: str = "rpl_semi_sync_source_enabled"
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
class DiskSyncs:
    """Innodb_data_fsyncs and Innodb_data_pending_fsyncs."""

    begun: int = 0
    pending: int = 0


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
    # It was started with log_bin.
    has_binlog: bool = True
    # It could not write its binlog, and commits without one until it is restarted.
    binlog_closed: bool = False
    # The temporary tables that it holds open for its source's sessions, under statement-based replication.
    replicated_temporary_tables: int = 0
    schedule: Schedule = field(default_factory=Schedule)
    # What holds commits up. Looked for only once a writable server has committed nothing for a while.
    commits_wait_for: str = ""
    # Set if that is its disk: how long the work in hand may take. That is as long as the oldest committing transaction
    # had run, which may be huge; or as long as a disk that was slow already needs to recycle the redo log.
    waits_for_disk_after: float | None = None
    disk_syncs: DiskSyncs = field(default=DiskSyncs(), compare=False)
    connections_full: bool = False
    # The connection that holds `STOP_LOCK`; and whether its host has lately announced a shutdown in that way.
    stop_lock_holder: int | None = None
    is_stopping: bool = False
    # The connection that read this has TLS.
    encrypted: bool = False
    # Only administrators can connect: by MySQL's offline_mode, or by what a fence puts in its place on MariaDB.
    offline: bool = False
    # The global transaction_read_only: each new session refuses writes, whatever read_only says.
    sessions_begin_read_only: bool = False
    journal_primary: str = ""
    # The name of the channel that `source` describes.
    channel: str = ""
    # A promotion had no time to reset the channel, so it still exists, with a user that cannot log in.
    has_disarmed_channel: bool = False
    other_channels: tuple[Channel, ...] = ()
    binlog_readers: tuple[BinlogReader, ...] = ()
    has_gtids: bool = True
    # The MariaDB domain in which it numbers its own transactions.
    domain: str = ""
    galera: GaleraMember | None = None
    group: GroupMember | None = None
    # What MySQL Shell's metadata says that it is part of.
    shell_topology: ForeignKind | None = None

    @property
    def is_in_offline_mode(self) -> bool:
        """A person may have meant that. On MariaDB only a fence turns clients away."""
        return self.offline and self.flavor == "mysql"

    @property
    def position(self) -> object:
        """A value that changes with each commit."""
        return self.galera.committed if self.galera else self.executed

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

    @cached_property
    def setup(self) -> tuple[object, ...]:
        """The parts of the status that stay the same while all is well, however much is written."""
        source, sync = self.source, self.semi_sync
        channel = source and (source.host, source.port, source.receiver, source.applier_running)
        switches = (sync.source_on, sync.source_lossless, sync.wait_count, sync.clients, self.can_acknowledge)
        member = self.galera and (self.galera.state, self.galera.view)
        obstacles = (self.commits_wait_for, self.binlog_closed, self.is_stopping)
        return self.boot, self.read_only, obstacles, channel, switches, member, self.group

    @property
    def own_channel(self) -> Channel | None:
        """`source`, described as the other channels are."""
        if (source := self.source) is None:
            return None
        running = source.applier_running or source.receiver != "stopped"
        return Channel(self.channel, source.host, source.port, source.origin, running, source.fetched)

    def on_own_channel(self, statement: str) -> str:
        """Add FOR CHANNEL to a statement for a person to type, since without it MySQL acts on every channel."""
        name = self.channel.replace("\\", "\\\\").replace("'", "''")
        return f"{statement} FOR CHANNEL '{name}'" if name or self.other_channels else statement

    @property
    def has_running_channel(self) -> bool:
        """Whether another channel runs. All share one semi-sync switch, and changing it would break that channel."""
        return any(channel.running for channel in self.other_channels)

    @property
    def can_acknowledge(self) -> bool:
        connected = self.source is not None and self.source.receiver != "stopped"
        return self.semi_sync.replica_on or (connected and self.semi_sync.replica_active)


@dataclass(frozen=True)
class JournalRow:
    epoch: int
    primary: str


@dataclass(frozen=True)
class HeartbeatReading:
    """An agent's look at one server."""

    writable: bool
    # pt-heartbeat's rows by server id; empty when the table cannot be read.
    beats: dict[int, datetime] = field(default_factory=dict)
    # The replica's own figure, asked for only while the heartbeat is late.
    reported_lag: float | None = None
    problem: str = ""
    journal: JournalRow | None = None
    journal_problem: str = ""
    # While commits wait for an acknowledgement: the semi-sync variable behind that. Read only if the heartbeat is late.
    commits_wait_under: str = ""
    # The GTIDs that a writable server has logged, or a read-only one has applied. Read only if the heartbeat is late.
    gtids: GtidSet | None = None
    galera: MemberState | None = None
