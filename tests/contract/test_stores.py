"""One contract, for SQLite and for a real etcd."""

import asyncio
import contextlib
import random
import subprocess
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support import free_port
from tests.unit.clusters import WALL, changed, cluster
from tillerman_controller.model.events import Event
from tillerman_controller.model.operation import Operation, Request
from tillerman_controller.model.primary import PrimaryRecord
from tillerman_controller.model.records import AlerterState, Call, Incident, KeptAnswer
from tillerman_controller.model.state import ClusterState
from tillerman_controller.store import backup, etcd, etcd_client, sqlite
from tillerman_controller.store.elections import EtcdElections
from tillerman_controller.store.etcd import EtcdStore
from tillerman_controller.store.etcd_client import Etcd, delete, put
from tillerman_controller.store.interface import Contents, Deposed, Page, StoreError
from tillerman_controller.store.sqlite import SqliteStore
from tillerman_core.errors import Refused, UsageError
from tillerman_core.settings.controller import EtcdSettings
from tillerman_lab import programs
from tillerman_lab.bench import ageing
from tillerman_service.tasks import first_of

STATE = cluster().state
OPERATION = Operation(
    id="x", cluster="main", kind="failover", request=Request(by="dba"), old_primary="db1", started_at=WALL
)
UNSET = dict.fromkeys(("user", "address", "body", "code", "operation"))
CALL = Call(time=WALL, by="dba", cluster="main", method="POST", path="/", status=200, **UNSET)
ANSWER = KeptAnswer(fingerprint="f", status=200, body="{}", location=None)


def note(text):
    return Event(kind="note", severity="info", message=text)


def incident(number):
    return Incident(id=number, cluster="main", began_at=WALL, kind="k", severity="page", summary="", troubles=[])


@pytest.fixture(scope="module")
def etcd_url(tmp_path_factory):
    program = programs.which("etcd") or pytest.skip("etcd is not on PATH; Debian has it in etcd-server")
    url, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    options = [
        f"--data-dir={tmp_path_factory.mktemp('etcd')}",
        f"--initial-cluster=default={peer}",
        "--election-timeout=500",
    ]
    options += [f"--{key}-urls={url}" for key in ("listen-client", "advertise-client")]
    options += [f"--{key}-urls={peer}" for key in ("listen-peer", "initial-advertise-peer")]
    with subprocess.Popen([program, *options], stderr=subprocess.DEVNULL) as server:
        yield url
        server.kill()


@pytest.fixture
async def open_etcd(etcd_url):
    """Each call is another controller's view of one store. The first URL is a dead member's."""
    prefix, settings = f"/{uuid.uuid4().hex}", EtcdSettings(urls=[f"http://127.0.0.1:{free_port()}", etcd_url])
    async with contextlib.AsyncExitStack() as clients:

        def open_one():
            clients.push_async_callback((client := Etcd(settings, 30)).aclose)
            return EtcdStore(client, prefix)

        yield open_one


@pytest.fixture
def open_sqlite(tmp_path):
    with contextlib.ExitStack() as last:

        def open_one():
            last.close()
            return last.enter_context(contextlib.closing(SqliteStore(tmp_path / "store.db")))

        yield open_one


@pytest.fixture(params=["sqlite", "etcd"])
def open_store(request):
    return request.getfixturevalue(f"open_{request.param}")


def with_gtids(gtids):
    return changed(STATE, primary_record=PrimaryRecord(origins=["1"], gtids=gtids))


async def test_set_that_is_larger_than_a_request_to_etcd_is_kept_through_saves_that_leave_it_alone(open_store):
    chance = random.Random(1)
    sources = [uuid.UUID(int=chance.getrandbits(128)) for _ in range(1000)]
    text = ",".join(f"{one}:" + ":".join(map(str, sorted(chance.sample(range(10**9), 190)))) for one in sources)
    store, state = open_store(), with_gtids(text)
    for version in range(3):
        await store.save("main", changed(state, epoch=version), version, WALL, [], [])
    assert len(text) > 1_900_000 and await store.load("main") == (changed(state, epoch=2), 3)


