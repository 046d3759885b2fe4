"""What a second LLM on the same server costs the first, idle and busy.

    python benchmarks/several.py [--model MODEL] [--rounds N] [-- FLAGS OF upwell serve]

One server holds the model twice. Each round measures the first with the second unloaded, then with it loaded
and idle, and then both at once, so that a change in the machine's speed falls on all three. The exit status
is 1 if a median misses its bar. Leave OMP_NUM_THREADS unset.
"""

import argparse
import asyncio
import itertools
import statistics
import sys
import time
from pathlib import Path

import psutil

from upwell_server.bench.measurement import measure
from upwell_server.bench.targets import TritonTarget
from upwell_server.bench.workloads import WARM_UP, Workload
from upwell_server.llm_client import LlmClient
from upwell_server.model_client import ModelClient

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.serving import Server, serve, wait_for

WORKLOAD = Workload("eight", clients=8, requests=8, own_tokens=128, new_tokens=128)
IDLE_BAR, BUSY_BAR = 0.97, 0.8
SECOND = ("second", "second_unary")
SEEDS = itertools.count()


async def tokens_per_second(url: str, workload: Workload, *models: str) -> float:
    """Of all of them together."""
    async with ModelClient(url) as client:
        clients = [LlmClient(client, model) for model in models]
        targets = [TritonTarget(each, await each.info()) for each in clients]
        runs = await asyncio.gather(
            *(measure(workload.job(next(SEEDS), each.vocab_size), each.send) for each in targets)
        )
    return sum(run.output_tokens for run in runs) / max(run.seconds for run in runs)


def share_of_a_core(processes: set[psutil.Process], seconds: float = 5) -> float:
    before = sum(sum(each.cpu_times()[:2]) for each in processes)
    time.sleep(seconds)
    return (sum(sum(each.cpu_times()[:2]) for each in processes) - before) / seconds


def one_round(server: Server) -> tuple[float, float, float, float]:
    def speed(*models: str, workload: Workload = WORKLOAD) -> float:
        return asyncio.run(tokens_per_second(server.grpc_url, workload, *models))

    speed("first", workload=WARM_UP)
    alone, processes = speed("first"), server.processes()
    for model in SECOND:
        server.load(model)
    speed("second", workload=WARM_UP)
    resting = share_of_a_core(server.processes() - processes)
    beside_idle, both = speed("first"), speed("first", "second")
    for model in SECOND:
        server.unload(model)
    wait_for(lambda: len(server.engines()) == 1)
    return alone, beside_idle, both, resting


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("flags", nargs="*", default=["--quantization=int8", "--speculative=none"])
    given = parser.parse_args()
    with serve(f"first={given.model}", f"second={given.model}", *given.flags, models=["first"]) as server:
        rounds = [one_round(server) for _ in range(given.rounds)]
    print("tokens/s alone   beside an idle one   both together   the idle one's share of a core")
    for alone, beside_idle, both, resting in rounds:
        print(f"{alone:14.1f} {beside_idle:20.1f} {both:15.1f} {resting:32.1%}")
    idle, busy = (statistics.median(each[column] / each[0] for each in rounds) for column in (1, 2))
    print(f"beside an idle one: {idle:.1%} of the speed alone (bar: {IDLE_BAR:.0%})")
    print(f"both together:      {busy:.1%} (bar: {BUSY_BAR:.0%})")
    return int(idle < IDLE_BAR or busy < BUSY_BAR)


if __name__ == "__main__":
    sys.exit(main())
