import asyncio
import contextlib
import json
import os
import socket
import subprocess
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import openai
import uvicorn

from tests.support.serving import UPWELL, free_ports, read_metric, wait_for
from upwell_client import Choice, Completion, Logprob
from upwell_server.gateway.config import FleetConfig
from upwell_server.gateway.http.app import create_app
from upwell_server.gateway.keys import Keys
from upwell_server.gateway.settings import GatewaySettings

ALICE, BOB = "sk-alice-7f3a", "sk-bob-91c2"
SMALL = "small"
ENDLESS_CONTEXT = 200_000
ENDLESS = {"prompt": "a", "max_tokens": ENDLESS_CONTEXT, "ignore_eos": True}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEEK = "Monday, Tuesday, Wednesday,"
BOOLEAN_SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "enum": ["Paris", "Köln"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def tool_history(arguments):
    """SmolLM2 was not trained to call tools, but it copies an example."""
    question = {"role": "user", "content": "Weather in Paris?"}
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [question, {"role": "assistant", "tool_calls": [call]}] * 3 + [question]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def openai_client(url, key="unused"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120)


def events(text):
    lines = [line.removeprefix("data: ") for line in text.split("\n") if line]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def named_events(text):
    """Each event's name must be its type."""
    frames = [frame.split("\n") for frame in text.removesuffix("\n\n").split("\n\n")]
    found = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {each['type']}" for each in found]
    return found


def gateway_metric(http, url, name, **labels):
    return read_metric(http.get(f"{url}/metrics").text, name, **labels)


@contextlib.contextmanager
def unread_request(url, path, body, *, length=None):
    """Sends a request on a socket with a small buffer, and leaves when the block ends."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length or len(data)}\r\n\r\n"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", urlsplit(url).port))
        connection.sendall(head.encode() + data)
        yield connection


@contextlib.contextmanager
def gateway(*arguments, env=None, port=None, command=UPWELL):
    """Runs `upwell gateway ARGUMENTS` on a free loopback port."""
    port = port or free_ports(1)[0]
    with tempfile.NamedTemporaryFile() as file:
        command = [*command, "gateway", f"--port={port}", *map(str, arguments)]
        process = subprocess.Popen(command, env=os.environ | (env or {}), stdout=file, stderr=file)
        log = Path(file.name).read_text
        try:
            wait_for(lambda: process.poll() is not None or "listening" in log())
            assert process.poll() is None, log()
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}", process=process, log=log)
        finally:
            process.kill()
            process.wait()
            print(log())


@contextlib.asynccontextmanager
async def gateway_in_process(url, **settings):
    app = create_app(FleetConfig.of_urls([url]), GatewaySettings(**settings), Keys(None))
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://gateway") as http,
    ):
        yield http


class Script:
    """Stands in for a gateway's servers. It answers with `chunks`, and keeps what it was `asked`."""

    def __init__(self):
        self.info = {"model": SMALL, "max_model_len": 8192, "max_num_seqs": 8, "max_answer_tokens": 2**20}
        self.chunks, self.asked = [chunk("Hi", "stop")], []
        self.stored, self.open = {}, 0
        self.gate = True
        """While it is false, no chunk comes."""

    async def describe(self, model):
        return self.info

    async def generate(self, request):
        self.asked.append(request)
        self.open += 1
        try:
            while not self.gate:
                await asyncio.sleep(0.01)
            for each in self.chunks if request.stream else [Completion.join(self.chunks)]:
                if isinstance(each, Exception):
                    raise each
                yield each
        finally:
            self.open -= 1

    async def store_response(self, model, id, messages):
        self.stored[id] = json.dumps(messages)
        return True

    async def stored_response(self, model, id):
        return json.loads(self.stored.get(id, "[]"))


def chunk(text="", finish_reason=None, token_bytes=None, **more):
    """One token, after a prompt of 5, of which 2 were cached."""
    scores = token_bytes and [[Logprob(7, -1.0, 1, token_bytes.decode(errors="replace"), token_bytes)]]
    return Completion([Choice(0, text, [7], finish_reason, scores, **more)], 5, num_cached_tokens=2)


@contextlib.contextmanager
def scripted_gateway():
    """The real HTTP stack, on a thread of this process. Yields its URL, and a maker of its `Script`."""
    app, (port,) = create_app(FleetConfig.of_urls([nowhere()]), GatewaySettings(), Keys(None)), free_ports(1)

    def new_script():
        script = Script()
        for name in ("describe", "generate", "store_response", "stored_response"):
            setattr(app.state.gateway, name, getattr(script, name))
        return script

    server = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None, ws="none", loop="asyncio"))
    (thread := threading.Thread(target=server.run)).start()
    try:
        wait_for(lambda: server.started)
        yield f"http://127.0.0.1:{port}", new_script
    finally:
        server.should_exit = True
        thread.join()


def nowhere():
    return f"grpc://127.0.0.1:{free_ports(1)[0]}"
