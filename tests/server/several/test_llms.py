"""Two LLMs from the command line, and a third from a renamed copy of the `llm` folder, on one server."""

import base64
import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import PIL.Image
import pytest
import tritonclient.http

from tests.model_repository.wire import HTTP, infer, post, start
from tests.server.gateway.support import gateway
from tests.server.several.support import GREEDY, PROMPT, answer, ask, expected, heard, listed, on_triton, say
from tests.support.checkpoints import byte_tokenizer, load_reference, write_tiny_checkpoint
from tests.support.pictures import file_of, png
from tests.support.redis_server import redis_server
from tests.support.serving import serve, wait_for
from tests.support.vision import write_vision_checkpoint
from upwell_client import Client
from upwell_engine import LLM, SamplingParams
from upwell_engine.chat.messages import Chat
from upwell_server.triton.packaged import packaged_repository

LOADED = ["first", "second", "second_unary", "llm", "chat", "llm_info", "preprocessing", "postprocessing"]


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    wordy = byte_tokenizer()
    wordy.add_tokens(["Once", " upon"])
    models = SimpleNamespace(
        first=write_tiny_checkpoint(folder / "first", max_position_embeddings=8192),
        second=write_tiny_checkpoint(folder / "b", "qwen2", seed=1, tokenizer=wordy),
        third=write_vision_checkpoint(folder / "c"),
    )
    (repository := folder / "repository").mkdir()
    with (
        redis_server() as redis,
        serve(
            *(models.first, f"org/second={models.second}", "--model-repository", repository),
            *("--redis", redis.url, "--watchdog-timeout=20"),
            models=LOADED,
            gateway=True,
        ) as server,
    ):
        yield SimpleNamespace(server=server, url=server.gateway_url, repository=repository, **vars(models))


def engine_of(server, model):
    """The one that works when that model is asked."""
    before = {each: sum(each.cpu_times()[:2]) for each in server.engines()}
    on_triton(server, model, max_tokens=1500)
    return max(before, key=lambda each: sum(each.cpu_times()[:2]) - before[each])


def test_each_answers_by_its_name_as_transformers_does(three):
    assert listed(three.url) == [three.first, "org/second"]
    assert len(three.server.engines()) == 2
    first, second = expected(three.first), expected(three.second)
    assert first != second
    assert [answer(three.url, name) for name in (three.first, None, "org/second")] == [first, first, second]
    assert [on_triton(three.server, name) for name in ("first", "llm", "second")] == [first, first, second]
    inputs = {"text_input": PROMPT, "sampling_parameters": GREEDY, "exclude_input_in_output": True}
    assert infer(three.server, "second_unary", tritonclient.http, **inputs) == {"text_output": [second]}
    missing = ask(three.url, "third")
    assert missing.status_code == 404 and "org/second" in missing.text


def test_the_second_chats_and_tokenises_with_its_own_tokenizer(three):
    _, tokenizer = load_reference(three.second)
    messages = [{"role": "user", "content": PROMPT}]
    length = len(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])
    body = {"model": "org/second", "messages": messages} | GREEDY
    reply = HTTP.post(f"{three.url}/v1/chat/completions", json=body).json()
    assert (reply["model"], reply["usage"]["prompt_tokens"]) == ("org/second", length)
    with Client(three.server.http_url) as client:
        assert (
            client.chat(messages, model="second", **GREEDY).text == reply["choices"][0]["message"]["content"]
        )
    ids = tokenizer(PROMPT).input_ids
    body = {"model": "org/second", "prompt": PROMPT, "return_token_strs": True}
    split = HTTP.post(f"{three.url}/tokenize", json=body).json()
    assert (split["tokens"], split["token_strs"][:2]) == (ids, ["Once", " upon"])
    body = {"model": "org/second", "tokens": ids}
    assert HTTP.post(f"{three.url}/detokenize", json=body).json()["prompt"] == PROMPT
    assert HTTP.post(f"{three.url}/detokenize", json=body | {"tokens": [10**6]}).status_code == 400
    assert answer(three.url, "org/second", prompt=ids, echo=True) == PROMPT + expected(three.second)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"question": "what?"}, "question must be"),
        ({"question": '{"decode": [[-1]]}'}, "a token id must be"),
        ({"text_input": "a", "messages": "[]"}, "cannot go with"),
    ],
)
def test_a_named_model_refuses_a_bad_request(three, body, cause):
    response = post(three.server, "second", **body)
    assert response.status_code == 400 and cause in response.text


def test_conversations_in_one_redis_do_not_mix(three):
    say(three.url, three.first, "to the first")
    say(three.url, "org/second", "to the second")
    assert (heard(three.url, three.first), heard(three.url, "org/second")) == (
        ["to the first"],
        ["to the second"],
    )
    with Client(three.server.grpc_url) as client:
        assert client.read_session("talk")[0]["content"] == "to the first"
        assert client.read_session("talk", model="second")[0]["content"] == "to the second"


