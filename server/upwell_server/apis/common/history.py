"""Builds chat messages from an API whose history is a flat run of items or blocks."""

from collections.abc import Sequence
from typing import Any

from upwell_engine.chat.messages import Message
from upwell_server.apis.common.errors import HttpError, invalid

UNREADABLE = "[This part of the result is not text, and cannot be shown.]"
"""A refusal would end the agent's session, because the result stays in its history."""


class History:
    """Neighbours of one role become one message, as many templates demand."""

    def __init__(self, earlier: Sequence[Message] = ()) -> None:
        self._messages = list(earlier)
        self._unjoined: dict[str, list[str]] = {}
        """The last message's texts, by key."""

    @property
    def messages(self) -> list[Message]:
        while self._unjoined:
            key, texts = self._unjoined.popitem()
            self._messages[-1][key] = "\n\n".join(filter(None, texts))
        return self._messages

    def system(self, text: str) -> None:
        """Later ones join the turn where they stand: moved to the top, they would spoil the prefix cache."""
        role = self._messages[-1]["role"] if self._messages else "system"
        if text:
            self.say("user" if role == "assistant" else role, text)

    def say(self, role: str, text: str, key: str = "content") -> None:
        message = self._message(role)
        self._unjoined.setdefault(key, [message.get(key, "")]).append(text)

    def think(self, text: str) -> None:
        self.say("assistant", text, "reasoning")

    def call(self, id: str, name: str, arguments: Any) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._message("assistant").setdefault("tool_calls", []).append(call)

    def result(self, id: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": id, "content": text})

    def _message(self, role: str) -> Message:
        if not self._messages or self._messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": ""})
        return self._messages[-1]


def unreadable(place: str, part: Any, needs: dict[str, str]) -> HttpError:
    """`needs` has what each known type of part must hold."""
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        return invalid(place, "must be an object with a type")
    if kind in needs:
        return invalid(place, f"has the type {kind}, and so needs {needs[kind]}")
    return invalid(place, f"has the type {kind[:40]!r}, but this server reads only {', '.join(needs)}")
