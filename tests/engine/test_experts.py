"""Mixtures of experts against transformers, as each kind of checkpoint stores them."""

import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.engine.test_families import SCORED
from tests.engine.test_parts import PROMPTS, assert_matches
from tests.engine.test_same_tokens import check_on_real_kernels
from tests.support.checkpoints import load_reference
from tests.support.experts import CONFIGS, rewrite, write_mixture
from tests.support.models import loaded
from upwell_engine import LLM
from upwell_engine.checkpoints.source import Source
from upwell_engine.errors import LoadError
from upwell_engine.kernels.quantization import Quantized
from upwell_engine.kernels.reference import ReferenceKernels
from upwell_engine.models.experts import Experts, Router
from upwell_engine.models.linear import Linear
from upwell_export.compression.layers import LayeredModel
from upwell_export.errors import ExportError

pytestmark = pytest.mark.filterwarnings("ignore:running on the slow reference path")
VARIANTS = {
    **{family: (family, {}) for family in CONFIGS},
    "qwen3_moe, a dense layer, not normalised": (
        "qwen3_moe",
        {"mlp_only_layers": [0], "norm_topk_prob": False},
    ),
    "qwen2_moe, every other layer": ("qwen2_moe", {"decoder_sparse_step": 2, "qkv_bias": False}),
}


@pytest.fixture
def on_the_reference(monkeypatch):
    return lambda: monkeypatch.setattr("upwell_engine.runtime.devices.unavailable_reason", lambda: "off")


def typical_error(folder, network):
    """The median, since a rounded activation now and then tips a token to another expert."""
    (result,) = LLM(folder, device="cpu").generate(PROMPTS[1:], SCORED, use_tqdm=False)
    with torch.no_grad():
        expected = network(torch.tensor(PROMPTS[1:])).logits[0].log_softmax(1)
    pairs = zip(expected, result.prompt_logprobs[1:], strict=False)
    return torch.stack([row[first.token_id] - first.logprob for row, (first, *_) in pairs]).abs().median()


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_matches_transformers(tmp_path, on_the_reference, variant):
    family, config = VARIANTS[variant]
    folder = write_mixture(tmp_path, family, **config)
    network, _ = load_reference(folder)
    assert_matches(folder, network)
    on_the_reference()
    assert_matches(folder, network)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_may_be_stored_stacked(tmp_path, family):
    network, _ = load_reference(write_mixture(tmp_path, family))
    assert "layers.0.mlp.experts.gate_up_proj" not in Source.open(str(tmp_path)).checkpoint
    rewrite(tmp_path, lambda tensors: (tensors.clear(), tensors.update(network.state_dict())))
    assert "layers.0.mlp.experts.gate_up_proj" in Source.open(str(tmp_path)).checkpoint
    assert_matches(tmp_path, network)


