"""The GPU under test, or its stand-in: how to time work on it, and its limits."""

import importlib.metadata
import time
from dataclasses import dataclass

import torch

from benchmarks.gpu.results import Results
from benchmarks.gpu.sizes import SIZES, Sizes
from upwell_engine.kernels.gpu import hardware
from upwell_engine.kernels.gpu.hardware import Gpu, Work


@dataclass(frozen=True)
class Card:
    gpu: Gpu
    dtype: torch.dtype
    sizes: Sizes

    @property
    def is_real(self) -> bool:
        return self.gpu.device.type == "cuda"

    def now(self) -> float:
        torch.get_device_module(self.gpu.device).synchronize()
        return time.perf_counter()

    def seconds_of(self, work: Work, launches: int = 1) -> float:
        def once() -> float:
            began = self.now()
            for _ in range(launches):
                work()
            return (self.now() - began) / launches

        return min(once() for _ in range(self.sizes.repeats))

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.gpu.device, dtype=self.dtype)


def open_card(size: str) -> Card:
    if hardware.count_gpus():
        gpu = hardware.open_gpu(0)
        return Card(gpu, torch.float16 if gpu.is_before_ampere else torch.bfloat16, SIZES[size])
    if size != "tiny":
        raise SystemExit(f"PyTorch {torch.__version__} sees no GPU. --tiny runs without one")
    torch.set_num_threads(1)
    # Importing it starts the interpreter, which must come before any kernel is defined.
    stand_in = importlib.import_module("tests.gpu.conftest").InterpretedGpu(capability=90)
    hardware.count_gpus, hardware.open_gpu = lambda: 1, lambda index: stand_in
    # They would take most of each stage's time there, and tests/gpu runs them.
    importlib.import_module("upwell_engine.kernels.gpu.self_check").CASES.clear()
    return Card(stand_in, torch.float16, SIZES[size])


def measure_limits(card: Card, results: Results) -> None:
    """Bandwidth is the better of a read and a copy."""
    name = (
        torch.cuda.get_device_name() if card.is_real else "none: the interpreter, whose speeds mean nothing"
    )
    versions = {
        each: importlib.metadata.version(each) for each in ("torch", "triton", "transformers", "numpy")
    }
    results.add("set-up", GPU=name, dtype=str(card.dtype), **versions)
    size = card.sizes.matrix
    data, square = torch.rand(2, 4 * size * size, device=card.gpu.device), card.normal(size, size)
    works = (data.sum, lambda: data[0].copy_(data[1]), lambda: square @ square.T)
    read, copy, matmul = (card.seconds_of(work, card.sizes.launches) for work in works)
    results.add(
        "limits", **{"GB/s": data.nbytes / min(read, copy) / 1e9, "TFLOP/s": 2e-12 * size**3 / matmul}
    )
