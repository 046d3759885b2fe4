"""The gated delta rule, against the reference and against itself."""

import pytest

from tests.support.recurrence import SHAPES, check_against_the_reference, check_any_steps_give_the_same_bits
from upwell_engine.kernels.gpu.kernels import GpuKernels
from upwell_engine.kernels.gpu.samples import Samples


@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
def test_it_matches_the_reference(gpu, dtype, shape):
    kernels, samples = GpuKernels(gpu, dtype), Samples(gpu.device, dtype)
    check_against_the_reference(kernels, samples, shape, longest=9, tolerance=0.005)


def test_any_steps_give_the_same_bits(gpu, dtype):
    shape = SHAPES[0]._replace(key_heads=1, value_heads=2, value_dim=16)
    check_any_steps_give_the_same_bits(GpuKernels(gpu, dtype), Samples(gpu.device, dtype), shape, length=20)
