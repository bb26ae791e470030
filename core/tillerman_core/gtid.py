"""GTID sets, in MySQL's notation and in MariaDB's.

Both are held as ranges of numbers per stream. A MySQL stream is (server UUID, tag). A MariaDB stream
is (server id, domain), and since MariaDB records only the last number of each, `0-21-7` is the range
1-7 and a difference is all of a stream or none of it.

Most streams of a large set ended long ago, and are the same in every answer of every server. They are
parsed once and then shared, so that the operations here pass over them by identity.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

from tillerman_core.errors import UsageError

Flavor = Literal["mysql", "mariadb"]
Stream = tuple[str, str]

MAX_TEXT_LENGTH = 4_000_000
_NEWS_IN_A_GENERATION, _CHARACTERS_IN_A_GENERATION = 2000, MAX_TEXT_LENGTH
_MANY_STREAMS, _KEPT_DIFFERENCES = 50, 64
_MYSQL_MAX_NUMBER = 2**63 - 2
_SPACE = " \t\r\n"
_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_TAG = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,31}")
_RANGE = re.compile(r"([1-9][0-9]{0,24})(?:[ \t\r\n]*-[ \t\r\n]*([1-9][0-9]{0,24}))?")
_MARIADB_GTID = re.compile(r"([0-9]{1,10})-([0-9]{1,10})-([0-9]{1,20})")
_MARIADB_START = re.compile(r"[\s,]*[0-9]+-[0-9]+-[0-9]+\s*(,|$)|[\s,]*[0-9]{1,7}-")


class GtidError(UsageError):
    """The text is not a GTID set."""


class Ranges(tuple[tuple[int, int], ...]):
    """Intervals of transaction numbers, sorted, and neither overlapping nor adjacent."""

    @cached_property
    def text(self) -> str:
        return ":".join(str(low) if low == high else f"{low}-{high}" for low, high in self)

    @cached_property
    def size(self) -> int:
        return sum(high - low + 1 for low, high in self)


Part = tuple[Stream, Ranges]
_NONE = Ranges()


@dataclass(frozen=True)
class GtidSet:
    """An immutable set of transactions. The empty set has no flavor, and mixes with both."""

    flavor: Flavor | None = None
    streams: tuple[Part, ...] = ()

    @staticmethod
    def parse(text: str, flavor: Flavor | None = None) -> "GtidSet":
        if not text:
            return EMPTY
        if len(text) > MAX_TEXT_LENGTH:
            raise GtidError(f"a GTID set may have at most {MAX_TEXT_LENGTH:,} characters")
        return _parse(text, flavor or ("mariadb" if _MARIADB_START.match(text) else "mysql"))

    @staticmethod
    def parse_pasted(text: str) -> "GtidSet":
        """A set as people copy it. `mysql -NBe` prints each line break as a backslash and an n."""
        return GtidSet.parse(text.replace("\\n", "\n").strip(f"{_SPACE}\ufeff'\""))

    @cached_property
    def _by_stream(self) -> dict[Stream, Ranges]:
        return dict(self.streams)

    def __bool__(self) -> bool:
        return bool(self.streams)

    def __str__(self) -> str:
        return self._text

    def abridged(self, length: int = 500) -> str:
        """The set as text, cut short at `length` characters, for a record that people read."""
        return self._text if len(self._text) <= length else f"{self._text[:length]}... ({self.size():,} transactions)"

    @cached_property
    def _text(self) -> str:
        if self.flavor == "mariadb":
            # The server takes the last entry of a domain as that domain's position.
            entries = sorted((int(domain), r[-1][1], int(server)) for (server, domain), r in self.streams)
            return ",".join(f"{domain}-{server}-{number}" for domain, number, server in entries)
        by_uuid: dict[str, list[str]] = {}
        for (uuid, tag), ranges in self.streams:
            parts = by_uuid.setdefault(uuid, [uuid])
            parts += [tag, ranges.text] if tag else [ranges.text]
        return ",".join(":".join(parts) for parts in by_uuid.values())

    def __or__(self, other: "GtidSet") -> "GtidSet":
        if not (self.streams and other.streams):
            return self if self.streams else other
        flavor, mine = self._common_flavor(other), self._by_stream
        news = [part for part in other.streams if mine.get(part[0]) is not part[1]]
        return _of(flavor, sorted(_joined(dict(mine), news).items())) if news else self

    def __sub__(self, other: "GtidSet") -> "GtidSet":
        if not (self.streams and other.streams):
            return self
        if len(self.streams) < _MANY_STREAMS:
            return self._minus(other)
        if (known := _DIFFERENCES.get((id(self), id(other)))) is None:
            if len(_DIFFERENCES) >= _KEPT_DIFFERENCES:
                _DIFFERENCES.clear()
            known = _DIFFERENCES[id(self), id(other)] = self._minus(other), self, other
        return known[0]

    def _minus(self, other: "GtidSet") -> "GtidSet":
        flavor = self._common_flavor(other)
        theirs = other._by_stream
        left = [
            (stream, ranges if flavor == "mariadb" else rest)
            for stream, ranges in self.streams
            if (holes := theirs.get(stream, _NONE)) is not ranges and (rest := _subtract(ranges, holes))
        ]
        return _of(flavor, left)

    def __and__(self, other: "GtidSet") -> "GtidSet":
        return self - (self - other)

    def __le__(self, other: "GtidSet") -> bool:
        return not self - other

    def holds(self, stream: Stream, number: int) -> bool:
        ranges = self._by_stream.get(stream, _NONE)
        after = bisect_right(ranges, (number, 2**64))
        return after > 0 and number <= ranges[after - 1][1]

    def reaches(self, other: "GtidSet") -> bool:
        """Whether a server at this point of one shared history has got as far as `other`.

        A MariaDB receiver reports only the last GTID of each domain, so there the numbers decide.
        Take errant transactions out of both sides first.
        """
        if not other.streams:
            return True
        if self._common_flavor(other) != "mariadb":
            return other <= self
        mine = self._last_by_domain
        return all(mine.get(domain, 0) >= last for domain, last in other._last_by_domain.items())

    def without_origins(self, origins: Iterable[str]) -> "GtidSet":
        """Leave out what was first written on these servers: UUIDs, or MariaDB server ids."""
        dropped = set(origins)
        return _of(self.flavor, [part for part in self.streams if part[0][0] not in dropped])

    def of_origins(self, origins: Iterable[str]) -> "GtidSet":
        wanted = set(origins)
        return _of(self.flavor, [part for part in self.streams if part[0][0] in wanted])

    def origins(self) -> set[str]:
        return {origin for (origin, _), _ in self.streams}

    def domains(self) -> set[str]:
        return set(self._last_by_domain) if self.flavor == "mariadb" else set()

    def in_domains(self, domains: set[str]) -> "GtidSet":
        return _of(self.flavor, [part for part in self.streams if part[0][1] in domains])

    def in_streams_of(self, other: "GtidSet") -> "GtidSet":
        return _of(self.flavor, [part for part in self.streams if part[0] in other._by_stream])

    def reached_by(self, position: "GtidSet") -> "GtidSet":
        """The MariaDB streams that end at or before `position`."""
        return _of(self.flavor, [part for part in self.streams if position.reaches(_of(self.flavor, [part]))])

    def size(self) -> int:
        """How many transactions. For MariaDB, the sum of each domain's last number."""
        return self._size

    @cached_property
    def _size(self) -> int:
        if self.flavor == "mariadb":
            return sum(self._last_by_domain.values())
        return sum(ranges.size for _, ranges in self.streams)

    def first_of_each_stream(self) -> frozenset[str]:
        return frozenset(f"{origin}:{tag}:{ranges[0][0]}" for (origin, tag), ranges in self.streams)

    def intervals(self) -> int:
        return sum(len(ranges) for _, ranges in self.streams)

    def each_mysql_gtid(self) -> Iterator[str]:
        for (uuid, tag), ranges in self.streams:
            prefix = f"{uuid}:{tag}" if tag else uuid
            for low, high in ranges:
                yield from (f"{prefix}:{number}" for number in range(low, high + 1))

    @cached_property
    def _last_by_domain(self) -> dict[str, int]:
        last: dict[str, int] = {}
        for (_, domain), ranges in self.streams:
            last[domain] = max(last.get(domain, 0), ranges[-1][1])
        return last

    def _common_flavor(self, other: "GtidSet") -> Flavor | None:
        if self.flavor and other.flavor and self.flavor != other.flavor:
            raise GtidError("one GTID set is MySQL's and the other is MariaDB's; give two of one kind")
        return self.flavor or other.flavor


