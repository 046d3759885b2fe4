"""Small random inputs for kernels, the same on every run and on every rank."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from upwell_engine.kernels.interface import Attention, Batch, DeltaRule, DeltaShape, Draws, Norm


class Samples:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(dtype or self._dtype).to(self._device)

    def integers(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)

    def norm(self, width: int, has_bias: bool = False) -> Norm:
        weight, bias = (self.normal(width, dtype=torch.float32) / 4 for _ in range(2))
        return Norm(1 + weight, bias if has_bias else None, 1e-5)

    def batch(self, spans: Sequence[tuple[int, int]], page_size: int = 16) -> Batch:
        """Sequence i computes the positions in range(*spans[i]). Its pages are scattered, and 0 is none's."""
        needs = [-(-end // page_size) for _, end in spans]
        free = iter((1 + torch.randperm(sum(needs), generator=self._generator)).tolist())
        table = [[*itertools.islice(free, need), *[0] * (max(needs) - need)] for need in needs]
        places = [(pages, at) for pages, span in zip(table, spans, strict=True) for at in range(*span)]
        offsets = [0, *itertools.accumulate(end - start for start, end in spans)]
        return Batch(
            ids=self.integers([at % 7 for _, at in places]),
            positions=self.integers([at for _, at in places]),
            slots=self.integers(
                [pages[at // page_size] * page_size + at % page_size for pages, at in places]
            ),
            query_offsets=self.integers(offsets),
            context_lengths=self.integers([end for _, end in spans]),
            page_table=self.integers(table),
            logit_rows=self.integers([offset - 1 for offset in offsets[1:]]),
        )

    def attention(
        self,
        batch: Batch,
        heads: int,
        kv_heads: int,
        head_dim: int,
        cache_dtype: torch.dtype,
        *,
        window: int | None = None,
        has_rope: bool = True,
        has_norms: bool = False,
        unturned: int = 0,
        has_value_norm: bool = False,
        has_softcap: bool = False,
        has_sinks: bool = False,
        has_horizons: bool = False,
        page_size: int = 16,
    ) -> Attention:
        """A layer whose pages hold `batch`'s contexts, and NaN in every other slot and behind the window."""
        table, lengths = batch.page_table.cpu().long(), batch.context_lengths.tolist()
        shape = (int(table.max()) + 1, 2, kv_heads, page_size, head_dim)
        cache = torch.randn(shape, generator=self._generator)
        cache[0] = torch.nan
        for pages, length, count in zip(table, lengths, batch.query_offsets.diff().tolist(), strict=True):
            if window:
                cache[pages[: max(0, length - count - window + 1) // page_size]] = torch.nan
            if length % page_size:
                cache[pages[length // page_size], :, :, length % page_size :] = torch.nan
        angles = 3 * self.normal(max(lengths), (head_dim - unturned) // 2, dtype=torch.float32)
        # Each eight positions are an image, as far as the context goes.
        contexts = batch.context_lengths.repeat_interleave(batch.query_offsets.diff())
        return Attention(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            window=window,
            rope=torch.cat([angles.cos(), angles.sin()], dim=1) if has_rope else None,
            query_norm=self.norm(head_dim) if has_norms else None,
            key_norm=self.norm(head_dim) if has_norms else None,
            cache=cache.to(cache_dtype).to(self._device),
            value_norm=self.norm(head_dim) if has_value_norm else None,
            softcap=1.5 if has_softcap else None,
            sinks=3 + self.normal(heads, dtype=torch.float32) if has_sinks else None,
            horizons=torch.minimum(batch.positions // 8 * 8 + 8, contexts) if has_horizons else None,
        )

    def state_batch(self, sequences: Sequence[tuple[int, Sequence[int]]]) -> Batch:
        """Each is the slot that it reads, and the slot that each of its tokens writes."""
        return replace(
            self.batch([(0, len(writes)) for _, writes in sequences]),
            state_reads=self.integers([read for read, _ in sequences]),
            state_writes=self.integers([slot for _, writes in sequences for slot in writes]),
        )

    def delta_rule(self, shape: DeltaShape, slots: int) -> DeltaRule:
        """A layer with NaN in every slot, whose heads forget slowly enough for a wrong state to show."""
        convolution = self.normal(shape.taps, shape.channels, dtype=torch.float32)
        rates, biases = (self.normal(shape.value_heads, dtype=torch.float32) for _ in range(2))
        states = torch.full((slots, shape.state_size), torch.nan, device=self._device)
        return DeltaRule(shape, convolution, rates.exp(), biases - 3, self.norm(shape.value_dim), states)

    def delta_inputs(self, shape: DeltaShape, tokens: int) -> tuple[Tensor, Tensor]:
        qkvz = self.normal(tokens, shape.channels + shape.value_heads * shape.value_dim)
        return qkvz, self.normal(tokens, 2 * shape.value_heads, dtype=torch.float32)

    def draws(self, rows: Sequence[tuple[float, int, float, float]]) -> Draws:
        """Each row is a temperature, top-k, top-p and min-p."""
        temperature, top_k, top_p, min_p = torch.tensor(rows).float().T.contiguous().to(self._device)
        keys = torch.randint(-(2**62), 2**62, [len(rows)], generator=self._generator).to(self._device)
        return Draws(temperature, top_k.int(), top_p, min_p, keys, all_greedy=False, any_filter=True)
