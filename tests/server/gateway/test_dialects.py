"""How each API translates requests and formats replies. Real clients, and a script in place of a model."""

import asyncio
import subprocess
import sys

import huggingface_hub
import ollama
import openai
import pytest
from huggingface_hub.errors import ValidationError

from tests.server.gateway.support import (
    ALICE,
    QUESTION,
    SMALL,
    WEATHER_TOOL,
    WEEK,
    chunk,
    events,
    openai_client,
    scripted_gateway,
)
from upwell_client import ToolCall
from upwell_server import apis
from upwell_server.apis.common.dialect import dialects, json_line, server_sent_event
from upwell_server.apis.openai.completions import merge


@pytest.fixture
def client(url):
    with openai_client(url) as client:
        yield client


@pytest.fixture
def olla(url):
    return ollama.Client(url, trust_env=False)


def chat(client, messages=QUESTION, **options):
    return client.chat.completions.create(model=SMALL, messages=messages, **options)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"store": True}, "store"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"reasoning_effort": "vast"}, "reasoning_effort"),
        ({"extra_body": {"max_token": 3}}, "max_token"),
        ({"temperature": -1}, "temperature"),
        ({"logit_bias": {"a": 1}}, "logit_bias.a"),
        ({"extra_body": {"timeout": 1}}, "timeout"),
        ({"n": True}, "n"),
        ({"stop": ["a", ""]}, "stop[1]"),
        ({"messages": [{"content": "hi"}]}, "messages[0].role"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"extra_body": {"tenant": "other"}}, "tenant"),
        ({"extra_body": {"guided_grammar": "root"}}, "guided_grammar"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ],
)
def test_openai_refuses_by_name_what_cannot_be_honoured(client, script, options, param):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(client, **options)
    assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")
    assert script.asked == []


def test_neutral_values_ask_for_nothing(client, script):
    chat(client)
    chat(client, store=False, modalities=["text"], audio=None, tools=[], user="u", n=1.0)
    plain, neutral = ((each.prompt, each.params) for each in script.asked)
    assert plain == neutral


def test_a_stream_has_usage_only_on_request_and_ends_with_done(url, http):
    response = http.post(f"{url}/v1/completions", json={"prompt": WEEK, "stream": True})
    *chunks, done = events(response.text)
    assert (response.headers["content-type"], done) == ("text/event-stream", "[DONE]")
    assert chunks and not any("usage" in each for each in chunks)


def test_logprobs_hold_the_bytes_of_half_a_character(client, script):
    script.chunks = [chunk("", "length", b"\xe7")]
    (entry,) = chat(client, logprobs=True).choices[0].logprobs.content
    assert entry.bytes == [0xE7]
    assert client.completions.create(model=SMALL, prompt="a", logprobs=0).choices[0].logprobs.tokens == [
        "bytes:\\xe7"
    ]


def test_the_pieces_of_calls_add_up_whether_streamed_or_whole(client, script):
    pieces = [ToolCall(0, "weather", '{"city": '), ToolCall(0, None, '"Köln"}'), ToolCall(1, "weather", "{}")]
    script.chunks = [chunk("Well."), *(chunk(tool_calls=[each]) for each in pieces), chunk("", "tool_calls")]
    asked = {"model": SMALL, "messages": QUESTION, "tools": [WEATHER_TOOL], "parallel_tool_calls": False}
    with client.chat.completions.stream(**asked) as stream:
        answers = [stream.get_final_completion(), client.chat.completions.create(**asked)]
    for (choice,) in (answer.choices for answer in answers):
        calls = choice.message.tool_calls
        assert [call.function.arguments for call in calls] == ['{"city": "Köln"}', "{}"]
        assert (choice.message.content, choice.finish_reason) == ("Well.", "tool_calls")
        assert calls[0].id != calls[1].id
    assert {(each.prompt.tool_choice, each.prompt.parallel_tool_calls) for each in script.asked} == {
        ("auto", False)
    }


@pytest.mark.parametrize("in_step", [False, True])
def test_one_bodys_prompts_leave_room_in_the_batch(in_step):
    running, most = set(), []

    async def stream(index):
        running.add(index)
        most.append(len(running))
        for _ in range(1 + index % 3):
            yield index
        running.remove(index)

    async def run():
        return [each async for each in merge([*map(stream, range(20))], 7, in_step)]

    assert sorted(asyncio.run(run())) == [(n, n) for n in range(20) for _ in range(1 + n % 3)]
    assert max(most) == 7


def test_ollama_renames_options_and_ends_a_call_with_stop(olla, script):
    script.chunks = [chunk("", "tool_calls", tool_calls=[ToolCall(0, "weather", '{"city": "Köln"}')])]
    answer = olla.chat(SMALL, QUESTION, tools=[WEATHER_TOOL], options={"repeat_penalty": 1.5, "top_k": 3})
    assert (answer.message.tool_calls[0].function.arguments, answer.done_reason) == ({"city": "Köln"}, "stop")
    params = script.asked[0].params
    assert (params.repetition_penalty, params.top_k, params.top_p, params.max_tokens) == (1.5, 3, 0.9, None)


