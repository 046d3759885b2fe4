"""Drives an engine step by step, and a fake model to put under one."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from tests.support.checkpoints import EOS, byte_tokenizer
from upwell_engine import SamplingParams
from upwell_engine.engine import Engine
from upwell_engine.generation.job import RequestProcessor
from upwell_engine.kernels.reference import ReferenceKernels
from upwell_engine.request import Failure, Request
from upwell_engine.runtime.runner import Runner
from upwell_engine.scheduler.scheduler import Scheduler
from upwell_engine.text.tokenizer import Tokenizer

BYTES = Tokenizer(byte_tokenizer().backend_tokenizer)
FAKE_VOCABULARY = 12


class FakeModel:
    """Its logits are a hash of the context as read through the page table, so any paging error shows."""

    def __init__(self, pages, page_size):
        self.cache = torch.full((1, pages, page_size), -1, dtype=torch.int32)
        self.computed_tokens = 0

    def __call__(self, batch):
        cache = self.cache[0].numpy()
        assert len(set(batch.slots.tolist())) == len(batch.slots), "two tokens share a slot"
        cache.reshape(-1)[batch.slots.numpy()] = (batch.ids * 10_000 + batch.positions).numpy()
        self.computed_tokens += len(batch.ids)
        logits = torch.empty(len(batch.logit_rows), FAKE_VOCABULARY)
        for index, row in enumerate(batch.logit_rows.tolist()):
            sequence = batch.query_offsets.numpy().searchsorted(row, side="right") - 1
            assert batch.positions[row] < batch.context_lengths[sequence]
            context = cache[batch.page_table[sequence].numpy()].reshape(-1)[: batch.positions[row] + 1]
            digest = hashlib.blake2b(context.tobytes(), digest_size=2 * FAKE_VOCABULARY).digest()
            logits[index] = torch.frombuffer(bytearray(digest), dtype=torch.int16) / 12_000
        return logits


def fake_parts(pages=256, page_size=4, max_sequences=8, budget=64):
    model = FakeModel(pages, page_size)
    scheduler = Scheduler(pages, page_size, max_sequences, budget)
    return scheduler, Runner(ReferenceKernels(), model, [model.cache], page_size), model


def fake_engine(pages=256, page_size=4, max_sequences=8, budget=64, max_queue_size=1000, **options):
    scheduler, runner, model = fake_parts(pages, page_size, max_sequences, budget)
    processor = RequestProcessor(BYTES, FAKE_VOCABULARY, frozenset([EOS]), pages * page_size, "the pool")
    engine = Engine(None, processor, scheduler, runner, max_queue_size=max_queue_size, **options)
    engine.model = model
    return engine


@dataclass
class Answer:
    tokens: dict = field(default_factory=lambda: defaultdict(list))
    chunks: dict = field(default_factory=lambda: defaultdict(list), compare=False)
    text: dict = field(default_factory=lambda: defaultdict(str))
    logprobs: dict = field(default_factory=lambda: defaultdict(list))
    endings: dict = field(default_factory=dict)
    prompt_logprobs: list | None = None
    failure: Failure | None = None
    done: bool = False


class Driver:
    def __init__(self, engine):
        self.engine = engine
        self.answers = {}
        self.finish_order = []

    def submit(self, prompt, images=(), **params):
        name = str(len(self.answers))
        self.engine.submit(Request(name, prompt, SamplingParams(**params), images=images))
        self.answers[name] = Answer()
        return name

    def step(self):
        for output in self.engine.step():
            answer = self.answers[output.request_id]
            assert not answer.done, "output after the last"
            if isinstance(output, Failure):
                answer.failure, answer.done = output, True
                continue
            assert output.index not in answer.endings, "output after a choice ended"
            answer.tokens[output.index] += output.token_ids
            answer.text[output.index] += output.text
            answer.chunks[output.index].append(output.text)
            answer.logprobs[output.index] += output.logprobs or []
            answer.prompt_logprobs = answer.prompt_logprobs or output.prompt_logprobs
            if output.finish_reason:
                answer.endings[output.index] = (output.finish_reason, output.cumulative_logprob, output.score)
            if output.last:
                answer.done = True
                self.finish_order.append(output.request_id)
        self.audit()

    def audit(self):
        """Each page's count is the number of running sequences that hold it."""
        scheduler = self.engine.scheduler
        held = [0] * scheduler.pool.total
        for sequence in scheduler.running:
            for page in sequence.pages:
                held[page] += 1
        assert held == scheduler.pool.holders
        assert scheduler.pool.free == held.count(0)

    def finish(self, most_steps=20_000):
        for _ in range(most_steps):
            # It has nothing to do while the tower works.
            if not self.engine.wait(60 if self.engine._encoding else 0):
                stats = self.engine.stats()
                assert (stats.active_requests, stats.waiting_requests, stats.kv_blocks_used) == (0, 0, 0)
                return
            self.step()
        raise AssertionError("the engine makes no progress")

    def run(self, prompt, **params):
        name = self.submit(prompt, **params)
        self.finish()
        return self.answers[name]


def random_request(rng, vocabulary, stems, longest_tail=12):
    """A seeded request that shares a prefix with others, with a random mix of features."""
    stem = rng.choice(stems)
    tail = [rng.randrange(vocabulary) for _ in range(rng.randrange(longest_tail))]
    params = {"max_tokens": rng.randint(1, 20), "seed": rng.randrange(1000), "priority": rng.randint(-1, 1)}
    features = [
        {"temperature": 0},
        {"top_k": 5, "top_p": 0.9, "min_p": 0.01},
        {"n": 3},
        {"tenant": "a"},
        {"tenant": "b", "global_priority": True},
        {"num_beams": 3, "length_penalty": 0.7},
        {"logprobs": 2},
        {"prompt_logprobs": 1},
        {"ignore_eos": True},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.2},
        {"min_tokens": 1, "logit_bias": {5: 1.5}},
        {"stop": ["#$"], "bad_words": ["%&"]},
    ]
    for feature in rng.sample(features, rng.randrange(5)):
        params |= feature
    return stem[: rng.randint(1, len(stem))] + tail, params


def run_in_a_crowd(engine, requests, rng):
    """Submits at random moments and cancels a few. Returns the answers of the others, by index."""
    driver, cancelled = Driver(engine), set()
    for prompt, params in requests:
        driver.submit(prompt, **params)
        for _ in range(rng.choice([0, 0, 1, 5])):
            driver.step()
        if rng.random() < 0.15:
            cancelled.add(victim := rng.choice(list(driver.answers)))
            engine.cancel(victim)
    driver.finish()
    return {int(name): answer for name, answer in driver.answers.items() if name not in cancelled}


def steady_clock():
    """Makes every step look equally long, so that a speculator always finds drafting worthwhile."""
    ticks = iter(range(10**9))
    return lambda: float(next(ticks))
