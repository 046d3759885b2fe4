"""Sliding windows and recurrent states, beside the pages."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.engine.test_same_tokens import make_requests, solo_answers
from tests.support.checkpoints import EOS, write_tiny_checkpoint
from tests.support.engines import BYTES, FAKE_VOCABULARY, Driver, FakeModel, run_in_a_crowd
from upwell_engine.engine import Engine
from upwell_engine.generation.job import RequestProcessor
from upwell_engine.kernels.reference import ReferenceKernels
from upwell_engine.loading import load_engine
from upwell_engine.models.protocol import CacheSpec, StateSpec
from upwell_engine.runtime.devices import Placement
from upwell_engine.runtime.pacing import MOST_TOKENS
from upwell_engine.runtime.pools import Layout, PoolPlanner
from upwell_engine.runtime.runner import Runner
from upwell_engine.scheduler.pages import PagePool
from upwell_engine.scheduler.scheduler import Scheduler
from upwell_engine.scheduler.sequence import Sequence
from upwell_engine.scheduler.states import States
from upwell_engine.scheduler.windows import Windows, window_span
from upwell_engine.settings import EngineSettings
from upwell_engine.speculation.draft_model import DraftModel
from upwell_engine.speculation.speculator import Speculator

GREEDY = {"temperature": 0, "ignore_eos": True}
GIB = 2**30


class LayeredModel(FakeModel):
    """Also has a windowed and a recurrent layer. For every token, each must read what the full layer does."""

    def __init__(self, scheduler, window):
        super().__init__(scheduler.pool.total, scheduler.page_size)
        window_pages = scheduler.windows.pool.total if window else 1
        self.window_cache = torch.full((1, window_pages, scheduler.page_size), -1, dtype=torch.int32)
        self.scheduler, self.window, self.states = scheduler, window, {}

    def __call__(self, batch):
        logits = super().__call__(batch)
        offsets, lengths = batch.query_offsets.tolist(), batch.context_lengths.tolist()
        full = self.cache[0].numpy()[batch.page_table.numpy()].reshape(len(lengths), -1)
        if self.window:
            cache = self.window_cache[0].numpy()
            cache.reshape(-1)[batch.window_slots.numpy()] = (batch.ids * 10_000 + batch.positions).numpy()
            windowed = cache[batch.window_table.numpy()].reshape(len(lengths), -1)
        for index, end in enumerate(lengths):
            start = end - (offsets[index + 1] - offsets[index])
            if self.window:
                seen = slice(max(0, start - self.window + 1), end)
                assert np.array_equal(windowed[index, seen], full[index, seen])
            if self.scheduler.states:
                self.recur(batch, index, start, full[index, :end].tolist())
        return logits

    def recur(self, batch, index, start, context):
        """A state is the whole context that it stands for."""
        reads, writes = batch.state_reads.tolist(), batch.state_writes.tolist()
        read, own = reads[index], writes[batch.query_offsets[index] : batch.query_offsets[index + 1]]
        assert ([] if read < 0 else self.states[read]) == context[:start]
        assert own[-1] >= 0
        if not self.scheduler.states.snapshots:
            assert read in (-1, own[-1]) and set(own[:-1]) <= {-1}
        for length, slot in enumerate(own, start + 1):
            if slot >= 0:
                assert writes.count(slot) == 1 and slot not in reads[:index] + reads[index + 1 :]
                self.states[slot] = context[:length]


class AuditedScheduler(Scheduler):
    def plan(self):
        step = super().plan()
        for others, held in (
            (self.windows, lambda each: each.window_pages[each.window_start :]),
            (self.states, lambda each: each.states.values()),
        ):
            if others:
                counts = Counter(page for sequence in self.running for page in held(sequence))
                assert others.pool.holders == [counts[page] for page in range(others.pool.total)]
                assert others.pool.free == others.pool.total - len(counts)
        return step


def parts(pages=256, size=4, sequences=8, budget=64, window=0, window_pages=64, slots=0, snapshots=True):
    freed = []
    windows = Windows(window_pages, size, window) if window else None
    states = States(slots, size, snapshots, None if snapshots else freed.append) if slots else None
    scheduler = AuditedScheduler(pages, size, sequences, budget, windows=windows, states=states)
    model = LayeredModel(scheduler, window)
    model.freed = freed
    runner = Runner(ReferenceKernels(), model, [model.cache], size, window_pools=[model.window_cache])
    return scheduler, runner, model


def layered(options=None, **sizes):
    scheduler, runner, model = parts(**sizes)
    context = scheduler.pool.total * scheduler.page_size
    processor = RequestProcessor(BYTES, FAKE_VOCABULARY, frozenset([EOS]), context, "the pool")
    engine = Engine(None, processor, scheduler, runner, max_queue_size=1000, **options or {})
    engine.model = model
    return engine


def text(length, seed=0):
    return random.Random(seed).choices(range(FAKE_VOCABULARY), k=length)


def computed_by(driver, prompt, **params):
    before = driver.engine.model.computed_tokens
    answer = driver.run(prompt, **GREEDY, **params)
    return driver.engine.model.computed_tokens - before, answer


def sloppy_speculator(**sizes):
    """Its drafts are wrong at every third position. On its clock, drafting always pays."""
    scheduler, runner, model = parts(**sizes)

    def forward(batch):
        return model(batch) * torch.where(batch.positions[batch.logit_rows] % 3 == 0, -1, 1)[:, None]

    runner._forward, context = forward, scheduler.pool.total * scheduler.page_size
    return Speculator(DraftModel(scheduler, runner, context), lambda: 0.0), model


def run_crowds(kind, drafts, seeds):
    totals, snapshots = Counter(), "without" not in kind
    for seed in seeds:
        rng = random.Random(seed)
        requests = make_requests(rng, FAKE_VOCABULARY, 10, stem_length=24)
        sizes = {"snapshots": snapshots}
        if "window" in kind:
            window = rng.choice([1, 4, 6, 13])
            sizes |= {"window": window, "window_pages": window_span(window, 4) + [50, 5, 1, 0][seed % 4]}
        if "state" in kind:
            sizes["slots"] = [9, 60, 4, 2][seed % 4]
        speculator = sloppy_speculator(pages=14, **sizes)[0] if drafts else None
        engine = layered(
            {"plan_ahead": seed % 3 > 0, "speculator": speculator},
            pages=rng.choice([14, 24, 64]),
            sequences=rng.choice([2, 5, 16]),
            budget=rng.choice([7, 16, 64]),
            **sizes,
        )
        assert engine.scheduler.can_rewind == snapshots
        for index, answer in run_in_a_crowd(engine, requests, rng).items():
            assert answer == solo_answers(seed)[index], (seed, requests[index])
        stats = engine.stats()
        totals.update(
            preemptions=stats.preemptions,
            hits=stats.prefix_cache_hit_tokens,
            accepted=stats.accepted_draft_tokens,
            rejected=stats.drafted_tokens - stats.accepted_draft_tokens,
        )
    return totals


@pytest.mark.parametrize(
    ("kind", "drafts"),
    [("window", False), ("state", False), ("state without snapshots", False), ("window and state", True)],
)
def test_any_load_gives_the_tokens_of_a_cold_run_alone(kind, drafts):
    totals = run_crowds(kind, drafts, range(4))
    assert totals["preemptions"] > 0
    assert (totals["hits"] > 0) == ("without" not in kind)
    assert (totals["accepted"] > 0) == (totals["rejected"] > 0) == drafts


@pytest.mark.parametrize(("prompt", "reply"), [(8, 312), (300, 20)])
def test_at_ten_times_its_window_a_sequence_holds_only_the_window(prompt, reply):
    driver = Driver(layered(budget=16, window=32, window_pages=200))
    answer = driver.answers[driver.submit(text(prompt), max_tokens=reply, **GREEDY)]
    pool, held = driver.engine.scheduler.windows.pool, []
    while not answer.done:
        driver.step()
        held.append(pool.total - pool.free)
    assert max(held) <= (32 + 16) // 4 + 2
    assert 32 // 4 <= held[-2] <= 32 // 4 + 2


def test_freed_pages_serve_other_sequences():
    driver = Driver(layered(pages=400, window=16, window_pages=4 * window_span(16, 4)))
    for seed in range(4):
        driver.submit(text(160, seed), max_tokens=200, **GREEDY)
    for _ in range(150):
        driver.step()
    assert all(answer.tokens[0] and not answer.done for answer in driver.answers.values())
    driver.finish()
    assert driver.engine.stats().preemptions == 0


LAYERS = pytest.mark.parametrize(
    "layers", [{"window": 64, "window_pages": 128}, {"slots": 32}], ids=["window", "state"]
)


@LAYERS
@pytest.mark.parametrize(("ending", "most"), [(0, 16), (5, 5), (40, 72)])
def test_a_repeated_prefix_is_a_hit(layers, ending, most):
    driver = Driver(layered(size=16, budget=192, **layers))
    driver.run(text(480) + text(ending, 1), max_tokens=30, **GREEDY)
    assert computed_by(driver, text(480) + text(ending, 2), max_tokens=1)[0] <= most


def test_a_prefix_with_pages_but_no_state_is_computed_again_and_then_hits():
    driver = Driver(layered(size=16, budget=1024, slots=32))
    counts = [computed_by(driver, text(96) + text(400, seed), max_tokens=1)[0] for seed in (1, 2, 3)]
    assert counts == [496, 496, 400]


@LAYERS
def test_the_next_turn_of_a_chat_hits(layers):
    driver = Driver(layered(size=16, **layers))
    history = text(100) + driver.run(text(100), max_tokens=200, **GREEDY).tokens[0]
    assert computed_by(driver, history + text(10, 1), max_tokens=1)[0] < 10 + 16
    # Templates drop an earlier reply's reasoning.
    assert computed_by(driver, text(100)[:-6] + text(10, 2), max_tokens=1)[0] < 10 + 16


@LAYERS
@pytest.mark.parametrize("budget", [100, 8192])
def test_requests_that_arrive_together_compute_their_prefix_about_once(layers, budget):
    driver = Driver(layered(pages=1024, size=16, budget=budget, **layers))
    for seed in range(8):
        driver.submit(text(1024) + text(39 - seed, seed + 1), max_tokens=1)
    driver.finish()
    assert driver.engine.model.computed_tokens < 1024 + 8 * 39 + 200


@LAYERS
@pytest.mark.parametrize("params", [{"n": 4, "temperature": 1}, {"num_beams": 4}])
def test_forks_do_not_compute_the_prompt_again(layers, params):
    driver = Driver(layered({"plan_ahead": True}, size=16, **layers))
    driver.run(text(320), max_tokens=20, ignore_eos=True, **params)
    assert driver.engine.model.computed_tokens <= 320 + 4 * (20 + 16)


def test_a_long_reply_leaves_one_snapshot_and_touches_few_slots():
    engine = layered(slots=64)
    Driver(engine).run([3], max_tokens=300, **GREEDY)
    assert len(engine.model.states) <= 3


def test_a_recurrent_draft_model_rewinds_without_starting_over():
    speculator, draft = sloppy_speculator(size=16, slots=8)
    engine = layered({"speculator": speculator}, slots=16)
    Driver(engine).run(text(200), max_tokens=50, **GREEDY)
    assert engine.stats().drafted_tokens > engine.stats().accepted_draft_tokens > 10
    assert draft.computed_tokens < 200 + 3 * 50


def test_a_model_that_holds_its_own_states_hears_of_each_freed_slot():
    driver = Driver(layered(slots=3, snapshots=False))
    names = [driver.submit(text(9, seed), max_tokens=20, **GREEDY) for seed in range(3)]
    driver.step()
    driver.engine.cancel(names[0])
    driver.finish()
    assert len(driver.engine.model.freed) == 3
    assert set(driver.engine.model.freed) == set(driver.engine.model.states)


def plan_pools(specs, memory, context, **settings):
    kernels, settings = ReferenceKernels(cache_dtype=torch.float16), EngineSettings(**settings)
    layout = Layout(SimpleNamespace(cache_specs=specs), kernels, 16, context)
    planner = PoolPlanner(
        [layout], settings, Placement(kernels, "", settings.max_num_seqs or 64, 192), context
    )
    sizes = planner.sizes(memory)
    assert planner.bytes_of(sizes) <= memory
    return sizes, layout


def test_memory_that_windows_do_not_need_holds_more_context():
    def tokens(window, **settings):
        specs = [CacheSpec(4, 256, window)] * 29 + [CacheSpec(4, 256, None)] * 5
        sizes, _ = plan_pools(specs, 4 * GIB, 2**17, **settings)
        assert sizes.window_pages > window_span(1024, 16)
        return 16 * sizes.pages

    assert tokens(None) < 2**15
    assert tokens(1024) > 3 * tokens(None)
    assert tokens(1024, max_model_len=2**17) >= 2**17


def test_the_window_pool_holds_the_longest_step_that_pacing_may_choose():
    specs = [CacheSpec(1, 256, 512), CacheSpec(1, 256, None)]
    sizes, layout = plan_pools(specs, GIB, 2**15, max_num_seqs=1)
    scheduler = Scheduler(sizes.pages, 16, 1, MOST_TOKENS, windows=layout.windows(sizes))
    scheduler.add(Sequence(text(3 * MOST_TOKENS), 4 * MOST_TOKENS, 0, None))
    assert [len(scheduler.plan().ids) for _ in range(3)] == [MOST_TOKENS] * 3


def test_a_model_with_only_windows_has_its_whole_context_in_any_pool_that_holds_the_window():
    assert 16 * plan_pools([CacheSpec(8, 128, 4096)] * 32, GIB, 2**17)[0].pages >= 2**17
    assert 16 * plan_pools([CacheSpec(8, 128, 4096)] * 32, GIB // 4, 2**17)[0].pages == 2048


def test_states_take_at_most_half_of_the_memory_and_bound_the_batch():
    specs = [StateSpec(2**20)] * 36 + [CacheSpec(4, 256, None)] * 12
    sizes, layout = plan_pools(specs, 4 * GIB, 2**15)
    assert (sizes.slots, layout.states(sizes).places) == (14, 11)
    assert 16 * sizes.pages >= 2**15
    sizes, layout = plan_pools(specs, 4 * GIB, 2**15, max_num_seqs=16)
    assert layout.states(sizes).places >= 16


def test_the_native_kernels_give_the_same_bits_from_a_pool_of_little_more_than_the_window(tmp_path):
    model = write_tiny_checkpoint(tmp_path, "gemma3_text")
    engine = load_engine(EngineSettings(model=model, device="cpu", max_num_batched_tokens=40))
    engine.scheduler.windows.pool, prompt = PagePool(window_span(24, 16) + 2), text(250)
    params = {"max_tokens": 40, "logprobs": 1, "seed": 1, "n": 2, "ignore_eos": True}
    whole = load_engine(
        EngineSettings(model=model, device="cpu", num_kv_blocks=64, max_num_batched_tokens=512)
    )
    whole.scheduler.windows.slide = lambda sequence: None
    assert Driver(engine).run(prompt, **params) == Driver(whole).run(prompt, **params)
