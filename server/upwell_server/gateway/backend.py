"""One Triton server, and what it was last seen to hold."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from upwell_client import AsyncClient, Completion, Unavailable, UnknownModel, UpwellError
from upwell_server.gateway.request import GenerationRequest

PROBE_SECONDS = 5.0
REMEMBER_SECONDS = 5.0
TEXT_SUFFIX = "_text"

Info = dict[str, Any]
"""The fields of `EngineInfo`."""
Task = Literal["embed", "classify"]
Health = Literal["ready", "restarting", "down"]
Value = TypeVar("Value")

_TASK_OF_OUTPUT: dict[str, Task] = {"embedding": "embed", "probabilities": "classify"}


class Remembered(Generic[Value]):
    """Asked for again only when a request finds it old, so an idle gateway makes no calls."""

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
        self.client = AsyncClient(url)
        self.llm: Remembered[Info | None] = Remembered(self._fetch_llm, None)
        self.exported: Remembered[dict[str, Task]] = Remembered(self._fetch_exported, {})
        self.open_requests = 0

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
        self.open_requests += 1
        try:
            if request.stream:
                async with aclosing(streamed(given, **options)) as chunks:
                    async for chunk in chunks:
                        yield chunk
            else:
                yield await whole(given, **options)
        finally:
            self.open_requests -= 1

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
        """Triton's own routes stay green beside a dead engine, so this asks the engine."""
        await self.llm.refresh()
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
