"""What one caller can do to another, counted in steps of the fake model."""

import random

import pytest

from tests.support.engines import Driver, fake_engine
from upwell_engine.errors import Unavailable

ENDLESS = {"max_tokens": 4000, "ignore_eos": True}
BRIEF = {"max_tokens": 3, "ignore_eos": True}
CALLERS = pytest.mark.parametrize(
    ("heavy", "other"), [("a", "b"), ("a", "a"), (None, None), (None, "a"), ("a", None)]
)


def as_on_a_cpu(**options):
    return Driver(
        fake_engine(**{"pages": 2048, "page_size": 16, "max_sequences": 64, "budget": 192} | options)
    )


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 12), k=length)


def run(driver, steps):
    for _ in range(steps):
        driver.step()


def length(driver, name):
    return sum(map(len, driver.answers[name].tokens.values()))


def steps_to_first_token(driver, tokens=20, **params):
    name = driver.submit(prompt(tokens, seed=-1000), max_tokens=1, **params)
    for step in range(1, 100):
        driver.step()
        if driver.answers[name].done:
            return step
    raise AssertionError("no answer in 100 steps")


@CALLERS
@pytest.mark.parametrize("priority", [0, -1])
@pytest.mark.parametrize("many", ["n", "num_beams"])
def test_many_choices_stop_no_stream_and_delay_no_newcomer(heavy, other, priority, many):
    driver = as_on_a_cpu()
    stream = driver.submit([3], tenant=other, **ENDLESS)
    driver.step()
    driver.submit([4], tenant=heavy, priority=priority, **{many: 64}, **ENDLESS)
    run(driver, 4)
    assert len(driver.engine.scheduler.running) > 56, "room that no one else wants is used"
    later = driver.submit([5], tenant=other, **ENDLESS)
    assert steps_to_first_token(driver, tenant=other) == 1
    run(driver, 10)
    assert (length(driver, stream), length(driver, later)) == (16, 11)


@CALLERS
def test_many_choices_do_not_keep_every_page(heavy, other):
    driver = as_on_a_cpu(pages=16)
    driver.submit([4], tenant=heavy, n=8, max_tokens=100, ignore_eos=True)
    run(driver, 20)
    assert driver.engine.scheduler.pool.free == 0
    assert steps_to_first_token(driver, 100, tenant=other) == 1


@CALLERS
@pytest.mark.parametrize("params", [{}, {"priority": -1}, {"prompt_logprobs": 0}], ids=str)
def test_short_prompts_and_streams_do_not_wait_out_long_prompts(heavy, other, params):
    driver = as_on_a_cpu()
    stream = driver.submit([3], tenant=other, **ENDLESS)
    for seed in (0, 0, 1):
        driver.submit(prompt(4000, seed), tenant=heavy, **params)
    run(driver, 2)
    assert steps_to_first_token(driver, tenant=other) == 1
    assert length(driver, stream) == 3


@pytest.mark.parametrize("params", [{}, {"prompt_logprobs": 0}], ids=str)
def test_short_prompts_do_not_starve_a_long_one(params):
    driver = Driver(fake_engine(max_sequences=16, budget=64))
    driver.engine.scheduler.logit_budget = 32
    long = driver.submit(prompt(160), max_tokens=1, **params)
    for step in range(20):
        for index in range(10):
            driver.submit(prompt(8, 10 * step + index + 1), max_tokens=1, **params)
        driver.step()
    assert driver.answers[long].done


@pytest.mark.parametrize("priority", [0, -1000])
@pytest.mark.parametrize("room", [{}, {"pages": 40}, {"budget": 48, "max_sequences": 8}], ids=str)
@pytest.mark.parametrize("reply", [1, 300])
def test_a_backlog_does_not_delay_another_tenant(priority, room, reply):
    driver = as_on_a_cpu(**room)
    for seed in range(300):
        driver.submit(prompt(16, seed), tenant="a", priority=priority, max_tokens=reply, ignore_eos=True)
    run(driver, 10)
    assert steps_to_first_token(driver, 30, tenant="b") <= 3


def test_backlogs_share_the_batch_equally_and_then_preempt_no_more():
    driver = Driver(fake_engine(max_sequences=8))
    for tenant in "abc":
        for _ in range(20):
            driver.submit([3], tenant=tenant, priority=-ord(tenant), max_tokens=10, ignore_eos=True)
        driver.step()
    assert sorted(map(len, driver.engine.scheduler.running.tenants.values())) == [2, 3, 3]
    preemptions = driver.engine.stats().preemptions
    driver.finish()
    assert driver.engine.stats().preemptions == preemptions == 4 + 2


def test_more_tenants_than_places_take_turns():
    driver = Driver(fake_engine(max_sequences=1))
    tenants = {driver.submit([3], tenant=tenant, **BRIEF): tenant for tenant in "aaabbbccc"}
    driver.finish()
    assert "".join(tenants[name] for name in driver.finish_order) == "abcabcabc"
    assert driver.engine.stats().preemptions == 0


def test_a_small_pool_does_not_thrash_between_tenants():
    driver = Driver(fake_engine(pages=40))
    for seed in range(30):
        driver.submit(prompt(20, seed), tenant="abc"[seed % 3], max_tokens=20, ignore_eos=True)
    driver.finish()
    assert driver.engine.model.computed_tokens < 1.3 * 30 * 39


def test_a_tenants_priority_orders_its_queue_and_stops_no_stream():
    driver = Driver(fake_engine(max_sequences=1))
    running = driver.submit([3], tenant="a", **BRIEF)
    driver.step()
    ordinary, urgent = (driver.submit([4], tenant="a", priority=each, **BRIEF) for each in (0, -1))
    driver.finish()
    assert driver.finish_order == [running, urgent, ordinary]


@pytest.mark.parametrize(
    ("params", "places"),
    [
        ({"tenant": "b", "priority": -1}, 4),
        ({"tenant": "b", "priority": -1, "global_priority": True}, 7),
        ({"tenant": "b", "global_priority": True}, 4),
        ({"priority": -1}, 7),
        ({"priority": 1}, 1),
    ],
)
def test_only_a_global_priority_counts_between_tenants_and_each_keeps_one_place(params, places):
    driver = Driver(fake_engine(max_sequences=8))
    for each in ({"tenant": "a"}, params):
        names = [driver.submit([3], max_tokens=50, ignore_eos=True, **each) for _ in range(8)]
        run(driver, 2)
    assert sum(length(driver, name) > 0 for name in names) == places


@pytest.mark.parametrize("many", ["n", "num_beams"])
def test_extra_choices_finish_under_a_backlog_that_never_ends(many):
    driver = Driver(fake_engine(max_sequences=8))
    wide = driver.submit([4], **{many: 12}, **BRIEF)
    for _ in range(12 * 3 + 3):
        for _ in range(8):
            driver.submit([3], **BRIEF)
        driver.step()
    assert driver.answers[wide].done


def test_a_full_queue_still_takes_another_tenants_share_and_stays_bounded():
    driver = Driver(fake_engine(max_sequences=4, max_queue_size=4))

    def admitted(tenant):
        for count in range(100):
            try:
                driver.submit([3], tenant=tenant, **BRIEF)
            except Unavailable:
                return count

    assert [admitted(tenant) for tenant in "abcdef"] == [8, 2, 1, 1, 0, 0]
    driver.finish()
    assert admitted("f") == 8
