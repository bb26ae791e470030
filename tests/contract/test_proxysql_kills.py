"""No KILL of ProxySQL's own may reach a MariaDB commit that waits for a replica."""

import json
from contextlib import closing

import pytest

from tests.contract import proxies
from tests.support import DATA
from tillerman_agent.drivers import create_driver
from tillerman_agent.handover import Handover
from tillerman_agent.state import AgentState, KeptRoute, state_file
from tillerman_core.settings.agent import AgentSettings
from tillerman_deploy.doctor.host import HostDoctor
from tillerman_proxysql.admin import Admin
from tillerman_proxysql.kills import VARIABLE


@pytest.fixture
async def running(tmp_path):
    """With the variable at ProxySQL's own default."""
    async with proxies.started(proxies.Proxysql, tmp_path) as (program, _, route):
        assert await copies(program) == ["false", "false"]
        with closing(Admin(program.settings)) as admin:
            await admin.set_variable(VARIABLE, "true")
        groups = {"writer_hostgroup": 10, "reader_hostgroup": 20}
        settings = AgentSettings.model_validate(
            {
                "name": "proxy1",
                "state_dir": tmp_path / "state",
                "controller": {"urls": ["http://127.0.0.1:1"], "token": "t" * 32},
                "proxysql": program.settings,
                "clusters": {"main": {"user": "agent", "password": "p", **groups}},
            }
        )
        settings.state_dir.mkdir()
        driver = create_driver(settings)
        yield program, settings, driver, route
        await driver.close()


def over(route, flavor, **changes):
    servers = {name: one.model_copy(update={"flavor": flavor}) for name, one in route.servers.items()}
    return route.model_copy(update={"servers": servers, "mode": "auto"} | changes)


async def copies(program):
    query = f"SELECT variable_value FROM {{}}global_variables WHERE variable_name = '{VARIABLE}'"
    return [(await program.by_hand(query.format(copy)))[0]["variable_value"] for copy in ("runtime_", "disk.")]


async def test_agent_turns_the_kill_off_only_where_it_must_and_hands_it_back(running):
    program, settings, driver, route = running
    # As an agent of format 1 left it.
    (file := settings.state_dir / "handover.json").write_text(
        (DATA / "handover-1.json").read_text().replace('"lab"', '"main"')
    )
    mariadb = over(route, "mariadb")
    for spared in (
        over(route, "mysql"),
        over(route, "mariadb", mode="follow"),
        over(route, "mariadb", topology="galera"),
    ):
        assert await driver.check([spared], may_change=True) == {"main": []}
    [problem] = (await driver.check([mariadb], may_change=False))["main"]
    assert f"SET {VARIABLE} = false" in problem and await copies(program) == ["true", "true"]

    for copy in ("", "disk."):
        await program.by_hand(
            f"UPDATE {copy}global_variables SET variable_value = 'true' WHERE variable_name = '{VARIABLE}'"
        )
        assert await driver.check([mariadb], may_change=True) == {"main": []}
        assert await copies(program) == ["false", "false"]
    assert json.loads(file.read_text())["format_version"] == 2
    assert f"{VARIABLE} is 'true' again." in [line async for line in Handover(settings).hand_back("main")]
    assert await copies(program) == ["true", "true"]


async def test_doctor_names_each_kill_that_a_setting_causes(running, tmp_path):
    program, settings, _, route = running
    await program.by_hand(
        "SET mysql-default_query_timeout = 30000",
        "SET mysql-max_transaction_time = 60000",
        "LOAD MYSQL VARIABLES TO RUNTIME",
        "INSERT INTO mysql_query_rules (rule_id, active, timeout, destination_hostgroup, match_digest,"
        " negate_match_pattern) VALUES (2, 1, 9, NULL, NULL, 0), (3, 1, 9, 20, NULL, 0), (4, 1, 9, 10, '^select ', 0),"
        " (5, 1, 9, 10, '^SELECT', 1), (6, 1, 9, 10, '^SELECT|^UPDATE', 0), (7, 0, 9, 10, NULL, 0)",
        "LOAD MYSQL QUERY RULES TO RUNTIME",
    )

    async def findings(route):
        kept = KeptRoute(route=route, last_writer="db1", confirmed_in_boot="b")
        state_file(settings.state_dir).save(AgentState(routes={"main": kept}))
        found = await HostDoctor(tmp_path / "agent.toml", settings, tmp_path).examine()
        return [one for one in found if one.check.startswith("proxysql_kill")]

    assert await findings(over(route, "mysql")) == []
    assert {one.severity for one in await findings(over(route, "mariadb", mode="follow"))} == {"warning"}
    found = await findings(over(route, "mariadb"))
    assert [(one.check.removeprefix("proxysql_kill_"), one.severity, one.safe) for one in found] == [
        ("on_disconnect", "error", True),
        *[("on_timeout", "error", False)] * 2,
        *[("by_rule", "error", False)] * 3,
    ]
    assert [one.problem.split()[2] for one in found[3:]] == ["2", "5", "6"]
    await program.by_hand(*(line for one in found for step in one.fix for line in step.lines))
    assert await findings(over(route, "mariadb")) == []
