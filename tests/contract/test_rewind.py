"""Rewinding, asked of one real server with no controller running."""

import asyncio
import contextlib
import dataclasses
import json
import os
import random
import tempfile
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from tests.conftest import DATABASES
from tests.contract.lone_server import HEARTBEAT, LoneServer
from tests.contract.random_rows import RandomTables
from tests.contract.rewinding import FormerPrimary
from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerError
from tillerman_core.rewind import CannotRewind, RewindPlan, RowComparison
from tillerman_lab import programs
from tillerman_mysql.connection import Connection
from tillerman_mysql.rewind import compare, digests, limits
from tillerman_mysql.server import Server

ORDERS = (
    "CREATE TABLE orders (id INT PRIMARY KEY, code VARCHAR(20) UNIQUE, amount INT)",
    "INSERT INTO orders VALUES (1, 'one', 10), (2, 'two', 20), (3, 'three', 30)",
)
THREE_CHANGES = (
    "UPDATE orders SET amount = amount + 1 WHERE id = 1",
    "DELETE FROM orders WHERE id = 2",
    "INSERT INTO orders VALUES (4, 'four', 40)",
)
AS_STATEMENTS = "SET SESSION binlog_format = STATEMENT"
CASCADES = (
    "CREATE TABLE `pa-rent` (id INT PRIMARY KEY, code INT UNIQUE, note INT)",
    "INSERT INTO `pa-rent` VALUES (1, 1, 1), (2, 2, 2)",
    "CREATE TABLE child (id INT PRIMARY KEY, code INT,"
    " CONSTRAINT follows FOREIGN KEY (code) REFERENCES `pa-rent` (code) ON DELETE CASCADE ON UPDATE SET NULL)",
    "INSERT INTO child VALUES (1, 1)",
)


@pytest.fixture(scope="module", params=["mariadb", "mysql"])
def lone(request):
    homes = [home for flavor, home in request.config.stash[DATABASES].values() if flavor == request.param]
    if not homes:
        pytest.skip(programs.HOW_TO_ADD_MYSQL)
    with tempfile.TemporaryDirectory(prefix="tillerman-") as folder:
        server = LoneServer(request.param, homes[0], Path(folder))
        try:
            server.install()
            yield server
        finally:
            server.kill()


@pytest.fixture
async def former(lone):
    former = FormerPrimary(lone)
    lone.new_session()
    former.allow_root_to_write()
    # Without the flush, MariaDB's reset waits up to a second for InnoDB.
    lone.sql("STOP REPLICA", "RESET REPLICA ALL", "FLUSH LOCAL ENGINE LOGS")
    lone.sql("RESET BINARY LOGS AND GTIDS" if lone.is_mysql else "RESET MASTER")
    if not lone.is_mysql:
        lone.sql("SET GLOBAL gtid_slave_pos = ''")
    lone.sql(*(f"DROP DATABASE IF EXISTS {schema}" for schema in ("app", "on_primary", "tillerman")))
    lone.sql("CREATE DATABASE app CHARACTER SET utf8mb4", "USE app", *ORDERS)
    former.mark()
    yield former
    former.server.close()


@contextlib.contextmanager
def global_setting(former, name, value):
    former.sql(f"SET @was = @@global.{name}", f"SET GLOBAL {name} = {value}")
    try:
        yield
    finally:
        former.sql(f"SET GLOBAL {name} = @was")


def compression(former, on):
    name = "binlog_transaction_compression" if former.is_mysql else "log_bin_compress"
    if former.is_mysql:
        former.sql(f"SET SESSION {name} = {on:d}")
    return global_setting(former, name, int(on))


async def refusal(former, step):
    """Why the step is refused. It has to leave the data and the GTID state as they were."""
    before = former.data(), former.lone.executed()
    with pytest.raises(CannotRewind) as caught:
        await step
    assert (former.data(), former.lone.executed()) == before
    return caught.value


def only_on(former, flavor):
    if flavor and former.lone.flavor != flavor:
        pytest.skip(f"only {flavor} has this")


