"""The two kinds of server that can be measured."""

import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any

import aiohttp

from upwell_client import AsyncClient, Unreachable
from upwell_client.http_codec import EventSplitter
from upwell_server.bench.measurement import Timing
from upwell_server.bench.workloads import SAMPLING, TOKEN_LIMIT, Ask, BenchError


class TritonTarget:
    def __init__(self, client: AsyncClient, info: dict[str, Any]) -> None:
        self._client = client
        self.model: str = info["model"]
        self.vocab_size: int = info["vocab_size"]

    async def send(self, ask: Ask) -> Timing:
        sent = time.perf_counter()
        first, prompt_tokens, new_tokens = None, 0, 0
        async for chunk in self._client.stream(ask.prompt, max_tokens=ask.new_tokens, **SAMPLING):
            prompt_tokens = chunk.num_input_tokens
            new_tokens += len(chunk.token_ids)
            if first is None and new_tokens:
                first = time.perf_counter() - sent
        return Timing(first, time.perf_counter() - sent, prompt_tokens, new_tokens)


class OpenAITarget:
    vocab_size = TOKEN_LIMIT

    def __init__(self, session: aiohttp.ClientSession, base_url: str, model: str) -> None:
        self._session = session
        self._url = f"{base_url}/completions"
        self.model = model

    async def send(self, ask: Ask) -> Timing:
        body = SAMPLING | {
            "model": self.model,
            "prompt": ask.prompt,
            "max_tokens": ask.new_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent = time.perf_counter()
        first, usage, events = None, None, EventSplitter()
        async with self._session.post(self._url, json=body, allow_redirects=False) as response:
            await _require_success(response)
            while received := await response.content.readany():
                for payload in events.feed(received):
                    event = (
                        {} if payload.strip() == b"[DONE]" else json.loads(payload.decode(errors="replace"))
                    )
                    if event.get("error"):
                        raise BenchError(f"{self._url} failed a request: {event['error']}")
                    if first is None and event.get("choices"):
                        first = time.perf_counter() - sent
                    usage = event.get("usage") or usage
        if not usage:
            raise BenchError(f"{self._url} streamed no `usage`, so its token counts cannot be checked")
        return Timing(first, time.perf_counter() - sent, usage["prompt_tokens"], usage["completion_tokens"])


@asynccontextmanager
async def connect(
    url: str, model: str | None = None, api_key: str | None = None, timeout: float | None = None
) -> AsyncIterator[TritonTarget | OpenAITarget]:
    """A URL that ends in /v1 or /v1/completions is OpenAI-style. Any other is Upwell's Triton server."""
    base_url = url.rstrip("/").removesuffix("/completions")
    if not base_url.endswith("/v1"):
        if model:
            raise BenchError(
                "--model needs an OpenAI-style URL, ending in /v1: a Triton server holds one LLM"
            )
        async with AsyncClient(url, timeout=timeout) as client:
            try:
                info = await client.info()
            except Unreachable as error:
                raise BenchError(f"{error} (the URL of an OpenAI-style server must end in /v1)") from None
            yield TritonTarget(client, info)
        return
    async with aiohttp.ClientSession(
        # Some servers close a connection after a stream without notice, failing its next request.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=10),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        try:
            yield OpenAITarget(session, base_url, model or await _first_model(session, base_url))
        except aiohttp.ClientError as error:
            raise BenchError(f"no answer from {base_url}: {error}") from None
        except TimeoutError:
            raise BenchError(f"{base_url} did not finish a request within {timeout} s") from None
        except json.JSONDecodeError as error:
            raise BenchError(f"{base_url} sent something other than JSON: {error.doc:.100}") from None


async def _first_model(session: aiohttp.ClientSession, base_url: str) -> str:
    async with session.get(f"{base_url}/models", allow_redirects=False) as response:
        await _require_success(response)
        try:
            return str((await response.json(content_type=None))["data"][0]["id"])
        except (LookupError, TypeError):
            raise BenchError(f"{response.url} lists no model; name one with --model") from None


async def _require_success(response: aiohttp.ClientResponse) -> None:
    if response.status != HTTPStatus.OK:
        said = " ".join((await response.text(errors="replace")).split())
        raise BenchError(f"{response.url} answered {response.status}: {said:.300}")
