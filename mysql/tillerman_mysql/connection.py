"""One connection in the MySQL protocol, with a deadline on every call and failures sorted by kind."""

import asyncio
import contextlib
import socket
import ssl
import warnings
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any

import aiomysql

from tillerman_core.observation import ServerError
from tillerman_core.settings.values import Address
from tillerman_mysql.aiomysql_changes import Cursor, Raw

Row = dict[str, Any]

TLS_FAILED = 2026
_ACCESS_DENIED = {1044, 1045, 1130, 1142, 1227, 1698, 3118, 3159, 4151}
_UNKNOWN_VARIABLE = 1193
_CONNECTION_ENDED = {0, 1927, 2006, 2013, 2055, 4031}

# aiomysql repeats a server's notes, such as "replica is already stopped", as Python warnings.
warnings.filterwarnings("ignore", category=aiomysql.Warning)


@dataclass(frozen=True)
class Login:
    address: Address
    user: str
    password: str = field(repr=False)
    tls: ssl.SSLContext | None = None


def quote(text: str) -> str:
    """A string literal, for a session whose `sql_mode` is empty."""
    return "'" + text.replace("\\", "\\\\").replace("'", "''").replace("\0", "\\0") + "'"


def literal(value: object) -> str:
    if value is None:
        return "NULL"
    return f"X'{value.hex()}'" if isinstance(value, bytes) else quote(str(value))


def identifier(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def table_name(dotted: str) -> str:
    return ".".join(map(identifier, dotted.split(".", 1)))


class Connection:
    """For one task at a time. A call that times out or is cancelled closes it."""

    def __init__(self, raw: Any, timeout: float) -> None:
        self._raw = raw
        self._timeout = timeout
        # Called before each batch. It may raise to stop the batch.
        self.guard: Callable[[], None] = lambda: None
        # Set when reconnecting may help: only a new connection sees a new global grant, or that a plugin has gone.
        self.is_outdated = False

    @classmethod
    async def open(cls, login: Login, timeout: float, connect_timeout: float | None = None) -> "Connection":
        raw = Raw(
            host=login.address.host,
            port=login.address.port,
            user=login.user,
            # aiomysql sends a password as Latin-1, and servers hash it as UTF-8.
            password=login.password.encode().decode("latin-1"),
            charset="utf8mb4",
            autocommit=None,
            cursorclass=Cursor,
            connect_timeout=connect_timeout,
            program_name="tillerman",
            ssl=login.tls,
        )
        try:
            async with asyncio.timeout(timeout):
                try:
                    await raw._connect()
                finally:
                    # aiomysql connects under `wait_for`, which in Python 3.11 can swallow a cancellation.
                    if (task := asyncio.current_task()) and task.cancelling():
                        raise asyncio.CancelledError
        except BaseException as error:
            raw.close()
            if isinstance(error, Exception):
                raise _classify(error, timeout) from None
            raise
        _keep_alive(raw._writer.get_extra_info("socket"))
        return cls(raw, timeout)

    @property
    def closed(self) -> bool:
        # Not `at_eof`: a server may send a last error before it hangs up.
        return bool(self._raw.closed or self._raw._reader.eof_received or self._raw._reader.exception())

    @property
    def id(self) -> int:
        """The connection's id in the server's process list."""
        return int(self._raw.thread_id())

    @property
    def own_host(self) -> str:
        return str(self._raw._writer.get_extra_info("sockname")[0])

    @property
    def is_encrypted(self) -> bool:
        return self._raw._ssl_context is not None

    async def certificates(self) -> list[str]:
        """The server's certificate chain as PEM, its own first. Empty without TLS, or if MariaDB generated it."""
        if not (self.is_encrypted and await self.value("SELECT @@ssl_cert")):
            return []
        # Python has had this call since 3.10, and makes it public only in 3.13.
        chain = self._raw._writer.get_extra_info("ssl_object")._sslobj.get_unverified_chain()
        return [certificate.public_bytes() for certificate in chain]

    async def query(self, sql: str, timeout: float | None = None) -> list[Row]:
        return (await self.batch(sql, timeout=timeout))[0]

    async def value(self, sql: str, timeout: float | None = None) -> Any:
        rows = await self.query(sql, timeout)
        return next(iter(rows[0].values())) if rows else None

    async def batch(self, *statements: str, timeout: float | None = None) -> list[list[Row]]:
        """Run statements in order, in one round trip. The first error ends the batch."""
        timeout = timeout or self._timeout
        self.guard()
        try:
            async with asyncio.timeout(timeout):
                cursor = await self._raw.cursor()
                await cursor.execute(";".join(statements))
                results = [await _rows(cursor)]
                while await cursor.nextset():
                    results.append(await _rows(cursor))
                return results
        except asyncio.CancelledError:
            self.close()
            raise
        except Exception as error:
            failure = _classify(error, timeout)
            if not failure.answered:
                self.close()
            self.is_outdated |= failure.kind == "denied" or failure.number == _UNKNOWN_VARIABLE
            raise failure from None

    async def stream(self, command: int, body: bytes) -> AsyncGenerator[bytes, None]:
        """Send a command that aiomysql lacks, and yield each packet of the answer."""
        if self.is_encrypted:
            # The server hangs up after the last packet, and uvloop then drops whatever it has not decrypted yet.
            self._raw._writer.transport.set_read_buffer_limits(high=1, low=0)
        try:
            await self._raw._execute_command(command, body)
            while True:
                async with asyncio.timeout(self._timeout):
                    packet = await self._raw._read_packet()
                if packet.is_eof_packet():
                    return
                for payload in (packet.get_all_data(), *self._raw.take_arrived_packets()):
                    yield payload[1:]
        except Exception as error:
            raise _classify(error, self._timeout) from None

    async def until_closed(self) -> None:
        """Return when the server closes the connection. A server sends nothing else unasked."""
        try:
            if not self.closed:
                await self._raw._reader.read(1)
        except (OSError, RuntimeError):  # uvloop raises RuntimeError when TLS answers a peer that has gone.
            pass
        self.close()

    def close(self) -> None:
        self._raw.close()

    def quit(self) -> None:
        """Close an idle connection politely, so that the server logs no aborted client."""
        if not self.closed and not self._raw._writer.is_closing():
            self._raw._writer.write(b"\x01\x00\x00\x00\x01")
        self.close()


def _keep_alive(sock: socket.socket) -> None:
    """Tune TCP keepalive, so that no firewall drops a connection that idles for months before a failover."""
    for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 3)):
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, option, value)


