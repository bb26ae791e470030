"""What the controller can ask of one database server. Every call is safe to repeat."""

from dataclasses import dataclass, field
from typing import Protocol

from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerStatus


@dataclass(frozen=True)
class Upstream:
    """Where and how a replica connects to its source."""

    host: str
    port: int
    user: str
    password: str = field(repr=False)
    heartbeat_period: float


class Database(Protocol):
    """Each method raises `ServerError` on failure, and has a deadline."""

    async def status(self) -> ServerStatus: ...

    async def idle(self) -> None:
        """Return when the connection behind `status` closes. The caller cancels it."""

    async def claim(self) -> None:
        """Make sure that no earlier change, ours or an earlier controller's, can still take effect."""

    async def stop_receiver(self) -> ServerStatus:
        """Stop receiving, and so acknowledging, and say what has arrived. The applier runs on."""

    async def wait_until_applied(self, gtids: GtidSet, seconds: float) -> ServerStatus:
        """Wait at most `seconds`. The answer shows how far the server got."""

    async def attach(self, upstream: Upstream, *, acknowledge: bool, start_applier: bool) -> None:
        """Replicate from `upstream`. This may discard the relay log."""

    async def restart_receiver(self, *, acknowledge: bool) -> None:
        """Reconnect to the same source, keeping the relay log while the applier runs."""

    async def stop_acknowledging(self) -> None:
        """Turn replica-side semi-sync off on a server whose receiver is stopped."""

    async def lead(self, acks: int) -> None:
        """Stop replicating, then have commits wait for `acks` replicas. With 0 they wait for none."""

    async def stop_waiting_for_acks(self) -> None:
        """Turn source-side semi-sync off. Waiting commits succeed."""

    async def forget_source(self) -> None: ...

    async def write_journal(self, cluster: str, epoch: int, primary: str) -> GtidSet:
        """Commit the journal row, and return a position that includes it."""

    async def write_barrier(self, cluster: str) -> GtidSet:
        """Commit a barrier row, and return a position that includes it."""

    async def make_writable(self) -> None: ...

    async def make_read_only(self) -> ServerStatus:
        """Bar writes gently: only clients that could write through `read_only` are closed."""

    async def fence(self) -> None:
        """Bar writes at once, in an order that acknowledges no waiting commit."""

    async def switchover_blockers(self, longer_than: float) -> list[str]:
        """Schema changes, and long or prepared transactions, each described for a person."""

    async def commit_empty_transactions(self, gtids: GtidSet) -> None:
        """MySQL's errant repair, run on the primary."""

    async def replace_binlog_state(self, gtids: GtidSet, primary: GtidSet, *, detached: bool) -> None:
        """MariaDB's errant repair, run on the replica: forget `gtids`, and restart replication unless detached."""

    def close(self) -> None: ...
