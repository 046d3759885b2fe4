"""What the gateway costs: the same work through its /v1/completions and straight to Triton's gRPC port.

    python benchmarks/gateway.py [--rounds N] [-- ARGUMENTS OF upwell serve]

The two routes take turns, so that a change in the machine's speed falls on both.
"""

import argparse
import asyncio
import statistics
import sys
from pathlib import Path

import psutil

from upwell_server.bench.measurement import Measurement, measure
from upwell_server.bench.targets import connect
from upwell_server.bench.workloads import WARM_UP, WORKLOADS, Workload

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.serving import serve

DEFAULT_SERVER = ["HuggingFaceTB/SmolLM2-135M-Instruct", "--quantization", "int8", "--speculative=none"]
# Short prompts on an idle server. Under load, the wait for a place in the batch hides a few milliseconds.
ALONE = Workload("alone", clients=1, requests=10, own_tokens=4, new_tokens=2)
IDLE_SECONDS = 3

Pair = tuple[Measurement, Measurement]


async def compare(direct_url: str, gateway_url: str, rounds: int) -> dict[str, list[Pair]]:
    async with connect(direct_url) as direct, connect(f"{gateway_url}/v1") as gateway:

        async def pair(workload: Workload, round: int) -> Pair:
            results = {}
            for side, target in sorted(enumerate((direct, gateway)), reverse=round % 2 == 1):
                # A seed of its own keeps each run out of the prefix cache.
                results[side] = await measure(workload.job(2 * round + side, direct.vocab_size), target.send)
            return results[0], results[1]

        await pair(WARM_UP, 0)
        return {
            "alone": [await pair(ALONE, round) for round in range(4 * rounds)],
            "eight": [await pair(WORKLOADS["eight"], round) for round in range(rounds)],
        }


def report(pairs: dict[str, list[Pair]]) -> None:
    sides = zip(*pairs["eight"], strict=True)
    direct, gateway = (statistics.median(run.tokens_per_second for run in side) for side in sides)
    shares = ", ".join(f"{b.tokens_per_second / a.tokens_per_second:.0%}" for a, b in pairs["eight"])
    print(f"eight, tokens/s: gRPC {direct:.0f}, gateway {gateway:.0f}: {gateway / direct:.1%} ({shares})")
    for name, runs in pairs.items():
        sides = zip(*runs, strict=True)
        direct, gateway = (
            statistics.median((run.first_token_ms or {})["p50"] for run in side) for side in sides
        )
        print(f"{name}, first token ms: gRPC {direct:.1f}, gateway {gateway:.1f}: {gateway - direct:+.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("server", nargs="*", default=DEFAULT_SERVER)
    arguments = parser.parse_args()
    with serve(*arguments.server, models=["llm", "llm_info"], gateway=True) as server:
        report(asyncio.run(compare(server.grpc_url, server.gateway_url, arguments.rounds)))
        (process,) = (each for each in psutil.Process(server.pid).children() if "gateway" in each.cmdline())
        print(f"idle gateway: {process.cpu_percent(IDLE_SECONDS):.1f}% of a core")


if __name__ == "__main__":
    main()
