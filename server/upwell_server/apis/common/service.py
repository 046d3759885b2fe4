"""What a dialect may ask of whatever runs it: the gateway, or a batch job."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Protocol

from upwell_client import Completion, Embeddings, Ranked
from upwell_engine.chat.messages import Message
from upwell_server.apis.common.request import ApiRequest

CHARACTERS_PER_TOKEN = 4
"""For estimates, where no tokenizer is at hand."""
KEEP_ALIVE_SECONDS = 10.0
DEFAULT_TAG = ":latest"
"""Ollama's, which its users then send to every API."""

Chunks = AsyncGenerator[Completion, None]
Info = dict[str, Any]
"""The fields of `EngineInfo`, and `max_answer_tokens`."""


class Service(Protocol):
    def generate(self, request: ApiRequest) -> Chunks:
        """One chunk, unless the request streams. Closing it cancels the request."""

    async def describe(self, model: str | None) -> Info: ...

    async def tokenize(self, request: ApiRequest, text: str) -> list[int]:
        """With the tokenizer of the model that answers `request`."""

    async def detokenize(self, request: ApiRequest, ids: list[int]) -> str: ...

    async def embed(
        self, model: str | None, texts: str | list[str], **options: Any
    ) -> tuple[Embeddings, str]:
        """With the options of `Client.embed`. Also gives the model's full name."""


class Catalog(Service, Protocol):
    """What only the gateway knows."""

    version: str
    started: float

    async def llms(self) -> list[Info]: ...

    async def exported_names(self) -> list[str]: ...

    async def rerank(
        self, model: str | None, query: str, documents: list[str], **options: Any
    ) -> tuple[list[Ranked], str]: ...

    async def prompt_ids(self, request: ApiRequest) -> list[int]:
        """What the model would read, even past its context."""

    async def spell(self, request: ApiRequest, sequences: list[list[int]]) -> list[str]:
        """The text of each, with its special tokens."""

    async def store_response(self, model: str, id: str, messages: list[Message]) -> bool:
        """Keeps them for the caller's key alone. False if the store is out of order."""

    async def stored_response(self, model: str, id: str) -> list[Message]:
        """Empty if there is none."""


async def whole(chunks: Chunks) -> Completion:
    async with aclosing(chunks):
        return Completion.join([chunk async for chunk in chunks])


async def with_pauses(chunks: Chunks) -> AsyncGenerator[Completion | None, None]:
    """Also yields None through a long silence, such as a prefill, in which a client would give up.

    Tokens that say nothing yet are silence too: the parser holds some arguments back until they are whole.
    """
    due = time.monotonic() + KEEP_ALIVE_SECONDS
    while True:
        read = asyncio.ensure_future(anext(chunks, None))
        try:
            while not (await asyncio.wait([read], timeout=max(0, due - time.monotonic())))[0]:
                yield None
                due = time.monotonic() + KEEP_ALIVE_SECONDS
        except BaseException:
            read.cancel()
            await asyncio.gather(read, return_exceptions=True)
            raise
        if (chunk := read.result()) is None:
            return
        yield chunk
        if any(choice.text or choice.reasoning or choice.tool_calls for choice in chunk.choices):
            due = time.monotonic() + KEEP_ALIVE_SECONDS
