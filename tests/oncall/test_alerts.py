"""An incident in chat: the alert alone says what to type, and typing it works."""

import contextlib
import json
import re

import pytest

from tests.oncall.person import ODD_TEXT, chat_of, commands_in, heard, typed, with_chat
from tests.support import (
    INSERT,
    configure,
    event,
    post,
    run,
    stop,
    until,
    until_replaced,
    until_whole,
    write_that_reaches_no_replica,
)
from tillerman_core.errors import TillermanError
from tillerman_lab import access, faults, lifecycle
from tillerman_lab.processes import wait_for


def supervise(lab):
    """A clone ends with the server stopping."""
    with contextlib.suppress(TillermanError):
        lifecycle.start_all(lab)


@pytest.mark.one_database
def test_failover_and_quarantine_are_one_incident_each_and_their_commands_work(make_lab, database):
    lab = with_chat(make_lab, database, rejoin="quarantine")
    with chat_of(lab) as chat:
        thread, _ = write_that_reaches_no_replica(lab)
        stop(lab, "db1", "database")
        thread.join()
        print(page := heard(chat, "failover"))
        primary = access.status(lab)["primary"]
        assert re.search(rf"What happened: db1 .*\nWhat was done: failover from db1 to {primary}", page, re.DOTALL)
        assert re.search(r"writes stopped for about [\d.]+ s. No acknowledged write was lost", page)
        [explain] = commands_in(page)
        assert f"failover from db1 to {primary}" in typed(lab, explain)
        assert "It boots read-only" in typed(lab, re.search("Runbook: (.*)", page)[1])

        faults.heal(lab)
        lifecycle.start(lab, "db1")
        print(warning := heard(chat, "quarantined"))
        show, rebuild = commands_in(warning)
        assert "app.ledger" in typed(lab, show)
        assert "db1 is rebuilt" in typed(lab, rebuild, meanwhile=lambda: supervise(lab))
        until_whole(lab)
        print(closing := heard(chat, "resolved: quarantined"))
        assert "db1 has been rebuilt" in closing
        assert "Over after" in heard(chat, "resolved: failover")
        assert "revoke" in typed(lab, page.splitlines()[-1].partition(": ")[2])
    kinds = [title.removeprefix("tillerman lab: ") for title in chat.titles]
    assert sorted(kinds) == ["failover", "quarantined", "resolved: failover", "resolved: quarantined"]

    said = json.dumps(
        [
            chat.messages[0]["message"],
            *(access.get(lab, f"/v1/{path}") for path in ("clusters", "events", "audit", "alerts/targets")),
        ]
    )
    said += "".join(log.read_text() for name in ("controller", "agent") for log in lab.folder.glob(f"*/{name}.log"))
    said += "".join(one["message"] for one in chat.messages)
    secrets = [
        lab.token,
        *lab.agent_tokens.values(),
        "s3cret",
        *(account.password for account in lab.accounts.values()),
    ]
    assert [secret for secret in secrets if secret in said] == []


@pytest.mark.one_database
def test_refused_failover_names_the_command_that_goes_on(make_lab, database):
    lab = with_chat(make_lab, database)
    with chat_of(lab) as chat:
        for name in ("db3", "db1"):
            faults.kill(lab, name)
        print(page := heard(chat, "promotion refused"))
        assert "acknowledged writes could be lost" in page and "db3 is unreachable" in page
        [command] = commands_in(page)
        assert "db2 is the primary of lab" in typed(lab, command)
        print(closing := heard(chat, "resolved: promotion refused"))
        assert "failover from db1 to db2, as dba asked" in closing and "Acknowledged writes may be lost" in closing
    wait_for("a write", lambda: access.execute(access.connect(lab, lab.vip, lab.write_port, lab.app), INSERT) == [])


def test_alerts_wait_in_order_for_a_chat_that_hangs_and_is_down_across_a_restart(make_lab):
    lab = with_chat(make_lab)
    with chat_of(lab) as chat:
        chat.hanging = True
        run(lab, "pause", "lab", "--for", "1h", "--reason", ODD_TEXT)
        run(lab, "resume", "lab")
        wait_for("a delivery to hang", lambda: chat.attempts)
        faults.kill(lab, "db1")
        until_replaced(lab, "db1")
        assert chat.messages == []
    wait_for("the page to wait", lambda: access.get(lab, "/v1/alerts/targets")["targets"][0]["waiting"] == 3)
    configure(lab)
    wait_for("a try to fail", lambda: "cannot be reached" in run(lab, "alerts", "targets"))
    with chat_of(lab) as chat:
        heard(chat, "failover")
        # The agents speak up too if the restart is slow.
        titles = [title for title in chat.titles if not title.endswith("controller unreachable")]
        assert titles == [f"tillerman lab: {kind}" for kind in ("paused", "resumed", "failover")]
        assert ODD_TEXT in heard(chat, "paused")
        assert "urls[1]: it took both messages" in run(lab, "alerts", "test")


