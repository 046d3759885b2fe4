"""Who runs when, on the fake model."""

import time

import pytest

from tests.support.engines import Driver, fake_engine
from upwell_engine.errors import InvalidArgument, Unavailable
from upwell_engine.generation.job import SECONDS_PER_PRIORITY
from upwell_engine.scheduler.scheduler import Scheduler
from upwell_engine.scheduler.sequence import Sequence

LONG = {"max_tokens": 40, "ignore_eos": True, "temperature": 0}
PREFIX = [3, 4, 5, 6, 7, 8, 9, 10] * 4


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def test_requests_join_and_leave_at_every_step():
    driver = Driver(fake_engine())
    first = driver.submit([3], **LONG)
    driver.step()
    second = driver.submit([4], max_tokens=1)
    driver.step()
    assert driver.finish_order == [second]
    assert len(driver.answers[first].tokens[0]) == 2


def test_a_long_prompt_is_chunked_while_streams_go_on():
    driver = Driver(fake_engine(budget=9))
    stream = driver.submit([3], **LONG)
    driver.step()
    late = driver.submit(PREFIX, max_tokens=1)
    for step in range(1, 5):
        assert not driver.answers[late].done
        driver.step()
        assert driver.engine.model.computed_tokens == 1 + 9 * step
        assert len(driver.answers[stream].tokens[0]) == 1 + step
    assert driver.answers[late].done


def test_chunks_shrink_as_the_context_grows():
    scheduler = Scheduler(64, 4, max_sequences=4, token_budget=16, halving_context=16)
    scheduler.add(Sequence([3] * 40, 41, 0, None))
    scheduler.add(Sequence([3] * 41, 42, 1, None))
    steps = [scheduler.plan() for _ in range(5)]
    assert [step.ends for step in steps] == [(16,), (24,), (30,), (35,), (40, 41)]
    assert steps[-1].starts == (35, 40)


@pytest.mark.parametrize("budget", [5, 1000])
def test_requests_that_arrive_together_compute_their_prefix_once(budget):
    driver = Driver(fake_engine(budget=budget))
    for last in range(3, 9):
        driver.submit([*PREFIX, last], max_tokens=1)
    driver.finish()
    assert driver.engine.model.computed_tokens == len(PREFIX) + 6
    assert driver.engine.stats().prefix_cache_hit_tokens == 5 * len(PREFIX)


def test_an_evicted_prefix_is_not_a_hit():
    driver = Driver(fake_engine(pages=12, max_sequences=1))
    expected = driver.run([*PREFIX, 3], max_tokens=8, temperature=0)
    driver.submit([11] * 8, **LONG)
    queued = driver.submit([*PREFIX, 3], max_tokens=8, temperature=0)
    driver.finish()
    assert driver.answers[queued] == expected
    assert driver.engine.stats().prefix_cache_hit_tokens == 0


def test_equal_pages_after_different_starts_are_not_confused():
    driver = Driver(fake_engine())
    driver.run([3, 3, 3, 3, *PREFIX], max_tokens=1)
    driver.run([4, 4, 4, 4, *PREFIX], max_tokens=1)
    assert driver.engine.stats().prefix_cache_hit_tokens == 0


def test_lower_priority_values_go_first_and_preempt(clock):
    driver = Driver(fake_engine(max_sequences=1))
    ordinary = driver.submit([3], **LONG)
    driver.step()
    late, urgent = driver.submit([4], priority=1, **LONG), driver.submit([5], priority=-1, **LONG)
    driver.finish()
    assert driver.finish_order == [urgent, ordinary, late]
    assert driver.engine.stats().preemptions == 1


def test_a_stream_of_urgent_requests_starves_no_one(clock):
    driver = Driver(fake_engine(max_sequences=1))
    patient = driver.submit([3], priority=2, max_tokens=1)
    for _ in range(100):
        driver.submit([4], max_tokens=1)
        driver.step()
        if driver.answers[patient].done:
            break
        clock[0] += 1
    assert clock[0] - 1000 == 2 * SECONDS_PER_PRIORITY


