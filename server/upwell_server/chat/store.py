"""What a conversation store does, the record that it keeps, and the store in memory."""

import json
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from upwell_engine.chat.messages import Message, to_json
from upwell_engine.errors import EngineError, InvalidArgument, Unavailable

FORMAT_VERSION = 2
"""A record without images is still written as version 1, which replicas of any release read."""
ENTRY_OVERHEAD = 256
RESPONSE_PREFIX = "upwell/response/"
"""Of the ids of stored responses. Clients store these unasked, so they give way to conversations."""
IMAGE_MARK = "/upwell/image/"
"""In an image's id, between its conversation's and its digest. Images are large, so they give way next."""


class Store(Protocol):
    """A claim keeps other servers out of a conversation. Within one server, `Lines` does."""

    def read(self, session_id: str) -> bytes | None: ...

    def claim(self, session_id: str, owner: str) -> bool:
        """False while someone else has it."""

    def renew(self, session_id: str, owner: str) -> None:
        """Raises Unavailable if the claim has lapsed."""

    def write(self, session_id: str, owner: str, record: bytes | None) -> None:
        """Replaces the record, or deletes it. Raises Unavailable if the claim has lapsed."""

    def release(self, session_id: str, owner: str) -> None:
        """Never raises."""


def image_id(session_id: str, digest: str) -> str:
    """It is written under the claim on its conversation."""
    return f"{session_id}{IMAGE_MARK}{digest}"


def conversation_of(id: str) -> str:
    return id.rpartition(IMAGE_MARK)[0] or id


def kind_of(id: str) -> str:
    return "an image" if IMAGE_MARK in id else "a response"


def to_record(messages: list[Message]) -> bytes | None:
    version = 1 if all(isinstance(each["content"], str) for each in messages) else 2
    return to_json({"version": version, "messages": messages}).encode() if messages else None


def from_record(record: bytes | None) -> list[Message]:
    match _parsed(record) if record is not None else {"version": FORMAT_VERSION, "messages": []}:
        case {"version": int(version)} if version > FORMAT_VERSION:
            raise EngineError(
                f"this conversation is stored in format version {version}, and this server reads up to "
                f"{FORMAT_VERSION}; upgrade Upwell, or delete the conversation"
            )
        case {"version": 1 | 2, "messages": list(messages)} if all(map(is_message, messages)):
            return messages
    raise EngineError("this conversation's stored record is damaged; delete the conversation")


def _parsed(record: bytes) -> object:
    try:
        return json.loads(record)
    except (ValueError, RecursionError):
        return None


def is_message(item: object) -> bool:
    match item:
        case {"role": str(), "content": str() | [_, *_] as content}:
            return isinstance(content, str) or all(map(_is_part, content))
    return False


def _is_part(item: object) -> bool:
    match item:
        case {"type": "text", "text": str()} | {"type": "image_url", "image_url": {"url": str()}}:
            return True
    return False


class MemoryStore:
    """Records stand in the order of their writing, which is also the order in which they expire."""

    def __init__(self, ttl: float, capacity: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._ttl, self._capacity, self._clock = ttl, capacity, clock
        self._conversations: OrderedDict[str, tuple[float, bytes]] = OrderedDict()
        self._images: OrderedDict[str, tuple[float, bytes]] = OrderedDict()
        self._responses: OrderedDict[str, tuple[float, bytes]] = OrderedDict()
        self._used = 0
        self._lock = threading.Lock()

    def read(self, session_id: str) -> bytes | None:
        with self._lock:
            self._prune()
            entry = self._entries(session_id).get(session_id)
            return entry[1] if entry else None

    def write(self, session_id: str, owner: str, record: bytes | None) -> None:
        if record is not None and _size(session_id, record) > self._capacity:
            raise InvalidArgument(
                f"the conversation takes {len(record)} bytes, more than session_memory_mb allows for all"
            )
        with self._lock:
            self._forget(session_id)
            if record is not None:
                self._entries(session_id)[session_id] = self._clock() + self._ttl, record
                self._used += _size(session_id, record)
            self._prune()
            if record is not None and session_id not in self._entries(session_id):
                raise Unavailable(
                    f"conversations leave no room for {kind_of(session_id)} in session_memory_mb"
                )

    def claim(self, session_id: str, owner: str) -> bool:
        return True

    def renew(self, session_id: str, owner: str) -> None:
        pass

    def release(self, session_id: str, owner: str) -> None:
        pass

    def _entries(self, session_id: str) -> OrderedDict[str, tuple[float, bytes]]:
        if IMAGE_MARK in session_id:
            return self._images
        return self._responses if session_id.startswith(RESPONSE_PREFIX) else self._conversations

    def _prune(self) -> None:
        now = self._clock()
        for entries in (self._responses, self._images, self._conversations):
            while entries and next(iter(entries.values()))[0] <= now:
                self._forget(next(iter(entries)))
        while self._used > self._capacity:
            self._forget(next(iter(self._responses or self._images or self._conversations)))

    def _forget(self, session_id: str) -> None:
        if entry := self._entries(session_id).pop(session_id, None):
            self._used -= _size(session_id, entry[1])


def _size(session_id: str, record: bytes) -> int:
    return len(session_id.encode()) + len(record) + ENTRY_OVERHEAD
