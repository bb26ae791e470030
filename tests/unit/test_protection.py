from dataclasses import replace

import pytest

from tests.unit.clusters import (
    BOOT,
    NOW,
    A,
    C,
    bereaved,
    cluster,
    failing,
    gtids,
    orphan,
    primary,
    replica,
    status,
    storing,
    track,
)
from tillerman_controller.cluster.verdict import decide
from tillerman_controller.model.changes import (
    Attach,
    CommitRow,
    Degrade,
    Fence,
    Lead,
    MakeWritable,
    RestartReceiver,
    StopAcknowledging,
)
from tillerman_controller.model.protection import Acker
from tillerman_controller.model.snapshot import AgentContact, Barrier
from tillerman_controller.model.state import ClusterState
from tillerman_controller.store.backup import distrusted
from tillerman_controller.store.serialising import to_json
from tillerman_core.observation import SemiSync
from tillerman_core.route import ClusterReport, Report

PROVEN = Acker(standing="proven", boot=BOOT)


def barrier(round=0, position=f"{A}:1-10"):
    return {"barrier": Barrier(round, epoch=1, committed_at=NOW - 1, position=gtids(position))}


def test_healthy_cluster_is_left_alone():
    s = cluster()
    verdict = decide(s)
    assert (verdict.state, verdict.changes, verdict.row, verdict.events) == (s.state, [], None, [])


def test_replica_is_stored_in_the_set_by_the_verdict_that_lets_it_acknowledge():
    verdict = decide(cluster(primary(semi_sync={"clients": 1}), db3=replica("db3", acks=False), ackers={"db2": PROVEN}))
    assert verdict.state.protection.ackers["db3"] == Acker(boot=BOOT)
    assert verdict.changes == [RestartReceiver("db3", acknowledge=True)]
    assert verdict.state.protection.protected


@pytest.mark.parametrize(
    ("at_first", "at_the_death", "is_replaced"),
    [
        ({}, orphan("db3"), True),
        ({}, orphan("db3", boot=BOOT + 1), False),
        ({}, replace(orphan("db3"), lost_ground_at=NOW), False),
        ({"watched_since": NOW - 0.5}, orphan("db3", acks=False, boot=BOOT + 1), True),
    ],
    ids=[
        "it has kept all",
        "it has restarted",
        "it has dropped its relay log",
        "it had only just appeared, and was not let in",
    ],
)
def test_newcomer_bars_a_failover_only_if_it_may_have_lost_what_it_acknowledged(at_first, at_the_death, is_replaced):
    newcomer = replace(replica("db3", acks=False), **at_first)
    joined = decide(cluster(primary(semi_sync={"clients": 1}), db3=newcomer, ackers={"db2": PROVEN})).state
    assert bool(decide(replace(bereaved(db3=at_the_death), state=joined)).failover) == is_replaced


def test_errant_acker_leaves_only_after_it_is_off_and_a_barrier_has_followed():
    dirty = f"{A}:1-10,{C}:1"
    first = decide(cluster(db3=replica("db3", dirty)))
    assert (first.state.protection.ackers["db3"], first.changes) == (
        PROVEN,
        [RestartReceiver("db3", acknowledge=False)],
    )

    off = cluster(primary(semi_sync={"clients": 1}), db3=replica("db3", dirty, acks=False), snapshot=barrier(round=0))
    second = decide(replace(off, state=first.state))
    assert second.state.protection.ackers["db3"].standing == "leaving"
    assert second.row.round == 1

    passed = replace(off, state=second.state, snapshot=replace(off.snapshot, **barrier(round=1)))
    assert decide(passed).state.protection.ackers == {"db2": PROVEN}


def test_unreachable_acker_stays_in_the_set():
    assert decide(cluster(db3=failing(replica("db3")), snapshot=barrier())).state.protection.ackers.keys() == {
        "db2",
        "db3",
    }


def test_nothing_is_concluded_about_a_server_that_a_change_may_still_reach():
    dirty = replica("db3", f"{A}:1-10,{C}:1", acks=False)
    verdict = decide(cluster(db3=dirty, snapshot={"changing": frozenset({"db3"})}))
    assert (verdict.state.protection.ackers["db3"], verdict.changes) == (PROVEN, [])


