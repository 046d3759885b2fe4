"""`upwell gateway`: keys, the cache and several servers."""

import asyncio
import contextlib
import dataclasses
import subprocess

import openai
import pytest
from prometheus_client import REGISTRY

from tests.server.gateway.support import (
    ALICE,
    BOB,
    QUESTION,
    SMALL,
    WEATHER_TOOL,
    bearer,
    events,
    gateway,
    gateway_metric,
    nowhere,
    openai_client,
)
from tests.support.pictures import image_part, png
from tests.support.redis_server import redis_server
from tests.support.serving import UPWELL, serve, wait_for
from upwell_engine import SamplingParams
from upwell_engine.chat.messages import Chat
from upwell_engine.errors import InvalidArgument
from upwell_server.apis.common.request import ApiRequest
from upwell_server.gateway import cache
from upwell_server.gateway.cache import MemoryStore, cache_key
from upwell_server.gateway.http.server import exposure_warning
from upwell_server.gateway.keys import Keys


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, small_server, tiny_server):
    keys = tmp_path_factory.mktemp("keys") / "keys.txt"
    keys.write_text(f"# Bob\n{BOB}\n")
    urls = [f"--url={url}" for url in (nowhere(), small_server.grpc_url, tiny_server.http_url)]
    with gateway(*urls, "--api-key-file", keys, "--cache-ttl", 600, env={"UPWELL_API_KEY": ALICE}) as running:
        yield running


def test_a_key_is_required_everywhere_but_on_probes(keyed, http):
    for headers in (
        {},
        bearer(ALICE[:-1]),
        bearer(ALICE + "x"),
        {"Authorization": f"Basic {ALICE}"},
        {"Authorization": b"Bearer \xff"},
    ):
        assert http.get(f"{keyed.url}/api/tags", headers=headers).status_code == 401
    with pytest.raises(openai.AuthenticationError):
        openai_client(keyed.url, "sk-wrong").models.list()
    for path, operations in http.get(f"{keyed.url}/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            expected = 200 if path.startswith(("/health", "/metrics")) else 401
            assert http.request(method, keyed.url + path).status_code == expected, path
            assert ("security" in operation) == (expected == 401)
    assert "sk-" not in keyed.log() + http.get(f"{keyed.url}/metrics").text


def test_each_model_is_answered_by_its_own_server_beside_a_dead_one(keyed, tiny_llama):
    for key in (ALICE, BOB):
        client = openai_client(keyed.url, key)
        assert [model.id for model in client.models.list()] == [SMALL, tiny_llama]
    # Only the first has room for it.
    asked = {"prompt": "a" * 2100, "max_tokens": 1}
    assert client.completions.create(model=SMALL, **asked).usage.prompt_tokens == 2100
    with pytest.raises(openai.BadRequestError, match="2048"):
        client.completions.create(model=tiny_llama, **asked)


def test_one_key_cannot_reach_anothers_conversation(keyed, http):
    turn = {"message": "a", "session_id": "shared-name", "max_tokens": 1}
    assert http.post(f"{keyed.url}/conversation", json=turn, headers=bearer(ALICE)).status_code == 200
    url = f"{keyed.url}/conversation/shared-name"
    assert http.get(url, headers=bearer(BOB)).status_code == 404
    http.delete(url, headers=bearer(BOB))
    assert len(http.get(url, headers=bearer(ALICE)).json()["messages"]) == 2


def test_only_a_repeat_of_a_repeatable_request_by_the_same_key_is_a_hit(keyed, http):
    def ask(key=ALICE, **changes):
        hits = gateway_metric(http, keyed.url, "gateway_cache_hits")
        body = {"prompt": "cache", "max_tokens": 30, "seed": 1, "logprobs": 2, "ignore_eos": True} | changes
        response = http.post(f"{keyed.url}/v1/completions", json=body, headers=bearer(key))
        assert response.status_code == 200
        return gateway_metric(http, keyed.url, "gateway_cache_hits") > hits, events(response.text)[0][
            "choices"
        ]

    was_hit, computed = ask()
    assert not was_hit and ask() == ask(stream=True) == (True, computed)
    assert not any(hit for hit, _ in (ask(BOB), ask(seed=2), ask(top_k=5), ask(seed=None), ask(seed=None)))
    assert [ask(seed=None, temperature=0, stream=stream)[0] for stream in (True, False)] == [False, True]


def test_the_cache_key_holds_the_variant_the_model_its_revision_and_the_order_of_a_schema():
    def params(**schema):
        return SamplingParams(seed=1, structured_outputs={"json": schema})

    request, info = ApiRequest("a", params(a=1, b=2)), {"model": "m", "revision": "1"}
    chats = [(QUESTION,), (QUESTION, [WEATHER_TOOL]), (QUESTION, [], "auto"), (QUESTION, [], "auto", False)]
    changes = [{"prompt": "b"}, {"params": params(b=2, a=1)}, *({"prompt": Chat(*each)} for each in chats)]
    changes += [{"images": [png(0, *size)]} for size in ((30, 150), (150, 30))]
    changes += [{"prompt": Chat([{"role": "user", "content": [image_part(seed)]}])} for seed in (0, 1)]
    keys = [cache_key(dataclasses.replace(request, **change), "a", info) for change in changes]
    keys += [cache_key(request, "a", info | change) for change in ({}, {"model": "n"}, {"revision": "2"})]
    keys += [cache_key(request, "b", info)]
    assert len(set(keys)) == len(keys)
    request.params = dataclasses.replace(request.params, tenant="other", global_priority=True)
    assert cache_key(request, "b", info) == keys[-1]


def test_the_memory_cache_is_bounded_and_expires():
    store, run = MemoryStore(ttl=600, max_bytes=10_000), asyncio.run
    for index in range(20):
        run(store.set(str(index), b"x" * 2000))
    assert run(store.get("19")) and not run(store.get("15"))
    brief = MemoryStore(ttl=0.05, max_bytes=10_000)
    run(brief.set("key", b"x"))
    wait_for(lambda: run(brief.get("key")) is None)


def patient(redis):
    """The cache waits half a second for Redis, which a loaded machine can take, unless the URL says more."""
    return f"{redis.url}?socket_timeout=60&socket_connect_timeout=60"


@contextlib.contextmanager
def caching(server, redis_url, http):
    flags = ["--url", server.grpc_url, "--cache-ttl", 600, "--log-prompts"]
    with gateway(*flags, env={"UPWELL_REDIS": redis_url}) as running:

        def ask():
            body = {"inputs": "my\nwords", "parameters": {"max_new_tokens": 5}}
            return http.post(f"{running.url}/generate", json=body).json()["generated_text"]

        yield ask, lambda name: gateway_metric(http, running.url, f"gateway_cache_{name}")
        assert 'prompt: "my\\nwords"' in running.log() and "hunter" not in running.log()


def test_a_cache_in_redis_expires_and_its_failure_costs_only_misses(small_server, http):
    with redis_server(password="hunter/2") as redis:
        with caching(small_server, patient(redis), http) as (ask, count):
            text = ask()
            (key,) = redis.client.keys("upwell:cache:*")
            assert 500 < redis.client.ttl(key) <= 600 and ask() == text and count("hits") == 1
            redis.client.set(key, b"damaged")
            assert ask() == text and count("misses") == 2 and count("errors") == 0
        with caching(small_server, redis.url, http) as (ask, count):
            with redis.frozen():
                assert ask() == text and count("errors") and count("hits") == 0
            wait_for(lambda: ask() == text and count("hits"))


def test_a_redis_that_has_failed_the_cache_is_left_alone_for_a_while(monkeypatch):
    async def get_and_set(store):
        assert await store.get("key") is None
        await store.set("key", b"x")

    monkeypatch.setattr(cache, "REDIS_PAUSE_SECONDS", 3600)
    errors = REGISTRY.get_sample_value("gateway_cache_errors_total")
    with redis_server() as redis, redis.frozen():
        asyncio.run(get_and_set(cache.RedisStore(600, 2**20, redis.url)))
    assert REGISTRY.get_sample_value("gateway_cache_errors_total") == errors + 1


def test_without_its_server_it_is_unhealthy_and_stops_cleanly(http):
    with gateway("--url", nowhere()) as running:
        for path in ("/health", "/health/ready", "/health/live", "/v1/models", "/api/tags"):
            assert http.get(running.url + path).status_code == 503
        response = http.post(
            f"{running.url}/v1/completions", json={"model": "m", "prompt": "a", "stream": True}
        )
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert "127.0.0.1" not in response.text
        running.process.terminate()
        assert running.process.wait(60) == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_key_files_are_read_as_they_are_saved(tmp_path, encoding):
    (tmp_path / "keys").write_bytes(f"{ALICE} \r\n\r\n# café\r\n\t{BOB}".encode(encoding))
    keys = Keys(str(tmp_path / "keys"))
    assert len({keys.caller(f"bearer {key}".encode()) for key in (ALICE, BOB)}) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# none\n", "holds no key"),
        *((f"a\n{line}", "line 2") for line in ("secret # Bob", "secret,b", '"secret"', ";;")),
    ],
)
def test_a_bad_key_file_is_refused_without_being_quoted(tmp_path, content, cause):
    (tmp_path / "keys").write_text(content)
    with pytest.raises(InvalidArgument, match=cause) as raised:
        Keys(str(tmp_path / "keys"))
    assert "secret" not in str(raised.value)


