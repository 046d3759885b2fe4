"""Parses a reply's tokens into reasoning, text and tool calls. A whole reply is the sum of its pieces."""

import copy
import functools
import re
from collections.abc import Sequence
from typing import Self

import regex

from upwell_engine.chat.arguments import Reader, reader_for
from upwell_engine.chat.formats import ID, Calls, Format
from upwell_engine.chat.messages import Events, ToolCall
from upwell_engine.chat.outline import Outline, Phase
from upwell_engine.text.stream import TextStream
from upwell_engine.text.tokenizer import Tokenizer


class ReplyParser:
    """`feed` returns the text that is now certain, and keeps the rest for `take`."""

    def __init__(self, outline: Outline) -> None:
        self.phase, self.calls, self._outline = outline.start, 0, outline
        self._unread = self._space = self._reasoning = ""
        self._pieces: tuple[ToolCall, ...] = ()
        self._arguments: Reader | None = None
        self._after_call = False
        self._trims = self.phase is Phase.REASONING
        """White space at this point is layout."""

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        other.__dict__ = vars(self) | {"_arguments": copy.copy(self._arguments)}
        return other

    @property
    def in_arguments(self) -> bool:
        return self._arguments is not None

    def feed(self, text: str) -> str:
        if self.phase is Phase.TEXT and self._outline.is_plain and not self._trims:
            return text
        said, before = "", None
        self._unread += text
        while self._unread and before != (before := (self.phase, self._unread, self._arguments)):
            said += self._read_calls() if self.phase is Phase.CALLS else self._read_text()
        return said

    def flush(self) -> str:
        """What looked like the start of a marker is text after all. The start of a call is nothing."""
        unread, self._unread = self._unread, ""
        if self.phase is Phase.CALLS:
            return ""
        said = self._say(unread)
        return said if self.phase is Phase.REASONING or self.calls else said + self._space

    def take(self) -> tuple[str, list[ToolCall]]:
        """The reasoning and the pieces of calls since the last time."""
        taken = self._reasoning, list(self._pieces)
        self._reasoning, self._pieces = "", ()
        return taken

    def _read_text(self) -> str:
        phase, passed, self._unread = self._outline.step(self.phase, self._unread)
        said = self._say(passed)
        if phase is not self.phase and Phase.REASONING in (phase, self.phase):
            self._space, self._trims = "", phase is Phase.REASONING
        self.phase = phase
        return said

    def _say(self, text: str) -> str:
        """White space waits, since what stands before a call or the end of reasoning is layout."""
        if self._trims:
            text = text.lstrip()
            self._trims = not text
        if self.phase is not Phase.REASONING and self._outline.is_plain:
            return text
        said = text.rstrip()
        said, self._space = (self._space + said, text[len(said) :]) if said else ("", self._space + text)
        if self.phase is not Phase.REASONING:
            return said
        self._reasoning += said
        return ""

    def _read_calls(self) -> str:
        if self._arguments:
            written, self._unread = self._arguments.feed(self._unread)
            if self._pieces:
                *earlier, last = self._pieces
                self._pieces = *earlier, ToolCall(last.index, last.name, last.arguments + written)
            elif written:
                self._pieces = (ToolCall(self.calls - 1, None, written),)
            if self._arguments.done:
                self._arguments, self._after_call = None, True
            return ""
        calls = self._outline.format.calls
        first, later, closing = _patterns(calls)
        head = (later if self._after_call else first).match(self._unread, partial=True)
        if head and head.partial:
            return ""
        if head and (function := self._outline.functions.get(head["name"])):
            self._pieces += (ToolCall(self.calls, function["name"], ""),)
            self._arguments = reader_for(calls, function.get("parameters"))
            self._unread, self._space, self.calls = self._unread[head.end() - 1 :], "", self.calls + 1
            return ""
        # A grammar lets nothing but the end follow. Without one, whatever is no call is text.
        if not self._after_call:
            self.phase, start, self._unread = Phase.TEXT, self._unread[0], self._unread[1:]
            return self._say(start)
        if not (closed := closing.match(self._unread, partial=True)) or not closed.partial:
            self._unread = self._unread[closed.end() if closed else 0 :]
            self.phase, self._after_call, self._trims = Phase.TEXT, False, True
        return ""


