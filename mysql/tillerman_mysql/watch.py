"""Reads a server's status, and adds facts that are too costly to read each time, and so are cached."""

import math
import time
from dataclasses import replace

from tillerman_core.gtid import EMPTY
from tillerman_core.observation import STOP_USER, ServerError, ServerStatus, Source
from tillerman_core.schedule import Schedule
from tillerman_core.topology import BinlogReader, ForeignKind
from tillerman_mysql import scheduler
from tillerman_mysql.dialect import NO_BINLOG, Dialect, making_sense
from tillerman_mysql.disk import SyncTime
from tillerman_mysql.mariadb import Mariadb
from tillerman_mysql.threads import DISK_FULL, DISK_SLOW

# In units of the timeout.
_SURVEY_EVERY, _LIST_BINLOGS_AT_LEAST_EVERY = 3, 20
_PUT_OFF_BY = 0.3
# In seconds. The lock is let go now and then, and for good just before the shutdown.
_STOPPING_FOR = 10.0
# MySQL recycles up to this many redo log files in one go. It syncs their folder for each, and meanwhile commits nothing
# and counts no sync.
_REDO_FILES = 32


class Watch:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # When the controller last sent a change.
        self.changed_at = -math.inf
        # The start time of the server process that has stopped writing its binlog.
        self.binlog_closed_in: int | None = None
        self.sessions_begin_read_only = False
        self.last_executed = EMPTY
        self._sync_time = SyncTime()
        self._looked_at = self._surveyed_at = self._schedule_read_at = -math.inf
        self._boot: int | None = None
        self._stop_announced_at = -math.inf
        self._stop_lock_holder: int | None = None
        self._applier_obstacle = ""
        self._clear_at = 0.0
        self._work_in_hand: float | None = None
        self._position: object = None
        self._position_since = time.monotonic()
        self._readers: tuple[BinlogReader, ...] = ()
        self._shell_topology: ForeignKind | None = None
        self._purged, self._purged_at = EMPTY, 0.0
        self._schedule = Schedule()
        self._source: Source | None = None
        self._acknowledged: int | None = None
        self._replication_threads: frozenset[str] = frozenset()

    async def look(self, session: Dialect) -> ServerStatus:
        status, now = await session.status(), time.monotonic()
        if status.boot != self._boot:
            self._boot, self._position, self._purged_at = status.boot, None, -math.inf
            self._stop_announced_at = -math.inf
            self.forget_schedule()
        await self._note_shutdown(session, status.stop_lock_holder, now)
        moved = status.position != self._position
        if moved:
            self._position, self._position_since = status.position, now
            self._sync_time.note_commit(status.disk_syncs, now)
        self.sessions_begin_read_only = status.sessions_begin_read_only
        quiet = now - self._position_since >= self._timeout
        # Listing the threads is costly on a busy server, and a busy one is not stalled.
        obstacle = await self._commit_obstacle(session, now) if quiet and not status.read_only else ""
        self._applier_obstacle = await session.applier_obstacle() if quiet and status.has_backlog else ""
        # Put costly queries off after a change or the loss of its source, because writes may wait for this status.
        is_urgent = now - self.changed_at < _PUT_OFF_BY or bool(status.source and status.source.receiver != "running")
        put_off = _PUT_OFF_BY * (is_urgent and self._surveyed_at > -math.inf)
        survey_is_due = now - self._surveyed_at >= _SURVEY_EVERY * self._timeout + put_off
        if isinstance(session, Mariadb):
            is_clear = moved or self._clear_at == now or (quiet and status.read_only)
            if is_clear and self._may_list_binlogs(status, now - put_off):
                await self._list_binlogs(session, now)
            if survey_is_due or self._may_have_new_threads(status.source, now):
                self._replication_threads = await session.replication_threads() if status.source else frozenset()
        else:
            self._purged = status.purged
        self._source, self._acknowledged, self._looked_at = status.source, status.semi_sync.acknowledged_commits, now
        if survey_is_due:
            self._readers, self._shell_topology = await session.binlog_readers(), await session.shell_topology()
            self._surveyed_at = now
            session.connection.is_outdated |= await session.has_gained_semi_sync()
        if now - self._schedule_read_at >= self._timeout + put_off:
            await self.read_schedule(session)
        self._work_in_hand = await self._estimate_work_in_hand(session, obstacle)
        return replace(self.completed(status), commits_wait_for=obstacle, waits_for_disk_after=self._work_in_hand)

    def completed(self, status: ServerStatus) -> ServerStatus:
        """Add the cached facts to a status."""
        self.last_executed = status.executed
        if source := status.source:
            marks = self._relay_log_marks(source) if status.flavor == "mariadb" else source.relay_log_marks
            source = replace(
                source, applier_state=self._applier_obstacle or source.applier_state, relay_log_marks=marks
            )
        is_closed = self.binlog_closed_in == status.boot
        return replace(
            status,
            source=source,
            purged=self._purged,
            binlog_readers=self._readers,
            shell_topology=self._shell_topology,
            schedule=self._schedule,
            binlog_closed=is_closed,
            is_stopping=status.boot == self._boot and time.monotonic() - self._stop_announced_at < _STOPPING_FOR,
            logs_updates=status.logs_updates and not is_closed,
        )

    async def read_schedule(self, session: Dialect) -> None:
        self._schedule_read_at = time.monotonic()
        with making_sense():
            self._schedule = await scheduler.read(session.connection)

    def forget_schedule(self) -> None:
        self._schedule_read_at = -math.inf

    async def _note_shutdown(self, session: Dialect, holder: int | None, now: float) -> None:
        """Any client can take a named lock, so look once at who each new holder is."""
        if holder is not None and holder != self._stop_lock_holder:
            if any((thread.id, thread.user) == (holder, STOP_USER) for thread in await session.threads()):
                self._stop_announced_at = now
            self._stop_lock_holder = holder

    async def _commit_obstacle(self, session: Dialect, now: float) -> str:
        """What commits wait for, if anything. After finding nothing, wait a while: the server may just be idle."""
        if now - self._clear_at < self._timeout / 2:
            return ""
        obstacle = await session.commit_obstacle()
        self._clear_at = 0.0 if obstacle else now
        return obstacle

    async def _estimate_work_in_hand(self, session: Dialect, obstacle: str) -> float | None:
        """While commits wait for the disk: for how long a disk that advances could hold them. It is read once."""
        if obstacle != DISK_SLOW:
            return 0.0 if obstacle == DISK_FULL else None
        if self._work_in_hand is not None:
            return self._work_in_hand
        try:
            age = await session.age_of_oldest_commit()
        except ServerError as error:
            if not error.answered:
                raise
            return 0.0  # The query needs a temporary table, which a full disk may refuse.
        # The server rounds to whole seconds.
        oldest_commit_ran = age - 1 - (time.monotonic() - self._position_since)
        # Any stall is given a timeout, and that covers a disk that is not slow.
        return max(0.0, oldest_commit_ran, _REDO_FILES * self._sync_time.seconds - self._timeout / 2)

    def _may_list_binlogs(self, status: ServerStatus, now: float) -> bool:
        """Whether SHOW BINARY LOGS is due and safe. It blocks while a binlog write waits behind a waiting commit."""
        timeouts = (now - self._purged_at) / self._timeout
        if not status.semi_sync.waiting_commits:
            return status.logs_updates and timeouts >= 1
        # On a busy primary some commit is always waiting, so now and then it is enough that they are acknowledged.
        are_flowing = self._acknowledged not in (None, status.semi_sync.acknowledged_commits)
        return status.logs_updates and are_flowing and timeouts >= _LIST_BINLOGS_AT_LEAST_EVERY

    async def _list_binlogs(self, session: Mariadb, now: float) -> None:
        self._purged_at = now
        try:
            with making_sense():
                self._purged = await session.purged()
        except ServerError as error:
            if error.number != NO_BINLOG:
                raise
            self.binlog_closed_in = session.facts.boot

    def _may_have_new_threads(self, source: Source | None, now: float) -> bool:
        before = self._source
        if source is None or before is None or now - self._looked_at > self._timeout / 2:
            return source is not None
        has_started = any(runs and not ran for ran, runs in zip(_threads(before), _threads(source), strict=True))
        # A thread that has just started may be missing from the process list.
        lacks_one = len(self._replication_threads) < max(1, sum(_threads(source)))
        return has_started or lacks_one or source.applying_at < before.applying_at

    def _relay_log_marks(self, source: Source) -> frozenset[str]:
        """MariaDB's relay log marks: the ids of the replication threads, or the position if both are stopped."""
        return self._replication_threads if any(_threads(source)) else frozenset([f"stopped at {source.fetched}"])


def _threads(source: Source) -> tuple[bool, bool]:
    return source.receiver != "stopped", source.applier_running
