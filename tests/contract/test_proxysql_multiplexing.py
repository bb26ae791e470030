"""Which sessions a real ProxySQL ties to a server, and how the rules for that come and go."""

from contextlib import closing

import pymysql
import pytest

from tests.contract import proxies
from tests.support import free_port
from tillerman_core.errors import TillermanError
from tillerman_core.route import RouteServer
from tillerman_lab.processes import wait_for
from tillerman_proxysql import multiplexing
from tillerman_proxysql.admin import Admin

LOAD = "LOAD MYSQL QUERY RULES TO RUNTIME"
STATELESS = [
    # In the shapes that Connector/J, Django and SQLAlchemy send.
    "/* a driver */SELECT  @@session.auto_increment_increment AS step, @@character_set_client AS charset",
    "\n  SELECT VERSION(),\n  @@sql_mode,\n  CONVERT_TZ('2001-01-01 01:00:00', 'UTC', 'UTC') IS NOT NULL\n  ",
    "select @@lower_case_table_names;",
    "SELECT @@sql_mode, 'someone@example.com'",
    "set sql_mode=CONCAT(@@sql_mode,',STRICT_TRANS_TABLES'),session_track_system_variables ="
    " CONCAT(@@global.session_track_system_variables,',tx_isolation'),NAMES utf8mb4",
]
STATEFUL = [
    "SELECT @@sql_mode, @mine := 1",
    "SELECT @@sql_mode INTO @mine",
    "SET @mine = @@sql_mode",
    "SET @@session.div_precision_increment = 9",
    "SELECT @@sql_mode, GET_LOCK('one', 0)",
    "SELECT GET_LOCK ('another', 0)",
    "SELECT @@session.last_gtid",
    "CREATE TEMPORARY TABLE test.mine AS SELECT @@sql_mode AS mode",
    "CREATE OR REPLACE TEMPORARY TABLE test.mine (id INT)",
]


class ProxysqlOverMariadb(proxies.Proxysql):
    def new_server(self, number):
        if number != 1:
            return super().new_server(number)
        port, data = free_port(), self.folder / "db1"
        (data / "test").mkdir(parents=True)
        options = f"--datadir={data} --socket=s --port={port} --bind-address=127.0.0.1 --user=root --skip-grant-tables"
        light = "--skip-innodb --default-storage-engine=MyISAM"
        self.spawn(proxies.installed("mariadbd"), "--no-defaults", *options.split(), *light.split())
        wait_for("the server", lambda: client(port).close() or True)
        return RouteServer(host="127.0.0.1", port=port)


def client(port):
    try:
        return pymysql.connect(host="127.0.0.1", port=port, user="probe", password="probe", autocommit=True)
    except pymysql.MySQLError as error:
        raise TillermanError(str(error)) from None


async def tied_by(program, statements):
    """Each runs in a session of its own. One that is not tied lets go of its server before the next answer."""
    tied = []
    for statement in statements:
        with client(program.ports["write_port"]) as session:
            session.query(statement)
            session.ping(reconnect=False)
            own = f"SELECT 1 FROM stats_mysql_processlist WHERE SessionID = {session.thread_id()} AND srv_host != ''"
            tied += [statement] * len(await program.by_hand(own))
    return tied


@pytest.mark.parametrize("engine", [1, 2], ids=["pcre", "re2"])
async def test_only_a_session_with_state_is_tied_to_its_server(tmp_path, engine):
    async with proxies.started(ProxysqlOverMariadb, tmp_path) as (program, *_):
        await program.by_hand(f"SET mysql-query_processor_regex = {engine}", "LOAD MYSQL VARIABLES TO RUNTIME", LOAD)
        assert await tied_by(program, STATELESS + STATEFUL) == STATEFUL
        with closing(Admin(program.settings)) as admin:
            assert await multiplexing.remove(admin)
        overlooked = [one for one in STATEFUL if "GET_LOCK (" in one or "OR REPLACE" in one]
        assert await tied_by(program, STATELESS + overlooked) == STATELESS


async def test_rules_go_before_the_users_own_and_publish_no_unloaded_edit(tmp_path):
    async with proxies.started(proxies.Proxysql, tmp_path) as (program, driver, route):

        async def tables():
            names = ("main.", "runtime_", "disk.")
            kinds = ("mysql_query_rules", "mysql_query_rules_fast_routing")
            return [await program.by_hand(f"SELECT * FROM {name}{kind} ORDER BY 1") for name in names for kind in kinds]

        await program.by_hand(
            "DELETE FROM mysql_query_rules WHERE rule_id < 1",
            "INSERT INTO mysql_query_rules (rule_id, active, destination_hostgroup, apply, comment)"
            " VALUES (0, 1, 20, 1, 'it''s mine'), (5, 1, 10, 1, NULL), (6, 0, 10, 1, NULL)",
            "INSERT INTO mysql_query_rules_fast_routing VALUES ('loaded', 'shop', 0, 20, '')",
            LOAD,
            "SAVE MYSQL QUERY RULES TO DISK",
            "UPDATE mysql_query_rules SET active = 1 - active WHERE rule_id > 1",
            "UPDATE mysql_query_rules_fast_routing SET username = 'unloaded'",
        )
        before = await tables()
        [problem] = (await driver.check([route], may_change=True))["main"]
        assert "tillerman agent take-over" in problem
        with closing(Admin(program.settings)) as admin:
            assert [await multiplexing.install(admin) for _ in range(2)] == [True, False]
            after = await tables()
            assert await driver.check([route], may_change=True) == {"main": []}
            assert [[row for row in table if int(row.get("rule_id", 0)) >= 0] for table in after] == before
            assert [await multiplexing.remove(admin) for _ in range(2)] == [True, False]
        assert await tables() == before
