"""A server outside the cluster that feeds a member. It is db4, which the settings no longer list."""

import re
import threading
from contextlib import contextmanager

import pytest

from tests.adoption.person import apply_in_parallel
from tests.support import (
    assert_nothing_lost,
    configure,
    edited,
    event,
    events,
    outlast,
    post,
    problem,
    refusal,
    run,
    server,
    stop,
    until,
    until_replaced,
    wait_until_equal,
)
from tests.topologies.looks import checks, page_shows
from tillerman_lab import access, lifecycle
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for

MEMBERS = ["db1", "db2", "db3"]


def with_an_outsider(make_lab, database, domain=7):
    lab = make_lab(database, servers=4)
    stop(lab, "db4", "heartbeat")
    del lab.nodes["db4"].pidfiles["heartbeat"]
    run(lab, "server", "remove", "lab", "db4", "--yes")
    until(lab, lambda now: len(now["servers"]) == 3)
    with edited(lab, "ctl1", "controller") as settings:
        del settings["clusters"][lab.cluster]["servers"]["db4"]
    until(lab, lambda now: now["failover_ready"]["ready"])
    [running] = access.sql(lab, "db4", "SELECT VERSION() AS version")
    has_old_words = database[0] == "mariadb" or running["version"].startswith("8.0.")
    forget = ["RESET MASTER" if has_old_words else "RESET BINARY LOGS AND GTIDS"]
    forget += ["SET GLOBAL gtid_slave_pos = ''", f"SET GLOBAL gtid_domain_id = {domain}"] * (database[0] == "mariadb")
    access.sql(lab, "db4", "STOP REPLICA", "RESET REPLICA ALL", "SET GLOBAL read_only = 0", *forget)
    access.sql(lab, "db4", "CREATE TABLE app.fed (id SERIAL PRIMARY KEY)")
    return lab


def add_channel(lab, name, channel, source="db4"):
    options = (
        f"SOURCE_HOST = '{lab.nodes[source].address}', SOURCE_USER = 'admin', SOURCE_PASSWORD = '{lab.admin.password}'"
    )
    change = f"CHANGE REPLICATION SOURCE TO {options}, SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1"
    if lab.options.database == "mariadb":
        change = f"CHANGE MASTER TO {options.replace('SOURCE', 'MASTER')}, MASTER_USE_GTID = slave_pos"
    access.sql(lab, name, f"{change} FOR CHANNEL '{channel}'", f"START REPLICA FOR CHANNEL '{channel}'")


def remove_channel(lab, name, channel):
    access.sql(lab, name, f"STOP REPLICA FOR CHANNEL '{channel}'", f"RESET REPLICA ALL FOR CHANNEL '{channel}'")


def connection_of_the_feed(lab):
    """It is another after any stop or change of the channel."""
    return [row["Id"] for row in access.sql(lab, "db4", "SHOW PROCESSLIST") if "Binlog Dump" in row["Command"]]


