"""Several controllers on etcd."""

import json
import shutil
import signal
import sys
import time
import tomllib
from pathlib import Path

import psutil
import pytest
import tomlkit

from tests.adoption.person import config_of, reload
from tests.oncall.person import CHAT_URL, chat_of
from tests.support import (
    HOSTS,
    assert_nothing_lost,
    edited,
    events,
    outlast,
    post,
    problem,
    run,
    stop,
    tillerman,
    until,
    until_replaced,
    until_whole,
    writes_go_to,
)
from tillerman_controller.model import leaders
from tillerman_controller.model.leaders import Member, Standing
from tillerman_lab import access, etcd, faults, fleet, lifecycle, processes, programs
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for

DYING = Path(__file__).parents[1] / "stories" / "dying_controller.py"


@pytest.fixture
def make_three(make_lab):
    if not programs.which("etcd"):
        pytest.skip("etcd is not on PATH; Debian has it in etcd-server")
    return lambda *arguments, **options: make_lab(*arguments, controllers=3, rejoin="rebuild", **options)


def only(lab, node):
    """The lab, with this one controller to ask."""
    return lab.model_copy(update={"api": [lab.api[lab.names("controller").index(node)]]})


def make_leader(lab, strike):
    """A controller that dies or freezes in a step."""
    # It has to be the first choice, or it would hand the cluster back.
    others, name = lab.names("controller"), first_choice(lab)
    for other in others:
        faults.shut_down(lab, other)
    command = [sys.executable, DYING, strike, "controller", "--config", lab.folder / name / "controller.toml"]
    processes.start(lab.nodes[name], "controller", command)
    wait_for("it to lead", lambda: access.leader(lab) == name)
    lifecycle.start_all(lab)
    wait_for("the others", lambda: all(access.status(only(lab, one))["leader"] for one in others))
    lifecycle.wait_until_ready(lab)
    return name


def first_choice(lab):
    members = {name: Member(url, ["lab"], 0) for name, url in zip(lab.names("controller"), lab.api, strict=True)}
    return leaders.first_choice(Standing(None, members), "lab")


@pytest.mark.parametrize("dies", [False, pytest.param(True, marks=pytest.mark.soak)], ids=["reloads", "and dies"])
def test_leader_tells_of_another_controller_that_fails(make_three, dies):
    lab = make_three()
    wait_for("the first choice to lead", lambda: access.leader(lab) == first_choice(lab))
    follower = min(set(lab.names("controller")) - {first_choice(lab)})
    [url], path = only(lab, follower).api, config_of(lab, follower)
    settings = path.read_text()
    path.write_text(f"no_such_key = 1\n{settings}")
    reload(lab, follower, "controller")
    assert url in problem(lab, "no_such_key")
    path.write_text(settings)
    reload(lab, follower, "controller")
    until(lab, lambda cluster: not cluster["problems"])
    if dies:
        stop(lab, follower, "controller")
        assert url in wait_for("the alert", lambda: events(lab, "controller_down"), 120, pause=1)[0]["message"]


def test_leader_and_primary_die_together_and_any_controller_answers(make_three, database):
    lab = make_three(database)
    leader = access.leader(lab)
    follower = min(set(lab.names("controller")) - {leader})
    with CheckingClient(lab, writers=2) as client:
        done = access.operate(only(lab, follower), "switchover", to="db2")
        assert " through " in access.get(only(lab, follower), "/v1/audit")["calls"][0]["address"]
        assert done["id"] in run(lab, "operations")
        lifecycle.wait_until_ready(lab)
        faults.kill_together(lab, [leader, "db2"])
        assert until(lab, lambda now: now["epoch"] == 3 and not now["operation"])["primary"] != "db2"
        client.wait_for_writes(20)
        assert access.leader(lab) != leader and "epoch 3" in run(lab, "status")
        assert_nothing_lost(client)


@pytest.mark.timeout(900)
def test_leader_killed_in_each_step_of_a_failover_is_followed_by_another(make_three, database):
    lab = make_three(database)
    with CheckingClient(lab, writers=4) as client:
        for step in ("check", "bar_writes", "revoke", "apply", "open", "route"):
            leader, before = make_leader(lab, step), access.status(lab)
            struck = time.monotonic()
            faults.kill(lab, before["primary"])
            wait_for("the leader to die", lambda: not processes.pid_of(lab.nodes[leader], "controller"))  # noqa: B023
            client.wait_for_writes(50)
            print(f"{step}: {client.write_outage(struck):.2f} s")
            until(lab, lambda now: now["leader"] and not now["operation"])
            assert until_whole(lab)["epoch"] == before["epoch"] + 1
        assert_nothing_lost(client)


