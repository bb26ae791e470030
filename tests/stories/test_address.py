"""The floating IP."""

import os
import resource
import signal
import socket
import subprocess
import time
from contextlib import ExitStack

import pytest

from tests.support import (
    HOSTS,
    INSERT,
    assert_nothing_lost,
    cli,
    edited,
    event,
    events,
    http_check,
    one_message,
    other,
    outlast,
    problem,
    run,
    stop,
    tillerman,
    until,
    until_held_by,
    until_replaced,
    who_serves,
)
from tillerman_lab import access, faults, lifecycle, processes, programs
from tillerman_lab.client import CheckingClient
from tillerman_lab.model import both_families
from tillerman_lab.network import NETNS_FOLDER, holders, inside
from tillerman_lab.processes import wait_for


@pytest.mark.parametrize("fault", [faults.kill, faults.freeze])
@pytest.mark.one_database
@pytest.mark.shares_lab
def test_address_leaves_a_broken_proxy_and_stays_away(routed_lab, fault):
    lab = routed_lab
    [first] = holders(lab)
    with CheckingClient(lab) as client:
        client.wait_for_writes()
        fault(lab, first, "proxy")
        wait_for("the address to move", lambda: holders(lab) == [other(first)])
        client.wait_for_writes()
        faults.heal(lab)
        lifecycle.start(lab, first)
        lifecycle.wait_until_ready(lab)
        client.wait_for_writes(600)
        assert_nothing_lost(client)
    assert holders(lab) == [other(first)]
    assert who_serves(lab, first, lab.write_port) == {"db1"}
    [move] = events(lab, "address_moved")
    assert f"from {first} to {other(first)}" in move["message"]


def test_keepalived_goes_before_other_work_also_when_the_include_comes_with_a_reload(any_lab):
    if subprocess.run(["chrt", "--rr", "1", "true"], capture_output=True).returncode:
        pytest.skip("real-time priority is not allowed here")
    lab, host = any_lab, "proxy1"

    def is_real_time():
        pid = vrrp_pid(lab, host)
        killed_after = resource.prlimit(pid, resource.RLIMIT_RTTIME)[1]
        return (os.sched_getparam(pid).sched_priority, killed_after) == (1, 10_000_000)

    assert is_real_time()
    main = lab.folder / host / "keepalived.conf"
    adopted = main.read_text()
    own = "vrrp_instance own {\ninterface eth0\nvirtual_router_id 9\nvirtual_ipaddress {\n192.0.2.9\n}\n}"
    main.write_text(adopted.replace("include tillerman.conf", own))
    faults.shut_down(lab, host, "keepalived")
    lifecycle.start(lab, host)
    wait_for("keepalived", lambda: processes.log_tail(lab.nodes[host], "keepalived", 999).count("Startup complete") > 1)
    assert not is_real_time()
    main.write_text(adopted)
    processes.send([processes.pid_of(lab.nodes[host], "keepalived")], signal.SIGHUP)
    wait_for("real-time priority", is_real_time)


def test_agent_that_is_kept_from_running_does_not_blame_the_proxy(any_lab):
    lab = any_lab
    [first] = holders(lab)
    for _ in range(5):
        # With the proxy stopped for a moment first, the agent is stopped in the middle of a probe.
        faults.freeze(lab, first, "proxy")
        time.sleep(0.12)
        faults.freeze(lab, first, "agent")
        faults.thaw(lab, first, "proxy")
        time.sleep(0.6)
        faults.thaw(lab, first, "agent")
        time.sleep(1)
    assert "the proxy does not answer" not in (lab.folder / first / "agent.log").read_text()
    assert (holders(lab), events(lab, "address_moved")) == ([first], [])


@pytest.mark.shares_lab
def test_address_stays_somewhere_with_every_proxy_dead(any_lab):
    lab = any_lab
    for host in HOSTS:
        stop(lab, host, "proxy")
    tracks = [lab.folder / host / "run" / "track" for host in HOSTS]
    wait_for("both to be unfit", lambda: all(-254 < int(track.read_text()) < -100 for track in tracks))
    [holder] = wait_for("a holder", lambda: len(found := holders(lab)) == 1 and found)
    lifecycle.start(lab, other(holder))
    wait_for("the address to follow the working proxy", lambda: holders(lab) == [other(holder)])


@pytest.mark.one_proxy
@pytest.mark.shares_lab
def test_keepalived_covers_for_a_dead_agent(make_lab, proxy):
    lab = make_lab(proxy=proxy)
    [first] = holders(lab)
    stop(lab, first, "agent")
    stop(lab, first, "proxy")
    wait_for("the address to move", lambda: holders(lab) == [other(first)])