EMPTY = GtidSet()
# One decision subtracts the same large sets many times. Both are kept with the result, so that their ids stay theirs.
_DIFFERENCES: dict[tuple[int, int], tuple[GtidSet, GtidSet, GtidSet]] = {}


class _Elements:
    """Caches each parsed comma-separated element of a GTID set, and forgets those unused for a generation."""

    def __init__(self, read: Callable[[str], Iterator[tuple[Stream, tuple[int, int]]]]) -> None:
        self._read = read
        self._young: dict[str, list[Part]] = {}
        self._old: dict[str, list[Part]] = {}
        self._news = self._characters = 0

    def parts_of(self, text: str) -> list[Part]:
        if self._news > _NEWS_IN_A_GENERATION or self._characters > _CHARACTERS_IN_A_GENERATION:
            self._old, self._young, self._news, self._characters = self._young, {}, 0, 0
        return [part for piece in text.split(",") if (element := piece.strip(_SPACE)) for part in self._parts(element)]

    def _parts(self, element: str) -> list[Part]:
        if (parts := self._young.get(element)) is not None:
            return parts
        if (parts := self._old.get(element)) is None:
            streams: dict[Stream, list[tuple[int, int]]] = {}
            for stream, numbers in self._read(element):
                streams.setdefault(stream, []).append(numbers)
            parts = [(stream, _merge(numbers)) for stream, numbers in streams.items()]
            self._news += 1
        self._young[element] = parts
        self._characters += len(element)
        return parts


