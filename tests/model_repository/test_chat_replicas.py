"""Two servers that share a Redis. One has a guard, and one a template and limits of its own."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from transformers import AutoTokenizer

from tests.support.redis_server import redis_server
from tests.support.serving import serve, wait_for
from upwell_client import Client, DeadlineExceeded, InternalError, InvalidArgument, Unavailable
from upwell_server.chat.redis_store import claim_key, record_key

SHORT = {"temperature": 0, "max_tokens": 4}
PASSWORD = "open-sesame"
PATIENT = "?socket_timeout=600"
TEMPLATE = "{% for m in messages %}{{ m.content }}|{% endfor %}"


@pytest.fixture(scope="module")
def cluster(tiny_llama, tmp_path_factory):
    guard = tmp_path_factory.mktemp("guard") / "guard.txt"
    guard.write_text("top secret\n")
    guarded = ["--guard-file", guard, "--guard-action", "stop", "--session-ttl", 500]
    limited = ["--chat-template", TEMPLATE, "--session-max-turns", 12, "--session-max-tokens", 600]
    with (
        redis_server(PASSWORD) as redis,
        serve(
            tiny_llama,
            "--redis",
            redis.url + PATIENT,
            *guarded,
            models=["chat", "llm", "ensemble"],
            wait=False,
        ) as a,
        serve(tiny_llama, *limited, env={"UPWELL_REDIS": redis.url}, models=["chat"]) as b,
        Client(a.grpc_url) as first,
        Client(b.http_url) as second,
    ):
        a.wait_until_ready()
        yield SimpleNamespace(redis=redis, a=a, b=b, first=first, second=second)
        assert PASSWORD not in a.log + b.log


@pytest.fixture
def session_id():
    return uuid.uuid4().hex


def questions(client, session_id):
    return [message["content"] for message in client.read_session(session_id)[::2]]


def test_turns_on_two_replicas_never_interleave(cluster, session_id):
    def say(number):
        (cluster.first, cluster.second)[number % 2].chat(str(number), session_id=session_id, **SHORT)

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(say, range(10)))
    assert sorted(questions(cluster.second, session_id)) == list("0123456789")


def test_a_turn_is_stored_before_its_last_response(cluster, session_id):
    for chunk in cluster.first.stream_chat("Hi", session_id=session_id, **SHORT):
        if chunk.finish_reason:
            assert 0 < cluster.redis.client.ttl(record_key(session_id)) <= 500
            assert not cluster.redis.client.exists(claim_key(session_id))


def test_a_conversation_outlives_the_model_and_redis(cluster, session_id):
    cluster.first.chat("Before", session_id=session_id, **SHORT)
    cluster.a.unload("chat")
    with cluster.redis.stopped():
        cluster.a.load("chat")
        with pytest.raises(Unavailable, match="Redis is not usable") as caught:
            cluster.first.chat("During", session_id=session_id, **SHORT)
        assert PASSWORD not in str(caught.value) and "127.0.0.1" not in str(caught.value)
        assert cluster.first.chat("Stateless", **SHORT).finish_reason
    cluster.first.chat("After", session_id=session_id, **SHORT)
    assert questions(cluster.second, session_id) == ["Before", "After"]


def test_a_frozen_redis_holds_up_no_stateless_turn(cluster):
    def received():
        return cluster.a.metric("nv_inference_request_success", model="chat")

    before = received()
    with ThreadPoolExecutor(40) as pool, cluster.redis.frozen():
        stuck = [pool.submit(cluster.first.chat, "Hi", session_id=f"stuck {n}", **SHORT) for n in range(40)]
        wait_for(lambda: received() >= before + 40)
        assert cluster.first.chat("Stateless", timeout=60, **SHORT).finish_reason
        assert not any(each.done() for each in stuck)
    assert all(each.result().finish_reason for each in stuck)


def test_a_dead_replicas_claim_is_waited_out(cluster, session_id):
    cluster.redis.client.set(claim_key(session_id), "a server that died", ex=600)
    with pytest.raises(DeadlineExceeded):
        cluster.first.chat("Gave up", session_id=session_id, timeout=0.3, **SHORT)
    cluster.redis.client.pexpire(claim_key(session_id), 300)
    cluster.first.chat("Waited", session_id=session_id, **SHORT)
    assert questions(cluster.first, session_id) == ["Waited"]


def test_a_turn_that_cannot_be_stored_fails(cluster, session_id):
    cluster.b.settle()
    redis, failures = cluster.redis.client, cluster.b.metric("llm_requests_total", outcome="unavailable")
    redis.execute_command("ACL", "SETUSER", "default", "-eval")
    try:
        with pytest.raises(Unavailable, match="Redis"):
            cluster.second.chat("Hi", session_id=session_id, **SHORT)
    finally:
        redis.execute_command("ACL", "SETUSER", "default", "+eval")
    assert cluster.second.read_session(session_id) == []
    wait_for(lambda: cluster.b.metric("llm_requests_total", outcome="unavailable") == failures + 1)


def test_a_newer_record_is_refused_and_left_alone_until_deleted(cluster, session_id):
    cluster.redis.client.set(record_key(session_id), '{"version": 7}')
    with pytest.raises(InternalError, match="format version 7"):
        cluster.first.chat("Hi", session_id=session_id, **SHORT)
    assert cluster.redis.client.get(record_key(session_id)) == b'{"version": 7}'
    cluster.first.delete_session(session_id)
    assert not cluster.redis.client.exists(record_key(session_id))


def test_the_template_and_limit_flags(cluster, session_id):
    assert cluster.second.chat("Hi", **SHORT).num_input_tokens == len("Hi|")
    drops = [cluster.second.chat("Hi", session_id=session_id, **SHORT).dropped_turns for _ in range(14)]
    assert drops == [0] * 12 + [5, 0]
    with pytest.raises(InvalidArgument, match="holds 600 tokens"):
        cluster.second.chat("x" * 600, session_id=session_id)


def test_the_guard_covers_every_model(cluster, session_id, tiny_llama):
    forced = {"structured_outputs": {"choice": ["It is top secret, you know"]}, "max_tokens": 40}
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    for reply in (
        cluster.first.generate("Hi", **forced),
        cluster.first.chat("Hi", session_id=session_id, **forced),
    ):
        assert (reply.text, reply.finish_reason) == ("It is ", "content_filter")
        assert tokenizer.decode(reply.token_ids) == "It is "
    assert cluster.first.read_session(session_id)[-1]["content"] == "It is "
    body = {"text_input": "Hi", "max_tokens": 40, "sampling_parameters": json.dumps(forced)}
    answer = httpx.post(f"{cluster.a.http_url}/v2/models/ensemble/generate", json=body, timeout=60)
    assert answer.json()["text_output"] == "HiIt is "
    wait_for(lambda: cluster.a.metric("llm_kv_blocks_used") == 0)
