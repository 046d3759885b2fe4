"""A CPU's token budget follows the machine's speed."""

import pytest

from tests.support.engines import Driver, fake_engine
from upwell_engine.loading import load_engine
from upwell_engine.runtime import loader
from upwell_engine.runtime.pacing import token_budgets
from upwell_engine.settings import EngineSettings


@pytest.mark.parametrize(
    ("rate", "budgets", "most_seconds"),
    [(20, (128, 192), 1.6), (400, (128, 384), 0.5), (3000, (736, 2048), 0.1), (10**6, (2048, 2048), 0.1)],
)
def test_budgets_follow_the_speed_and_take_little_time_to_find(rate, budgets, most_seconds):
    spent = []

    def prefill(tokens):
        spent.append(tokens / rate)
        return tokens, spent[-1]

    assert token_budgets(prefill) == budgets
    assert sum(spent) <= most_seconds


def test_steps_are_short_only_while_a_stream_waits():
    driver = Driver(fake_engine(budget=64))
    driver.engine.scheduler.paced_budget, model = 16, driver.engine.model

    def next_step():
        before = model.computed_tokens
        driver.step()
        return model.computed_tokens - before

    driver.submit([3] * 70, max_tokens=4, ignore_eos=True)
    assert [next_step(), next_step()] == [64, 6]
    driver.submit([4] * 200)
    assert [next_step() for _ in range(4)] == [16, 16, 16, 64]


@pytest.mark.parametrize(
    ("settings", "budgets"),
    [({}, (160, 640)), ({"max_num_seqs": 200}, (200, 640)), ({"max_num_batched_tokens": 50}, (50, 50))],
)
def test_the_engine_takes_and_shows_the_measured_budget(tiny_llama, monkeypatch, settings, budgets):
    def measured(prefill):
        tokens, seconds = prefill(32)
        assert tokens == 32 and seconds > 0
        return 160, 640

    monkeypatch.setattr(loader, "token_budgets", measured)
    engine = load_engine(EngineSettings(model=tiny_llama, device="cpu", **settings))
    assert (engine.scheduler.paced_budget, engine.scheduler.token_budget) == budgets
    assert engine.info.max_num_batched_tokens == budgets[0]
    assert engine.stats().kv_blocks_used == 0
