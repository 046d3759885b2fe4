"""Answers to repeatable requests, in bounded memory or in Redis."""

import hashlib
import logging
import time
from typing import Any

import cachetools
import msgspec

from upwell_client import Completion
from upwell_engine.errors import InvalidArgument
from upwell_server.gateway import metrics
from upwell_server.gateway.backend import Info
from upwell_server.gateway.request import GenerationRequest
from upwell_server.gateway.settings import GatewaySettings

KEY_PREFIX = "upwell:cache:v1:"
"""Holds the format's version, so gateways of different versions never read each other's entries."""
MAX_ENTRY_BYTES = 2**19
ENTRY_OVERHEAD_BYTES = 512
REDIS_TIMEOUT_SECONDS = 0.5
REDIS_PAUSE_SECONDS = 2.0

log = logging.getLogger(__name__)


def cache_key(request: GenerationRequest, variant: str, info: Info) -> str:
    # Only the top level is sorted: the order of a schema's or a tool's keys changes the answer.
    asked = [request.prompt, request.messages, request.tools, sorted(request.sampling.items())]
    spelled = msgspec.json.encode([request.caller, variant, info["model"], info["revision"], *asked])
    return KEY_PREFIX + hashlib.sha256(spelled).hexdigest()


class MemoryStore:
    def __init__(self, ttl: int, max_bytes: int) -> None:
        self._entries: cachetools.TTLCache[str, bytes] = cachetools.TTLCache(
            max_bytes, ttl, getsizeof=lambda entry: len(entry) + ENTRY_OVERHEAD_BYTES
        )

    async def get(self, key: str) -> bytes | None:
        return self._entries.get(key)

    async def set(self, key: str, entry: bytes) -> None:
        self._entries[key] = entry

    async def close(self) -> None:
        self._entries.clear()


class RedisStore:
    """A Redis that fails is a miss, and is left alone for a moment. It never fails a request."""

    def __init__(self, ttl: int, url: str) -> None:
        # Slow to import, and seldom needed.
        import redis.asyncio
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff

        self._ttl, self._paused_until = ttl, 0.0
        self._failures = (redis.RedisError, OSError)
        try:
            self._redis: Any = redis.asyncio.Redis.from_url(
                url,
                socket_timeout=REDIS_TIMEOUT_SECONDS,
                socket_connect_timeout=REDIS_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
                max_connections=4096,
                protocol=2,
            )
            self._redis.connection_pool.make_connection()
        except (TypeError, ValueError, redis.RedisError):
            raise InvalidArgument("the Redis URL has an option, after its ?, that is not known") from None

    async def get(self, key: str) -> bytes | None:
        return await self._run("GET", key)

    async def set(self, key: str, entry: bytes) -> None:
        await self._run("SET", key, entry, "EX", self._ttl)

    async def close(self) -> None:
        await self._redis.aclose()

    async def _run(self, *command: Any) -> Any:
        if time.monotonic() < self._paused_until:
            return None
        try:
            return await self._redis.execute_command(*command)
        except self._failures as error:
            self._paused_until = time.monotonic() + REDIS_PAUSE_SECONDS
            metrics.CACHE_ERRORS.inc()
            # Redis's own words may quote the password.
            log.warning(
                "the cache's Redis is not usable (%s), so requests go to the model", type(error).__name__
            )
            return None


class ResponseCache:
    def __init__(self, settings: GatewaySettings) -> None:
        ttl, url = settings.cache_ttl, settings.redis
        self._store = RedisStore(ttl, url) if url else MemoryStore(ttl, settings.cache_memory_mb * 2**20)

    async def get(self, key: str) -> Completion | None:
        try:
            answer = msgspec.msgpack.decode(await self._store.get(key) or b"", type=Completion)
        except (msgspec.DecodeError, UnicodeError):
            metrics.CACHE_MISSES.inc()
            return None
        metrics.CACHE_HITS.inc()
        return answer

    async def put(self, key: str, answer: Completion) -> None:
        entry = msgspec.msgpack.encode(answer)
        if len(entry) <= MAX_ENTRY_BYTES:
            await self._store.set(key, entry)

    async def close(self) -> None:
        await self._store.close()
