"""Jobs and tasks on a real Redis, answered by real workers."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from redis.exceptions import OutOfMemoryError

from tests.server.batch.support import (
    SHORT,
    assert_all_answered,
    assert_rows_equal_routes,
    count_lines,
    numbered,
    openai_row,
    read_rows,
    run_job,
    upwell,
    write_rows,
)
from tests.server.gateway.support import gateway
from tests.support.redis_server import redis_server
from tests.support.serving import wait_for
from upwell_client import Client, DeadlineExceeded, InternalError, InvalidArgument, Tasks, Unavailable
from upwell_client.task_store import ROWS, TASKS, Model, TaskStore, record_key, row_stream, task_stream
from upwell_engine.settings import EngineSettings
from upwell_server.batch import job
from upwell_server.batch.backend import race
from upwell_server.batch.claims import GROUP, Claim, Claims, Entry
from upwell_server.batch.errors import BatchError, EngineFailed
from upwell_server.batch.local import Local
from upwell_server.batch.served import Served
from upwell_server.batch.submitter import Submitter
from upwell_server.batch.worker import Worker

PASSWORD = "hunter/2-secret"
OTHER = Model("other", "1")


@pytest.fixture
def redis():
    with redis_server(PASSWORD) as server:
        yield server


@pytest.fixture
def model(tiny_server):
    with Client(tiny_server.grpc_url) as client:
        return Model(client.info()["model"], client.info()["revision"])


@pytest.fixture
def work_until(redis, tiny_server):
    """Runs a worker for each backend in this process, until a blocking function returns."""

    def work_until(function, *backends):
        def once_all_are_ready():
            wait_for(lambda: all(hasattr(each, "capacity") for each in backends))
            wait_for(lambda: {each.model for each in backends} <= set(TaskStore(redis.url).models()))
            function()

        async def run():
            workers = [Worker(TaskStore(redis.url), each, 1).run() for each in backends]
            await race(*workers, asyncio.to_thread(once_all_are_ready))

        backends = backends or [Served(tiny_server.grpc_url, 120)]
        asyncio.run(run())

    return work_until


def holders(redis, stream):
    return " ".join(each["name"].decode() for each in redis.client.xpending(stream, GROUP)["consumers"])


def submitter(redis, name=None, patience=60):
    return Submitter(TaskStore(redis.url), 600, patience, name)


def fill(redis):
    """Leaves Redis full even once all its tasks are gone."""
    redis.client.config_set("maxmemory-policy", "noeviction")
    redis.client.config_set("maxmemory", redis.client.info("memory")["used_memory"] // 2)
    with pytest.raises(OutOfMemoryError):
        redis.client.set("a", "b")


def idle_worker(redis, model):
    """It passes a job's trial, and then takes nothing."""
    claims = Claims(TaskStore(redis.url), model, 600)
    claims.join()
    wait_for(lambda: redis.client.xlen(task_stream(model.name)))
    ((entry, body),) = redis.client.xreadgroup(GROUP, "idle", {task_stream(model.name): ">"})[0][1]
    trial = Claim(Entry(task_stream(model.name), entry.decode(), 0), body[b"id"].decode(), "")
    claims.finish([(trial, {"result": {"text": ""}})])
    return claims


@pytest.mark.slow
def test_a_job_outlives_a_worker_redis_and_its_submitter(redis, tiny_server, model, tmp_path):
    rows = row_stream(model)
    source, output = numbered(tmp_path / "in.jsonl", 900, max_tokens=2), tmp_path / "out.jsonl"
    submit = ["batch", source, "-o", output, "--redis", redis.url]
    work = ["worker", "--url", tiny_server.grpc_url, "--reclaim-after", 1]
    env = {"UPWELL_REDIS": redis.url}
    with upwell(*work, env=env) as doomed, upwell(*work, env=env) as survivor:
        wait_for(lambda: "ready" in doomed.log() and "ready" in survivor.log())
        for worker in (doomed, survivor):
            worker.send_signal(signal.SIGSTOP)
        with upwell(*submit) as first:
            idle_worker(redis, model)
            wait_for(lambda: redis.client.xlen(rows) == 900)
            # No worker gets the last row, so the job cannot end before it is killed.
            ((entry, last),) = redis.client.xrevrange(rows, count=1)
            redis.client.xdel(rows, entry)
            for worker in (doomed, survivor):
                worker.send_signal(signal.SIGCONT)
            wait_for(lambda: f"-{doomed.pid}-" in holders(redis, rows))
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


def test_redis_holds_only_a_window_of_a_job_and_may_lose_it(redis, work_until, model, tmp_path, monkeypatch):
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
        idle_worker(redis, model)
        wait_for(lambda: redis.client.xlen(row_stream(model)) == 20)
        work_until(lambda: wait_for(has_ended))
        running.result()
    assert_all_answered(tmp_path / "out.jsonl", 100)
    assert None in held and max(filter(None, held)) <= 40
    assert redis.client.keys(record_key("*")) == []


