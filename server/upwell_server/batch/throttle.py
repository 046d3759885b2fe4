"""How many requests a server gets at once."""

import asyncio
import heapq
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

CALM_SECONDS = 5.0


class Throttle:
    """Starts at one batch, and grows with each answer until a second batch waits in the server's queue.

    A refusal cuts it to what the server did take, and it stays there for a while.
    """

    def __init__(self, batch_size: int) -> None:
        self.limit, self.ceiling = batch_size, 2 * batch_size
        self._open = 0
        self._is_exclusive = False
        self._grows_after = 0.0
        self._waiting: list[tuple[int, bool, asyncio.Future[None]]] = []

    @asynccontextmanager
    async def place(self, turn: int, alone: bool = False) -> AsyncIterator[None]:
        """The lowest `turn` goes first, so a request that is sent again keeps its place in line."""
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (turn, alone, granted))
        self._admit()
        try:
            await granted
            yield
        finally:
            if not granted.cancelled():
                self._open, self._is_exclusive = self._open - 1, False
            self._admit()

    def answered(self) -> None:
        if time.monotonic() >= self._grows_after:
            self.limit = min(self.limit + 1, self.ceiling)

    def refused(self) -> None:
        """Called inside `place`."""
        self.limit = max(1, min(self.limit, self._open - 1))
        self._grows_after = time.monotonic() + CALM_SECONDS

    def _admit(self) -> None:
        while self._waiting and not self._is_exclusive:
            _, alone, granted = self._waiting[0]
            if not granted.cancelled():
                if self._open >= (1 if alone else self.limit):
                    return
                self._open, self._is_exclusive = self._open + 1, alone
                granted.set_result(None)
            heapq.heappop(self._waiting)