def change_address(lab, **changes):
    """As a person would: edit, render, and restart. A value may depend on the host."""
    for host in HOSTS:
        faults.shut_down(lab, host, "keepalived")
    for host in HOSTS:
        with edited(lab, host, "agent") as settings:
            settings["keepalived"] |= {key: value(host) if callable(value) else value for key, value in changes.items()}
        folder = lab.folder / host
        faults.shut_down(lab, host, "keepalived")
        assert tillerman("keepalived", "render", "--config", folder / "agent.toml", "--into", folder).returncode == 0
    lifecycle.start_all(lab)


def vrrp_pid(lab, host):
    return int((lab.folder / host / "keepalived-vrrp.pid").read_text())


def signal_vrrp(lab, host, number):
    """keepalived's child speaks VRRP. If only the parent dies, the child gives the address up in good order."""
    processes.send([vrrp_pid(lab, host)], number)


def connected_through(lab, host, ip, stack):
    """Both ends of a connection to a port of no proxy."""
    with inside(lab.nodes[host].netns):
        listener = stack.enter_context(socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True))
    with inside(lab.client_netns):
        client = stack.enter_context(socket.create_connection((ip, listener.getsockname()[1]), timeout=30))
    return client, stack.enter_context(listener.accept()[0])


def assert_ends_in(end, error):
    end.settimeout(30)
    with pytest.raises(error):
        end.recv(1)


@pytest.mark.shares_lab
def test_move_and_drain_say_first_how_many_connections_they_cut(any_lab):
    lab = any_lab
    [first] = holders(lab)
    clients = [access.connect(lab, lab.vip, lab.write_port, lab.app) for _ in range(3)]
    assert f"from {first} to {other(first)} cuts 3 connection(s)" in run(lab, "vip", "move", "--dry-run")
    assert "--yes" in one_message(cli(lab, "vip", "move"), 2)
    assert "proxy1, proxy2" in one_message(cli(lab, "vip", "move", "--to", "proxy9"), 2)
    assert "'' is no name" in one_message(cli(lab, "vip", "drain", "", "--yes"), 2)
    for client in clients:
        client.close()
    assert holders(lab) == [first]

    run(lab, "vip", "move", "--yes")
    assert holders(lab) == [other(first)]
    assert event(lab, "address_moved")["message"].endswith("as dba asked")
    assert "cuts 0 connection(s)" in run(lab, "vip", "drain", other(first), "--yes")
    assert holders(lab) == [first]
    stop(lab, other(first), "agent")
    lifecycle.start(lab, other(first))
    wait_for(
        "the check to fail", lambda: [http_check(lab, host, "/host") for host in (first, other(first))] == [200, 503]
    )
    until(lab, lambda now: all(one["connected"] for one in now["agents"]))
    assert "no_fit_host" in one_message(cli(lab, "vip", "drain", first, "--yes"), 3)

    # Each at once after the other, as in a script that patches a host.
    access.call(lab, "DELETE", f"/v1/agents/{other(first)}/drain").raise_for_status()
    access.call(lab, "POST", "/v1/vip/move", {"to": other(first), "dry_run": True}).raise_for_status()
    access.call(lab, "POST", f"/v1/agents/{other(first)}/drain").raise_for_status()
    assert access.call(lab, "POST", "/v1/vip/move", {"dry_run": True}).json()["code"] == "no_fit_host"

    # A drained host is better than none.
    stop(lab, first, "proxy")
    until_held_by(lab, other(first))
    run(lab, "vip", "undrain", other(first))
    wait_for("the check to pass", lambda: http_check(lab, other(first), "/host/writer") == 200)


@pytest.mark.shares_lab
@pytest.mark.parametrize("moves", [10, pytest.param(40, marks=pytest.mark.soak)])
def test_address_that_is_called_stays_with_the_caller(any_lab, moves):
    lab = any_lab
    for _ in range(moves):
        target = other(access.holder(until(lab, access.holder)))
        assert access.call(lab, "POST", "/v1/vip/move", {"to": target}).json()["new_holder"] == target
        outlast(0.4)
        assert holders(lab) == [target]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_address_that_keepalived_leaves_behind_is_removed_once_another_host_has_it(any_lab, fault):
    lab = any_lab
    [first] = holders(lab)
    signal_vrrp(lab, first, fault)
    until_held_by(lab, other(first))
    assert event(lab, "keepalived_down")["message"].startswith(first)
    signal_vrrp(lab, other(first), signal.SIGKILL)
    problem(lab, "holds the address until another host takes it")
    assert holders(lab) == [other(first)]

    subprocess.run(
        [lab.programs["ip"], "-n", lab.nodes[other(first)].netns, "address", "delete", f"{lab.vip}/24", "dev", "eth0"],
        check=True,
    )
    assert event(lab, "address_unheld")["severity"] == "page"
    faults.heal(lab)
    lifecycle.start_all(lab)
    until(lab, lambda now: access.holder(now) and not now["problems"])


