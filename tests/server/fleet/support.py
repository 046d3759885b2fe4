import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.server.gateway.support import events
from tests.support.serving import wait_for

VARIANT = "x-upwell-variant"
SPARE_EOS = range(200, 259)


def complete(http, url, prompt="a", **fields):
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True} | fields
    return http.post(f"{url}/v1/completions", json=body)


def chat(http, url, content="a", **fields):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4, "ignore_eos": True} | fields
    return http.post(f"{url}/v1/chat/completions", json=body)


def variant_of(response):
    """Fails unless the answer is whole, streamed or not."""
    assert response.status_code == 200, response.text
    last = [event for event in events(response.text) if event != "[DONE]"][-1]
    assert last["choices"][0]["finish_reason"] == "length", response.text
    return response.headers[VARIANT]


@contextlib.contextmanager
def traffic(ask, clients=2):
    """Calls `ask(n)` without pause. Yields the growing list of results, and raises what any call raised."""
    results, over = [], threading.Event()

    def keep_asking():
        while not over.is_set():
            results.append(ask(len(results)))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(keep_asking) for _ in range(clients)]
        try:
            yield results
        finally:
            over.set()
            for each in running:
                each.result()


def process_of(server, word):
    def find():
        for process in server.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if word in " ".join(process.cmdline()[:4]):
                    return process

    return wait_for(find)


@contextlib.contextmanager
def frozen(server):
    """Its connections stay open, and it answers nothing."""
    triton = process_of(server, "bin/tritonserver")
    triton.suspend()
    try:
        yield
    finally:
        triton.resume()


@contextlib.contextmanager
def without_chat(server):
    """It passes its health checks, and fails every chat request."""
    server.unload("chat")
    try:
        yield
    finally:
        server.load("chat")
