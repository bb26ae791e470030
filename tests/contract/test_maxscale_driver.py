"""What is MaxScale's alone."""

import re

import pytest

from tests.contract import proxies
from tests.contract.maxscale_double import RECORDINGS, MaxscaleDouble
from tests.contract.proxies import USUAL, NoLocks, routing, until_seen
from tillerman_core.errors import ProxyError
from tillerman_core.proxy import Places, Reader
from tillerman_maxscale import setup
from tillerman_maxscale.driver import MaxscaleDriver
from tillerman_mysql.spellings import Spellings


@pytest.fixture(params=["Maxscale", "FakeMaxscale"])
async def running(request, tmp_path):
    async with proxies.started(getattr(proxies, request.param), tmp_path) as parts:
        yield parts


def changing(**parameters):
    return {"data": {"attributes": {"parameters": parameters}}}


# Between two of the recorded calls, db2 was promoted.
PROMOTED_AT = 31


def states(answer):
    """The double has no sessions, so a drain ends at once."""
    return {one["id"]: one["attributes"]["state"].replace("Draining", "Drained") for one in answer["data"]}


def test_double_answers_as_the_real_maxscale_did():
    double, compared = MaxscaleDouble(), 0
    double.set_up({f"db{number}": (f"10.77.0.{number}", 3306) for number in (1, 2, 3)}, ["rw"])
    double.writable = {("10.77.0.1", 3306)}
    # Not modelled: logins, listeners, the global settings, and the last case's dead server.
    for case in RECORDINGS[4:-1]:
        if re.match(r"/v1/(listeners|maxscale|servers/db2$)", case["path"]):
            continue
        if case is RECORDINGS[PROMOTED_AT]:
            double.writable = {("10.77.0.2", 3306)}
        status, answer = double.answer(case["method"], case["path"], case["body"])
        assert status == case["status"], case["path"]
        if case["path"].startswith("/v1/servers?"):
            assert states(answer) == states(case["response"])
        compared += 1
    assert compared >= 29


async def test_lag_limit_follows_the_backstop(running):
    program, driver, route = running
    for backstop, expected in ((7, "7000ms"), (0, "0ms")):
        await driver.apply(route, routing("db1", db2=Reader(backstop=backstop), db3=Reader(draining=True)))
        assert (await program.by_hand("GET", "services/r"))["attributes"]["parameters"][
            "max_replication_lag"
        ] == expected


async def test_one_service_for_reads_and_writes_keeps_every_server_and_drains(running):
    program, _, route = running
    driver = MaxscaleDriver(
        program.settings, {"main": Places("w", {"default": "w"})}, {"main": "mon"}, 5, {"main": NoLocks()}
    )
    await driver.apply(route, routing("db1", db2=Reader(), db3=Reader(draining=True)))
    await until_seen(driver, route, ("db1",), ("db2",))
    servers = await program.by_hand("GET", "servers")
    assert all({"id": "w", "type": "services"} in one["relationships"]["services"]["data"] for one in servers)
    await driver.close()


async def test_its_own_failover_and_unsafe_replay_are_named_with_their_fix(running):
    program, driver, route = running
    await program.by_hand("PATCH", "monitors/mon", changing(auto_failover=True))
    await program.by_hand("PATCH", "services/w", changing(transaction_replay_safe_commit=False))
    failover, replay = (await driver.check([route], False))["main"]
    assert "maxctrl alter monitor mon auto_failover=false" in failover
    assert "maxctrl alter service w transaction_replay_safe_commit=true" in replay


def test_failover_after_a_write_test_is_named():
    def problems(action):
        return setup.of_monitor("mon", {"module": "mariadbmon", "parameters": {"write_test_fail_action": action}})

    assert problems("log") == []
    assert "maxctrl alter monitor mon write_test_fail_action=log" in problems("failover")[0]


@pytest.mark.parametrize("running", ["Maxscale"], indirect=True)
async def test_route_is_applied_while_the_synchronised_configuration_has_no_primary(running):
    program, driver, route = running
    syncing = changing(config_sync_cluster="mon", config_sync_user="root", config_sync_password="unchecked")
    await program.by_hand("PATCH", "maxscale", syncing)
    await driver.apply(route, routing(None, db2=Reader(), db3=Reader()))
    await until_seen(driver, route, (), ("db2", "db3"))
    await program.promote(route.servers["db2"])
    await driver.apply(route, routing("db2", db3=Reader(backstop=3)))
    await until_seen(driver, route, ("db2",), ("db3",))


@pytest.mark.parametrize(
    ("version", "named"), [("24.02.3", True), ("24.02.4", False), ("22.08.9", True), ("25.01.0", False)]
)
def test_release_that_sends_a_write_twice_is_named(version, named):
    service = {"router": "readwritesplit", "parameters": {"transaction_replay": True}}
    assert bool(setup.of_writer_service("w", service, version)) == named


async def test_server_that_the_monitor_takes_for_the_master_against_the_route_gets_no_write(running):
    program, driver, route = running
    await program.promote(route.servers["db3"])
    await until_seen(driver, route, ("db3",), ("db2", "db3"))
    await driver.apply(route, USUAL)
    assert await program.writer_ports() == []
    await driver.apply(route, USUAL)
    await until_seen(driver, route, (), ("db2",))


async def test_mysql_8_4_is_refused(running):
    _, driver, route = running
    newer = route.servers["db3"].model_copy(update={"flavor": "mysql", "series": (8, 4)})
    with pytest.raises(ProxyError, match=r"db3 runs MySQL 8\.4 or later.*use ProxySQL"):
        await driver.apply(route.model_copy(update={"servers": route.servers | {"db3": newer}}), USUAL)


async def test_question_about_sessions_may_overlap_a_change_of_routing(running, monkeypatch):
    _, driver, route = running
    learn = Spellings.learn

    async def change_the_routing_meanwhile(*arguments):
        monkeypatch.undo()
        assert await driver.apply(route, routing("db1", db2=Reader(backstop=3)))
        await driver.apply(route, routing("db1", hold=True))
        await learn(*arguments)

    monkeypatch.setattr(Spellings, "learn", change_the_routing_meanwhile)
    assert await driver.tied_sessions(route) == []
