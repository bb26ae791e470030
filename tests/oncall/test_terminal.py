"""The command, as a person and a script use it."""

import json
import re
import signal

import typer

from tests.oncall.person import ODD_TEXT, Terminal
from tests.support import TILLERMAN, cli, on_host, run, stop, tillerman, until_replaced
from tillerman_cli.main import create_app
from tillerman_cli.tables import as_tree
from tillerman_lab import access, faults, lifecycle


def every_command(group, name=""):
    for word, command in group.commands.items():
        yield from (
            every_command(command, f"{name}{word} ") if hasattr(command, "commands") else [(name + word, command)]
        )


def test_every_command_has_json_and_each_that_changes_something_a_plan():
    options = {
        name: {one.name for one in command.params}
        for name, command in every_command(typer.main.get_command(create_app()))
    }
    options = {name: own for name, own in options.items() if name.split()[0] not in ("lab", "demo", "controller")}
    assert [name for name, own in options.items() if "as_json" not in own] == []
    changing_nothing = ["status", "explain", "history", "incidents", "operations", "audit", "runbook", "init", "doctor"]
    changing_nothing += [
        "store export",
        "token new",
        "alerts targets",
        "alerts test",
        "errant show",
        "config check",
        "gtid subtract",
        "agent status",
        "keepalived render",
    ]
    assert {name for name, own in options.items() if not {"dry_run", "yes"} <= own} == set(changing_nothing)


def test_tree_has_each_server_once_under_its_source_even_in_a_circle():
    sources = {"a": "b", "b": "a", "c": "p", "d": "c", "e": "p", "p": None, "lost": None}
    servers = [{"name": name, "source": source, "role": "primary" * (name == "p")} for name, source in sources.items()]
    drawn = [branch + one["name"] for branch, one in as_tree(servers)]
    assert drawn == ["p", "├─ c", "│  └─ d", "└─ e", "lost", "a", "└─ b"]


def test_changes_are_planned_asked_for_and_on_record(any_lab):
    lab = any_lab
    assert re.search(
        rf"{lab.vip} .*\n.*├─ proxy1 .*\n.*└─ proxy2(?s:.*)db1 .*\n.*├─ db2 .*\n.*└─ db3", run(lab, "status")
    )
    assert "If db1 died now, db" in run(lab, "explain")
    for command, plan in (
        ("switchover lab --to db3", "Writes pause for a moment, and db1 becomes a replica"),
        ("pause lab --for 1h", "A dead primary would then not be replaced unasked"),
    ):
        with Terminal(lab, f"tillerman {command}") as terminal:
            assert terminal.finish("n") == 1 and plan in terminal.shown
    assert json.loads(run(lab, "audit", "--json"))["calls"] == []

    refused = cli(lab, "failover", "lab", "--yes", "--json")
    assert (refused.returncode, json.loads(refused.stdout)["code"]) == (3, "primary_alive")
    done = cli(lab, "switchover", "lab", "--yes", "--json", "--reason", ODD_TEXT)
    operation = json.loads(done.stdout)
    assert operation["state"] == "succeeded" and re.search(r"\d+ ms  revoke", done.stderr)
    assert re.search(
        rf"dba asked for it: {re.escape(ODD_TEXT)}(?s:.*)revoke +\d+ ms", run(lab, "explain", operation["id"])
    )
    assert operation["id"] in run(lab, "operations", "lab")
    assert re.search(rf"/failover.*primary_alive(?s:.*)/switchover reason={re.escape(ODD_TEXT)}", run(lab, "audit"))
    assert json.loads(on_host(lab, "proxy1", "status", "--json"))["clusters"]["lab"]["epoch"] == 2
    assert cli(lab, "history", "lba").returncode == 2

    def completed(words):
        shell = [
            "_TILLERMAN_COMPLETE=complete_bash",
            f"COMP_WORDS=tillerman {words}",
            f"COMP_CWORD={len(words.split())}",
        ]
        return tillerman("lab", "exec", "--dir", lab.folder, "client", "env", *shell, *TILLERMAN).stdout.split()

    assert [completed(words) for words in ("swi", "rebuild l", "switchover lab --to d")] == [
        ["switchover"],
        ["lab"],
        ["db1", "db2", "db3"],
    ]


def test_watch_and_follow_go_on_through_a_failover_and_a_restart(any_lab):
    lab = any_lab
    with Terminal(lab, "tillerman status --watch") as watch, Terminal(lab, "tillerman history -f --json") as follow:
        watch.expect("primary db1")
        follow.expect("primary_found")
        stop(lab, "ctl1", "controller")
        watch.expect("STALE")
        lifecycle.start(lab, "ctl1")
        lifecycle.wait_until_ready(lab)
        faults.kill(lab, "db1")
        watch.expect(f"primary {until_replaced(lab, 'db1')['primary']}")
        follow.expect('"kind": "failover"')
        watch.process.send_signal(signal.SIGINT)
        assert watch.finish() == 130 and "Traceback" not in watch.shown and "not yet asked" not in watch.shown
    ids = [int(number) for number in re.findall(r'"id": (\d+)', follow.shown)]
    assert ids == list(range(1, len(ids) + 1))
    assert re.search(r"open +lab +failover", run(lab, "incidents"))
    assert access.get(lab, "/v1/gtid/subtract?a=0-1-9,0-2-3&b=0-1-9") == {"gtids": "0-2-3"}
