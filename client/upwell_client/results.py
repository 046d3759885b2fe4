"""What calls return."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np


@dataclass(slots=True)
class Logprob:
    token_id: int
    logprob: float
    rank: int
    text: str
    token_bytes: bytes
    """Exact even where the token is only part of a character."""


Position = list[Logprob]
"""The token that stands at one position, then the most likely others."""


@dataclass(slots=True)
class ToolCall:
    index: int
    name: str | None
    """In a stream, on a call's first piece only. Later pieces add to its arguments."""
    arguments: str
    """JSON text."""


@dataclass(slots=True)
class Choice:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    """In a stream, set on one chunk only: the choice's last."""
    logprobs: list[Position] | None = None
    cumulative_logprob: float | None = None
    beam_score: float | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str = ""
    num_reasoning_tokens: int = 0
    """Of `token_ids`."""
    stop_reason: str | None = None
    """The stop string that ended it."""

    def _extend(self, later: "Choice") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.num_reasoning_tokens += later.num_reasoning_tokens
        self.stop_reason = later.stop_reason or self.stop_reason
        self.token_ids += later.token_ids
        self.finish_reason = later.finish_reason or self.finish_reason
        for piece in later.tool_calls:
            if piece.name is None and self.tool_calls:
                self.tool_calls[-1].arguments += piece.arguments
            else:
                self.tool_calls.append(replace(piece))
        if later.logprobs is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs
        if later.cumulative_logprob is not None:
            self.cumulative_logprob = later.cumulative_logprob
        if later.beam_score is not None:
            self.beam_score = later.beam_score


@dataclass(slots=True)
class Completion:
    """A whole answer or, in a stream, what is new since the last chunk. It never holds the prompt.

    `text`, `reasoning`, `tool_calls`, `token_ids`, `finish_reason` and `logprobs` are the first choice's.
    """

    choices: list[Choice]
    num_input_tokens: int
    prompt_logprobs: list[Position | None] | None = None
    """In a stream, on the first chunk only. The prompt's first token has none."""
    dropped_turns: int = 0
    num_cached_tokens: int = field(default=0, compare=False)
    """Of the input, found in the prefix cache."""

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason

    @property
    def logprobs(self) -> list[Position] | None:
        return self.choices[0].logprobs

    @property
    def num_output_tokens(self) -> int:
        """Of all choices together."""
        return sum(len(choice.token_ids) for choice in self.choices)

    @property
    def num_reasoning_tokens(self) -> int:
        return sum(choice.num_reasoning_tokens for choice in self.choices)

    @classmethod
    def join(cls, chunks: Iterable["Completion"]) -> Self:
        """The answer that a stream's chunks add up to."""
        whole = cls([], 0)
        for chunk in chunks:
            whole.choices = whole.choices or [Choice(choice.index) for choice in chunk.choices]
            for choice, later in zip(whole.choices, chunk.choices, strict=True):
                choice._extend(later)
            whole.num_input_tokens, whole.num_cached_tokens = chunk.num_input_tokens, chunk.num_cached_tokens
            whole.prompt_logprobs = whole.prompt_logprobs or chunk.prompt_logprobs
            whole.dropped_turns = whole.dropped_turns or chunk.dropped_turns
        return whole


@dataclass(slots=True)
class Classification:
    label: str
    probabilities: dict[str, float]
    """By class name, in the model's order. A name that repeats has its index added, as in `crane (517)`."""
    names: Sequence[str] = field(default=(), compare=False, repr=False)
    """The classes' names as the model has them."""

    @classmethod
    def of(cls, label: str, names: Sequence[str], scores: Sequence[float]) -> Self:
        probabilities: dict[str, float] = {}
        for index, (name, score) in enumerate(zip(names, scores, strict=True)):
            probabilities[f"{name} ({index})" if name in probabilities else name] = score
        return cls(label, probabilities, names)

    def ranked(self) -> list[tuple[str, float]]:
        """Each class's name and probability, likeliest first."""
        pairs = zip(self.names or self.probabilities, self.probabilities.values(), strict=True)
        return sorted(pairs, key=lambda pair: -pair[1])


@dataclass(slots=True)
class Embeddings:
    vectors: np.ndarray
    """float32, one row a text."""
    num_input_tokens: list[int]


@dataclass(slots=True)
class Ranked:
    index: int
    """The document's place among those given."""
    score: float
    """With the checkpoint's own activation, as sentence-transformers' `CrossEncoder` gives it."""
    logit: float
    num_input_tokens: int
    """Of the query and the document together."""
