"""Stores that the last release of format 1 wrote, after a failover, an errant write, a maintenance and a refusal."""

import gzip
import json
import sqlite3
from contextlib import closing
from functools import reduce
from operator import getitem
from typing import get_args

import pytest

from tests.contract.test_stores import etcd_url, open_etcd  # noqa: F401
from tests.support import DATA
from tests.unit.clusters import PLACES, WALL, cluster
from tillerman_agent.state import state_file
from tillerman_controller.model.operation import OperationKind
from tillerman_controller.model.protection import Acker
from tillerman_controller.store import backup, sqlite
from tillerman_controller.store.etcd_client import delete, end_of, put
from tillerman_controller.store.interface import StoreError
from tillerman_controller.store.migration import read_state
from tillerman_controller.store.serialising import to_json
from tillerman_controller.store.sqlite import SqliteStore

EXPORT = (DATA / "store-1.export.json").read_bytes()
KEYS = {
    key.removeprefix("/tillerman"): value for key, value in json.loads((DATA / "store-1.etcd.json").read_text()).items()
}


def assert_has_every_field(state, old):
    """Nothing that format 1 stored is dropped, but for the proofs of the ackers."""
    new = json.loads(to_json(state))
    modes = {(False, False): "strict", (True, False): "off", (True, True): "as_found"}
    assert state.protection.semi_sync == modes[old["degraded"], old["taking_charge"]]
    assert (state.unfinished, state.protection.ackers.keys()) == (old["finishing"], old["ackers"].keys())
    for key in old.keys() - {"degraded", "taking_charge", "finishing", "ackers", "barrier_round"}:
        assert holds(reduce(getitem, PLACES.get(key, [key]), new), old[key]), key


def holds(new, old):
    """Records may have gained fields. The primary's GTID set was stored apart, and is empty in `old`."""
    if isinstance(old, dict):
        return all(holds(new[key], value) or (key, value) == ("gtids", "") for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def assert_migrated(contents, old):
    """`old` is the state as format 1 has it."""
    state = contents.states["lab"]
    assert (old["ackers"]["db1"]["standing"], state.protection.ackers) == (
        "proven",
        {"db1": Acker(standing="joining", boot=None)},
    )
    assert state.protection.barrier_round == old["barrier_round"] + 1
    assert_has_every_field(state, old)
    assert (state.primary, list(state.errant.sets), list(state.members.maintenance)) == ("db2", ["db3"], ["db4"])
    assert state.tenure.record.gtids.startswith("0-")
    assert [(one.kind, one.state) for one in contents.operations] == [("failover", "succeeded")]
    assert contents.operations[0].request.automatic
    assert [one.status for one in contents.calls] == [200, 409]
    assert (len(contents.events), len(contents.incidents)) == (12, 2)


def test_no_acker_keeps_its_proof_and_one_that_leaves_goes_on_leaving():
    old = {"ackers": {standing: {"standing": standing, "boot": 7} for standing in ("joining", "proven", "leaving")}}
    ackers = read_state(json.dumps(old), 1).protection.ackers
    assert ackers == {"joining": Acker(), "proven": Acker(), "leaving": Acker(standing="leaving")}
    assert read_state(to_json(cluster().state), 2) == cluster().state


def test_export_is_migrated_once():
    contents = backup.parse(EXPORT, "file")
    assert_migrated(contents, json.loads(EXPORT)["contents"]["states"]["lab"])
    again = backup.as_text(contents)
    assert (json.loads(again)["format_version"], backup.parse(again.encode(), "file")) == (2, contents)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "store.db").write_bytes(gzip.decompress((DATA / "store-1.db.gz").read_bytes()))
    return tmp_path / "store.db"


def stored(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0], dict(db.execute("SELECT name, state FROM clusters"))


async def test_file_is_migrated_once_and_not_by_a_reader(path):
    before = stored(path)
    old = json.loads(before[1]["lab"])
    with closing(SqliteStore(path, only_to_read=True)) as reader:
        assert_migrated(await backup.read(reader), old)
        assert stored(path) == before and before[0] == 1
        for _ in range(2):
            with closing(SqliteStore(path)) as store:
                assert_migrated(await backup.read(store), old)
        assert_migrated(await backup.read(reader), old)
    assert stored(path)[0] == 2


