"""The gated delta rule, alone and in the engine."""

from dataclasses import replace

import pytest

from tests.gpu.test_engine import SMALL, assert_gives_the_reference_tokens
from tests.support.hybrids import write_hybrid
from tests.support.recurrence import SHAPES, check_against_the_reference, check_any_steps_give_the_same_bits
from upwell_engine.kernels.gpu import recurrent, self_check
from upwell_engine.kernels.gpu.kernels import GpuKernels
from upwell_engine.kernels.gpu.samples import Samples
from upwell_engine.loading import load_engine
from upwell_engine.settings import EngineSettings

PROMPTS = [[3, 4, 5, 6, 7], [40], [9, 8]]


@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
def test_it_matches_the_reference(gpu, dtype, shape):
    kernels, samples = GpuKernels(gpu, dtype), Samples(gpu.device, dtype)
    check_against_the_reference(kernels, samples, shape, longest=9, tolerance=0.005)


def test_any_steps_give_the_same_bits(gpu, dtype):
    shape = SHAPES[0]._replace(key_heads=1, value_heads=2, value_dim=16)
    check_any_steps_give_the_same_bits(GpuKernels(gpu, dtype), Samples(gpu.device, dtype), shape, length=20)


@pytest.fixture
def hybrid(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(self_check, "CASES", {"delta_rule": self_check.CASES["delta_rule"]})
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 16}
    write_hybrid(tmp_path, num_attention_heads=2, num_key_value_heads=1, **layers, **heads)
    return EngineSettings(model=str(tmp_path), **SMALL | {"max_num_batched_tokens": 4})


@pytest.mark.parametrize("cache", ["auto", pytest.param("fp8", marks=pytest.mark.slow)])
def test_padded_graphs_give_the_reference_tokens(hybrid, cache):
    engine = load_engine(replace(hybrid, kv_cache_dtype=cache))
    assert (engine.info.kernels, engine.info.fallbacks) == ("triton", [])
    assert_gives_the_reference_tokens(engine, hybrid.model, PROMPTS, 0.02 if cache == "auto" else 0.2)


def test_a_wrong_state_fails_the_self_check(hybrid, monkeypatch):
    right = recurrent.delta_rule

    def forgetful(qkvz, gates, rule, batch):
        return right(qkvz, gates, rule, replace(batch, state_reads=batch.state_reads * 0 - 1))

    monkeypatch.setattr(recurrent, "delta_rule", forgetful)
    engine = load_engine(replace(hybrid, allow_kernel_fallback=True))
    assert engine.info.fallbacks == ["delta_rule", "cuda_graphs"]
    assert_gives_the_reference_tokens(engine, hybrid.model, PROMPTS[2:])
