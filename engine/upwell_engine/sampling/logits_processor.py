"""Penalties, biases, bans, grammars and typical sampling: all that edits logits before the draw.

Each edit is a function of the tokens so far. What is kept between steps only saves reading them again, so
drafts, beams and preemption need nothing from this file.
"""

import math
from array import array
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from upwell_engine.kernels.interface import Kernels, Penalties
from upwell_engine.kernels.transfer import integers, staging, to_device
from upwell_engine.request import SamplingParams
from upwell_engine.scheduler.sequence import Sequence

if TYPE_CHECKING:
    from upwell_engine.sampling.grammar import Grammar

# Below this, dividing by the temperature could overflow, and the draw is greedy in all but name.
LOWEST_TEMPERATURE = 1e-5


def is_typical(params: SamplingParams) -> bool:
    samples = params.temperature is None or params.temperature >= LOWEST_TEMPERATURE
    return params.typical_p < 1 and samples and params.num_beams == 1


@dataclass(slots=True)
class LogitsProcessor:
    params: SamplingParams
    prompt_length: int
    stop_ids: frozenset[int]
    bad_phrases: list[list[int]]
    grammar: "Grammar | None"
    strengths: bytes = field(init=False)
    """One row of `Penalties.strengths`, or empty if there is no penalty."""
    is_biased: bool = field(init=False)
    is_typical: bool = field(init=False)

    def __post_init__(self) -> None:
        params = self.params
        strengths = params.repetition_penalty or 1, params.presence_penalty, params.frequency_penalty
        self.strengths = b"" if strengths == (1, 0, 0) else array("f", strengths).tobytes()
        self.is_biased = bool(params.logit_bias or params.min_tokens or self.bad_phrases)
        self.is_typical = is_typical(params)

    def __bool__(self) -> bool:
        return bool(self.strengths or self.is_biased or self.grammar or self.is_typical)

    def biases(self, sequence: Sequence, position: int) -> dict[int, float]:
        biases, written = dict(self.params.logit_bias or {}), position - self.prompt_length
        if written < self.params.min_tokens:
            biases.update(dict.fromkeys(self.stop_ids, -math.inf))
        for *start, last in self.bad_phrases:
            if len(start) <= written and sequence.span(position - len(start), position) == start:
                biases[last] = -math.inf
        return biases


Row = tuple[int, Sequence, int, LogitsProcessor]
"""A row of logits, its sequence, the position that it predicts, and that sequence's processor."""
_NO_SLOT = -1, 0