@functools.cache
def _patterns(calls: Calls) -> tuple[regex.Pattern[str], ...]:
    """A first and a later call, each up to its arguments' first character, and the end of the calls."""

    def any_of(spellings: Sequence[str]) -> str:
        parts = [re.findall(r"\w+|\S", each) for each in sorted(spellings, key=len, reverse=True)]
        loose = (
            "".join(r"\s*" + (r"\w{9}" if part == ID else re.escape(part)) for part in each) for each in parts
        )
        return f"(?:{'|'.join(loose) if spellings else '(?!)'})"

    # A name in JSON ends at its quote, so JSON that is no call is known at once, and never held to the end.
    letter = r'(?:[^"\\]|\\.)' if calls.opens[0].endswith('"') else "."
    rest = rf"\s*(?P<name>{letter}{{1,256}}?){any_of(calls.after_name)}\s*{'<' if calls.tags else '[{]'}"
    return tuple(
        map(regex.compile, (any_of(calls.opens) + rest, any_of(calls.between) + rest, any_of(calls.closes)))
    )


@functools.lru_cache(maxsize=8)
def marker_tokens(tokenizer: Tokenizer, format: Format) -> dict[int, str]:
    """The special tokens that a format is written with. To its parser and its grammar they are text."""
    literals = "\n".join(format.literals())
    return {token: spelled for token, spelled in tokenizer.special_tokens.items() if spelled in literals}


class ReplyStream(TextStream):
    """A text stream with a parser before its stop strings, which therefore cut no reasoning and no call."""

    __slots__ = ("_markers", "_parser", "_reasoning_tokens")

    def __init__(
        self,
        outline: Outline,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        include_stop: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        super().__init__(tokenizer, stop, include_stop, skip_special_tokens)
        self._parser, self._reasoning_tokens = ReplyParser(outline), 0
        self._markers = marker_tokens(tokenizer, outline.format)

    def copy(self) -> Self:
        other = super().copy()
        other._parser = copy.copy(self._parser)
        return other

    def push(self, token: int, may_stop: bool = True) -> str:
        parser = self._parser
        if self.stopped:
            return ""
        was_reasoning = parser.phase is Phase.REASONING
        if token in self._hidden and token not in self._markers:
            said = super().push(token, may_stop and not parser.in_arguments)
        else:
            text = self._decode(token)
            # The parser would swallow a marker that is itself a stop string.
            is_stop = (
                may_stop and text in self._stop and parser.phase is not Phase.CALLS and self._is_marker(text)
            )
            said = self._screen(
                parser.flush() + text if is_stop else self._shown(parser.feed(text)), may_stop
            )
        self._reasoning_tokens += was_reasoning or parser.phase is Phase.REASONING
        return said

    def flush(self) -> str:
        if self.stopped:
            return ""
        rest, self._half_character = self._half_character.decode(errors="replace"), b""
        said = self._screen(self._shown(self._parser.feed(rest) + self._parser.flush()), False)
        return said + super().flush()

    def take_events(self, finish_reason: str | None) -> tuple[Events | None, str | None]:
        parser = self._parser
        count, self._reasoning_tokens = self._reasoning_tokens, 0
        reasoning, calls = parser.take()
        if finish_reason in ("stop", "tool_calls"):
            finish_reason = "tool_calls" if parser.calls and not parser.in_arguments else "stop"
        return Events(reasoning, count, calls) if reasoning or count or calls else None, finish_reason

    def _is_marker(self, text: str) -> bool:
        return text in self._markers.values() or text in self._parser._outline.format.reasoning

    def _shown(self, text: str) -> str:
        """Leaves out a marker that stood where it means nothing."""
        if self._hidden:
            for marker in self._markers.values():
                text = text.replace(marker, "")
        return text
