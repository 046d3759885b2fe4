"""The messages between the Triton models and the engine process."""

import pickle
from typing import Any

import msgspec

from upwell_engine.request import Delta, Request
from upwell_engine.runtime.status import EngineInfo, Stats


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Cancel(Message):
    """Any model may send it. The model that submitted the request hears `Failed`."""

    id: str


class Hold(Message):
    """The engine is this model's. When the last such model leaves, the others are dismissed."""


class Dismissed(Message):
    """Send no more requests. The engine closes the connection once those that are open have ended."""


class Question(Message):
    """Answered by `Answer` or `Failed`."""

    id: str = ""
    request: bytes = b""


class Submit(Question):
    """Answered instead by `Accepted` and `Deltas`, in either order, or ended by `Failed`."""


class Describe(Question):
    """For the EngineInfo and `max_answer_tokens`, as JSON."""


class GetTokenizer(Question):
    """For the tokenizer, as JSON."""


class EncodeChat(Question):
    """For the token ids of a request's `Chat`, or None if it is far too long."""


class Decode(Question):
    """For the text of each sequence."""

    sequences: list[list[int]] = []
    skip_special_tokens: bool = True


def pack(request: Request) -> bytes:
    """Pickled, so that it arrives whole and is not checked twice. Only this user can reach the socket."""
    return pickle.dumps(request)


def unpack(message: Question) -> Request:
    return pickle.loads(message.request)


class Timing(msgspec.Struct, array_like=True):
    latency: float
    first_token: float
    per_token: float | None


class Finished(Message):
    """How a Triton request ended, for the metrics."""

    outcome: str
    timing: Timing | None = None


class Ready(Message):
    info: EngineInfo
    pid: int
    load_seconds: float
    is_held: bool


class Pulse(Message):
    """The engine has finished a step since the previous one, or is idle."""


class Accepted(Message):
    id: str
    prompt_tokens: int
    prompt_text: str | None = None


class Deltas(Message):
    deltas: list[Delta]


class Failed(Message):
    id: str
    code: str
    message: str


class Answer(Message):
    id: str
    value: Any


class Report(Message):
    """Goes to one model only, which publishes the metrics for all."""

    stats: Stats
    outcomes: dict[str, int]
    """Requests by outcome since the engine started."""
    timings: list[Timing]
    """Of the requests that succeeded since the previous report."""
    fallbacks: list[str]
    model_name: str


ToEngine = Submit | Cancel | Describe | GetTokenizer | EncodeChat | Decode | Finished | Hold
FromEngine = Ready | Dismissed | Pulse | Accepted | Deltas | Failed | Answer | Report
