"""Clients that leave, stall or find no room."""

import contextlib
import json
from http.client import HTTPResponse

import openai
import pytest

from tests.model_repository.wire import wait_until_idle
from tests.server.gateway.support import (
    ENDLESS,
    SMALL,
    events,
    gateway,
    gateway_metric,
    openai_client,
    unread_request,
)
from tests.support.serving import wait_for

# The grammar never lets the model end.
UNENDING_SCHEMA = {"type": "string", "minLength": 100_000}
MESSAGES = [{"role": "user", "content": "a"}]


@pytest.fixture
def server(small_server):
    wait_until_idle(small_server)
    return small_server


@pytest.fixture(scope="module")
def impatient(small_server):
    """A gateway apart, or it would drop the clients that other tests hold open."""
    with gateway("--url", small_server.grpc_url, "--client-timeout", 2) as running:
        yield running.url


@contextlib.contextmanager
def held(server, gauge, path="/v1/completions", body=ENDLESS):
    """Keeps a request open, then leaves, and waits for the engine to hear of it."""
    cancelled = server.metric("llm_requests_total", outcome="cancelled")
    with unread_request(server.gateway_url, path, body):
        wait_for(lambda: server.metric(gauge) == 1)
        yield
        cancelled = max(cancelled, server.metric("llm_requests_total", outcome="cancelled"))
    wait_for(lambda: server.metric("llm_requests_total", outcome="cancelled") > cancelled, 20)
    wait_for(lambda: server.metric(gauge) == 0, 20)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", ENDLESS),
        ("/v1/completions", ENDLESS | {"stream": True, "prompt": ["a", "b"]}),
        ("/v1/chat/completions", {"messages": MESSAGES, "ignore_eos": True, "stream": True}),
        ("/generate", {"inputs": "a", "parameters": {"grammar": {"type": "json", "value": UNENDING_SCHEMA}}}),
        ("/api/chat", {"model": SMALL, "messages": MESSAGES, "format": UNENDING_SCHEMA, "stream": False}),
    ],
)
def test_a_client_that_leaves_cancels_its_request(server, http, path, body):
    left = gateway_metric(http, server.gateway_url, "gateway_requests", route=path, status="499")
    with held(server, "llm_active_requests", path, body):
        pass
    wait_until_idle(server)
    assert gateway_metric(http, server.gateway_url, "gateway_requests", route=path, status="499") == left + 1


def test_a_full_queue_is_a_429_in_each_dialect_and_a_queued_client_may_leave(server, http):
    url = server.gateway_url
    with held(server, "llm_active_requests"):
        with held(server, "llm_waiting_requests", body=ENDLESS | {"stream": True}):
            with pytest.raises(openai.RateLimitError, match="queue is full"):
                openai_client(url).chat.completions.create(model=SMALL, messages=MESSAGES, stream=True)
            tgi = http.post(f"{url}/generate_stream", json={"inputs": "a"})
            ollama = http.post(f"{url}/api/generate", json={"model": SMALL, "prompt": "a"})
            assert (tgi.json()["error_type"], list(ollama.json())) == ("overloaded", ["error"])
            assert {(each.status_code, each.headers["Retry-After"]) for each in (tgi, ollama)} == {(429, "1")}
            assert http.get(f"{url}/health/ready").status_code == 200
        assert server.metric("llm_active_requests") == 1


def test_a_reader_that_pauses_loses_nothing_and_holds_no_one_up(tiny_server, http):
    url = tiny_server.gateway_url
    body = ENDLESS | {"max_tokens": 300, "logprobs": 20, "seed": 1}
    with unread_request(url, "/v1/completions", body | {"stream": True}) as connection:
        (expected,) = http.post(f"{url}/v1/completions", json=body).json()["choices"]
        wait_until_idle(tiny_server)
        response = HTTPResponse(connection)
        response.begin()
        choices = [each["choices"][0] for each in events(response.read().decode())[:-1]]
    assert "".join(choice["text"] for choice in choices) == expected["text"]
    for column, values in expected["logprobs"].items():
        assert [value for choice in choices for value in choice["logprobs"][column]] == values


def test_a_reader_that_never_reads_is_dropped(server, impatient):
    cancelled = server.metric("llm_requests_total", outcome="cancelled")
    with unread_request(impatient, "/v1/completions", ENDLESS | {"stream": True, "logprobs": 20}):
        wait_for(lambda: server.metric("llm_requests_total", outcome="cancelled") > cancelled, 30)


def test_a_body_that_never_arrives_is_a_408(impatient):
    with unread_request(impatient, "/v1/completions", b"{", length=100) as connection:
        response = HTTPResponse(connection)
        response.begin()
        assert response.status == 408 and "2 s" in json.load(response)["error"]["message"]
