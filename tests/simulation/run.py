"""One seed: overlapping faults, then a person who mends things, then a cluster that must be whole."""

import asyncio
import contextlib

import async_solipsism
import structlog

from tests.simulation.faults import Faults
from tests.simulation.world import FAILURE_TIMEOUT, TICK, World
from tillerman_controller.rules import readiness
from tillerman_controller.store.interface import Deposed
from tillerman_service.tasks import first_of, now

RECOVERY_SECONDS = 100 * FAILURE_TIMEOUT


def what_is_not_whole(world):
    if world.cluster is None:
        return "there is no controller"
    s = world.cluster.situation()
    # With one replica and `block`, a successor would have no acker, so that is never ready.
    can_be_ready = len(s.others) > s.settings.acks or s.settings.without_ackers == "degrade"
    if reasons := (readiness.forecast(s).obstacles if can_be_ready else readiness.forecast(s).faults):
        return "; ".join(reasons)
    if (
        s.state.errant.sets
        or s.state.members.maintenance
        or s.state.rebuilds.running
        or s.state.protection.locks
        or s.state.history.strangers
        or set(s.state.protection.ackers) != set(s.others)
    ):
        return f"not every server is in service: {s.state}"
    writable = [server.name for server in world.servers.values() if not server.read_only]
    if not writable == [s.state.primary] == list(world.proxy.live.writers):
        return f"{writable} are writable, and the proxy writes to {world.proxy.live.writers}"
    if [one.name for one in world.servers.values() if one.event_is_enabled] != [s.state.primary] * world.has_event:
        return "the scheduled event does not run on the primary alone"
    if any(one.synced_rows is not None for one in world.servers.values()) or s.state.channels.relaxed:
        return "a server's syncing is relaxed"
    if any(one.channel and one.channel.password != world.password for one in world.servers.values()):
        return "a replica has an old password"
    return None


async def until(world, waits_for, meanwhile=lambda: None):
    deadline = now() + RECOVERY_SECONDS
    while waiting := waits_for():
        world.check(now() < deadline, "healed", f"the cluster does not heal: {waiting}")
        meanwhile()
        await asyncio.sleep(FAILURE_TIMEOUT / 2)


async def play(world):
    faults = Faults(world, by_people=world.dice.random() < 0.7)
    if not faults.by_people or world.dice.random() < 0.7:
        world.settings = world.settings.model_copy(update={"rejoin": "rewind"})
    world.tell(f"rejoin is {world.settings.rejoin}{', and nobody is on call' * (not faults.by_people)}")
    world.start_controller()
    await until(world, lambda: what_is_not_whole(world))
    world.on_step, world.on_new_proof = faults.on_step, faults.on_new_proof
    for _ in range(world.dice.randint(2, 6)):
        faults.strike()
        await asyncio.sleep(FAILURE_TIMEOUT * world.dice.choice((0, 0.1, 0.3, 1, 2, 4)) * world.dice.random() * 2)
    faults.over = True

    def is_calm():
        return not (
            world.cuts
            or world.one_way_cuts
            or any(
                not one.running or one.blocked or one.slow or one.disk_full or one.binlog_closed or one.closing
                for one in world.servers.values()
            )
        )

    await until(world, lambda: what_is_not_whole(world) or (not is_calm() and "a fault lasts"), faults.mend)
    primary = world.primary
    written, acknowledged = set(primary.rows), len(world.acknowledged)
    world.check(world.acknowledged <= written, "lost", f"{primary} ends without {world.acknowledged - written}")
    await until(
        world,
        lambda: (
            [server for server in world.servers.values() if not written <= server.rows <= world.primary.rows]
            or (len(world.acknowledged) == acknowledged and "no write succeeds")
        ),
        faults.mend,
    )
    if world.dice.random() < 0.3:
        await check_that_ready_is_true(world, faults)
    elif not faults.by_people and len(world.servers) > world.settings.acks + 1:
        await check_that_it_heals_around_a_lasting_fault(world, faults)


async def check_that_it_heals_around_a_lasting_fault(world, faults):
    """One server fails for good. The others have to end writable through the proxy, and protected."""

    def what_is_missing():
        primary, status = world.primary, world.cluster.situation()
        takes_writes = primary.running and not (primary.read_only or primary.disk_full)
        if not (takes_writes and world.proxy.live.writers == (primary.name,) and world.reaches("proxy", primary.name)):
            return f"no client can write to {primary}"
        if not (status.state.protection.protected and primary.source_on):
            return "it is unprotected"
        return len(world.acknowledged) < acknowledged + 20 and "no write succeeds"

    await until(world, lambda: what_is_not_whole(world))
    faults.for_good = True
    faults.strike()
    await asyncio.sleep(10 * FAILURE_TIMEOUT)
    acknowledged = len(world.acknowledged)
    await until(world, what_is_missing)


async def check_that_ready_is_true(world, faults):
    """Amid new faults, status says "ready" on a fresh look, and then the primary dies for good."""
    faults.over, world.on_step, world.on_new_proof = False, lambda: None, lambda: None
    for _ in range(world.dice.randint(1, 3)):
        faults.strike()
        await asyncio.sleep(FAILURE_TIMEOUT * world.dice.choice((0, 0.3, 1, 3)) * world.dice.random())
    faults.over = True
    before, cluster, old, epoch = harm(world), world.cluster, world.primary, world.stored.epoch
    if cluster is None or not await first_of(look_afresh(cluster), timeout=2 * FAILURE_TIMEOUT):
        return
    if (forecast := readiness.forecast(cluster.situation())).obstacles or old is not world.primary:
        return
    world.tell(f"status says that {forecast.candidate} would follow; crash the primary")
    old.crash()
    old.start, deadline = lambda: None, now() + RECOVERY_SECONDS / 4
    while world.stored.epoch == epoch or world.primary.read_only:
        # A further fault, which status could not know of, ends the promise.
        if not harm(world) - {(old, "down"), (old, old.boot)} <= before or world.cluster is not cluster:
            return
        if old.running:
            return  # An earlier fault had crashed it already, with a restart to follow. So it is not dead for good.
        world.check(now() < deadline, "ready", f"status was ready, and there is no new primary: {world.stored}")
        await asyncio.sleep(TICK)
    named, promoted = (world.settings.servers[name].priority for name in (forecast.candidate, world.primary.name))
    world.check(promoted == named, "ready", f"{world.primary} is promoted, and is not equal to {forecast.candidate}")


async def look_afresh(cluster):
    with contextlib.suppress(Deposed):
        await cluster.look_afresh()
    # Status shows what the loop has made of it.
    await asyncio.sleep(TICK)


def harm(world):
    servers = world.servers.values()
    return {
        *world.cuts,
        *world.one_way_cuts,
        *((server, server.boot) for server in servers),
        *((server, "down") for server in servers if not server.running),
        *((server, "tampered with") for server in servers if server.tampered_with or server.binlog_closed),
        *world.stored.members.maintenance,
        *(world.cluster.cancellations if world.cluster else ()),
    }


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
