"""Reads a server's scheduled events, and enables or disables them on that server alone."""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from tillerman_core.observation import ServerError
from tillerman_core.schedule import MOST_EVENTS, Schedule, ScheduledEvent
from tillerman_mysql.accounts import Account
from tillerman_mysql.connection import Connection, Row, identifier, quote
from tillerman_mysql.dialect import Dialect, is_on

_EVENTS = (
    "SELECT EVENT_SCHEMA AS db, EVENT_NAME AS name, DEFINER AS definer, CHARACTER_SET_CLIENT AS charset,"
    " COLLATION_CONNECTION AS collation_name,"
    " TIMESTAMPDIFF(MICROSECOND, UTC_TIMESTAMP(6), CONVERT_TZ(EXECUTE_AT, TIME_ZONE, '+00:00')) AS due_in"
    " FROM information_schema.EVENTS"
)
_NO_PRIVILEGE = (1044, 1142)


async def read(connection: Connection) -> Schedule:
    if await connection.value("SELECT @@event_scheduler") != "ON":
        return Schedule()
    try:
        # information_schema silently hides events without the EVENT privilege, whereas SHOW EVENTS fails.
        _, rows = await connection.batch(
            "SHOW EVENTS FROM mysql", f"{_EVENTS} WHERE STATUS = 'ENABLED' ORDER BY 1, 2 LIMIT {MOST_EVENTS + 1}"
        )
    except ServerError as error:
        if not error.answered:
            raise
        is_denied = error.number in _NO_PRIVILEGE
        return Schedule(problem="its account lacks the EVENT privilege" if is_denied else str(error))
    now = datetime.now(UTC)
    events = [
        ScheduledEvent(row["db"], row["name"], None if row["due_in"] is None else now + _due_in(row)) for row in rows
    ]
    too_many = f"there are more than {MOST_EVENTS:,}" if len(events) > MOST_EVENTS else ""
    return Schedule(tuple(events[:MOST_EVENTS]), too_many)


async def enable(session: Dialect, events: Collection[ScheduledEvent]) -> None:
    """Enable the events and the scheduler. Skip a dropped event, and a one-time event whose time has passed."""
    rows = await _rows_of(session.connection, events, "STATUS != 'ENABLED'")
    await _alter(session, [row for row in rows if row["due_in"] is None or row["due_in"] > 0], "ENABLE")
    if not is_on(await session.connection.value("SELECT @@event_scheduler")):
        await session.connection.query("SET GLOBAL event_scheduler = ON")


async def disable(session: Dialect, events: Collection[ScheduledEvent]) -> None:
    """Give the events the status that they have on a replica, with DISABLE ON REPLICA."""
    replica = "REPLICA" if session.facts.version >= (8, 2) and not session.is_mariadb else "SLAVE"
    await _alter(session, await _rows_of(session.connection, events, "STATUS = 'ENABLED'"), f"DISABLE ON {replica}")


def alter_statement(schema: str, name: str, definer: str, status: str) -> str:
    # Without a DEFINER clause, the definer would become whoever runs the statement.
    user, _, host = definer.rpartition("@")
    return f"ALTER DEFINER = {Account(user, host or None)} EVENT {identifier(schema)}.{identifier(name)} {status}"


def _due_in(row: Row) -> timedelta:
    return timedelta(microseconds=row["due_in"])


async def _rows_of(connection: Connection, events: Collection[ScheduledEvent], condition: str) -> list[Row]:
    wanted = {(event.schema, event.name) for event in events}
    _, rows = await connection.batch("SHOW EVENTS FROM mysql", f"{_EVENTS} WHERE {condition}")
    return [row for row in rows if (row["db"], row["name"]) in wanted]


async def _alter(session: Dialect, rows: list[Row], status: str) -> None:
    """Set each event's status, unlogged. If the server refuses one, try the rest, and then raise the first error."""
    failures = []
    for row in rows:
        try:
            # ALTER EVENT stores the session's character set, by which the event's body is read from then on.
            await session.run_unlogged(
                f"SET character_set_client = {quote(row['charset'])},"
                f" collation_connection = {quote(row['collation_name'])}",
                alter_statement(row["db"], row["name"], row["definer"], status),
            )
        except ServerError as error:
            if not error.answered:
                raise
            failures.append(ServerError(error.kind, f"{row['db']}.{row['name']}: {error}", error.number))
        finally:
            if not session.connection.closed:
                await session.connection.query("SET NAMES utf8mb4")
    if failures:
        raise failures[0]