@pytest.mark.parametrize(
    "s",
    [
        cluster(primary(semi_sync={"source_on": False, "source_lossless": False})),
        cluster(primary(semi_sync={"source_lossless": False})),
        cluster(primary(semi_sync={"clients": 3})),
        cluster(primary(semi_sync={"unacknowledged_commits": 1})),
        cluster(ackers={"db2": PROVEN}),
        cluster(primary(followers=(2, 99)), db3=failing(replica("db3"))),
    ],
    ids=[
        "off",
        "with a timeout",
        "a stranger acknowledges",
        "a commit went unacknowledged",
        "outside the set",
        "in a dead acker's place",
    ],
)
def test_protection_is_observed_and_no_earlier_barrier_restores_it(s):
    assert not decide(replace(s, snapshot=replace(s.snapshot, **barrier()))).state.protection.protected


@pytest.mark.parametrize(("position", "protected"), [(f"{A}:1-10", True), (f"{A}:1-11", False)])
def test_barrier_protects_once_it_is_received(position, protected):
    s = cluster(protected=False, ackers={"db2": Acker(), "db3": Acker()}, snapshot=barrier(position=position))
    assert decide(s).state.protection.protected == protected


def test_degrade_is_stored_and_paged_by_the_verdict_that_turns_semi_sync_off():
    assert decide(cluster(primary(waited=4.9))).changes == []
    verdict = decide(cluster(primary(waited=5.1)))
    assert (verdict.state.protection.protected, verdict.changes) == (False, [Degrade("db1")])
    assert [(event.kind, event.severity) for event in verdict.events] == [("unprotected", "page")]


def test_block_keeps_commits_waiting():
    verdict = decide(cluster(primary(waited=60), settings={"without_ackers": "block"}))
    assert (verdict.state.protection.protected, verdict.changes) == (True, [])
    assert [event.kind for event in verdict.events] == ["writes_blocked"]


def test_restarted_primary_gets_semi_sync_and_passes_a_barrier_before_it_takes_writes():
    off = {"source_on": False, "source_lossless": False}
    assert decide(cluster(primary(read_only=True, boot=8, semi_sync=off))).changes == [Lead("db1", 1)]
    verdict = decide(cluster(primary(read_only=True, boot=8)))
    assert (verdict.changes, verdict.row) == ([], CommitRow("db1", 1, 0, is_journal=False))
    passed = cluster(primary(read_only=True, boot=8), snapshot=barrier())
    assert decide(passed).changes == [MakeWritable("db1", boot=8)]


def test_barrier_from_before_a_fence_does_not_reopen_the_primary():
    off = {"source_on": False, "source_lossless": False}
    verdict = decide(
        cluster(primary(read_only=True, semi_sync=off), snapshot=barrier(), opened_boot=None, closed_boot=BOOT)
    )
    assert verdict.state.protection.barrier_round == 1


def test_primary_that_a_person_made_read_only_is_paged_and_left():
    verdict = decide(cluster(primary(read_only=True)))
    assert (verdict.changes, [event.kind for event in verdict.events]) == ([], ["primary_read_only"])


@pytest.mark.parametrize("flavor", ["mariadb", "mysql"])
def test_only_what_a_fence_has_left_behind_is_lifted_unasked(flavor):
    sound = {"db1": primary(), "db2": replica("db2"), "db3": replica("db3")}
    for change in (MakeWritable("db1", BOOT), Fence("db3")):
        servers = {
            name: track(replace(one.status, flavor=flavor, offline=name == change.server), at=one.last.asked_at)
            for name, one in sound.items()
        }
        verdict = decide(cluster(**servers, snapshot=barrier()))
        is_told = "offline_mode" in [event.kind for event in verdict.events]
        assert (change in verdict.changes, is_told) == (flavor == "mariadb", flavor == "mysql")


def test_second_writable_server_is_fenced_unless_the_primary_is_down():
    rival = track(status("db3", f"{A}:1-10", read_only=False, semi_sync=SemiSync(source_on=True)), at=NOW - 1)
    assert Fence("db3") in decide(cluster(db3=rival)).changes
    verdict = decide(cluster(failing(primary()), replica("db2", receiver="connecting"), rival))
    assert (verdict.changes, verdict.failover) == ([], None)
    assert "promoted_by_hand:db3" in verdict.state.announced.conditions


@pytest.mark.parametrize("mode", ["observe", "follow"])
def test_unmanaged_modes_change_no_server(mode):
    verdict = decide(cluster(primary(waited=60), replica("db2", acks=False), settings={"mode": mode}))
    assert (verdict.changes, verdict.row) == ([], None)


