"""Reasoning and tool calls, as outputs of the `chat` model."""

import json

import httpx
import pytest

from tests.support.reciter import tool_call, write_reciter
from tests.support.serving import serve
from upwell_client import Client, Completion, InvalidArgument, ToolCall

TOOLS = [{"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}]
CALL = {"name": "weather", "arguments": '{"city": "Köln"}'}
REPLIES = {
    "sunny": "It is sunny. Enjoy.",
    "": f"<think>\nI must ask.\n</think>\n\n{tool_call('weather', city='Köln')}",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(write_reciter(tmp_path_factory.mktemp("reciter"), REPLIES, context=2048)) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.grpc_url) as connected:
        yield connected


def test_a_tool_loop_in_a_conversation(client):
    options = {"tools": TOOLS, "tool_choice": "auto", "session_id": "loop"}
    asked = Completion.join(client.stream_chat("Rain?", **options))
    assert (asked.reasoning, asked.text, asked.tool_calls) == ("I must ask.", "", [ToolCall(0, **CALL)])
    assert asked.finish_reason == "tool_calls" and 6 <= asked.num_reasoning_tokens < asked.num_output_tokens
    assert asked == client.chat("Rain?", tools=TOOLS, tool_choice="auto")
    answer = Completion.join(client.stream_chat([{"role": "tool", "content": "sunny"}], stop=".", **options))
    assert (answer.text, answer.choices[0].stop_reason) == ("It is sunny", ".")
    assert asked.num_input_tokens // 2 < answer.num_cached_tokens < answer.num_input_tokens
    assert client.read_session("loop")[1] == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "I must ask.",
        "tool_calls": [{"type": "function", "function": CALL}],
    }


def test_plain_http_gets_them_as_outputs(server, client):
    body = {
        "messages": '[{"role": "user", "content": "Rain?"}]',
        "tools": json.dumps(TOOLS),
        "tool_choice": "auto",
    }
    reply = httpx.post(f"{server.http_url}/v2/models/chat/generate", json=body, timeout=60).json()
    assert (reply["reasoning"], reply["text_output"]) == ("I must ask.", "")
    assert json.loads(reply["tool_calls"]) == [{"index": 0} | CALL]
    assert client.info()["capabilities"] == ["tools", "thinking"]


def test_a_prompt_can_be_tokenised_past_the_context(client):
    short, long = (client.chat("a" * length, tokenize_only=True) for length in (1, 3001))
    assert short.num_input_tokens == len(short.token_ids) == client.chat("a", max_tokens=1).num_input_tokens
    assert len(long.token_ids) == len(short.token_ids) + 3000
    assert len(client.generate("abc", tokenize_only=True).token_ids) == 3


def test_a_written_conversation_can_be_continued(server, client):
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]

    def write(messages):
        body = {"session_id": "written", "session_action": "write", "messages": json.dumps(messages)}
        return httpx.post(f"{server.http_url}/v2/models/chat/generate", json=body, timeout=60)

    assert write(begun[:1]).json() == {"model_name": "chat", "model_version": "1", "text_output": "[]"}
    assert write([1]).status_code == 400
    reply = client.chat(
        begun[1:], session_id="written", continue_final_message=True, min_tokens=2, max_tokens=2
    )
    assert client.read_session("written") == [begun[0], begun[1] | {"content": "Well" + reply.text}]
    with pytest.raises(InvalidArgument, match="tokenize_only cannot go with a session_id"):
        client.chat("Hi", session_id="written", tokenize_only=True)
