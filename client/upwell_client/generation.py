"""The contract of the `llm` and `chat` models: requests as input tensors, responses as chunks."""

import base64
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from upwell_client.errors import InternalError, InvalidArgument
from upwell_client.images import file_bytes, in_base64, listed
from upwell_client.pacing import paced
from upwell_client.protocol import Inputs, Outputs
from upwell_client.results import Choice, Completion, Logprob, Position, ToolCall
from upwell_client.tensors import utf8

Prompt = str | Sequence[int] | np.ndarray
Messages = str | Sequence[Mapping[str, Any]]

INFO_INPUTS: Inputs = {"question": "{}"}
_BEFORE_POSITION = re.compile(r"\s*[\[,]\s*(?=\{|null)")
_decode = json.JSONDecoder().raw_decode


def prompt_inputs(prompt: Prompt, options: dict[str, Any]) -> Inputs:
    """Takes `images` out of `options`. An older model repository lacks their tensor, and works without."""
    images = in_base64("images", options.pop("images", None))
    return _prompt_input(prompt) | ({"image": images} if images else {})


def _prompt_input(prompt: Prompt) -> Inputs:
    if isinstance(prompt, str):
        return {"text_input": _text("the prompt", prompt)}
    ids = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    if isinstance(ids, bytes | bytearray) or not isinstance(ids, Sequence):
        raise InvalidArgument(f"the prompt must be text or a list of token ids, not {type(prompt).__name__}")
    # Of plain integers, only the extremes need a look.
    for token in (min(ids), max(ids)) if set(map(type, ids)) == {int} else ids:
        if isinstance(token, bool) or not isinstance(token, int | np.integer) or not 0 <= token < 2**31:
            raise InvalidArgument(f"the prompt's token ids must be from 0 to {2**31 - 1}, not {token!r:.40}")
    return {"input_ids": list(map(int, ids))}


def chat_inputs(messages: Messages, options: dict[str, Any]) -> Inputs:
    """Takes out of `options` those that have a tensor of their own."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if images := in_base64("images", options.pop("images", None)):
        messages = with_images(messages, images)
    inputs: Inputs = {"messages": _json("messages", messages)}
    if tools := options.pop("tools", None):
        inputs["tools"] = _json("tools", tools)
    if options.get("tool_choice"):
        options["inline_outputs"] = True  # For a model repository that does not declare `tool_calls`.
    if (session_id := options.pop("session_id", None)) is not None:
        inputs["session_id"] = _text("session_id", session_id)
    return inputs


def with_images(messages: Sequence[Any], images: Sequence[str]) -> list[Any]:
    """They open the last message of the user's."""
    copied = list(messages)
    for index, message in reversed(list(enumerate(copied))):
        if isinstance(message, Mapping) and message.get("role") == "user":
            copied[index] = {**message, "images": [*images, *listed(message.get("images") or None)]}
            return copied
    raise InvalidArgument("images need a message with the role user")


def session_inputs(session_id: str, action: str, tenant: str | None) -> Inputs:
    inputs: Inputs = {"session_id": _text("session_id", session_id), "session_action": action}
    return inputs | {"sampling_parameters": _json("tenant", {"tenant": tenant})}


def sampling_inputs(sampling: Mapping[str, Any], timeout: float | None, stream: bool) -> Inputs:
    if timeout is not None:
        # The server keeps the deadline too: it cannot see an HTTP caller leave before the first response.
        sampling = {**sampling, "timeout": timeout}
    inputs: Inputs = {
        "sampling_parameters": _json("a sampling parameter", sampling),
        "stream": stream,
        "exclude_input_in_output": True,
        "return_finish_reason": True,
        "return_num_input_tokens": True,
        "return_token_ids": True,
    }
    # Every output tensor costs the server time on every response, so ask only for those in use.
    if sampling.get("n") not in (None, 1):
        inputs["return_num_output_tokens"] = True
    if sampling.get("logprobs") is not None:
        inputs["return_logprobs"] = inputs["return_cumulative_logprob"] = True
    return inputs


def read_json(responses: list[Outputs]) -> Any:
    return json.loads(responses[0]["text_output"][0])


