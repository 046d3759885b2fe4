"""Mixes every feature with cancels, dropped connections and bad input, on a server of its own.

    python benchmarks/soak.py SECONDS [--rate N]

Exits with 1 if an answer is wrong, a request fails or hangs, a block leaks, or a resource grows.
docs/internals/testing.md has the rules.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import sys
import tempfile
import time
from collections.abc import Awaitable, Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil
import transformers

from upwell_client import InvalidArgument
from upwell_export import export

sys.path.insert(0, str(Path(__file__).parents[1]))
from benchmarks import soak_traffic as traffic
from benchmarks.soak_traffic import Ask, Link
from benchmarks.soak_verdict import ALLOWED_GROWTH, MEMORY, MUST_HAPPEN, Report, Sample
from tests.export.sources import write_encoder
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_tiny_checkpoint
from tests.support.serving import Server, read_metric, serve
from tests.support.vision import write_vision_checkpoint

# A pool of two contexts forces preemption. Sessions and cached answers expire early, and so level off.
FLAGS = [
    f"--max-model-len={traffic.CONTEXT}",
    f"--num-kv-blocks={2 * traffic.CONTEXT // 16}",
    "--speculative=ngram",
    "--session-ttl=60",
    "--cache-ttl=2",
]
MIX = {"probes": 50, "fresh requests": 26, "bad inputs": 14, "cancels": 7, "dropped connections": 3}
LARGEST_BURST = 40
HANG_SECONDS = 60
GAUGES = ("llm_active_requests", "llm_waiting_requests", "llm_kv_blocks_used")
METRICS_LAG_SECONDS = 1
REPLACE_SECONDS = 2


@contextlib.contextmanager
def start_server(folder: Path, *flags: str) -> Iterator[Server]:
    """An LLM with adapters, a hybrid one that reads images, and a classifier in `folder`/repository.

    Tiny models put the most requests through all that surrounds them, which is where things leak.
    """
    write_encoder(folder / "classifier", transformers.AutoModelForSequenceClassification, num_hidden_layers=1)
    export(folder / "classifier", name="mood", repository=folder / "repository")
    base = write_tiny_checkpoint(folder / "llm")
    for seed, name in enumerate(traffic.ADAPTERS):
        write_adapter(base, folder / name, seed, r=4 + seed)
    list_adapters(folder, traffic.ADAPTERS[0])
    arguments = [
        f"{traffic.MODEL}={base}",
        f"{traffic.HYBRID}={write_vision_checkpoint(folder / 'hybrid', 'qwen3_5')}",
        f"--multi-lora={folder}/multi_lora.json",
        f"--model-repository={folder}/repository",
    ]
    with serve(*arguments, *FLAGS, *flags, gateway=True, env={"OMP_NUM_THREADS": "1"}) as server:
        server.folder = folder
        yield server


def list_adapters(folder: Path, replacement: str) -> None:
    paths = {name: name for name in traffic.ADAPTERS} | {traffic.REPLACED: replacement}
    (folder / "multi_lora.json").write_text(json.dumps({key: str(folder / paths[key]) for key in paths}))


def wait_until_quiet(server: Server, seconds: float = 30) -> dict[str, float]:
    """What is still held after `seconds`: nothing, if all is well."""
    deadline = time.monotonic() + seconds
    while True:
        time.sleep(METRICS_LAG_SECONDS)
        held = {name: server.metric(name) for name in GAUGES}
        held["missing metrics"] = not server.metric("llm_kv_blocks_total")
        metrics = httpx.get(f"{server.gateway_url}/metrics", timeout=HANG_SECONDS, trust_env=False).text
        # One is this very request.
        held["gateway_open_requests"] = read_metric(metrics, "gateway_open_requests") - 1
        if not any(held.values()) or time.monotonic() > deadline:
            return {name: count for name, count in held.items() if count}


class Soak:
    def __init__(self, server: Server, rate: float, seed: int) -> None:
        self.report = Report()
        self._server, self._rate, self._rng = server, rate, random.Random(seed)
        self._quiet: dict[tuple[str, int], Any] = {}
        self._logged = len(server.log)

    async def run(self, seconds: float) -> None:
        async with contextlib.aclosing(Link(self._server)) as link:
            for name, route in traffic.ROUTES.items():
                for seed in range(len(traffic.FEATURES)):
                    self._quiet[name, seed] = await asyncio.wait_for(route(link, Ask.of(seed)), HANG_SECONDS)
        await asyncio.to_thread(wait_until_quiet, self._server)
        before, rounds = self._engine_counts(), 3 * min(10, max(1, round(seconds / 60)))
        for number in range(1, rounds + 1):
            replacing = asyncio.create_task(self._replace_adapter())
            await self._round(round(seconds * self._rate * number / rounds) - self.report.sent.total())
            replacing.cancel()
            await asyncio.to_thread(self._inspect)
            totals = "; ".join(
                f"{name} {value:.1f}" for name, value in self.report.samples[-1].totals.items()
            )
            sent, faults = self.report.sent.total(), self.report.faults.total()
            print(f"round {number} of {rounds}: {sent} requests, {faults} faults; {totals}", flush=True)
        self.report.engine = {name: count - before[name] for name, count in self._engine_counts().items()}
        if tracebacks := self._server.log[self._logged :].count("Traceback"):
            self.report.faults["a traceback in the server's log"] = tracebacks

    async def _replace_adapter(self) -> None:
        for name in itertools.cycle(traffic.ADAPTERS):
            list_adapters(self._server.folder, name)
            await asyncio.sleep(REPLACE_SECONDS)

    async def _round(self, requests: int) -> None:
        """Requests come in bursts, so that they crowd each other even at a low rate."""
        async with contextlib.aclosing(Link(self._server)) as link, asyncio.TaskGroup() as group:
            # Bursts overlap, but a server that falls behind is not buried.
            room = asyncio.Semaphore(2 * LARGEST_BURST)
            while burst := min(requests, self._rng.randint(1, LARGEST_BURST)):
                requests, due = requests - burst, time.monotonic() + burst / self._rate
                for kind in self._rng.choices(list(MIX), list(MIX.values()), k=burst):
                    await room.acquire()
                    task = group.create_task(self._send(link, kind, random.Random(self._rng.random())))
                    task.add_done_callback(lambda _: room.release())
                await asyncio.sleep(due - time.monotonic())

    async def _send(self, link: Link, kind: str, rng: random.Random) -> None:
        routes = traffic.ROUTES if kind in ("probes", "fresh requests") else traffic.GENERATING
        name, route = rng.choice(list(routes.items()))
        seed = rng.randrange(len(traffic.FEATURES) if kind == "probes" else 2**31)
        ask, fault = Ask.of(seed), None
        self.report.sent[kind] += 1
        try:
            async with asyncio.timeout(HANG_SECONDS):
                if kind == "cancels":
                    # A short request's cancel may cross its last response, which is a race worth running.
                    work = route(link, ask.endless() if rng.random() < 0.7 else ask)
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(work, rng.uniform(0, 0.15))
                elif kind == "dropped connections":
                    name = "its own connection"
                    await traffic.drop_connection(link, rng, ask.endless())
                elif kind == "bad inputs":
                    is_raw = rng.random() < 0.25
                    work = traffic.send_malformed(link, rng) if is_raw else route(link, ask.spoilt(rng))
                    fault = None if await _is_refused(work) else "not refused"
                else:
                    answer = await route(link, ask)
                    if kind == "probes" and not traffic.same(answer, self._quiet[name, seed]):
                        fault = f"wrong answer for seed {seed}"
        except TimeoutError:
            fault = f"no end within {HANG_SECONDS} s"
        except Exception as error:
            fault = repr(error)[:300]
        if fault:
            self.report.faults[f"{kind} by {name}: {fault}"] += 1

    def _inspect(self) -> None:
        if held := wait_until_quiet(self._server):
            self.report.faults[f"still held when idle: {held}"] += 1
        self.report.samples.append(Sample.of({psutil.Process(self._server.pid), *self._server.processes()}))

    def _engine_counts(self) -> dict[str, float]:
        return {name: self._server.metric(metric, **labels) for name, (metric, labels) in MUST_HAPPEN.items()}


async def _is_refused(work: Awaitable[Any]) -> bool:
    try:
        await work
    except InvalidArgument:
        return True
    return False


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("seconds", type=_positive, help="of traffic, or more if the server falls behind")
    parser.add_argument("--rate", type=_positive, default=10, help="requests a second (default: 10)")
    parser.add_argument("--seed", type=int, default=0, help="of the mix (default: 0)")
    parser.add_argument(
        "--memory-growth",
        type=_positive,
        default=ALLOWED_GROWTH[MEMORY],
        help="MiB to allow. A run of under two minutes is still warming up (default: %(default)g)",
    )
    arguments = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder, start_server(Path(folder)) as server:
        soak = Soak(server, arguments.rate, arguments.seed)
        asyncio.run(soak.run(arguments.seconds))
    report = soak.report
    measured = report.sent.total() * (1 - 1 / len(report.samples))
    cost = (report.samples[-1].cpu_seconds - report.samples[0].cpu_seconds) / measured
    print(*report.lines(), f"\nA request cost the server {cost * 1000:.1f} ms of CPU.", sep="\n")
    failures = report.failures(ALLOWED_GROWTH | {MEMORY: arguments.memory_growth})
    print(*(f"FAILED: {failure}" for failure in failures[:50]) if failures else ["Passed."], sep="\n")
    return int(bool(failures))


def _positive(spelled: str) -> float:
    if not 0 < (value := float(spelled)) < float("inf"):
        raise argparse.ArgumentTypeError("must be a number above 0")
    return value


if __name__ == "__main__":
    sys.exit(main())
