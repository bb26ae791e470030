"""SIGHUP."""

import pytest

from tests.adoption.person import config_of, reload
from tests.support import HOSTS, assert_nothing_lost, events, problem, until, writes_go_to
from tillerman_lab import access, processes
from tillerman_lab.client import CheckingClient
from tillerman_lab.network import holders
from tillerman_lab.processes import wait_for


def reload_with(lab, node, process, old, new, logged):
    path, log = config_of(lab, node), lab.folder / node / f"{process}.log"
    text, count = path.read_text(), log.read_text().count(logged)
    assert old in text
    path.write_text(text.replace(old, new))
    reload(lab, node, process)
    wait_for(logged, lambda: log.read_text().count(logged) > count)


@pytest.mark.timeout(300)
def test_reload_takes_good_settings_keeps_the_old_for_bad_ones_and_disturbs_no_client(any_lab):
    lab = any_lab
    daemons = [("ctl1", "controller"), *((host, "agent") for host in HOSTS)]
    before = holders(lab), [processes.pid_of(lab.nodes[node], process) for node, process in daemons]
    with CheckingClient(lab, writers=1) as client:
        reload_with(lab, "ctl1", "controller", 'mode = "auto"', 'mode = "automatic"', "old settings stay")
        assert access.status(lab)["mode"] == "auto"
        assert "the controller at" in problem(lab, "the reload failed")
        reload_with(lab, "ctl1", "controller", '"automatic"', '"manual"', "the new settings are in force")
        # Valid, and yet it cannot work: the address is not this host's.
        reload_with(lab, "ctl1", "controller", "10.77.0.31:", "10.77.0.99:", "check api.listen")
        until(lab, lambda now: now["mode"] == "manual" and len(now["agents"]) == 2)
        for host in HOSTS:
            reload_with(lab, host, "agent", "[checks]", 'alerts.urls = ["nonsense"]\n[checks]', "old settings stay")
            problem(lab, f"{host}: the reload failed")
            reload_with(lab, host, "agent", 'alerts.urls = ["nonsense"]\n', "", "have not changed")
            reload_with(
                lab, host, "agent", "timing =", 'frozen_after = "3s"\ntiming =', "the new settings are in force"
            )
        reload_with(lab, "ctl1", "controller", "10.77.0.99:", "10.77.0.31:", "have not changed")
        until(lab, lambda now: not any("reload" in one for one in now["problems"]))
        client.wait_for_writes(20)
        assert (client.failed_writes, client.failed_reads, events(lab, severity="page")) == (0, 0, [])
        until(lab, lambda now: now["failover_ready"]["candidate"] and all(one["connected"] for one in now["agents"]))
        access.operate(lab, "switchover", to="db2")
        writes_go_to(lab, "proxy1", "db2")
        assert_nothing_lost(client)
    assert (holders(lab), [processes.pid_of(lab.nodes[node], process) for node, process in daemons]) == before
