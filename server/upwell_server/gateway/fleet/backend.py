"""One Triton server, and what it was last seen to hold."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Generic, Literal, TypeVar

from upwell_client import (
    DeadlineExceeded,
    InvalidArgument,
    Unavailable,
    UnknownModel,
    UpwellError,
)
from upwell_client.errors import Overloaded, unreachable
from upwell_server.apis.common.service import Info
from upwell_server.model_client import ModelClient, Task

PROBE_SECONDS = 5.0
CHECK_EVERY_SECONDS = 1.0
REMEMBER_SECONDS = 5.0
# A server that passes its checks, but fails this many requests in a row, is the last choice for this long.
FAILURES_IN_A_ROW, LAST_CHOICE_SECONDS = 3, 5.0

Health = Literal["ready", "restarting", "down"]
Value = TypeVar("Value")

log = logging.getLogger(__name__)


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

    async def _run(self) -> None:
        try:
            self.value, self.error = await self._fetch(), None
        except UpwellError as error:
            self.error = error
        finally:
            self._fetched, self._fetching = time.monotonic(), None


class Backend:
    def __init__(self, url: str) -> None:
        self.client = ModelClient(url)
        self.llm: Remembered[Info | None] = Remembered(self._fetch_llm, None)
        self.exported: Remembered[dict[str, Task]] = Remembered(
            lambda: self.client.text_models(PROBE_SECONDS), {}
        )
        self.state: Remembered[Health] = Remembered(self._check, "ready")
        self.open_requests = 0
        self._failures, self._last_failure = 0, -math.inf
        self._impatient: set[asyncio.Timeout] = set()

    @property
    def is_failing(self) -> bool:
        """Without this, a server that fails at once would always look the least loaded."""
        is_recent = time.monotonic() - self._last_failure < LAST_CHOICE_SECONDS
        return self._failures >= FAILURES_IN_A_ROW and is_recent

    async def watch(self, is_alone: bool) -> None:
        """A lone server gets every request anyway, so it is left in peace while it is well."""
        logged = "ready"
        while True:
            if not is_alone or self.state.value != "ready":
                await self.state.refresh()
            if self.state.value != logged:
                logged = self.state.value
                log.info("%s is %s", self.client.url, logged)
            await asyncio.sleep(CHECK_EVERY_SECONDS)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Counts a request as load. If the server fails it, the next check comes at once."""
        self.open_requests += 1
        try:
            yield
        except UpwellError as error:
            if not (isinstance(error, InvalidArgument | Overloaded)):
                self._failures, self._last_failure = self._failures + 1, time.monotonic()
                self.state.refresh()
            raise
        else:
            self._failures = 0
        finally:
            self.open_requests -= 1

    @asynccontextmanager
    async def until_silent(self) -> AsyncIterator[None]:
        """Ends the block if one check goes unanswered, long before the client would give the server up."""
        try:
            async with asyncio.timeout(None) as wait:
                self._impatient.add(wait)
                try:
                    yield
                finally:
                    self._impatient.discard(wait)
        except TimeoutError:
            raise unreachable(self.client.url, f"it was silent for {PROBE_SECONDS:g} s") from None

    async def health(self) -> Health:
        await self.state.refresh()
        return self.state.value

    async def _check(self) -> Health:
        """Triton's own routes stay green beside a dead engine, so this asks the engine."""
        await self.llm.refresh()
        if isinstance(self.llm.error, DeadlineExceeded):
            while self._impatient:
                self._impatient.pop().reschedule(0)
        if self.llm.error:
            return "restarting" if isinstance(self.llm.error, Unavailable) else "down"
        with suppress(UpwellError):
            if await self.client.is_ready("llm" if self.llm.value else None, timeout=PROBE_SECONDS):
                return "ready"
        return "down"

    async def _fetch_llm(self) -> Info | None:
        try:
            return await self.client.info(timeout=PROBE_SECONDS)
        except UnknownModel:
            if self.llm.value:
                raise
            return None  # A server of exported models only.
