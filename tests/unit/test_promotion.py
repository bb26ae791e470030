from dataclasses import replace
from datetime import timedelta

import pytest

from tests.unit.clusters import (
    NOW,
    WALL,
    A,
    B,
    C,
    bereaved,
    cluster,
    failing,
    gtids,
    orphan,
    primary,
    replica,
    status,
    track,
)
from tillerman_controller.api import views
from tillerman_controller.cluster.verdict import decide
from tillerman_controller.model.changes import Fence
from tillerman_controller.model.operation import AUTOMATIC, Operation, Request
from tillerman_controller.model.protection import Acker
from tillerman_controller.replication.decide import commit, errant, promotion, repair
from tillerman_controller.replication.decide.errant import ErrantVerdict
from tillerman_controller.rules import permission, readiness
from tillerman_core.errors import Refused
from tillerman_core.observation import Source

AHEAD = orphan("db3", fetched=f"{A}:1-12")
ERRANT_AHEAD = orphan("db3", f"{A}:1-12,{C}:1")
ONLY_DB2 = {"db2": Acker(standing="proven", boot=7)}

PROMOTED = {
    "it has received most": (bereaved(db3=AHEAD, priorities={"db2": 500}), "db3", None),
    "priority breaks a tie": (bereaved(priorities={"db3": 101}), "db3", None),
    "no newer than its followers": (bereaved(db2=orphan("db2", version=(9, 6, 0))), "db3", None),
    "a stopped applier is the last choice": (bereaved(db2=orphan("db2", applier_running=False)), "db3", None),
    "so is a blocked one": (bereaved(db2=replace(orphan("db2"), stuck_since=NOW - 9)), "db3", None),
    "the fullest may not lead": (bereaved(db3=AHEAD, priorities={"db3": "never"}), "db2", "db3"),
    "errant transactions do not count": (bereaved(db2=orphan("db2", f"{A}:1-10,{B}:1-50")), "db3", None),
    "an errant non-acker blocks nobody": (
        bereaved(db3=orphan("db3", f"{A}:1-12,{C}:1", acks=False), ackers=ONLY_DB2),
        "db2",
        None,
    ),
    "a delayed replica": (bereaved(db3=orphan("db3", delay=60, acks=False), ackers=ONLY_DB2), "db2", None),
    "a catch-up that was cut short": (
        bereaved(
            orphan("db2", host="db3", acks=False),
            AHEAD,
            priorities={"db3": "never"},
            revoked=True,
            interrupted={"db2": True, "db3": True},
        ),
        "db2",
        "db3",
    ),
    "no binlog to pass on": (bereaved(db2=track(replace(orphan("db2").status, logs_updates=False))), "db3", None),
    "ahead of the last sample is not errant": (bereaved(db3=orphan("db3", f"{A}:1-999")), "db3", None),
}
REFUSED = {
    "unprotected": (bereaved(protected=False), "unprotected"),
    "asynchronous": (bereaved(settings={"durability": "async"}), "unprotected"),
    "an acker is dead too": (bereaved(db3=failing(replica("db3"))), "ackers_missing"),
    "an acker restarted": (bereaved(db3=orphan("db3", boot=8)), "ackers_missing"),
    "an acker lost its relay log": (bereaved(db3=replace(orphan("db3"), lost_ground_at=NOW)), "ackers_missing"),
    "an acker was re-pointed": (bereaved(db3=orphan("db3", host="elsewhere")), "ackers_missing"),
    "only an errant acker has a write": (bereaved(db3=ERRANT_AHEAD), "writes_out_of_reach"),
    "only a stopped applier has a write": (
        bereaved(db3=orphan("db3", fetched=f"{A}:1-12", applier_running=False)),
        "writes_out_of_reach",
    ),
    "nobody may lead": (bereaved(priorities={"db2": "never", "db3": "never"}), "no_candidate"),
    "cooldown": (bereaved(last_failover_at=WALL - timedelta(minutes=9)), "cooldown"),
    "manual mode": (bereaved(settings={"mode": "manual"}), "mode_forbids"),
}


