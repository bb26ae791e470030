from dataclasses import replace
from datetime import timedelta
from operator import attrgetter

import pytest

from tests.unit.clusters import (
    BOOT,
    NOW,
    WALL,
    A,
    B,
    C,
    bereaved,
    changed,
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
from tillerman_controller.cluster import controls, members
from tillerman_controller.cluster.verdict import decide
from tillerman_controller.model.changes import DropRelayLog, Fence, Heal, Lead
from tillerman_controller.model.controls import Hold
from tillerman_controller.model.errant import ErrantNote, Finding
from tillerman_controller.model.members import AddedServer, Maintenance
from tillerman_controller.model.operation import Operation, Request
from tillerman_controller.model.primary import PrimaryRecord
from tillerman_controller.model.protection import Acker
from tillerman_controller.operations import hooks
from tillerman_controller.replication.decide import (
    adoption,
    commit,
    conditions,
    errant,
    healing,
    promotion,
    rebuilds,
    repair,
)
from tillerman_controller.rules import membership
from tillerman_core.errors import Refused
from tillerman_core.observation import SemiSync, Source
from tillerman_core.settings.controller import ServerSettings

EARLIER = WALL - timedelta(minutes=1)
ONLY_DB2 = {"db2": Acker(standing="proven", boot=BOOT)}
ALONE = primary(semi_sync={"clients": 1}, followers=(2,))


def returned(own=f"{C}:1", state=None, rejoin="rebuild", **found):
    note = ErrantNote(gtids=own, since=EARLIER, changed_at=EARLIER, finding=Finding(gtids=own, **found))
    former = track(status("db3", f"{A}:1-10,{own}"), at=NOW - 1)
    stored = {"errant": {"db3": own}, "errant_notes": {"db3": note}, "quarantined": ["db3"], "ackers": ONLY_DB2}
    return cluster(ALONE, db3=former, settings={"rejoin": rejoin}, **stored | (state or {}))


def test_server_that_is_ahead_only_in_housekeeping_is_healed_and_not_rebuilt():
    verdict = decide(returned(effect="housekeeping", saved_to="file"))
    assert (verdict.changes, verdict.rebuild) == ([Heal("db3", "db1", gtids(f"{C}:1"))], None)


def test_diverged_server_is_rebuilt_once_its_transactions_are_saved():
    assert decide(returned(saved_to="file")).rebuild.candidate == "db3"


@pytest.mark.parametrize(
    "s",
    [
        returned(),
        returned(saved_to="file", incomplete=True),
        returned(saved_to="file", rejoin="quarantine"),
        returned(saved_to="file", state={"pause": Hold(by="dba", reason="", until=WALL + timedelta(hours=1))}),
        returned(saved_to="file", state={"rebuild_failed_at": {"db3": WALL}}),
    ],
    ids=["not saved", "partly purged", "not asked for", "paused", "it has just failed"],
)
def test_nothing_is_erased(s):
    assert (decide(s).rebuild, decide(s).changes) == (None, [])


def test_quarantine_outlasts_a_rebuilt_primary_that_uses_the_same_numbers_again():
    lost = f"{A}:9"
    s = cluster(
        ALONE, db3=replica("db3", f"{A}:1-9", acks=False), errant={"db3": lost}, quarantined=["db3"], ackers=ONLY_DB2
    )
    assert (errant.review(s).state.errant.sets, errant.review(s).state.errant.quarantined) == ({"db3": lost}, ["db3"])


def test_server_that_missed_a_failover_is_judged_by_what_was_kept_then():
    s = cluster(db3=replica("db3", f"{A}:1-9"), missed={"db3": PrimaryRecord(origins=[A], gtids=f"{A}:1-8")})
    state = errant.review(s).state
    assert (state.errant.sets, state.errant.quarantined, state.errant.missed) == ({"db3": f"{A}:9"}, ["db3"], {})


def test_new_primary_forgets_its_source_before_it_writes_the_journal_row():
    stopped = Source("db2", 3306, receiver="stopped", applier_running=False)
    verdict = decide(cluster(primary(read_only=True, source=stopped), opened_boot=None, journal_epoch=0))
    assert (verdict.changes, verdict.row) == ([Lead("db1", 1, forget_source=True)], None)


AGED = f"{A}:1-10,{C}:" + ":".join(map(str, range(1, 10_000, 2)))
PROMOTION = Operation(
    id="1", cluster="main", kind="failover", request=Request(by="dba"), old_primary="db2", started_at=WALL
).in_step("open", WALL)


@pytest.mark.parametrize(
    ("executed", "fetched", "operation", "later"),
    [
        (AGED, "", PROMOTION, True),
        (f"{A}:1-10", "", PROMOTION, False),
        (AGED, f"{A}:11", PROMOTION, False),
        (AGED, "", None, False),
    ],
    ids=["large set", "small set", "something unapplied", "no promotion"],
)
def test_slow_reset_of_the_channel_is_put_off_in_a_promotion(executed, fetched, operation, later):
    source = Source("db2", 3306, receiver="stopped", fetched=gtids(fetched))
    s = cluster(primary(executed, read_only=True, source=source), opened_boot=None, operation=operation)
    assert repair.plan(s)[1] == [Lead("db1", 1, forget_source=not later, disarm_channel=later)]


def test_disarmed_channel_is_reset_once_the_promotion_is_over():
    disarmed = primary(has_disarmed_channel=True)
    assert repair.plan(cluster(disarmed, operation=PROMOTION))[1] == []
    assert repair.plan(cluster(disarmed))[1] == [Lead("db1", 1, forget_source=True)]


def test_after_promotion_waits_for_the_reset_while_the_promotion_is_being_finished():
    def is_due(disarmed, finishing):
        s = cluster(primary(has_disarmed_channel=disarmed), hooks_due=[replace(PROMOTION, target="db1")])
        return hooks.is_after_promotion_due(storing(s, unfinished=finishing))

    assert [is_due(True, True), is_due(True, False), is_due(False, True)] == [False, True, True]


@pytest.mark.parametrize(
    ("applied", "event", "host", "restored"),
    [
        ("0-2-9,0-1-12", "Update", "db1", True),
        ("0-2-8", "Update", "db1", False),
        ("0-2-9,0-1-12", "Delete", "db1", False),
        ("0-2-9,0-1-12", "Update", "db2", False),
    ],
    ids=["the primary's row", "an earlier primary's", "a deletion", "another source"],
)
def test_only_the_primarys_own_beat_is_restored(applied, event, host, restored):
    error = f"Could not execute {event}_rows_v1 event on table percona.heartbeat; Can't find record in 'heartbeat'"
    stuck = replica("db3", applied, host=host, applier_running=False, applier_error=error).status
    s = cluster(
        primary("0-2-9,0-1-20", flavor="mariadb", origin="1"),
        db3=track(replace(stuck, flavor="mariadb")),
        settings={"heartbeat_table": "percona.heartbeat"},
    )
    assert repair.misses_the_primarys_beat(s, "db3") == restored


def test_state_holds_a_large_set_once_however_many_servers_miss_the_failover():
    record = PrimaryRecord(origins=[A], gtids=AGED)
    s = bereaved(orphan("db2", AGED), failing(replica("db3", AGED)), primary_record=record)
    leader, request = s.status("db2"), Request(by="dba", accept_data_loss=True)
    state = commit.promote(s, request, leader, errant.check_without_primary(s, "db2", leader)).state
    assert {name: kept.gtids for name, kept in state.errant.missed.items()} == dict.fromkeys(
        ["db1", "db3"], f"{A}:1-10"
    )


def test_primary_that_was_never_seen_is_replaced_only_on_request_and_by_comparing_the_replicas():
    s = bereaved(orphan("db2", f"{A}:1-10,{B}:1", origin=A), orphan("db3", f"{A}:1-11", origin=A), primary_record=None)
    assert "refused:primary_never_seen" in decide(s).state.announced.conditions
    with pytest.raises(Refused) as caught:
        promotion.plan_failover(errant.review(s), Request(by="dba", to="db2"))
    assert caught.value.facts["errant"] == f"{B}:1"
    assert promotion.plan_failover(errant.review(s), Request(by="dba")).candidate == "db3"


def test_stalled_primary_is_paged_and_replaced_only_on_request():
    s = cluster(replace(primary(commits_wait_for="space on its disk"), stalled_since=NOW - 1))
    verdict = decide(s)
    assert (verdict.failover, [(event.kind, event.severity) for event in verdict.events]) == (
        None,
        [("stalled", "page")],
    )
    assert "space on its disk" in promotion.plan_failover(s, Request(by="dba")).reasons[0]


def refusal(call, *arguments):
    with pytest.raises(Refused) as caught:
        call(*arguments)
    return caught.value.code


def operation(kind, **fields):
    made = Operation(
        id="x", cluster="main", kind=kind, request=Request(by="dba"), old_primary="db1", started_at=EARLIER
    )
    return replace(made, **fields).in_step("open", EARLIER)


def test_name_that_the_file_gives_another_host_cannot_be_added():
    s, listed = cluster(), ServerSettings(host="old")
    assert refusal(members.check_new_server, s, "db4", AddedServer(host="new"), listed) == "server_exists"
    assert refusal(members.check_new_server, s, "db4", AddedServer(host="old", weight=0), listed) == "server_exists"
    members.check_new_server(s, "db4", AddedServer(host="old"), listed)


def test_server_that_is_being_rebuilt_is_not_adopted():
    s = bereaved(db3=track(status("db3", f"{A}:1-10", read_only=False)), rebuilds={"db3": operation("rebuild")})
    assert refusal(adoption.plan_adoption, s, Request(by="dba", to="db3")) == "target_not_eligible"


def test_mariadb_is_not_rebuilt_without_a_command():
    s = cluster(db3=track(status("db3", "", flavor="mariadb")), ackers=ONLY_DB2)
    assert refusal(rebuilds.check_rebuild, s, "db3", Request(by="dba")) == "no_rebuild_command"


def test_primary_that_returns_with_less_than_it_had_stays_closed_though_no_replica_can_say_so():
    down = [failing(replica(name)) for name in ("db2", "db3")]
    stored = decide(cluster(failing(primary()), *down)).state
    verdict = decide(replace(cluster(primary(f"{A}:1-8", read_only=True, boot=8), *down), state=stored))
    assert verdict.changes == []
    assert f"has come back without {A}:9-10" in verdict.wrong[0].message


def test_replica_that_never_passed_a_barrier_and_is_ahead_of_the_primary_is_quarantined():
    s = cluster(db3=replica("db3", f"{A}:1-12"), ackers={})
    assert errant.review(s).state.errant.quarantined == []
    assert errant.review(errant.review(s)).state.errant.quarantined == ["db3"]


def test_new_primary_that_cannot_be_opened_is_paged_and_can_be_replaced():
    s = cluster(
        primary(read_only=True),
        snapshot={"repair_errors": {"db1": "the table is full"}},
        operation=operation("failover", committed=True),
        opened_boot=None,
        closed_since=EARLIER,
    )
    verdict = decide(s)
    assert (verdict.finished.state, verdict.finished.error) == (
        "failed",
        "db1 cannot be made writable: the table is full",
    )
    assert ("no_writer", "page") in [(event.kind, event.severity) for event in verdict.events]
    assert promotion.plan_failover(replace(s, state=verdict.state), Request(by="dba")).candidate == "db2"


@pytest.mark.parametrize(("announced", "paged"), [([], False), (["no_writer:db1"], True)])
def test_time_without_a_controller_does_not_count_against_a_new_primary(announced, paged):
    s = cluster(
        primary(read_only=True),
        snapshot={"listening_since": NOW},
        operation=operation("failover", committed=True),
        opened_boot=None,
        closed_since=EARLIER,
        announced=announced,
    )
    verdict = decide(s)
    assert ("no_writer:db1" in verdict.state.announced.conditions, verdict.finished is not None) == (paged, paged)


def test_primary_that_is_struck_from_the_file_stays_until_it_is_replaced():
    s = cluster()
    struck = s.settings.model_copy(update={"servers": {name: s.settings.servers[name] for name in s.others}})
    assert "db1" in membership.in_force(struck, s.state).servers
    assert "db1" not in membership.in_force(struck, changed(s.state, primary="db2")).servers


def test_raising_acks_proves_nothing_about_earlier_writes():
    s = bereaved(failing(replica("db2")), settings={"acks": 2})
    assert "refused:ackers_missing" in decide(s).state.announced.conditions


@pytest.mark.parametrize("protected", [True, False])
def test_delayed_replicas_relay_log_is_dropped_only_after_a_failover_with_proof(protected):
    s = bereaved(db3=orphan("db3", fetched=f"{A}:1-12", delay=60, acks=False), ackers=ONLY_DB2, protected=protected)
    request, leader = Request(by="dba", accept_data_loss=True), s.status("db2")
    s = storing(commit.promote(s, request, leader, errant.check_without_primary(s, "db2", leader)), opened_boot=BOOT)
    assert healing.next_change(s, "db3", s.status("db3")) == (DropRelayLog("db3") if protected else None)


def test_diverged_server_that_was_first_seen_in_observe_mode_is_quarantined_in_auto():
    verdict = decide(returned(state={"quarantined": []}))
    assert (verdict.state.errant.quarantined, verdict.changes) == (["db3"], [])


def test_note_about_a_server_that_has_left_the_settings_is_ignored():
    s = returned(saved_to="file")
    gone = storing(s, errant_notes={"db9": s.state.errant.notes["db3"]}, errant={"db9": f"{C}:1"}, quarantined=["db9"])
    assert list(conditions.of(gone)) == []


def test_repair_that_keeps_failing_does_not_outlast_a_pause():
    s = cluster(db3=replica("db3", receiver="stopped"), unfinished=True, opened_at=EARLIER)
    assert not decide(s).state.unfinished


def test_server_that_misses_one_look_does_not_end_the_finishing_of_an_operation():
    assert decide(cluster(db3=failing(replica("db3")), unfinished=True, opened_at=WALL)).state.unfinished


def test_dead_acker_does_not_stand_in_for_one_that_goes_into_maintenance():
    s = cluster(db2=failing(replica("db2")))
    assert refusal(members.begin_maintenance, s, Request(by="dba", to="db3"), "patch", 60) == "last_acker"


def test_replaced_primary_of_unknown_start_time_is_fenced_and_not_taken_for_a_promotion():
    zombie = track(status("db3", f"{A}:1-10", read_only=False, semi_sync=SemiSync(source_on=True)))
    verdict = decide(bereaved(db3=zombie, unfenced={"db3": None}, ackers=ONLY_DB2))
    assert verdict.changes == [Fence("db3")]


def removed(**state):
    leaving = Maintenance(by="dba", reason="", until=WALL, phase="removing")
    db3 = replica("db3", receiver="stopped", acks=False)
    s = cluster(db3=db3, ackers={"db2": Acker()}, maintenance={"db3": leaving}, **state)
    s, _ = members.review(s)
    assert s.state.members.removed == ["db3"]
    return cluster(removed_unsound=s.state.members.faults_at_removal)


@pytest.mark.parametrize(
    ("state", "code", "mark"),
    [
        ({"half_rebuilt": ["db3"]}, "half_rebuilt", "rebuilds.half_done"),
        # The primary has that number too by now.
        ({"quarantined": ["db3"], "errant": {"db3": f"{A}:9"}}, "errant_transactions", "errant.quarantined"),
    ],
)
def test_unsound_server_is_not_made_sound_by_being_removed_and_added(state, code, mark):
    s, returning = removed(**state), status("db3", f"{A}:1-9")
    assert refusal(members.plan_addition, s, "db3", returning, False) == code
    assert members.plan_addition(s, "db3", returning, True)
    assert (
        refusal(members.plan_addition, storing(s, pause=Hold(by="dba", reason="", until=WALL)), "db3", returning, True)
        == "paused"
    )
    added, _ = members.add_server(s, "dba", "db9", AddedServer(host="db3"), returning, to_rebuild=True)
    assert attrgetter(mark)(added.state) == ["db9"]
    assert members.plan_addition(removed(), "db3", returning, False) is None


def test_no_removal_during_a_pause_or_of_a_server_that_was_promoted_by_hand():
    request = Request(by="dba", to="db3", accept_data_loss=True)
    paused = cluster(ackers={"db2": Acker()}, pause=Hold(by="dba", reason="", until=WALL))
    assert refusal(members.remove_server, paused, request) == "paused"
    promoted = cluster(primary(read_only=True), db3=track(status("db3", f"{A}:1-10", read_only=False)))
    assert refusal(members.remove_server, promoted, request) == "promoted_by_hand"


def test_an_earlier_mariadb_gtid_acknowledges_nothing():
    assert (
        refusal(controls.silence_errant, cluster(errant={"db3": "0-3-434"}), "dba", gtids("0-3-433"))
        == "errant_set_differs"
    )


def test_adopt_names_every_server_that_has_more():
    promoted = track(status("db3", f"{A}:1-8", read_only=False))
    s = bereaved(db2=orphan("db2", f"{A}:1-12"), db3=promoted)
    with pytest.raises(Refused, match=f"{A}:9-10, which db1 had when last seen; and {A}:9-12, which db2 has"):
        adoption.plan_adoption(s, Request(by="dba", to="db3"))


def test_adopt_does_not_erase_what_only_the_promoted_server_has_received():
    behind = orphan("db3", fetched=f"{A}:1-12", applier_running=False).status
    s = bereaved(db3=track(replace(behind, read_only=False)))
    with pytest.raises(Refused, match=f"db3 lacks {A}:11-12, which waits in its own relay log"):
        adoption.plan_adoption(s, Request(by="dba", to="db3"))
    assert adoption.plan_adoption(s, Request(by="dba", to="db3", accept_data_loss=True)).candidate == "db3"


def test_no_advice_discards_a_mariadb_relay_log():
    stopped = orphan("db3", "0-1-10", fetched="0-1-12", applier_running=False, receiver="stopped").status
    stopped = replace(stopped, flavor="mariadb")
    s = cluster(failing(primary("0-1-10")), failing(replica("db2", "0-1-10")), track(replace(stopped, read_only=False)))
    with pytest.raises(Refused, match="START REPLICA would discard its relay log") as caught:
        adoption.check_nothing_known_is_lost(s, Request(by="dba", to="db3"), s.status("db3"))
    assert "SQL_THREAD" not in str(caught.value)


def test_transactions_that_were_stuck_in_the_relay_log_are_saved_once_they_are_applied():
    found = {"incomplete": True, "saved_to": "the first"}
    assert decide(returned(**found)).inspections == []
    [again] = decide(returned(**found, unapplied=f"{C}:1")).inspections
    assert (again.server, again.save, str(again.unapplied)) == ("db3", True, "")
