"""The checking client: it writes numbered rows through the floating IP, reads, and records each answer."""

import asyncio
import contextlib
import secrets
import threading
import time
from array import array
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from types import TracebackType
from typing import Self

import uvloop

from tillerman_core.errors import TillermanError
from tillerman_core.observation import ServerError
from tillerman_core.settings.values import Address
from tillerman_lab import access, ledger
from tillerman_lab.model import Lab
from tillerman_lab.network import inside
from tillerman_lab.processes import wait_for
from tillerman_mysql.connection import Connection, Login

WRITERS = 16
WRITES_PER_SECOND = 600
READERS = 2
READS_PER_SECOND = 50
MAX_WRITES = 20_000_000
# A SYN that is lost while the address moves would be sent again only after a second.
CONNECT_TIMEOUT = 0.1
# Longer than ProxySQL holds a query.
ANSWER_TIMEOUT = 12.0
RETRY_AFTER = 0.02
# Seconds of a replica's lag.
EASE_OFF_AT, CAUGHT_UP_AT = 1.0, 0.3
SLOWDOWN = 5


class CheckingClient:
    """Runs in a thread of its own for as long as its `with` block lasts. Times are `time.monotonic`."""

    def __init__(self, lab: Lab, writers: int = WRITERS, readers: int = READERS, target: Address | None = None) -> None:
        self._lab = lab
        self._writers = writers
        self._readers = readers
        self._target = target or Address(lab.vip, lab.write_port)
        self._stopping = False
        self._ended: Future[None] = Future()
        self._slowdown = 1
        self.run = secrets.randbits(62)
        self.sent = 0
        self.failed_writes = 0
        self.failed_reads = 0
        self.acknowledged = array("q")
        self.acknowledged_at = array("d")
        self.read_at = array("d")

    def __enter__(self) -> Self:
        with inside(self._lab.client_netns):
            threading.Thread(target=self._work, daemon=True).start()
        if self._writers > 1:
            threading.Thread(target=self._mind_the_replicas, daemon=True).start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop()

    def stop(self) -> None:
        """Lets the writes in flight end, so that each has its answer on record."""
        self._stopping = True
        self._ended.result(timeout=3 * ANSWER_TIMEOUT)

    def wait_for_writes(self, count: int = 200) -> None:
        """Wait until `count` writes that begin from now on have been acknowledged."""
        sent, seen = self.sent, len(self.acknowledged)
        wait_for("writes to succeed", lambda: sum(number > sent for number in self.acknowledged[seen:]) >= count)

    def write_outage(self, since: float) -> float:
        return ledger.longest_gap(self.acknowledged_at, since, time.monotonic())

    def read_outage(self, since: float) -> float:
        return ledger.longest_gap(self.read_at, since, time.monotonic())

    def account(self, server: str | None = None) -> ledger.Account:
        """Stop, and compare the record with the rows on `server`: by default the primary."""
        self.stop()
        server = server or access.status(self._lab)["primary"]
        rows = access.sql(self._lab, server, f"SELECT number FROM app.ledger WHERE run = {self.run}")
        return ledger.account(self.sent, self.acknowledged, (row["number"] for row in rows))

    def _mind_the_replicas(self) -> None:
        """On a busy machine, a replica that has fallen behind would never catch up with the full load."""
        while not self._stopping:
            time.sleep(1)
            with contextlib.suppress(TillermanError):
                lags = [server["lag_seconds"] or 0 for server in access.status(self._lab)["servers"]]
                self._slowdown = SLOWDOWN if max(lags) > (EASE_OFF_AT if self._slowdown == 1 else CAUGHT_UP_AT) else 1

    def _work(self) -> None:
        try:
            self._ended.set_result(uvloop.run(self._load()))
        except BaseException as error:
            self._ended.set_exception(error)

    async def _load(self) -> None:
        reads = Address(self._lab.vip, self._lab.read_port)
        write_pace, read_pace = WRITERS / WRITES_PER_SECOND, READERS / READS_PER_SECOND
        await asyncio.gather(
            *(self._repeat(self._write, self._target, write_pace, n / self._writers) for n in range(self._writers)),
            *(self._repeat(self._read, reads, read_pace, n / READERS) for n in range(self._readers)),
        )

    async def _repeat(
        self, work: Callable[[Connection], Awaitable[None]], address: Address, pace: float, offset: float
    ) -> None:
        login = Login(address, self._lab.app.user, self._lab.app.password)
        connection = None
        due = time.monotonic() + pace * offset
        while not self._stopping and self.sent < MAX_WRITES:
            await asyncio.sleep(due - time.monotonic())
            try:
                connection = connection or await Connection.open(login, ANSWER_TIMEOUT, CONNECT_TIMEOUT)
                await work(connection)
                due = max(due + pace * self._slowdown, time.monotonic())
            except ServerError as error:
                due = time.monotonic() + RETRY_AFTER
                # A writer that is aimed at one server has nowhere else to go.
                if connection and not (error.answered and address.host != self._lab.vip):
                    connection.close()
                    connection = None
        if connection:
            connection.quit()

    async def _write(self, connection: Connection) -> None:
        self.sent += 1
        number = self.sent
        try:
            await connection.query(f"INSERT INTO app.ledger (run, number) VALUES ({self.run}, {number})")
        except ServerError:
            self.failed_writes += 1
            raise
        self.acknowledged.append(number)
        self.acknowledged_at.append(time.monotonic())

    async def _read(self, connection: Connection) -> None:
        try:
            await connection.query("SELECT MAX(id) FROM app.ledger")
        except ServerError:
            self.failed_reads += 1
            raise
        self.read_at.append(time.monotonic())
