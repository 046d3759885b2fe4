"""What the soak sends. Any request can take any route, and its seed alone decides its answer."""

import asyncio
import contextlib
import json
import random
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import numpy as np

from tests.support.pictures import image_part, png
from upwell_client import AsyncClient, Completion, InvalidArgument

MODEL, HYBRID = "soak", "hybrid"
ADAPTERS, REPLACED = ("left", "right"), "replaced"
CONTEXT = 512
SHARED_PREFIX = "The harbour has a stone pier and good shelter from the north. " * 2
WORDS = ["tide", "anchor", "fog", "café", "猫", "🙂", "keel", "seven", "north", "rope"]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TOOL = {"name": "check", "parameters": SCHEMA}

FEATURES: dict[str, dict[str, Any]] = {
    "sampled": {"top_k": 40, "top_p": 0.9},
    # Greedy text repeats itself, which is what n-gram speculation needs.
    "greedy": {"temperature": 0},
    "choices": {"n": 4, "frequency_penalty": 0.5},
    "beams": {"num_beams": 3, "n": 2},
    "logprobs": {"logprobs": 3, "prompt_logprobs": 1},
    "schema": {"structured_outputs": {"json": SCHEMA}},
    "regex": {"structured_outputs": {"regex": "[a-z]{5,20}"}},
    "stops": {"stop": ["e", "tt"], "min_tokens": 2, "bad_words": ["a"], "logit_bias": {"70": 2}},
    "urgent": {"priority": -2, "repetition_penalty": 1.2},
    "patient": {"priority": 1, "min_p": 0.05},
}


@dataclass(frozen=True)
class Ask:
    prompt: str
    sampling: dict[str, Any]
    stream: bool
    seed: int

    @classmethod
    def of(cls, seed: int) -> "Ask":
        """Consecutive seeds cover every feature."""
        rng = random.Random(seed)
        prompt = rng.choice(["", SHARED_PREFIX]) + " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
        feature = list(FEATURES.values())[seed % len(FEATURES)]
        sampling = {"seed": seed, "temperature": 1.0, "max_tokens": rng.randint(8, 48)} | feature
        return cls(prompt, sampling, stream=rng.random() < 0.6, seed=seed)

    def endless(self) -> "Ask":
        """More than the KV pool holds, so it is still running, or preempted, when its client leaves."""
        return replace(self, sampling={"max_tokens": CONTEXT, "ignore_eos": True, "n": 8, "temperature": 1.0})

    def spoilt(self, rng: random.Random) -> "Ask":
        if rng.random() < 0.3:
            return replace(self, prompt="too long " * CONTEXT)
        fault = rng.choice([{"temperature": -1}, {"stop": [""]}, {"top_k": "many"}])
        return replace(self, sampling=self.sampling | fault)

    def with_adapter(self, name: str) -> "Ask":
        return replace(self, sampling=self.sampling | {"lora_name": name})

    def only(self, *names: str) -> dict[str, Any]:
        return {
            name: self.sampling[name]
            for name in ("seed", "temperature", "top_k", "stop", *names)
            if name in self.sampling
        }

    def without(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in self.sampling.items() if name not in names}


