"""A gateway with a config file, before two real servers."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest

from tests.server.fleet.support import (
    SPARE_EOS,
    VARIANT,
    chat,
    complete,
    frozen,
    process_of,
    variant_of,
    without_chat,
)
from tests.server.gateway.support import ENDLESS, events, gateway, gateway_metric, openai_client
from tests.server.test_manuals import examples, run
from tests.support.serving import free_ports, wait_for
from upwell_client import Client

CONFIG = """
version = 1

[variants]
tiny.urls = ["{tiny.http_url}"]
spare.urls = ["{spare.grpc_url}"]
pair.urls = ["grpc://127.0.0.1:{closed}", "{spare.grpc_url}", "{tiny.grpc_url}"]

[[routes]]
model = "split"
split = {{ tiny = 1, spare = 1 }}

[[routes]]
model = "sized"
max_prompt_characters = 20
split = {{ tiny = 1 }}

[[routes]]
model = "sized"
split = {{ spare = 1 }}

[[routes]]
model = "replicated"
split = {{ pair = 1 }}
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory, tiny_server, spare_server):
    file = tmp_path_factory.mktemp("fleet") / "fleet.toml"
    file.write_text(CONFIG.format(tiny=tiny_server, spare=spare_server, closed=free_ports(1)[0]))
    with gateway("--config", file) as running:
        yield running


@pytest.fixture
def count(running, http):
    return lambda name, **labels: gateway_metric(http, running.url, f"gateway_{name}", **labels)


@pytest.fixture
def url(running, count):
    wait_for(lambda: count("variant_replicas", variant="pair", state="ready") == 2, 120)
    return running.url


@pytest.fixture
def answerer(url, http, tiny_server, spare_server):
    """Sends a prompt through the gateway, and tells from a logprob which server's weights answered."""
    with Client(tiny_server.grpc_url) as tiny, Client(spare_server.grpc_url) as spare:

        def score(client, prompt):
            answer = client.generate(prompt, max_tokens=1, temperature=0, ignore_eos=True, logprobs=0)
            return answer.choices[0].logprobs[0][0].logprob

        def ask(prompt, model="replicated", **fields):
            (choice,) = complete(http, url, prompt, model=model, logprobs=0, **fields).json()["choices"]
            given = pytest.approx(choice["logprobs"]["token_logprobs"][0], abs=1e-4)
            (name,) = (
                name for name, each in {"tiny": tiny, "spare": spare}.items() if score(each, prompt) == given
            )
            return name

        yield ask


def test_the_models_are_the_routes(url):
    client = openai_client(url)
    assert [model.id for model in client.models.list()] == ["split", "sized", "replicated"]
    assert client.completions.create(model="sized", prompt="a", max_tokens=1).model == "sized"
    with pytest.raises(openai.NotFoundError, match="there is split, sized, replicated"):
        client.completions.create(model="tiny", prompt="a")


def test_a_route_whose_servers_never_answered_fails_alone(tmp_path, http, tiny_server):
    (closed,) = free_ports(1)
    absent = SimpleNamespace(grpc_url=f"grpc://127.0.0.1:{closed}")
    (tmp_path / "fleet.toml").write_text(CONFIG.format(tiny=tiny_server, spare=absent, closed=closed))
    with gateway("--config", tmp_path / "fleet.toml") as running:
        assert variant_of(chat(http, running.url, model="sized")) == "tiny"
        assert chat(http, running.url, "a" * 21, model="sized").status_code == 503


def test_a_prompts_length_chooses_its_model(url, http, answerer):
    assert [answerer("é" * length, "sized") for length in (20, 21)] == ["tiny", "spare"]
    for short, long in (
        (chat(http, url, "a" * length, model="sized", stream=True) for length in (20, 21)),
        (complete(http, url, [5] * length, model="sized") for length in (5, 6)),
    ):
        assert (variant_of(short), variant_of(long)) == ("tiny", "spare")


def test_a_user_keeps_its_variant_in_every_dialect(url, http, answerer):
    variants = {user: answerer("a", "split", user=user) for user in "abcdefgh"}
    assert set(variants.values()) == {"tiny", "spare"}
    for user, variant in variants.items():
        assert variant_of(chat(http, url, model="split", user=user, stream=True)) == variant
        for path, body in {
            "/generate": {"inputs": "b", "parameters": {"max_new_tokens": 1}},
            "/api/generate": {"model": "split", "prompt": "c", "options": {"num_predict": 1}},
        }.items():
            response = http.post(url + path, json=body, headers={"X-Upwell-User": user})
            assert response.is_success and response.headers[VARIANT] == variant, response.text


def test_tgis_end_of_text_is_that_of_the_variant_that_answers(url, http):
    ends = {}
    for user in "abcdefgh":
        parameters = {"details": True, "do_sample": True, "seed": 0, "max_new_tokens": 64}
        body = {"inputs": "b", "parameters": parameters}
        response = http.post(f"{url}/generate", json=body, headers={"X-Upwell-User": user})
        details = response.json()["details"]
        marked = [token["special"] for token in details["tokens"] if token["id"] in SPARE_EOS]
        ends[response.headers[VARIANT]] = details["finish_reason"], marked
    assert ends["spare"] == ("eos_token", [True])
    assert set(ends["tiny"][1]) == {False}


