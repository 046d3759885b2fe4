"""Each sampling parameter, against transformers where it has an equal."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.support.checkpoints import EOS, load_reference
from upwell_engine import LLM, SamplingParams
from upwell_engine.errors import InvalidArgument
from upwell_engine.kernels.interface import Draws
from upwell_engine.kernels.reference import sample
from upwell_engine.sampling.policy import noise_keys

PROMPT = [40, 41, 42, 43, 40, 41]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama, device="cpu", kv_cache_dtype="float32")


@pytest.fixture(scope="module")
def network(tiny_llama):
    return load_reference(tiny_llama)[0]


def tokens_of(llm, prompt=PROMPT, **params):
    params = {"temperature": 0, "max_tokens": 40} | params
    return llm.generate([prompt], SamplingParams(**params), use_tqdm=False)[0].outputs[0].token_ids


def reference_tokens(network, **options):
    return network.generate(torch.tensor([PROMPT]), max_new_tokens=40, **options)[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [(0, 1, 0), (5, 1, 0), (0, 0.7, 0), (0, 1, 0.2), (8, 0.8, 0.1), (999, 1e-9, 0)],
)
def test_draws_follow_the_filtered_distribution(top_k, top_p, min_p):
    rows, logits = 20_000, torch.randn(1, 30, generator=torch.Generator().manual_seed(0)) * 1.5
    expected = logits / 0.8
    for warper in (
        transformers.TopKLogitsWarper(top_k or 30),
        transformers.TopPLogitsWarper(float(top_p)),
        transformers.MinPLogitsWarper(float(min_p)),
    ):
        expected = warper(None, expected)
    expected = expected.softmax(dim=1)[0]
    keys = torch.from_numpy(noise_keys(np.full(rows, 7, np.int64), np.arange(rows)))
    settings = [torch.full((rows,), value) for value in (0.8, top_k, float(top_p), float(min_p))]
    seen = sample(logits.expand(rows, -1), Draws(*settings, keys, False, True)).bincount(minlength=30) / rows
    assert (seen[expected == 0] == 0).all()
    assert ((seen - expected).abs() <= 4.5 * (expected * (1 - expected) / rows).sqrt() + 1e-4).all()


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}, {"temperature": 1e-30}])
def test_the_narrowest_filters_are_greedy(llm, narrow):
    assert tokens_of(llm, **{"temperature": 2} | narrow) == tokens_of(llm)


def test_seeds(llm):
    seeded = [tuple(tokens_of(llm, temperature=1, seed=seed)) for seed in (0, 1, 2, -1, 2**63, 1)]
    assert seeded[1] == seeded[-1]
    assert len(set(seeded)) == 5
    assert tokens_of(llm, temperature=1, ignore_eos=True) != tokens_of(llm, temperature=1, ignore_eos=True)


def test_repetition_penalty(llm, network):
    assert tokens_of(llm, repetition_penalty=1.4) == reference_tokens(network, repetition_penalty=1.4)
    assert tokens_of(llm, repetition_penalty=1.4) != tokens_of(llm)


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-0.5, 0.3)])
def test_presence_and_frequency_count_the_output_only(llm, network, presence, frequency):
    def penalise(ids, scores):
        counts = ids[0, len(PROMPT) :].bincount(minlength=scores.shape[1])
        return scores - presence * (counts > 0) - frequency * counts

    ours = tokens_of(llm, presence_penalty=presence, frequency_penalty=frequency)
    assert ours == reference_tokens(network, logits_processor=[penalise])
    assert ours != tokens_of(llm)


def test_min_tokens_holds_off_every_ending(llm):
    assert tokens_of(llm, logit_bias={EOS: 100}) == [EOS]
    assert tokens_of(llm, logit_bias={EOS: 100}, min_tokens=5) == [*tokens_of(llm)[:5], EOS]
    assert len(tokens_of(llm, logit_bias={9: 100}, stop_token_ids=[9], min_tokens=3)) == 4
    assert tokens_of(llm, logit_bias={3: 100}, stop="!!", min_tokens=6) == [3] * 6


def test_bad_words_ban_the_token_that_would_complete_them(llm):
    a, b = llm._engine.tokenizer.encode("ab")
    params = SamplingParams(temperature=0, max_tokens=6, logit_bias={a: 100, b: 50}, bad_words=["aaa"])
    assert llm.generate("a", params)[0].text == "aabaab"


def test_every_eos_id_of_the_checkpoint_stops(llm, tiny_llama, tmp_path):
    free = tokens_of(llm, ignore_eos=True)
    index = next(i for i in range(4, 40) if free[i] not in free[:i])
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, free[index]]}))
    edited = LLM(tmp_path, device="cpu", kv_cache_dtype="float32")
    stopped = edited.generate([PROMPT], SamplingParams(temperature=0, max_tokens=40))[0].outputs[0]
    assert (stopped.token_ids, stopped.finish_reason) == (free[: index + 1], "stop")
    assert tokens_of(edited, ignore_eos=True) == free


def test_logprobs_are_the_models_own_whatever_shapes_the_draw(llm, network):
    params = SamplingParams(max_tokens=1, logprobs=5, temperature=0.02, top_p=0.2, logit_bias={200: 100})
    output = llm.generate([PROMPT], params)[0].outputs[0]
    expected = network(torch.tensor([PROMPT])).logits[0, -1].log_softmax(dim=0)
    (position,) = output.logprobs
    assert [entry.token_id for entry in position] == [200, *expected.topk(5).indices.tolist()]
    assert output.cumulative_logprob == pytest.approx(expected[200].item(), abs=1e-3)


def test_the_context_edge(llm):
    last = llm.generate([[5] * 2047], SamplingParams(max_tokens=10, ignore_eos=True))[0].outputs[0]
    assert (len(last.token_ids), last.finish_reason) == (1, "length")
    assert len(tokens_of(llm, [5] * 2040, max_tokens=None, ignore_eos=True)) == 8
    scored = llm.generate([[5] * 2048], SamplingParams(max_tokens=0, prompt_logprobs=0))[0]
    assert (len(scored.prompt_logprobs), scored.outputs[0].token_ids) == (2048, [])
    for length in (2048, 2049):
        with pytest.raises(InvalidArgument, match=f"has {length} tokens, but the limit is 2048"):
            tokens_of(llm, [5] * length)


@pytest.mark.parametrize(
    ("prompt", "params", "named"),
    [
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        ("a\ud800", {}, "prompt is not valid UTF-8"),
        ("a" * 10**6, {}, "1000000 characters, but the limit is 2048"),
        ([259], {}, "token id in the prompt must be an integer from 0 to 258"),
        ([-1], {}, "token id in the prompt"),
        ([1.5], {}, "token id in the prompt"),
        (7, {}, "prompt must be a string or a list"),
        ("a", {"logit_bias": {999: 1}}, "logit_bias must be an integer from 0 to 258"),
        ("a", {"stop_token_ids": [999]}, "stop_token_ids"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_prompt_is_named_before_any_work(llm, prompt, params, named):
    before = llm._engine.stats()
    with pytest.raises(InvalidArgument, match=f"prompt 1: .*{named}"):
        llm.generate(["good", prompt], [SamplingParams(), SamplingParams(**params)])
    assert llm._engine.stats() == before


def test_more_prompts_than_the_queue_holds_come_back_in_order(llm, tiny_llama, capsys):
    small = LLM(tiny_llama, device="cpu", kv_cache_dtype="float32", max_num_seqs=2, max_queue_size=0)
    prompts, greedy = [f"prompt {index}" for index in range(9)], SamplingParams(temperature=0)
    assert small.generate(prompts, greedy) == llm.generate(prompts, greedy, use_tqdm=False)
    assert "9/9" in capsys.readouterr().err
