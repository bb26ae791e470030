"""The store in etcd, which several controllers share. A cluster's leader can write only for as long as it leads."""

import asyncio
import contextlib
import itertools
import json
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, TypeVar

from tillerman_controller.model.events import Event, StoredEvent
from tillerman_controller.model.operation import Operation
from tillerman_controller.model.records import AlerterState, Call, Incident, KeptAnswer
from tillerman_controller.model.state import ClusterState
from tillerman_controller.store import etcd_client as etcd
from tillerman_controller.store.etcd_client import Entry, Etcd, Message
from tillerman_controller.store.etcd_logs import Log
from tillerman_controller.store.interface import (
    FORMAT_VERSION,
    KEPT_CALLS,
    KEPT_EVENTS,
    KEPT_OPERATIONS,
    Contents,
    Deposed,
    Page,
    StoreError,
)
from tillerman_controller.store.migration import read_state
from tillerman_controller.store.primary_gtids import SavedGtids, gtids_of, with_gtids
from tillerman_controller.store.serialising import Kept, from_json, to_json

Item = TypeVar("Item")
# A log, the cluster, and the record.
Addition = tuple[Log, str | None, str]
# etcd takes 128 requests and 1.5 MiB in a transaction.
_MOST_REQUESTS, _MOST_BYTES, _MOST_EVENTS = 120, 1 << 20, 20
_KEPT_DRY_RUNS = 1000
_TIDYINGS_BEFORE_COMPACTION = 5


@dataclass
class _State:
    # In the shape of its format.
    state: Any
    # A random id, by which a writer recognises its own write after etcd's answer was lost.
    write: str = ""
    # Each state records its own format, and is upgraded as it is read. So raising the format key migrates all clusters
    # at once, and a late write by an older controller is never taken for the current format.
    format: int = 1


@dataclass
class _Call:
    call: Call
    key: str | None


