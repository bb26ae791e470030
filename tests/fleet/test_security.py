"""Tokens, TLS, limits and secrets."""

import asyncio
import contextlib
import functools
import json
import operator
import re
import resource
import socket
import ssl
import tomllib
from pathlib import Path

import httpx
import psutil
import pytest
import tomlkit
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.adoption.person import config_of, findings, reload
from tests.oncall.person import CHAT_URL, chat_of
from tests.support import (
    TILLERMAN,
    assert_nothing_lost,
    edited,
    one_message,
    post,
    problem,
    run,
    tillerman,
    until,
    until_whole,
)
from tillerman_controller.api.tokens import MOST_GUESSES
from tillerman_core.route import ClusterReport, Report
from tillerman_core.settings.tls import TlsSettings
from tillerman_core.trust import client_context
from tillerman_lab import access, certificates, faults, lifecycle, network, processes, programs
from tillerman_lab.client import CheckingClient
from tillerman_lab.model import API_PORT
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for


def new_token(name, role, *options):
    return json.loads(tillerman("token", "new", name, "--role", role, *options, "--json").stdout)


def test_every_route_asks_for_the_right_token_and_tokens_rotate_in_a_running_controller(any_lab):
    lab, path = any_lab, config_of(any_lab, "ctl1")
    viewer, other = new_token("dashboard", "viewer"), new_token("blogger", "operator", "--cluster", "blog")
    pid = processes.pid_of(lab.nodes["ctl1"], "controller")
    settings = tomllib.loads(path.read_text())
    settings["api"]["tokens"] += [viewer["entry"], other["entry"]]
    settings["clusters"]["blog"] = {"user": "u", "password": "p", "servers": {"db": {"host": "127.0.0.1"}}}
    path.write_text(tomlkit.dumps(settings))
    reload(lab, "ctl1", "controller")
    wait_for("the new token", lambda: access.call(lab, "GET", "/v1/caller", token=viewer["token"]).is_success)
    assert [
        token for token in (lab.token, viewer["token"], *lab.agent_tokens.values()) if token in path.read_text()
    ] == []
    lifecycle.wait_until_ready(lab)
    operation = access.operate(lab, "switchover", to="db2")["id"]
    [incident] = wait_for(
        "an incident", lambda: post(lab, "failover") and access.get(lab, "/v1/incidents?cluster=lab")["incidents"][-1:]
    )
    names = {"name": "lab", "server": "db3", "host": "proxy1", "operation_id": operation, "incident_id": incident["id"]}

    with (
        inside(lab.client_netns),
        httpx.Client(base_url=lab.api[0], trust_env=False, verify=client_context(lab.ca)) as client,
    ):

        def ask(method, route, token):
            # With a body that is not valid, no change is made once the token has let it in.
            body = {"content": "{"} if method != "GET" else {}
            query = "?seconds=0&after=0" * route.endswith("stream") + "?a=&b=" * route.endswith("subtract")
            return client.request(
                method,
                route.format_map(names) + query,
                headers={"Authorization": f"Bearer {token}"} if token else {},
                **body,
            )

        routes = [
            (method.upper(), route)
            for route, own in client.get("/openapi.json").json()["paths"].items()
            for method in own
        ]
        assert len(routes) > 35
        for method, route in routes:
            changes = method != "GET"
            tokens = (None, "wrong", lab.agent_tokens["proxy1"], viewer["token"], lab.token)
            expected = [401, 401, 403, 403 if changes or route.endswith("/errant") else 200, 422 if changes else 200]
            assert [ask(method, route, token).status_code for token in tokens] == expected, (method, route)
            # A token for another cluster learns nothing of this one.
            if not changes and "runbook" not in route:
                assert not re.search(r"\b(db|proxy)\d\b", ask(method, route, other["token"]).text), route
        for route, body, status in (
            ("clusters/lab/pause", {"duration": 9}, 404),
            ("vip/move", {}, 403),
            ("clusters/blog/servers", {"name": "theirs", "host": lab.nodes["db3"].address}, 403),
            ("clusters/blog/resume", {}, 200),
        ):
            assert access.call(lab, "POST", f"/v1/{route}", body, token=other["token"]).status_code == status
        assert access.call(lab, "POST", f"/v1/operations/{operation}/cancel", token=other["token"]).status_code == 404

        with pytest.raises(InvalidStatus):
            asyncio.run(first_push(lab, "proxy2", lab.agent_tokens["proxy1"]))
        assert asyncio.run(first_push(lab, "proxy1", lab.agent_tokens["proxy1"]))["leads"] == ["lab"]

    settings["api"]["tokens"].remove(viewer["entry"])
    path.write_text(tomlkit.dumps(settings))
    with inside(lab.client_netns), socket.create_connection((host := lab.nodes["ctl1"].address, API_PORT), 30) as early:
        access.status(lab)
        reload(lab, "ctl1", "controller")
        wait_for("its end", lambda: access.call(lab, "GET", "/v1/caller", token=viewer["token"]).status_code == 401)
        # A handshake that was put off until now must not lead to the old tokens.
        with contextlib.suppress(OSError), client_context(lab.ca).wrap_socket(early, server_hostname=host) as late:
            late.sendall(
                f"GET /v1/caller HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {viewer['token']}\r\n\r\n".encode()
            )
            assert late.recv(99) == b""
    assert processes.pid_of(lab.nodes["ctl1"], "controller") == pid

    controller = psutil.Process(pid)
    controller.rlimit(resource.RLIMIT_AS, (controller.memory_info().vms + (200 << 20),) * 2)
    with inside(lab.client_netns), secured(lab) as raw:
        raw.sendall(b"POST /v1/clusters/lab/pause HTTP/1.1\r\nHost: x\r\nContent-Length: 10000000000\r\n\r\n")
        assert raw.recv(99).startswith(b"HTTP/1.1 413")
    as_long_as_fits = ",".join(f"0-{number}-1" for number in range(90_000))
    assert post(lab, "switchover", to="db3", accept_errant=f"{as_long_as_fits},x").json()["code"] == "invalid_gtid_set"

    statuses = [
        access.call(lab, "GET", "/v1/caller", token=f"guess{number}").status_code for number in range(MOST_GUESSES)
    ]
    assert (statuses[0], statuses[-1], access.call(lab, "GET", "/v1/caller").status_code) == (401, 429, 429)


