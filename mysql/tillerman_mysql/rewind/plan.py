"""The first step: whether transactions can be undone, and what the GTID state will then be. It changes nothing."""

from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.observation import ServerError
from tillerman_core.rewind import CannotRewind, RewindPlan
from tillerman_mysql.dialect import AnotherSession, Dialect
from tillerman_mysql.rewind import binlog_statements, dump, reading
from tillerman_mysql.rewind.changes import Changes

# Room for a table map, the rows that share a statement with a large one, and the headers.
_STATEMENT_OVERHEAD = 2 * binlog_statements.FULL_STATEMENT


async def make_plan(
    session: Dialect, another_session: AnotherSession, gtids: GtidSet, known: GtidSet, heartbeat_table: str
) -> RewindPlan:
    status = await session.status()
    executed = status.executed
    # MariaDB's GTID state can lose only the end of a stream.
    is_held = gtids == executed.in_streams_of(gtids) - known if session.is_mariadb else gtids <= executed
    if not gtids or not is_held:
        raise ServerError("error", f"it has executed {executed.abridged()}, so it cannot undo '{gtids.abridged()}'")
    if status.other_channels:
        raise CannotRewind("other_channel", channel=repr(status.other_channels[0].name))
    known = known.in_streams_of(gtids) if session.is_mariadb else EMPTY
    start = await dump.find_start(session, another_session, gtids, known, executed)
    selection = reading.Selection(gtids, known, executed)
    changes, _ = await reading.read_changes(session, another_session, start, selection, heartbeat_table)
    await check_settings(session, changes)
    return RewindPlan(
        id=changes.digest.hexdigest(),
        gtids=str(gtids),
        known=str(known),
        executed_before=str(executed),
        executed_after=str((executed - gtids) | known),
        binlog_file=start.file,
        binlog_position=start.offset,
        heartbeat_table=heartbeat_table,
        transactions=changes.transactions,
        row_changes=changes.row_changes,
        tables=tuple(sorted(str(changed.table.name) for changed in changes.changed_tables)),
        skips_housekeeping=changes.skips_housekeeping,
    )


async def check_settings(session: Dialect, changes: Changes) -> None:
    """Refuse if the server would not take the BINLOG statements, or would run triggers for them."""
    triggers = "@@slave_run_triggers_for_rbr" if session.is_mariadb else "'NO'"
    [settings] = await session.connection.query(f"SELECT @@max_allowed_packet AS packet, {triggers} AS triggers")
    if changes.row_changes and settings["triggers"] == "ENFORCE":
        raise CannotRewind("triggers_enforced")
    for changed in changes.changed_tables:
        # Base64 takes four characters for three bytes.
        if (changed.largest_change + _STATEMENT_OVERHEAD) * 4 // 3 > settings["packet"]:
            raise CannotRewind("too_large", excess=f"a row of {changed.table.name} needs a larger max_allowed_packet")
