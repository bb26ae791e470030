"""Keeps a session from going on without its locks.

MaxScale moves a session to the next writer whether or not it has used GET_LOCK or LOCK TABLES, and tells it nothing.
So each session that may have a lock is closed first. In a switchover the old writer is asked who has one, and the last
statements of each session cover the instant between that answer and the hold. In a failover nobody can be asked.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from tillerman_core.observation import ServerError
from tillerman_core.proxy import LocksUnknown, TiedSession
from tillerman_core.route import Route
from tillerman_core.settings.values import Address
from tillerman_maxscale.rest import Call, Document, Rest, making_sense
from tillerman_mysql.locks import INSTALL_PLUGIN, NO_PLUGIN, LockReader

RETAINED_STATEMENTS = 20
_LOCKING = re.compile(r"\b(GET_LOCK|RELEASE_LOCK|RELEASE_ALL_LOCKS)\s*\(|\b((?:UN)?LOCK)\s+TABLES?\b", re.IGNORECASE)
_UNSEEN = "the agent cannot tell which sessions hold a lock, so a switchover would have to close them all"


@dataclass
class _Hold:
    # The sessions that have been seen with a lock. None if that could not be found out.
    holders: set[int] | None = field(default_factory=set)


class LockGuard:
    """For one cluster's writer service."""

    def __init__(self, rest: Rest, service: str, reader: LockReader) -> None:
        self._rest, self._service, self._reader = rest, service, reader
        self._hold: _Hold | None = None

    async def holders(self, route: Route, server_id: str) -> list[TiedSession]:
        """MaxScale knows the writer as `server_id`."""
        if fault := await self.retention_fault():
            raise LocksUnknown(fault)
        return await self._holders(route, server_id)

    async def _holders(self, route: Route, server_id: str) -> list[TiedSession]:
        try:
            locks = await self._reader.holders(_address_of(route, route.writer or ""))
        except ServerError as error:
            raise LocksUnknown(_fault_of(route.writer or "", error)) from None
        with making_sense():
            return [
                TiedSession(int(one["id"]), _client_of(one), locks[thread], age=0)
                for one in (await self._sessions("user,remote,port,connections") if locks else ())
                for thread in _connections(one, server_id) & locks.keys()
            ]

    async def look(self, route: Route, server_id: str) -> None:
        """Just before a hold, and during it."""
        look, self._hold = self._holders if self._hold else self.holders, self._hold or _Hold()
        try:
            if self._hold.holders is not None:
                self._hold.holders |= {session.id for session in await look(route, server_id)}
        except LocksUnknown:
            self._hold.holders = None

    async def close_holders(self, stays: str | None) -> list[str]:
        """`stays` is the writer, if that has only been held. A session that is still connected there has its locks."""
        holders = self._hold.holders if self._hold else None
        with making_sense():
            doomed = [
                one["id"]
                for one in await self._sessions("connections" + ",queries" * (holders is not None))
                if (holders is None or int(one["id"]) in holders or may_hold_a_lock(_statements_of(one)))
                and not (stays and _connections(one, stays))
            ]
        for session in doomed:
            await self._rest.send(Call("DELETE", f"sessions/{session}", may_be_gone=True))
        self._hold = None
        return [f"{self._service}: {len(doomed)} session(s) that may have held a lock are closed"] * bool(doomed)

    async def faults(self, route: Route) -> list[str]:
        found = list(filter(None, [await self.retention_fault()]))
        for name in (name for name, server in route.servers.items() if server.flavor == "mariadb"):
            try:
                await self._reader.holders(_address_of(route, name))
            except ServerError as error:
                found += [_fault_of(name, error)] * (error.number == NO_PLUGIN)
        return found

    async def retention_fault(self) -> str | None:
        with making_sense():
            service = await self._rest.get(f"services/{self._service}?fields[services]=parameters")
            if service["attributes"]["parameters"]["retain_last_statements"] >= RETAINED_STATEMENTS:
                return None
        return f"{_UNSEEN}; run `maxctrl alter service {self._service} retain_last_statements={RETAINED_STATEMENTS}`"

    async def _sessions(self, fields: str) -> list[Document]:
        found = await self._rest.get(f"sessions?fields[sessions]={fields},services")
        return [one for one in found if one["relationships"]["services"]["data"][0]["id"] == self._service]

    def close(self) -> None:
        self._reader.close()


def may_hold_a_lock(statements: Iterable[str]) -> bool:
    """Whether these, oldest first, take a lock and do not give it up again."""
    named, tables = 0, False
    for match in _LOCKING.finditer("\n".join(statements)):
        word = (match[1] or match[2]).upper()
        named = {"GET_LOCK": named + 1, "RELEASE_LOCK": max(named - 1, 0), "RELEASE_ALL_LOCKS": 0}.get(word, named)
        tables = {"LOCK": True, "UNLOCK": False}.get(word, tables)
    return named > 0 or tables


def _fault_of(server: str, error: ServerError) -> str:
    return f"{_UNSEEN}; " + (
        f"on {server}, run {INSTALL_PLUGIN}" if error.number == NO_PLUGIN else f"{server}: {error}"
    )


def _address_of(route: Route, name: str) -> Address:
    return Address(route.servers[name].host, route.servers[name].port)


def _client_of(session: Document) -> str:
    return "{user:.80}@{remote}:{port}".format_map(session["attributes"])


def _connections(session: Document, server_id: str) -> set[int]:
    return {one["connection_id"] for one in session["attributes"]["connections"] if one["server"] == server_id}


def _statements_of(session: Document) -> list[str]:
    return [query.get("statement", "") for query in session["attributes"]["queries"]]