@pytest.mark.parametrize("compressed", [False, True], ids=["plain", "compressed"])
async def test_random_transactions_over_every_type_are_undone_byte_for_byte(former, request, compressed):
    tables = RandomTables(former.is_mysql)
    former.sql("SET sql_mode = '', time_zone = '+05:30'", *tables.create())
    for seed in range(20 if request.config.getoption("--whole-matrix") else 2):
        rng = random.Random(f"{seed} {compressed}")
        former.allow_root_to_write()
        former.sql(*tables.fill(rng))
        former.mark()
        with compression(former, compressed):
            for _ in range(50):
                former.sql(*tables.transaction(rng))
                if rng.random() < 0.03:
                    former.sql("FLUSH BINARY LOGS")
        files = [name for name, *_ in former.sql("SHOW BINARY LOGS")]
        kinds = {event[2].lower() for name in files for event in former.sql(f"SHOW BINLOG EVENTS IN '{name}'")}
        assert any("compressed" in kind or "payload" in kind for kind in kinds) == compressed
        assert former.data() != former.data_at_mark

        plan = await former.rewind()
        assert {"app.wide", "app.audit"} <= set(plan.tables), seed
        former.assert_rewound()
        assert former.sql("CHECK TABLE wide, audit, keyed0") == [
            (f"app.{table}", "check", "status", "OK") for table in ("wide", "audit", "keyed0")
        ]


async def test_plan_changes_nothing_and_can_be_stored(former):
    former.sql(*THREE_CHANGES)
    before = former.data(), former.lone.executed(), former.sql("SHOW DATABASES")
    plan = await former.plan()
    assert (former.data(), former.lone.executed(), former.sql("SHOW DATABASES")) == before
    assert (plan.transactions, plan.row_changes, plan.tables, plan.skips_housekeeping) == (3, 3, ("app.orders",), False)
    assert GtidSet.parse(plan.executed_after) == former.known
    assert TypeAdapter(RewindPlan).validate_json(json.dumps(dataclasses.asdict(plan))) == plan == await former.plan()


async def test_temporary_table_of_a_session_that_has_ended_is_no_obstacle(former):
    only_on(former, "mariadb")
    # A read-only server logs no temporary table.
    former.sql("SET GLOBAL read_only = 0", "SET binlog_format = MIXED")
    former.sql("CREATE TEMPORARY TABLE t (id INT)", "DROP TEMPORARY TABLE t")
    former.sql("SET binlog_format = ROW", *THREE_CHANGES, "SET GLOBAL read_only = 1")
    assert (await former.rewind()).transactions == 5
    former.assert_rewound()


async def test_reading_begins_at_the_first_transaction_to_undo(former):
    if former.is_mysql:
        former.sql("SET gtid_next = 'AUTOMATIC:tagged'", "DELETE FROM orders WHERE id = 3", "SET gtid_next = AUTOMATIC")
    else:
        former.sql("SET gtid_domain_id = 7", "DELETE FROM orders WHERE id = 3", "SET gtid_domain_id = 0")
    former.sql("FLUSH BINARY LOGS", "INSERT INTO orders VALUES (9, 'nine', 90)")
    former.mark()
    file, position, *_ = former.sql("SHOW BINARY LOG STATUS" if former.is_mysql else "SHOW MASTER STATUS")[0]
    former.sql(*THREE_CHANGES)
    plan = await former.rewind()
    former.assert_rewound()
    assert plan.binlog_file == file
    # MariaDB may write a checkpoint event in between.
    assert position <= plan.binlog_position < position + 60


def case(obstacle, words, writes, before=(), only=None):
    return pytest.param(obstacle, words, before, writes, only, id=f"{obstacle}: {words}")


