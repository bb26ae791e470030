import asyncio
import json
import os
import sqlite3
from contextlib import closing

import pytest

from tests.support import DATA
from tests.unit.clusters import cluster
from tillerman_agent.state import AgentState, KeptRoute, controls_file, state_file
from tillerman_controller.model.changes import Inspect
from tillerman_controller.observe.errant import ErrantReader
from tillerman_controller.store.interface import StoreError
from tillerman_controller.store.sqlite import SqliteStore
from tillerman_core.errors import TillermanError
from tillerman_core.gtid import EMPTY, GtidSet
from tillerman_core.transactions import Extract
from tillerman_service.files import replace_durably

STATE = cluster().state


def test_store_that_cannot_be_used_is_refused_untouched(tmp_path):
    path = tmp_path / "store.db"
    with closing(SqliteStore(path)), pytest.raises(StoreError, match="another controller"):
        SqliteStore(path)
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (2,)
        db.execute("PRAGMA user_version = 3")
    with pytest.raises(StoreError, match="newer tillerman"):
        SqliteStore(path)
    (tmp_path / "notes").write_text("not a database, but long enough to be read as one")
    with pytest.raises(StoreError, match=r"check store\.path"):
        SqliteStore(tmp_path / "notes")
    assert (tmp_path / "notes").read_text().startswith("not a database")


def test_agent_state(tmp_path):
    file, path = state_file(tmp_path), tmp_path / "agent.json"
    state = AgentState(routes={"main": KeptRoute(route=STATE.route, last_writer="db1", confirmed_in_boot="b")})
    assert file.load() == AgentState()
    file.save(state)
    assert (file.load(), json.loads(path.read_text())["format_version"]) == (state, 1)
    path.write_text((DATA / "agent-1.json").read_text())
    assert file.load().routes["lab"].last_writer == "db2"
    for text, message in [('{"format_version": 2}', "newer tillerman"), ("{", "damaged; remove it")]:
        path.write_text(text)
        with pytest.raises(TillermanError, match=message):
            file.load()


def test_file_that_root_writes_under_a_strict_umask_is_readable_by_the_daemon(tmp_path):
    usual = os.umask(0o077)
    try:
        replace_durably(tmp_path / "controls.json", "{}")
    finally:
        os.umask(usual)
    assert (tmp_path / "controls.json").stat().st_mode & 0o777 == 0o644


async def test_two_saves_of_one_errant_set_at_once_get_a_file_each(tmp_path):
    class Server:
        async def read_transactions(self, _gtids, _known, _table, path):
            await asyncio.sleep(0)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)
            return Extract()

    reader = ErrantReader("main", cluster().settings, {"db1": Server()}, tmp_path, lambda: None)
    inspection = Inspect("db1", GtidSet.parse("0-1-5"), EMPTY, EMPTY, save=True)
    saved = await asyncio.gather(reader.read(inspection), reader.read(inspection))
    assert len({finding.saved_to for _, finding in saved}) == 2


def test_pause_of_a_hand_back_is_known_in_format_1_and_a_persons_words_do_not_pass_for_one(tmp_path):
    pause = {"by": "root", "since": "2026-01-01T00:00:00Z", "reason": "handed back to ProxySQL"}
    stored = {"format_version": 1, "paused": {"old": pause, "new": pause | {"command": None}}}
    (tmp_path / "controls.json").write_text(json.dumps(stored))
    paused = controls_file(tmp_path).load().paused
    assert (paused["old"].command, paused["new"].command) == ("hand-back", None)
