"""Collects the row changes that are to be undone, and refuses what cannot be. No I/O."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from tillerman_core.rewind import CannotRewind
from tillerman_mysql.binlog_events import Event
from tillerman_mysql.rewind import events, limits, logged_statements, row_events
from tillerman_mysql.rewind.column_types import LoggedType
from tillerman_mysql.rewind.row_events import Image, RowChange
from tillerman_mysql.rewind.tables import ForeignKey, Table, TableName

_ROW_EVENTS = {*events.ROWS_V1, *events.ROWS_V2, events.PARTIAL_UPDATE}
LoggedKey = tuple[bytes | None, ...]


@dataclass
class RowHistory:
    """The row with one primary key. None means that there was no such row."""

    any_image: Image
    first: Image | None
    last: Image | None


@dataclass
class TableChanges:
    table: Table
    types: tuple[LoggedType, ...]
    foreign_keys: Sequence[ForeignKey]
    # Oldest first.
    changes: list[RowChange] = field(default_factory=list)
    rows: dict[LoggedKey, RowHistory] = field(default_factory=dict)
    # In bytes.
    largest_change: int = 0

    def add(self, gtid: str, change: RowChange, could_cascade: bool) -> None:
        name = str(self.table.name)
        if any(position not in image for image in change.images for position in self.table.stored):
            raise CannotRewind("row_image", gtid=gtid, table=name)
        for foreign_key in self.foreign_keys if could_cascade else ():
            if _sets_off(foreign_key, change):
                raise CannotRewind("cascade", gtid=gtid, table=name, foreign_key=foreign_key.name)
        if change.before is not None:
            self._follow(change.before, was=change.before, becomes=None)
        if change.after is not None:
            self._follow(change.after, was=None, becomes=change.after)
        self.changes.append(change)
        size = sum(len(value) for image in change.images for value in image.values() if value)
        self.largest_change = max(self.largest_change, size)

    def has_a_row_of(self, change: RowChange) -> bool:
        # A minimal after-image leaves out the columns that stayed as they were.
        images = [change.before or {}, (change.before or {}) | (change.after or {})]
        return any(self._key_of(image) in self.rows for image in images)

    def _follow(self, image: Image, was: Image | None, becomes: Image | None) -> None:
        history = self.rows.setdefault(self._key_of(image), RowHistory(image, first=was, last=was))
        # Only a row's last after-image can be checked against the table. Each earlier one is checked here.
        if self._stored_values(history.last) != self._stored_values(was):
            raise CannotRewind("row_changed", table=str(self.table.name))
        history.last = becomes

    def _key_of(self, image: Image) -> LoggedKey:
        return tuple(image.get(position) for position in self.table.primary_key)

    def _stored_values(self, image: Image | None) -> list[bytes | None] | None:
        return None if image is None else [image[position] for position in self.table.stored]


def _sets_off(foreign_key: ForeignKey, change: RowChange) -> bool:
    if change.before is None:
        return False
    if change.after is None:
        return foreign_key.acts_on_delete
    return any(change.before.get(column) != change.after.get(column) for column in foreign_key.followed_columns)


class Changes:
    """Takes a binlog's events in order, from the first transaction that is to be undone to the end."""

    def __init__(self, heartbeat_table: str) -> None:
        self.tables: dict[TableName, TableChanges] = {}
        self.transactions = self.row_changes = 0
        self.skips_housekeeping = False
        self.digest = hashlib.sha256()
        self._heartbeat_table = heartbeat_table
        self._bytes = self._values = 0
        self._gtid, self._is_to_be_undone, self._is_open = "", False, False
        # The current transaction's table ids. None is for a table whose rows do not matter.
        self._mapped: dict[bytes, TableChanges | None] = {}

    def begin(self, gtid: str, event: Event, *, is_to_be_undone: bool) -> None:
        self.end()
        self._gtid, self._is_to_be_undone, self._is_open = gtid, is_to_be_undone, True
        if is_to_be_undone:
            self.transactions += 1
            self._count(event)

    def end(self) -> None:
        if self._is_open and self._is_to_be_undone:
            raise CannotRewind("unreadable", cause=f"{self._gtid} has no end")
        self._mapped.clear()

    def unknown_table_in(self, event: Event) -> TableName | None:
        """The table whose definition `add_table` has to be given before this event is taken."""
        if event.kind != events.TABLE_MAP or not self._is_to_be_undone:
            return None
        name = row_events.table_name_in(event)
        return None if name in self.tables or logged_statements.is_housekeeping(name, self._heartbeat_table) else name

    def add_table(self, table: Table, foreign_keys: Sequence[ForeignKey], table_map: Event) -> None:
        if len(self.tables) >= limits.MOST_TABLES:
            raise CannotRewind("too_large", excess=f"they use more than {limits.MOST_TABLES} tables")
        self.tables[table.name] = TableChanges(table, row_events.types_in(table_map), foreign_keys)

    @property
    def changed_tables(self) -> list[TableChanges]:
        """A statement also maps the tables that its triggers might have written to, and did not."""
        return [table for table in self.tables.values() if table.changes]

    def take(self, event: Event) -> None:
        if self._is_to_be_undone:
            self._count(event)
        if event.kind == events.TABLE_MAP:
            self._take_table_map(event)
        elif event.kind in _ROW_EVENTS:
            self._take_rows(event)
        elif event.kind == events.QUERY:
            self._take_statement(*events.statement_of(event.body))
        elif event.kind == events.LOAD_DATA:
            self._take_statement("", "LOAD DATA")
        elif event.kind == events.XA_PREPARE:
            self._take_statement("", "XA PREPARE")
        elif event.kind == events.XID:
            self._is_open = False
        elif event.kind not in events.CHANGE_NOTHING:
            raise CannotRewind("unreadable", cause=f"{self._gtid} has an event of the unknown type {event.kind}")

    def _count(self, event: Event) -> None:
        self._bytes += len(event.body)
        if self._bytes > limits.MOST_BYTES:
            raise CannotRewind("too_large", excess=f"their events take more than {limits.MOST_BYTES >> 20} MiB")
        self.digest.update(event.time.to_bytes(4, "little") + event.body)

    def _take_table_map(self, event: Event) -> None:
        table = self.tables.get(row_events.table_name_in(event))
        if table and row_events.types_in(event) != table.types:
            raise CannotRewind("table_altered", table=str(table.table.name), evidence=f"{self._gtid} has other columns")
        self._mapped[row_events.table_id_of(event)] = table

    def _take_rows(self, event: Event) -> None:
        table = self._mapped[row_events.table_id_of(event)]
        if table is None:
            self.skips_housekeeping |= self._is_to_be_undone
        elif self._is_to_be_undone:
            self._take_rows_to_undo(table, event)
        elif table.changes and event.kind == events.PARTIAL_UPDATE:
            raise CannotRewind("later_statement", gtid=self._gtid)
        elif table.changes and any(map(table.has_a_row_of, row_events.changes_in(event, table.types))):
            raise CannotRewind("later_change", gtid=self._gtid, table=str(table.table.name))

    def _take_rows_to_undo(self, table: TableChanges, event: Event) -> None:
        if not table.changes:
            _check_table(self._gtid, table.table, table.types)
        if event.kind == events.PARTIAL_UPDATE:
            raise CannotRewind("partial_json", gtid=self._gtid, table=str(table.table.name))
        for change in row_events.changes_in(event, table.types):
            self.row_changes += 1
            if self.row_changes > limits.MOST_ROW_CHANGES:
                raise CannotRewind("too_large", excess=f"they change more than {limits.MOST_ROW_CHANGES:,} rows")
            self._values += sum(map(len, change.images))
            if self._values > limits.MOST_VALUES:
                raise CannotRewind("too_large", excess=f"their rows hold more than {limits.MOST_VALUES:,} values")
            table.add(self._gtid, change, could_cascade=row_events.had_foreign_key_checks(event))

    def _take_statement(self, default_schema: str, statement: str) -> None:
        kind = logged_statements.kind_of(statement, default_schema, self._heartbeat_table)
        verb = logged_statements.verb_of(statement)
        self._is_open = verb in ("BEGIN", "SAVEPOINT")
        if not self._is_to_be_undone:
            self._check_later_statement(kind, statement)
        elif kind == "housekeeping":
            self.skips_housekeeping = True
        elif kind == "xa":
            raise CannotRewind("xa", gtid=self._gtid)
        elif kind == "rollback":
            raise CannotRewind("partial_rollback", gtid=self._gtid)
        elif kind in ("dml", "ddl"):
            raise CannotRewind("ddl" if kind == "ddl" else "statement_format", gtid=self._gtid, verb=verb)

    def _check_later_statement(self, kind: logged_statements.StatementKind, statement: str) -> None:
        for changed in self.changed_tables:
            # Through a view or a trigger, a statement can write to a table that it does not name.
            if kind == "dml":
                raise CannotRewind("later_statement", gtid=self._gtid)
            if kind == "ddl" and logged_statements.may_drop_a_foreign_key(statement):
                raise CannotRewind("foreign_key_dropped", gtid=self._gtid)
            if kind == "ddl" and logged_statements.may_name(statement, changed.table.name):
                evidence = f"{self._gtid} ({logged_statements.verb_of(statement)}) names it"
                raise CannotRewind("table_altered", table=str(changed.table.name), evidence=evidence)


def _check_table(gtid: str, table: Table, types: Sequence[LoggedType]) -> None:
    name = str(table.name)
    if table.table_type == "SEQUENCE":
        raise CannotRewind("sequence", gtid=gtid, table=name)
    if table.table_type == "SYSTEM VERSIONED":
        raise CannotRewind("system_versioned", gtid=gtid, table=name)
    if table.engine != "InnoDB":
        raise CannotRewind("not_innodb", gtid=gtid, table=name, engine=table.engine)
    if not table.primary_key:
        raise CannotRewind("no_primary_key", gtid=gtid, table=name)
    if len(types) != len(table.columns) + table.hash_columns:
        evidence = f"it has {len(table.columns)} columns, and the binlog has {len(types) - table.hash_columns}"
        raise CannotRewind("table_altered", table=name, evidence=evidence)
    for column, logged in zip(table.columns, types, strict=False):
        if not logged.is_of(column.data_type, column.size):
            raise CannotRewind("table_altered", table=name, evidence=f"the column {column.name} had another type")
