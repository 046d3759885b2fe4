"""Picks the kernels for a device, and sizes what depends on it."""

import os
from dataclasses import dataclass, field

import torch

from upwell_engine import host
from upwell_engine.errors import InvalidArgument
from upwell_engine.kernels.cpu import CpuKernels, unavailable_reason
from upwell_engine.kernels.interface import Kernels
from upwell_engine.kernels.reference import ReferenceKernels
from upwell_engine.settings import EngineSettings

CACHE_DTYPES = {"auto": None, "float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
# The prefix cache fills whatever it is given in the end, so a CPU's default pool is modest.
CPU_POOL_BYTES = 4 * 2**30
CPU_POOL_SHARE = 0.25


@dataclass
class Placement:
    kernels: Kernels
    weight_dtype: str
    max_num_seqs: int
    max_num_batched_tokens: int
    pool_bytes: int
    plan_ahead: bool = False
    warnings: list[str] = field(default_factory=list)


def place(settings: EngineSettings, stored_dtype: str) -> Placement:
    if settings.device not in ("auto", "cpu"):
        raise InvalidArgument(f"device must be auto or cpu, not {settings.device!r}")
    if settings.kv_cache_dtype not in CACHE_DTYPES:
        raise InvalidArgument(f"kv_cache_dtype {settings.kv_cache_dtype} needs a GPU")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), host.cpu_quota()))
    cache_dtype, warnings = CACHE_DTYPES[settings.kv_cache_dtype], []
    kernels: Kernels
    if reason := unavailable_reason():
        kernels = ReferenceKernels(cache_dtype=cache_dtype, quantization=settings.quantization)
        warnings.append(f"running on the slow reference path, where batching can change tokens: {reason}")
    else:
        kernels = CpuKernels(cache_dtype, settings.quantization)
    return Placement(
        kernels=kernels,
        weight_dtype=stored_dtype if settings.dtype == "auto" else settings.dtype,
        max_num_seqs=settings.max_num_seqs or 64,
        max_num_batched_tokens=settings.max_num_batched_tokens or 512,
        pool_bytes=min(CPU_POOL_BYTES, int(host.memory_limit() * CPU_POOL_SHARE)),
        warnings=warnings,
    )
