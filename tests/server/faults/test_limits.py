"""Too many requests, a reader that stalls, too much input, and too little shared memory."""

import contextlib
import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.model_repository.wire import HTTP, post, start
from tests.server.faults.support import (
    CONTEXT,
    DOORS,
    ENDLESS,
    MAX_ANSWER_TOKENS,
    answer,
    begun,
    error_of,
    good_streams,
    health,
    stream,
)
from tests.support.serving import UPWELL, serve, wait_for

MIB = 2**20
NO_NAMESPACE = "this user may not make a mount namespace with unshare"


@pytest.mark.slow
def test_ten_times_the_capacity_is_refused_while_the_admitted_go_on(server):
    expected = answer(server)
    server.settle()
    refused = server.metric("llm_requests_total", outcome="unavailable")
    with ThreadPoolExecutor(84) as pool, contextlib.ExitStack() as leaving:
        # Triton's ports are one tenant and the gateway another, and each has its share.
        running = [begun(stream(server, door, ENDLESS)) for door in (*DOORS, "gateway")]
        for each in running:
            leaving.callback(each.close)
        waiting = [pool.submit(answer, server, door=door) for door in (*DOORS, "gateway")]
        wait_for(lambda: server.metric("llm_waiting_requests") == 4)

        # No place ever comes free, so a refusal that waited for one would never come.
        errors = list(pool.map(lambda index: error_of(stream(server, DOORS[index % 3], 1)), range(80)))
        assert all("the queue is full at 8 requests" in error for error in errors)
        assert all(error.startswith("429") for error in errors[2::3])
        assert health(server.gateway_url) == (200, 200)
        wait_for(lambda: server.metric("llm_requests_total", outcome="unavailable") == refused + 80)
        assert (server.metric("llm_active_requests"), server.metric("llm_waiting_requests")) == (4, 4)

        for each in running:
            text = ""
            while len(text) < len(expected):
                text += next(each)
            # The last character of the short answer may be a cut one.
            assert text.startswith(expected[:-1])
        leaving.close()
        assert [each.result() for each in waiting] == [expected] * 4


@pytest.mark.slow
def test_stalled_readers_hold_no_one_up_and_are_owed_one_bounded_answer_each(server):
    expected = answer(server, MAX_ANSWER_TOKENS // 21)
    with good_streams(server):
        stalled = [begun(stream(server, door, ENDLESS, logprobs=20)) for door in DOORS]
        wait_for(lambda: server.metric("llm_active_requests") >= 3)
        wait_for(lambda: server.metric("llm_active_requests") == 0)
    assert server.metric("llm_kv_blocks_used") < 10
    assert ["".join(each) for each in stalled] == [expected] * 3


def test_the_answer_limit_is_shared_by_the_choices(server):
    params = {"n": 100, "logprobs": 20, "max_tokens": None, "ignore_eos": True}
    flags = {"return_num_output_tokens": True, "return_finish_reason": True}
    (whole,) = start(server, "llm", text_input="a" * 300, sampling_parameters=params, **flags).rest()
    assert whole["num_output_tokens"] == [(MAX_ANSWER_TOKENS - 100 * 300) // 2100] * 100
    assert set(whole["finish_reason"]) == {"length"}


def test_a_prompt_that_each_choice_would_repeat_past_the_limit_is_refused(server):
    body = {"prompt": [5] * 8000, "echo": True, "logprobs": 20, "n": 128}
    response = HTTP.post(f"{server.gateway_url}/v1/completions", json=body)
    assert response.status_code == 400
    assert "the limit is 63000 (max_answer_tokens)" in response.text
    long = {"text_input": "a" * 3100}
    for model, inputs in [
        ("llm", {"sampling_parameters": {"n": 21}}),
        ("llm", {"sampling_parameters": {"prompt_logprobs": 20}, "stream": True}),
        ("ensemble", {"sampling_parameters": {"n": 21}, "max_tokens": 1}),
    ]:
        assert "the limit is 63000 (max_answer_tokens)" in start(server, model, **long, **inputs).error()
    assert start(server, "llm", **long, sampling_parameters={"n": 21, "max_tokens": 1}, stream=True).rest()


def test_costly_schemas_do_not_hold_up_a_cheap_one(server):
    def ask(objects, name):
        inner = {"properties": {f"{name}{index}": {"const": 0} for index in range(1000)}}
        schema = {"properties": {f"o{index}": inner for index in range(objects)}}
        params = {"structured_outputs": {"json": schema}, "max_tokens": 1}
        return start(server, "llm", text_input="a", sampling_parameters=params)

    costly = [ask(3, name) for name in "abcdefgh"]
    assert ask(0, "cheap").rest()
    # First come, first served on four threads, five of them would have gone before it.
    assert sum(not each.arrivals.empty() for each in costly) <= 2
    for each in costly[1:]:
        each.cancel()
    assert costly[0].rest()


@contextlib.contextmanager
def memory_cap(server, growth):
    """Any of the server's processes that takes `growth` more bytes fails to allocate."""
    limits = {process: process.rlimit(resource.RLIMIT_DATA) for process in server.processes()}
    for process, (_, hard) in limits.items():
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + growth, hard))
    try:
        yield
    finally:
        for process, limit in limits.items():
            process.rlimit(resource.RLIMIT_DATA, limit)


