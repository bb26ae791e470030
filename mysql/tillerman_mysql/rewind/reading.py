"""Reads the changes to undo from the binlogs, and the definitions of their tables as they come up."""

import asyncio
import contextlib
import struct
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from tillerman_core.gtid import GtidSet, Stream
from tillerman_core.observation import ServerError
from tillerman_core.rewind import CannotRewind
from tillerman_mysql import binlog_events
from tillerman_mysql.binlog_events import Event
from tillerman_mysql.dialect import AnotherSession, Dialect
from tillerman_mysql.rewind import dump, events, tables
from tillerman_mysql.rewind.binlog_statements import BinlogWriter
from tillerman_mysql.rewind.changes import Changes

_SECONDS_BETWEEN_PAUSES = 0.002


@dataclass(frozen=True)
class Selection:
    """Which of a server's transactions are to be undone."""

    gtids: GtidSet
    # MariaDB names only the last GTID of a stream. This says where each begins. It is empty for MySQL.
    known: GtidSet
    executed: GtidSet

    def holds(self, stream: Stream, number: int) -> bool:
        return self.gtids.holds(stream, number) and not self.known.holds(stream, number)


async def read_changes(
    session: Dialect, another_session: AnotherSession, start: dump.Position, selection: Selection, heartbeat_table: str
) -> tuple[Changes, BinlogWriter]:
    changes = Changes(heartbeat_table)
    try:
        async with contextlib.aclosing(dump.events_from(another_session, start)) as stream:
            format_description = await _read(session, stream, selection, changes)
    except ServerError as error:
        if error.number != dump.CANNOT_SEND:
            raise
        raise CannotRewind("unreadable", cause=str(error)) from None
    except (LookupError, UnicodeError, struct.error) as error:
        raise CannotRewind("unreadable", cause=f"an event is not understood ({type(error).__name__})") from None
    return changes, BinlogWriter(format_description, session.is_mariadb)


async def _read(session: Dialect, stream: AsyncIterator[bytes], selection: Selection, changes: Changes) -> bytes:
    """Give `changes` each event from the first selected transaction on. Returns the last format description."""
    format_description, checksums, matters, pacer = b"", False, False, _Pacer()
    last_found: dict[Stream, int] = {}
    async for raw in stream:
        await pacer.pause_if_due()
        kind = binlog_events.kind_of(raw)
        if kind == binlog_events.FORMAT_DESCRIPTION:
            format_description, checksums = raw, binlog_events.has_checksums(raw)
        elif kind in binlog_events.BEGINS_TRANSACTION:
            gtid = binlog_events.gtid_of(raw)
            is_selected = selection.holds(*gtid)
            if is_selected:
                last_found[gtid[0]] = gtid[1]
            # A transaction that was not executed was cut short by the crash, or has been logged only just now.
            matters = bool(last_found) and selection.executed.holds(*gtid)
            if matters:
                event = binlog_events.decode(raw, checksums)
                changes.begin(binlog_events.text_of(*gtid), event, is_to_be_undone=is_selected)
        elif matters and kind not in binlog_events.BETWEEN_TRANSACTIONS:
            for event in events.uncompressed(binlog_events.decode(raw, checksums)):
                await _take(session, changes, event)
                await pacer.pause_if_due()
    changes.end()
    gtids = selection.gtids
    ends_are_found = all(last_found.get(stream) == ranges[-1][1] for stream, ranges in gtids.streams)
    if not (ends_are_found if session.is_mariadb else changes.transactions == gtids.size()):
        raise CannotRewind("purged", gtids=gtids.abridged())
    return format_description


async def _take(session: Dialect, changes: Changes, event: Event) -> None:
    if name := changes.unknown_table_in(event):
        table = await tables.read(session, name)
        if table is None:
            raise CannotRewind("table_altered", table=str(name), evidence="there is no such table")
        changes.add_table(table, await tables.cascading_foreign_keys(session, table), event)
    changes.take(event)


class _Pacer:
    """Buffered events arrive without a pause, and the controller's watchers must not starve."""

    def __init__(self) -> None:
        self._due_at = 0.0

    async def pause_if_due(self) -> None:
        if time.monotonic() >= self._due_at:
            await asyncio.sleep(0)
            self._due_at = time.monotonic() + _SECONDS_BETWEEN_PAUSES
