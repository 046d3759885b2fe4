"""Jobs against a real server, and against an engine in this process."""

import asyncio
import json
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.client.cable import cable_to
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
from tests.support.serving import serve, wait_for
from upwell_client import Client, InternalError
from upwell_engine.engine import Engine
from upwell_engine.settings import EngineSettings
from upwell_server.batch import job, served
from upwell_server.batch.errors import BatchError
from upwell_server.batch.local import Local
from upwell_server.batch.rows import Row
from upwell_server.batch.served import Served

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(params=["http", "grpc", "local"])
def answerer(request, tiny_server, tiny_llama):
    if request.param == "local":
        return Local(EngineSettings(model=tiny_llama))
    return getattr(tiny_server, f"{request.param}_url")


def test_each_row_gets_what_it_would_alone_or_its_own_error(answerer, tiny_server, tmp_path):
    given = [
        {"prompt": "slow", "max_tokens": 60},
        {"messages": HELLO, "note": "é"},
        {"prompt": "x" * 3000},
        {"messages": [{"role": 7, "content": "?"}]},
        {"prompt": "a", "sampling_parameters": {"model": "chat"}},
        {"prompt": "\ud800"},
        {"prompt": [5, 6, 7], "sampling_parameters": {"n": 2}},
    ]
    rows = run_job(write_rows(tmp_path / "in.jsonl", given), answerer)
    assert [{name: row[name] for name in each} for row, each in zip(rows, given, strict=True)] == given
    with Client(tiny_server.grpc_url) as client:
        slow = client.generate("slow", temperature=0, **SHORT | {"max_tokens": 60})
        assert rows[0]["result"]["text"] == slow.text
        assert rows[1]["result"]["text"] == client.chat(HELLO, temperature=0, **SHORT).text
    for line, cause in enumerate(["2048", "role", "unknown parameter", "UTF-8"], 3):
        error = rows[line - 1]["error"]
        assert (error["line"], error["code"]) == (line, "INVALID_ARG") and cause in error["message"]
    assert len(rows[6]["result"]["choices"]) == 2 and rows[6]["result"]["completion_tokens"] == 8


def test_openai_rows_get_openai_results(tiny_server, tmp_path):
    def row(id, url="/v1/chat/completions", **body):
        return {"custom_id": id, "method": "POST", "url": url, "body": {"model": "any"} | body}

    yes = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": "yes"}}}
    given = [
        row("a", messages=HELLO, max_completion_tokens=3, n=2, ignore_eos=True, stream=False),
        row("url", "/v1/images", messages=HELLO),
        row("stream", messages=HELLO, stream=True),
        '{"custom_id": "broken", ',
        "",
        row("long", messages=[{"role": "user", "content": "x" * 3000}]),
        row("b", "/v1/completions", prompt="Hi", ignore_eos=True),
        row("c", messages=HELLO, response_format=yes),
    ]
    rows = run_job(write_rows(tmp_path / "in.jsonl", given), tiny_server.grpc_url, sampling={})
    assert [row["custom_id"] for row in rows] == ["a", "url", "stream", None, "long", "b", "c"]
    assert [row["error"] and row["error"]["line"] for row in rows] == [None, 2, 3, 4, 6, None, None]
    first, second, third = (row["response"]["body"] for row in rows if row["response"])
    assert ChatCompletion.model_validate(first).usage.completion_tokens == 6
    assert Completion.model_validate(second).usage.total_tokens == 2 + 16
    assert ChatCompletion.model_validate(third).choices[0].message.content == '"yes"'
    assert run_job(tmp_path / "in.jsonl", tiny_server.grpc_url, sampling={}) == rows


def test_an_openai_row_gets_what_its_route_gives(answerer, tiny_server, tmp_path):
    assert_rows_equal_routes(tiny_server, tmp_path, answerer)


def test_flags_lie_between_openais_defaults_and_a_rows_body(tiny_server, tmp_path):
    given = [
        openai_row("/v1/completions", prompt="Hello"),
        openai_row("/v1/chat/completions", messages=HELLO, n=1, max_tokens=1, tenant="me"),
        openai_row("/v1/chat/completions", messages=HELLO, temperature=float("nan")),
        openai_row("/v1/embeddings", input="a"),
    ]
    source, output = write_rows(tmp_path / "in.jsonl", given), tmp_path / "out.csv"
    rows = run_job(source, tiny_server.grpc_url, output, sampling=SHORT | {"n": 2}, system="Be brief.")
    with Client(tiny_server.grpc_url) as client:
        prompt = client.chat([{"role": "system", "content": "Be brief."}, *HELLO], max_tokens=1)
    assert [row["result.prompt_tokens"] for row in rows[:2]] == [str(prompt.num_input_tokens)] * 2
    assert [row["result.completion_tokens"] for row in rows] == ["8", "1", "", ""]
    assert len(json.loads(rows[0]["result.choices"])) == 2 and rows[1]["result.choices"] == ""
    assert "JSON" in rows[2]["error.message"] and "it has none" in rows[3]["error.message"]


