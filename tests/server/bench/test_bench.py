import asyncio
import json

import pytest

from tests.support.serving import free_ports
from upwell_server.bench.measurement import Timing, measure, summarize
from upwell_server.bench.workloads import WORKLOADS, Ask, BenchError, Job


@pytest.mark.parametrize(
    ("name", "clients", "requests", "prompt_tokens", "new_tokens", "shared"),
    [
        ("single", 1, 4, 128, 64, 0),
        ("eight", 8, 16, 128, 64, 0),
        ("busy", 32, 32, 128, 64, 0),
        ("long", 4, 4, 1024, 128, 0),
        ("shared", 16, 16, 1056, 64, 1024),
    ],
)
def test_a_workload_is_what_the_manual_says(name, clients, requests, prompt_tokens, new_tokens, shared):
    job = WORKLOADS[name].job(seed=1, shared_first=True)
    assert job.clients == clients
    assert [(len(ask.prompt), ask.new_tokens) for ask in job.asks] == [(prompt_tokens, new_tokens)] * requests
    assert len({tuple(ask.prompt[:shared]) for ask in job.asks}) == 1
    assert len({tuple(ask.prompt[shared : shared + 2]) for ask in job.asks}) == requests
    assert job.primer == (Ask(job.asks[0].prompt[:shared], 1) if shared else None)
    assert WORKLOADS[name].job(seed=1) == job._replace(primer=None)


def test_no_run_warms_the_cache_for_another():
    starts = [tuple(each.job(seed).asks[0].prompt[:2]) for each in WORKLOADS.values() for seed in (1, 2)]
    assert len(set(starts)) == len(starts)


def test_the_loop_is_closed_and_the_primer_goes_alone_and_counts_only_as_time():
    in_flight, seen = [], []

    async def send(ask):
        in_flight.append(ask)
        seen.append(len(in_flight))
        await asyncio.sleep(0.05 if ask.new_tokens == 1 else 0)
        in_flight.pop()
        return Timing(0.1, 0.2, len(ask.prompt), ask.new_tokens)

    result = asyncio.run(measure(Job(3, [Ask([7], 5)] * 7, primer=Ask([7], 1)), send))
    assert seen == [1, 1, 2, 3, 3, 3, 3, 3]
    assert result.output_tokens == 35
    assert result.seconds > 0.045


def test_the_figures():
    timings = [Timing(first, first + 10 * step, 1, 11) for first, step in [(1, 0.03), (3, 0.01), (2, 0.02)]]
    result = summarize(Job(3, [Ask([7], 11)] * 3, None), timings, seconds=4)
    assert result.tokens_per_second == 33 / 4
    assert result.first_token_ms == pytest.approx({"p50": 2000, "p95": 2900, "p99": 2980})
    assert result.per_token_ms == pytest.approx({"p50": 20, "p95": 29, "p99": 29.8})


@pytest.mark.parametrize("counts", [(3, 4), (2, 5)])
def test_a_run_with_other_token_counts_is_refused(counts):
    with pytest.raises(BenchError, match=f"read {counts[0]} and made {counts[1]}"):
        summarize(Job(1, [Ask([7, 8, 9], 5)], None), [Timing(1, 2, *counts)], seconds=2)


def test_json_over_grpc(upwell_here, tiny_server):
    done = upwell_here(
        "bench", "--url", tiny_server.grpc_url, "--workload=eight,shared", "--shared-first", "--json"
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["workloads"]
    assert {name: result["output_tokens"] for name, result in results.items()} == {
        "eight": 1024,
        "shared": 1024,
    }
    for result in results.values():
        assert 0 < result["first_token_ms"]["p99"] <= result["request_ms"]["p99"] < result["seconds"] * 1000


def test_table_over_http(upwell_here, tiny_server):
    done = upwell_here("bench", "--url", tiny_server.http_url, "--workload=single")
    assert done.returncode == 0, done.stderr
    name, *figures = done.stdout.splitlines()[-1].replace("/", " ").split()
    assert (name, len(figures)) == ("single", 7)
    assert float(figures[0]) > 0


def test_a_failure_is_one_line(upwell_here):
    nowhere = f"http://127.0.0.1:{free_ports(1)[0]}"
    for arguments, cause in [
        (["--url", nowhere], "must end in /v1"),
        (["--url", f"{nowhere}/v1/completions"], f"no answer from {nowhere}/v1"),
        (["--url", nowhere, "--workload=huge"], "choose from single"),
    ]:
        done = upwell_here("bench", *arguments)
        (line,) = done.stderr.splitlines()
        assert done.returncode == 1
        assert cause in line
