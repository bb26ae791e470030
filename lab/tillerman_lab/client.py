"""The checking client: it writes numbered rows through the floating IP, reads, and records each answer."""

import asyncio
import contextlib
import secrets
import threading
import time
from array import array
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from functools import partial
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
from tillerman_lab.styles import IDEMPOTENT, Style, autocommit
from tillerman_mysql.connection import Connection, Login
from tillerman_service.tasks import WakeUp, first_of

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
# Each try that is given up leaves a connection waiting on the server, so much less would use them all up.
RETRY_PATIENCE = 1.0
# Seconds of a replica's lag.
EASE_OFF_AT, CAUGHT_UP_AT = 1.0, 0.3
LEAST_SLOWDOWN, MOST_SLOWDOWN = 5.0, 20.0


def next_slowdown(slowdown: float, lag: float) -> float:
    """A MySQL replica on busy cores applies as few as 120 commits a second, so a lag that grows slows the load more."""
    if lag <= (EASE_OFF_AT if slowdown == 1 else CAUGHT_UP_AT):
        return 1.0
    return max(slowdown, LEAST_SLOWDOWN, min(lag, MOST_SLOWDOWN))


class CheckingClient:
    """Runs in a thread of its own for as long as its `with` block lasts. Times are `time.monotonic`."""

    table = "app.ledger"
    patience = ANSWER_TIMEOUT

    def __init__(
        self,
        lab: Lab,
        writers: int = WRITERS,
        readers: int = READERS,
        target: Address | None = None,
        ways: Sequence[Style] = (autocommit,),
        read_target: Address | None = None,
        fixed_rate: int | None = None,
    ) -> None:
        """With a `fixed_rate` of commits a second, it does not ease off for a replica."""
        self._ways = ways
        self._lab = lab
        self._writers = writers
        self._readers = readers
        self.target = target or Address(lab.vip, lab.write_port)
        self._read_target = read_target or Address(lab.vip, lab.read_port)
        self._rate = fixed_rate or WRITES_PER_SECOND
        self._eases_off = fixed_rate is None and writers > 1
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self._interruption = WakeUp()
        self._stopping = False
        self._ended: Future[None] = Future()
        self._slowdown = 1.0
        self.run = secrets.randbits(62)
        self.sent = 0
        self.failed_writes = 0
        self.failed_reads = 0
        self.last_error = ""
        self.acknowledged = array("q")
        self.acknowledged_at = array("d")
        self.read_at = array("d")

    def __enter__(self) -> Self:
        with inside(self._lab.client_netns):
            threading.Thread(target=self._work, daemon=True).start()
        if self._eases_off:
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

    def abandon(self, patience: float) -> None:
        """Stop, and count the writes that have no answer by then as failed."""
        self._stopping = True
        if not futures.wait([self._ended], patience).done:
            self._interrupt()
        self.stop()

    def move_to(self, target: Address, read_target: Address | None = None) -> None:
        """As an application that is told where to go: it drops its connections at once."""
        self.target, self._read_target = target, read_target or self._read_target
        self._interrupt()

    def _interrupt(self) -> None:
        # The loop is closed if the load has just ended.
        with contextlib.suppress(RuntimeError):
            self._loop.result(ANSWER_TIMEOUT).call_soon_threadsafe(self._interruption.wake)

    def wait_for_writes(self, count: int = 200, seconds: float = 60) -> None:
        """Wait until `count` writes that begin from now on have been acknowledged."""
        sent, seen = self.sent, len(self.acknowledged)
        try:
            wait_for(
                "writes to succeed", lambda: sum(write > sent for write in self.acknowledged[seen:]) >= count, seconds
            )
        except TillermanError as error:
            raise TillermanError(f"{error}; the client's last error: {self.last_error or 'none'}") from None

    def write_outage(self, since: float) -> float:
        return ledger.longest_gap(self.acknowledged_at, since, time.monotonic())

    def longest_outage(self, since: float) -> tuple[float, float]:
        """When it began, and when it ended."""
        return ledger.ends_of_longest_gap(self.acknowledged_at, since, time.monotonic())

    def read_outage(self, since: float) -> float:
        return ledger.longest_gap(self.read_at, since, time.monotonic())

    def account(self, server: str | None = None) -> ledger.Account:
        """Stop, and compare the record with the rows on `server`: by default the primary."""
        self.stop()
        server = server or access.status(self._lab)["primary"]
        rows = access.sql(self._lab, server, f"SELECT number FROM {self.table} WHERE run = {self.run}")
        return ledger.account(self.sent, self.acknowledged, (row["number"] for row in rows))

    def _mind_the_replicas(self) -> None:
        """On a busy machine, a replica that has fallen behind would never catch up with the full load."""
        while not self._stopping:
            time.sleep(1)
            with contextlib.suppress(TillermanError):
                lags = [server["lag_seconds"] or 0 for server in access.status(self._lab)["servers"]]
                self._slowdown = next_slowdown(self._slowdown, max(lags))

    def _work(self) -> None:
        try:
            self._ended.set_result(uvloop.run(self._load()))
        except BaseException as error:
            self._ended.set_exception(error)

    async def _load(self) -> None:
        self._loop.set_result(asyncio.get_running_loop())
        while not self._stopping and self.sent < MAX_WRITES:
            await first_of(self._work_until_stopped(), self._interruption.wait())

    async def _work_until_stopped(self) -> None:
        write_pace, read_pace = WRITERS / self._rate, READERS / READS_PER_SECOND
        await asyncio.gather(
            *(
                self._repeat(
                    partial(self._write, self._ways[n % len(self._ways)]), self.target, write_pace, n / self._writers
                )
                for n in range(self._writers)
            ),
            *(self._repeat(self._read, self._read_target, read_pace, n / READERS) for n in range(self._readers)),
        )

    async def _repeat(
        self, work: Callable[[Connection], Awaitable[None]], address: Address, pace: float, offset: float
    ) -> None:
        login = Login(address, self._lab.app.user, self._lab.app.password)
        connection = None
        due = time.monotonic() + pace * offset
        try:
            while not self._stopping and self.sent < MAX_WRITES:
                await asyncio.sleep(due - time.monotonic())
                try:
                    connection = connection or await Connection.open(login, self.patience, CONNECT_TIMEOUT)
                    await work(connection)
                    due = max(due + pace * self._slowdown, time.monotonic())
                except ServerError as error:
                    due = time.monotonic() + RETRY_AFTER
                    # A writer that is aimed at one server has nowhere else to go.
                    if connection and not (error.answered and address.host != self._lab.vip):
                        connection.close()
                        connection = None
        finally:
            if connection:
                connection.quit()

    def _next_number(self) -> int:
        self.sent += 1
        return self.sent

    def _note_failure(self, number: int) -> None:
        self.failed_writes += 1

    async def _write(self, style: Style, connection: Connection) -> None:
        number = self._next_number()
        try:
            await style(connection, self.run, number)
        except (ServerError, asyncio.CancelledError) as error:
            self.last_error = str(error) or "no answer"
            self._note_failure(number)
            raise
        self.acknowledged.append(number)
        self.acknowledged_at.append(time.monotonic())

    async def _read(self, connection: Connection) -> None:
        try:
            await connection.query("SELECT MAX(id) FROM app.ledger")
        except ServerError as error:
            self.last_error = str(error)
            self.failed_reads += 1
            raise
        self.read_at.append(time.monotonic())


class RetryingClient(CheckingClient):
    """It hangs up on a slow write, connects again, and sends that row until it is told OK. It needs `styles.KEYED`."""

    table = "app.keyed"
    patience = RETRY_PATIENCE

    def __init__(self, lab: Lab, writers: int = len(IDEMPOTENT), target: Address | None = None) -> None:
        super().__init__(lab, writers, readers=0, target=target, ways=IDEMPOTENT)
        self._unanswered: deque[int] = deque()
        self.retries = 0

    def _next_number(self) -> int:
        if not self._unanswered:
            return super()._next_number()
        self.retries += 1
        return self._unanswered.popleft()

    def _note_failure(self, number: int) -> None:
        super()._note_failure(number)
        self._unanswered.append(number)
