"""When a primary that answers is left, and when it stays."""

from dataclasses import replace
from datetime import timedelta

import pytest

from tests.unit.clusters import NOW, WALL, A, bereaved, cluster, failing, gtids, primary, replica, storing
from tillerman_controller.api.views import describe_cluster
from tillerman_controller.cluster.verdict import decide
from tillerman_controller.model.changes import ClearErrant
from tillerman_controller.model.errant import ErrantNote, Finding
from tillerman_controller.model.operation import AUTOMATIC, Plan
from tillerman_controller.model.protection import Acker
from tillerman_controller.model.snapshot import AgentContact, Sample
from tillerman_controller.operations.run import new_operation
from tillerman_controller.replication.decide import acker_set, healing, promotion
from tillerman_controller.rules import readiness
from tillerman_core.errors import Refused
from tillerman_core.route import ClusterReport, Report, ServerView
from tillerman_core.topology import BinlogReader


def stalled(seconds=1.3, after=0.0, **rest):
    return cluster(
        replace(primary(commits_wait_for="it", waits_for_disk_after=after), stalled_since=NOW - seconds), **rest
    )


def cut_off(waited=2, quiet=2, db3=None, source=None, **rest):
    db1 = primary(waited=waited, semi_sync={"waiting_commits": 1})
    db2, deaf = (replica(name, quiet=quiet, **source or {}) for name in ("db2", "db3"))
    return cluster(db1, db2, db3 or deaf, **rest)


def hosts(**silent_by_host):
    def contact(silent):
        views = {
            name: ServerView(reachable=name not in silent, silent_for=2 * (name in silent))
            for name in ("db1", "db2", "db3")
        }
        return AgentContact(
            Report(proxy_healthy=True, holds_vip=False, clusters={"main": ClusterReport(servers=views)}), NOW
        )

    return {"agents": {host: contact(silent) for host, silent in silent_by_host.items()}}


def remedy(situation):
    return (move := decide(situation).move) and (move[0], move[2].candidate)


def pages(situation):
    return [event.kind for event in decide(situation).wrong if event.severity == "page"]


@pytest.mark.parametrize(
    ("situation", "expected"),
    [
        (stalled(), ("failover", "db2")),
        (stalled(last_failover_at=WALL), ("failover", "db2")),
        (cut_off(), ("failover", "db2")),
        (cluster(snapshot=hosts(p1=["db1"], p2=["db1"])), ("switchover", "db2")),
        (cluster(snapshot=hosts(p1=["db1"], p2=["db1", "db2"])), ("switchover", "db3")),
    ],
)
def test_sick_primary_is_left_and_nobody_is_paged(situation, expected):
    assert (remedy(situation), pages(situation)) == (expected, [])


STAYS = {
    "too soon": (stalled(seconds=1.1), []),
    "a lock": (stalled(seconds=60, after=None), ["stalled"]),
    "a long transaction": (stalled(seconds=20, after=10), []),
    "manual mode": (stalled(settings={"mode": "manual"}), ["stalled"]),
    "unprotected": (stalled(protected=False), ["stalled"]),
    "after another move": (stalled(last_move_at=WALL), ["stalled"]),
    "after three were undone": (stalled(moves_undone_at=[WALL] * 3), ["stalled"]),
    "a large transaction arrives": (cut_off(quiet=0), []),
    "the primary refuses the replicas": (cut_off(source={"receiver": "connecting", "source_answered": True}), []),
    "an acker is out of sight": (cut_off(db3=failing(replica("db3"))), []),
    "no acker would be left": (
        cut_off(db3=replica("db3", acks=False, quiet=2, delay=60), ackers={"db2": Acker(standing="proven", boot=7)}),
        [],
    ),
    "one host reaches it": (cluster(snapshot=hosts(p1=["db1"], p2=[])), []),
    "the hosts reach nothing": (cluster(snapshot=hosts(p1=["db1", "db2", "db3"])), []),
    "the controller was paused too": (cluster(snapshot=hosts(p1=["db1"], p2=["db1"]) | {"listening_since": NOW}), []),
    "no host reaches it in the cooldown": (cluster(snapshot=hosts(p1=["db1"]), last_move_at=WALL), ["primary_cut_off"]),
}


@pytest.mark.parametrize("case", STAYS)
def test_primary_stays(case):
    situation, paged = STAYS[case]
    assert (remedy(situation), pages(situation)) == (None, paged)


def test_commit_of_a_long_transaction_is_given_twice_its_time_and_no_more():
    assert remedy(stalled(seconds=21.3, after=10)) == ("failover", "db2")


def test_it_degrades_only_with_nowhere_to_go():
    assert not decide(cut_off(waited=6, quiet=6)).state.protection.degraded
    assert decide(cut_off(waited=6, quiet=6, last_move_at=WALL)).state.protection.degraded


def test_move_starts_no_cooldown_for_a_dead_primary():
    assert promotion.plan_failover(bereaved(last_move_at=WALL), AUTOMATIC).candidate == "db2"


def test_clock_that_steps_back_revives_no_cooldown():
    ended = decide(cluster(last_failover_at=WALL - timedelta(minutes=11))).state
    earlier = bereaved().with_parts(ended.controls)
    earlier = replace(earlier, snapshot=replace(earlier.snapshot, wall=WALL - timedelta(hours=1)))
    assert promotion.plan_failover(earlier, AUTOMATIC).candidate == "db2"


def test_forecast_and_failover_both_pass_over_a_replica_that_no_host_reaches():
    assert readiness.forecast(cluster(snapshot=hosts(p1=["db2"]))).candidate == "db3"
    dead = bereaved(snapshot=hosts(p1=["db1", "db2"]), priorities={"db3": "never"})
    with pytest.raises(Refused, match=r"db2 is reached by no proxy host.*--to db2"):
        promotion.plan_failover(dead, AUTOMATIC)


