"""Made samples/, and records how. It runs only at the top of a checkout of the first release, 49099a3:

    PYTHONPATH=.:engine:server:client:export python PATH/TO/tests/released/make.py

Never edit a sample, or make one again with later code: each stands for what users already have.
"""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import httpx
import torch
import transformers

from tests.export.sources import write_encoder
from tests.server.batch.support import count_lines, upwell
from tests.server.gateway.support import gateway
from tests.support.checkpoints import write_tiny_checkpoint
from tests.support.redis_server import redis_server
from tests.support.serving import UPWELL, serve, wait_for
from upwell_client import Client, Tasks
from upwell_client.task_store import ROWS, TaskStore
from upwell_export import export
from upwell_export.distill.pipeline import distill
from upwell_export.distill.recipe import Recipe
from upwell_server.batch.claims import Claims
from upwell_server.batch.served import Served

RELEASE, SAMPLES = Path.cwd(), Path(__file__).with_name("samples")
KEY = {"Authorization": "Bearer ada"}
ADMIN = {"Authorization": "Bearer admin"}
GREEDY = {"max_tokens": 6, "temperature": 0}
TEXTS = ["A warm film.", "Café 猫"]
FLEET = """version = 1
shared_conversations = true

[variants]
old.urls = ["grpc://127.0.0.1:8001"]
new.urls = ["http://127.0.0.1:8000"]

[[routes]]
model = "assistant"
max_prompt_characters = 20
split = { old = 90, new = 10 }

[[routes]]
model = "assistant"
split = { old = 100 }
"""
PEERS = """version = 1
model = "tiny"
vocab_size = 259

[[contender]]
name = "Upwell"
setting = "4 slots"
kind = "offline"
options = { max_num_seqs = 4 }
workloads = ["single"]
"""


def write(path, content):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content, indent=1) + "\n")


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def drain(redis):
    """Empties Redis, and returns the commands that fill it again."""
    commands = []
    with contextlib.closing(TaskStore(redis.url)) as store:
        client = store.redis
        for key in sorted(client.keys()):
            if (kind := client.type(key)) == "string":
                commands.append(["SET", key, client.get(key)])
            elif kind == "hash":
                commands.append(["HSET", key, *sum(client.hgetall(key).items(), ())])
            else:
                commands += [["XADD", key, id, *sum(body.items(), ())] for id, body in client.xrange(key)]
                (group,) = client.xinfo_groups(key)
                name = group["name"]
                commands.append(["XGROUP", "CREATE", key, name, group["last-delivered-id"], "MKSTREAM"])
                for held in client.xpending_range(key, name, "-", "+", 99):
                    state = ["IDLE", 60_000, "RETRYCOUNT", held["times_delivered"], "FORCE"]
                    commands.append(["XCLAIM", key, name, held["consumer"], 0, held["message_id"], *state])
            if client.ttl(key) > 0:
                commands.append(["EXPIRE", key, client.ttl(key)])
        client.flushall()
    return commands


def work_and_die(server, redis, take, finish):
    """A worker takes `take` entries, and answers those whose places are in `finish`."""

    async def answer(claims):
        async with contextlib.aclosing(Served(server.grpc_url, 60)) as backend:
            await backend.start()
            return [(claim, await backend.answer(json.loads(claim.request))) for claim in claims]

    claims = Claims(TaskStore(redis.url), 30)
    claims.name = "dead-worker"
    claims.join()
    taken = claims.take_new(take)
    claims.finish(asyncio.run(answer([taken[place] for place in finish])))


def models(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    write_tiny_checkpoint("tiny", **sizes, num_attention_heads=1, num_key_value_heads=1, dtype=torch.bfloat16)
    shutil.copytree(RELEASE / "model_repository", "copied", ignore=shutil.ignore_patterns("__pycache__"))
    write("copied/llm/1/model.json", {"model": "tiny", "max_num_seqs": 8})
    write("copied/chat/1/model.json", {"session_ttl": 5000})
    sizes |= {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    classifier = transformers.AutoModelForSequenceClassification
    write_encoder(folder / "classifier", classifier, **sizes, id2label={0: "bad", 1: "good"})
    write_encoder(folder / "embedder", **sizes)
    for name in ("classifier", "embedder"):
        export(str(folder / name), name=name, repository="exported")


def answers(server, redis):
    with Client(server.grpc_url) as client:
        said = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "I am Zoë."}]
        client.chat(said, session_id="zoë", **GREEDY)
        client.chat("Who am I?", session_id="zoë", **GREEDY)
        write("conversation.json", {"messages": client.read_session("zoë"), "redis": drain(redis)})
        found = {
            "text": client.generate("Hello", **GREEDY).text,
            "reply": client.chat("Hello", **GREEDY).text,
            "classes": [asdict(each) for each in client.classify("classifier_text", TEXTS)],
            "vectors": client.embed("embedder_text", TEXTS).vectors.tolist(),
        }
    write("answers.json", found)