def test_jobs_and_tasks_get_the_model_that_they_were_sent_to(redis, work_until, tiny_llama, tmp_path):
    source = tmp_path / "in.json"
    source.write_text(json.dumps([{"id": number, "prompt": "x" * (number + 1)} for number in range(40)]))

    def use():
        with pytest.raises(BatchError, match="workers for a, b; choose one with --model"):
            run_job(source, submitter(redis))
        with pytest.raises(InvalidArgument, match="workers for a, b"), Tasks(redis.url) as tasks:
            tasks.submit("Hi")
        for name in "ab":
            output = tmp_path / f"{name}.jsonl"
            assert {row["result"]["model"] for row in run_job(source, submitter(redis, name), output)} == {
                name
            }
            assert_all_answered(output, 40)
            output.write_bytes(output.read_bytes().splitlines(keepends=True)[0])
            assert {row["result"]["model"] for row in run_job(source, submitter(redis), output)} == {name}
            with Tasks(redis.url, model=name) as tasks:
                assert {tasks.wait(tasks.submit("Hi"), 60).result["model"] for _ in range(6)} == {name}
        with pytest.raises(BatchError, match="begun with the model a, not b"):
            run_job(source, submitter(redis, "b"), tmp_path / "a.jsonl")

    work_until(use, *(Local(EngineSettings(model=tiny_llama, served_model_name=name)) for name in "ab"))
    assert TaskStore(redis.url).models() == []
    with pytest.raises(BatchError, match="to confirm their model"):
        run_job(source, submitter(redis, patience=0), tmp_path / "a.jsonl")


def test_a_job_takes_no_answer_from_other_weights_under_its_models_name(redis, work_until, model, tmp_path):
    source, output = numbered(tmp_path / "in.jsonl", 6), tmp_path / "out.jsonl"
    work_until(lambda: run_job(source, submitter(redis)))
    other = Claims(TaskStore(redis.url), model._replace(revision="new"), 600)
    other.join()
    with pytest.raises(BatchError, match="other weights or engine flags"):
        run_job(source, submitter(redis))
    output.write_bytes(output.read_bytes().splitlines(keepends=True)[0])
    Claims(TaskStore(redis.url), model, 600).join()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_job, source, submitter(redis))
        wait_for(lambda: redis.client.xlen(row_stream(model)) == 5)
        taken = other.take_new(5)
        work_until(running.result)
    assert taken == []
    assert_all_answered(output, 6)


def test_a_row_left_by_version_1_is_asked_again_if_another_model_answered(redis, work_until, model, tmp_path):
    source, output = numbered(tmp_path / "in.jsonl", 2), tmp_path / "out.jsonl"
    work_until(lambda: run_job(source, submitter(redis)))
    output.write_bytes(output.read_bytes().splitlines(keepends=True)[0])
    job_id = json.loads((tmp_path / "out.jsonl.progress").read_text())["job"]
    TaskStore(redis.url).submit(ROWS, {f"{job_id}-2": "{}"}, 600)
    other = Claims(TaskStore(redis.url), OTHER, 600)
    other.join()
    other.finish([(claim, {"result": {"text": "", "model": OTHER.name}}) for claim in other.take_new(1)])
    work_until(lambda: run_job(source, submitter(redis)))
    assert_all_answered(output, 2)


def test_an_openai_row_gets_from_a_worker_what_its_route_gives(redis, work_until, tiny_server, tmp_path):
    work_until(lambda: assert_rows_equal_routes(tiny_server, tmp_path, submitter(redis)))


def test_an_openai_row_left_by_version_1_is_asked_again(redis, work_until, model, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [openai_row("/v1/completions", prompt="a")] * 2)
    work_until(lambda: run_job(source, submitter(redis)))
    (output := tmp_path / "out.jsonl").write_bytes(output.read_bytes().splitlines(keepends=True)[0])
    job_id = json.loads((tmp_path / "out.jsonl.progress").read_text())["job"]
    TaskStore(redis.url).submit(ROWS, {f"{job_id}-2": json.dumps({"prompt": "a", "sampling": SHORT})}, 600)
    work_until(lambda: run_job(source, submitter(redis)))
    assert [row["response"]["body"]["usage"]["total_tokens"] for row in read_rows(output)] == [5, 5]


def test_an_unsupported_schema_is_refused_before_any_row(redis, work_until, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"type": "nothing"}')
    source, output = numbered(tmp_path / "in.jsonl", 3), tmp_path / "out.jsonl"
    with upwell("batch", source, "-o", output, "--redis", redis.url, "--json-schema", schema) as process:
        work_until(lambda: process.wait(120))
        assert process.returncode == 1 and "cannot answer with these options" in process.log()
    assert count_lines(output) == 0 and redis.client.keys(record_key("*")) == []


