"""From a step's logits to its tokens, without waiting for the device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from upwell_engine.kernels.interface import Draws, Kernels
from upwell_engine.kernels.transfer import HostCopy, to_device
from upwell_engine.sampling.logits_processor import Edits
from upwell_engine.sampling.policy import DRAW, Policy, noise_keys
from upwell_engine.sampling.scores import PendingScores, Score
from upwell_engine.scheduler.sequence import Sequence
from upwell_engine.scheduler.step import Step

_is_plain = attrgetter("plain")


class Candidate(NamedTuple):
    """A token that a beam could take next."""

    shaped_logprob: float
    token: int
    score: Score | None


@dataclass
class Details:
    """What a sequence asked for beyond its token."""

    scores: list[Score] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)


class SampledTokens:
    """One step's draws. They are made on the device, and `wait` brings them to the host."""

    def __init__(self, kernels: Kernels, step: Step, logits: Tensor, positions: NDArray[Any]) -> None:
        """`positions` has, for each row of logits, the position of the token that it follows."""
        self.reads_history = False
        """The next step cannot be planned until this one is committed."""
        self._edits = Edits(logits.shape[1])
        self._scored: list[tuple[Sequence, int, int, int]] = []
        self._beams: list[tuple[Sequence, int]] = []
        self._candidates: list[tuple[Sequence, HostCopy, PendingScores | None]] = []
        self._scores: PendingScores | None = None
        policies: list[Policy] = [sequence.owner.policy for sequence in step.sequences]
        if not all(map(_is_plain, policies)):
            self._note_wishes(step)

        # Logprobs are the model's own, so they are taken before any edit.
        raw = None
        if self._scored:
            _, rows, places, known = zip(*self._scored, strict=True)
            scored_rows = to_device(np.array(rows), logits.device)
            raw = logits[scored_rows].log_softmax(dim=1)
        raw_of_beams = [logits[row].log_softmax(dim=0) for _, row in self._beams]
        for (_, row), logprobs in zip(self._beams, raw_of_beams, strict=True):
            logits[row] = logprobs
        self._edits.apply(logits)

        records = b"".join([policy.draw for policy in policies])
        seeds, draws_with = _unpack_draws(records, step.logit_counts, logits.device)
        keys = to_device(noise_keys(seeds, positions), logits.device)
        self.tokens = kernels.sample(logits, draws_with(keys=keys))
        self._tokens_on_host = HostCopy(self.tokens)
        if raw is not None:
            given = to_device(np.array(known, np.int32), logits.device)
            self._scores = PendingScores(
                raw, torch.where(given < 0, self.tokens[scored_rows], given), list(places)
            )
        for (sequence, row), logprobs in zip(self._beams, raw_of_beams, strict=True):
            self._rank_candidates(sequence, logits[row], logprobs)

    def wait(self) -> tuple[list[int], dict[Sequence, Details]]:
        details: dict[Sequence, Details] = {}
        if self._scores:
            for (sequence, *_), score in zip(self._scored, self._scores.wait(), strict=True):
                details.setdefault(sequence, Details()).scores.append(score)
        for sequence, best, scores in self._candidates:
            values, tokens = best.lists()
            found = map(Candidate, values, tokens, scores.wait() if scores else [None] * len(tokens))
            details.setdefault(sequence, Details()).candidates.extend(found)
        return self._tokens_on_host.lists()[0], details

    def _note_wishes(self, step: Step) -> None:
        last_row = 0
        for sequence, end, count in zip(step.sequences, step.ends, step.logit_counts, strict=True):
            last_row += count
            if not sequence.owner.policy.plain:
                for back in range(count - 1, -1, -1):
                    self._note_row(sequence, last_row - 1 - back, end - back)

    def _note_row(self, sequence: Sequence, row: int, position: int) -> None:
        """`row` predicts the token at `position`."""
        policy: Policy = sequence.owner.policy
        if position < policy.prompt_length:
            self._scored.append((sequence, row, position, sequence.tokens[position]))
            return
        if policy.candidates:
            self._beams.append((sequence, row))
            self.reads_history = True
        elif policy.scores_output:
            self._scored.append((sequence, row, position, -1))
        if policy.logits_processor:
            history = []
            if policy.logits_processor.reads_history:
                history = (sequence.tokens + sequence.drafts)[:position]
                self.reads_history = True
            self._edits.add(row, policy.logits_processor, position, history)

    def _rank_candidates(self, sequence: Sequence, shaped: Tensor, raw: Tensor) -> None:
        policy: Policy = sequence.owner.policy
        best = shaped.topk(min(policy.candidates, len(shaped)))
        scores = None
        if policy.scores_output:
            scores = PendingScores(raw[None], best.indices, [len(sequence.tokens)] * len(best.indices))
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
