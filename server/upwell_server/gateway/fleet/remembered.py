"""What a server last said, and when to ask it again."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from upwell_client import UpwellError

REMEMBER_SECONDS = 5.0

Value = TypeVar("Value")


class Remembered(Generic[Value]):
    """Asked for again only when someone wants it, and once for all who want it together."""

    def __init__(self, fetch: Callable[[], Awaitable[Value]], value: Value) -> None:
        self.value = value
        self.error: UpwellError | None = None
        """Why the last fetch failed. `value` is then an earlier one's."""
        self._fetch = fetch
        self._fetched = -math.inf
        self._fetching: asyncio.Task[None] | None = None

    @property
    def is_old(self) -> bool:
        return time.monotonic() - self._fetched > REMEMBER_SECONDS

    def refresh(self) -> Awaitable[None]:
        """Joins the fetch under way, or starts one. It goes on whether or not anyone waits."""
        self._fetching = self._fetching or asyncio.create_task(self._run())
        return asyncio.shield(self._fetching)

    async def refresh_from_now(self) -> None:
        """A fetch under way may hold an answer from before this call."""
        if self._fetching:
            await self.refresh()
            if self.error:
                return
        await self.refresh()

    async def _run(self) -> None:
        try:
            self.value, self.error = await self._fetch(), None
        except UpwellError as error:
            self.error = error
        finally:
            self._fetched, self._fetching = time.monotonic(), None


async def look_up(
    sources: Sequence[Remembered[Any]], find: Callable[[], Value], likely: Sequence[Remembered[Any]] = ()
) -> Value:
    """A miss asks every server again, so a model can be used as soon as it is loaded.

    With `likely`, a hit waits for no other source, so one LLM's trouble holds up no other's requests.
    """
    asked = []
    for each in sources:
        if each.is_old:
            each.refresh()
            # A server that failed last time must not hold up the requests that others can answer.
            asked += [] if each.error or (likely and each not in likely) else [each]
    await refresh(asked)
    if not (found := find()):
        await refresh(each for each in sources if each not in asked)
    return found or find()


async def refresh(sources: Iterable[Remembered[Any]]) -> None:
    for fetch in [each.refresh() for each in sources]:
        await fetch


def first_error(sources: Iterable[Remembered[Any]]) -> Exception | None:
    return next((each.error.with_traceback(None) for each in sources if each.error), None)