def jobs(server, redis):
    rows = lines({"id": number, "prompt": f"é {number}"} for number in range(5))
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6}
    route = {"method": "POST", "url": "/v1/chat/completions", "body": body}
    sampled = ["--temperature", "1", "--max-tokens", "8"]
    table = "id,city,temperature\n" + "".join(f"00{number},Köln,{number}0\n" for number in range(5))
    asked = [
        "--template",
        "{temperature} in {city}?",
        "--system",
        "Be brief.",
        "--json-schema",
        "../enum.json",
    ]
    write("jobs/enum.json", {"enum": ["warm", "cold"]})
    for name, content, arguments in [
        ("rows", rows, ["in.jsonl", "-o", "out.jsonl", *sampled]),
        ("named-csv", rows, ["in.jsonl", "-o", "out.csv", *sampled]),
        ("openai", lines({"custom_id": str(n)} | route for n in range(5)), ["in.jsonl", "-o", "out.jsonl"]),
        ("table", table, ["in.csv", "-o", "out.jsonl", *asked, "--model", "../../tiny"]),
        ("redis", rows, ["in.jsonl", "-o", "out.jsonl", *sampled, "--redis", "env"]),
    ]:
        write(f"jobs/{name}/{arguments[0]}", content)
        with contextlib.chdir(f"jobs/{name}"):
            output, url = Path(arguments[2]), [] if name in ("table", "redis") else ["--url", server.http_url]
            with upwell("batch", *arguments, *url, env={"UPWELL_REDIS": redis.url}) as job:
                if name == "redis":
                    wait_for(lambda: redis.client.xlen(ROWS) == 5)
                    work_and_die(server, redis, 4, [0, 1, 3])
                    wait_for(lambda: count_lines(output) == 2 and redis.client.dbsize() == 5)  # noqa: B023
                else:
                    assert job.wait() == 0
                    # What a kill leaves while the third line is being written.
                    first, second, third, *_ = output.read_bytes().splitlines(keepends=True)
                    output.write_bytes(first + second + third[:9])
            write("job.json", {"arguments": arguments, "redis": drain(redis)})


def tasks(server, redis):
    def post():
        body = {"prompt": "Hello"} | GREEDY
        return httpx.post(f"{server.gateway_url}/tasks", json=body, headers=KEY).json()["id"]

    with Tasks(redis.url) as queue:
        ids = {"done": queue.submit("Hello", **GREEDY), "failed": queue.submit([9999])}
        ids |= {"done with a key": post(), "held": queue.submit("Hello", **GREEDY)}
        ids |= {"queued": queue.submit("Hello", **GREEDY), "chat": queue.submit(messages="Hello", **GREEDY)}
        ids |= {"queued with a key": post()}
        work_and_die(server, redis, 4, [0, 1, 2])
        finished = {name: asdict(queue.get(ids[name])) for name in ("done", "failed")}
    write("tasks.json", {"ids": ids, "finished": finished, "redis": drain(redis)})


def canaries(server, redis, folder):
    write("fleet/fleet.toml", FLEET)
    config, state = folder / "fleet.toml", "fleet/fleet.toml.state.json"
    config.write_text(FLEET.replace("8001", str(server.grpc_port)).replace("8000", str(server.http_port)))
    reports = {}
    for store, flags in {"file": ["--state-file", state], "redis": ["--redis", redis.url]}.items():
        with gateway("--config", config, *flags, env={"UPWELL_ADMIN_KEY": "admin"}) as front:
            http = httpx.Client(base_url=front.url, headers=ADMIN, timeout=60)

            def ask(http=http):
                http.post("/v1/completions", json={"model": "assistant", "prompt": "a"} | GREEDY)
                return http.get("/admin/canary").json()["canary"]

            plan = {"steps": [50, 100], "step_seconds": 0.1, "min_requests": 2}
            http.post("/admin/canary", json={"variant": "new"} | plan).raise_for_status()
            wait_for(lambda: ask()["status"] == "promoted")
            if store == "redis":
                plan = {"steps": [100], "step_timeout": 120}
                http.post("/admin/canary", json={"variant": "old"} | plan).raise_for_status()
                ask()
            reports[store] = http.get("/admin/canary").json()
    write("fleet/canaries.json", {"reports": reports, "redis": drain(redis)})
    os.remove(f"{state}.lock")


def distillation():
    def interrupt_at_the_third(recipe, step, steps, rate=Recipe.rate):
        if step == 2:
            signal.raise_signal(signal.SIGINT)
        return rate(recipe, step, steps)

    # A model's folder is known by its files' sizes and times, and git keeps no times.
    for path in Path("tiny").iterdir():
        os.utime(path, (1e9, 1e9))
    write("text.txt", "The quick brown fox jumps over the lazy dog.\n" * 4)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    options = {"data": Path("text.txt"), "steps": 4, "length": 16, "learning_rate": 0.05}
    with mock.patch.object(Recipe, "rate", interrupt_at_the_third), contextlib.suppress(KeyboardInterrupt):
        distill("tiny", "tiny", Path("healed"), **options)


def measurements():
    write("peers/peers.toml", PEERS)
    race = [sys.executable, RELEASE / "benchmarks/peers.py", "peers/peers.toml", "--runs=1"]
    subprocess.run([*race, "--output=peers/results.json"], check=True)
    os.remove("peers/results.png")
    variants = ["tiny", "tiny --kv-cache-dtype float32", "--text=text.txt", "--chunk-length=64"]
    compare = [*UPWELL, "compare", *variants, "--no-speed", "--json"]
    write("comparison.json", subprocess.check_output(compare, text=True))
    os.truncate("comparison.html", 2048)  # The rest is charts, which nothing reads back.


def served(folder):
    flags = ["--no-llm", "--model-repository=copied", "--model-repository=exported"]
    with redis_server() as redis:
        env = {"UPWELL_REDIS": redis.url, "UPWELL_API_KEY": "ada"}
        with serve(*flags, "--triton-arg=--disable-auto-complete-config", gateway=True, env=env) as server:
            for step in (answers, jobs, tasks):
                step(server, redis)
            canaries(server, redis, folder)


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.pathsep.join(
        map(os.path.abspath, os.environ["PYTHONPATH"].split(os.pathsep))
    )
    SAMPLES.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(SAMPLES):
        models(Path(scratch))
        served(Path(scratch))
        distillation()
        measurements()
