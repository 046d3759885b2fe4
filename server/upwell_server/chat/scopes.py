"""Keeps apart the conversations of LLMs that share a Redis."""

from upwell_server.chat.store import RESPONSE_PREFIX, Store

SHARED_PREFIX = "upwell/shared/"
"""Before an id, names the conversation that `chat` knows by that id. So a history can follow a canary."""


class ScopedStore:
    def __init__(self, store: Store, model: str) -> None:
        self._store, self._prefix = store, f"upwell/llm/{model}/"

    def read(self, session_id: str) -> bytes | None:
        return self._store.read(self._scoped(session_id))

    def claim(self, session_id: str, owner: str) -> bool:
        return self._store.claim(self._scoped(session_id), owner)

    def renew(self, session_id: str, owner: str) -> None:
        self._store.renew(self._scoped(session_id), owner)

    def write(self, session_id: str, owner: str, record: bytes | None) -> None:
        self._store.write(self._scoped(session_id), owner, record)

    def release(self, session_id: str, owner: str) -> None:
        self._store.release(self._scoped(session_id), owner)

    def _scoped(self, session_id: str) -> str:
        # A stored response's id is unique, and the stores know its kind by its prefix.
        if session_id.startswith((RESPONSE_PREFIX, SHARED_PREFIX)):
            return session_id.removeprefix(SHARED_PREFIX)
        return self._prefix + session_id
