"""What keeps one caller from holding up another: tenants, the bound on an answer, and paced formatting."""

import asyncio
import hashlib
import json
from collections import Counter

import pytest

from tests.server.gateway.support import ALICE, BOB, bearer, gateway_in_process
from tests.support.redis_server import redis_server
from upwell_client import generation, pacing
from upwell_client.task_store import record_key
from upwell_server.apis import tgi
from upwell_server.apis.common import logprobs
from upwell_server.apis.openai import completions
from upwell_server.gateway.fleet.fleet import Fleet

HI = [{"role": "user", "content": "Hi"}]


def bodies(model):
    ollama = {"model": model, "options": {"num_predict": 1}}
    return {
        "/v1/completions": {"prompt": "a", "max_tokens": 1, "priority": -5},
        "/v1/chat/completions": {"messages": HI, "max_tokens": 1, "stream": True},
        "/v1/responses": {"input": "a", "max_output_tokens": 1},
        "/v1/messages": {"messages": HI, "max_tokens": 1},
        "/generate": {"inputs": "a", "parameters": {"max_new_tokens": 1}},
        "/api/generate": ollama | {"prompt": "a", "raw": True},
        "/api/chat": ollama | {"messages": HI},
        "/conversation": {"message": "a", "max_tokens": 1},
    }


@pytest.mark.parametrize(("key", "is_global"), [(ALICE, False), (BOB, True), ("", False)])
def test_every_generation_names_its_tenant_and_no_caller_can(tiny_server, monkeypatch, key, is_global):
    sent, answered, spell = [], [], generation.sampling_inputs
    monkeypatch.setattr(generation, "sampling_inputs", lambda *given: sent.append(given[0]) or spell(*given))
    monkeypatch.setenv("UPWELL_API_KEY", key)

    async def run(redis):
        async with gateway_in_process(
            tiny_server.grpc_url, global_priority=is_global, redis=redis.url
        ) as http:
            http.headers.update(bearer(key))
            asks = bodies((await http.get("/info")).json()["model_id"]) | {"/tasks": {"prompt": "a"}}
            for path, body in asks.items():
                for own in ({"tenant": "b"}, {"global_priority": True}):
                    inner = {name: body[name] | own for name in ("parameters", "options") if name in body}
                    for forged in (body | own, body | (inner or own)):
                        # Where the field is unknown it is ignored, and `sent` shows that.
                        response = await http.post(path, json=forged)
                        assert response.is_success or "is not supported" in response.text
                        answered.append(response.is_success)
                assert (await http.post(path, json=body)).is_success
        for task in redis.client.keys(record_key("*")):
            sent.append(json.loads(redis.client.hget(task, "request"))["sampling"])

    with redis_server() as redis:
        asyncio.run(run(redis))
    tenant = hashlib.sha256(key.encode()).hexdigest() if key else "anonymous"
    assert [(each["tenant"], each.get("global_priority", False)) for each in sent] == [
        (tenant, is_global)
    ] * (9 + sum(answered))


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"prompt": [5] * 8000, "echo": True, "logprobs": 20, "n": 128}, "1048576 (max_answer_tokens)"),
        ({"prompt": "a" * 400, "echo": True, "logprobs": 20, "n": 128, "stream": True}, "1048576"),
        ({"prompt": ["a" * 400] * 2, "echo": True, "logprobs": 20, "n": 64, "max_tokens": 0}, "1048576"),
        ({"prompt": "a" * 40_000, "echo": True, "n": 128}, "1048576"),
        ({"prompt": ["a"] * 256, "logprobs": 20, "min_tokens": 200, "max_tokens": 200}, "1048576"),
        ({"prompt": ["a"] * 256, "structured_outputs": {"regex": "a" * 70_000}}, "at most 16 MiB"),
        ({"prompt": ["a"] * 257}, "prompt is invalid: list should have at most 256 items"),
        ({"prompt": [[5]] * 257}, "prompt is invalid: list should have at most 256 items"),
        ({"prompt": [5.0, 5.5]}, "prompt[1] is invalid: input should be a valid integer"),
        ({"prompt": ["a", "b", 5]}, "prompt[2] is invalid: input should be a valid string"),
    ],
)
def test_what_the_gateway_would_multiply_is_refused_with_its_limit(tiny_server, http, body, named):
    response = http.post(f"{tiny_server.gateway_url}/v1/completions", json=body)
    assert response.status_code == 400 and named in response.json()["error"]["message"]


def test_all_prompts_and_their_echoes_share_one_bound(tiny_server, monkeypatch):
    describe = Fleet.describe

    async def with_a_low_limit(*given):
        return await describe(*given) | {"max_answer_tokens": 240}

    async def run():
        body = {"prompt": [[5] * 4] * 4, "n": 2, "logprobs": 2, "max_tokens": 100, "ignore_eos": True}
        async with gateway_in_process(tiny_server.grpc_url) as http:
            return (await http.post("/v1/completions", json=body | {"echo": True})).json()["choices"]

    monkeypatch.setattr(Fleet, "describe", with_a_low_limit)
    choices = asyncio.run(run())
    assert [(len(each["logprobs"]["tokens"]), each["finish_reason"]) for each in choices] == [
        (10, "length")
    ] * 8


def test_logprobs_are_read_and_worded_a_few_in_each_turn_of_the_event_loop(tiny_server, monkeypatch):
    turn, work = [0], Counter()

    def count(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: work.update(turn) or function(*given))

    async def tick():
        while True:
            await asyncio.sleep(0)
            turn[0] += 1

    async def run():
        many = {"max_tokens": 5, "n": 8, "ignore_eos": True}
        async with gateway_in_process(tiny_server.grpc_url) as http:
            ollama = {"model": (await http.get("/info")).json()["model_id"], "prompt": "a", "stream": False}
            greedy = {"max_new_tokens": 40, "grammar": {"type": "regex", "value": "a{40}"}}
            ticking = asyncio.create_task(tick())
            for path, body in {
                "/v1/completions": many | {"prompt": "a" * 40, "echo": True, "logprobs": 1},
                "/v1/chat/completions": many | {"messages": HI, "logprobs": True},
                "/generate": {"inputs": "a", "parameters": greedy | {"details": True, "top_n_tokens": 1}},
                "/api/generate": ollama | {"logprobs": True, "format": {"const": "a" * 40}},
            }.items():
                work.clear()
                assert (await http.post(path, json=body)).status_code == 200
                assert work.total() >= 80 and max(work.values()) <= 8, path
            ticking.cancel()

    count(generation, "_position")
    for module in (logprobs, completions, tgi):
        count(module, "likeliest")
    monkeypatch.setattr(pacing, "ITEMS_PER_TURN", 8)
    asyncio.run(run())
