"""/v1/responses: its translation against a script, and its store on a real server."""

import asyncio
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.gateway.support import (
    ALICE,
    BOB,
    BOOLEAN_SCHEMA,
    SMALL,
    WEATHER_TOOL,
    bearer,
    chunk,
    gateway_in_process,
    named_events,
    openai_client,
)
from upwell_client import InternalError, ToolCall
from upwell_server.apis.common import service

WEATHER = {"type": "function", **WEATHER_TOOL["function"]}
REPLY = [
    chunk(reasoning="Let me ", num_reasoning_tokens=1),
    chunk("One ", reasoning="see.", num_reasoning_tokens=1),
    chunk("moment.", tool_calls=[ToolCall(0, "weather", '{"city": ')]),
    chunk("", "tool_calls", tool_calls=[ToolCall(0, None, '"Köln"}'), ToolCall(1, "weather", "{}")]),
]


@pytest.fixture
def client(url):
    with openai_client(url) as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def respond(request, client):
    def respond(**asked):
        if request.param == "whole":
            return client.responses.create(model=SMALL, **asked)
        return list(client.responses.create(model=SMALL, stream=True, **asked))[-1].response

    return respond


def test_reasoning_text_and_calls_are_items(respond, script):
    script.chunks = REPLY
    response = respond(input="Hi", tools=[WEATHER])
    Response.model_validate(response.model_dump())
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Let me see.", "One moment.")
    assert [(call.name, call.arguments) for call in calls] == [
        ("weather", '{"city": "Köln"}'),
        ("weather", "{}"),
    ]
    usage = response.usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.total_tokens) == (5, 2, 9)
    assert (usage.output_tokens_details.reasoning_tokens, response.status) == (2, "completed")


def test_events_have_openais_shapes_and_add_up(url, http, client, script):
    script.chunks = REPLY
    asked = {"model": SMALL, "input": "Hi", "tools": [WEATHER]}
    events = named_events(http.post(f"{url}/v1/responses", json=asked | {"stream": True}).text)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert (events[0]["type"], events[0]["response"]["output"]) == ("response.created", [])
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    with client.responses.stream(**asked) as stream:
        snapshots = [each.snapshot for each in stream if hasattr(each, "snapshot")]
    assert snapshots == ["One ", "One moment.", '{"city": ', '{"city": "Köln"}', "{}"]


@pytest.mark.parametrize("by", ["items", "references", "previous_response_id"])
def test_a_second_turn_has_the_first_however_it_is_sent(respond, script, by):
    script.chunks = REPLY
    tools = [{"type": "web_search"}, WEATHER, {"type": "code_interpreter", "container": {"type": "auto"}}]
    first = respond(input="Hi", instructions="Old rules.", tools=tools)
    ids = [call.call_id for call in first.output[2:]]
    results = [{"type": "function_call_output", "call_id": id, "output": "sun"} for id in ids]
    question = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    hosted = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    asked = {
        "items": {"input": [question, hosted, *first.output, *results]},
        "references": {
            "input": [question, *({"type": "item_reference", "id": e.id} for e in first.output), *results]
        },
        "previous_response_id": {"previous_response_id": first.id, "input": results},
    }
    respond(instructions="New rules.", tools=tools, **asked[by])
    chat = script.asked[1].prompt
    assert [(each["role"], each["content"]) for each in chat.messages] == [
        ("system", "New rules."),
        ("user", "Hi"),
        ("assistant", "One moment."),
        *[("tool", "sun")] * 2,
    ]
    reply = chat.messages[2]
    assert "Let me see." in reply.values() and "output" not in reply
    assert (
        [call["id"] for call in reply["tool_calls"]]
        == [each["tool_call_id"] for each in chat.messages[3:]]
        == ids
    )
    assert [tool["function"]["name"] for tool in chat.tools] == ["weather"]


def test_an_item_may_be_referred_to_only_once(respond, script):
    script.chunks = [chunk("Hello", "stop")]
    reference = {"type": "item_reference", "id": respond(input="Hi").output[0].id}
    with pytest.raises(openai.BadRequestError) as raised:
        respond(input=[reference] * 2)
    assert raised.value.param == "input[1].id"


