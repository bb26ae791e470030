"""The installer, the units and the Ansible role, under a real systemd that runs as a lab's proxy host."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import tomllib
import zipfile
from pathlib import Path

import psutil
import pytest
import tomlkit

from tests.adoption import person
from tests.oncall.person import CHAT_URL, chat_of
from tests.support import assert_nothing_lost, run, stop, until, until_held_by, writes_go_to
from tillerman_deploy.files import HEARTBEAT_UNIT
from tillerman_lab import access, faults, lifecycle, programs
from tillerman_lab.client import CheckingClient
from tillerman_lab.network import NETNS_FOLDER, holders
from tillerman_lab.processes import wait_for

pytestmark = pytest.mark.timeout(1800)
DEPLOY = Path(__file__).parents[2] / "deploy"
DAEMONS = ("tillerman-controller", "tillerman-agent")


@pytest.fixture
def debian(as_root):
    """A folder with Debian 12 in it. TILLERMAN_DEBIAN_ROOT names one to keep, which saves minutes."""
    if not (programs.which("debootstrap") and programs.which("systemd-nspawn")):
        pytest.skip("it needs debootstrap and systemd-container")
    with tempfile.TemporaryDirectory(prefix="tillerman-", dir="/var/tmp") as scratch:
        root = Path(os.environ.get("TILLERMAN_DEBIAN_ROOT") or f"{scratch}/debian")
        if not (root / "usr/bin/ansible-playbook").exists():
            programs.run("debootstrap", "--variant=minbase", "--include=systemd,dbus", "bookworm", root, timeout=900)
            packages = "python3-venv iproute2 ansible-core python3-apt percona-toolkit libdbd-mysql-perl"
            install = f"apt-get update && apt-get install -y --no-install-recommends {packages}"
            programs.run("chroot", root, "sh", "-c", install, timeout=900)
        programs.run("cp", "-a", root, f"{scratch}/booted")
        yield Path(scratch, "booted")


class Machine:
    def __init__(self, root, nspawn):
        self.root, parent = root, psutil.Process(nspawn.pid)
        self.init = wait_for("its init", lambda: [one for one in parent.children() if one.name() == "systemd"])[0]
        wait_for("it to boot", lambda: re.match("running|degraded", self.attempt("systemctl is-system-running").stdout))

    def attempt(self, script):
        command = ["nsenter", "--all", "--target", str(self.init.pid), "sh", "-ec", script]
        environment = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "LC_ALL": "C.UTF-8", "HOME": "/root"}
        return subprocess.run(command, capture_output=True, text=True, env=environment, stdin=subprocess.DEVNULL)

    def sh(self, script):
        done = self.attempt(script)
        assert done.returncode == 0, (
            done.stdout + done.stderr + self.attempt("journalctl --unit 'tillerman-*' --lines 20").stdout
        )
        return done.stdout

    def show(self, unit, key):
        return self.sh(f"systemctl show --value --property {key} {unit}").strip()


@pytest.fixture
def machine(debian, any_lab):
    netns, run_dir = NETNS_FOLDER / any_lab.nodes["proxy1"].netns, any_lab.folder / "proxy1" / "run"
    options = ["--register=no", "--keep-unit", "--resolv-conf=off", "--console=pipe", "--boot", "--directory", debian]
    shared = [f"--network-namespace-path={netns}", "--capability=CAP_NET_ADMIN", f"--bind={run_dir}:/run/tillerman"]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(["systemd-nspawn", *options, *shared], **quiet) as nspawn:
        try:
            yield (booted := Machine(debian, nspawn))
            print(booted.attempt("journalctl --unit 'tillerman-*' --lines 60").stdout)
        finally:
            nspawn.terminate()


def write_playbooks_files(lab, folder):
    """The lab's own settings, in the layout that `init` writes."""
    for node, daemon, place in (("ctl1", "controller", "controller"), ("proxy1", "agent", "localhost")):
        settings = tomllib.loads((lab.folder / node / f"{daemon}.toml").read_text())
        cluster = settings["clusters"][lab.cluster]
        (folder / place / f"{daemon}.credentials").mkdir(parents=True)
        (folder / place / f"{daemon}.credentials" / "database").write_text(cluster["password"])
        cluster["password"] = {"credential": "database"}
        settings["alerts"]["urls"] = [CHAT_URL]
        for table, key in ((settings, "store"), (settings, "state_dir"), (settings.get("keepalived", {}), "run_dir")):
            table.pop(key, None)
        # As an earlier release had them, so that `tls init` has work to do.
        del cluster["tls"], settings["api" if daemon == "controller" else "controller"]["tls"]
        settings.get("controller", {})["urls"] = [url.replace("https:", "http:") for url in lab.api]
        for file in ("ca.pem", "ca.key"):
            shutil.copy(lab.ca.with_name(file), folder / place)
        (folder / place / f"{daemon}.toml").write_text(tomlkit.dumps(settings))
        person.on(lab, node, "tls", "init", "--config", folder / place / f"{daemon}.toml")
    beats = (lab.folder / "db1" / "heartbeat.conf").read_text().replace("127.0.0.1", lab.nodes["db1"].address)
    (folder / "localhost" / "heartbeat.conf").write_text(beats)
    for file in (lab.folder / "db1" / "heartbeat.cnf", HEARTBEAT_UNIT):
        shutil.copy(file, folder / "localhost")


