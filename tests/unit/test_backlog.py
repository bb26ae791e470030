"""How long a backlog is expected to take, what follows from that, and when logs are rotated."""

from dataclasses import replace

import pytest

from tests.unit.clusters import BOOT, A, bereaved, cluster, orphan, primary, replica
from tillerman_controller.api.views import describe_cluster
from tillerman_controller.cluster.verdict import decide
from tillerman_controller.model.applier_speed import ApplierSpeed, Rate
from tillerman_controller.model.changes import RestoreSyncing
from tillerman_controller.model.protection import Acker
from tillerman_controller.model.snapshot import Sample, Track
from tillerman_controller.operations.log_rotation import replicas_to_keep_small
from tillerman_core.database import Relaxed
from tillerman_core.observation import Source
from tillerman_mysql.log_files import binlog_is_large, relay_log_is_large

MB = 1 << 20
THOUSAND_A_SECOND = ApplierSpeed(commits=Rate(1000, seconds=1))


def behind(name, by, make=replica, **source):
    return replace(make(name, f"{A}:1-{100_000 - by}", f"{A}:1-100000", **source), speed=THOUSAND_A_SECOND)


def lagging(db2, db3=0, **rest):
    return cluster(primary(f"{A}:1-100000"), behind("db2", db2), behind("db3", db3), **rest)


def speed_after(*answers):
    """Each answer, a tenth of a second after the last, is what it has applied and received, and its binlog offset."""
    track = Track()
    for number, (applied, received, offset, *state) in enumerate(answers):
        source = {"applied_to": ("binlog.1", offset), "applier_state": "".join(state)}
        status = replica("db2", f"{A}:1-{applied}", f"{A}:1-{received}", **source).status
        track = track.answered(Sample(number / 10, number / 10, status), longest_gap=0.5)
    return track.speed


def test_speed_is_measured_only_while_the_applier_has_work():
    busy = [(1 + 30 * turn, 9000, 0) for turn in range(100)]
    assert speed_after(*busy).seconds_for_commits(3000) == pytest.approx(10, rel=0.05)
    keeping_up = [(1 + 5 * turn, 2 + 5 * turn, 0) for turn in range(100)]
    blocked = [*[(1, 9000, 0)] * 50, (30, 9000, 0)]
    assert speed_after(*keeping_up) == speed_after(*blocked) == ApplierSpeed()


def test_large_transaction_is_timed_by_its_bytes():
    speed = speed_after(*[(1, 2, 0)] * 50, (2, 2, 100 * MB))
    assert speed.seconds_for_rows(11, 300 * MB) == pytest.approx(15, rel=0.05)


def test_time_behind_a_lock_is_not_held_against_the_rows():
    speed = speed_after(*[(1, 2, 0, "Waiting for backup lock")] * 600, *[(1, 2, 0)] * 50, (2, 2, 100 * MB))
    assert speed.seconds_for_rows(11, 300 * MB) == pytest.approx(15, rel=0.05)


@pytest.mark.parametrize("size", [500, 8000, 80_000, 2_000_000])
def test_time_is_not_counted_for_both_the_commits_and_their_rows(size):
    speed = speed_after(*[(1 + 10 * turn, 9000, 10 * turn * size) for turn in range(200)])
    assert speed.seconds_for_commits(1000) + speed.seconds_for_rows(1000, 1000 * size) == pytest.approx(10, rel=0.1)


@pytest.mark.parametrize(("db2", "db3", "seconds"), [(0, 0, 0.15), (5000, 5000, 2.15), (0, 5000, 2.15)])
def test_forecast_is_that_of_the_acker_that_is_furthest_behind(db2, db3, seconds):
    assert describe_cluster(lagging(db2, db3), [], None).failover_ready.expected_outage_seconds == seconds


@pytest.mark.parametrize(
    ("by", "was_announced", "warns"), [(30_000, False, True), (15_000, False, False), (15_000, True, True)]
)
def test_long_forecast_warns_until_it_is_well_below_the_limit(by, was_announced, warns):
    verdict = decide(lagging(by, announced=["slow_failover_ahead:db2"] * was_announced))
    assert ("slow_failover_ahead" in [event.kind for event in verdict.wrong]) == warns


@pytest.mark.parametrize(("by", "chosen"), [(1000, "db2"), (20_000, "db3")])
def test_priority_gives_way_to_a_replica_that_is_ready_much_sooner(by, chosen):
    situation = bereaved(behind("db2", by, orphan), behind("db3", 0, orphan), priorities={"db2": 200})
    assert decide(situation).failover.candidate == chosen


def test_relaxed_server_is_restored_or_set_aside_if_it_has_restarted():
    relaxed = Relaxed(BOOT, {"sync_binlog": 1})
    assert decide(cluster(relaxed={"db2": relaxed})).changes == [RestoreSyncing("db2", relaxed)]
    restored = decide(cluster(relaxed={"db2": relaxed}, snapshot={"syncing_restored": frozenset({"db2"})})).state
    restarted = decide(cluster(db2=replica("db2", boot=BOOT + 1), relaxed={"db2": relaxed})).state
    assert (restored.channels.relaxed, restored.history.strangers) == ({}, {})
    assert (restarted.channels.relaxed, list(restarted.history.strangers)) == ({}, ["db2"])


@pytest.mark.parametrize(
    ("sizes", "is_large"), [([900 * MB, MB], False), ([17 * MB], True), ([*[1000 * MB] * 100, 100 * MB], False)]
)
def test_binlog_is_rotated_unless_that_would_make_too_many_files(sizes, is_large):
    assert binlog_is_large(sizes, 16 * MB) == is_large


@pytest.mark.parametrize(("at", "lag", "is_large"), [(20 * MB, 90, True), (MB, 0, True), (MB, 90, False)])
def test_relay_log_is_not_rotated_for_what_is_still_to_be_applied(at, lag, is_large):
    source = Source("db1", 3306, applying_at=("relay.2", at), relay_log_bytes=500 * MB, lag_seconds=lag)
    assert relay_log_is_large(source, 16 * MB) == is_large


def test_only_a_replica_that_could_be_promoted_has_its_logs_rotated():
    assert list(replicas_to_keep_small(cluster(db3=replica("db3", delay=3600)))) == ["db2"]
    assert replicas_to_keep_small(cluster(settings={"mode": "follow"})) == replicas_to_keep_small(bereaved()) == {}


@pytest.mark.parametrize(("without_ackers", "is_ready"), [("degrade", True), ("block", False)])
def test_last_replica_is_not_ready_to_take_over_if_it_would_wait_for_an_acker(without_ackers, is_ready):
    settings = {"without_ackers": without_ackers}
    assert describe_cluster(cluster(settings=settings), [], None).failover_ready.ready
    alone = cluster(
        db3=replica("db3", delay=3600), ackers={"db2": Acker(standing="proven", boot=BOOT)}, settings=settings
    )
    readiness = describe_cluster(alone, [], None).failover_ready
    assert (readiness.ready, "db3 is delayed" in str(readiness.reasons)) == (is_ready, not is_ready)
