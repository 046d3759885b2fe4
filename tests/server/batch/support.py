import asyncio
import contextlib
import csv
import json
import os
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest

from tests.support.serving import UPWELL, ended_if_we_die
from upwell_server.batch.job import Job
from upwell_server.batch.recipe import Recipe
from upwell_server.batch.served import Served

SHORT = {"max_tokens": 4, "ignore_eos": True}


def write_rows(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def numbered(path, count, **more):
    return write_rows(path, [{"id": number, "prompt": f"row {number}"} | more for number in range(count)])


def read_rows(path):
    if path.suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file, strict=True))
    return [json.loads(line) for line in path.read_text().splitlines()]


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def assert_all_answered(path, count):
    rows = read_rows(path)
    assert [row["id"] for row in rows] == list(range(count))
    assert [row["error"] for row in rows if "result" not in row] == []
    # The tokenizer has a token for each byte, so this ties each result to a prompt of its length.
    assert all(row["result"]["prompt_tokens"] == len(row["prompt"]) for row in rows)


def run_job(source, answerer, output=None, **recipe):
    """`answerer` may be a server's URL. Returns the rows of the output."""
    output = output or source.with_name("out.jsonl")
    job = Job(source, output, Recipe(**{"sampling": SHORT} | recipe))
    asyncio.run(job.run(Served(answerer, 120) if isinstance(answerer, str) else answerer))
    return read_rows(output)


def openai_row(url, **body):
    return {"custom_id": url, "method": "POST", "url": url, "body": body}


def assert_rows_equal_routes(server, folder, answerer):
    def leaves(value):
        """But for those that differ each time."""
        if isinstance(value, dict):
            value = [item for item in value.items() if item[0] not in ("id", "created", "cached_tokens")]
        return (
            [leaf for each in value for leaf in leaves(each)] if isinstance(value, list | tuple) else [value]
        )

    said = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    parameters = {"properties": {"ok": {"const": 1}}, "required": ["ok"], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    given = [
        openai_row(
            "/v1/chat/completions", tools=[tool], tool_choice="required", parallel_tool_calls=False, **said
        ),
        openai_row("/v1/chat/completions", logprobs=True, top_logprobs=2, **said | SHORT),
        openai_row("/v1/completions", prompt=["ab", "cd"], echo=True, logprobs=1, temperature=0, **SHORT),
    ]
    rows = run_job(write_rows(folder / "openai.jsonl", given), answerer, folder / "openai.out", sampling={})
    assert rows[0]["response"]["body"]["choices"][0]["finish_reason"] == "tool_calls"
    with httpx.Client(base_url=server.gateway_url, timeout=120, trust_env=False) as http:
        for asked, row in zip(given, rows, strict=True):
            expected = http.post(asked["url"], json=asked["body"]).json()
            assert leaves(row["response"]["body"]) == pytest.approx(leaves(expected), abs=1e-3)


@contextlib.contextmanager
def upwell(*arguments, env=None):
    """Yields the process, with `log()` for what it has printed."""
    with tempfile.NamedTemporaryFile() as file:
        command = [*UPWELL, *map(str, arguments)]
        process = subprocess.Popen(command, env=os.environ | (env or {}), stdout=file, stderr=file)
        process.log = Path(file.name).read_text
        try:
            with ended_if_we_die(process):
                yield process
        finally:
            process.kill()
            process.wait()
            print(process.log())
