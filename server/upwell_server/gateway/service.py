"""Answers a `GenerationRequest`, from the cache or from a server."""

import importlib.metadata
import json
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Annotated

from fastapi import Depends, Request

from upwell_client import Completion
from upwell_server.gateway.cache import ResponseCache, cache_key
from upwell_server.gateway.fleet import Fleet
from upwell_server.gateway.request import GenerationRequest
from upwell_server.gateway.settings import GatewaySettings

Chunks = AsyncGenerator[Completion, None]

log = logging.getLogger(__name__)


class Gateway:
    def __init__(self, urls: Sequence[str], settings: GatewaySettings) -> None:
        self.settings = settings
        self.version = _installed_version()
        self.started = time.time()
        self.fleet = Fleet(urls)
        self._cache = ResponseCache(settings) if settings.cache_ttl else None

    async def generate(self, request: GenerationRequest) -> Chunks:
        """One chunk, unless the request streams. Closing it cancels the request."""
        if self.settings.log_prompts:
            log.info("prompt: %s", json.dumps(request.messages or request.prompt))
        backend = await self.fleet.pick(request)
        cache = self._cache if request.repeatable else None
        if cache:
            # A remembered revision could file a new model's answer under the old one.
            await backend.llm.refresh()
            if backend.llm.error or not backend.llm.value:
                cache = None
            elif answer := await cache.get(key := cache_key(request, backend.llm.value)):
                yield answer
                return
        kept = []
        async with aclosing(backend.generate(request)) as chunks:
            async for chunk in chunks:
                if cache:
                    kept.append(chunk)
                yield chunk
        if cache:
            await cache.put(key, Completion.join(kept))

    async def close(self) -> None:
        await self.fleet.close()
        if self._cache:
            await self._cache.close()


async def whole(chunks: Chunks) -> Completion:
    async with aclosing(chunks):
        return Completion.join([chunk async for chunk in chunks])


def _installed_version() -> str:
    try:
        return importlib.metadata.version("upwell")
    except importlib.metadata.PackageNotFoundError:
        return "0.0.0"  # It runs from a checkout that is only on the path.


async def _gateway(request: Request) -> Gateway:
    return request.app.state.gateway


async def _caller(request: Request) -> str:
    return request.scope["caller"]


CurrentGateway = Annotated[Gateway, Depends(_gateway)]
Caller = Annotated[str, Depends(_caller)]
