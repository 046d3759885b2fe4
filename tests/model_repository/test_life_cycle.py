"""Cancels, unloads and crashes. Every test leaves `own_server` idle, with `llm` loaded."""

import contextlib
import json
import queue
import time
from pathlib import Path

import psutil
import pytest
import tritonclient.grpc

from tests.model_repository.wire import (
    HTTP,
    cancel_open_streams,
    generate,
    infer,
    post,
    start,
    tensors,
    wait_until_idle,
)
from tests.support.serving import serve, wait_for

FOR_EVER = 500_000
ENDLESS = {
    "llm": {"text_input": "a", "sampling_parameters": {"max_tokens": FOR_EVER, "ignore_eos": True}},
    "ensemble": {"text_input": "a", "max_tokens": FOR_EVER, "end_id": -1},
}
STEPS = ["preprocessing", "generation", "postprocessing"]


@pytest.fixture
def server(own_server):
    need(own_server, "llm")
    wait_until_idle(own_server)
    yield own_server
    cancel_open_streams()
    wait_until_idle(own_server)


def need(server, *models):
    for model in models:
        if not server.is_ready(model):
            server.load(model)


def running(server, model, **more):
    stream = start(server, model, stream=True, **ENDLESS[model] | more)
    stream.next()
    return stream


def processes(server, word):
    found = []
    for process in server.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if word in " ".join(process.cmdline()):
                found.append(process)
    return found


def engine(server):
    (only,) = processes(server, "upwell_server.engine_process")
    return only


def wait_for_gauge(server, name, value):
    wait_for(lambda: server.metric(name) == value)


@pytest.mark.parametrize(("model", "stream"), [("llm", True), ("llm", False), ("ensemble", True)])
def test_a_grpc_cancel_frees_the_blocks(server, model, stream):
    need(server, model)
    before = server.metric("llm_requests_total", outcome="cancelled")
    call = start(server, model, stream=stream, **ENDLESS[model])
    wait_for(lambda: server.metric("llm_kv_blocks_used"))
    call.cancel()
    wait_until_idle(server)
    wait_for(lambda: server.metric("llm_requests_total", outcome="cancelled") > before)


def test_a_unary_grpc_cancel_frees_the_blocks(server):
    need(server, "llm_unary")
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        call = client.async_infer(
            "llm_unary", tensors(server, "llm_unary", ENDLESS["llm"]), lambda result, error: None
        )
        wait_for(lambda: server.metric("llm_kv_blocks_used"))
        call.cancel()
        wait_until_idle(server)


@pytest.mark.parametrize("model", ["llm", "ensemble"])
def test_a_dropped_http_stream_frees_the_blocks(server, model):
    need(server, model)
    body = {"text_input": "a", "stream": True, "max_tokens": FOR_EVER}
    body |= {"ignore_eos": True} if model == "llm" else {"end_id": -1}
    with HTTP.stream("POST", f"{server.http_url}/v2/models/{model}/generate_stream", json=body):
        wait_for(lambda: server.metric("llm_kv_blocks_used"))
    wait_until_idle(server)


def test_a_full_queue_refuses_and_a_queued_request_can_be_cancelled(server):
    active = [running(server, "llm") for _ in range(4)]
    queued = [start(server, "llm", stream=True, **ENDLESS["llm"]) for _ in range(2)]
    wait_for_gauge(server, "llm_waiting_requests", 2)
    assert post(server, "llm", text_input="a").json()["error"].startswith("UNAVAILABLE: the queue is full")
    for stream in queued:
        stream.cancel()
    wait_for_gauge(server, "llm_waiting_requests", 0)
    assert server.metric("llm_active_requests") == 4
    for stream in active:
        stream.cancel()


def test_the_models_share_one_batch_and_outlive_each_other(server):
    need(server, "ensemble", "llm_unary")
    the_engine, loads = engine(server), server.log.count("upwell: loaded")
    streams = [running(server, "llm"), running(server, "ensemble")]
    wait_for_gauge(server, "llm_active_requests", 2)
    streams[0].cancel()

    # llm started the engine, and published its metrics.
    server.unload("llm")
    assert not processes(server, "/llm/1/model.py")
    wait_for_gauge(server, "llm_active_requests", 1)
    server.load("llm")
    server.load("llm_unary")
    assert (
        generate(server, "llm", text_input="a", seed=1)["text_output"]
        == (generate(server, "llm_unary", text_input="a", seed=1)["text_output"])
    )
    assert not streams[1].ended and streams[1].next()
    assert server.metric("llm_active_requests") >= 1
    streams[1].cancel()
    assert (engine(server), server.log.count("upwell: loaded")) == (the_engine, loads)


def test_an_ensemble_unloads_after_cancels_and_errors_in_mid_stream(server):
    need(server, "ensemble")
    assert start(server, "ensemble", text_input="a", max_tokens=5, stream=True).rest()
    running(server, "ensemble").cancel()
    assert "INVALID_ARG" in start(server, "ensemble", text_input="", max_tokens=5).error()
    late = [running(server, "ensemble", sampling_parameters={"timeout": 4}) for _ in range(3)]
    assert all("DEADLINE_EXCEEDED: " in stream.error() for stream in late)
    for model in ["ensemble", *STEPS]:
        server.unload(model)
    assert not any(processes(server, f"/{step}/1/model.py") for step in STEPS)


