"""The real client on a real server. A tiny model answers, unless the words matter."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import transformers

from tests.server.gateway.support import (
    BOOLEAN_SCHEMA,
    QUESTION,
    WEATHER_TOOL,
    WEEK,
    openai_client,
    tool_history,
)
from tests.support.checkpoints import SMOLLM, byte_tokenizer
from upwell_client import Client

MODEL = "tgi"
"""A placeholder, which stands for any server's model."""


@pytest.fixture(scope="module")
def client(tiny_server):
    with openai_client(tiny_server.gateway_url) as client:
        yield client


@pytest.fixture(scope="module")
def smollm(smollm_server):
    with openai_client(smollm_server.gateway_url) as client:
        yield client


@pytest.fixture(scope="module")
def direct(tiny_server):
    with Client(tiny_server.grpc_url) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


def chat(client, messages=QUESTION, **options):
    return client.chat.completions.create(model=MODEL, messages=messages, **{"temperature": 0} | options)


def complete(client, prompt=WEEK, **options):
    return client.completions.create(model=MODEL, prompt=prompt, **{"temperature": 0} | options)


def saying(text):
    return {"extra_body": {"structured_outputs": {"choice": [text]}}}


def test_models_are_listed_and_found_by_a_name_with_a_slash(client, tiny_llama):
    assert [model.id for model in client.models.list()] == [tiny_llama]
    assert client.models.retrieve(tiny_llama).owned_by == "upwell"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("gpt-4")
    with pytest.raises(openai.NotFoundError, match=tiny_llama) as raised:
        client.chat.completions.create(model="gpt-4", messages=QUESTION, stream=True)
    assert raised.value.code == "model_not_found"


def test_chat_without_a_limit_runs_to_its_end(client, tokenizer):
    text = "Longer than sixteen tokens."
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    for limit in ({}, {"max_tokens": None}):
        answer = chat(client, **limit, **saying(text))
        openai.types.chat.ChatCompletion.model_validate(answer.model_dump())
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (text, "stop")
        assert answer.usage.prompt_tokens == len(prompt)
    for name in ("max_tokens", "max_completion_tokens"):
        cut = chat(client, **{name: 5}, **saying(text))
        assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 5)


