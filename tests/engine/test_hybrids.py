"""Qwen3-Next and Qwen3.5 against transformers, and their recurrent state through the whole engine."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.test_families import SCORED, YARN, assert_logprobs_match
from tests.engine.test_same_tokens import alone_and_cold
from tests.support.engines import Driver, random_request, run_in_a_crowd, steady_clock
from tests.support.hybrids import HYBRIDS, write_hybrid
from upwell_engine import LLM
from upwell_engine.errors import LoadError, NotNative
from upwell_engine.loading import load_engine
from upwell_engine.models.config import read_architecture
from upwell_engine.models.decoder import Decoder
from upwell_engine.settings import EngineSettings
from upwell_export.compression.layers import LayeredModel
from upwell_export.errors import ExportError

MROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
VARIANTS = {
    "qwen3.5": ("qwen3_5_text", {"tie_word_embeddings": True}),
    "qwen3.5, wrapped, yarn": ("qwen3_5_text", {"wrapped": True, "rope_parameters": YARN | MROPE}),
    "qwen3.5, odd sizes, biases": (
        "qwen3_5_text",
        {
            "layer_types": ["linear_attention", "linear_attention", "full_attention"],
            "linear_num_value_heads": 6,
            "linear_value_head_dim": 10,
            "linear_conv_kernel_dim": 3,
            "attention_bias": True,
        },
    ),
    "qwen3.5 with experts, wrapped": ("qwen3_5_moe_text", {"wrapped": True}),
    "qwen3-next, one dense layer": ("qwen3_next", {"mlp_only_layers": [1], "norm_topk_prob": False}),
}
# Rounding transformers' own weights and activations to int8 gives 0.07. The logprobs spread by 1.2.
INT8_ERROR = 0.2
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 2, "max_tokens": 12}


def assert_matches(folder, network, kernels_are_native=True, **settings):
    llm = LLM(folder, device="cpu", kv_cache_dtype="float32", max_num_batched_tokens=37, **settings)
    try:
        assert (llm._engine.info.kernels != "reference") == kernels_are_native
        prompts = [torch.randint(259, (length,)).tolist() for length in (1, 16, 75)]
        for prompt, result in zip(prompts, llm.generate(prompts, SCORED, use_tqdm=False), strict=True):
            assert_logprobs_match(network, prompt, result)
    finally:
        llm._engine.close()


def rewrite(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


def reconfigure(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_matches_transformers(tmp_path, variant):
    family, config = VARIANTS[variant]
    network = write_hybrid(tmp_path, family, **config)
    rewrite(tmp_path, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(64, 128)})
    assert_matches(tmp_path, network)


@pytest.mark.filterwarnings("ignore:running on the slow reference path")
def test_on_the_reference_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr("upwell_engine.runtime.devices.unavailable_reason", lambda: "turned off")
    assert_matches(tmp_path, write_hybrid(tmp_path), kernels_are_native=False)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "key_heads"), [("qwen3_5_text", 1), ("qwen3_next", 2)])
def test_on_two_ranks(tmp_path, family, key_heads):
    network = write_hybrid(tmp_path, family, linear_num_key_heads=key_heads)
    assert_matches(tmp_path, network, tensor_parallel_size=2)


@pytest.mark.parametrize(("family", "kept"), [("qwen3_5_text", "in_proj_z"), ("qwen3_next", "in_proj_ba")])
def test_a_packed_checkpoint_in_which_some_projections_stay_floats(tmp_path, monkeypatch, family, kept):
    network = write_hybrid(tmp_path, family)

    def pack(tensors):
        for name in [name for name in tensors if "attn." in name and "proj" in name and kept not in name]:
            scales = tensors[name].abs().amax(dim=1, keepdim=True) / 127
            codes = (tensors[name] / scales).round()
            network.get_parameter(name).data = codes * scales
            tensors |= {name: codes.to(torch.int8), f"{name}_scale": scales}
        return tensors

    rewrite(tmp_path, pack)
    groups = {"all": {"weights": {"num_bits": 8, "strategy": "channel"}}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    reconfigure(tmp_path, quantization_config=settings)
    assert logprob_error(tmp_path, network) < INT8_ERROR
    # The native kernels round activations, and the reference's do not.
    monkeypatch.setattr("upwell_engine.runtime.devices.unavailable_reason", lambda: "turned off")
    with pytest.warns(match="slow reference path"):
        assert_matches(tmp_path, network, kernels_are_native=False)


def test_quantised_as_it_loads(tmp_path):
    assert 0.002 < logprob_error(tmp_path, write_hybrid(tmp_path), quantization="int8") < INT8_ERROR


def logprob_error(folder, network, **settings):
    prompt = list(range(3, 259, 3))
    (result,) = LLM(folder, device="cpu", **settings).generate([prompt], SCORED, use_tqdm=False)
    expected = (
        network(torch.tensor([prompt])).logits[0].log_softmax(dim=1)[range(len(prompt) - 1), prompt[1:]]
    )
    return (torch.tensor([each[0].logprob for each in result.prompt_logprobs[1:]]) - expected).abs().mean()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_hybrid(folder := tmp_path_factory.mktemp("hybrid"))
    return folder


def start(folder, **settings):
    engine = load_engine(EngineSettings(model=str(folder), device="cpu", **settings))
    assert engine.info.kernels != "reference", "the native kernels are not built"
    return engine


def cold(folder, prompt, **params):
    return Driver(start(folder)).run(prompt, **params)


def test_a_one_token_chunk_in_a_slot_that_another_has_left_starts_at_zero(folder):
    driver = Driver(start(folder, max_num_seqs=1, max_num_batched_tokens=1))
    for prompt in [9] * 20, [7], [8, 5, 6]:
        assert driver.run(prompt, **GREEDY) == cold(folder, prompt, **GREEDY)


def test_a_repeated_prefix_is_a_hit_and_pages_without_a_state_are_not(folder):
    engine, rng = start(folder), random.Random(0)
    driver, prefix = Driver(engine), [rng.randrange(259) for _ in range(480)]

    def hit(prompt):
        before = engine.stats().prefix_cache_hit_tokens
        assert driver.run(prompt, **GREEDY) == cold(folder, prompt, **GREEDY)
        return engine.stats().prefix_cache_hit_tokens - before

    assert hit([*prefix, 5]) == 0
    assert hit([*prefix, 6, 7]) == 480
    # Its three pages are cached, but no step ended there.
    assert hit([*prefix[:48], 5]) < 48


@pytest.mark.parametrize(
    "params", [{"n": 3, "seed": 1, "logprobs": 1}, {"num_beams": 3, "n": 3}], ids=["fork", "beams"]
)
def test_forks_carry_the_state(tmp_path, params):
    network, prompt = write_hybrid(tmp_path), list(range(3, 24))
    answer = Driver(start(tmp_path, kv_cache_dtype="float32")).run(
        prompt, max_tokens=9, ignore_eos=True, **params
    )
    assert len({tuple(tokens) for tokens in answer.tokens.values()}) > 1
    for index, tokens in answer.tokens.items():
        rows = network(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :].log_softmax(dim=1)
        assert answer.endings[index][1] == pytest.approx(rows[range(9), tokens].sum().item(), abs=2e-3)


def test_accepted_and_rejected_drafts_give_the_plain_tokens(folder, tmp_path):
    """The draft model is the same but for one layer, so it is often right."""
    write_hybrid(tmp_path)
    name = "model.layers.2.mlp.down_proj.weight"
    rewrite(tmp_path, lambda tensors: tensors | {name: tensors[name] * 0.7})
    engine, params = start(folder, speculative=str(tmp_path)), GREEDY | {"max_tokens": 60}
    engine._speculator._clock = steady_clock()
    assert Driver(engine).run([4, 5, 6], **params) == cold(folder, [4, 5, 6], **params)
    assert 0 < engine.stats().accepted_draft_tokens < engine.stats().drafted_tokens


@pytest.mark.parametrize(("family", "quantization"), [*zip(HYBRIDS, [None, "int8", "int4"], strict=True)])
def test_the_same_bits_in_any_crowd(folder, tmp_path, family, quantization):
    write_hybrid(tmp_path, family, dtype=torch.bfloat16)
    solo = start(tmp_path, quantization=quantization)
    crowded = start(
        tmp_path,
        quantization=quantization,
        num_kv_blocks=9,
        max_num_batched_tokens=13,
        speculative=str(folder),
    )
    crowded._speculator._clock = steady_clock()
    for seed in range(2):
        rng = random.Random(seed)
        stems = [[rng.randrange(259) for _ in range(70)] for _ in range(2)]
        requests = [random_request(rng, 259, stems) for _ in range(12)]
        for index, answer in run_in_a_crowd(crowded, requests, rng).items():
            assert answer == alone_and_cold(solo, *requests[index]), (seed, requests[index])
    stats = crowded.stats()
    assert min(stats.preemptions, stats.prefix_cache_hit_tokens, stats.drafted_tokens) > 0
    assert solo.stats().prefix_cache_hit_tokens == 0


def test_what_it_cannot_do_is_refused_by_name(tmp_path):
    write_hybrid(tmp_path, linear_num_key_heads=3, linear_num_value_heads=6)
    with pytest.raises(LoadError, match="cannot split 3 linear key heads, 6 linear value heads"):
        Decoder(read_architecture(tmp_path), 2)
    with pytest.raises(ExportError, match="GatedDeltaNet"):
        LayeredModel(str(tmp_path))
    reconfigure(tmp_path, hidden_act="gelu")
    with pytest.raises(NotNative, match="hidden_act"):
        read_architecture(tmp_path)
