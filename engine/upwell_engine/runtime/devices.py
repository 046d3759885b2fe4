"""Picks the device and its kernels, and sizes what depends on them."""

import os
import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from upwell_engine.errors import InvalidArgument, LoadError
from upwell_engine.kernels.cpu import CpuKernels, unavailable_reason
from upwell_engine.kernels.gpu import hardware
from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.kernels.interface import Kernels
from upwell_engine.kernels.reference import ReferenceKernels
from upwell_engine.models.protocol import Model
from upwell_engine.parallel.group import Group
from upwell_engine.runtime import host
from upwell_engine.settings import EngineSettings

# A row of logits costs about 20 bytes a token of the vocabulary while it is scored. This bounds a step's.
LOGIT_ROWS = 512
# A CPU's budget, until its speed is measured. Attention makes a prompt's late chunks slow.
CPU_TOKEN_BUDGET, CPU_HALVING_CONTEXT = 192, 1024


@dataclass
class Placement:
    kernels: Kernels
    weight_dtype: str
    max_num_seqs: int
    max_num_batched_tokens: int
    halving_context: int = 0
    paced_tokens: int = 0
    """The budget while a stream waits for the step, if that is lower."""
    accelerate: bool = True
    warnings: list[str] = field(default_factory=list)
    fallbacks: dict[str, str] = field(default_factory=dict)
    """Why each part failed its self-check. Graphs are checked later, and join it then."""

    @property
    def max_logit_rows(self) -> int:
        return min(self.max_num_batched_tokens, max(LOGIT_ROWS, self.max_num_seqs))


def find_gpu(settings: EngineSettings, rank: int = 0) -> Gpu | None:
    """None means the CPU. Ranks take the GPUs that follow `device`, in order."""
    if not (spelled := re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", settings.device)):
        raise InvalidArgument(f"device must be auto, cpu, cuda or cuda:N, not {settings.device!r}")
    count = 0 if settings.device == "cpu" else hardware.count_gpus()
    if count == 0 and settings.device in ("auto", "cpu"):
        _refuse_gpu_settings(settings)
        return None
    first, size = int(spelled[1] or 0), settings.tensor_parallel_size
    if first + size > count:
        why = "" if torch.version.cuda else "; this build of PyTorch has no CUDA"
        raise LoadError(
            f"device {settings.device} with tensor_parallel_size {size} needs cuda:{first + size - 1}, "
            f"but PyTorch sees {count} GPUs{why}"
        )
    return hardware.open_gpu(first + rank)


def device_of(gpu: Gpu | None) -> torch.device:
    return gpu.device if gpu else torch.device("cpu")


def using(device: torch.device) -> AbstractContextManager[Any]:
    """Each thread has its own current GPU, and Triton-language kernels run there wherever their data is."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _refuse_gpu_settings(settings: EngineSettings) -> None:
    given = {
        "quantization fp8": settings.quantization == "fp8",
        "kv_cache_dtype fp8": settings.kv_cache_dtype == "fp8",
        "cpu_offload_gb": settings.cpu_offload_gb > 0,
        "gpu_memory_utilization": settings.gpu_memory_utilization != EngineSettings.gpu_memory_utilization,
    }
    for name, is_given in given.items():
        if is_given:
            raise InvalidArgument(f"{name} needs a GPU, and the engine is on the CPU")


def place_on_cpu(settings: EngineSettings, stored_dtype: str, group: Group) -> Placement:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), host.cpu_quota() // group.size)))
    cache_dtype = None if settings.kv_cache_dtype == "auto" else getattr(torch, settings.kv_cache_dtype)
    warnings = []
    kernels: Kernels
    if reason := unavailable_reason():
        kernels = ReferenceKernels(cache_dtype=cache_dtype, quantization=settings.quantization)
        warnings.append(f"running on the slow reference path, where batching can change tokens: {reason}")
    else:
        kernels = CpuKernels(cache_dtype, settings.quantization)
    sequences = settings.max_num_seqs or 64
    tokens = settings.max_num_batched_tokens or max(CPU_TOKEN_BUDGET, sequences)
    return Placement(
        kernels=kernels,
        weight_dtype=stored_dtype if settings.dtype == "auto" else settings.dtype,
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        halving_context=CPU_HALVING_CONTEXT,
        # The native library can replay its own calls, but not a collective between them.
        accelerate=group.size == 1,
        warnings=warnings,
    )


def place_on_gpu(
    settings: EngineSettings, stored_dtype: str, group: Group, gpu: Gpu, models: list[Model]
) -> Placement:
    # Imported late: a CPU build of PyTorch comes without the Triton language.
    from upwell_engine.kernels.gpu.kernels import GpuKernels
    from upwell_engine.kernels.gpu.self_check import Fallbacks, check_adapters, check_kernels

    dtype = _gpu_dtype(settings, stored_dtype, gpu)
    fallbacks = Fallbacks(group.all, settings.allow_kernel_fallback, group.size)
    kernels = GpuKernels(
        gpu,
        getattr(torch, dtype),
        torch.float8_e4m3fn if settings.kv_cache_dtype == "fp8" else None,
        settings.quantization,
        deterministic=settings.deterministic,
        graphs=not settings.enforce_eager,
        offload_bytes=int(settings.cpu_offload_gb * 2**30),
        max_lora_rank=settings.max_lora_rank,
        fallbacks=fallbacks,
    )
    for model in models:
        check_kernels(kernels, model.kernel_shapes)
    if settings.enable_lora:
        check_adapters(kernels)
    warnings = []
    if dtype == "float16" and stored_dtype == "bfloat16":
        warnings.append("this bfloat16 model runs in float16, which clips activations at 65504")
    if settings.quantization == "fp8" and not gpu.multiplies_fp8:
        warnings.append("this GPU cannot multiply in fp8, so only the weights are fp8, and not activations")
    if settings.deterministic and fallbacks.reasons:
        warnings.append("batching can change tokens despite --deterministic, since a fast part fell back")
    sequences = settings.max_num_seqs or 256
    # The reference's attention takes memory for every pair of a step's tokens and their keys.
    tokens = settings.max_num_batched_tokens or (512 if "attention" in fallbacks else 8192)
    return Placement(kernels, dtype, sequences, tokens, warnings=warnings, fallbacks=fallbacks.reasons)


def _gpu_dtype(settings: EngineSettings, stored_dtype: str, gpu: Gpu) -> str:
    possible = ["float16"] if gpu.is_before_ampere else ["bfloat16", "float16"]
    dtype = settings.dtype
    if dtype == "auto":
        dtype = stored_dtype if stored_dtype in possible else possible[0]
    if dtype not in possible:
        raise InvalidArgument(f"dtype on this GPU must be {' or '.join(['auto', *possible])}, not {dtype}")
    if settings.kv_cache_dtype not in ("auto", "fp8", dtype):
        raise InvalidArgument(
            f"kv_cache_dtype on a GPU must be auto, fp8 or {dtype}, not {settings.kv_cache_dtype}"
        )
    return dtype
