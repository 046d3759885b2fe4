"""Ranks joined by gloo on the CPU, in process and through the real server."""

import ipaddress
import random
import sys

import psutil
import pytest
import torch

from tests.support.checkpoints import load_reference, write_tiny_checkpoint
from tests.support.engines import Driver, random_request, run_in_a_crowd
from tests.support.models import loaded
from tests.support.serving import serve, wait_for
from upwell_client import Client, UpwellError
from upwell_engine import EngineError, SamplingParams
from upwell_engine.errors import LoadError
from upwell_engine.loading import Source, load_engine
from upwell_engine.request import Request
from upwell_engine.settings import EngineSettings

GREEDY = {"temperature": 0, "ignore_eos": True}


def followers(processes):
    def is_follower(process):
        try:
            return "upwell_engine.runtime.worker" in process.cmdline()
        except psutil.Error:
            return False

    return [process for process in processes if is_follower(process)]


@pytest.mark.slow
def test_two_ranks_serve_the_reference_tokens_and_recover_from_a_death(tiny_llama, reference):
    prompt = "Two ranks, one answer."
    expected = reference.generate(prompt, 24, eos_token_id=None)[0, -24:].tolist()
    flags = ["--device=cpu", "--tensor-parallel-size=2", "--kv-cache-dtype=float32"]
    with serve(tiny_llama, *flags, models=["llm"]) as server, Client(server.grpc_url) as client:
        assert client.generate(prompt, max_tokens=24, **GREEDY).token_ids == expected

        (follower,) = followers(server.processes())
        sockets = [each for rank in (follower, follower.parent()) for each in rank.net_connections("tcp")]
        addresses = {each.laddr.ip.removeprefix("::ffff:") for each in sockets}
        assert {ipaddress.ip_address(address).is_loopback for address in addresses} == {True}

        stream = client.stream(prompt, max_tokens=2000, timeout=60, **GREEDY)
        next(stream)
        follower.kill()
        with pytest.raises(UpwellError) as failure:
            list(stream)
        assert failure.value.code == "UNAVAILABLE"
        wait_for(lambda: "rank 1 was killed by signal 9" in server.log)
        assert client.generate(prompt, max_tokens=24, timeout=120, **GREEDY).token_ids == expected
        (follower,) = followers(server.processes())
    wait_for(lambda: not followers([follower]))


def test_three_ranks_share_a_kv_head_and_keep_tokens_the_same_in_any_batch(tmp_path):
    shape = {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 1}
    folder = write_tiny_checkpoint(
        tmp_path, attention_bias=True, mlp_bias=True, tie_word_embeddings=True, **shape
    )
    settings = {"device": "cpu", "kv_cache_dtype": "float32", "max_num_batched_tokens": 16}
    engine = load_engine(EngineSettings(model=folder, tensor_parallel_size=3, **settings))
    try:
        # As on a GPU, where the other ranks must be told tokens that are still being sampled.
        engine._plan_ahead = True
        prompt = list(range(3, 259, 9))
        ids = torch.tensor([prompt])
        expected = load_reference(folder)[0].generate(
            ids, max_new_tokens=8, do_sample=False, eos_token_id=None
        )
        assert (
            Driver(engine).run(prompt, max_tokens=8, **GREEDY).tokens[0]
            == expected[0, len(prompt) :].tolist()
        )

        rng = random.Random(0)
        requests = [random_request(rng, 259, [prompt]) for _ in range(4)]
        requests.append((prompt, {"n": 2, "seed": 1, "max_tokens": 3, "logprobs": 1}))
        for index, answer in run_in_a_crowd(engine, requests, rng).items():
            assert Driver(engine).run(requests[index][0], **requests[index][1]) == answer

        ranks = followers(psutil.Process().children())
        ranks[-1].kill()
        with pytest.raises(EngineError, match=r"rank \d was killed"):
            wait_for(lambda: engine.wait(0) and False)
        engine.submit(Request("late", prompt, SamplingParams()))
        with pytest.raises(EngineError, match=r"rank \d was killed"):
            engine.step()
    finally:
        engine.close()
    assert not followers(ranks)


def test_a_rank_holds_only_its_part_of_projections_that_are_stored_joined(tmp_path):
    source = Source.open(write_tiny_checkpoint(tmp_path, "gpt2"))
    whole, first, second = loaded(source), loaded(source, 0, 2), loaded(source, 1, 2)
    qkv = [part.layers[0].attention.qkv.packed.weight.view(3, 32, 64) for part in (first, second)]
    assert torch.equal(torch.cat(qkv, dim=1).flatten(0, 1), whole.layers[0].attention.qkv.packed.weight)
    assert torch.equal(
        second.layers[1].mlp.down.packed.weight, whole.layers[1].mlp.down.packed.weight[:, 128:]
    )
    assert second.layers[1].mlp.down.packed.bias is None
    assert torch.equal(
        torch.cat([first.embeddings.head.weight, second.embeddings.head.weight])[:259],
        whole.embeddings.head.weight,
    )


def test_what_cannot_be_split_is_refused(tiny_llama):
    with pytest.raises(LoadError, match=r"cannot split 4 heads.*valid sizes are 1, 2, 4$"):
        load_engine(EngineSettings(model=tiny_llama, device="cpu", tensor_parallel_size=3))
    with pytest.raises(LoadError, match="a draft model cannot go with tensor_parallel_size"):
        load_engine(
            EngineSettings(model=tiny_llama, device="cpu", tensor_parallel_size=2, speculative=tiny_llama)
        )


def test_a_rank_that_dies_while_starting_fails_the_load(tiny_llama, monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    with pytest.raises(LoadError, match="rank 1 exited with status 1"):
        load_engine(EngineSettings(model=tiny_llama, device="cpu", tensor_parallel_size=2))


@pytest.mark.slow
def test_a_rank_that_fails_during_warm_up_fails_the_load(tiny_llama, monkeypatch, tmp_path):
    """Rank 0 is in the first step's collective by then."""
    faulty = tmp_path / "python"
    faulty.write_text(
        f"#!{sys.executable}\nimport runpy, sys\nfrom upwell_engine.runtime.runner import Runner\n"
        "Runner.forward = lambda *_: 1 / 0\nsys.argv = sys.argv[3:]\n"
        "runpy.run_module(sys.argv[0], run_name='__main__')\n"
    )
    faulty.chmod(0o700)
    monkeypatch.setattr("sys.executable", str(faulty))
    with pytest.raises(LoadError, match="rank 1 failed: ZeroDivisionError"):
        load_engine(EngineSettings(model=tiny_llama, device="cpu", tensor_parallel_size=2))
