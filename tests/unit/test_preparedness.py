"""Replicas that would make a poor primary."""

import pytest

from tests.unit.clusters import A, bereaved, cluster, orphan
from tests.unit.test_sickness import cut_off, remedy
from tillerman_controller.cluster.verdict import decide
from tillerman_controller.model.operation import Request
from tillerman_controller.replication.decide import promotion
from tillerman_controller.rules import readiness
from tillerman_core.errors import Refused
from tillerman_core.topology import Preparedness

SOUND, NO_BEATS = Preparedness({}, True), Preparedness({}, False)
NO_ACCOUNT, WRONG_PASSWORD = (Preparedness({"repl_db3": fault}, True) for fault in ("missing", "password"))


def examined(**found):
    return {"preparedness": dict.fromkeys(("db1", "db2", "db3"), SOUND) | found}


def warnings(situation):
    return [(event.kind, event.server) for event in decide(situation).wrong]


@pytest.mark.parametrize(
    ("found", "kind"),
    [(NO_ACCOUNT, "account_unusable"), (WRONG_PASSWORD, "account_unusable"), (NO_BEATS, "no_heartbeat_writer")],
)
def test_it_is_warned_of_and_loses_a_tie_but_is_promoted_if_it_has_more(found, kind):
    snapshot = examined(db2=found)
    assert warnings(cluster(snapshot=snapshot)) == [(kind, "db2")]
    assert decide(bereaved(snapshot=snapshot, priorities={"db2": 500})).failover.candidate == "db3"
    assert decide(bereaved(orphan("db2", f"{A}:1-11"), snapshot=snapshot)).failover.candidate == "db2"


@pytest.mark.parametrize(
    "situation",
    [
        cluster(snapshot=examined(db1=WRONG_PASSWORD, db2=WRONG_PASSWORD)),
        cluster(snapshot=examined(db1=NO_BEATS, db2=NO_BEATS, db3=NO_BEATS)),
        cluster(snapshot=examined(db2=Preparedness({"repl_db3": "locked"}, True)), locks={"db2": {"db3": "repl_db3"}}),
    ],
    ids=["the primary refuses that password too", "pt-heartbeat runs elsewhere", "the lock is tillerman's"],
)
def test_these_are_no_fault_of_the_replica(situation):
    assert warnings(situation) == []


def test_no_switchover_goes_where_a_replica_could_not_follow():
    with pytest.raises(Refused, match="has no account repl_db3, so db3 could not replicate from it"):
        promotion.plan_switchover(cluster(snapshot=examined(db2=NO_ACCOUNT)), Request(by="dba", to="db2"))


def test_primary_that_no_replica_hears_stays_if_no_replica_could_follow_another():
    assert remedy(cut_off(snapshot=examined(db2=NO_ACCOUNT))) == ("failover", "db3")
    assert remedy(cut_off(snapshot=examined(db2=NO_ACCOUNT, db3=Preparedness({"repl_db2": "locked"}, True)))) is None


def test_status_is_not_ready_if_a_write_could_not_be_passed_on():
    situation = cluster(snapshot=examined(db2=NO_ACCOUNT), priorities={"db2": "never"})
    assert "db2 could have to pass an acknowledged write on" in readiness.forecast(situation).obstacles[0]
