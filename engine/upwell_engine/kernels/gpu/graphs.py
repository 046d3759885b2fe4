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
PADDING = {"ids": 0, "positions": 0, "slots": -1, "context_lengths": 0, "logit_rows": 0}
ADAPTERS = ("adapters", "logit_adapters")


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

    def __init__(
        self,
        largest: int,
        pages_per_sequence: int,
        device: torch.device,
        has_window_table: bool = False,
        has_states: bool = False,
    ) -> None:
        padding = PADDING | ({"state_reads": -1, "state_writes": -1} if has_states else {})
        self._names = [*padding, *["window_slots"] * has_window_table]
        values = [padding.get(name, -1) for name in self._names]
        self._counting = torch.arange(2 * largest + 1, dtype=torch.int32, device=device)
        self._offsets = self._counting[: largest + 1].clone()
        self._padding = torch.tensor(values, dtype=torch.int32, device=device)[:, None]
        self._vectors = self._padding.repeat(1, largest)
        self._adapters = torch.full((2, largest), -1, dtype=torch.int32, device=device)
        # Never cleared: no kernel reads past a sequence's context.
        self._page_table = torch.zeros(largest, pages_per_sequence, dtype=torch.int32, device=device)
        self._window_table = self._page_table.clone() if has_window_table else None

    def view(self, size: int, has_adapters: bool = False) -> Batch:
        return Batch(
            **(dict(zip(ADAPTERS, self._adapters[:, :size], strict=True)) if has_adapters else {}),
            **dict(zip(self._names, self._vectors[:, :size], strict=True)),
            query_offsets=self._offsets[: size + 1],
            page_table=self._page_table[:size],
            window_table=None if self._window_table is None else self._window_table[:size],
        )

    def fill(self, batch: Batch, size: int) -> None:
        """Every copy is in stream order, so the step before may still be running."""
        tokens, (sequences, width) = len(batch.ids), batch.page_table.shape
        self._vectors.copy_(self._padding)
        windowed = batch.for_window(1)
        for index, name in enumerate(self._names):
            vector = windowed.slots if name == "window_slots" else getattr(batch, name)
            self._vectors[index, : len(vector)] = vector
        if batch.adapters is not None:
            for own, name in zip(self._adapters.fill_(-1), ADAPTERS, strict=True):
                slots = getattr(batch, name)
                own[: len(slots)] = slots
        self._page_table[:sequences, :width] = batch.page_table
        if self._window_table is not None:
            self._window_table[:sequences, :width] = windowed.page_table
        self._offsets[:sequences] = batch.query_offsets[:-1]
        padding_offsets = self._counting[tokens : tokens + size - sequences + 1]
        torch.clamp(padding_offsets, max=size, out=self._offsets[sequences : size + 1])


class GraphedForward:
    def __init__(self, forward: Forward, limits: BatchLimits, gpu: Gpu) -> None:
        # Graphs hold only addresses. `forward` keeps the weights and the pages alive.
        self._forward, self.sizes = forward, padded_sizes(limits)
        static = self._static = StaticBatch(
            self.sizes[-1], limits.pages_per_sequence, gpu.device, limits.has_window_table, limits.has_states
        )
        # One buffer takes every graph's logits, which would otherwise add up to gigabytes.
        logits = self._logits = forward(static.view(self.sizes[-1]))

        def run(size: int, has_adapters: bool) -> None:
            logits[:size] = forward(static.view(size, has_adapters))

        # The largest goes first, so that the others fit in the memory that it has freed. Steps with
        # adapters have graphs of their own, so that the rest pay nothing for them.
        kinds = [
            (size, each) for size in reversed(self.sizes) for each in sorted({False, limits.has_adapters})
        ]
        self._replays = dict(
            zip(kinds, gpu.capture([functools.partial(run, *each) for each in kinds]), strict=True)
        )

    def __call__(self, batch: Batch) -> Tensor:
        index = bisect_left(self.sizes, len(batch.ids))
        replay = index < len(self.sizes) and self._replays.get(
            (self.sizes[index], batch.adapters is not None)
        )
        if not replay:
            return self._forward(batch)
        self._static.fill(batch, self.sizes[index])
        replay()
        return self._logits[: len(batch.logit_rows)]
