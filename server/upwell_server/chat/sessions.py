"""Gives one request at a time the right to change a conversation."""

import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from upwell_engine.chat.messages import Message
from upwell_engine.errors import ConversationFull, Unavailable
from upwell_server.chat.settings import REDIS_VARIABLE, ChatSettings, redis_url
from upwell_server.chat.store import MemoryStore, Store
from upwell_server.chat.stored_images import read_conversation, write_conversation

MAX_LINE_LENGTH = 32
POLL_SECONDS = 0.2
CLAIM_POLL_SECONDS = 0.05
RENEW_SECONDS = 2.0


def open_store(settings: ChatSettings) -> Store:
    url = settings.redis
    if not url and os.environ.get(REDIS_VARIABLE):
        url = redis_url(REDIS_VARIABLE, os.environ[REDIS_VARIABLE])
    if not url:
        return MemoryStore(settings.session_ttl, settings.session_memory_mb * 2**20)
    # Slow to import, and often not needed.
    from upwell_server.chat.redis_store import RedisStore

    store = RedisStore(url, settings.session_ttl, response_bytes=settings.session_memory_mb * 2**20)
    with suppress(Unavailable):  # The store logs it.
        store.ping()
    return store


class Lines:
    """The requests that wait for each conversation on this server, in order of arrival."""

    def __init__(self) -> None:
        self._lines: dict[str, deque[threading.Event]] = {}
        self._lock = threading.Lock()

    def join(self, session_id: str) -> threading.Event:
        """Never blocks. The event is set when all who came earlier have left."""
        place = threading.Event()
        with self._lock:
            line = self._lines.setdefault(session_id, deque())
            if len(line) >= MAX_LINE_LENGTH:
                raise ConversationFull(
                    f"this conversation has {MAX_LINE_LENGTH} requests open already; try again"
                )
            line.append(place)
            line[0].set()
        return place

    def leave(self, session_id: str, place: threading.Event) -> None:
        with self._lock:
            line = self._lines[session_id]
            line.remove(place)
            if line:
                line[0].set()
            else:
                del self._lines[session_id]


class Session:
    """One request's hold on a conversation."""

    def __init__(self, store: Store, lines: Lines, session_id: str) -> None:
        """Takes a place in the line, which `held` gives up."""
        self._store, self._lines, self._id = store, lines, session_id
        self._owner = uuid.uuid4().hex
        self._place = lines.join(session_id)

    @contextmanager
    def held(self, check_wanted: Callable[[], None]) -> Iterator[None]:
        """Waits for the earlier requests, on any server. `check_wanted` raises to stop waiting."""
        try:
            while not self._place.wait(POLL_SECONDS):
                check_wanted()
            while not self._store.claim(self._id, self._owner):
                check_wanted()
                time.sleep(CLAIM_POLL_SECONDS)
            try:
                check_wanted()
                yield
            finally:
                self._store.release(self._id, self._owner)
        finally:
            self.leave_line()

    def leave_line(self) -> None:
        self._lines.leave(self._id, self._place)

    def hold_until(self, event: threading.Event) -> None:
        while not event.wait(RENEW_SECONDS):
            # A short outage does no harm, and `write` finds out about a long one.
            with suppress(Unavailable):
                self._store.renew(self._id, self._owner)

    def read(self) -> list[Message]:
        return read_conversation(self._store, self._id)

    def write(self, messages: list[Message]) -> None:
        write_conversation(self._store, self._id, self._owner, messages)
