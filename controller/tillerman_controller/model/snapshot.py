"""What is known about a cluster at one moment. Times are on the controller's monotonic clock unless named `wall`."""

from dataclasses import dataclass, field, replace
from datetime import datetime

from tillerman_controller.model.applier_speed import ApplierSpeed
from tillerman_controller.model.errant import Finding
from tillerman_core.database import LoginResult
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import Receiver, ServerError, ServerStatus
from tillerman_core.route import Report
from tillerman_core.topology import Preparedness

# An agent reports at least once a second.
_AGENT_SILENT_AFTER = 3.0


@dataclass(frozen=True)
class Sample:
    asked_at: float
    answered_at: float
    status: ServerStatus


@dataclass(frozen=True)
class Track:
    """A server's latest answers, and what has stayed the same across them."""

    # The latest answer and the one before, kept when the server stops answering.
    last: Sample | None = None
    previous: Sample | None = None
    # Set when the latest attempt failed.
    failure: ServerError | None = None
    failing_since: float = 0.0
    asked_at: float | None = None
    # When the current unbroken run of answers began.
    watched_since: float = 0.0
    # Since when, in an unbroken run of answers, the receiver has heard nothing.
    quiet_since: float = 0.0
    # Since when commits have waited and none has been acknowledged.
    waiting_since: float | None = None
    # Since when there has been a backlog and nothing has been applied.
    stuck_since: float | None = None
    # Since when something has held commits up, and nothing has been committed.
    stalled_since: float | None = None
    # Since when a writable server has shown neither a logged and acknowledged commit nor a waiting one.
    unproven_since: float | None = None
    # When the receiver was last seen to have moved on in its source's binlog.
    received_at: float | None = None
    # When the server was last found to have lost, or possibly lost, transactions that it had received.
    lost_ground_at: float | None = None
    # When it was last seen with every connection taken.
    full_at: float | None = None
    # These identify the relay log as it was last seen, by this controller or by the one that stored them.
    relay_log_marks: frozenset[str] = frozenset()
    speed: ApplierSpeed = field(default_factory=ApplierSpeed)

    @property
    def status(self) -> ServerStatus | None:
        return self.last.status if self.last and not self.failure else None

    @property
    def receiver(self) -> Receiver | None:
        return self.status.source.receiver if self.status and self.status.source else None

    @property
    def is_being_timed(self) -> bool:
        """Whether a silence, a wait or a stall has spanned two polls. A gap in the answers would reset its timer."""
        starts = (self.quiet_since, self.waiting_since, self.stuck_since, self.stalled_since)
        return self.last is not None and any(at is not None and at < self.last.answered_at for at in starts)

    def failed(self, asked_at: float, failure: ServerError, now: float) -> "Track":
        since = self.failing_since if self.failure else now
        return replace(self, failure=failure, failing_since=since, asked_at=asked_at)

    def answered(self, sample: Sample, longest_gap: float) -> "Track":
        now, status = sample.answered_at, sample.status
        before = self.status if self.last and now - self.last.answered_at <= longest_gap else None
        quiet = bool(before and before.source and status.source and before.source.progress == status.source.progress)
        acknowledged = status.semi_sync.acknowledged_commits
        still_waiting = before is not None and before.semi_sync.acknowledged_commits == acknowledged
        still_stuck = before is not None and before.position == status.position
        # The commits that a lock has held up reach the disk together. The time behind the lock is not the disk's.
        has_reached_disk = status.waits_for_disk_after is not None and before and before.waits_for_disk_after is None
        is_the_same_stall = still_stuck and not has_reached_disk
        same_kind = self.last is not None and self.last.status.flavor == status.flavor
        lost_ground = self.last and same_kind and not status.has_received(self.last.status.received)
        marks = status.source.relay_log_marks if status.source else frozenset()
        if self.relay_log_marks and self.relay_log_marks.isdisjoint(marks):
            lost_ground = lost_ground or _may_have_received_unseen(before, status)
        has_received = bool(
            before and before.source and status.source and before.source.read_to != status.source.read_to
        )
        takes_commits = not (status.read_only or status.semi_sync.waiting_commits or status.commits_wait_for)
        is_unproven = still_stuck or (still_waiting and status.semi_sync.source_on)
        speed = self.speed if same_kind else ApplierSpeed.usual_for(status.flavor)
        return Track(
            last=sample,
            previous=self.last if same_kind else None,
            asked_at=sample.asked_at,
            watched_since=self.watched_since if before else now,
            quiet_since=self.quiet_since if quiet else now,
            full_at=now if status.connections_full else self.full_at,
            waiting_since=_since(self.waiting_since, now, status.semi_sync.waiting_commits > 0, still_waiting),
            stuck_since=_since(self.stuck_since, now, status.has_backlog, still_stuck),
            stalled_since=_since(self.stalled_since, now, bool(status.commits_wait_for), is_the_same_stall),
            unproven_since=_since(self.unproven_since, now, takes_commits, is_unproven),
            received_at=now if has_received else self.received_at,
            lost_ground_at=now if lost_ground else self.lost_ground_at,
            relay_log_marks=marks,
            speed=self._speed_after(sample) if before else speed,
        )

    def _speed_after(self, sample: Sample) -> ApplierSpeed:
        assert self.last is not None
        seconds = sample.answered_at - self.last.answered_at
        return self.speed.after(self.last.status, sample.status, seconds) if seconds else self.speed


