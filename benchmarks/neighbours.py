"""What a heavy caller costs a small request, through the gateway. `overload.py` runs this.

A stream that was there first gains one token in each of the engine's steps, and so serves as their clock.
"""

import asyncio
import json
import math
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import httpx

KEYS = ("light", "heavy")
MOST_STEPS, MOST_LIVENESS_SECONDS = 3, 1.0
WATCH_SECONDS, PATIENCE_SECONDS = 10, 60
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"

Body = dict[str, Any]


def text(tokens: int, **more: Any) -> Body:
    return {"prompt": random.choices(range(110, 30_000), k=tokens), "ignore_eos": True} | more


def structured(objects: int, optional: int, name: str = "p") -> Body:
    inner = {"properties": {f"{name}{index}": {"const": 0} for index in range(optional)}}
    schema = {"type": "object", "properties": {f"o{index}": inner for index in range(objects)}}
    return {
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 1,
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
    }


class Neighbour(NamedTuple):
    bodies: list[Body]
    refused: int = 0
    """How many of them are past a limit."""
    key: str = KEYS[0]
    """By default the small request's own, which is the harder case."""
    small: Callable[[], Body] = lambda: text(16, max_tokens=1)
    seconds: float = WATCH_SECONDS


def neighbours() -> dict[str, Neighbour]:
    echo = {"echo": True, "logprobs": 20, "max_tokens": 1}
    schemas = [structured(1, 3000)] * 4 + [structured(8, 1000, name) for name in "abcd"]
    # As one request of 200 prompts, since as many connections would stall this client itself.
    backlog = text(0, max_tokens=500, prompt=[text(128)["prompt"] for _ in range(200)])
    return {
        "many choices": Neighbour([text(16, n=64, max_tokens=4000)]),
        "the same, priority -1": Neighbour([text(16, n=64, max_tokens=4000, priority=-1)]),
        "a long prompt": Neighbour([text(4000, max_tokens=1)]),
        "another key's backlog": Neighbour([backlog], key=KEYS[1]),
        "its own key's backlog": Neighbour([backlog]),
        "a huge echo answer": Neighbour(
            [text(8000, n=128, **echo), text(500, n=64, **echo)], refused=1, seconds=PATIENCE_SECONDS
        ),
        "costly schemas": Neighbour(schemas, refused=4, small=lambda: structured(1, 2)),
    }


class Watch:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http
        self._steps: list[tuple[float, float]] = []
        """When each chunk of the clock's stream came, and the seconds that it took for each token."""
        self._liveness = 0.0

    async def beside(self, neighbour: Neighbour) -> tuple[float, float, float]:
        """The slowest small request in steps and in seconds, and the slowest liveness check."""
        # A step that holds the small prompt is never shorter than the one in which it is alone.
        alone = min([await self._timed(neighbour.small()) for _ in range(3)])
        background = [asyncio.create_task(each) for each in (self._keep_time(), self._check_liveness())]
        await self._more_chunks()
        heavy = [asyncio.create_task(self._send(body, neighbour.key)) for body in neighbour.bodies]
        deadline, waits = time.perf_counter() + neighbour.seconds, []
        await asyncio.sleep(1)
        while not waits or (time.perf_counter() < deadline and not all(each.done() for each in heavy)):
            waits.append((time.perf_counter(), await self._timed(neighbour.small())))
            await asyncio.sleep(random.uniform(0.1, 0.4))
        await self._more_chunks()
        statuses = [each.result() for each in heavy if each.done()]
        if [each for each in statuses if each != 200] != [400] * neighbour.refused:
            raise RuntimeError(
                f"{neighbour.refused} should have been refused, but the statuses were {statuses}"
            )
        for each in background + heavy:
            if not each.cancel():
                each.result()
        await asyncio.wait(background + heavy)
        steps = max(wait / max(alone, self._step_seconds(sent, sent + wait)) for sent, wait in waits)
        return steps, max(wait for _, wait in waits), self._liveness

    def _step_seconds(self, start: float, end: float) -> float:
        """From the chunks in that time and two on either side, so that a stall does not pass for a step."""
        first, last = (sum(came < moment for came, _ in self._steps) for moment in (start, end))
        return statistics.median_high(seconds for _, seconds in self._steps[max(0, first - 2) : last + 3])

    async def _send(self, body: Body, key: str) -> int:
        path = COMPLETIONS if "prompt" in body else CHAT
        async with self._http.stream("POST", path, json=body, headers=_bearer(key)) as response:
            async for _ in response.aiter_raw():
                pass
        return response.status_code

    async def _timed(self, body: Body) -> float:
        sent = time.perf_counter()
        try:
            status = await asyncio.wait_for(self._send(body, KEYS[0]), PATIENCE_SECONDS)
        except TimeoutError:
            return math.inf
        if status != 200:
            raise RuntimeError(f"the small request got status {status}")
        return time.perf_counter() - sent

    async def _keep_time(self) -> None:
        body, before = text(16, max_tokens=8000, stream=True, logprobs=0), time.perf_counter()
        async with self._http.stream("POST", COMPLETIONS, json=body, headers=_bearer(KEYS[0])) as response:
            async for line in response.raise_for_status().aiter_lines():
                if line.startswith("data: {"):
                    tokens, now = (
                        json.loads(line[6:])["choices"][0]["logprobs"]["tokens"],
                        time.perf_counter(),
                    )
                    self._steps.append((now, (now - before) / len(tokens)))
                    before = now

    async def _more_chunks(self) -> None:
        wanted, deadline = len(self._steps) + 3, time.perf_counter() + PATIENCE_SECONDS
        while len(self._steps) < wanted:
            if time.perf_counter() > deadline:
                raise RuntimeError("the running stream has frozen")
            await asyncio.sleep(0.05)

    async def _check_liveness(self) -> None:
        while True:
            sent = time.perf_counter()
            (await self._http.get("/health/live")).raise_for_status()
            self._liveness = max(self._liveness, time.perf_counter() - sent)
            await asyncio.sleep(0.1)


def _bearer(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


async def report(url: str, name: str, neighbour: Neighbour) -> bool:
    """Prints a line, and says whether both bars were met."""
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=url, timeout=None, limits=limits, trust_env=False) as http:
        steps, seconds, liveness = await Watch(http).beside(neighbour)
    met = steps <= MOST_STEPS and liveness <= MOST_LIVENESS_SECONDS
    print(
        f"{name:<22} first token {steps:.1f} steps (bar: {MOST_STEPS}), {seconds:.2f} s; "
        f"liveness {liveness:.2f} s (bar: {MOST_LIVENESS_SECONDS:g}){'' if met else '  MISSED'}",
        flush=True,
    )
    return met
