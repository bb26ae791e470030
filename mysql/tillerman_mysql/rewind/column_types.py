"""How many bytes a value of each column type takes in a row image. No I/O."""

from dataclasses import dataclass
from functools import cached_property

TINY, SHORT, LONG, FLOAT, DOUBLE, LONGLONG, INT24, DATE, YEAR, VARCHAR, BIT = 1, 2, 3, 4, 5, 8, 9, 10, 13, 15, 16
TIMESTAMP, DATETIME, TIME, COMPRESSED_BLOB, COMPRESSED_VARCHAR = 17, 18, 19, 140, 141
VECTOR, JSON, DECIMAL, ENUM, SET, BLOB, STRING, GEOMETRY = 242, 245, 246, 247, 248, 252, 254, 255

_FIXED_SIZES = {TINY: 1, SHORT: 2, LONG: 4, FLOAT: 4, DOUBLE: 8, LONGLONG: 8, INT24: 3, DATE: 3, YEAR: 1}
_SIZES_WITHOUT_FRACTION = {TIMESTAMP: 4, DATETIME: 5, TIME: 3}
_LIKE_BLOBS = (BLOB, COMPRESSED_BLOB, JSON, GEOMETRY, VECTOR)
# The bytes that each type has in a table map. A type that is missing here cannot be read.
METADATA_SIZES = (
    dict.fromkeys(_FIXED_SIZES, 0)
    | dict.fromkeys((FLOAT, DOUBLE, *_SIZES_WITHOUT_FRACTION, *_LIKE_BLOBS), 1)
    | dict.fromkeys((VARCHAR, COMPRESSED_VARCHAR, BIT, DECIMAL, STRING), 2)
)
_DATA_TYPES = {
    TINY: "tinyint",
    SHORT: "smallint",
    INT24: "mediumint",
    LONG: "int",
    LONGLONG: "bigint",
    FLOAT: "float",
    DOUBLE: "double",
    DECIMAL: "decimal",
    BIT: "bit",
    YEAR: "year",
    DATE: "date",
    TIME: "time",
    DATETIME: "datetime",
    TIMESTAMP: "timestamp",
    STRING: "char binary enum set inet4 inet6 uuid",
    VARCHAR: "varchar varbinary",
    BLOB: "tinyblob blob mediumblob longblob tinytext text mediumtext longtext",
    JSON: "json",
    VECTOR: "vector",
    GEOMETRY: "geometry point linestring polygon multipoint multilinestring multipolygon geomcollection"
    " geometrycollection",
}
_CODES = {name: code for code, names in _DATA_TYPES.items() for name in names.split()}


@dataclass(frozen=True)
class LoggedType:
    """A column's type as a table map gives it."""

    code: int
    metadata: bytes = b""

    def is_of(self, data_type: str, size: tuple[int, ...]) -> bool:
        """Whether a column that information_schema describes like this is logged with this type."""
        code = {COMPRESSED_BLOB: BLOB, COMPRESSED_VARCHAR: VARCHAR}.get(self.code, self.code)
        return _CODES.get(data_type) == code and size in ((), self._size)

    @property
    def _size(self) -> tuple[int, ...]:
        if self.code in (VARCHAR, COMPRESSED_VARCHAR):
            # A compressed value has a byte of its own before it.
            return (int.from_bytes(self.metadata, "little") - (self.code == COMPRESSED_VARCHAR),)
        if self.code == STRING:
            # A CHAR keeps the two high bits of its length, inverted, in the byte that otherwise says STRING.
            return ((~self.metadata[0] & 0x30) << 4 | self.metadata[1],)
        if self.code == BIT:
            return (self.metadata[1] * 8 + self.metadata[0],)
        return tuple(self.metadata)

    def end_of_value(self, data: bytes, at: int) -> int:
        length_bytes, fixed_bytes = self._layout
        return at + length_bytes + fixed_bytes + int.from_bytes(data[at : at + length_bytes], "little")

    @cached_property
    def _layout(self) -> tuple[int, int]:
        """The size of the length that comes before a value, and the size of a value that has none."""
        code, metadata = self.code, self.metadata
        if code in _FIXED_SIZES:
            return 0, _FIXED_SIZES[code]
        if code in _SIZES_WITHOUT_FRACTION:
            return 0, _SIZES_WITHOUT_FRACTION[code] + (metadata[0] + 1) // 2
        if code in _LIKE_BLOBS:
            return metadata[0], 0
        if code == BIT:
            return 0, metadata[1] + bool(metadata[0])
        if code == DECIMAL:
            precision, scale = metadata
            return 0, _size_of_digits(precision - scale) + _size_of_digits(scale)
        if code == STRING and metadata[0] in (ENUM, SET):
            return 0, metadata[1]
        is_long = self._size[0] > 255 if code == STRING else metadata[1] > 0
        return (2 if is_long else 1), 0


def _size_of_digits(digits: int) -> int:
    """DECIMAL packs nine digits into four bytes, and the rest two to a byte."""
    return digits // 9 * 4 + (digits % 9 + 1) // 2
