"""The real controller and agent on modelled servers, with the promises checked at every step."""

import asyncio
import contextlib
import itertools
import math
import random
from collections import deque
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from tests.simulation.servers import Server
from tests.simulation.wire import STEP, Wire, open_session
from tillerman_agent import servers as agent_servers
from tillerman_agent.cluster import ClusterAgent
from tillerman_controller.cluster import topologies
from tillerman_controller.cluster.runner import Runner
from tillerman_controller.model.state import ClusterState
from tillerman_controller.operations.cluster import Cluster, Dependencies
from tillerman_controller.store.elections import _Lease, _Term
from tillerman_controller.store.interface import Deposed
from tillerman_core.observation import HeartbeatReading, ServerError
from tillerman_core.proxy import LiveRouting
from tillerman_core.route import Report
from tillerman_core.settings.agent import AgentClusterSettings
from tillerman_core.settings.controller import ClusterSettings
from tillerman_mysql import sessions as real_sessions
from tillerman_service.commands import CommandError
from tillerman_service.tasks import first_of, now

FAILURE_TIMEOUT = 0.4
TICK = 0.02
MIDNIGHT = datetime(2026, 1, 1, tzinfo=UTC)


class BrokenPromise(Exception):
    def __init__(self, promise, message):
        super().__init__(promise, message)
        self.promise = promise


def choose_settings(dice, flavor):
    size = dice.choice((2, 3, 3, 3, 3, 4, 5))
    own_accounts = dice.random() < 0.85
    servers = {
        f"db{number}": {"host": f"db{number}", "replication_user": f"repl{number if own_accounts else ''}"}
        for number in range(1, size + 1)
    }
    if size > 2 and dice.random() < 0.25:
        servers["db3"]["priority"] = "never"
    return ClusterSettings(
        mode="auto",
        user="tillerman",
        password="",
        replication_password="secret",
        servers=servers,
        acks=2 if size > 3 and flavor == "mysql" and dice.random() < 0.7 else 1,
        without_ackers="block" if size > 2 and dice.random() < 0.15 else "degrade",
        rejoin="rebuild",
        rebuild_command=["copy"] if flavor == "mariadb" else None,
        failover_cooldown=0,
        failure_timeout=FAILURE_TIMEOUT,
        evict_after=FAILURE_TIMEOUT * dice.choice((0.5, 2)),
        degrade_after=FAILURE_TIMEOUT * 3,
        drain_timeout=FAILURE_TIMEOUT,
        max_lag=1,
    )


