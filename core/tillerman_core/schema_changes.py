"""Recognises pt-online-schema-change and gh-ost. Neither survives a change of primary."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

PT, GH_OST = "pt-online-schema-change", "gh-ost"
# Each tool copies `orders` into a table such as `_orders_new`.
_COPIES = {PT: re.compile(r"_.+_new"), GH_OST: re.compile(r"_.+_gho")}


@dataclass(frozen=True)
class OnlineSchemaChange:
    tool: str
    # The table into which it copies.
    copy: str
    # If False, the tool is paused, or the table is left over from a run that was killed.
    seen_at_work: bool = False


def by_their_tables(tables: Collection[tuple[str, str]]) -> list[OnlineSchemaChange]:
    """The schema changes that these tables point to by their names. Each table is a pair of schema and name."""
    return [
        OnlineSchemaChange(tool, f"`{schema}`.`{name}`")
        for schema, name in sorted(tables)
        for tool, pattern in _COPIES.items()
        if pattern.fullmatch(name)
    ]


def with_those_at_work(changes: list[OnlineSchemaChange], statements: Collection[str]) -> list[OnlineSchemaChange]:
    """Mark the changes whose copy table a statement names. Both tools write it with its schema, in backquotes."""
    return [
        replace(change, seen_at_work=change.seen_at_work or any(change.copy in statement for statement in statements))
        for change in changes
    ]
