"""Conversations in Redis, shared by replicas.

A claim is a key that expires, so a server that dies holds nothing for long. Each write checks the claim
in the same step, so a server that only stalled cannot overwrite the turn of one that took over.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from upwell_engine.errors import LoadError, Unavailable

CLAIM_SECONDS = 10.0
TIMEOUT_SECONDS = 2.0
MAX_CONNECTIONS = 4096

_IF_OWNER = "if redis.call('get', KEYS[1]) ~= ARGV[1] then return 0 end redis.call({}) return 1"
_RENEW = _IF_OWNER.format("'pexpire', KEYS[1], ARGV[2]")
_RELEASE = _IF_OWNER.format("'del', KEYS[1]")
_SAVE = _IF_OWNER.format("'set', KEYS[2], ARGV[2], 'ex', ARGV[3]")
_DELETE = _IF_OWNER.format("'del', KEYS[2]")


def record_key(session_id: str) -> str:
    return f"upwell:chat:record:{session_id}"


def claim_key(session_id: str) -> str:
    return f"upwell:chat:claim:{session_id}"


class RedisStore:
    def __init__(self, url: str, ttl: int, claim_seconds: float = CLAIM_SECONDS) -> None:
        """Does not connect: the server starts, and answers stateless turns, while Redis is down."""
        self._ttl, self._claim_milliseconds = ttl, round(claim_seconds * 1000)
        try:
            self._redis: Any = redis.Redis.from_url(
                url,
                socket_timeout=TIMEOUT_SECONDS,
                socket_connect_timeout=TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
                max_connections=MAX_CONNECTIONS,
                protocol=2,
            )
            options = self._redis.connection_pool.connection_kwargs
            self._redis.connection_pool.connection_class(**options)
        except (TypeError, ValueError, redis.RedisError):
            raise LoadError("the Redis URL has an option, after its ?, that redis-py does not take") from None
        self._place = options.get("path") or f"{options['host']}:{options.get('port', 6379)}"
        self._password = options.get("password")

    def ping(self) -> None:
        with self._reaching():
            self._redis.ping()

    def read(self, session_id: str) -> bytes | None:
        with self._reaching():
            return self._redis.get(record_key(session_id))

    def claim(self, session_id: str, owner: str) -> bool:
        with self._reaching():
            return bool(self._redis.set(claim_key(session_id), owner, nx=True, px=self._claim_milliseconds))

    def renew(self, session_id: str, owner: str) -> None:
        self._as_owner(_RENEW, session_id, owner, self._claim_milliseconds)

    def write(self, session_id: str, owner: str, record: bytes | None) -> None:
        # A stalled Redis runs a command whenever it wakes, long after the client heard of a failure.
        # So it must answer a harmless one first.
        self.renew(session_id, owner)
        if record is None:
            self._as_owner(_DELETE, session_id, owner)
        else:
            self._as_owner(_SAVE, session_id, owner, record, self._ttl)

    def release(self, session_id: str, owner: str) -> None:
        with suppress(Unavailable):
            self._as_owner(_RELEASE, session_id, owner)

    def _as_owner(self, script: str, session_id: str, owner: str, *arguments: object) -> None:
        with self._reaching():
            done = self._redis.eval(
                script, 2, claim_key(session_id), record_key(session_id), owner, *arguments
            )
        if not done:
            raise Unavailable(
                "this server's claim on the conversation lapsed, so nothing was stored; try again"
            )

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            # Redis quotes the arguments of a command that it does not know, even those of AUTH.
            cause = str(error).replace(self._password, "***") if self._password else error
            sys.stderr.write(f"upwell: the conversations' Redis at {self._place} is not usable: {cause}\n")
            raise Unavailable(
                f"the conversations' Redis is not usable ({type(error).__name__}); the server's log says why"
            ) from None
