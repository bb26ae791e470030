"""Stories with a timing that chance hardly ever brings about."""

import asyncio

import pytest

from tests.simulation.faults import Faults
from tests.simulation.run import simulate, until, what_is_not_whole
from tests.simulation.world import FAILURE_TIMEOUT
from tillerman_controller.cluster import controls, requests
from tillerman_controller.model.operation import Request


def played(script, flavor=None, size=3):
    """Play it in the first five worlds that fit, each with an account for every replica and one ack."""
    outcomes = []

    async def play(world):
        settings = world.settings
        accounts = {settings.replication_account(name) for name in settings.servers}
        is_plain = (settings.acks, settings.without_ackers) == (1, "degrade") and flavor in (None, world.flavor)
        if is_plain and len(accounts) == size == len(world.servers):
            outcomes.append(None)
            await script(world)

    for seed in range(1000):
        failure, story = simulate(seed, play)
        assert failure is None, "\n".join([repr(failure), *story])
        if len(outcomes) == 5:
            return
    pytest.fail("too few worlds fit")


async def start(world, **settings):
    world.settings = world.settings.model_copy(update=settings)
    world.start_controller()
    await until_whole(world)


async def until_whole(world):
    await until(world, lambda: what_is_not_whole(world))


async def moment(holds):
    async with asyncio.timeout(100 * FAILURE_TIMEOUT):
        while not holds():
            await asyncio.sleep(0.001)


def cut(world, name, *others):
    world.cuts |= {frozenset((name, other)) for other in others or ["ctl", "proxy", *world.servers] if other != name}


def test_fence_command_runs_when_an_acker_is_lost_during_the_failover():
    async def script(world):
        async def power_off(_arguments, variables, *_):
            world.servers[variables["TILLERMAN_SERVER"]].crash()

        world.run_command = power_off
        await start(world, fence=["power-off"])
        await requests.control(world.cluster, lambda s: controls.pause(s, "dba", "", 3600))
        # So that the loss which is accepted below is of no write.
        cut(world, "db3", "db1")
        await moment(lambda: world.servers["db2"].status().has_received(world.servers["db3"].status().received))
        cut(world, "db1")
        await asyncio.sleep(3 * FAILURE_TIMEOUT)
        request = Request(by="dba", to=None, accept_data_loss=True)
        Faults(world).request(lambda cluster: requests.operate(cluster, "failover", request, False))
        await moment(lambda: world.stored.operation)
        cut(world, "db3", "ctl")
        await moment(lambda: world.stored.primary == "db2")
        assert not world.servers["db1"].up

    played(script)


def test_lock_that_a_copy_took_along_is_lifted_though_the_primary_has_lifted_its_own():
    async def script(world):
        may_end = asyncio.Event()

        async def copy(_, recipient):
            # A rebuild_command may copy the primary, whichever donor it is given.
            donor = world.primary
            await moment(lambda: donor.locked)
            recipient.become_copy_of(donor)
            await may_end.wait()

        world.copy = copy
        await start(world)
        Faults(world).ask("rebuild", "db2")
        await moment(lambda: "db2" in world.stored.rebuilds.half_done)
        cut(world, "db3")
        await moment(lambda: world.servers["db2"].locked)
        world.cuts.clear()
        await moment(lambda: "db1" not in world.stored.protection.locks)
        may_end.set()
        await until_whole(world)
        assert not world.servers["db2"].locked

    played(script, size=4)


def test_primary_whose_fence_was_cut_short_takes_clients_again():
    async def script(world):
        # The fence runs beside the failover, which this hook keeps from its commit point.
        world.run_command = lambda *_: asyncio.Event().wait()
        await start(world, before_promotion=["wait"])
        primary = world.primary
        primary.disk_full = True
        await asyncio.sleep(3 * FAILURE_TIMEOUT)
        Faults(world).ask("failover", None)
        await moment(lambda: primary.offline)
        world.kill_controller()
        await asyncio.sleep(FAILURE_TIMEOUT)
        primary.disk_full, primary.late = False, []
        world.start_controller()
        await until_whole(world)
        assert (world.primary, primary.offline) == (primary, False)

        # Until the controller has seen it online, offline_mode still looks like the fence.
        await moment(lambda: not world.cluster.state.tenure.fence_begun)
        primary.offline = True
        await moment(lambda: "offline_mode:" in world.story[-1])
        await asyncio.sleep(10 * FAILURE_TIMEOUT)
        assert primary.offline

    played(script, "mysql")