async def test_large_set_may_be_quoted_in_any_record(open_store):
    store, text = open_store(), ageing.mysql_set()
    state, operation = changed(STATE, errant={"db2": text, "db3": text}), replace(OPERATION, reasons=[text])
    await store.save("main", state, 0, WALL, [note(text)], [operation])
    assert (await store.load("main"), await store.operation(operation.id)) == ((state, 1), operation)


async def test_compressed_value_that_is_cut_short_is_damaged(open_etcd):
    store = open_etcd()
    await store.client.transact([etcd_client.put(store.key("state", "main"), "\0x")])
    with pytest.raises(StoreError, match="damaged"):
        await store.load("main")


async def test_state_in_etcd_whose_set_is_gone_is_damaged(open_etcd):
    store, state = open_etcd(), with_gtids("0-1-5")
    await store.save("main", state, 0, WALL, [], [])
    await store.client.transact([etcd_client.delete(store.key("gtids", "main"))])
    with pytest.raises(StoreError, match="damaged"):
        await store.load("main")


async def test_primarys_set_is_that_of_the_last_save_or_import(open_store):
    store, states = open_store(), [with_gtids("0-1-5"), with_gtids("0-1-6"), changed(STATE, primary_record=None)]
    for version, state in enumerate([*states, with_gtids("0-1-10")]):
        await store.save("main", state, version, WALL, [], [])
        assert await store.load("main") == (state, version + 1)
    with pytest.raises(StoreError):
        await store.save("main", states[0], 1, WALL, [], [])
    assert (await store.load("main"))[0] == with_gtids("0-1-10")
    await store.fill(Contents(states={"main": states[1]}, desks={}, events=[], operations=[], incidents=[], calls=[]))
    assert (await open_store().load("main"))[0] == states[1]


async def test_sqlite_writes_only_the_part_of_a_large_set_that_has_changed(open_sqlite, tmp_path):
    store, log, old = open_sqlite(), tmp_path / "store.db-wal", ageing.mysql_set()
    await store.save("main", with_gtids(f"{old}:200000"), 0, WALL, [], [])
    first = log.stat().st_size
    for version in (1, 2):
        await store.save("main", changed(with_gtids(f"{old}:200001"), epoch=10**version), version, WALL, [], [])
    assert first > len(old)
    assert log.stat().st_size - first < len(old) / 20


async def test_everything_is_kept_across_a_restart(open_store):
    store = open_store()
    assert (await store.load("main"), await store.load_alerter("main")) == ((ClusterState(), 0), AlerterState())
    await store.save("main", STATE, 0, WALL, [note("ünïcode")], [OPERATION])
    await store.save(
        "main",
        STATE,
        1,
        WALL,
        [],
        [ended := OPERATION.ended("succeeded", WALL), replace(OPERATION, id="d", dry_run=True)],
    )
    await store.save_alerter("main", AlerterState(cursor=1), [incident(1)])
    await store.save_call(CALL, "key", ANSWER)
    store = open_store()
    await store.save("main", STATE, 2, WALL, [], [ended])
    assert (await store.load("main"), await store.clusters()) == ((STATE, 3), ["main"])
    assert (await store.operation("x"), await store.operations(Page("main"))) == (ended, [(1, ended)])
    assert [(one.message, one.time, one.cluster) for one in await store.events(Page())] == [("ünïcode", WALL, "main")]
    assert (await store.load_alerter("main"), await store.incidents(Page())) == (
        AlerterState(cursor=1),
        [await store.incident(1)],
    )
    assert (await store.calls(Page("main")), await store.kept_answer("key")) == ([replace(CALL, id=1)], ANSWER)
    assert (await store.operation("d")).dry_run and await store.operation("y") is await store.incident(2) is None


async def test_save_over_a_newer_version_stores_nothing(open_store):
    store = open_store()
    await store.save("main", STATE, 0, WALL, [], [])
    with pytest.raises(StoreError, match="someone else"):
        await store.save("main", ClusterState(), 0, WALL, [note("lost")], [OPERATION])
    assert (await store.load("main"), await store.events(Page()), await store.operation("x")) == ((STATE, 1), [], None)


