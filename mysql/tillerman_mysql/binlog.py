"""Reads chosen transactions from a server's binlogs, over the replication protocol."""

import asyncio
import contextlib
import os
import shutil
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from tillerman_core.gtid import GtidSet, Stream
from tillerman_core.observation import ServerError, ServerStatus
from tillerman_core.transactions import WORST_LAST, Effect, Extract, Transaction
from tillerman_mysql import binlog_events as events
from tillerman_mysql.connection import quote
from tillerman_mysql.dialect import Dialect

MOST_LISTED = 1000
MOST_SAVED_BYTES = 1 << 30
# The store is on the same disk. This much stays free for it, or a tenth of a disk that is small.
_KEPT_FREE = 1 << 30
DEADLINE = 600
_COM_BINLOG_DUMP = 0x12
# End at the last event rather than wait for more; and, on MariaDB, include the statements behind row events.
_NON_BLOCKING, _WITH_ANNOTATIONS = 1, 2
_EVENTS_BETWEEN_PAUSES = 100
_FIRST_EVENT = len(events.FILE_MAGIC)
# So short a way is quickly read again.
_WORTH_A_BOOKMARK = 16 << 20


@dataclass
class _Bookmark:
    """How far a read has passed over one file. A binlog has no index, so this spares the next read that way."""

    file: str
    # The GTIDs before the file. They tell it from one that had the same name before a reset.
    before_file: GtidSet | None = None
    # The GTID event of the last transaction that was passed over, and the highest number of each stream up to there.
    last_passed: bytes = b""
    highest: dict[Stream, int] = field(default_factory=dict)

    @property
    def offset(self) -> int:
        return events.offset_of(self.last_passed) if self.last_passed else _FIRST_EVENT

    def pass_over(self, gtid_event: bytes, stream: Stream, number: int) -> None:
        self.last_passed = gtid_event
        if number > self.highest.get(stream, 0):
            self.highest[stream] = number

    def precedes(self, gtids: GtidSet, known: GtidSet) -> bool:
        """Whether it is certain that none of the wanted transactions was passed over."""
        for stream, ranges in gtids.streams:
            highest = self.highest.get(stream, 0)
            if highest >= ranges[0][0] and not (gtids.flavor == "mariadb" and known.holds(stream, highest)):
                return False
        return True


# One for each server, by its host's name and the path of its binlogs.
_bookmarks: dict[str, _Bookmark] = {}


async def read(session: Dialect, gtids: GtidSet, known: GtidSet, heartbeat_table: str, save_to: Path | None) -> Extract:
    first_file, purged = await where_to_begin(session, gtids, known)
    listed: list[Transaction] = []
    effects: set[Effect] = {"no_data"}
    count, left = 0, gtids - purged
    # A saved file may become the only copy of a write, so it does not rest on an earlier read.
    start = _Bookmark(first_file) if save_to else await _resume(session, first_file, left, known)
    try:
        with _file(save_to) as save:
            async with (
                _deadline(),
                contextlib.aclosing(_drafts(session, start, left, known, save)) as drafts,
            ):
                async for draft in drafts:
                    transaction = draft.finish(heartbeat_table)
                    listed += [transaction] if count < MOST_LISTED else []
                    effects.add(transaction.effect)
                    count, left = count + 1, left - GtidSet.parse(draft.gtid)
                    if not left:
                        break
    except OSError as error:
        raise ServerError("error", f"cannot write {save_to}: {error.strerror}") from None
    gone = left | purged
    return Extract(tuple(listed), count, "data" if gone else max(effects, key=WORST_LAST.index), gone)


async def first_overtaken_write(
    session: Dialect, status: ServerStatus, known: GtidSet, heartbeat_table: str
) -> str | None:
    known = known.of_origins([status.origin])
    own = status.executed.of_origins([status.origin]) - known
    replicated = [
        (ranges[-1][1], stream)
        for stream, ranges in status.executed.without_origins([status.origin]).streams
        if stream[1] in own.domains()
    ]
    if not replicated:
        return None
    number, stream = max(replicated)
    last, all_before = (GtidSet.parse(events.text_of(stream, end)) for end in (number, number - 1))
    first_file, _ = await where_to_begin(session, own, known)
    found, is_first = None, True
    async with (
        _deadline(),
        contextlib.aclosing(
            _drafts(session, _Bookmark(first_file), own | last, known | all_before, lambda _: None)
        ) as drafts,
    ):
        async for draft in drafts:
            # A server numbers its own write above all that it has, so a higher number was logged after `last`.
            if draft.gtid == str(last) or (is_first and not last.reaches(GtidSet.parse(draft.gtid))):
                break
            is_first = False
            found = found or (draft.gtid if draft.finish(heartbeat_table).effect == "data" else None)
    return found