def test_a_full_queue_refuses_at_once_and_recovers():
    driver = Driver(fake_engine(max_sequences=2, max_queue_size=1))
    for _ in range(3):
        driver.submit([3], **LONG)
    with pytest.raises(Unavailable, match="full at 3 requests"):
        driver.submit([3])
    driver.step()
    stats = driver.engine.stats()
    assert (stats.active_requests, stats.waiting_requests) == (2, 1)
    driver.finish()
    assert driver.run([3]).done


def test_deadlines_end_running_and_waiting_requests(clock):
    driver = Driver(fake_engine(max_sequences=1))
    names = [driver.submit([3], timeout=seconds, **LONG) for seconds in (2, 1, 9)]
    driver.step()
    clock[0] += 3
    driver.finish()
    failures = [driver.answers[name].failure for name in names]
    assert [failure and failure.code for failure in failures] == ["DEADLINE_EXCEEDED"] * 2 + [None]
    assert "timeout of 2 s" in failures[0].message
    clock[0] += 100
    assert driver.run([3]).failure is None


@pytest.mark.parametrize("plan_ahead", [False, True])
def test_a_cancel_frees_pages_at_the_next_step(plan_ahead):
    driver = Driver(fake_engine(plan_ahead=plan_ahead))
    name = driver.submit(PREFIX, n=3, **LONG)
    for _ in range(4):
        driver.step()
    assert driver.engine.stats().kv_blocks_used > 8
    driver.engine.cancel(name)
    assert driver.engine.step() == []
    assert driver.engine.stats().kv_blocks_used == 0


def test_the_pool_bounds_prompt_and_reply():
    driver = Driver(fake_engine(pages=3))
    with pytest.raises(InvalidArgument, match=r"13 tokens, but the limit is 12 tokens \(the pool\)"):
        driver.submit([3] * 13)
    answer = driver.run([3] * 9, **LONG)
    assert len(answer.tokens[0]) == 3
    assert answer.endings[0][0] == "length"


def test_choices_compute_their_prompt_once():
    driver = Driver(fake_engine())
    answer = driver.run([*PREFIX, 3, 4], n=4, max_tokens=6, ignore_eos=True, seed=1)
    assert len({tuple(tokens) for tokens in answer.tokens.values()}) == 4
    assert driver.engine.model.computed_tokens == 34 + 3 + 4 * 5
    stats = driver.engine.stats()
    assert (stats.prompt_tokens, stats.generated_tokens) == (34, 24)


def test_four_beams_hold_under_40_percent_of_unshared_pages():
    driver = Driver(fake_engine(page_size=16, budget=512))
    name = driver.submit(PREFIX * 16, num_beams=4, max_tokens=64, ignore_eos=True)
    most = 0
    while not driver.answers[name].done:
        driver.step()
        most = max(most, driver.engine.stats().kv_blocks_used)
    assert 32 + 4 <= most < 0.4 * 4 * (512 + 64) / 16


@pytest.mark.parametrize("room", [{"max_sequences": 4}, {"pages": 13}], ids=str)
def test_beams_that_do_not_fit_at_once_take_turns_beside_an_older_stream(room):
    driver, search = Driver(fake_engine(**room)), {"num_beams": 12, "max_tokens": 3, "ignore_eos": True}
    older, beams, later = (
        driver.submit([3], **LONG),
        driver.submit([4], **search),
        driver.submit([5], max_tokens=1),
    )
    driver.finish()
    assert driver.finish_order[-1] == older
    assert driver.answers[later].done
    assert driver.answers[beams] == Driver(fake_engine(max_sequences=12)).run([4], **search)


def test_no_step_has_more_sequences_or_logit_rows_than_the_kernels_were_sized_for():
    engine, shapes = fake_engine(max_sequences=3), []
    engine.scheduler.logit_budget = 5

    def forward(batch):
        shapes.append((len(batch.context_lengths), len(batch.logit_rows)))
        return engine.model(batch)

    engine._runner._forward = forward
    params = {"n": 8, "prompt_logprobs": 0, "seed": 0, "ignore_eos": True}
    assert Driver(engine).run(PREFIX, **params) == Driver(fake_engine()).run(PREFIX, **params)
    assert [max(sizes) for sizes in zip(*shapes, strict=True)] == [3, 5]
