"""What the writers store. The engine's readers share no code with them."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Regex, pre_tokenizers

from tests.export.quantize.support import (
    FAMILIES,
    divergences,
    merging_tokenizer,
    prose,
    sentencepiece_tokenizer,
    tiny,
)
from tests.support.checkpoints import CHAT_TEMPLATE, byte_tokenizer
from upwell_engine.checkpoints.source import Source
from upwell_export.compression.layers import LayeredModel
from upwell_export.errors import ExportError
from upwell_export.quantize.folders import FolderWriter
from upwell_export.quantize.grid import Rounded, Scheme
from upwell_export.quantize.pipeline import quantize

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPES = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": LLAMA3_ROPE | {"original_max_position_embeddings": 32},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
}
SAME_MODEL_KL = 2e-3


def field(path, key):
    return gguf.GGUFReader(path).get_field(key).contents()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_at_8_bits_is_the_same_model(checkpoint, family, texts, tmp_path):
    methods = {"gptq": "gptq", "awq": "awq", "awq.gguf": "awq"}
    results = [
        quantize(checkpoint(family), tmp_path / name, method=method, bits=8, calibration=texts[0], samples=4)
        for name, method in methods.items()
    ]
    assert [result.format for result in results] == ["GPTQ format", "GPTQ format", "GGUF Q8_0"]
    assert max(divergences(checkpoint(family), [each.output for each in results], texts[1])) < SAME_MODEL_KL
    # An adapter of the original fits all but AWQ's results, whatever their format.
    assert [Source.open(str(each.output)).checkpoint.algorithm for each in results] == [*methods.values()]


@pytest.mark.parametrize(
    ("symmetric", "expected"),
    [
        # Eight inputs of one output to a word, and zero points less one.
        (True, {"qweight": ((1, 0), 0xFEDCBA98), "qzeros": ((0, 0), 0x76543210)}),
        # Eight outputs of one input to a word, the even ones first.
        (False, {"qweight": ((1, 0), 0x86427531), "qzeros": ((0, 0), 0x86427531)}),
    ],
)
def test_words_are_packed_as_the_formats_say(checkpoint, tmp_path, symmetric, expected):
    model = LayeredModel(checkpoint("llama"))
    codes = ((torch.arange(64)[:, None] + torch.arange(96)) % 16).to(torch.uint8)
    matrix = Rounded(codes, torch.ones(64, 3).half(), codes[:, :3] % 8 + 1)
    writer = FolderWriter(tmp_path, model, Scheme(4, 32, symmetric))
    writer.add(model.layer(0), {"mlp.down_proj": matrix})
    writer.finish("rtn")
    stored = load_file(tmp_path / "model.safetensors")
    for kind, (place, word) in expected.items():
        assert stored[f"model.layers.0.mlp.down_proj.{kind}"][place].item() % 2**32 == word
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert settings["quant_method"] == ("gptq" if symmetric else "awq")


@pytest.mark.parametrize("bits", [4, 8])
def test_plain_rounding_gives_what_the_gguf_library_gives(checkpoint, tmp_path, bits):
    summary = quantize(checkpoint("llama"), tmp_path / "model.gguf", method="rtn", bits=bits)
    assert summary.bits_per_weight == bits + 0.5
    stored = {each.name: each for each in gguf.GGUFReader(summary.output).tensors}["blk.1.ffn_down.weight"]
    weight = LayeredModel(checkpoint("llama")).layer(1).tensors["mlp.down_proj.weight"].numpy()
    expected = gguf.dequantize(gguf.quantize(weight, stored.tensor_type), stored.tensor_type)
    assert stored.tensor_type.name == f"Q{bits}_0"
    # The library rounds against a scale that is not yet float16, so near ties may fall the other way.
    assert np.mean(gguf.dequantize(stored.data, stored.tensor_type) == expected) > 0.98


@pytest.mark.parametrize("rope", ROPES)
def test_a_gguf_keeps_scaled_rope_and_biases(tmp_path, texts, rope):
    parameters = ROPES[rope] | {"rope_theta": 500.0}
    source = tiny(tmp_path / "source", rope_parameters=parameters, attention_bias=True, mlp_bias=True)
    result = quantize(source, tmp_path / "model.gguf", method="rtn", bits=8).output
    assert divergences(source, [result], texts[1])[0] < SAME_MODEL_KL


def test_a_gguf_has_the_tokenizer_the_template_and_every_end_token(tmp_path):
    splitter = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    source = tiny(
        tmp_path / "source", tokenizer=merging_tokenizer(splitter), vocab_size=288, eos_token_id=[2, 0]
    )
    path = quantize(source, tmp_path / "model.gguf", method="rtn").output
    assert field(path, "tokenizer.ggml.pre") == "smollm"
    ours, theirs, text = Source.open(str(path)), Source.open(source), f"{prose(20)}  12 é<|end|>"
    assert ours.tokenizer.encode(text) == theirs.tokenizer.encode(text)
    assert ours.tokenizer.chat_template == CHAT_TEMPLATE
    assert ours.model.eos_token_ids == {0, 2}


def test_a_gguf_has_a_sentencepiece_tokenizer(tmp_path):
    source = tiny(tmp_path / "source", tokenizer=sentencepiece_tokenizer())
    path = quantize(source, tmp_path / "model.gguf", method="rtn").output
    ours, theirs, text = Source.open(str(path)), Source.open(source), f"{prose(30)} é"
    assert field(path, "tokenizer.ggml.model") == "llama"
    assert ours.tokenizer.encode(text) == theirs.tokenizer.encode(text)
    assert ours.tokenizer.decode(ours.tokenizer.encode(text)) == text


def test_a_sliding_window_becomes_the_ggufs_context(checkpoint, tmp_path):
    summary = quantize(checkpoint("mistral"), tmp_path / "model.gguf", method="rtn")
    assert field(summary.output, "llama.context_length") == 24
    assert "24 tokens, not 128" in str(summary)


def unusual_splitter():
    split = pre_tokenizers.Split(Regex(r"\s+"), "merged_with_next")
    return merging_tokenizer(
        pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    )


@pytest.mark.parametrize(
    ("family", "config", "cause"),
    [
        ("llama", {"hidden_act": "relu"}, "activation relu"),
        ("llama", {"intermediate_size": 80}, "down_proj has 80 inputs"),
        ("llama", {"rope_parameters": ROPES["yarn"] | {"beta_fast": 16.0, "rope_theta": 1e4}}, "beta_fast"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "attention that is scaled"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("llama", {"tokenizer": byte_tokenizer}, "no merges"),
        ("llama", {"tokenizer": unusual_splitter}, "splits text unlike"),
    ],
)
def test_what_gguf_cannot_say_is_refused_before_calibration(tmp_path, family, config, cause):
    made = {key: value() if callable(value) else value for key, value in config.items()}
    source = tiny(tmp_path / "source", family, **made)
    with pytest.raises(ExportError, match=cause):
        quantize(source, tmp_path / "model.gguf", calibration=tmp_path / "never-read.txt")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
