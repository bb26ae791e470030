"""Clients that keep their connections for hours."""

import time
from contextlib import ExitStack

import pytest

from tests.support import (
    INSERT,
    change_source,
    configure,
    edited,
    events,
    reads_go_to,
    replication,
    run,
    stop,
    until,
    write_on_replica,
)
from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for

WHO = "SELECT @@server_id AS id"


def session_on(lab, stack, name):
    """Through the read port. A user variable ties it to that server behind any proxy."""

    def lands_there():
        session = stack.enter_context(access.connect(lab, lab.vip, lab.read_port, lab.app))
        return session if access.execute(session, "SELECT @mine := 1", WHO) == [{"id": int(name[-1])}] else None

    return wait_for(f"a session on {name}", lands_there)


def server_of(session):
    try:
        return f"db{access.execute(session, WHO)[0]['id']}"
    except TillermanError:
        return None


@pytest.mark.one_database
def test_session_on_a_drained_reader_is_closed_after_the_grace_and_no_other_is(routed_lab):
    lab = routed_lab
    configure(lab, reader_grace="4s")
    reads_go_to(lab, {"db2", "db3"})
    with ExitStack() as stack:
        fresh, stale = (session_on(lab, stack, name) for name in ("db2", "db3"))
        with faults.lagging(lab, "db3"):
            began = time.monotonic()
            wait_for("the session to be closed", lambda: server_of(stale) is None)
            assert time.monotonic() - began > 2
        assert server_of(fresh) == "db2"

        reads_go_to(lab, {"db2", "db3"})
        lifecycle.wait_until_ready(lab)
        left = session_on(lab, stack, "db3")
        run(lab, "maintenance", "start", "lab", "db3", "--for", "10m", "--reason", "a patch", "--wait")
        assert (server_of(left), server_of(fresh)) == (None, "db2")
    assert events(lab, "edit_reverted") == []


def test_session_that_also_writes_only_loses_a_drained_reader_behind_maxscale(make_lab):
    lab = make_lab(proxy="maxscale")
    configure(lab, reader_grace="1s")
    for host in lab.names("proxy"):
        path = lab.folder / host / "maxscale.cnf"
        path.write_text(path.read_text().replace("max_slave_connections = 0\n", ""))
        stop(lab, host, "proxy")
        with edited(lab, host, "agent") as settings:
            del settings["clusters"]["lab"]["reader_service"]
    with wait_for("a login", lambda: access.connect(lab, lab.vip, lab.write_port, lab.app)) as session:
        wait_for("a read on db3", lambda: server_of(session) == "db3")
        run(lab, "maintenance", "start", "lab", "db3", "--for", "10m", "--reason", "a patch", "--wait")
        assert {server_of(session) for _ in range(50)} == {"db2"}
        access.execute(session, INSERT)


@pytest.mark.one_database
def test_pool_that_has_read_variables_follows_a_switchover_behind_proxysql(make_lab, database):
    lab = make_lab(database, "proxysql")
    with ExitStack() as stack:
        pool = [stack.enter_context(access.connect(lab, lab.vip, lab.write_port, lab.app)) for _ in range(4)]
        assert list(map(server_of, pool)) == ["db1"] * 4
        access.operate(lab, "switchover", to="db2")
        assert list(map(server_of, pool)) == ["db2"] * 4
        access.execute(pool[0], INSERT)


def test_replica_that_hears_nothing_leaves_the_readers_without_a_heartbeat(lab):
    stop(lab, "db1", "heartbeat")
    with CheckingClient(lab, writers=1, readers=0):
        until(lab, lambda now: any("the heartbeat of db1 has stopped" in one for one in now["problems"]))
        reads_go_to(lab, {"db2", "db3"})
        faults.cut(lab, "db3", ["db1"])
        reads_go_to(lab, {"db2"})
        faults.heal(lab)
        reads_go_to(lab, {"db2", "db3"})


@pytest.mark.one_database
def test_replica_serves_no_reads_once_an_errant_transaction_has_changed_data(make_lab, database):
    lab = make_lab(database, errant_repair="on_request")
    faults.plant_errant(lab, "db2")
    write_on_replica(lab, "db3", INSERT)
    until(lab, lambda now: all(one["errant"] for one in now["servers"][1:]))
    reads_go_to(lab, {"db2"})
    configure(lab, errant_readers="keep")
    reads_go_to(lab, {"db2", "db3"})


def test_former_primary_replicates_with_the_tls_that_its_peers_had(make_lab, database):
    lab = make_lab(database)
    with edited(lab, "ctl1", "controller") as settings:
        del settings["clusters"]["lab"]["replication_ca"]
    own = {option: str(lab.ca.with_name(f"db2.{ending}")) for option, ending in (("Cert", "pem"), ("Key", "key"))}
    change_source(lab, "db2", ", ".join(f"SOURCE_SSL_{option} = '{path}'" for option, path in own.items()))

    def tls_after_a_switchover(old, new):
        lifecycle.wait_until_ready(lab)
        access.operate(lab, "switchover", to=new)
        lifecycle.wait_until_ready(lab)
        channel = replication(lab, old)
        return [channel[f"Source_SSL_{option}"] for option in ("Allowed", "Verify_Server_Cert", "CA_File", *own)]

    assert tls_after_a_switchover("db1", "db2")[:3] == ["Yes", "Yes", str(lab.ca)]
    # No server shows what db2 had, and no controller remembers it.
    configure(lab)
    assert tls_after_a_switchover("db2", "db3") == ["Yes", "Yes", str(lab.ca), *own.values()]
