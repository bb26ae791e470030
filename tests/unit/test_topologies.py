"""Sites, chains and feeds, by the pure rules."""

from dataclasses import replace

import pytest
from pydantic import ValidationError

from tests.unit.clusters import A, bereaved, cluster, failing, gtids, orphan, primary, replica, storing, track
from tillerman_agent.policy.readers import Choice, Evidence, choose
from tillerman_controller.cluster import members
from tillerman_controller.cluster.verdict import decide
from tillerman_controller.model.members import AddedServer
from tillerman_controller.model.operation import AUTOMATIC
from tillerman_controller.model.primary import Feed, PrimaryRecord
from tillerman_controller.model.snapshot import Track
from tillerman_controller.replication.decide import chains, errant, eviction, feeds, foreign, promotion, repair
from tillerman_controller.rules import consumers, membership
from tillerman_core.errors import Refused
from tillerman_core.observation import Source
from tillerman_core.proxy import LiveRouting
from tillerman_core.settings.controller import ClusterSettings
from tillerman_core.topology import BinlogReader, Channel, GroupMember

X, Y = (f"{digit * 8}-0000-0000-0000-000000000000" for digit in "12")


def servers(**entries):
    return {
        "servers": {
            name: {"host": name, "replication_user": f"repl_{name}"} | entries.get(name, {})
            for name in ("db1", "db2", "db3")
        }
    }


SITES = servers(db1={"site": "east"}, db2={"site": "west"}, db3={"site": "east"})
CHAIN = servers(db3={"source": "db2"})


def test_failover_stays_in_its_site_and_catches_up_from_the_other():
    plan = promotion.plan_failover(bereaved(orphan("db2", f"{A}:1-12"), settings=SITES), AUTOMATIC)
    assert (plan.candidate, plan.donor) == ("db3", "db2")


def test_site_breaks_a_tie_where_a_failover_may_leave_it():
    plan = promotion.plan_failover(bereaved(settings=SITES | {"failover_sites": ["west"]}), AUTOMATIC)
    assert "db2 was passed over: it is in another site" in plan.reasons


@pytest.mark.parametrize(
    ("site", "lags", "min_readers", "serving"),
    [
        ("west", (0, 0), 1, {"db2"}),
        ("west", (9, 0), 1, {"db3"}),
        ("west", (0, 0), 2, {"db2", "db3"}),
        ("north", (0, 0), 1, {"db2", "db3"}),
        (None, (0, 0), 0, {"db2", "db3"}),
    ],
)
def test_reads_prefer_the_hosts_site(site, lags, min_readers, serving):
    route = cluster(settings=SITES | {"min_readers": min_readers}).state.route
    evidence = Evidence(0, "db1", dict(zip(("db2", "db3"), lags, strict=True)), False, False, LiveRouting(), site=site)
    readers = choose(route, evidence, Choice()).routing.readers["default"]
    assert {name for name, one in readers.items() if not one.draining} == serving


@pytest.mark.parametrize(
    ("middle", "chained", "source"),
    [
        (replica("db2"), replica("db3", host="db2"), "db2"),
        # Only the controller has lost it.
        (failing(replica("db2"), "silent"), replica("db3", host="db2"), "db2"),
        (failing(replica("db2"), "silent"), replica("db3", host="db2", quiet=5), "db1"),
        (replica("db2", applier_running=False, applier_error="duplicate key"), replica("db3", host="db2"), "db1"),
        (replica("db2", lag_seconds=30), replica("db3"), "db1"),
        (replica("db2", lag_seconds=0), replica("db3"), "db2"),
    ],
)
def test_whom_a_chained_replica_follows(middle, chained, source):
    assert chains.wanted_source(cluster(db2=middle, db3=chained, settings=CHAIN), "db3") == source


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (servers(db1={"site": "east"}), "gives db2 no site"),
        (SITES | {"failover_sites": ["wset"]}, "wset in failover_sites"),
        (servers(db3={"source": "db9"}), "no server db9"),
        (servers(db3={"source": "db3"}), "in a circle"),
        (servers(db2={"source": "db1"}, db3={"source": "db2"}), "chained ones aside"),
        (servers(db3={"channel": "a'b"}), "replication channel"),
        (CHAIN | {"topology": "galera"}, "is Galera"),
    ],
)
def test_mistakes_in_the_settings_are_named(changes, words):
    with pytest.raises(ValidationError, match=words):
        ClusterSettings(mode="auto", user="u", password="p", replication_password="p", **changes)


def test_what_the_feeds_own_source_wrote_is_not_errant_after_the_primarys_death():
    fed = primary(f"{A}:1-10,{Y}:1-3", other_channels=(Channel("ext", "far", 3306, X, True, gtids(f"{Y}:1-3")),))
    record = errant.review(cluster(fed)).state.tenure.record
    # A controller that has started since has only the record.
    s = cluster(failing(Track()), orphan("db2", f"{A}:1-10,{X}:1,{Y}:1-9"), orphan("db3"), primary_record=record)
    assert errant.review(s).state.errant.sets == {}
    with pytest.raises(Refused, match="strands the channel 'ext' from far:3306"):
        promotion.plan_failover(s, AUTOMATIC)
    assert promotion.plan_failover(s, replace(AUTOMATIC, strand_feeds=True)).candidate == "db2"


