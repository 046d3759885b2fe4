"""These tests run on a GPU if there is one, and otherwise in the Triton language's interpreter."""

import os
import sys
from unittest import mock

import pytest
import torch

from tests.gpu.stand_in import InterpretedGpu, mend_loops_in_the_interpreter, speed_up_the_interpreter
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


def pytest_report_header():
    where = torch.cuda.get_device_name(0) if torch.cuda.is_available() else "the interpreter"
    return f"GPU kernels run on: {where}"
