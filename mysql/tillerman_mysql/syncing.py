"""Lets a replica apply its backlog without a sync at each commit, and makes it durable again afterwards.

Every FLUSH is LOCAL, because any other would take a GTID.
"""

from collections.abc import Mapping

from tillerman_core.observation import ServerError
from tillerman_mysql.connection import quote
from tillerman_mysql.dialect import Dialect, is_on

_PURGE = "relay_log_purge"
# Each variable's relaxed value, which still survives a crash of mysqld alone. Only MySQL has the delay.
_RELAXED = {
    _PURGE: 0,
    "sync_binlog": 0,
    "innodb_flush_log_at_trx_commit": 2,
    "binlog_group_commit_sync_delay": 0,
}


async def to_restore(session: Dialect) -> dict[str, int]:
    """The present value of each variable that `relax` would change."""
    return {name: value for name, value in (await _values(session)).items() if value != _RELAXED[name]}


async def relax(session: Dialect, saved: Mapping[str, int]) -> None:
    # Until `restore`, the relay log may be the only durable copy of a write. So keep it, and sync it by closing it.
    await _set(session, _PURGE, 0)
    await session.on_own_channel("FLUSH LOCAL RELAY LOGS")
    for name in _RELAXED.keys() & saved.keys():
        # MariaDB asks for SUPER for InnoDB's variable. The others help without it.
        try:
            await _set(session, name, _RELAXED[name])
        except ServerError as error:
            if error.kind != "denied":
                raise


async def restore(session: Dialect, saved: Mapping[str, int]) -> None:
    changed = [name for name, value in (await _values(session)).items() if name in saved and value == _RELAXED[name]]
    for name in changed:
        if name != _PURGE:
            await _set(session, name, saved[name])
    await session.connection.batch("FLUSH LOCAL ENGINE LOGS", "FLUSH LOCAL BINARY LOGS")
    if _PURGE in changed:
        await _set(session, _PURGE, saved[_PURGE])


async def _values(session: Dialect) -> dict[str, int]:
    rows = await session.connection.query(
        f"SHOW GLOBAL VARIABLES WHERE Variable_name IN ({', '.join(map(quote, _RELAXED))})"
    )
    return {row["Variable_name"]: int(row["Value"] if row["Value"].isdigit() else is_on(row["Value"])) for row in rows}


async def _set(session: Dialect, name: str, value: int) -> None:
    await session.connection.query(f"SET GLOBAL {name} = {value:d}")
