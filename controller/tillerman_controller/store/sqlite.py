"""The store as one SQLite file, used by one controller at a time."""

import asyncio
import fcntl
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from tillerman_controller.state import ClusterState, Event, Operation, StoredEvent
from tillerman_controller.store.interface import StoreError

FORMAT_VERSION = 1
KEPT_EVENTS = 100_000
KEPT_OPERATIONS = 10_000

_SCHEMA = f"""
BEGIN;
CREATE TABLE clusters (name TEXT PRIMARY KEY, version INTEGER NOT NULL, state TEXT NOT NULL);
CREATE TABLE operations (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, operation TEXT NOT NULL);
CREATE TABLE events (
    id INTEGER PRIMARY KEY AUTOINCREMENT, cluster TEXT NOT NULL, time TEXT NOT NULL, event TEXT NOT NULL
);
CREATE INDEX events_by_cluster ON events (cluster, id);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

Result = TypeVar("Result")


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self._path = path
        # One thread, so that a slow disk holds up no watcher and calls keep their order.
        self._thread = ThreadPoolExecutor(max_workers=1)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = path.with_name(path.name + ".lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._prepare()
        except BlockingIOError:
            raise StoreError(f"another controller is using the store {path}; stop it first") from None
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot open the store {path}: {error}; check store.path") from None

    def _prepare(self) -> None:
        [version] = self._db.execute("PRAGMA user_version").fetchone()
        [tables] = self._db.execute("SELECT COUNT(*) FROM sqlite_master").fetchone()
        if version > FORMAT_VERSION:
            raise StoreError(f"the store {self._path} has format {version}, from a newer tillerman; upgrade")
        if version == 0 and tables:
            raise StoreError(f"{self._path} is another program's database; check store.path")
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        if version == 0:
            self._db.executescript(_SCHEMA)

    async def load(self, cluster: str) -> tuple[ClusterState, int]:
        def read() -> tuple[ClusterState, int]:
            row = self._db.execute("SELECT state, version FROM clusters WHERE name = ?", (cluster,)).fetchone()
            return (ClusterState.model_validate_json(row[0]), row[1]) if row else (ClusterState(), 0)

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
                    (state.model_dump_json(), cluster, version),
                )
                if changed.rowcount != 1:
                    raise StoreError(f"someone else has changed the stored state of {cluster}")
                self._append(cluster, at, events, operations)
            return version + 1

        return await self._run(write)

    def _append(self, cluster: str, at: datetime, events: Sequence[Event], operations: Sequence[Operation]) -> None:
        self._db.executemany(
            "INSERT INTO events (cluster, time, event) VALUES (?, ?, ?)",
            [(cluster, at.isoformat(), event.model_dump_json()) for event in events],
        )
        self._db.executemany(
            "INSERT INTO operations (id, operation) VALUES (?, ?)"
            " ON CONFLICT (id) DO UPDATE SET operation = excluded.operation",
            [(operation.id, operation.model_dump_json()) for operation in operations],
        )
        self._db.execute("DELETE FROM events WHERE id <= (SELECT MAX(id) FROM events) - ?", (KEPT_EVENTS,))
        self._db.execute(
            "DELETE FROM operations WHERE number <= (SELECT MAX(number) FROM operations) - ?", (KEPT_OPERATIONS,)
        )

    async def operation(self, operation_id: str) -> Operation | None:
        def read() -> Operation | None:
            row = self._db.execute("SELECT operation FROM operations WHERE id = ?", (operation_id,)).fetchone()
            return Operation.model_validate_json(row[0]) if row else None

        return await self._run(read)

    async def events(self, cluster: str | None, before: int | None, limit: int) -> list[StoredEvent]:
        def read() -> list[StoredEvent]:
            rows = self._db.execute(
                "SELECT id, cluster, time, event FROM events"
                " WHERE (?1 IS NULL OR cluster = ?1) AND (?2 IS NULL OR id < ?2) ORDER BY id DESC LIMIT ?3",
                (cluster, before, limit),
            )
            return [
                StoredEvent(id=number, cluster=name, time=time, **dict(Event.model_validate_json(event)))
                for number, name, time, event in rows
            ]

        return await self._run(read)

    def close(self) -> None:
        self._thread.shutdown()
        self._db.close()
        self._lock.close()

    async def _run(self, work: Callable[[], Result]) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except (sqlite3.Error, ValueError) as error:
            raise StoreError(f"the store {self._path} failed: {error}") from None
