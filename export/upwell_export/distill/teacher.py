"""A causal LM as a teacher. It is read one layer at a time, so its size hardly adds to the memory needed."""

import torch
from torch import Tensor

from upwell_engine.models.decoder import HEAD
from upwell_export.compression.layers import LayeredModel
from upwell_export.compression.walk import Stream, matmul_dtype
from upwell_export.distill.recipe import Recipe

# One pass over the teacher's layers serves the steps that hold about this many tokens.
TOKENS_PER_PASS = 8192


def centred(head: Tensor) -> Tensor:
    """Softmax ignores what all logits share. GPT-2's share about -100, which bfloat16 rounds to halves."""
    head = head.float()
    return (head - head.mean(0)).to(matmul_dtype())


class Teacher:
    def __init__(self, model: LayeredModel, tokens: Tensor, recipe: Recipe) -> None:
        self._model, self._tokens, self._recipe = model, tokens, recipe
        tables = model.outside_layers()
        self.head = centred(tables.get(HEAD, next(iter(tables.values()))))
        self._ready: dict[int, Tensor] = {}

    def states(self, step: int) -> Tensor:
        """What the head turns into logits, for each of the step's tokens: [tokens, hidden size]."""
        if step not in self._ready:
            span = max(1, TOKENS_PER_PASS // (self._recipe.batch_size * self._tokens.shape[1]))
            # Passes start at fixed steps, so that a resumed run rounds as an unbroken one does.
            first = step - step % span
            steps = range(first, min(first + span, self._recipe.steps))
            rows = [row for each in steps for row in self._recipe.rows(each, len(self._tokens))]
            self._ready = dict(zip(steps, self._read(self._tokens[rows]).chunk(len(steps)), strict=True))
        return self._ready[step]

    @torch.no_grad()
    def _read(self, tokens: Tensor) -> Tensor:
        stream = Stream(self._model, tokens)
        for index in range(self._model.architecture.layers):
            stream.advance(self._model.layer(index))
        return stream.final_norm(stream.hidden).to(self.head.dtype)
