"""The history, and the messages for a person's mistakes."""

import json

import pytest

from tests.support import (
    TILLERMAN,
    cli,
    configure,
    edited,
    event,
    events,
    one_message,
    post,
    tillerman,
    until,
    until_replaced,
)
from tillerman_lab import access, faults
from tillerman_lab.processes import wait_for


@pytest.mark.shares_lab
def test_bad_requests_get_problem_documents(any_lab):
    lab = any_lab
    wrong = tillerman("lab", "exec", "--dir", lab.folder, "client", "env", "TILLERMAN_TOKEN=nope", *TILLERMAN, "status")
    assert "check TILLERMAN_TOKEN" in one_message(wrong, 2)
    for response, status, code in [
        (access.call(lab, "GET", "/v1/clusters/nope"), 404, "unknown_cluster"),
        (access.call(lab, "GET", "/v1/operations/nope"), 404, "unknown_operation"),
        (access.call(lab, "GET", "/v1/nope"), 404, "not_found"),
        (access.call(lab, "GET", "/v1/events?limit=0"), 422, "invalid_request"),
        (post(lab, "switchover?dry_run=true"), 422, "invalid_request"),
        (access.call(lab, "DELETE", "/v1/clusters/lab/servers/db3", {"dry_run": True}), 422, "invalid_request"),
        (access.call(lab, "DELETE", "/v1/clusters/lab/servers/db3?dryrun=true"), 422, "invalid_request"),
        (post(lab, "failover", accept_data_loss="yes"), 422, "invalid_request"),
        (post(lab, "switchover", to="db2", accept_errant="junk"), 422, "invalid_gtid_set"),
        (post(lab, "servers/db2/errant/repair", gtids="0-1-1"), 409, "nothing_to_repair"),
        (post(lab, "switchover", accept_errant="," * 2**20), 413, "request_too_large"),
    ]:
        assert (response.status_code, response.json()["code"]) == (status, code)
        assert response.headers["content-type"] == "application/problem+json"


def test_status_and_history_outlive_the_controller(any_lab):
    lab = any_lab
    faults.kill(lab, "db1")
    primary = until_replaced(lab, "db1")["primary"]
    configure(lab)
    assert f"primary {primary}, epoch 2" in cli(lab, "status").stdout
    document = json.loads(cli(lab, "status", "lab", "--json").stdout)
    assert [one["reachable"] for one in document["servers"]] == [False, True, True]

    everything = access.get(lab, "/v1/events")["events"]
    paged, page = [], {"next": everything[0]["id"] + 1}
    while page["next"]:
        page = access.get(lab, f"/v1/events?limit=2&before={page['next']}")
        paged += page["events"]
    assert paged == everything
    assert len(events(lab, "failover")) == 1


def test_wrong_database_password_is_one_message_and_no_failover(lab):
    configure(lab, password="not-the-password")
    event(lab, "login_refused")
    [problem] = until(lab, lambda now: now["problems"])["problems"]
    assert "db1, db2, db3 refused the account 'tillerman'" in problem
    assert "check user and password in [clusters.lab]" in problem
    log = (lab.folder / "ctl1" / "controller.log").read_text()
    assert log.count("Access denied") == 1
    assert "not-the-password" not in log
    assert post(lab, "failover").json()["code"] == "primary_alive"


def test_wrong_secrets_of_an_agent_are_one_message_each(any_lab):
    lab = any_lab
    with edited(lab, "proxy1", "agent") as settings:
        settings["controller"]["token"] = "not-the-token-at-all"
        settings["clusters"]["lab"]["password"] = "not-the-password"
        expected = ["check controller.token", "check user and password in [clusters.lab]"]
        if "proxysql" in settings:
            settings["proxysql"]["admin_password"] = "not-the-password"
            expected.append("check admin_user and admin_password")
    log = lab.folder / "proxy1" / "agent.log"
    wait_for("the complaints", lambda: all(text in log.read_text() for text in expected))
    assert [log.read_text().count(text) for text in expected] == [1] * len(expected)
    assert "not-the" not in log.read_text()
