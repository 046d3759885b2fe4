"""Shares the cache's memory between full layers' pages, windowed layers' pages and recurrent states."""

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from upwell_engine.kernels.interface import Kernels
from upwell_engine.kernels.memory import zeros_on_demand
from upwell_engine.models.protocol import CacheSpec, Model, StateSpec
from upwell_engine.runtime.devices import Placement
from upwell_engine.runtime.pacing import MOST_TOKENS
from upwell_engine.scheduler.states import States
from upwell_engine.scheduler.windows import Windows, window_span
from upwell_engine.settings import EngineSettings

# A sequence's own state, and snapshots of its prompt and its reply.
SLOTS_PER_SEQUENCE, FEWEST_SLOTS = 4, 4
# Pages that no layer stores are still counted, which takes the host some memory.
MOST_EMPTY_PAGES = 2**17


class PoolSizes(NamedTuple):
    pages: int
    window_pages: int
    slots: int


class Caches(NamedTuple):
    layers: list[Tensor]
    pools: list[Tensor]
    window_pools: list[Tensor]


class Layout:
    """What one model keeps, and how many bytes each unit of it takes in all its layers together."""

    def __init__(self, model: Model, kernels: Kernels, page_size: int, context: int) -> None:
        self._specs, self._kernels, self._page_size = model.cache_specs, kernels, page_size
        paged = [spec for spec in self._specs if isinstance(spec, CacheSpec)]
        self._states = [spec for spec in self._specs if isinstance(spec, StateSpec)]
        # Layers with different windows share the widest. One that the context never outgrows frees nothing.
        window = max((spec.window or 0 for spec in paged), default=0)
        self.window = window if window_span(window, page_size) * page_size < context else 0
        self.has_states = bool(self._states)
        self.snapshots = all(spec.snapshots for spec in self._states)
        self.page_bytes = sum(spec.token_bytes for spec in self._states) * page_size
        self.window_page_bytes = 0
        for spec in paged:
            size = math.prod(spec.page_shape(page_size)) * kernels.cache_dtype.itemsize
            if self._slides(spec):
                self.window_page_bytes += size
            else:
                self.page_bytes += size
        self.slot_bytes = sum(spec.size for spec in self._states) * torch.float32.itemsize

    def allocate(self, sizes: PoolSizes) -> Caches:
        # Layers whose pages have one shape share a pool, so that a fork copies a page of each at once.
        kinds = Counter(self._kind(spec) for spec in self._specs if isinstance(spec, CacheSpec))
        pools = {
            (slides, shape): self._kernels.new_cache(
                (count, sizes.window_pages if slides else sizes.pages, *shape)
            )
            for (slides, shape), count in kinds.items()
        }
        unused = {kind: iter(pool) for kind, pool in pools.items()}
        layers = [
            next(unused[self._kind(spec)])
            if isinstance(spec, CacheSpec)
            else zeros_on_demand((sizes.slots, spec.size), torch.float32, self._kernels.device)
            for spec in self._specs
        ]
        full, windowed = ([pool for kind, pool in pools.items() if kind[0] == each] for each in (False, True))
        return Caches(layers, full, windowed)

    def windows(self, sizes: PoolSizes) -> Windows | None:
        return Windows(sizes.window_pages, self._page_size, self.window) if self.window else None

    def states(self, sizes: PoolSizes) -> States | None:
        release = next((spec.release for spec in self._states if spec.release), None)
        return States(sizes.slots, self._page_size, self.snapshots, release) if self._states else None

    def _slides(self, spec: CacheSpec) -> bool:
        return bool(self.window and spec.window)

    def _kind(self, spec: CacheSpec) -> tuple[bool, tuple[int, ...]]:
        return self._slides(spec), spec.page_shape(self._page_size)


class PoolPlanner:
    """Sizes the pools of a model and its draft model, which have as many pages and slots as each other."""

    def __init__(
        self, layouts: list[Layout], settings: EngineSettings, placement: Placement, context: int
    ) -> None:
        self._settings, self._page_size = settings, settings.block_size
        self._costs = PoolSizes(
            sum(each.page_bytes for each in layouts),
            sum(each.window_page_bytes for each in layouts),
            sum(each.slot_bytes for each in layouts),
        )
        sequences, self._context_pages = placement.max_num_seqs, self._pages_for(context)
        self._usable = sequences * self._context_pages
        self._span = window_span(max(each.window for each in layouts), self._page_size)
        # A CPU's budget is measured only once the pools are open.
        step = settings.max_num_batched_tokens or max(placement.max_num_batched_tokens, MOST_TOKENS)
        # Twice what a full batch holds, so that the prefix cache has as much again.
        self._window_pages = 2 * sequences * self._span + self._pages_for(step)
        if all(each.snapshots for each in layouts):
            self._slots = SLOTS_PER_SEQUENCE * sequences + FEWEST_SLOTS
            self._fewest_slots = max(FEWEST_SLOTS, (settings.max_num_seqs or 0) * 4 // 3 + 2)
        else:
            self._slots = self._fewest_slots = sequences + 1

    def least(self) -> PoolSizes:
        """What the settings cannot do without."""
        given = self._settings.num_kv_blocks
        pages = given or self._pages_for(self._settings.max_model_len or 1)
        return PoolSizes(pages, min(pages, self._window_pages if given else self._span), self._fewest_slots)

    def bytes_of(self, sizes: PoolSizes) -> int:
        return sum(count * cost for count, cost in zip(sizes, self._costs, strict=True))

    def sizes(self, memory: int) -> PoolSizes:
        least, (page_bytes, window_bytes, slot_bytes) = self.least(), self._costs
        spare = min(memory // 2, memory - self.bytes_of(least._replace(slots=0)))
        slots = max(least.slots, min(self._slots, spare // slot_bytes if slot_bytes else self._slots))
        if self._settings.num_kv_blocks:
            return least._replace(slots=slots)
        memory = max(0, memory - slots * slot_bytes)
        window_pages = min(self._window_pages, self._usable, memory // max(1, page_bytes + window_bytes))
        if page_bytes and window_bytes:
            # Windows give way so that the whole context fits: by half at most, unless it was asked for.
            floor = 0 if self._settings.max_model_len else window_pages // 2
            beside_context = (memory - self._context_pages * page_bytes) // window_bytes
            window_pages = min(window_pages, max(floor, beside_context))
        elif window_bytes:
            window_pages = min(self._usable, memory // window_bytes)
        window_pages = max(1, window_pages, min(self._span, memory // max(1, page_bytes + window_bytes)))
        pages = max(MOST_EMPTY_PAGES, self._context_pages)
        if page_bytes:
            pages = (memory - window_pages * window_bytes) // page_bytes
        if window_bytes and window_pages < self._span:
            pages = min(pages, window_pages)
        return PoolSizes(max(1, min(pages, self._usable)), window_pages, slots)

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)
