"""The `chat` model's tensors: those of `llm`, with messages in place of a prompt."""

import dataclasses
import threading
import time
from collections.abc import Callable

import numpy as np

from upwell_engine.errors import DeadlineExceeded, EngineError, InvalidArgument
from upwell_engine.options import one_of
from upwell_engine.sampling_params import SamplingParams
from upwell_server.chat.messages import Message, read_messages, read_tools
from upwell_server.chat.sessions import checked_id
from upwell_server.triton.tensors import Inputs, Outputs
from upwell_server.triton.vllm_contract import VllmCall, given_params

Finish = Callable[[EngineError | None], None]


class Turn:
    """A request for a reply."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.session_id = _read_session_id(inputs)
        if (messages := inputs.scalar("messages")) is None:
            raise InvalidArgument("a request must have messages, or a session_action")
        self.messages = read_messages(messages)
        self.tools = read_tools(inputs.scalar("tools"))
        # Unlike a completion, a reply runs to its end unless it is given a limit.
        self.params = SamplingParams.from_dict({"max_tokens": None} | given_params(inputs))
        if self.session_id is not None and self.params.n > 1:
            raise InvalidArgument("n must be 1 with a session_id, because a conversation stores one reply")
        self.echo = inputs.scalar("exclude_input_in_output") is False
        if self.echo and inputs.scalar("stream"):
            raise InvalidArgument("exclude_input_in_output must be true when stream is true")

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


def _read_session_id(inputs: Inputs) -> str | None:
    session_id = inputs.scalar("session_id")
    return None if session_id is None else checked_id(session_id)


class ChatCall(VllmCall):
    def __init__(self, turn: Turn, prompt: list[int], dropped_turns: int = 0) -> None:
        params = dataclasses.replace(turn.params, timeout=turn.seconds_left())
        super().__init__(turn.inputs, prompt, params, echo=turn.echo)
        self._dropped_turns = dropped_turns

    def render(self) -> list[Outputs]:
        dropped = np.array([self._dropped_turns], np.uint32)
        return [outputs | {"dropped_turns": dropped} for outputs in super().render()]


class SessionCall(ChatCall):
    """Keeps its reply, and leaves the last response to whoever stores the turn."""

    finish: Finish
    """There once `ended` is set."""

    def __init__(self, turn: Turn, prompt: list[int], dropped_turns: int) -> None:
        super().__init__(turn, prompt, dropped_turns)
        self.ended = threading.Event()
        self.failed = False
        self._pieces: list[str] = []

    @property
    def reply(self) -> Message:
        return {"role": "assistant", "content": "".join(self._pieces)}

    def render(self) -> list[Outputs]:
        self._pieces.append(self.generations[0].choices[0].text)
        return super().render()

    def end(self, error: EngineError | None, finish: Finish) -> None:
        self.failed, self.finish = error is not None, finish
        self.ended.set()
