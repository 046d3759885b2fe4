"""Streams through each of a server's three doors, and good ones to run beside a fault."""

import contextlib
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.model_repository.wire import HTTP
from upwell_client import Client, UpwellError

DOORS = ("grpc", "http", "gateway")
CONTEXT = 200_000
ENDLESS = CONTEXT - 1
"""Tokens that take the tiny model a minute or more."""
WATCHDOG_SECONDS = 4
MAX_ANSWER_TOKENS = 63_000


def stream(server, door, max_tokens, **params):
    """Yields greedy text, reading no further than it is asked to. Raises UpwellError."""
    params |= {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    if door == "gateway":
        yield from gateway_stream(server.gateway_url, **params)
        return
    with Client(getattr(server, f"{door}_url")) as client:
        yield from (chunk.text for chunk in client.stream("a", timeout=120, **params))


def gateway_stream(url, **params):
    body = {"prompt": "a", "stream": True, "temperature": 0, "ignore_eos": True} | params
    with HTTP.stream("POST", f"{url}/v1/completions", json=body) as response:
        for line in filter(None, response.iter_lines()):
            if line == "data: [DONE]":
                return
            event = json.loads(line.removeprefix("data: "))
            if "error" in event:
                raise UpwellError(f"{response.status_code}: {event['error']['message']}")
            yield event["choices"][0]["text"]
    raise AssertionError("the stream ended with neither [DONE] nor an error")


def begun(chunks):
    """The same stream, once its first text has come."""
    first = next(chunks)

    def whole():
        with contextlib.closing(chunks):
            yield ""
            yield first
            yield from chunks

    next(started := whole())
    return started


def answer(server, max_tokens=32, door="grpc"):
    return "".join(stream(server, door, max_tokens))


def error_of(chunks):
    try:
        count = sum(1 for _ in chunks)
    except UpwellError as error:
        return str(error)
    raise AssertionError(f"the stream ended well, after {count} chunks")


def health(url):
    """The statuses of readiness and liveness."""
    return tuple(HTTP.get(f"{url}/health/{probe}").status_code for probe in ("ready", "live"))


@contextlib.contextmanager
def good_streams(server):
    """Streams through each door in turn during the block, and once after. Every answer must be right."""
    expected, done = answer(server), threading.Event()

    def keep_asking():
        for door in itertools.cycle(DOORS):
            assert answer(server, door=door) == expected
            if done.wait(0.05):
                return

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            yield
        finally:
            done.set()
        asking.result()
    assert answer(server) == expected
