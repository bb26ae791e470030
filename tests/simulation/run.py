"""One seed: overlapping faults, then a person who mends things, then a cluster that must be whole."""

import asyncio
import contextlib
from functools import partial

import async_solipsism
import structlog

from tests.simulation.world import FAILURE_TIMEOUT, World
from tillerman_controller import requests
from tillerman_controller.decide import controls, readiness
from tillerman_controller.state import Request
from tillerman_controller.store.interface import Deposed
from tillerman_core.errors import Refused
from tillerman_service.tasks import now

RECOVERY_SECONDS = 100 * FAILURE_TIMEOUT


class Faults:
    def __init__(self, world):
        self.world, self.dice = world, world.dice
        self.over = False

    def for_a_while(self, undo):
        self.world.later(
            FAILURE_TIMEOUT * self.dice.choice((0.1, 0.5, 1.2, 1.5, 3, 6)) * (0.5 + self.dice.random()), undo
        )

    def strike(self):
        world, dice = self.world, self.dice
        primary = world.primary
        replica = dice.choice([server for server in world.servers.values() if server is not primary])
        everyone = ["ctl", "proxy", *world.servers]
        replicas = [name for name in world.servers if name != primary.name]
        faults = [
            (6, self.crash, primary),
            (3, self.freeze, primary),
            (5, self.cut, primary.name, everyone),
            (4, self.flap, primary.name, replicas),
            (1, self.cut, primary.name, ["ctl"]),
            (2, self.cut, primary.name, replicas),
            (1, self.fill_disk, primary),
            (1, self.turn_semi_sync_off, primary),
            (4, self.crash, replica),
            (1, self.freeze, replica),
            (3, self.cut, replica.name, ["ctl"]),
            (4, self.cut, replica.name, [primary.name]),
            (1, self.cut, replica.name, everyone),
            (4, self.slow_down, replica),
            (5, self.lose_the_only_holder, replica),
            (2, self.block_applier, replica),
            (2, self.plant_errant, replica),
            (2, self.kill_controller),
            (1, self.cut, "ctl", everyone),
            (1, self.cut, "ctl", ["proxy"]),
            (4, self.ask, "switchover", replica.name),
            (1, self.ask, "failover", None),
            (1, self.ask, "rebuild", replica.name),
            (1, self.maintain, replica.name),
            (1, self.cancel),
        ]
        [(_, fault, *arguments)] = dice.choices(faults, [weight for weight, *_ in faults])
        world.tell(f"{fault.__name__} {arguments}")
        fault(*arguments)

    def on_step(self):
        """Each step of an operation is a moment for bad luck."""
        luck = 1 if self.over else self.dice.random()
        if luck < 0.08:
            self.world.tell("kill_controller")
            self.kill_controller()
        elif luck < 0.16:
            self.strike()
        elif luck < (0.6 if self.world.stored.operation.steps[-1].name == "revoke" else 0.24):
            self.world.tell("mend every link")
            self.world.cuts.clear()

    def on_new_proof(self):
        """If the controller has just believed something too soon, now is when it shows."""
        if not self.over and self.dice.random() < 0.2:
            self.world.tell("crash the primary")
            self.crash(self.world.primary)

    def slow_down(self, server):
        server.slow = True
        self.world.later(FAILURE_TIMEOUT * 8, partial(setattr, server, "slow", False))

    def lose_the_only_holder(self, holder):
        for server in self.world.servers.values():
            if server not in (holder, self.world.primary):
                self.slow_down(server)
        self.block_applier(holder)
        ways = [
            partial(self.maintain, holder.name),
            partial(self.crash, holder),
            partial(self.cut, holder.name, ["ctl"]),
        ]
        self.world.later(FAILURE_TIMEOUT / 2, self.dice.choice(ways))

    def crash(self, server):
        server.crash()
        self.for_a_while(server.start)

    def freeze(self, server):
        server.frozen = True
        self.for_a_while(partial(setattr, server, "frozen", False))

    def cut(self, name, others):
        pairs = {frozenset((name, other)) for other in others if other != name}
        self.world.cuts |= pairs
        self.for_a_while(partial(self.world.cuts.difference_update, pairs))

    def flap(self, name, replicas):
        """The primary is back for its replicas just as the controller gives up on it."""
        pairs = {frozenset((name, other)) for other in ["ctl", "proxy", *replicas]}
        self.world.cuts |= pairs
        mended = {frozenset((name, other)) for other in replicas}
        self.world.later(
            FAILURE_TIMEOUT * self.dice.uniform(1.05, 1.3), partial(self.world.cuts.difference_update, mended)
        )
        self.world.later(FAILURE_TIMEOUT * 3, partial(self.world.cuts.difference_update, pairs))

    def block_applier(self, server):
        server.blocked = True
        self.for_a_while(partial(setattr, server, "blocked", False))

    def fill_disk(self, server):
        server.disk_full = True
        self.world.later(FAILURE_TIMEOUT * 1.3, partial(self.ask, "failover", None))
        self.world.later(FAILURE_TIMEOUT * self.dice.choice((1, 4)), partial(setattr, server, "disk_full", False))

    def turn_semi_sync_off(self, server):
        if server.running and server.source_on and self.world.stored.protected:
            server.tampered_with = True
            server.stop_waiting_for_acks()

    def plant_errant(self, server):
        world, operation = self.world, self.world.stored.operation
        # No check can see a write that comes after it, so the candidate is spared at the very end.
        if server.running and not server.source_on and not (operation and operation.target == server.name):
            is_data = self.dice.random() < 0.5
            world.planted.append(
                (server, server.commit("app" if is_data else "flush", row=next(world.rows) if is_data else None))
            )

    def kill_controller(self):
        if self.world.deposing:
            # It freezes a moment later, and so in the middle of whatever the step does.
            self.world.later(self.dice.random() * 0.03, self.depose)
            return
        self.world.kill_controller()
        self.for_a_while(self.world.start_controller)

    def depose(self):
        world = self.world
        frozen = world.freeze_controller()
        world.later(FAILURE_TIMEOUT / 2, world.start_controller)
        world.later(FAILURE_TIMEOUT / 2, partial(self.for_a_while, frozen.thawed.set))

    def request(self, call):
        async def quietly(cluster):
            with contextlib.suppress(Refused, Deposed):
                await call(cluster)

        if cluster := self.world.cluster:
            task = self.world.spawn(quietly(cluster))
            self.world.controller.add_done_callback(lambda _: task.cancel())

    def ask(self, kind, to, gtids=None):
        self.request(
            lambda cluster: requests.operate(cluster, kind, Request(by="dba", to=to, accept_errant=gtids), False)
        )

    def control(self, change):
        self.request(lambda cluster: requests.control(cluster, change))

    def maintain(self, name):
        self.control(lambda s: controls.begin_maintenance(s, Request(by="dba", to=name), "patch", 3 * FAILURE_TIMEOUT))

    def cancel(self):
        if operation := self.world.stored.operation:
            self.request(lambda cluster: requests.cancel(cluster, operation.id, "dba"))