@pytest.mark.parametrize("model", ["split", "replicated"])
def test_a_conversation_stays_on_the_server_that_remembers_it(url, http, model):
    for session in (f"{model}-{index}" for index in range(4)):
        for user in "abc":
            turn = {"message": user, "session_id": session, "model": model, "max_tokens": 1}
            assert http.post(f"{url}/conversation", json=turn, headers={"X-Upwell-User": user}).is_success
        address = f"{url}/conversation/{session}?model={model}"
        assert [each["content"] for each in http.get(address).json()["messages"][::2]] == ["a", "b", "c"]
        assert http.delete(address).is_success and http.get(address).status_code == 404


def test_an_answers_rating_is_counted_once_for_its_variant(url, http, count):
    def rate(id, rating="up"):
        return http.post(f"{url}/feedback", json={"id": id, "rating": rating})

    client = openai_client(url)
    short, long = (
        client.completions.create(model="sized", prompt="a" * length, max_tokens=1)._request_id
        for length in (1, 30)
    )
    assert rate(short, "great").status_code == 400
    assert rate(short).json() == {"variant": "tiny", "rating": "up"}
    assert rate(long, "down").json() == {"variant": "spare", "rating": "down"}
    wrong = (short, short.replace("tiny", "spare"), short[:-1], "a")
    assert [rate(id).status_code for id in wrong] == [409, 404, 404, 404]
    assert count("feedback", variant="tiny", rating="up") == 1
    assert count("feedback", variant="spare", rating="down") == 1 and count("feedback", variant="tiny") == 1


def test_the_manuals_rating(url, tmp_path):
    (example,) = examples("guides/fleet.md", "python")
    printed = run("python", example, tmp_path, {"http://127.0.0.1:9000": url, "assistant": "replicated"})
    assert printed == "{'variant': 'pair', 'rating': 'up'}\n"


def test_replicas_share_new_prompts_and_keep_the_beginnings_that_they_know(answerer, count):
    retries = count("variant_retries")
    first = {letter: answerer(letter * 200) for letter in "abcd"}
    assert Counter(first.values()) == {"tiny": 2, "spare": 2}
    assert {letter: answerer(letter * 200 + " and more") for letter in "dcba"} == first
    # The third replica is down, and was never tried.
    assert count("variant_replicas", variant="pair", state="down") == 1
    assert count("variant_retries") == retries


def test_a_busy_replica_is_passed_over(url, http, answerer, count):
    with http.stream(
        "POST", f"{url}/v1/completions", json=ENDLESS | {"model": "sized", "prompt": "a" * 30, "stream": True}
    ):
        assert [answerer(letter) for letter in "abc"] == ["tiny"] * 3
    wait_for(lambda: count("variant_requests", variant="spare", outcome="cancelled") == 1)


def test_a_bad_request_is_not_tried_again(url, http, count):
    retries = count("variant_retries")
    for model in ("replicated", "split"):
        assert complete(http, url, [10**6], model=model).status_code == 400
    assert count("variant_retries") == retries and count("variant_requests", outcome="invalid") == 2


@pytest.mark.slow
def test_a_request_outlives_a_replica_that_falls_silent(url, http, spare_server, count, running):
    retries = count("variant_retries", variant="pair")
    with frozen(spare_server), ThreadPoolExecutor() as pool:
        answers = pool.map(
            lambda stream: chat(http, url, model="replicated", stream=stream), [True, False] * 2
        )
        assert [variant_of(answer) for answer in answers] == ["pair"] * 4
        assert count("variant_retries", variant="pair") > retries
        wait_for(lambda: f"{spare_server.grpc_url} is down" in running.log())


@pytest.mark.slow
def test_a_stream_that_has_begun_is_not_moved_and_later_requests_are(url, http, spare_server, count):
    user = next(
        name for name in "abcdefgh" if variant_of(chat(http, url, model="split", user=name)) == "spare"
    )
    given_to_tiny = count("variant_requests", variant="tiny")
    body = ENDLESS | {"model": "split", "user": user, "stream": True}
    with http.stream("POST", f"{url}/v1/completions", json=body) as response:
        process_of(spare_server, "upwell_server.engine_process").kill()
        first, *_, last = events(response.read().decode())
    assert first["choices"] and last["error"]["type"] == "server_error"
    assert count("variant_requests", variant="tiny") == given_to_tiny
    assert variant_of(chat(http, url, model="split", user=user)) == "tiny"
    assert [variant_of(chat(http, url, model="replicated")) for _ in range(2)] == ["pair"] * 2
    assert http.get(f"{url}/health/ready").status_code == 200
    wait_for(lambda: count("variant_replicas", variant="spare", state="ready"), 120)
    assert variant_of(chat(http, url, model="split", user=user)) == "spare"


@pytest.mark.slow
def test_a_replica_that_fails_before_the_first_token_costs_no_request(url, http, spare_server, count):
    retries, errors = count("variant_retries"), count("variant_requests", outcome="error")
    with without_chat(spare_server):
        for stream in [True, False] * 3:
            assert variant_of(chat(http, url, model="replicated", stream=stream)) == "pair"
        assert count("variant_retries") > retries and count("variant_requests", outcome="error") == errors
        # With nowhere else to go, the client is told.
        assert chat(http, url, "a" * 30, model="sized", stream=True).status_code == 503
