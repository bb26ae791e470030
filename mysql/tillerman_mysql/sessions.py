"""The controller's connections to one server, and the ousting of an earlier controller's.

Three are kept open. One watches. One makes changes, and holds a named lock, so that a change
which timed out is known to be over before the next begins. One commits rows, because a commit that
waits for an acknowledgement cannot always be killed, and must not stand in the way of a change.
Whatever may run beside those opens a connection of its own.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Literal

from tillerman_core.database import LeaderLease
from tillerman_core.observation import ServerError
from tillerman_mysql.connection import Connection, Login, quote
from tillerman_mysql.dialect import Dialect, making_sense, read_facts
from tillerman_mysql.mariadb import Mariadb
from tillerman_mysql.mysql import Mysql

Purpose = Literal["watch", "change", "commit"]

CHANGE_TIMEOUT = 10.0
_OUST_ROUNDS, _OUST_PAUSE = 200, 0.005


class Sessions:
    def __init__(
        self, cluster: str, login: Login, watch_timeout: float, leader_lease: LeaderLease | None, channel: str
    ) -> None:
        self._cluster = cluster
        self._channel = channel
        self._login = login
        self._watch_timeout = watch_timeout
        self._kept: dict[Purpose, Dialect] = {}
        self._opening: defaultdict[Purpose, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._leader_lease = leader_lease
        self._first_contact = asyncio.Lock()
        self._has_ousted_others = False
        self._boot_and_plugins: object = None

    @property
    def watcher(self) -> Dialect | None:
        return self._kept.get("watch")

    def close(self) -> None:
        for session in self._kept.values():
            session.connection.quit()

    async def kept_for(self, purpose: Purpose) -> Dialect:
        async with self._opening[purpose]:
            return await self._open_if_need_be(purpose)

    async def _open_if_need_be(self, purpose: Purpose) -> Dialect:
        session = self._kept.get(purpose)
        # A host that lost power has closed no connection, so one from before a restart may look open.
        is_current = session and (session.facts.boot, session.facts.role_words) == self._boot_and_plugins
        if session is None or session.connection.closed or session.connection.is_outdated or not is_current:
            if session:
                session.connection.quit()
            if purpose == "watch":
                session = await self._open_watcher()
            else:
                session = await self._open(CHANGE_TIMEOUT, "tillerman.change" if purpose == "change" else None)
                session.reads_purged = False
            self._kept[purpose], self._boot_and_plugins = session, (session.facts.boot, session.facts.role_words)
        return session

    @contextlib.asynccontextmanager
    async def of_its_own(self, timeout: float = CHANGE_TIMEOUT) -> AsyncIterator[Dialect]:
        session = await self._open(timeout)
        try:
            with making_sense():
                yield session
        finally:
            session.connection.quit()

    async def _open_watcher(self) -> Dialect:
        """Open the read-only watch connection, with no lease. The lock keeps `_oust_others` from killing it."""
        async with self._first_contact:
            session = await open_session(
                self._login, self._cluster, self._watch_timeout, self._watch_timeout, self._channel
            )
            self._kept["watch"] = session
            return session

    async def _open(self, timeout: float, lock: str | None = None) -> Dialect:
        if self._leader_lease is None or self._has_ousted_others:
            return await self._open_confirmed(timeout, lock)
        async with self._first_contact:
            return await self._open_confirmed(timeout, lock)

    async def _open_confirmed(self, timeout: float, lock: str | None) -> Dialect:
        """Connect, and only then confirm the lease, so that any later leader finds this connection and kills it."""
        session = await open_session(self._login, self._cluster, timeout, self._watch_timeout, self._channel)
        try:
            if self._leader_lease:
                await self._leader_lease.confirm()
                session.connection.guard = self._leader_lease.check
                if not self._has_ousted_others:
                    await self._oust_others(session)
            # Galera may refuse the lock, and no member is ever changed.
            if lock and not session.facts.is_galera:
                await take_lock(session, lock)
        except BaseException:
            session.connection.close()
            raise
        return session

    async def _oust_others(self, session: Dialect) -> None:
        """Kill earlier controllers' connections. One that stays listed as Killed can send nothing more."""
        own = {dialect.connection.id for dialect in self._kept.values() if not dialect.connection.closed}
        threads = [thread for thread in await session.threads() if thread.user == self._login.user]
        # Spare commits on MariaDB: killing a waiting commit acknowledges the rest of its commit group. Its controller
        # is waiting for the answer, and checks its lease before it sends anything more.
        others = {thread.id for thread in threads if not (session.is_mariadb and thread.is_committing)} - own
        for _ in range(_OUST_ROUNDS):
            if not others:
                self._has_ousted_others = True
                return
            for other in others:
                await session.kill(other)
            await asyncio.sleep(_OUST_PAUSE)
            others &= {thread.id for thread in await session.threads() if thread.command != "Killed"}
        raise ServerError("error", f"connection {min(others)} of an earlier controller does not end")


async def open_session(
    login: Login, cluster: str, timeout: float, connect_timeout: float, channel: str = ""
) -> Dialect:
    connection = await Connection.open(login, timeout, connect_timeout)
    try:
        with making_sense():
            is_mariadb, facts = await read_facts(connection, cluster)
    except BaseException:
        connection.close()
        raise
    # An account that may not read the journal would otherwise connect anew for each look.
    connection.is_outdated = False
    return (Mariadb if is_mariadb else Mysql)(connection, facts, channel)


async def take_lock(session: Dialect, name: str) -> None:
    holder = await session.connection.value(f"SELECT IS_USED_LOCK({quote(name)})")
    if holder:
        await session.kill(holder)
    if not await session.connection.value(f"SELECT GET_LOCK({quote(name)}, 5)"):
        raise ServerError("error", f"an earlier change, in connection {holder}, has not ended yet")
