"""Conversations in Redis, shared by replicas.

A claim is a key that expires, so a server that dies holds nothing for long. Each write checks the claim
in the same step, so a server that only stalled cannot overwrite the turn of one that took over.
"""

from contextlib import suppress

from upwell_engine.errors import Unavailable
from upwell_server.chat.store import IMAGE_MARK, RESPONSE_PREFIX, conversation_of, kind_of
from upwell_server.redis_bounded import store_bounded
from upwell_server.redis_client import RedisClient

CLAIM_SECONDS = 10.0
RESPONSE_INDEX_KEY = "upwell:chat:response-index:v1"
IMAGE_INDEX_KEY = "upwell:chat:image-index:v1"

_IF_OWNER = "if redis.call('get', KEYS[1]) ~= ARGV[1] then return 0 end redis.call({}) return 1"
_RENEW = _IF_OWNER.format("'pexpire', KEYS[1], ARGV[2]")
_RELEASE = _IF_OWNER.format("'del', KEYS[1]")
_SAVE = _IF_OWNER.format("'set', KEYS[2], ARGV[2], 'ex', ARGV[3]")
_DELETE = _IF_OWNER.format("'del', KEYS[2]")


def record_key(session_id: str) -> str:
    return f"upwell:chat:record:{session_id}"


def claim_key(session_id: str) -> str:
    return f"upwell:chat:claim:{conversation_of(session_id)}"


class RedisStore:
    def __init__(
        self, url: str, ttl: int, claim_seconds: float = CLAIM_SECONDS, response_bytes: int = 2**28
    ) -> None:
        """Does not connect: the server starts, and answers stateless turns, while Redis is down."""
        self._ttl, self._claim_milliseconds = ttl, round(claim_seconds * 1000)
        self._response_bytes = response_bytes
        self._client = RedisClient(url, "the conversations'", is_logged=True)

    def ping(self) -> None:
        with self._client.reaching() as redis:
            redis.ping()

    def read(self, session_id: str) -> bytes | None:
        with self._client.reaching() as redis:
            return redis.get(record_key(session_id))

    def claim(self, session_id: str, owner: str) -> bool:
        with self._client.reaching() as redis:
            return bool(redis.set(claim_key(session_id), owner, nx=True, px=self._claim_milliseconds))

    def renew(self, session_id: str, owner: str) -> None:
        self._as_owner(_RENEW, session_id, owner, self._claim_milliseconds)

    def write(self, session_id: str, owner: str, record: bytes | None) -> None:
        # A stalled Redis runs a command whenever it wakes, long after the client heard of a failure.
        # So it must answer a harmless one first.
        self.renew(session_id, owner)
        if record is None:
            self._as_owner(_DELETE, session_id, owner)
        elif session_id.startswith(RESPONSE_PREFIX):
            self._write_bounded(RESPONSE_INDEX_KEY, session_id, record)
        elif IMAGE_MARK in session_id:
            self._write_bounded(IMAGE_INDEX_KEY, session_id, record)
        else:
            self._as_owner(_SAVE, session_id, owner, record, self._ttl)

    def release(self, session_id: str, owner: str) -> None:
        with suppress(Unavailable):
            self._as_owner(_RELEASE, session_id, owner)

    def _write_bounded(self, index: str, id: str, record: bytes) -> None:
        with self._client.reaching() as redis:
            bounds = self._ttl, self._response_bytes, redis.info("memory")
            stored = store_bounded(redis, index, {record_key(id): record}, *bounds)
        if not stored:
            raise Unavailable(f"the conversations' Redis has no room to spare for {kind_of(id)}")

    def _as_owner(self, script: str, session_id: str, owner: str, *arguments: object) -> None:
        with self._client.reaching() as redis:
            done = redis.eval(script, 2, claim_key(session_id), record_key(session_id), owner, *arguments)
        if not done:
            raise Unavailable(
                "this server's claim on the conversation lapsed, so nothing was stored; try again"
            )
