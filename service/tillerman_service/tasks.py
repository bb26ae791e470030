"""Running tasks, and waking them."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from tillerman_core.errors import TillermanError

Job = Coroutine[Any, Any, Any]
Answer = TypeVar("Answer")


async def first_of(*jobs: Awaitable[Any], timeout: float | None = None) -> bool:
    """Wait until one job ends or the time is up, then cancel the rest. False if none ended. A job's error is raised."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return not all(task.cancelled() for task in tasks)


class WakeUp:
    """Wakes one loop. A call that comes while the loop is at work ends its next wait."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def wake(self) -> None:
        self._rung.set()

    async def wait(self, timeout: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._rung.wait()
        self._rung.clear()


class BackgroundJobs:
    """Runs at most one job for each key, such as a server's name. A job's error is raised at the next use."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def busy(self) -> set[str]:
        for key in [key for key, task in self._tasks.items() if task.done()]:
            if not (task := self._tasks.pop(key)).cancelled():
                task.result()
        return set(self._tasks)

    def start(self, key: str, job: Job) -> None:
        """Start the job, or discard it if a job is already running under that key."""
        if key in self.busy():
            job.close()
        else:
            self._tasks[key] = asyncio.create_task(job)
            self._tasks[key].add_done_callback(lambda _: self._on_end())

    def cancel(self, key: str) -> None:
        if key in self._tasks:
            self._tasks[key].cancel()

    async def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        self.busy()


class _Lateness:
    """Measures for how long this process was kept from running within a `with` block."""

    _TICK = 0.02

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> "_Lateness":
        self._timer = asyncio.get_running_loop().call_later(self._TICK, self._tick)
        self._due = now() + self._TICK
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        self.seconds += max(0.0, now() - self._due)

    def _tick(self) -> None:
        self.__exit__()
        self.__enter__()


async def ask_fairly(ask: Callable[[], Awaitable[Answer]], timeout: float) -> Answer:
    """Ask once more after a failure, if this process was kept from running for much of the other side's time."""
    try:
        with _Lateness() as own:
            return await ask()
    except TillermanError:
        if own.seconds < timeout / 4:
            raise
    return await ask()


def now() -> float:
    """The event loop's monotonic clock."""
    return asyncio.get_running_loop().time()
