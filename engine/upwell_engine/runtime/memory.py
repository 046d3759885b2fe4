"""Decides how much of a GPU is left for the KV pool, and refuses a model that leaves too little."""

import torch

from upwell_engine.errors import LoadError
from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.settings import EngineSettings

GIB = 2**30
# Never spent, even at a utilisation of 1: the driver takes memory when a kernel is first launched.
SPARE_BYTES = 256 * 2**20


class MemoryBudget:
    """Make it before loading anything. Memory that other processes hold does not count against our share."""

    def __init__(self, gpu: Gpu, settings: EngineSettings, sizes: list[tuple[int, int]]) -> None:
        """`sizes` has each model's, as `Model.weight_bytes` gives them."""
        self._gpu, self._settings = gpu, settings
        gpu.release_unused_memory()
        self._free, self._total = gpu.memory()
        self._held_before = torch.cuda.memory_reserved(gpu.device)
        self._share = int(self._total * settings.gpu_memory_utilization * settings.memory_share)
        layers, tables = map(sum, zip(*sizes, strict=True))
        self._weights = tables + max(0, layers - int(settings.cpu_offload_gb * GIB))
        if self._weights >= self._allowed:
            raise self.refusal("before any room for a step or the KV pool")

    @property
    def _allowed(self) -> int:
        return max(0, min(self._share, self._free - SPARE_BYTES))

    def pool_bytes(self, least_pages: int, least_bytes: int) -> int:
        """Call while everything but the pool is in memory, and the largest step has run."""
        # The card's free memory would count whatever others took meanwhile. It bounds only what is possible.
        used = torch.cuda.memory_reserved(self._gpu.device) - self._held_before
        self._free = used + self._gpu.memory()[0]
        if self._allowed - used < least_bytes:
            raise self.refusal(
                f"the largest step and the graphs {_size(max(0, used - self._weights))}, "
                f"and {least_pages} KV pages {_size(least_bytes)}"
            )
        return self._allowed - used

    def refusal(self, what_else: str) -> LoadError:
        settings = self._settings
        share = f" and --memory-share {settings.memory_share:.2g}" if settings.memory_share < 1 else ""
        return LoadError(
            f"{settings.model} does not fit on {self._gpu.device}: its weights take {_size(self._weights)}, "
            f"{what_else}; but only {_size(self._allowed)} may be used ({_size(self._free)} free of "
            f"{_size(self._total)}, at --gpu-memory-utilization {settings.gpu_memory_utilization:g}{share}). "
            "Try --quantization int8 or int4, --tensor-parallel-size, --cpu-offload-gb, --enforce-eager, "
            "--kv-cache-dtype fp8, or a lower --max-model-len, --max-num-batched-tokens or --num-kv-blocks"
        )


def _size(size: int) -> str:
    return f"{size / GIB:.2f} GiB" if size >= GIB / 10 else f"{size / 2**20:.2f} MiB"
