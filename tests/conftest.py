"""Which real programs the tests run against, and labs made of them."""

import os
import re
import shutil
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import structlog

from tests import forks, reruns
from tests.sharing import Shelf
from tests.support import PROXIES_USED
from tillerman_core import advice
from tillerman_lab import measure, processes, programs
from tillerman_lab.databases import Seeds
from tillerman_lab.model import Options

DATABASES, LABS, NEXT_SHARES = (pytest.StashKey() for _ in range(3))
MARIADB = ("mariadb", None)
MEMORY = Path("/dev/shm")
NO_MYSQL = pytest.param(None, id="mysql", marks=pytest.mark.skip(reason=programs.HOW_TO_ADD_MYSQL))


def pytest_configure(config):
    # No test cuts the power or asserts a time, and in memory the servers' syncs cost nothing.
    if "TMPDIR" not in os.environ and MEMORY.is_dir() and shutil.disk_usage(MEMORY).free > 6 << 30:
        os.environ["TMPDIR"] = tempfile.tempdir = str(MEMORY)
    found = [programs.find_mysql_home(home, print) for home in config.getoption("--mysql-home") or [None]]
    databases = {"mariadb": MARIADB}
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
        cases = [pytest.param(value, id=name) for name, value in metafunc.config.stash[DATABASES].items()]
        metafunc.parametrize("database", cases if len(cases) > 1 else [*cases, NO_MYSQL])
    if "mysql" in metafunc.fixturenames:
        found = metafunc.config.stash[DATABASES].items()
        cases = [pytest.param(value, id=name) for name, value in found if name != "mariadb"]
        metafunc.parametrize("mysql", cases or [NO_MYSQL])


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--whole-matrix"):
        config.hook.pytest_deselected(items=[item for item in items if is_only_for_the_whole_matrix(item)])
        items[:] = [item for item in items if not is_only_for_the_whole_matrix(item)]
    # Neighbours go to one worker, and can hand a lab on.
    sharing = sorted((item for item in items if item.get_closest_marker("shares_lab")), key=kind_of_lab)
    items[:] = [*sharing, *(item for item in items if not item.get_closest_marker("shares_lab"))]


def kind_of_lab(item):
    """The database and the proxy that its parameters ask for."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    flavor, home = given.get("database", MARIADB) or ("mysql", None)
    return flavor, str(home), given.get("proxy", usual_proxy())


def usual_proxy():
    return programs.choose_proxy(None, lambda _: None)


def is_only_for_the_whole_matrix(item):
    flavor, _, proxy = kind_of_lab(item)
    return bool(
        item.get_closest_marker("whole_matrix")
        or (item.get_closest_marker("one_database") and flavor != "mariadb")
        or (item.get_closest_marker("one_proxy") and proxy != usual_proxy())
    )


@pytest.fixture(autouse=True)
def logging_as_at_first():
    """The simulation silences it."""
    yield
    structlog.reset_defaults()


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


@pytest.fixture(scope="session")
def shelf():
    with closing(Shelf()) as shelf:
        yield shelf


@pytest.fixture(scope="session")
def parents():
    with closing(forks.Parent("controller")) as controller, closing(forks.Parent("agent")) as agent:
        yield [controller, agent]


@pytest.fixture
def forked_daemons(request, parents):
    def spawn(pidfile, command):
        ready = [parent.spawn for parent in parents if list(command[:4]) == parent.command]
        (ready[0] if ready else plain)(pidfile, command)

    plain = processes.spawn
    with pytest.MonkeyPatch.context() as patch:
        if not (request.config.getoption("--whole-matrix") or request.node.get_closest_marker("no_forks")):
            patch.setattr(processes, "spawn", spawn)
        yield


@pytest.fixture
def make_lab(as_root, seeds, shelf, forked_daemons, request):
    """Starts labs, and removes them afterwards. A failed test shows the daemons' logs."""
    shares = request.node.get_closest_marker("shares_lab")
    with ExitStack() as labs:

        def make(database=MARIADB, proxy=None, **options):
            flavor, home = database
            if proxy and not programs.which(proxy):
                pytest.skip(f"{proxy} is not on PATH")
            if (flavor, proxy) == ("mysql", "maxscale"):
                pytest.skip("the lab runs MaxScale over MariaDB only")
            chosen = Options(database=flavor, proxy=programs.choose_proxy(proxy, print), **options)
            fresh = measure.fresh_lab(chosen, home, print, seeds)
            if shares:
                lab = labs.enter_context(shelf.lend((chosen, home), fresh, lambda: reruns.has_failed(request.node)))
            else:
                lab = labs.enter_context(fresh)
            labs.callback(assert_no_traceback, lab)
            labs.callback(assert_each_alert_has_a_runbook_entry, lab)
            request.node.stash.setdefault(LABS, []).append(lab)
            PROXIES_USED.add(chosen.proxy)
            return lab

        yield make
    # An idle lab takes processor time from the others.
    if not request.node.stash.get(NEXT_SHARES, False):
        shelf.close()


@pytest.hookimpl(tryfirst=True)  # before the fixtures end
def pytest_runtest_teardown(item, nextitem):
    item.stash[NEXT_SHARES] = nextitem is not None and nextitem.get_closest_marker("shares_lab") is not None


def logs_of(lab):
    paths = sorted([*lab.folder.glob("*/controller.log"), *lab.folder.glob("*/agent.log")])
    return {str(path): path.read_text() for path in paths}


def assert_no_traceback(lab):
    # Each ends at the next line of the log proper, so that a report which is cut short still shows the exception.
    found = re.findall(r"(?ms)^Traceback.*?(?=^\d{4}-|\Z)|Traceback", "".join(logs_of(lab).values()))
    if found:
        pytest.fail(f"{found[0].strip().splitlines()[-1]}\n{''.join(found)}", pytrace=False)


def assert_each_alert_has_a_runbook_entry(lab):
    kinds = re.findall(r"(?m)^\S+ (?:warning|error) .* kind=(\w+)", "".join(logs_of(lab).values()))
    assert {kind for kind in kinds if advice.entry_of(kind) == "notices"} == set()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    for lab in item.stash.get(LABS, []) if report.failed else []:
        report.sections += [(path, "\n".join(text.splitlines()[-60:])) for path, text in logs_of(lab).items()]
    report.used_proxysql = "proxysql" in PROXIES_USED
    if call.when == "teardown":
        PROXIES_USED.clear()
    return report


def pytest_terminal_summary(terminalreporter):
    if terminalreporter.config.getoption("--collect-only"):
        return
    stats = terminalreporter.stats
    ran = [report for outcome in ("passed", "failed", reruns.FORGIVEN) for report in stats.get(outcome, [])]
    used = {report.nodeid for report in ran if getattr(report, "used_proxysql", False)}
    missed = [report for report in stats.get("skipped", []) if "proxysql" in str(report.longrepr[-1]).lower()]
    terminalreporter.section("ProxySQL")
    if used:  # A lab that a command starts is not counted.
        terminalreporter.line(
            f"A real ProxySQL was used, by at least {len(used)} test(s): {programs.which('proxysql')}"
        )
    elif programs.which("proxysql"):
        terminalreporter.line("A real ProxySQL is on PATH, but none of these tests is known to have used it.")
    else:
        terminalreporter.line(
            f"No real ProxySQL was used: it is not on PATH. {len(missed)} test(s) that need it were skipped, "
            "and any lab ran behind another proxy."
        )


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