@pytest.mark.parametrize(
    ("obstacle", "words", "before", "writes", "only"),
    [
        case("ddl", "(ALTER)", ["ALTER TABLE orders ADD INDEX (amount)"]),
        case("ddl", "(TRUNCATE)", ["/* a comment */ TRUNCATE orders"]),
        case("ddl", "(CREATE)", ["CREATE TABLE copy (PRIMARY KEY (id)) SELECT id FROM orders"]),
        case("xa", "XA", ["XA START 'x'", THREE_CHANGES[0], "XA END 'x'", "XA PREPARE 'x'", "XA COMMIT 'x'"]),
        case(
            "partial_rollback",
            "ROLLBACK",
            [
                "BEGIN",
                THREE_CHANGES[0],
                "SAVEPOINT s",
                THREE_CHANGES[1],
                "INSERT t VALUES (1)",
                "ROLLBACK TO s",
                "COMMIT",
            ],
            ["CREATE TEMPORARY TABLE t (id INT) ENGINE=MyISAM"],
            only="mariadb",
        ),
        case("statement_format", "(UPDATE)", [AS_STATEMENTS, THREE_CHANGES[0]]),
        case("statement_format", "as a statement", [AS_STATEMENTS, f"UPDATE {HEARTBEAT}, orders SET amount = 0"]),
        case("row_image", "app.orders", ["SET binlog_row_image = MINIMAL", THREE_CHANGES[0]]),
        case("no_primary_key", "app.t", ["INSERT INTO t VALUES (1)"], ["CREATE TABLE t (id INT)"]),
        case("not_innodb", "MyISAM", ["INSERT INTO t VALUES (1)"], ["CREATE TABLE t (id INT KEY) ENGINE=MyISAM"]),
        case("cascade", "app.follows", ["DELETE FROM `pa-rent` WHERE id = 1"], CASCADES),
        case("cascade", "app.pa-rent", ["UPDATE `pa-rent` SET code = 5 WHERE id = 1"], CASCADES),
        case("sequence", "app.s", ["DO NEXTVAL(s)"], ["CREATE SEQUENCE s"], only="mariadb"),
        case(
            "system_versioned",
            "app.orders",
            THREE_CHANGES,
            ["ALTER TABLE orders ADD SYSTEM VERSIONING"],
            only="mariadb",
        ),
        case(
            "partial_json",
            "app.t",
            ["SET binlog_row_value_options = PARTIAL_JSON", "UPDATE t SET j = JSON_SET(j, '$[0]', 2)"],
            ["CREATE TABLE t (id INT KEY, j JSON)", "INSERT INTO t VALUES (1, JSON_ARRAY(1, REPEAT('x', 99)))"],
            only="mysql",
        ),
        case(
            "column_type",
            "app.t",
            ["INSERT INTO t VALUES (1, NOW())"],
            [
                "SET GLOBAL mysql56_temporal_format = 0",
                "CREATE TABLE t (id INT KEY, at DATETIME(3))",
                "SET GLOBAL mysql56_temporal_format = 1",
            ],
            only="mariadb",
        ),
        case("table_altered", "4 columns", [*THREE_CHANGES, "SET sql_log_bin = 0", "ALTER TABLE orders ADD x INT"]),
        case(
            "table_altered", "amount", [*THREE_CHANGES, "SET sql_log_bin = 0", "ALTER TABLE orders MODIFY amount TEXT"]
        ),
        case("table_altered", "no such table", [*THREE_CHANGES, "SET sql_log_bin = 0", "DROP TABLE orders"]),
        case(
            "row_changed",
            "app.orders",
            [THREE_CHANGES[0], "SET sql_log_bin = 0", THREE_CHANGES[0], "SET sql_log_bin = 1", THREE_CHANGES[0]],
        ),
        case(
            "too_large",
            "max_allowed_packet",
            ["UPDATE t SET id = 2"],
            ["CREATE TABLE t (id INT KEY, b LONGBLOB)", "INSERT INTO t VALUES (1, REPEAT('x', 6 << 20))"],
        ),
    ],
)
async def test_what_cannot_be_undone_is_refused_with_its_reason(former, obstacle, words, before, writes, only):
    only_on(former, only)
    former.sql(f"REPLACE INTO {HEARTBEAT} VALUES ('then', 1)", *before)
    former.mark()
    former.sql(*writes)
    refused = await refusal(former, former.plan())
    assert (refused.obstacle, words in refused.cause) == (obstacle, True), refused.cause


