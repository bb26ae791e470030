"""Keeps track of when the certificates that a cluster depends on expire."""

import asyncio
import contextlib
from collections.abc import Mapping
from datetime import UTC, datetime

from tillerman_core import expiry
from tillerman_core.database import WatchedServer
from tillerman_core.observation import ServerError

# The first pause keeps out of the way of a new leader's failover. The last lets an alert end soon after a renewal.
_FIRST_PAUSE, _USUAL_PAUSE, _PAUSE_WHILE_EXPIRING = 2.0, 600.0, 10.0


async def watch(
    databases: Mapping[str, WatchedServer], expiries: dict[str, datetime], of_files: expiry.Expiries
) -> None:
    """Keep `expiries` current. Each check logs in again, because an open connection keeps its old certificate."""
    expiries.update(of_files)
    of_servers: dict[str, datetime | None] = {}
    await asyncio.sleep(_FIRST_PAUSE)
    while True:
        for name, database in list(databases.items()):
            with contextlib.suppress(ServerError):
                of_servers[name] = min(expiry.ends_of("".join(await database.certificates()).encode()), default=None)
        expiries.clear()
        expiries.update(of_files)
        expiries.update({f"the certificate of {name}": end for name in databases if (end := of_servers.get(name))})
        await asyncio.sleep(_PAUSE_WHILE_EXPIRING if expiry.warnings(expiries, datetime.now(UTC)) else _USUAL_PAUSE)