@pytest.mark.parametrize("name", PROMOTED)
def test_automatic_failover_chooses(name):
    situation, candidate, donor = PROMOTED[name]
    plan = decide(situation).failover
    assert (plan.candidate, plan.donor) == (candidate, donor)
    assert any("was passed over" in reason for reason in plan.reasons)


@pytest.mark.parametrize("name", REFUSED)
def test_automatic_failover_refuses_and_pages_once(name):
    situation, code = REFUSED[name]
    verdict = decide(situation)
    assert (verdict.failover, verdict.changes) == (None, [])
    assert f"refused:{code}" in verdict.state.announced.conditions
    assert [event.severity for event in verdict.events if event.kind == "promotion_refused"] == ["page"]
    assert decide(replace(situation, state=verdict.state)).events == []


def test_refusal_shows_how_far_behind_the_last_replica_is():
    s = bereaved(orphan("db2", f"{A}:1-4"), failing(replica("db3")))
    with pytest.raises(Refused, match=r"db2 lacks at least 6 transaction.*--accept-data-loss"):
        promotion.plan_failover(s, Request(by="dba"))
    assert promotion.plan_failover(s, Request(by="dba", accept_data_loss=True)).candidate == "db2"


def test_accepting_data_loss_does_not_waive_the_errant_check():
    s = errant.review(bereaved(db3=ERRANT_AHEAD))
    with pytest.raises(Refused) as caught:
        promotion.plan_failover(s, Request(by="dba", to="db3", accept_data_loss=True))
    assert (caught.value.code, caught.value.facts["errant"]) == ("errant_transactions", f"{C}:1")
    assert "equal to the primary's, once the cluster has a working primary" in str(caught.value)


@pytest.mark.parametrize(
    ("checked", "found", "accepted", "code"),
    [
        (f"{A}:1-9", "", None, "errant_check_stale"),
        (f"{A}:1-10", f"{B}:1", None, "errant_transactions"),
        (f"{A}:1-10", f"{B}:1", f"{B}:1-2", "errant_transactions"),
    ],
)
def test_commit_point_needs_a_verdict_for_the_exact_set(checked, found, accepted, code):
    s = bereaved()
    request = Request(by="dba", to="db2", accept_errant=accepted)
    with pytest.raises(Refused) as caught:
        commit.promote(s, request, s.status("db2"), ErrantVerdict("db2", gtids(checked), gtids(found)))
    assert caught.value.code == code


def test_commit_point_starts_an_epoch_that_is_unprotected_until_its_barrier():
    s = bereaved()
    status = s.status("db2")
    state = commit.promote(s, Request(by="dba"), status, errant.check_without_primary(s, "db2", status)).state
    assert (state.primary, state.epoch, state.protection.ackers) == ("db2", 2, {"db3": Acker()})
    assert (state.protection.protected, state.protection.degraded) == (False, False)


def test_primary_that_is_promoted_before_the_controller_took_charge_still_opens_with_semi_sync():
    s = bereaved(protected=False, ackers={}, semi_sync="as_found")
    status, request = s.status("db2"), Request(by="dba", accept_data_loss=True)
    state = commit.promote(s, request, status, errant.check_without_primary(s, "db2", status)).state
    assert (state.protection.degraded, (state.protection.semi_sync == "as_found")) == (False, False)


@pytest.mark.parametrize(
    ("s", "code"),
    [
        (bereaved(), "primary_unavailable"),
        (cluster(primary(waited=3)), "primary_stalled"),
        (cluster(db2=replica("db2", lag_seconds=30)), "target_lagging"),
        (cluster(db2=replica("db2", filtered=True)), "target_not_eligible"),
        (cluster(db2=replica("db2", receiver="connecting")), "target_not_eligible"),
    ],
)
def test_switchover_refuses(s, code):
    with pytest.raises(Refused) as caught:
        promotion.plan_switchover(s, Request(by="dba", to="db2"))
    assert caught.value.code == code


def test_readiness_says_what_is_missing():
    assert (readiness.forecast(cluster()).candidate, readiness.forecast(cluster()).obstacles) == ("db2", [])
    [reason] = readiness.forecast(cluster(db3=failing(replica("db3")))).obstacles
    assert "db3 is unreachable" in reason