@pytest.mark.parametrize(
    ("limit", "value"), [("MOST_ROW_CHANGES", 2), ("MOST_VALUES", 11), ("MOST_BYTES", 200), ("MOST_TABLES", 0)]
)
async def test_too_much_is_refused(former, monkeypatch, limit, value):
    former.sql(*THREE_CHANGES)
    monkeypatch.setattr(limits, limit, value)
    assert (await refusal(former, former.plan())).obstacle == "too_large"


async def test_purged_binlog_is_refused(former):
    former.sql(THREE_CHANGES[0], "FLUSH BINARY LOGS", THREE_CHANGES[1])
    # MariaDB keeps a file until a checkpoint has passed it.
    async with asyncio.timeout(30):
        while len(files := former.sql("SHOW BINARY LOGS")) > 1:
            former.sql("FLUSH LOCAL ENGINE LOGS", f"PURGE BINARY LOGS TO '{files[-1][0]}'")
            await asyncio.sleep(0.02)
    assert (await refusal(former, former.plan())).obstacle == "purged"


async def test_another_channel_is_refused(former):
    former.sql(*THREE_CHANGES, point_at_a_source(former) + " FOR CHANNEL 'feed'")
    try:
        assert "'feed'" in (await refusal(former, former.plan())).cause
    finally:
        former.sql("RESET REPLICA ALL FOR CHANNEL 'feed'")


def point_at_a_source(former):
    """The channel is never started."""
    port = former.lone.login.address.port
    if former.is_mysql:
        return f"CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {port}, SOURCE_USER = 'none'"
    return f"CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {port}, MASTER_USER = 'none'"


async def test_mariadb_runs_no_trigger_for_the_undo_or_refuses(former):
    only_on(former, "mariadb")
    former.sql(*THREE_CHANGES)
    former.unlogged("CREATE TRIGGER zeroes BEFORE INSERT ON orders FOR EACH ROW SET NEW.amount = 0")
    with global_setting(former, "slave_run_triggers_for_rbr", "ENFORCE"):
        assert (await refusal(former, former.plan())).obstacle == "triggers_enforced"
    with global_setting(former, "slave_run_triggers_for_rbr", "YES"):
        await former.rewind()
    former.assert_rewound()


@pytest.mark.parametrize(
    ("obstacle", "setting", "later"),
    [
        ("later_change", "DO 0", "UPDATE orders SET amount = 0 WHERE id = 1"),
        ("later_change", "DO 0", "INSERT INTO orders VALUES (2, 'again', 0)"),
        ("later_change", "SET binlog_row_image = MINIMAL", "UPDATE orders SET id = 2 WHERE id = 3"),
        ("later_statement", AS_STATEMENTS, "UPDATE orders SET amount = 0 WHERE id = 3"),
        ("table_altered", "DO 0", "ALTER TABLE orders MODIFY amount INT UNSIGNED"),
    ],
)
async def test_later_transaction_that_is_kept_bars_the_undo_of_its_rows(former, obstacle, setting, later):
    former.sql(*THREE_CHANGES, setting)
    former.replicated(later)
    assert (await refusal(former, former.plan())).obstacle == obstacle


async def test_later_transactions_on_other_rows_are_kept(former):
    former.sql(THREE_CHANGES[0])
    former.replicated("UPDATE orders SET amount = 22 WHERE id = 2")
    former.replicated("CREATE TABLE orders_archive (id INT)")
    former.sql(*THREE_CHANGES[1:])
    await former.rewind()
    assert former.sql("SELECT id, amount FROM orders ORDER BY id") == [(1, 10), (2, 22), (3, 30)]
    assert former.lone.executed() == former.known


async def test_origin_that_the_primary_never_heard_of_is_forgotten_wholly(former):
    for number, change in enumerate(THREE_CHANGES, start=1):
        own_gtid = f"gtid_next = '33333333-3333-3333-3333-333333333333:{number}'"
        former.sql(f"SET {own_gtid if former.is_mysql else 'server_id = 3'}", change)
    former.lone.new_session()
    assert (await former.rewind()).transactions == 3
    former.assert_rewound()