@pytest.mark.parametrize(
    ("page", "ids"),
    [
        (Page(limit=2), [203, 202]),
        (Page(limit=2, before=3), [2, 1]),
        (Page(before=1), []),
        (Page(limit=2, after=1), [2, 3]),
        (Page(after=201), [202, 203]),
        (Page("a", before=203), [2, 1]),
        (Page("a", after=1), [2, 203]),
        (Page("ab", limit=2, after=0, before=4), [3]),
        (Page("a/"), []),
        (Page(""), []),
    ],
)
async def test_pages(open_store, page, ids):
    store = open_store()
    await store.save("a", STATE, 0, WALL, [note("")] * 2, [])
    await store.save("ab", STATE, 0, WALL, [note("")] * 200, [])
    await store.note("a", WALL, note(""))
    assert [one.id for one in await store.events(page)] == ids


async def test_history_is_bounded(open_store, monkeypatch):
    for module in (sqlite, etcd):
        for name in ("KEPT_EVENTS", "KEPT_OPERATIONS", "KEPT_CALLS"):
            monkeypatch.setattr(module, name, 2)
    store = open_store()
    await store.save("main", STATE, 0, WALL, [*map(note, "abc")], [replace(OPERATION, id=name) for name in "abc"])
    await store.save_alerter("main", AlerterState(), [incident(1), incident(3)])
    for key in "abc":
        await store.save_call(CALL, key, ANSWER)
    await store.tidy()
    for page in (Page(), Page("main")):
        assert (
            [one.message for one in await store.events(page)]
            == [one.id for _, one in await store.operations(page)]
            == ["c", "b"]
        )
        assert ([one.id for one in await store.calls(page)], await store.incidents(page)) == ([3, 2], [incident(3)])
    assert (await store.operation("a"), await store.kept_answer("a"), await store.kept_answer("b")) == (
        None,
        None,
        ANSWER,
    )
    assert [one.id for one in await store.events(Page(limit=1, after=0))] == [2]


async def test_backup_moves_everything_to_etcd_and_back_and_trusts_no_old_proof(open_sqlite, open_etcd, tmp_path):
    first = open_sqlite()
    await first.save("main", STATE, 0, WALL, [note(str(number)) for number in range(1500)], [OPERATION])
    await first.save_alerter("main", AlerterState(cursor=7), [incident(7)])
    await first.save_call(CALL, None, None)
    contents = moved = await backup.read(first)
    with contextlib.closing(SqliteStore(tmp_path / "last.db")) as last:
        for store in (open_etcd(), last):
            await backup.restore(store, backup.parse(backup.as_text(moved).encode(), "file"))
            moved = await backup.read(store)
            assert replace(moved, states={}, operations=[]) == replace(contents, states={}, operations=[])
            assert [(one.id, one.code) for one in moved.operations] == [("x", "interrupted")]
            await store.note("main", WALL, note("next"))
            assert (await store.events(Page(limit=1)))[0].id == 1501
            with pytest.raises(Refused, match="has main already"):
                await backup.restore(store, contents)
    state = moved.states["main"]
    assert (state.route, state.epoch, state.primary, state.protection.protected) == (STATE.route, 1, None, False)
    for text, message in (
        (b'{"format_version": 3}', "newer"),
        (backup.as_text(contents).encode()[:-9], "not a whole file"),
    ):
        with pytest.raises(UsageError, match=message):
            backup.parse(text, "file")


async def test_controllers_that_write_at_once_number_their_events_without_a_gap(open_etcd):
    async def write(store, name):
        for version in range(15):
            await store.save(name, STATE, version, WALL, [note(f"{name}{version}")], [])

    await asyncio.gather(*(write(open_etcd(), name) for name in "abc"))
    events = await open_etcd().events(Page(after=0))
    assert ([one.id for one in events], len({one.message for one in events})) == (list(range(1, 46)), 45)