class World:
    def __init__(self, seed, deposing=False):
        self.deposing, self.term = deposing, None
        self.dice = random.Random(seed)
        self.flavor = self.dice.choice(("mysql", "mariadb"))
        self.settings = choose_settings(self.dice, self.flavor)
        self.watch_timeout = FAILURE_TIMEOUT * 0.8
        self.cuts, self.password, self.acknowledged = set(), "secret", set()
        self.one_way_cuts = set()
        self.stored, self.version = ClusterState(), 0
        self.servers = {name: Server(self, int(name[2:]), self.flavor) for name in self.settings.servers}
        self.servers["db1"].read_only = False
        self.has_event = self.servers["db1"].event_is_enabled = self.dice.random() < 0.3
        self.has_heartbeat = self.dice.random() < 0.7
        self.beats = deque(maxlen=3)
        self.failure = asyncio.get_running_loop().create_future()
        self.story = [
            f"{self.flavor}, {len(self.servers)} servers, acks {self.settings.acks}, {self.settings.without_ackers}"
        ]

        self.cluster = self.controller = None
        self.on_step = self.on_new_proof = lambda: None
        self.agent = ClusterAgent("main", AgentClusterSettings(user="agent", password=""), lambda: None)
        self.proxy = Proxy(self)
        self.tasks = set()

        self.rows = itertools.count()
        self.was_told_of_a_next_binlog = False
        self.planted = []
        self.leaders = {}

    def tell(self, line):
        self.story.append(f"{now():7.3f} {line}")

    def check(self, holds, promise, message):
        if not holds and not self.failure.done():
            self.tell(f"BROKEN: {message}")
            self.failure.set_result(BrokenPromise(promise, message))

    def spawn(self, job):
        def ended(task):
            self.tasks.discard(task)
            if not task.cancelled() and task.exception() and not self.failure.done():
                self.failure.set_result(task.exception())

        task = asyncio.ensure_future(job)
        task.add_done_callback(ended)
        self.tasks.add(task)
        return task

    def later(self, seconds, action):
        asyncio.get_running_loop().call_later(seconds, action)

    def reaches(self, one, other):
        return not self.cuts or frozenset((one, other)) not in self.cuts

    def is_heard(self, sender, receiver):
        return (sender, receiver) not in self.one_way_cuts

    def account(self, server):
        return self.settings.replication_account(server.name)

    @property
    def primary(self):
        return self.servers[self.stored.primary or "db1"]

    # The controller

    def start_controller(self):
        if self.controller is None:
            self.term = Term(self)
            self.controller = self.spawn(self._run_controller())

    def kill_controller(self):
        if self.controller:
            self.controller.cancel()
            self.controller = self.cluster = None

    def freeze_controller(self):
        """Its lease runs out, so another may start. It goes on when its term is thawed."""
        term = self.term
        if self.controller:
            term.thawed.clear()
            term.lease.ends_at = now() + FAILURE_TIMEOUT / 2
            self.controller = self.cluster = None
        return term

    async def _run_controller(self):
        with contextlib.suppress(Deposed):
            await self._lead(self.term)

    async def _lead(self, term):
        dependencies = Dependencies(
            store=Store(self, term),
            connect=lambda address: Wire(self, self.servers[address.host], term),
            on_event=lambda _, event: self.tell(f"    {event.kind}: {event.message}"),
            folder=Path("/nonexistent"),
            run_command=self.run_command,
            wall_clock=lambda: MIDNIGHT + timedelta(seconds=now()),
            leader_lease=term.leader_lease,
        )
        runner = Runner(Cluster("main", self.settings, topologies.of(self.settings), dependencies))
        await runner.recover()
        if term is self.term:
            self.cluster = runner.cluster
        await runner.run()

    async def run_command(self, _arguments, variables, *_):
        try:
            await self.copy(self.servers[variables["TILLERMAN_DONOR"]], self.servers[variables["TILLERMAN_SERVER"]])
        except ServerError as error:
            raise CommandError(str(error)) from None

    async def copy(self, donor, recipient):
        for step in range(3):
            if not (donor.running and recipient.running and self.reaches(donor.name, recipient.name)):
                raise ServerError("error", "the copy broke off")
            if step == 0:
                self.check(recipient is not self.primary, "lost", f"the primary, {recipient}, is erased")
                recipient.rows = set()
            await asyncio.sleep(0.1)
        recipient.become_copy_of(donor)

    def note_saved(self, before, state):
        self.leaders[state.epoch] = state.primary
        if before.primary and state.primary != before.primary:
            self._check_promotion(self.servers[before.primary], self.servers[state.primary])
        if state.route != before.route:
            self._push(state.route)
        if state.protection.protected and (
            state.protection.ackers != before.protection.ackers or not before.protection.protected
        ):
            self.on_new_proof()
        operation = state.operation
        if operation and not (before.operation and len(before.operation.steps) == len(operation.steps)):
            self.tell(f"  {operation.kind} to {operation.target}: {operation.steps[-1].name}")
            self.on_step()

    # The promises

    def _check_promotion(self, old, new):
        lost = self.acknowledged - new.rows
        self.check(not lost, "lost", f"{new} is promoted without the acknowledged writes {sorted(lost)}")
        self.check(new.synced_rows is None, "lost", f"{new} is promoted with its syncing relaxed")
        for holder, transaction in self.planted:
            unrepaired = transaction in new.binlog and not transaction.gtid <= old.logged
            self.check(not (holder is new and unrepaired), "errant", f"{new} is promoted with {transaction.gtid}")

    def forget_what_nobody_could_know(self, server):
        """A server that stops logging and restarts before a controller has seen either leaves no trace."""
        standing = self.stored.history.broken
        if not (server.name in self.stored.history.strangers or (standing and standing.server == server.name)):
            self.acknowledged -= server.unlogged_rows
            server.rows -= server.unlogged_rows
        server.unlogged_rows = set()

    def _hear_ok(self, server, row):
        if server.binlog_closed and not (self.was_told_of_a_next_binlog or self.stored.history.broken):
            return  # Until the controller sees it, nothing anywhere shows it.
        if server.tampered_with and (self.stored.protection.protected or server is not self.primary):
            return  # Someone has turned semi-sync off, and the controller has not seen it.
        self.acknowledged.add(row)
        self.check(row in self.primary.rows, "lost", f"{server} acknowledges write {row}, which {self.primary} lacks")

    # Time, and the clients

    async def run(self):
        with (
            patch.object(agent_servers, "HeartbeatReader", self._heartbeat_reader),
            patch.object(real_sessions, "open_session", open_session),
        ):
            await first_of(self._tick(), self._run_agent(), self.agent.watch_servers())

    async def _tick(self):
        chance, everyone = self.dice.random, list(self.servers.values())
        for tick in itertools.count():
            await asyncio.sleep(TICK)
            at = now()
            for server in everyone:
                if not server.running:
                    continue
                server.tick(at, chance)
                if server.late and self.controller is None and chance() < 0.3:
                    self._land(server)
                if server.waiting and tick % 10 == 0:
                    server.retry(server.waiting[0])
                if server.read_only or server.closing or server.offline or server.disk_full or len(server.waiting) > 4:
                    continue
                server.retry_unanswered()
                if self.has_heartbeat and tick % 5 == 0:
                    server.commit("housekeeping")
                # Some clients go through the proxy, and some straight to any server that takes them.
                through_proxy = server.name in self.proxy.live.writers and self.reaches("proxy", server.name)
                if self.stored.journal_epoch and chance() < (0.5 if through_proxy else 0.25):
                    row = next(self.rows)
                    server.commit("app", lambda server=server, row=row: self._hear_ok(server, row), row=row)

    def _land(self, server):
        try:
            next(server.late.pop(), None)
        except ServerError:
            return

    # The agent

    def _push(self, route):
        """A route may overtake another, as when an old connection delivers late."""

        def arrive():
            if self.reaches("ctl", "proxy"):
                self.agent.offer(route, "boot")
                self.spawn(self.agent.reconcile(self.proxy))

        self.later(self.dice.choice((0.005, 0.005, 0.005, 0.3)), arrive)

    async def _run_agent(self):
        while True:
            await asyncio.sleep(0.1)
            linked = self.cluster and self.reaches("ctl", "proxy")
            self.agent.unlinked_since = None if linked else self.agent.unlinked_since or now()
            if linked and self.stored.route and (not self.agent.kept or self.agent.kept.route != self.stored.route):
                self.agent.offer(self.stored.route, "boot")
            await self.agent.reconcile(self.proxy)
            if linked:
                report = Report(proxy_healthy=True, holds_vip=True, clusters={"main": self.agent.report(True)})
                self.cluster.agents.heard("proxy", report)

    def _heartbeat_reader(self, login, *_, **__):
        return HeartbeatReader(self, self.servers[login.address.host])


