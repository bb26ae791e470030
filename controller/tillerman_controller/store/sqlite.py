"""The store as one SQLite file, used by one controller at a time."""

import asyncio
import fcntl
import shutil
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tillerman_controller.model.events import Event, StoredEvent
from tillerman_controller.model.operation import Operation
from tillerman_controller.model.records import AlerterState, Call, Incident, KeptAnswer
from tillerman_controller.model.state import ClusterState
from tillerman_controller.store.interface import (
    FORMAT_VERSION,
    KEPT_CALLS,
    KEPT_EVENTS,
    KEPT_OPERATIONS,
    Contents,
    Page,
    StoreError,
)
from tillerman_controller.store.migration import read_state
from tillerman_controller.store.primary_gtids import SavedGtids, gtids_of, with_gtids
from tillerman_controller.store.serialising import Kept, from_json, to_json

_SCHEMA = """
CREATE TABLE IF NOT EXISTS clusters (name TEXT PRIMARY KEY, version INTEGER NOT NULL, state TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS primary_gtids (cluster TEXT PRIMARY KEY, gtids TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS operations (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, operation TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS operations_by_cluster ON operations (json_extract(operation, '$.cluster'), number);
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY AUTOINCREMENT, cluster TEXT NOT NULL, time TEXT NOT NULL, event TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS events_by_cluster ON events (cluster, id);
CREATE TABLE IF NOT EXISTS desks (cluster TEXT PRIMARY KEY, desk TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS incidents (id INTEGER PRIMARY KEY, cluster TEXT NOT NULL, incident TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS incidents_by_cluster ON incidents (cluster, id);
CREATE TABLE IF NOT EXISTS calls (
    id INTEGER PRIMARY KEY AUTOINCREMENT, cluster TEXT, call TEXT NOT NULL, key TEXT UNIQUE, answer TEXT
);
CREATE INDEX IF NOT EXISTS calls_by_cluster ON calls (cluster, id);
"""
_LOAD = """
SELECT state, gtids, version, (SELECT user_version FROM pragma_user_version)
FROM clusters LEFT JOIN primary_gtids ON cluster = name WHERE name = ?
"""
# In a row that keeps its length, SQLite writes only the pages that differ.
_SAVE_GTIDS = "INSERT INTO primary_gtids VALUES (?, ?) ON CONFLICT (cluster) DO UPDATE SET gtids = excluded.gtids"
_REAL_OPERATIONS = """(
    SELECT number AS id, json_extract(operation, '$.cluster') AS cluster, operation FROM operations
    WHERE NOT json_extract(operation, '$.dry_run')
)"""

_ROOM_FOR_A_FAILOVER = 256 << 10

Result = TypeVar("Result")


class _Reader:
    def __init__(self, path: Path) -> None:
        self.db = sqlite3.connect(path, check_same_thread=False)
        self.thread = ThreadPoolExecutor(max_workers=1)


