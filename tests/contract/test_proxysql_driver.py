"""What is ProxySQL's alone."""

from contextlib import closing
from dataclasses import replace

import pytest

from tests.contract import proxies
from tests.contract.proxies import USUAL, routing, until_seen
from tillerman_core.proxy import Places, Reader
from tillerman_proxysql import handover, setup
from tillerman_proxysql.admin import Admin
from tillerman_proxysql.driver import ProxysqlDriver

PAIR = "INSERT INTO mysql_replication_hostgroups (writer_hostgroup, reader_hostgroup) VALUES ({}, {})"
only_real = pytest.mark.parametrize("running", ["Proxysql"], indirect=True)


@pytest.fixture(params=["Proxysql", "FakeProxysql"])
async def running(request, tmp_path):
    async with proxies.started(getattr(proxies, request.param), tmp_path) as parts:
        yield parts


async def values(program, query):
    return [" ".join(row.values()) for row in await program.by_hand(query)]


async def test_rows_hold_and_limits_are_loaded_and_saved(running):
    program, driver, route = running
    held = routing("db1", hold=True, db2=Reader(7, backstop=9))
    await driver.apply(route, held)
    # A hold is saved only if it lasts until the next comparison.
    assert await driver.apply(route, held) == []
    for table in ("runtime_mysql_servers", "disk.mysql_servers"):
        query = f"SELECT hostgroup_id, status, weight, max_replication_lag FROM {table} WHERE status != 'OFFLINE_HARD'"
        assert sorted(await values(program, query)) == ["10 OFFLINE_SOFT 1 0", "20 ONLINE 7 9"]


async def test_nothing_is_loaded_while_nothing_differs(running):
    program, driver, route = running
    loads = "SELECT version FROM runtime_checksums_values WHERE name = 'mysql_servers'"
    before = await program.by_hand(loads)
    await driver.apply(route, USUAL)
    assert await program.by_hand(loads) == before


async def test_server_keeps_its_columns_and_spelling_through_a_move_and_an_absence(running):
    program, driver, route = running
    port = route.servers["db2"].port
    own = "hostname = 'LocalHost', use_ssl = 1, max_connections = 77, comment = 'it''s a\\b'"
    await program.edit(f"UPDATE mysql_servers SET {own} WHERE port = {port}")
    assert await driver.apply(route, USUAL) == []
    query = "SELECT hostgroup_id, hostname, use_ssl, max_connections, comment FROM runtime_mysql_servers"
    query += f" WHERE port = {port} AND status = 'ONLINE'"
    await driver.apply(route, routing("db2", db3=Reader()))
    assert await values(program, query) == ["10 LocalHost 1 77 "]
    await driver.apply(route, routing("db3"))
    assert await values(program, query) == []
    await driver.apply(route, routing("db3", db2=Reader(draining=True)))
    await driver.apply(route, routing("db3", db2=Reader()))
    assert await values(program, query) == ["20 LocalHost 1 77 it's a\\b"]


async def test_former_writer_finds_its_own_columns_again(running):
    program, driver, route = running
    await program.edit("UPDATE mysql_servers SET max_connections = 2000, use_ssl = 1 WHERE hostgroup_id = 10")
    await driver.apply(route, routing("db2", db1=Reader()))
    await program.edit("UPDATE mysql_servers SET max_connections = 100 WHERE hostgroup_id = 20")
    await driver.apply(route, USUAL)
    query = "SELECT max_connections, use_ssl FROM runtime_mysql_servers WHERE hostgroup_id = 10 AND status = 'ONLINE'"
    assert await values(program, query) == ["2000 1"]


async def test_next_agent_saves_what_the_last_had_only_loaded(running):
    program, _, route = running
    await program.by_hand("DELETE FROM disk.mysql_servers")
    successor = ProxysqlDriver(program.settings, {"main": Places(10, {"default": 20})}, 5)
    await successor.apply(route, USUAL)
    await successor.close()
    assert await values(program, "SELECT COUNT(*) FROM disk.mysql_servers") == ["3"]


async def test_hold_that_is_saved_late_takes_no_unloaded_edit_to_the_disk(running):
    program, driver, route = running
    await program.by_hand("UPDATE mysql_servers SET max_connections = 5 WHERE hostgroup_id = 10")
    held = replace(USUAL, hold=True)
    for _ in range(2):
        await driver.apply(route, held)
    query = "SELECT status, max_connections FROM {}.mysql_servers WHERE hostgroup_id = 10"
    assert await values(program, query.format("disk")) == ["OFFLINE_SOFT 1000"]
    assert await values(program, query.format("main")) == ["OFFLINE_SOFT 5"]


