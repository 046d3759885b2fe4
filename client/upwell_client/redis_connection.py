"""The one way in which Upwell connects to Redis. Calls block, and are never retried."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from upwell_client.errors import InternalError, InvalidArgument

MAX_CONNECTIONS = 4096


class RedisConnection(ABC):
    def __init__(self, url: str, timeout: float, **options: Any) -> None:
        """Does not connect yet. No error quotes `url`, which may hold a password."""
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise InternalError("this needs the redis package. Add it with: pip install redis") from None
        options |= {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        try:
            # An @ after the host means that a password was cut at a character which needed escaping.
            if any(mark in url.partition("://")[2].rpartition("@")[0] for mark in "/?#"):
                raise ValueError
            self.redis: Any = redis.Redis.from_url(
                url, retry=Retry(NoBackoff(), 0), max_connections=MAX_CONNECTIONS, protocol=2, **options
            )
            given = self.redis.connection_pool.connection_kwargs
            self.redis.connection_pool.connection_class(**given)
        except (TypeError, ValueError, AttributeError, redis.RedisError):
            raise InvalidArgument(
                "the Redis URL must look like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], with the password "
                "percent-encoded and only options that redis-py takes"
            ) from None
        self.place = given.get("path") or f"{given.get('host')}:{given.get('port', 6379)}"
        self._password, self._failures = given.get("password"), (redis.RedisError, OSError)

    @contextmanager
    def reaching(self) -> Iterator[Any]:
        try:
            yield self.redis
        except self._failures as error:
            # Redis quotes the arguments of a command that it does not know, even those of AUTH.
            cause = str(error).rpartition("caused error: ")[2].partition(", with args")[0]
            cause = cause.replace(self._password, "***") if self._password else cause
            raise self._failure(error, cause) from None

    def close(self) -> None:
        self.redis.close()

    @abstractmethod
    def _failure(self, error: Exception, cause: str) -> Exception:
        """What to raise for Redis's `error`. `cause` is its text, without the password."""
