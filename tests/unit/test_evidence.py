"""What a conclusion rests on must not be stale, forgotten in a restart, or true of a broken server."""

from dataclasses import replace

import pytest

from tests.unit.clusters import (
    BOOT,
    NOW,
    WALL,
    A,
    bereaved,
    cluster,
    failing,
    gtids,
    orphan,
    primary,
    replica,
    storing,
)
from tillerman_controller.cluster.verdict import decide
from tillerman_controller.model.changes import MakeWritable, ReleaseReceived, SetLock
from tillerman_controller.model.members import Maintenance
from tillerman_controller.model.operation import AUTOMATIC, Plan, Request
from tillerman_controller.model.primary import HistoryBreak, PrimaryRecord
from tillerman_controller.model.snapshot import Sample, Track
from tillerman_controller.operations.run import new_operation
from tillerman_controller.replication.decide import history, promotion, rebuilds
from tillerman_core.errors import Refused
from tillerman_core.transactions import effect_of

RECORD = PrimaryRecord(origins=["1"], gtids="0-1-10")
RESET = HistoryBreak(server="db1", cause="reset", boot=BOOT, heirs=["db2", "db3"])
ASIDE = {"db2": "a reason", "db3": "a reason"}


def changed(before, **changes):
    status = replace(before.last.status, **changes)
    return replace(before, last=replace(before.last, status=status), previous=replace(before.previous, status=status))


def mariadb(before, executed="0-1-10"):
    origin = str(before.last.status.server_id)
    return changed(before, flavor="mariadb", origin=origin, domain="0", executed=gtids(executed))


def follower(name, executed="0-1-10", **source):
    return mariadb(replica(name, fetched="0-1-10", applied=gtids("0-1-10"), **source), executed)


def test_acker_that_is_set_aside_is_no_holder_in_the_proof():
    s = bereaved(orphan("db2", f"{A}:1-12"), other_history={"db2": "its binlog is closed"})
    with pytest.raises(Refused, match="db2 is quarantined"):
        promotion.plan_failover(s, AUTOMATIC)


@pytest.mark.parametrize(
    ("executed", "fetched", "quiet", "released"),
    [("0-1-10,0-2-11", "0-1-10", 0, False), ("0-1-10", "0-1-11", 0, True), ("0-1-10", "0-1-11", 2, False)],
)
def test_waiting_commit_is_released_only_if_a_connected_acker_has_fetched_it(executed, fetched, quiet, released):
    db2 = mariadb(replica("db2", fetched=fetched, quiet=quiet, applied=gtids("0-1-10")), executed)
    db2 = replace(db2, last=Sample(NOW + 0.01, NOW + 0.01, db2.status), previous=follower("db2").last)
    db1 = mariadb(primary(waited=2, semi_sync={"waiting_commits": 1}), "0-1-11")
    verdict = decide(cluster(db1, db2, follower("db3"), primary_record=RECORD))
    assert (ReleaseReceived("db1", gtids("0-1-11")) in verdict.changes) == released


def test_struck_acker_that_is_cut_off_is_locked_out_before_it_leaves():
    s = replace(cluster(db3=failing(replica("db3"), "silent"), settings={"evict_after": 1}), struck=frozenset(["db3"]))
    verdict = decide(s)
    assert verdict.state.protection.ackers["db3"].standing == "proven"
    assert SetLock("db1", 1, "db3", "repl_db3", locked=True) in verdict.changes


def test_server_of_another_history_is_known_again_when_it_is_put_back_into_the_file():
    s = cluster(other_history={"db3": "a reason"})
    two = s.settings.model_copy(update={"servers": {name: s.settings.servers[name] for name in ("db1", "db2")}})
    without = history.review(replace(s, settings=two)).state
    assert without.history.strangers == {}
    assert history.review(replace(s, state=without)).state.history.strangers == {"db3": "a reason"}


def test_primary_that_restarts_without_a_binlog_is_replaced_and_not_opened():
    verdict = decide(cluster(primary(read_only=True, boot=BOOT + 1, has_binlog=False)))
    assert (verdict.failover.candidate, verdict.changes) == ("db2", [])


