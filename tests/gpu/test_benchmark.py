from benchmarks.gpu import LLAMA_8B, Sizes, measure
from upwell_engine.kernels.gpu import self_check
from upwell_engine.settings import EngineSettings


def test_the_gpu_benchmark_runs_in_a_tiny_shape(gpu, monkeypatch):
    monkeypatch.setattr(self_check, "CASES", {})
    shape = dict(zip(LLAMA_8B, [32, 64, 1, 1, 1, 272, 16], strict=True))
    settings = EngineSettings(dtype="float16", max_num_batched_tokens=2)
    figures = measure(gpu, settings, shape, Sizes(prompt=1, reply=2, batch=2, matrix=16))
    assert figures["batched: requests, ours and transformers'"] == [2, 2]
    assert [value > 0 for value in figures.values() if isinstance(value, float)] == [True] * 8
