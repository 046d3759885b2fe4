"""Penalties and masks: the GPU's, the CPU's and the reference's, against plain arithmetic."""

import pytest
import torch

from upwell_engine.kernels.cpu import logits as on_cpu
from upwell_engine.kernels.gpu.kernels import GpuKernels
from upwell_engine.kernels.interface import Penalties
from upwell_engine.kernels.reference import ReferenceKernels

# Over one block, and no whole number of bytes.
VOCABULARY = 2053


@pytest.fixture(params=["gpu", "cpu", "reference"])
def edits(request, gpu):
    if request.param == "cpu":
        return on_cpu, "cpu"
    return GpuKernels(gpu, torch.float16) if request.param == "gpu" else ReferenceKernels(
        gpu.device
    ), gpu.device


def test_penalties(edits):
    kernels, device = edits
    logits, counts = torch.randn(3, VOCABULARY), torch.zeros(4, VOCABULARY, dtype=torch.int32)
    logits[2, [0, 1, 2, 3, -1]] = torch.tensor([4.0, -4.0, 4.0, -torch.inf, -4.0])
    counts[1, [0, 1, 2, 3, -1]] = torch.tensor([1, 1, 6, 2, 3], dtype=torch.int32)
    counts[3, 7], counts[0] = 4, 9
    expected = logits.clone()
    expected[2, [0, 1, 2, -1]] = torch.tensor([2.0, -8.0, 2 - 0.5 - 3 * 0.25, -8 - 0.5 - 0.25])
    expected[0, 7] += 2
    rows, slots = torch.tensor([[2, 0], [1, 3]], dtype=torch.int32, device=device)
    strengths, logits = torch.tensor([[2, 0.5, 0.25], [1, 0, -1]], device=device), logits.to(device)
    kernels.penalize(logits, Penalties(rows, slots, strengths, counts.to(device)))
    torch.testing.assert_close(logits.cpu(), expected)


def test_masks(edits):
    kernels, device = edits
    logits, allowed = torch.randn(3, VOCABULARY), torch.randint(256, (2, 264), dtype=torch.uint8)
    expected = logits.clone()
    for row, bits in zip([2, 0], allowed.tolist(), strict=True):
        expected[row, [t for t in range(VOCABULARY) if not bits[t // 8] >> t % 8 & 1]] = -torch.inf
    logits = logits.to(device)
    kernels.mask(logits, torch.tensor([2, 0], dtype=torch.int32, device=device), allowed.to(device))
    assert torch.equal(logits.cpu(), expected)
