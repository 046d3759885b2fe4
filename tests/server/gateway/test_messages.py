"""Anthropic's Messages API on the wire. tests/clients runs Anthropic's own library."""

import asyncio
import json

import pytest

from tests.server.gateway.support import BOOLEAN_SCHEMA, QUESTION, WEATHER_TOOL, chunk, named_events
from tests.support.serving import wait_for
from upwell_client import InternalError, ToolCall
from upwell_server.apis.anthropic.writer import MessageWriter
from upwell_server.apis.common import service

WEATHER = {"name": "weather", "input_schema": WEATHER_TOOL["function"]["parameters"]}


@pytest.fixture
def post(url, http):
    return lambda **body: http.post(f"{url}/v1/messages?beta=true", json={"messages": QUESTION} | body)


def as_claude_code(turn, messages):
    cached = {"cache_control": {"type": "ephemeral"}}
    return {
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={turn:05x};"},
            {"type": "text", "text": "You are a command-line agent. " * 8} | cached,
        ],
        "messages": messages,
        "tools": [WEATHER | cached, {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}],
        "metadata": {"user_id": '{"device_id": "1"}'},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }


def test_blocks_stream_in_order_and_add_up_to_the_whole(post, script):
    script.chunks = [
        chunk(reasoning="Hm."),
        chunk("Well.", tool_calls=[ToolCall(0, "weather", '{"city": ')]),
        chunk("", "tool_calls", tool_calls=[ToolCall(0, None, '"Köln"}'), ToolCall(1, "weather", "{}")]),
    ]
    start, *middle, ending, stop = named_events(post(tools=[WEATHER], stream=True).text)
    assert [
        (each["index"], each.get("delta", each)["type"].removeprefix("content_block_")) for each in middle
    ] == [
        (index, kind)
        for index, deltas in enumerate(
            [["thinking", "signature"], ["text"], ["input_json"] * 2, ["input_json"]]
        )
        for kind in ["start", *(f"{name}_delta" for name in deltas), "stop"]
    ]
    pieces = [each["delta"]["partial_json"] for each in middle if each["index"] == 2 and "delta" in each]
    whole = post(tools=[WEATHER]).json()
    thinking, text, first, second = whole["content"]
    assert (thinking["thinking"], text["text"], second["input"]) == ("Hm.", "Well.", {})
    assert first["input"] == json.loads("".join(pieces)) == {"city": "Köln"}
    assert ending["delta"]["stop_reason"] == whole["stop_reason"] == "tool_use"
    usage = {
        "input_tokens": 3,
        "cache_read_input_tokens": 2,
        "cache_creation_input_tokens": 0,
        "output_tokens": 3,
    }
    assert ending["usage"] == whole["usage"] == usage
    assert (start["message"]["content"], start["message"]["usage"]["input_tokens"]) == ([], 3)
    assert stop == {"type": "message_stop"}


def test_a_call_that_is_cut_short_ends_with_max_tokens(post, script):
    script.chunks = [chunk("", "length", tool_calls=[ToolCall(0, "weather", '{"days": 2, "city": "K')])]
    whole = post(tools=[WEATHER]).json()
    assert (whole["stop_reason"], whole["content"][0]["input"]) == ("max_tokens", {"days": 2})


def test_a_history_as_claude_code_sends_it(post, script):
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    calls = [
        {"type": "tool_use", "id": f"toolu_{n}", "name": "weather", "input": {"city": "Köln"}} for n in "ab"
    ]
    results = [
        {
            "type": "tool_result",
            "tool_use_id": "toolu_a",
            "content": [{"type": "text", "text": "sun"}, picture],
        },
        {"type": "tool_result", "tool_use_id": "toolu_b", "content": "denied", "is_error": True},
    ]
    messages = [
        *QUESTION,
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, *calls]},
        {"role": "user", "content": results},
        {"role": "system", "content": "Be quick."},
    ]
    assert post(**as_claude_code(1, messages)).status_code == 200
    (request,) = script.asked
    system, _, reply, first, second = request.prompt.messages
    assert system["content"].startswith("You are") and "Hm." in reply.values()
    assert [call["id"] for call in reply["tool_calls"]] == [first["tool_call_id"], second["tool_call_id"]]
    assert first["content"].startswith("sun\n[") and second["content"] == "Error: denied\n\nBe quick."
    assert [tool["function"]["name"] for tool in request.prompt.tools] == ["weather"]
    assert (request.prompt.chat_template_kwargs, request.prompt.reasoning_effort) == (
        {"enable_thinking": True},
        "high",
    )


