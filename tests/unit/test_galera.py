"""The rules for Galera, on what is hard to bring about on real servers."""

from dataclasses import replace
from datetime import timedelta

import pytest

from tests.unit.clusters import NOW, WALL, cluster, failing, status, storing, track
from tillerman_controller.cluster.verdict import decide
from tillerman_controller.galera.decide import writer
from tillerman_controller.model.operation import Request
from tillerman_controller.model.snapshot import Track
from tillerman_controller.rules import readiness
from tillerman_core.topology import GaleraMember
from tillerman_mysql.galera import member_of, view_timeout

ALL = ("db1", "db2", "db3")


def member(name, state="synced", view=5, among=ALL, committed=100, at=NOW, **changes):
    own = GaleraMember(state, "uuid", committed, view=view, addresses=among, own_address=name)
    return track(status(name, "", read_only=False, galera=replace(own, **changes)), at)


def survivors(**changes):
    return [member(name, **{"view": 6, "among": ("db2", "db3")} | changes) for name in ("db2", "db3")]


def galera(db1=None, db2=None, db3=None, settings=None, **state):
    members = [given or member(name) for name, given in zip(ALL, (db1, db2, db3), strict=True)]
    return cluster(*members, settings={"topology": "galera"} | (settings or {}), ackers={}, **state)


DEAD = failing(member("db1", at=NOW - 3))


def kinds(verdict):
    return [event.condition for event in verdict.wrong if event.severity == "page"]


@pytest.mark.parametrize(
    ("s", "successor"),
    [
        (galera(DEAD), None),
        (galera(DEAD, *survivors()), "db2"),
        # With an arbitrator, and with addresses that tell nothing.
        (galera(DEAD, *survivors(among=("AUTO", "", "AUTO"))), "db2"),
        (galera(DEAD, *survivors(among=("AUTO", "AUTO", "AUTO"))), None),
        # A member that is not in the settings has taken its seat.
        (galera(DEAD, *survivors(among=("db2", "db3", "db9"))), "db2"),
        # The others have not noticed yet, and may end in the minority too.
        (galera(member("db1", "non-primary", among=("db1",))), None),
        (galera(DEAD, member("db2"), member("db3", view=6, among=("db3", "db8", "db9"))), "db3"),
        (galera(DEAD, member("db2", "donor", 6, ("db2", "db3")), member("db3", view=6, among=("db2", "db3"))), "db3"),
        (galera(DEAD, member("db2", "joining", 6, ("db2", "db3")), member("db3", "donor", 6, ("db2", "db3"))), "db3"),
        (galera(DEAD, *survivors(state="desynced")), None),
        (galera(DEAD, *survivors(), priorities={"db3": 200}), "db3"),
        (galera(DEAD, *survivors(), settings={"mode": "manual"}), None),
    ],
)
def test_writer_is_replaced_only_from_a_view_without_it(s, successor):
    plan = decide(s).failover
    assert (plan and plan.candidate) == successor


@pytest.mark.parametrize("state", ["synced", "donor"])
def test_component_that_began_behind_the_writer_is_refused_even_once_it_has_passed_it(state):
    first = decide(galera(DEAD, *survivors(state=state, view=1, committed=60), settings={"mode": "follow"}))
    assert kinds(first) == ["refused:history_differs"]
    later = replace(galera(DEAD, *survivors(view=1, committed=160), settings={"mode": "follow"}), state=first.state)
    assert decide(later).failover is None
    assert writer.plan(later, "failover", Request(by="dba", accept_data_loss=True)).candidate == "db2"


def test_with_no_member_up_the_page_has_their_last_positions():
    verdict = decide(galera(*(failing(member(name, committed=100 + n)) for n, name in enumerate(ALL))))
    [page] = [event.message for event in verdict.wrong if event.kind == "no_quorum"]
    assert "db3 was last seen at 102" in page and "galera_new_cluster" in page


