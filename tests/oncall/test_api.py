"""The REST API as programs use it, and the metrics."""

import json
import re
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from tests.oncall.person import chat_of, with_chat
from tests.support import HOSTS, post, stop, until_replaced
from tillerman_lab import access, faults, lifecycle, programs
from tillerman_lab.model import CHECK_PORT
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"


@contextmanager
def client_of(lab):
    headers = {"Authorization": f"Bearer {lab.token}"}
    with (
        inside(lab.client_netns),
        httpx.Client(base_url=lab.api[0], headers=headers, trust_env=False, verify=False, timeout=30) as client,
    ):
        yield client


def switch(lab, key, **body):
    with client_of(lab) as client:
        return client.post(
            "/v1/clusters/lab/switchover", json=body, headers={"Idempotency-Key": key, "Tillerman-User": "someone"}
        )


def test_request_that_is_repeated_with_its_key_starts_one_operation(any_lab):
    lab = any_lab
    assert switch(lab, "one", to="db9").json()["code"] == "unknown_server"
    assert switch(lab, "one", dry_run=True).json()["dry_run"]
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: switch(lab, "one", reason="why"), range(5)))
    [(status, started)] = {(one.status_code, one.json()["id"]) for one in answers}
    assert (status, sum("idempotent-replayed" in one.headers for one in answers)) == (202, 4)
    assert access.outcome(lab, started)["state"] == "succeeded"
    assert switch(lab, "one", reason="another").json()["code"] == "idempotency_key_reused"
    done, refused = access.get(lab, "/v1/audit?cluster=lab")["calls"]
    assert (done["by"], done["user"], done["body"], done["operation"]) == ("dba", "someone", {"reason": "why"}, started)
    assert (refused["status"], refused["code"]) == (409, "unknown_server")

    # Also after a restart, and if the controller died before it had kept its answer.
    for statement in ("SELECT 1", "DELETE FROM calls"):
        stop(lab, "ctl1", "controller")
        with closing(sqlite3.connect(lab.folder / "ctl1" / "controller.db")) as store, store:
            store.execute(statement)
        lifecycle.start(lab, "ctl1")
        lifecycle.wait_until_ready(lab)
        again = switch(lab, "one", reason="why")
        assert (again.status_code, again.headers["location"]) == (202, f"/v1/operations/{started}")
    assert ([one["id"] for one in access.get(lab, "/v1/operations")["operations"]], access.status(lab)["epoch"]) == (
        [started],
        2,
    )

    second = access.operate(lab, "switchover")["id"]
    page = access.get(lab, "/v1/operations?limit=1")
    older = access.get(lab, f"/v1/operations?limit=1&before={page['next']}")
    assert (page["operations"][0]["id"], older["operations"][0]["id"], older["next"]) == (second, started, None)

    with client_of(lab) as client, client.stream("GET", "/v1/events/stream") as stream:
        post(lab, "cooldown/clear")
        live = next(
            one for line in stream.iter_lines() if line.startswith("data: ") and "cooldown_cleared" in (one := line)
        )
        resumed = client.get("/v1/events/stream?seconds=0", headers={"Last-Event-ID": "1"}).text
    ids = [int(number) for number in re.findall(r"(?m)^id: (\d+)", resumed)]
    assert live in resumed and ids == list(range(2, len(ids) + 2))


def fuzz(lab, folder, examples):
    """In the lab's network, so that a host which it makes up leads nowhere."""
    faults.kill(lab, "db1")
    until_replaced(lab, "db1")
    lifecycle.start(lab, "db1")
    [incident] = wait_for("an incident", lambda: access.get(lab, "/v1/incidents")["incidents"][:1])
    known = {"name": "lab", "server": "db3", "host": "proxy2", "incident_id": incident["id"]}
    known["operation_id"] = access.get(lab, "/v1/operations")["operations"][0]["id"]
    checks = (
        "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"
    )
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{lab.api[0]}/openapi.json", "--checks", checks]
    command += [
        "--max-examples",
        str(examples),
        "--phases",
        "examples,coverage,fuzzing",
        "--suppress-health-check",
        "all",
    ]
    settings = f'headers = {{ Authorization = "Bearer {lab.token}" }}\nrequest-timeout = 60\ntls-verify = "{lab.ca}"\n'
    settings += '[parameters]\n"query.seconds" = 0\n'
    # With names that exist the routes do their work. With made-up ones they refuse.
    for names in ({}, known):
        (folder / "schemathesis.toml").write_text(
            settings + "".join(f'"path.{key}" = {json.dumps(value)}\n' for key, value in names.items())
        )
        with inside(lab.client_netns):
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        print(done.stdout[-1500:])
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("examples", [3, pytest.param(50, marks=pytest.mark.soak)])
def test_schemathesis_finds_no_server_error_and_no_answer_outside_the_schema(any_lab, tmp_path, examples):
    fuzz(any_lab, tmp_path, examples)


def test_each_route_is_described_and_each_metric_that_is_used_exists(make_lab, tmp_path):
    if not (promtool := programs.which("promtool")):
        pytest.skip("promtool is not on PATH; Debian has it in prometheus")
    lab = with_chat(make_lab)
    access.operate(lab, "switchover")
    lifecycle.wait_until_ready(lab)
    with chat_of(lab), client_of(lab) as client:
        routes = [one for methods in client.get("/openapi.json").json()["paths"].values() for one in methods.values()]
        assert [
            one["operationId"]
            for one in routes
            if not (one.get("description") and one.get("security") and "401" in one["responses"])
        ] == []
        assert client.get("/metrics", headers={"Authorization": ""}).status_code == 401
        scrapes = [client.get("/metrics").text]
        scrapes += [client.get(f"http://{lab.nodes[host].address}:{CHECK_PORT}/metrics").text for host in HOSTS]
    for scrape in scrapes:
        programs.run(promtool, "check", "metrics", stdin=scrape)
    samples = dict(re.findall(r"(?m)^(\w+(?:\{.*\})?) (\S+)$", "".join(scrapes)))
    assert samples['tillerman_operations_total{cluster="lab",kind="switchover",state="succeeded"}'] == "1.0"
    assert (
        samples['tillerman_cluster_epoch{cluster="lab"}'],
        samples['tillerman_cluster_protected{cluster="lab"}'],
    ) == ("2.0", "1.0")
    assert sum(float(value) for name, value in samples.items() if name.startswith("tillerman_agent_holds_address")) == 1

    dashboard = (DEPLOY / "grafana/tillerman.json").read_text()
    used = set(re.findall(r"tillerman_\w+", dashboard + (DEPLOY / "prometheus/alerts.yml").read_text()))
    assert used and used <= {name.partition("{")[0] for name in samples}
    queries = [target["expr"] for panel in json.loads(dashboard)["panels"] for target in panel["targets"]]
    as_rules = [{"record": f"panel:query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "panels.yml").write_text(yaml.dump({"groups": [{"name": "panels", "rules": as_rules}]}))
    programs.run(promtool, "check", "rules", DEPLOY / "prometheus/alerts.yml", tmp_path / "panels.yml")
    programs.run(promtool, "check", "config", "--syntax-only", DEPLOY / "prometheus/scrape.yml")
    programs.run(promtool, "test", "rules", Path(__file__).with_name("rules_test.yml"))