def test_a_full_redis_drains_through_a_worker_that_joins_late(redis, work_until):
    with Tasks(redis.url) as tasks:
        ids = [tasks.submit("Hello", **SHORT) for _ in range(20)]
        dead = Claims(TaskStore(redis.url), OTHER, 600)
        dead.join()
        dead.take_new(3)
        fill(redis)
        with pytest.raises(Unavailable, match="queue is full"):
            tasks.submit("Hello")
        work_until(lambda: [tasks.wait(id, timeout=60) for id in ids])
        assert {tasks.get(id).status for id in ids} == {"done"} and redis.client.xlen(TASKS) == 0


def test_a_job_that_is_larger_than_redis_ends(redis, work_until, tmp_path, monkeypatch):
    monkeypatch.setattr("upwell_server.batch.submitter.ROUND_SIZE", 4)
    # A chat template skips this field, so each row is large in Redis alone.
    said = [{"role": "user", "content": "Hi", "note": "x" * 12_000}]
    source = write_rows(tmp_path / "in.jsonl", [{"messages": said}] * 160)

    def run():
        redis.client.config_set("maxmemory", redis.client.info("memory")["used_memory"] + 800_000)
        assert ["result" in row for row in run_job(source, submitter(redis))] == [True] * 160

    work_until(run)
    assert redis.client.info("errorstats")["errorstat_OOM"]["count"]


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
        dying = Claims(TaskStore(redis.url), OTHER, 0)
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
        async def _send(self, request):
            raise error

    with Tasks(redis.url) as tasks, pytest.raises(type(error)):
        tasks.submit("deadly")
        asyncio.run(Worker(TaskStore(redis.url), Failing(tiny_server.grpc_url, 120), 600).run())
    (after := Claims(TaskStore(redis.url), OTHER, 0)).join()
    assert [entry.deaths for entry in after.abandoned(5)] == [deaths]


def test_claims_are_kept_or_given_back_and_the_first_outcome_stands(redis):
    with Tasks(redis.url) as tasks:
        id = tasks.submit("Hello")
        holder, other = (Claims(TaskStore(redis.url), OTHER, 600) for _ in range(2))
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
    claims = Claims(TaskStore(redis.url), OTHER, 600)
    claims.join()
    with pytest.raises(InternalError, match="version 2"):
        claims.take_new(1)
    assert len(claims.abandoned(5)) == 1


def test_one_tenants_backlog_neither_delays_nor_locks_out_anothers_task(redis, monkeypatch):
    monkeypatch.setattr("upwell_client.task_store.MAX_QUEUED", 50)
    store, stream = TaskStore(redis.url), task_stream(OTHER.name)
    (claims := Claims(store, OTHER, 600)).join()
    store.submit(stream, {f"a{number}": "{}" for number in range(50)}, 600, "alice")
    with pytest.raises(Unavailable, match="the queue is full"):
        store.submit(stream, {"a50": "{}"}, 600, "alice")
    assert [claim.task_id for claim in claims.take_new(1)] == ["a0"]
    store.submit(stream, {"b0": "{}"}, 600, "bob")
    assert {claim.task_id for claim in claims.take_new(1)} == {"a1", "b0"}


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
        with pytest.raises(BatchError, match="gave up on Redis after 0 s: the Redis at") as raised:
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
        (other := Claims(TaskStore(redis.url), OTHER, 600)).join()
        assert other.take_new(1) == []
        (key,) = redis.client.keys(record_key("*"))
        tenant = json.loads(redis.client.hget(key, "request"))["sampling"]["tenant"]
        assert key.decode() == record_key(f"{tenant}:{taken.json()['id']}")
        assert http.post("/tasks", json={"prompt": "a", "model": OTHER.name}).status_code == 404
        lacking = {"use_beam_search": True}, {"response_format": {"type": "json_object"}}, {"tools": [{}]}
        for own in ({"tenant": "bob"}, {"global_priority": True}, *lacking):
            assert http.post("/tasks", json={"prompt": "a"} | own).status_code == 400
        assert redis.client.xlen(*redis.client.keys(f"upwell:tenant:{tenant}:*")) == 1
        work_until(lambda: wait_for(lambda: http.get(path).json()["status"] == "done"))
        assert http.get(path).json()["result"]["completion_tokens"] == 4
        assert http.get(path, headers=bob).status_code == 404
        for body in ({}, {"prompt": "a", "stream": True}, {"prompt": "a", "min_tokens": 99}):
            assert http.post("/tasks", json=body).status_code == 400
        fill(redis)
        assert http.post("/tasks", json={"prompt": "a"}).status_code == 429
        with redis.stopped():
            refused = http.get(path)
        assert refused.status_code == 503 and "secret" not in refused.text + running.log()
        assert "127.0.0.1" not in refused.text and f"127.0.0.1:{redis.port}" in running.log()
        without_redis = http.post(f"{tiny_server.gateway_url}/tasks", content=json.dumps({"prompt": "a"}))
        assert without_redis.status_code == 501 and "--redis" in without_redis.text
