from dataclasses import replace

import pytest

from tests.unit.clusters import NOW, WALL, A, B, C, bereaved, cluster, gtids, primary, replica, status, track
from tillerman_controller.cluster.verdict import decide
from tillerman_controller.model.errant import ErrantNote, Finding
from tillerman_controller.model.primary import PrimaryRecord
from tillerman_controller.model.snapshot import Sample
from tillerman_controller.replication.decide import errant


def verdicts(s):
    return errant.review(s).state.errant.sets


def test_commits_that_await_their_acknowledgement_are_not_errant():
    live = primary(f"{A}:1-29", in_flight=gtids(f"{A}:30-33"))
    assert verdicts(cluster(live, replica("db2", f"{A}:1-33"))) == {}


def test_only_the_extra_transaction_of_a_lagging_replica_is_named():
    assert verdicts(cluster(db2=replica("db2", f"{A}:1-4,{B}:1"))) == {"db2": f"{B}:1"}


def test_replica_read_after_the_primary_is_judged_by_its_earlier_answer():
    earlier, later = replica("db2"), replica("db2", f"{A}:1-15")
    fresh = replace(later, last=Sample(NOW + 1, NOW + 1, later.status), previous=earlier.last)
    assert verdicts(cluster(db2=fresh)) == {}


def test_only_a_live_primary_clears_a_verdict():
    assert verdicts(bereaved(errant={"db2": f"{B}:1"})) == {"db2": f"{B}:1"}
    assert verdicts(cluster(errant={"db2": f"{B}:1"})) == {}


def test_dead_primary_accounts_for_its_own_and_its_feeds_transactions():
    record = PrimaryRecord(origins=[A, C], gtids=f"{A}:1-3,{B}:1-5")
    assert str(errant.against_dead_primary(gtids(f"{A}:1-90,{B}:1-6,{C}:1-40"), record)) == f"{B}:6"
    record = PrimaryRecord(origins=["1"], gtids="0-2-50,0-1-60")
    assert str(errant.against_dead_primary(gtids("0-2-50,0-3-70,0-1-99"), record)) == "0-3-70"


def test_record_of_the_primary_is_stored_only_when_it_matters():
    assert errant.review(cluster(primary(f"{A}:1-11"))).state.tenure.record.gtids == f"{A}:1-10"
    assert errant.review(cluster(primary(f"{A}:1-12"))).state.tenure.record.gtids == f"{A}:1-12"
    assert B in errant.review(cluster(primary(f"{A}:1-10,{B}:1"))).state.tenure.record.gtids


def test_former_primary_with_transactions_of_its_own_is_quarantined():
    verdict = decide(cluster(db3=track(status("db3", f"{A}:1-10,{C}:1-2"), at=NOW - 1), ackers={}, protected=False))
    assert (verdict.state.errant.quarantined, verdict.state.errant.sets) == (["db3"], {"db3": f"{C}:1-2"})
    assert "db3" not in verdict.state.route.readers
    assert "db3" not in verdict.state.protection.ackers
    assert [change for change in verdict.changes if change.server == "db3"] == []


@pytest.mark.parametrize(
    ("setting", "serving"),
    [(None, ["no_data", "housekeeping"]), ("keep", [None, "no_data", "housekeeping", "data"]), ("drain", [])],
)
def test_which_errant_replica_serves_reads(setting, serving):
    def serves(effect):
        note = ErrantNote(
            gtids=f"{B}:1", since=WALL, changed_at=WALL, finding=effect and Finding(gtids=f"{B}:1", effect=effect)
        )
        s = cluster(
            db2=replica("db2", f"{A}:1-10,{B}:1"),
            settings=setting and {"errant_readers": setting},
            errant_notes={"db2": note},
        )
        return decide(s).state.route.readers["db2"]

    assert [effect for effect in (None, "no_data", "housekeeping", "data") if serves(effect)] == serving
