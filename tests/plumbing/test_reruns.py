"""Which failures get a second run, in a pytest of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PREAMBLE = """
import time
from pathlib import Path

import pytest

from tillerman_core.errors import TillermanError
from tillerman_lab import ledger
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import wait_for


@pytest.fixture(autouse=True)
def first(request):
    with Path("runs").open("a") as runs:
        print(request.node.name, file=runs)
    return Path("runs").read_text().split().count(request.node.name) == 1


def give_up():
    wait_for("nothing", lambda: None, seconds=0)
"""

LATE = """
def test_wait(first):
    if first:
        give_up()

@pytest.mark.timeout(3)
def test_deadline(first):
    time.sleep(60 * first)

@pytest.fixture
def slow_lab(first):
    try:
        first and give_up()
    except TillermanError as error:
        raise TillermanError(f"{error}, and the log says more") from None

@pytest.mark.parametrize("how", ["a b"], ids=["a::b"])
def test_setup(slow_lab, how):
    pass

def test_last():
    pass
"""

NEVER = """
def test_assertion(first):
    assert not first

def test_error(first):
    if first:
        raise TillermanError("gave up after 60 s, in another program's words")

def test_assertion_and_then_a_wait(first):
    try:
        assert not first
    finally:
        first and give_up()

@pytest.mark.parametrize("rows", [[], [1, 1]], ids=["lost", "doubled"])
def test_bad_write(first, rows):
    if first:
        ledger.account(1, [1], rows)
        give_up()

class Loser(CheckingClient):
    def __init__(self):
        self._lab = None

    def account(self):
        return ledger.account(1, [1], [])

def test_bad_write_that_it_had_no_time_to_look_for(first):
    if first:
        with pytest.raises(AttributeError):
            Loser().__enter__()
        give_up()

@pytest.fixture
def bad_write_at_the_end():
    yield
    ledger.account(1, [1], [])

def test_bad_write_in_the_teardown(first, bad_write_at_the_end):
    first and give_up()

@pytest.fixture
def traceback_in_a_log(first):
    yield
    assert not first

def test_failed_teardown(first, traceback_in_a_log):
    first and give_up()
"""


def run(folder, tests, *arguments):
    """The exit status, the output, and the names of the tests in the order in which they began."""
    (folder / "pytest.ini").write_text("[pytest]\naddopts = -p tests.reruns -p xdist -p pytest_timeout\n")
    (folder / "test_it.py").write_text(PREAMBLE + tests)
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr, (folder / "runs").read_text().split()


def test_late_test_is_run_again_after_all_the_others_and_is_named(tmp_path):
    status, said, runs = run(tmp_path, LATE, "-n", "2")
    late = ["test_deadline", "test_setup[a::b]", "test_wait"]
    assert (status, sorted(runs[:4]), sorted(runs[4:])) == (0, sorted([*late, "test_last"]), late), said
    for name in late:
        assert f"test_it.py::{name}: passed when it was run again, alone" in said
    assert "gave up after 0 s waiting for nothing" in said
    assert "1 passed, 3 passed when run again" in said.splitlines()[-1]


@pytest.mark.parametrize("workers", ["0", "2"])
def test_bad_write_and_any_other_failure_get_no_second_run(tmp_path, workers):
    status, said, runs = run(tmp_path, NEVER, "-n", workers)
    assert (status, len(runs), len(set(runs))) == (1, 8, 8), said
    assert said.count("not run again, since it saw a lost or doubled write") == 4
    assert "test_failed_teardown: not run again, since it also failed in another way" in said
    assert "8 failed, 1 error" in said.splitlines()[-1]


@pytest.mark.parametrize("then", ["give_up()", "pytest.skip()"])
def test_second_run_is_the_last_and_has_to_pass(tmp_path, then):
    status, said, runs = run(
        tmp_path, f"def test_one(first):\n    give_up() if first else {then}\ndef test_two():\n    give_up()\n"
    )
    assert (status, runs) == (1, ["test_one", "test_two", "test_one"]), said
    assert "test_one: failed again when it was run alone" in said
    assert "test_two: not run again, since another test has failed twice" in said


def test_second_run_that_passes_hides_no_other_failure(tmp_path):
    status, said, _ = run(tmp_path, "def test_late(first):\n    first and give_up()\ndef test_wrong():\n    assert 0\n")
    assert (status, "1 failed, 1 passed when run again" in said.splitlines()[-1]) == (1, True), said
