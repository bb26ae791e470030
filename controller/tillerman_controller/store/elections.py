"""Who leads which cluster. With SQLite this controller leads them all; with etcd, each leader holds a lease."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from tillerman_controller.model.leaders import Member, Standing
from tillerman_controller.store import etcd_client as etcd
from tillerman_controller.store.etcd import EtcdStore
from tillerman_controller.store.interface import Deposed, StoreError
from tillerman_core.database import LeaderLease
from tillerman_service.tasks import WakeUp, first_of, now

# A watch is only a hint, so the leaders are also read this often, and a watch is begun afresh.
_READ_EVERY, _WATCH_FOR = 1.0, 60.0
_LAST_WORDS = 1.0


class Elections(Protocol):
    # Empty while there is no session.
    standing: Standing
    # This controller's. The others are told, since only a cluster's leader raises its alerts.
    reload_error: str

    async def session(self, on_change: Callable[[], None], on_event: Callable[[], None]) -> None:
        """Take part in the elections until cancelled, or until a `StoreError` is raised."""

    async def leave(self) -> None:
        """Give up the lease, so that the others take over at once. Call it only when no cluster is led any more."""

    async def stand(self, cluster: str) -> LeaderLease | None:
        """Become the cluster's leader, or raise `Deposed` if another was quicker. A sole controller gets no lease."""

    async def resign(self, cluster: str) -> None: ...


class NoElections:
    def __init__(self, url: str, clusters: Collection[str]) -> None:
        self.standing = Standing("self", {"self": Member(url, list(clusters), 0.0)}, {})
        self.reload_error = ""

    async def session(self, on_change: Callable[[], None], on_event: Callable[[], None]) -> None:
        on_change()
        await asyncio.Event().wait()

    async def leave(self) -> None:
        pass

    async def stand(self, cluster: str) -> None:
        pass

    async def resign(self, cluster: str) -> None:
        pass


@dataclass
class _Lease:
    id: int
    # Counted from before the request was sent, so the lease never ends sooner in etcd than here.
    ends_at: float


@dataclass(frozen=True)
class _Term:
    store: EtcdStore
    cluster: str
    lease: _Lease
    created: int

    def check(self) -> None:
        if now() >= self.lease.ends_at or self.store.terms.get(self.cluster) != self.created:
            raise Deposed(f"this controller's lease on {self.cluster} has ended")

    async def confirm(self) -> None:
        self.check()
        if [entry.created for entry in await self.store.client.read(self.store.key("leader", self.cluster))] != [
            self.created
        ]:
            raise Deposed(f"another controller leads {self.cluster} now")


class EtcdElections:
    def __init__(self, store: EtcdStore, url: str, clusters: Collection[str], seconds: int) -> None:
        self.standing = Standing()
        self._store, self._client = store, store.client
        self.reload_error = ""
        self._url, self._clusters = url, list(clusters)
        self._seconds = seconds
        self._lease = _Lease(0, 0.0)
        self._changed = WakeUp()

    async def session(self, on_change: Callable[[], None], on_event: Callable[[], None]) -> None:
        await self._store.prepare()
        asked_at, wanted = now(), secrets.randbits(62) + 1
        # With an id of our own, a grant whose answer is lost can still be revoked.
        lease = self._lease = _Lease(wanted, 0.0)
        await self._client.call("lease/grant", {"ID": str(wanted), "TTL": str(self._seconds)})
        lease.ends_at = asked_at + self._seconds
        await self._introduce_myself()
        watches = [self._watch(self._store.key(kind), self._changed.wake) for kind in ("leader", "controller")]
        watches.append(self._watch(self._store.event_counter, on_event))
        try:
            await first_of(self._renew(lease), self._until_lapsed(lease), self._follow(on_change), *watches)
        finally:
            self.standing, lease.ends_at = Standing(), 0.0

    async def _introduce_myself(self) -> None:
        about = json.dumps({"url": self._url, "clusters": self._clusters, "reload_error": self.reload_error})
        await self._client.transact(
            [etcd.put(self._store.key("controller", str(self._lease.id)), about, self._lease.id)]
        )

    async def leave(self) -> None:
        self._store.terms = dict.fromkeys(self._store.terms, -1)
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_LAST_WORDS):
                await self._client.call("lease/revoke", {"ID": str(self._lease.id)})

    async def stand(self, cluster: str) -> LeaderLease:
        key, lease = self._store.key("leader", cluster), self._lease
        take = [etcd.put(key, str(lease.id), lease.id), etcd.get(key)]
        _, (*_, [leader]) = await self._client.transact(take, [etcd.was_created(key, 0)], [etcd.get(key)])
        self._changed.wake()
        if leader.value != str(lease.id):
            raise Deposed(f"another controller leads {cluster}")
        self._store.terms[cluster] = leader.created
        return _Term(self._store, cluster, lease, leader.created)

    async def resign(self, cluster: str) -> None:
        key, created = self._store.key("leader", cluster), self._store.terms.get(cluster, -1)
        # No key has the revision -1, so every later write as this cluster's leader fails.
        self._store.terms[cluster] = -1
        if created > 0:
            await self._client.transact([etcd.delete(key)], [etcd.was_created(key, created)])

    async def _renew(self, lease: _Lease) -> None:
        while True:
            await asyncio.sleep(self._seconds / 6)
            asked_at = now()
            if not int((await self._client.call("lease/keepalive", {"ID": str(lease.id)})).get("TTL", 0)):
                raise Deposed("this controller's lease has run out")
            lease.ends_at = asked_at + self._seconds

    async def _until_lapsed(self, lease: _Lease) -> None:
        while (left := lease.ends_at - now()) > 0:
            await asyncio.sleep(left)
        raise Deposed("this controller could not renew its lease in time")

    async def _follow(self, on_change: Callable[[], None]) -> None:
        keys = [self._store.key(kind) for kind in ("controller", "leader")]
        while True:
            _, (members, leaders) = await self._client.transact([etcd.get(key, etcd.end_of(key)) for key in keys])
            known, present = self.standing.members, {entry.key.removeprefix(keys[0]): entry.value for entry in members}
            if str(self._lease.id) not in present:
                raise Deposed("this controller's entry has gone from etcd")
            self.standing = Standing(
                str(self._lease.id),
                {name: _member(text, known.get(name)) for name, text in present.items()},
                {entry.key.removeprefix(keys[1]): entry.value for entry in leaders},
            )
            on_change()
            if self.standing.members[str(self._lease.id)].reload_error != self.reload_error:
                await self._introduce_myself()
            await self._changed.wait(_READ_EVERY)

    async def _watch(self, prefix: str, tell: Callable[[], None]) -> None:
        async def pass_on() -> None:
            async for _ in self._client.changes(prefix):
                tell()

        async def until_its_member_is_given_up(member: str) -> None:
            while self._client.member == member:
                await asyncio.sleep(0.1)

        while True:
            await first_of(pass_on(), until_its_member_is_given_up(self._client.member), timeout=_WATCH_FOR)
            await asyncio.sleep(0.1)


def _member(text: str, known: Member | None) -> Member:
    first_seen_at = known.first_seen_at if known else now()
    try:
        about = json.loads(text)
        return Member(about["url"], about["clusters"], first_seen_at, about.get("reload_error", ""))
    except (ValueError, LookupError, TypeError):
        return Member("", [], first_seen_at)