def statements_from(lab, node):
    """What that controller has sent to each server since their logs were turned on, but for looks."""
    query = (
        "SELECT CONVERT(argument USING utf8mb4) AS text FROM mysql.general_log WHERE command_type = 'Query'"
        f" AND user_host LIKE '%[{lab.nodes[node].address}]'"
    )
    sent = [row["text"] for name in lab.names("database") for row in access.sql(lab, name, query)]
    return [text for text in sent if not text.lstrip().startswith(("SELECT", "SHOW", "SET SESSION"))]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("step", "how"),
    [
        # So that nothing but its killed connections, and etcd's word, stand in its way.
        ("bar_writes", "freeze, and trust its own clock"),
        ("open", "freeze"),
        *(
            pytest.param(step, "freeze", marks=pytest.mark.one_database)
            for step in ("check", "bar_writes", "revoke", "apply")
        ),
    ],
)
def test_leader_that_thaws_after_its_successor_has_finished_changes_nothing(make_three, database, step, how):
    lab = make_three(database)
    leader = make_leader(lab, f"{step}:{how}")
    frozen = psutil.Process(processes.pid_of(lab.nodes[leader], "controller"))
    with CheckingClient(lab, writers=1) as client:
        faults.kill(lab, "db1")
        wait_for("the leader to freeze", lambda: frozen.status() == psutil.STATUS_STOPPED)
        until(lab, lambda now: now["leader"] and now["epoch"] == 2 and not now["operation"])
        before = until_whole(lab)
        for name in lab.names("database"):
            access.sql(lab, name, "SET GLOBAL log_output = 'TABLE'", "SET GLOBAL general_log = 1")
        count = len(events(lab))
        frozen.send_signal(signal.SIGCONT)
        wait_for("it to follow", lambda: access.status(only(lab, leader))["leader"] == before["leader"])
        outlast(1)
        assert statements_from(lab, leader) == []
        assert [one for one in events(lab)[:-count] if one["severity"] != "info"] == []
        assert [(one["epoch"], one["writer"]) for one in access.status(lab)["agents"]] == [(2, before["primary"])] * 2
        client.wait_for_writes(5)
        assert_nothing_lost(client)


def test_without_a_quorum_traffic_flows_nothing_is_promoted_and_it_recovers(make_three, database):
    lab = make_three(database, alert_url=CHAT_URL)
    with chat_of(lab) as chat, CheckingClient(lab, writers=2) as client:
        faults.kill_together(lab, ["etcd1", "etcd2"])
        wait_for("the page", lambda: "tillerman controller: store unavailable" in chat.titles)
        assert (
            "etcd has no quorum"
            in chat.messages[chat.titles.index("tillerman controller: store unavailable")]["message"]
        )
        shown = wait_for("status to say why", lambda: "etcd has no quorum" in (text := run(lab, "status")) and text)
        assert "primary db1" in shown and "writable" in shown
        client.wait_for_writes(50)
        assert (client.failed_writes, client.failed_reads) == (0, 0)

        faults.kill(lab, "db1")
        assert post(lab, "failover").json()["code"] == "no_leader"
        outlast(3)
        assert [access.sql(lab, name, "SELECT @@read_only + 0 AS closed") for name in ("db2", "db3")] == [
            [{"closed": 1}]
        ] * 2
        for name in ("etcd1", "etcd2"):
            lifecycle.start(lab, name)
        until(lab, lambda now: now["leader"] and now["epoch"] == 2)
        client.wait_for_writes(20)
        wait_for("the closing", lambda: "tillerman controller: resolved: store unavailable" in chat.titles)
        assert_nothing_lost(client)


def test_cluster_is_not_handed_back_under_a_request(make_three):
    lab = make_three()
    choice = first_choice(lab)
    faults.shut_down(lab, choice)
    leader = only(lab, wait_for("another leader", lambda: (name := access.leader(lab)) != choice and name))
    lifecycle.start(lab, choice)
    wait_for("it to answer", lambda: access.status(only(lab, choice))["leader"])
    codes, long_after = set(), time.monotonic() + leaders.HAND_OVER_AFTER * 1.3
    while time.monotonic() < long_after:
        codes.add(post(leader, "switchover", dry_run=True).status_code)
        time.sleep(0.2)
    assert 202 in codes and codes <= {202, 409} and [access.status(lab)["leader"]] == leader.api
    wait_for("the handover", lambda: access.leader(lab) == choice, 120, pause=0.5)


def test_rolling_restart_of_everything_gives_no_client_an_error(make_three):
    lab = make_three()
    daemons = [
        (name, one)
        for name, node in lab.nodes.items()
        for one in node.pidfiles
        if one in ("controller", "agent", "etcd")
    ]
    with CheckingClient(lab, writers=4) as client:
        for name, process in daemons:
            faults.shut_down(lab, name, process)
            lifecycle.start(lab, name)
            if process == "controller":
                wait_for("it to answer", lambda: access.status(only(lab, name))["leader"])  # noqa: B023
            wait_for("a quorum", lambda: etcd.has_quorum(lab))
            lifecycle.wait_until_ready(lab)
        # It goes back to its first choice.
        wait_for("the handover", lambda: access.leader(lab) == first_choice(lab), 120, pause=0.5)
        assert_nothing_lost(client)
    assert (client.failed_writes, client.failed_reads, events(lab, severity="page"), access.status(lab)["epoch"]) == (
        0,
        0,
        [],
        1,
    )


