"""tillerman's own replicated tables: the journal of promotions, and the barrier rows."""

from tillerman_core.observation import JournalRow, ServerError
from tillerman_mysql.connection import Connection, quote

FORMAT_VERSION = 1
KEPT_EPOCHS = 1000
# A commit that waits for an acknowledgement keeps its row locked, and only a later commit can release
# it. So barriers take turns over a few rows, which also bounds how many can wait.
BARRIER_SLOTS = 16

NO_SUCH_TABLE = {1049, 1146}
LOCKED = "takes no write: it is under a lock, such as a backup holds"
_CREATE = (
    "CREATE DATABASE IF NOT EXISTS tillerman",
    "CREATE TABLE IF NOT EXISTS tillerman.journal ("
    " cluster VARBINARY(63) NOT NULL, epoch BIGINT UNSIGNED NOT NULL, primary_name VARCHAR(63) NOT NULL,"
    " written_at DATETIME(6) NOT NULL, format_version SMALLINT UNSIGNED NOT NULL,"
    " PRIMARY KEY (cluster, epoch)) ENGINE=InnoDB",
    "CREATE TABLE IF NOT EXISTS tillerman.barrier ("
    " server_id INT UNSIGNED NOT NULL, slot TINYINT UNSIGNED NOT NULL, written_at DATETIME(6) NOT NULL,"
    " PRIMARY KEY (server_id, slot)) ENGINE=InnoDB",
)


async def newest_row(connection: Connection, cluster: str) -> JournalRow | None:
    rows = await connection.query(
        f"SELECT epoch, primary_name FROM tillerman.journal WHERE cluster = {quote(cluster)}"
        " ORDER BY epoch DESC LIMIT 1"
    )
    return JournalRow(rows[0]["epoch"], rows[0]["primary_name"]) if rows else None


async def newest_or_blank(connection: Connection, cluster: str) -> JournalRow:
    try:
        row = await newest_row(connection, cluster)
    except ServerError as error:
        if not error.answered:
            raise
        row = None
    return row or JournalRow(0, "")


async def write_journal(
    connection: Connection, cluster: str, epoch: int, primary: str, timeout: float, is_galera: bool
) -> None:
    await _write(
        connection,
        "REPLACE INTO tillerman.journal (cluster, epoch, primary_name, written_at, format_version)"
        f" VALUES ({quote(cluster)}, {epoch:d}, {quote(primary)}, UTC_TIMESTAMP(6), {FORMAT_VERSION})",
        timeout,
    )
    trim = f"DELETE FROM tillerman.journal WHERE cluster = {quote(cluster)} AND epoch <= {epoch - KEPT_EPOCHS}"
    if epoch > KEPT_EPOCHS and is_galera:
        await connection.query(trim, timeout)
    elif epoch > KEPT_EPOCHS:
        # Log the DELETE as a statement, so that it does not stop a replica that lacks one of the rows.
        await connection.batch(
            "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ",
            "SET SESSION binlog_format = STATEMENT",
            trim,
            "SET SESSION binlog_format = DEFAULT",
            timeout=timeout,
        )


async def write_barrier(connection: Connection, turn: int, timeout: float) -> None:
    await _write(
        connection,
        "REPLACE INTO tillerman.barrier (server_id, slot, written_at)"
        f" VALUES (@@server_id, {turn % BARRIER_SLOTS}, UTC_TIMESTAMP(6))",
        timeout,
    )


async def write_probe(connection: Connection, turn: int, timeout: float) -> None:
    """Write a barrier row unless read_only is on. The SQL checks that, since tillerman's account bypasses it."""
    await _write(
        connection,
        "REPLACE INTO tillerman.barrier (server_id, slot, written_at)"
        f" SELECT @@server_id, {turn % BARRIER_SLOTS}, UTC_TIMESTAMP(6) FROM DUAL WHERE NOT @@read_only",
        timeout,
    )


async def _write(connection: Connection, statement: str, timeout: float) -> None:
    try:
        await connection.query(statement, timeout)
    except ServerError as error:
        if error.number not in NO_SUCH_TABLE:
            raise
        await connection.batch(*_CREATE, statement, timeout=timeout)