async def test_other_hostgroups_are_left_and_unloaded_edits_are_neither_published_nor_lost(running):
    program, driver, route = running
    port = route.servers["db3"].port
    await program.edit(
        "INSERT INTO mysql_servers (hostgroup_id, hostname, port)"
        f" VALUES (30, '127.0.0.1', {port}), (31, '127.0.0.1', {port})"
    )
    await program.by_hand(
        "UPDATE mysql_servers SET hostgroup_id = 32, comment = 'it''s half done' WHERE hostgroup_id = 30",
        "UPDATE mysql_servers SET weight = 9 WHERE hostgroup_id = 31",
        f"UPDATE mysql_servers SET max_connections = 5 WHERE hostgroup_id = 20 AND port = {port}",
        PAIR.format(40, 41),
    )
    await driver.apply(route, routing("db2", db3=Reader()))
    await until_seen(driver, route, ("db2",), ("db3",))
    query = f"SELECT hostgroup_id, weight, max_connections FROM {{}} WHERE port = {port} ORDER BY 1"
    assert await values(program, query.format("runtime_mysql_servers")) == ["20 1 1000", "30 1 1000", "31 1 1000"]
    assert await values(program, query.format("main.mysql_servers")) == ["20 1 5", "31 9 1000", "32 1 1000"]
    assert await values(program, query.format("disk.mysql_servers")) == ["20 1 1000"]
    pairs = "SELECT writer_hostgroup FROM {}mysql_replication_hostgroups"
    assert [await values(program, pairs.format(copy)) for copy in ("", "runtime_")] == [["40"], []]


async def test_handover_from_the_monitor_is_undone_with_todays_writer(running):
    program, driver, route = running
    await program.edit(PAIR.format(10, 20))
    [problem] = (await driver.check([route], False))["main"]
    assert "tillerman agent take-over" in problem
    with closing(Admin(program.settings)) as admin:
        found = await handover.find(admin, [10, 20])
        await handover.take_over(admin, [10, 20])
        assert await driver.check([route], False) == {"main": []}
        draining = Reader(draining=True, backstop=99)
        await driver.apply(route, routing("db2", db1=Reader(4), db2=draining, db3=draining))
        await handover.hand_back(admin, [10, 20], found)
    await until_seen(driver, route, ("db2",), ("db1", "db3"))
    for copy in ("runtime_", "disk."):
        assert await values(program, f"SELECT reader_hostgroup FROM {copy}mysql_replication_hostgroups") == ["20"]
        readers = f"SELECT DISTINCT max_replication_lag, comment FROM {copy}mysql_servers"
        readers += " WHERE hostgroup_id = 20 AND status = 'ONLINE'"
        assert await values(program, readers) == ["3 "]


@only_real
async def test_settings_that_double_writes_or_block_a_drain_are_named_with_their_fix(running):
    program, driver, route = running
    await program.by_hand(
        "SET mysql-query_retries_on_failure = 1",
        "SET mysql-auto_increment_delay_multiplex = 5",
        "SET mysql-monitor_replication_lag_interval = 7500",
        "LOAD MYSQL VARIABLES TO RUNTIME",
        "INSERT INTO mysql_query_rules (rule_id, active, retries, mirror_hostgroup)"
        " VALUES (8, 1, 3, NULL), (9, 1, NULL, 10)",
        "LOAD MYSQL QUERY RULES TO RUNTIME",
        "UPDATE mysql_users SET fast_forward = 1",
        "LOAD MYSQL USERS TO RUNTIME",
    )
    fixes = [
        "SET mysql-query_retries_on_failure = 0",
        "delay_multiplex = 0",
        "SET retries = NULL",
        "SET mirror_hostgroup = NULL",
        "fast_forward",
    ]
    problems = (await driver.check([route], False))["main"]
    assert all(fix in problem for fix, problem in zip(fixes, problems, strict=True))
    assert (await driver.read(route)).lag_interval == 7.5


@only_real
async def test_hostgroup_that_overrides_a_needed_variable_is_named_with_its_fix(running):
    program, _, _ = running
    columns = "hostgroup_id, multiplex, hostgroup_settings"
    await program.edit(
        f"""INSERT INTO mysql_hostgroup_attributes ({columns}) VALUES (10, 0, '{{"handle_warnings": 1}}')"""
    )
    with closing(Admin(program.settings)) as admin:
        multiplex, warnings = await setup.of_a_cluster(admin, [10, 20])
        await program.by_hand(*multiplex.fix, *warnings.fix)
        assert await setup.of_a_cluster(admin, [10, 20]) == []


@only_real
async def test_variable_is_set_without_publishing_another(running):
    program, _, _ = running
    await program.by_hand("SET mysql-max_connections = 7")
    with closing(Admin(program.settings)) as admin:
        await admin.set_variable("mysql-monitor_replication_lag_use_percona_heartbeat", "a.b")
    query = "SELECT variable_value FROM {}global_variables WHERE variable_name LIKE '%heartbeat'"
    query += " OR variable_name = 'mysql-max_connections' ORDER BY variable_name"
    found = [await values(program, query.format(copy)) for copy in ("main.", "runtime_", "disk.")]
    assert found == [["7", "a.b"], ["10000", "a.b"], ["10000", "a.b"]]


@only_real
async def test_dead_servers_are_no_fault_of_the_set_up_and_prove_no_heartbeat(running):
    program, driver, route = running
    variable = "mysql-monitor_replication_lag_use_percona_heartbeat"
    await program.by_hand(f"SET {variable} = ''", "LOAD MYSQL VARIABLES TO RUNTIME")
    assert await driver.check([route], may_change=True) == {"main": []}
    query = f"SELECT variable_value FROM runtime_global_variables WHERE variable_name = '{variable}'"
    assert await values(program, query) == [""]