@pytest.mark.parametrize(("boot", "cause"), [(BOOT, None), (BOOT + 1, "unlogged")])
def test_silence_between_two_binlogs_is_remembered_until_the_primary_answers(boot, cause):
    waiting = [follower(name, quiet=5, read_to=("binlog.000002", 4)) for name in ("db2", "db3")]
    silent = decide(cluster(failing(mariadb(primary()), "silent"), *waiting, primary_record=RECORD))
    assert silent.failover is None
    back = cluster(mariadb(primary(boot=boot, read_only=boot != BOOT)), follower("db2"), follower("db3"))
    state = decide(replace(back, state=silent.state)).state
    assert (state.history.broken and state.history.broken.cause) == cause


def test_one_mistyped_gtid_on_an_acker_makes_only_that_one_errant():
    state = decide(cluster(replace(primary(), watched_since=NOW), replica("db2", f"{A}:1-10:500"))).state
    assert (state.history.broken, state.errant.sets) == (None, {"db2": f"{A}:500"})


def test_after_a_gap_in_the_watch_an_acker_shows_what_the_primary_has_lost():
    state = decide(cluster(replace(primary(), watched_since=NOW), replica("db2", fetched=f"{A}:1-11"))).state
    assert (state.history.broken.gone, state.errant.quarantined) == (f"{A}:11", [])


def test_replicas_data_can_be_gone_back_to_until_a_rebuild_has_succeeded():
    s = cluster(primary(f"{A}:1-2"), history_break=RESET, other_history=ASIDE, protected=False, ackers={})
    copying = decide(storing(history.joining(s, "db2"), half_rebuilt=["db2"])).state
    dead = replace(bereaved(), state=copying)
    assert promotion.plan_failover(dead, Request(by="dba", accept_data_loss=True)).candidate == "db3"
    done = new_operation(s, "rebuild", AUTOMATIC, Plan("db2", [])).ended("succeeded", WALL)
    rebuilt = rebuilds.ended(replace(s, state=copying), done).state
    assert (rebuilt.history.broken, list(rebuilt.history.strangers)) == (None, ["db3"])


def test_server_that_is_added_to_the_file_during_a_break_is_not_trusted():
    standing = replace(RESET, heirs=["db2"], cause="lost", writes="barred")
    s = cluster(primary(read_only=True), history_break=standing, other_history={"db2": "a reason"})
    verdict = decide(s)
    assert (verdict.state.history.broken, sorted(verdict.state.history.strangers)) == (standing, ["db2", "db3"])
    assert MakeWritable("db1", BOOT) not in verdict.changes


@pytest.mark.parametrize(("marks", "is_lost"), [({"thread 5", "thread 9"}, False), ({"thread 8", "thread 9"}, True)])
def test_first_look_compares_the_relay_log_with_the_stored_marks(marks, is_lost):
    sample = replica("db2", relay_log_marks=frozenset(marks)).last
    looked = Track(relay_log_marks=frozenset(["thread 4", "thread 5"])).answered(sample, longest_gap=1)
    assert (looked.lost_ground_at is not None) == is_lost


def test_end_of_a_temporary_table_changes_no_data():
    assert effect_of([], ["DROP /*!40005 TEMPORARY */ TABLE IF EXISTS `scratch`"], "meta.heartbeat") == "no_data"
    assert effect_of([], ["DROP TABLE `temporary`"], "meta.heartbeat") == "data"


def leaving(**state):
    entry = Maintenance(by="tillerman", reason="", until=WALL, phase="removing", struck=True)
    stopped = replica("db3", acks=False, receiver="stopped")
    return cluster(db3=stopped, maintenance={"db3": entry}, ackers={}, protected=False, **state)


def test_server_whose_removal_ends_is_not_made_an_acker_in_the_same_pass():
    verdict = decide(replace(leaving(), struck=frozenset(["db3"])))
    assert "server_removed" in [event.kind for event in verdict.events]
    assert "db3" not in {
        *verdict.state.protection.ackers,
        *verdict.state.route.servers,
        *(one.server for one in verdict.changes),
    }


def test_server_that_is_put_back_into_the_file_while_it_leaves_returns():
    state = decide(leaving()).state
    assert (state.members.removed, state.members.maintenance["db3"].phase) == ([], "returning")
