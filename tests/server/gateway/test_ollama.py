import asyncio
import json
import time

import jsonschema
import ollama
import pytest

from tests.server.gateway.support import BOOLEAN_SCHEMA, QUESTION, WEATHER_TOOL, WEEK, events, tool_history
from tests.support.checkpoints import SMOLLM
from upwell_client import Choice, Client, Completion
from upwell_server.apis.ollama import GenerateBody, ReplyWriter

GREEDY = {"temperature": 0, "num_predict": 6}
SAYING = {"const": "Paris, of course"}


@pytest.fixture(scope="module")
def client(tiny_server):
    return ollama.Client(tiny_server.gateway_url, trust_env=False)


def test_models_are_listed_and_shown_under_the_default_tag(client, tiny_llama):
    (model,) = client.list().models
    assert model.model == client.ps().models[0].model == f"{tiny_llama}:latest"
    shown = client.show(model.model)
    assert shown.modelinfo[f"{shown.details.family}.context_length"] == 2048
    with pytest.raises(ollama.ResponseError, match=tiny_llama) as raised:
        client.show("llama3")
    assert raised.value.status_code == 404


def test_generate_uses_the_template_unless_raw_and_ollamas_defaults(client, tiny_llama, tiny_server):
    messages = [{"role": "system", "content": "Be odd."}, {"role": "user", "content": "Tell a story."}]
    with Client(tiny_server.grpc_url) as direct:
        expected = direct.chat(messages, temperature=0.8, top_k=40, top_p=0.9, seed=4, max_tokens=12)
    began = time.perf_counter_ns()
    answer = client.generate(
        tiny_llama, "Tell a story.", system="Be odd.", options={"seed": 4, "num_predict": 12}
    )
    waited = time.perf_counter_ns() - began
    assert (answer.response, answer.done, answer.done_reason) == (expected.text, True, "length")
    assert (answer.prompt_eval_count, answer.eval_count) == (expected.num_input_tokens, 12)
    assert 0 < answer.eval_duration < answer.total_duration < waited
    assert answer.total_duration == answer.prompt_eval_duration + answer.eval_duration
    raw = client.generate(tiny_llama, WEEK, raw=True, format={"const": "a, b"}, options={"stop": [","]})
    assert (raw.response, raw.prompt_eval_count) == ('"a', len(WEEK))


@pytest.mark.parametrize("sizes", [[1, 1, 1, 1, 1, 1], [1, 5], [4, 2], [6]])
def test_durations_are_the_same_however_the_tokens_arrive(monkeypatch, sizes):
    """Here a token takes a millisecond to read or to write, and 20 of the prompt's 30 are cached."""
    now = 0
    monkeypatch.setattr("upwell_server.apis.ollama.perf_counter_ns", lambda: now)

    async def chunks():
        nonlocal now
        now += 10 * 10**6
        for size in sizes:
            now += size * 10**6
            yield Completion([Choice(0, "a" * size, [7] * size, None, None)], 30, num_cached_tokens=20)

    async def answer():
        writer = ReplyWriter(GenerateBody(model="any"))
        async for _ in writer.watch(chunks()):
            pass
        return await writer.last()

    last = asyncio.run(answer())
    durations = [last[f"{name}_duration"] for name in ("prompt_eval", "eval", "total")]
    assert durations == [10 * 10**6, 6 * 10**6, 16 * 10**6]


def test_chat_streams_unless_told_not_to(client, tiny_llama, tiny_server, http):
    whole = client.chat(tiny_llama, QUESTION, options=GREEDY, format=SAYING, logprobs=True, top_logprobs=2)
    assert "".join(each.token for each in whole.logprobs) == whole.message.content
    parts = list(client.chat(tiny_llama, QUESTION, options=GREEDY, format=SAYING, stream=True))
    assert "".join(part.message.content for part in parts) == whole.message.content
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    # As Ollama's manual writes it: `curl -d`, with no `stream`.
    body = json.dumps({"model": tiny_llama, "messages": QUESTION, "options": GREEDY, "format": SAYING})
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    response = http.post(f"{tiny_server.gateway_url}/api/chat", content=body, headers=form)
    assert response.headers["content-type"] == "application/x-ndjson"
    assert events(response.text)[-1]["eval_count"] == 6


def test_format_takes_a_schema(client, tiny_llama):
    answer = client.chat(tiny_llama, QUESTION, format=BOOLEAN_SCHEMA, options={"num_predict": -1, "seed": -1})
    jsonschema.validate(json.loads(answer.message.content), BOOLEAN_SCHEMA)
    assert answer.done_reason == "stop"


def test_a_tool_call_has_its_arguments_as_an_object(smollm_server):
    client = ollama.Client(smollm_server.gateway_url, trust_env=False)
    options = {"temperature": 0, "num_predict": 40}
    answer = client.chat(SMOLLM, tool_history({"city": "Paris"}), tools=[WEATHER_TOOL], options=options)
    (call,) = answer.message.tool_calls
    assert (call.function.name, call.function.arguments) == ("weather", {"city": "Paris"})
