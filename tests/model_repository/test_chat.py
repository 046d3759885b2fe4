"""The `chat` model with its defaults: stateless turns, and conversations in memory."""

import asyncio
import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import SMOLLM
from tests.support.serving import wait_for
from upwell_client import AsyncClient, Client, Completion, DeadlineExceeded, InvalidArgument, ToolCall

SHORT = {"temperature": 0, "max_tokens": 6}
SYSTEM = {"role": "system", "content": "Be brief."}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def user(content):
    return {"role": "user", "content": content}


def assistant(reply):
    return {"role": "assistant", "content": reply.text}


@pytest.fixture(scope="module")
def tiny(tiny_server):
    with Client(tiny_server.grpc_url) as client:
        yield client


@pytest.fixture(scope="module")
def smollm(smollm_server):
    """Over HTTP, as `tiny` is over gRPC."""
    with Client(smollm_server.http_url) as client:
        yield client


@pytest.fixture
def session_id():
    return uuid.uuid4().hex


def post(server, **body):
    return httpx.post(f"{server.http_url}/v2/models/chat/generate", json=body, timeout=60, trust_env=False)


def test_the_prompt_is_the_checkpoints_template(smollm):
    messages = [SYSTEM, user("What is the capital of France?")]
    ids = AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(messages, add_generation_prompt=True)
    assert smollm.chat(messages, **SHORT) == smollm.generate(ids["input_ids"], **SHORT)


def test_tools_and_text_parts_reach_the_template(tiny, tiny_llama):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    ids = tokenizer.apply_chat_template([user("Rain?")], tools=[TOOL], add_generation_prompt=True)
    reply = tiny.chat([user([{"type": "text", "text": "Rain?"}])], tools=[TOOL], **SHORT)
    assert reply == tiny.generate(ids["input_ids"], **SHORT)


def test_a_tool_call_and_its_result_are_one_turn(tiny, session_id):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    asked = [user("Rain?"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    result = {"role": "tool", "tool_call_id": "1", "content": "yes"}
    reply = tiny.chat([*asked, result], tools=[TOOL], session_id=session_id, **SHORT)
    assert tiny.read_session(session_id) == [asked[0], asked[1] | {"content": ""}, result, assistant(reply)]


def test_a_forced_call_streams_as_events_and_is_stored_as_a_call(tiny, tiny_server, session_id):
    city = {"properties": {"city": {"const": "Oslo"}}, "required": ["city"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city}}]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    chunks = tiny.stream_chat("Rain?", tools=tools, session_id=session_id, **options)
    (reply,) = Completion.join(chunks).choices
    call = {"name": "weather", "arguments": reply.tool_calls[0].arguments}
    assert json.loads(call["arguments"]) == {"city": "Oslo"}
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("", [ToolCall(0, **call)], "tool_calls")
    assert tiny.read_session(session_id)[1]["tool_calls"] == [{"type": "function", "function": call}]
    body = post(tiny_server, messages=HI, tools=json.dumps(tools), **options).json()
    assert (body["text_output"], json.loads(body["tool_calls"])) == ("", [{"index": 0} | call])


def test_without_max_tokens_a_reply_may_fill_the_context(tiny):
    for limit in ({}, {"max_tokens": None}):
        reply = tiny.chat("x" * 1980, ignore_eos=True, **limit)
        assert (reply.num_input_tokens + reply.num_output_tokens, reply.finish_reason) == (2048, "length")
    assert tiny.chat("x", ignore_eos=True, max_tokens=5, n=2).num_output_tokens == 10


def test_plain_http_gets_one_response_without_the_prompt(tiny_server, tiny):
    body = post(tiny_server, messages=json.dumps([user("Hi")]), **SHORT).json()
    assert (body["text_output"], body["dropped_turns"]) == (tiny.chat("Hi", **SHORT).text, 0)


HI = json.dumps([user("Hi")])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ({"stream": False}, "must have messages"),
        ({"messages": json.dumps([user([{"type": "image_url"}])])}, "'image_url'"),
        ({"messages": json.dumps([user("x" * 3000)])}, "limit is 2048 tokens"),
        ({"messages": json.dumps([user("x" * 200_000)])}, "too many for max_model_len"),
        ({"messages": HI, "session_id": ""}, "1 to 256 characters"),
        ({"messages": HI, "session_id": "x" * 257}, "1 to 256 characters"),
        ({"messages": HI, "session_id": "a", "n": 2}, "n must be 1"),
        ({"session_action": "read"}, "needs a session_id"),
        ({"session_action": "drop", "session_id": "a"}, "one of read, write, reset, delete"),
        ({"session_action": "reset", "session_id": "a", "messages": HI}, "not both"),
    ],
)
def test_bad_requests(tiny_server, body, reason):
    answer = post(tiny_server, **body)
    assert answer.status_code == 400 and reason in answer.json()["error"]