class Link:
    """Connections to one server. A refusal, on any of them, raises InvalidArgument."""

    def __init__(self, server: Any) -> None:
        self.server = server
        self.clients = {"grpc": AsyncClient(server.grpc_url), "http": AsyncClient(server.http_url)}
        # The gateway closes a connection that has idled for 5 s, which a request must not race.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        self._session = aiohttp.ClientSession(connector=connector, read_bufsize=2**22)

    async def aclose(self) -> None:
        await asyncio.gather(self._session.close(), *(each.close() for each in self.clients.values()))

    def gateway(self, path: str, body: Any, method: str = "POST") -> AsyncIterator[Any]:
        return self.events(self.server.gateway_url + path, body, method)

    async def events(self, url: str, body: Any, method: str = "POST") -> AsyncIterator[Any]:
        """A whole answer is one event. Bytes are sent as they are."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        async with self._session.request(method, url, data=data) as response:
            if response.status >= 400:
                text = await response.text()
                # Triton's generate routes give 400 whatever went wrong.
                is_refusal = response.status in (400, 422) and ("/v2/" not in url or "INVALID_ARG" in text)
                raise (InvalidArgument if is_refusal else RuntimeError)(f"{response.status} {text[:300]}")
            async for line in response.content:
                if (line := line.strip().removeprefix(b"data: ")) not in (b"", b"[DONE]"):
                    event = json.loads(line)
                    if isinstance(event, dict) and event.get("error"):
                        raise RuntimeError(event["error"])
                    yield event


def _texts(*texts: str) -> np.ndarray:
    return np.array([text.encode() for text in texts], object)


async def _joined(chunks: Any) -> Completion:
    async with contextlib.aclosing(chunks):
        return Completion.join([chunk async for chunk in chunks])


async def llm(protocol: str, link: Link, ask: Ask, **options: Any) -> Any:
    client = link.clients[protocol]
    if ask.stream:
        return await _joined(client.stream(ask.prompt, **ask.sampling, **options))
    return await client.generate(ask.prompt, **ask.sampling, **options)


async def adapter(link: Link, ask: Ask) -> Any:
    return await llm("grpc", link, ask.with_adapter(ADAPTERS[ask.seed % 2]))


async def replaced_adapter(link: Link, ask: Ask) -> None:
    """Its weights keep changing, so it has no one right answer."""
    await llm("grpc", link, ask.with_adapter(REPLACED))


async def hybrid(link: Link, ask: Ask) -> Any:
    return await llm("grpc", link, ask, model=HYBRID)


async def image(link: Link, ask: Ask) -> Any:
    return await llm("http", link, ask, model=HYBRID, images=[png(ask.seed, 16 + ask.seed % 48)])


async def llm_unary(protocol: str, link: Link, ask: Ask) -> Any:
    inputs = {"text_input": _texts(ask.prompt), "sampling_parameters": _texts(json.dumps(ask.sampling))}
    return (await link.clients[protocol].infer("llm_unary", inputs))["text_output"].tolist()


def _ensemble_inputs(ask: Ask) -> dict[str, np.ndarray]:
    limit = np.array([[ask.sampling["max_tokens"]]], np.int32)
    return {"max_tokens": limit, "sampling_parameters": _texts(json.dumps(ask.sampling))[None]}


async def ensemble(link: Link, ask: Ask) -> Any:
    body = {"text_input": ask.prompt, "stream": ask.stream, "max_tokens": ask.sampling["max_tokens"]}
    body["sampling_parameters"] = json.dumps(ask.sampling)
    texts: dict[int, str] = defaultdict(str)
    async for event in link.events(f"{link.server.http_url}/v2/models/ensemble/generate_stream", body):
        parts = event["text_output"]
        for index, part in enumerate([parts] if isinstance(parts, str) else parts):
            texts[event.get("sequence_index", index)] += part
    return texts


async def ensemble_unary(link: Link, ask: Ask) -> Any:
    inputs = _ensemble_inputs(ask) | {"text_input": _texts(ask.prompt)[None]}
    return (await link.clients["grpc"].infer("ensemble_unary", inputs))["text_output"].tolist()


async def steps(link: Link, ask: Ask) -> Any:
    client = link.clients["grpc"]
    ids = (await client.infer("preprocessing", {"QUERY": _texts(ask.prompt)[None]}))["INPUT_ID"]
    made = await client.infer("generation_unary", _ensemble_inputs(ask) | {"input_ids": ids})
    inputs = {"TOKENS_BATCH": made["output_ids"], "SEQUENCE_LENGTH": made["sequence_length"]}
    return (await client.infer("postprocessing", inputs))["OUTPUT"].tolist()


async def chat_session(protocol: str, link: Link, ask: Ask) -> Any:
    """A session that is left half-way expires."""
    client, session = link.clients[protocol], uuid.uuid4().hex
    options = ask.without("n") | {"session_id": session}
    turns = [await _joined(client.stream_chat(ask.prompt, **options)), await client.chat("And?", **options)]
    stored = await client.read_session(session)
    await client.delete_session(session)
    return turns, stored


async def _openai(link: Link, path: str, body: dict[str, Any]) -> Any:
    texts: dict[int, str] = defaultdict(str)
    reasons = {}
    async for event in link.gateway(path, {"model": MODEL} | body):
        for choice in event["choices"]:
            said = choice.get("message") or choice.get("delta") or {}
            texts[choice["index"]] += choice.get("text") or said.get("content") or ""
            for call in said.get("tool_calls") or []:
                texts[choice["index"]] += "".join(filter(None, call["function"].values()))
            reasons[choice["index"]] = choice["finish_reason"]
    return texts, reasons


async def openai_completion(link: Link, ask: Ask) -> Any:
    body = ask.without("prompt_logprobs") | {"prompt": ask.prompt, "stream": ask.stream}
    return await _openai(link, "/v1/completions", body)


async def openai_chat(link: Link, ask: Ask, *parts: Any, **fields: Any) -> Any:
    body = ask.without("prompt_logprobs") | {"stream": ask.stream, "logprobs": "logprobs" in ask.sampling}
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": ask.prompt}]}]
    return await _openai(link, "/v1/chat/completions", body | {"messages": messages} | fields)


async def openai_adapter(link: Link, ask: Ask) -> Any:
    return await openai_chat(link, ask, model=ADAPTERS[ask.seed % 2])


async def openai_image(link: Link, ask: Ask) -> Any:
    return await openai_chat(link, ask, image_part(ask.seed), model=HYBRID)


async def openai_tools(link: Link, ask: Ask) -> Any:
    """Each fresh request has a grammar of its own."""
    tools = [{"type": "function", "function": TOOL | {"name": f"check{ask.seed}"}}]
    short = replace(ask, prompt=ask.prompt.removeprefix(SHARED_PREFIX), sampling=ask.only("max_tokens", "n"))
    return await openai_chat(link, short, tools=tools, tool_choice="required")


async def tgi(link: Link, ask: Ask) -> Any:
    parameters = ask.only("top_p") | {"max_new_tokens": ask.sampling["max_tokens"], "do_sample": True}
    path = "/generate_stream" if ask.stream else "/generate"
    events = [each async for each in link.gateway(path, {"inputs": ask.prompt, "parameters": parameters})]
    return events[-1]["generated_text"], [each.get("token") for each in events]


async def ollama(link: Link, ask: Ask) -> Any:
    options = ask.only("top_p", "min_p") | {"num_predict": ask.sampling["max_tokens"]}
    body = {"model": MODEL, "prompt": ask.prompt, "stream": ask.stream, "options": options}
    events = [each async for each in link.gateway("/api/generate", body)]
    return "".join(each["response"] for each in events), events[-1]["done_reason"]


async def conversation(link: Link, ask: Ask) -> Any:
    model = [MODEL, HYBRID][ask.seed % 2]
    body = ask.only("max_tokens") | {"message": ask.prompt, "stream": ask.stream, "model": model}
    events = [each async for each in link.gateway("/conversation", body)]
    path = f"/conversation/{events[0]['session_id']}?model={model}"
    (stored,) = [each async for each in link.gateway(path, None, "GET")]
    return "".join(each["text"] for each in events), stored["messages"]


async def classify(protocol: str, link: Link, ask: Ask) -> Any:
    results = await link.clients[protocol].classify("mood_text", [ask.prompt, ask.prompt[-5:]])
    return np.array([list(each.probabilities.values()) for each in results])


async def predict(link: Link, ask: Ask) -> Any:
    (ranked,) = [each async for each in link.gateway("/predict", {"inputs": ask.prompt, "model": "mood"})]
    return np.array([each["score"] for each in sorted(ranked, key=lambda each: each["label"])])


async def info(link: Link, ask: Ask) -> Any:
    return await link.clients["http"].info() | {"adapters": None}


Route = Callable[[Link, Ask], Awaitable[Any]]
GENERATING: dict[str, Route] = {
    **{
        f"{each.__name__} {protocol}": partial(each, protocol)
        for each in (llm, llm_unary, chat_session)
        for protocol in ("grpc", "http")
    },
    **{
        each.__name__: each
        for each in (
            ensemble,
            ensemble_unary,
            steps,
            openai_completion,
            openai_chat,
            adapter,
            replaced_adapter,
            openai_adapter,
            hybrid,
            image,
            openai_image,
            openai_tools,
            tgi,
            ollama,
            conversation,
        )
    },
}
ROUTES: dict[str, Route] = GENERATING | {
    "classify grpc": partial(classify, "grpc"),
    "classify http": partial(classify, "http"),
    "predict": predict,
    "info": info,
}


def same(answer: Any, quiet: Any) -> bool:
    """Exactly, logprobs included. Only an exported model's rounding depends on its batch."""
    return np.allclose(answer, quiet, rtol=0, atol=1e-4) if isinstance(quiet, np.ndarray) else answer == quiet


