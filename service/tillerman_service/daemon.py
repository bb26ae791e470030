"""A daemon's life: start, systemd's watchdog, reload on SIGHUP, and the end."""

import asyncio
import gc
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import structlog
import uvloop

from tillerman_core.errors import TillermanError
from tillerman_service import systemd
from tillerman_service.logs import LogFormat, configure_logging
from tillerman_service.tasks import WakeUp, first_of, now

log = structlog.get_logger()

Settings = TypeVar("Settings")

# Longer than a loop can take when each of its calls runs to its deadline.
STUCK_AFTER = 60.0
_FEED_EVERY = 1.0
_POLL = 0.02
_OPEN_FILES = 65536


class Daemon(Protocol):
    # Why the last reload failed, or "". It is set from outside, and the daemon tells people.
    reload_error: str

    async def run(self) -> None:
        """Run until cancelled, and then close everything, so that a reloaded daemon can take over."""

    def turned_at(self) -> float | None:
        """When the slowest main loop last ran. None until each has run once."""

    def is_busy(self) -> bool:
        """Whether a reload must wait, because it would undo work in progress."""


def run_daemon(load: Callable[[], Settings], create: Callable[[Settings], Daemon], log_format: LogFormat) -> None:
    """Run until SIGTERM or SIGINT. An error in any task ends the process, for its supervisor to see."""

    async def until_signalled() -> None:
        stop, life, loop = asyncio.Event(), Reloader(load, create), asyncio.get_running_loop()
        loop.set_exception_handler(_report_unless_a_peer_has_gone)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        loop.add_signal_handler(signal.SIGHUP, life.reload.wake)
        await first_of(life.run(), stop.wait())

    configure_logging(log_format)
    # The usual soft limit of 1,024 open files is too few for the connections of a hundred clusters.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    # A thread that stores something needs the GIL after each statement, and by default waits 5 ms for it.
    sys.setswitchinterval(0.0002)
    # A collection of garbage stops the loop, and would search all the loaded code, in the middle of a failover too.
    gc.freeze()
    gc.set_threshold(10_000)
    uvloop.run(until_signalled())


def _report_unless_a_peer_has_gone(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Report loop errors, except uvloop's for TLS to a peer that has gone: the connection's user hears of that."""
    if not ("protocol" in context and "the handler is closed" in str(context.get("exception"))):
        loop.default_exception_handler(context)


class Reloader(Generic[Settings]):
    def __init__(self, load: Callable[[], Settings], create: Callable[[Settings], Daemon]) -> None:
        self.reload = WakeUp()
        self._load = load
        self._create = create
        self._settings = load()
        # What to go back to, until the new settings have been seen to work.
        self._earlier: Settings | None = None
        self._error = ""

    async def run(self) -> None:
        while True:
            try:
                daemon = self._create(self._settings)
                daemon.reload_error = self._error
                await first_of(daemon.run(), self._feed_watchdog(daemon), self._until_new_settings(daemon))
            except (TillermanError, OSError) as error:
                if self._earlier is None:
                    raise
                self._settings, self._earlier = self._earlier, None
                self._refuse(error)

    async def _feed_watchdog(self, daemon: Daemon) -> None:
        await _until(lambda: daemon.turned_at() is not None)
        if self._earlier is not None:
            log.info("the new settings are in force")
            self._earlier = None
        systemd.notify("READY=1", f"STATUS={self._error or 'running'}")
        while True:
            if now() - (daemon.turned_at() or 0.0) < STUCK_AFTER:
                systemd.notify("WATCHDOG=1")
            await asyncio.sleep(_FEED_EVERY)

    async def _until_new_settings(self, daemon: Daemon) -> None:
        await _until(lambda: daemon.turned_at() is not None and self._earlier is None)
        while True:
            await self.reload.wait()
            try:
                fresh = await asyncio.to_thread(self._load)
            except (TillermanError, OSError) as error:
                self._refuse(error)
                daemon.reload_error = self._error
                continue
            daemon.reload_error = self._error = ""
            if fresh != self._settings:
                break
            log.info("the settings have not changed")
            systemd.notify("STATUS=running")
        if daemon.is_busy():
            log.info("the new settings wait for an operation to end")
            await _until(lambda: not daemon.is_busy())
        self._settings, self._earlier = fresh, self._settings

    def _refuse(self, error: Exception) -> None:
        self._error = f"the reload failed, and the old settings stay: {error}"
        log.error(self._error)
        systemd.notify(f"STATUS={self._error}")


async def _until(holds: Callable[[], bool]) -> None:
    while not holds():
        await asyncio.sleep(_POLL)
