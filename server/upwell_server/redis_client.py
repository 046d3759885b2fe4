"""Redis for the server's own stores, whose errors reach callers and so name no address."""

import sys

from upwell_client import InvalidArgument
from upwell_client.redis_connection import RedisConnection
from upwell_engine.errors import LoadError, Unavailable


class RedisClient(RedisConnection):
    def __init__(self, url: str, owner: str, timeout: float = 2.0, is_logged: bool = False) -> None:
        """`owner` is for errors, as in "the cache's"."""
        self._owner, self._is_logged = owner, is_logged
        try:
            super().__init__(url, timeout)
        except InvalidArgument as error:
            raise LoadError(str(error)) from None

    def _failure(self, error: Exception, cause: str) -> Exception:
        problem = f"{self._owner} Redis is not usable ({type(error).__name__})"
        if self._is_logged:
            sys.stderr.write(f"upwell: {self._owner} Redis at {self.place} is not usable: {cause}\n")
            problem += "; the server's log says why"
        return Unavailable(problem)