def test_copies_that_share_an_identity_stop_all_changes():
    twin = replica("db2", acks=False)
    verdict = decide(cluster(db2=twin, db3=twin))
    assert verdict.changes == []
    assert "db2 and db3 have the same server id" in verdict.events[0].message


def test_new_store_takes_an_epoch_above_the_journals():
    state = decide(replace(cluster(primary(journal_epoch=41)), state=ClusterState())).state
    assert (state.primary, state.epoch, state.protection.protected) == ("db1", 42, False)


def with_a_new_store(s):
    return replace(s, state=ClusterState())


def with_an_imported_store(s):
    return replace(s, state=distrusted(s.state))


def after(**earlier):
    def then(s):
        return replace(s, state=decide(replace(s, settings=s.settings.model_copy(update=earlier))).state)

    return pytest.param(then, id=f"after {earlier}")


TAKING_CHARGE = [with_a_new_store, with_an_imported_store, after(mode="follow"), after(durability="async")]


@pytest.mark.parametrize("taking_charge", TAKING_CHARGE)
@pytest.mark.parametrize(
    "s",
    [
        cluster(replace(primary(), previous=None)),
        cluster(primary(waited=1), orphan("db2"), orphan("db3")),
        cluster(primary(waited=60), orphan("db2"), orphan("db3"), {"without_ackers": "block"}, journal_epoch=0),
    ],
    ids=["first look", "the ackers are away", "commits are to wait for good"],
)
def test_semi_sync_that_is_found_lossless_stays_on(taking_charge, s):
    verdict = decide(taking_charge(s))
    assert (verdict.changes, verdict.state.protection.degraded, verdict.state.protection.protected) == (
        [],
        False,
        False,
    )


@pytest.mark.parametrize("taking_charge", TAKING_CHARGE)
def test_commits_that_are_found_waiting_are_released_after_degrade_after_with_a_page(taking_charge):
    s = taking_charge(cluster(primary(waited=5.1), orphan("db2"), orphan("db3")))
    first = decide(s)
    second = decide(replace(s, state=first.state))
    assert (first.changes, second.changes) == ([], [Degrade("db1")])
    assert ("unprotected", "page") in [(event.kind, event.severity) for event in second.events]


@pytest.mark.parametrize("taking_charge", TAKING_CHARGE)
@pytest.mark.parametrize(("found", "acks"), [({"source_lossless": False}, 1), ({"wait_count": 1}, 2)])
@pytest.mark.parametrize("without_ackers", ["degrade", "block"])
def test_laxer_semi_sync_is_made_strict_without_ackers_only_under_block(taking_charge, found, acks, without_ackers):
    settings = {"acks": acks, "without_ackers": without_ackers}
    verdict = decide(taking_charge(cluster(primary(semi_sync=found), orphan("db2"), orphan("db3"), settings)))
    assert verdict.changes == ([Lead("db1", acks)] if without_ackers == "block" else [])


@pytest.mark.parametrize("taking_charge", TAKING_CHARGE)
def test_laxer_semi_sync_is_made_strict_and_never_turned_off_once_commits_wait_for_it(taking_charge):
    lax = primary(semi_sync={"source_lossless": False}, waited=1.1)
    assert decide(taking_charge(cluster(lax, orphan("db2"), orphan("db3")))).changes == [Lead("db1", 1)]


def test_semi_sync_that_was_turned_off_since_follow_mode_ended_stays_off_without_ackers():
    followed = decide(cluster(settings={"mode": "follow"})).state
    off = primary(semi_sync={"source_on": False, "source_lossless": False})
    assert decide(replace(cluster(off, orphan("db2"), orphan("db3")), state=followed)).changes == []


def test_async_cluster_gets_its_journal_row_whatever_its_semi_sync():
    assert decide(cluster(settings={"durability": "async", "without_ackers": "block"}, journal_epoch=0)).row.is_journal


@pytest.mark.parametrize("taking_charge", TAKING_CHARGE)
def test_semi_sync_that_is_found_off_waits_for_its_ackers(taking_charge):
    off = primary(journal_epoch=1, semi_sync={"source_on": False, "source_lossless": False, "clients": 0})
    verdict = decide(taking_charge(cluster(off, replica("db2", acks=False), replica("db3", acks=False))))
    assert verdict.changes == [RestartReceiver("db2", True), RestartReceiver("db3", True)]


