from dataclasses import replace

import pytest

from tests.unit.clusters import BOOT, NOW, A, bereaved, cluster, failing, gtids, orphan, primary, replica
from tillerman_controller.cluster.verdict import decide
from tillerman_controller.model.changes import SetLock
from tillerman_controller.model.operation import Request
from tillerman_controller.model.protection import Acker
from tillerman_controller.model.snapshot import Barrier
from tillerman_controller.replication.decide import commit, errant

GONE = replace(failing(replica("db3")), failing_since=NOW - 3)
LOCK = SetLock("db1", 1, "db3", "repl_db3", locked=True)
LOCKS = {"db1": {"db3": "repl_db3"}}
ONLY_DB2 = {"db2": Acker(standing="proven", boot=BOOT)}
ALONE = primary(semi_sync={"clients": 1}, followers=(2,))


def test_lock_is_stored_then_made_and_the_acker_leaves_only_after_a_barrier():
    s = cluster(ALONE, db3=GONE)
    first = decide(s)
    assert (first.state.protection.locks, first.changes, first.state.protection.ackers["db3"].standing) == (
        LOCKS,
        [LOCK],
        "proven",
    )

    locked = replace(s.snapshot, locked={(1, "db1", "db3"): True})
    second = decide(replace(s, state=first.state, snapshot=locked))
    assert (second.state.protection.ackers["db3"], second.changes) == (Acker(standing="leaving"), [])

    barrier = Barrier(second.row.round, 1, NOW - 1, gtids(f"{A}:1-10"))
    assert (
        decide(replace(s, state=second.state, snapshot=replace(locked, barrier=barrier))).state.protection.ackers
        == ONLY_DB2
    )


@pytest.mark.parametrize(
    "s",
    [
        cluster(db3=failing(replica("db3"))),
        cluster(db2=replica("db2", receiver="connecting"), db3=GONE),
        cluster(db2=replica("db2", user="repl_db3"), db3=GONE),
        cluster(db3=replace(failing(replica("db3", user="another")), failing_since=NOW - 3)),
    ],
    ids=["too soon", "no other acker is connected", "another uses its account", "it uses another account"],
)
def test_nobody_is_locked_out(s):
    assert decide(s).state.protection.locks == {}


def test_lock_that_an_earlier_epoch_made_proves_nothing():
    verdict = decide(cluster(ALONE, db3=GONE, locks=LOCKS, snapshot={"locked": {(0, "db1", "db3"): True}}))
    assert (verdict.changes, verdict.state.protection.ackers["db3"].standing) == ([LOCK], "proven")


def test_evicted_replica_is_let_in_by_the_verdict_that_stores_it_in_the_set():
    verdict = decide(cluster(ALONE, db3=replica("db3", receiver="connecting"), locks=LOCKS, ackers=ONLY_DB2))
    assert (verdict.changes, verdict.state.protection.ackers["db3"]) == ([replace(LOCK, locked=False)], Acker())
    assert verdict.state.protection.protected


def test_replica_that_is_far_behind_catches_up_before_it_joins():
    verdict = decide(cluster(ALONE, db3=replica("db3", f"{A}:1", acks=False), ackers=ONLY_DB2))
    assert (verdict.state.protection.ackers, verdict.changes) == (ONLY_DB2, [])


def test_unreachable_acker_is_carried_into_the_next_epoch():
    s = bereaved(orphan("db2"), GONE)
    status, request = s.status("db2"), Request(by="dba", accept_data_loss=True)
    state = commit.promote(s, request, status, errant.check_without_primary(s, "db2", status)).state
    assert (state.protection.ackers, state.protection.degraded, list(state.errant.missed)) == (
        {"db3": Acker()},
        True,
        ["db1", "db3"],
    )
