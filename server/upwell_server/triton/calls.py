"""One Triton request in progress, in terms that no wire contract owns."""

import math
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from upwell_engine.errors import EngineError
from upwell_engine.messages import Delta, Logprobs
from upwell_engine.sampling_params import SamplingParams
from upwell_server.engine_process.protocol import Timing
from upwell_server.triton.tensors import Inputs, Outputs


@dataclass(slots=True)
class Choice:
    """One sequence. Its text, ids and logprobs are those that have not been sent yet."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: str | None = None
    cumulative_logprob: float | None = None
    score: float | None = None
    length: int = 0
    changed: bool = False

    def mark_sent(self) -> None:
        self.text, self.token_ids, self.logprobs, self.changed = "", [], [], False


class Generation:
    """One request to the engine."""

    def __init__(self, prompt: str | list[int], params: SamplingParams, *, echo: bool = False) -> None:
        self.id = uuid.uuid4().hex
        self.prompt = prompt
        self.params = params
        self.echo = echo
        self.deadline = time.monotonic() + (params.timeout or math.inf)
        self.prompt_text = prompt if isinstance(prompt, str) else ""
        self.prompt_tokens: int | None = None
        self.prompt_logprobs: list[Logprobs | None] | None = None
        self.choices = [Choice() for _ in range(params.n)]
        self.started = False
        self.done = False

    def add(self, delta: Delta) -> None:
        choice = self.choices[delta.index]
        choice.text += delta.text
        choice.token_ids += delta.token_ids
        choice.length += len(delta.token_ids)
        choice.finish_reason = delta.finish_reason
        choice.score = delta.score
        choice.changed = True
        if delta.logprobs:
            choice.logprobs += delta.logprobs
        if delta.cumulative_logprob is not None:
            choice.cumulative_logprob = delta.cumulative_logprob
        if delta.prompt_logprobs is not None:
            self.prompt_logprobs = delta.prompt_logprobs
        self.started = True
        self.done = delta.last


class Call(ABC):
    """A contract's view of a request: what to generate, and how to word the responses."""

    def __init__(self, inputs: Inputs, generations: list[Generation], *, stream: bool) -> None:
        self.requested_outputs = inputs.requested_outputs
        self.generations = generations
        self.stream = stream
        self.arrived = inputs.arrived
        self.first_token_at: float | None = None
        self.responded = False

    @property
    def done(self) -> bool:
        return all(generation.done for generation in self.generations)

    @abstractmethod
    def render(self) -> list[Outputs]:
        """The responses for what has not been sent yet; at least one if the call is done."""

    def render_error(self, error: EngineError) -> Outputs | None:
        """A last response to send in place of the error, if the contract needs one."""
        return None

    def end(self, error: EngineError | None, finish: Callable[[EngineError | None], None]) -> None:
        """Must neither block nor raise. `finish` sends the last response, or the error that it is given.

        An override can first do slow work on another thread, and call `finish` once from there.
        """
        finish(None)

    def timing(self) -> Timing:
        now = time.monotonic()
        first = self.first_token_at or now
        longest = max(choice.length for generation in self.generations for choice in generation.choices)
        # Beams arrive whole, so the time between their tokens is unknown.
        steady = longest > 1 and self.generations[0].params.num_beams == 1
        return Timing(
            now - self.arrived, first - self.arrived, (now - first) / (longest - 1) if steady else None
        )
