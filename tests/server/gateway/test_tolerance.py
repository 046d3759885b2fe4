"""What clients send that is not in the APIs' own descriptions, and what they expect of a server."""

import asyncio
import json

import ollama
import pytest

from tests.server.gateway.support import (
    ALICE,
    BOOLEAN_SCHEMA,
    QUESTION,
    SMALL,
    WEATHER_TOOL,
    bearer,
    chunk,
    events,
    gateway_in_process,
    nowhere,
)
from tests.support.checkpoints import byte_tokenizer
from upwell_client import Client, InvalidArgument, ToolCall
from upwell_engine import errors
from upwell_server.apis.common import unknown
from upwell_server.gateway.settings import GatewaySettings

PAGE = "https://chat.example.com"


@pytest.fixture
def chat(url, http):
    return lambda **body: http.post(f"{url}/v1/chat/completions", json={"messages": QUESTION} | body)


@pytest.fixture
def olla(url):
    return ollama.Client(url, trust_env=False)


@pytest.fixture
def real(tiny_server, http):
    return lambda path, **body: http.post(tiny_server.gateway_url + path, json=body).json()


def test_an_unknown_field_is_ignored_and_logged_once_up_to_a_bound(chat, script, caplog, monkeypatch):
    monkeypatch.setattr(unknown, "_logged", set())
    monkeypatch.setattr(unknown, "MAX_LOGGED", 3)
    chat()
    for name in ["zest", "zest", "a\nb", "top_a", "fourth"]:
        assert chat(**{name: "private"}, top_p=1, top_k=0, max_token=None).status_code == 200
    assert [each.getMessage() for each in caplog.records if each.name == unknown.__name__] == [
        "ignoring the unknown field 'zest'",
        "ignoring the unknown field 'a\\nb'",
        "ignoring the unknown field 'top_a'; further ones will not be logged",
    ]


@pytest.mark.parametrize(
    ("slip", "meant"), [("temprature", "temperature"), ("maxTokens", "max_tokens"), ("TOP_P", "top_p")]
)
def test_a_near_miss_is_refused(chat, slip, meant):
    assert chat(**{slip: 1}).json()["error"]["message"] == f"{slip} is not supported; did you mean {meant}?"


def test_tritons_own_parameters_stay_strict(tiny_server):
    with Client(tiny_server.grpc_url) as client, pytest.raises(InvalidArgument, match="unknown parameter"):
        client.generate("a", zest=1)


def test_vllms_fields_reach_the_request(chat, script):
    template = {"chat_template_kwargs": {"a": 1}, "reasoning_effort": "low", "continue_final_message": True}
    messages = [*QUESTION, {"role": "assistant", "content": "It"}]
    chat(messages=messages, truncate_prompt_tokens=9, prompt_cache_retention="24h", **template)
    strict = WEATHER_TOOL | {"function": WEATHER_TOOL["function"] | {"strict": True}}
    chat(guided_json=BOOLEAN_SCHEMA, tools=[strict])
    first, second = script.asked
    assert {name: getattr(first.prompt, name) for name in template} == template
    assert first.params.truncate_prompt_tokens == 9
    assert json.loads(second.params.structured_outputs["json"]) == BOOLEAN_SCHEMA and second.prompt.functions
    assert chat(guided_regex="a", guided_choice=["a"]).json()["error"]["param"] == "guided_regex"


def test_reasoning_is_a_field_of_its_own_and_usage_may_be_continuous(chat, olla, script):
    script.chunks = [chunk(reasoning="Hm.", num_reasoning_tokens=1), chunk("Yes.", "stop")]
    whole = chat().json()
    message = whole["choices"][0]["message"]
    assert (message["reasoning"], message["reasoning_content"], message["content"]) == ("Hm.", "Hm.", "Yes.")
    assert whole["usage"]["prompt_tokens_details"] == {"cached_tokens": 2}
    assert whole["usage"]["completion_tokens_details"] == {"reasoning_tokens": 1}
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = events(chat(stream=True, stream_options=options).text)
    assert [each["usage"]["completion_tokens"] for each in chunks] == [1, 2, 2]
    assert (chunks[0]["choices"][0]["delta"]["reasoning"], chunks[-1]["usage"]) == ("Hm.", whole["usage"])
    assert olla.generate(SMALL, "a", think=False).thinking == "Hm."
    thought, *_ = olla.chat(SMALL, QUESTION, think="low", stream=True)
    assert thought.message.thinking == "Hm."
    assert script.asked[-2].prompt.chat_template_kwargs == {"enable_thinking": False}
    assert script.asked[-1].prompt.reasoning_effort == "low"


@pytest.mark.parametrize("stream", [False, True])
def test_ollama_joins_a_calls_pieces_and_leaves_out_one_that_is_cut_short(olla, script, stream):
    pieces = [
        ToolCall(0, "weather", '{"city": '),
        ToolCall(0, None, '"Köln"}'),
        ToolCall(1, "weather", '{"c'),
    ]
    script.chunks = [*(chunk(tool_calls=[each]) for each in pieces), chunk("", "length")]
    answer = olla.chat(SMALL, QUESTION, tools=[WEATHER_TOOL], format="json", stream=stream)
    parts = list(answer) if stream else [answer]
    calls = [call.function.arguments for part in parts for call in part.message.tool_calls or ()]
    assert (calls, parts[-1].done_reason) == ([{"city": "Köln"}], "length")