def test_feed_that_only_the_primarys_last_answer_showed_is_not_errant_and_is_not_stranded_unasked():
    fed = primary(f"{A}:1-10,{X}:1-3", other_channels=(Channel("ext", "far", 3306, X, True),))
    s = errant.review(cluster(failing(fed), orphan("db2", f"{A}:1-10,{X}:1-9"), orphan("db3")))
    assert s.state.errant.sets == {}
    with pytest.raises(Refused, match="strands the channel 'ext' from far:3306"):
        promotion.plan_failover(s, AUTOMATIC)


def test_account_that_a_consumer_shares_is_never_locked():
    readers = [BinlogReader("repl_db2", "db2"), BinlogReader("repl_db3", "10.0.0.3")]
    s = cluster(primary(binlog_readers=tuple(readers)))
    assert (consumers.of(s, "db1"), eviction.shares_account(s, "db2")) == ([], False)
    stranger = replace(readers[0], host="debezium")
    s = cluster(primary(binlog_readers=(stranger, *readers)))
    assert (consumers.of(s, "db1"), eviction.shares_account(s, "db2")) == ([stranger], True)


def test_origin_that_a_channel_does_not_list_is_learnt_with_its_domain():
    relay = Channel("ext", "far", 3306, "8", True)
    fed = primary("0-9-50,0-1-1000", flavor="mariadb", origin="1", domain="0", other_channels=(relay,))
    s = cluster(fed, primary_record=PrimaryRecord(origins=["1"], gtids="0-9-49,0-1-900"))
    s = storing(s, primary_record=errant.record_of(s, s.primary))
    assert "own GTID domain" in str(promotion.doubt_about_data(s))
    assert errant.record_of(s, s.primary) == s.state.tenure.record
    assert s.state.tenure.record.origins == ["1", "8", "9"]
    assert not errant.record_of(s, replace(s.primary, domain="5")).feeds[0].shares_domain


def test_feed_on_the_unnamed_channel_counts_when_stopped_and_is_never_reset():
    s = errant.review(cluster(primary(source=Source("far", 3306, receiver="stopped", applier_running=False))))
    assert [one.source for one in s.state.tenure.record.feeds] == ["far:3306"]
    assert repair.plan(s)[1] == []


def test_stranded_feed_by_file_position_does_not_make_the_cluster_foreign():
    old = replica("db2", host="far", by_file_position=True)
    stranded = {"db2": [Feed(channel="", source="far:3306", origins=[])]}
    s = cluster(db2=old, db3=primary(origin="3", server_id=3, read_only=True), stranded=stranded)
    assert foreign.review(s).state.foreign is None


def test_chained_replica_needs_only_its_own_sources_binlogs():
    s = cluster(primary(purged=gtids(f"{A}:1-8")), db3=replica("db3", f"{A}:1-5", host="db2"), settings=CHAIN)
    assert not s.lacks_binlogs("db3")


def test_errant_chained_replica_is_not_quarantined_when_its_source_dies():
    leaf = orphan("db3", f"{A}:1-10,{X}:1-6", host="db2")
    s = errant.review(cluster(db2=failing(replica("db2")), db3=leaf, settings=CHAIN, errant={"db3": f"{X}:1-5"}))
    assert (s.state.errant.sets, s.state.errant.quarantined) == ({"db3": f"{X}:1-6"}, [])


def test_servers_outside_the_file_have_a_site():
    s = cluster(settings=SITES)
    with pytest.raises(Refused, match="with --site"):
        members.check_new_server(s, "db4", AddedServer(host="new"), None)
    struck = s.settings.model_copy(update={"servers": {name: s.settings.servers[name] for name in s.others}})
    assert membership.in_force(struck, s.state).servers["db1"].site == "east"


def test_primary_of_a_group_gets_no_writes_in_a_minority():
    verdict = decide(cluster(primary(group=GroupMember("online", has_majority=False))))
    assert verdict.state.route.writer is None and "no_quorum" in verdict.state.announced.conditions


def test_advice_about_one_channel_names_it_where_there_are_others():
    other = Channel("ext", "far", 3306, X, True)
    old = replica("db2", host="elsewhere", applier_running=False, fetched=f"{A}:1-11")
    old = track(replace(old.status, other_channels=(other,)))
    s = cluster(db2=old, stranded={"db2": [Feed(channel="", source="elsewhere:3306", origins=[])]})
    assert "STOP REPLICA FOR CHANNEL '' and RESET REPLICA ALL FOR CHANNEL ''" in feeds.left_to_do(s, "db2")
    assert replica("db2").status.on_own_channel("STOP REPLICA") == "STOP REPLICA"
    assert replace(old.status, channel="o'k").on_own_channel("STOP") == "STOP FOR CHANNEL 'o''k'"


def test_feed_that_was_moved_while_the_primary_did_not_answer_is_no_verdict_yet_and_bars_promotion():
    stranded = {"db2": [Feed(channel="", source="far:3306", origins=[X])]}
    fed = replica("db3", f"{A}:1-10,{X}:1-6")
    s = cluster(failing(primary(), "silent"), db3=fed, stranded=stranded)
    assert errant.review(s).state.errant.sets == {}
    assert errant.check_without_primary(s, "db3", fed.status).errant == gtids(f"{X}:1-6")
    # The primary's answer decides.
    assert errant.review(cluster(db3=fed, stranded=stranded)).state.errant.sets == {"db3": f"{X}:1-6"}
