"""Models that run through transformers' modules: the choice of path, and scheduling on each."""

import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from benchmarks.toys import write_toy
from tests.engine.test_families import SCORED, assert_logprobs_match
from tests.support.checkpoints import load_reference, write_tiny_checkpoint
from upwell_engine import LLM, SamplingParams
from upwell_engine.errors import LoadError
from upwell_engine.models.wrapped import own_cache
from upwell_engine.models.wrapped.model import SAME_TOKENS
from upwell_engine.request import Request

pytestmark = pytest.mark.filterwarnings("ignore:.* runs through transformers", "ignore:the KV pool holds")
PATHS = ["transformers", "transformers-cache"]
GENERATOR = torch.Generator().manual_seed(0)
PROMPTS = [torch.randint(3, 259, (length,), generator=GENERATOR).tolist() for length in (1, 16, 75)]


def load(folder, **settings):
    return LLM(
        folder, **{"device": "cpu", "kv_cache_dtype": "float32", "max_num_batched_tokens": 37} | settings
    )


def line_of(llm):
    (line,) = llm._engine.info.warnings
    return line


def assert_right(llm, folder):
    network, _ = load_reference(folder)
    for prompt, result in zip(PROMPTS, llm.generate(PROMPTS, SCORED, use_tqdm=False), strict=True):
        assert_logprobs_match(network, prompt, result)


def edited(folder, to, **options):
    config = Path(shutil.copytree(folder, to / "edited")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | options))
    return str(config.parent)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mistral", {"dtype": torch.bfloat16}),
        ("gpt2", {"dtype": torch.float16}),
        ("qwen2", {"tie_word_embeddings": True}),
    ],
)
def test_a_forced_path_computes_in_float32_from_any_weights(tmp_path, path, family, config):
    folder = write_tiny_checkpoint(tmp_path, family, **config)
    llm = load(folder, model_impl=path)
    assert llm._engine.info.path == path
    assert (SAME_TOKENS in line_of(llm)) == (path == "transformers-cache")
    # Nothing is left of transformers' own copy.
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert_right(llm, folder)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_it_rounds_as_the_native_path_does(llama, path, quantization):
    scored = SamplingParams(max_tokens=0, prompt_logprobs=0)

    def logprobs(**settings):
        (result,) = load(llama, **settings).generate(PROMPTS[2:], scored, use_tqdm=False)
        return torch.tensor([position[0].logprob for position in result.prompt_logprobs[1:]])

    native = logprobs(quantization=quantization)
    rounding = (native - logprobs()).abs().mean()
    assert (logprobs(quantization=quantization, model_impl=path) - native).abs().median() < rounding / 4


@pytest.mark.parametrize("path", PATHS)
def test_forks_beams_preemption_and_cancels_give_the_native_tokens_and_leak_nothing(llama, path, monkeypatch):
    alive = weakref.WeakSet()

    class Counted(own_cache.State):
        __hash__ = object.__hash__

        def __init__(self, *fields):
            super().__init__(*fields)
            alive.add(self)

    monkeypatch.setattr(own_cache, "State", Counted)
    common = {"max_tokens": 20, "ignore_eos": True}
    params = [
        SamplingParams(n=3, seed=1, **common),
        SamplingParams(num_beams=3, temperature=0, **common),
        SamplingParams(n=2, seed=2, **common),
        SamplingParams(temperature=0, **common),
    ]
    prompts = [PROMPTS[0], PROMPTS[1], PROMPTS[2][:30], PROMPTS[2][:23] * 2]

    def tokens(llm):
        results = llm.generate(prompts, params, use_tqdm=False)
        return [[each.token_ids for each in result.outputs] for result in results]

    llm = load(llama, model_impl=path, num_kv_blocks=9, speculative="ngram" if path == PATHS[0] else None)
    engine = llm._engine
    assert tokens(llm) == tokens(load(llama))
    assert engine.stats().preemptions > 0
    engine.submit(Request("cancelled", PROMPTS[2], params[0]))
    engine.step()
    assert len(alive) == (path == "transformers-cache")
    engine.cancel("cancelled")
    engine.step()
    assert (len(alive), engine.stats().kv_blocks_used) == (0, 0)


def test_a_model_that_differs_on_pages_falls_to_its_own_cache(llama, monkeypatch):
    forward = modeling_llama.LlamaModel.forward

    def counting_for_itself(self, *arguments, position_ids=None, **options):
        return forward(self, *arguments, **options)

    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", counting_for_itself)
    llm = load(llama, model_impl="transformers")
    assert "own cache, one sequence at a time, as on pages it differs from plain transformers" in line_of(llm)
    assert_right(llm, llama)


