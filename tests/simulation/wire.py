"""The controller's connection to a modelled server: delays, deadlines, and statements that land late."""

import asyncio
import contextlib
from dataclasses import replace
from functools import reduce
from operator import or_

from tests.simulation.servers import IDLE_CLIENT, PERSON, parse
from tests.simulation.sessions import session_on
from tillerman_core.database import Housekeeping, Relaxed
from tillerman_core.gtid import EMPTY
from tillerman_core.observation import JournalRow, ServerError
from tillerman_core.rewind import CannotRewind, RewindPlan, RowComparison
from tillerman_core.topology import Preparedness
from tillerman_core.transactions import Extract
from tillerman_mysql.connection import Login
from tillerman_mysql.sessions import Sessions
from tillerman_service.tasks import now

CHANGE_TIMEOUT, COMMIT_TIMEOUT = 2.0, 0.8
STEP = 0.005


def at_once(statement):
    statement()
    yield


class Wire:
    def __init__(self, world, server, term):
        self.world, self.server, self.term = world, server, term
        self.watched_boot, self.journal, self.binlog_closed_in = None, None, None
        # The product's own, for the way in which it opens a connection. Its login leads back here.
        self.product = Sessions("main", Login(self, "tillerman", ""), world.watch_timeout, term.leader_lease, "")
        self.guard, self.connecting = lambda: None, asyncio.Lock()

    async def arrive(self, deadline):
        """Return when the server hears us."""
        server = self.server
        await asyncio.sleep(STEP if self.world.dice.random() < 0.9 else STEP * self.world.dice.randint(2, 12))
        while not self.world.reaches("ctl", server.name) or (server.up and server.frozen):
            if now() >= deadline:
                raise ServerError("silent", "no answer")
            await asyncio.sleep(0.04)
        if not server.up:
            raise ServerError("refused", "connection refused")

    async def _connect(self):
        """As a real one does before its first change, and after its connection has been ended."""
        server, term = self.server, self.term
        async with self.connecting:
            if not self.world.deposing or term.number in server.connected_terms:
                return
            server.connected_terms.add(term.number)
            try:
                self.guard = (await self.product._open(CHANGE_TIMEOUT)).connection.guard
            except BaseException:
                server.connected_terms.discard(term.number)
                raise
            server.newest_term = max(server.newest_term, term.number)

    async def send(self, deadline):
        """The controller may freeze between its last look at its lease and the statement."""
        server, term = self.server, self.term
        if not self.world.deposing:
            return await self.arrive(deadline)
        self.guard()
        self.world.check(now() < term.lease.ends_at, "deposed", f"a former leader sends {server} a change")
        await self.arrive(deadline)
        await term.thawed.wait()
        if term.number not in server.connected_terms:
            raise ServerError("closed", "the connection was closed")
        return self.world.check(term.number >= server.newest_term, "deposed", f"a former leader changes {server}")

    async def _change(self, statements):
        server, deadline = self.server, now() + CHANGE_TIMEOUT
        await self.arrive(now() + self.world.watch_timeout)
        await self.term.thawed.wait()
        await self._connect()
        self.guard()
        # The change lock: an earlier statement has landed by now, or never will.
        server.late, boot = [], server.boot
        if server.closing and server.closing[0] != PERSON:
            server.closing = None
        while True:
            server.late = [statements]
            await self.send(deadline)
            if server.boot != boot or now() > deadline:
                raise ServerError("closed", "the connection was closed")
            if not server.late:
                raise ServerError("closed", "its answer was lost")
            server.late = []
            pause = next(statements, "done")
            if not self.world.is_heard(server.name, "ctl"):
                await asyncio.sleep(deadline - now())
                raise ServerError("silent", "no answer")
            if pause == "done":
                return server.status()
            await asyncio.sleep(pause or 0)

    async def status(self):
        try:
            await self.arrive(now() + self.world.watch_timeout)
        except ServerError:
            self.watched_boot = None
            raise
        if self.watched_boot != self.server.boot:
            self.watched_boot, self.journal = self.server.boot, self.server.journal or JournalRow(0, "")
        status = replace(
            self.server.status(),
            journal_epoch=self.journal.epoch,
            journal_primary=self.journal.primary,
            # The watcher finds that out on a read-only server, and a row on any other.
            binlog_closed=self.server.binlog_closed
            and (self.binlog_closed_in == self.server.boot or self.server.read_only),
        )
        if self.world.dice.random() < 0.05:
            await asyncio.sleep(STEP * self.world.dice.randint(1, 12))
        return status

    async def idle(self):
        await asyncio.get_running_loop().create_future()

    async def claim(self):
        await self._change(iter(()))

    async def stop_receiver(self, *, may_be_silent=True):
        return await self._change(self.server.stop_receiver())

    async def wait_until_applied(self, gtids, seconds):
        until = now() + seconds
        while not (status := await self._change(iter(()))).has_applied(gtids) and now() < until:
            await asyncio.sleep(0.02)
        return status

    async def attach(self, upstream, *, acknowledge, start_applier, history=EMPTY, was_reset=False):
        source = self.world.servers[upstream.host]
        await self._change(self.server.attach(source, upstream, acknowledge, start_applier, history, was_reset))

    async def drop_relay_log(self):
        await self._change(self.server.drop_relay_log())

    async def restart_receiver(self, *, acknowledge, only_beside_applier):
        await self._change(self.server.restart_receiver(acknowledge, only_beside_applier))

    async def stop_acknowledging(self):
        await self._change(self.server.stop_acknowledging())

    async def lock_out(self, account):
        await self._change(self.server.lock_out(account))

    async def let_in(self, account):
        await self._change(at_once(lambda: self.server.locked.discard(account)))

    async def lead(self, acks, *, forget_source):
        await self._change(self.server.lead(acks, forget_source))

    async def stop_waiting_for_acks(self):
        await self._change(at_once(self.server.stop_waiting_for_acks))

    async def make_writable(self, boot):
        await self._change(self.server.make_writable(boot))

    async def make_read_only(self):
        return replace(await self._change(self.server.make_read_only()), binlog_closed=self.server.binlog_closed)

    async def has_closed_its_binlog(self):
        with contextlib.suppress(ServerError):
            await self.arrive(now() + self.world.watch_timeout)
            if self.server.binlog_closed:
                self.binlog_closed_in = self.server.boot
                return True
        return False

    async def fence(self):
        await self._change(iter(()))
        await session_on(self).fence(lambda: contextlib.nullcontext(session_on(self)))

    async def close_clients(self):
        def until_gone():
            self.server.kill(IDLE_CLIENT)
            # A session stays in the list until its last commit has been acknowledged.
            while self.server.waiting:
                yield 0.01

        return await self._change(until_gone())

    async def release_received(self, received):
        await self._change(self.server.release_received(received))

    async def obstacle_to_leading(self, *, beside_changes):
        await (self._ask() if beside_changes else self._change(iter(())))
        return "is locked for a backup" if self.server.backup_lock else ""

    async def try_login(self, upstream):
        await self._ask()
        return "accepted" if upstream.password == self.world.password else "refused"

    async def preparedness(self, followers, heartbeat_table):
        return Preparedness({}, self.world.has_heartbeat)

    async def switch_events(self, events, *, on):
        await self._change(at_once(lambda: setattr(self.server, "event_is_enabled", on)) if events else iter(()))

    async def read_schedule_afresh(self):
        return await self._change(iter(()))

    async def replace_binlog_state(self, gtids, primary, *, detached, was_reset):
        await self._change(self.server.replace_binlog_state(gtids, primary, detached, was_reset))

    async def _commit(self, kind, even_if_read_only=True, **details):
        deadline, told = now() + COMMIT_TIMEOUT, []
        if self.world.deposing:
            await self.arrive(deadline)
            await self._connect()
        await self.send(deadline)
        if self.server.shows_read_only and not even_if_read_only:
            return None
        if self.server.binlog_closed:
            self.binlog_closed_in = self.server.boot
        # Two of MariaDB's commit groups that wait keep a third out of the binlog.
        is_kept_out = self.server.flavor == "mariadb" and len(self.server.waiting) > 1
        if not (self.server.disk_full or self.server.closing or is_kept_out):
            self.server.commit(kind, lambda: told.append(True), user="tillerman", **details)
        while True:
            await self.arrive(deadline)
            if told:
                return self.server.status().executed
            if now() > deadline:
                raise ServerError("silent", "no answer")
            await asyncio.sleep(0.015)

    async def write_journal(self, cluster, epoch, primary):
        return await self._commit("housekeeping", epoch=epoch)

    async def write_barrier(self):
        return await self._commit("housekeeping")

    async def write_probe(self):
        await self._commit("housekeeping", even_if_read_only=False)

    async def commit_empty_transactions(self, gtids):
        for gtid in map(parse, gtids.each_mysql_gtid()):
            if not gtid <= self.server.logged:
                await self._commit("empty", gtid=gtid)

    async def _ask(self):
        await self.arrive(now() + self.world.watch_timeout)

    async def rotate_binlog(self):
        """The models have no files."""

    async def rotate_large_logs(self, source, limit):
        return False

    async def syncing_to_restore(self):
        return Relaxed((await self._change(iter(()))).boot, {"sync_binlog": 1})

    async def relax_syncing(self, relaxed):
        await self._change(self.server.relax_syncing(relaxed.boot))

    async def restore_syncing(self, relaxed):
        return await self._change(self.server.restore_syncing(relaxed.boot))

    async def switchover_blockers(self, longer_than):
        await self._ask()
        return []

    async def read_transactions(self, gtids, known, heartbeat_table, save_to=None):
        await self._ask()
        found = self._logged(gtids, known)
        gone = gtids
        for one in found:
            gone -= one.gtid
        kinds = {one.kind for one in found}
        effect = "data" if gone or "app" in kinds else "housekeeping" if "housekeeping" in kinds else "no_data"
        return Extract((), len(found), effect, gone)

    async def first_overtaken_write(self, status, known, heartbeat_table):
        """The person here promotes only a server that has applied everything."""
        await self._ask()

    async def read_housekeeping(self, heartbeat_table, server_id):
        await self._ask()
        return Housekeeping([], [], set())

    async def write_housekeeping(self, heartbeat_table, server_id, rows):
        await self._change(iter(()))

    def _logged(self, gtids, known):
        return [one for one in self.server.binlog if one.gtid <= gtids and not one.gtid <= known]

    async def plan_rewind(self, gtids, known, heartbeat_table):
        await self._ask()
        executed, known = self.server.logged, known.in_streams_of(gtids) if gtids.flavor == "mariadb" else EMPTY
        if not gtids <= executed:
            raise ServerError("error", "it cannot undo what it has not executed")
        found = self._logged(gtids, known)
        if not gtids <= reduce(or_, (one.gtid for one in found), EMPTY):
            raise CannotRewind("purged", gtids=str(gtids))
        if any(one.kind == "flush" for one in found):
            raise CannotRewind("ddl", gtid=str(gtids), verb="FLUSH")
        states = map(str, (gtids, known, executed, (executed - gtids) | known))
        return RewindPlan(repr(found), *states, f"{found[0].boot:03}", 4, heartbeat_table, len(found), 0, (), False)

    async def sign_of_an_answer(self, plan):
        """Only the signs that always show. Whether a client was told OK is for the controller to work out."""
        await self._ask()
        boots = {one.boot for one in self._logged(parse(plan.gtids), parse(plan.known))}
        return "no crash came just after them" if len(boots) > 1 or self.server.boot in boots else ""

    async def undo_transactions(self, plan):
        world, found = self.world, self._logged(parse(plan.gtids), parse(plan.known))
        known_of = world.acknowledged & {one.row for one in found}
        world.check(not known_of, "lost", f"{self.server} undoes the acknowledged writes {known_of}")
        await self._change(self.server.undo(plan, found))

    async def rewind_gtid_state(self, plan):
        await self._change(self.server.set_gtid_state_back(plan))

    async def compare_rewound_rows(self, plan, primary):
        await primary._ask()
        wanted = set(primary.server.rows)
        await asyncio.sleep(0.1)
        await self._ask()
        return RowComparison("equal" if wanted <= self.server.rows else "behind")

    async def forget_rewind(self):
        await self._change(at_once(lambda: setattr(self.server, "undone", None)))

    async def clone_from(self, donor, seconds, rate):
        await self.world.copy(self.world.servers[donor.host], self.server)
        self.server.crash()
        self.world.later(0.2, self.server.start)

    async def clone_progress(self):
        await self._ask()
        return ""

    async def start_afresh(self):
        await self._change(self.server.forget_source())

    def close(self):
        pass


async def open_session(login, *_):
    return session_on(login.address)