async def test_migration_of_a_file_is_all_or_nothing_and_leaves_a_damaged_record(path, monkeypatch):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("INSERT INTO clusters VALUES ('broken', 1, '{'), ('second', 1, '{}')")
    before = stored(path)

    def fail_at_the_second(text, stored_format):
        if text == "{}":
            raise sqlite3.OperationalError("database or disk is full")
        return read_state(text, stored_format)

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="disk is full"):
        patch.setattr(sqlite, "read_state", fail_at_the_second)
        SqliteStore(path)
    assert stored(path) == before
    with closing(SqliteStore(path)) as store:
        assert (await store.load("second"))[0].protection.barrier_round == 1
        with pytest.raises(StoreError, match="cannot be read"):
            await store.load("broken")


@pytest.fixture
async def old_etcd(open_etcd):  # noqa: F811
    store = open_etcd()
    await store.client.transact([put(store.prefix + key, value) for key, value in KEYS.items()])
    return store


async def everything(store):
    return await store.client.read(f"{store.prefix}/", end_of(f"{store.prefix}/"))


async def test_etcd_is_migrated_once_and_only_when_no_older_controller_has_a_lease(old_etcd):
    store, old = old_etcd, json.loads(KEYS["/state/lab"])["state"]
    for key in (store.key("controller", "7"), store.key("leader", "lab")):
        await store.client.transact([put(key, "7")])
        before = await everything(store)
        with pytest.raises(StoreError, match="older tillerman still uses"):
            await store.prepare()
        assert_migrated(await backup.read(store), old)
        assert await everything(store) == before
        await store.client.transact([delete(key)])
    for _ in range(2):
        await store.prepare()
        assert (await store.stored_format()).value == "2"
        assert_migrated(await backup.read(store), old)
        await store.save("lab", *await store.load("lab"), WALL, [], [])
        await store.client.transact([put(store.key("controller", "8"), "{}")])


async def test_state_that_an_older_controller_writes_after_the_migration_proves_no_acker(old_etcd):
    await old_etcd.prepare()
    await old_etcd.client.transact([put(old_etcd.key("state", "lab"), KEYS["/state/lab"])])
    assert (await old_etcd.load("lab"))[0].protection.ackers == {"db1": Acker()}


async def test_newer_etcd_is_neither_read_nor_filled(old_etcd):
    store, newer = old_etcd, json.dumps({"format": 3, "state": {}})
    await store.client.transact([put(f"{store.prefix}/format", "3"), put(store.key("state", "lab"), newer)])
    before = await everything(store)
    for attempt in (store.prepare(), store.load("lab"), store.fill(backup.parse(EXPORT, "file"))):
        with pytest.raises(StoreError, match="format 3, from a newer"):
            await attempt
    assert await everything(store) == before


async def test_store_and_export_from_the_middle_of_each_operation_open_whole(tmp_path):
    """That release wrote them while it ran on modelled servers. Each cluster is named for an operation and its step."""
    path = tmp_path / "store.db"
    path.write_bytes(gzip.decompress((DATA / "store-1.in-operations.db.gz").read_bytes()))
    export = gzip.decompress((DATA / "store-1.in-operations.export.json.gz").read_bytes())
    old = json.loads(export)["contents"]
    with closing(SqliteStore(path)) as store:
        contents = await backup.read(store)
    assert contents == backup.parse(export, "file")
    assert {name.partition("-")[0] for name in contents.states} == set(get_args(OperationKind)) - {
        "rewind"
    }  # It had none.
    assert holds([json.loads(to_json(operation)) for operation in contents.operations], old["operations"])
    for name, state in contents.states.items():
        assert_has_every_field(state, old["states"][name])
        running = filter(None, [state.operation, *state.rebuilds.running.values()])
        [operation] = [found for found in running if f"{found.kind}-{found.steps[-1].name}" == name]
        assert operation.request.automatic == (operation.request.by == "tillerman")
        assert (state.phase == "after_commit") == bool(state.operation and state.operation.has_begun("commit"))


def test_agents_state_from_the_middle_of_each_operation_opens_whole(tmp_path):
    (tmp_path / "agent.json").write_text(old := (DATA / "agent-1.in-operations.json").read_text())
    state = state_file(tmp_path).load()
    assert holds(state.model_dump(mode="json"), json.loads(old)) and state.routes["switchover-read_only"].route.hold