def test_unloading_lets_an_open_stream_finish(server):
    need(server, "llm_info")
    params = {"max_tokens": 3000, "ignore_eos": True}
    stream = running(server, "llm", sampling_parameters=params, return_finish_reason=True)
    HTTP.post(f"{server.http_url}/v2/repository/models/llm/unload").raise_for_status()
    assert stream.rest()[-1]["finish_reason"] == ["length"]
    wait_for(lambda: not processes(server, "/llm/1/model.py"))
    server.load("llm")


def test_a_model_reloads_under_its_own_open_stream(server):
    answer, the_engine = generate(server, "llm", text_input="a", seed=1), engine(server)
    stream = running(server, "llm")
    # A new configuration makes Triton start the model afresh.
    config = HTTP.get(f"{server.http_url}/v2/models/llm/config").json()
    config["parameters"]["release"] = {"string_value": "2"}
    body = {"parameters": {"config": json.dumps(config)}}
    HTTP.post(f"{server.http_url}/v2/repository/models/llm/load", json=body).raise_for_status()
    assert len(processes(server, "/llm/1/model.py")) == 2
    assert generate(server, "llm", text_input="a", seed=1) == answer
    for _ in range(stream.arrivals.qsize() + 2):
        assert stream.next() and not stream.ended
    stream.cancel()
    wait_for(lambda: len(processes(server, "/llm/1/model.py")) == 1)
    assert engine(server) == the_engine


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"instance_group": [{"count": 4, "kind": "KIND_CPU"}]},
            "upwell: postprocessing must have one instance",
        ),
        ({"dynamic_batching": {}}, "upwell: postprocessing must not use dynamic_batching"),
    ],
)
def test_a_postprocessing_config_that_would_break_streams_is_refused(server, change, message):
    need(server, "postprocessing")
    config = HTTP.get(f"{server.http_url}/v2/models/postprocessing/config").json()
    server.unload("postprocessing")
    body = {"parameters": {"config": json.dumps(config | change)}}
    response = HTTP.post(f"{server.http_url}/v2/repository/models/postprocessing/load", json=body)
    assert message in response.json()["error"]


def test_a_count_that_would_still_give_one_engine_is_refused(server):
    need(server, "generation")
    config = HTTP.get(f"{server.http_url}/v2/models/generation/config").json()
    server.unload("generation")
    body = {"parameters": {"config": json.dumps(config | {"instance_group": [{"count": 2}]})}}
    response = HTTP.post(f"{server.http_url}/v2/repository/models/generation/load", json=body)
    assert "upwell: generation has 2 instances, but an LLM has one engine" in response.json()["error"]


def test_shared_memory_levels_off_and_goes_with_the_model(server):
    need(server, "llm_info")

    def region():
        (stub,) = processes(server, "/llm/1/model.py")
        return Path("/dev/shm", stub.cmdline()[2].lstrip("/"))

    def burst():
        short = tensors(server, "llm", {"text_input": "a", "sampling_parameters": {"max_tokens": 1}})
        endless = tensors(server, "llm", ENDLESS["llm"])
        ends = queue.SimpleQueue()
        with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
            client.start_stream(lambda result, error: ends.put(error))
            for _ in range(200):
                client.async_stream_infer("llm", short)
                assert ends.get(timeout=60) is None
            client.stop_stream()
            for _ in range(3):
                client.start_stream(lambda result, error: None)
                for _ in range(4):
                    client.async_stream_infer("llm", endless)
                wait_for_gauge(server, "llm_active_requests", 4)
                client.stop_stream(cancel_requests=True)
                wait_until_idle(server)
        return region().stat().st_size

    assert burst() == burst() < 4 * 2**20
    first = region()
    server.unload("llm")
    assert not first.exists()
    server.load("llm")


def test_a_timeout_holds_while_the_engine_does_not_answer(server):
    frozen = engine(server)
    frozen.suspend()
    try:
        response = post(server, "llm", text_input="a", timeout=0.1)
    finally:
        frozen.resume()
    assert response.json()["error"] == "DEADLINE_EXCEEDED: the request ran past its timeout of 0.1 s"


@pytest.mark.slow
def test_a_killed_engine_fails_open_requests_and_comes_back(server):
    need(server, "ensemble", "llm_info")
    answer = generate(server, "llm", text_input="a", seed=1)
    streams = [running(server, "llm"), running(server, "ensemble")]
    killed = engine(server)
    killed.kill()
    began = time.monotonic()
    assert all("UNAVAILABLE: the engine stopped" in stream.error() for stream in streams)
    assert time.monotonic() - began < 5
    assert post(server, "llm_info", "infer", inputs=[]).status_code == 503
    assert generate(server, "llm", text_input="a", seed=1) == answer
    wait_for(lambda: post(server, "llm_info", "infer", inputs=[]).status_code == 200)
    assert engine(server) != killed
    wait_for(lambda: server.metric("llm_tokens_generated_total") > 0)
    server.unload("ensemble")


def test_one_model_loads_alone_and_the_engine_leaves_with_it(tiny_llama):
    with serve(tiny_llama, models=["postprocessing"]) as alone:
        assert infer(alone, "postprocessing", TOKENS_BATCH=[67], SEQUENCE_LENGTH=1) == {"OUTPUT": ["a"]}
        wait_for(lambda: alone.metric("llm_kv_blocks_total"))
        the_engine = engine(alone)
        alone.unload("postprocessing")
        wait_for(lambda: not the_engine.is_running() or the_engine.status() == psutil.STATUS_ZOMBIE)
