"""A new kind of MLP is one class and a family that names it. Loading, size and splitting follow from that."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.test_families import SCORED, assert_logprobs_match
from tests.support.checkpoints import LLAMA_LIKE, SHAPES, load_reference, write_tiny_checkpoint
from tests.support.models import loaded
from upwell_engine import LLM
from upwell_engine.checkpoints.source import Source
from upwell_engine.errors import LoadError
from upwell_engine.models.families import FAMILIES
from upwell_engine.models.families.llama import LLAMA, LLAMA_ATTENTION
from upwell_engine.models.layers import DenseMlp
from upwell_engine.models.linear import ColumnParallelLinear, Linear, Width
from upwell_engine.models.part import Part
from upwell_export.compression.layers import LayeredModel
from upwell_export.errors import ExportError

PROMPTS = [[7], list(range(3, 60))]


class Experts(Part):
    """Mixtral's. It routes in plain PyTorch, so only the reference kernels can run it."""

    def __init__(self, model, index):
        count, self.chosen = model.config.num_local_experts, model.config.num_experts_per_tok
        everywhere = Width(1, "router", count, replicable=True)
        self.router = ColumnParallelLinear(("block_sparse_moe.gate",), [everywhere], model.hidden_size, False)
        names = [f"block_sparse_moe.experts.{each}" for each in range(count)]
        self.experts = [DenseMlp(model, index, (f"{name}.w1", f"{name}.w3"), f"{name}.w2") for name in names]

    def __call__(self, x):
        scores, chosen = self.router(x).topk(self.chosen)
        outputs = torch.stack([expert(x) for expert in self.experts], dim=1)
        return (outputs.take_along_dim(chosen[..., None], 1) * scores.softmax(1)[..., None]).sum(1)


class Twice(DenseMlp):
    """Llama's MLP, applied to its own result. It calls only kernels, so it can be recorded and replayed."""

    def __init__(self, model, index):
        super().__init__(model, index, ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")

    def __call__(self, x):
        return super().__call__(super().__call__(x))


@pytest.fixture
def mixtral(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "mixtral", replace(LLAMA, mlp=Experts, options=("num_local_experts",)))
    monkeypatch.setitem(SHAPES, "mixtral", LLAMA_LIKE | {"num_local_experts": 3})
    return write_tiny_checkpoint(tmp_path, "mixtral")


def assert_matches(folder, network):
    llm = LLM(folder, device="cpu", kv_cache_dtype="float32", max_num_batched_tokens=37)
    for prompt, result in zip(PROMPTS, llm.generate(PROMPTS, SCORED, use_tqdm=False), strict=True):
        assert_logprobs_match(network, prompt, result)


@pytest.mark.filterwarnings("ignore:running on the slow reference path")
def test_a_mixture_of_experts_matches_transformers(mixtral, monkeypatch):
    monkeypatch.setattr("upwell_engine.runtime.devices.unavailable_reason", lambda: "turned off")
    assert_matches(mixtral, load_reference(mixtral)[0])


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
def test_its_size_is_known_before_it_loads(mixtral, ranks):
    source = Source.open(mixtral)
    model = loaded(source, ranks - 1, ranks, dtype=torch.float16)
    matrices = sum(linear.packed.weight.numel() for linear in model.find(Linear))
    tables = model.embeddings.tokens.numel() + model.embeddings.head.weight.numel()
    assert source.build(ranks).weight_bytes(None) == (2 * matrices, 2 * tables)
    assert model.cache_specs == [(max(1, 2 // ranks), 16, None)] * 2
    assert model.kernel_shapes.activations == {(2 * 96 // ranks, "silu", True)}


def test_what_it_cannot_do_is_refused_by_name(mixtral):
    with pytest.raises(LoadError, match="cannot split 4 heads, 2 KV heads, 1 router, 96 MLP channels"):
        Source.open(mixtral).build(3)
    with pytest.raises(ExportError, match="layers with Experts"):
        LayeredModel(mixtral)
