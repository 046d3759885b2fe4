import asyncio
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest

from tests.support.serving import UPWELL, free_ports, wait_for
from upwell_client import (
    AsyncClient,
    Client,
    Completion,
    DeadlineExceeded,
    InvalidArgument,
)
from upwell_client.grpc_transport import _Stub

PROMPT = 'A "cat", 猫\0\n🙂'
SEEDED = {"max_tokens": 24, "seed": 5, "ignore_eos": True}
# Work that takes far longer than a cancel does.
LONG = {"max_tokens": 2000, "n": 60, "ignore_eos": True}


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(f"{tiny_llama}/tokenizer.json")


@pytest.fixture
def wait_until_abandoned(tiny_server):
    """Waits until a request sent during the test has ended early, and the server is idle again."""

    def count(*outcomes):
        return sum(tiny_server.metric("llm_requests_total", outcome=outcome) for outcome in outcomes)

    def wait(*outcomes):
        wait_for(lambda: count(*outcomes) > sum(before[outcome] for outcome in outcomes))
        wait_for(lambda: tiny_server.metric("llm_active_requests") == 0)

    before = {outcome: count(outcome) for outcome in ("cancelled", "timeout")}
    return wait


def test_generate_stream_and_token_ids_agree(client, tokenizer):
    ids = tokenizer.encode(PROMPT).ids
    whole = client.generate(PROMPT, **SEEDED)
    assert (whole.num_input_tokens, whole.num_output_tokens, whole.finish_reason) == (len(ids), 24, "length")
    assert whole.text == tokenizer.decode(whole.token_ids)
    assert (whole.logprobs, whole.prompt_logprobs) == (None, None)

    chunks = list(client.stream(PROMPT, **SEEDED))
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert Completion.join(chunks) == whole
    assert client.generate(ids, **SEEDED) == whole
    assert client.generate(np.array(ids), **SEEDED | {"seed": np.int64(5)}) == whole


def test_choices_that_end_at_different_times_keep_their_own_tokens(client, tokenizer):
    sampling = {"n": 4, "seed": 1, "max_tokens": 60, "stop_token_ids": range(3, 30), "logprobs": 2}
    chunks = list(client.stream(PROMPT, **sampling))
    ends = [choice.index for chunk in chunks for choice in chunk.choices if choice.finish_reason]
    assert sorted(ends) == [0, 1, 2, 3]
    whole = client.generate(PROMPT, **sampling)
    assert [c.token_ids for c in Completion.join(chunks).choices] == [c.token_ids for c in whole.choices]
    assert len({len(choice.token_ids) for choice in whole.choices}) > 1
    for choice in whole.choices:
        chosen = [position[0] for position in choice.logprobs]
        assert [token.token_id for token in chosen] == choice.token_ids
        assert choice.cumulative_logprob == pytest.approx(sum(token.logprob for token in chosen), abs=1e-3)
        assert all({1, 2} <= {token.rank for token in position} for position in choice.logprobs)


def test_a_prompt_can_be_scored_without_generating(client):
    scored = client.generate("a猫", max_tokens=0, prompt_logprobs=0)
    assert (scored.text, scored.token_ids) == ("", [])
    first, *rest = scored.prompt_logprobs
    assert first is None
    assert b"".join(position[0].token_bytes for position in rest) == "猫".encode()
    assert all(-math.inf < position[0].logprob < 0 for position in rest)


def test_beams_come_best_first(client):
    beams = client.generate(PROMPT, num_beams=3, n=3, max_tokens=5, ignore_eos=True).choices
    assert len({tuple(beam.token_ids) for beam in beams}) == 3
    assert beams[0].beam_score > beams[1].beam_score > beams[2].beam_score


