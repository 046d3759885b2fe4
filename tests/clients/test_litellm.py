import json

import litellm
import pytest

from tests.clients import script

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]


@pytest.fixture(params=["openai", "hosted_vllm", "anthropic"])
def complete(request, server):
    url = server.url if request.param == "anthropic" else f"{server.url}/v1"
    place = {"model": f"{request.param}/{server.model}", "api_base": url, "api_key": server.key}

    def complete(messages, stream=False, **options):
        answer = litellm.completion(messages=messages, stream=stream, **place, **options)
        return (litellm.stream_chunk_builder(list(answer)) if stream else answer).choices[0].message

    return complete


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_runs_to_its_end(complete, stream):
    messages = [{"role": "user", "content": script.ASK}]
    (call,) = (reply := complete(messages, stream, tools=TOOLS)).tool_calls
    assert reply.reasoning_content == script.THOUGHT
    result = script.weather(**json.loads(call.function.arguments))
    messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert complete(messages, stream, tools=TOOLS).content == script.ANSWER


@pytest.mark.parametrize("words", [5_000, 500_000])
def test_it_recognises_a_prompt_that_is_too_long(complete, words):
    with pytest.raises(litellm.ContextWindowExceededError):
        complete([{"role": "user", "content": "word " * words}])
