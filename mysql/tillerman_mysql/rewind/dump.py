"""Streams a server's binlogs from a position, and finds the position of the first transaction to undo."""

import contextlib
import struct
import uuid
from collections.abc import AsyncGenerator
from typing import NamedTuple

from tillerman_core.gtid import GtidSet
from tillerman_core.observation import ServerError
from tillerman_core.rewind import CannotRewind
from tillerman_mysql import binlog, binlog_events
from tillerman_mysql.connection import quote
from tillerman_mysql.dialect import AnotherSession, Dialect
from tillerman_mysql.rewind import events

CANNOT_SEND = 1236
_HALF_AN_EVENT = "truncated in the middle of event"
_COM_BINLOG_DUMP, _COM_BINLOG_DUMP_GTID = 0x12, 0x1E
_NON_BLOCKING, _BY_GTID = 1, 4
# No replica has this server id, so none is disconnected for it.
_NO_REPLICA = 0
_FIRST_EVENT = len(binlog_events.FILE_MAGIC)
_ABILITIES = "SET @master_binlog_checksum = 'NONE', @source_binlog_checksum = 'NONE', @mariadb_slave_capability = 4"


class Position(NamedTuple):
    file: str
    offset: int


async def events_from(another_session: AnotherSession, start: Position) -> AsyncGenerator[bytes, None]:
    """Yield each event up to the end of the last binlog. A format description comes before those of each file."""
    while True:
        async with another_session() as session:
            files = [row["Log_name"] for row in await session.connection.query("SHOW BINARY LOGS")]
            await session.connection.query(_ABILITIES)
            request = struct.pack("<IHI", start.offset, _NON_BLOCKING, _NO_REPLICA) + start.file.encode()
            files_begun = 0
            try:
                async for raw in session.connection.stream(_COM_BINLOG_DUMP, request):
                    files_begun += binlog_events.kind_of(raw) == binlog_events.FORMAT_DESCRIPTION
                    yield raw
                return
            except ServerError as error:
                # MariaDB leaves the half-written event of a crash at the end of its file. That was never committed.
                if not (error.number == CANNOT_SEND and _HALF_AN_EVENT in str(error) and files_begun):
                    raise
                if not (later_files := files[files.index(start.file) + files_begun :]):
                    raise
                start = Position(later_files[0], _FIRST_EVENT)


async def find_start(
    session: Dialect, another_session: AnotherSession, gtids: GtidSet, known: GtidSet, executed: GtidSet
) -> Position:
    """A position at or before the first of `gtids`.

    A binlog has no index. So ask as a replica that lacks just those transactions would, and the server passes over
    the earlier ones far more quickly than it could send them.
    """
    file, purged = await binlog.where_to_begin(session, gtids, known)
    if purged:
        raise CannotRewind("purged", gtids=gtids.abridged())
    if session.is_mariadb:
        already_has = _mariadb_position_before(gtids, known, executed, await session.start_of(file))
    else:
        already_has = executed - gtids
    found = None
    if already_has:
        try:
            async with another_session() as replica:
                found = await _first_transaction_sent(replica, already_has)
        except ServerError as error:
            if error.number != CANNOT_SEND:
                raise
    return found or Position(file, _FIRST_EVENT)


def _mariadb_position_before(gtids: GtidSet, known: GtidSet, executed: GtidSet, before_file: GtidSet) -> GtidSet | None:
    """The replica position just before `gtids`, if that is certain and lies within the file."""
    last_kept = known.in_streams_of(gtids)
    # A position has one GTID for each domain, and the order of two servers' GTIDs in a domain is not certain.
    if not len(last_kept.streams) == len(gtids.streams) == len(gtids.domains()) or not last_kept - before_file:
        return None
    return last_kept | last_of_each_domain(executed.in_domains(executed.domains() - gtids.domains()))


def last_of_each_domain(state: GtidSet) -> GtidSet:
    # A MariaDB set is written in order of number, so each domain ends up with its last entry.
    return GtidSet.parse(",".join({gtid.split("-")[0]: gtid for gtid in str(state).split(",")}.values()), "mariadb")


async def _first_transaction_sent(session: Dialect, already_has: GtidSet) -> Position | None:
    await session.connection.query(_ABILITIES)
    if session.is_mariadb:
        await session.connection.query(f"SET @slave_connect_state = {quote(str(already_has))}")
        command, request = _COM_BINLOG_DUMP, struct.pack("<IHI", _FIRST_EVENT, _NON_BLOCKING, _NO_REPLICA)
    else:
        encoded = _encoded(already_has)
        head = struct.pack("<HIIQI", _NON_BLOCKING | _BY_GTID, _NO_REPLICA, 0, _FIRST_EVENT, len(encoded))
        command, request = _COM_BINLOG_DUMP_GTID, head + encoded
    file, checksums = "", False
    async with contextlib.aclosing(session.connection.stream(command, request)) as stream:
        async for raw in stream:
            _, kind, _, size, end, _ = events.HEADER.unpack_from(raw)
            if kind == binlog_events.FORMAT_DESCRIPTION:
                checksums = binlog_events.has_checksums(raw)
            elif kind == binlog_events.ROTATE:
                file = binlog_events.decode(raw, checksums).body[8:].decode()
            elif kind in binlog_events.BEGINS_TRANSACTION:
                return Position(file, end - size)
    return None


def _encoded(gtids: GtidSet) -> bytes:
    """A MySQL GTID set as a replica sends it. Only a set with tags uses the format that came with them."""
    has_tags = any(tag for (_, tag), _ in gtids.streams)
    count = len(gtids.streams)
    parts = [struct.pack("<Q", 1 << 56 | count << 8 | 1 if has_tags else count)]
    for (source, tag), ranges in gtids.streams:
        parts += [uuid.UUID(source).bytes, bytes([len(tag) << 1]) + tag.encode() if has_tags else b""]
        parts += [struct.pack("<Q", len(ranges)), *(struct.pack("<QQ", low, high + 1) for low, high in ranges)]
    return b"".join(parts)
