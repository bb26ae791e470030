"""What the controller can ask of one database server. Every call is safe to repeat."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ChannelTls, ServerStatus, Source
from tillerman_core.rewind import Rewindable
from tillerman_core.schedule import ScheduledEvent
from tillerman_core.schema_changes import OnlineSchemaChange
from tillerman_core.topology import Preparedness
from tillerman_core.transactions import Extract

# unknown: the account is not for the controller's host, so a refusal says nothing of the password.
LoginResult = Literal["accepted", "refused", "unknown"]


@dataclass(frozen=True)
class Upstream:
    """Where and how a replica connects to its source."""

    host: str
    port: int
    user: str
    password: str = field(repr=False)
    heartbeat_period: float
    # A CA file. If set, the connection uses TLS and verifies the source.
    ca: str | None = None
    # TLS options for a server whose channel has no TLS, or that has no channel. Any other keeps its own.
    tls: ChannelTls | None = None


@dataclass(frozen=True)
class Housekeeping:
    """The rows that one server wrote, as primary, into pt-heartbeat's table and tillerman's own."""

    heartbeat: list[dict[str, object]]
    barriers: list[dict[str, object]]
    # The whole journal, as (cluster, epoch).
    epochs: set[tuple[str, int]]


@dataclass(frozen=True)
class Relaxed:
    """A server's start time, and the values that its variables had before its syncing was relaxed."""

    boot: int
    variables: dict[str, int]


class LeaderLease(Protocol):
    """A controller's right to change a cluster, where there are several. Each method raises if that has ended."""

    def check(self) -> None:
        """Check the lease by this host's own clock."""

    async def confirm(self) -> None:
        """Check the lease by asking the store."""


class WatchedServer(Protocol):
    """What any server is asked, whatever its role."""

    async def status(self) -> ServerStatus: ...

    async def idle(self) -> None:
        """Return when the connection behind `status` closes. The caller cancels it."""

    async def claim(self) -> None:
        """Make sure that no earlier change, ours or an earlier controller's, can still take effect."""

    async def certificates(self) -> list[str]:
        """The certificate chain that the server presents to a new connection, as PEM."""

    def close(self) -> None: ...


class ReplicaServer(Protocol):
    """A server that replicates, or is about to."""

    async def stop_receiver(self, *, may_be_silent: bool = True) -> ServerStatus:
        """Stop receiving, and so acknowledging, and say what has arrived. The applier runs on.

        Without `may_be_silent` it is quicker, but takes 2 s if the receiver is connected to a silent source after all.
        """

    async def wait_until_applied(self, gtids: GtidSet, seconds: float) -> ServerStatus:
        """Wait at most `seconds`. The answer shows how far the server got."""

    async def attach(
        self,
        upstream: Upstream,
        *,
        acknowledge: bool,
        start_applier: bool,
        history: GtidSet = EMPTY,
        was_reset: bool = False,
    ) -> None:
        """Replicate from `upstream`, which has executed `history`. This may discard the relay log.

        `was_reset` marks the former primary whose reset began that history. Only its binlog gives its position.
        """

    async def drop_relay_log(self) -> None:
        """Stop replicating, and discard what has not been applied."""

    async def start_applier(self) -> None: ...

    async def restart_receiver(self, *, acknowledge: bool, only_beside_applier: bool = False) -> None:
        """Reconnect to the same source, keeping the relay log while the applier runs."""

    async def stop_acknowledging(self) -> None:
        """Stop the receiver, and turn replica-side semi-sync off."""

    async def disarm_channel(self) -> None:
        """Stop MySQL's channel for good, and leave its files. From then on the server shows no source."""

    async def obstacle_to_leading(self, *, beside_changes: bool) -> str:
        """Try what a promotion will need of this replica, changing nothing. Returns the obstacle, or "" if none."""

    async def rotate_binlog(self) -> None:
        """Start a new binlog file, without taking a GTID."""

    async def rotate_large_logs(self, source: Source, limit: int) -> bool:
        """Start a new binlog or relay log in place of one that is over `limit` bytes. Returns whether it did."""

    async def syncing_to_restore(self) -> Relaxed:
        """What `relax_syncing` would change. It has to be stored first."""

    async def relax_syncing(self, relaxed: Relaxed) -> None:
        """Sync the relay log and keep it, and then sync no commit. Fails if the server has restarted."""

    async def restore_syncing(self, relaxed: Relaxed) -> ServerStatus:
        """Sync each commit again, and all that has been applied. Fails if the server has restarted."""


