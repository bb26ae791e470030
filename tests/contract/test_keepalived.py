import json
import os
import re
import socket
import subprocess
import time

import pytest

from tests.support import tillerman
from tillerman_keepalived.track import TrackFile
from tillerman_lab import programs
from tillerman_lab.processes import wait_for


@pytest.fixture
def proxy_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield listener


def render(folder, port, keepalived):
    (folder / "agent.toml").write_text(f"""
        name = "proxy1"
        controller = {{ urls = ["http://127.0.0.1:7480"], token = "0123456789abcdef" }}
        haproxy = {{ client = "127.0.0.1:{port}" }}
        clusters.main = {{ user = "u", password = "p", writer_backend = "w", reader_backend = "r" }}
        keepalived = {{ interface = "eth0", router_id = 7, run_dir = "run dir", {keepalived} }}
    """)
    done = tillerman("keepalived", "render", "--config", folder / "agent.toml", "--into", folder / "etc dir")
    assert done.returncode == 0, done.stderr
    return folder / "etc dir"


@pytest.mark.parametrize(
    "keepalived",
    [
        'address = "192.0.2.9/24"',
        'address = ["192.0.2.9/24", "192.0.2.10/24", "2001:db8::9/64"], peers = ["192.0.2.2"], source = "192.0.2.1"',
    ],
)
def test_keepalived_accepts_what_is_rendered(as_root, tmp_path, keepalived):
    folder = render(tmp_path, 1, keepalived)
    TrackFile(tmp_path / "run dir").write(10)
    (folder / "keepalived.conf").write_text("global_defs {\nscript_user root\n}\ninclude tillerman.conf\n")
    script = 'ip link add eth0 type veth && ip addr add 192.0.2.1/24 dev eth0 && "$0" --config-test -f "$1"'
    command = ["unshare", "--net", "sh", "-c", script, programs.which("keepalived"), folder / "keepalived.conf"]
    done = subprocess.run(command, capture_output=True, text=True)
    # pytest's folders lie under one that anyone can write to, so script security cannot be turned on.
    assert [line for line in done.stderr.splitlines() if "script_security" not in line] == []


def test_own_routes_and_scripts_come_with_the_address(as_root, tmp_path):
    told = tmp_path / "told"
    lines = [
        f'notify_master "/usr/bin/touch {told}"',
        "virtual_routes {",
        "198.51.100.0/24 src 192.0.2.9 dev eth0",
        "}",
    ]
    folder = render(tmp_path, 1, f'address = "192.0.2.9/24", own_lines = {json.dumps(lines)}')
    TrackFile(tmp_path / "run dir").write(10)
    (folder / "keepalived.conf").write_text("global_defs {\nscript_user root\n}\ninclude tillerman.conf\n")
    script = (
        "ip link add eth0 type veth && ip link set veth0 up && ip link set eth0 up && ip addr add 192.0.2.1/24 dev eth0"
        ' && exec "$0" --dont-fork --vrrp -f "$1/keepalived.conf" -p "$1/main.pid" -r "$1/vrrp.pid"'
    )
    with subprocess.Popen(["unshare", "--net", "sh", "-c", script, programs.which("keepalived"), folder]) as keepalived:
        try:
            wait_for("the script to run", told.exists)
            routes = subprocess.check_output(
                ["nsenter", "--net", "--target", str(keepalived.pid), "ip", "route"], text=True
            )
        finally:
            keepalived.terminate()
    assert re.search(r"198\.51\.100\.0/24 .*src 192\.0\.2\.9", routes)


def test_check_probes_the_proxy_only_once_the_agent_is_silent(tmp_path, proxy_port):
    check = render(tmp_path, proxy_port.getsockname()[1], 'address = "192.0.2.9/24"') / "tillerman-check"
    TrackFile(tmp_path / "run dir").write(10)
    alive = tmp_path / "run dir" / "alive"

    os.utime(alive, (time.time() + 60,) * 2)
    assert [subprocess.call([check, which]) for which in ("brief", "agent", "proxy")] == [0, 0, 0]
    os.utime(alive, (time.time() - 60,) * 2)
    assert all(subprocess.call([check, which]) for which in ("brief", "agent"))
    with subprocess.Popen([check, "proxy"]) as greeted, proxy_port.accept()[0] as client:
        client.sendall(b"J\0\0\0\n")
        assert greeted.wait() == 0
    # Now it accepts connections and says nothing, as a frozen proxy does.
    assert subprocess.call([check, "proxy"]) != 0


def test_other_instances_are_left_alone_and_a_clash_is_named(tmp_path):
    theirs = "vrrp_instance old {\n  virtual_router_id 7\n  virtual_ipaddress {\n    192.0.2.9/24 # db\n  }\n}\n"
    (tmp_path / "etc dir").mkdir()
    (tmp_path / "etc dir" / "keepalived.conf").write_text(theirs)
    folder = render(tmp_path, 1, 'address = "192.0.2.9/24"')
    said = tillerman("keepalived", "render", "--config", tmp_path / "agent.toml", "--into", folder).stdout
    assert (folder / "keepalived.conf").read_text() == theirs
    assert "keepalived.conf:1 has virtual_router_id 7 too" in said
    assert "keepalived.conf:1 has the address 192.0.2.9 too" in said
