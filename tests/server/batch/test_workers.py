"""Jobs and tasks on a real Redis, answered by real workers."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.server.batch.support import SHORT, assert_all_answered, count_lines, numbered, run_job, upwell
from tests.server.gateway.support import gateway
from tests.support.redis_server import redis_server
from tests.support.serving import wait_for
from upwell_client import Client, DeadlineExceeded, InternalError, InvalidArgument, Tasks, Unavailable
from upwell_client.task_store import ROWS, TASKS, TaskStore, record_key
from upwell_server.batch import job
from upwell_server.batch.backend import race
from upwell_server.batch.claims import GROUP, Claims
from upwell_server.batch.errors import BatchError, EngineFailed
from upwell_server.batch.served import Served
from upwell_server.batch.submitter import Submitter
from upwell_server.batch.worker import Worker

PASSWORD = "hunter/2-secret"


@pytest.fixture
def redis():
    with redis_server(PASSWORD) as server:
        yield server


@pytest.fixture
def work_until(redis, tiny_server):
    """Runs a worker in this process, until a blocking function returns."""

    def work_until(function):
        async def run():
            worker = Worker(TaskStore(redis.url), Served(tiny_server.grpc_url, 120), 1)
            await race(worker.run(), asyncio.to_thread(function))

        asyncio.run(run())

    return work_until


def holders(redis):
    return " ".join(each["name"].decode() for each in redis.client.xpending(ROWS, GROUP)["consumers"])


def test_a_job_outlives_a_worker_redis_and_its_submitter(redis, tiny_server, tmp_path):
    source, output = numbered(tmp_path / "in.jsonl", 900, max_tokens=2), tmp_path / "out.jsonl"
    submit = ["batch", source, "-o", output, "--redis", redis.url]
    work = ["worker", "--url", tiny_server.grpc_url, "--reclaim-after", 1]
    env = {"UPWELL_REDIS": redis.url}
    with upwell(*work, env=env) as doomed, upwell(*work, env=env) as survivor:
        wait_for(lambda: "ready" in doomed.log() and "ready" in survivor.log())
        for worker in (doomed, survivor):
            worker.send_signal(signal.SIGSTOP)
        with upwell(*submit) as first:
            wait_for(lambda: redis.client.xlen(ROWS) == 900)
            # No worker gets the last row, so the job cannot end before it is killed.
            ((entry, last),) = redis.client.xrevrange(ROWS, count=1)
            redis.client.xdel(ROWS, entry)
            for worker in (doomed, survivor):
                worker.send_signal(signal.SIGCONT)
            wait_for(lambda: f"-{doomed.pid}-" in holders(redis))
            doomed.kill()
            with redis.stopped():
                wait_for(lambda: "Waiting" in survivor.log() and "Waiting" in first.log())
            wait_for(lambda: count_lines(output))
            logs = first.log()
        assert count_lines(output) < 900
        redis.client.delete(record_key(last[b"id"].decode()))
        with upwell(*submit) as second:
            assert second.wait(120) == 0
            logs += second.log() + survivor.log() + (tmp_path / "out.jsonl.progress").read_text()
        survivor.send_signal(signal.SIGTERM)
        assert survivor.wait(60) == 0
    assert_all_answered(output, 900)
    assert "secret" not in logs
    assert all(redis.client.ttl(key) != -1 for key in redis.client.keys(record_key("*")))


def test_redis_holds_only_a_window_of_a_job_and_may_lose_it(redis, work_until, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "WINDOW_ROWS", 20)
    source, held = numbered(tmp_path / "in.jsonl", 100), []

    def has_ended():
        held.append(len(redis.client.keys(record_key("*"))))
        if count_lines(tmp_path / "out.jsonl") >= 20 and None not in held:
            held.append(None)
            redis.client.flushall()
        return running.done()

    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_job, source, Submitter(TaskStore(redis.url), 600, 5))
        wait_for(lambda: redis.client.xlen(ROWS) == 20)
        work_until(lambda: wait_for(has_ended))
        running.result()
    assert_all_answered(tmp_path / "out.jsonl", 100)
    assert None in held and max(filter(None, held)) <= 40
    assert redis.client.keys(record_key("*")) == []


def test_a_resumed_job_takes_no_answer_from_another_model(redis, work_until, tmp_path):
    source, output = numbered(tmp_path / "in.jsonl", 6), tmp_path / "out.jsonl"

    def submit():
        run_job(source, Submitter(TaskStore(redis.url), 600, 60))

    work_until(submit)
    begun = "".join(output.read_text().splitlines(keepends=True)[:2])
    output.write_text(begun)
    other = Claims(TaskStore(redis.url), 600)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(submit)
        wait_for(lambda: redis.client.xlen(ROWS) == 4)
        # The second stays open, so the third's outcome would wait in Redis for the next run.
        first, _, third, _ = claims = other.take_new(4)
        other.finish([(claim, {"result": {"text": "", "model": "other"}}) for claim in (first, third)])
        with pytest.raises(BatchError, match=r"a worker has another model: .*, not other\."):
            running.result()
    assert output.read_text() == begun and redis.client.keys(record_key("*")) == []
    other.finish([(claim, None) for claim in claims])
    work_until(submit)
    assert_all_answered(output, 6)


def test_a_task_is_fetched_later_and_then_expires(redis, work_until, tiny_server):
    with Tasks(redis.url, ttl=600) as tasks, Client(tiny_server.grpc_url) as client:
        ids = [
            tasks.submit("Hello", seed=1, **SHORT),
            tasks.submit(messages="Hello", seed=1, **SHORT),
            tasks.submit("Hello", temperature=-1),
        ]
        with pytest.raises(DeadlineExceeded):
            tasks.wait(ids[0], timeout=0)
        work_until(lambda: [tasks.wait(id, timeout=60) for id in ids])
        text, chat, bad = map(tasks.get, ids)
        assert (text.status, text.result["text"]) == ("done", client.generate("Hello", seed=1, **SHORT).text)
        assert chat.result["text"] == client.chat("Hello", seed=1, **SHORT).text
        assert bad.status == "failed" and "temperature" in bad.error["message"]
        assert redis.client.xlen(TASKS) == 0
        assert 0 < redis.client.ttl(record_key(ids[0])) <= 600
        redis.client.pexpire(record_key(ids[0]), 1)
        wait_for(lambda: tasks.get(ids[0]) is None)
        with pytest.raises(InvalidArgument, match="expired"):
            tasks.wait(ids[0])


def test_a_task_that_outlives_four_workers_is_set_aside_but_not_its_neighbour(redis, work_until):
    with Tasks(redis.url) as tasks:
        ids = [tasks.submit(prompt, **SHORT) for prompt in ("deadly", "neighbour")]
        dying = Claims(TaskStore(redis.url), 0)
        dying.join()
        deadly, neighbour = (claim.entry for claim in dying.take_new(2))
        for held in ([deadly, neighbour], [deadly], [deadly]):
            dying.take_over(held)
        work_until(lambda: [tasks.wait(id, timeout=60) for id in ids])
        assert tasks.get(ids[0]).error["code"] == "SET_ASIDE"
        assert tasks.get(ids[1]).status == "done"


@pytest.mark.parametrize(
    ("error", "deaths"), [(EngineFailed("it broke"), 1), (TypeError(), 1), (BatchError("no server"), 0)]
)
def test_only_a_workers_crash_counts_against_its_task(redis, tiny_server, error, deaths):
    class Failing(Served):
        async def _send(self, request, params):
            raise error

    with Tasks(redis.url) as tasks, pytest.raises(type(error)):
        tasks.submit("deadly")
        asyncio.run(Worker(TaskStore(redis.url), Failing(tiny_server.grpc_url, 120), 600).run())
    assert [entry.deaths for entry in Claims(TaskStore(redis.url), 0).abandoned(5)] == [deaths]


def test_claims_are_kept_or_given_back_and_the_first_outcome_stands(redis):
    with Tasks(redis.url) as tasks:
        id = tasks.submit("Hello")
        holder, other = (Claims(TaskStore(redis.url), 600) for _ in range(2))
        holder.join()
        (claim,) = holder.take_new(1)
        holder.give_back([claim.entry])
        assert other.abandoned(5) == [claim.entry] and claim.entry.deaths == 0
        holder.keep([claim.entry])
        assert other.abandoned(5) == [] == other.take_over([claim.entry])
        for text in ("first", "second"):
            holder.finish([(claim, {"result": {"text": text}})])
        assert tasks.get(id).result == {"text": "first"}


def test_a_newer_record_is_refused_by_its_version_and_left_for_others(redis):
    with Tasks(redis.url) as tasks:
        id = tasks.submit("Hello")
        redis.client.hset(record_key(id), "version", 2)
        with pytest.raises(InternalError, match="version 2"):
            tasks.get(id)
    claims = Claims(TaskStore(redis.url), 600)
    claims.join()
    with pytest.raises(InternalError, match="version 2"):
        claims.take_new(1)
    assert len(claims.abandoned(5)) == 1


def test_no_error_quotes_the_password(redis, tmp_path):
    def message(kind, url):
        with pytest.raises(kind) as raised, Tasks(url) as tasks:
            tasks.get("a")
        return str(raised.value)

    said = message(InternalError, redis.url.replace("hunter", "wrong"))
    said += message(InvalidArgument, redis.url.replace("%2F", "/"))
    said += message(InvalidArgument, redis.url + "?secret=1")
    with redis.stopped():
        said += message(Unavailable, redis.url)
        with pytest.raises(BatchError, match="same command resumes") as raised:
            run_job(numbered(tmp_path / "in.jsonl", 1), Submitter(TaskStore(redis.url), 600, 0))
    assert "secret" not in said + str(raised.value) and "hunter" not in said


def test_the_gateway_takes_tasks_and_shows_each_to_its_own_key(redis, work_until, tiny_server, tmp_path):
    (tmp_path / "keys").write_text("sk-alice\nsk-bob\n")
    flags = ["--url", tiny_server.grpc_url, "--redis", redis.url, "--api-key-file", tmp_path / "keys"]
    alice, bob = ({"Authorization": f"Bearer sk-{name}"} for name in ("alice", "bob"))
    with gateway(*flags) as running, httpx.Client(base_url=running.url, headers=alice, timeout=60) as http:
        taken = http.post("/tasks", json={"messages": [{"role": "user", "content": "Hi"}]} | SHORT)
        path = f"/tasks/{taken.json()['id']}"
        assert taken.status_code == 202 and http.get(path).json() == taken.json()
        work_until(lambda: wait_for(lambda: http.get(path).json()["status"] == "done"))
        assert http.get(path).json()["result"]["completion_tokens"] == 4
        assert http.get(path, headers=bob).status_code == 404
        for body in ({}, {"prompt": "a", "stream": True}, {"prompt": "a", "min_tokens": 99}):
            assert http.post("/tasks", json=body).status_code == 400
        with redis.stopped():
            refused = http.get(path)
        assert refused.status_code == 503 and "secret" not in refused.text + running.log()
        assert "127.0.0.1" not in refused.text and f"127.0.0.1:{redis.port}" in running.log()
        without_redis = http.post(f"{tiny_server.gateway_url}/tasks", content=json.dumps({"prompt": "a"}))
        assert without_redis.status_code == 501 and "--redis" in without_redis.text