class ChunkReader:
    """Reads one request's responses, in order."""

    def __init__(self) -> None:
        self._num_choices, self._cached_tokens = 1, 0
        self._finished: set[int] = set()

    def read(self, outputs: Outputs) -> Completion:
        chunk = self._begin(outputs)
        for positions, position in _scores(chunk, outputs):
            positions.append(position)
        return chunk

    async def read_async(self, outputs: Outputs) -> Completion:
        """One response can hold a million logprobs, which take seconds to read."""
        chunk = self._begin(outputs)
        if "logprobs" in outputs or "prompt_logprobs" in outputs:
            async for positions, position in paced(_scores(chunk, outputs)):
                positions.append(position)
        return chunk

    def _begin(self, outputs: Outputs) -> Completion:
        chunk = _chunk(outputs)
        self._num_choices = len(chunk.choices)
        self._cached_tokens = chunk.num_cached_tokens = chunk.num_cached_tokens or self._cached_tokens
        for choice in chunk.choices:
            # The server repeats a choice's reason for as long as others go on.
            if choice.index in self._finished:
                choice.finish_reason = choice.stop_reason = None
            elif choice.finish_reason:
                self._finished.add(choice.index)
        return chunk

    def end(self) -> None:
        """A stream that stops short must not pass for a whole answer."""
        if len(self._finished) < self._num_choices:
            raise InternalError("the server ended the stream before the answer was finished")


def _chunk(outputs: Outputs) -> Completion:
    try:
        texts, ids = outputs["text_output"], outputs["token_ids"]
        reasons, (num_input_tokens,) = outputs["finish_reason"], outputs["num_input_tokens"]
    except KeyError as error:
        raise InternalError(f"the model's response has no {error}: it is not one of Upwell's LLMs") from None
    counts = outputs.get("num_output_tokens") or (len(ids),)
    if len(texts) > len(reasons):  # What `inline_outputs` brings.
        texts, outputs = texts[:-1], outputs | json.loads(texts[-1])
    choices, start = [], 0
    for index, (text, count, reason) in enumerate(zip(texts, counts, reasons, strict=True)):
        choices.append(Choice(index, text, ids[start : start + count], None if reason == "None" else reason))
        start += count
    for choice, spelled in zip(choices, outputs.get("tool_calls", ()), strict=False):
        choice.tool_calls = [ToolCall(**piece) for piece in json.loads(spelled)]
    for name in ("reasoning", "num_reasoning_tokens", "stop_reason"):
        for choice, value in zip(choices, outputs.get(name, ()), strict=False):
            setattr(choice, name, value or getattr(choice, name))
    chunk = Completion(choices, num_input_tokens, num_cached_tokens=sum(outputs.get("num_cached_tokens", ())))
    for name in ("cumulative_logprob", "beam_score"):
        for choice, value in zip(choices, outputs.get(name, ()), strict=False):
            setattr(choice, name, None if value is None or math.isnan(value) else value)
    if "dropped_turns" in outputs:
        (chunk.dropped_turns,) = outputs["dropped_turns"]
    return chunk


def _scores(chunk: Completion, outputs: Outputs) -> Iterator[tuple[list[Any], Position | None]]:
    """Reads the logprobs a position at a time. Each comes with the list of `chunk` that it belongs in."""
    lists: list[tuple[list[Any], str]] = []
    for choice, spelled in zip(chunk.choices, outputs.get("logprobs", ()), strict=False):
        choice.logprobs = []
        lists.append((choice.logprobs, spelled))
    if "prompt_logprobs" in outputs and _BEFORE_POSITION.match(spelled := outputs["prompt_logprobs"][0]):
        chunk.prompt_logprobs = []
        lists.append((chunk.prompt_logprobs, spelled))
    for positions, spelled in lists:
        end = 0
        while gap := _BEFORE_POSITION.match(spelled, end):
            candidates, end = _decode(spelled, gap.end())
            yield positions, _position(candidates) if candidates else None


def _position(candidates: Mapping[str, Mapping[str, Any]]) -> Position:
    return [
        Logprob(int(token), item["logprob"], item["rank"], item["decoded_token"], bytes(item["bytes"]))
        for token, item in candidates.items()
    ]


def _text(name: str, value: str) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be text, not {type(value).__name__}")
    utf8(name, value)
    return value


def _json(name: str, value: object) -> str:
    try:
        return json.dumps(value, allow_nan=False, default=_with_files if name == "messages" else _plain)
    except InvalidArgument:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(f"{name} cannot be sent as JSON: {error}") from None


def _with_files(value: object) -> object:
    """A string is never taken for a path here: messages may come from the caller's own users."""
    if isinstance(value, bytes | os.PathLike):
        return base64.b64encode(file_bytes("an image in messages", value)).decode()
    return _plain(value)


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset | range):
        return list(value)
    raise TypeError(f"it holds a {type(value).__name__}")
