import json
import sqlite3
from contextlib import closing

import pytest

from tests.unit.clusters import WALL, cluster
from tillerman_agent.state import AgentState, KeptRoute, StateFile
from tillerman_controller.state import ClusterState, Event, Operation, Request
from tillerman_controller.store import sqlite
from tillerman_controller.store.interface import StoreError
from tillerman_controller.store.sqlite import SqliteStore
from tillerman_core.errors import TillermanError

STATE = cluster().state
OPERATION = Operation(
    id="x", cluster="main", kind="failover", request=Request(by="dba"), old_primary="db1", started_at=WALL
)


def note(text):
    return Event(kind="note", severity="info", message=text)


async def test_store_keeps_everything_across_a_restart(tmp_path):
    with closing(SqliteStore(tmp_path / "store.db")) as store:
        assert await store.load("main") == (ClusterState(), 0)
        await store.save("main", STATE, 0, WALL, [note("one")], [OPERATION])
    with closing(SqliteStore(tmp_path / "store.db")) as store:
        assert await store.load("main") == (STATE, 1)
        assert await store.operation("x") == OPERATION
        assert [(event.message, event.time) for event in await store.events("main", None, 9)] == [("one", WALL)]
        assert await store.events("other", None, 9) == []


async def test_save_over_a_newer_version_stores_nothing(tmp_path):
    with closing(SqliteStore(tmp_path / "store.db")) as store:
        await store.save("main", STATE, 0, WALL, [], [])
        with pytest.raises(StoreError, match="someone else"):
            await store.save("main", ClusterState(), 0, WALL, [note("lost")], [OPERATION])
        assert (await store.load("main"), await store.events(None, None, 9)) == ((STATE, 1), [])


async def test_history_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "KEPT_EVENTS", 2)
    monkeypatch.setattr(sqlite, "KEPT_OPERATIONS", 1)
    with closing(SqliteStore(tmp_path / "store.db")) as store:
        await store.save("main", STATE, 0, WALL, [note(text) for text in "abc"], [OPERATION, OPERATION.but(id="y")])
        assert [event.message for event in await store.events(None, None, 9)] == ["c", "b"]
        assert await store.operation("x") is None


def test_store_that_cannot_be_used_is_refused_untouched(tmp_path):
    path = tmp_path / "store.db"
    with closing(SqliteStore(path)), pytest.raises(StoreError, match="another controller"):
        SqliteStore(path)
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(StoreError, match="newer tillerman"):
        SqliteStore(path)
    (tmp_path / "notes").write_text("not a database, but long enough to be read as one")
    with pytest.raises(StoreError, match=r"check store\.path"):
        SqliteStore(tmp_path / "notes")
    assert (tmp_path / "notes").read_text().startswith("not a database")


def test_agent_state(tmp_path):
    file, path = StateFile(tmp_path), tmp_path / "agent.json"
    state = AgentState(routes={"main": KeptRoute(route=STATE.route, last_writer="db1", confirmed_in_boot="b")})
    assert file.load() == AgentState()
    file.save(state)
    assert (file.load(), json.loads(path.read_text())["format_version"]) == (state, 1)
    for text, message in [('{"format_version": 2}', "newer tillerman"), ("{", "damaged; remove it")]:
        path.write_text(text)
        with pytest.raises(TillermanError, match=message):
            file.load()
