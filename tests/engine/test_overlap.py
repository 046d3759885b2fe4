"""Requests whose logits are edited: they keep a step in flight, and their tokens do not depend on it."""

import random
import re

import pytest
import torch

from tests.engine.test_same_tokens import MODES, make_requests
from tests.support.engines import FAKE_VOCABULARY, Driver, fake_engine, run_in_a_crowd
from upwell_engine.kernels.memory import zeros_on_demand
from upwell_engine.kernels.reference import ReferenceKernels
from upwell_engine.runtime.runner import Runner
from upwell_engine.sampling import grammar
from upwell_engine.scheduler.step import Step

PATTERN = "(![#$%]|&[&'(]{2}){3,}"
GRAMMAR = {"structured_outputs": {"regex": PATTERN}, "ignore_eos": False}
PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": -0.4, "frequency_penalty": 0.3}
EDITS = [PENALTIES, GRAMMAR, PENALTIES | GRAMMAR | {"logprobs": 3}, {"bad_words": ["!#", "&&&"]}]


@pytest.mark.parametrize("mode", MODES)
def test_a_crowd_of_them_gives_each_its_own_answer(mode, monkeypatch):
    preemptions = accepted = matches = 0
    for seed in range(8):
        rng = random.Random(seed)
        requests = [
            (p, params | rng.choice(EDITS)) for p, params in make_requests(rng, FAKE_VOCABULARY, 8, 24)
        ]
        sizes = {
            "pages": rng.choice([14, 64]),
            "max_sequences": rng.choice([2, 16]),
            "budget": rng.choice([3, 64]),
        }
        engine = fake_engine(**sizes, **MODES[mode]())
        with monkeypatch.context() as patch:
            patch.setattr(grammar, "PARALLEL_FROM_MASKS", 2)
            answers = run_in_a_crowd(engine, requests, rng)
        for index, answer in answers.items():
            prompt, params = requests[index]
            assert not answer.failure
            assert answer == Driver(fake_engine()).run(prompt, **params), (seed, requests[index])
            if "structured_outputs" in params and "stop" not in params and answer.endings[0][0] == "stop":
                assert re.fullmatch(PATTERN, answer.text[0])
                matches += 1
        stats = engine.stats()
        preemptions, accepted = preemptions + stats.preemptions, accepted + stats.accepted_draft_tokens
    assert preemptions > 3
    assert matches > 3
    assert (accepted > 0) == (mode in ("ngram", "draft model"))


@pytest.mark.parametrize("params", [*EDITS, {"num_beams": 2}], ids=str)
def test_none_of_them_stops_the_overlap_of_its_neighbour(params):
    driver = Driver(fake_engine(plan_ahead=True))
    plain = driver.answers[driver.submit([5], ignore_eos=True)]
    driver.submit([6], min_tokens=8, **params)
    for steps in range(8):
        driver.step()
        assert len(plain.tokens[0]) == steps


def test_a_long_sequence_sends_only_its_own_pages():
    batches, packets = [], []
    runner = Runner(ReferenceKernels(), batches.append, [torch.empty(1, 1, 1)], 4)
    runner.tell_other_ranks = packets.append
    tables = [[7], list(range(1000)), *[[8, 9]] * 50]
    ends = tuple(4 * len(table) for table in tables)
    pages = [torch.tensor(table, dtype=torch.int32).numpy().tobytes() for table in tables]
    runner.forward(Step((), tuple(end - 1 for end in ends), ends, (0,) * 52, [3] * 52, pages, []))
    assert len(packets[0]) < 3000
    for row, table in zip(batches[0].page_table.tolist(), tables, strict=True):
        assert row[: len(table)] == table
    assert batches[0].slots.tolist() == [4 * table[-1] + 3 for table in tables]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float16])
def test_pages_are_copied_across_a_pool_too_large_for_32_bit_offsets(dtype):
    last = 2**32 // 1024 // dtype.itemsize
    pool = zeros_on_demand((2, last + 1, 2, 512), dtype, torch.device("cpu"))
    stored = pool.view(torch.uint8)
    for page in (0, last):
        stored[:, page].random_()
    first, final = stored[:, 0].clone(), stored[:, last].clone()
    runner = Runner(ReferenceKernels(), lambda batch: None, [pool], 4)
    runner.forward(Step((), (0,), (1,), (0,), [3], [bytes(4)], [(0, last), (last, last - 1)]))
    assert torch.equal(stored[:, last], first)
    assert torch.equal(stored[:, last - 1], final)