def test_a_prefill_a_chosen_tool_and_typed_output(post, script):
    post(messages=[*QUESTION, {"role": "assistant", "content": "It is"}], stop_sequences=["."], top_k=3)
    post(tools=[WEATHER], tool_choice={"type": "any", "disable_parallel_tool_use": True})
    post(output_config={"format": {"type": "json_schema", "schema": BOOLEAN_SCHEMA}})
    prefilled, forced, typed = script.asked
    assert (prefilled.prompt.continue_final_message, prefilled.params.stop, prefilled.params.top_k) == (
        True,
        (".",),
        3,
    )
    assert (forced.prompt.tool_choice, forced.prompt.parallel_tool_calls) == ("required", False)
    assert json.loads(typed.params.structured_outputs["json"]) == BOOLEAN_SCHEMA
    assert not typed.prompt.continue_final_message and typed.prompt.chat_template_kwargs == {
        "enable_thinking": False
    }


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "messages[0].content[0] has the type image, and so needs a source",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "needs a tool_use_id"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "only Anthropic has"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "not in tools"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
        ({"stop_sequence": ["."]}, "did you mean stop_sequences?"),
    ],
)
def test_what_cannot_be_honoured_gets_anthropics_error(post, script, body, words):
    response = post(**body, stream=True)
    error = response.json()
    assert (response.status_code, error["type"], error["error"]["type"]) == (
        400,
        "error",
        "invalid_request_error",
    )
    assert words in error["error"]["message"] and script.asked == []


def test_a_thread_is_refused_with_the_code_that_makes_clients_send_the_history(post):
    error = post(thread={"type": "create"}).json()["error"]
    assert error["details"] == {"error_code": "thread_unsupported_request"}


def test_pings_fill_a_long_prefill_and_leaving_cancels_it(url, http, script, monkeypatch):
    monkeypatch.setattr(service, "KEEP_ALIVE_SECONDS", 0.01)
    script.gate = False
    with http.stream("POST", f"{url}/v1/messages", json={"messages": QUESTION, "stream": True}) as response:
        names = (line.removeprefix("event: ") for line in response.iter_lines() if line.startswith("event"))
        assert [next(names) for _ in range(4)] == ["message_start", "ping", "ping", "ping"]
        assert script.open == 1
    wait_for(lambda: script.open == 0)


def test_pings_go_on_while_the_parser_holds_tokens_back(monkeypatch):
    monkeypatch.setattr(service, "KEEP_ALIVE_SECONDS", 0.2)
    names = []

    async def chunks():
        yield chunk(tool_calls=[ToolCall(0, "weather", '{"days": ')])
        for _ in range(500):
            if names.count("ping") < 2:
                await asyncio.sleep(0.002)
                yield chunk()
        yield chunk("", "tool_calls", tool_calls=[ToolCall(0, None, "[1, 2]}")])

    async def run():
        async for events in MessageWriter("a").events(chunks()):
            names.extend(each["type"] for each in events)

    asyncio.run(run())
    assert names.count("ping") >= 2 and names[-1] == "message_stop"


def test_a_late_failure_is_an_error_event(post, script):
    script.chunks = [chunk("Hi"), InternalError("it broke")]
    assert named_events(post(stream=True).text)[-1]["error"]["type"] == "api_error"


def test_the_billing_header_and_a_new_system_message_leave_the_prefix_cached(tiny_server, http):
    def ask(turn, messages):
        body, url = as_claude_code(turn, messages), f"{tiny_server.gateway_url}/v1/messages"
        body["tool_choice"] = {"type": "auto"}
        usage = http.post(url, json=body | {"stop_sequences": ["a"], "max_tokens": 2}).json()["usage"]
        total = usage["input_tokens"] + usage["cache_read_input_tokens"]
        assert http.post(f"{url}/count_tokens", json=body).json() == {"input_tokens": total}
        return total, usage["cache_read_input_tokens"]

    first, _ = ask(1, QUESTION)
    later = [("assistant", "Paris."), ("user", "And Spain?"), ("system", "The date has changed.")]
    _, cached = ask(2, QUESTION + [{"role": role, "content": text} for role, text in later])
    assert cached > first - 64 > 400
