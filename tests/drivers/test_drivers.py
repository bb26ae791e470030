"""Real drivers and pools, each with its defaults."""

import pytest

from tests.drivers.catalogue import DRIVERS
from tests.drivers.trials import Trials
from tests.support import configure

JDBC_AND_PYTHON = ["connector-j", "mariadb-j", "django", "sqlalchemy"]
OTHERS = [name for name in DRIVERS if name not in JDBC_AND_PYTHON]
MAX_LAG, GRACE = 2, 2


@pytest.fixture(
    params=[
        pytest.param(JDBC_AND_PYTHON, id="jdbc-and-python"),
        pytest.param(OTHERS, id="others", marks=pytest.mark.whole_matrix),
    ]
)
def drivers(request):
    if missing := sorted({program for name in request.param for program in DRIVERS[name].missing}):
        (pytest.fail if request.config.getoption("--require-all") else pytest.skip)(f"not on PATH: {missing}")
    return request.param


@pytest.mark.timeout(900)
@pytest.mark.one_database
def test_drivers_follow_a_switchover_and_a_failover_and_read_nothing_stale(make_lab, database, proxy, drivers):
    lab = make_lab(database, proxy)
    configure(lab, max_lag=MAX_LAG, reader_grace=GRACE)
    with Trials(lab, drivers) as trials:
        for name, outcome in trials.hold_each_replica_back(MAX_LAG + GRACE + 1).items():
            assert MAX_LAG / 2 < outcome.staleness_ms / 1000 <= MAX_LAG + GRACE, name
        moves = trials.switch_over(2)
        if proxy != "haproxy":
            assert {name: one.write_errors for name, one in moves.items() if one.write_errors} == {}
        if proxy == "proxysql":
            assert {name: one.read_errors for name, one in moves.items() if one.read_errors} == {}
        trials.kill_the_primary(1, bring_back=False)
        assert trials.lost_and_doubled() == dict.fromkeys(drivers, (0, 0))
