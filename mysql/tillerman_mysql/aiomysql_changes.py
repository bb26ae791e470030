"""Subclasses that change aiomysql's behaviour, for speed and for strict TLS."""

import ssl
from dataclasses import dataclass
from typing import Any

import aiomysql
from aiomysql.connection import MySQLResult
from pymysql.constants import CLIENT
from pymysql.protocol import MysqlPacket

_KEPT_LAYOUTS = 256
# First bytes: _NULL of a value, the others of a packet. A value that begins above _NULL has a multi-byte length.
_NULL, _END, _ERROR = 0xFB, 0xFE, 0xFF
_SMALL_PACKET = 4096


@dataclass(frozen=True)
class _Columns:
    packets: bytes
    description: Any
    converters: Any


# Parsed column definitions, by column count and first packet. Shared, so that a new connection is quick too.
_layouts: dict[tuple[int, bytes], _Columns] = {}


class _Result(MySQLResult):  # type: ignore[misc]
    async def _get_descriptions(self) -> None:
        """Read the column definitions, from a cache if possible: they are most of the bytes of a status result."""
        raw, first = self.connection, self.connection._next_seq_id
        buffer = raw._reader._buffer
        known = _layouts.get((self.field_count, bytes(buffer[: 4 + int.from_bytes(buffer[:3], "little")])))
        if known and buffer.startswith(known.packets):
            await raw._read_bytes(len(known.packets))
            raw._next_seq_id = (first + self.field_count) % 256
            if not (await raw._read_packet()).is_eof_packet():
                raise ValueError("the columns have no end")
            self.description, self.converters = known.description, known.converters
            return
        await super()._get_descriptions()
        if len(_layouts) >= _KEPT_LAYOUTS:
            _layouts.clear()
        packets = [_framed(column.get_all_data(), number) for number, column in enumerate(self.fields, first)]
        _layouts[self.field_count, packets[0]] = _Columns(b"".join(packets), self.description, self.converters)

    def _read_row_from_packet(self, packet: Any) -> tuple[object, ...]:
        """Parse a row of short values inline, because aiomysql spends three calls on each value."""
        data, at, row = packet.get_all_data(), 0, []
        for encoding, converter in self.converters:
            if at >= len(data) or data[at] > _NULL:
                return tuple(super()._read_row_from_packet(packet))
            if (length := data[at]) == _NULL:
                value, at = None, at + 1
            else:
                value, at = data[at + 1 : at + 1 + length], at + 1 + length
                value = value.decode(encoding) if encoding else value
                value = converter(value) if converter else value
            row.append(value)
        return tuple(row)


def _framed(payload: bytes, number: int) -> bytes:
    return len(payload).to_bytes(3, "little") + bytes([number % 256]) + payload


class Cursor(aiomysql.Cursor):  # type: ignore[misc]
    async def _show_warnings(self, conn: Any) -> None:
        """Saves the round trip that aiomysql spends on fetching warnings."""


class Raw(aiomysql.Connection):  # type: ignore[misc]
    _next_seq_id: int
    _ssl_context: ssl.SSLContext | None

    async def _request_authentication(self) -> None:
        if self._ssl_context and not self.server_capabilities & CLIENT.SSL:
            # aiomysql would go on without TLS.
            if self._ssl_context.verify_mode != ssl.CERT_NONE:
                raise ssl.SSLError("the server does not offer it")
            self._ssl_context = None
            self.client_flag &= ~CLIENT.SSL
        await super()._request_authentication()

    async def _read_packet(self, packet_type: Any = MysqlPacket) -> Any:
        """Read a packet. A small one that has arrived whole and in sequence is taken straight from the buffer."""
        buffer = self._reader._buffer if self._reader else b""
        end = 4 + int.from_bytes(buffer[:3], "little")
        if not 4 < end <= min(len(buffer), _SMALL_PACKET) or buffer[3] != self._next_seq_id or buffer[4] == _ERROR:
            return await super()._read_packet(packet_type)
        payload = bytes(buffer[4:end])
        del self._reader._buffer[:end]
        self._next_seq_id = (self._next_seq_id + 1) % 256
        return packet_type(payload, self._encoding)

    def take_arrived_packets(self) -> list[bytes]:
        """Take the complete packets from the buffer, up to one that is large, out of sequence, EOF or an error."""
        buffer, at, turn, payloads = bytes(self._reader._buffer), 0, self._next_seq_id, []
        while at + 4 < len(buffer):
            end = at + 4 + (buffer[at] | buffer[at + 1] << 8)
            if buffer[at + 2] or buffer[at + 3] != turn or not at + 4 < end <= len(buffer) or buffer[at + 4] >= _END:
                break
            payloads.append(buffer[at + 4 : end])
            at, turn = end, (turn + 1) % 256
        del self._reader._buffer[:at]
        self._next_seq_id = turn
        return payloads

    async def _read_query_result(self, unbuffered: bool = False) -> None:
        self._result = None
        await (result := _Result(self)).read()
        self._result, self._affected_rows = result, result.affected_rows
        if result.server_status is not None:
            self.server_status = result.server_status
