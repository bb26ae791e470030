"""The runbook, the advice in alerts, and the logs."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

from tests.support import one_message, tillerman
from tillerman_cli.main import create_app
from tillerman_core import advice
from tillerman_core.conditions import Condition
from tillerman_core.refusals import Refusal
from tillerman_service import runbook

ROOT = Path(__file__).parents[2]
RULES = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"][0]["rules"]


def test_each_alert_has_its_entry_and_each_entry_its_alert():
    named = {*advice.ADVICE, advice.entry_of("paused"), *(rule["annotations"]["runbook"] for rule in RULES)}
    assert named == runbook.entries().keys()


def test_each_command_that_is_advised_exists_with_its_options():
    every = [*advice.ADVICE.values(), *advice.REFUSALS.values(), advice.UNMANAGED]
    advised = {command for one in every for command in one.commands}
    advised |= set(re.findall(r"`(tillerman [^`]+)`", " ".join(runbook.entries().values())))
    for text in advised:
        command, words = typer.main.get_command(create_app()), shlex.split(text)[1:]
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        options = {option for parameter in command.params for option in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= options, text


def test_runbook_is_shown_with_no_controller():
    assert "tillerman rebuild CLUSTER SERVER" in tillerman("runbook", "quarantined").stdout
    assert "did you mean quarantined?" in one_message(tillerman("runbook", "quarantine"), 2)


def test_runbook_names_a_page_in_place_of_a_link():
    assert "only follows (see docs/not-managed.md)" in " ".join(runbook.entries().values())
    assert [name for name, text in runbook.entries().items() if "](" in text] == []


def logged(folder, log_format, as_journal=False):
    script = f"""
import logging, structlog
from tillerman_service.logs import configure_logging
configure_logging({log_format!r})
structlog.get_logger().warning("db1 said\\n<3>no", cluster="shop", why="a b")
logging.getLogger("library").error("broken")
"""
    with (folder / "log").open("w") as log:
        stat = os.fstat(log.fileno())
        stream = f"{stat.st_dev}:{stat.st_ino if as_journal else 0}"
        subprocess.run(
            [sys.executable, "-c", script], stderr=log, env=os.environ | {"JOURNAL_STREAM": stream}, check=True
        )
    return (folder / "log").read_text().splitlines()


@pytest.mark.parametrize(("as_journal", "start"), [(True, "<4>"), (False, r"\d{4}-\S+Z warning ")])
def test_log_line_has_a_priority_for_journald_and_a_time_elsewhere(tmp_path, as_journal, start):
    ours, _ = logged(tmp_path, "text", as_journal)
    assert re.fullmatch(start + 'db1 said <3>no cluster=shop why="a b"', ours)


def test_every_log_line_can_be_json(tmp_path):
    ours, theirs = map(json.loads, logged(tmp_path, "json"))
    assert (ours["level"], ours["why"], theirs["event"]) == ("warning", "a b", "broken")


def test_manual_has_each_code_that_the_controller_refuses_with():
    manual = " ".join((ROOT / "docs" / page).read_text() for page in ("api.md", "controllers.md"))
    codes = {refusal.code for refusal in Refusal}
    assert len(codes) > 40
    assert {code for code in codes if f"`{code}`" not in manual} == set()


def test_each_condition_of_the_controller_has_advice():
    kinds = {condition.kind for condition in Condition}
    assert len(kinds) > 25 and kinds - advice.ADVICE.keys() == set()