def test_silence_that_nobody_can_confirm_is_paged_and_left_to_a_person():
    s = cluster(failing(primary(), "silent"), *(replica(name, quiet=9, heartbeat_period=30) for name in ("db2", "db3")))
    verdict = decide(s)
    assert verdict.failover is None
    assert ("primary_unreachable", "page") in [(event.kind, event.severity) for event in verdict.events]
    assert promotion.plan_failover(s, Request(by="dba")).candidate == "db2"


def test_new_primary_that_dies_before_it_has_a_follower_can_be_replaced_by_the_old_one():
    operation = Operation(
        id="x",
        cluster="main",
        kind="switchover",
        request=Request(by="dba"),
        old_primary="db2",
        started_at=WALL,
        committed=True,
    )
    s = bereaved(
        track(status("db2", f"{A}:1-10")),
        orphan("db3", f"{A}:1-9", host="db2", receiver="stopped"),
        interrupted={"db3": True},
        protected=False,
        operation=operation.in_step("open", WALL),
    )
    verdict = decide(s)
    assert (verdict.finished.state, verdict.finished.code) == ("failed", "primary_died")
    plan = promotion.plan_failover(replace(s, state=verdict.state), Request(by="dba", accept_data_loss=True))
    assert plan.candidate == "db2"


def test_commit_point_refuses_a_candidate_that_lacks_what_an_acker_received():
    s = bereaved(db3=AHEAD)
    status = s.status("db2")
    with pytest.raises(Refused, match=f"{A}:11-12, which db3 received"):
        commit.promote(s, Request(by="dba"), status, errant.check_without_primary(s, "db2", status))


def test_high_errant_number_on_mariadb_hides_no_backlog():
    source = Source("db1", 3306, fetched=gtids("0-1-50"), applied=gtids("0-1-40"))
    behind = status("db2", "0-1-40,0-2-1000", flavor="mariadb", source=source)
    assert behind.has_backlog
    assert not behind.has_received(gtids("0-1-51"))
    assert not replace(behind, source=replace(source, applied=gtids("0-1-50"))).has_backlog


@pytest.mark.parametrize(
    ("waited", "third_answers", "is_fenced"), [(0, True, False), (1, True, True), (0, False, True)]
)
def test_old_primary_of_a_switchover_waits_for_the_opening_unless_that_needs_it(waited, third_answers, is_fenced):
    began = WALL - timedelta(seconds=waited)
    moving = Operation(
        id="1", cluster="main", kind="switchover", request=AUTOMATIC, old_primary="db1", started_at=began
    )
    s = cluster(
        primary(read_only=True),
        db3=replica("db3") if third_answers else failing(replica("db3")),
        primary="db2",
        opened_boot=None,
        operation=replace(moving.in_step("open", began), committed=True),
    )
    assert (Fence("db1") in repair.plan(s)[1]) == is_fenced


def test_token_that_is_named_tillerman_is_still_a_person():
    s = bereaved(last_failover_at=WALL)
    with pytest.raises(Refused, match="cooldown"):
        promotion.plan_failover(s, AUTOMATIC)
    assert promotion.plan_failover(s, Request(by="tillerman")).candidate == "db2"


def test_plan_from_another_epoch_is_refused():
    permission.check_epoch(cluster(), Request(by="dba", expected_epoch=1))
    with pytest.raises(Refused) as refusal:
        permission.check_epoch(cluster(epoch=2), Request(by="dba", expected_epoch=1))
    assert refusal.value.code == "plan_outdated"


@pytest.mark.parametrize(
    "s",
    [
        cluster(db3=track(replace(replica("db3").status, origin=B))),
        cluster(db3=track(replace(replica("db3").status, read_only=False))),
        cluster(db3=replica("db3", fetched=f"{A}:1-10", executed=f"{A}:1-9", applier_running=False)),
        cluster(primary_record=None),
    ],
    ids=["a cloned UUID", "a writable replica", "an acker that could not pass its writes on", "no record"],
)
def test_status_and_explain_agree_that_nothing_would_be_promoted(s):
    status, explained = views.describe_cluster(s, [], None).failover_ready, views.describe_forecast(s)
    assert (status.ready, explained.candidate) == (False, None)
    assert status.reasons and explained.reasons
