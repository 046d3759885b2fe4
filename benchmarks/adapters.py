"""What LoRA adapters of rank 16 on all linear layers cost the `eight` workload, on the offline `LLM`.

Each round runs one wave of `eight` three ways: with no adapter loaded, with eight loaded and unused, and with
one for each request. It prints the medians of the rounds' ratios, and fails if one is under its bar.

    python benchmarks/adapters.py
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from upwell_engine import LLM, SamplingParams
from upwell_engine.checkpoints.source import Source
from upwell_engine.models.decoder import Decoder
from upwell_engine.settings import DEFAULT_MODEL
from upwell_server.bench.workloads import SAMPLING, WORKLOADS

EIGHT, RANK = WORKLOADS["eight"], 16
BARS = {"loaded but unused": 0.98, "eight adapters": 0.85}


def write_adapter(model: Decoder, folder: Path) -> str:
    """In float32, as PEFT saves them."""
    tensors = {}
    for layer in model.layers:
        for name, (outputs, inputs) in layer.matrices().items():
            module = f"base_model.model.model.{layer.prefix}{name}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(RANK, inputs) / 100
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, RANK) / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": 2 * RANK}))
    return str(folder)


def speed(llm: LLM, names: Sequence[str | None], seed: int, clock: Callable[[], float]) -> float:
    prompts = [ask.prompt for ask in EIGHT.job(seed).asks][: EIGHT.clients]
    params = [SamplingParams(max_tokens=EIGHT.new_tokens, lora_name=name, **SAMPLING) for name in names]
    started = clock()
    results = llm.generate(prompts, params, use_tqdm=False)
    return sum(len(result.outputs[0].token_ids) for result in results) / (clock() - started)


def measure(llm: LLM, adapters: dict[str, str], rounds: int, clock: Callable[[], float]) -> bool:
    # Each wave has prompts of its own, so that none is cached.
    speeds, seeds, none = [], iter(range(3 * rounds + 1)), [None] * EIGHT.clients
    speed(llm, none, next(seeds), clock)
    for _ in range(rounds):
        base = speed(llm, none, next(seeds), clock)
        for name, folder in adapters.items():
            llm.load_adapter(name, folder)
        speeds.append([base, *(speed(llm, names, next(seeds), clock) for names in (none, list(adapters)))])
        for name in adapters:
            llm.unload_adapter(name)
    print(f"  {'the base':18} {statistics.median(each[0] for each in speeds):6.1f} tokens/s")
    passed = True
    for column, (label, bar) in enumerate(BARS.items(), 1):
        ratios = [each[column] / each[0] for each in speeds]
        passed &= (ratio := statistics.median(ratios)) >= bar
        print(
            f"  {label:18} {ratio:6.3f}x ({min(ratios):.3f} to {max(ratios):.3f}); the bar is {bar}",
            flush=True,
        )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantization", nargs="+", default=["int8", "none"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    arguments, passed = parser.parse_args(), True
    model = Decoder(Source.open(arguments.model).native)
    with tempfile.TemporaryDirectory() as parent:
        adapters = {name: write_adapter(model, Path(parent, name)) for name in map(str, range(EIGHT.clients))}
        for quantization in arguments.quantization:
            print(f"quantization {quantization}")
            settings = {"quantization": None if quantization == "none" else quantization, "enable_lora": True}
            llm = LLM(arguments.model, speculative="none", **settings)
            clock = time.process_time if arguments.cpu_time else time.perf_counter
            passed &= measure(llm, adapters, arguments.rounds, clock)
            del llm
    sys.exit(not passed)


if __name__ == "__main__":
    main()
