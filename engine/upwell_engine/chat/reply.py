"""Parses a reply into content and tool calls, with the same result whether it comes whole or in pieces."""

import json
import re
from dataclasses import dataclass

from upwell_engine.chat.messages import Chat, parse_json, to_json
from upwell_engine.chat.tools import CLOSING, OPENING

_FORCED_START = re.compile(r'\{"name": ("(?:[^"\\]|\\.)*"), "arguments": ')


@dataclass(slots=True)
class ToolCall:
    index: int
    name: str | None
    """None on a piece that continues a call whose start has been handed on."""
    arguments: str


def parser_for(prompt: object) -> "ReplyParser | None":
    """None where the reply cannot hold calls."""
    if not isinstance(prompt, Chat) or not prompt.functions:
        return None
    if prompt.must_call:
        return ForcedCallParser()
    return TaggedCallParser([function["name"] for function in prompt.functions])


class ForcedCallParser:
    """Reads a reply that follows `call_schema`. The arguments stream as they come."""

    def __init__(self) -> None:
        self.calls, self._text, self._sent = 0, "", 0

    def feed(self, text: str, finish_reason: str | None, found: list[ToolCall]) -> str:
        self._text += text
        if not self.calls:
            if not (start := _FORCED_START.match(self._text)):
                return ""
            self.calls, self._sent = 1, start.end()
            found.append(ToolCall(0, json.loads(start[1]), ""))
        arguments = self._text[self._sent :]
        # The last brace of a whole reply closes the call, not its arguments.
        if finish_reason in (None, "stop") or _is_json(self._text):
            arguments = arguments.removesuffix("}")
        self._sent += len(arguments)
        if found:
            found[-1].arguments += arguments
        elif arguments:
            found.append(ToolCall(0, None, arguments))
        return ""


class TaggedCallParser:
    """Reads Hermes-style calls, each JSON between tags. What is not a call to a known tool stays content."""

    def __init__(self, names: list[str]) -> None:
        self.calls, self._names, self._held, self._after_call = 0, names, "", False

    def feed(self, text: str, finish_reason: str | None, found: list[ToolCall]) -> str:
        self._held += text
        content = ""
        while True:
            before, opening, rest = self._held.partition(OPENING)
            if not opening:
                return content + self._release(len(before) if finish_reason else _certain(before))
            content += self._release(len(before.rstrip()))
            inside, closing, after = rest.partition(CLOSING)
            if not (closing or finish_reason):
                return content
            if call := self._call(inside):
                found.append(call)
                self.calls, self._held, self._after_call = self.calls + 1, after, True
            else:
                content += self._release(len(self._held) - len(after))

    def _call(self, spelled: str) -> ToolCall | None:
        try:
            call = parse_json(spelled)
            arguments = parse_json(call.get("arguments") or {})
        except (ValueError, AttributeError):
            return None
        if call.get("name") not in self._names or not isinstance(arguments, dict):
            return None
        return ToolCall(self.calls, call["name"], to_json(arguments))

    def _release(self, length: int) -> str:
        released, self._held = self._held[:length], self._held[length:]
        if self._after_call:
            released = released.lstrip()
            self._after_call = not released
        return released


ReplyParser = ForcedCallParser | TaggedCallParser
"""`feed` takes a reply's next text, returns the content that is now certain, and adds calls to `found`."""


def _is_json(text: str) -> bool:
    try:
        parse_json(text)
    except ValueError:
        return False
    return True


def _certain(text: str) -> int:
    """The length of what cannot be the start of a tag, or the space before one."""
    start = text.rfind("<")
    return len((text[:start] if start >= 0 and OPENING.startswith(text[start:]) else text).rstrip())
