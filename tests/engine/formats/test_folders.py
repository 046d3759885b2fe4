"""Variants of GPTQ, AWQ and compressed-tensors folders: those that load, and those that are refused."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.foreign import copy_fixture, error_against_maker
from tests.support.models import loaded
from upwell_engine import LLM
from upwell_engine.checkpoints.source import Source
from upwell_engine.errors import LoadError

GPTQ, AWQ, COMPRESSED = "auto-round-gptq", "auto-round-awq", "llm-compressor-packed"
DOWN = "model.layers.0.mlp.down_proj"


def change_settings(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))


def change_tensors(folder, **changes):
    """Of one layer. None removes a tensor."""
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensors |= {f"{DOWN}.{kind}": tensor for kind, tensor in changes.items()}
    save_file(
        {name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors"
    )


def weights(**options):
    return {"config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 32} | options}}}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        (GPTQ, {"quant_method": "hqq"}, "quant_method to 'hqq'.*gptq, awq, compressed-tensors"),
        (GPTQ, {"quant_method": ["gptq"]}, "quant_method"),
        (GPTQ, {"checkpoint_format": "marlin"}, "checkpoint_format to 'marlin'"),
        (GPTQ, {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ, {"bits": 5}, "bits to 5"),
        (GPTQ, {"bits": 8}, r"q_proj.qweight is \[8, 64\], but the config implies \[16, 64\]"),
        (GPTQ, {"group_size": 0}, "group_size to 0"),
        (GPTQ, {"group_size": 16}, "q_proj.qzeros"),
        (GPTQ, {"dynamic": {"-:.*k_proj": {"bits": 16}, "+:.*up_proj": {"bits": 8}}}, "dynamic to .*up_proj"),
        (GPTQ, {"dynamic": {".*q_proj": {"bits": 4}, ".*o_proj": {"group_size": 64}}}, "dynamic to .*o_proj"),
        (AWQ, {"version": "GEMV"}, "version to 'gemv'"),
        (AWQ, {"backend": "llm-awq"}, "llm-awq"),
        (AWQ, {"bits": 8}, "bits to 8"),
        (COMPRESSED, {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        (COMPRESSED, {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (COMPRESSED, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (COMPRESSED, {"config_groups": None}, "config_groups"),
        (COMPRESSED, weights(strategy="tensor_group"), "tensor_group"),
        (COMPRESSED, weights(num_bits=3), "num_bits to 3"),
        (COMPRESSED, weights(), "v_proj.weight_packed .* fits none"),
    ],
)
def test_an_unknown_variant_is_refused_by_name(tmp_path, name, changes, named):
    folder = copy_fixture(name, tmp_path)
    change_settings(folder, **changes)
    with pytest.raises(LoadError, match=named):
        LLM(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"qzeros": None}, "lacks the tensor layers.0.mlp.down_proj.qzeros"),
        ({"qweight": torch.zeros(16, 64)}, "qweight is F32"),
        ({"g_idx": torch.full([128], 9).int()}, "g_idx of layers.0.mlp.down_proj"),
        ({"bias": torch.ones(64)}, "cannot use: layers.0.mlp.down_proj.bias"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, changes, named):
    folder = copy_fixture(GPTQ, tmp_path)
    change_tensors(folder, **changes)
    with pytest.raises(LoadError, match=named):
        LLM(folder)


def test_a_truncated_file_is_named(tmp_path):
    file = copy_fixture(AWQ, tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(LoadError, match=r"model\.safetensors is missing, cut short"):
        LLM(file.parent)


def test_an_early_autogptq_folder_has_its_settings_apart_and_biases_of_zeros(tmp_path):
    folder = copy_fixture(GPTQ, tmp_path)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "desc_act": false}')
    change_tensors(folder, bias=torch.zeros(64), g_idx=None)
    assert error_against_maker(GPTQ, folder, device="cpu") < 0.04


@pytest.mark.parametrize(("format", "word"), [("gptq_v2", 0x765432F0), ("gptq", 0x765432F0 - 0x11111111)])
def test_both_formats_can_hold_a_zero_point_of_0(tmp_path, format, word):
    folder = copy_fixture(GPTQ, tmp_path)
    change_settings(folder, checkpoint_format=format)
    codes, zeros = torch.zeros(16, 64).int(), torch.full([4, 8], word, dtype=torch.int32)
    change_tensors(folder, qweight=codes, qzeros=zeros, scales=torch.ones(4, 64).half())
    weight = Source.open(str(folder)).checkpoint.read("layers.0.mlp.down_proj.weight", 64, 128)
    assert weight[:8, 0].tolist() == [0, -15, -2, -3, -4, -5, -6, -7]


def test_act_order_gives_each_input_its_own_group_and_is_split_in_floats(tmp_path):
    folder, generator = copy_fixture(GPTQ, tmp_path), torch.Generator().manual_seed(0)
    stored = load_file(folder / "model.safetensors")
    codes = (stored[f"{DOWN}.qweight"][:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1)
    groups = torch.randperm(128, generator=generator) // 32
    expected = ((codes - 8) * stored[f"{DOWN}.scales"].float()[groups]).T
    change_tensors(folder, g_idx=groups.int())
    source = Source.open(str(folder))

    def held(rank, ranks):
        return loaded(source, rank, ranks).layers[0].mlp.down.packed.weight

    assert torch.equal(held(0, 1).dense(), expected)
    assert source.checkpoint.conversions() == []
    assert torch.equal(held(1, 2), expected[:, 64:])
    assert "1 matrix from codes to float32, since ranks" in source.checkpoint.conversions()[0]