async def test_write_whose_answer_is_lost_is_made_once(open_etcd):
    store = open_etcd()
    await store.prepare()
    post = store.client._post

    async def twice(url, path, body):
        await post(url, path, body)
        return await post(url, path, body)

    store.client._post = twice
    assert await store.save("main", STATE, 0, WALL, [note("once")], []) == 1
    await store.save_call(CALL, None, None)
    assert (len(await store.events(Page())), len(await store.calls(Page())), (await store.load("main"))[1]) == (1, 1, 1)


async def test_former_leader_can_store_nothing_and_compaction_breaks_no_election(open_etcd):
    stores = [open_etcd(), open_etcd()]
    old, new = (EtcdElections(store, f"http://{name}", ["main"], 30) for name, store in zip("ab", stores, strict=True))

    async def until(holds):
        while not holds():
            await asyncio.sleep(0.01)

    async def change_of_leader():
        await until(lambda: len(old.standing.members) == len(new.standing.members) == 2)
        leader_lease = await old.stand("main")
        with pytest.raises(Deposed):
            await new.stand("main")
        for version in range(7):
            await stores[0].save("main", STATE, version, WALL, [], [])
            await stores[0].tidy()
        with pytest.raises(StoreError, match="compacted"):
            await stores[0].client.read(stores[0].key("state", "main"), revision="2")
        await stores[1].client.call("lease/revoke", {"ID": old.standing.me})
        await until(lambda: not new.standing.leaders)
        await (await new.stand("main")).confirm()
        for attempt in (
            leader_lease.confirm(),
            stores[0].save("main", STATE, 7, WALL, [], []),
            stores[0].save_alerter("main", AlerterState(), []),
        ):
            with pytest.raises(Deposed):
                await attempt

    async def until_deposed():
        with contextlib.suppress(Deposed):
            await old.session(lambda: None, lambda: None)
        await asyncio.Event().wait()

    await first_of(change_of_leader(), until_deposed(), new.session(lambda: None, lambda: None))
    assert (await stores[1].load("main"))[1] == 7


async def test_newer_format_and_a_damaged_record_in_etcd_are_named(open_etcd):
    store = open_etcd()
    await store.client.transact([put(f"{store.prefix}/format", "3"), put(store.key("state", "main"), "{")])
    for attempt, message in ((store.prepare(), "newer tillerman"), (store.load("main"), "damaged")):
        with pytest.raises(StoreError, match=message):
            await attempt


async def test_session_ends_when_the_prefix_is_removed_under_it(open_etcd):
    store = open_etcd()
    elections = EtcdElections(store, "http://a", ["main"], 30)

    async def remove():
        while not elections.standing.members:
            await asyncio.sleep(0.01)
        await store.client.transact([delete(f"{store.prefix}/", f"{store.prefix}0")])
        await asyncio.Event().wait()

    with pytest.raises(Deposed, match="entry"):
        await first_of(remove(), elections.session(lambda: None, lambda: None))


async def test_member_that_answers_nonsense_is_passed_over(etcd_url):
    def answer(_, writer):
        writer.write(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 2\r\n\r\nno")

    port = free_port()
    client = Etcd(EtcdSettings(urls=[f"http://127.0.0.1:{port}", etcd_url]), 30)
    async with await asyncio.start_server(answer, "127.0.0.1", port), contextlib.aclosing(client):
        assert (await client.read("nothing"), client.member) == ([], etcd_url)


async def test_trial_write_leaves_no_revision_in_etcd(open_etcd):
    store = open_etcd()
    await store.prepare()
    await store.try_writing()
    before = store.client.revision
    await store.try_writing()
    assert (store.client.revision, await store.client.read(store.key("trial"))) == (before, [])


def test_file_that_is_too_large_for_a_backup_is_refused(tmp_path, monkeypatch):
    with (sparse := tmp_path / "dump.sql").open("wb") as file:
        file.truncate(1 << 40)
    monkeypatch.setattr(backup, "MAX_BYTES", 1 << 20)
    for path in (sparse, Path("/dev/zero")):
        with pytest.raises(UsageError, match="is over 1 MiB"):
            backup.from_file(path, "it")
