"""Answers to repeatable requests, in bounded memory or in Redis."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable

import cachetools
import msgspec

from upwell_client import Completion
from upwell_engine.errors import Unavailable
from upwell_server.apis.common.request import SCHEDULING, ApiRequest
from upwell_server.apis.common.service import Info
from upwell_server.gateway import metrics
from upwell_server.gateway.settings import GatewaySettings
from upwell_server.redis_bounded import ENTRY_OVERHEAD_BYTES, store_bounded
from upwell_server.redis_client import RedisClient

KEY_PREFIX = "upwell:cache:v1:"
"""Holds the format's version, so gateways of different versions never read each other's entries."""
INDEX_KEY = "upwell:cache-index:v1"
MAX_ENTRY_BYTES = 2**19
REDIS_TIMEOUT_SECONDS = 0.5
REDIS_PAUSE_SECONDS = 2.0
GIVE_WAY_SECONDS = 1.0

log = logging.getLogger(__name__)


def cache_key(request: ApiRequest, variant: str, info: Info) -> str:
    # Nothing is sorted: the order of a schema's or a tool's keys changes the answer.
    sampling = [item for item in request.params.to_dict().items() if item[0] not in SCHEDULING]
    # An adapter has a revision of its own, and a chat's images are in its messages.
    asked = [request.prompt, sampling, *(image.digest for image in request.images)]
    spelled = msgspec.json.encode([request.context.caller, variant, info["model"], info["revision"], *asked])
    return KEY_PREFIX + hashlib.sha256(spelled).hexdigest()


def least_bytes(chunk: Completion) -> int:
    """Of its part of an entry. Encoding a huge answer, only to find it too large, would hold up others."""
    scored = [chunk.prompt_logprobs, *(choice.logprobs for choice in chunk.choices)]
    return chunk.num_output_tokens + 32 * sum(len(each) * len(each[-1] or ()) for each in scored if each)


class MemoryStore:
    def __init__(self, ttl: int, max_bytes: int) -> None:
        self._entries: cachetools.TTLCache[str, bytes] = cachetools.TTLCache(
            max_bytes, ttl, getsizeof=lambda entry: len(entry) + ENTRY_OVERHEAD_BYTES
        )

    async def get(self, key: str) -> bytes | None:
        return self._entries.get(key)

    async def set(self, key: str, entry: bytes) -> None:
        self._entries[key] = entry

    async def give_way(self) -> None:
        """Nothing shares its memory."""


class RedisStore:
    """Keeps well clear of `maxmemory`, where Redis would evict or refuse conversations and tasks.

    All who wait share one exchange on one connection: connections take Redis's memory too, and in a pool
    one caller would queue behind another. A Redis that fails is a miss, and is left alone for a moment.
    """

    def __init__(self, ttl: int, max_bytes: int, url: str) -> None:
        self._ttl, self._max_bytes, self._paused_until = ttl, max_bytes, 0.0
        self._client = RedisClient(url, "the cache's", REDIS_TIMEOUT_SECONDS)
        self._reads: list[str] = []
        self._writes: dict[str, bytes] = {}
        self._next: asyncio.Task[dict[str, bytes]] | None = None
        self._lock = asyncio.Lock()

    async def get(self, key: str) -> bytes | None:
        self._reads.append(key)
        return (await self._join()).get(key)

    async def set(self, key: str, entry: bytes) -> None:
        self._writes[key] = entry
        await self._join()

    async def give_way(self) -> None:
        """Other data may grow while nothing asks the cache."""
        while True:
            await asyncio.sleep(GIVE_WAY_SECONDS)
            await self._join()

    def _join(self) -> Awaitable[dict[str, bytes]]:
        self._next = self._next or asyncio.create_task(self._take_turn())
        return asyncio.shield(self._next)

    async def _take_turn(self) -> dict[str, bytes]:
        async with self._lock:
            reads, writes = list(dict.fromkeys(self._reads)), self._writes
            self._reads, self._writes, self._next = [], {}, None
            if time.monotonic() >= self._paused_until:
                try:
                    found = await asyncio.to_thread(self._exchange, reads, writes)
                except Unavailable as error:
                    if not self._paused_until:
                        log.warning("%s, so requests go to the model", error)
                    self._paused_until = time.monotonic() + REDIS_PAUSE_SECONDS
                    metrics.CACHE_ERRORS.inc()
                else:
                    self._paused_until = 0.0
                    return found
            return {}

    def _exchange(self, reads: list[str], writes: dict[str, bytes]) -> dict[str, bytes]:
        with self._client.reaching() as redis:
            pipeline = redis.pipeline(transaction=False).info("memory")
            memory, *found = (pipeline.mget(reads) if reads else pipeline).execute()
            store_bounded(redis, INDEX_KEY, writes, self._ttl, self._max_bytes, memory)
        return dict(zip(reads, found[0], strict=True)) if reads else {}


class ResponseCache:
    def __init__(self, settings: GatewaySettings) -> None:
        ttl, size, url = settings.cache_ttl, settings.cache_memory_mb * 2**20, settings.redis
        self.store = RedisStore(ttl, size, url) if url else MemoryStore(ttl, size)

    async def get(self, key: str) -> Completion | None:
        try:
            answer = msgspec.msgpack.decode(await self.store.get(key) or b"", type=Completion)
        except (msgspec.DecodeError, UnicodeError):
            metrics.CACHE_MISSES.inc()
            return None
        metrics.CACHE_HITS.inc()
        return answer

    async def put(self, key: str, answer: Completion) -> None:
        entry = msgspec.msgpack.encode(answer)
        if len(entry) <= MAX_ENTRY_BYTES:
            await self.store.set(key, entry)