async def test_cascade_is_not_hidden_by_dropping_the_foreign_key(former):
    former.sql(*CASCADES)
    former.mark()
    former.sql("DELETE FROM `pa-rent`")
    former.replicated("ALTER TABLE child DROP FOREIGN KEY follows")
    assert (await refusal(former, former.plan())).obstacle == "foreign_key_dropped"


async def test_missing_privilege_is_no_reason_for_a_rebuild(former):
    former.sql(*THREE_CHANGES)
    former.unlogged("REVOKE SELECT ON *.* FROM tillerman")
    try:
        with pytest.raises(ServerError) as caught:
            await former.plan()
    finally:
        former.unlogged("GRANT SELECT ON *.* TO tillerman")
    assert caught.value.kind == "denied"


async def test_undo_sets_off_no_cascade(former):
    former.sql(*CASCADES)
    former.mark()
    former.sql("INSERT INTO `pa-rent` VALUES (3, 3, 3)", "INSERT INTO child VALUES (3, 3)")
    former.sql("UPDATE `pa-rent` SET note = 9", "SET foreign_key_checks = 0", "UPDATE `pa-rent` SET code = code + 10")
    former.sql("DELETE FROM `pa-rent` WHERE id = 2")
    await former.rewind()
    former.assert_rewound()


async def test_values_and_tables_that_strict_modes_refuse(former):
    many_columns = ", ".join(f"c{number} VARCHAR(50)" for number in range(300))
    former.sql("SET sql_mode = 'ALLOW_INVALID_DATES,NO_AUTO_VALUE_ON_ZERO', innodb_strict_mode = 0")
    former.sql(f"CREATE TABLE t (id INT AUTO_INCREMENT, day DATE, e ENUM('a'), {many_columns}, PRIMARY KEY (id, day))")
    former.sql("INSERT INTO t (id, day, e) VALUES (0, '2020-02-31', 'none')")
    former.mark()
    former.sql("UPDATE t SET c299 = 'x'", "DELETE FROM t", "INSERT INTO t (day) VALUES ('2020-02-30')")
    await former.rewind()
    former.assert_rewound()


async def test_undo_reads_only_the_rows_that_it_touches(former):
    def rows_read():
        counters = former.sql(
            "SHOW GLOBAL STATUS WHERE Variable_name IN ('Handler_read_next', 'Handler_read_rnd_next')"
        )
        return sum(int(value) for _, value in counters)

    former.sql("CREATE TABLE t (a BIGINT AUTO_INCREMENT, b CHAR(2), PRIMARY KEY (a, b))", "INSERT t (b) VALUES ('x')")
    former.sql(*["INSERT INTO t (b) SELECT b FROM t"] * 15)
    former.known = former.lone.executed()
    former.sql("UPDATE t SET b = 'y' ORDER BY a LIMIT 5")
    before = rows_read()
    await former.rewind()
    assert rows_read() - before < 2**15


async def test_awkward_names_and_keys_that_differ_only_in_case(former):
    table = "`it's a.``b`` é`"
    former.sql(f"CREATE TABLE {table} (`k``ey` TEXT, `a;b` INT, PRIMARY KEY (`k``ey`(9)))")
    former.sql(f"INSERT INTO {table} VALUES ('a', 1), ('b', 2), ('', 3)")
    former.mark()
    former.sql(f"UPDATE {table} SET `k``ey` = UPPER(`k``ey`), `a;b` = 0", f"REPLACE INTO {table} VALUES ('b', 5)")
    await former.rewind()
    former.assert_rewound()