async def _rows(cursor: Any) -> list[Row]:
    names = [column[0] for column in cursor.description or ()]
    return [dict(zip(names, row, strict=True)) for row in await cursor.fetchall() or ()] if names else []


def _classify(error: Exception, timeout: float) -> ServerError:
    if isinstance(error, TimeoutError):
        return ServerError("silent", f"no answer within {timeout:g} s")
    if not isinstance(error, aiomysql.MySQLError):
        # A socket error, or a peer that does not speak the protocol.
        return ServerError("closed", f"the connection failed: {error}")
    number = error.args[0] if error.args and isinstance(error.args[0], int) else 0
    if number == 2003:
        cause = error.__cause__
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError | ssl.SSLZeroReturnError):
            # Something answers on that port, so this must not be taken for a dead server.
            why = getattr(cause, "verify_message", None) or getattr(cause, "reason", None) or cause.args[-1]
            return ServerError("denied", f"TLS failed: {why}", TLS_FAILED)
        if isinstance(cause, ConnectionRefusedError):
            return ServerError("refused", "connection refused", number)
        if isinstance(cause, ConnectionError):
            return ServerError("closed", "the connection was closed", number)
        return ServerError("silent", f"cannot connect: {str(cause) or 'no answer'}", number)
    if number in _CONNECTION_ENDED:
        return ServerError("closed", "the connection was closed", number)
    return ServerError("denied" if number in _ACCESS_DENIED else "error", f"{error.args[-1]} ({number})", number)