def test_last_member_stays_the_writer_whatever_its_state():
    verdict = decide(galera(member("db1", "desynced"), member("db2", "joining"), member("db3", "donor")))
    assert (verdict.switchover, verdict.state.route.writer, set(verdict.state.route.readers.values())) == (
        None,
        "db1",
        {0},
    )


def test_two_members_are_not_ready_and_an_arbitrator_mends_that():
    for among, ready in ((("db1", "db2"), False), (("db1", "", "db2"), True)):
        s = galera(member("db1", among=among), member("db2", among=among), failing(member("db3", view=4)))
        assert (readiness.forecast(s).obstacles == []) == ready


def test_commits_that_stand_still_name_the_slow_member():
    stalled = replace(member("db1"), stalled_since=NOW - 60)
    [page] = [one for one in decide(galera(stalled, db3=member("db3", queued=40))).wrong if one.severity == "page"]
    assert "db3 has 40 transactions to apply" in page.message


@pytest.mark.parametrize(
    ("values", "state"),
    [({}, "synced"), ({"pxc_maint_mode": "MAINTENANCE"}, "rejecting"), ({"wsrep_local_state": "3"}, "joining")],
)
def test_state_of_a_member(values, state):
    usual = {"wsrep_cluster_status": "Primary", "wsrep_local_state": "4", "wsrep_ready": "ON"}
    assert member_of(usual | values, 15).state == state


def test_addresses_left_over_from_an_earlier_view_do_not_show_the_writer_to_be_gone():
    shown = {"wsrep_incoming_addresses": "db1,db2", "wsrep_cluster_size": "3", "wsrep_local_index": "1"}
    stale = member("db2", among=member_of(shown, 15).addresses)
    assert decide(galera(DEAD, stale)).failover is None
    assert decide(galera(None, stale)).state.component.split_since is None


def test_view_timeout_is_galeras_own():
    assert [view_timeout(f"evs.inactive_timeout = {text}; a = b") for text in ("PT15S", "PT1M30.5S")] == [15, 90.5]


def test_member_that_is_still_applying_in_the_old_view_raises_no_doubt():
    cut_off = member("db1", "non-primary", view=-1, among=("db1",), at=NOW - 1)
    assert decide(galera(cut_off, member("db2", committed=99))).state.component.history_doubt is None


def test_second_component_is_seen_with_a_member_out_of_reach_and_only_a_person_changes_sides():
    s = galera(member("db1", among=("db1", "db3")), member("db2", view=7, among=("db2",)), failing(member("db3")))
    at_first = decide(s)
    assert (kinds(at_first), at_first.failover, at_first.state.component.split_since) == ([], None, WALL)
    verdict = decide(storing(s, split_since=WALL - timedelta(seconds=1)))
    assert (kinds(verdict), verdict.failover, verdict.state.route.writer) == (["split_brain"], None, "db1")
    assert writer.plan(s, "failover", Request(by="dba", to="db2", accept_data_loss=True)).candidate == "db2"


def test_writer_that_answers_with_an_error_is_no_joiner():
    verdict = decide(galera(failing(member("db1", view=4), "error"), member("db2", "donor")))
    assert (verdict.state.component.transfers, verdict.failover) == ({}, None)


def test_status_says_that_writes_wait_for_the_view():
    assert "writes wait until Galera has a view without it" in readiness.forecast(galera(DEAD)).obstacles[0]


@pytest.mark.parametrize(("restarted", "successor"), [(["db3"], "db2"), (["db2", "db3"], None)])
def test_new_controller_doubts_a_component_whose_every_member_has_restarted(restarted, successor):
    boots = decide(galera()).state.component.member_boots | dict.fromkeys(restarted, 1)
    verdict = decide(galera(failing(Track()), *survivors(), member_boots=boots))
    assert (verdict.failover and verdict.failover.candidate) == successor
    assert kinds(verdict) == ([] if successor else ["refused:history_differs"])