def test_primary_that_restarts_just_before_it_is_opened_is_not_opened_without_semi_sync():
    async def script(world):
        await start(world)
        primary, wire = world.primary, world.cluster.databases["db1"]
        make_writable, opened_with = wire.make_writable, []

        async def restart_first(*arguments):
            if primary.boot == 2:
                primary.crash()
                primary.start()
            await make_writable(*arguments)
            opened_with.append(primary.source_on)

        wire.make_writable = restart_first
        primary.crash()
        primary.start()
        await moment(lambda: opened_with)
        assert opened_with == [True]

    played(script)


def test_replica_is_put_right_though_its_source_has_never_answered():
    async def script(world):
        servers, last = world.settings.servers, world.servers["db3"]
        chained = servers | {"db3": servers["db3"].model_copy(update={"source": "db2"})}
        world.settings = world.settings.model_copy(update={"servers": chained})
        world.start_controller()
        await moment(
            lambda: last.channel and last.channel.source.name == "db2" and not world.stored.channels.interrupted
        )
        world.kill_controller()
        cut(world, "db2", "ctl")
        last.channel.heartbeat_period = 30
        world.start_controller()
        await moment(lambda: last.channel.heartbeat_period < 30)

    played(script, size=4)


def test_candidate_with_no_source_that_goes_silent_once_it_is_chosen_has_the_failover_undone():
    async def script(world):
        async def hook(*_):
            cut(world, "db2", "ctl")
            await asyncio.sleep(2 * FAILURE_TIMEOUT)

        world.run_command = hook
        await start(world, before_promotion=["hook"])
        await requests.control(world.cluster, lambda s: controls.pause(s, "dba", "", 3600))
        world.primary.crash()
        await asyncio.sleep(FAILURE_TIMEOUT)
        world.servers["db2"].disconnect()
        world.servers["db2"].channel = None
        await requests.operate(world.cluster, "failover", Request(by="dba", to="db2", accept_data_loss=True), False)
        await moment(lambda: any("failover_rolled_back" in line for line in world.story))

    played(script)


@pytest.mark.parametrize("victim", ["controller", "candidate", "both"])
@pytest.mark.parametrize("after", [0, 0.005, 0.015, 0.05, "restoring", "restored"])
def test_crash_at_any_moment_of_a_catch_up_loses_nothing_and_leaves_no_server_relaxed(victim, after):
    async def script(world):
        await start(world, evict_after=3600)
        old, *replicas = world.servers.values()
        for replica in replicas:
            replica.blocked = True
        await moment(lambda: all(len(replica.channel.relay) > 80 for replica in replicas))
        old.crash()
        for replica in replicas:
            replica.blocked = False
        await moment(lambda: world.stored.channels.relaxed)
        [candidate] = (world.servers[name] for name in world.stored.channels.relaxed)
        if isinstance(after, str):
            await moment(
                lambda: not candidate.channel.relay and (after == "restoring" or candidate.synced_rows is None)
            )
        else:
            await asyncio.sleep(after)
        was_unsynced = candidate.synced_rows is not None
        if victim != "candidate":
            world.kill_controller()
        if victim != "controller":
            candidate.crash()
            candidate.start()
        world.start_controller()
        if victim == "controller":
            await moment(lambda: world.primary is not old)
        elif was_unsynced:
            await moment(lambda: candidate.name in world.stored.history.strangers)
        old.start()
        await until(world, lambda: what_is_not_whole(world), Faults(world).mend)
        written = set(world.acknowledged)
        await moment(lambda: all(written <= server.rows for server in world.servers.values()))

    played(script)


def test_new_primary_that_a_backup_keeps_closed_hands_over_and_nobody_is_needed():
    async def script(world):
        servers = {name: one.model_copy(update={"priority": 100}) for name, one in world.settings.servers.items()}
        await start(world, rejoin="rewind", servers=servers)
        old = world.primary
        cut(world, old.name)
        await moment(lambda: world.primary is not old)
        (locked := world.primary).backup_lock = True
        await moment(lambda: world.primary is not locked)
        locked.backup_lock = False
        world.cuts.clear()
        await until_whole(world)

    played(script, "mysql")


@pytest.mark.parametrize("step", ["read_only", "apply", "revoke"])
def test_primary_that_goes_silent_for_good_in_a_switchover_is_failed_over(step):
    async def script(world):
        servers = {name: one.model_copy(update={"priority": 100}) for name, one in world.settings.servers.items()}
        await start(world, servers=servers)
        old = world.primary

        async def unplug():
            await moment(lambda: (running := world.cluster.state.operation) and running.has_begun(step))
            cut(world, old.name)

        await asyncio.gather(unplug(), requests.operate(world.cluster, "switchover", Request(by="dba"), False))
        await moment(lambda: world.primary is not old and not world.primary.read_only)
        assert any("switchover_rolled_back" in line for line in world.story)

    played(script)