def test_a_row_may_have_nulls_and_the_engines_older_names_for_beams(tiny_server, tmp_path):
    bodies = [{"num_beams": 3}, {"use_beam_search": True, "best_of": 3, "unknown": None}]
    given = [openai_row("/v1/chat/completions", messages=HELLO, **SHORT, **body) for body in bodies]
    first, second = run_job(write_rows(tmp_path / "in.jsonl", given), tiny_server.grpc_url)
    assert second["response"]["body"]["choices"] == first["response"]["body"]["choices"]


def test_a_job_in_which_every_row_failed_has_failed(tiny_server, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "x" * 3000}] * 2)
    for _ in range(2):
        with pytest.raises(BatchError, match=r"every row failed.*0 answered, 2 failed"):
            run_job(source, tiny_server.grpc_url)


def test_the_command_applies_a_template_a_system_message_and_a_schema(tiny_server, tmp_path):
    source, schema, output = tmp_path / "in.csv", tmp_path / "schema.json", tmp_path / "out.jsonl"
    source.write_text("Id;Review;Temperature;N\n007;fine;31;2\n")
    schema.write_text('{"enum": ["good", "bad"]}')
    flags = ["--template", "Rate: {review}, {temperature}", "--system", "Be brief.", "--json-schema", schema]
    with upwell("batch", source, "-o", output, "--url", tiny_server.http_url, *flags) as process:
        assert process.wait(120) == 0
        assert "1 answered, 0 failed" in process.log()
        assert "own settings: N." in process.log() and "stay data in this job: Temperature." in process.log()
    (row,) = read_rows(output)
    assert len(row["result"]["choices"]) == 2
    assert row["Id"] == "007" and json.loads(row["result"]["text"]) in ("good", "bad")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rate: fine, 31"}]
    with Client(tiny_server.http_url) as client:
        assert row["result"]["prompt_tokens"] == client.chat(messages, max_tokens=1).num_input_tokens


