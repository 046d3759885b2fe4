"""What a batch job costs: the `busy` workload's requests, from `upwell bench`'s clients and from a file.

    python benchmarks/batch.py [--rounds N] [-- ARGUMENTS OF upwell serve]

Both sides send the same number of requests over gRPC, and take turns, so that a change in the machine's speed
falls on both. A job is timed from opening its input to closing its output, without Python's start.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from upwell_server.batch.job import Job
from upwell_server.batch.recipe import Recipe
from upwell_server.batch.served import Served
from upwell_server.bench.measurement import measure
from upwell_server.bench.targets import connect
from upwell_server.bench.workloads import SAMPLING, WARM_UP, WORKLOADS, Ask

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.serving import serve

DEFAULT_SERVER = ["HuggingFaceTB/SmolLM2-135M-Instruct", "--quantization", "int8", "--speculative=none"]
BUSY = WORKLOADS["busy"]


async def job_speed(url: str, asks: list[Ask]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        rows = ({"prompt": ask.prompt, "max_tokens": ask.new_tokens} for ask in asks)
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        began = time.perf_counter()
        await Job(source, output, Recipe(sampling=SAMPLING)).run(Served(url, patience=10))
        seconds = time.perf_counter() - began
        made = [json.loads(line)["result"]["completion_tokens"] for line in output.read_bytes().splitlines()]
    if made != [ask.new_tokens for ask in asks]:
        sys.exit("the job did other work than the workload's")
    return sum(made) / seconds


async def compare(url: str, rounds: int) -> list[tuple[float, float]]:
    async with connect(url) as target:

        async def speed(side: int, round: int) -> float:
            # A seed of its own keeps each run out of the prefix cache.
            work = BUSY.job(2 * round + side, target.vocab_size)
            if side:
                return await job_speed(url, work.asks)
            return (await measure(work, target.send)).tokens_per_second

        await measure(WARM_UP.job(0, target.vocab_size), target.send)
        pairs = []
        for round in range(rounds):
            speeds = {side: await speed(side, round) for side in ((1, 0) if round % 2 else (0, 1))}
            pairs.append((speeds[0], speeds[1]))
        return pairs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("server", nargs="*", default=DEFAULT_SERVER)
    arguments = parser.parse_args()
    with serve(*arguments.server, models=["llm", "llm_info"]) as server:
        pairs = asyncio.run(compare(server.grpc_url, arguments.rounds))
    busy, job = map(statistics.median, zip(*pairs, strict=True))
    shares = ", ".join(f"{job / busy:.0%}" for busy, job in pairs)
    print(f"busy, tokens/s: bench {busy:.0f}, batch job {job:.0f}: {job / busy:.1%} (rounds: {shares})")


if __name__ == "__main__":
    main()
