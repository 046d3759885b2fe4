"""The `chat` model's tensors: those of `llm`, with messages in place of a prompt."""

import copy
import dataclasses
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from upwell_engine.chat.messages import OPTIONS, Chat, Message, image_urls, parse_json
from upwell_engine.errors import DeadlineExceeded, EngineError, InvalidArgument
from upwell_engine.images import Image
from upwell_engine.options import one_of
from upwell_engine.request import Completion, SamplingParams
from upwell_server.chat.store import is_message
from upwell_server.inline_images import MAX_SPELLED_BYTES, size_without_images
from upwell_server.triton.tensors import MAX_TEXT_BYTES, Inputs, Outputs, strings
from upwell_server.triton.vllm_contract import VllmCall, WireOptions, given_images, given_params, read_echo

MAX_ID_LENGTH = 256

Finish = Callable[[EngineError | None], None]


class Turn:
    """A request for a reply."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.session_id = _read_session_id(inputs)
        messages: Any = _spelled_messages(inputs)
        if messages is None:
            raise InvalidArgument("a request must have messages, or a session_action")
        given = given_params(inputs)
        options = {name: value for name in OPTIONS if (value := given.pop(name, None)) is not None}
        self.chat = Chat(messages, inputs.scalar("tools"), **options)
        # Text may only look like an image. Escaped, an image takes a little more than its own length.
        if len(messages) - sum(len(url) for _, url in image_urls(self.chat.messages)) * 1.05 > MAX_TEXT_BYTES:
            raise _too_long()
        if images := given_images(inputs):
            self.chat = Chat(_with_images(self.chat.messages, images), self.chat.tools, **options)
        self.wire = WireOptions.take(given)
        if self.session_id is not None and self.wire.tokenize_only:
            raise InvalidArgument("tokenize_only cannot go with a session_id")
        # Unlike a completion, a reply runs to its end unless it is given a limit.
        self.params = SamplingParams.from_dict({"max_tokens": None} | given)
        if self.session_id is not None and self.params.n > 1:
            raise InvalidArgument("n must be 1 with a session_id, because a conversation stores one reply")
        self.echo = read_echo(inputs, default=False)

    def seconds_left(self) -> float | None:
        """Of the timeout, which includes any wait for the conversation. Raises if there are none."""
        if self.params.timeout is None:
            return None
        left = round(self.inputs.arrived + self.params.timeout - time.monotonic(), 3)
        if left <= 0:
            raise DeadlineExceeded(f"the request ran past its timeout of {self.params.timeout:g} s")
        return left


class Action:
    """A request to read, write, reset or delete a conversation."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.name = one_of("read", "write", "reset", "delete")(
            "session_action", inputs.scalar("session_action")
        )
        if (session_id := _read_session_id(inputs)) is None:
            raise InvalidArgument("session_action needs a session_id")
        self.session_id = session_id
        self.messages = _read_record(_spelled_messages(inputs)) if self.name == "write" else []
        if "messages" in inputs.tensors and self.name != "write":
            raise InvalidArgument("a request may have messages or a session_action, but not both")
        if "image" in inputs.tensors:
            raise InvalidArgument("a request may have an image or a session_action, but not both")
        self.tenant = SamplingParams(tenant=given_params(inputs).get("tenant")).tenant


def _spelled_messages(inputs: Inputs) -> str | None:
    if "messages" not in inputs.tensors:
        return None
    spelled = inputs.tensors["messages"].flat[0]
    if len(spelled) > MAX_TEXT_BYTES + MAX_SPELLED_BYTES or size_without_images(spelled) > MAX_TEXT_BYTES:
        raise _too_long()
    try:
        return str(spelled, "utf-8")
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"messages is not valid UTF-8 at byte {error.start}") from None


def _too_long() -> InvalidArgument:
    return InvalidArgument(
        f"messages may hold at most {MAX_TEXT_BYTES} bytes, and {MAX_SPELLED_BYTES} more of images in base64"
    )


def _with_images(messages: list[Message], images: list[Image]) -> list[Message]:
    """They open the last message of the user's."""
    for message in reversed(messages):
        if message["role"] == "user":
            message["images"] = [image.url for image in images]
            return messages
    raise InvalidArgument("image needs a message with the role user")


def _read_record(spelled: str | None) -> list[Message]:
    with suppress(ValueError):
        if isinstance(messages := parse_json(spelled), list) and all(map(is_message, messages)):
            return messages
    raise InvalidArgument(
        "to write, messages must be a JSON list of objects, each with a role and content as text "
        "or as text and image_url parts"
    )


def _read_session_id(inputs: Inputs) -> str | None:
    session_id = inputs.scalar("session_id")
    if session_id is not None and not 0 < len(session_id) <= MAX_ID_LENGTH:
        raise InvalidArgument(f"session_id must have 1 to {MAX_ID_LENGTH} characters, not {len(session_id)}")
    return session_id


class ChatCall(VllmCall):
    def __init__(self, turn: Turn, chat: Chat, dropped_turns: int = 0) -> None:
        left = turn.seconds_left()
        params = dataclasses.replace(turn.params, timeout=left) if left else turn.params
        super().__init__(turn.inputs, chat, params, turn.wire, echo=turn.echo)
        self._dropped_turns = np.array([dropped_turns], np.uint32)

    def outputs(self, choices: list[Completion]) -> Outputs:
        outputs = super().outputs(choices) | {"dropped_turns": self._dropped_turns}
        if any(choice.tool_calls for choice in choices):
            outputs["tool_calls"] = strings(msgspec.json.encode(choice.tool_calls) for choice in choices)
        if any(choice.reasoning for choice in choices):
            outputs["reasoning"] = strings(choice.reasoning for choice in choices)
        if any(counts := [choice.num_reasoning_tokens for choice in choices]):
            outputs["num_reasoning_tokens"] = np.array(counts, np.uint32)
        return outputs


class SessionCall(ChatCall):
    """Keeps its reply, and leaves the last response to whoever stores the turn."""

    finish: Finish
    """There once `ended` is set."""

    def __init__(self, turn: Turn, chat: Chat, dropped_turns: int) -> None:
        super().__init__(turn, chat, dropped_turns)
        self.ended = threading.Event()
        self.failed = False
        *self._earlier, last = chat.messages
        self._reply: Message = copy.deepcopy(last)
        if not chat.continue_final_message:
            self._earlier, self._reply = chat.messages, {"role": "assistant", "content": ""}

    @property
    def conversation(self) -> list[Message]:
        return [*self._earlier, self._reply]

    def outputs(self, choices: list[Completion]) -> Outputs:
        if isinstance(content := self._reply["content"], str):
            self._reply["content"] += choices[0].text
        elif content[-1]["type"] == "text":
            content[-1]["text"] += choices[0].text
        elif choices[0].text:
            content.append({"type": "text", "text": choices[0].text})
        if choices[0].reasoning:
            self._reply["reasoning_content"] = self._reply.get("reasoning_content", "") + choices[0].reasoning
        for piece in choices[0].tool_calls:
            calls = self._reply.setdefault("tool_calls", [])
            if piece.name is not None:
                calls.append({"type": "function", "function": {"name": piece.name, "arguments": ""}})
            calls[-1]["function"]["arguments"] += piece.arguments
        return super().outputs(choices)

    def end(self, error: EngineError | None, finish: Finish) -> None:
        self.failed, self.finish = error is not None, finish
        self.ended.set()
