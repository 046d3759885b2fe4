"""The `chat` model's tensors: those of `llm`, with messages in place of a prompt."""

import dataclasses
import threading
import time
from collections.abc import Callable

import msgspec
import numpy as np

from upwell_engine.chat.messages import Chat, Message
from upwell_engine.errors import DeadlineExceeded, EngineError, InvalidArgument
from upwell_engine.options import one_of
from upwell_engine.request import Completion, SamplingParams
from upwell_server.triton.tensors import Inputs, Outputs, strings
from upwell_server.triton.vllm_contract import VllmCall, given_params, read_echo

MAX_ID_LENGTH = 256
CHAT_OPTIONS = ("tool_choice", "parallel_tool_calls")
"""They travel among the sampling parameters, so that they need nothing of a config.pbtxt."""

Finish = Callable[[EngineError | None], None]


class Turn:
    """A request for a reply."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.session_id = _read_session_id(inputs)
        if (messages := inputs.scalar("messages")) is None:
            raise InvalidArgument("a request must have messages, or a session_action")
        given = given_params(inputs)
        options = {name: value for name in CHAT_OPTIONS if (value := given.pop(name, None)) is not None}
        self.chat = Chat(messages, inputs.scalar("tools"), **options)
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
    """A request to read, reset or delete a conversation."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.name = one_of("read", "reset", "delete")("session_action", inputs.scalar("session_action"))
        if (session_id := _read_session_id(inputs)) is None:
            raise InvalidArgument("session_action needs a session_id")
        self.session_id = session_id
        if "messages" in inputs.tensors:
            raise InvalidArgument("a request may have messages or a session_action, but not both")
        self.tenant = SamplingParams(tenant=given_params(inputs).get("tenant")).tenant


def _read_session_id(inputs: Inputs) -> str | None:
    session_id = inputs.scalar("session_id")
    if session_id is not None and not 0 < len(session_id) <= MAX_ID_LENGTH:
        raise InvalidArgument(f"session_id must have 1 to {MAX_ID_LENGTH} characters, not {len(session_id)}")
    return session_id


class ChatCall(VllmCall):
    def __init__(self, turn: Turn, chat: Chat, dropped_turns: int = 0) -> None:
        left = turn.seconds_left()
        params = dataclasses.replace(turn.params, timeout=left) if left else turn.params
        super().__init__(turn.inputs, chat, params, echo=turn.echo)
        self._declares_calls = any(each["name"] == "tool_calls" for each in turn.inputs.config["output"])
        self._dropped_turns = np.array([dropped_turns], np.uint32)

    def outputs(self, choices: list[Completion]) -> Outputs:
        outputs = super().outputs(choices) | {"dropped_turns": self._dropped_turns}
        if any(choice.tool_calls for choice in choices):
            outputs["tool_calls"] = strings(msgspec.json.encode(choice.tool_calls) for choice in choices)
            # Triton drops an output that the repository's config.pbtxt does not declare.
            if not self._declares_calls:
                outputs["text_output"] = np.concatenate([outputs["text_output"], outputs["tool_calls"]])
        return outputs


class SessionCall(ChatCall):
    """Keeps its reply, and leaves the last response to whoever stores the turn."""

    finish: Finish
    """There once `ended` is set."""

    def __init__(self, turn: Turn, chat: Chat, dropped_turns: int) -> None:
        super().__init__(turn, chat, dropped_turns)
        self.ended = threading.Event()
        self.failed = False
        self.reply: Message = {"role": "assistant", "content": ""}

    def outputs(self, choices: list[Completion]) -> Outputs:
        self.reply["content"] += choices[0].text
        for piece in choices[0].tool_calls:
            calls = self.reply.setdefault("tool_calls", [])
            if piece.name is not None:
                calls.append({"type": "function", "function": {"name": piece.name, "arguments": ""}})
            calls[-1]["function"]["arguments"] += piece.arguments
        return super().outputs(choices)

    def end(self, error: EngineError | None, finish: Finish) -> None:
        self.failed, self.finish = error is not None, finish
        self.ended.set()
