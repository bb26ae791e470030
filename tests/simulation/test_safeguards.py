"""Each story keeps the promises as the product is, and breaks one once its safeguard is taken out of the product."""

import asyncio
import contextlib

import pytest

from tests.simulation.faults import Faults
from tests.simulation.run import until
from tests.simulation.servers import PERSON
from tests.simulation.test_scripts import cut, moment, played, start, until_whole
from tests.simulation.world import FAILURE_TIMEOUT
from tests.unit.clusters import changed, storing
from tillerman_controller.cluster import members, requests
from tillerman_controller.model.operation import Request
from tillerman_controller.model.state import ClusterState
from tillerman_controller.observe.servers import Observer
from tillerman_controller.replication.act import steps
from tillerman_controller.replication.act.failover import Failover
from tillerman_controller.replication.act.switchover import Switchover
from tillerman_controller.replication.decide import (
    acknowledgements,
    adoption,
    barriers,
    commit,
    history,
    passwords,
    promotion,
    protection,
    repair,
    scheduled_events,
)
from tillerman_controller.rules import membership
from tillerman_core.errors import Refused
from tillerman_core.gtid import EMPTY
from tillerman_mysql import mariadb_commits
from tillerman_mysql.dialect import Dialect
from tillerman_mysql.mysql import Mysql
from tillerman_service.tasks import first_of, now

STORIES = {}


def story(flavor, *safeguard, size=3):
    """The safeguard is what to patch, its name, and its stand-in; and as many more such threes as it takes."""

    def register(script):
        STORIES[script.__name__] = (script, flavor, size, safeguard)
        return script

    return register


async def lasting(timeouts):
    await asyncio.sleep(timeouts * FAILURE_TIMEOUT)


async def switch_over(world, to):
    with contextlib.suppress(Refused):
        await requests.operate(world.cluster, "switchover", Request(by="dba", to=to), False)
    await moment(lambda: not world.stored.operation)


async def mended(world):
    await until(world, lambda: world.stored.history.strangers or world.stored.history.broken, Faults(world).mend)
    await until_whole(world)


async def nothing(*_):
    return ""


@story("mariadb", barriers, "probe_to_commit", lambda _: None)
async def primary_that_stops_logging_is_barred(world):
    await start(world)
    await moment(lambda: not world.primary.waiting)
    Faults(world).close_binlog(world.primary)
    await lasting(2)
    assert world.primary.read_only
    await mended(world)


@story("mariadb", Switchover, "_check_has_logged_everything", lambda *_: None)
async def switchover_begins_just_as_the_primary_stops_logging(world):
    await start(world)
    await requests.operate(world.cluster, "switchover", Request(by="dba", to="db2"), False)
    await moment(lambda: not world.primary.waiting)
    old = world.primary
    Faults(world).close_binlog(old)
    world.acknowledged.add(row := next(world.rows))
    old.commit("app", row=row)
    await moment(lambda: not world.stored.operation)
    await lasting(2)
    await mended(world)


@story("mariadb", Failover, "_check_has_logged_everything", nothing)
async def disk_closes_the_binlog_and_then_stalls_the_primary(world):
    await start(world)
    await moment(lambda: not world.primary.waiting)
    old = world.primary
    Faults(world).close_binlog(old)
    world.acknowledged.add(row := next(world.rows))
    old.commit("app", row=row)
    old.disk_full = True
    await moment(lambda: any(": bar_writes" in line for line in world.story))
    await moment(lambda: not world.stored.operation)
    old.disk_full = False
    await lasting(2)
    await mended(world)


@story("mariadb", history, "died_between_binlogs", lambda _: False)
async def primary_stops_logging_and_dies_unseen(world):
    await start(world)
    world.kill_controller()
    await moment(lambda: not world.primary.waiting)
    Faults(world).close_binlog(world.primary)
    await lasting(2)
    world.primary.crash()
    world.start_controller()
    await lasting(5)
    world.primary.start()
    await mended(world)


@story(None, history, "gone_from_primary", lambda _: EMPTY)
async def binlogs_are_reset_while_a_replica_is_down(world):
    await start(world, rejoin="quarantine")
    absent = world.servers["db3"]
    await moment(lambda: world.primary.logged.size() > 30)
    absent.crash()
    await moment(lambda: set(world.stored.protection.ackers) == {"db2"} and not world.primary.waiting)
    reached = world.primary.logged.size()
    Faults(world).reset_binlogs(world.primary)
    await moment(lambda: world.primary.logged.size() > reached + 5)
    absent.start()
    await lasting(5)
    world.primary.crash()
    await lasting(5)
    world.servers["db1"].start()
    await mended(world)


@story(None, history, "_was_reset", lambda *_: False)
async def binlogs_are_reset_just_before_a_crash(world):
    await start(world)
    old = world.primary
    await moment(lambda: old.logged.size() > 30 and not old.waiting)
    Faults(world).reset_binlogs(old)
    old.crash()
    await moment(lambda: world.primary is not old and not world.stored.operation)
    old.start()
    await lasting(5)
    await mended(world)