def test_a_refused_turn_leaves_no_trace(tiny, tiny_server, session_id):
    first = tiny.chat([SYSTEM, user("One")], session_id=session_id, **SHORT)
    for length in (3000, 200_000):
        with pytest.raises(InvalidArgument, match="window holds 2048 tokens"):
            tiny.chat("x" * length, session_id=session_id, **SHORT)
    with pytest.raises(InvalidArgument, match="logit_bias"):
        tiny.chat("Refused by the engine", session_id=session_id, logit_bias={10**6: 1})
    history = [SYSTEM, user("One"), assistant(first), user("Two")]
    assert tiny.chat("Two", session_id=session_id, **SHORT) == tiny.chat(history, **SHORT)
    wait_for(lambda: tiny_server.metric("llm_kv_blocks_used") == 0)


@pytest.mark.parametrize("name", ["a", "../猫 *{x}\n\0'", "x" * 256], ids=["plain", "odd", "longest"])
def test_read_reset_and_delete(tiny, name):
    assert tiny.read_session(name) == []
    reply = tiny.chat([SYSTEM, user("Hi")], session_id=name, **SHORT)
    assert tiny.read_session(name) == [SYSTEM, user("Hi"), assistant(reply)]
    tiny.reset_session(name)
    assert tiny.read_session(name) == [SYSTEM]
    tiny.delete_session(name)
    assert tiny.read_session(name) == []


def test_a_long_conversation_drops_in_strides_and_hits_the_prefix_cache(tiny, tiny_server, session_id):
    hits = tiny_server.metric("llm_prefix_cache_hit_tokens_total")
    replies = [
        tiny.chat([SYSTEM, user(f"{n:03} {session_id * 2}")], session_id=session_id, **SHORT)
        for n in range(40)
    ]
    drops = [reply.dropped_turns for reply in replies if reply.dropped_turns]
    assert 2 <= len(drops) <= 4 and min(drops) > 5
    history = tiny.read_session(session_id)
    assert history[0] == SYSTEM and [int(m["content"][:3]) for m in history[1::2]] == list(
        range(sum(drops), 40)
    )
    sent = sum(reply.num_input_tokens for reply in replies)
    wait_for(lambda: tiny_server.metric("llm_prefix_cache_hit_tokens_total") - hits > 0.75 * sent)


def test_each_of_many_concurrent_turns_sees_all_before_it(tiny, session_id):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: tiny.chat(str(n), session_id=session_id, **SHORT), range(8)))
    history = tiny.read_session(session_id)
    assert len(history) == 16
    for end in range(1, 16, 2):
        assert replies[int(history[end - 1]["content"])] == tiny.chat(history[:end], **SHORT)


def test_a_turn_that_is_cancelled_or_runs_out_of_time_is_not_stored(smollm, session_id):
    endless = {"session_id": session_id, "ignore_eos": True}
    running = smollm.stream_chat("Cancelled", **endless)
    next(running)
    with pytest.raises(DeadlineExceeded):
        smollm.chat("Still waiting", timeout=0.3, **endless)
    assert smollm.read_session(session_id) == []
    running.close()
    with pytest.raises(DeadlineExceeded):
        smollm.chat("Too slow", timeout=0.7, **endless)
    reply = smollm.chat("Kept", session_id=session_id, **SHORT)
    assert smollm.read_session(session_id) == [user("Kept"), assistant(reply)]


def test_a_burst_with_one_schema_fits_in_the_queue(tiny_server):
    async def burst():
        async with AsyncClient(tiny_server.grpc_url) as client:
            options = {"structured_outputs": {"choice": [uuid.uuid4().hex]}, "max_tokens": 1}
            return await asyncio.gather(*(client.chat("Hi", **options) for _ in range(400)))

    assert {reply.finish_reason for reply in asyncio.run(burst())} == {"length"}
