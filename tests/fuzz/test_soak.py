"""The soak passes on a sound server, and each of its rules can fail."""

import contextlib
import itertools
import socket

import pytest

from benchmarks import soak, soak_traffic
from benchmarks.soak_verdict import ALLOWED_GROWTH, MEMORY, Report, Sample
from upwell_client import Client

pytestmark = pytest.mark.slow


@pytest.fixture
def run(server, monkeypatch, capsys):
    monkeypatch.setattr(soak, "start_server", lambda folder: contextlib.nullcontext(server))
    monkeypatch.setattr(soak, "METRICS_LAG_SECONDS", 0.4)
    # The engine drafts only when its timings say that it pays, which a few seconds may never show.
    monkeypatch.delitem(soak.MUST_HAPPEN, "drafts accepted, tokens")
    return lambda *arguments: (soak.main([*arguments, "--memory-growth=64"]), capsys.readouterr().out)


def test_a_short_soak_passes(run):
    status, printed = run("3", "--rate=60")
    assert status == 0 and printed.endswith("Passed.\n"), printed


def test_changing_answers_and_connections_left_open_fail_it(run, server, monkeypatch):
    answers = itertools.count()
    with contextlib.ExitStack() as connections:

        async def faulty(link, ask):
            connections.enter_context(socket.create_connection(("127.0.0.1", server.http_port)))
            return next(answers)

        monkeypatch.setattr(soak_traffic, "ROUTES", {"faulty": faulty})
        monkeypatch.setattr(soak, "MIX", {"probes": 1})
        status, printed = run("0.6", "--rate=150")
    assert status == 1
    for failure in (
        "probes by faulty: wrong answer",
        "file descriptors grew",
        "the mix brought no preemptions",
    ):
        assert failure in printed, printed


def test_blocks_that_are_held_are_seen(server):
    with Client(server.grpc_url) as client:
        stream = client.stream("a", n=128, max_tokens=None, ignore_eos=True)
        next(stream)
        assert soak.wait_until_quiet(server, seconds=0)["llm_kv_blocks_used"] > 0
        stream.close()
    assert soak.wait_until_quiet(server) == {}


@pytest.mark.parametrize("name", ALLOWED_GROWTH)
def test_warming_up_and_one_spike_pass_but_steady_growth_fails(name):
    def failures(series):
        flat = dict.fromkeys(ALLOWED_GROWTH, 0)
        samples = [Sample(flat | {name: each * ALLOWED_GROWTH[name]}, {}, 0) for each in series]
        return Report(samples=samples).failures(ALLOWED_GROWTH)

    assert failures([0, 5, 9, 10, 10, 10, 10, 10, 30]) == []
    (failure,) = failures([step / 2 for step in range(9)])
    assert failure.startswith(f"{name} grew")


def test_one_process_that_grows_is_not_hidden_by_one_that_shrinks():
    flat = dict.fromkeys(ALLOWED_GROWTH, 0)
    samples = [Sample(flat, {"a": flat | {MEMORY: 5 * n}, "b": flat | {MEMORY: -5 * n}}, 0) for n in range(9)]
    (failure,) = Report(samples=samples).failures(ALLOWED_GROWTH)
    assert "grew by 20.0 in a" in failure