class SqliteStore:
    def __init__(self, path: Path, only_to_read: bool = False) -> None:
        self._path = path
        self._saved_gtids = SavedGtids()
        # One thread, so that a slow disk holds up no watcher and calls keep their order.
        self._thread = ThreadPoolExecutor(max_workers=1)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = path.with_name(path.name + ".lock").open("w")
            if not only_to_read:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._prepare(only_to_read)
            # Separate connections, so that readers never delay a failover's writes, nor a long page a short look-up.
            self._quick, self._slow = _Reader(path), _Reader(path)
        except BlockingIOError:
            raise StoreError(f"another controller is using the store {path}; stop it first") from None
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot open the store {path}: {error}; {_advice(error) or 'check store.path'}") from None

    def _prepare(self, only_to_read: bool) -> None:
        [version] = self._db.execute("PRAGMA user_version").fetchone()
        [tables] = self._db.execute("SELECT COUNT(*) FROM sqlite_master").fetchone()
        if version > FORMAT_VERSION:
            raise StoreError(f"the store {self._path} has format {version}, from a newer tillerman; upgrade")
        if version == 0 and tables:
            raise StoreError(f"{self._path} is another program's database; check store.path")
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        with self._db:
            self._db.executescript(f"BEGIN; {_SCHEMA}")
            # A reader holds no lock, so it does not migrate: a controller of the older release may be using the file.
            if version == 0 or (version < FORMAT_VERSION and not only_to_read):
                self._migrate(version)

    def _migrate(self, stored_format: int) -> None:
        for name, text in self._db.execute("SELECT name, state FROM clusters").fetchall():
            try:
                state = read_state(text, stored_format)
            except ValueError:
                continue  # `load` reports the damage, and the other clusters go on.
            self._db.execute(
                "UPDATE clusters SET version = version + 1, state = ? WHERE name = ?", (to_json(state), name)
            )
        self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    async def load(self, cluster: str, may_be_old: bool = False) -> tuple[ClusterState, int]:
        def read() -> tuple[ClusterState, int]:
            row = self._db.execute(_LOAD, (cluster,)).fetchone()
            if row is None:
                return ClusterState(), 0
            text, gtids, version, stored_format = row
            return with_gtids(read_state(text, stored_format), gtids), version

        return await self._run(read)

    async def save(
        self,
        cluster: str,
        state: ClusterState,
        version: int,
        at: datetime,
        events: Sequence[Event],
        operations: Sequence[Operation],
    ) -> int:
        def write() -> int:
            with self._db:
                self._db.execute("INSERT OR IGNORE INTO clusters VALUES (?, 0, '')", (cluster,))
                changed = self._db.execute(
                    "UPDATE clusters SET version = version + 1, state = ? WHERE name = ? AND version = ?",
                    (to_json(with_gtids(state, "")), cluster, version),
                )
                if changed.rowcount != 1:
                    raise StoreError(f"someone else has changed the stored state of {cluster}")
                if not self._saved_gtids.are_those_of(cluster, version, state):
                    self._db.execute(_SAVE_GTIDS, (cluster, gtids_of(state)))
                self._append(cluster, at, events, operations)
            self._saved_gtids.note(cluster, version + 1, state)
            return version + 1

        return await self._run(write)

    def _append(self, cluster: str, at: datetime, events: Sequence[Event], operations: Sequence[Operation]) -> None:
        self._db.executemany(
            "INSERT INTO events (cluster, time, event) VALUES (?, ?, ?)",
            [(cluster, at.isoformat(), to_json(event)) for event in events],
        )
        self._db.executemany(
            "INSERT INTO operations (id, operation) VALUES (?, ?)"
            " ON CONFLICT (id) DO UPDATE SET operation = excluded.operation",
            [(operation.id, to_json(operation)) for operation in operations],
        )
        self._db.execute("DELETE FROM events WHERE id <= (SELECT MAX(id) FROM events) - ?", (KEPT_EVENTS,))
        self._db.execute(
            "DELETE FROM operations WHERE number <= (SELECT MAX(number) FROM operations) - ?", (KEPT_OPERATIONS,)
        )

    async def operation(self, operation_id: str) -> Operation | None:
        return await self._one(Operation, "SELECT operation FROM operations WHERE id = ?", operation_id)

    async def operations(self, page: Page) -> list[tuple[int, Operation]]:
        def parse(number: int, text: str) -> tuple[int, Operation]:
            return number, from_json(Operation, text)

        return await self._page(f"id, operation FROM {_REAL_OPERATIONS}", page, parse)

    async def events(self, page: Page) -> list[StoredEvent]:
        def parse(number: int, cluster: str, time: str, text: str) -> StoredEvent:
            return StoredEvent(
                id=number, cluster=cluster, time=datetime.fromisoformat(time), **vars(from_json(Event, text))
            )

        return await self._page("id, cluster, time, event FROM events", page, parse)

    async def load_alerter(self, cluster: str) -> AlerterState:
        return await self._one(AlerterState, "SELECT desk FROM desks WHERE cluster = ?", cluster) or AlerterState()

    async def save_alerter(self, cluster: str, alerter: AlerterState, incidents: Sequence[Incident]) -> None:
        text = to_json(alerter)

        def write() -> None:
            with self._db:
                self._db.execute("REPLACE INTO desks VALUES (?, ?)", (cluster, text))
                rows = [(incident.id, cluster, to_json(incident)) for incident in incidents]
                self._db.executemany("REPLACE INTO incidents VALUES (?, ?, ?)", rows)
                # An incident is kept for as long as its first event.
                self._db.execute("DELETE FROM incidents WHERE id < (SELECT MIN(id) FROM events)")

        await self._run(write)

    async def incident(self, incident_id: int) -> Incident | None:
        return await self._one(Incident, "SELECT incident FROM incidents WHERE id = ?", incident_id)

    async def incidents(self, page: Page) -> list[Incident]:
        return await self._page("incident FROM incidents", page, partial(from_json, Incident))

    async def save_call(self, call: Call, key: str | None, answer: KeptAnswer | None) -> None:
        def write() -> None:
            with self._db:
                self._db.execute(
                    "INSERT INTO calls (cluster, call, key, answer) VALUES (?, ?, ?, ?)",
                    (call.cluster, to_json(call), key, to_json(answer) if answer else None),
                )
                self._db.execute("DELETE FROM calls WHERE id <= (SELECT MAX(id) FROM calls) - ?", (KEPT_CALLS,))

        await self._run(write)

    async def calls(self, page: Page) -> list[Call]:
        return await self._page("id, call FROM calls", page, lambda id, text: replace(from_json(Call, text), id=id))

    async def kept_answer(self, key: str) -> KeptAnswer | None:
        return await self._one(KeptAnswer, "SELECT answer FROM calls WHERE key = ?", key)

    async def note(self, cluster: str, at: datetime, event: Event) -> None:
        def write() -> None:
            with self._db:
                self._append(cluster, at, [event], [])

        await self._run(write)

    async def clusters(self) -> list[str]:
        return await self._run(lambda: [name for (name,) in self._db.execute("SELECT name FROM clusters ORDER BY 1")])

    async def fill(self, contents: Contents) -> None:
        rows: dict[str, list[tuple[Any, ...]]] = {
            "events VALUES (?, ?, ?, ?)": [
                (event.id, event.cluster, event.time.isoformat(), to_json(event)) for event in contents.events
            ],
            "operations (id, operation) VALUES (?, ?)": [
                (operation.id, to_json(operation)) for operation in contents.operations
            ],
            "incidents VALUES (?, ?, ?)": [
                (incident.id, incident.cluster, to_json(incident)) for incident in contents.incidents
            ],
            "calls (id, cluster, call) VALUES (?, ?, ?)": [
                (call.id, call.cluster, to_json(call)) for call in contents.calls
            ],
            "desks VALUES (?, ?)": [(name, to_json(state)) for name, state in contents.desks.items()],
            "clusters VALUES (?, 1, ?)": [(name, to_json(state)) for name, state in contents.states.items()],
        }

        def write() -> None:
            self._saved_gtids = SavedGtids()
            with self._db:
                self._db.executemany("DELETE FROM primary_gtids WHERE cluster = ?", zip(contents.states))
                for into, values in rows.items():
                    self._db.executemany(f"REPLACE INTO {into}", values)

        await self._run(write)

    async def try_writing(self) -> None:
        def write() -> None:
            self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            # One page may still fit into the log's file where a failover's would not.
            if shutil.disk_usage(self._path.parent).free < _ROOM_FOR_A_FAILOVER:
                raise StoreError(f"the store {self._path} failed: its disk is full; make room on its disk")

        await self._run(write)

    async def tidy(self) -> None:
        """Do nothing, because each write already deletes the oldest records."""

    def close(self) -> None:
        for reader in (self._quick, self._slow):
            reader.thread.shutdown(cancel_futures=True)
            reader.db.close()
        self._thread.shutdown()
        self._db.close()
        self._lock.close()

    async def _one(self, kind: type[Kept], query: str, key: str | int) -> Kept | None:
        def read() -> Kept | None:
            rows = self._quick.db.execute(query, (key,)).fetchall()
            return from_json(kind, rows[0][0]) if rows else None

        return await self._run(read, self._quick.thread)

    async def _page(self, what: str, page: Page, parse: Callable[..., Result]) -> list[Result]:
        bounds: dict[str, Any] = {"cluster = ?": page.cluster, "id < ?": page.before, "id > ?": page.after}
        given = {test: value for test, value in bounds.items() if value is not None}
        order = "DESC" if page.after is None else "ASC"
        query = f"SELECT {what} WHERE {' AND '.join(given) or 'TRUE'} ORDER BY id {order} LIMIT ?"
        reader = self._quick if page.urgent else self._slow

        def read() -> list[Result]:
            return [parse(*row) for row in reader.db.execute(query, (*given.values(), page.limit)).fetchall()]

        return await self._run(read, reader.thread)

    async def _run(self, work: Callable[[], Result], thread: ThreadPoolExecutor | None = None) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(thread or self._thread, work)
        except (sqlite3.Error, OSError, ValueError) as error:
            cause = "a record cannot be read" if isinstance(error, ValueError) else str(error)
            raise StoreError(f"the store {self._path} failed: {cause}; {_advice(error) or 'check its disk'}") from None


def _advice(error: Exception) -> str | None:
    code = getattr(error, "sqlite_errorname", "")
    if isinstance(error, ValueError) or code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return "check store.path. If it is damaged, move it away, and import a backup or start with none"
    return "make room on its disk" if code == "SQLITE_FULL" else None
