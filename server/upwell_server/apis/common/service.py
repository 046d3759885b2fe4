"""What a dialect may ask of whatever runs it: the gateway, or a batch job."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Protocol

from upwell_client import Completion, Embeddings
from upwell_server.apis.common.request import ApiRequest

CHARACTERS_PER_TOKEN = 4
"""For estimates, where no tokenizer is at hand."""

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

    async def embed(self, model: str | None, texts: str | list[str]) -> tuple[Embeddings, str]:
        """Also gives the model's full name."""


class Catalog(Service, Protocol):
    """What only the gateway knows."""

    version: str
    started: float

    async def llms(self) -> list[Info]: ...

    async def exported_names(self) -> list[str]: ...


async def whole(chunks: Chunks) -> Completion:
    async with aclosing(chunks):
        return Completion.join([chunk async for chunk in chunks])
