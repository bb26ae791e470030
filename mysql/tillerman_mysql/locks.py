"""Finds who holds named locks or table locks. MariaDB shows that only with its metadata_lock_info plugin."""

import asyncio
from collections import defaultdict
from collections.abc import Callable

from tillerman_core.settings.values import Address
from tillerman_mysql.connection import Connection, Login

NO_PLUGIN = 1109
INSTALL_PLUGIN = "INSTALL SONAME 'metadata_lock_info'"
_TIMEOUT = 1.0
_HOLDERS = (
    "SELECT DISTINCT THREAD_ID AS id, IF(LOCK_TYPE = 'User lock', 'a named lock', 'table locks') AS what"
    " FROM information_schema.METADATA_LOCK_INFO WHERE LOCK_TYPE = 'User lock'"
    " OR LOCK_MODE IN ('MDL_SHARED_NO_READ_WRITE', 'MDL_SHARED_READ_ONLY') ORDER BY what"
)


class LockReader:
    """Reads the lock holders. It keeps a connection to each server, so that a switchover waits for no login."""

    def __init__(self, login_to: Callable[[Address], Login]) -> None:
        self._login_to = login_to
        self._connections: dict[Address, Connection] = {}
        self._in_use: defaultdict[Address, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def holders(self, address: Address) -> dict[int, tuple[str, ...]]:
        """The kinds of lock that each connection holds, by connection id."""
        async with self._in_use[address]:
            if address not in self._connections or self._connections[address].closed:
                self._connections[address] = await Connection.open(self._login_to(address), _TIMEOUT)
            rows = await self._connections[address].query(_HOLDERS)
        return {row["id"]: tuple(lock["what"] for lock in rows if lock["id"] == row["id"]) for row in rows}

    def close(self) -> None:
        for connection in self._connections.values():
            connection.quit()
