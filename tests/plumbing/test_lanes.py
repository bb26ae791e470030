"""Which worker gets which test, in a pytest of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import os

import pytest


@pytest.mark.parametrize("number", range({count}))
def test_it(number):
    with open("{kind}", "a") as workers:
        print(os.environ["PYTEST_XDIST_WORKER"], file=workers)
"""


@pytest.mark.parametrize(("stories", "units"), [(40, 40), (5, 0)])
def test_every_test_runs_and_only_two_workers_get_a_lab(tmp_path, stories, units):
    for kind, count in (("stories", stories), ("unit", units)):
        (folder := tmp_path / "tests" / kind).mkdir(parents=True)
        (folder / f"test_{kind}.py").write_text(TESTS.format(kind=kind, count=count) * bool(count))
        (tmp_path / kind).touch()
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    environment |= {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "xdist", "-p", "lanes", "-n", "3", "--rootdir", "."]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    in_labs, elsewhere = ((tmp_path / kind).read_text().split() for kind in ("stories", "unit"))
    assert (len(in_labs), len(set(in_labs)), len(elsewhere)) == (stories, 2, units)
    assert len({*in_labs, *elsewhere}) == 2 + bool(units)
