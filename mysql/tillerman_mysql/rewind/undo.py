"""The second step: put the old rows back, unlogged, in one transaction.

The server finds the row of a row event by its primary key alone, and overwrites whatever it holds. So the rows are
first compared with their after-images, and before the commit with their before-images.
"""

import contextlib
from collections.abc import AsyncIterator, Iterator

from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerError
from tillerman_core.rewind import CannotRewind, RewindPlan
from tillerman_mysql.connection import Connection
from tillerman_mysql.dialect import AnotherSession, Dialect
from tillerman_mysql.rewind import digests, dump, expected, marker, reading, tables
from tillerman_mysql.rewind.binlog_statements import BinlogWriter
from tillerman_mysql.rewind.changes import TableChanges
from tillerman_mysql.rewind.digests import Key
from tillerman_mysql.rewind.expected import ExpectedRows
from tillerman_mysql.rewind.plan import check_settings
from tillerman_mysql.rewind.tables import Table

# The errors that trying again cannot mend. The server's own words would quote a row's values.
_LASTING_ERRORS = {
    **dict.fromkeys((1062, 1586), "another row has the same value in a unique key"),
    1032: "a row was not found",
    **dict.fromkeys((1117, 1118), "the table is too wide for a scratch copy with one more column"),
    1526: "no partition takes one of them",
    3819: "one of them breaks a CHECK constraint",
}
# This locks a row against writers as FOR UPDATE does, and needs only the SELECT privilege.
_LOCKING = "LOCK IN SHARE MODE"


async def run(session: Dialect, another_session: AnotherSession, plan: RewindPlan) -> None:
    connection = session.connection
    await require_read_only(session)
    async with _writing_unlogged(session):
        if await marker.is_undone(connection, plan.id):
            return
        changed_tables, writer = await _read_again(session, another_session, plan)
        await connection.batch(*marker.CREATE, *writer.opening())
        work = []
        for changed in changed_tables:
            with _refusing_lasting_errors(changed.table):
                work.append((changed, await expected.work_out(connection, writer, changed)))
        if (await session.status()).source:
            # A replica that is refused keeps its source.
            await _check_after_images(connection, work)
        # A restart would start replication again, from a GTID state that is about to be wrong, and then empty.
        await session.stop_replication("RESET REPLICA ALL")

        await connection.batch("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", "BEGIN")
        await _check_after_images(connection, work, _LOCKING)
        for changed, rows in work:
            await _put_back(connection, writer, changed, rows)
        for statement in marker.inserts(plan.id, [_touched(changed.table, rows) for changed, rows in work]):
            await connection.query(statement)
        await _check_gtid_state(session, plan)
        await connection.query("COMMIT")


async def forget(session: Dialect) -> None:
    own_tables = (marker.TABLE, expected.SCRATCH)
    if present := [name.sql for name in own_tables if await tables.read(session, name)]:
        await session.run_unlogged(f"DROP TABLE IF EXISTS {', '.join(present)}")


async def require_read_only(session: Dialect) -> None:
    if not (await session.status()).read_only:
        raise ServerError("error", "it is writable, and only a read-only server is rewound")


@contextlib.asynccontextmanager
async def _writing_unlogged(session: Dialect) -> AsyncIterator[None]:
    await session.allow_own_writes()
    try:
        await session.connection.batch("SET sql_log_bin = 0", digests.SESSION_SETTINGS)
        yield
    finally:
        if not session.connection.closed:
            await session.connection.query("ROLLBACK")
            # Whether or not it was on, since an interrupted attempt may have left it off.
            if not session.is_mariadb:
                await session.make_read_only()


async def _read_again(
    session: Dialect, another_session: AnotherSession, plan: RewindPlan
) -> tuple[list[TableChanges], BinlogWriter]:
    await _check_gtid_state(session, plan)
    selection = reading.Selection(*map(GtidSet.parse, (plan.gtids, plan.known, plan.executed_before)))
    start = dump.Position(plan.binlog_file, plan.binlog_position)
    changes, writer = await reading.read_changes(session, another_session, start, selection, plan.heartbeat_table)
    if changes.digest.hexdigest() != plan.id:
        raise CannotRewind("unreadable", cause=f"{selection.gtids.abridged()} are not the transactions of the plan")
    await check_settings(session, changes)
    return changes.changed_tables, writer


async def _check_gtid_state(session: Dialect, plan: RewindPlan) -> None:
    if (executed := await session.executed()) != GtidSet.parse(plan.executed_before):
        raise CannotRewind("gtids_changed", gtids=executed.abridged())


async def _check_after_images(
    connection: Connection, work: list[tuple[TableChanges, ExpectedRows]], locking: str = ""
) -> None:
    for changed, rows in work:
        if await _present(connection, changed.table, rows, locking) != rows.before_undo:
            raise CannotRewind("row_changed", table=str(changed.table.name))


async def _put_back(connection: Connection, writer: BinlogWriter, changed: TableChanges, rows: ExpectedRows) -> None:
    """Undo one table's changes, newest first. With no triggers or foreign keys, the order of the tables is free."""
    table = changed.table
    newest_first = (change.reversed() for change in reversed(changed.changes))
    with _refusing_lasting_errors(table):
        for statement in writer.statements(table.name, changed.types, newest_first):
            await connection.query(statement)
    if await _present(connection, table, rows, _LOCKING) != rows.after_undo:
        raise CannotRewind("rejected", table=str(table.name), cause="the server stored other values than were logged")


async def _present(connection: Connection, table: Table, rows: ExpectedRows, locking: str) -> dict[Key, str]:
    return await digests.read(connection, table.name, table.key_columns, table.stored_columns, rows.keys, locking)


def _touched(table: Table, rows: ExpectedRows) -> marker.TouchedRows:
    return marker.TouchedRows(table.name, marker.key_definition_of(table), rows.keys)


@contextlib.contextmanager
def _refusing_lasting_errors(table: Table) -> Iterator[None]:
    try:
        yield
    except ServerError as error:
        if error.number not in _LASTING_ERRORS:
            raise
        cause = f"{_LASTING_ERRORS[error.number]} ({error.number})"
        raise CannotRewind("rejected", table=str(table.name), cause=cause) from None
