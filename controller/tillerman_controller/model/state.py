"""What is stored about a cluster, its operations and its history. GTID sets are stored as text."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from tillerman_core.observation import ChannelTls
from tillerman_core.route import Route
from tillerman_core.schedule import ScheduledEvent
from tillerman_core.settings.controller import LimitSettings, Priority
from tillerman_core.settings.values import Severity
from tillerman_core.topology import ForeignKind
from tillerman_core.transactions import Effect

OperationKind = Literal["failover", "switchover", "errant_repair", "adopt", "rebuild"]
OperationState = Literal["running", "succeeded", "failed", "rolled_back"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Request(Record):
    """What a person, or the death of the primary, asked for."""

    by: str
    to: str | None = None
    accept_errant: str | None = None
    accept_data_loss: bool = False
    # Clients that outlast a switchover's drain_timeout are disconnected, and do not abort it.
    cut_clients: bool = False
    strand_feeds: bool = False
    reason: str = ""

    @property
    def is_automatic(self) -> bool:
        return self.by == "tillerman" and self.to is None


class Step(Record):
    name: str
    started_at: datetime
    finished_at: datetime | None = None
    detail: str = ""


class Operation(Record):
    id: str
    cluster: str
    kind: OperationKind
    state: OperationState = "running"
    dry_run: bool = False
    request: Request
    old_primary: str | None
    target: str | None = None
    # The evidence, the rule, and why each other server was passed over.
    reasons: list[str] = []
    steps: list[Step] = []
    # Past the commit point the old primary is never restored.
    committed: bool = False
    # Of a failover: when the old primary was last seen at work, and whether it was proved that nothing is lost.
    outage_began_at: datetime | None = None
    lossless: bool | None = None
    # By proxy host: how much of the step `route` it spent on changing its proxy.
    proxy_seconds: dict[str, float] = {}
    code: str | None = None
    error: str | None = None
    started_at: datetime
    finished_at: datetime | None = None

    def in_step(self, name: str, at: datetime, detail: str = "") -> Self:
        return self.but(steps=[*self._closed_steps(at), Step(name=name, started_at=at, detail=detail)])

    def with_detail(self, detail: str) -> Self:
        return self.but(steps=[*self.steps[:-1], self.steps[-1].but(detail=detail)])

    def ended(self, state: OperationState, at: datetime, error: str | None = None, code: str | None = None) -> Self:
        return self.but(state=state, steps=self._closed_steps(at), finished_at=at, error=error, code=code)

    def _closed_steps(self, at: datetime) -> list[Step]:
        return [step if step.finished_at else step.but(finished_at=at) for step in self.steps]


class Acker(Record):
    # joining: may acknowledge, but what it holds is unproven. proven: has passed a barrier.
    # leaving: cannot acknowledge, and stays in the set until a barrier has followed.
    standing: Literal["joining", "proven", "leaving"] = "joining"
    # The start time of the server process that passed the barrier.
    boot: int | None = None
    # Marks of the relay log that holds what it has acknowledged. A controller that has just started looks for them.
    relay_log_marks: list[str] = []


class HistoryBreak(Record):
    """The primary's GTIDs have stopped describing its data."""

    server: str
    # unlogged: it committed without a binlog. reset: its GTIDs went back while it ran.
    # lost: it restarted with fewer, and was writable.
    cause: Literal["unlogged", "reset", "lost"]
    # The start time of the process in which that was seen.
    boot: int | None
    gone: str = ""
    writes: Literal["to_bar", "barred", "allowed"] = "allowed"
    # The replicas that still have the history from before, so that a failover can go back to it.
    heirs: list[str] = []


class GivenPassword(Record):
    account: str
    fingerprint: str
    # The replica was found replicating, and tillerman has never given it one.
    assumed: bool = False


class Feed(Record):
    """A channel through which a server outside the cluster writes to the primary."""

    channel: str
    source: str
    # Of the transactions that come through it.
    origins: list[str]
    # The MariaDB domains in which it has been seen to write, and whether the cluster's own is one of them.
    domains: list[str] = []
    shares_domain: bool = False

    def describe(self) -> str:
        return f"the {f'channel {self.channel!r}' if self.channel else 'unnamed channel'} from {self.source}"


class Foreign(Record):
    """Why the cluster is one that tillerman does not manage."""

    kind: ForeignKind
    evidence: str


class PrimaryRecord(Record):
    """What the errant check needs to know about the primary once it is dead."""

    # The primary's own origin, and those of its feeds.
    origins: list[str]
    gtids: str
    feeds: list[Feed] = []
    # What MariaDB had applied when it was promoted, though its binlog state does not list it.
    inherited: str = ""


class Finding(Record):
    """What a server's binlogs said about its errant set."""

    gtids: str
    effect: Effect = "data"
    summary: str = ""
    # Some of it is in no binlog any more.
    incomplete: bool = False
    # What was still in the relay log, and so in no binlog yet.
    unapplied: str = ""
    saved_to: str | None = None
    error: str | None = None


class ErrantNote(Record):
    gtids: str
    since: datetime
    changed_at: datetime
    finding: Finding | None = None


class Hold(Record):
    """A person's word to leave something alone."""

    by: str
    reason: str
    until: datetime

    def describe(self) -> str:
        return f"until {self.until:%Y-%m-%d %H:%M:%S} UTC" + (f": {self.reason}" if self.reason else "")


class Silence(Hold):
    pages: bool = False