class Term:
    """One controller's lease. It stands in for etcd, under the product's own check of it."""

    def __init__(self, world):
        self.world, self.number, self.thawed = world, world.term.number + 1 if world.term else 1, asyncio.Event()
        self.thawed.set()
        self.lease = _Lease(self.number, math.inf)
        store = SimpleNamespace(terms={"main": self.number}, key=lambda *_: "leader", client=self)
        self.leader_lease = _Term(store, "main", self.lease, self.number) if world.deposing else None

    async def read(self, _key):
        return [SimpleNamespace(created=self.world.term.number)]


class Proxy:
    def __init__(self, world):
        self.world, self.live, self.newest_route = world, LiveRouting(), (0, 0)

    async def read(self, route):
        return self.live

    async def apply(self, route, routing):
        self.world.check(route.version >= self.newest_route, "route", f"the proxy goes back to route {route.version}")
        self.newest_route = route.version
        readers = {
            group: tuple(n for n, one in own.items() if not one.draining) for group, own in routing.readers.items()
        }
        live = LiveRouting((routing.writer,) if routing.writer and not routing.hold else (), readers)
        self.live, changed = live, live != self.live
        return ["changed"] if changed else []


class Store:
    """Outlives each controller. One that has been killed stores nothing more."""

    def __init__(self, world, term):
        self.world, self.owner, self.term = world, world.controller, term

    async def load(self, cluster):
        return self.world.stored, self.world.version

    async def save(self, cluster, state, version, at, events, operations):
        world = self.world
        await asyncio.sleep(STEP)
        await self.term.thawed.wait()
        if world.controller is self.owner:
            assert version == world.version
            before, world.stored, world.version = world.stored, state, version + 1
            world.note_saved(before, state)
        elif world.deposing:
            raise Deposed("another leads")
        if world.controller is not self.owner and not world.deposing:
            raise asyncio.CancelledError
        return world.version


class HeartbeatReader:
    def __init__(self, world, server):
        self.world, self.server, self.beats = world, server, {}

    async def read(self, heartbeat_late):
        server = self.server
        if not (server.running and self.world.reaches("proxy", server.name)):
            raise ServerError("silent", "no answer")
        if self.world.has_heartbeat and not (server.read_only or server.waiting or server.disk_full):
            self.beats = self.beats | {server.number: MIDNIGHT + timedelta(seconds=now())}
            self.world.beats.append((server, self.beats[server.number], server.logged))
        # A beat is no transaction here. A replica that receives has it once it has all that came before.
        for writer, beat, before in self.world.beats if server.channel and server.channel.link else ():
            if (
                server.channel.source is writer
                and server.channel.applier
                and (server.logged | server.position).reaches(before)
            ):
                self.beats = self.beats | {writer.number: beat}
        return HeartbeatReading(not server.read_only, self.beats, 0.0, journal=server.journal)

    async def log_in_anew(self):
        if not (self.server.running and self.world.reaches("proxy", self.server.name)):
            raise ServerError("silent", "no answer")

    def close(self):
        pass
