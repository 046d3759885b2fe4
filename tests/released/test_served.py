"""Samples that need a server. They are in one file so that they share it, and it stops after them."""

import json
import os
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.server.batch.support import upwell
from tests.server.gateway.support import gateway
from tests.support.pictures import png
from tests.support.serving import wait_for
from upwell_client import Client, InvalidArgument, Tasks

GREEDY = {"max_tokens": 6, "temperature": 0}
TEXTS = ["A warm film.", "Café 猫"]
KEY = {"Authorization": "Bearer ada"}


@pytest.fixture
def client(server):
    with Client(server.grpc_url) as client:
        yield client


def worker(server, redis):
    return upwell("worker", "--url", server.grpc_url, "--redis", redis.url, "--reclaim-after", 1)


@pytest.fixture
def resume(upwell_here):
    """Returns the rows of the output, whose whole lines must have stayed as they were."""

    def run(job, *more):
        output = Path(job["arguments"][2])
        kept = output.read_bytes().rpartition(b"\n")[0]
        done = upwell_here("batch", *job["arguments"], *more)
        assert done.returncode == 0, done.stderr
        assert kept.count(b"\n") == 1 and output.read_bytes().startswith(kept)
        return [json.loads(line) for line in output.read_bytes().splitlines()]

    return run


def assert_whole(rows):
    assert [(row["id"], row["prompt"]) for row in rows] == [(n, f"é {n}") for n in range(5)]
    assert {(row["result"]["model"], row["result"]["prompt_tokens"]) for row in rows} == {("tiny", 4)}


@pytest.mark.parametrize("name", ["rows", "named-csv"])
def test_a_half_done_job_resumes(server, resume, sample, name):
    os.chdir(f"jobs/{name}")
    assert_whole(resume(sample("job.json"), "--url", server.http_url))


def test_a_half_done_job_of_openai_rows_resumes(server, resume, sample):
    os.chdir("jobs/openai")
    rows = resume(sample("job.json"), "--url", server.http_url)
    assert [(row["custom_id"], row["response"]["status_code"]) for row in rows] == [(n, 200) for n in "01234"]


def test_a_half_done_table_resumes_on_its_own_engine(resume, sample):
    os.chdir("jobs/table")
    rows = resume(sample("job.json"))
    assert [(row["id"], row["temperature"]) for row in rows] == [(f"00{n}", f"{n}0") for n in range(5)]
    assert {json.loads(row["result"]["text"]) for row in rows} <= {"warm", "cold"}
    assert len({row["result"]["prompt_tokens"] for row in rows}) == 1


def test_a_job_on_redis_resumes_and_collects_what_was_answered_meanwhile(
    server, redis, resume, sample, restore, monkeypatch
):
    """Two rows are written, a dead worker holds the third, the fourth is answered and the fifth waits."""
    os.chdir("jobs/redis")
    restore(job := sample("job.json"))
    (outcome,) = (json.loads(each[each.index("outcome") + 1]) for each in job["redis"] if "outcome" in each)
    with worker(server, redis):
        monkeypatch.setenv("UPWELL_REDIS", redis.url)
        rows = resume(job)
    assert_whole(rows)
    # It was sampled without a seed, so a second answer would differ.
    assert rows[3]["result"]["text"] == outcome["result"]["text"]


def test_finished_tasks_are_read_and_waiting_ones_answered(server, redis, sample, restore):
    restore(stored := sample("tasks.json"))
    ids, answers = stored["ids"], sample("answers.json")

    def fetch(name):
        return httpx.get(f"{server.gateway_url}/tasks/{ids[name]}", headers=KEY, timeout=60).json()

    with Tasks(redis.url) as tasks:
        for finished in stored["finished"].values():
            task = tasks.get(finished["id"])
            assert {field: getattr(task, field) for field in finished} == finished
        assert fetch("done with a key")["result"]["text"] == answers["text"]
        assert tasks.get(ids["queued"]).status == fetch("queued with a key")["status"] == "queued"
        with worker(server, redis):
            texts = [tasks.wait(ids[name], 120).result["text"] for name in ("held", "queued", "chat")]
            keyed = wait_for(lambda: fetch("queued with a key")["result"])
    assert [*texts, keyed["text"]] == [answers[name] for name in ("text", "text", "reply", "text")]


