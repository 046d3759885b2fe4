"""One sampled or greedy continuation of a prompt."""

from upwell_engine.generation.generation import Generation, write_token
from upwell_engine.request import Delta
from upwell_engine.sampling.sampler import Details
from upwell_engine.scheduler.sequence import Sequence


class Continuation:
    __slots__ = ("_count", "_cumulative_logprob", "_index", "_screen", "_stream", "generation", "policy")

    def __init__(self, generation: Generation, index: int) -> None:
        self.generation, self._index = generation, index
        self.policy = generation.job.policy(index)
        self._stream, self._screen = generation.job.text_stream(), generation.job.screen()
        self._count = 0
        self._cumulative_logprob = 0.0

    @classmethod
    def start(cls, generation: Generation) -> None:
        # Even a request for no tokens draws one, which `advance` throws away.
        generation.start(cls(generation, 0), len(generation.job.prompt) + max(1, generation.job.max_tokens))

    def advance(self, sequence: Sequence, gained: list[int], details: Details | None) -> list[Delta]:
        generation = self.generation
        job = generation.job
        if details and details.prompt_logprobs:
            generation.keep_prompt_logprobs(details.prompt_logprobs)
        if not gained:
            return []
        delta = Delta(job.id, self._index, "", [])
        if self._count == 0 == self._index:
            delta.prompt_logprobs = generation.take_prompt_logprobs()
            delta.num_cached_tokens = sequence.cached
            # The prompt is computed once. The other choices redo its last token, to draw their own first.
            for index in range(1, job.params.n):
                choice = Continuation(generation, index)
                generation.fork(sequence, len(job.prompt), [], choice, sequence.limit, index)
        if job.max_tokens == 0:
            gained, delta.finish_reason = [], "length"
        for token in gained:
            self._count += 1
            write_token(job, self._stream, delta, token, self._count)
            if delta.finish_reason:
                break
        if job.outline:
            delta.events, delta.finish_reason = self._stream.take_events(delta.finish_reason)
        if job.grammar and delta.token_ids:
            self._check_grammar(sequence)
        if details and job.params.logprobs is not None:
            delta.logprobs = list(details.logprobs[: len(delta.token_ids)])
            for logprobs in delta.logprobs:
                self._cumulative_logprob += logprobs[0].logprob
            delta.cumulative_logprob = self._cumulative_logprob
        if self._screen:
            self._screen.filter(delta)
            if not (
                delta.token_ids or delta.finish_reason or delta.prompt_logprobs or delta.num_cached_tokens
            ):
                return []
        if delta.finish_reason:
            generation.pass_on_place(sequence)
            generation.drop(sequence)
            delta.last = not generation.sequences
        return [delta]

    def _check_grammar(self, sequence: Sequence) -> None:
        processor, start = self.policy.logits_processor, self.policy.prompt_length
        if processor is not None and processor.grammar:
            processor.grammar.check(sequence.tokens, start, start + self._count)
