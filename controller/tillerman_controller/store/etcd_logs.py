"""Lists of records in etcd, each numbered in the order in which they were stored.

A record is under `all`, and again under its cluster. A key counts down, since etcd reads only forwards cheaply.
"""

from dataclasses import dataclass

from tillerman_controller.store import etcd_client as etcd
from tillerman_controller.store.etcd_client import Entry, Etcd, Message
from tillerman_controller.store.interface import Page

_TOP = 10**16 - 1


@dataclass(frozen=True)
class Log:
    root: str

    @property
    def counter(self) -> str:
        return f"{self.root}/last"

    def _folder(self, cluster: str | None) -> str:
        return f"{self.root}/all/" if cluster is None else f"{self.root}/of/{cluster}/"

    def _key(self, cluster: str | None, number: int) -> str:
        return f"{self._folder(cluster)}{_TOP - number:016d}"

    def puts(self, cluster: str | None, number: int, text: str) -> list[Message]:
        return [etcd.put(self._key(owner, number), text) for owner in dict.fromkeys((None, cluster))]

    def get(self, number: int) -> Message:
        return etcd.get(self._key(None, number))

    async def read(self, client: Etcd, page: Page) -> list[tuple[int, str]]:
        if page.cluster is not None and (not page.cluster or "/" in page.cluster):
            return []
        before = page.before
        if page.after is not None and page.cluster is None:
            # The numbers have no gaps, so this spares etcd from sorting all that follow.
            oldest = await client.read(self._key(None, page.after + page.limit), self._key(None, page.after), limit=1)
            before = min(before or _TOP, page.after + page.limit + 1) if oldest else before
        start = self._folder(page.cluster) if before is None else self._key(page.cluster, before - 1)
        end = self._key(page.cluster, page.after or 0)
        order = {} if page.after is None else {"sort_order": "DESCEND", "sort_target": "KEY"}
        return [(_number(entry), entry.value) for entry in await client.read(start, end, limit=page.limit, **order)]

    async def older_than(self, client: Etcd, number: int, limit: int) -> list[tuple[int, str]]:
        """Up to `limit` of the oldest records that are numbered below `number`, oldest first."""
        return await self.read(client, Page(limit=limit, before=number, after=0)) if number > 1 else []

    def drop_up_to(self, number: int, clusters: list[str]) -> list[Message]:
        return [etcd.delete(self._key(owner, number), etcd.end_of(self._folder(owner))) for owner in (*clusters, None)]


def _number(entry: Entry) -> int:
    return _TOP - int(entry.key.rpartition("/")[2])
