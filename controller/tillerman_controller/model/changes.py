"""The changes that repair can ask for. Each is safe to repeat."""

from dataclasses import dataclass

from tillerman_core.database import Relaxed
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ChannelTls
from tillerman_core.schedule import ScheduledEvent


@dataclass(frozen=True)
class Change:
    server: str


@dataclass(frozen=True)
class Attach(Change):
    source: str
    acknowledge: bool
    start_applier: bool
    was_reset: bool = False
    tls: ChannelTls | None = None


@dataclass(frozen=True)
class RestartReceiver(Change):
    acknowledge: bool
    # A person's STOP REPLICA stops the receiver first, so a poll may have seen the applier just before it stopped too.
    only_beside_applier: bool = False


@dataclass(frozen=True)
class StopAcknowledging(Change):
    pass


@dataclass(frozen=True)
class Lead(Change):
    acks: int
    forget_source: bool = False
    disarm_channel: bool = False


@dataclass(frozen=True)
class Degrade(Change):
    pass


@dataclass(frozen=True)
class ReleaseReceived(Change):
    """Release the waiting commits that an acker has received but has not acknowledged."""

    received: GtidSet


@dataclass(frozen=True)
class SwitchEvents(Change):
    events: tuple[ScheduledEvent, ...]
    on: bool


@dataclass(frozen=True)
class TryLogin(Change):
    """Try the replication password of `server` on the primary. It changes nothing."""

    primary: str


@dataclass(frozen=True)
class MakeWritable(Change):
    boot: int


@dataclass(frozen=True)
class MakeReadOnly(Change):
    pass


@dataclass(frozen=True)
class Fence(Change):
    pass


@dataclass(frozen=True)
class DropRelayLog(Change):
    pass


@dataclass(frozen=True)
class SetLock(Change):
    """Lock a replica's account on `server`, or lift the lock."""

    epoch: int
    replica: str
    account: str
    locked: bool


@dataclass(frozen=True)
class Heal(Change):
    """Copy a former primary's heartbeat and tillerman rows from the primary, and repair the GTIDs that wrote them."""

    primary: str
    gtids: GtidSet
    was_reset: bool = False


@dataclass(frozen=True)
class ClearErrant(Change):
    """Repair the GTIDs of a replica's errant transactions, which changed no data."""

    primary: str
    gtids: GtidSet


@dataclass(frozen=True)
class StartApplier(Change):
    """Try again after an error that can pass. Nothing is skipped."""


@dataclass(frozen=True)
class RestoreBeat(Change):
    """Copy the primary's heartbeat row to a replica, and start the applier that stopped because it was missing."""

    primary: str


@dataclass(frozen=True)
class RestoreSyncing(Change):
    relaxed: Relaxed


@dataclass(frozen=True)
class Inspect:
    """Read a server's errant transactions. It changes no server."""

    server: str
    gtids: GtidSet
    known: GtidSet
    unapplied: GtidSet
    save: bool


@dataclass(frozen=True)
class CommitRow:
    """Commit a barrier row or the journal row. The journal row also serves as a barrier."""

    server: str
    epoch: int
    round: int
    is_journal: bool
    # A probe only tests that the primary still logs its commits and waits for an acker.
    is_probe: bool = False


AnyChange = (
    Attach
    | RestartReceiver
    | StartApplier
    | StopAcknowledging
    | Lead
    | Degrade
    | MakeWritable
    | MakeReadOnly
    | Fence
    | DropRelayLog
    | SetLock
    | Heal
    | ClearErrant
    | RestoreBeat
    | RestoreSyncing
    | ReleaseReceived
    | SwitchEvents
    | TryLogin
)