@pytest.mark.parametrize(
    ("stuck", "quiet", "wanted"), [(2, 0, {"db2", "db3"}), (4, 0, {"db2"}), (4, 1, {"db2", "db3"})]
)
def test_acker_that_applies_nothing_leaves_while_another_hears_the_primary(stuck, quiet, wanted):
    db3 = replace(replica("db3", f"{A}:1-5", f"{A}:1-10"), stuck_since=NOW - stuck)
    assert acker_set.wanted_ackers(cluster(db2=replica("db2", quiet=quiet), db3=db3)) == wanted


def with_flush(purged="0-1-5", effect="no_data", readers=(), **rest):
    def mariadb(track, number, executed="0-1-10", **changes):
        answer = replace(track.status, flavor="mariadb", origin=str(number), executed=gtids(executed), **changes)
        return replace(track, last=replace(track.last, status=answer))

    then = WALL - timedelta(seconds=5)
    note = ErrantNote(gtids="0-2-11", since=then, changed_at=then, finding=Finding(gtids="0-2-11", effect=effect))
    db2 = mariadb(replica("db2"), 2, "0-1-10,0-2-11", purged=gtids(purged), binlog_readers=readers)
    others = (mariadb(track, number, purged=gtids("0-1-5")) for number, track in ((1, primary()), (3, replica("db3"))))
    return storing(
        cluster(next(others), db2, next(others), **rest), errant={"db2": "0-2-11"}, errant_notes={"db2": note}
    )


def test_errant_transaction_is_repaired_unasked_only_if_it_and_the_reset_are_harmless():
    assert healing.next_to_clear(with_flush()) == ClearErrant("db2", "db1", gtids("0-2-11"))
    for situation in (
        with_flush(effect="data"),
        with_flush(purged="0-1-2"),
        with_flush(readers=(BinlogReader("debezium", "far"),)),
        with_flush(settings={"mode": "manual"}),
        with_flush(silenced_errant="0-2-11"),
        with_flush(interrupted={"db3": True}),
    ):
        assert healing.next_to_clear(situation) is None


def test_primary_that_is_about_to_be_stopped_hands_over_in_spite_of_the_cooldown():
    stopping = primary(is_stopping=True)
    assert remedy(cluster(stopping, last_move_at=WALL)) == ("switchover", "db2")
    assert not decide(cluster(stopping)).move[1].cannot_drain
    assert remedy(cluster(stopping, settings={"mode": "manual"})) is None


def test_status_is_not_ready_while_no_acker_hears_the_primary_and_its_death_still_loses_nothing():
    assert readiness.forecast(cut_off(waited=0.5)).obstacles == []
    assert readiness.forecast(cut_off(db3=replica("db3"))).obstacles == []
    assert readiness.forecast(cut_off()).obstacles == ["commits on db1 wait, and too few ackers hear it"]
    assert promotion.doubt_about_data(cut_off()) is None


def test_plan_warns_of_each_server_that_would_be_older_than_its_source():
    upgraded = cluster(db2=replica("db2", version=(9, 1, 0)), db3=replica("db3", version=(9, 1, 4)))
    warnings = [
        line for line in promotion.plan_switchover(upgraded, replace(AUTOMATIC, to="db3")).choice if "older" in line
    ]
    assert [line.partition(", and")[0] for line in warnings] == ["db1 (8.4) would be older than its source, db3 (9.1)"]


@pytest.mark.parametrize(("seconds", "expected"), [(20, ("large_commit", "warning")), (61, ("stalled", "page"))])
def test_commit_of_a_long_transaction_wakes_nobody_for_a_minute(seconds, expected):
    assert [(event.kind, event.severity) for event in decide(stalled(seconds, after=600)).wrong] == [expected]


def test_time_behind_a_backups_lock_does_not_count_against_the_disk():
    def after_waiting_for(cause):
        earlier = replace(primary(**cause), stalled_since=NOW - 5)
        at_the_disk = primary(commits_wait_for="its disk", waits_for_disk_after=0.0).status
        return remedy(cluster(earlier.answered(Sample(NOW, NOW, at_the_disk), longest_gap=1)))

    assert after_waiting_for({"commits_wait_for": "a global read lock"}) is None
    assert after_waiting_for({"commits_wait_for": "its disk", "waits_for_disk_after": 0.0}) == ("failover", "db2")


def test_advice_says_why_a_harmless_errant_transaction_waits_for_a_person():
    assert "not repaired unasked" not in healing.advice(with_flush(), "db2")
    assert "and it has binlogs that no other server has. To clear" in healing.advice(with_flush(purged="0-1-2"), "db2")


@pytest.mark.parametrize(("kind", "health"), [("failover", "page"), ("switchover", "warning")])
def test_health_is_not_ok_while_an_operation_stops_the_writes(kind, health):
    closed = cluster(primary(read_only=True))
    running = new_operation(closed, kind, AUTOMATIC, Plan("db2", []))
    assert describe_cluster(storing(closed, operation=running), [], None).health == health


@pytest.mark.parametrize(("seconds_ago", "is_told"), [(1, True), (10, False)])
def test_connection_storm_is_told_between_two_looks_that_find_the_server_full(seconds_ago, is_told):
    at = NOW - seconds_ago
    track = primary().answered(Sample(at, at, primary(connections_full=True).status), longest_gap=60)
    track = track.answered(Sample(NOW, NOW, primary().status), longest_gap=60)
    assert ("too_many_connections" in [event.kind for event in decide(cluster(track)).wrong]) == is_told
