"""Chooses among replicas: the least loaded, unless one not much busier has seen the prompt's start."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Sequence

import cachetools
import msgspec

from upwell_client import InvalidArgument, Unreachable, UpwellError
from upwell_engine.chat.messages import Chat
from upwell_server.apis.common.request import ApiRequest
from upwell_server.gateway.fleet.backend import Backend

MARKS_PER_REPLICA = 2**15
# Affinity holds up to this many times the least load, plus this many requests.
LOAD_FACTOR, LOAD_SLACK = 1.25, 2
_CUTS = [0, *(int(100 * 1.25**power) for power in range(30))]
"""The lengths in bytes at which prompts are compared, up to about 64 KiB."""


class Balancer:
    def __init__(self, shared_conversations: bool) -> None:
        self._shared_conversations = shared_conversations
        self._seen: dict[Backend, cachetools.LRUCache[int, None]] = defaultdict(
            lambda: cachetools.LRUCache(MARKS_PER_REPLICA)
        )
        self._turns = itertools.count(1)
        self._last_turn: dict[Backend, int] = defaultdict(int)

    def is_tied(self, request: ApiRequest) -> bool:
        """Whether it is a turn of a conversation that only one server remembers."""
        return request.session_id is not None and not self._shared_conversations

    def usable(self, backends: Sequence[Backend], request: ApiRequest) -> list[Backend]:
        # A server keeps its conversations while its engine restarts.
        states = ("ready", "restarting") if self.is_tied(request) else ("ready",)
        return [each for each in backends if each.state.value in states]

    def may_move(self, request: ApiRequest, error: BaseException) -> bool:
        """Whether a request that failed before its first token should be sent elsewhere."""
        if self.is_tied(request):
            return isinstance(error, Unreachable)
        return isinstance(error, UpwellError) and not isinstance(error, InvalidArgument)

    def order(self, backends: Sequence[Backend], request: ApiRequest) -> list[Backend]:
        """The best first. If none is healthy, all are tried: one may be back, or can say what is wrong."""
        backends = self.usable(backends, request) or list(backends)
        if len(backends) == 1:
            return backends
        if self.is_tied(request):
            return sorted(backends, key=lambda each: _claim(each, request), reverse=True)
        marks = _marks(request)
        _, least = min((each.is_failing, each.open_requests) for each in backends)
        most = least * LOAD_FACTOR + LOAD_SLACK

        def rank(backend: Backend) -> tuple[bool, int, int, int]:
            seen = self._seen[backend]
            shared = sum(mark in seen for mark in marks) if backend.open_requests <= most else 0
            return backend.is_failing, -shared, backend.open_requests, self._last_turn[backend]

        backends.sort(key=rank)
        self._last_turn[backends[0]] = next(self._turns)
        self._seen[backends[0]].update(dict.fromkeys(marks))
        return backends


def _claim(backend: Backend, request: ApiRequest) -> bytes:
    """The same on every gateway."""
    return hashlib.sha256(f"{backend.client.url} {request.session_id}".encode()).digest()


def _marks(request: ApiRequest) -> list[int]:
    """A hash of each of the prompt's beginnings."""
    if request.session_id is not None:
        return [hash(request.session_id)]
    prompt = request.prompt
    spelled = msgspec.json.encode([prompt.tools, prompt.messages] if isinstance(prompt, Chat) else prompt)
    marks, mark = [], 0
    for start, end in itertools.pairwise(_CUTS):
        if end > len(spelled):
            break
        marks.append(mark := hash((mark, spelled[start:end])))
    return marks
