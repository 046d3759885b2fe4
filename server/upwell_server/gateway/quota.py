"""Shares the gateway's sockets between API keys."""

import functools
import logging
import resource
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from upwell_server.apis.common.errors import HttpError

OWN_FILES = 128
"""For what is not a request: gRPC, Redis, health checks, imports."""
HELD_PER_FREE = 16

log = logging.getLogger(__name__)


def max_connections(has_http_servers: bool) -> int:
    """A call to a server over HTTP takes a second socket."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - OWN_FILES
    return max(16, files // (2 if has_http_servers else 1))


class OutOfSockets(HttpError):
    def __init__(self) -> None:
        super().__init__(429, "the gateway has as many requests open as it can hold; try again")


class Quota:
    """A key may hold only a multiple of what is free, so some is left for the next. Its first always fits."""

    def __init__(self, size: int) -> None:
        self._size = self._free = size
        self._held: Counter[str] = Counter()

    @contextmanager
    def hold(self, caller: str) -> Iterator[None]:
        if self._held[caller] > max(0, HELD_PER_FREE * (self._free - 1)):
            _warn_once(self._size)
            raise OutOfSockets
        self._held[caller] += 1
        self._free -= 1
        try:
            yield
        finally:
            self._held[caller] -= 1
            self._free += 1


@functools.cache
def _warn_once(size: int) -> None:
    log.warning("requests get 429, as the limit on open files leaves room for %d; raise `ulimit -Hn`", size)