def another_version(wheels, folder, daemon_text):
    """The same wheels, but for a line that is added to the controller's daemon."""
    shutil.copytree(wheels, folder)
    [wheel] = folder.glob("tillerman-*.whl")
    with zipfile.ZipFile(wheels / wheel.name) as old, zipfile.ZipFile(wheel, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name) + daemon_text.encode() * (name == "tillerman_controller/daemon.py"))


def test_install_run_reload_upgrade_and_remove(any_lab, machine):
    lab, home = any_lab, machine.root / "root"
    shutil.copytree(DEPLOY / "ansible", home, dirs_exist_ok=True)
    programs.run(DEPLOY / "install", "--download", home / "wheels", timeout=600)
    write_playbooks_files(lab, home / "tillerman")
    # The controller moves to this host, with its address.
    for node, process in (("ctl1", "controller"), ("proxy1", "agent"), ("db1", "heartbeat")):
        stop(lab, node, process)
    for node, action in (("ctl1", "delete"), ("proxy1", "add")):
        programs.run(
            "ip", "-n", lab.nodes[node].netns, "address", action, f"{lab.nodes['ctl1'].address}/24", "dev", "eth0"
        )
    for node in (lab.client_netns, lab.nodes["proxy2"].netns):
        programs.run("ip", "-n", node, "neighbour", "flush", "all")
    services = json.dumps({"tillerman_services": ["controller", "agent", "heartbeat"], "ansible_become": False})
    play = f"cd /root; ansible-playbook -i localhost, -c local -e '{services}' site.yml"
    assert "changed=0" not in machine.sh(play)
    assert "changed=0" in machine.sh(play)

    wait_for("the cluster", lambda: lifecycle.is_ready(lab))
    for unit in (*DAEMONS, "tillerman-heartbeat"):
        assert (machine.show(unit, "ActiveState"), machine.show(unit, "NRestarts")) == ("active", "0")
        rating = float(re.search(r"exposure level for \S+ ([\d.]+)", machine.sh(f"systemd-analyze security {unit}"))[1])
        print(unit, rating)
        assert rating <= 3.0
    until(lab, lambda now: not now["problems"])

    with chat_of(lab) as chat:
        run(lab, "alerts", "test")
        assert "tillerman controller: test" in chat.titles

    with CheckingClient(lab, writers=1) as client:
        machine.sh(f"kill -STOP {machine.show('tillerman-agent', 'MainPID')}")
        wait_for("the watchdog", lambda: machine.show("tillerman-agent", "NRestarts") == "1", pause=0.5)
        assert "Watchdog timeout" in machine.sh("journalctl -u tillerman-agent")

        pid = machine.show("tillerman-controller", "MainPID")
        machine.sh('sed -i \'s/"auto"/"atuo"/\' /etc/tillerman/controller.toml')
        assert machine.attempt("systemctl reload tillerman-controller").returncode
        assert access.status(lab)["mode"] == "auto"
        machine.sh(
            'sed -i \'s/"atuo"/"manual"/\' /etc/tillerman/controller.toml; systemctl reload tillerman-controller'
        )
        until(lab, lambda now: now["mode"] == "manual")
        assert machine.show("tillerman-controller", "MainPID") == pid

        another_version(home / "wheels", home / "broken", "raise SystemExit(1)\n")
        assert "the old one is back" in machine.attempt("/root/broken/install --wheels /root/broken").stderr
        another_version(home / "wheels", home / "newer", "# newer\n")
        assert "Restarted: controller agent" in machine.sh("/root/newer/install --wheels /root/newer")
        assert "newer" in machine.sh(
            "tail -1 /opt/tillerman/current/lib/*/site-packages/tillerman_controller/daemon.py"
        )
        until(
            lab, lambda now: now["failover_ready"]["candidate"] and sum(one["connected"] for one in now["agents"]) == 2
        )
        assert_nothing_lost(client)
    assert client.failed_writes == 0

    # The sandbox leaves the agent what it needs to see an address's clients off.
    if holders(lab) != ["proxy1"]:
        wait_for("the move", lambda: run(lab, "vip", "move", "--yes"))
    with access.connect(lab, lab.vip, lab.write_port, lab.app):
        faults.freeze(lab, "proxy1", "proxy")
        until_held_by(lab, "proxy2")
        wait_for("its end", lambda: "ended 1 connection" in machine.sh("journalctl -u tillerman-agent"), pause=0.5)
    troubles = machine.sh("journalctl --identifier tillerman-controller --priority warning --output cat")
    assert "the address 10.77.0.100 has moved" in troubles and "is listening" not in troubles
    faults.heal(lab)
    access.operate(lab, "switchover", to="db2")
    writes_go_to(lab, "proxy1", "db2")

    machine.sh("/root/newer/install --uninstall")
    assert [machine.show(unit, "LoadState") for unit in DAEMONS] == ["not-found"] * 2
    assert not (machine.root / "opt/tillerman").exists()
