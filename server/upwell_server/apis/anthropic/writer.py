"""A reply, as Anthropic's message and its events."""

import secrets
from collections.abc import Iterator
from contextlib import aclosing

from pydantic_core import from_json

from upwell_client import Completion
from upwell_server.apis.common.dialect import Events
from upwell_server.apis.common.fields import JsonObject
from upwell_server.apis.common.service import Chunks, with_pauses

SIGNATURE = "upwell"
"""Clients send back only the thinking that has one. It is never checked."""
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}


class MessageWriter:
    def __init__(self, model: str) -> None:
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._usage = dict.fromkeys(
            ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens"], 0
        )
        self._stop: JsonObject = {"stop_reason": None, "stop_sequence": None}
        self._index, self._open = -1, ""

    def whole(self, answer: Completion) -> JsonObject:
        self._count(answer)
        content: list[JsonObject] = []
        if answer.reasoning:
            content.append({"type": "thinking", "thinking": answer.reasoning, "signature": SIGNATURE})
        if answer.text or not (content or answer.choices[0].tool_calls):
            content.append({"type": "text", "text": answer.text})
        for call in answer.choices[0].tool_calls:
            # Of a call that was cut short, this is what Anthropic's clients make of its stream.
            content.append(
                _tool_use(call.name) | {"input": from_json(call.arguments or "{}", allow_partial=True)}
            )
        return self._message(content)

    async def events(self, chunks: Chunks) -> Events:
        has_begun = False
        async with aclosing(with_pauses(chunks)) as paused:
            async for chunk in paused:
                if chunk:
                    self._count(chunk)
                start = self._message([]) | {"stop_reason": None, "stop_sequence": None}
                opening = [] if has_begun else [{"type": "message_start", "message": start}]
                has_begun = True
                yield [*opening, *(self._write(chunk) if chunk else [{"type": "ping"}])]
        empty = self._start({"type": "text", "text": ""}) if self._index < 0 else ()
        ending = {"type": "message_delta", "delta": self._stop, "usage": self._usage}
        yield [*empty, *self._close(), ending, {"type": "message_stop"}]

    def _message(self, content: list[JsonObject]) -> JsonObject:
        return self._head | {"content": content, "usage": dict(self._usage)} | self._stop

    def _count(self, chunk: Completion) -> None:
        # Unlike OpenAI's, these two add up to the prompt.
        self._usage["input_tokens"] = chunk.num_input_tokens - chunk.num_cached_tokens
        self._usage["cache_read_input_tokens"] = chunk.num_cached_tokens
        self._usage["output_tokens"] += chunk.num_output_tokens
        if reason := chunk.finish_reason:
            sequence = chunk.choices[0].stop_reason if reason == "stop" else None
            usual = "stop_sequence" if sequence else "end_turn"
            self._stop = {"stop_reason": _STOP_REASONS.get(reason, usual), "stop_sequence": sequence}

    def _write(self, chunk: Completion) -> Iterator[JsonObject]:
        calls = chunk.choices[0].tool_calls
        # The end of an open call comes before any text that follows it.
        if calls and calls[0].name is None:
            yield self._delta("input_json", partial_json=calls[0].arguments)
            calls = calls[1:]
        for kind, text in (("thinking", chunk.reasoning), ("text", chunk.text)):
            if text:
                if self._open != kind:
                    yield from self._start(
                        {"type": kind, kind: ""} | ({} if kind == "text" else {"signature": ""})
                    )
                yield self._delta(kind, **{kind: text})
        for piece in calls:
            if piece.name is not None:
                yield from self._start(_tool_use(piece.name))
            yield self._delta("input_json", partial_json=piece.arguments)

    def _start(self, block: JsonObject) -> Iterator[JsonObject]:
        yield from self._close()
        self._index, self._open = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **added: str) -> JsonObject:
        return {
            "type": "content_block_delta",
            "index": self._index,
            "delta": {"type": f"{kind}_delta"} | added,
        }

    def _close(self) -> Iterator[JsonObject]:
        if self._open == "thinking":
            yield self._delta("signature", signature=SIGNATURE)
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}


def _tool_use(name: str | None) -> JsonObject:
    return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": name, "input": {}}
