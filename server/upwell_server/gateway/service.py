"""Answers an `ApiRequest`, from the cache or from a server. Until the first token, from any server."""

import asyncio
import hashlib
import importlib.metadata
import json
import logging
import time
from contextlib import aclosing, nullcontext
from typing import Any

from upwell_client import Completion, Embeddings, InvalidArgument, Ranked, Unreachable, UpwellError
from upwell_client.protocol import is_grpc
from upwell_engine.chat.messages import Message
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.request import ApiRequest, current_context, sampling_params
from upwell_server.apis.common.service import Chunks, whole
from upwell_server.chat.store import RESPONSE_PREFIX
from upwell_server.gateway import metrics
from upwell_server.gateway.cache import MAX_ENTRY_BYTES, ResponseCache, cache_key, least_bytes
from upwell_server.gateway.config import FleetConfig
from upwell_server.gateway.fleet.backend import Gone
from upwell_server.gateway.fleet.fleet import MAX_ATTEMPTS, Fleet, Pool, Target
from upwell_server.gateway.fleet.meter import Meter
from upwell_server.gateway.fleet.splits import without_images
from upwell_server.gateway.quota import Quota, max_connections
from upwell_server.gateway.ratings import Ratings
from upwell_server.gateway.settings import GatewaySettings
from upwell_server.inline_images import aside
from upwell_server.model_client import ModelClient

log = logging.getLogger(__name__)


