"""A reply, as a response's output items and the events that build them."""

import json
import re
import secrets
import time
from itertools import count
from typing import Any

from upwell_client import Completion
from upwell_server.apis.common.errors import HttpError
from upwell_server.apis.common.fields import JsonObject
from upwell_server.apis.openai.responses.request import Functions, ResponseBody

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_DEFAULTS = dict.fromkeys(
    ["instructions", "max_output_tokens", "previous_response_id", "reasoning", "temperature", "top_p", "user"]
) | {
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
"""The fields of a request that its response repeats."""
_INPUT_OPENS = re.compile(r'"input"\s*:\s*"')
# Half of a surrogate pair waits for the other.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4}))*+'
)


def response_of(item_id: str) -> str:
    """An item's id holds its response's."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class InputReader:
    """Reads a custom tool's text out of the arguments `{"input": TEXT}`, while they come."""

    def __init__(self) -> None:
        self._unread, self._has_opened = "", False

    def feed(self, arguments: str) -> str:
        self._unread += arguments
        if not self._has_opened and (opening := _INPUT_OPENS.search(self._unread)):
            self._unread, self._has_opened = self._unread[opening.end() :], True
        if not (self._has_opened and (whole := _WHOLE_CHARACTERS.match(self._unread))):
            return ""
        self._unread = self._unread[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))


class ResponseWriter:
    """An event is encoded after it is made, so none shares what a later one changes."""

    def __init__(self, body: ResponseBody, model: str, tools: Functions) -> None:
        self._key, self._tools, self._numbers = secrets.token_hex(16), tools, count()
        self.response: JsonObject = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **_DEFAULTS,
            **body.model_dump(include={*_DEFAULTS}, exclude_none=True, by_alias=True),
        }
        self._item: JsonObject = {}
        self._pieces: list[str] = []
        self._input = InputReader()
        self._events: list[JsonObject] = []
        self._last: Completion | None = None
        self._has_begun = False
        self._output_tokens = self._reasoning_tokens = 0

    def event(self, kind: str, **fields: Any) -> JsonObject:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers)} | fields

    def write(self, chunk: Completion | None) -> list[JsonObject]:
        """With no chunk, it only shows that the response is alive."""
        self._events = []
        if not (self._has_begun and chunk):
            kinds = ["in_progress"] if self._has_begun else ["created", "in_progress"]
            self._events = [self.event(kind, response=dict(self.response)) for kind in kinds]
            self._has_begun = True
        if chunk:
            self._last = chunk
            self._output_tokens += chunk.num_output_tokens
            self._reasoning_tokens += chunk.num_reasoning_tokens
            calls = chunk.choices[0].tool_calls
            # The end of an open call comes before any text that follows it.
            if calls and calls[0].name is None:
                self._add(calls[0].arguments)
                calls = calls[1:]
            for kind, text in (("reasoning", chunk.reasoning), ("message", chunk.text)):
                if text:
                    if self._item.get("type") != kind:
                        self._open_text(kind)
                    self._add(text)
            for piece in calls:
                if piece.name is not None:
                    self._open_call(piece.name)
                self._add(piece.arguments)
        return self._events

    def close(self) -> list[JsonObject]:
        """All but the last event. `response` is then whole."""
        self._events, last = [], self._last or Completion([], 0)
        reason = _INCOMPLETE.get(last.finish_reason or "")
        status = "incomplete" if reason else "completed"
        if not self._item:
            self._open_text("message")
        self._close_item(status)
        usage = {
            "input_tokens": last.num_input_tokens,
            "input_tokens_details": {"cached_tokens": last.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": last.num_input_tokens + self._output_tokens,
        }
        self.response |= {
            "status": status,
            "incomplete_details": reason and {"reason": reason},
            "usage": usage,
        }
        return self._events

    def failed(self, failure: HttpError) -> list[JsonObject]:
        """OpenAI's libraries raise at the first of these, and Codex reads the second."""
        usual = "invalid_prompt" if failure.status == 400 else "server_error"
        code = failure.code or ("rate_limit_exceeded" if failure.status == 429 else usual)
        error = {"code": code, "message": failure.message, "param": failure.field}
        return [
            self.event("", **error, error=error) | {"type": "error"},
            self.event("failed", response=self.response | {"status": "failed", "error": error}),
        ]

    def _open_text(self, kind: str) -> None:
        own: JsonObject = {"role": "assistant"} if kind == "message" else {"summary": []}
        self._open(kind, own | {"content": []})
        self._emit("content_part.added", content_index=0, part=self._part(""))

    def _open_call(self, name: str) -> None:
        namespace, tool = self._tools[name]
        kind, key = (
            ("function_call", "arguments") if tool.type == "function" else ("custom_tool_call", "input")
        )
        call = {"call_id": f"call_{secrets.token_hex(12)}", "name": tool.name, key: ""}
        self._open(kind, call | ({"namespace": namespace} if namespace else {}))

    def _open(self, kind: str, fields: JsonObject) -> None:
        if self._item:
            self._close_item("completed")
        index = len(self.response["output"])
        self._item = {
            "type": kind,
            "id": f"{_ID_PREFIXES[kind]}_{self._key}_{index}",
            "status": "in_progress",
        }
        self._item, self._pieces, self._input = self._item | fields, [], InputReader()
        self._events.append(self.event("output_item.added", output_index=index, item=self._item))

    def _add(self, text: str) -> None:
        if (kind := self._item["type"]) == "custom_tool_call":
            text = self._input.feed(text)
        self._pieces.append(text)
        if kind in _PART_TYPES:
            self._emit_text("delta", delta=text)
        elif kind == "function_call" and text:
            self._emit("function_call_arguments.delta", delta=text)
        elif text:
            self._emit("custom_tool_call_input.delta", delta=text)

    def _close_item(self, status: str) -> None:
        text, done = "".join(self._pieces), self._item | {"status": status}
        if done["type"] in _PART_TYPES:
            done["content"] = [self._part(text)]
            self._emit_text("done", text=text)
            self._emit("content_part.done", content_index=0, part=done["content"][0])
        elif done["type"] == "function_call":
            done["arguments"] = text
            self._emit("function_call_arguments.done", name=done["name"], arguments=text)
        else:
            done["input"] = text
            self._emit("custom_tool_call_input.done", input=text)
        output = self.response["output"]
        self._events.append(self.event("output_item.done", output_index=len(output), item=done))
        self.response["output"] = [*output, done]

    def _part(self, text: str) -> JsonObject:
        part: JsonObject = {"type": _PART_TYPES[self._item["type"]], "text": text}
        return part | {"annotations": [], "logprobs": []} if self._item["type"] == "message" else part

    def _emit_text(self, stage: str, **fields: Any) -> None:
        scores: JsonObject = {"logprobs": []} if self._item["type"] == "message" else {}
        self._emit(f"{_PART_TYPES[self._item['type']]}.{stage}", content_index=0, **fields, **scores)

    def _emit(self, kind: str, **fields: Any) -> None:
        place = {"item_id": self._item["id"], "output_index": len(self.response["output"])}
        self._events.append(self.event(kind, **place, **fields))