def test_a_conversation_is_read_and_goes_on(client, sample, restore):
    restore(stored := sample("conversation.json"))
    assert client.read_session("zoë") == stored["messages"]
    said = [*stored["messages"], {"role": "user", "content": "And you?"}]
    reply = client.chat("And you?", session_id="zoë", **GREEDY)
    assert reply.num_input_tokens == client.chat(said, **GREEDY).num_input_tokens
    assert client.read_session("zoë") == [*said, {"role": "assistant", "content": reply.text}]


def test_every_model_of_a_copied_repository_answers(server, client, sample):
    answers = sample("answers.json")
    assert client.generate("Hello", **GREEDY).text == answers["text"]
    assert client.chat("Hello", **GREEDY).text == answers["reply"]
    body = {"prompt": "Hello", "model": "tiny"} | GREEDY
    reply = httpx.post(f"{server.gateway_url}/v1/completions", json=body, headers=KEY, timeout=60)
    assert reply.json()["choices"][0]["text"] == answers["text"]
    body = {"text_input": "Hello", "exclude_input_in_output": True} | GREEDY
    for model in ("llm", "llm_unary", "ensemble", "ensemble_unary"):
        url = f"{server.http_url}/v2/models/{model}/generate_stream"
        stream = httpx.post(url, json=body, timeout=60)
        events = [json.loads(line[5:]) for line in stream.text.split("\n") if line]
        assert "".join(event["text_output"] for event in events) == answers["text"], model


def test_a_copied_repository_that_lacks_the_image_input_drops_no_image(server):
    for url in (server.http_url, server.grpc_url):
        with Client(url) as client:
            with pytest.raises(InvalidArgument, match="reads only text"):
                client.chat("Hello", images=png())
            with pytest.raises(InvalidArgument, match="image"):
                client.generate("Hello", images=png())


def test_a_copied_repository_calls_tools_through_the_gateway(server):
    body = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "n": 2}
    body |= {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"}
    body["parallel_tool_calls"] = False
    reply = httpx.post(f"{server.gateway_url}/v1/chat/completions", json=body, headers=KEY, timeout=60)
    calls = [call for choice in reply.json()["choices"] for call in choice["message"]["tool_calls"]]
    assert [call["function"] for call in calls] == [{"name": "f", "arguments": "{}"}] * 2


def test_an_exported_repository_answers_as_it_did(client, sample):
    answers = sample("answers.json")
    for found, stored in zip(client.classify("classifier_text", TEXTS), answers["classes"], strict=True):
        assert found.label == stored["label"]
        assert found.probabilities == pytest.approx(stored["probabilities"], abs=1e-5)
    np.testing.assert_allclose(client.embed("embedder_text", TEXTS).vectors, answers["vectors"], atol=1e-5)


@pytest.mark.parametrize("store", ["file", "redis"])
def test_a_fleet_keeps_its_routes_its_promotion_and_its_canary(server, redis, sample, restore, store):
    """The file holds a promotion. Redis holds one too, and a later canary that was running."""
    restore(stored := sample("fleet/canaries.json"))
    config = Path("fleet/fleet.toml")
    text = config.read_text().replace("grpc://127.0.0.1:8001", server.grpc_url)
    config.write_text(text.replace("http://127.0.0.1:8000", server.http_url))
    env = {"UPWELL_ADMIN_KEY": "admin", "UPWELL_REDIS": redis.url if store == "redis" else ""}
    with (
        gateway("--config", config, env=env) as front,
        httpx.Client(base_url=front.url, headers={"Authorization": "Bearer admin"}, timeout=60) as http,
    ):
        report, before = http.get("/admin/canary").json(), stored["reports"][store]
        if store == "redis":
            # Whether its step has timed out by now depends on the clock.
            del before["canary"]["status"], before["canary"]["reason"]
            http.delete("/admin/canary")
        assert {name: report["canary"][name] for name in before["canary"]} == before["canary"]
        assert [route["split"] for route in report["routes"]] == [{"new": 100}] * 2
        assert [route["max_prompt_characters"] for route in report["routes"]] == [20, None]
        reply = http.post("/v1/completions", json={"model": "assistant", "prompt": "Hello"} | GREEDY)
        assert reply.headers["x-upwell-variant"] == "new"