@pytest.mark.parametrize("binlog_format", ["ROW", "STATEMENT"])
async def test_beats_and_own_rows_are_skipped_in_any_format(former, binlog_format):
    with global_setting(former, "binlog_format", binlog_format):
        await former.server.write_journal("lab", 2000, "db1")
        await former.server.write_barrier()
    former.sql("FLUSH PRIVILEGES", *THREE_CHANGES, f"SET binlog_format = {binlog_format}, binlog_row_image = MINIMAL")
    former.sql("REPLACE INTO `meta`.`heartbeat` (ts, server_id) VALUES ('first', 1)", "USE meta")
    with compression(former, on=True):
        former.sql(f"UPDATE heartbeat SET ts = '{binlog_format}' WHERE server_id = 1 /* {'long enough ' * 30} */")
    plan = await former.rewind()
    former.assert_rewound()
    assert (plan.skips_housekeeping, plan.tables) == (True, ("app.orders",))
    assert former.sql(f"SELECT ts FROM {HEARTBEAT}") == [(binlog_format,)]


@pytest.mark.parametrize(
    ("obstacle", "meddling"),
    [
        ("row_changed", "UPDATE orders SET code = 'ONE' WHERE id = 1"),
        ("row_changed", "UPDATE orders SET amount = NULL WHERE id = 4"),
        ("row_changed", "DELETE FROM orders WHERE id = 4"),
        ("row_changed", "INSERT INTO orders VALUES (2, 'two', 20)"),
        ("rejected", "UPDATE orders SET code = 'two' WHERE id = 3"),
        ("table_altered", "ALTER TABLE orders MODIFY code VARCHAR(5)"),
    ],
)
async def test_undo_gives_up_with_every_table_untouched(former, obstacle, meddling):
    former.sql("CREATE TABLE undone_first (id INT PRIMARY KEY)")
    former.mark()
    former.sql("INSERT INTO undone_first VALUES (1)", *THREE_CHANGES)
    plan = await former.plan()
    former.unlogged(meddling)
    refused = await refusal(former, former.server.undo_transactions(plan))
    assert (refused.obstacle, "app.orders" in refused.cause, "two" in refused.cause) == (obstacle, True, False)
    assert (await refusal(former, former.server.rewind_gtid_state(plan))).obstacle == "not_undone"


async def test_transaction_since_the_plan_is_never_forgotten(former):
    former.sql(*THREE_CHANGES)
    outdated = await former.plan()
    former.sql("DELETE FROM orders WHERE id = 3")
    assert (await refusal(former, former.server.undo_transactions(outdated))).obstacle == "gtids_changed"
    await former.server.undo_transactions(plan := await former.plan())
    former.allow_root_to_write()
    former.sql("DELETE FROM orders WHERE id = 3")
    assert (await refusal(former, former.server.rewind_gtid_state(plan))).obstacle == "gtids_changed"


async def test_writable_server_is_left_alone(former):
    former.sql(*THREE_CHANGES)
    plan = await former.plan()
    with global_setting(former, "read_only", 0), pytest.raises(ServerError, match="writable"):
        await former.server.undo_transactions(plan)


async def test_same_gtids_used_again_are_another_rewind(former):
    former.sql(*THREE_CHANGES)
    first = await former.rewind()
    former.allow_root_to_write()
    former.sql(*reversed(THREE_CHANGES))
    assert (await former.rewind()).gtids == first.gtids
    former.assert_rewound()


async def test_repeating_after_it_has_replicated_again_erases_nothing(former):
    former.sql(*THREE_CHANGES)
    plan = await former.rewind()
    former.allow_root_to_write()
    former.replicated("UPDATE orders SET amount = 0")
    former.mark()
    await former.server.undo_transactions(plan)
    await former.server.rewind_gtid_state(plan)
    former.assert_rewound()

    for _ in range(2):
        await former.server.forget_rewind()
    assert former.sql("SHOW TABLES FROM tillerman") == []
    former.assert_rewound()


async def test_replica_forgets_its_source_and_position_unless_it_is_refused(former):
    former.sql(*THREE_CHANGES, point_at_a_source(former))
    if not former.is_mysql:
        former.sql("SET GLOBAL gtid_slave_pos = @@gtid_binlog_pos")
    former.unlogged("DELETE FROM orders WHERE id = 4")
    await refusal(former, former.server.undo_transactions(await former.plan()))
    assert former.sql("SHOW REPLICA STATUS")

    former.allow_root_to_write()
    former.unlogged(THREE_CHANGES[2])
    await former.rewind()
    former.assert_rewound()
    assert not former.sql("SHOW REPLICA STATUS")
    assert former.is_mysql or former.lone.value("SELECT @@gtid_slave_pos") == str(former.known)