def what_is_not_whole(world):
    if world.cluster is None:
        return "there is no controller"
    s = world.cluster.situation()
    if reasons := readiness.assess(s).reasons:
        return "; ".join(reasons)
    if (
        s.state.errant
        or s.state.maintenance
        or s.state.rebuilds
        or s.state.locks
        or set(s.state.ackers) != set(s.others)
    ):
        return f"not every server is in service: {s.state}"
    writable = [server.name for server in world.servers.values() if not server.read_only]
    if not writable == [s.state.primary] == list(world.proxy.live.writers):
        return f"{writable} are writable, and the proxy writes to {world.proxy.live.writers}"
    return None


async def until(world, waits_for, meanwhile=lambda: None):
    deadline = now() + RECOVERY_SECONDS
    while waiting := waits_for():
        world.check(now() < deadline, "healed", f"the cluster does not heal: {waiting}")
        meanwhile()
        await asyncio.sleep(FAILURE_TIMEOUT / 2)


async def play(world):
    faults = Faults(world)
    world.start_controller()
    await until(world, lambda: what_is_not_whole(world))
    world.on_step, world.on_new_proof = faults.on_step, faults.on_new_proof
    for _ in range(world.dice.randint(2, 6)):
        faults.strike()
        await asyncio.sleep(FAILURE_TIMEOUT * world.dice.choice((0, 0.1, 0.3, 1, 2, 4)) * world.dice.random() * 2)
    faults.over = True

    def mend_errant_replicas():
        """Only what tillerman leaves to a person by design."""
        for name, note in world.stored.errant_notes.items():
            if name not in world.stored.quarantined and name not in world.stored.rebuilds and note.finding:
                kind = "errant_repair" if note.finding.effect == "no_data" else "rebuild"
                request = Request(by="dba", to=name, accept_data_loss=True)
                faults.request(
                    lambda cluster, kind=kind, request=request: requests.operate(cluster, kind, request, False)
                )
                return

    def is_calm():
        return not (
            world.cuts
            or any(not one.running or one.blocked or one.slow or one.disk_full for one in world.servers.values())
        )

    await until(world, lambda: what_is_not_whole(world) or (not is_calm() and "a fault lasts"), mend_errant_replicas)
    primary = world.primary
    written, acknowledged = set(primary.rows), len(world.acknowledged)
    world.check(world.acknowledged <= written, "lost", f"{primary} ends without {world.acknowledged - written}")
    await until(
        world,
        lambda: (
            [server for server in world.servers.values() if not written <= server.rows <= world.primary.rows]
            or (len(world.acknowledged) == acknowledged and "no write succeeds")
        ),
        mend_errant_replicas,
    )


async def _simulate(seed, play):
    world = World(abs(seed), deposing=seed < 0)
    world.spawn(world.run())
    await asyncio.wait([world.spawn(play(world)), world.failure], return_when=asyncio.FIRST_COMPLETED)
    await asyncio.sleep(0)
    failure = world.failure.result() if world.failure.done() else None
    return failure, list(world.story)


def simulate(seed, play=play):
    """What went wrong, or None; and the story. Under a negative seed, controllers freeze and are replaced."""
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(50))
    with asyncio.Runner(loop_factory=async_solipsism.EventLoop) as runner:
        return runner.run(_simulate(seed, play))
