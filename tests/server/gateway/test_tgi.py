import json

import huggingface_hub
import jsonschema
import pytest

from tests.server.gateway.support import BOOLEAN_SCHEMA, QUESTION, WEEK
from upwell_client import Client

DAYS = {"type": "regex", "value": " Thursday, Friday"}


@pytest.fixture(scope="module")
def client(tiny_server):
    return huggingface_hub.InferenceClient(tiny_server.gateway_url)


@pytest.fixture(scope="module")
def direct(tiny_server):
    with Client(tiny_server.grpc_url) as client:
        yield client


def test_it_is_greedy_unless_asked_to_sample(client, direct):
    prompt = "Once upon a time"
    greedy = direct.generate(prompt, temperature=0, max_tokens=8).text
    sampled = direct.generate(prompt, seed=3, max_tokens=8).text
    assert greedy != sampled
    assert client.text_generation(prompt, max_new_tokens=8, seed=3) == greedy
    assert client.text_generation(prompt, max_new_tokens=8, seed=3, do_sample=True) == sampled
    assert client.text_generation(prompt, max_new_tokens=8, return_full_text=True) == prompt + greedy


def test_a_stream_has_one_event_for_each_token(tiny_server):
    """The tiny model is fast enough for Triton to merge its tokens, and its bytes split characters."""
    with Client(tiny_server.grpc_url) as direct:
        answers = (
            direct.generate("猫🙂", max_tokens=200, temperature=2, seed=n, logprobs=0) for n in range(50)
        )
        seed, expected = next((n, each) for n, each in enumerate(answers) if len(each.token_ids) > 100)
    client = huggingface_hub.InferenceClient(tiny_server.gateway_url)
    options = {"max_new_tokens": 200, "temperature": 2, "seed": seed, "details": True}
    events = list(client.text_generation("猫🙂", stream=True, **options))
    assert [(each.index, each.token.id) for each in events] == list(enumerate(expected.token_ids, start=1))
    assert [each.token.logprob for each in events] == pytest.approx(
        [each[0].logprob for each in expected.logprobs]
    )
    assert [each.token.special for each in events] == [token < 3 for token in expected.token_ids]
    assert "".join(each.token.text for each in events if not each.token.special) == expected.text
    assert [each.generated_text for each in events] == [None] * (len(events) - 1) + [expected.text]
    details = events[-1].details
    assert (details.generated_tokens, details.input_length, details.seed) == (len(events), 7, seed)


def test_a_stop_sequence_stays_in_the_text(client):
    events = list(client.text_generation(WEEK, stop=["sday, Fri"], grammar=DAYS, stream=True, details=True))
    assert events[-1].generated_text == "".join(each.token.text for each in events) == " Thursday, Fri"
    assert events[-1].details.finish_reason == "stop_sequence"


def test_details_hold_the_prompt_and_the_likeliest_tokens(client):
    options = {"max_new_tokens": 2, "details": True, "decoder_input_details": True, "top_n_tokens": 3}
    details = client.text_generation(WEEK, **options).details
    assert "".join(token.text for token in details.prefill) == WEEK
    assert [token.logprob is None for token in details.prefill] == [True] + [False] * (len(WEEK) - 1)
    assert [[len(top), top[0]["id"]] for top in details.top_tokens] == [
        [3, each.id] for each in details.tokens
    ]
    assert (details.finish_reason, details.generated_tokens) == ("length", 2)
    truncated = client.text_generation(WEEK, truncate=11, **options).details
    assert "".join(token.text for token in truncated.prefill) == " Wednesday,"


def test_a_grammar_without_a_limit_ends_at_eos(client):
    answer = client.text_generation("Fine?", grammar={"type": "json", "value": BOOLEAN_SCHEMA}, details=True)
    jsonschema.validate(json.loads(answer.generated_text), BOOLEAN_SCHEMA)
    assert (answer.details.finish_reason, answer.details.tokens[-1].special) == ("eos_token", True)
    assert client.text_generation("Year:", grammar={"type": "regex", "value": "[0-9]{4}"}).isdigit()


def test_the_named_routes(tiny_llama, tiny_server, http):
    url, body = (
        tiny_server.gateway_url,
        {"inputs": WEEK, "parameters": {"max_new_tokens": 9, "grammar": DAYS, "watermark": False}},
    )
    assert http.post(f"{url}/generate", json=body).json() == {"generated_text": " Thursday"}
    assert http.post(url, json=body).json() == [{"generated_text": " Thursday"}]
    assert list(
        huggingface_hub.InferenceClient(f"{url}/generate_stream").text_generation(
            WEEK, max_new_tokens=2, grammar=DAYS, stream=True
        )
    ) == [" ", "T"]
    info = http.get(f"{url}/info").json()
    assert (info["model_id"], info["max_total_tokens"]) == (tiny_llama, 2048)
    assert http.get(f"{url}/health").status_code == 200


def test_chat_works_with_the_librarys_placeholder_name_and_its_form_of_a_schema(client, tiny_llama):
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": BOOLEAN_SCHEMA}}
    reply = client.chat_completion(QUESTION, max_tokens=32, response_format=response_format)
    jsonschema.validate(json.loads(reply.choices[0].message.content), BOOLEAN_SCHEMA)
    assert reply.model == tiny_llama
    assert {each.model for each in client.chat_completion(QUESTION, max_tokens=2, stream=True)} == {
        tiny_llama
    }
