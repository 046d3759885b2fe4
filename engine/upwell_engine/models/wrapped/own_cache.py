"""The general path: each sequence of a step runs by itself, on a cache object of the model's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from upwell_engine.kernels.interface import Batch, Kernels
from upwell_engine.models.wrapped.network import Network


class Feeding(Enum):
    """What a model's cache can rightly be given after a first run of tokens. The value is what it lacks."""

    CHUNKS = ""
    TOKENS = "fast prefill (its cache takes one token at a time)"
    NOTHING = "a cache that works (every step computes the whole sequence again)"


@dataclass
class State:
    cache: Any
    ids: Tensor


class OwnCache:
    def __init__(self, network: Network, feeding: Feeding, gives_positions: bool) -> None:
        """Some models need to be told positions, and others number them in a way of their own."""
        self._network, self.feeding, self._gives_positions = network, feeding, gives_positions
        self.states: dict[int, State] = {}

    @property
    def default_limits(self) -> dict[str, int]:
        """Each call reads all the weights, so a larger step would gain nothing, and might look stuck."""
        tokens = {"max_num_batched_tokens": 32} if self.feeding is Feeding.TOKENS else {}
        return {"max_num_seqs": 16} | tokens

    def forward(self, batch: Batch, cache: Sequence[Tensor], kernels: Kernels) -> Tensor:
        assert batch.state_reads is not None and batch.state_writes is not None
        offsets, writes, logits = batch.query_offsets.tolist(), batch.state_writes.tolist(), []
        for read, start, end in zip(batch.state_reads.tolist(), offsets, offsets[1:], strict=False):
            # Dropped first, so that a slot never holds two caches.
            state = self.states.pop(writes[end - 1], None)
            if read < 0 or state is None:
                fresh = None if self.feeding is Feeding.NOTHING else self._network.new_cache()
                state = State(fresh, batch.ids[:0])
            self.states[writes[end - 1]] = state
            self._network.adapters = () if batch.adapters is None else (batch.adapters[start : start + 1],)
            rows = batch.logit_rows[(batch.logit_rows >= start) & (batch.logit_rows < end)] - start
            if self.feeding is Feeding.TOKENS and len(state.ids):
                for at in range(end - start):
                    ids = batch.ids[start + at : start + at + 1]
                    logits.append(self._advance(state, ids, rows[rows == at] - at))
            else:
                logits.append(self._advance(state, batch.ids[start:end], rows))
        return torch.cat(logits)

    def _advance(self, state: State, ids: Tensor, rows: Tensor) -> Tensor:
        start, state.ids = len(state.ids), torch.cat([state.ids, ids])
        if self.feeding is Feeding.NOTHING:
            return self._network(state.ids, None, rows + start)[0]
        positions = torch.arange(start, len(state.ids), device=ids.device) if self._gives_positions else None
        logits, state.cache = self._network(ids, positions, rows, state.cache, use_cache=True)
        return logits

    def release(self, slot: int) -> None:
        self.states.pop(slot, None)

    def token_numbers(self) -> int:
        """How many numbers a cache grows by with each token, at most, going by those that it holds now."""
        state = next(iter(self.states.values()))
        layers = getattr(getattr(state.cache, "self_attention_cache", state.cache), "layers", ())
        held: list[Any] = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        return sum(each.numel() // max(1, each.shape[-2]) for each in held if getattr(each, "ndim", 0) > 2)
