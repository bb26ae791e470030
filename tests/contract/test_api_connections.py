"""What clients that are silent, slow or gone cost a real controller."""

import contextlib
import resource
import socket
import struct
import subprocess

import httpx
import pytest
from websockets.sync.client import connect

from tests.support import TILLERMAN, free_port
from tillerman_controller.api.server import MOST_WAITING, PATIENCE
from tillerman_core.errors import TillermanError
from tillerman_core.route import ClusterReport, Report
from tillerman_core.trust import client_context
from tillerman_lab import certificates
from tillerman_lab.processes import wait_for

TOKEN, AGENTS_TOKEN = "s3cret-s3cret-s3cret", "agent-agent-agent-agent"
SETTINGS = f"""
[api]
listen = "127.0.0.1:PORT"
tls = {{ certificate = "ctl.pem", key = "ctl.key", ca = "ca.pem" }}
tokens = [
    {{ name = "dba", role = "operator", token = "{TOKEN}" }},
    {{ name = "proxy1", role = "agent", token = "{AGENTS_TOKEN}" }},
]
[store]
path = "controller.db"
[clusters.shop]
user = "tillerman"
password = "s3cret"
servers.db1 = {{ host = "127.0.0.1", port = UNUSED }}
"""
HEAD = f"POST /v1/clusters/shop/resume HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n".encode()


class Controller:
    def __init__(self, folder):
        self.port, self.trust = free_port(), client_context(folder / "ca.pem")

    def status(self):
        try:
            with httpx.Client(verify=self.trust, trust_env=False, timeout=PATIENCE / 2) as client:
                url = f"https://127.0.0.1:{self.port}/v1/clusters"
                return client.get(url, headers={"Authorization": f"Bearer {TOKEN}"}).status_code
        except httpx.TransportError as error:
            raise TillermanError(repr(error)) from None

    def plain(self):
        return socket.create_connection(("127.0.0.1", self.port), 3 * PATIENCE)

    def secured(self, first_words=b""):
        connection = self.trust.wrap_socket(self.plain(), server_hostname="127.0.0.1")
        connection.sendall(first_words)
        return connection


@pytest.fixture
def controller(tmp_path):
    """It may open 1,024 files, and no more."""
    certificates.write(tmp_path, {"ctl": "127.0.0.1"})
    started, config, log = Controller(tmp_path), tmp_path / "controller.toml", tmp_path / "log"
    config.write_text(SETTINGS.replace("PORT", str(started.port)).replace("UNUSED", str(free_port())))
    config.chmod(0o600)
    command = ["prlimit", "--nofile=1024", *TILLERMAN, "controller", "--config", config]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            wait_for("the controller", started.status)
            yield started
        finally:
            process.terminate()
    assert "Traceback" not in log.read_text()


def is_closed(connection):
    with contextlib.suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


def test_thousands_of_silent_connections_keep_nobody_out(controller):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.ExitStack() as held:
        first = held.enter_context(controller.secured())
        for _ in range(4 * MOST_WAITING):
            held.enter_context(controller.plain())
        assert (controller.status(), is_closed(first)) == (200, True)


def test_connection_with_no_whole_request_is_closed_and_an_agents_link_is_not(controller):
    url = f"wss://127.0.0.1:{controller.port}/v1/agents/proxy1/link"
    report = Report(proxy_healthy=True, holds_vip=False, clusters={"shop": ClusterReport()}).model_dump_json()
    login = {"Authorization": f"Bearer {AGENTS_TOKEN}"}
    with connect(url, additional_headers=login, proxy=None, ssl=controller.trust) as link:
        unfinished = [controller.secured(words) for words in (b"", HEAD, HEAD + b"Content-Length: 9\r\n\r\n{")]
        for connection in (controller.plain(), *unfinished):
            with connection:
                connection.settimeout(0.2)

                def has_ended(connection=connection):
                    link.send(report)
                    with contextlib.suppress(TimeoutError):
                        return is_closed(connection)

                wait_for("the controller to hang up", has_ended)
        assert link.ping().wait(PATIENCE)


def test_client_that_hangs_up_leaves_no_traceback(controller):
    stream = HEAD.replace(b"POST /v1/clusters/shop/resume", b"GET /v1/events/stream") + b"\r\n"
    for words in (b"GET", HEAD + b"\r\n", HEAD + b"Content-Length: 9\r\n\r\n{", stream):
        for resets in (True, False):
            with controller.secured(words) as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
    assert controller.status() == 200