def test_a_rows_own_temperature_and_n_are_applied(tiny_server, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", [{"prompt": "Hi", "temperature": 1, "n": 2, "seed": 3}])
    (row,) = run_job(source, tiny_server.grpc_url)
    with Client(tiny_server.grpc_url) as client:
        expected = [each.text for each in client.generate("Hi", temperature=1, n=2, seed=3, **SHORT).choices]
    assert [each["text"] for each in row["result"]["choices"]] == expected and len(set(expected)) == 2


def test_a_csv_output_is_a_table_whose_cells_stay_text(tiny_server, tmp_path):
    formula = {"structured_outputs": {"choice": ["=1+1"]}, "max_tokens": 9, "ignore_eos": False}
    given = [
        {"prompt": 'é, "b"\nc', "=x": "@SUM(A1)", "result.text": "mine", "list": [1], "cost": "-5"},
        {"prompt": "", "=x": " -2+3", "cost": 1.5},
    ]
    source, output = tmp_path / "in.json", tmp_path / "out.csv"
    source.write_text(json.dumps(given))
    good, bad = run_job(source, tiny_server.grpc_url, output, sampling=formula)
    kept = {"prompt": 'é, "b"\nc', "'=x": "'@SUM(A1)", "result.text": "mine", "list": "[1]", "cost": "-5"}
    assert list(good.items())[:6] == [*kept.items(), ("upwell_result.text", "'=1+1")]
    assert (good["upwell_result.finish_reason"], good["upwell_error.code"]) == ("stop", "")
    assert (bad["'=x"], bad["cost"], bad["upwell_error.message"]) == ("' -2+3", "1.5", "the prompt is empty")
    with pytest.raises(BatchError, match=r"cannot write \.xlsx"):
        run_job(source, tiny_server.grpc_url, tmp_path / "out.xlsx")


def test_a_server_that_comes_back_with_other_weights_gets_no_request(tiny_server, monkeypatch):
    async def run():
        async with aclosing(Served(tiny_server.grpc_url, 120)) as backend:
            backend.model = (await backend.start())._replace(revision="earlier")
            await backend.answer({"prompt": "Hi", "sampling": SHORT})

    monkeypatch.setattr(served, "FRESH_SECONDS", 0)
    with pytest.raises(BatchError, match=r"server has changed.*revision earlier"):
        asyncio.run(run())


def test_the_commands_import_nothing_that_a_bare_install_lacks():
    extras = {"torch", "transformers", "redis", "fastapi", "starlette", "psutil", "tqdm", "regex"}
    code = "import sys, upwell_server.cli.batch, upwell_server.cli.worker; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert extras.isdisjoint(loaded.stdout.split())


def test_options_that_would_fail_every_row_stop_the_job_first(tiny_server, tmp_path):
    source = numbered(tmp_path / "in.jsonl", 2)
    with pytest.raises(BatchError, match="cannot answer with these options"):
        run_job(source, tiny_server.grpc_url, sampling={"structured_outputs": {"json": {"type": "nothing"}}})
    assert len(run_job(source, tiny_server.grpc_url)) == 2


def test_a_local_engine_is_refilled_while_a_slow_row_runs(tiny_llama, tmp_path, monkeypatch):
    ended, tokens, step = [], Counter(), Engine.step

    def recorded(engine):
        outputs = step(engine)
        ended.extend(each.request_id for each in outputs if each.last)
        tokens.update(each.request_id for each in outputs)
        return outputs

    monkeypatch.setattr(Engine, "step", recorded)
    given = [{"prompt": "slow", "max_tokens": 600}] + [{"prompt": "quick", "max_tokens": 1}] * 12
    run_job(write_rows(tmp_path / "in.jsonl", given), Local(EngineSettings(model=tiny_llama, max_num_seqs=2)))
    # In waves, the slow row would end among the first four.
    assert ended.index(max(tokens, key=tokens.get)) > 8
    assert "engine" not in [thread.name for thread in threading.enumerate()]


def test_a_row_that_always_breaks_the_server_is_the_only_one_blamed(tiny_server, tmp_path):
    class Brittle(Served):
        async def _send(self, request):
            if request.prompt == "row 3":
                raise InternalError("it broke")
            return await super()._send(request)

    rows = run_job(numbered(tmp_path / "in.jsonl", 8), Brittle(tiny_server.grpc_url, 120))
    assert [row["id"] for row in rows if "error" in row] == [3]
    assert rows[3]["error"]["message"] == "the request failed 4 times: it broke"


@pytest.mark.slow
def test_a_small_queue_and_a_restart_fail_no_row_and_a_dead_server_stops_the_job(tiny_llama, tmp_path):
    source, output = numbered(tmp_path / "in.jsonl", 150, max_tokens=20), tmp_path / "out.jsonl"
    flags = ["--max-num-seqs", 4, "--max-queue-size", 1]
    with serve(tiny_llama, *flags, models=["llm", "llm_info"]) as server, ThreadPoolExecutor() as pool:
        (engine,) = (each for each in server.processes() if "upwell_server.engine_process" in each.cmdline())
        running = pool.submit(run_job, source, server.grpc_url)
        wait_for(lambda: count_lines(output) >= 30 or running.done())
        engine.kill()
        assert not running.done()
        running.result(240)
        assert_all_answered(output, 150)
        wait_for(lambda: server.metric("llm_requests_total", outcome="success"))
        assert server.metric("llm_requests_total", outcome="unavailable") < 40

        source, output = numbered(tmp_path / "long.jsonl", 5000), tmp_path / "long.out"
        running = pool.submit(run_job, source, Served(server.http_url, 0.5), output)
        wait_for(lambda: count_lines(output) or running.done())
        for process in server.processes():
            if "tritonserver" in process.name():
                process.kill()
        with pytest.raises(BatchError, match=r"gave up on the server(.|\n)*same command resumes"):
            running.result(120)
    assert_all_answered(output, count_lines(output))


@pytest.mark.parametrize("url", ["grpc_url", "http_url"])
def test_rows_that_a_server_fell_silent_on_are_sent_again(url, tiny_server, tmp_path, monkeypatch, caplog):
    class Unlucky(Served):
        async def _send(self, request):
            if request.prompt == "row 5" and not caplog.text:
                cable.cut()
            return await super()._send(request)

    source = numbered(tmp_path / "in.jsonl", 12)
    with ThreadPoolExecutor() as pool, cable_to(getattr(tiny_server, url), monkeypatch) as cable:
        running = pool.submit(run_job, source, Unlucky(cable.url, 120))
        wait_for(lambda: "silent for 30 s" in caplog.text)
        cable.mend()
        running.result(120)
    assert_all_answered(tmp_path / "out.jsonl", 12)


@pytest.mark.parametrize(("size", "most"), [(1, 100), (job.WINDOW_CHARACTERS // 10, 11)])
def test_a_slow_row_holds_back_only_a_bounded_window(monkeypatch, size, most):
    monkeypatch.setattr(job, "WINDOW_ROWS", 100)
    asked, written, ahead = [], [], []

    async def answer(line, request):
        asked.append(line)
        ahead.append(len(asked) - len(written))
        for _ in range(0 if line else 1000):
            await asyncio.sleep(0)
        return line

    rows = (Row(None, line, size, {}, False) for line in range(1000))
    asyncio.run(job.answer_in_order(rows, answer, lambda row, outcome: written.append(outcome)))
    assert written == list(range(1000)) and max(ahead) == most
