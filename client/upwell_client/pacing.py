"""Long loops that leave the event loop to others as they go."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

ITEMS_PER_TURN = 128

Item = TypeVar("Item")
# Shared by all loops, so that many short ones in a row pause as one long one does.
_count = itertools.count()


async def paced(items: Iterable[Item]) -> AsyncIterator[Item]:
    for item in items:
        if not next(_count) % ITEMS_PER_TURN:
            await asyncio.sleep(0)
        yield item
