"""What goes wrong in the middle of a step harms no other request."""

import signal

import pytest

from tests.support.engines import Driver, fake_engine
from upwell_engine import LLM, SamplingParams
from upwell_engine.errors import DeadlineExceeded, EngineError
from upwell_engine.text.stream import TextStream

PROMPT = [list(range(10, 110))]
GREEDY = SamplingParams(temperature=0)


def before_the_next_forward(llm, action):
    runner = llm._engine._runner
    forward = runner._forward

    def once(batch):
        runner._forward = forward
        action()
        return forward(batch)

    runner._forward = once


def test_ctrl_c_leaves_the_prefix_cache_sound(tiny_llama):
    llm = LLM(tiny_llama)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        before_the_next_forward(llm, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPT, GREEDY)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert llm._engine.stats().generated_tokens <= 1
    assert llm.generate(PROMPT, GREEDY) == LLM(tiny_llama).generate(PROMPT, GREEDY)
    assert llm._engine.stats().prefix_cache_hit_tokens > 0


def test_after_half_a_step_no_answer_is_given(tiny_llama):
    def run_out():
        raise MemoryError

    llm = LLM(tiny_llama)
    before_the_next_forward(llm, run_out)
    with pytest.raises(MemoryError):
        llm.generate(PROMPT, GREEDY)
    with pytest.raises(EngineError, match=r"failed with MemoryError.*make a new LLM"):
        llm.generate(PROMPT, GREEDY)


def test_prompts_that_fail_in_mid_run_lose_no_other_result(tiny_llama):
    llm = LLM(tiny_llama, max_num_seqs=1, max_queue_size=1)
    late = SamplingParams(timeout=1e-9)
    with pytest.raises(DeadlineExceeded, match="prompt 1: ") as raised:
        llm.generate(["a", "b", "c", "d"], [GREEDY, late, late, GREEDY])
    first, second, third, last = raised.value.results
    assert [first, last] == llm.generate(["a", "d"], GREEDY)
    assert second is raised.value and str(third).startswith("prompt 2: ")


def test_an_unforeseen_error_in_one_requests_text_fails_it_alone(monkeypatch):
    monkeypatch.setattr(TextStream, "_screen", lambda *_: {}["surprise"])
    driver = Driver(fake_engine())
    params = {"temperature": 0, "ignore_eos": True}
    bad, good = driver.submit([3], stop="x", n=2, **params), driver.submit([3], **params)
    driver.finish()
    assert driver.answers[bad].failure.message == "KeyError: 'surprise'"
    assert driver.answers[good] == Driver(fake_engine()).run([3], **params)