class BatchProcessor:
    """Applies each kind of edit to all of a step's rows at once."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._counts = torch.empty(0)
        self._counted: dict[int, tuple[int, int]] = {}
        """By serial number: a sequence's slot in the counts, and how many of its tokens that holds."""

    def apply(self, logits: Tensor, rows: list[Row]) -> None:
        if penalised := [row for row in rows if row[3].strengths]:
            self._penalize(logits, penalised)
        if biased := [row for row in rows if row[3].is_biased]:
            _add_biases(logits, biased)
        grammars = [(each, at, its.prompt_length, its.grammar) for _, each, at, its in rows if its.grammar]
        if grammars:
            # Reached through a grammar, because the rest of the engine runs without llguidance.
            first = grammars[0][3]
            allowed = staging((len(grammars), first.mask_bytes), logits.device)
            first.write_masks(grammars, allowed.numpy())
            masked = to_device(integers([row[0] for row in rows if row[3].grammar]), logits.device)
            self._kernels.mask(logits, masked, allowed.to(logits.device, non_blocking=True))
        for index, _, _, processor in rows:
            if processor.is_typical:
                keep_typical(logits[index], processor.params)

    def _penalize(self, logits: Tensor, rows: list[Row]) -> None:
        """A sequence keeps its slot from step to step, so only its newest tokens go to the device."""
        device, vocab_size = logits.device, logits.shape[1]
        if len(rows) > len(self._counts):
            del self._counts  # So that the two are never in memory together.
            shape = 1 << (len(rows) - 1).bit_length(), vocab_size
            self._counts, self._counted = logits.new_empty(shape, dtype=torch.int32), {}
        # A sequence's first row takes its slot. Its drafts' rows are counted afresh, in slots of their own.
        indices, sequences, positions, processors = zip(*rows, strict=True)
        serials = [sequence.rank.serial for sequence in sequences]
        held = list(map(self._counted.pop, serials, repeat(_NO_SLOT)))
        if _NO_SLOT in held:
            free = iter(sorted(set(range(len(self._counts))).difference(slot for slot, _ in held)))
            for index in [index for index, each in enumerate(held) if each is _NO_SLOT]:
                held[index] = self._start_counting(next(free), sequences[index], processors[index])
        slots, counted = zip(*held, strict=True)
        # Backwards, so that the first row is the one that stays.
        self._counted = dict(zip(serials[::-1], zip(slots[::-1], positions[::-1], strict=True), strict=True))
        added = list(map(Sequence.span, sequences, counted, positions))
        places = np.multiply(integers(slots), vocab_size, dtype=np.int64).repeat(integers([*map(len, added)]))
        places += integers([*chain.from_iterable(added)])
        self._counts.view(-1).index_add_(0, to_device(places, device), self._counts.new_full(places.shape, 2))
        strengths = np.frombuffer(b"".join([each.strengths for each in processors]), np.float32).reshape(
            -1, 3
        )
        on_device = to_device(integers(indices + slots), device).chunk(2)
        self._kernels.penalize(
            logits, Penalties(on_device[0], on_device[1], to_device(strengths, device), self._counts)
        )

    def _start_counting(self, slot: int, sequence: Sequence, processor: LogitsProcessor) -> tuple[int, int]:
        counts = self._counts[slot].zero_()
        if processor.params.repetition_penalty not in (None, 1):
            prompt = integers(sequence.tokens[: processor.prompt_length]).astype(np.int64)
            counts.index_fill_(0, to_device(prompt, counts.device), 1)
        return slot, processor.prompt_length


def keep_typical(logits: Tensor, params: SamplingParams) -> None:
    """Bans, in one row, what top-k, top-p, min-p and then typical-p drop, as transformers orders them."""
    scores = (logits - logits.max()) / (params.temperature or 1)
    if params.top_k and 0 < params.top_k < len(scores):
        scores.masked_fill_(scores < scores.topk(params.top_k).values[-1], -math.inf)
    if params.top_p and params.top_p < 1:
        _keep_nearest(scores, -scores, params.top_p)
    if params.min_p:
        scores.masked_fill_(scores < math.log(params.min_p), -math.inf)
    logprobs = scores.log_softmax(dim=0)
    entropy = -(logprobs * logprobs.exp()).nansum()
    _keep_nearest(scores, (logprobs + entropy).abs(), params.typical_p)
    logits.masked_fill_(scores == -math.inf, -math.inf)


def _keep_nearest(scores: Tensor, distances: Tensor, mass: float) -> None:
    """Keeps the fewest tokens, by distance, whose probabilities add up to `mass`. Ties at the cut stay."""
    ranked, order = distances.sort()
    last = (scores.softmax(dim=0)[order].cumsum(dim=0) < mass).sum(dim=0, keepdim=True)
    scores.masked_fill_(distances > ranked[last.clamp(max=len(ranked) - 1)], -math.inf)


def _add_biases(logits: Tensor, rows: list[Row]) -> None:
    tokens: list[int] = []
    values: list[float] = []
    lengths = []
    for _, sequence, position, processor in rows:
        biases = processor.biases(sequence, position)
        tokens += biases
        values += biases.values()
        lengths.append(len(biases))
    places = np.array([row[0] * logits.shape[1] for row in rows]).repeat(lengths) + integers(tokens)
    # No place repeats, so the result does not depend on the order of the writes.
    added = to_device(np.array(values, np.float32), logits.device)
    logits.view(-1).index_add_(0, to_device(places, logits.device), added)
