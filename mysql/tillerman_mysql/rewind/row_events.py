"""Cuts table maps and row events into their parts. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from tillerman_core.rewind import CannotRewind
from tillerman_mysql.binlog_events import Event
from tillerman_mysql.rewind import events
from tillerman_mysql.rewind.column_types import METADATA_SIZES, LoggedType
from tillerman_mysql.rewind.tables import TableName

NO_FOREIGN_KEY_CHECKS = 2
# The logged columns of a row, by position from 0, each as the bytes that were logged, or None for NULL.
Image = dict[int, bytes | None]


@dataclass(frozen=True)
class RowChange:
    """An insert has no before-image, and a delete has no after-image."""

    before: Image | None
    after: Image | None

    @property
    def images(self) -> list[Image]:
        return [image for image in (self.before, self.after) if image is not None]

    def reversed(self) -> "RowChange":
        return RowChange(before=self.after, after=self.before)


def table_id_of(event: Event) -> bytes:
    return event.body[:6]


def had_foreign_key_checks(event: Event) -> bool:
    return not event.body[6] & NO_FOREIGN_KEY_CHECKS


def table_name_in(table_map: Event) -> TableName:
    return _name_and_end(table_map.body)[0]


def _name_and_end(body: bytes) -> tuple[TableName, int]:
    table_at = 10 + body[8]
    end = table_at + body[table_at] + 2
    return TableName(body[9 : table_at - 1].decode(), body[table_at + 1 : end - 1].decode()), end


def types_in(table_map: Event) -> tuple[LoggedType, ...]:
    body = table_map.body
    name, at = _name_and_end(body)
    count, codes_at = events.packed_integer(body, at)
    _, at = events.packed_integer(body, codes_at + count)
    types = []
    for code in body[codes_at : codes_at + count]:
        if code not in METADATA_SIZES:
            raise CannotRewind("column_type", table=str(name), code=str(code))
        types.append(LoggedType(code, body[at : at + METADATA_SIZES[code]]))
        at += METADATA_SIZES[code]
    return tuple(types)


def changes_in(event: Event, types: Sequence[LoggedType]) -> list[RowChange]:
    body = event.body
    count, at = events.packed_integer(body, events.column_count_at(event.kind, body))
    columns_of_each_image = []
    for _ in range(2 if events.is_update(event.kind) else 1):
        bitmap, at = _bitmap(body, at, count)
        columns_of_each_image.append([column for column in range(count) if bitmap >> column & 1])
    is_insert = event.kind in (events.ROWS_V1[0], events.ROWS_V2[0])
    changes = []
    while at < len(body) and any(columns_of_each_image):
        images: list[Image | None] = [None] if is_insert else []
        for columns in columns_of_each_image:
            image, at = _image(body, at, columns, types)
            images.append(image)
        changes.append(RowChange(images[0], images[1] if len(images) > 1 else None))
    if at != len(body):
        raise CannotRewind("unreadable", cause="a row event does not match its table map")
    return changes


def _bitmap(body: bytes, at: int, bits: int) -> tuple[int, int]:
    end = at + events.bitmap_size(bits)
    return int.from_bytes(body[at:end], "little"), end


def _image(body: bytes, at: int, columns: list[int], types: Sequence[LoggedType]) -> tuple[Image, int]:
    nulls, at = _bitmap(body, at, len(columns))
    image: Image = {}
    for bit, column in enumerate(columns):
        if nulls >> bit & 1:
            image[column] = None
        else:
            start, at = at, types[column].end_of_value(body, at)
            image[column] = body[start:at]
    return image, at