class EtcdStore:
    def __init__(self, client: Etcd, prefix: str, compact: bool = True) -> None:
        self.client, self.prefix = client, prefix
        # By cluster: when this controller's leader key was created.
        self.terms: dict[str, int] = {}
        self._compact = compact
        self._format_key = f"{prefix}/format"
        self._events, self._operations, self._dry_runs, self._incidents, self._calls = (
            Log(f"{prefix}/{name}") for name in ("events", "operations", "dry-runs", "incidents", "calls")
        )
        self._counters: dict[str, Entry] = {}
        self._appending = asyncio.Lock()
        self._saved_gtids = SavedGtids()
        self._running: dict[str, set[str]] = {}
        self._revisions: deque[int] = deque(maxlen=_TIDYINGS_BEFORE_COMPACTION)

    def key(self, kind: str, name: str = "") -> str:
        return f"{self.prefix}/{kind}/{name}"

    @property
    def event_counter(self) -> str:
        return self._events.counter

    async def prepare(self) -> None:
        """Set the store's format. Controllers check it only on taking a lease, so raise it only while none has one."""
        stored = await self.stored_format()
        if stored and stored.value == str(FORMAT_VERSION):
            return
        unchanged = etcd.has_version(self._format_key, stored.version if stored else 0)
        unused = [etcd.is_empty(self.key(kind)) for kind in ("controller", "leader") if stored]
        await self.client.transact([etcd.put(self._format_key, str(FORMAT_VERSION))], [unchanged, *unused])
        # Another controller may have been there first.
        if (stored := await self.stored_format()) is None or stored.value != str(FORMAT_VERSION):
            raise StoreError(
                f"a controller of an older tillerman still uses {self.prefix} in etcd; upgrade or stop each one. "
                "This one leads nothing until then"
            )

    async def stored_format(self) -> Entry | None:
        """The format key's entry, if any. Raises `StoreError` for a format that this release cannot read."""
        found = await self.client.read(self._format_key)
        if found and found[0].value not in map(str, range(1, FORMAT_VERSION + 1)):
            raise self._too_new(found[0].value)
        return found[0] if found else None

    def _too_new(self, stored_format: str) -> StoreError:
        return StoreError(f"{self.prefix} in etcd has format {stored_format[:20]}, from a newer tillerman; upgrade")

    async def load(self, cluster: str, may_be_old: bool = False) -> tuple[ClusterState, int]:
        both = [etcd.get(self.key(kind, cluster), serializable=may_be_old) for kind in ("state", "gtids")]
        _, [found, gtids] = await self.client.transact(both)
        if not found:
            return ClusterState(), 0
        stored = _parse(_State, found[0].value)
        if stored.format > FORMAT_VERSION:
            raise self._too_new(str(stored.format))
        try:
            state = read_state(json.dumps(stored.state), stored.format)
        except ValueError:
            raise StoreError(etcd.DAMAGED) from None
        if state.tenure.record and not gtids:
            raise StoreError(etcd.DAMAGED)
        return with_gtids(state, gtids[0].value if gtids else None), found[0].version

    async def save(
        self,
        cluster: str,
        state: ClusterState,
        version: int,
        at: datetime,
        events: Sequence[Event],
        operations: Sequence[Operation],
    ) -> int:
        key, text = self.key("state", cluster), _state_text(state, write=uuid.uuid4().hex)
        puts = [
            etcd.put(key, text),
            *([] if self._saved_gtids.are_those_of(cluster, version, state) else [self._put_gtids(cluster, state)]),
            *(etcd.put(self.key("operation", operation.id), to_json(operation)) for operation in operations),
        ]
        new = [
            operation
            for operation in operations
            if operation.id not in self._running.get(cluster, ()) and not await self.operation(operation.id)
        ]
        additions = [
            (self._dry_runs if operation.dry_run else self._operations, cluster, operation.id) for operation in new
        ]
        first, *others = list(_in_parts([self._event(cluster, at, event) for event in events], _MOST_EVENTS)) or [[]]

        def was_written(found: list[Entry]) -> bool:
            if (found[0].version if found else 0) == version:
                return False
            if found and found[0].value == text:
                return True
            raise StoreError(f"someone else has changed the stored state of {cluster}")

        await self._write(cluster, puts, additions + first, (key, version, was_written))
        self._saved_gtids.note(cluster, version + 1, state)
        self._running[cluster] = {operation.id for operation in operations if operation.state == "running"}
        for part in others:
            await self._write(cluster, [], part)
        return version + 1

    def _put_gtids(self, cluster: str, state: ClusterState) -> Message:
        return etcd.put(self.key("gtids", cluster), gtids_of(state))

    def _event(self, cluster: str, at: datetime, event: Event) -> Addition:
        return self._events, cluster, to_json(StoredEvent(id=0, cluster=cluster, time=at, **vars(event)))

    async def _write(
        self,
        led: str | None,
        puts: list[Message],
        additions: Sequence[Addition] = (),
        unchanged: tuple[str, int, Callable[[list[Entry]], bool]] | None = None,
    ) -> None:
        """Write atomically, if this controller still leads `led`. Retry if another writer has added to a log."""
        term, leader = self.terms.get(led or ""), self.key("leader", led or "")
        when = [etcd.was_created(leader, term)] if term else []
        when += [etcd.has_version(*unchanged[:2])] if unchanged else []
        counters = sorted({log.counter for log, _, _ in additions})
        otherwise = [etcd.get(key) for key in (leader, unchanged[0] if unchanged else leader, *counters)]
        async with self._appending if additions else contextlib.nullcontext():
            while True:
                numbered, tests, after = self._numbered(additions)
                done, found = await self.client.transact(puts + numbered, when + tests, otherwise)
                if done:
                    self._counters |= after
                    return
                if unchanged and unchanged[2](found[1]):
                    return
                if term and [entry.created for entry in found[0]] != [term]:
                    raise Deposed(f"another controller leads {led} now")
                for key, entries in zip(counters, found[2:], strict=True):
                    self._counters[key] = entries[0] if entries else Entry(key, "0", 0, 0)
                if after and all(self._counters[key].value == entry.value for key, entry in after.items()):
                    return

    def _numbered(self, additions: Sequence[Addition]) -> tuple[list[Message], list[Message], dict[str, Entry]]:
        """The puts, the tests that the counters are as last seen, and the counters afterwards."""
        puts, tests, after, write = [], [], {}, uuid.uuid4().hex
        for log in dict.fromkeys(log for log, _, _ in additions):
            counter = self._counters.get(log.counter, Entry(log.counter, "0", 0, 0))
            number = int(counter.value.partition(" ")[0])
            for _, cluster, text in (addition for addition in additions if addition[0] == log):
                puts += log.puts(cluster, number := number + 1, text)
            after[log.counter] = Entry(log.counter, f"{number} {write}", counter.version + 1, 0)
            puts.append(etcd.put(log.counter, after[log.counter].value))
            tests.append(etcd.has_version(log.counter, counter.version))
        return puts, tests, after

    async def note(self, cluster: str, at: datetime, event: Event) -> None:
        await self._write(None, [], [self._event(cluster, at, event)])

    async def operation(self, operation_id: str) -> Operation | None:
        return await self._one(Operation, self.key("operation", operation_id))

    async def operations(self, page: Page) -> list[tuple[int, Operation]]:
        found = []
        for part in _in_parts(await self._operations.read(self.client, page), _MOST_REQUESTS):
            _, read = await self.client.transact([etcd.get(self.key("operation", name)) for _, name in part])
            found += [
                (number, _parse(Operation, own[0].value)) for (number, _), own in zip(part, read, strict=True) if own
            ]
        return found

    async def events(self, page: Page) -> list[StoredEvent]:
        return [
            replace(_parse(StoredEvent, text), id=number) for number, text in await self._events.read(self.client, page)
        ]

    async def load_alerter(self, cluster: str) -> AlerterState:
        return await self._one(AlerterState, self.key("desk", cluster)) or AlerterState()

    async def save_alerter(self, cluster: str, alerter: AlerterState, incidents: Sequence[Incident]) -> None:
        puts = [put for incident in incidents for put in self._incidents.puts(cluster, incident.id, to_json(incident))]
        for part in _in_transactions([*puts, etcd.put(self.key("desk", cluster), to_json(alerter))]):
            await self._write(cluster, part)

    async def incident(self, incident_id: int) -> Incident | None:
        _, [found] = await self.client.transact([self._incidents.get(incident_id)])
        return _parse(Incident, found[0].value) if found else None

    async def incidents(self, page: Page) -> list[Incident]:
        return [_parse(Incident, text) for _, text in await self._incidents.read(self.client, page)]

    async def save_call(self, call: Call, key: str | None, answer: KeptAnswer | None) -> None:
        puts = [etcd.put(self.key("answer", key), to_json(answer))] if key and answer else []
        await self._write(None, puts, [(self._calls, call.cluster, to_json(_Call(call=call, key=key)))])

    async def calls(self, page: Page) -> list[Call]:
        return [
            replace(_parse(_Call, text).call, id=number) for number, text in await self._calls.read(self.client, page)
        ]

    async def kept_answer(self, key: str) -> KeptAnswer | None:
        return await self._one(KeptAnswer, self.key("answer", key))

    async def clusters(self) -> list[str]:
        found = await self.client.read(self.key("state"), etcd.end_of(self.key("state")), keys_only=True)
        return [entry.key.removeprefix(self.key("state")) for entry in found]

    async def fill(self, contents: Contents) -> None:
        await self.prepare()
        logs: dict[Log, list[tuple[int, str | None, str]]] = {
            self._events: [(event.id, event.cluster, to_json(event)) for event in contents.events],
            self._operations: [
                (number, operation.cluster, operation.id)
                for number, operation in enumerate(contents.operations, start=1)
            ],
            self._incidents: [(incident.id, incident.cluster, to_json(incident)) for incident in contents.incidents],
            self._calls: [(call.id, call.cluster, to_json(_Call(call=call, key=None))) for call in contents.calls],
        }
        puts = [etcd.put(self.key("operation", operation.id), to_json(operation)) for operation in contents.operations]
        for log, records in logs.items():
            puts += [put for number, cluster, text in records for put in log.puts(cluster, number, text)]
            puts += [etcd.put(log.counter, str(number)) for number, _, _ in records[-1:]]
        puts += [etcd.put(self.key("desk", name), to_json(state)) for name, state in contents.desks.items()]
        puts += [self._put_gtids(name, state) for name, state in contents.states.items()]
        puts += [etcd.put(self.key("state", name), _state_text(state)) for name, state in contents.states.items()]
        self._saved_gtids = SavedGtids()
        for part in _in_transactions(puts):
            await self.client.transact(part)

    async def try_writing(self) -> None:
        # etcd holds it to the quorum and the quota like any write. The comparison fails, so it leaves no revision.
        key = self.key("format")
        await self.client.transact([etcd.put(self.key("trial"), "")], [etcd.has_version(key, -1)])

    async def tidy(self) -> None:
        await self.client.stay_logged_in(self.key("format"))
        clusters = await self.clusters()
        await self._trim(self._operations, KEPT_OPERATIONS, clusters, lambda name: self.key("operation", name))
        await self._trim(self._dry_runs, _KEPT_DRY_RUNS, clusters, lambda name: self.key("operation", name))
        await self._trim(
            self._calls, KEPT_CALLS, clusters, lambda text: self.key("answer", _parse(_Call, text).key or "")
        )
        if (gone := await self._last(self._events) - KEPT_EVENTS) > 0:
            await self._delete(self._incidents.drop_up_to(gone, clusters) + self._events.drop_up_to(gone, clusters))
        # etcd keeps every old value until it is told not to.
        if self._compact and len(self._revisions) == self._revisions.maxlen:
            await self._compact_up_to(self._revisions.popleft())
        self._revisions.append(self.client.revision)

    async def _compact_up_to(self, revision: int) -> None:
        try:
            await self.client.call("kv/compaction", {"revision": str(revision)})
        except StoreError as error:
            # Another controller may have been there first.
            if "has been compacted" not in str(error):
                raise

    async def _last(self, log: Log) -> int:
        return sum(int(entry.value.partition(" ")[0]) for entry in await self.client.read(log.counter))

    async def _trim(self, log: Log, kept: int, clusters: list[str], also: Callable[[str], str]) -> None:
        first_kept = await self._last(log) - kept + 1
        while old := await log.older_than(self.client, first_kept, _MOST_REQUESTS):
            await self._delete([etcd.delete(key) for key in {also(text) for _, text in old}])
            await self._delete(log.drop_up_to(old[-1][0], clusters))

    async def _delete(self, requests: list[Message]) -> None:
        for part in _in_transactions(requests):
            await self.client.transact(part)

    async def _one(self, kind: type[Kept], key: str) -> Kept | None:
        found = await self.client.read(key)
        return _parse(kind, found[0].value) if found else None


def _state_text(state: ClusterState, write: str = "") -> str:
    return to_json(_State(with_gtids(state, ""), write, FORMAT_VERSION))


def _parse(kind: type[Kept], text: str) -> Kept:
    try:
        return from_json(kind, text)
    except ValueError:
        raise StoreError(etcd.DAMAGED) from None


def _in_parts(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while part := list(itertools.islice(remaining, size)):
        yield part


def _in_transactions(requests: Iterable[Message]) -> Iterator[list[Message]]:
    part: list[Message] = []
    size = 0
    for request in requests:
        if part and (len(part) == _MOST_REQUESTS or size + len(json.dumps(request)) > _MOST_BYTES):
            yield part
            part, size = [], 0
        part.append(request)
        size += len(json.dumps(request))
    yield from filter(None, [part])
