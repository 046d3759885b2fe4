"""Requests for two adapters and for the base share a batch, and each gets PEFT's logprobs."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.toys import write_toy
from tests.engine.test_families import SCORED, assert_logprobs_match
from tests.export.quantize.support import sentencepiece_tokenizer
from tests.support.adapters import peft_model, write_adapter
from tests.support.checkpoints import SHAPES, load_reference, write_tiny_checkpoint
from tests.support.experts import write_mixture
from tests.support.hybrids import write_hybrid
from upwell_engine import LLM

pytestmark = pytest.mark.filterwarnings(
    "ignore:.* runs through transformers", "ignore:the KV pool holds", "ignore:running on the slow reference"
)
PROMPT = torch.randint(3, 259, (41,), generator=torch.Generator().manual_seed(0)).tolist()
EXACT = {"device": "cpu", "kv_cache_dtype": "float32", "max_num_batched_tokens": 37}


def assert_matches_peft(base, adapters, **settings):
    llm = LLM(base, lora_modules=adapters, **EXACT | settings)
    try:
        names = [*adapters, None]
        params = [replace(SCORED, lora_name=name) for name in names]
        results = llm.generate([PROMPT] * len(names), params, use_tqdm=False)
    finally:
        llm._engine.close()
    for name, result in zip(names, results, strict=True):
        network = peft_model(base, adapters[name]) if name else load_reference(base)[0]
        assert_logprobs_match(network, PROMPT, result)
    scores = torch.tensor([[each[0].logprob for each in result.prompt_logprobs[1:]] for result in results])
    assert torch.pdist(scores, torch.inf).min() > 0.01, "an adapter changes too little to be seen"


def two_adapters(base, parent, first="all-linear", second=("v_proj", "lm_head")):
    return {
        "all": write_adapter(base, parent / "all", target_modules=first),
        "some": write_adapter(base, parent / "some", 1, r=19, target_modules=list(second)),
    }


@pytest.mark.parametrize("family", SHAPES)
def test_every_dense_family(tmp_path, family):
    base = write_tiny_checkpoint(tmp_path / "base", family)
    second = {"gpt2": ["c_fc", "lm_head"], "phi3": ["qkv_proj"]}.get(family, ["v_proj", "up_proj", "lm_head"])
    assert_matches_peft(base, two_adapters(base, tmp_path, second=second))


def test_on_the_reference_kernels(tmp_path, monkeypatch, tiny_llama):
    monkeypatch.setattr("upwell_engine.runtime.devices.unavailable_reason", lambda: "turned off")
    assert_matches_peft(tiny_llama, two_adapters(tiny_llama, tmp_path))


def test_gemma4_whose_keys_are_its_values_and_whose_last_layer_shares_them(tmp_path):
    types = ["sliding_attention", "full_attention", "full_attention"]
    config = {"num_hidden_layers": 3, "layer_types": types, "num_kv_shared_layers": 1}
    base = write_tiny_checkpoint(
        tmp_path / "base", "gemma4_text", attention_k_eq_v=True, num_global_key_value_heads=1, **config
    )
    assert_matches_peft(base, two_adapters(base, tmp_path, second=["k_proj"]))


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_a_mixture_of_experts_outside_its_routed_experts(tmp_path, monkeypatch, family):
    base = write_mixture(tmp_path / "base", family)
    # Given the name of a projection, PEFT takes the routed experts' too. It can only be kept from that here.
    monkeypatch.setattr("peft.utils.transformers_weight_conversion._MOE_FUSED_TARGETS", {})
    shared = r".*\.(shared_expert\..*_proj|shared_expert_gate|[qkvo]_proj)"
    assert_matches_peft(base, two_adapters(base, tmp_path, shared))


def hybrid_adapters(parent, family, **config):
    write_hybrid(base := parent / "base", family, **config)
    linear = r".*\.(in_proj_.*|out_proj|[qkvo]_proj)"
    return str(base), two_adapters(base, parent, linear, ["q_proj", "out_proj"])


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_recurrent_layers_and_projections_that_are_stored_interleaved(tmp_path, family):
    assert_matches_peft(*hybrid_adapters(tmp_path, family))


@pytest.mark.parametrize(
    ("family", "path"),
    [("gpt2", "transformers"), ("qwen2", "transformers"), ("qwen2", "transformers-cache")],
)
def test_through_transformers(tmp_path, family, path):
    base = write_tiny_checkpoint(tmp_path / "base", family)
    adapters = two_adapters(base, tmp_path, second=["c_attn" if family == "gpt2" else "v_proj", "lm_head"])
    assert_matches_peft(base, adapters, model_impl=path)


@pytest.mark.parametrize("family", ["gpt_neox", "lfm2"])
def test_an_architecture_that_is_not_native(tmp_path, family):
    write_toy(family, tmp_path / "base")
    base = str(tmp_path / "base")
    assert_matches_peft(base, {"all": write_adapter(base, tmp_path / "all")})


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "r": 9},
        {
            "rank_pattern": {"q_proj": 2, "layers.1.mlp.up_proj": 21},
            "alpha_pattern": {r"0\.self_attn\..*": 20},
        },
        {
            "use_rslora": True,
            "rank_pattern": {"^model.layers.0.self_attn.k_proj": 1},
            "alpha_pattern": {"proj": 9},
        },
        {"target_modules": ["gate_proj"], "layers_to_transform": [1], "r": 1, "lora_alpha": 1.5},
    ],
    ids=["rsLoRA", "patterns", "both", "one layer"],
)
def test_ranks_and_scales(tmp_path, tiny_llama, options):
    assert_matches_peft(tiny_llama, {"a": write_adapter(tiny_llama, tmp_path, **options)})


@pytest.mark.parametrize("form", ["int8", "gptq", "model.gguf"])
def test_over_a_quantised_base(tmp_path, upwell_here, form):
    """A GGUF file stores the rows of Q and K in another order than the adapter has them."""
    floats = write_tiny_checkpoint(tmp_path / "floats", tokenizer=sentencepiece_tokenizer(), vocab_size=320)
    adapter, base = write_adapter(floats, tmp_path / "adapter"), tmp_path / form
    if form == "int8":
        llm = LLM(floats, quantization=form, lora_modules={"a": adapter}, device="cpu")
    else:
        (text := tmp_path / "text").write_text("Words to score. " * 20)
        done = upwell_here("quantize", floats, "-o", base, "--method", "rtn", "--bits", 8, "--text", text)
        assert done.returncode == 0, done.stderr
        llm = LLM(base, lora_modules={"a": adapter}, device="cpu")
    results = llm.generate([PROMPT] * 2, [replace(SCORED, lora_name="a"), SCORED], use_tqdm=False)
    got, plain = (
        torch.tensor([each[0].logprob for each in result.prompt_logprobs[1:]]) for result in results
    )
    with torch.no_grad():
        logits = peft_model(floats, adapter)(torch.tensor([PROMPT])).logits[0, :-1]
    expected = logits.log_softmax(1)[range(len(got)), PROMPT[1:]]
    assert got.dist(expected) < 0.1 * plain.dist(expected)


def test_an_adapter_of_a_multimodal_model_whose_vision_tower_was_not_trained(tmp_path):
    base, adapters = hybrid_adapters(tmp_path, "qwen3_5_text", wrapped=True)
    expected = LLM(base, lora_modules=adapters, **EXACT)._engine.info.adapters
    file = tmp_path / "all/adapter_model.safetensors"
    renamed = {
        key.replace(".layers.", ".language_model.layers."): each for key, each in load_file(file).items()
    }
    tower = "base_model.model.model.visual.blocks.0.attn.qkv.lora_"
    save_file(renamed | {f"{tower}A.weight": torch.ones(4, 16), f"{tower}B.weight": torch.zeros(48, 4)}, file)
    assert LLM(base, lora_modules=adapters, **EXACT)._engine.info.adapters == expected


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_next"])
def test_on_two_ranks(tmp_path, family):
    if family == "qwen3_next":
        base, adapters = hybrid_adapters(tmp_path, family, linear_num_key_heads=2)
    else:
        base = write_tiny_checkpoint(tmp_path / "base", family, num_key_value_heads=1 + (family == "phi3"))
        adapters = two_adapters(base, tmp_path, second=["o_proj", "lm_head"])
    assert_matches_peft(base, adapters, tensor_parallel_size=2)
