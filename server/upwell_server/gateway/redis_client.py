"""The gateway's own connections to Redis. Calls block, so they belong on a thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from upwell_engine.errors import Unavailable


class RedisClient:
    def __init__(self, url: str, owner: str, timeout: float = 2.0) -> None:
        """Does not connect. `owner` is for errors, as in "the cache's"."""
        # Slow to import, and seldom needed.
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        self._owner, self._failures = owner, (redis.RedisError, OSError)
        try:
            self._redis: Any = redis.Redis.from_url(
                url,
                socket_timeout=timeout,
                socket_connect_timeout=timeout,
                retry=Retry(NoBackoff(), 0),
                protocol=2,
            )
            pool = self._redis.connection_pool
            pool.connection_class(**pool.connection_kwargs)
        except (TypeError, ValueError, redis.RedisError):
            raise Unavailable("the Redis URL has an option, after its ?, that is not known") from None

    @contextmanager
    def reach(self) -> Iterator[Any]:
        try:
            yield self._redis
        except self._failures as error:
            # Redis's own words may quote the password, or the address.
            raise Unavailable(f"{self._owner} Redis is not usable ({type(error).__name__})") from None