def _may_have_received_unseen(before: ServerStatus | None, status: ServerStatus) -> bool:
    """Whether a replica whose relay log marks changed may have acknowledged more since the previous poll."""
    if before is None or before.source is None:
        return True
    # MariaDB's marks also change when both threads are only stopped.
    is_only_stopped = status.flavor == "mariadb" and status.source and status.source.receiver == "stopped"
    return before.source.receiver == "running" and not is_only_stopped


def _since(since: float | None, now: float, holds: bool, unchanged: bool) -> float | None:
    if not holds:
        return None
    return since if since is not None and unchanged else now


@dataclass(frozen=True)
class AgentContact:
    report: Report
    heard_at: float
    connected: bool = True
    # Since when the agent's report of whether it holds the floating IP has been unchanged.
    holding_since: float = 0.0

    def is_live(self, now: float) -> bool:
        return self.connected and now - self.heard_at <= _AGENT_SILENT_AFTER


@dataclass(frozen=True)
class Barrier:
    """A row that was committed on the primary."""

    round: int
    epoch: int
    committed_at: float
    position: GtidSet
    is_journal: bool = False


@dataclass(frozen=True)
class Controllers:
    # The URLs of those that could lead this cluster. Empty unless they share an etcd.
    running: frozenset[str] = frozenset()
    # Why any of them still has its old settings.
    reload_error: str = ""


@dataclass(frozen=True)
class Snapshot:
    now: float
    wall: datetime
    servers: dict[str, Track]
    agents: dict[str, AgentContact] = field(default_factory=dict)
    # Since when the controller has run without a gap.
    listening_since: float = 0.0
    # Servers on which a change may still be running, or whose latest answer is older than the last change.
    changing: frozenset[str] = frozenset()
    barrier: Barrier | None = None
    # Whether this controller has locked or unlocked an account, by epoch, server and replica.
    locked: dict[tuple[int, str, str], bool] = field(default_factory=dict)
    findings: dict[str, Finding] = field(default_factory=dict)
    # Why the last repair of a server failed.
    repair_errors: dict[str, str] = field(default_factory=dict)
    # Why each candidate that a promotion has just tested cannot become the primary.
    obstacles_to_leading: dict[str, str] = field(default_factory=dict)
    # Whether the stored scheduled events have been enabled on the primary; and, by server, when and why a try failed.
    events_started: bool = False
    event_failures: dict[str, tuple[float, str]] = field(default_factory=dict)
    # By replica: the fingerprint of the password that this controller set; and the time and result of a test login.
    passwords_given: dict[str, str] = field(default_factory=dict)
    logins: dict[str, tuple[float, LoginResult]] = field(default_factory=dict)
    # When each certificate expires, by a description of the certificate.
    expiries: dict[str, datetime] = field(default_factory=dict)
    controllers: Controllers = Controllers()
    # When repair last started each applier that an error had stopped.
    applier_started_at: dict[str, float] = field(default_factory=dict)
    # The servers whose syncing repair has restored since the last operation.
    syncing_restored: frozenset[str] = frozenset()
    # Of each server that has been examined lately.
    preparedness: dict[str, Preparedness] = field(default_factory=dict)