class Interrupted(Exception):
    pass


@contextlib.contextmanager
def dying_after(is_the_last):
    """Cut the connection once the server has run a chosen batch, as the death of the controller would."""
    real = Connection.batch

    async def batch(connection, *statements, timeout=None):
        results = await real(connection, *statements, timeout=timeout)
        if is_the_last(statements):
            connection.close()
            raise Interrupted
        return results

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Connection, "batch", batch)
        yield


async def test_controller_that_dies_after_any_change_can_begin_again(former):
    def is_the_last(statements):
        nonlocal changes_left
        changes_left -= not statements[0].startswith(("SELECT", "SHOW", "SET SESSION", "SET @"))
        return not changes_left

    for changes in range(1, 100):
        former.allow_root_to_write()
        former.sql(*THREE_CHANGES, *["SET GLOBAL super_read_only = 1"] * former.is_mysql)
        plan, diverged, changes_left = await former.plan(), former.data(), changes
        with contextlib.suppress(Interrupted), dying_after(is_the_last):
            await former.server.undo_transactions(plan)
            await former.server.rewind_gtid_state(plan)
        assert former.data() in (diverged, former.data_at_mark)
        assert former.lone.value("SELECT @@read_only") in (1, "ON")

        await former.server.undo_transactions(plan)
        await former.server.rewind_gtid_state(plan)
        former.assert_rewound()
        assert not former.is_mysql or former.lone.value("SELECT @@super_read_only")
        if changes_left:
            break
    assert 15 < changes < 99


async def test_attempt_that_hangs_with_its_transaction_open_is_ended_by_the_next(former, monkeypatch):
    real, is_hanging, may_go_on = Connection.batch, asyncio.Event(), asyncio.Event()

    async def batch(connection, *statements, timeout=None):
        if statements == ("COMMIT",) and not is_hanging.is_set():
            is_hanging.set()
            await may_go_on.wait()
        return await real(connection, *statements, timeout=timeout)

    former.sql(*THREE_CHANGES)
    plan = await former.plan()
    monkeypatch.setattr(Connection, "batch", batch)
    first = asyncio.create_task(former.server.undo_transactions(plan))
    await is_hanging.wait()
    await former.server.undo_transactions(plan)
    may_go_on.set()
    with pytest.raises(ServerError):
        await first
    await former.server.rewind_gtid_state(plan)
    former.assert_rewound()


async def test_server_that_is_killed_at_each_step_ends_rewound(former):
    def crash():
        former.lone.kill()
        former.lone.start()

    former.sql(*THREE_CHANGES)
    diverged = former.data()
    crash()
    plan = await former.plan()
    for last, step, data in (
        ("INSERT INTO `tillerman`.`rewind`", former.server.undo_transactions, diverged),
        ("COMMIT", former.server.undo_transactions, former.data_at_mark),
        ("RESET ", former.server.rewind_gtid_state, former.data_at_mark),
        ("SET GLOBAL gtid_", former.server.rewind_gtid_state, former.data_at_mark),
    ):
        with pytest.raises(Interrupted), dying_after(lambda sent, last=last: sent[-1].startswith(last)):
            await step(plan)
        crash()
        assert former.data() == data
    former.assert_rewound()


@pytest.mark.parametrize("bytes_of_last_event", [0, 25])
async def test_transaction_that_a_crash_left_half_written_is_passed_over(former, bytes_of_last_event):
    only_on(former, "mariadb")
    former.sql(*THREE_CHANGES)
    file, position, *_ = former.sql("SHOW MASTER STATUS")[0]
    # It changes nothing in the end, so the data is as if it had been rolled back.
    former.sql("BEGIN", "UPDATE orders SET amount = -amount", "UPDATE orders SET amount = -amount", "COMMIT")
    commit_at = former.sql(f"SHOW BINLOG EVENTS IN '{file}' FROM {position}")[-1][1]
    former.lone.kill()
    os.truncate(former.lone.folder / "data" / file, commit_at + bytes_of_last_event)
    former.lone.start()
    assert (await former.rewind()).transactions == 3
    former.assert_rewound()


