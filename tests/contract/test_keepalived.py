import os
import socket
import subprocess
import time

import pytest

from tests.support import tillerman
from tillerman_keepalived.track import TrackFile
from tillerman_lab import programs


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


@pytest.mark.parametrize("keepalived", ['address = "192.0.2.9/24"', 'address = "192.0.2.9/24", peers = ["192.0.2.2"]'])
def test_keepalived_accepts_what_is_rendered(as_root, tmp_path, keepalived):
    folder = render(tmp_path, 1, keepalived)
    TrackFile(tmp_path / "run dir").write(10)
    (folder / "keepalived.conf").write_text("global_defs {\nscript_user root\n}\ninclude tillerman.conf\n")
    script = 'ip link add eth0 type veth && ip addr add 192.0.2.1/24 dev eth0 && "$0" --config-test -f "$1"'
    command = ["unshare", "--net", "sh", "-c", script, programs.which("keepalived"), folder / "keepalived.conf"]
    done = subprocess.run(command, capture_output=True, text=True)
    # pytest's folders lie under one that anyone can write to, so script security cannot be turned on.
    assert [line for line in done.stderr.splitlines() if "script_security" not in line] == []


def test_check_probes_the_proxy_only_once_the_agent_is_silent(tmp_path, proxy_port):
    check = render(tmp_path, proxy_port.getsockname()[1], 'address = "192.0.2.9/24"') / "tillerman-check"
    TrackFile(tmp_path / "run dir").write(10)
    alive = tmp_path / "run dir" / "alive"

    os.utime(alive, (time.time() + 60,) * 2)
    assert [subprocess.call([check, which]) for which in ("agent", "proxy")] == [0, 0]
    os.utime(alive, (time.time() - 60,) * 2)
    assert subprocess.call([check, "agent"]) != 0
    with subprocess.Popen([check, "proxy"]) as greeted, proxy_port.accept()[0] as client:
        client.sendall(b"J\0\0\0\n")
        assert greeted.wait() == 0
    # Now it accepts connections and says nothing, as a frozen proxy does.
    assert subprocess.call([check, "proxy"]) != 0
