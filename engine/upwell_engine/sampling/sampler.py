"""From a step's logits to its tokens, without waiting for the device."""

import functools
from collections import defaultdict
from collections.abc import Callable
from itertools import chain, count, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from upwell_engine.kernels.interface import Draws, Kernels
from upwell_engine.kernels.transfer import HostCopy, integers, to_device
from upwell_engine.request import Logprobs
from upwell_engine.sampling.logits_processor import BatchProcessor, Row
from upwell_engine.sampling.policy import DRAW, Policy, noise_keys
from upwell_engine.sampling.scores import PendingScores, Spell, logprobs_of
from upwell_engine.scheduler.sequence import Sequence
from upwell_engine.scheduler.step import Step

_is_plain = attrgetter("plain")


class Candidate(NamedTuple):
    """A token that a beam could take next."""

    shaped_logprob: float
    token: int
    logprobs: Logprobs | None


class Details:
    """What a sequence asked for beyond its token."""

    prompt_logprobs: tuple[Logprobs, ...] = ()
    logprobs: tuple[Logprobs, ...] = ()
    candidates: tuple[Candidate, ...] = ()


class SampledTokens:
    """One step's draws. They are made on the device, and `wait` brings them to the host."""

    def __init__(
        self, kernels: Kernels, processor: BatchProcessor, step: Step, logits: Tensor, positions: NDArray[Any]
    ) -> None:
        """`positions` has, for each row of logits, the position of the token that it follows."""
        self._edited: list[Row] = []
        self._scored: list[tuple[Sequence, int, int, int]] = []
        """A sequence, its row, the prompt's token there or -1, and how many rivals to list."""
        self._beams: list[tuple[Sequence, int]] = []
        self._candidates: list[tuple[Sequence, HostCopy, PendingScores | None]] = []
        self._scores: PendingScores | None = None
        policies: list[Policy] = [sequence.owner.policy for sequence in step.sequences]
        if not all(map(_is_plain, policies)):
            self._note_wishes(step, positions)

        # Logprobs are the model's own, so they are taken before any edit.
        raw = None
        if self._scored:
            _, rows, known, rivals = zip(*self._scored, strict=True)
            scored_rows, given = to_device(integers(rows + known), logits.device).chunk(2)
            raw = logprobs_of(logits, scored_rows)
        raw_of_beams = [logits[row].log_softmax(dim=0) for _, row in self._beams]
        for (_, row), logprobs in zip(self._beams, raw_of_beams, strict=True):
            logits[row] = logprobs
        processor.apply(logits, self._edited)

        records = b"".join([policy.draw for policy in policies])
        seeds, draws_with = _unpack_draws(records, step.logit_counts, logits.device)
        keys = to_device(noise_keys(seeds, positions), logits.device)
        self.tokens = kernels.sample(logits, draws_with(keys=keys))
        self._tokens_on_host = HostCopy(self.tokens)
        if raw is not None:
            self._scores = PendingScores(
                raw, torch.where(given < 0, self.tokens.index_select(0, scored_rows), given), rivals
            )
        for (sequence, row), logprobs in zip(self._beams, raw_of_beams, strict=True):
            self._rank_candidates(sequence, logits[row], logprobs)

    def wait(self) -> list[int]:
        return list(self._tokens_on_host.arrays()[0].tolist())

    def details(self, spell: Spell) -> dict[Sequence, Details]:
        details: dict[Sequence, Details] = defaultdict(Details)
        if self._scores:
            for (sequence, _, known, _), logprobs in zip(self._scored, self._scores.wait(spell), strict=True):
                if known < 0:
                    details[sequence].logprobs += (logprobs,)
                else:
                    details[sequence].prompt_logprobs += (logprobs,)
        for sequence, best, scores in self._candidates:
            values, tokens = (each.tolist() for each in best.arrays())
            found = map(Candidate, values, tokens, scores.wait(spell) if scores else repeat(None))
            details[sequence].candidates = tuple(found)
        return details

    def _note_wishes(self, step: Step, positions: NDArray[Any]) -> None:
        owners = chain.from_iterable(map(repeat, step.sequences, step.logit_counts))
        for row, sequence, position in zip(count(), owners, (positions + 1).tolist(), strict=False):
            policy: Policy = sequence.owner.policy
            if policy.plain or not sequence.live:
                continue
            if position < policy.prompt_length:
                self._scored.append((sequence, row, sequence.tokens[position], policy.prompt_logprobs or 0))
                continue
            if policy.candidates:
                self._beams.append((sequence, row))
            elif policy.logprobs is not None:
                self._scored.append((sequence, row, -1, policy.logprobs))
            if policy.logits_processor is not None:
                self._edited.append((row, sequence, position, policy.logits_processor))

    def _rank_candidates(self, sequence: Sequence, shaped: Tensor, raw: Tensor) -> None:
        policy: Policy = sequence.owner.policy
        best = shaped.topk(min(policy.candidates, len(shaped)))
        scores = None
        if policy.logprobs is not None:
            scores = PendingScores(raw[None], best.indices, [policy.logprobs] * len(best.indices))
        self._candidates.append((sequence, HostCopy(best.values, best.indices), scores))


# From one step to the next the batch is mostly the same, and only the noise keys change.
@functools.lru_cache(maxsize=4)
def _unpack_draws(
    records: bytes, counts: tuple[int, ...], device: torch.device
) -> tuple[NDArray[np.int64], Callable[..., Draws]]:
    rows = np.frombuffer(records, DRAW).repeat(counts)
    settings = {
        name: to_device(rows[name].copy(), device) for name in ("temperature", "top_k", "top_p", "min_p")
    }
    any_filter = bool(rows["top_k"].any() or rows["min_p"].any() or (rows["top_p"] < 1).any())
    draws = functools.partial(
        Draws, **settings, all_greedy=not rows["temperature"].any(), any_filter=any_filter
    )
    return rows["seed"].astype(np.int64), draws
