"""Adapters on a real server: by name, changed while it serves, and through a fleet's split and canary."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.model_repository.wire import HTTP
from tests.server.gateway.support import bearer, gateway, gateway_metric
from tests.server.several.support import (
    PROMPT,
    answer,
    ask,
    continuation,
    expected,
    heard,
    listed,
    on_triton,
    say,
)
from tests.support.adapters import peft_model, write_adapter
from tests.support.checkpoints import byte_tokenizer
from tests.support.serving import serve, wait_for


@pytest.fixture(scope="module")
def tuned(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    paths = [write_adapter(tiny_llama, folder / name, seed=seed) for seed, name in enumerate("abc")]
    answers = [continuation(peft_model(tiny_llama, path), byte_tokenizer()) for path in paths]
    assert len({*answers, expected(tiny_llama)}) == 4
    flags = ["--lora-modules", f"a={paths[0]}", "--lora-modules", f"team/b={paths[1]}", "--cache-ttl=600"]
    with serve(f"base={tiny_llama}", *flags, models=["llm", "llm_info", "chat"], gateway=True) as server:
        file = Path(server.log.partition("adapters of base, edit ")[2].splitlines()[0])
        yield SimpleNamespace(server=server, url=server.gateway_url, paths=paths, answers=answers, file=file)


@pytest.fixture
def change(tuned):
    """Rewrites multi_lora.json, and waits for a line in the log."""
    original = tuned.file.read_text()

    def write(line, text=None, **more):
        seen = len(tuned.server.log)
        tuned.file.write_text(text or json.dumps(json.loads(original) | more, default=str))
        wait_for(lambda: line in tuned.server.log[seen:])

    yield write
    tuned.file.write_text(original)
    wait_for(lambda: listed(tuned.url) == ["base", "a", "team/b"])


def test_an_adapter_is_a_models_name_on_the_gateway_and_a_lora_name_on_triton(tuned, tiny_llama):
    wanted = [expected(tiny_llama), *tuned.answers[:2]]
    assert listed(tuned.url) == ["base", "a", "team/b"]
    assert [answer(tuned.url, name) for name in ("base", "a", "team/b")] == wanted
    assert [on_triton(tuned.server, "llm", lora_name=name) for name in (None, "a", "team/b")] == wanted
    assert ask(tuned.url, "a").json()["model"] == "a"


def test_every_dialect_reaches_it(tuned):
    def post(path, **body):
        return HTTP.post(f"{tuned.url}{path}", json=body).raise_for_status().json()

    def replies(name):
        chat = {"model": name, "messages": [{"role": "user", "content": PROMPT}]}
        greedy = {"max_tokens": 12, "temperature": 0}
        options = {"num_predict": 12, "temperature": 0}
        return [
            post("/v1/chat/completions", **chat, **greedy)["choices"][0]["message"]["content"],
            post("/v1/messages", **chat, **greedy)["content"][0]["text"],
            post("/api/chat", **chat, stream=False, options=options)["message"]["content"],
        ]

    plain, adapted = replies("base"), replies("team/b")
    assert len({*plain}) == len({*adapted}) == 1 and plain != adapted
    tgi = post("/generate", inputs=PROMPT, parameters={"adapter_id": "team/b", "max_new_tokens": 12})
    assert tgi["generated_text"] == tuned.answers[1]


def test_a_caller_cannot_name_a_path(tuned):
    assert ask(tuned.url, tuned.paths[2]).status_code == 404
    assert "no adapter named" in on_triton(tuned.server, "llm", lora_name=tuned.paths[2])["error"]
    assert tuned.answers[2] not in ask(tuned.url, "base", lora_name=tuned.paths[2]).text


def test_each_has_conversations_of_its_own(tuned):
    for name in ("base", "a", "team/b"):
        say(tuned.url, name, f"to {name}")
    assert [heard(tuned.url, name) for name in ("base", "a", "team/b")] == [
        ["to base"],
        ["to a"],
        ["to team/b"],
    ]


def test_overwriting_an_adapter_that_is_named_by_its_file_replaces_it(tuned, change, tmp_path):
    live = shutil.copytree(tuned.paths[2], tmp_path / "live")
    change("loaded the adapter new", new=live / "adapter_model.safetensors")
    shutil.copytree(tuned.paths[0], live, dirs_exist_ok=True)
    wait_for(lambda: on_triton(tuned.server, "llm", lora_name="new") == tuned.answers[0])


def test_new_weights_under_an_old_name_get_no_cached_answer(tuned, change, tmp_path):
    def is_cached(wanted):
        hits = gateway_metric(HTTP, tuned.url, "gateway_cache_hits_total")
        assert answer(tuned.url, "new") == wanted
        return gateway_metric(HTTP, tuned.url, "gateway_cache_hits_total") > hits

    live = shutil.copytree(tuned.paths[2], tmp_path / "live")
    change("loaded the adapter new", new=live)
    assert [is_cached(tuned.answers[2]) for _ in range(2)] == [False, True]
    loads = tuned.server.log.count("loaded the adapter new")
    shutil.copytree(tuned.paths[0], live, dirs_exist_ok=True)
    wait_for(lambda: tuned.server.log.count("loaded the adapter new") > loads)
    assert [is_cached(tuned.answers[0]) for _ in range(2)] == [False, True]
    change("loaded the adapter new", new=tuned.paths[1])
    assert not is_cached(tuned.answers[1])
    change("removed the adapter new")
    assert [ask(tuned.url, "new").status_code for _ in range(2)] == [404, 404]


def test_mistakes_change_nothing_and_what_was_served_survives_a_crash(tuned, change):
    change("loaded the adapter new", new=tuned.paths[2])
    change("there is no folder /no/such; its old weights stay", new="/no/such")
    change("the adapters stay as they were", text='{"new": ')
    assert on_triton(tuned.server, "llm", lora_name="new") == tuned.answers[2]
    (engine,) = tuned.server.engines()
    engine.kill()
    wait_for(lambda: tuned.server.log.count("upwell: loaded base") == 2, 180)
    assert [
        on_triton(tuned.server, "llm", lora_name=name) for name in ("a", "team/b", "new")
    ] == tuned.answers


def test_a_split_and_a_canary_between_adapters_of_one_server(tuned, tiny_llama, tmp_path):
    urls = json.dumps([tuned.server.grpc_url])
    (config := tmp_path / "fleet.toml").write_text(f"""version = 1
        routes = [{{ model = "assistant", split = {{ plain = 1, old = 1, gone = 1 }} }}]
        [variants]
        plain = {{ urls = {urls} }}
        old = {{ urls = {urls}, model = "a" }}
        next = {{ urls = {urls}, model = "team/b" }}
        gone = {{ urls = {urls}, model = "absent" }}""")
    wanted = {"plain": expected(tiny_llama), "old": tuned.answers[0], "next": tuned.answers[1]}
    with gateway("--config", config, env={"UPWELL_ADMIN_KEY": "admin"}) as routed:

        def variants():
            replies = [ask(routed.url, "assistant", user=f"user-{index}") for index in range(12)]
            found = {
                (each.headers["x-upwell-variant"], each.json()["choices"][0]["text"]) for each in replies
            }
            assert found <= wanted.items()
            return {name for name, _ in found}

        assert variants() == {"plain", "old"} and listed(routed.url) == ["assistant"]
        url, key = f"{routed.url}/admin/canary", bearer("admin")
        plan = {"replaces": "old", "steps": [100], "step_seconds": 1, "min_requests": 1}
        assert HTTP.post(url, json=plan | {"variant": "gone"}, headers=key).status_code == 409
        assert HTTP.post(url, json=plan | {"variant": "next"}, headers=key).status_code == 202
        wait_for(lambda: variants() and HTTP.get(url, headers=key).json()["canary"]["status"] == "promoted")
        assert variants() == {"plain", "next"}


def test_an_adapter_as_the_model_finds_its_base(tuned):
    with serve(tuned.paths[2], models=["llm"]) as server:
        assert on_triton(server, "llm") == tuned.answers[2]


@pytest.mark.slow
def test_the_operators_own_file_and_a_restart_of_triton_beside_a_bad_entry(tuned, tiny_llama, tmp_path):
    (file := tmp_path / "adapters.json").write_text(json.dumps({"a": tuned.paths[0]}))
    with serve(tiny_llama, "--multi-lora", file, models=["llm"]) as server:
        # As editors save: by a rename.
        (draft := tmp_path / "draft").write_text(json.dumps({"a": tuned.paths[1], "bad": tiny_llama}))
        draft.replace(file)
        wait_for(lambda: "it is not served" in server.log)
        with server.restarting():
            server.process_with("bin/tritonserver").kill()
        assert on_triton(server, "llm", lora_name="a") == tuned.answers[1]