def test_serve_refuses_a_missing_key_file_before_it_loads_anything(tmp_path):
    command = [*UPWELL, "serve", tmp_path, "--api-key-file", tmp_path / "absent"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode and done.stderr.startswith("upwell: cannot read the key file")


def test_serve_passes_on_its_settings_with_no_secret_on_a_command_line(tiny_llama, tmp_path, http):
    (tmp_path / "keys").write_text(BOB)
    with redis_server(password="hunter2") as redis:
        flags = ["--redis", patient(redis), "--cache-ttl", 60, "--api-key-file", "keys", "--log-prompts"]
        options = {"models": ["llm", "llm_info"], "env": {"UPWELL_API_KEY": ALICE}, "cwd": tmp_path}
        with serve(tiny_llama, *flags, gateway=True, **options) as server:
            url, body = f"{server.gateway_url}/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1}}
            statuses = [
                http.post(url, json=body, headers=bearer(key)).status_code for key in (ALICE, BOB, "x")
            ]
            assert statuses == [200, 200, 401] and len(redis.client.keys("upwell:cache:*")) == 2
            wait_for(lambda: 'prompt: "a"' in server.log)
            shown = server.log + str([process.cmdline() for process in server.processes()])
            assert not any(secret in shown for secret in (ALICE, BOB, "hunter2"))


def test_only_an_open_gateway_beyond_loopback_is_warned_of(monkeypatch):
    assert "no API key" in exposure_warning("0.0.0.0", Keys(None))
    assert exposure_warning("127.0.0.1", Keys(None)) is exposure_warning("::1", Keys(None)) is None
    monkeypatch.setenv("UPWELL_API_KEY", f"{ALICE}, {BOB}")
    assert exposure_warning("0.0.0.0", Keys(None)) is None
