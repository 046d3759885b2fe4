"""Keeps the state in a file or in Redis. Calls block, and several gateways may make them at once."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from upwell_engine.errors import Unavailable
from upwell_server.gateway.canary.state import VERSION, State
from upwell_server.redis_client import RedisClient

REDIS_KEY = "upwell:canary"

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
        self._client = RedisClient(url, "the canary state's")

    def update(self, edit: Edit) -> None:
        def attempt(pipeline: Any) -> None:
            if (edited := edit(pipeline.get(REDIS_KEY))) is not None:
                pipeline.multi()
                pipeline.set(REDIS_KEY, edited)

        with self._client.reaching() as redis:
            if edit(redis.get(REDIS_KEY)) is not None:
                redis.transaction(attempt, REDIS_KEY)