def test_a_request_as_codex_sends_it(respond, script):
    patch = "*** Begin Patch\n  indented\n"
    calls = [ToolCall(0, "apply_patch", json.dumps({"input": patch})), ToolCall(1, "mcp__sky__weather", "{}")]
    script.chunks = [chunk("", "tool_calls", tool_calls=calls)]
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: begin_patch"}
    asked = {
        "instructions": "You are Codex.",
        "input": [
            {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
            for role, text in [("developer", "Sandbox."), ("user", "Context."), ("user", "Fix it.")]
        ],
        "tools": [
            {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": grammar},
            {"type": "namespace", "name": "mcp__sky__", "description": "Sky.", "tools": [WEATHER]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "low", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "0199",
        "text": {"verbosity": "low"},
        "extra_body": {"client_metadata": {"x-codex-installation-id": "1"}},
    }
    custom, function = output = respond(**asked).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (function.namespace, function.name) == ("mcp__sky__", "weather")
    picture = [{"type": "input_image", "image_url": "data:,"}]
    asked["input"] += [
        *output,
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done."},
        {"type": "function_call_output", "call_id": function.call_id, "output": picture},
        {"role": "developer", "content": "New sandbox."},
    ]
    respond(**asked)
    first, second = (each.prompt for each in script.asked)
    assert [each["content"] for each in first.messages] == [
        "You are Codex.\n\nSandbox.",
        "Context.\n\nFix it.",
    ]
    assert second.messages[:2] == first.messages and second.messages[-1]["content"].endswith("New sandbox.")
    assert [call["function"]["name"] for call in second.messages[2]["tool_calls"]] == [c.name for c in calls]
    assert "start: begin_patch" in first.tools[0]["function"]["description"]
    assert (first.reasoning_effort, first.parallel_tool_calls, script.stored) == ("low", False, {})


@pytest.mark.parametrize(("cut", "reason", "text"), [(0, "tool_calls", 'a\n"ö😀'), (4, "length", 'a\n"ö')])
def test_a_custom_tools_input_streams(client, script, cut, reason, text):
    arguments = json.dumps({"input": 'a\n"ö😀'})
    pieces = [ToolCall(0, "patch", ""), *(ToolCall(0, None, each) for each in arguments[: -cut or None])]
    script.chunks = [*(chunk(tool_calls=[each]) for each in pieces), chunk("", reason)]
    asked = {"model": SMALL, "input": "Hi", "tools": [{"type": "custom", "name": "patch"}]}
    events = list(client.responses.create(**asked, stream=True))
    assert [each.delta for each in events if each.type == "response.custom_tool_call_input.delta"] == [*text]
    assert events[-1].response.output[0].input == client.responses.create(**asked).output[0].input == text


def test_typed_output_and_a_chosen_tool(respond, script):
    text = {"format": {"type": "json_schema", "name": "ok", "schema": BOOLEAN_SCHEMA, "strict": True}}
    tools = [WEATHER, WEATHER | {"name": "other"}]
    respond(input="Hi", text=text, tools=tools, tool_choice={"type": "function", "name": "other"})
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "other"}]}
    respond(input="Hi", tools=tools, tool_choice=allowed)
    assert json.loads(script.asked[0].params.structured_outputs["json"]) == BOOLEAN_SCHEMA
    for each in script.asked:
        assert [function["name"] for function in each.prompt.functions] == ["other"] and each.prompt.must_call


def test_a_call_that_is_cut_short_is_incomplete(respond, script):
    script.chunks = [chunk("", "length", tool_calls=[ToolCall(0, "weather", '{"ci')])]
    response = respond(input="Hi", tools=[WEATHER], max_output_tokens=1)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[0].status, response.output[0].arguments) == ("incomplete", '{"ci')


@pytest.mark.parametrize(
    ("asked", "param"),
    [
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference", "id": "msg_1_0"}]}, "input[0].id"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        ({"extra_body": {"max_output_token": 1}}, "max_output_token"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(respond, script, asked, param):
    with pytest.raises(openai.BadRequestError) as raised:
        respond(**{"input": "Hi"} | asked)
    assert (raised.value.param, script.asked) == (param, [])


def test_a_stream_stays_alive_in_a_prefill_and_reports_a_late_failure(url, http, client, script, monkeypatch):
    monkeypatch.setattr(service, "KEEP_ALIVE_SECONDS", 0.01)
    script.chunks, script.gate = [chunk("Hi"), InternalError("it broke")], False
    with client.responses.create(model=SMALL, input="Hi", stream=True) as stream:
        assert [next(stream).type for _ in range(4)] == ["response.created"] + ["response.in_progress"] * 3
        script.gate = True
        with pytest.raises(openai.APIError, match="it broke"):
            list(stream)
    last = named_events(http.post(f"{url}/v1/responses", json={"input": "Hi", "stream": True}).text)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")
    assert script.stored == {}


def test_each_key_has_its_own_stored_responses_which_outlive_the_gateway(tiny_server, monkeypatch):
    monkeypatch.setenv("UPWELL_API_KEY", f"{ALICE},{BOB}")

    def post(key, **body):
        async def run():
            async with gateway_in_process(tiny_server.grpc_url) as http:
                asked = {"input": "Remember all of this. " * 5, "max_output_tokens": 2} | body
                return (await http.post("/v1/responses", json=asked, headers=bearer(key))).json()

        return asyncio.run(run())

    first, unstored = post(ALICE), post(ALICE, store=False)
    second = post(ALICE, previous_response_id=first["id"])["usage"]
    assert second["input_tokens"] > 1.8 * first["usage"]["input_tokens"]
    assert second["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"] / 2
    for key, response in [(BOB, first), (ALICE, unstored)]:
        assert (
            post(key, previous_response_id=response["id"])["error"]["code"] == "previous_response_not_found"
        )
