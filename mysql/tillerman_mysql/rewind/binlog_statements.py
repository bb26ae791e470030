"""Writes row changes as BINLOG statements, in the form that mysqlbinlog prints. No I/O."""

import base64
import itertools
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tillerman_mysql.binlog_events import has_checksums
from tillerman_mysql.rewind import events
from tillerman_mysql.rewind.column_types import LoggedType
from tillerman_mysql.rewind.row_events import NO_FOREIGN_KEY_CHECKS, Image, RowChange
from tillerman_mysql.rewind.tables import TableName

# A statement is closed once its rows take this many bytes.
FULL_STATEMENT = 64 << 10
# Each statement maps one table and ends, so one id serves for all.
_TABLE_ID = (1).to_bytes(6, "little")
# A table that is mapped as having had triggers runs none, even under MariaDB's slave_run_triggers_for_rbr = YES.
_EXACT_BIT_LENGTHS, _MARIADB_HAD_TRIGGERS = 1, 1 << 14
_END_OF_STATEMENT, _MARIADB_NO_CHECK_CONSTRAINTS = 1, 128


@dataclass(frozen=True)
class BinlogWriter:
    # The server's own event, which says how the others are laid out.
    format_description: bytes
    is_mariadb: bool

    def opening(self) -> list[str]:
        """The statements that a session needs before any other BINLOG statement."""
        # On MySQL a format description leaves gtid_next undecided, and gtid_mode = ON refuses the next write.
        return [_statement(self.format_description), *["SET gtid_next = AUTOMATIC"] * (not self.is_mariadb)]

    def statements(self, table: TableName, types: Sequence[LoggedType], changes: Iterable[RowChange]) -> Iterator[str]:
        """Statements that make `changes` in order. With foreign key checks off, nothing cascades."""
        flags = _EXACT_BIT_LENGTHS | (_MARIADB_HAD_TRIGGERS if self.is_mariadb else 0)
        table_map = self._event(events.TABLE_MAP, _table_map(table, types, flags))
        for (kind, columns), alike in itertools.groupby(changes, self._kind_and_columns):
            rows = bytearray()
            for change in alike:
                rows += b"".join(map(_packed, change.images))
                if len(rows) >= FULL_STATEMENT:
                    yield _statement(table_map + self._row_event(kind, len(types), columns, rows))
                    rows.clear()
            if rows:
                yield _statement(table_map + self._row_event(kind, len(types), columns, rows))

    def _kind_and_columns(self, change: RowChange) -> tuple[int, list[list[int]]]:
        insert, update, delete = events.ROWS_V1 if self.is_mariadb else events.ROWS_V2
        kind = insert if change.before is None else delete if change.after is None else update
        return kind, [list(image) for image in change.images]

    def _row_event(self, kind: int, count: int, columns_of_each_image: list[list[int]], rows: bytearray) -> bytes:
        flags = _END_OF_STATEMENT | NO_FOREIGN_KEY_CHECKS | (_MARIADB_NO_CHECK_CONSTRAINTS if self.is_mariadb else 0)
        no_extra_data = b"" if kind in events.ROWS_V1 else struct.pack("<H", 2)
        bitmaps = b"".join(_bitmap(columns, count) for columns in columns_of_each_image)
        head = _TABLE_ID + struct.pack("<H", flags) + no_extra_data + events.pack_integer(count)
        return self._event(kind, head + bitmaps + rows)

    def _event(self, kind: int, body: bytes) -> bytes:
        time, _, server_id, *_ = events.HEADER.unpack_from(self.format_description)
        checksum_size = 4 if has_checksums(self.format_description) else 0
        event = events.HEADER.pack(time, kind, server_id, events.HEADER.size + len(body) + checksum_size, 0, 0) + body
        return event + struct.pack("<I", zlib.crc32(event))[:checksum_size]


def _statement(binlog_events: bytes) -> str:
    return f"BINLOG '{base64.b64encode(binlog_events).decode()}'"


def _table_map(table: TableName, types: Sequence[LoggedType], flags: int) -> bytes:
    metadata = b"".join(column.metadata for column in types)
    names = (table.schema.encode(), table.name.encode())
    return b"".join(
        [
            _TABLE_ID + struct.pack("<H", flags),
            *(bytes([len(name)]) + name + b"\0" for name in names),
            events.pack_integer(len(types)) + bytes(column.code for column in types),
            events.pack_integer(len(metadata)) + metadata,
            _bitmap(range(len(types)), len(types)),  # Which columns may be NULL.
        ]
    )


def _packed(image: Image) -> bytes:
    nulls = (bit for bit, value in enumerate(image.values()) if value is None)
    return _bitmap(nulls, len(image)) + b"".join(filter(None, image.values()))


def _bitmap(set_bits: Iterable[int], bits: int) -> bytes:
    return sum(1 << bit for bit in set_bits).to_bytes(events.bitmap_size(bits), "little")
