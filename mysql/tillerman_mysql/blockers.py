"""What on the primary would keep a switchover from making it read-only."""

import asyncio
import re

from tillerman_mysql.dialect import Dialect

_SCHEMA_CHANGE = re.compile(
    r"\s*(/\*.*?\*/\s*)*(ALTER|CREATE|DROP|RENAME|TRUNCATE|OPTIMIZE)\b", re.IGNORECASE | re.DOTALL
)


async def before_the_hold(session: Dialect, longer_than: float) -> list[str]:
    # A statement's text may hold a secret, so only its first word is shown.
    clients = await session.clients(whole_statements=True)
    names = {client.id: f"connection {client.id} ({client.user}@{client.host})" for client in clients}
    blockers = [
        f"{match[2].upper()} is running in {names[client.id]}"
        for client in clients
        if (match := _SCHEMA_CHANGE.match(client.statement))
    ]
    for row in await session.connection.query(
        "SELECT trx_mysql_thread_id AS id, TIMESTAMPDIFF(SECOND, trx_started, NOW()) AS age"
        " FROM information_schema.INNODB_TRX WHERE trx_rows_modified > 0 AND trx_mysql_thread_id > 0"
    ):
        if row["age"] > longer_than:
            # A transaction that is rolling back after a KILL, or a feed's applier's, is not in the list of clients.
            name = names.get(row["id"], f"connection {row['id']}")
            blockers.append(f"{name} has had a write transaction open for {row['age']} s")
    if prepared := await session.connection.query("XA RECOVER"):
        blockers.append(f"{len(prepared)} XA transaction(s) are prepared; see XA RECOVER")
    return blockers


async def open_transactions(session: Dialect) -> list[str]:
    # InnoDB renews this table only when nobody has read it for a tenth of a second.
    await asyncio.sleep(0.11)
    rows = await session.connection.query(
        "SELECT trx_mysql_thread_id AS id FROM information_schema.INNODB_TRX"
        " WHERE trx_rows_modified > 0 OR trx_rows_locked > 0"
    )
    ids = {row["id"] for row in rows}
    # A connection in the middle of a statement is counted by the proxy, or belongs to pt-heartbeat.
    idle = [client for client in await session.clients() if client.id in ids and client.command == "Sleep"]
    return [f"{client.user}@{client.host} (connection {client.id}, idle in a transaction)" for client in idle]