@contextmanager
def writing_outside(lab):
    done = threading.Event()

    def write():
        with access.as_admin(lab, "db4") as connection:
            while not done.wait(0.005):
                access.execute(connection, "INSERT INTO app.fed VALUES ()")

    (thread := threading.Thread(target=write)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def until_all_have_the_feed(lab, names):
    def counts():
        return {access.sql(lab, name, "SELECT COUNT(*) AS n FROM app.fed")[0]["n"] for name in [*names, "db4"]}

    wait_for("the feed to arrive", lambda: len(counts()) == 1)


def assert_never_errant(lab):
    assert events(lab, "errant_transactions") + events(lab, "errant_cleared") == []
    assert [one["errant"] for one in access.status(lab)["servers"]] == [""] * 3


def test_fed_primary_dies_and_no_verdict_is_false(make_lab, database):
    lab = with_an_outsider(make_lab, database)
    apply_in_parallel(lab)
    add_channel(lab, "db1", "ext")
    with writing_outside(lab), CheckingClient(lab, writers=2) as client:
        reasons = until(lab, lambda now: not now["failover_ready"]["ready"] and now["protected"])["failover_ready"]
        assert "a promotion strands the channel 'ext' from 10.77.0.14:3306 on db1" in reasons["reasons"][0]
        assert re.search(r"← ext +10.77.0.14:3306 +feed +running", run(lab, "status"))
        assert checks(lab) == {("feed", "db1")}
        page_shows(lab, "feed", db1="fed by 10.77.0.14:3306 on ext")
        assert refusal(post(lab, "switchover")) == "strands_feed"
        assert_never_errant(lab)

        stop(lab, "db1", "database")
        assert "--strand-feeds" in event(lab, "promotion_refused", severity="page")["message"]
        assert_never_errant(lab)
        # The store alone has to know of the feed.
        configure(lab, strand_feeds=True)
        primary = until_replaced(lab, "db1")["primary"]
        assert_never_errant(lab)
        assert "strands the channel 'ext'" in event(lab, "failover")["message"]
        assert f"set the feed up on {primary}" in problem(lab, "no longer feeds")
        add_channel(lab, primary, "ext")
        client.wait_for_writes(20)
        assert_nothing_lost(client)
    until_all_have_the_feed(lab, ["db2", "db3"])


@pytest.mark.parametrize("channel", ["ext", ""])
def test_switchover_leaves_the_feed_untouched_and_the_old_primary_rejoins_once_it_is_moved(make_lab, database, channel):
    lab = with_an_outsider(make_lab, database)
    add_channel(lab, "db1", channel)
    with writing_outside(lab), CheckingClient(lab, writers=2) as client:
        until(lab, lambda now: server(now, "db1")["outside_channels"] and now["protected"])
        before = wait_for("the feed", lambda: connection_of_the_feed(lab))
        assert "strands the" in run(lab, "switchover", "lab", "--to", "db2", "--strand-feeds", "--yes")
        problem(lab, "stayed on db1")
        until(lab, lambda now: now["protected"] and not server(now, "db1")["acker"])
        outlast(2)
        assert_never_errant(lab)
        assert connection_of_the_feed(lab) == before
        assert refusal(post(lab, "servers/db1/rebuild")) == "has_outside_channel"
        assert events(lab, "repair_failed") == []

        add_channel(lab, "db2", "ext")
        remove_channel(lab, "db1", channel)
        until(lab, lambda now: server(now, "db1")["source"] == "db2" and server(now, "db1")["acker"])
        assert_nothing_lost(client)
    until_all_have_the_feed(lab, MEMBERS)
    assert_never_errant(lab)


def test_feed_on_the_unnamed_channel_goes_on_after_the_primary_restarts(make_lab, database):
    lab = with_an_outsider(make_lab, database)
    add_channel(lab, "db1", "")
    with writing_outside(lab):
        # Only once the feed's GTIDs have been seen on the primary can they be told from errant ones.
        until(lab, lambda now: server(now, "db1")["outside_channels"] and "," in server(now, "db1")["gtids"])
        stop(lab, "db1", "database")
        lifecycle.start(lab, "db1")
        until(lab, lambda now: server(now, "db1")["read_only"] is False and now["protected"])
    until_all_have_the_feed(lab, MEMBERS)
    assert_never_errant(lab)


def test_replica_of_two_clusters_is_repointed_on_its_own_channel_alone(make_lab, database):
    lab = with_an_outsider(make_lab, database)
    with edited(lab, "ctl1", "controller"):
        stop(lab, "ctl1", "controller")
        remove_channel(lab, "db3", "")
        add_channel(lab, "db3", "shop", source="db1")
        add_channel(lab, "db3", "ext")
        lifecycle.start(lab, "ctl1")
    assert 'give db3 channel = "shop"' in problem(lab, "which is not tillerman's")
    assert ("stray_channel", "db3") in checks(lab)
    configure(lab, servers={"db3": {"channel": "shop", "priority": "never"}})
    with writing_outside(lab), CheckingClient(lab, writers=2) as client:
        problem(lab, "Stop that channel until it is no acker")
        access.sql(lab, "db3", "STOP REPLICA FOR CHANNEL 'ext'")
        until(lab, lambda now: server(now, "db3")["errant"] and not server(now, "db3")["acker"])
        wait_for("its old connection to end", lambda: not connection_of_the_feed(lab))
        access.sql(lab, "db3", "START REPLICA FOR CHANNEL 'ext'")
        until(lab, lambda now: now["failover_ready"]["ready"])
        before = wait_for("the feed", lambda: connection_of_the_feed(lab))
        stop(lab, "db1", "database")
        until(lab, lambda now: now["primary"] == "db2" and server(now, "db3")["source"] == "db2")
        client.wait_for_writes(20)
        assert connection_of_the_feed(lab) == before
        assert_nothing_lost(client)
    wait_until_equal(lab, ["db2", "db3"])
    until_all_have_the_feed(lab, ["db3"])
    assert events(lab, "quarantined", server="db3") == []


def test_feed_in_the_clusters_own_domain_makes_a_failover_unprovable(make_lab):
    lab = with_an_outsider(make_lab, ("mariadb", None), domain=0)
    configure(lab, strand_feeds=True)
    add_channel(lab, "db1", "ext")
    until(lab, lambda now: "own GTID domain" in " ".join(now["failover_ready"]["reasons"]))
    assert ("feed_domain", "db1") in checks(lab)