def test_a_shared_conversation_follows_its_route_to_another_llm(three, tmp_path):
    urls = json.dumps([three.server.grpc_url])
    (config := tmp_path / "fleet.toml").write_text(f"""version = 1
        shared_conversations = true
        routes = [{{ model = "old", split.a = 1 }}, {{ model = "new", split.b = 1 }}]
        variants.a = {{ urls = {urls} }}
        variants.b = {{ urls = {urls}, model = "org/second" }}""")
    with gateway("--config", config) as routed:
        assert answer(routed.url, "new") == expected(three.second)
        say(routed.url, "old", "before", "moving")
        say(routed.url, "new", "after", "moving")
        assert heard(routed.url, "old", "moving") == ["before", "after"]


def test_metrics_tell_them_apart(three):
    def counts():
        names = (three.first, "org/second")
        return [three.server.metric("llm_prompt_tokens_total", model_name=name) for name in names]

    three.server.settle()
    first, second = counts()
    answer(three.url, three.first, prompt=[5] * 700)
    answer(three.url, "org/second", prompt=[5] * 1500)
    wait_for(lambda: counts()[0] >= first + 700 and counts()[1] >= second + 1500)
    assert counts()[0] < first + 1500 and counts()[1] < second + 2200


def test_a_renamed_copy_is_an_llm_that_comes_and_goes(three):
    server, engines = three.server, three.server.engines()
    copy = shutil.copytree(packaged_repository() / "llm", three.repository / "third")
    (copy / "1/model.json").write_text(json.dumps({"model": three.third, "max_model_len": 300}))
    server.load("third")
    offline = LLM(three.third, device="cpu")
    (plain,) = offline.generate([PROMPT], SamplingParams(**GREEDY))
    assert on_triton(server, "third") == answer(three.url, "third") == plain.text
    # Noise does not compress, so this one is 12 MiB.
    noise = PIL.Image.frombytes("RGB", (2048, 2048), random.Random(0).randbytes(3 * 2048**2))
    with Client(server.grpc_url) as client:
        for image in (png(), file_of(noise, compress_level=0)):
            messages = [{"role": "user", "content": "What?", "images": [base64.b64encode(image).decode()]}]
            wanted = offline.generate([Chat(messages)], SamplingParams(logprobs=0, **GREEDY))[0].outputs[0]
            got = client.chat(messages, model="third", logprobs=0, **GREEDY).choices[0]
            assert got.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=1e-4)
    assert HTTP.get(f"{three.url}/v1/models/third").json()["max_model_len"] == 300
    say(three.url, "third", "to the third")
    assert heard(three.url, "third") == ["to the third"]
    wait_for(lambda: server.metric("llm_kv_blocks_total", model_name="third"))
    server.unload("third")
    wait_for(lambda: server.engines() == engines)
    assert ask(three.url, "third").status_code == 404 and "third" not in listed(three.url)
    assert not server.metric("llm_kv_blocks_total", model_name="third")
    assert server.metric("llm_kv_blocks_total", model_name="org/second")


def test_unloading_the_first_lets_its_streams_end_and_frees_its_engine(three):
    server, engine = three.server, engine_of(three.server, "first")
    params = {"max_tokens": 6000, "ignore_eos": True}
    stream = start(server, "llm", text_input="a", stream=True, sampling_parameters=params)
    stream.next()
    server.unload("first")
    assert stream.rest()
    wait_for(lambda: engine not in server.engines())
    assert "has been unloaded" in on_triton(server, "llm")["error"]
    assert listed(three.url) == ["org/second"] and ask(three.url, three.first).status_code == 404
    assert HTTP.get(f"{three.url}/health/ready").status_code == 200
    assert answer(three.url, "org/second") == expected(three.second)
    assert len(server.engines()) == 1
    server.load("first")
    assert on_triton(server, "llm") == expected(three.first)
    assert answer(three.url, three.first) == expected(three.first)


@pytest.mark.slow
def test_one_that_crashes_and_cannot_restart_leaves_the_other_serving(three):
    server, engine = three.server, engine_of(three.server, "first")
    assert len(server.engines()) == 2
    weights = Path(three.first, "model.safetensors")
    hidden = weights.rename(weights.with_suffix(".hidden"))
    engine.kill()

    def is_given_up():
        assert HTTP.get(f"{three.url}/health/ready").status_code == 200
        assert answer(three.url, "org/second") == expected(three.second)
        return f"upwell: {three.first}: the engine stopped, and could not restart" in server.log

    wait_for(is_given_up, 180)
    # The other must not answer in its place.
    assert "could not restart" in ask(three.url, None).json()["error"]["message"]
    hidden.rename(weights)
    wait_for(lambda: ask(three.url, None).status_code == 200, 180)
    assert answer(three.url, None) == expected(three.first)
    assert "restarting Triton" not in server.log
