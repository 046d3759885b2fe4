"""Each family against transformers, on the native and the reference kernels."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import (
    DISTILGPT2,
    SHAPES,
    SMOLLM,
    byte_tokenizer,
    load_reference,
    write_tiny_checkpoint,
)
from tests.support.models import loaded
from upwell_engine import LLM, SamplingParams
from upwell_engine.checkpoints.source import Source
from upwell_engine.errors import NotNative
from upwell_engine.kernels.gpu.samples import Samples
from upwell_engine.kernels.reference import ReferenceKernels
from upwell_engine.models.config import read_architecture
from upwell_engine.parallel.group import Group
from upwell_export.compression.layers import LayeredModel
from upwell_export.errors import ExportError

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 512}
LONGROPE = {
    "original_max_position_embeddings": 96,
    "partial_rotary_factor": 0.75,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
        "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
    },
}
SHARING = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "rms_norm_eps": 0.01,
}
VARIANTS = {
    "llama, grouped heads": ("llama", {}),
    "llama, one KV head": ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "llama, all heads, biases": (
        "llama",
        {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True},
    ),
    "llama 3 rope, sharded": ("llama", {"rope_parameters": LLAMA3_ROPE, "max_shard_size": "60KB"}),
    "llama, linear rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    ),
    "llama, bfloat16": ("llama", {"dtype": torch.bfloat16, "hidden_act": "gelu"}),
    "mistral, window": ("mistral", {"dtype": torch.float16}),
    "qwen2": ("qwen2", {"vocab_size": 300}),
    "qwen2, one layer windowed": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen3, yarn": ("qwen3", {"rope_parameters": YARN}),
    "qwen2, a window that no layer has": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "layer_types": ["full_attention"] * 2},
    ),
    "llama, a window that no layer has": (
        "llama",
        {"sliding_window": 9, "layer_types": ["full_attention"] * 2},
    ),
    "llama, auto_map": ("llama", {"auto_map": {"AutoModel": "own.Model"}}),
    "ministral": ("ministral", {}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {"rms_norm_eps": 0.01}),
    "gemma3": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma4, shared pages": ("gemma4_text", SHARING),
    "gemma4, keys as values": (
        "gemma4_text",
        {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "gemma4, experts": (
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "granite": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granite4": ("granitemoehybrid", {}),
    "granite4, no rope": ("granitemoehybrid", {"position_embedding_type": "nope"}),
    "olmo2": ("olmo2", {"attention_bias": True}),
    "olmo3, yarn": ("olmo3", {"rope_scaling": YARN}),
    "phi3, window": ("phi3", {"sliding_window": 24}),
    "phi4, partial longrope": ("phi3", LONGROPE),
    "smollm3": ("smollm3", {}),
    "gpt2": ("gpt2", {}),
    "gpt2, other options": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
}


def reference_logits(network, ids):
    with torch.no_grad():
        return network(torch.tensor([ids])).logits[0]


def assert_logprobs_match(network, prompt, result):
    ids = prompt + result.outputs[0].token_ids
    expected = reference_logits(network, ids).log_softmax(dim=1)
    assert result.prompt_logprobs[0] is None
    positions = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    assert [position[0].token_id for position in positions] == ids[1:]
    for row, position in zip(expected, positions, strict=False):
        for entry in position:
            assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-3)
            assert (row > entry.logprob + 1e-3).sum() < entry.rank <= (row > entry.logprob - 1e-3).sum()
        best = sorted((entry.logprob for entry in position), reverse=True)[:3]
        assert best == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


SCORED = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=3, prompt_logprobs=3)


@pytest.mark.filterwarnings("ignore:running on the slow reference path", "ignore:the context is 96")
@pytest.mark.parametrize("native", [True, False], ids=["native", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_checkpoints(tmp_path, monkeypatch, variant, native):
    if not native:
        monkeypatch.setattr("upwell_engine.runtime.devices.unavailable_reason", lambda: "turned off")
    family, config = VARIANTS[variant]
    folder = write_tiny_checkpoint(tmp_path, family, **config)
    llm = LLM(folder, device="cpu", kv_cache_dtype="float32", max_num_batched_tokens=37)
    assert (llm._engine.info.kernels != "reference") == native
    prompts = [torch.randint(259, (length,)).tolist() for length in (1, 16, 75)]
    network, _ = load_reference(folder)
    for prompt, result in zip(prompts, llm.generate(prompts, SCORED, use_tqdm=False), strict=True):
        assert_logprobs_match(network, prompt, result)


def assert_matches(llm, network, lengths=(1, 40)):
    prompts = [torch.randint(3, 259, (length,)).tolist() for length in lengths]
    for prompt, result in zip(prompts, llm.generate(prompts, SCORED, use_tqdm=False), strict=True):
        assert_logprobs_match(network, prompt, result)


PROMPT = Samples(torch.device("cpu"), torch.float32).batch([(0, 40)])


def last_logits(model):
    return model.forward(PROMPT, [torch.zeros(4, *spec.page_shape(16)) for spec in model.cache_specs])


def test_gemma_keeps_a_hidden_state_beyond_float16(tmp_path):
    """As real weights of Gemma 3 do, the last norm of each layer adds hundreds of thousands."""
    network, _ = load_reference(write_tiny_checkpoint(tmp_path, "gemma3_text"))
    for layer in network.model.layers:
        layer.post_feedforward_layernorm.weight.data.fill_(5e4)
    network.save_pretrained(tmp_path / "large")
    byte_tokenizer().save_pretrained(tmp_path / "large")
    model = loaded(Source.open(str(tmp_path / "large")), kernels=ReferenceKernels(dtype=torch.float16))
    expected = reference_logits(network, PROMPT.ids.tolist())[-1:]
    torch.testing.assert_close(last_logits(model), expected, atol=0.1, rtol=0)


def test_longrope_takes_its_long_factors_for_a_context_beyond_the_original(tmp_path):
    folder = write_tiny_checkpoint(tmp_path, "phi3", **LONGROPE)
    with pytest.warns(RuntimeWarning, match="--max-model-len can raise it to 2048"):
        assert LLM(folder, device="cpu")._engine.info.max_model_len == 96
    llm = LLM(folder, device="cpu", kv_cache_dtype="float32", max_model_len=200, max_num_batched_tokens=37)
    assert_matches(llm, load_reference(folder)[0], (97, 150))


def test_yarn_stretches_a_context_that_the_config_leaves_alone(tmp_path):
    write_tiny_checkpoint(tmp_path, "qwen2", max_position_embeddings=32)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    config["rope_scaling"] = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    llm = LLM(tmp_path, device="cpu", kv_cache_dtype="float32")
    assert llm._engine.info.max_model_len == 128
    assert_matches(llm, load_reference(tmp_path)[0], (120,))


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
WRAPPED = {
    "gemma3": ("gemma3_text", TOWER),
    "gemma4": (
        "gemma4_text",
        TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 8},
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16},
    ),
    "idefics3": ("llama", TOWER),
    "llava": ("llama", TOWER),
    "llava_next": ("mistral", TOWER),
    "mistral3": ("mistral", TOWER | {"model_type": "pixtral", "image_size": 32}),
}


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_a_multimodal_checkpoint_serves_its_text_model(tmp_path, wrapper):
    family, tower = WRAPPED[wrapper]
    text = SHAPES[family] | {"model_type": family, "vocab_size": 259, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(tower))
    torch.manual_seed(0)
    network = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in network.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    network.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert read_architecture(tmp_path).name == family
    assert_matches(LLM(tmp_path, device="cpu", kv_cache_dtype="float32"), network)
    with pytest.raises(ExportError, match=f"^Upwell compresses models of the types .*, not {wrapper}.$"):
        LayeredModel(str(tmp_path))


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "is_causal|use_bidirectional_attention"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "layer_types"),
        ("granitemoehybrid", {"num_local_experts": 4}, "num_local_experts"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"model_type": "paligemma"}, "paligemma"),
    ],
)
def test_what_a_family_would_get_wrong_is_not_native(tmp_path, family, changes, named):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[family] | {"model_type": family} | changes))
    with pytest.raises(NotNative, match=named):
        read_architecture(tmp_path)


@pytest.mark.parametrize("variant", ["gemma2", "gemma4, shared pages", "granite4", "olmo2", "phi3, window"])
def test_int8_stays_near_and_no_load_changes_a_bit(tmp_path, variant):
    """Gemma's tied embedding is quantised here, and must keep its scale."""
    family, config = VARIANTS[variant]
    folder = write_tiny_checkpoint(tmp_path, family, **config)
    prompts = [torch.randint(259, (length,)).tolist() for length in (75, 3, 40)]

    def logprobs(prompts, **settings):
        llm = LLM(folder, device="cpu", quantization="int8", **settings)
        result = llm.generate(prompts, SCORED, use_tqdm=False)[0]
        return [position[0].logprob for position in result.prompt_logprobs[1:] + result.outputs[0].logprobs]

    alone = logprobs(prompts[:1])
    assert logprobs(prompts, max_num_batched_tokens=13) == alone
    expected = reference_logits(load_reference(folder)[0], prompts[0]).log_softmax(dim=1)
    assert (torch.tensor(alone[:74]) - expected[range(74), prompts[0][1:]]).abs().mean() < 0.1