def test_ollama_takes_the_options_of_its_own_runner(url, http, script):
    options = {"num_gpu": 1, "num_thread": 4, "num_keep": 5, "repeat_last_n": 64, "num_ctx": 10**6}
    options |= {"mirostat_tau": 5.0, "num_batch": 512, "use_mmap": True, "top_k": None, "seeds": None}
    for given in ({}, options, {"repeat_penalty": 1.3, "repeat_last_n": 0}):
        http.post(f"{url}/api/generate", json={"model": SMALL, "prompt": "a", "options": given})
    plain, tuned, unpenalised = (each.params for each in script.asked)
    assert plain == tuned and unpenalised.repetition_penalty == 1


def test_what_copilot_asks_of_ollama(tiny_server, tiny_llama, real, http):
    url = tiny_server.gateway_url
    assert tuple(map(int, http.get(f"{url}/api/version").json()["version"].split("."))) >= (0, 6, 4)
    name = http.get(f"{url}/api/tags").json()["models"][0]["model"]
    assert real("/api/show", model=name)["model_info"]["general.basename"] == tiny_llama != name
    assert real("/v1/chat/completions", model=name, messages=QUESTION, max_tokens=1)["model"] == tiny_llama
    assert http.get(f"{url}/v1/models/{name}").json()["id"] == tiny_llama


@pytest.mark.parametrize("capabilities", [[], ["tools", "thinking"]])
def test_ollama_shows_what_the_model_can_do(olla, script, capabilities):
    script.info |= {"architecture": "llama", "vocab_size": 9, "quantization": None, "dtype": "float32"}
    script.info["capabilities"] = capabilities
    assert olla.show(SMALL).capabilities == ["completion", *capabilities]


def test_whose_sampling_defaults_apply(url, http, script):
    script.info["sampling_defaults"] = {"temperature": 0.6, "repetition_penalty": 1.1}
    for path, body in [
        ("/v1/chat/completions", {"messages": QUESTION}),
        ("/v1/messages", {"messages": QUESTION}),
        ("/v1/responses", {"input": "a"}),
        ("/api/chat", {"model": SMALL, "messages": QUESTION}),
        ("/generate", {"inputs": "a", "parameters": {"do_sample": True}}),
    ]:
        http.post(url + path, json=body)
    asked = [
        (each.params.temperature, each.params.top_k, each.params.repetition_penalty) for each in script.asked
    ]
    # The engine gives what is unset the checkpoint's value.
    assert asked == [(None, None, None)] * 3 + [(0.6, 40, 1.1), (1, 0, 1)]


def test_tgis_typical_p_samples(url, http, script):
    http.post(f"{url}/generate", json={"inputs": "a", "parameters": {"typical_p": 0.95}})
    assert script.asked[0].params.typical_p == 0.95 and script.asked[0].params.temperature != 0


@pytest.mark.parametrize("length", [3000, 10**6])
def test_a_prompt_that_is_too_long_has_its_code(real, length):
    for path, body in [
        ("/v1/completions", {"prompt": "a" * length}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a" * length}]}),
        ("/v1/responses", {"input": "a" * length, "stream": True}),
    ]:
        error = real(path, **body)["error"]
        assert error["code"] == "context_length_exceeded" and "maximum context length is" in error["message"]
        assert "2048" in error["message"] and "[" not in error["message"]


def test_tokenize_and_detokenize(real):
    tokenizer, text = byte_tokenizer(), "Köln <|end|>" * 300
    ids = tokenizer.encode(text)
    assert real("/tokenize", prompt=text) == {
        "count": len(ids),
        "max_model_len": 2048,
        "tokens": ids,
        "token_strs": None,
    }
    assert len(ids) > 2048 and real("/detokenize", tokens=ids) == {"prompt": text}
    assert real("/tokenize", prompt="a b<|end|>", return_token_strs=True)["token_strs"] == [*"a b", "<|end|>"]
    for opens in (False, True):
        expected = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=opens)["input_ids"]
        assert real("/tokenize", messages=QUESTION, add_generation_prompt=opens)["tokens"] == expected
    assert real("/tokenize", prompt="", return_token_strs=True)["token_strs"] == []
    assert real("/detokenize", tokens=[]) == {"prompt": ""}
    assert "258" in real("/detokenize", tokens=[259])["error"]


@pytest.mark.parametrize(
    ("origins", "allowed"),
    [(None, None), ("http://other.test", None), (f"http://a.test, {PAGE.upper()}:443/", PAGE)],
)
def test_only_listed_origins_may_call_from_a_page(monkeypatch, origins, allowed):
    monkeypatch.setenv("UPWELL_API_KEY", ALICE)
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}

    async def run():
        async with gateway_in_process(nowhere(), cors_origins=origins) as http:
            http.headers["Origin"] = PAGE
            return [
                await http.options("/v1/messages", headers=preflight),
                await http.post("/v1/messages", json={}),
                # Claude Code may send a header of each kind.
                await http.post("/v1/messages", json={}, headers=bearer(ALICE) | {"X-Api-Key": "other"}),
                await http.post("/v1/messages", json={}, headers=bearer("other") | {"X-Api-Key": ALICE}),
            ]

    asked, *posted = asyncio.run(run())
    assert [each.headers.get("Access-Control-Allow-Origin") for each in (asked, *posted)] == [allowed] * 4
    assert (asked.is_success, [each.status_code for each in posted]) == (bool(allowed), [401, 400, 400])


@pytest.mark.parametrize("origins", ["chat.example.com", f"{PAGE}/app", ","])
def test_an_origin_that_could_never_match_is_refused(origins):
    with pytest.raises(errors.InvalidArgument, match="cors_origins must be origins such as"):
        GatewaySettings(cors_origins=origins)
