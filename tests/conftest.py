"""Which real programs the tests run against, and labs made of them."""

import os
import re
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tillerman_core import advice
from tillerman_lab import measure, programs
from tillerman_lab.databases import Seeds
from tillerman_lab.model import Options

DATABASES, LABS = pytest.StashKey(), pytest.StashKey()
MEMORY = Path("/dev/shm")
NO_MYSQL = pytest.param(None, id="mysql", marks=pytest.mark.skip(reason=programs.HOW_TO_ADD_MYSQL))


def pytest_configure(config):
    # No test cuts the power or asserts a time, and in memory the servers' syncs cost nothing.
    if "TMPDIR" not in os.environ and MEMORY.is_dir() and shutil.disk_usage(MEMORY).free > 6 << 30:
        os.environ["TMPDIR"] = tempfile.tempdir = str(MEMORY)
    found = [programs.find_mysql_home(home, print) for home in config.getoption("--mysql-home") or [None]]
    databases = {"mariadb": ("mariadb", None)}
    for home in filter(None, found):
        databases["mysql" + re.search(r"Ver (\d+\.\d+)", programs.mysql_version(home))[1]] = ("mysql", home)
    if config.getoption("--require-all"):
        if "mysql8.4" not in databases:
            raise pytest.UsageError(f"MySQL 8.4 is required. {programs.HOW_TO_ADD_MYSQL}")
        if os.geteuid() != 0:
            raise pytest.UsageError("the lab tests are required, and need root")
    config.stash[DATABASES] = databases


def pytest_generate_tests(metafunc):
    if "database" in metafunc.fixturenames:
        on_mysql = [pytest.mark.long] if metafunc.definition.get_closest_marker("long_on_mysql") else []
        cases = [
            pytest.param(value, id=name, marks=[] if name == "mariadb" else on_mysql)
            for name, value in metafunc.config.stash[DATABASES].items()
        ]
        if len(cases) == 1:
            cases.append(NO_MYSQL)
        metafunc.parametrize("database", cases)
    if "mysql" in metafunc.fixturenames:
        found = metafunc.config.stash[DATABASES].items()
        cases = [pytest.param(value, id=name) for name, value in found if name != "mariadb"]
        metafunc.parametrize("mysql", cases or [NO_MYSQL])


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    usual = programs.choose_proxy(None, lambda _: None)
    for item in items:
        if item.get_closest_marker("long_behind_other_proxies") and item.callspec.params["proxy"] != usual:
            item.add_marker("long")


@pytest.fixture
def mysql_homes(request):
    return {name.removeprefix("mysql"): home for name, (_, home) in request.config.stash[DATABASES].items() if home}


@pytest.fixture(params=["proxysql", "maxscale", "haproxy"])
def proxy(request):
    if not programs.which(request.param):
        pytest.skip(f"{request.param} is not on PATH")
    return request.param


@pytest.fixture
def as_root():
    if os.geteuid() != 0:
        pytest.skip("the lab needs root")


@pytest.fixture(scope="session")
def seeds():
    with tempfile.TemporaryDirectory(prefix="tillerman-") as folder:
        yield Seeds(Path(folder))


@pytest.fixture
def make_lab(as_root, seeds, request):
    """Starts labs, and removes them afterwards. A failed test shows the daemons' logs."""
    with ExitStack() as labs:

        def make(database=("mariadb", None), proxy=None, **options):
            flavor, home = database
            if proxy and not programs.which(proxy):
                pytest.skip(f"{proxy} is not on PATH")
            if (flavor, proxy) == ("mysql", "maxscale"):
                pytest.skip("the lab runs MaxScale over MariaDB only")
            chosen = Options(database=flavor, proxy=programs.choose_proxy(proxy, print), **options)
            lab = labs.enter_context(measure.fresh_lab(chosen, home, print, seeds))
            labs.callback(assert_no_traceback, lab)
            labs.callback(assert_each_alert_has_a_runbook_entry, lab)
            request.node.stash.setdefault(LABS, []).append(lab)
            return lab

        yield make


def logs_of(lab):
    paths = sorted([*lab.folder.glob("*/controller.log"), *lab.folder.glob("*/agent.log")])
    return {str(path): path.read_text() for path in paths}


def assert_no_traceback(lab):
    assert [text[text.index("Traceback") :] for text in logs_of(lab).values() if "Traceback" in text] == []


def assert_each_alert_has_a_runbook_entry(lab):
    kinds = re.findall(r"(?m)^\S+ (?:warning|error) .* kind=(\w+)", "".join(logs_of(lab).values()))
    assert {kind for kind in kinds if advice.entry_of(kind) == "notices"} == set()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    for lab in item.stash.get(LABS, []) if report.failed else []:
        report.sections += [(path, "\n".join(text.splitlines()[-60:])) for path, text in logs_of(lab).items()]
    return report


@pytest.fixture
def lab(make_lab, database):
    """On each database, behind ProxySQL if it is there."""
    return make_lab(database)


@pytest.fixture
def routed_lab(make_lab, database, proxy):
    """On each database, behind each proxy."""
    return make_lab(database, proxy)


@pytest.fixture
def any_lab(make_lab):
    """For what depends on neither."""
    return make_lab()
