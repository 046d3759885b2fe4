import os

import pytest
import torch

from upwell_engine.kernels.cpu import CpuKernels
from upwell_engine.kernels.cpu.buffers import Arena
from upwell_engine.kernels.cpu.library import INSTRUCTION_SETS, LIMIT_VARIABLE, Library


@pytest.fixture(params=INSTRUCTION_SETS)
def cpu(request, monkeypatch):
    """The CpuKernels class, held to each instruction set that this processor has."""
    if INSTRUCTION_SETS.index(request.param) >= Library("portable").native.upwell_instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setenv(LIMIT_VARIABLE, request.param)
    if "ASAN_OPTIONS" in os.environ:
        # The sanitizer sees no borders inside an arena.
        monkeypatch.setattr(Arena, "take", lambda _, size: torch.zeros(size, dtype=torch.uint8))
    assert CpuKernels().name == request.param
    return CpuKernels


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """The tests that are about threads ask for more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