def test_old_copy_of_the_store_gives_way_to_the_journal():
    promoted = track(status("db2", f"{A}:1-10", read_only=False, journal_epoch=5))
    verdict = decide(cluster(primary(read_only=True, boot=8), promoted))
    assert (verdict.state.primary, verdict.state.epoch) == ("db2", 6)


@pytest.mark.parametrize(
    ("db3", "doubt"),
    [
        (track(status("db3", f"{A}:1-10", journal_epoch=2)), "lacks epoch 2 of the journal"),
        (failing(replica("db3")), "db2 or db3 may have replaced it"),
    ],
)
def test_new_store_does_not_take_a_primary_that_may_have_been_replaced(db3, doubt):
    verdict = decide(replace(cluster(primary(journal_epoch=1), failing(replica("db2")), db3), state=ClusterState()))
    assert (verdict.state.primary, verdict.changes) == (None, [])
    assert [doubt in one.message for one in verdict.wrong if one.kind == "no_primary"] == [True]


@pytest.mark.parametrize(("reported", "epoch"), [(7, 8), (2**64, 1)])
def test_new_store_overtakes_the_routes_that_agents_can_have_kept(reported, epoch):
    report = Report(proxy_healthy=True, holds_vip=True, clusters={"main": ClusterReport(epoch=reported, revision=30)})
    s = cluster(settings={"mode": "follow"}, snapshot={"agents": {"proxy1": AgentContact(report, NOW)}})
    assert decide(s).state.route.epoch == epoch


def test_no_report_can_make_what_is_stored_too_large():
    own = ClusterReport(problems={"k" * 400_000: "v" * 400_000}, writer="w" * 99_000)
    report = Report(proxy_healthy=True, holds_vip=True, vip="a" * 99_000, clusters={"main": own})
    holders = {f"192.0.2.{number}": "proxy1" for number in range(250)}
    verdict = decide(cluster(snapshot={"agents": {"proxy1": AgentContact(report, NOW)}}, vip_holders=holders))
    assert len(verdict.state.announced.vip_holders) == 64
    assert sum(len(to_json(one)) for one in (verdict.state, *verdict.events)) < 10_000


def test_acker_loses_its_proof_in_the_verdict_that_re_points_it():
    verdict = decide(cluster(db3=replica("db3", heartbeat_period=30)))
    assert (verdict.changes, verdict.state.protection.ackers["db3"]) == ([Attach("db3", "db1", True, True)], Acker())


def test_replica_that_missed_a_forced_failover_and_is_ahead_is_quarantined():
    gone = "dddddddd-0000-0000-0000-000000000000"
    verdict = decide(cluster(db3=replica("db3", f"{A}:1-10", f"{gone}:5", host="db2", acks=False)))
    assert (verdict.state.errant.quarantined, verdict.changes) == (["db3"], [StopAcknowledging("db3")])


def test_asynchronous_cluster_writes_its_journal_row_under_someone_elses_semi_sync():
    assert decide(cluster(settings={"durability": "async"}, journal_epoch=0)).row.is_journal


def test_asynchronous_clusters_former_primary_stops_waiting_for_acks_before_it_follows():
    demoted = track(status("db3", f"{A}:1-10", semi_sync=SemiSync(source_on=True)), at=NOW - 1)
    assert decide(cluster(db3=demoted, settings={"durability": "async"})).changes == [Fence("db3")]


def test_writer_of_an_old_backup_is_not_published_under_the_new_epoch():
    s = cluster(primary(journal_epoch=4), snapshot={"changing": frozenset({"db1"})})
    old = s.state.route.model_copy(update={"writer": "db2"})
    state = decide(storing(s, primary=None, route=old)).state
    assert (state.primary, state.epoch, state.route) == ("db1", 5, None)


@pytest.mark.parametrize(
    "s",
    [bereaved(db2=track(replace(orphan("db2").status, journal_epoch=2))), storing(bereaved(), primary="gone")],
    ids=["the store is an old copy", "it has left the settings"],
)
def test_protected_cluster_that_loses_its_stored_primary_is_paged(s):
    verdict = decide(s)
    assert (verdict.state.primary, verdict.state.protection.protected) == (None, False)
    assert "no_primary" in [event.kind for event in verdict.wrong]