async def send_malformed(link: Link, rng: random.Random) -> None:
    """Bad input that is no `Ask`."""
    match rng.randrange(6):
        case 0:
            path = rng.choice(["/v1/completions", "/generate", "/api/chat"])
            [
                each
                async for each in link.gateway(path, b'{"prompt": "' + rng.randbytes(20).replace(b'"', b""))
            ]
        case 1:
            await link.clients["grpc"].generate("a", structured_outputs={"regex": "(unclosed"})
        case 2:
            await link.clients["http"].infer("mood", {"input_ids": np.array([[1, 10**6]])})
        case 3:
            await link.clients["grpc"].infer("llm_unary", {"text_input": np.array([b"\xff"], object)})
        case 4:
            await link.clients["grpc"].generate("a", lora_name=f"absent{rng.random()}")
        case 5:
            await link.clients["grpc"].generate("a", model=HYBRID, images=[png(rng.randrange(99))[:60]])


async def drop_connection(link: Link, rng: random.Random, ask: Ask) -> None:
    """Leaves in the middle of a body, with an answer unread, or with a gRPC stream open."""
    server = link.server
    if rng.random() < 0.25:
        async with AsyncClient(server.grpc_url) as client:
            stream = client.stream(ask.prompt, **ask.sampling)
            await anext(stream)
        await stream.aclose()
        return
    url, path, body = rng.choice(
        [
            (server.gateway_url, "/v1/completions", ask.sampling | {"prompt": ask.prompt}),
            (server.http_url, "/v2/models/llm/generate_stream", ask.sampling | {"text_input": ask.prompt}),
        ]
    )
    data = json.dumps(body | {"stream": True}).encode()
    _, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    try:
        writer.write(f"POST {path} HTTP/1.1\r\nHost: soak\r\nContent-Length: {len(data)}\r\n\r\n".encode())
        writer.write(data[: rng.choice([len(data) // 2, len(data)])])
        await asyncio.sleep(rng.uniform(0, 0.1))
    finally:
        writer.transport.abort()
