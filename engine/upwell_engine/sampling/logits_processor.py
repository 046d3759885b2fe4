"""Penalties, biases, bans and grammars: all that edits logits before the draw.

Each edit is a function of the tokens so far, with no state of its own to keep in step. So drafts, beams and
preemption need nothing from this file.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from upwell_engine.kernels.transfer import to_device
from upwell_engine.request import SamplingParams

if TYPE_CHECKING:
    from upwell_engine.sampling.grammar import Grammar

_Sparse = list[tuple[NDArray[Any], NDArray[Any]]]


@dataclass(frozen=True)
class LogitsProcessor:
    params: SamplingParams
    prompt_length: int
    stop_ids: frozenset[int]
    bad_phrases: list[list[int]]
    grammar: "Grammar | None"

    def __bool__(self) -> bool:
        return bool(self.reads_history or self.params.logit_bias or self.params.min_tokens)

    @property
    def reads_history(self) -> bool:
        """If so, the previous token must be on the host before the next can be drawn."""
        params = self.params
        penalised = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        return bool(penalised or self.bad_phrases or self.grammar)


class Edits:
    """Gathers a step's edits on the host, then applies each kind to all rows at once."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        # Within a list no index repeats, so the result does not depend on the order of the writes.
        self._repetitions: _Sparse = []
        self._penalties: _Sparse = []
        self._biases: _Sparse = []
        self._masks: list[tuple[int, NDArray[np.bool_]]] = []

    def add(self, row: int, logits_processor: LogitsProcessor, length: int, history: list[int]) -> None:
        """The row follows `length` tokens. They are `history`, if the logits_processor reads it."""
        params, offset = logits_processor.params, row * self._vocab_size
        output = history[logits_processor.prompt_length :]
        if params.repetition_penalty != 1:
            seen = np.unique(history)
            self._repetitions.append((seen + offset, np.full(len(seen), params.repetition_penalty)))
        if output and (params.presence_penalty or params.frequency_penalty):
            seen, counts = np.unique(output, return_counts=True)
            self._penalties.append(
                (seen + offset, -params.presence_penalty - params.frequency_penalty * counts)
            )
        biases = dict(params.logit_bias or {})
        if length - logits_processor.prompt_length < params.min_tokens:
            biases.update(dict.fromkeys(logits_processor.stop_ids, -math.inf))
        for *start, last in logits_processor.bad_phrases:
            if not start or output[-len(start) :] == start:
                biases[last] = -math.inf
        if biases:
            self._biases.append((np.array(list(biases)) + offset, np.array(list(biases.values()))))
        if (
            logits_processor.grammar
            and (forbidden := logits_processor.grammar.forbidden_after(output)) is not None
        ):
            self._masks.append((row, forbidden))

    def apply(self, logits: Tensor) -> None:
        flat = logits.view(-1)
        if self._repetitions:
            places, penalty = _joined(self._repetitions, logits.device)
            values = flat[places]
            flat[places] = torch.where(values > 0, values / penalty, values * penalty)
        for additions in filter(None, (self._penalties, self._biases)):
            places, values = _joined(additions, logits.device)
            flat[places] += values
        for row, forbidden in self._masks:
            logits[row].masked_fill_(to_device(forbidden, logits.device), -math.inf)


def _joined(edits: _Sparse, device: torch.device) -> tuple[Tensor, Tensor]:
    places, values = (np.concatenate(column) for column in zip(*edits, strict=True))
    return to_device(places.astype(np.int64), device), to_device(values.astype(np.float32), device)
