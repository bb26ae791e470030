"""The third step: erase the binlogs, and set the GTID state back."""

from tillerman_core.gtid import GtidSet
from tillerman_core.rewind import CannotRewind, RewindPlan
from tillerman_mysql.connection import quote
from tillerman_mysql.dialect import Dialect
from tillerman_mysql.rewind import marker
from tillerman_mysql.rewind.dump import last_of_each_domain
from tillerman_mysql.rewind.undo import require_read_only

_FIRST_WITH_NEW_WORDS = (8, 2)


async def set_back(session: Dialect, plan: RewindPlan) -> None:
    before, after, undone = map(GtidSet.parse, (plan.executed_before, plan.executed_after, plan.gtids))
    await require_read_only(session)
    if not await marker.is_undone(session.connection, plan.id):
        raise CannotRewind("not_undone")
    executed = await session.executed()
    if not (after <= executed and _is_rid_of(executed, undone, after)):
        # An interrupted reset leaves less than there was. Anything more is a transaction that must not be forgotten.
        if not executed <= before:
            raise CannotRewind("gtids_changed", gtids=executed.abridged())
        await _reset(session, after)
    if session.is_mariadb:
        await _set_replica_position_back(session, undone, after)


async def _reset(session: Dialect, after: GtidSet) -> None:
    # Whatever innodb_flush_log_at_trx_commit is, the undo has to be on disk before the binlogs go.
    await session.connection.query("FLUSH LOCAL ENGINE LOGS")
    has_old_words = session.is_mariadb or session.facts.version < _FIRST_WITH_NEW_WORDS
    await session.connection.query("RESET MASTER" if has_old_words else "RESET BINARY LOGS AND GTIDS")
    variable = "gtid_binlog_state" if session.is_mariadb else "gtid_purged"
    await session.connection.query(f"SET GLOBAL {variable} = {quote(str(after))}")


def _is_rid_of(executed: GtidSet, undone: GtidSet, after: GtidSet) -> bool:
    return executed.in_streams_of(undone) <= after if undone.flavor == "mariadb" else not executed & undone


async def _set_replica_position_back(session: Dialect, undone: GtidSet, after: GtidSet) -> None:
    """A MariaDB server that got the transactions by replication also has the last of them in gtid_slave_pos."""
    position = GtidSet.parse(await session.connection.value("SELECT @@gtid_slave_pos"), "mariadb")
    if too_far := position.in_streams_of(undone) - after:
        wanted = (position - too_far) | last_of_each_domain(after.in_domains(too_far.domains()))
        await session.connection.query(f"SET GLOBAL gtid_slave_pos = {quote(str(wanted))}")
