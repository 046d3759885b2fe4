"""The experts kernels against the reference, alone and in the engine."""

import pytest
import torch

from tests.gpu.test_engine import SMALL, assert_gives_the_reference_tokens
from tests.support.experts import MIXTURES, random_step, random_weights, write_mixture
from upwell_engine.errors import LoadError
from upwell_engine.kernels.gpu import kernels, self_check
from upwell_engine.kernels.gpu.kernels import GpuKernels
from upwell_engine.kernels.gpu.self_check import Fallbacks, row_error
from upwell_engine.kernels.reference import ReferenceKernels
from upwell_engine.loading import load_engine
from upwell_engine.settings import EngineSettings

HIDDEN, CHANNELS = 80, 24


@pytest.fixture
def unchecked(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(self_check, "CASES", {})
    for check in ("check_matrix", "check_experts"):
        monkeypatch.setattr(kernels, check, lambda *_: None)


def step_on(gpu, dtype, name, rows):
    x, scores, shared = random_step(name, rows, HIDDEN)
    return (
        x.to(gpu.device, dtype),
        scores.to(gpu.device),
        shared if shared is None else shared.to(gpu.device, dtype),
    )


@pytest.mark.parametrize(
    ("name", "form", "rows"),
    [
        ("plain", None, 50),
        ("plain", "int4", 1),
        ("plain", "act-order", 3),
        ("shared, not normalised", "Q4_K", 2),
        ("clamped, with biases", "MXFP4", 18),
        ("one of many, scaled", "fp8", 5),
    ],
)
def test_it_matches_the_reference(gpu, dtype, unchecked, name, form, rows):
    method = form if form in ("int4", "fp8") else None
    weights = random_weights(name, HIDDEN, CHANNELS, form if form and not method else dtype)
    fast = GpuKernels(gpu, dtype, quantization=method)
    packed, (x, scores, shared) = fast.pack_experts(MIXTURES[name], weights), step_on(gpu, dtype, name, rows)
    scores[0] = 0.5  # Ties.
    expected = ReferenceKernels(gpu.device, dtype).experts(x, scores, packed, shared)
    assert row_error(fast.experts(x, scores, packed, shared), expected) < 4 * torch.finfo(dtype).eps
    assert fast.experts(x[:0], scores[:0], packed).shape == (0, HIDDEN)


def test_a_row_has_the_same_bits_beside_nan_and_no_unchosen_expert_is_read(gpu, dtype, unchecked):
    weights, fast = (
        random_weights("plain", HIDDEN, CHANNELS, dtype),
        GpuKernels(gpu, dtype, deterministic=True),
    )
    weights.up[4].fill_(torch.nan), weights.down[4].fill_(torch.nan)
    packed, (x, scores, _) = fast.pack_experts(MIXTURES["plain"], weights), step_on(gpu, dtype, "plain", 9)
    scores[:, 4], x[0], scores[0] = -torch.inf, torch.nan, torch.nan
    together = fast.experts(x, scores, packed)
    assert together[1:].isfinite().all()
    assert torch.equal(fast.experts(x[7:8], scores[7:8], packed), together[7:8])


def test_the_self_check_finds_a_wrong_kernel_and_the_reference_stands_in(gpu, monkeypatch):
    weights, right = random_weights("plain", HIDDEN, CHANNELS, torch.float16), kernels.mix
    monkeypatch.setattr(kernels, "mix", lambda x, scores, *rest: right(x, -scores, *rest))
    with pytest.raises(LoadError, match="the GPU's experts failed the self-check"):
        GpuKernels(gpu, torch.float16).pack_experts(MIXTURES["plain"], weights)
    slow = GpuKernels(gpu, torch.float16, fallbacks=Fallbacks(allowed=True), offload_bytes=1)
    packed, (x, scores, _) = (
        slow.pack_experts(MIXTURES["plain"], weights),
        step_on(gpu, slow.dtype, "plain", 2),
    )
    reference = ReferenceKernels(gpu.device, torch.float16)
    expected = reference.experts(x, scores, reference.pack_experts(MIXTURES["plain"], weights))
    assert row_error(slow.experts(x, scores, packed), expected) < 0.005


def test_the_engine_graphs_it(gpu, tmp_path, unchecked):
    small = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1, "num_experts": 3}
    folder = write_mixture(tmp_path, "qwen2_moe", **small)
    assert_gives_the_reference_tokens(load_engine(EngineSettings(model=folder, **SMALL)), folder)
