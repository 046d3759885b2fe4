"""One Triton server, and what it was last seen to hold."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from upwell_client import (
    Completion,
    DeadlineExceeded,
    InvalidArgument,
    Unavailable,
    UnknownModel,
    UpwellError,
)
from upwell_client.errors import Overloaded, unreachable
from upwell_client.watched import WatchedClient
from upwell_server.apis.common.request import GenerationRequest

PROBE_SECONDS = 5.0
CHECK_EVERY_SECONDS = 1.0
REMEMBER_SECONDS = 5.0
# A server that passes its checks, but fails this many requests in a row, is the last choice for this long.
FAILURES_IN_A_ROW, LAST_CHOICE_SECONDS = 3, 5.0
TEXT_SUFFIX = "_text"

Info = dict[str, Any]
"""The fields of `EngineInfo`."""
Task = Literal["embed", "classify"]
Health = Literal["ready", "restarting", "down"]
Value = TypeVar("Value")

_TASK_OF_OUTPUT: dict[str, Task] = {"embedding": "embed", "probabilities": "classify"}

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
        self.client = WatchedClient(url)
        self.llm: Remembered[Info | None] = Remembered(self._fetch_llm, None)
        self.exported: Remembered[dict[str, Task]] = Remembered(self._fetch_exported, {})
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

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[Completion, None]:
        client, options = self.client, request.sampling
        whole: Any
        streamed: Any
        given: Any
        if request.messages is None:
            whole, streamed, given = client.generate, client.stream, request.prompt
        else:
            whole, streamed, given = client.chat, client.stream_chat, request.messages
            options = options | {"tools": request.tools, "session_id": request.session_id}
        if request.stream:
            async with aclosing(streamed(given, **options)) as chunks:
                async for chunk in chunks:
                    yield chunk
        else:
            yield await whole(given, **options)

    async def tokenize(self, text: str) -> list[int]:
        inputs = {"QUERY": np.array([[text]], object)}
        outputs = await self.client.infer("preprocessing", inputs, outputs=["INPUT_ID"])
        return list(outputs["INPUT_ID"][0].tolist())

    async def detokenize(self, ids: list[int]) -> str:
        inputs = {
            "TOKENS_BATCH": np.array([[ids]], np.int32),
            "SEQUENCE_LENGTH": np.array([[len(ids)]], np.int32),
        }
        outputs = await self.client.infer("postprocessing", inputs, outputs=["OUTPUT"])
        return str(outputs["OUTPUT"].item().decode())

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

    async def _fetch_exported(self) -> dict[str, Task]:
        tasks = {}
        for name in await self.client.models(timeout=PROBE_SECONDS):
            if name.endswith(TEXT_SUFFIX):
                metadata = await self.client.metadata(name, timeout=PROBE_SECONDS)
                if [tensor["name"] for tensor in metadata["inputs"]] == ["text"]:
                    for tensor in metadata["outputs"]:
                        if tensor["name"] in _TASK_OF_OUTPUT:
                            tasks[name] = _TASK_OF_OUTPUT[tensor["name"]]
        return tasks
