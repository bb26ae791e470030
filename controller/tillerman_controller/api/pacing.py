"""Long answers are made a piece at a time, because a failover runs on the same event loop and must not wait."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

Item = TypeVar("Item")
# In seconds of CPU time. Shorter turns would starve the answer on a busy controller, where each comes round slowly.
TURN = 0.005


async def in_turns(items: Iterable[Item]) -> AsyncIterator[Item]:
    """Yield each item, and let every other task run whenever the work on them has taken a turn."""
    began = time.thread_time()
    for item in items:
        yield item
        if time.thread_time() - began >= TURN:
            await asyncio.sleep(0)
            began = time.thread_time()
