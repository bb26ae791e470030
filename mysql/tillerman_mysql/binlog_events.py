"""Decodes just enough of binlog events to say what a transaction was. No I/O."""

import struct
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache

from tillerman_core.gtid import Stream
from tillerman_core.transactions import Transaction, effect_of, safe_to_show

FILE_MAGIC = b"\xfebin"
FORMAT_DESCRIPTION = 15
ROTATE = 4
_QUERY, _TABLE_MAP, _ROWS_QUERY, _ANNOTATE_ROWS = 2, 19, 29, 160
_GTID, _TAGGED_GTID, _MARIADB_GTID = 33, 42, 162
BEGINS_TRANSACTION = {_GTID, _TAGGED_GTID, _MARIADB_GTID}
# Stop, rotate, format, heartbeats, previous GTIDs; MariaDB's checkpoint, GTID list and start of encryption.
BETWEEN_TRANSACTIONS = {3, ROTATE, FORMAT_DESCRIPTION, 27, 41, 35, 161, 163, 164}
# LOAD DATA, a compressed transaction, and MariaDB's compressed statement.
_UNREADABLE = {18: "LOAD DATA", 40: "(compressed)", 165: "(compressed)"}
_HEADER = struct.Struct("<IBIIIH")
_CHECKSUM_BYTES = 4
_MOST_NAMES = 20


@dataclass(frozen=True)
class Event:
    kind: int
    time: int
    body: bytes


def has_checksums(format_description: bytes) -> bool:
    return format_description[-_CHECKSUM_BYTES - 1] == 1


def decode(raw: bytes, checksums: bool) -> Event:
    time, kind, *_ = _HEADER.unpack_from(raw)
    return Event(kind, time, raw[_HEADER.size : -_CHECKSUM_BYTES if checksums else None])


def kind_of(raw: bytes) -> int:
    return raw[4]


def offset_of(raw: bytes) -> int:
    """Where in its file the event begins."""
    _, _, _, size, end, _ = _HEADER.unpack_from(raw)
    return int(end - size)


def gtid_of(raw: bytes) -> tuple[Stream, int]:
    """Return the stream and the transaction number of a GTID event."""
    if kind_of(raw) == _GTID:
        source, number = struct.unpack_from("<x16sq", raw, _HEADER.size)
        return (_uuid(source), ""), number
    if kind_of(raw) == _MARIADB_GTID:
        server_id, number, domain = struct.unpack_from("<5xI10xQI", raw)
        return (str(server_id), str(domain)), number
    return _tagged_gtid(raw[_HEADER.size :])


def text_of(stream: Stream, number: int) -> str:
    origin, part = stream
    return f"{part}-{origin}-{number}" if origin.isdigit() else ":".join(filter(None, (origin, part, str(number))))


@lru_cache(maxsize=64)
def _uuid(source: bytes) -> str:
    return str(uuid.UUID(bytes=source))


def _tagged_gtid(body: bytes) -> tuple[Stream, int]:
    at = 0

    def number() -> int:
        # The count of low one-bits in the first byte says how many more bytes follow.
        nonlocal at
        size = (~body[at] & (body[at] + 1)).bit_length()
        start, at = at, at + size
        return int.from_bytes(body[start:at], "little") >> min(size, 8)

    # Three numbers head the message, and each field has its own number before it. Field 0 is the flags.
    for _ in range(6):
        number()
    source = _uuid(bytes(number() for _ in range(16)))
    _, signed, _, length = number(), number(), number(), number()
    return (source, body[at : at + length].decode()), signed >> 1


@dataclass
class Draft:
    """A transaction whose events are still arriving."""

    gtid: str
    time: int
    tables: list[str] = field(default_factory=list)
    # Statements that were logged in place of rows, and those that only explain rows.
    logged: list[str] = field(default_factory=list)
    shown: list[str] = field(default_factory=list)

    def take(self, event: Event) -> None:
        body = event.body
        if event.kind == _TABLE_MAP:
            table_at = 10 + body[8]
            name = (body[9 : table_at - 1] + b"." + body[table_at + 1 : table_at + 1 + body[table_at]]).decode(
                errors="replace"
            )
            if name not in self.tables and len(self.tables) < _MOST_NAMES:
                self.tables.append(name)
        elif event.kind == _QUERY:
            schema_length, variables_length = struct.unpack_from("<B2xH", body, 8)
            text = body[13 + variables_length + schema_length + 1 :]
            if text not in (b"BEGIN", b"COMMIT"):
                self._note(text, self.logged, self.shown)
        elif event.kind in (_ROWS_QUERY, _ANNOTATE_ROWS):
            self._note(body[1:] if event.kind == _ROWS_QUERY else body, self.shown)
        elif event.kind in _UNREADABLE:
            self._note(_UNREADABLE[event.kind].encode(), self.logged, self.shown)

    def finish(self, heartbeat_table: str) -> Transaction:
        effect = effect_of(self.tables, self.logged, heartbeat_table)
        return Transaction(
            self.gtid, datetime.fromtimestamp(self.time, UTC), tuple(self.tables), tuple(self.shown), effect
        )

    @staticmethod
    def _note(text: bytes, *lists: list[str]) -> None:
        for listed in lists:
            if len(listed) < _MOST_NAMES:
                listed.append(safe_to_show(text[:4096].decode(errors="replace")))
