"""Modelled MySQL and MariaDB servers, with the traps that the real ones have.

A change is a generator that yields between its statements, so that it can be cut short anywhere.
"""

import itertools
from collections import deque
from dataclasses import dataclass, field, replace
from functools import cache

from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import JournalRow, SemiSync, ServerError, ServerStatus, Source
from tillerman_core.rewind import CannotRewind
from tillerman_core.schedule import Schedule, ScheduledEvent
from tillerman_mysql.dialect import Dialect
from tillerman_mysql.threads import Thread
from tillerman_service.tasks import now as clock

parse = cache(GtidSet.parse)
EVENT = ScheduledEvent("app", "tick")
PERSON, IDLE_CLIENT = 1, 2


@dataclass(frozen=True)
class Transaction:
    gtid: GtidSet
    number: int
    # app, housekeeping, flush or empty.
    kind: str
    row: int | None = None
    epoch: int = 0
    # Which of its starts the server was in when it made this. Each start begins a binlog.
    boot: int = 0


@dataclass
class Waiting:
    index: int
    transaction: Transaction
    # None once the client's connection is closed.
    tell: object
    user: str
    id: int
    killed: bool = False


@dataclass
class Link:
    """A replica's connection, as its source sees it."""

    replica: "Server"
    semi_sync: bool
    sent: int
    acknowledged: int = -1
    on_its_way: int = -1


@dataclass
class Channel:
    source: "Server"
    user: str
    heartbeat_period: float
    receiver: str = "stopped"
    applier: bool = False
    link: Link | None = None
    gave_up: bool = False
    relay: list = field(default_factory=list)
    fetched: GtidSet = EMPTY
    progress: int = 0
    retry_at: float = 0.0
    password: str = ""
    password_refused: bool = False
    read_to: tuple = ("", 0)
    # How often the relay log has been discarded.
    relay_logs: int = 0


