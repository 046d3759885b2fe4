"""Adapters come, change and go while requests run."""

import gc
import sys
import threading
from dataclasses import replace

import pytest

from tests.support.adapters import write_adapter
from tests.support.engines import Driver
from upwell_engine import LLM, SamplingParams
from upwell_engine.errors import InvalidArgument, LoadError
from upwell_engine.kernels.adapters import AdapterTable
from upwell_engine.loading import load_engine
from upwell_engine.scheduler.sequence import Salt, Sequence
from upwell_engine.settings import EngineSettings

PROMPT = list(range(3, 53))
PARAMS = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def folders(tiny_llama, tmp_path_factory):
    return [write_adapter(tiny_llama, tmp_path_factory.mktemp("adapter"), seed) for seed in range(3)]


@pytest.fixture(scope="module")
def settings(tiny_llama):
    return EngineSettings(model=tiny_llama, device="cpu", speculative="none", max_num_batched_tokens=64)


@pytest.fixture(scope="module")
def expected(settings, folders):
    """Each adapter's answer from an engine that has seen no other, and then the base's."""
    answers = [Driver(load_engine(replace(settings, model=each))).run(PROMPT, **PARAMS) for each in folders]
    answers.append(Driver(load_engine(settings)).run(PROMPT, **PARAMS))
    assert len({answer.endings[0] for answer in answers}) == 4
    return answers


def held(engine):
    return list(engine.adapters._by_digest.values())


def test_pages_are_shared_by_the_same_weights_and_by_no_others(settings, folders, expected):
    engine = load_engine(
        replace(settings, lora_modules={"a": folders[0], "b": folders[1], "twin": folders[0]})
    )
    driver = Driver(engine)

    def run(name):
        before = engine.stats().prefix_cache_hit_tokens
        return driver.run(PROMPT, **PARAMS, lora_name=name), engine.stats().prefix_cache_hit_tokens - before

    assert [run(name) for name in ("a", "b", None)] == [(expected[at], 0) for at in (0, 1, 3)]
    assert run("twin") == (expected[0], 48)
    # The new weights take the slot of the old, as well as the name.
    engine.unload_adapter("b")
    engine.load_adapter("b", folders[2])
    assert run("b") == (expected[2], 0)
    engine.load_adapter("b", folders[1])
    assert run("b") == (expected[1], 48)


def test_a_salt_applies_from_its_position_on():
    def keys(*salts):
        sequence = Sequence(list(range(12)), 13, 0, None)
        sequence.salts = salts
        return [sequence.key(page, 4) for page in range(3)]

    plain, salted, moved, other = keys(), keys(Salt(4, b"a")), keys(Salt(7, b"a")), keys(Salt(4, b"b"))
    assert [len(set(page)) for page in zip(plain, salted, moved, other, strict=True)] == [1, 4, 4]


def check_requests_end_on_the_weights_they_began_with(engine, folders, expected):
    driver = Driver(engine)
    engine.load_adapter("a", folders[0])
    driver.submit(PROMPT, **PARAMS, lora_name="a")
    driver.step()
    engine.load_adapter("a", folders[1])
    driver.submit(PROMPT, **PARAMS, lora_name="a")
    engine.cancel(driver.submit(PROMPT, **PARAMS, lora_name="a"))
    engine.unload_adapter("a")
    with pytest.raises(InvalidArgument, match="no adapter named 'a'; none is loaded"):
        driver.submit(PROMPT, lora_name="a")
    assert (len(held(engine)), engine.info.adapters) == (2, {})
    driver.finish()
    assert held(engine) == []
    engine.load_adapter("a", folders[2])
    driver.run(PROMPT, **PARAMS, lora_name="a")
    for request, answer in zip("013", expected, strict=False):
        assert driver.answers[request].tokens == answer.tokens
        assert driver.answers[request].endings[0][1] == pytest.approx(answer.endings[0][1], abs=0.01)


def test_requests_end_on_the_weights_they_began_with(settings, folders, expected):
    check_requests_end_on_the_weights_they_began_with(load_engine(settings), folders, expected)


@pytest.mark.slow
def test_so_they_do_on_two_ranks(settings, folders, expected):
    engine = load_engine(replace(settings, tensor_parallel_size=2))
    try:
        check_requests_end_on_the_weights_they_began_with(engine, folders, expected)
    finally:
        engine.close()


def test_requests_run_while_an_adapter_is_half_loaded(settings, folders, expected, monkeypatch):
    engine = load_engine(replace(settings, lora_modules={"a": folders[0]}))
    halfway, go_on, set_entry = threading.Event(), threading.Event(), AdapterTable.set

    def set_and_wait(*arguments):
        set_entry(*arguments)
        halfway.set()
        assert go_on.wait(60)

    monkeypatch.setattr(AdapterTable, "set", set_and_wait)
    (loading := threading.Thread(target=engine.load_adapter, args=("a", folders[1]))).start()
    assert halfway.wait(60)
    during = Driver(engine).run(PROMPT, **PARAMS, lora_name="a")
    go_on.set()
    loading.join()
    assert [during, Driver(engine).run(PROMPT, **PARAMS, lora_name="a")] == expected[:2]


def test_memory_and_slots_are_bounded_and_a_failed_load_changes_nothing(
    settings, folders, expected, monkeypatch
):
    (one,) = held(load_engine(replace(settings, lora_modules={"a": folders[0]})))
    engine = load_engine(replace(settings, lora_memory_gb=2.5 * one.nbytes / 2**30))
    digests = {name: engine.load_adapter(name, folder) for name, folder in zip("ab", folders, strict=False)}
    with pytest.raises(LoadError, match="of lora_memory_gb are free"):
        engine.load_adapter("a", folders[2])
    with monkeypatch.context() as patch, pytest.raises(LoadError, match="at most 2 adapters"):
        patch.setattr("upwell_engine.runtime.adapters.SLOTS", 2)
        engine.load_adapter("c", folders[2])
    assert engine.info.adapters == digests
    assert Driver(engine).run(PROMPT, **PARAMS, lora_name="a") == expected[0]
    engine.unload_adapter("b")
    for folder in folders * 3:
        engine.load_adapter("a", folder)
    assert len(held(engine)) == 1


def test_replacing_an_adapter_leaves_nothing_behind(settings, folders):
    engine = load_engine(settings)

    def objects_after(rounds):
        for folder in folders * rounds:
            engine.load_adapter("a", folder)
        sys._clear_type_cache()  # It holds on to a few thousand attribute names.
        gc.collect()
        return sys.getallocatedblocks()

    before = objects_after(5)
    assert objects_after(20) - before < 20 * len(folders)


def test_the_offline_api(tiny_llama, folders, expected):
    llm, params = LLM(tiny_llama, device="cpu"), SamplingParams(**PARAMS, lora_name="a")
    llm.load_adapter("a", folders[0])
    assert llm.generate([PROMPT], params, use_tqdm=False)[0].outputs[0].token_ids == expected[0].tokens[0]
    with pytest.raises(
        InvalidArgument, match="prompt 1: there is no adapter named 'b'; the loaded ones are a"
    ):
        llm.generate([PROMPT] * 2, [params, replace(params, lora_name="b")])
    with pytest.raises(InvalidArgument, match="the model's own name"):
        llm.load_adapter(tiny_llama, folders[0])
    llm.unload_adapter("a")
    with pytest.raises(InvalidArgument, match="no adapter named 'a'"):
        llm.unload_adapter("a")
