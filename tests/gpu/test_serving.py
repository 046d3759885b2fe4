"""Serves from a real GPU through Triton, where the full install is present."""

import importlib.util

import pytest
import torch


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.skipif(not importlib.util.find_spec("pytriton"), reason="needs upwell[server]")
def test_triton_serves_from_the_gpu(tiny_llama):
    from tests.support.serving import serve
    from upwell_client import Client
    from upwell_engine import LLM, SamplingParams

    options = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}
    offline = LLM(tiny_llama, deterministic=True, num_kv_blocks=64, max_model_len=256)
    expected = offline.generate("Hello", SamplingParams(**options))[0].text
    with serve(tiny_llama, "--deterministic", "--max-model-len", 256) as server:
        assert Client(server.grpc_url).generate("Hello", **options).text == expected
        assert "on cuda:0, triton kernels" in server.log
        assert "self-check" not in server.log