def test_text_parts_equal_a_string_and_an_empty_image_is_refused(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    assert chat(client, parts, max_tokens=4).choices == chat(client, max_tokens=4).choices
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    with pytest.raises(openai.BadRequestError, match="image_url"):
        chat(client, image, stream=True)


def test_streamed_choices_and_usage_equal_the_whole_answer(client):
    options = {"n": 3, "max_tokens": 8, "seed": 5, "temperature": 1.5, "extra_body": {"ignore_eos": True}}
    whole = chat(client, **options)
    assert (whole.usage.completion_tokens, whole.usage.total_tokens) == (24, whole.usage.prompt_tokens + 24)
    assert len({choice.message.content for choice in whole.choices}) == 3
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    # Only the second can count on the prefix cache.
    assert last.usage.prompt_tokens_details.cached_tokens > 0
    whole.usage.prompt_tokens_details = last.usage.prompt_tokens_details
    assert (last.choices, last.usage) == ([], whole.usage)
    for expected in whole.choices:
        own = [choice for chunk in chunks for choice in chunk.choices if choice.index == expected.index]
        assert "".join(choice.delta.content or "" for choice in own) == expected.message.content
        assert [choice.delta.role for choice in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + ["length"]
    assert {(chunk.id, chunk.object, chunk.usage) for chunk in chunks} == {
        (last.id, "chat.completion.chunk", None)
    }


def test_a_stop_across_tokens_is_never_streamed(client):
    days = saying(" Thursday, Friday, Saturday")
    full = complete(client, **days)
    assert full.usage.completion_tokens == 16
    chunks = [chunk.choices[0] for chunk in complete(client, stop="sday, Fri", stream=True, **days)]
    text = full.choices[0].text
    assert "".join(chunk.text for chunk in chunks) == text[: text.index("sday, Fri")]
    assert chunks[-1].finish_reason == "stop"


def test_several_prompts_as_text_or_ids_keep_their_order(client, tokenizer):
    prompts = [WEEK, "one two three four"]
    alone = [complete(client, prompt, max_tokens=4).choices[0].text for prompt in prompts]
    expected = [alone[0], alone[0], alone[1], alone[1]]
    ids = [tokenizer.encode(prompt) for prompt in prompts]
    for given in (prompts, ids):
        answer = complete(client, given, max_tokens=4, n=2)
        assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (sum(map(len, ids)), 16)
    streamed = [""] * 4
    for chunk in complete(client, prompts, max_tokens=4, n=2, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected
    with pytest.raises(openai.BadRequestError, match="token id"):
        complete(client, [ids[0], [10**6]], stream=True)


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_scores_the_prompt(smollm, smollm_server, as_ids):
    client, tokenizer = smollm, transformers.AutoTokenizer.from_pretrained(SMOLLM)
    text = "Le café est prêt"
    ids = tokenizer.encode(text)
    with Client(smollm_server.grpc_url) as direct:
        expected = direct.generate(text, max_tokens=0, prompt_logprobs=0).prompt_logprobs
    answer = complete(client, ids if as_ids else text, echo=True, logprobs=1, max_tokens=0)
    (choice,) = answer.choices
    assert (choice.text, answer.usage.completion_tokens) == (text, 0)
    assert choice.logprobs.tokens == [tokenizer.decode(token) for token in ids]
    assert choice.logprobs.token_logprobs == [
        None,
        *(pytest.approx(each[0].logprob, abs=1e-3) for each in expected[1:]),
    ]
    (longer,) = complete(client, ids if as_ids else text, echo=True, logprobs=1, max_tokens=3).choices
    places = zip(longer.logprobs.tokens, longer.logprobs.text_offset, strict=True)
    assert all(longer.text[offset:].startswith(token) for token, offset in places)
    assert "".join(longer.logprobs.tokens) == longer.text and len(longer.logprobs.tokens) == len(ids) + 3


@pytest.mark.parametrize("sampling", [{"temperature": 0.02, "top_p": 0.2}, {"temperature": 1, "top_p": 0}])
def test_chat_logprobs_are_the_models_own(client, direct, sampling):
    expected = direct.chat(QUESTION, temperature=0, max_tokens=2, logprobs=5).logprobs
    entries = (
        chat(client, logprobs=True, top_logprobs=5, max_tokens=2, **sampling).choices[0].logprobs.content
    )
    for entry, position in zip(entries, expected, strict=True):
        assert [top.token for top in entry.top_logprobs] == [each.text for each in position]
        assert entry.logprob == pytest.approx(position[0].logprob, abs=1e-3)


def test_response_format_holds_against_a_bias_for_whitespace(client, tokenizer):
    response_format = {"type": "json_schema", "json_schema": {"name": "ok", "schema": BOOLEAN_SCHEMA}}
    bias = {str(tokenizer.encode("\n")[0]): 100}
    (choice,) = chat(client, response_format=response_format, logit_bias=bias, max_tokens=128).choices
    jsonschema.validate(json.loads(choice.message.content), BOOLEAN_SCHEMA)
    assert choice.finish_reason == "stop"
    assert (
        chat(client, response_format={"type": "json_object"}, max_tokens=2).choices[0].message.content[0]
        == "{"
    )


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Köln"]


class Trip(pydantic.BaseModel):
    to: Place


def test_the_librarys_own_parsing_works_on_schemas_with_references(client):
    asked = {"model": MODEL, "messages": QUESTION, "temperature": 0}
    assert isinstance(
        client.chat.completions.parse(response_format=Trip, **asked).choices[0].message.parsed, Trip
    )
    tools = [openai.pydantic_function_tool(Place), openai.pydantic_function_tool(Trip)]
    named = {"type": "function", "function": {"name": "Trip"}}
    with client.chat.completions.stream(tools=tools, tool_choice=named, **asked) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Trip) and choice.finish_reason == "tool_calls"


def test_a_required_call_fits_its_schema_and_its_result_can_be_sent_back(client):
    (choice,) = chat(client, tools=[WEATHER_TOOL], tool_choice="required", parallel_tool_calls=False).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.message.content, choice.finish_reason) == (
        "weather",
        None,
        "tool_calls",
    )
    jsonschema.validate(json.loads(call.function.arguments), WEATHER_TOOL["function"]["parameters"])
    history = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}]
    reply = (
        chat(client, history, tools=[WEATHER_TOOL], tool_choice="none", **saying("Sun")).choices[0].message
    )
    assert reply.content and reply.tool_calls is None


def test_an_automatic_call_is_found_in_the_reply(smollm):
    client = smollm
    asked = {"model": MODEL, "temperature": 0, "max_tokens": 40}
    asked |= {"messages": tool_history('{"city": "Paris"}'), "tools": [WEATHER_TOOL]}
    with client.chat.completions.stream(**asked) as stream:
        answers = [
            stream.get_final_completion(),
            client.chat.completions.create(parallel_tool_calls=False, **asked),
        ]
    for (choice,) in (answer.choices for answer in answers):
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Paris"})
        assert choice.finish_reason == "tool_calls" and not choice.message.content


def test_an_overlong_prompt_gets_400_with_the_limit_even_on_a_stream(client):
    with pytest.raises(openai.BadRequestError, match="2048"):
        complete(client, [5] * 2049, stream=True)
