"""A test that only ran out of time is run once more, alone. One that saw a lost or doubled write never is.

The first failure is reported as usual, and is taken back only when the second run has passed.
"""

import contextlib
import subprocess
import sys
from collections import defaultdict

import pytest

from tillerman_core.errors import TillermanError
from tillerman_lab import ledger
from tillerman_lab.client import CheckingClient
from tillerman_lab.processes import GaveUp

FORGIVEN = "passed when run again"
CLIENTS, FAILED, SAW_BAD_WRITE = (pytest.StashKey() for _ in range(3))


def pytest_addoption(parser):
    parser.addoption("--second-run-of", metavar="NODEID", help="internal: run only this test, and not again")


def pytest_configure(config):
    if nodeid := config.getoption("--second-run-of"):
        config.pluginmanager.register(SecondRun(nodeid))
    elif not hasattr(config, "workerinput"):
        config.pluginmanager.register(FirstRun(config))


def has_failed(item):
    """For a fixture that is ending."""
    return item.stash.get(FAILED, False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Sees each account of writes, whether or not the test gets to assert on it."""
    account, enter = ledger.account, CheckingClient.__enter__
    clients = item.stash[CLIENTS] = []

    def watched_account(*arguments, **named):
        found = account(*arguments, **named)
        if not found.balances:
            item.stash[SAW_BAD_WRITE] = True
        return found

    def watched_enter(client):
        clients.append(client)
        return enter(client)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledger, "account", watched_account)
        patch.setattr(CheckingClient, "__enter__", watched_enter)
        try:
            return (yield)
        finally:
            clients.clear()


def ran_out_of_time(error):
    chain = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    # A wait in a `finally` may give up while a failed assertion is on its way out.
    if any(isinstance(one, AssertionError | pytest.fail.Exception) and not is_deadline(one) for one in chain):
        return False
    # The lab raises an error anew to add what it knows.
    outermost = next((one for one in chain if type(one) is not TillermanError), None)
    return is_deadline(outermost)


def is_deadline(error):
    return isinstance(error, GaveUp) or (isinstance(error, pytest.fail.Exception) and "pytest-timeout" in str(error))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        item.stash[FAILED] = True
        report.ran_out_of_time = call.excinfo is not None and ran_out_of_time(call.excinfo.value)
        # Time ran out before the test could look. Its lab is still there, unless this is the teardown.
        for client in item.stash[CLIENTS] if report.ran_out_of_time and call.when != "teardown" else []:
            with contextlib.suppress(Exception):
                client.account()
    report.saw_bad_write = item.stash.get(SAW_BAD_WRITE, False)
    return report


class FirstRun:
    def __init__(self, config):
        self.config = config
        self.failures = defaultdict(list)
        self.saw_bad_write = set()
        self.verdicts = {}

    def pytest_runtest_logreport(self, report):
        # The report of a worker that crashed has neither of this plugin's fields.
        if getattr(report, "saw_bad_write", False):
            self.saw_bad_write.add(report.nodeid)
        if report.failed:
            self.failures[report.nodeid].append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session):
        result = yield
        is_hopeless = False
        for nodeid, reports in self.failures.items():
            late = [getattr(report, "ran_out_of_time", False) for report in reports]
            if not any(late):
                continue
            if nodeid in self.saw_bad_write:
                self.verdicts[nodeid] = "not run again, since it saw a lost or doubled write"
            elif not all(late):
                self.verdicts[nodeid] = "not run again, since it also failed in another way"
            elif is_hopeless:
                self.verdicts[nodeid] = "not run again, since another test has failed twice"
            elif (second := self.run_alone(nodeid)).returncode == 0:
                self.verdicts[nodeid] = "passed when it was run again, alone"
                self.forgive(session, reports)
            else:
                self.verdicts[nodeid] = "failed again when it was run alone"
                reports[0].sections.append(("the second run", second.stdout + second.stderr))
                is_hopeless = True
        return result

    @property
    def terminal(self):
        return self.config.pluginmanager.get_plugin("terminalreporter")

    def run_alone(self, nodeid):
        self.terminal.write_line(f"\nRunning {nodeid} again, since it ran out of time.")
        given = self.config.invocation_params
        alone = ["-n", "0"] if self.config.pluginmanager.has_plugin("xdist") else []
        command = [sys.executable, "-m", "pytest", *given.args, *alone, f"--second-run-of={nodeid}"]
        return subprocess.run(command, cwd=given.dir, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    def forgive(self, session, reports):
        session.testsfailed -= len(reports)
        stats = self.terminal.stats
        for outcome in {"failed", "error"} & stats.keys():
            stats[outcome] = [one for one in stats[outcome] if not any(one is report for report in reports)]
            if not stats[outcome]:
                del stats[outcome]
        stats.setdefault(FORGIVEN, []).append(reports[0])
        # The closing line counts only the outcomes that it has been told of.
        self.terminal._set_main_color()

    def pytest_terminal_summary(self):
        if self.verdicts:
            self.terminal.section("Tests that ran out of time")
        for nodeid, verdict in self.verdicts.items():
            self.terminal.line(f"{nodeid}: {verdict}")
            crash = getattr(self.failures[nodeid][0].longrepr, "reprcrash", None)
            self.terminal.line(f"    {crash.message.splitlines()[0][:1000]}" if crash else "")


class SecondRun:
    def __init__(self, nodeid):
        self.nodeid, self.has_passed = nodeid, False

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.nodeid == self.nodeid]

    def pytest_runtest_logreport(self, report):
        self.has_passed |= report.when == "call" and report.passed

    def pytest_sessionfinish(self, session):
        # A skip is no pass.
        if not self.has_passed:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