class Server:
    def __init__(self, world, number, flavor):
        self.world, self.number, self.flavor = world, number, flavor
        self.name = f"db{number}"
        self.origin = f"{number:08}-0000-0000-0000-000000000000" if flavor == "mysql" else str(number)
        self.binlog, self.logged, self.purged, self.position = [], EMPTY, EMPTY, EMPTY
        # RESET MASTER leaves gtid_slave_pos, and numbers from 1 all the same.
        self.position_at_reset = None
        self.rows, self.journal_epoch, self.locked = set(), 0, set()
        # It stays connected, and receives hardly anything.
        self.slow = False
        self.channel = None
        self.up, self.boot, self.blocked = False, 0, False
        self.ids, self.connected_terms, self.newest_term = itertools.count(10), set(), 0
        self.event_is_enabled = False
        # What it had applied when it was restored from a backup. MariaDB sends on from after that without a word.
        self.seeded_at = EMPTY
        self.unlogged_rows = set()
        # The plan of the rewind whose rows have been put back.
        self.undone = None
        # While its syncing is relaxed: the rows that are on its disk.
        self.synced_rows = None
        # The last writes that got an error, and that their clients will send again.
        self.unanswered = deque(maxlen=4)
        self.start()

    def __repr__(self):
        return self.name

    def start(self):
        if self.up:
            return
        self.up, self.frozen, self.boot = True, False, self.boot + 1
        self.read_only, self.source_on, self.replica_on, self.wait_count = True, False, False, 1
        self.waiting, self.links, self.late = [], {}, []
        self.acknowledged = self.unacknowledged = 0
        self.disk_full = self.tampered_with = self.offline = False
        self.binlog_closed = self.backup_lock = self.has_temporary_table = self.is_lax = False
        # A SET of read_only that waits for its lock: its connection, and when it gives up.
        self.closing = None
        self.sends_large_transaction = False
        self.world.forget_what_nobody_could_know(self)
        if channel := self.channel:
            # MariaDB always loses its relay log in a restart, and MySQL does with relay_log_recovery.
            if self.flavor == "mariadb" or self.world.dice.random() < 0.5:
                self.drop_relay()
            channel.receiver, channel.applier, channel.link = "connecting", True, None

    def crash(self):
        """Whatever reached the binlog is committed at the next start, acknowledged or not."""
        if self.channel:
            self.disconnect()
        # The worst that a loss of power can do: its binlog names transactions that its tables have lost.
        if self.synced_rows is not None:
            self.rows, self.synced_rows = self.rows & self.synced_rows, None
        self.unanswered += [one for one in self.waiting if one.tell]
        self.up, self.waiting, self.links, self.late = False, [], {}, []

    @property
    def running(self):
        return self.up and not self.frozen

    @property
    def shows_read_only(self):
        """MySQL shows it as on while the statement still waits."""
        return self.read_only or (self.flavor == "mysql" and self.closing is not None)

    @property
    def journal(self):
        return JournalRow(self.journal_epoch, self.world.leaders[self.journal_epoch]) if self.journal_epoch else None

    @property
    def in_flight(self):
        waiting = EMPTY
        for one in self.waiting if self.flavor == "mysql" else ():
            waiting |= one.transaction.gtid
        return waiting

    def status(self):
        channel, in_flight = self.channel, self.in_flight
        link = channel and channel.link
        source = channel and Source(
            channel.source.name,
            3306,
            channel.user,
            channel.source.origin,
            channel.receiver,
            channel.applier,
            receiver_gave_up=channel.gave_up,
            fetched=channel.fetched | self.position,
            applied=self.position,
            progress=str(channel.progress),
            heartbeat_period=channel.heartbeat_period,
            lag_seconds=0,
            read_to=channel.read_to,
            relay_log_marks=self.relay_log_marks(),
            password_refused=channel.password_refused,
            source_answered=channel.password_refused or channel.gave_up,
        )
        semi_sync = SemiSync(
            source_on=self.source_on,
            source_lossless=self.source_on and not self.is_lax,
            wait_count=self.wait_count,
            clients=sum(one.semi_sync for one in self.links.values()),
            waiting_commits=len(self.waiting),
            acknowledged_commits=self.acknowledged,
            unacknowledged_commits=self.unacknowledged,
            replica_on=self.replica_on,
            replica_active=bool(link and link.semi_sync),
        )
        return ServerStatus(
            self.flavor,
            (8, 4, 2),
            self.origin,
            self.number,
            self.boot,
            self.shows_read_only,
            self.logged - in_flight if in_flight else self.logged,
            in_flight,
            source,
            semi_sync,
            followers=tuple(one.number for one in self.links),
            purged=self.purged | self.seeded_at,
            restored_at=EMPTY if channel or self.logged else self.position,
            commits_wait_for="space on its disk" if self.disk_full and not self.read_only else "",
            waits_for_disk_after=0.0 if self.disk_full and not self.read_only else None,
            offline=self.offline,
            domain="0" if self.flavor == "mariadb" else "",
            replicated_temporary_tables=bool(channel and channel.source.has_temporary_table),
            schedule=Schedule((EVENT,) * self.event_is_enabled),
        )

    def relay_log_marks(self):
        channel = self.channel
        if self.flavor == "mysql":
            return channel.fetched.first_of_each_stream()
        if channel.receiver == "stopped" and not channel.applier:
            return frozenset([f"stopped at {channel.fetched | self.position}"])
        return frozenset([f"thread {channel.relay_logs}"])

    # Connections

    def threads(self, but_for_term):
        """A former leader's connection has its term's number, negated."""
        threads = [Thread(-term, "tillerman", "", "Sleep", "", "") for term in self.connected_terms - {but_for_term}]
        for place, one in enumerate(self.waiting):
            state = "Commit" if place else "Waiting for semi-sync ACK"
            threads.append(Thread(one.id, one.user, "", "Killed" if one.killed else "Query", state, ""))
        if self.closing:
            user = "admin" if self.closing[0] == PERSON else "tillerman"
            threads.append(Thread(self.closing[0], user, "", "Query", "Waiting for global read lock", ""))
        if self.has_temporary_table:
            threads.append(Thread(IDLE_CLIENT, "app", "", "Sleep", "", ""))
        return threads

    def kill(self, connection_id):
        self.connected_terms.discard(-connection_id)
        if self.closing and self.closing[0] == connection_id:
            self.closing = None
        if connection_id == IDLE_CLIENT:
            self.drop_temporary_table()
        for one in self.waiting:
            if one.id == connection_id:
                self.unanswered += [replace(one)] if one.tell else []
                one.tell, one.killed = None, True
        if self.flavor == "mariadb" and self.waiting and self.waiting[0].id == connection_id:
            # It led the group, whose other clients are told OK.
            self.unacknowledged += 1
            self.release(len(self.binlog))

    def begin_closing(self, connection_id, until):
        if not self.read_only:
            self.closing = (connection_id, until)
            self.go_on_closing()

    def go_on_closing(self):
        if not (self.waiting or self.disk_full):
            self.read_only, self.closing = True, None
        elif clock() > self.closing[1]:
            self.closing = None

    def drop_temporary_table(self):
        """That is logged in spite of read_only."""
        if self.has_temporary_table and self.up:
            self.has_temporary_table = False
            self.commit("flush")

    def retry(self, waiting):
        """Its client has timed out, and repeats the write. If the row shows already, that changes nothing."""
        if Dialect.wait_point == "AFTER_COMMIT" and waiting.tell:
            waiting.tell()

    def retry_unanswered(self):
        """A write whose row shows already changes nothing, and is told OK at once."""
        while self.unanswered:
            write = self.unanswered.pop()
            if write.transaction.row in self.rows and all(one.id != write.id for one in self.waiting):
                write.tell()

    def close_binlog(self):
        """It cannot create its next one. Returns whether a replica has been told to expect that."""
        self.binlog_closed = True
        hearing = [one for one in self.links if one.running and one.channel and self.world.reaches(self.name, one.name)]
        for replica in hearing:
            replica.channel.read_to = (f"{self.boot:03}.next", 4)
        return hearing

    # Writing

    def commit(self, kind, tell=None, row=None, epoch=0, gtid=None, user="app"):
        if self.binlog_closed:
            self.rows |= {row} - {None}
            self.unlogged_rows |= {row} - {None}
            return tell and tell()
        if self.flavor == "mysql":
            own = self.logged - self.logged.without_origins([self.origin])
            number = own.streams[0][1][-1][1] + 1 if own else 1
            gtid = gtid or parse(f"{self.origin}:{number}")
        else:
            applied = EMPTY if self.position is self.position_at_reset else self.position
            number = (self.logged | applied).size() + 1
            gtid = parse(f"0-{self.number}-{number}")
        transaction = Transaction(gtid, number, kind, row, epoch, self.boot)
        self.log(transaction)
        if self.source_on:
            self.waiting.append(Waiting(len(self.binlog) - 1, transaction, tell, user, next(self.ids)))
        elif tell:
            tell()
        return transaction

    def log(self, transaction):
        self.binlog.append(transaction)
        self.logged |= transaction.gtid
        self.journal_epoch = max(self.journal_epoch, transaction.epoch)
        if transaction.row is not None:
            self.world.check(transaction.row not in self.rows, "doubled", f"{self} applies a write twice")
            self.rows.add(transaction.row)

    def release(self, up_to):
        while self.waiting and self.waiting[0].index <= up_to:
            if tell := self.waiting.pop(0).tell:
                tell()

    def stop_waiting_for_acks(self):
        """The waiting clients are told OK."""
        self.source_on = False
        self.unacknowledged += len(self.waiting)
        self.release(len(self.binlog))

    def restart_binlog(self, state):
        self.binlog, self.logged, self.purged, self.links, self.seeded_at = [], state, state, {}, EMPTY

    # Replicating

    def tick(self, now, chance):
        if self.closing:
            self.go_on_closing()
        for replica, link in list(self.links.items()):
            in_use = replica.up and replica.channel and replica.channel.link is link
            if not in_use and self.world.reaches(self.name, replica.name):
                del self.links[replica]
        channel = self.channel
        if channel is None:
            return
        if channel.receiver == "connecting" and now >= channel.retry_at:
            self.connect(now)
        if channel.receiver == "running" and self.world.reaches(self.name, channel.source.name):
            self.receive(now, chance)
        # With source-side semi-sync on, the applier waits for an acknowledgement for ever.
        if channel.applier and channel.relay and not (self.blocked or self.source_on) and chance() < 0.7:
            count = 1 + int(chance() * 8)
            for transaction in channel.relay[:count]:
                if self.flavor == "mariadb":
                    self.position = transaction.gtid
                # MariaDB applies whatever it is sent, unless that has its own server id.
                is_own = not transaction.gtid.without_origins([self.origin])
                if (self.flavor == "mariadb" and not is_own) or not transaction.gtid <= self.logged:
                    self.log(transaction)
            del channel.relay[:count]

    def connect(self, now):
        channel = self.channel
        source, channel.retry_at = channel.source, now + 0.2
        if not (source.running and self.world.reaches(self.name, source.name)) or channel.user in source.locked:
            return
        channel.password_refused = channel.password != self.world.password
        if channel.password_refused:
            return
        start = None if source.binlog_closed else source.where_to_start(self)
        if start is None:
            channel.receiver, channel.gave_up = "stopped", True
            return
        # The replica-side flag is read here, and only here.
        channel.link = source.links[self] = Link(self, self.replica_on, start)
        channel.receiver, channel.read_to = "running", (f"{source.boot:03}", 256 + channel.progress)

    def where_to_start(self, replica):
        """An index into the binlog, or None for error 1236."""
        if self.flavor == "mysql":
            has = replica.logged | replica.channel.fetched
            ahead = has - self.logged
            if not self.purged <= has or ahead != ahead.without_origins([self.origin]):
                return None
            return next((index for index, one in enumerate(self.binlog) if not one.gtid <= has), len(self.binlog))
        at = replica.channel.fetched or replica.position
        for index in range(len(self.binlog) - 1, -1, -1):
            if self.binlog[index].gtid == at:
                return index + 1
        if not (at <= self.logged or at == self.seeded_at) or at.size() < self.purged.size():
            return None
        # Outside strict mode, it goes on from the next higher number without a word.
        return next((index for index, one in enumerate(self.binlog) if one.number > at.size()), len(self.binlog))

    def receive(self, now, chance):
        channel = self.channel
        source, link = channel.source, channel.link
        if source.links.get(self) is not link:
            channel.receiver, channel.link, channel.retry_at = "connecting", None, now + 0.1
            return
        if source.frozen:
            return  # The receiver goes on saying Yes.
        channel.progress += 1
        if link.on_its_way > link.acknowledged and self.world.is_heard(self.name, source.name):
            link.acknowledged = link.on_its_way
            source.count_acks()
        if source.sends_large_transaction and not source.binlog_closed:
            channel.read_to = (f"{source.boot:03}", 256 + channel.progress)
        elif link.sent < len(source.binlog) and chance() < (0.01 if self.slow else 0.7):
            if not source.binlog_closed:
                channel.read_to = (f"{source.boot:03}", 256 + channel.progress)
            for transaction in source.binlog[link.sent :]:
                if self.flavor == "mariadb":
                    channel.fetched = transaction.gtid
                elif transaction.gtid <= self.logged or transaction.gtid <= channel.fetched:
                    continue
                else:
                    channel.fetched |= transaction.gtid
                channel.relay.append(transaction)
                link.on_its_way = len(source.binlog) - 1 if link.semi_sync else -1
            link.sent = len(source.binlog)

    def count_acks(self):
        positions = sorted((link.acknowledged for link in self.links.values()), reverse=True)
        if len(positions) >= self.wait_count:
            before = len(self.waiting)
            self.release(positions[self.wait_count - 1])
            self.acknowledged += before - len(self.waiting)

    def disconnect(self):
        channel = self.channel
        # A source that is out of reach goes on counting the connection.
        if channel.link and self.world.reaches(self.name, channel.source.name):
            channel.source.links.pop(self, None)
        channel.receiver, channel.link = "stopped", None

    def drop_relay(self):
        self.channel.relay, self.channel.fetched = [], EMPTY
        self.channel.relay_logs += 1

    def restart_replication(self):
        """STOP and START; on MySQL, with a CHANGE between them."""
        self.disconnect()
        self.drop_relay()
        self.channel.receiver, self.channel.applier, self.channel.gave_up = "connecting", True, False

    def start_receiver(self):
        channel = self.channel
        if channel and channel.receiver == "stopped":
            if self.flavor == "mariadb" and not channel.applier:
                self.drop_relay()
            channel.receiver, channel.gave_up, channel.retry_at = "connecting", False, 0.0

    # The controller's changes

    def stop_receiver(self):
        channel = self.channel
        if channel and channel.receiver == "connecting" and channel.source.up and channel.source.frozen:
            yield 0.8  # It first has to give up on the silent host.
        if self.channel:
            self.disconnect()
        yield

    def stop_replication(self):
        yield from self.stop_receiver()
        while self.channel and self.channel.applier and self.channel.relay and (self.blocked or self.source_on):
            yield 0.1
        if self.channel:
            self.channel.applier = False
        yield

    def attach(self, source, upstream, acknowledge, start_applier, history, was_reset=False):
        if self.channel:
            yield from self.stop_receiver() if self.flavor == "mysql" else self.stop_replication()
        elif self.flavor == "mariadb" and not self.logged and self.position:
            self.restart_binlog(history.reached_by(self.position) | self.position)
        elif self.flavor == "mariadb" and self.logged:
            if not (was_reset or self.last_logged().reaches(self.position)):
                raise ServerError("error", "its gtid_slave_pos is ahead of its own last write")
            self.position = self.last_logged()
        self.replica_on = acknowledge
        yield
        channel = self.channel = self.channel or Channel(source, "", 0)
        channel.source, channel.user, channel.heartbeat_period = source, upstream.user, upstream.heartbeat_period
        channel.password, channel.password_refused, channel.read_to = upstream.password, False, ("", 4)
        if not channel.applier:
            self.drop_relay()
        yield
        self.start_receiver()
        channel.applier |= start_applier

    def last_logged(self):
        return parse(str(self.logged).split(",")[-1])

    def drop_relay_log(self):
        yield from self.stop_replication()
        self.drop_relay()

    def restart_receiver(self, acknowledge, only_beside_applier):
        yield from self.stop_receiver()
        if only_beside_applier and not (self.channel and self.channel.applier):
            return
        self.replica_on = acknowledge
        yield
        self.start_receiver()

    def stop_acknowledging(self):
        yield from self.stop_receiver()
        self.replica_on = False

    def lead(self, acks, forget_source):
        if forget_source:
            yield from self.forget_source()
        self.replica_on = False
        yield
        if acks and self.source_on and self.is_lax and self.waiting:
            raise ServerError("error", "commits wait for an acknowledgement")
        if acks:
            self.wait_count, self.source_on, self.tampered_with, self.is_lax = acks, True, False, False

    def release_received(self, received):
        if self.waiting and received.reaches(self.logged):
            self.unacknowledged += 1
            self.release(self.waiting[0].index)
        yield

    def forget_source(self):
        if self.backup_lock:
            # MySQL's coordinator has been killed by then.
            if self.channel and self.flavor == "mysql":
                self.channel.applier = False
            raise ServerError("error", "the instance is locked for backup", 3857)
        yield from self.stop_replication()
        self.channel = None

    def make_read_only(self):
        for _ in range(10):
            if not (self.waiting or self.disk_full):
                self.read_only = True
                return
            yield 0.1
        raise ServerError("error", "Lock wait timeout exceeded", 1205)

    def make_writable(self, boot):
        if boot != self.boot:
            raise ServerError("closed", "it has restarted")
        self.read_only = self.offline = False
        yield

    def relax_syncing(self, boot):
        if boot != self.boot:
            raise ServerError("closed", "it has restarted")
        yield
        self.synced_rows = set(self.rows) if self.synced_rows is None else self.synced_rows
        self.world.on_step()

    def restore_syncing(self, boot):
        if boot != self.boot:
            raise ServerError("closed", "it has restarted")
        yield
        self.synced_rows = None

    def lock_out(self, account):
        self.locked.add(account)
        yield
        self.links = {replica: link for replica, link in self.links.items() if self.world.account(replica) != account}

    def replace_binlog_state(self, gtids, primary, detached, was_reset):
        yield from self.stop_replication()
        if not self.logged.in_streams_of(gtids) <= gtids | primary:
            raise ServerError("error", "the errant set has changed")
        applied = self.position if self.channel or not (self.logged - gtids or was_reset) else EMPTY
        self.restart_binlog(((self.logged | applied) - gtids) | primary.in_streams_of(gtids))
        if detached:
            self.position = self.last_logged() if self.logged else EMPTY
        else:
            yield
            self.start_receiver()
            self.channel.applier = True

    def undo(self, plan, transactions):
        yield from self.stop_replication()
        self.channel = None
        yield
        if self.undone != plan.id:
            self.rows -= {transaction.row for transaction in transactions}
            self.undone = plan.id

    def set_gtid_state_back(self, plan):
        before, after = parse(plan.executed_before), parse(plan.executed_after)
        if self.undone != plan.id:
            raise CannotRewind("not_undone")
        if self.logged != after:
            if not self.logged <= before:
                raise CannotRewind("gtids_changed", gtids=str(self.logged))
            self.restart_binlog(EMPTY)
            yield
            self.restart_binlog(after)
        if self.flavor == "mariadb" and not self.position <= after:
            self.position = self.last_logged()

    def become_copy_of(self, donor):
        committed = donor.status().executed
        unseen = {one.transaction.row for one in donor.waiting} if self.flavor == "mysql" else set()
        self.rows, self.locked, self.journal_epoch = donor.rows - unseen, set(donor.locked), donor.journal_epoch
        self.channel, self.event_is_enabled, self.unlogged_rows = None, donor.event_is_enabled, set()
        self.restart_binlog(committed if self.flavor == "mysql" else EMPTY)
        self.position = donor.last_logged() if self.flavor == "mariadb" else EMPTY
