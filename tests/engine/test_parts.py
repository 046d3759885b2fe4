"""A new kind of MLP is one class and a family that names it. Loading, size and splitting follow from that."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.test_families import SCORED, assert_logprobs_match
from tests.support.checkpoints import load_reference, write_tiny_checkpoint
from tests.support.models import loaded
from upwell_engine import LLM
from upwell_engine.checkpoints.source import Source
from upwell_engine.models.families import FAMILIES
from upwell_engine.models.families.llama import LLAMA, LLAMA_ATTENTION
from upwell_engine.models.layers import DenseMlp
from upwell_engine.models.linear import Linear

PROMPTS = [[7], list(range(3, 60))]


class Twice(DenseMlp):
    """Llama's MLP, applied to its own result. It calls only kernels, so it can be recorded and replayed."""

    def __init__(self, model, index):
        super().__init__(model, index, ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")

    def __call__(self, x):
        return super().__call__(super().__call__(x))


def assert_matches(folder, network):
    llm = LLM(folder, device="cpu", kv_cache_dtype="float32", max_num_batched_tokens=37)
    for prompt, result in zip(PROMPTS, llm.generate(PROMPTS, SCORED, use_tqdm=False), strict=True):
        assert_logprobs_match(network, prompt, result)


def test_a_new_kind_is_replayed_by_the_native_kernels(tiny_llama, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama", replace(LLAMA, mlp=Twice))
    network, _ = load_reference(tiny_llama)
    for layer in network.model.layers:
        layer.mlp = torch.nn.Sequential(layer.mlp, layer.mlp)
    assert_matches(tiny_llama, network)


def test_layers_may_cache_pages_of_different_shapes(tmp_path, monkeypatch):
    network, _ = load_reference(write_tiny_checkpoint(tmp_path))
    tensors = load_file(tmp_path / "model.safetensors")
    for name in (f"model.layers.1.self_attn.{each}_proj.weight" for each in "kv"):
        tensors[name] = tensors[name].view(2, -1).repeat_interleave(2, 0).view(64, 64)
    save_file(tensors, tmp_path / "wider.safetensors")
    (tmp_path / "wider.safetensors").replace(tmp_path / "model.safetensors")

    def attention(model, index):
        return LLAMA_ATTENTION(replace(model, kv_heads=2 + 2 * index), index)

    monkeypatch.setitem(FAMILIES, "llama", replace(LLAMA, attention=attention))
    llm = LLM(tmp_path, device="cpu", kv_cache_dtype="float32")
    # The choices fork inside a page, which must be copied in both pools.
    (result,) = llm.generate(PROMPTS[1:], replace(SCORED, n=2, temperature=1, seed=0), use_tqdm=False)
    for output in result.outputs:
        assert_logprobs_match(network, PROMPTS[1], replace(result, outputs=[output]))


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_its_size_is_known_before_it_loads(tiny_llama, ranks):
    source = Source.open(tiny_llama)
    model = loaded(source, ranks - 1, ranks, dtype=torch.float16)
    matrices = sum(linear.packed.weight.numel() for linear in model.find(Linear))
    tables = model.embeddings.tokens.numel() + model.embeddings.head.weight.numel()
    assert source.build(ranks).weight_bytes(None) == (2 * matrices, 2 * tables)
    assert model.cache_specs == [(max(1, 2 // ranks), 16, None)] * 2
    assert model.kernel_shapes.activations == {(2 * 96 // ranks, "silu", True)}