@pytest.mark.slow
def test_input_past_each_limit_is_refused_under_a_cap_on_memory(server):
    def messages(content):
        return json.dumps([{"role": "user", "content": content}])

    def params(**given):
        return {"text_input": "a", "sampling_parameters": given}

    longest = "a " * (4 * MIB)
    cases = [
        ("llm", {"text_input": longest + "a"}, "at most 8388608 bytes"),
        ("llm", {"text_input": longest}, f"the limit is {CONTEXT} tokens"),
        ("llm", {"text_input": longest[: 8 * CONTEXT]}, f"the limit is {CONTEXT} tokens"),
        ("llm", {"text_input": longest[:CONTEXT]}, f"the limit is {CONTEXT} tokens"),
        ("llm", {"input_ids": np.ones(2**21 + 1)}, "at most 2097152 items"),
        ("llm", {"input_ids": np.ones(2**21)}, f"the limit is {CONTEXT} tokens"),
        ("llm", params(n=129), "n must be"),
        ("llm", params(num_beams=10**9), "num_beams must be"),
        ("llm", params(logprobs=21), "logprobs must be"),
        ("llm", params(stop=["a"] * 100_000), "at most 64 items"),
        ("llm", params(bad_words=["a" * 257]), "1 to 256 characters"),
        ("llm", params(logit_bias=dict.fromkeys(range(100_000), 1)), "at most 1024 tokens"),
        ("llm", params(n=2, min_tokens=MAX_ANSWER_TOKENS, max_tokens=None), "max_answer_tokens is 63000"),
        ("chat", {"messages": messages(longest[:-100])}, "max_model_len"),
        ("ensemble", {"text_input": longest, "max_tokens": 1}, "too many for max_model_len"),
    ]
    engine = server.engine()
    with good_streams(server), memory_cap(server, 400 * MIB):
        for model, inputs, cause in cases:
            error = start(server, model, **inputs).error()
            assert "INVALID_ARG: " in error and cause in error
        body = {"prompt": longest}
        assert HTTP.post(f"{server.gateway_url}/v1/completions", json=body).status_code == 413
    assert server.engine() == engine


@pytest.mark.slow
def test_what_64_mb_of_shared_memory_cannot_hold_is_refused_with_the_remedy(server, with_shm):
    if not with_shm:
        pytest.skip(NO_NAMESPACE)
    large = {
        "text_input": "a",
        "max_tokens": 500,
        "ignore_eos": True,
        "logprobs": 20,
        "return_logprobs": True,
    }
    filler = Path(f"/proc/{server.pid}/root/dev/shm/filler")
    with good_streams(server):
        assert "--shm-size" in start(server, "llm", text_input="a" * 70 * MIB).error()
        with filler.open("wb") as file, contextlib.ExitStack() as cleanup:
            cleanup.callback(filler.unlink)
            room = os.fstatvfs(file.fileno())
            assert room.f_blocks * room.f_frsize == 64 * MIB
            os.posix_fallocate(file.fileno(), 0, room.f_bavail * room.f_frsize)
            assert "--shm-size" in post(server, "llm_unary", **large).json()["error"]
        assert len(json.loads(post(server, "llm_unary", **large).json()["logprobs"])) == 500


@pytest.mark.slow
def test_too_little_shared_memory_to_start_is_named(tiny_llama, with_shm):
    if not with_shm:
        pytest.skip(NO_NAMESPACE)
    with serve(tiny_llama, command=[*with_shm("512k"), *UPWELL], wait=False) as server:
        assert server.process.wait(120) == 1
        assert "--shm-size" in server.log.splitlines()[-1]
