"""Each family against transformers, on the native and the reference kernels."""

import pytest
import torch

from tests.support.checkpoints import DISTILGPT2, SMOLLM, load_reference, write_tiny_checkpoint
from upwell_engine import LLM, SamplingParams

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 512}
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


@pytest.mark.filterwarnings("ignore:running on the slow reference path")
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