@lru_cache(maxsize=8)
def _parse(text: str, flavor: Flavor) -> GtidSet:
    return _of(flavor, sorted(_joined({}, _ELEMENTS[flavor].parts_of(text)).items()))


def _of(flavor: Flavor | None, parts: list[Part]) -> GtidSet:
    return GtidSet(flavor, tuple(parts)) if parts else EMPTY


def _joined(streams: dict[Stream, Ranges], parts: Iterable[Part]) -> dict[Stream, Ranges]:
    more: dict[Stream, list[tuple[int, int]]] = {}
    for stream, ranges in parts:
        if streams.setdefault(stream, ranges) is not ranges:
            more.setdefault(stream, []).extend(ranges)
    return streams | {stream: _merge([*streams[stream], *numbers]) for stream, numbers in more.items()}


def _merge(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], high))
        else:
            merged.append((low, high))
    return Ranges(merged)


def _subtract(ranges: Ranges, holes: Ranges) -> Ranges:
    if not holes:
        return ranges
    if ranges == holes:
        return _NONE
    left = []
    index = 0
    for low, high in ranges:
        while index < len(holes) and holes[index][0] <= high:
            hole_low, hole_high = holes[index]
            if hole_low > low:
                left.append((low, hole_low - 1))
            low = max(low, hole_high + 1)
            if hole_high > high:
                break  # This hole may cut the next range too.
            index += 1
        if low <= high:
            left.append((low, high))
    return Ranges(left)


def _read_mysql(element: str) -> Iterator[tuple[Stream, tuple[int, int]]]:
    uuid, *parts = (part.strip(_SPACE) for part in element.split(":"))
    if not _UUID.fullmatch(uuid):
        raise _malformed(uuid, "is neither a server UUID nor a MariaDB GTID")
    tag = ""
    for part in parts:
        if _TAG.fullmatch(part):
            tag = part.lower()
        elif match := _RANGE.fullmatch(part):
            low, high = int(match[1]), int(match[2] or match[1])
            if high < low:
                raise _malformed(part, "ends before it starts")
            if high > _MYSQL_MAX_NUMBER:
                raise _malformed(part, f"is above the largest number, {_MYSQL_MAX_NUMBER}")
            yield (uuid.lower(), tag), (low, high)
        elif part:
            raise _malformed(part, "is neither a tag nor a range of numbers from 1 up")
        else:
            raise _malformed(element, "has a colon with nothing after it")


def _read_mariadb(element: str) -> Iterator[tuple[Stream, tuple[int, int]]]:
    match = _MARIADB_GTID.fullmatch(element)
    if not match:
        raise _malformed(element, "is not DOMAIN-SERVER-NUMBER")
    domain, server, number = map(int, match.groups())
    if max(domain, server) >= 2**32 or number >= 2**64:
        raise _malformed(element, "has a number that is too large")
    if number:
        yield (str(server), str(domain)), (1, number)


def _malformed(part: str, fault: str) -> GtidError:
    shown = part if len(part) <= 60 else part[:57] + "..."
    return GtidError(
        f"malformed GTID set: {shown!r} {fault}. Write UUID:1-5:8,UUID:tag:1-3 for MySQL, or 0-1-100,1-2-5 for MariaDB"
    )


_ELEMENTS = {"mysql": _Elements(_read_mysql), "mariadb": _Elements(_read_mariadb)}
