"""Closed-loop loads for any `Server`, each timed in its steady state. No two prompts share a prefix."""

import itertools
import math
import random
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.gpu.servers import Server
from benchmarks.gpu.sizes import Sizes

Lengths = tuple[int, int]
"""Of a prompt and its reply."""
UNOBSERVED = nullcontext()
# For what a stream gains while longer prompts are still being read.
SPARE_STEPS = 32
_random = np.random.default_rng(0)


@dataclass
class Window:
    """What was done in a stretch of time."""

    seconds: float = 0
    prompt_tokens: int = 0
    output_tokens: int = 0


def random_prompt(sizes: Sizes, length: int) -> list[int]:
    return _random.integers(1, sizes.vocabulary, length).tolist()


def prefill_seconds(server: Server, sizes: Sizes) -> float:
    def once() -> float:
        prompt, began = random_prompt(sizes, sizes.prefill), time.perf_counter()
        request_id = server.submit(prompt, 1)
        while (request_id, True) not in server.poll():
            pass
        return time.perf_counter() - began

    return min(once() for _ in range(1 + sizes.repeats))


def step_seconds(
    server: Server, sizes: Sizes, prompts: list[int], observer: AbstractContextManager[Any] = UNOBSERVED
) -> float:
    """Of decoding, after prompts of these lengths."""
    first = [(length, sizes.steps + SPARE_STEPS) for length in prompts]
    window = _hold(server, sizes, first, iter(()), sizes.steps * len(prompts), 0, observer)
    return window.seconds * len(prompts) / window.output_tokens


def streams(
    server: Server, sizes: Sizes, observer: AbstractContextManager[Any] = UNOBSERVED, **options: Any
) -> Window:
    """Log-normal lengths, the same in every run. A request arrives as soon as another ends."""
    draws = random.Random(0)

    def length() -> int:
        return max(2, min(round(draws.lognormvariate(math.log(sizes.median), 1)), 8 * sizes.median))

    later = [(length(), length()) for _ in range(16 * sizes.streams)]
    # The first ones start part of the way through, as if the load had always been running.
    caught = draws.choices(later, [reply for _, reply in later], k=sizes.streams)
    first = [(prompt + (done := draws.randrange(reply)), reply - done) for prompt, reply in caught]
    least = sizes.repeats * sizes.streams
    return _hold(server, sizes, first, itertools.cycle(later), least, sizes.window, observer, **options)


def _hold(
    server: Server,
    sizes: Sizes,
    first: list[Lengths],
    later: Iterator[Lengths],
    tokens: int,
    seconds: float,
    observer: AbstractContextManager[Any],
    **options: Any,
) -> Window:
    """Once each of `first` has had a token, times at least `tokens` more, for at least `seconds`."""
    unread: dict[str, int] = {}
    running: set[str] = set()

    def submit(prompt: int, reply: int) -> str:
        request_id = server.submit(random_prompt(sizes, prompt), reply, **options)
        running.add(request_id)
        unread[request_id] = prompt
        return request_id

    def advance(window: Window) -> None:
        for request_id, finished in server.poll():
            window.output_tokens += 1
            window.prompt_tokens += unread.pop(request_id, 0)
            if finished:
                running.remove(request_id)
                if not (lengths := next(later, None)):
                    raise RuntimeError("a request ended before its steps were timed")
                submit(*lengths)

    try:
        starting = {submit(*lengths) for lengths in first}
        while not starting.isdisjoint(unread):
            advance(Window())
        with observer:
            window, began = Window(), time.perf_counter()
            while window.output_tokens < tokens or window.seconds < seconds:
                advance(window)
                window.seconds = time.perf_counter() - began
        return window
    finally:
        server.cancel(running)