class PrimaryInAnotherSchema(Server):
    """The same real server, read through the schema `on_primary`."""

    def __init__(self, former):
        super().__init__("lab", former.lone.login, watch_timeout=10)
        self.locking_reads = 0
        self._open_plainly, self._sessions._open = self._sessions._open, self._open

    async def _open(self, timeout, lock=None):
        session = await self._open_plainly(timeout, lock)
        real = session.connection.batch

        async def batch(*statements, timeout=None):
            moved = [text.replace("`app`", "`on_primary`").replace("'app'", "'on_primary'") for text in statements]
            results = await real(*moved, timeout=timeout)
            self.locking_reads += "LOCK IN SHARE MODE" in statements[0]
            return results

        session.connection.batch = batch
        return session


@pytest.fixture
async def rejoined(former):
    """The plan of a finished rewind, and a primary with the same rows."""
    former.unlogged("CREATE DATABASE on_primary", "CREATE TABLE on_primary.orders LIKE orders")
    former.unlogged("INSERT INTO on_primary.orders SELECT * FROM orders")
    former.sql(*THREE_CHANGES)
    plan = await former.rewind()
    former.allow_root_to_write()
    if not former.is_mysql:
        former.sql("SET GLOBAL gtid_slave_pos = @@gtid_binlog_pos")
    return plan, PrimaryInAnotherSchema(former)


@pytest.mark.parametrize(
    ("on_the_primary", "comparison"),
    [
        ("UPDATE on_primary.orders SET amount = 0 WHERE id = 3", RowComparison("equal")),
        ("ALTER TABLE on_primary.orders DROP amount, ADD note TEXT", RowComparison("equal")),
        ("DROP TABLE on_primary.orders", RowComparison("equal", skipped_tables=("app.orders",))),
        ("UPDATE on_primary.orders SET code = 'One' WHERE id = 1", RowComparison("different", "app.orders")),
        ("DELETE FROM on_primary.orders WHERE id = 2", RowComparison("different", "app.orders")),
        ("INSERT INTO on_primary.orders VALUES (4, 'four', 40)", RowComparison("different", "app.orders")),
    ],
)
async def test_touched_rows_are_compared_with_the_primarys(former, rejoined, on_the_primary, comparison):
    former.unlogged(on_the_primary)
    assert await former.server.compare_rewound_rows(*rejoined) == comparison


@pytest.mark.parametrize(("change", "locks"), [("amount + 1", 0), ("-amount", 1)])
async def test_row_that_the_primary_keeps_changing_is_no_false_alarm(former, rejoined, monkeypatch, change, locks):
    def change_on_both():
        former.unlogged(
            *(f"UPDATE {schema}.orders SET amount = {change} WHERE id = 1" for schema in ("app", "on_primary"))
        )

    async def read_and_then_change(connection, table, key_columns, columns, keys, locking):
        found = await real(connection, table, key_columns, columns, keys, locking)
        if not primary.locking_reads:
            change_on_both()
        return found

    real, (plan, primary) = digests.read, rejoined
    monkeypatch.setattr(digests, "read", read_and_then_change)
    assert await former.server.compare_rewound_rows(plan, primary) == RowComparison("equal")
    assert primary.locking_reads == locks


async def test_replica_that_is_behind_is_not_called_different(former, rejoined, monkeypatch):
    monkeypatch.setattr(compare, "CATCH_UP_SECONDS", 0.05)
    former.unlogged("DELETE FROM on_primary.orders")
    if former.is_mysql:
        # An owned GTID is a commit that is under way.
        former.sql("SET gtid_next = '22222222-2222-2222-2222-222222222222:1'")
    else:
        former.replicated("DELETE FROM orders WHERE id = 3")
    assert await former.server.compare_rewound_rows(*rejoined) == RowComparison("behind")
