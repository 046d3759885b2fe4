"""Keeps the state in a file or in Redis. Calls block, and several gateways may make them at once."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from upwell_engine.errors import Unavailable
from upwell_server.gateway.canary.state import VERSION, State

REDIS_KEY = "upwell:canary"
REDIS_TIMEOUT_SECONDS = 2.0

Edit = Callable[[bytes | None], bytes | None]
"""From what is stored to what should be, or to None to leave it. It may be called more than once."""


class _Header(msgspec.Struct):
    version: int


def decode(stored: bytes, place: str) -> State:
    try:
        if (version := msgspec.json.decode(stored, type=_Header).version) > VERSION:
            raise Unavailable(
                f"the canary state in {place} has version {version}, and this Upwell reads version {VERSION}"
            )
        return msgspec.json.decode(stored, type=State)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Unavailable(f"the canary state in {place} is damaged: {error}") from None


class FileStore:
    def __init__(self, path: Path) -> None:
        self._path, self.place = path, str(path)

    def update(self, edit: Edit) -> None:
        try:
            # A gateway that only follows the state needs no right to write.
            if edit(self._read()) is not None:
                with open(f"{self._path}.lock", "w") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    if (edited := edit(self._read())) is not None:
                        self._write(edited)
        except OSError as error:
            raise Unavailable(
                f"cannot keep the canary state in {self.place}: {error.strerror}; see --state-file"
            ) from None

    def _read(self) -> bytes | None:
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return None

    def _write(self, data: bytes) -> None:
        with open(f"{self._path}.new", "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, self._path)


class RedisStore:
    place = f"Redis, under {REDIS_KEY}"

    def __init__(self, url: str) -> None:
        # Slow to import, and seldom needed.
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        self._failures = (redis.RedisError, OSError)
        try:
            self._redis: Any = redis.Redis.from_url(
                url,
                socket_timeout=REDIS_TIMEOUT_SECONDS,
                socket_connect_timeout=REDIS_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
                protocol=2,
            )
            self._redis.connection_pool.make_connection()
        except (TypeError, ValueError, redis.RedisError):
            raise Unavailable("the Redis URL has an option, after its ?, that is not known") from None

    def update(self, edit: Edit) -> None:
        def attempt(pipeline: Any) -> None:
            if (edited := edit(pipeline.get(REDIS_KEY))) is not None:
                pipeline.multi()
                pipeline.set(REDIS_KEY, edited)

        try:
            if edit(self._redis.get(REDIS_KEY)) is not None:
                self._redis.transaction(attempt, REDIS_KEY)
        except self._failures as error:
            # Redis's own words may quote the password.
            raise Unavailable(f"the canary state's Redis is not usable ({type(error).__name__})") from None
