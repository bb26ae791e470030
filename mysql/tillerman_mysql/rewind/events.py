"""The kinds of binlog event that a rewind meets, and the unpacking of compressed ones. No I/O."""

import struct
import zlib
from collections.abc import Iterator

import zstandard

from tillerman_core.rewind import CannotRewind
from tillerman_mysql.binlog_events import Event, decode
from tillerman_mysql.rewind import limits

HEADER = struct.Struct("<IBIIIH")
QUERY, XID, LOAD_DATA, TABLE_MAP, XA_PREPARE, PARTIAL_UPDATE = 2, 16, 18, 19, 38, 39
# Each is the kinds for an insert, an update and a delete. MariaDB writes version 1, and MySQL version 2.
ROWS_V1, ROWS_V2 = (23, 24, 25), (30, 31, 32)
# What goes with a statement (INSERT_ID, RAND, a user variable, the file of LOAD DATA), or shows one beside its rows.
CHANGE_NOTHING = {5, 13, 14, 9, 11, 17, 29, 160}

_TRANSACTION_PAYLOAD, _COMPRESSED_QUERY = 40, 165
_COMPRESSED_ROWS = dict(zip(range(166, 172), (*ROWS_V1, *ROWS_V2), strict=True))
_COMPRESSION_FIELD, _ZSTD = 2, 0


def packed_integer(data: bytes, at: int) -> tuple[int, int]:
    """Read a length-encoded integer. Returns it, and where it ends."""
    size = {252: 2, 253: 3, 254: 8}.get(data[at])
    if size is None:
        return data[at], at + 1
    return int.from_bytes(data[at + 1 : at + 1 + size], "little"), at + 1 + size


def pack_integer(number: int) -> bytes:
    return bytes([number]) if number < 251 else b"\xfc" + number.to_bytes(2, "little")


def bitmap_size(bits: int) -> int:
    return (bits + 7) // 8


def column_count_at(kind: int, body: bytes) -> int:
    """Where a row event has its count of columns: after the table id, the flags, and version 2's extra data."""
    return 8 if kind in ROWS_V1 else 8 + int.from_bytes(body[8:10], "little")


def is_update(kind: int) -> bool:
    return kind in (ROWS_V1[1], ROWS_V2[1])


def statement_of(body: bytes) -> tuple[str, str]:
    """The default schema and the text of a query event."""
    text_at = _statement_at(body)
    return body[text_at - 1 - body[8] : text_at - 1].decode(errors="replace"), body[text_at:].decode(errors="replace")


def _statement_at(body: bytes) -> int:
    schema_length, variables_length = struct.unpack_from("<B2xH", body, 8)
    return int(13 + variables_length + schema_length + 1)


def uncompressed(event: Event) -> Iterator[Event]:
    """Yield the events that the server would have written with compression off."""
    body = event.body
    try:
        if event.kind == _TRANSACTION_PAYLOAD:
            yield from _events_in_payload(body)
        elif event.kind == _COMPRESSED_QUERY:
            yield Event(QUERY, event.time, _inflated(body, _statement_at(body)))
        elif kind := _COMPRESSED_ROWS.get(event.kind):
            columns, bitmaps_at = packed_integer(body, column_count_at(kind, body))
            rows_at = bitmaps_at + bitmap_size(columns) * (2 if is_update(kind) else 1)
            yield Event(kind, event.time, _inflated(body, rows_at))
        else:
            yield event
    except (zlib.error, zstandard.ZstdError) as error:
        raise CannotRewind("unreadable", cause=f"a compressed event is damaged ({error})") from None


def _inflated(body: bytes, at: int) -> bytes:
    """MariaDB's log_bin_compress: one byte that gives the size of the length, the length, and a zlib stream."""
    stream_at = at + 1 + (body[at] & 7)
    length = int.from_bytes(body[at + 1 : stream_at], "big")
    _check_size(length)
    return body[:at] + zlib.decompressobj().decompress(body[stream_at:], length + 1)


def _events_in_payload(body: bytes) -> Iterator[Event]:
    """MySQL's binlog_transaction_compression: numbered fields up to a 0, and then events without checksums."""
    fields = {}
    field, at = packed_integer(body, 0)
    while field:
        length, at = packed_integer(body, at)
        fields[field], _ = packed_integer(body, at)
        field, at = packed_integer(body, at + length)
    if fields[_COMPRESSION_FIELD] != _ZSTD:
        raise CannotRewind("unreadable", cause="a transaction is compressed with something other than zstd")
    with zstandard.ZstdDecompressor().stream_reader(body[at:], read_across_frames=True) as payload:
        while header := payload.read(HEADER.size):
            size = HEADER.unpack(header)[3]
            _check_size(size)
            yield decode(header + payload.read(max(0, size - HEADER.size)), checksums=False)


def _check_size(size: int) -> None:
    if size > limits.MOST_BYTES:
        raise CannotRewind("too_large", excess=f"one compressed event holds more than {limits.MOST_BYTES >> 20} MiB")