@story("mariadb", history, "_forget_resets_that_are_over", lambda s: storing(s, reset_as_primary=[]))
async def primary_that_was_reset_becomes_a_replica_again(world):
    await start(world)
    await moment(lambda: world.primary.logged.size() > 700)
    await switch_over(world, "db2")
    await until_whole(world)
    await lasting(2)
    await moment(lambda: not world.primary.waiting)
    Faults(world).reset_binlogs(world.primary)
    await moment(lambda: world.stored.history.broken)
    await mended(world)
    await switch_over(world, "db1")
    assert world.stored.primary == "db1"
    await until_whole(world)


@story(None, Observer, "expect_relay_log", lambda *_: None)
async def relay_logs_are_discarded_while_the_controller_is_away(world):
    await start(world)
    world.kill_controller()
    replicas = [world.servers["db2"], world.servers["db3"]]
    for replica in replicas:
        replica.blocked = True
    await lasting(2)
    world.primary.crash()
    for replica in replicas:
        replica.restart_replication()
        replica.blocked = False
    world.start_controller()
    await lasting(5)
    world.servers["db1"].start()
    await until_whole(world)


@story("mariadb", Dialect, "wait_point", "AFTER_COMMIT")
async def client_retries_on_a_primary_that_is_cut_off(world):
    await start(world)
    await moment(lambda: not world.primary.waiting)
    cut(world, "db1")
    await moment(lambda: world.primary.name != "db1")
    await lasting(1)
    world.cuts.clear()
    await until_whole(world)


@story(None, barriers, "needs_a_barrier_to_reopen", lambda _: False)
async def client_retries_on_a_primary_that_has_restarted_with_its_write(world):
    await start(world)
    old = world.primary
    cut(world, "db1", "db2", "db3")
    await lasting(0.3)
    world.kill_controller()
    old.crash()
    old.start()
    world.start_controller()
    await first_of(moment(lambda: not old.read_only), timeout=3 * FAILURE_TIMEOUT)
    await lasting(0.1)
    old.crash()
    await moment(lambda: world.primary is not old)
    world.cuts.clear()
    old.start()
    await until_whole(world)


async def replace_a_primary_whose_clients_wait(world):
    await start(world)
    cut(world, "db1")
    await moment(lambda: world.primary.name != "db1" and len(world.servers["db1"].waiting) > 4)


async def trust_the_variable(session):
    return not await session.connection.value("SELECT @@super_read_only")


@story("mysql", Mysql, "_may_have_commits_under_way", trust_the_variable)
async def fence_comes_after_a_blocked_read_only(world):
    await replace_a_primary_whose_clients_wait(world)
    world.servers["db1"].begin_closing(PERSON, now() + 3600)
    world.cuts.clear()
    await until_whole(world)


async def close_in_any_order(session, is_doomed, _):
    for client in filter(is_doomed, await session.clients()):
        await session.kill(client.id)


@story("mariadb", mariadb_commits, "close_in_order", close_in_any_order)
async def fence_meets_a_commit_group(world):
    await replace_a_primary_whose_clients_wait(world)
    world.cuts.clear()
    await until_whole(world)


@story("mariadb", acknowledgements, "release_of_received", lambda *_: None, size=2)
async def only_acker_restarts_under_block(world):
    await start(world, without_ackers="block")
    world.servers["db2"].crash()
    await moment(lambda: len(world.primary.waiting) > 4)
    world.servers["db2"].start()
    await until_whole(world)
    await moment(lambda: not world.primary.waiting)


def take_charge_at_once(s, may_degrade=True, review=protection.review):
    s = review(s, may_degrade)
    return storing(s, semi_sync="off") if s.state.protection.degraded else s


@story(None, protection, "review", take_charge_at_once)
async def controller_takes_charge_of_a_laxer_semi_sync(world):
    await start(world)
    world.kill_controller()
    world.stored, world.primary.is_lax = ClusterState(), True
    cut(world, "db1", "db2", "db3")
    # So that the replicas are no longer connected.
    await lasting(5)
    world.start_controller()
    await lasting(2)
    assert world.primary.waiting
    world.cuts.clear()
    await until_whole(world)


@story("mysql", steps, "obstacle_to_leading", nothing)
async def candidate_is_under_a_backups_lock(world):
    await start(world)
    world.servers["db2"].backup_lock = True
    await switch_over(world, "db2")
    assert world.stored.epoch == 1


@story("mysql", promotion, "replace_closed_primary", lambda _: None)
async def backup_begins_just_after_the_commit_point(world):
    await start(world, failover_cooldown=3600, servers=without_priorities(world))
    world.on_step = lambda: world.stored.epoch == 2 and setattr(world.primary, "backup_lock", True)
    world.primary.crash()
    await moment(lambda: world.stored.epoch == 3 and not world.primary.read_only)


