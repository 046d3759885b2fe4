"""A request gives the same answer alone, batched, chunked, cached, preempted and speculated."""

import functools
import random

import pytest
import torch

from tests.support.adapters import write_adapter
from tests.support.checkpoints import SMOLLM, write_tiny_checkpoint
from tests.support.engines import (
    FAKE_VOCABULARY,
    Driver,
    fake_engine,
    fake_parts,
    random_request,
    run_in_a_crowd,
    steady_clock,
)
from tests.support.hybrids import HYBRIDS, write_hybrid
from upwell_engine.loading import load_engine
from upwell_engine.scheduler.pages import PagePool
from upwell_engine.settings import EngineSettings
from upwell_engine.speculation.draft_model import DraftModel
from upwell_engine.speculation.ngram import NgramDrafter
from upwell_engine.speculation.speculator import Speculator


def make_requests(rng, vocabulary, count, stem_length):
    stems = [[rng.randrange(vocabulary) for _ in range(stem_length)] for _ in range(2)]
    return [random_request(rng, vocabulary, stems) for _ in range(count)]


def alone_and_cold(engine, prompt, params):
    for holder in filter(None, (engine.scheduler, engine.scheduler.windows, engine.scheduler.states)):
        holder.pool = PagePool(holder.pool.total)
    return Driver(engine).run(prompt, **params)


MODES = {
    "plain": dict,
    "planning ahead": lambda: {"plan_ahead": True},
    "ngram": lambda: {"speculator": Speculator(NgramDrafter(), steady_clock())},
    "draft model": lambda: {"speculator": Speculator(DraftModel(*fake_parts(14)[:2], 56), steady_clock())},
}


@functools.cache
def solo_answers(seed):
    requests = make_requests(random.Random(seed), FAKE_VOCABULARY, 10, stem_length=24)
    return [alone_and_cold(fake_engine(), *request) for request in requests]


@pytest.mark.parametrize("mode", MODES)
def test_on_the_fake_model(mode):
    preemptions = hits = accepted = 0
    for seed in range(25):
        rng = random.Random(seed)
        requests = make_requests(rng, FAKE_VOCABULARY, 10, stem_length=24)
        engine = fake_engine(
            pages=rng.choice([14, 16, 24, 64]),
            max_sequences=rng.choice([1, 2, 5, 16]),
            budget=rng.choice([1, 3, 8, 64]),
            **MODES[mode](),
        )
        for index, answer in run_in_a_crowd(engine, requests, rng).items():
            assert answer.done and not answer.failure
            assert answer == solo_answers(seed)[index], (seed, requests[index])
        stats = engine.stats()
        preemptions, hits = preemptions + stats.preemptions, hits + stats.prefix_cache_hit_tokens
        accepted += stats.accepted_draft_tokens
    assert preemptions > 20
    assert hits > 200
    assert (accepted > 0) == (mode in ("ngram", "draft model"))


def check_on_real_kernels(model, vocabulary, count, seeds, **settings):
    adapters = [None, *settings.get("lora_modules", ())]
    solo = load_engine(EngineSettings(model=model, device="cpu", speculative="none", **settings))
    assert solo.info.kernels != "reference", "the native kernels are not built"
    crowded = load_engine(
        EngineSettings(
            model=model,
            device="cpu",
            num_kv_blocks=9,
            max_num_batched_tokens=13,
            speculative="ngram",
            **settings,
        )
    )
    for seed in seeds:
        rng = random.Random(seed)
        requests = make_requests(rng, vocabulary, count, stem_length=70)
        for index, (_, params) in enumerate(requests):
            params["lora_name"] = adapters[index % len(adapters)]
        for index, answer in run_in_a_crowd(crowded, requests, rng).items():
            assert answer == alone_and_cold(solo, *requests[index]), (seed, requests[index])
    assert crowded.stats().preemptions > 0
    assert crowded.stats().prefix_cache_hit_tokens > 0


@pytest.mark.parametrize(
    ("family", "dtype", "quantization"),
    [
        ("llama", torch.bfloat16, None),
        ("llama", torch.float32, "int4"),
        ("mistral", torch.float16, None),
        ("gemma3_text", torch.bfloat16, None),
        ("qwen2", torch.bfloat16, "int8"),
        ("qwen3", torch.float32, None),
        ("gpt2", torch.float32, "int8"),
    ],
)
def test_on_the_native_kernels(tmp_path, request, family, dtype, quantization):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    model = write_tiny_checkpoint(tmp_path, family, dtype=dtype)
    check_on_real_kernels(model, 259, count=12, seeds=range(4), quantization=quantization)


@pytest.mark.filterwarnings("ignore:.* runs through transformers")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("mistral", {"quantization": "int8"}),
        ("qwen3_5_text", {"quantization": "int4"}),
        ("qwen2", {"model_impl": "transformers"}),
    ],
)
def test_with_adapters(tmp_path, request, family, settings):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    # Through transformers every layer is a parallel region of its own, which is slow on a busy machine.
    torch.set_num_threads(1 if "model_impl" in settings else 2)
    base = str(tmp_path / "base")
    (write_hybrid if family in HYBRIDS else write_tiny_checkpoint)(base, family)
    adapters = {
        "all": write_adapter(base, tmp_path / "all", r=16),
        "some": write_adapter(
            base, tmp_path / "some", 1, r=5, target_modules=["v_proj", "up_proj", "lm_head"]
        ),
    }
    check_on_real_kernels(base, 259, count=15, seeds=range(2), lora_modules=adapters, **settings)


def test_on_real_weights():
    check_on_real_kernels(SMOLLM, 49152, count=10, seeds=[0], quantization="int8")