def test_an_empty_ollama_request_only_loads(olla):
    assert olla.generate(SMALL).done_reason == olla.chat(SMALL).done_reason == "load"
    assert [part.done for part in olla.generate(SMALL, stream=True)] == [True]


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"prompt": "a", "options": {"mirostat": 2}}, "options.mirostat"),
        ({"prompt": "a", "options": {"temprature": 1}}, "options.temprature"),
        ({"prompt": "a", "images": [b"picture"]}, r"images\[0\]"),
        ({"keep_alive": 0}, "keep_alive"),
    ],
)
def test_ollama_refuses_what_cannot_be_honoured(olla, options, field):
    with pytest.raises(ollama.ResponseError, match=f"^{field} ") as raised:
        list(olla.generate(SMALL, stream=True, **options))
    assert raised.value.status_code == 400


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("options", [{"watermark": True}, {"best_of": 2}])
def test_tgi_refuses_what_cannot_be_honoured(url, options, stream):
    with pytest.raises(ValidationError, match=next(iter(options))) as raised:
        huggingface_hub.InferenceClient(url).text_generation(WEEK, stream=stream, **options)
    assert raised.value.__cause__.response.status_code == 422


def test_a_frame_is_one_line_for_any_reader():
    text = "a\r\n\x0b\x1c\x85\u2028\u2029é"
    assert events("\n".join(json_line(text).decode().splitlines())) == [text]
    assert server_sent_event(text) == b"data: " + json_line(text) + b"\n"


TOY = """
from pydantic import BaseModel

from upwell_server.apis.common.dialect import Dialect, Route, Stream
from upwell_server.apis.common.fields import body_with
from upwell_server.apis.common.request import ApiRequest, sampling_params

class Oops(BaseModel):
    oops: int

    @classmethod
    def of(cls, error):
        return cls(oops=error.status)

class Say(body_with(temperature="heat")):
    words: str

async def say(service, body: Say):
    chunks = service.generate(ApiRequest(body.words, sampling_params(body.options_given()), stream=True))
    return Stream(chunks, ([each.text] async for each in chunks))

DIALECT = Dialect(
    "Toy",
    [Route("POST", "/v1/say", say, may_stream=True)],
    error=Oops,
    statuses={400: 418},
    stream_type="text/plain",
    frame=lambda text: f"<{text}>".encode(),
    key_header="x-toy-key",
)
"""


def test_a_new_dialect_is_one_file(tmp_path, monkeypatch, request, http):
    (tmp_path / "toy.py").write_text(TOY)
    monkeypatch.setattr(apis, "__path__", [*apis.__path__, str(tmp_path)])
    monkeypatch.setenv("UPWELL_API_KEY", ALICE)
    dialects.cache_clear()
    request.addfinalizer(dialects.cache_clear)
    with scripted_gateway() as (url, new_script):
        script = new_script()
        said, too_hot, keyless = (
            http.post(f"{url}/v1/say", json={"words": "a", "heat": heat}, headers={"X-Toy-Key": key})
            for heat, key in [(2, ALICE), (-1, ALICE), (2, "wrong")]
        )
        assert (said.text, said.headers["content-type"]) == ("<Hi>", "text/plain")
        assert [each.params.temperature for each in script.asked] == [2]
        assert (too_hot.status_code, too_hot.json(), keyless.json()) == (418, {"oops": 400}, {"oops": 401})
        assert http.get(f"{url}/v1/models", headers={"X-Toy-Key": ALICE}).status_code == 401
        assert http.get(f"{url}/openapi.json").json()["paths"]["/v1/say"]["post"]["tags"] == ["Toy"]


NEW_PARAMETER = """
from dataclasses import dataclass
from upwell_engine import options, request

@dataclass(frozen=True, kw_only=True)
class SamplingParams(request.SamplingParams):
    zest: float = options.option(0.0, options.number(0, 7), "How lively.")

request.SamplingParams = SamplingParams

from upwell_server.apis.common.request import sampling_params
from upwell_server.apis.openai.completions import CompletionBody

described = CompletionBody.model_json_schema()["properties"]["zest"]
print(described["description"], described["anyOf"][0]["maximum"])
print(sampling_params(CompletionBody(prompt="a", zest=3).options_given()).zest)
"""


def test_a_new_sampling_parameter_needs_no_change_to_an_api():
    printed = subprocess.check_output([sys.executable, "-c", NEW_PARAMETER], text=True, timeout=120)
    assert printed == "How lively. 7\n3.0\n"
