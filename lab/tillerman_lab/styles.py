"""The ways in which applications write a row. Each is given a connection and the row's two numbers."""

import contextlib
import struct
from collections.abc import Awaitable, Callable
from weakref import WeakKeyDictionary

from tillerman_core.observation import ServerError
from tillerman_mysql.connection import Connection

Style = Callable[[Connection, int, int], Awaitable[None]]

_INSERT = "INSERT INTO app.ledger (run, number) VALUES ({}, {})"
KEYED = "CREATE TABLE IF NOT EXISTS app.keyed (run BIGINT, number BIGINT, PRIMARY KEY (run, number)) ENGINE=InnoDB"
_PREPARE, _EXECUTE, _BIGINT = 0x16, 0x17, 0x08
# What each connection has set up once, and relies on from then on.
_prepared: WeakKeyDictionary[Connection, bytes] = WeakKeyDictionary()
_named: WeakKeyDictionary[Connection, bool] = WeakKeyDictionary()


async def autocommit(connection: Connection, run: int, number: int) -> None:
    await connection.query(_INSERT.format(run, number))


async def in_a_transaction(connection: Connection, run: int, number: int) -> None:
    await connection.query("BEGIN")
    await autocommit(connection, run, number)
    await connection.query("COMMIT")


async def prepared(connection: Connection, run: int, number: int) -> None:
    """In the binary protocol, as drivers prepare. aiomysql has no call for it."""
    if connection not in _prepared:
        answer = [packet async for packet in connection.stream(_PREPARE, _INSERT.format("?", "?").encode())]
        _prepared[connection] = answer[0][:4]
    # No cursor, one run, no NULL, and then the types and the values.
    body = _prepared[connection] + struct.pack("<BIBBHHqq", 0, 1, 0, 1, _BIGINT, _BIGINT, run, number)
    async with contextlib.aclosing(connection.stream(_EXECUTE, body)) as packets:
        await anext(packets)


async def after_set_names(connection: Connection, run: int, number: int) -> None:
    if connection not in _named:
        await connection.query("SET NAMES latin1")
        _named[connection] = True
    if await connection.value("SELECT CHARSET('x')") != "latin1":
        raise ServerError("error", "the session has lost its character set")
    await autocommit(connection, run, number)


async def insert_ignore(connection: Connection, run: int, number: int) -> None:
    await connection.query(f"INSERT IGNORE INTO app.keyed (run, number) VALUES ({run}, {number})")


async def upsert(connection: Connection, run: int, number: int) -> None:
    await connection.query(
        f"INSERT INTO app.keyed (run, number) VALUES ({run}, {number}) ON DUPLICATE KEY UPDATE number = {number}"
    )


# Sent again, they change nothing and log nothing. So a server that shows a row too soon answers OK at once.
IDEMPOTENT: tuple[Style, ...] = (insert_ignore, upsert)
ALL: tuple[Style, ...] = (autocommit, in_a_transaction, prepared, after_set_names)
