"""CUDA graphs for small steps: each is padded to a captured size, in buffers that never move."""

import functools
from bisect import bisect_left

import torch
from torch import Tensor

from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.kernels.interface import Batch, BatchLimits, Forward

# A larger step keeps the GPU busy for longer than Python takes to launch it.
MOST_TOKENS = 512
# Room for drafts, and for a short prompt among the decodes.
TOKENS_PER_SEQUENCE = 8


def padded_sizes(limits: BatchLimits) -> list[int]:
    largest = min(MOST_TOKENS, limits.tokens, TOKENS_PER_SEQUENCE * limits.sequences)
    ladder = [1, 2, 4, 8, *range(16, 256, 16), *range(256, MOST_TOKENS, 32)]
    return [size for size in ladder if size < largest] + [largest]


class StaticBatch:
    """A batch of size N has N tokens, N sequences and N rows of logits.

    Each token of padding writes to no slot, and is a sequence with no context. Empty sequences fill the rest:

    ids            a0 a1 | b7 | 0 |
    query_offsets  0       2    3   4   4
    context_lengths    2    8     0   0
    """

    def __init__(self, largest: int, pages_per_sequence: int, device: torch.device) -> None:
        self._counting = torch.arange(2 * largest + 1, dtype=torch.int32, device=device)
        self._offsets = self._counting[: largest + 1].clone()
        self._padding = torch.tensor([0, 0, -1, 0, 0], dtype=torch.int32, device=device)[:, None]
        self._vectors = self._padding.repeat(1, largest)
        # Never cleared: no kernel reads past a sequence's context.
        self._page_table = torch.zeros(largest, pages_per_sequence, dtype=torch.int32, device=device)

    def view(self, size: int) -> Batch:
        ids, positions, slots, context_lengths, logit_rows = self._vectors[:, :size]
        offsets, page_table = self._offsets[: size + 1], self._page_table[:size]
        return Batch(ids, positions, slots, offsets, context_lengths, page_table, logit_rows)

    def fill(self, batch: Batch, size: int) -> None:
        """Every copy is in stream order, so the step before may still be running."""
        tokens, (sequences, width) = len(batch.ids), batch.page_table.shape
        self._vectors.copy_(self._padding)
        vectors = (batch.ids, batch.positions, batch.slots, batch.context_lengths, batch.logit_rows)
        for index, vector in enumerate(vectors):
            self._vectors[index, : len(vector)] = vector
        self._page_table[:sequences, :width] = batch.page_table
        self._offsets[:sequences] = batch.query_offsets[:-1]
        padding_offsets = self._counting[tokens : tokens + size - sequences + 1]
        torch.clamp(padding_offsets, max=size, out=self._offsets[sequences : size + 1])


class GraphedForward:
    def __init__(self, forward: Forward, limits: BatchLimits, gpu: Gpu) -> None:
        # Graphs hold only addresses. `forward` keeps the weights and the pages alive.
        self._forward, self.sizes = forward, padded_sizes(limits)
        static = self._static = StaticBatch(self.sizes[-1], limits.pages_per_sequence, gpu.device)
        # One buffer takes every graph's logits, which would otherwise add up to gigabytes.
        logits = self._logits = forward(static.view(self.sizes[-1]))

        def run(size: int) -> None:
            logits[:size] = forward(static.view(size))

        # The largest goes first, so that the others fit in the memory that it has freed.
        self._replays = gpu.capture([functools.partial(run, size) for size in reversed(self.sizes)])[::-1]

    def __call__(self, batch: Batch) -> Tensor:
        index = bisect_left(self.sizes, len(batch.ids))
        if index == len(self.sizes):
            return self._forward(batch)
        self._static.fill(batch, self.sizes[index])
        self._replays[index]()
        return self._logits[: len(batch.logit_rows)]