class Gateway:
    """The `Catalog` that the dialects run on."""

    def __init__(self, config: FleetConfig, settings: GatewaySettings) -> None:
        self.settings = settings
        self.version = _installed_version()
        self.started = time.time()
        self.fleet = Fleet(config, settings.redis)
        self.describe, self.llms = self.fleet.describe, self.fleet.llms
        self.exported_names = self.fleet.exported_names
        self.ratings = Ratings(config, settings.redis)
        self._cache = ResponseCache(settings) if settings.cache_ttl else None
        has_http_servers = not all(is_grpc(server.client.url) for server in self.fleet.servers)
        self.max_connections = max_connections(has_http_servers)
        # The rest are for probes and refusals.
        self.requests = Quota(self.max_connections * 15 // 16)
        self._http_calls = Quota(self.max_connections * 15 // 16) if has_http_servers else None
        self._chores: list[asyncio.Task[None]] = []

    def start(self) -> None:
        chores = [*self.fleet.chores(), self.ratings.keep_in_step()]
        if self._cache:
            chores.append(self._cache.store.give_way())
        self._chores = [asyncio.create_task(each) for each in chores]

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        await self.fleet.close()

    async def tokenize(self, request: ApiRequest, text: str) -> list[int]:
        return await (await self.fleet.pick(request)).client.tokenize(text)

    async def detokenize(self, request: ApiRequest, ids: list[int]) -> str:
        return await (await self.fleet.pick(request)).client.detokenize(ids)

    async def prompt_ids(self, request: ApiRequest) -> list[int]:
        request.tokenize_only = True
        return (await whole((await self.fleet.pick(request)).client.send(request))).token_ids

    async def spell(self, request: ApiRequest, sequences: list[list[int]]) -> list[str]:
        return await (await self.fleet.pick(request)).client.spell(sequences)

    async def store_response(self, model: str, id: str, messages: list[Message]) -> bool:
        try:
            client, key, tenant = await self._store_of(model, id)
            await client.write_session(key, messages, tenant)
        except UpwellError as error:
            log.warning("a response was not stored: %s", error)
            return False
        return True

    async def stored_response(self, model: str, id: str) -> list[Message]:
        client, key, tenant = await self._store_of(model, id)
        return await client.read_session(key, tenant=tenant)

    async def _store_of(self, model: str, id: str) -> tuple[ModelClient, str, str | None]:
        """A response is kept where a conversation of that id would be. Each API key has its own."""
        key = RESPONSE_PREFIX + hashlib.sha256(f"{current_context().caller} {id}".encode()).hexdigest()
        request = ApiRequest("?", sampling_params({}), model=model, session_id=key)
        return (await self.fleet.pick(request)).client, key, request.params.tenant

    async def embed(
        self, model: str | None, texts: str | list[str], **options: Any
    ) -> tuple[Embeddings, str]:
        return await self.fleet.ask_exported(
            model, "embed", lambda client, name: client.embed(name, texts, **options)
        )

    async def rerank(
        self, model: str | None, query: str, documents: list[str], **options: Any
    ) -> tuple[list[Ranked], str]:
        return await self.fleet.ask_exported(
            model, "rerank", lambda client, name: client.rerank(name, query, documents, **options)
        )

    async def generate(self, request: ApiRequest) -> Chunks:
        if self.settings.log_prompts:
            log.info("prompt: %s", json.dumps(without_images(request.prompt)))
        pools, was_refused = await self.fleet.pools(request), False
        with self._http_calls.hold(request.context.caller) if self._http_calls else nullcontext():
            for pool in pools:
                has_fallback, has_begun = pool is not pools[-1], False
                meter = Meter(pool.variant, request.stream, self.fleet.rollout)
                try:
                    chunk, rest = await self._begin(pool, request, meter, has_fallback)
                    has_begun, request.context.variant = True, request.context.variant or pool.variant
                    if was_refused:
                        self.fleet.rollout.observe_failure(pools[0].variant)
                    async with aclosing(rest):
                        while chunk is not None:
                            meter.pause()
                            yield chunk
                            meter.resume()
                            chunk = await anext(rest, None)
                except BaseException as error:
                    meter.end(error)
                    # If another variant takes what a canary calls invalid, the fault is the canary's.
                    was_refused = pool.is_canary and isinstance(error, InvalidArgument)
                    may_move = was_refused or self.fleet.balancer.may_move(request, error)
                    if isinstance(error, Gone) and not self.fleet.config.routes:
                        raise HttpError(404, str(error), "model", "model_not_found") from None
                    if has_begun or not has_fallback or not may_move:
                        raise
                    metrics.VARIANT_RETRIES.labels(pool.variant).inc()
                else:
                    meter.end(None)
                    return

    async def _begin(
        self, pool: Pool, request: ApiRequest, meter: Meter, has_fallback: bool
    ) -> tuple[Completion | None, Chunks]:
        """The first chunk and the rest, from the first of a variant's servers to give one."""
        balancer = self.fleet.balancer
        if has_fallback and not balancer.usable(pool.backends, request):
            raise Unreachable(f"no server of {pool.variant} is ready")
        untried = self.fleet.order(pool, request)[:MAX_ATTEMPTS]
        while True:
            target = untried.pop(0)
            chunks = self._ask(target, request, meter)
            try:
                # A server may only be very busy, so it is left so soon only if there is another.
                patience = target.backend.until_silent() if untried or has_fallback else nullcontext()
                async with patience, target.backend.unless_gone(target.adapter):
                    return await anext(chunks, None), chunks
            except UpwellError as error:
                if not untried or not balancer.may_move(request, error):
                    raise
                metrics.VARIANT_RETRIES.labels(pool.variant).inc()

    async def _ask(self, target: Target, request: ApiRequest, meter: Meter) -> Chunks:
        backend, adapter, client = target
        with backend.busy():
            cache = self._cache if request.repeatable else None
            # A remembered revision could file a new model's answer under the old one.
            if cache:
                await backend.llm.refresh_from_now()
            elif not backend.llm.value:
                await backend.llm.refresh()
            elif backend.llm.is_old:
                backend.llm.refresh()
            info = request.engine = backend.describe(adapter)
            if cache:
                if backend.llm.error or not backend.has(adapter):
                    cache = None
                else:
                    key = await aside(request.has_images, cache_key, request, meter.variant, info)
                    if answer := await cache.get(key):
                        meter.was_cached = True
                        yield answer
                        return
            kept, size = [], 0
            async with aclosing(client.send(request, request.stream, request.session_id)) as chunks:
                async for chunk in chunks:
                    if cache and (size := size + least_bytes(chunk)) <= MAX_ENTRY_BYTES:
                        kept.append(chunk)
                    else:
                        cache = None
                    yield chunk
        if cache:
            # New weights may have come under the name since it was asked.
            await backend.llm.refresh_from_now()
            if backend.llm.error or backend.describe(adapter).get("revision") != info["revision"]:
                return
            await cache.put(key, Completion.join(kept))


def _installed_version() -> str:
    try:
        return importlib.metadata.version("upwell")
    except importlib.metadata.PackageNotFoundError:
        return "0.0.0"  # It runs from a checkout that is only on the path.
