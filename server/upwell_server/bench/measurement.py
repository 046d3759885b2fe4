"""A closed loop of clients, and the figures drawn from its timings."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from upwell_server.bench.workloads import Ask, BenchError, Job

PERCENTILES = (50, 95, 99)


class Timing(NamedTuple):
    """One request. Times are seconds since it was sent, and the counts are the server's."""

    first_token: float | None
    """None where the contender does not stream."""
    last_token: float
    prompt_tokens: int
    new_tokens: int


@dataclass(frozen=True)
class Measurement:
    """Each `_ms` field maps `p50`, `p95` and `p99` to a percentile over the requests."""

    tokens_per_second: float
    seconds: float
    output_tokens: int
    first_token_ms: dict[str, float] | None
    per_token_ms: dict[str, float] | None
    request_ms: dict[str, float] | None


async def measure(job: Job, send: Callable[[Ask], Awaitable[Timing]]) -> Measurement:
    waiting = iter(enumerate(job.asks))
    timings: dict[int, Timing] = {}

    async def client() -> None:
        for index, ask in waiting:
            timings[index] = await send(ask)

    started = time.perf_counter()
    if job.primer:
        await send(job.primer)
    try:
        async with asyncio.TaskGroup() as clients:
            for _ in range(job.clients):
                clients.create_task(client())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    seconds = time.perf_counter() - started
    return summarize(job, [timings[index] for index in sorted(timings)], seconds)


def summarize(job: Job, timings: list[Timing], seconds: float) -> Measurement:
    """Refuses a run that did other work than the job's. A primer's time counts, but its token does not."""
    for ask, timing in zip(job.asks, timings, strict=True):
        if (timing.prompt_tokens, timing.new_tokens) != (len(ask.prompt), ask.new_tokens):
            raise BenchError(
                f"sent {len(ask.prompt)} tokens and asked for {ask.new_tokens}, but the server read "
                f"{timing.prompt_tokens} and made {timing.new_tokens}; it must have room for both and "
                "honour ignore_eos"
            )
    streamed = [(t.first_token, t.last_token, t.new_tokens) for t in timings if t.first_token is not None]
    output_tokens = sum(timing.new_tokens for timing in timings)
    return Measurement(
        tokens_per_second=output_tokens / seconds,
        seconds=seconds,
        output_tokens=output_tokens,
        first_token_ms=_percentiles([first for first, _, _ in streamed]),
        # A mean for each request, because a server may put several tokens in one chunk.
        per_token_ms=_percentiles([(last - first) / (count - 1) for first, last, count in streamed]),
        request_ms=_percentiles([timing.last_token for timing in timings]),
    )


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    return {f"p{p}": float(np.percentile(seconds, p)) * 1000 for p in PERCENTILES} if seconds else None
