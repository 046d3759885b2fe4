"""Beam search, scored and stopped as transformers does it.

A beam is an ordinary sequence whose limit is one token away. It therefore rests after reporting its
candidates, and once all have reported, the survivors are forked from their parents.
"""

import math
from dataclasses import dataclass, replace

from upwell_engine.errors import InvalidArgument
from upwell_engine.generation.generation import Generation, write_token
from upwell_engine.request import Delta
from upwell_engine.sampling.sampler import Candidate, Details
from upwell_engine.scheduler.sequence import Sequence
from upwell_engine.text.stream import TextStream


@dataclass
class Beam:
    search: "BeamSearch"
    so_far: Delta
    stream: TextStream
    total: float = 0.0

    def __post_init__(self) -> None:
        self.generation, self.policy = self.search.generation, self.search.policy

    def advance(self, sequence: Sequence, gained: list[int], details: Details | None) -> list[Delta]:
        if details:
            self.generation.keep_prompt_logprobs(details.prompt_logprobs)
        return self.search.report(sequence, details.candidates) if details and gained else []

    def extended(self, candidate: Candidate) -> "Beam":
        job = self.generation.job
        so_far = replace(self.so_far, token_ids=list(self.so_far.token_ids))
        child = Beam(self.search, so_far, self.stream.copy(), self.total + candidate.shaped_logprob)
        write_token(job, child.stream, so_far, candidate.token, len(so_far.token_ids) + 1)
        if candidate.logprobs:
            so_far.logprobs = [*(so_far.logprobs or []), candidate.logprobs]
        so_far.cumulative_logprob = child.total
        so_far.score = child.total / len(so_far.token_ids) ** job.params.length_penalty
        return child

    @property
    def score(self) -> float:
        return self.so_far.score or 0.0


class BeamSearch:
    def __init__(self, generation: Generation) -> None:
        job = generation.job
        self.generation, self._width = generation, job.params.num_beams
        # Enough that a full width could go on from any one beam, besides every way in which it could end.
        self.policy = job.policy(0, candidates=self._width + max(self._width, len(job.stop_ids)))
        self._reports: dict[Sequence, tuple[Candidate, ...]] = {}
        self._finished: list[Beam] = []
        self._cached_tokens = 0

    @classmethod
    def start(cls, generation: Generation) -> None:
        job = generation.job
        first = Beam(cls(generation), Delta(job.id, 0, "", []), job.text_stream())
        generation.start(first, len(job.prompt) + 1)

    def report(self, sequence: Sequence, candidates: tuple[Candidate, ...]) -> list[Delta]:
        generation = self.generation
        self._reports[sequence] = candidates
        self._cached_tokens += sequence.cached
        generation.pass_on_place(sequence)
        if len(self._reports) < len(generation.sequences):
            return []
        survivors = self._select()
        if not self._is_settled([beam for _, beam in survivors]):
            for index, (parent, beam) in enumerate(survivors):
                length = len(parent.tokens)
                generation.fork(parent, length - 1, beam.so_far.token_ids[-1:], beam, length + 1, index)
        for parent in self._reports:
            generation.drop(parent)
        self._reports = {}
        return [] if generation.sequences else self._results()

    def _select(self) -> list[tuple[Sequence, Beam]]:
        # Sorting the parents first makes ties fall the same way whichever reported first.
        parents = sorted(self._reports, key=lambda parent: parent.rank.serial)
        options = [(p, c) for p in parents for c in self._reports[p] if math.isfinite(c.shaped_logprob)]
        options.sort(key=lambda option: -(option[0].owner.total + option[1].shaped_logprob))
        survivors = []
        job = self.generation.job
        is_last_token = len(parents[0].owner.so_far.token_ids) + 1 == job.max_tokens
        for place, (parent, candidate) in enumerate(options):
            if place >= self._width and is_last_token:
                break
            if place >= self._width and candidate.token in job.stop_ids:
                continue
            beam = parent.owner.extended(candidate)
            if beam.so_far.finish_reason is None:
                survivors.append((parent, beam))
            elif place < self._width:
                self._finished.append(beam)
            if len(survivors) == self._width:
                break
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[: self._width]
        return survivors

    def _is_settled(self, survivors: list[Beam]) -> bool:
        job = self.generation.job
        if not survivors or len(self._finished) < self._width:
            return not survivors
        if job.params.early_stopping is True:
            return True
        best_possible = survivors[0].score
        if job.params.early_stopping == "never" and job.params.length_penalty > 0:
            best_possible = survivors[0].total / job.max_tokens**job.params.length_penalty
        return best_possible <= self._finished[-1].score

    def _results(self) -> list[Delta]:
        wanted, logits_processor = self.generation.job.params.n, self.policy.logits_processor
        if logits_processor and logits_processor.grammar:
            for beam in self._finished[:wanted]:
                logits_processor.grammar.check(beam.so_far.token_ids, 0, len(beam.so_far.token_ids))
        if len(self._finished) < wanted:
            raise InvalidArgument(
                f"n is {wanted}, but the constraints leave only {len(self._finished)} beams"
            )
        deltas = [replace(beam.so_far, index=index) for index, beam in enumerate(self._finished[:wanted])]
        deltas[0].prompt_logprobs = self.generation.take_prompt_logprobs()
        deltas[0].num_cached_tokens, deltas[-1].last = self._cached_tokens, True
        for delta, beam in zip(deltas, self._finished, strict=False):
            delta.events, delta.finish_reason = beam.stream.take_events(delta.finish_reason)
            if screen := self.generation.job.screen():
                screen.filter(delta)
        return deltas