@pytest.mark.filterwarnings("ignore:converted 4 matrices")
@pytest.mark.parametrize("left_in_floats", [None, "experts.1."])
def test_a_packed_checkpoint(tmp_path, on_the_reference, left_in_floats):
    folder, packed = write_mixture(tmp_path / "floats", "qwen2_moe"), {}

    def round_experts(tensors):
        for name in [each for each in tensors if ".experts." in each]:
            if not (left_in_floats and left_in_floats in name):
                scale = tensors[name].abs().amax(1, keepdim=True) / 127
                packed[name], packed[f"{name}_scale"] = (tensors[name] / scale).round().to(torch.int8), scale
                tensors[name] = packed[name] * scale

    rewrite(folder, round_experts)
    network, folder = load_reference(folder)[0], str(shutil.copytree(folder, tmp_path / "packed"))
    groups = {"all": {"weights": {"num_bits": 8, "type": "int", "strategy": "channel"}}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    rewrite(folder, lambda tensors: tensors.update(packed), quantization_config=settings)
    source = Source.open(folder)
    weights = [each.packed.down.weight for each in loaded(source, 1, 2).find(Experts)]
    assert [isinstance(each, Quantized) for each in weights] == [not left_in_floats] * 2
    assert len(source.checkpoint.conversions()) == bool(left_in_floats)
    assert typical_error(folder, network) < 0.02
    on_the_reference()
    assert_matches(folder, network)


def test_mxfp4(tmp_path, on_the_reference):
    folder, packed = write_mixture(tmp_path / "floats", "gpt_oss"), {}

    def draw_experts(tensors):
        for name in [each for each in tensors if re.search(r"experts\.\w+_proj$", each)]:
            count, inputs, outputs = tensors[name].shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
            packed.update({name: None, f"{name}_blocks": blocks, f"{name}_scales": scales})
            tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    def pack(tensors):
        for name, tensor in packed.items():
            tensors.pop(name) if tensor is None else tensors.update({name: tensor})

    rewrite(folder, draw_experts)
    network, folder = load_reference(folder)[0], str(shutil.copytree(folder, tmp_path / "packed"))
    rewrite(folder, pack, quantization_config={"quant_method": "mxfp4"})
    # Each of two ranks gets a group and a half.
    for each in loaded(Source.open(folder), 1, 2).find(Experts):
        assert each.packed.up.weight.nbytes == 5 * 96 * 64 * 4.5 / 8
        assert each.packed.down.weight.float4
    assert typical_error(folder, network) < 0.02
    on_the_reference()
    assert_matches(folder, network)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen2_moe"])
def test_the_ranks_shares_add_up_to_the_whole(tmp_path, monkeypatch, family):
    monkeypatch.setattr("upwell_engine.parallel.group.Group.sum", lambda _, x: x)
    source, x = Source.open(write_mixture(tmp_path, family)), torch.randn(9, 64)
    shares = [loaded(source, rank, 4).layers[0].mlp(x) for rank in range(4)]
    torch.testing.assert_close(sum(shares), loaded(source).layers[0].mlp(x))


@pytest.mark.parametrize(("family", "quantization"), [("qwen2_moe", "int8"), ("gpt_oss", None)])
def test_the_same_tokens_under_any_load(tmp_path, family, quantization):
    check_on_real_kernels(write_mixture(tmp_path, family), 259, 12, range(2), quantization=quantization)


@pytest.mark.parametrize("ranks", [1, 2])
def test_its_size_is_known_before_it_loads_and_its_router_is_never_quantised(tmp_path, ranks):
    source = Source.open(write_mixture(tmp_path, "qwen2_moe"))
    model = loaded(source, ranks - 1, ranks, ReferenceKernels(quantization="fp8"), torch.float16)
    packed = [each.packed for each in model.find(Linear)]
    sides = [side for each in packed for side in ([each.up, each.down] if hasattr(each, "up") else [each])]
    routers = [each.packed.weight for each in model.find(Router)]
    assert {each.dtype for each in routers} == {torch.float16}
    matrices = sum(side.weight.shape[0] * side.weight.shape[1] for side in sides)
    rest = 2 * model.embeddings.rows * 64 + sum(each.numel() for each in routers)
    assert source.build(ranks).weight_bytes(None) == (2 * matrices, 2 * rest)


def test_what_cannot_be_done_is_refused_in_a_line(tmp_path):
    folder = write_mixture(tmp_path, "mixtral")
    with pytest.raises(LoadError, match="cannot split 4 heads, 2 KV heads, 96 channels of an expert"):
        Source.open(folder).build(3)
    with pytest.raises(ExportError, match="cannot compress or compare"):
        LayeredModel(folder)
    rewrite(folder, lambda tensors: tensors.pop("model.layers.1.block_sparse_moe.experts.2.w3.weight"))
    with pytest.raises(LoadError, match=r"lacks the tensor layers\.1\.block_sparse_moe\.experts\.2\.w3"):
        loaded(Source.open(folder))
    rewrite(folder, lambda _: None, num_experts_per_tok=4)
    with pytest.raises(LoadError, match="gives a token 4 of 3 experts"):
        Source.open(folder).build()


@pytest.mark.parametrize("padding", [0, 1])
def test_a_files_header_is_read_once_however_many_experts_it_has(tmp_path, padding):
    file = Path(write_mixture(tmp_path, "qwen3_moe")) / "model.safetensors"
    expected, content = {name: each.clone() for name, each in load_file(file).items()}, file.read_bytes()
    # Early writers did not align the tensors.
    size = int.from_bytes(content[:8], "little")
    header = content[8 : 8 + size] + b" " * padding
    file.write_bytes(len(header).to_bytes(8, "little") + header + content[8 + size :])
    with mock.patch("upwell_engine.checkpoints.checkpoint.safe_open", wraps=safe_open) as opened:
        checkpoint = Source.open(str(tmp_path)).checkpoint
        for name, tensor in expected.items():
            assert torch.equal(checkpoint.read(name.removeprefix("model."), *tensor.shape), tensor)
    assert opened.call_count == 1
