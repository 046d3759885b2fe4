"""These tests run on a GPU if there is one, and otherwise in the Triton language's interpreter."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.gpu.stand_in import (
    InterpretedGpu,
    mend_loops_in_the_interpreter,
    mend_the_scaled_matmul,
    speed_up_the_interpreter,
)
from upwell_engine.kernels.gpu import hardware

if not torch.cuda.is_available():
    if "triton" in sys.modules:
        pytest.skip(
            "Triton was imported without its interpreter: run tests/gpu alone", allow_module_level=True
        )
    # The variable is for the import alone, and must not reach the processes that tests start.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        import triton

        triton.knobs.runtime.interpret = True
    speed_up_the_interpreter()
    mend_loops_in_the_interpreter()
    mend_the_scaled_matmul()


@pytest.fixture
def gpu(monkeypatch):
    """The GPU that the engine will find."""
    if torch.cuda.is_available():
        return hardware.open_gpu(0)
    stand_in = InterpretedGpu()
    monkeypatch.setattr(hardware, "count_gpus", lambda: 1)
    monkeypatch.setattr(hardware, "open_gpu", lambda index: stand_in)
    return stand_in


@pytest.fixture(params=["float16", "bfloat16"] if torch.cuda.is_available() else ["float16"])
def dtype(request, gpu):
    """The interpreter's bfloat16 products are wrong."""
    if request.param == "bfloat16" and gpu.is_before_ampere:
        pytest.skip("this GPU has no bfloat16")
    return getattr(torch, request.param)


@pytest.fixture(scope="session", autouse=True)
def compilers(request, tmp_path_factory):
    """A process and its report for each generation. They work while the other tests run."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"}
    started = {}
    if any(map(needs_the_compilers, request.session.items)):
        for capability in (75, 80, 90):
            report = tmp_path_factory.mktemp("compiled") / "kernels.json"
            command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(capability)]
            with report.open("w") as output:
                started[capability] = subprocess.Popen(command, env=environment, stdout=output), report
    yield started
    for process, _ in started.values():
        process.kill()
        process.wait()


def needs_the_compilers(test):
    return test.path == Path(__file__).with_name("test_compiling.py")


def pytest_collection_modifyitems(items):
    items.sort(key=needs_the_compilers)


def pytest_report_header():
    where = torch.cuda.get_device_name(0) if torch.cuda.is_available() else "the interpreter"
    return f"GPU kernels run on: {where}"