def secured(lab):
    host = lab.nodes["ctl1"].address
    return client_context(lab.ca).wrap_socket(socket.create_connection((host, API_PORT), 30), server_hostname=host)


async def first_push(lab, name, token):
    """With the agent's kind of client. Over TLS, the threaded one now and then gets no answer to its handshake."""
    url = f"wss://{lab.nodes['ctl1'].address}:{API_PORT}/v1/agents/{name}/link"
    login = {"Authorization": f"Bearer {token}"}
    async with (
        asyncio.timeout(30),
        connect(url, additional_headers=login, proxy=None, ssl=client_context(lab.ca)) as own,
    ):
        await own.send(Report(proxy_healthy=True, holds_vip=False, clusters={"lab": ClusterReport()}).model_dump_json())
        return json.loads(await own.recv())


def secrets_on_show(lab, *texts):
    """In any log of the daemons, in these texts, and in the command line of any process of the lab."""
    pids = processes.pids_in(network.namespaces(lab.folder))
    shown = [*texts, *(Path(f"/proc/{pid}/cmdline").read_text() for pid in pids if Path(f"/proc/{pid}").exists())]
    shown += [log.read_text() for name in ("controller", "agent") for log in lab.folder.glob(f"*/{name}.log")]
    secrets = [lab.token, *lab.agent_tokens.values(), lab.admin.password, "s3cret", "PRIVATE KEY"]
    return [secret for secret in secrets + [one.password for one in lab.accounts.values()] if secret in "".join(shown)]


