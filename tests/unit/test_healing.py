from dataclasses import replace
from datetime import timedelta

import pytest

from tests.unit.clusters import (
    BOOT,
    NOW,
    WALL,
    A,
    B,
    C,
    bereaved,
    cluster,
    gtids,
    orphan,
    primary,
    replica,
    status,
    track,
)
from tillerman_controller.decide import errant, promotion
from tillerman_controller.decide.actions import Heal, Lead
from tillerman_controller.decide.verdict import decide
from tillerman_controller.state import Acker, ErrantNote, Finding, Hold, PrimaryRecord, Request
from tillerman_core.errors import Refused
from tillerman_core.observation import Source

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
    assert (errant.review(s).state.errant, errant.review(s).state.quarantined) == ({"db3": lost}, ["db3"])


def test_server_that_missed_a_failover_is_judged_by_what_was_kept_then():
    s = cluster(db3=replica("db3", f"{A}:1-9"), missed={"db3": PrimaryRecord(origins=[A], gtids=f"{A}:1-8")})
    state = errant.review(s).state
    assert (state.errant, state.quarantined, state.missed) == ({"db3": f"{A}:9"}, ["db3"], {})


def test_new_primary_forgets_its_source_before_it_writes_the_journal_row():
    stopped = Source("db2", 3306, receiver="stopped", applier_running=False)
    verdict = decide(cluster(primary(read_only=True, source=stopped), opened_boot=None, journal_epoch=0))
    assert (verdict.changes, verdict.row) == ([Lead("db1", 1, forget_source=True)], None)


def test_primary_that_was_never_seen_is_replaced_only_on_request_and_by_comparing_the_replicas():
    s = bereaved(orphan("db2", f"{A}:1-10,{B}:1", origin=A), orphan("db3", f"{A}:1-11", origin=A), primary_record=None)
    assert "refused:primary_never_seen" in decide(s).state.announced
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
