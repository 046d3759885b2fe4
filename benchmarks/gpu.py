"""Upwell on one GPU, with random weights in the shape of Llama-3.1-8B, against the card and transformers.

    python3 benchmarks/gpu.py [ENGINE SETTINGS AS JSON]

It runs from a bare checkout, and needs no network and no disk for the weights.
"""

import json
import math
import random
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "engine")]

from tests.support.checkpoints import byte_tokenizer  # noqa: E402
from upwell_engine import EngineError, SamplingParams  # noqa: E402
from upwell_engine.chat.template import ChatTokenizer  # noqa: E402
from upwell_engine.checkpoints.checkpoint import Checkpoint  # noqa: E402
from upwell_engine.checkpoints.source import Source  # noqa: E402
from upwell_engine.engine import Engine  # noqa: E402
from upwell_engine.kernels.gpu.hardware import Gpu  # noqa: E402
from upwell_engine.loading import load_engine  # noqa: E402
from upwell_engine.models.config import read_architecture  # noqa: E402
from upwell_engine.models.decoder import Decoder  # noqa: E402
from upwell_engine.request import Request  # noqa: E402
from upwell_engine.runtime.devices import find_gpu, using  # noqa: E402
from upwell_engine.settings import EngineSettings  # noqa: E402

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
SAMPLING = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}


@dataclass(frozen=True)
class Sizes:
    prompt: int = 128
    reply: int = 128
    batch: int = 256
    matrix: int = 8192


class RandomCheckpoint(Checkpoint):
    """Every matrix is a view of one block of noise."""

    def __init__(self, folder: Path, largest: int) -> None:
        super().__init__(folder, "")
        block = (torch.randn(min(largest, 2**24 + 1)) * 0.02).bfloat16()
        self._noise = block.repeat(-(-largest // len(block)))

    def dtype_name(self, name: str) -> str:
        return "bfloat16"

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return torch.ones(shape) if len(shape) == 1 else self._noise[: math.prod(shape)].view(shape)


def seconds_of(work: Callable[[], object], gpu: Gpu, repeats: int = 1) -> float:
    def now() -> float:
        torch.get_device_module(gpu.device).synchronize(gpu.device)
        return time.perf_counter()

    began = now()
    for _ in range(repeats):
        work()
    return (now() - began) / repeats


def card_limits(gpu: Gpu, dtype: torch.dtype, size: int) -> tuple[float, float]:
    """Bytes a second, by the faster of a read and a copy, and a large matmul's operations a second."""
    data = torch.ones(2, 4 * size * size, device=gpu.device)
    square = torch.randn(size, size).to(gpu.device, dtype)
    works = (data.sum, lambda: data[0].copy_(data[1]), lambda: square @ square.T)
    read, copy, matmul = (min(seconds_of(work, gpu, 50) for _ in range(3)) for work in works)
    return data.nbytes / min(read, copy), 2 * size**3 / matmul


def serve(engine: Engine, requests: int, sizes: Sizes) -> tuple[float, float]:
    """Seconds to the first token and to the last. No two prompts share a prefix."""
    params = SamplingParams(max_tokens=sizes.reply, ignore_eos=True, **SAMPLING)
    prompts = [random.choices(range(engine.info.vocab_size), k=sizes.prompt) for _ in range(requests)]
    began, first, tokens = time.perf_counter(), 0.0, 0
    for index, prompt in enumerate(prompts):
        engine.submit(Request(str(index), prompt, params))
    while engine.wait(0):
        for delta in engine.step():
            first = first or time.perf_counter() - began
            tokens += len(delta.token_ids)
    if tokens != requests * sizes.reply:
        raise RuntimeError(f"asked for {requests * sizes.reply} tokens and got {tokens}")
    return first, time.perf_counter() - began


def transformers_rates(config: Any, gpu: Gpu, dtype: torch.dtype, sizes: Sizes) -> dict[int, float]:
    """Output tokens a second, alone and in the largest batch that fits, up to ours."""
    with gpu.device:
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

    def rate(batch: int) -> float:
        """The better of two whole runs, since attention may first build a plan for each length."""
        ids, reply = (
            torch.randint(3, config.vocab_size, (batch, sizes.prompt), device=gpu.device),
            sizes.reply,
        )
        options = {"max_new_tokens": reply, "min_new_tokens": reply, "do_sample": True, "pad_token_id": 0}
        run = partial(network.generate, ids, attention_mask=torch.ones_like(ids), **options, **SAMPLING)
        return batch * reply / min(seconds_of(run, gpu) for _ in range(2))

    rates, batch = {1: rate(1)}, sizes.batch
    while batch > 1 and batch not in rates:
        try:
            rates[batch] = rate(batch)
        except torch.OutOfMemoryError:
            batch //= 2
    return rates


def measure(gpu: Gpu, settings: EngineSettings, shape: dict[str, int], sizes: Sizes) -> dict[str, Any]:
    config = transformers.LlamaConfig(**shape)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        model = read_architecture(folder)
        largest = model.hidden_size * max(model.vocab_size, model.mlp_size)
        engine = load_engine(
            settings, Source(model, RandomCheckpoint(folder, largest), ChatTokenizer(folder, None))
        )
    info, dtype = engine.info, getattr(torch, engine.info.dtype)
    first, last = min((serve(engine, 1, sizes) for _ in range(3)), key=lambda times: times[1])
    batched = min(serve(engine, sizes.batch, sizes)[1] for _ in range(2))
    del engine
    gpu.release_unused_memory()
    bandwidth, matmul_rate = card_limits(gpu, dtype, sizes.matrix)
    theirs = transformers_rates(config, gpu, dtype, sizes)

    # A step reads every weight but the embedding's. Attention's own work is not counted in our favour.
    table = model.vocab_size * model.hidden_size
    bytes_per_step = sum(Decoder(model).weight_bytes(settings.quantization)) - 2 * table
    layer_weights = Decoder(model).weight_bytes(None)[0] // 2
    operations = 2 * sizes.batch * (layer_weights * (sizes.prompt + sizes.reply - 1) + table * sizes.reply)
    decode_rate, batched_rate = (sizes.reply - 1) / (last - first), sizes.batch * sizes.reply / batched
    return {
        "dtype": info.dtype,
        "warnings": info.warnings,
        "card GB/s": bandwidth / 1e9,
        "card TFLOP/s": matmul_rate / 1e12,
        "batch 1: decode tokens/s": decode_rate,
        "batch 1: share of bandwidth (goal 0.8)": decode_rate * bytes_per_step / bandwidth,
        "batch 1: ratio to transformers": sizes.reply / last / theirs[1],
        "batched: output tokens/s": batched_rate,
        "batched: share of matmul rate (goal 0.7)": operations / batched / matmul_rate,
        "batched: ratio to transformers": batched_rate / theirs[max(theirs)],
        "batched: requests, ours and transformers'": [sizes.batch, max(theirs)],
    }


def main(given: str = "{}") -> None:
    settings = EngineSettings.from_dict({"model": "random-llama-8b", "device": "cuda"} | json.loads(given))
    if settings.tensor_parallel_size > 1 or not (gpu := find_gpu(settings)):
        sys.exit("this benchmark is for one GPU")
    with using(gpu.device):
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
        print(json.dumps(measure(gpu, settings, LLAMA_8B, Sizes()), indent=2))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:2])
    except EngineError as error:
        sys.exit(str(error))