@pytest.mark.no_forks  # It reads their command lines.
def test_failover_and_rebuild_work_with_tls_on_every_link_and_show_no_secret(make_lab, database):
    lab = make_lab(database, controllers=3, alert_url=CHAT_URL)
    users = ("tillerman", "agent", *(f"repl_{name}" for name in lab.names("database")))
    access.sql(lab, "db1", *(f"ALTER USER {user} REQUIRE SSL" for user in users))
    with chat_of(lab) as chat, CheckingClient(lab, writers=2) as client:
        follower = lab.model_copy(update={"api": [url for url in lab.api if url != access.status(lab)["leader"]]})
        access.operate(follower, "switchover", to="db2")
        lifecycle.wait_until_ready(lab)
        faults.kill_together(lab, ["db2", access.leader(lab)])
        until(lab, lambda now: now["epoch"] == 3 and not now["operation"])
        lifecycle.start_all(lab)
        wait_for("the rebuild", lambda: post(lab, "servers/db2/rebuild").status_code == 202, pause=0.5)
        wait_for(
            "its end", lambda: lifecycle.start_all(lab) or not access.server(access.status(lab), "db2")["rebuild"], 120
        )
        until_whole(lab)
        assert_nothing_lost(client)
        assert [
            one
            for node in ("ctl1", "proxy1")
            for one in findings(lab, node)
            if one["check"] in ("plain_http", "requires_tls", "reachable")
        ] == []
        answers = [
            access.call(lab, "GET", path).text
            for path in (
                "/metrics",
                *(f"/v1/{one}" for one in ("clusters", "events", "audit", "operations", "incidents", "alerts/targets")),
            )
        ]
        assert (
            chat.messages
            and secrets_on_show(lab, *answers, *(one["message"] for one in chat.messages), run(lab, "status")) == []
        )


def test_wrong_certificate_is_refused_on_each_link(make_lab, tmp_path):
    lab = make_lab(proxy="maxscale" if programs.which("maxscale") else None, controllers=3)
    certificates.write(tmp_path, {})
    stranger = str(tmp_path / "ca.pem")

    def refuses(node, process, *keys):
        """With another authority in that table, the log names the certificate."""
        log, original = lab.folder / node / f"{process}.log", (lab.folder / node / f"{process}.toml").read_text()
        seen = len(log.read_text())
        with edited(lab, node, process) as settings:
            functools.reduce(operator.getitem, keys, settings)["tls"]["ca"] = stranger
        wait_for(
            f"{keys} to be refused",
            lambda: re.search("(?i)certificate.verify.failed|TLS failed", log.read_text()[seen:]),
        )
        with edited(lab, node, process) as settings:
            settings |= tomllib.loads(original)

    command = ["lab", "exec", "--dir", lab.folder, "client", "env", f"TILLERMAN_CA={stranger}", *TILLERMAN, "status"]
    assert "set TILLERMAN_CA" in one_message(tillerman(*command), 1)
    # The right authority, and another host's name.
    with (
        inside(lab.client_netns),
        socket.create_connection((lab.nodes["ctl1"].address, API_PORT)) as raw,
        pytest.raises(ssl.SSLError),
    ):
        TlsSettings(ca=lab.ca).context.wrap_socket(raw, server_hostname=lab.nodes["ctl2"].address)
    for keys in (["controller"], ["clusters", "lab"], *[["maxscale"]] * (lab.options.proxy == "maxscale")):
        refuses("proxy1", "agent", *keys)
    refuses("ctl1", "controller", "store", "etcd")
    follower = min(set(lab.names("controller")) - {access.leader(lab)})
    with edited(lab, follower, "controller") as settings:
        settings["api"]["tls"]["ca"] = stranger
    alone = lab.model_copy(update={"api": [lab.api[lab.names("controller").index(follower)]]})
    assert wait_for("an answer", lambda: post(alone, "resume")).json()["code"] == "no_leader"

    for name in ("ctl2", "ctl3"):
        faults.shut_down(lab, name)
    refuses("ctl1", "controller", "clusters", "lab")
    with edited(lab, "ctl1", "controller") as settings:
        settings["clusters"]["lab"]["replication_ca"] = stranger
    assert "SSL" in problem(lab, "cannot receive")
    assert access.status(lab)["epoch"] == 1


def test_server_that_offers_no_tls_gets_no_password_and_doctor_names_plain_http(make_lab, tmp_path):
    lab = make_lab(tls=False)
    assert "[api] is plain HTTP" in (lab.folder / "ctl1" / "controller.log").read_text()
    assert ["plain_http" in {one["check"] for one in findings(lab, node)} for node in ("ctl1", "proxy1")] == [
        True,
        True,
    ]
    certificates.write(tmp_path, {})
    with edited(lab, "ctl1", "controller") as settings:
        settings["clusters"]["lab"]["tls"] = {"ca": str(tmp_path / "ca.pem")}
    assert "check the certificates" in problem(lab, "the server does not offer it")
