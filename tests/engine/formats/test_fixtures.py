"""Checkpoints that other people's tools wrote, against the logits of those tools' own weights."""

import pytest
import torch

from tests.support.foreign import copy_fixture, error_against_maker
from tests.support.models import loaded
from tests.support.serving import serve
from upwell_client import Client
from upwell_engine import LLM, SamplingParams
from upwell_engine.checkpoints.source import Source
from upwell_engine.runtime import devices

# What the engine calls each, and the bits that it holds down_proj's codes in.
FIXTURES = {
    "auto-round-awq": ("awq-int4", 4),
    "auto-round-gptq": ("gptq-int4", 4),
    "auto-round-gptq-3bit": ("gptq-int3", 4),
    "llama-quantize": ("Q4_K_M", 8),
    "llm-compressor-fp8": ("compressed-tensors-float8", None),
    "llm-compressor-packed": ("compressed-tensors-int4-int8", 4),
    "llm-compressor-w8a8": ("compressed-tensors-int8", 8),
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ON_CPU = {"device": "cpu", "kv_cache_dtype": "float32"}


@pytest.mark.parametrize("name", FIXTURES)
def test_it_stays_quantised_and_gives_its_makers_logits(name, tmp_path, monkeypatch):
    path = copy_fixture(name, tmp_path)
    source = Source.open(str(path))
    held = loaded(source).layers[0].mlp.down.packed.weight
    assert (source.checkpoint.quantization, getattr(held, "bits", None)) == FIXTURES[name]
    # The native kernels round activations to 8 bits, and the reference ones do not.
    assert error_against_maker(name, path, **ON_CPU) < 0.04
    monkeypatch.setattr(devices, "unavailable_reason", lambda: "this test asks for the reference")
    assert error_against_maker(name, path, **ON_CPU) < 0.002


@pytest.mark.parametrize(
    ("name", "logged"),
    [
        ("auto-round-awq", []),
        ("auto-round-gptq-3bit", ["converted 7 matrices from 3-bit to 4-bit codes, exactly: 0.02 MiB"]),
        (
            "llm-compressor-fp8",
            ["converted 7 matrices from FP8 to float32: 0.14 MiB in memory, not 0.04 MiB"],
        ),
    ],
)
def test_a_conversion_is_logged_with_its_cost(name, logged, tmp_path):
    warnings = LLM(copy_fixture(name, tmp_path), **ON_CPU)._engine.info.warnings
    assert [line[: len(start)] for line, start in zip(warnings, logged, strict=True)] == logged


def test_quantization_rounds_only_what_is_in_floats(tmp_path):
    path = copy_fixture("llm-compressor-w8a8", tmp_path)
    (warning,) = LLM(path, quantization="int4", **ON_CPU)._engine.info.warnings
    assert "compressed-tensors-int8 already" in warning
    assert error_against_maker("llm-compressor-w8a8", path, quantization="int4", **ON_CPU) < 0.04


@pytest.mark.parametrize("name", ["llama-quantize", "auto-round-awq"])
def test_two_ranks_hold_the_same_weights_between_them(name, tmp_path):
    source = Source.open(str(copy_fixture(name, tmp_path)))
    whole, ranks = loaded(source), [loaded(source, rank, 2) for rank in (0, 1)]
    halves = [rank.layers[0].mlp.down.packed.weight.dense() for rank in ranks]
    assert torch.equal(torch.cat(halves, dim=1), whole.layers[0].mlp.down.packed.weight.dense())
    tokens = torch.cat([rank.embeddings.tokens[:] for rank in ranks])
    assert torch.equal(tokens[: source.model.vocab_size], whole.embeddings.tokens[:])


def test_a_gguf_file_is_served_by_a_relative_path_with_the_tokens_of_any_batch(tmp_path):
    path, greedy = copy_fixture("llama-quantize", tmp_path), {"temperature": 0, "ignore_eos": True}
    prompts = ["about a table", "b", "a longer prompt than the others"]
    together = LLM(path, device="cpu").generate(prompts, SamplingParams(max_tokens=12, **greedy))
    with (
        serve(path.name, "--device=cpu", models=["llm"], cwd=path.parent) as server,
        Client(server.grpc_url) as client,
    ):
        alone = [client.generate(prompt, max_tokens=12, **greedy).token_ids for prompt in prompts]
        assert (
            "converted 1 matrix from Q5_0 to 8-bit codes, exactly: 0.07 MiB in memory, not 0.04 MiB"
            in server.log
        )
    assert alone == [result.outputs[0].token_ids for result in together]
