"""Long answers are made a piece at a time, because a failover runs on the same event loop and must not wait."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

Item = TypeVar("Item")


async def in_turns(items: Iterable[Item]) -> AsyncIterator[Item]:
    """Yield each item, and let every other task run between two of them."""
    for item in items:
        yield item
        await asyncio.sleep(0)