@pytest.mark.shares_lab
def test_two_holders_route_alike_are_paged_and_become_one(any_lab):
    lab = any_lab
    faults.cut(lab, "proxy1", ["proxy2"])
    assert "proxy1 and proxy2 each hold" in event(lab, "address_held_twice")["message"]
    assert [who_serves(lab, host, lab.write_port) for host in holders(lab)] == [{"db1"}, {"db1"}]
    faults.heal(lab)
    holder = access.holder(until(lab, access.holder))
    assert holders(lab) == [holder]
    # With the other one gone, only a client that has the right hardware address gets through.
    faults.cut(lab, other(holder))
    access.connect(lab, lab.vip, lab.write_port, lab.app).close()


@pytest.mark.parametrize("fault", [faults.freeze, faults.kill])
def test_holder_with_a_silent_agent_keeps_the_address_until_its_route_is_out_of_date(any_lab, fault):
    lab = any_lab
    [first] = holders(lab)
    fault(lab, first, "agent")
    assert first in event(lab, "agent_silent")["message"]
    assert holders(lab) == [first]
    faults.kill(lab, "db1")
    until_replaced(lab, "db1")
    until_held_by(lab, other(first))


def test_host_that_was_down_during_a_failover_takes_the_address_only_with_the_new_route(make_lab, proxy):
    lab = make_lab(proxy=proxy)
    change_address(lab, preferred_holder="proxy1")
    until_held_by(lab, "proxy1")
    lifecycle.wait_until_ready(lab)
    faults.cut(lab, "proxy1")
    processes.kill_all_in([NETNS_FOLDER / lab.nodes["proxy1"].netns])
    subprocess.run([lab.programs["ip"], "-n", lab.nodes["proxy1"].netns, "address", "flush", "to", lab.vip], check=True)
    # A host's /run does not outlive it.
    for path in (lab.folder / "proxy1" / "run").iterdir():
        path.unlink()
    until_held_by(lab, "proxy2")
    faults.kill(lab, "db1")
    primary = until_replaced(lab, "db1")["primary"]

    # It comes back with nobody to tell it of the failover.
    faults.heal(lab)
    faults.cut(lab, "proxy1", ["ctl1", "db2", "db3"])
    lifecycle.start(lab, "proxy1")
    for _ in range(100):
        assert holders(lab) == ["proxy2"]
        outlast(0.05)
    faults.heal(lab)
    until_held_by(lab, "proxy1")
    assert who_serves(lab, "proxy1", lab.write_port) == {primary}


@pytest.mark.parametrize("unicast", [False, True])
@pytest.mark.parametrize("first_family", [4, 6])
def test_several_addresses_of_both_families_move_together(make_lab, first_family, unicast):
    lab = make_lab(ipv6=True)
    addresses = [f"{lab.vip}/24", "10.77.0.101/24", "fd77::100/64"][:: 1 if first_family == 4 else -1]

    ips = [address.split("/")[0] for address in addresses]

    def own(host):
        return both_families(lab.nodes[host].address)[first_family == 6]

    change_address(
        lab, address=addresses, **({"peers": lambda host: [own(other(host))], "source": own} if unicast else {})
    )
    lifecycle.wait_until_ready(lab)
    first = access.holder(access.status(lab))
    for host, fault in (
        (other(first), lambda: run(lab, "vip", "move", "--yes")),
        (first, lambda: signal_vrrp(lab, other(first), signal.SIGKILL)),
    ):
        with ExitStack() as stack:
            ends = [connected_through(lab, other(host), ip, stack) for ip in ips]
            fault()
            for ip, (client, left_behind) in zip(ips, ends, strict=True):
                until_held_by(lab, host, ip)
                assert_ends_in(client, ConnectionResetError)
                assert_ends_in(left_behind, ConnectionAbortedError)


@pytest.mark.shares_lab
def test_address_stays_when_every_agent_stops(any_lab):
    [first] = holders(any_lab)
    for host in (first, other(first)):
        stop(any_lab, host, "agent")
    for _ in range(400):
        assert holders(any_lab) == [first]
        outlast(0.1)


@pytest.mark.one_proxy
@pytest.mark.shares_lab
def test_clients_that_the_address_leaves_behind_are_reset_and_lose_their_locks(make_lab, proxy):
    lab = make_lab(proxy=proxy)
    idle_writers = "SELECT 1 FROM information_schema.INNODB_TRX WHERE trx_rows_modified AND trx_query IS NULL"
    with access.connect(lab, lab.vip, lab.write_port, lab.app) as client:
        client._sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
        client.query("BEGIN")
        client.query(INSERT)
        assert access.sql(lab, "db1", idle_writers)
        run(lab, "vip", "move", "--yes")
        assert_ends_in(client._sock, ConnectionResetError)
        # By the time that the client is told, the proxy has been.
        assert "cuts 0 connection(s)" in run(lab, "vip", "move", "--yes")
        assert lab.vip not in programs.run(
            "ip", "netns", "exec", lab.nodes[holders(lab)[0]].netns, "ss", "-tnH", "state", "established"
        )
        wait_for("the transaction to end", lambda: not access.sql(lab, "db1", idle_writers), pause=0.2)
