"""The last step: compare the rows that were undone with the primary's, while the primary goes on changing them.

A row is settled in one of three ways, and only the last can find that it differs.
1. It is the same on both servers.
2. The primary changed it meanwhile, and the replica has applied that. A full row image has then replaced all of it.
3. The primary holds it still, under a shared lock, while the replica catches up. Two readings that agree are not
   enough, since the row may have changed and changed back between them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tillerman_core.gtid import GtidSet
from tillerman_core.rewind import CannotRewind, RewindPlan, RowComparison
from tillerman_mysql.dialect import Dialect
from tillerman_mysql.rewind import digests, marker, tables
from tillerman_mysql.rewind.digests import Key
from tillerman_mysql.rewind.tables import Column, TableName

Verdict = Literal["equal", "different", "behind"]

CATCH_UP_SECONDS = 5.0
# Writers of the locked row wait this long at most.
LOCKED_CATCH_UP_SECONDS = 0.25
# The primary ends an idle session after this long, and so frees the lock of a controller that has frozen.
_IDLE_SECONDS_WITH_A_LOCK = 2


@dataclass(frozen=True)
class _SharedTable:
    """A table with the columns that both servers have."""

    name: TableName
    key_columns: Sequence[Column]
    columns: Sequence[Column]

    async def digests_on(self, session: Dialect, keys: Sequence[Key], locking: str = "") -> dict[Key, str]:
        return await digests.read(session.connection, self.name, self.key_columns, self.columns, keys, locking)


async def with_primary(replica: Dialect, primary: Dialect, plan: RewindPlan) -> RowComparison:
    if not await marker.is_undone(replica.connection, plan.id):
        raise CannotRewind("not_undone")
    for session in (replica, primary):
        await session.connection.batch(
            digests.SESSION_SETTINGS, "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ"
        )
    if not await _catches_up(replica, primary, CATCH_UP_SECONDS):
        return RowComparison("behind")
    skipped = set()
    for touched in await marker.touched_rows(replica.connection, plan.id):
        table = await _shared_table(replica, primary, touched)
        if table is None:
            skipped.add(str(touched.table))
        elif (verdict := await _compare(replica, primary, table, touched.keys)) != "equal":
            return RowComparison(verdict, str(touched.table) if verdict == "different" else "")
    return RowComparison("equal", skipped_tables=tuple(sorted(skipped)))


async def _shared_table(replica: Dialect, primary: Dialect, touched: marker.TouchedRows) -> _SharedTable | None:
    ours, theirs = [await tables.read(session, touched.table) for session in (replica, primary)]
    if not (ours and theirs):
        return None
    if not marker.key_definition_of(ours) == marker.key_definition_of(theirs) == touched.key_definition:
        return None
    # A schema change may be made on one server at a time.
    columns = [column for column in ours.stored_columns if column in theirs.columns or column in ours.key_columns]
    return _SharedTable(touched.table, ours.key_columns, columns)


async def _compare(replica: Dialect, primary: Dialect, table: _SharedTable, keys: Sequence[Key]) -> Verdict:
    earlier = await table.digests_on(primary, keys)
    if not await _catches_up(replica, primary, CATCH_UP_SECONDS):
        return "behind"
    ours = await table.digests_on(replica, keys)
    if not (unequal := _differences(earlier, ours)):
        return "equal"
    changed_meanwhile = _differences(earlier, await table.digests_on(primary, keys))
    if not await _catches_up(replica, primary, CATCH_UP_SECONDS):
        return "behind"
    replaced = changed_meanwhile if await _logs_whole_rows(primary) else set()
    for key in sorted(unequal - replaced):
        if (verdict := await _compare_under_lock(replica, primary, table, key)) != "equal":
            return verdict
    return "equal"


def _differences(one: dict[Key, str], other: dict[Key, str]) -> set[Key]:
    return {key for key, _ in one.items() ^ other.items()}


async def _logs_whole_rows(primary: Dialect) -> bool:
    no_partial_json = "TRUE" if primary.is_mariadb else "@@global.binlog_row_value_options = ''"
    return bool(
        await primary.connection.value(
            f"SELECT @@global.binlog_format = 'ROW' AND @@global.binlog_row_image = 'FULL' AND {no_partial_json}"
        )
    )


async def _compare_under_lock(replica: Dialect, primary: Dialect, table: _SharedTable, key: Key) -> Verdict:
    """One row at a time, so that no application waits behind a lock that itself waits for another."""
    await primary.connection.batch(f"SET SESSION wait_timeout = {_IDLE_SECONDS_WITH_A_LOCK}", "BEGIN")
    theirs = await table.digests_on(primary, [key], "LOCK IN SHARE MODE")
    has_caught_up = await _catches_up(replica, primary, LOCKED_CATCH_UP_SECONDS)
    ours = await table.digests_on(replica, [key])
    # This fails if the primary has ended the session, and so the lock, before the replica was read.
    await primary.connection.batch("ROLLBACK", "SET SESSION wait_timeout = DEFAULT")
    if ours == theirs:
        return "equal"
    return "different" if has_caught_up else "behind"


async def _catches_up(replica: Dialect, primary: Dialect, seconds: float) -> bool:
    """Wait until the replica has applied every transaction whose rows can be seen on the primary."""
    status = await primary.status()
    # On MySQL a commit's rows can be seen a moment before its GTID is in gtid_executed.
    if not (wanted := status.executed | status.in_flight):
        return True
    await replica.wait_until_applied(wanted, seconds)
    # MariaDB has a GTID in its binlog state before the rows are committed, and in gtid_slave_pos only afterwards.
    applied = await replica.connection.value(
        f"SELECT @@global.gtid_{'slave_pos' if replica.is_mariadb else 'executed'}"
    )
    return GtidSet.parse(applied, wanted.flavor).reaches(wanted)