@contextlib.asynccontextmanager
async def _deadline() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(DEADLINE):
            yield
    except TimeoutError:
        raise ServerError("error", f"its binlogs could not be read within {DEADLINE} s") from None


async def where_to_begin(session: Dialect, gtids: GtidSet, known: GtidSet) -> tuple[str, GtidSet]:
    """Return the binlog file that holds the first of `gtids`, and the part of `gtids` that has been purged."""

    def part_in(before: GtidSet) -> GtidSet:
        return before.in_streams_of(gtids) - known if gtids.flavor == "mariadb" else before & gtids

    starts = await session.binlog_starts()
    purged = part_in(starts[0][1])
    return [name for name, before in starts if part_in(before) == purged][-1], purged


async def _resume(session: Dialect, file: str, gtids: GtidSet, known: GtidSet) -> _Bookmark:
    """Return the bookmark to read from: a copy of the server's last one if that holds, and otherwise a new one."""
    server = await session.connection.value("SELECT CONCAT(@@hostname, ':', @@log_bin_basename)")
    start, last = _Bookmark(file, await session.start_of(file)), _bookmarks.get(server)
    if last and (last.file, last.before_file) == (file, start.before_file) and last.precedes(gtids, known):
        # Another read may still be moving it.
        copy = replace(last, highest=dict(last.highest))
        if copy.offset >= _WORTH_A_BOOKMARK and await _is_in_place(session, copy):
            start = copy
    _bookmarks[server] = start
    return start


async def _is_in_place(session: Dialect, bookmark: _Bookmark) -> bool:
    try:
        rows = await session.connection.query(
            f"SHOW BINLOG EVENTS IN {quote(bookmark.file)} FROM {bookmark.offset:d} LIMIT 1"
        )
    except ServerError as error:
        if not error.answered:
            raise
        return False
    gtid = events.text_of(*events.gtid_of(bookmark.last_passed))
    return any(gtid in row["Info"].replace("'", " ").split() for row in rows)


async def _drafts(
    session: Dialect, start: _Bookmark, gtids: GtidSet, known: GtidSet, save: Callable[[bytes], None]
) -> AsyncGenerator[events.Draft, None]:
    """Yield the wanted transactions. `start` is moved on, as far as the first of them or the end of its file."""
    if not gtids:
        return
    await session.connection.query(
        "SET @master_binlog_checksum = 'NONE', @source_binlog_checksum = 'NONE', @mariadb_slave_capability = 4"
    )
    flags = _NON_BLOCKING | (_WITH_ANNOTATIONS if gtids.flavor == "mariadb" else 0)
    # Server id 0 is no replica's, so no replica is disconnected for it.
    request = struct.pack("<IHI", start.offset, flags, 0) + start.file.encode()
    draft, unsaved_format, checksums, seen = None, b"", False, 0
    is_passing = True
    async for raw in session.connection.stream(_COM_BINLOG_DUMP, request):
        if (seen := seen + 1) % _EVENTS_BETWEEN_PAUSES == 0:
            await asyncio.sleep(0)  # Buffered packets arrive without a pause, and the watchers must not starve.
        # The wanted transactions may follow millions of others, so the others are not decoded.
        kind = events.kind_of(raw)
        if kind in events.BEGINS_TRANSACTION:
            if draft:
                yield draft
            gtid = events.gtid_of(raw)
            wanted = gtids.holds(*gtid) and not (gtids.flavor == "mariadb" and known.holds(*gtid))
            draft = events.Draft(events.text_of(*gtid), events.decode(raw, checksums).time) if wanted else None
            if is_passing := is_passing and not wanted:
                start.pass_over(raw, *gtid)
        elif kind == events.FORMAT_DESCRIPTION:
            # Each file begins with one, so a second one is the next file's.
            is_passing = is_passing and not unsaved_format
            unsaved_format, checksums = raw, events.has_checksums(raw)
        if draft and kind not in events.BETWEEN_TRANSACTIONS:
            save(unsaved_format + raw)
            unsaved_format = b""
            draft.take(events.decode(raw, checksums))
    if draft:
        yield draft


@contextlib.contextmanager
def _file(path: Path | None) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that appends to a file for `mysqlbinlog`. The file gets its name only once it is complete."""
    if path is None:
        yield lambda _: None
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.touch(0o600)
    try:
        with partial.open("wb") as file:

            def save(data: bytes) -> None:
                if file.tell() + len(data) > MOST_SAVED_BYTES:
                    raise ServerError("error", "the transactions take more than 1 GiB, too much to save")
                disk = shutil.disk_usage(path.parent)
                if disk.free - len(data) < min(_KEPT_FREE, disk.total // 10):
                    raise ServerError("error", f"the disk of {path.parent} is nearly full; make room on it")
                file.write(data)

            save(events.FILE_MAGIC)
            yield save
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
