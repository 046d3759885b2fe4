"""What overload and heavy neighbours cost other requests.

    python benchmarks/overload.py [--only neighbours|refusals] [OPTIONS] [-- ARGUMENTS OF upwell serve]

Neighbours: beside each kind of heavy caller, small requests and liveness checks go through the gateway. The
slowest of each is printed, and the exit status is 1 if one misses its bar.

Refusals: eight requests fill a server with eight places and no queue. Then requests also arrive at a steady
nine times the rate at which it finishes them, for ten times its capacity in all. Quiet and overloaded runs
take turns, so that a change in the machine's speed falls on both.
"""

import argparse
import asyncio
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import numpy as np

from upwell_client import Unavailable
from upwell_server.bench.measurement import Timing, measure
from upwell_server.bench.targets import connect
from upwell_server.bench.workloads import WARM_UP, Ask, BenchError, Workload
from upwell_server.gateway.settings import KEY_VARIABLE

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks import neighbours
from tests.support.serving import serve, wait_for

DEFAULT_SERVER = ["HuggingFaceTB/SmolLM2-135M-Instruct", "--quantization", "int8", "--speculative=none"]
PLACES = 8
OVERLOAD = 10
FULL = Workload("full", clients=PLACES, requests=PLACES, own_tokens=128, new_tokens=128)

Send = Callable[[Ask], Awaitable[Timing]]


async def refusal_seconds(send: Send, ask: Ask) -> float | None:
    """None if the request found a place, as it can once the first of the eight has ended."""
    sent = time.perf_counter()
    try:
        await send(ask)
    except (Unavailable, BenchError) as error:
        if "queue is full" not in str(error):
            raise
        return time.perf_counter() - sent
    return None


async def run(send: Send, seed: int, vocab_size: int, extra_rate: float) -> tuple[float, float, list[float]]:
    """The admitted requests' tokens a second each, how many end each second, and the refusals' seconds."""
    job = FULL.job(seed, vocab_size)
    admitted = asyncio.create_task(measure(job, send))
    extra: list[asyncio.Task[float | None]] = []
    await asyncio.sleep(0.2)
    began = time.perf_counter()
    while extra_rate and not admitted.done():
        extra.append(asyncio.create_task(refusal_seconds(send, Ask(job.asks[0].prompt, 1))))
        await asyncio.sleep(began + len(extra) / extra_rate - time.perf_counter())
    result = await admitted
    refusals = [seconds for seconds in await asyncio.gather(*extra) if seconds is not None]
    return 1000 / (result.per_token_ms or {})["p50"], PLACES / result.seconds, refusals


async def compare(url: str, rounds: int) -> None:
    quiet, overloaded, refusals = [], [], []
    async with connect(url) as target:
        await measure(WARM_UP.job(0, target.vocab_size), target.send)
        for round in range(rounds):
            pace, capacity, _ = await run(target.send, 2 * round, target.vocab_size, 0)
            quiet.append(pace)
            pace, _, more = await run(
                target.send, 2 * round + 1, target.vocab_size, (OVERLOAD - 1) * capacity
            )
            overloaded.append(pace)
            refusals += more
    before, after = statistics.median(quiet), statistics.median(overloaded)
    shares = ", ".join(f"{b / a:.0%}" for a, b in zip(quiet, overloaded, strict=True))
    print(f"capacity {capacity:.1f} requests/s, offered {OVERLOAD * capacity:.0f}")
    print(f"tokens/s a stream: quiet {before:.1f}, overloaded {after:.1f}: {after / before:.1%} ({shares})")
    p50, p99 = np.percentile(refusals, [50, 99]) * 1000
    print(f"{len(refusals)} refusals, ms: p50 {p50:.1f}, p99 {p99:.1f}")


def meets_bars_beside_neighbours(flags: list[str]) -> bool:
    met = []
    with serve(*flags, gateway=True, env={KEY_VARIABLE: ",".join(neighbours.KEYS)}) as server:
        for name, neighbour in neighbours.neighbours().items():
            met.append(asyncio.run(neighbours.report(server.gateway_url, name, neighbour)))
            wait_for(lambda: server.metric("llm_active_requests") == 0)
    return all(met)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=["neighbours", "refusals"])
    parser.add_argument("--rounds", type=int, default=4, help="of refusals")
    parser.add_argument(
        "--grpc", action="store_true", help="for refusals, call Triton's gRPC port, not the gateway"
    )
    parser.add_argument("server", nargs="*", default=DEFAULT_SERVER)
    arguments = parser.parse_args()
    flags = [*arguments.server, f"--max-num-seqs={PLACES}", "--max-queue-size=0"]
    if arguments.only != "neighbours":
        with serve(*flags, models=["llm", "llm_info"], gateway=not arguments.grpc) as server:
            url = server.grpc_url if arguments.grpc else f"{server.gateway_url}/v1"
            asyncio.run(compare(url, arguments.rounds))
    if arguments.only != "refusals" and not meets_bars_beside_neighbours(arguments.server):
        sys.exit(1)


if __name__ == "__main__":
    main()
