"""One Triton request in progress, in terms that no wire contract owns."""

import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from upwell_engine.errors import EngineError
from upwell_engine.request import Completion, Delta, Request, Result
from upwell_server.engine_process import protocol
from upwell_server.engine_process.protocol import Timing
from upwell_server.triton.tensors import Inputs, Outputs


class Submission:
    """One request to the engine. Its `result` holds the text, ids, calls and logprobs not yet sent."""

    def __init__(self, request: Request) -> None:
        self.request, self.id, self.params = request, request.id, request.params
        self.result = Result.of(request)
        self.deadline = time.monotonic() + (request.params.timeout or math.inf)
        self.prompt_text = request.prompt if isinstance(request.prompt, str) else ""
        self.lengths: Counter[int] = Counter()
        """The tokens that each choice has had so far."""
        self.changed: set[int] = set()
        self.accepted = False

    def pack(self) -> bytes:
        """For the engine. It lets go of the prompt, whose images would otherwise wait here too."""
        packed = protocol.pack(self.request)
        self.request = replace(self.request, prompt=self.prompt_text, images=())
        self.result.prompt = self.prompt_text
        return packed

    def add(self, delta: Delta) -> None:
        self.result.add(delta)
        self.lengths[delta.index] += len(delta.token_ids)
        self.changed.add(delta.index)

    def take(self, index: int) -> Completion:
        """What a choice has gained since it was last taken."""
        taken = self.result.outputs[index]
        self.result.outputs[index] = Completion(
            "",
            [],
            taken.finish_reason,
            None,
            taken.cumulative_logprob,
            taken.score,
            stop_reason=taken.stop_reason,
        )
        self.changed.discard(index)
        return taken


class Call(ABC):
    """A contract's view of a request: what to generate, and how to word the responses."""

    def __init__(self, inputs: Inputs, requests: list[Request], *, stream: bool) -> None:
        self.requested_outputs = inputs.requested_outputs
        self.submissions = [Submission(request) for request in requests]
        self.stream = stream
        self.arrived = inputs.arrived
        self.first_token_at: float | None = None
        self.responded = False

    @property
    def done(self) -> bool:
        return all(each.result.done for each in self.submissions)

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
        longest = max(length for each in self.submissions for length in each.lengths.values())
        # Beams arrive whole, so the time between their tokens is unknown.
        steady = longest > 1 and self.submissions[0].params.num_beams == 1
        return Timing(
            now - self.arrived, first - self.arrived, (now - first) / (longest - 1) if steady else None
        )
