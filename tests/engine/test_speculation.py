"""When speculation is used, on a clock that the test drives. test_same_tokens.py checks its tokens."""

import pytest

from tests.support.engines import Driver, fake_engine, fake_parts
from upwell_engine import LLM, SamplingParams
from upwell_engine.speculation.draft_model import DraftModel
from upwell_engine.speculation.ngram import continuation
from upwell_engine.speculation.speculator import LONGEST_DRAFT, Speculator


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 9, 1, 2], [3, 4, 5]),
        ([7, 1, 2, 3, 8, 1, 2, 4, 7, 1, 2], [3, 8, 1]),
        ([5, 6, 5, 6], [5, 6, 5]),
        ([1, 2, 3], []),
        ([1], []),
        ([256, 512, 0, 9, 1, 2], []),  # The bytes of 1, 2 occur earlier, but not at a token's border.
    ],
)
def test_ngram_continuation(tokens, expected):
    assert continuation(tokens, 3) == expected


def simulated_seconds(clients, speculate, draft_is_right=True, row_cost=0.05, draft_cost=0.1):
    """A step costs 1 plus `row_cost` a token, and a step of the draft model `draft_cost` times that."""
    now = [0.0]

    def charge(runner, model, scale, wrong=False):
        def forward(batch):
            now[0] += scale * (1 + row_cost * len(batch.ids))
            return model(batch) * (-1 if wrong else 1)

        runner._forward = forward

    speculator = None
    if speculate:
        scheduler, runner, model = fake_parts(1024)
        charge(runner, model, draft_cost, wrong=not draft_is_right)
        speculator = Speculator(DraftModel(scheduler, runner, 1024), lambda: now[0])
    engine = fake_engine(1024, budget=256, speculator=speculator)
    charge(engine._runner, engine.model, 1)
    driver = Driver(engine)
    for client in range(clients):
        driver.submit([3 + client] * 8, max_tokens=200, temperature=0, ignore_eos=True)
    driver.finish()
    return now[0]


def test_good_drafts_are_used():
    assert simulated_seconds(1, False) > 3 * simulated_seconds(1, True)


@pytest.mark.parametrize(
    "case",
    [
        {"clients": 1, "draft_is_right": False},
        {"clients": 1, "draft_cost": 1.5},
        {"clients": 8, "row_cost": 5, "draft_cost": 0.4},
    ],
    ids=["poor acceptance", "slow draft model", "under load"],
)
def test_it_backs_off_by_itself(case):
    assert simulated_seconds(speculate=True, **case) < 1.05 * simulated_seconds(speculate=False, **case)


def test_a_real_draft_model_gives_the_same_tokens(tiny_llama):
    params = [SamplingParams(max_tokens=60, ignore_eos=True, temperature=t, seed=3) for t in (0, 0.9)]
    drafting = LLM(tiny_llama, speculative=tiny_llama)
    assert drafting.generate(["a", "b"], params) == LLM(tiny_llama, speculative="none").generate(
        ["a", "b"], params
    )
    stats = drafting._engine.stats()
    assert stats.accepted_draft_tokens == stats.drafted_tokens > 0


def test_a_cpu_drafts_unless_told_not_to(tiny_llama):
    params = SamplingParams(max_tokens=60, ignore_eos=True, logit_bias={7: 100}, logprobs=1, seed=0)
    default, off = LLM(tiny_llama, device="cpu"), LLM(tiny_llama, device="cpu", speculative="None")
    assert default.generate("a", params) == off.generate("a", params)
    assert default._engine.stats().accepted_draft_tokens > 0 == off._engine.stats().drafted_tokens


def test_no_drafts_by_default_where_batching_can_change_tokens(tiny_llama, monkeypatch):
    monkeypatch.setattr("upwell_engine.runtime.devices.unavailable_reason", lambda: "there is no library")
    with pytest.warns(RuntimeWarning, match="reference path"):
        assert LLM(tiny_llama, device="cpu")._engine._speculator is None


def test_a_draft_model_reads_a_long_prompt_without_stalling_the_stream():
    scheduler, runner, draft = fake_parts(budget=32)
    engine = fake_engine(speculator=Speculator(DraftModel(scheduler, runner, 1024), lambda: 0.0))
    params = {"max_tokens": 40, "temperature": 0, "ignore_eos": True}
    driver = Driver(engine)
    name = driver.submit([3, 4, 5] * 100, **params)
    while not driver.answers[name].done:
        before = draft.computed_tokens
        driver.step()
        assert draft.computed_tokens - before <= 32 + LONGEST_DRAFT + 2
    assert engine.stats().accepted_draft_tokens == engine.stats().drafted_tokens > 0
    assert driver.answers[name] == Driver(fake_engine()).run([3, 4, 5] * 100, **params)