def test_bad_input_names_its_cause_and_leaves_the_client_usable(client):
    for prompt, sampling, cause in [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ("x" * 3000, {}, "2048"),
        ([10**6], {}, "1000000"),
        ([2**31], {}, "token ids must be"),
        ([1.5], {}, "token ids must be"),
        (["one", "two"], {}, "token ids must be"),
        (b"bytes", {}, "not bytes"),
        ("\ud800", {}, "not valid UTF-8"),
        ("x", {"temperature": -1}, "temperature"),
        ("x", {"temperature": math.nan}, "JSON"),
        ("x", {"temprature": 1}, "temprature"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            client.generate(prompt, **sampling)
    assert client.generate("x", **SEEDED).num_output_tokens == 24


def test_info_describes_the_engine(client):
    info = client.info()
    assert (info["max_model_len"], info["vocab_size"]) == (2048, 259)


def test_closing_a_stream_cancels_its_request(client, wait_until_abandoned):
    stream = client.stream(PROMPT, **LONG)
    next(stream)
    stream.close()
    wait_until_abandoned("cancelled")


@pytest.mark.parametrize("protocol", ["grpc"])
def test_a_stream_that_has_sent_its_last_response_is_not_cancelled(client, monkeypatch):
    calls, start = [], _Stub.start
    monkeypatch.setattr(_Stub, "start", lambda *given: calls.append(start(*given)) or calls[-1])
    for _ in range(10):
        with closing(client.stream(PROMPT, max_tokens=1)) as stream:
            assert next(stream).finish_reason
        with pytest.raises(InvalidArgument):
            client.generate("")
    assert [call.cancelled() for call in calls] == [False] * 20


def test_a_timeout_ends_the_request(client, wait_until_abandoned):
    # Connecting must not use up the timeout, or the server would never see the request.
    assert client.is_ready()
    with pytest.raises(DeadlineExceeded):
        client.generate(PROMPT, timeout=0.3, **LONG)
    wait_until_abandoned("cancelled", "timeout")
    assert client.generate("x", **SEEDED).num_output_tokens == 24


def test_cancelling_a_task_cancels_only_its_request(protocol, tiny_server, wait_until_abandoned):
    async def run():
        async with AsyncClient(getattr(tiny_server, f"{protocol}_url")) as client:
            doomed = asyncio.create_task(client.generate(PROMPT, **LONG))
            await asyncio.to_thread(wait_for, lambda: tiny_server.metric("llm_active_requests"))
            neighbour = asyncio.create_task(client.generate(PROMPT, **SEEDED))
            await asyncio.sleep(0)
            doomed.cancel()
            assert (await neighbour).num_output_tokens == 24
            with pytest.raises(asyncio.CancelledError):
                await doomed
            # Before the client closes, which would cancel everything.
            await asyncio.to_thread(wait_until_abandoned, "cancelled")

    asyncio.run(run())


def test_calls_reuse_one_connection(client, tiny_server):
    def connections():
        ports = (tiny_server.http_port, tiny_server.grpc_port)
        return {each.laddr for each in psutil.Process().net_connections() if each.raddr[1:] in zip(ports)}

    others = connections()
    client.generate("x", max_tokens=2)
    opened = connections() - others
    list(client.stream("x", max_tokens=2))
    client.models()
    assert len(opened) == 1
    assert connections() - others == opened


def test_threads_share_a_client(protocol, tiny_server):
    with Client(getattr(tiny_server, f"{protocol}_url")) as client, ThreadPoolExecutor(8) as pool:
        answers = pool.map(
            lambda size: client.generate("x" * size, max_tokens=size, ignore_eos=True), range(1, 17)
        )
        assert [(a.num_input_tokens, a.num_output_tokens) for a in answers] == [(n, n) for n in range(1, 17)]


def generate_command(*arguments, **options):
    return subprocess.run([*UPWELL, "generate", *arguments], capture_output=True, timeout=120, **options)


def test_the_command_prints_the_completion(tiny_server):
    with Client(tiny_server.http_url) as client:
        expected = client.generate("猫 and", top_k=20, temperature=0.8, **SEEDED).text
    flags = ["--max-tokens=24", "--seed=5", "--ignore-eos", "--top-k=20", "--temperature=0.8"]
    done = generate_command("-", "--url", tiny_server.grpc_url, *flags, input="猫 and".encode("utf-8-sig"))
    assert (done.returncode, done.stdout.decode(), done.stderr) == (0, expected + "\n", b"")


def test_the_command_fails_in_one_line(tiny_server):
    for arguments, cause in [
        (["--url", tiny_server.http_url, "--top-p=2"], "top_p"),
        (["--url", f"grpc://127.0.0.1:{free_ports(1)[0]}"], "upwell serve"),
    ]:
        done = generate_command("Hello", *arguments, text=True)
        (line,) = done.stderr.splitlines()
        assert (done.returncode, done.stdout) == (1, "")
        assert cause in line
