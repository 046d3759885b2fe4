"""Calls one of a Triton server's LLMs, or one of that LLM's adapters, as `ModelClient` calls the first."""

import copy
import hashlib
import json
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any, cast

from upwell_client import Completion, InvalidArgument
from upwell_client.protocol import Codec, Exchange, Inputs
from upwell_engine.request import Request, SamplingParams
from upwell_server.chat.scopes import SHARED_PREFIX
from upwell_server.chat.store import RESPONSE_PREFIX
from upwell_server.model_client import ModelClient
from upwell_server.triton.packaged import QUESTION, SERVED_NAME


async def is_named_llm(client: ModelClient, model: str, timeout: float | None = None) -> bool:
    inputs = {each["name"] for each in (await client.metadata(model, timeout=timeout))["inputs"]}
    return {QUESTION, "messages", "sampling_parameters"} <= inputs


async def named_llms(client: ModelClient, timeout: float | None = None) -> list[str]:
    """The Triton models that each serve a whole LLM."""
    return [
        name for name in await client.models(timeout=timeout) if await is_named_llm(client, name, timeout)
    ]


async def served_name(client: ModelClient, model: str, timeout: float | None = None) -> str | None:
    """The name by which `upwell serve` was given an exported model."""
    return (await client._transport.call(client._codec.config(model), timeout)).parameters.get(SERVED_NAME)


class LlmClient(ModelClient):
    """It borrows `client`'s connections, so it costs next to nothing, and needs no closing.

    `model` is the Triton model, or None for `llm`, `chat` and the rest. Each LLM and each adapter has
    conversations of its own, unless they are `shared` through Redis.
    """

    def __init__(
        self, client: ModelClient, model: str | None, adapter: str | None = None, shared: bool = False
    ) -> None:
        vars(self).update(vars(client))
        self._model, self._adapter = model, adapter
        self._codec = cast(Codec, _Redirected(client._codec, model, adapter, shared))

    def send(
        self, request: Request, stream: bool = False, session_id: str | None = None
    ) -> AsyncGenerator[Completion, None]:
        if self._adapter:
            request = copy.copy(request)
            request.params = replace(request.params, lora_name=self._adapter)
        return super().send(request, stream, session_id)

    async def info(self, model: str | None = None, *, timeout: float | None = None) -> dict[str, Any]:
        return await super().info(model or self._model, timeout=timeout)

    async def tokenize(self, text: str) -> list[int]:
        if not self._model:
            return await super().tokenize(text)
        request = Request("", text, SamplingParams(), tokenize_only=True)
        return Completion.join([chunk async for chunk in self.send(request)]).token_ids

    async def detokenize(self, ids: list[int]) -> str:
        return (await self._ask({"decode": [ids]}))[0] if self._model else await super().detokenize(ids)

    async def spell(self, sequences: list[list[int]]) -> list[str]:
        if not self._model:
            return await super().spell(sequences)
        return await self._ask({"decode": sequences, "skip_special_tokens": False})

    async def _ask(self, question: dict[str, Any], timeout: float | None = None) -> Any:
        exchange = self._codec.generate("llm", {QUESTION: json.dumps(question)})
        for outputs in [each async for each in self._transport.stream(exchange, timeout)]:
            if outputs:
                return json.loads(outputs["text_output"][0])
        raise InvalidArgument(f"{self._model} gave no answer, so it is not one of Upwell's LLMs")


class _Redirected:
    def __init__(self, codec: Codec, model: str | None, adapter: str | None, shared: bool) -> None:
        self._codec, self._model, self._adapter, self._shared = codec, model, adapter, shared

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codec, name)

    def generate(self, model: str, inputs: Inputs) -> Exchange:
        if isinstance(id := inputs.get("session_id"), str) and not id.startswith(RESPONSE_PREFIX):
            inputs = inputs | {"session_id": self._scoped(id)}
        return self._codec.generate(self._model or model, inputs)

    def _scoped(self, id: str) -> str:
        if self._shared:
            return SHARED_PREFIX + id if self._model else id
        if self._adapter:
            return f"upwell/adapter/{hashlib.sha256(self._adapter.encode()).hexdigest()[:32]}/{id}"
        return id