def test_store_is_moved_to_sqlite_and_back_and_then_lost(make_three, tmp_path):
    lab = make_three()
    controllers, config = lab.names("controller"), lab.folder / "ctl1" / "controller.toml"

    def store(*arguments):
        done = tillerman(
            "lab",
            "exec",
            "--dir",
            lab.folder,
            "ctl1",
            "--",
            "tillerman",
            "store",
            *arguments,
            "--config",
            config,
            "--json",
        )
        return done.returncode, json.loads(done.stdout)

    def stop_all():
        for name in controllers:
            if processes.pid_of(lab.nodes[name], "controller"):
                faults.shut_down(lab, name)

    def wipe_etcd():
        for name in lab.names("store"):
            stop(lab, name, "etcd")
            shutil.rmtree(lab.folder / name / "data")
        for name in lab.names("store"):
            lifecycle.start(lab, name)
        etcd.prepare(lab)

    with CheckingClient(lab, writers=1) as client:
        first = access.operate(lab, "switchover", to="db2")["id"]
        assert store("export", tmp_path / "old")[1]["operations"] == 1
        assert store("import", tmp_path / "old")[1]["code"] == "store_not_empty"
        stop_all()
        with_etcd = config.read_text()
        settings = tomllib.loads(with_etcd)
        config.write_text(tomlkit.dumps(settings | {"store": {"path": "controller.db"}}))
        assert store("import", tmp_path / "old")[0] == 0
        lifecycle.start(lab, "ctl1")
        wait_for("the lab", lambda: lifecycle.is_ready(lab))
        assert first in run(lab, "operations") and access.status(lab)["primary"] == "db2"
        access.operate(lab, "switchover", to="db3")

        # The backup is out of date by now, and names db2.
        for backup in ("old", None):
            before = access.status(lab)["epoch"]
            stop_all()
            config.write_text(with_etcd)
            wipe_etcd()
            assert not backup or store("import", tmp_path / backup)[0] == 0
            lifecycle.start_all(lab)
            found = until(lab, lambda now: [one["epoch"] > before for one in now["agents"]] == [True] * 2)  # noqa: B023
            assert found["primary"] == "db3"
            lifecycle.wait_until_ready(lab)
        assert client.failed_writes == 0 or lab.options.proxy == "haproxy"
        faults.kill(lab, "db3")
        primary = until_replaced(lab, "db3")["primary"]
        for host in HOSTS:
            writes_go_to(lab, host, primary)
        assert_nothing_lost(client)


def test_full_disk_and_a_damaged_store_are_named_and_traffic_goes_on(make_lab, tmp_path):
    lab = make_lab(alert_url=CHAT_URL)
    programs.run("mount", "-t", "tmpfs", "-o", "size=4m", "small", tmp_path)
    try:
        with edited(lab, "ctl1", "controller") as settings:
            settings["store"]["path"] = str(tmp_path / "store.db")
        lifecycle.wait_until_ready(lab)
        with chat_of(lab) as chat, CheckingClient(lab, writers=1) as client:
            with pytest.raises(OSError, match="No space"):
                (tmp_path / "filler").write_bytes(bytes(4 << 20))
            cluster = until(lab, lambda now: now["health"] == "page")
            assert (cluster["protected"], cluster["failover_ready"]["ready"]) == (False, False)
            assert "make room on its disk" in post(lab, "pause", duration="1h").json()["detail"]
            stop(lab, "db3", "database")
            wait_for("the page", lambda: "tillerman controller: store unavailable" in chat.titles)
            wait_for("status to say why", lambda: "disk is full" in run(lab, "status"))
            (tmp_path / "filler").unlink()
            until_whole(lab)
            wait_for("the closing", lambda: "tillerman controller: resolved: store unavailable" in chat.titles)

            faults.shut_down(lab, "ctl1")
            (tmp_path / "store.db").write_bytes(b"damaged" * 999)
            lifecycle.start(lab, "ctl1")
            wait_for("its last words", lambda: "move it away" in processes.log_tail(lab.nodes["ctl1"], "controller"))
            client.wait_for_writes(5)
        assert client.failed_writes == 0
    finally:
        programs.run("umount", "--lazy", tmp_path)


def test_real_cluster_fails_over_among_silent_ones(any_lab):
    lab = any_lab
    pid = fleet.start_stand_ins(lab, 9, 5)
    fleet.watch(lab, 9)
    processes.send([pid], signal.SIGUSR1)
    wait_for(
        "the silence", lambda: [one["health"] for one in access.get(lab, "/v1/clusters")["clusters"]].count("page") == 5
    )
    faults.kill(lab, "db1")
    assert until_replaced(lab, "db1")["epoch"] == 2