@pytest.mark.parametrize(("most_on_top", "lack"), [(1, "one token at a time"), (0, "whole sequence again")])
def test_a_cache_that_goes_wrong_is_given_only_what_it_can_take(llama, monkeypatch, most_on_top, lack):
    forward = modeling_llama.LlamaModel.forward

    def faulty(self, input_ids, cache=None, **options):
        is_wrong = cache is not None and cache.get_seq_length() and input_ids.shape[1] > most_on_top
        return forward(self, input_ids.roll(1) // 2 if is_wrong else input_ids, cache=cache, **options)

    monkeypatch.setattr(modeling_llama.LlamaModel, "forward", faulty)
    llm = load(llama, model_impl="transformers-cache", max_num_batched_tokens=None)
    assert lack in line_of(llm)
    info = llm._engine.info
    assert (info.max_num_seqs, info.max_num_batched_tokens) == (16, 32 if most_on_top else 192)
    assert_right(llm, llama)


def test_keys_that_16_bits_would_blur_get_a_float32_cache(tmp_path, llama):
    folder = write_tiny_checkpoint(tmp_path, "gpt2")
    weights = load_file(tmp_path / "model.safetensors")
    # The same offset on every key changes no score's rank.
    weights["transformer.h.0.attn.c_attn.bias"][64:128] += 1000
    save_file(weights, tmp_path / "model.safetensors")
    for model, dtype in ((folder, torch.float32), (llama, torch.float16)):
        llm = load(model, model_impl="transformers", kv_cache_dtype="auto")
        assert (llm._engine.info.path, llm._engine._runner._kernels.cache_dtype) == ("transformers", dtype)


@pytest.mark.parametrize("model_type", ["ernie4_5_moe", "deepseek_v3"])
def test_a_float32_router_among_16_bit_weights_is_not_rounded(tmp_path, model_type):
    write_toy(model_type, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    mixed = {name: each.clone() if ".gate." in name else each.bfloat16() for name, each in stored.items()}
    (tmp_path / "model.safetensors").unlink()
    save_file(mixed, tmp_path / "model.safetensors")
    network = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    scored = SamplingParams(max_tokens=0, prompt_logprobs=0)
    (result,) = load(str(tmp_path)).generate(PROMPTS[2:], scored, use_tqdm=False)
    ids = torch.tensor(PROMPTS[2])
    expected = network(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    logprobs = [position[0].logprob for position in result.prompt_logprobs[1:]]
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_table_of_positions_that_ends_early_is_not_blamed_on_the_pool(tmp_path):
    write_toy("roberta", tmp_path)
    llm = load(str(tmp_path))
    assert llm._engine.info.max_model_len == 254
    assert line_of(llm).startswith("roberta runs through")


def test_an_option_that_no_family_follows_goes_to_transformers(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    folder = write_tiny_checkpoint(tmp_path, rope_parameters=rope)
    assert_right(llm := load(folder), folder)
    assert line_of(llm).startswith("llama runs through transformers' modules on Upwell's KV pages; it lacks")
    with pytest.raises(LoadError, match="sets rope_type to 'dynamic'"):
        load(folder, model_impl="native")


def test_longrope_ends_where_its_frequencies_change(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 96}
    folder = write_tiny_checkpoint(
        tmp_path, rope_parameters=rope | {"short_factor": [1.5] * 8, "long_factor": [4] * 8}
    )
    assert_right(llm := load(folder, model_impl="transformers"), folder)
    assert llm._engine.info.max_model_len == 96
    assert "LongRoPE's context beyond 96 tokens" in line_of(llm)


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"is_causal": False}, {}, "cannot be served as a causal language model: a token's logits change"),
        ({"attention_bias": True}, {}, "lacks the tensor model.layers.0.self_attn.k_proj.bias"),
        ({"intermediate_size": 80}, {}, r"down_proj.weight is \[64, 96\], but the config implies \[64, 80\]"),
        ({"model_type": "novel"}, {}, r"\(model_type novel\): transformers .* does not know it"),
        ({"architectures": ["LlamaForSequenceClassification"]}, {}, "upwell export"),
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "only from weights in floats, not from gptq"),
        ({}, {"tensor_parallel_size": 2}, "rules out tensor parallel"),
    ],
)
def test_what_no_path_can_run_is_refused_in_one_line(llama, tmp_path, options, settings, message):
    with pytest.raises(LoadError, match=message) as refusal:
        load(edited(llama, tmp_path, **options), model_impl="transformers", **settings)
    assert "\n" not in str(refusal.value)


REMOTE_CODE = """
from tokenizers import Tokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

def note(what):
    with open({log!r}, "a") as log:
        print(what, file=log)

note("imported")

class NovelConfig(LlamaConfig):
    model_type = "novel"

class NovelTokenizer(PreTrainedTokenizerFast):
    vocab_files_names = {{"pieces": "pieces.json"}}

    def __init__(self, pieces, **options):
        note("tokenizer")
        super().__init__(**options | {{"tokenizer_object": Tokenizer.from_file(pieces)}})

class NovelForCausalLM(LlamaForCausalLM):
    config_class = NovelConfig

    def __init__(self, config):
        note("model")
        super().__init__(config)
"""


def test_remote_code_runs_only_when_trusted(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    auto_map = {"AutoConfig": "novel.NovelConfig", "AutoModelForCausalLM": "novel.NovelForCausalLM"}
    log = tmp_path / "log"

    def with_code(name, **options):
        folder = Path(edited(llama, tmp_path / name, auto_map=auto_map, **options))
        (folder / "novel.py").write_text(REMOTE_CODE.format(log=str(log)))
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        settings["auto_map"] = {"AutoTokenizer": [None, "novel.NovelTokenizer"]}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return str(folder)

    shipped, novel = with_code("shipped"), with_code("novel", model_type="novel")
    Path(novel, "tokenizer.json").rename(Path(novel, "pieces.json"))
    assert load(shipped)._engine.info.path == "native"
    assert load(shipped, model_impl="transformers")._engine.info.path == "transformers"
    with pytest.raises(LoadError, match="--trust-remote-code"):
        load(novel)
    assert not log.exists()
    assert_right(load(novel, trust_remote_code=True), llama)
    assert set(log.read_text().split()) == {"imported", "tokenizer", "model"}