def test_dead_proxy_is_told_when_a_silence_ends(make_lab):
    lab = with_chat(make_lab)
    with chat_of(lab) as chat:
        run(lab, "alerts", "silence", "lab", "--for", "1h", "--reason", "racks")
        holder = access.holder(access.status(lab))
        faults.kill(lab, holder, "proxy")
        event(lab, "address_moved")
        post(lab, "cooldown/clear")
        assert "Silenced: by dba" in run(lab, "status")
        run(lab, "alerts", "unsilence", "--all")
        assert f"the proxy on {holder} does not answer" in heard(chat, "proxy down")
        lifecycle.start(lab, holder)
        heard(chat, "resolved: proxy down")
    assert [title.partition(": ")[2] for title in chat.titles] == [
        "silenced",
        "silence ended",
        "proxy down",
        "resolved: proxy down",
    ]


def test_hooks_get_text_as_text_and_stop_a_switchover_but_no_failover(any_lab, tmp_path):
    lab, notes, fault = any_lab, tmp_path / "notes", tmp_path / "fault"
    names = ["HOOK", "KIND", "OLD_PRIMARY", "NEW_PRIMARY", "NEW_PRIMARY_HOST", "BY", "REASON"]
    values = " ".join(f'"$TILLERMAN_{name}"' for name in names)
    note = f"{{ printf '%s|' {values}; echo; }} >> {notes}"
    hook = ["sh", "-c", f"{note}; if [ -e {fault} ]; then echo no DNS; sleep 600; fi"]
    configure(lab, before_promotion=hook, after_promotion=hook, hook_timeout="1s")
    lifecycle.wait_until_ready(lab)
    access.operate(lab, "switchover", to="db2", reason=ODD_TEXT)
    event(lab, "hook")
    facts = f"switchover|db1|db2|{lab.nodes['db2'].address}|dba|{ODD_TEXT}|"
    assert notes.read_text().splitlines() == [f"before_promotion|{facts}", f"after_promotion|{facts}"]

    fault.touch()
    lifecycle.wait_until_ready(lab)
    stopped = access.outcome(lab, post(lab, "switchover").json()["id"])
    assert (stopped["state"], stopped["code"], [one["name"] for one in stopped["steps"]]) == (
        "rolled_back",
        "hook_failed",
        ["check", "before_promotion"],
    )
    assert "did not end within 1 s: no DNS" in stopped["error"]

    faults.kill(lab, "db2")
    until_replaced(lab, "db2")
    assert "before_promotion failed in the failover" in event(lab, "hook_failed")["message"]
    until(
        lab,
        lambda _: len([one for one in access.get(lab, "/v1/events")["events"] if one["kind"] == "hook_failed"]) == 2,
    )


def test_hook_that_a_dead_controller_left_unfinished_is_run_again(any_lab, tmp_path):
    lab, notes = any_lab, tmp_path / "notes"
    configure(lab, after_promotion=["sh", "-c", f"echo ran >> {notes}; until [ -e {tmp_path}/go ]; do sleep 0.1; done"])
    lifecycle.wait_until_ready(lab)
    access.operate(lab, "switchover")
    wait_for("the hook", notes.exists)
    stop(lab, "ctl1", "controller")
    (tmp_path / "go").touch()
    lifecycle.start(lab, "ctl1")
    event(lab, "hook")
    assert notes.read_text() == "ran\nran\n"


def test_primary_that_returns_during_the_hook_resumes(lab, tmp_path):
    configure(lab, before_promotion=["sh", "-c", f"until [ -e {tmp_path}/go ]; do sleep 0.1; done"], hook_timeout="5m")
    lifecycle.wait_until_ready(lab)
    faults.freeze(lab, "db1")
    running = until(lab, lambda now: now["operation"] and now["operation"]["steps"][-1]["name"] == "before_promotion")
    faults.heal(lab)
    until(lab, lambda now: access.server(now, "db1")["reachable"])
    (tmp_path / "go").touch()
    assert access.outcome(lab, running["operation"]["id"])["code"] == "primary_alive"
    assert until_whole(lab)["primary"] == "db1"
