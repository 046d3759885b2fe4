"""A running request: the sequences it owns, and what it tells its caller."""

from upwell_engine.generation.job import Job
from upwell_engine.request import Delta, Logprobs
from upwell_engine.scheduler.scheduler import Scheduler
from upwell_engine.scheduler.sequence import Sequence
from upwell_engine.text.stream import TextStream

# A request's choices or beams are sure of one in this many of the places and pages. The rest are extra.
SHARES = 8


class Generation:
    """Each of its sequences has an owner, with a `policy`, a `generation` and an `advance` method.

    `advance(sequence, gained, details)` takes what a step gave that sequence, and returns the deltas.
    """

    def __init__(self, job: Job, scheduler: Scheduler) -> None:
        self.job, self.scheduler = job, scheduler
        self.sequences: set[Sequence] = set()
        self._claim = job.claim
        fitting = scheduler.pool.total * scheduler.page_size // max(1, job.max_tokens)
        self._share = max(1, min(scheduler.places, fitting) // SHARES)
        self._extras: dict[Sequence, None] = {}
        self._prompt_logprobs: list[Logprobs | None] | None = None
        if job.params.prompt_logprobs is not None:
            self._prompt_logprobs = [None]

    def start(self, owner: object, limit: int) -> None:
        first_logit = None if self._prompt_logprobs is None else 0
        self.scheduler.add(self._new_sequence(list(self.job.prompt), limit, owner, first_logit))

    def fork(
        self, parent: Sequence, common: int, more: list[int], owner: object, limit: int, index: int
    ) -> None:
        """`index` counts the request's choices or beams."""
        extra = index >= self._share
        child = self._new_sequence(parent.tokens[:common] + more, limit, owner, None, extra)
        if extra:
            self._extras[child] = None
        self.scheduler.fork(parent, child, common)

    def _new_sequence(
        self, tokens: list[int], limit: int, owner: object, first_logit: int | None, extra: bool = False
    ) -> Sequence:
        job = self.job
        sequence = Sequence(tokens, limit, job.due, owner, first_logit, self._claim, extra)
        sequence.salts, sequence.adapter = job.salts, job.adapter.slot if job.adapter else -1
        sequence.spans = job.spans
        self.sequences.add(sequence)
        return sequence

    def pass_on_place(self, sequence: Sequence) -> None:
        """Call once it wants no more steps. An extra sequence inherits its share, so none starves."""
        self._extras.pop(sequence, None)
        if self._extras and not sequence.rank.extra:
            heir = next(iter(self._extras))
            del self._extras[heir]
            self.scheduler.promote(heir)

    def drop(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)
        self.scheduler.remove(sequence)

    def abort(self) -> None:
        for sequence in list(self.sequences):
            self.drop(sequence)

    def keep_prompt_logprobs(self, logprobs: tuple[Logprobs, ...]) -> None:
        if self._prompt_logprobs is not None:
            self._prompt_logprobs += logprobs

    def take_prompt_logprobs(self) -> list[Logprobs | None] | None:
        taken, self._prompt_logprobs = self._prompt_logprobs, None
        return taken


def write_token(job: Job, stream: TextStream, delta: Delta, token: int, count: int) -> None:
    """Adds a choice's `count`-th token to `delta`, and the finish reason if that ends it."""
    delta.token_ids.append(token)
    if token in job.stop_ids:
        delta.finish_reason = "stop"
        if job.params.include_stop_str_in_output:
            delta.text += stream.push(token, False)
    else:
        delta.text += stream.push(token, count >= job.params.min_tokens)
        if stream.stopped:
            delta.finish_reason = "stop"
        elif count >= job.max_tokens:
            delta.finish_reason = "length"
        else:
            return
    delta.text += stream.flush()
    delta.stop_reason = stream.stopped
