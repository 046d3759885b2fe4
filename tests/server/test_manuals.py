"""Runs the examples in the manuals of the gateway and of batch jobs, with only their addresses changed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx

from tests.server.batch.support import read_rows, upwell
from tests.server.gateway.support import gateway
from tests.support.redis_server import redis_server
from tests.support.serving import wait_for

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def run(language, code, folder, changes):
    for written, actual in changes.items():
        code = code.replace(written, actual)
    command = [sys.executable, "-c", code] if language == "python" else ["bash", "-ec", code]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "*"}
    return subprocess.run(
        command, cwd=folder, env=env, check=True, stdout=subprocess.PIPE, text=True, timeout=120
    ).stdout


def test_the_gateways_examples(smollm_server, tmp_path):
    changes = {"http://127.0.0.1:9000": smollm_server.gateway_url}
    first, second = examples("reference/gateway.md", "python")
    assert run("python", first, tmp_path, changes).strip()
    assert "three" in run("python", second, tmp_path, changes)
    alone, turn = examples("reference/gateway.md", "sh")
    assert json.loads(run("sh", turn, tmp_path, changes))["session_id"]
    with gateway(*alone.replace("grpc://127.0.0.1:8001", smollm_server.grpc_url).split()[2:4]) as running:
        assert httpx.get(f"{running.url}/health", timeout=60, trust_env=False).status_code == 200


def test_the_batch_examples(smollm_server, tmp_path):
    direct, shared, routes = examples("guides/batch.md", "sh")
    run("sh", direct, tmp_path, {"upwell batch": f"upwell batch --url {smollm_server.http_url}"})
    labels = [json.loads(row["result"]["text"]) for row in read_rows(tmp_path / "labels.jsonl")]
    assert len(labels) == 2 and set(labels) <= {"positive", "negative"}

    export, worker, job = shared.splitlines()
    arguments = worker.partition("&")[0].replace("grpc://127.0.0.1:8001", smollm_server.grpc_url).split()[1:]
    with (
        redis_server() as redis,
        upwell(*arguments, env={"UPWELL_REDIS": redis.url}),
        gateway("--url", smollm_server.grpc_url, "--redis", redis.url) as running,
    ):
        changes = {"redis://127.0.0.1:6379/0": redis.url, "localhost:9000": running.url}
        run("sh", f"{export}\n{job}", tmp_path, changes)
        assert ["result" in row for row in read_rows(tmp_path / "shared.jsonl")] == [True, True]
        (task,) = examples("guides/batch.md", "python")
        assert run("python", task, tmp_path, changes).split("\n", 1)[1].strip()
        submit, fetch = routes.splitlines()
        changes["/ID"] = "/" + json.loads(run("sh", submit, tmp_path, changes))["id"]
        wait_for(lambda: json.loads(run("sh", fetch, tmp_path, changes))["status"] == "done")
