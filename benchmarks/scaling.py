"""Checks that cost grows only as the work does.

python benchmarks/scaling.py [bandwidth] [context] [queue] [stall] [server]
python benchmarks/scaling.py bandwidth --model MODEL
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from upwell_client import AsyncClient
from upwell_engine import SamplingParams
from upwell_engine.checkpoints.files import fetch_checkpoint
from upwell_engine.engine import Engine
from upwell_engine.kernels.cpu.buffers import huge_zeros
from upwell_engine.loading import load_engine
from upwell_engine.models.architecture import Architecture
from upwell_engine.models.config import read_architecture
from upwell_engine.models.decoder import Decoder
from upwell_engine.models.experts import Experts
from upwell_engine.request import Request
from upwell_engine.scheduler.scheduler import Scheduler
from upwell_engine.scheduler.sequence import Sequence
from upwell_engine.settings import EngineSettings
from upwell_server.bench.workloads import SAMPLING

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.serving import Server, serve

SMALL, DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
MB = 1e6


def prompt_of(length: int) -> list[int]:
    return random.choices(range(110, 30000), k=length)


def int8_weight_bytes(model: Architecture) -> int:
    """One byte for each weight that a step reads. Scales are left out, so shares are understated."""
    decoder = Decoder(model)
    unchosen = sum(
        each.width(1) * each.hidden_size * (1 - each.mixture.chosen / each.mixture.experts)
        for each in decoder.find(Experts)
    )
    return decoder.weight_bytes(None)[0] // 2 - round(unchosen) + model.hidden_size * model.vocab_size


def decode_step_seconds(engine: Engine, prompt: list[int], steps: int = 40) -> float:
    engine.submit(Request("0", prompt, SamplingParams(max_tokens=steps + 1, **SAMPLING)))
    arrivals = []
    while engine.wait(0):
        if engine.step():
            arrivals.append(time.perf_counter())
    return float(np.median(np.diff(arrivals)))


def read_bandwidth(buffer: torch.Tensor) -> float:
    """The best of several ways to read it, since one stream a core does not fill the memory bus."""

    def rate(streams: int) -> float:
        started = time.perf_counter()
        buffer.view(streams, -1).sum(dim=1) if streams == 1 else buffer.view(streams, -1, 4096).sum(
            dim=(0, 2)
        )
        return buffer.nbytes / (time.perf_counter() - started)

    def matrix_rate() -> float:
        started = time.perf_counter()
        buffer.view(-1, 2048) @ torch.ones(2048)
        return buffer.nbytes / (time.perf_counter() - started)

    return max(*(rate(streams) for streams in (1, 1, 4, 4)), matrix_rate(), matrix_rate())


def bandwidth(model: str) -> None:
    engine = load_engine(EngineSettings(model=model, quantization="int8", speculative="none"))
    weights = int8_weight_bytes(read_architecture(fetch_checkpoint(model)))
    buffer = huge_zeros((2**27,), torch.float32).fill_(1)
    pairs = [
        (read_bandwidth(buffer), weights / decode_step_seconds(engine, prompt_of(128))) for _ in range(7)
    ]
    memory, decode = (statistics.median(side) / 1e9 for side in zip(*pairs, strict=True))
    print(
        f"One stream reads weights at {decode:.1f} GB/s: {decode / memory:.0%} of a plain read's {memory:.1f}"
    )


def context() -> None:
    engine = load_engine(EngineSettings(model=SMALL, quantization="int8", speculative="none"))
    lengths, text = [128, 1024, 2048, 4096, 6144, 8128], prompt_of(8128)
    rounds = [[decode_step_seconds(engine, text[:length], 20) * 1000 for length in lengths] for _ in range(5)]
    times = np.median(rounds, axis=0)
    slope, intercept = np.polyfit(lengths, times, 1)
    print("Decode step, ms:", ", ".join(f"{t:.1f} at {n}" for n, t in zip(lengths, times, strict=True)))
    print(
        f"  within {np.abs(1 - (slope * np.array(lengths) + intercept) / times).max():.0%} of a straight line"
    )


def queue() -> None:
    for waiting in (100, 1000, 10_000):
        scheduler, arrivals, times = Scheduler(4096, 16, 64, 512), itertools.count(), []
        for _ in range(1000):
            arriving = [prompt_of(32) for _ in range(waiting - len(scheduler.waiting))]
            started = time.perf_counter()
            for prompt in arriving:
                scheduler.add(Sequence(prompt, 32 + random.randint(32, 96), next(arrivals), None))
            step = scheduler.plan()
            for sequence, _ in scheduler.commit(step, [1] * sum(step.logit_counts)):
                if len(sequence.tokens) == sequence.limit:
                    scheduler.remove(sequence)
            times.append(time.perf_counter() - started)
        print(
            f"Scheduling 64 sequences with {waiting} waiting: {statistics.median(times) * 1e6:.0f} µs a step"
        )


async def longest_stall(url: str) -> tuple[float, float]:
    async with AsyncClient(url) as client:
        arrivals: list[list[float]] = [[] for _ in range(8)]

        async def stream(times: list[float]) -> None:
            async for _ in client.stream(prompt_of(128), max_tokens=2000, **SAMPLING):
                times.append(time.perf_counter())

        streams = [asyncio.create_task(stream(times)) for times in arrivals]
        while not all(len(times) > 3 for times in arrivals):
            await asyncio.sleep(0.05)
        started = time.perf_counter()
        await client.generate(prompt_of(4096), max_tokens=1)
        seconds = time.perf_counter() - started
        await asyncio.sleep(0.5)
        for task in streams:
            task.cancel()
        await asyncio.gather(*streams, return_exceptions=True)
        return max(np.diff(times[3:]).max() for times in arrivals), seconds


def stall() -> None:
    with serve(SMALL, "--quantization", "int8", "--speculative=none") as running:
        for _ in range(3):
            gap, seconds = asyncio.run(longest_stall(running.grpc_url))
            print(f"A 4,096-token prompt took {seconds:.1f} s; the longest gap was {gap * 1000:.0f} ms")


def engine_memory(running: Server) -> int:
    (engine,) = (each for each in running.processes() if "upwell_server.engine_process" in each.cmdline())
    return int(engine.memory_info().rss)


async def fill_cache(url: str, prompts: int, length: int) -> None:
    async with AsyncClient(url) as client:
        await asyncio.gather(*(client.generate(prompt_of(length), max_tokens=1) for _ in range(prompts)))


def server() -> None:
    model, started = read_architecture(fetch_checkpoint(DEFAULT)), time.perf_counter()
    with serve(DEFAULT, "--quantization", "int8", "--speculative=none") as running:
        print(f"Ready {time.perf_counter() - started:.1f} s after the command")
        everyone = {psutil.Process(running.pid), *running.processes()}
        time.sleep(2)
        before = sum(sum(each.cpu_times()[:2]) for each in everyone)
        time.sleep(10)
        idle = (sum(sum(each.cpu_times()[:2]) for each in everyone) - before) / 10
        print(f"Idle, its {len(everyone)} processes use {idle:.1%} of a core")
        weights, tokens = int8_weight_bytes(model), 0
        for prompts in (0, 8, 8):
            asyncio.run(fill_cache(running.grpc_url, prompts, 512))
            tokens += prompts * 512
            cache = tokens * model.layers * 2 * model.kv_heads * model.head_dim * 2
            total = sum(each.memory_full_info().pss for each in everyone)
            print(
                f"Weights {weights / MB:.0f} MB + KV {cache / MB:.0f} MB + "
                f"{(engine_memory(running) - weights - cache) / MB:.0f} MB in the engine, or "
                f"{(total - weights - cache) / MB:.0f} MB over all processes"
            )


def main() -> None:
    benchmarks = {"bandwidth": lambda: bandwidth(arguments.model)}
    benchmarks |= {each.__name__: each for each in (context, queue, stall, server)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", choices=[[], *benchmarks], metavar="NAME")
    parser.add_argument("--model", default=DEFAULT, help="for `bandwidth`")
    arguments = parser.parse_args()
    for name in arguments.names or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