class PrimaryServer(Protocol):
    """A server that takes the writes, is about to, or has to stop."""

    async def lead(self, acks: int, *, forget_source: bool) -> None:
        """Have commits wait for `acks` replicas. With 0 that is left as it is. No waiting commit is released."""

    async def release_received(self, received: GtidSet) -> None:
        """MariaDB: let the oldest waiting commits succeed, if all that is logged is in `received`."""

    async def stop_waiting_for_acks(self) -> None:
        """Turn source-side semi-sync off. Waiting commits succeed."""

    async def lock_out(self, account: str) -> None:
        """Lock a replication account on this server alone, and kill its connections."""

    async def let_in(self, account: str) -> None: ...

    async def try_login(self, upstream: Upstream) -> LoginResult:
        """Whether this server takes a replica's password."""

    async def preparedness(self, followers: Collection[Upstream], heartbeat_table: str) -> Preparedness:
        """Try the followers' accounts, and look for a pt-heartbeat on the server's host."""

    async def write_journal(self, cluster: str, epoch: int, primary: str) -> GtidSet:
        """Commit the journal row, and return a position that includes it."""

    async def write_barrier(self) -> GtidSet:
        """Commit a barrier row, and return a position that includes it. A closed binlog shows in the next status."""

    async def write_probe(self) -> None:
        """Commit a row, unless the server is read-only. A closed binlog shows in the next status."""

    async def make_writable(self, boot: int) -> None:
        """Make the server writable, unless it has restarted since `boot`, which turns semi-sync off."""

    async def make_read_only(self) -> ServerStatus:
        """Turn read_only on, closing only clients that could bypass it. The status shows a closed binlog."""

    async def has_closed_its_binlog(self) -> bool:
        """Whether a stalled primary has closed its binlog, which the watcher does not ask. False if no answer."""

    async def fence(self) -> None:
        """Bar writes at once, in an order that acknowledges no waiting commit."""

    async def close_clients(self) -> ServerStatus:
        """Close a read-only server's clients, and return once the end of each session is in the binlog."""

    async def switch_events(self, events: Collection[ScheduledEvent], *, on: bool) -> None:
        """Enable or disable scheduled events on this server alone. Each keeps its definer."""

    async def read_schedule_afresh(self) -> ServerStatus: ...

    async def online_schema_changes(self) -> list[OnlineSchemaChange]:
        """Find runs of pt-online-schema-change and gh-ost. This may take seconds with very many tables."""

    async def open_transactions(self) -> list[str]:
        """Describe the idle clients whose open transaction has changed or locked a row."""

    async def switchover_blockers(self, longer_than: float) -> list[str]:
        """Schema changes, and long or prepared transactions, each described for a person."""

    async def catch_up_with_galera(self, seconds: float) -> ServerStatus:
        """Wait until this member has applied all that any has committed. Fails outside a primary component."""


class ErrantServer(Protocol):
    """A server whose errant transactions are read and repaired."""

    async def read_transactions(
        self, gtids: GtidSet, known: GtidSet, heartbeat_table: str, save_to: Path | None = None
    ) -> Extract:
        """Read `gtids` from the binlogs. MariaDB names only the last of a stream, so `known` says where they begin."""

    async def first_overtaken_write(self, status: ServerStatus, known: GtidSet, heartbeat_table: str) -> str | None:
        """MariaDB: the GTID of its first local data change beyond `known` that a replicated transaction followed."""

    async def commit_empty_transactions(self, gtids: GtidSet) -> None:
        """MySQL's errant repair, run on the primary."""

    async def replace_binlog_state(
        self, gtids: GtidSet, primary: GtidSet, *, detached: bool, was_reset: bool = False
    ) -> None:
        """MariaDB's errant repair, run on the replica: forget `gtids`, and restart replication unless detached."""

    async def read_housekeeping(self, heartbeat_table: str, server_id: int) -> Housekeeping: ...

    async def write_housekeeping(self, heartbeat_table: str, server_id: int, rows: Housekeeping) -> None:
        """Make this server's rows equal to `rows`, unlogged."""

    async def restore_beat(self, heartbeat_table: str, server_id: int, rows: Housekeeping) -> None:
        """Insert that server's missing row of the heartbeat table, unlogged, and start the applier."""


class RebuiltServer(Protocol):
    """A server whose data is replaced."""

    async def clone_from(self, donor: Upstream, seconds: float, rate: int) -> None:
        """MySQL: replace all data with the donor's, at up to `rate` MiB a second. The server then stops."""

    async def clone_progress(self) -> str: ...

    async def start_afresh(self) -> None:
        """After a rebuild: forget any source, and on MariaDB the binlogs of the data that was replaced."""


class Database(WatchedServer, ReplicaServer, PrimaryServer, ErrantServer, RebuiltServer, Rewindable, Protocol):
    """Any server may come to have any role. Each method raises `ServerError` on failure, and has a deadline."""