class Maintenance(Hold):
    # returning: repair is back at work, and the server waits to have caught up. removing: it will not return.
    phase: Literal["away", "returning", "removing"] = "away"
    # It is being removed because it is no longer in the settings file.
    struck: bool = False


class AddedServer(Record):
    host: str
    port: int = 3306
    replication_host: str | None = None
    replication_user: str | None = None
    site: str | None = None
    priority: Priority = 100
    weight: int = 1


class Unsound(Record):
    """What was wrong with a server when it was removed. Its GTIDs may no longer show it."""

    half_rebuilt: bool = False
    other_history: str = ""
    errant: str = ""


class ClusterState(Record):
    epoch: int = 0
    primary: str | None = None
    primary_record: PrimaryRecord | None = None
    # The start time of the primary's process when it was last seen to take writes.
    opened_boot: int | None = None
    opened_at: datetime | None = None
    # Since when the primary has answered without being open.
    closed_since: datetime | None = None
    journal_epoch: int = 0

    ackers: dict[str, Acker] = {}
    protected: bool = False
    # How many ackers each write had to reach when the cluster was last protected.
    protected_acks: int = 1
    # Semi-sync is meant to be off, for want of ackers.
    degraded: bool = False
    # `degraded` is only assumed: the primary's semi-sync is left as it was found.
    taking_charge: bool = False
    # A barrier counts only if it was asked for in this round. Every new doubt starts a round.
    barrier_round: int = 0
    # The primary's count of commits released without an acknowledgement, when the round began.
    unacknowledged_commits: int = 0

    # By server: the replicas that are, or are about to be, locked out there, and their accounts.
    locks: dict[str, dict[str, str]] = {}

    errant: dict[str, str] = {}
    errant_notes: dict[str, ErrantNote] = {}
    # Errant on purpose: no alert, and still no promotion.
    silenced_errant: str = ""
    quarantined: list[str] = []
    # Quarantined replicas that are ahead only by what was provably never acknowledged.
    ahead_unacknowledged: list[str] = []
    # For a failover's old primary, and each server that was unreachable then: what was kept of the old history.
    missed: dict[str, PrimaryRecord] = {}
    # Replaced primaries that have not been seen read-only since, with the start time of their process.
    unfenced: dict[str, int | None] = {}
    rebuilds: dict[str, Operation] = {}
    history_break: HistoryBreak | None = None
    # The start time of a primary that fell silent between two binlogs, and may have committed without one.
    silent_between_binlogs: int | None = None
    # Servers whose GTIDs went back while they were the primary, until they replicate again.
    reset_as_primary: list[str] = []
    # Servers whose GTIDs are of another history than the primary's, and why.
    other_history: dict[str, str] = {}
    # Servers whose data a rebuild has begun to replace.
    half_rebuilt: list[str] = []
    rebuild_failed_at: dict[str, datetime] = {}
    # Replicas whose threads tillerman has stopped or is about to, and whether to start the applier again.
    interrupted: dict[str, bool] = {}
    # A failover has stopped the receivers, so their silence is no longer evidence.
    revoked: bool = False
    # A failover has begun to fence the stalled primary, so its offline_mode is tillerman's to lift.
    fence_begun: bool = False
    # Former primaries, with the feeds that a promotion has left on them.
    stranded: dict[str, list[Feed]] = {}
    foreign: Foreign | None = None
    # The servers that could not be opened, since a primary last was.
    tried: list[str] = []

    # Those that run on the primary, and whether they have yet to be enabled there.
    scheduled_events: list[ScheduledEvent] = []
    events_to_start: bool = False
    passwords: dict[str, GivenPassword] = {}
    # Of the servers whose channel was encrypted when they last had one.
    channel_tls: dict[str, ChannelTls] = {}

    # Galera: the members that receive a state transfer, and since when.
    transfers: dict[str, datetime] = {}
    # Galera: why the primary component may lack what the writer had committed.
    history_doubt: str | None = None
    # Galera: the start time of each member that shared the writer's view when that last was at work.
    member_boots: dict[str, int] = {}
    split_since: datetime | None = None

    pause: Hold | None = None
    silence: Silence | None = None
    # Repair has yet to finish or undo an operation, which it does in spite of a pause.
    finishing: bool = False
    # Who cancelled the last failover. No automatic one follows until there is a primary again.
    cancelled_by: str | None = None
    maintenance: dict[str, Maintenance] = {}
    # Where the membership differs from the settings file's.
    added: dict[str, AddedServer] = {}
    removed: list[str] = []
    # By server id.
    removed_unsound: dict[int, Unsound] = {}

    # By reader group: the limits that were changed at run time.
    limits: dict[str, LimitSettings] = {}

    server_ids: dict[str, int] = {}
    route: Route | None = None
    # The agent that was last the only holder of each floating IP.
    vip_holders: dict[str, str] = {}
    operation: Operation | None = None
    # The promotions whose after_promotion command has yet to end, oldest first.
    hooks_due: list[Operation] = []
    last_failover_at: datetime | None = None
    not_ready_since: datetime | None = None
    # The conditions that have been announced and still hold.
    announced: list[str] = []


class Event(Record):
    kind: str
    severity: Severity
    message: str
    server: str | None = None
    operation: str | None = None
    # If it tells of something that lasts: that condition's key.
    condition: str | None = None


class StoredEvent(Event):
    id: int
    cluster: str
    time: datetime
