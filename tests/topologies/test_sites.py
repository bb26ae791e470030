"""Two sites, 40 ms apart: db1, db2, proxy1, the controller and the client in the east."""

import re

import pytest

from tests.adoption.person import apply_in_parallel
from tests.support import (
    assert_nothing_lost,
    configure,
    event,
    outlast,
    problem,
    run,
    stop,
    until,
    until_replaced,
    until_whole,
    who_serves,
    writes_go_to,
)
from tests.topologies.looks import checks, findings, page_shows
from tillerman_core.settings.values import Address
from tillerman_lab import access, faults, sites
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def two_sites(make_lab, database):
    return make_lab(database, topology="two-sites", servers=4, rejoin="rebuild")


def reads(lab, host, servers):
    wait_for(f"{host} to read from {servers}", lambda: who_serves(lab, host, lab.read_port, clients=8) == servers)


def writable(lab):
    """Each is asked from its own site."""
    views = {name: lab.model_copy(update={"client_netns": lab.nodes[name].netns}) for name in lab.names("database")}
    return [name for name, view in views.items() if not access.sql(view, name, "SELECT @@read_only + 0 AS ro")[0]["ro"]]


def test_reads_stay_local_a_switchover_crosses_and_a_split_leaves_one_writer(two_sites):
    lab = two_sites
    apply_in_parallel(lab)
    reads(lab, "proxy1", {"db2"})
    reads(lab, "proxy2", {"db3", "db4"})
    assert re.search(r"db3 .* west", run(lab, "status"))
    assert findings(lab) == []
    page_shows(lab, "two-sites", db1="site east", db4="site west")
    with faults.lagging(lab, "db2"):
        reads(lab, "proxy1", {"db3", "db4"})
    reads(lab, "proxy1", {"db2"})

    with CheckingClient(lab) as client:
        client.wait_for_writes()
        done = access.operate(lab, "switchover", to="db3")
        assert "the primary role moves from site east to west" in done["reasons"]
        assert until_whole(lab)["failover_ready"]["candidate"] == "db4"
        client.wait_for_writes()
        assert client.failed_writes == 0 or lab.options.proxy == "haproxy"

        # Even where it may leave the site, it cannot prove that the far side has stopped.
        configure(lab, failover_sites=["east"])
        until_whole(lab)
        far = lab.model_copy(update={"client_netns": lab.nodes["proxy2"].netns})
        with CheckingClient(far, writers=1, readers=0, target=Address(lab.nodes["proxy2"].address, 6033)) as western:
            sites.split(lab)
            assert "db4 is unreachable" in event(lab, "promotion_refused", severity="page")["message"]
            western.wait_for_writes(50)
            assert writable(lab) == ["db3"]
            faults.heal(lab)
            assert until_whole(lab)["primary"] == "db3"
            assert_nothing_lost(western)
        client.wait_for_writes()
        assert_nothing_lost(client)


@pytest.mark.one_database
def test_failover_leaves_the_site_only_where_the_settings_allow_it(two_sites):
    lab = two_sites
    with CheckingClient(lab, writers=4) as client:
        sites.split(lab)
        problem(lab, "db4 is unreachable")
        outlast(4)
        client.wait_for_writes(20)
        assert writable(lab) == ["db1"]
        faults.heal(lab)
        until_whole(lab)

        stop(lab, "db1", "database")
        assert until_replaced(lab, "db1")["primary"] == "db2"
        until(lab, lambda now: now["protected"] and not access.server(now, "db1")["acker"])
        wait_for("both ackers to pass a barrier", lambda: access.get(lab, "/v1/clusters/lab/forecast")["lossless"])
        stop(lab, "db2", "database")
        page = event(lab, "promotion_refused", severity="page")["message"]
        assert "is in site west, which is not in failover_sites" in page
        command = re.search(r"`tillerman (failover lab --to db[34])`", page)[1]
        assert "moves from site east to west" in run(lab, *command.split(), "--dry-run")
        configure(lab, failover_sites=["west"])
        writes_go_to(lab, "proxy1", until_replaced(lab, "db2")["primary"])
        primary = until_whole(lab)["primary"]
        client.wait_for_writes(20)
        assert_nothing_lost(client)
    configure(lab, failover_sites=[], servers={"db4" if primary == "db3" else "db3": {"priority": "never"}})
    assert ("sites", primary) in checks(lab)
