"""LoRA on the GPU's kernels: against the plain product, and through the engine's graphs against PEFT."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.test_engine import GREEDY, SMALL
from tests.support.adapters import check_adapted_linear, peft_model, write_adapter
from tests.support.checkpoints import load_reference, write_tiny_checkpoint
from tests.support.engines import Driver
from upwell_engine.errors import LoadError
from upwell_engine.kernels.gpu import adapters, graphs, self_check
from upwell_engine.kernels.gpu.kernels import GpuKernels
from upwell_engine.loading import load_engine
from upwell_engine.settings import EngineSettings

PROMPT = [9, 8, 7]


@pytest.mark.parametrize(("sizes", "gated"), [([70, 20, 20], False), ([72, 72], True)])
def test_each_row_gets_its_adapter_and_the_same_bits_in_any_batch(gpu, dtype, sizes, gated):
    kernels = GpuKernels(gpu, dtype, deterministic=True, max_lora_rank=19)
    check_adapted_linear(kernels, sizes, gated, dtype=dtype, tolerance=self_check.TOLERANCE, alone=[0, 18])


@pytest.fixture
def settings(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(self_check, "CASES", {})
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    base = write_tiny_checkpoint(tmp_path / "base", **shape)
    return EngineSettings(model=base, **SMALL | {"max_num_batched_tokens": 4, "lora_memory_gb": 0.01})


def assert_close_to(network, answer):
    with torch.no_grad():
        logits = network(torch.tensor([PROMPT + answer.tokens[0]])).logits[0, len(PROMPT) - 1 : -1]
    expected = logits.log_softmax(1)[range(len(logits)), answer.tokens[0]]
    assert [each[0].logprob for each in answer.logprobs[0]] == pytest.approx(expected.tolist(), abs=0.03)


def test_graphs_run_adapters_that_were_loaded_after_them(settings, tmp_path, monkeypatch):
    engine = load_engine(replace(settings, enable_lora=True))
    folders = {name: write_adapter(settings.model, tmp_path / name, r) for r, name in enumerate("ab")}
    for name, folder in folders.items():
        engine.load_adapter(name, folder)
    filled, fill = [], graphs.StaticBatch.fill
    monkeypatch.setattr(graphs.StaticBatch, "fill", lambda *given: filled.append(given[1]) or fill(*given))
    driver, params = Driver(engine), GREEDY.to_dict() | {"logprobs": 0, "max_tokens": 2}
    names = {driver.submit(PROMPT, **params, lora_name=name): name for name in ("a", None, "b")}
    driver.finish()
    for request, name in names.items():
        network = peft_model(settings.model, folders[name]) if name else load_reference(settings.model)[0]
        assert_close_to(network, driver.answers[request])
    assert any(batch.adapters is not None and len(set(batch.adapters.tolist())) > 1 for batch in filled)
    monkeypatch.setattr(adapters, "add_adapters", None)
    assert_close_to(load_reference(settings.model)[0], driver.run(PROMPT, **params))


def test_adapters_need_room_that_the_pool_leaves_at_start(settings, tmp_path):
    settings = replace(settings, enforce_eager=True, gpu_memory_utilization=0.05, lora_memory_gb=4096)
    with pytest.raises(LoadError, match="must start with enable_lora"):
        load_engine(settings).load_adapter("a", str(tmp_path))
    with pytest.raises(LoadError, match="lora_memory_gb"):
        load_engine(replace(settings, enable_lora=True))


def test_a_wrong_kernel_fails_the_self_check(settings, monkeypatch):
    monkeypatch.setattr(adapters, "add_adapters", lambda *_: None)
    with pytest.raises(LoadError, match="the GPU's adapters failed the self-check"):
        load_engine(replace(settings, enable_lora=True))