@pytest.mark.parametrize(
    "variant", ["gemma4, shared pages", "gemma4, keys as values", "olmo2", "phi3, window"]
)
def test_a_packed_checkpoint_gives_what_its_codes_stand_for(tmp_path, variant):
    """Every matrix is packed, the embeddings too. The reference kernels round no inputs."""
    family, config = VARIANTS[variant]
    network, _ = load_reference(write_tiny_checkpoint(tmp_path, family, **config))
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    for name, weight in network.named_parameters():
        if weight.dim() == 2:
            scales = tensors[f"{name}_scale"] = weight.data.abs().amax(1, keepdim=True) / 127
            tensors[name] = (weight.data / scales).round().to(torch.int8)
            weight.data = tensors[name] * scales
    save_file(tensors, tmp_path / "packed")
    (tmp_path / "packed").replace(tmp_path / "model.safetensors")
    groups = {"all": {"weights": {"num_bits": 8, "strategy": "channel"}}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}
    written = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(written | {"quantization_config": settings}))
    expected = reference_logits(network, PROMPT.ids.tolist())[-1:]
    torch.testing.assert_close(last_logits(loaded(Source.open(str(tmp_path)))), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(
    "variant",
    [
        "gemma2",
        "gemma4, shared pages",
        "gemma4, keys as values",
        "gemma4, experts",
        "granite",
        "granite4",
        "olmo2",
        "phi3, window",
    ],
)
def test_ranks_together_give_the_whole_models_logits(tmp_path, monkeypatch, variant, ranks):
    """Threads stand for the ranks. With four, there are fewer KV heads than ranks."""
    family, config = VARIANTS[variant]
    source = Source.open(write_tiny_checkpoint(tmp_path, family, **config))
    barrier, posted = threading.Barrier(ranks, timeout=60), {}

    def gather(group, x):
        posted[group.rank] = x
        barrier.wait()
        parts = [posted[rank].clone() for rank in range(ranks)]
        barrier.wait()
        return parts

    monkeypatch.setattr(Group, "_gather", gather)
    monkeypatch.setattr(Group, "sum", lambda group, x: sum(gather(group, x)))
    with ThreadPoolExecutor(ranks) as pool:
        logits, *_ = pool.map(last_logits, [loaded(source, rank, ranks) for rank in range(ranks)])
    expected = reference_logits(load_reference(tmp_path)[0], PROMPT.ids.tolist())[-1:]
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["gemma2", "granite", "olmo2", "phi3", "smollm3"])
def test_compression_refuses_a_family_whose_layers_it_does_not_know(tmp_path, family):
    with pytest.raises(ExportError, match=rf"^Upwell compresses models of the types .*, not {family}\.$"):
        LayeredModel(write_tiny_checkpoint(tmp_path, family))


TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "猫🙂" * 12,
    "In the harbour town, the ferry left at dawn and came back at dusk. " * 12 + "One morning,",
]


@pytest.mark.parametrize("model", [SMOLLM, DISTILGPT2])
def test_real_weights(model):
    network, tokenizer = load_reference(model)
    prompts = [tokenizer(text).input_ids for text in TEXTS]
    greedy = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True, skip_special_tokens=False)
    for prompt, result in zip(prompts, LLM(model, device="cpu").generate(TEXTS, greedy), strict=True):
        tokens = result.outputs[0].token_ids
        logits = reference_logits(network, prompt + tokens)[len(prompt) - 1 : -1]
        assert (logits.amax(dim=1) - logits[range(40), tokens]).max() < 0.05
        assert result.num_prompt_tokens == len(prompt)
        assert result.prompt + result.text == tokenizer.decode(prompt + tokens)

    exact = LLM(model, device="cpu", kv_cache_dtype="float32")
    shared = prompts[-1][:48]
    for prompt in (shared + prompts[0], shared + prompts[1], shared + prompts[0]):
        assert_logprobs_match(network, prompt, exact.generate([prompt], SCORED, use_tqdm=False)[0])


def test_int8_keeps_gpt2s_logprobs():
    text = (
        "The harbour town wakes early. Before sunrise the bakers light their ovens, and the first ferry "
        "takes nurses, teachers and a few sleepy students across the bay. By noon the market is loud with "
        "people arguing over the price of fish. In winter, storms can close the crossing for days, so most "
        "families keep a store of flour, candles and tinned food in the cellar."
    )

    def logprobs(**settings):
        scored = SamplingParams(max_tokens=0, prompt_logprobs=0)
        (result,) = LLM(DISTILGPT2, device="cpu", **settings).generate([text], scored, use_tqdm=False)
        return torch.tensor([position[0].logprob for position in result.prompt_logprobs[1:]])

    # It is about 0.03, and would be 0.15 with the head in int8 too.
    assert (logprobs(quantization="int8") - logprobs()).abs().mean() < 0.07