def without_priorities(world):
    return {name: one.model_copy(update={"priority": 100}) for name, one in world.settings.servers.items()}


@story("mariadb", Switchover, "_end_sessions", nothing)
async def session_has_a_temporary_table(world):
    await start(world)
    old = world.primary
    old.has_temporary_table = True
    await switch_over(world, "db2")
    old.drop_temporary_table()
    assert old.logged <= world.primary.logged and world.primary is not old


@story("mariadb", commit, "_inherited_by", lambda *_: EMPTY)
async def replica_that_was_restored_by_hand_is_promoted(world):
    await start(world, servers=without_priorities(world))
    await switch_over(world, "db2")
    await until_whole(world)
    seeded = world.servers["db3"]
    while not seeded.seeded_at:
        Faults(world).seed_by_hand(seeded)
        await asyncio.sleep(0.01)
    await lasting(2)
    await switch_over(world, "db3")
    await lasting(3)
    assert (world.primary, world.stored.errant.sets) == (seeded, {})
    assert not any("rebuild" in line for line in world.story)


@story(None, scheduled_events, "next_change", lambda *_: None)
async def scheduled_event_follows_a_crash(world):
    world.has_event = world.primary.event_is_enabled = True
    await start(world)
    world.primary.crash()
    await moment(lambda: world.primary.name != "db1")
    world.servers["db1"].start()
    await until_whole(world)


@story(None, repair, "_is_unfenced", lambda *_: False)
async def replaced_primary_returns_in_maintenance(world):
    await replace_a_primary_whose_clients_wait(world)
    await moment(lambda: not world.stored.operation)
    await requests.control(world.cluster, lambda s: members.begin_maintenance(s, Request(by="dba", to="db1"), "", 3600))
    world.cuts.clear()
    await moment(lambda: world.servers["db1"].read_only)


def only_the_file(from_file, state, in_force=membership.in_force):
    return in_force(from_file, changed(state, route=None))


@story(None, membership, "in_force", only_the_file)
async def acker_is_struck_from_the_file(world):
    await start(world)
    world.kill_controller()
    everyone = world.settings
    world.settings = everyone.model_copy(update={"servers": {name: everyone.servers[name] for name in ("db1", "db2")}})
    world.account = lambda server: everyone.replication_account(server.name)
    world.start_controller()
    await lasting(5)
    world.primary.crash()
    await moment(lambda: world.primary.name == "db2")


@story(None, passwords, "is_due", lambda *_: False)
async def replication_password_is_changed(world):
    await start(world)
    world.story.clear()
    Faults(world).rotate_password()
    await until_whole(world)
    assert not any("unprotected" in line for line in world.story)


@story(None, acknowledgements, "ackers_are_receiving", lambda _: False)
async def large_transaction_takes_longer_than_degrade_after(world):
    await start(world)
    world.story.clear()
    Faults(world).send_large_transaction(world.primary)
    await lasting(8)
    assert not any("unprotected" in line for line in world.story)


async def promote_by_hand(world, name):
    world.kill_controller()
    world.primary.crash()
    server = world.servers[name]
    await moment(lambda: not server.channel.relay)
    server.disconnect()
    server.channel, server.read_only, server.tampered_with = None, False, True
    world.start_controller()
    await lasting(3)
    with contextlib.suppress(Refused):
        await requests.operate(world.cluster, "adopt", Request(by="dba", to=name), False)
    await lasting(3)


@story(None, adoption, "check_nothing_known_is_lost", lambda *_: "", commit, "_check_all_is_applied", lambda *_: None)
async def replica_that_lacks_writes_is_promoted_by_hand(world):
    await start(world)
    cut(world, "db2", "db1")
    await lasting(2)
    await promote_by_hand(world, "db2")


def test_replica_that_has_everything_is_adopted_and_followed():
    async def script(world):
        await start(world)
        cut(world, "db3", "db1")
        await lasting(1)
        await promote_by_hand(world, "db2")
        world.cuts.clear()
        assert world.stored.primary == "db2"
        world.servers["db1"].start()
        await until_whole(world)

    played(script)


@pytest.mark.parametrize("name", STORIES)
def test_story_ends_well(name):
    script, flavor, size, _ = STORIES[name]
    played(script, flavor, size)


@pytest.mark.parametrize("name", STORIES)
def test_story_ends_badly_without_its_safeguard(name, monkeypatch):
    script, flavor, size, safeguard = STORIES[name]
    for start_of_patch in range(0, len(safeguard), 3):
        monkeypatch.setattr(*safeguard[start_of_patch : start_of_patch + 3])
    with pytest.raises(AssertionError, match=r"BrokenPromise|AssertionError|TimeoutError"):
        played(script, flavor, size)
