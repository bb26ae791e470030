"""Keeps a replica's log files small, since a promotion waits while they are deleted or searched.

A change of source deletes the relay logs. A new primary reads a binlog file from its start to find a replica's place.
"""

from tillerman_core.observation import Source
from tillerman_mysql.dialect import Dialect, is_on

# Files are allowed to be larger where more than this many would be kept.
_MOST_BINLOGS = 500
_SHORT_LAG = 1


async def rotate_large_ones(session: Dialect, source: Source, limit: int) -> bool:
    """Begin a new file in place of each one that is over `limit` bytes. Returns whether there was such a one."""
    binlogs, [relay_log] = await session.connection.batch("SHOW BINARY LOGS", "SELECT @@relay_log_purge AS is_purged")
    rotates_binlog = binlog_is_large([row["File_size"] for row in binlogs], limit)
    rotates_relay_log = is_on(relay_log["is_purged"]) and relay_log_is_large(source, limit)
    if rotates_binlog:
        await session.connection.query("FLUSH LOCAL BINARY LOGS")
    if rotates_relay_log:
        await session.on_own_channel("FLUSH LOCAL RELAY LOGS")
    return rotates_binlog or rotates_relay_log


def binlog_is_large(sizes: list[int], limit: int) -> bool:
    return sizes[-1] > max(limit, sum(sizes) // _MOST_BINLOGS)


def relay_log_is_large(source: Source, limit: int) -> bool:
    """Whether it keeps much that has been applied. The server itself deletes a file once its applier has left it."""
    has_little_to_apply = (source.lag_seconds or 0) <= _SHORT_LAG
    return source.applying_at[1] > limit or (has_little_to_apply and source.relay_log_bytes > limit)
