"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Self

import numpy as np

from upwell_client import exported, generation, plans
from upwell_client.generation import Messages, Prompt
from upwell_client.protocol import DEFAULT_URL, AsyncTransport, Inputs, Outputs, checked_timeout, is_grpc
from upwell_client.results import Classification, Completion, Embeddings, Ranked

LARGE_MESSAGES = 2**22


class AsyncClient:
    """`Client`'s calls as coroutines and asynchronous generators, for use in one event loop.

    Cancelling a task, or closing a stream, cancels its request on the server.
    """

    def __init__(self, url: str = DEFAULT_URL, *, timeout: float | None = None) -> None:
        self.url = url
        self._timeout = checked_timeout(timeout)
        self._transport = transport_for(url)
        self._codec = self._transport.codec

    async def generate(
        self, prompt: Prompt, *, model: str = "llm", timeout: float | None = None, **sampling: Any
    ) -> Completion:
        return await self._whole(model, generation.prompt_inputs(prompt, sampling), sampling, timeout)

    def stream(
        self, prompt: Prompt, *, model: str = "llm", timeout: float | None = None, **sampling: Any
    ) -> AsyncGenerator[Completion, None]:
        return self._chunks(model, generation.prompt_inputs(prompt, sampling), sampling, timeout, stream=True)

    async def chat(
        self, messages: Messages, *, model: str = "chat", timeout: float | None = None, **options: Any
    ) -> Completion:
        return await self._whole(model, generation.chat_inputs(messages, options), options, timeout)

    def stream_chat(
        self, messages: Messages, *, model: str = "chat", timeout: float | None = None, **options: Any
    ) -> AsyncGenerator[Completion, None]:
        return self._chunks(model, generation.chat_inputs(messages, options), options, timeout, stream=True)

    async def read_session(self, session_id: str, **options: Any) -> list[dict[str, Any]]:
        return generation.read_json(await self._act_on_session(session_id, "read", **options))

    async def reset_session(self, session_id: str, **options: Any) -> None:
        await self._act_on_session(session_id, "reset", **options)

    async def delete_session(self, session_id: str, **options: Any) -> None:
        await self._act_on_session(session_id, "delete", **options)

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, np.ndarray],
        *,
        outputs: Sequence[str] | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> dict[str, np.ndarray]:
        return await self._run(plans.infer(self._codec, model, inputs, outputs, version), timeout)

    async def classify(
        self, model: str, texts: exported.Classifiable, *, timeout: float | None = None
    ) -> list[Classification]:
        return await self._run(exported.classify(self._codec, model, texts), timeout)

    async def embed(
        self,
        model: str,
        texts: Sequence[str],
        *,
        prompt_name: str | None = None,
        truncate: bool = True,
        timeout: float | None = None,
    ) -> Embeddings:
        return await self._run(exported.embed(self._codec, model, texts, prompt_name, truncate), timeout)

    async def rerank(
        self,
        model: str,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = True,
        timeout: float | None = None,
    ) -> list[Ranked]:
        plan = exported.rerank(self._codec, model, query, documents, top_n, prompt_name, truncate)
        return await self._run(plan, timeout)

    async def is_ready(self, model: str | None = None, *, timeout: float | None = None) -> bool:
        return await self._run(plans.is_ready(self._codec, model), timeout)

    async def models(self, *, timeout: float | None = None) -> list[str]:
        return await self._run(plans.models(self._codec), timeout)

    async def metadata(self, model: str, *, timeout: float | None = None) -> dict[str, Any]:
        return await self._run(plans.metadata(self._codec, model), timeout)

    async def info(self, model: str | None = None, *, timeout: float | None = None) -> dict[str, Any]:
        if model is None:
            return await self._run(plans.info(self._codec), timeout)
        exchange = self._codec.generate(model, generation.INFO_INPUTS)
        responses = self._transport.stream(exchange, checked_timeout(timeout) or self._timeout)
        return generation.read_json([outputs async for outputs in responses])

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, plan: plans.Plan[plans.Result], timeout: float | None) -> plans.Result:
        return await plans.run_async(plan, self._transport, checked_timeout(timeout) or self._timeout)

    async def _act_on_session(
        self, session_id: str, action: str, model: str = "chat", tenant: str | None = None
    ) -> list[Outputs]:
        exchange = self._codec.generate(model, generation.session_inputs(session_id, action, tenant))
        return [outputs async for outputs in self._transport.stream(exchange, self._timeout)]

    async def _whole(
        self, model: str, inputs: Inputs, sampling: dict[str, Any], timeout: float | None
    ) -> Completion:
        stream = self._codec.must_stream_to_cancel
        async with aclosing(self._chunks(model, inputs, sampling, timeout, stream)) as chunks:
            return Completion.join([chunk async for chunk in chunks])

    async def _chunks(
        self, model: str, inputs: Inputs, sampling: dict[str, Any], timeout: float | None, stream: bool
    ) -> AsyncGenerator[Completion, None]:
        timeout = checked_timeout(timeout) or self._timeout
        inputs = inputs | generation.sampling_inputs(sampling, timeout, stream)
        if "image" in inputs or len(str(inputs.get("messages", ""))) > LARGE_MESSAGES:
            # Images are copied several times, and other streams get their turn in between.
            exchange = await asyncio.to_thread(self._codec.generate, model, inputs)
        else:
            exchange = self._codec.generate(model, inputs)
        reader = generation.ChunkReader()
        async with aclosing(self._transport.stream(exchange, timeout)) as responses:
            async for outputs in responses:
                if outputs:
                    yield await reader.read_async(outputs)
        reader.end()


def transport_for(url: str) -> AsyncTransport:
    if is_grpc(url):
        from upwell_client.grpc_transport import AsyncGrpcTransport

        return AsyncGrpcTransport(url)
    from upwell_client.http_async import AsyncHttpTransport

    return AsyncHttpTransport(url)
