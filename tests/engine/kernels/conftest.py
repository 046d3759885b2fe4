import os

import pytest
import torch

from tests.engine.kernels.foreign_builds import foreign_library
from upwell_engine.kernels.cpu import CpuKernels
from upwell_engine.kernels.cpu.buffers import Arena
from upwell_engine.kernels.cpu.library import INSTRUCTION_SETS, LIMIT_VARIABLE, load_library

FOREIGN = ["modelled amx", "emulated neon", "emulated i8mm"]


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    return tmp_path_factory.mktemp("builds")


@pytest.fixture(params=[*INSTRUCTION_SETS, *(pytest.param(name, marks=pytest.mark.slow) for name in FOREIGN)])
def cpu(request, monkeypatch, builds):
    """The CpuKernels class, held to each build that this processor runs, and to those that it can imitate."""
    name = request.param.split()[-1]
    if request.param in FOREIGN:
        if request.node.callspec.params.get("source", "llama") != "llama":
            pytest.skip("imitation is slow, so it runs one family")
        library = foreign_library(builds, name)
        monkeypatch.setattr("upwell_engine.kernels.cpu.kernels.checked_library", lambda: library)
    elif INSTRUCTION_SETS.index(name) >= load_library("portable").native.upwell_instruction_sets():
        pytest.skip(f"this processor lacks {name}")
    else:
        monkeypatch.setenv(LIMIT_VARIABLE, name)
    if "ASAN_OPTIONS" in os.environ:
        # The sanitizer sees no borders inside an arena.
        monkeypatch.setattr(Arena, "take", lambda _, size: torch.zeros(size, dtype=torch.uint8))
    assert CpuKernels().name == name
    return CpuKernels


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """The tests that are about threads ask for more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
