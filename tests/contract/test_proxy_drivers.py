"""One suite for every driver: on the real program where it is installed, and always on the doubles."""

import pytest

from tests.contract import proxies
from tests.contract.proxies import READERS, USUAL, eventually, routing, until_seen
from tillerman_agent.reconciler import Reconciler
from tillerman_core.errors import ProxyError
from tillerman_core.proxy import Places, Reader
from tillerman_core.settings.agent import HaproxySettings
from tillerman_haproxy.driver import HaproxyDriver


@pytest.fixture(params=["Haproxy", "Proxysql", "FakeProxysql", "Maxscale", "FakeMaxscale"])
async def running(request, tmp_path):
    async with proxies.started(getattr(proxies, request.param), tmp_path) as parts:
        yield parts


async def test_routing_is_applied_once(running):
    _, driver, route = running
    assert await driver.apply(route, USUAL) == []
    assert await driver.check([route], may_change=False) == {"main": []}


async def test_writer_is_removed_and_replaced(running):
    program, driver, route = running
    await driver.apply(route, routing(None, **READERS))
    await until_seen(driver, route, (), ("db2", "db3"))
    await program.promote(route.servers["db2"])
    await driver.apply(route, routing("db2", db3=Reader()))
    await until_seen(driver, route, ("db2",), ("db3",))
    assert await program.writer_ports() == [route.servers["db2"].port]


async def test_hold_takes_the_writer_away_and_its_end_brings_it_back(running):
    program, driver, route = running
    await driver.apply(route, routing("db1", hold=True, **READERS))
    assert await program.writer_ports() == []
    await driver.apply(route, USUAL)
    await eventually(program.writer_ports, [route.servers["db1"].port])


async def test_drained_reader_returns_but_one_that_a_person_parked_stays(running):
    program, driver, route = running
    await program.park("db2")
    await driver.apply(route, routing("db1", **READERS | {"db3": Reader(draining=True)}))
    await until_seen(driver, route, ("db1",), ())
    # As while the parked server is restarted.
    await driver.apply(route.model_copy(update={"readers": {"db3": 1}}), routing("db1", db3=Reader()))
    await driver.apply(route, USUAL)
    await until_seen(driver, route, ("db1",), ("db3",))
    assert (await driver.read(route)).parked == {"default": {"db2"}}


async def test_groups_have_their_own_readers(running):
    _, driver, route = running
    route = route.model_copy(update={"groups": route.groups | {"reports": route.groups["default"]}})
    wanted = routing("db1", reports={"db3": Reader(weight=1024)}, db2=Reader(), db3=Reader(draining=True))
    await driver.apply(route, wanted)
    await until_seen(driver, route, ("db1",), ("db2",))
    await until_seen(driver, route, ("db1",), ("db3",), "reports")
    assert await driver.apply(route, wanted) == []


async def test_second_writer_is_taken_out(running):
    program, driver, route = running
    await program.add_writer("db2")
    assert await driver.apply(route, USUAL)
    await eventually(program.writer_ports, [route.servers["db1"].port])


@pytest.mark.parametrize("edited", [True, False])
@pytest.mark.parametrize("new_route", [True, False])
async def test_edit_is_told_from_a_change_of_readers_at_the_same_moment(running, edited, new_route):
    program, driver, route = running
    reconciler = Reconciler()
    await reconciler.apply(driver, route, USUAL, due=True, may_change=True)
    if edited:
        await program.add_writer("db2")
    if new_route:
        route = route.model_copy(update={"readers": {"db3": 1}, "revision": route.revision + 1})
    await reconciler.apply(driver, route, routing("db1", db3=Reader()), due=False, may_change=True)
    assert list(reconciler.problems()) == ["edit_reverted"] * edited
    await until_seen(driver, route, ("db1",), ("db3",))


async def test_death_of_the_proxy_wakes_the_probe(running):
    program, driver, route = running
    await driver.probe()
    program.stop()
    await driver.idle()
    with pytest.raises(ProxyError):
        await driver.probe()
    with pytest.raises(ProxyError):
        await driver.read(route)


async def test_server_that_joins_or_moves_is_routed_to_where_it_is(running):
    program, driver, route = running
    for place in (program.new_server(4), program.new_server(4)):
        route = route.model_copy(update={"servers": route.servers | {"db4": place}})
        await program.promote(place)
        await driver.apply(route, routing("db4", **READERS))
        await until_seen(driver, route, ("db4",), ("db2", "db3"))
        assert await program.writer_ports() == [place.port]
        assert await driver.apply(route, routing("db4", **READERS)) == []


@pytest.mark.parametrize("running", ["Haproxy"], indirect=True)
async def test_missing_reader_backend_does_not_keep_the_writer_from_moving(running):
    program, _, route = running
    driver = HaproxyDriver(HaproxySettings(admin=str(program.admin)), {"main": Places("w", {"default": "gone"})}, 5)
    with pytest.raises(ProxyError, match="no backend gone"):
        await driver.apply(route, routing("db2", db3=Reader()))
    await driver.close()
    assert await program.writer_ports() == [route.servers["db2"].port]


async def test_end_of_a_switchover_leaves_nothing_that_would_pass_for_an_edit(running):
    program, driver, route = running
    await driver.apply(route, routing("db1", hold=True, **READERS))
    await program.promote(route.servers["db2"])
    route = route.model_copy(update={"epoch": 2, "writer": "db2", "readers": {"db1": 1, "db3": 1}})
    wanted = routing("db2", db1=Reader(), db3=Reader())
    await driver.apply(route, wanted)
    assert await driver.apply(route, wanted) == []
