"""Ollama's dialect, under /api."""

import datetime
import hashlib
import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from time import perf_counter_ns, time
from typing import Annotated, Any, Literal

from pydantic import Field

from upwell_client import Completion, ToolCall
from upwell_engine.chat.messages import Chat
from upwell_engine.images import Image, read_images
from upwell_server.apis.common import fields, logprobs
from upwell_server.apis.common.dialect import (
    JSON_LINES,
    Dialect,
    Events,
    Route,
    Stream,
    encode_each,
    json_line,
)
from upwell_server.apis.common.embeddings import EmbeddingOptions
from upwell_server.apis.common.errors import invalid
from upwell_server.apis.common.fields import Body, JsonObject, Only
from upwell_server.apis.common.request import ApiRequest, sampling_params
from upwell_server.apis.common.service import DEFAULT_TAG, Catalog, Chunks, Info, Service, whole
from upwell_server.inline_images import aside

DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
API_VERSION = "0.14.0"
"""The release of Ollama whose API this is. Clients refuse a server that reports an older one."""


_Options: Any = fields.body_with(
    *DEFAULTS,
    "min_p",
    "typical_p",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "stop",
    repetition_penalty="repeat_penalty",
)


class Options(_Options):
    num_predict: Annotated[int, Field(ge=-2, le=fields.LARGEST_COUNT), fields.Whole] | None = None
    repeat_last_n: float | None = Field(None, description="0 turns `repeat_penalty` off.")
    num_ctx: float | None = Field(None, description="The context is always the server's.")

    mirostat: Annotated[Any, Only(0)] = None
    mirostat_eta: float | None = None
    mirostat_tau: float | None = None
    tfs_z: Annotated[Any, Only(1)] = None

    def options_given(self) -> dict[str, Any]:
        limit = self.num_predict if self.num_predict and self.num_predict > 0 else None
        return (
            super().options_given()
            | {"max_tokens": limit, "seed": None if self.seed == -1 else self.seed}
            | ({"repetition_penalty": 1.0} if self.repeat_last_n == 0 else {})
        )


class ModelBody(Body):
    model: fields.Name
    stream: bool | None = None
    options: Options | None = None
    format: Literal["", "json"] | JsonObject | None = None
    logprobs: bool | None = None
    top_logprobs: fields.LogprobCount | None = None
    keep_alive: float | str | None = Field(None, description="The model is always loaded.")
    think: bool | fields.Effort | None = None

    def template_options(self) -> dict[str, Any]:
        if isinstance(self.think, bool):
            return {"chat_template_kwargs": {"enable_thinking": self.think}}
        return self.given(reasoning_effort="think")


class GenerateBody(ModelBody):
    prompt: str | None = None
    system: str | None = None
    raw: bool | None = None
    images: fields.Images | None = None
    context: Annotated[Any, Only([])] = None
    suffix: Annotated[Any, Only("")] = None
    template: Annotated[Any, Only("")] = None


class ChatBody(ModelBody):
    messages: fields.ChatMessages | None = None
    tools: fields.Tools | None = None


class ShowBody(Body):
    model: fields.Name | None = None
    name: fields.Name | None = Field(None, description="The older name of `model`.")
    verbose: bool | None = None
    # Ollama's command line sends these, empty.
    options: Annotated[Any, Only({})] = None
    system: Annotated[Any, Only("")] = None
    template: Annotated[Any, Only("")] = None


class EmbedderBody(EmbeddingOptions):
    options: JsonObject | None = Field(None, description="None of them bears on an embedding.")
    keep_alive: float | str | None = Field(None, description="The model is always loaded.")


class EmbedBody(EmbedderBody):
    input: str | fields.AnyTexts | None = None
    truncate: bool | None = None


class EmbeddingsBody(EmbedderBody):
    prompt: str | None = None


class ReplyWriter:
    def __init__(self, body: ModelBody) -> None:
        self._body = body
        self._began = perf_counter_ns()
        self._prompt_duration: int | None = None
        self._prompt_tokens = self._new_tokens = 0
        self._finish_reason: str | None = "load"
        self._calls: list[ToolCall] = []

    async def watch(self, chunks: Chunks) -> Chunks:
        async for chunk in chunks:
            if self._prompt_duration is None:
                # The first chunk may hold the whole answer, so its tokens share the wait with the prompt's.
                read = chunk.num_input_tokens - chunk.num_cached_tokens
                waited = perf_counter_ns() - self._began
                self._prompt_duration = waited * read // max(1, read + len(chunk.token_ids))
            self._prompt_tokens, self._finish_reason = chunk.num_input_tokens, chunk.finish_reason
            self._new_tokens += len(chunk.token_ids)
            yield chunk

    async def part(self, chunk: Completion | None) -> JsonObject:
        part: JsonObject = {"model": self._body.model, "created_at": _date(time()), "done": False}
        text, thinking = (chunk.text, chunk.reasoning) if chunk else ("", "")
        thought = {"thinking": thinking} if thinking else {}
        if isinstance(self._body, GenerateBody):
            part |= {"response": text} | thought
        else:
            part["message"] = {"role": "assistant", "content": text} | thought
            if chunk and (calls := self._whole_calls(chunk)):
                part["message"]["tool_calls"] = calls
        if chunk and chunk.logprobs:
            part["logprobs"] = await logprobs.token_entries(chunk.logprobs, self._body.top_logprobs or 0)
        return part

    def _whole_calls(self, chunk: Completion) -> list[JsonObject]:
        """Arguments are an object here, so a call waits for its end. One that is cut short is left out."""
        for piece in chunk.choices[0].tool_calls:
            if piece.name is None:
                self._calls[-1].arguments += piece.arguments
            else:
                self._calls.append(replace(piece))
        calls = []
        while len(self._calls) > (0 if chunk.finish_reason else 1):
            call = self._calls.pop(0)
            with suppress(ValueError):
                function = {"index": call.index, "name": call.name, "arguments": json.loads(call.arguments)}
                calls.append({"id": f"call_{secrets.token_hex(12)}", "function": function})
        return calls

    async def last(self, chunk: Completion | None = None) -> JsonObject:
        total = perf_counter_ns() - self._began
        reading = total if self._prompt_duration is None else self._prompt_duration
        return await self.part(chunk) | {
            "done": True,
            "done_reason": "stop" if self._finish_reason == "tool_calls" else self._finish_reason,
            "total_duration": total,
            "load_duration": 0,
            "prompt_eval_count": self._prompt_tokens,
            "prompt_eval_duration": reading,
            "eval_count": self._new_tokens,
            "eval_duration": total - reading,
        }


async def generate(service: Service, body: GenerateBody) -> Any:
    if body.raw and body.system:
        raise invalid("system", "cannot go with raw, which skips the chat template")
    if body.images and body.raw and not body.prompt:
        raise invalid("prompt", "is required with raw and images")
    images = await aside(body.images, read_images, "images", body.images or [])
    if body.raw or not (body.prompt or images):
        return await _answer(service, body, body.prompt, images)
    system = [{"role": "system", "content": body.system}] if body.system else []
    said = {"role": "user", "content": body.prompt or "", "images": body.images}
    return await _answer(service, body, Chat([*system, said], **body.template_options()))


async def chat(service: Service, body: ChatBody) -> Any:
    # Ollama's library leaves out content that is empty.
    messages = [{"content": ""} | message for message in fields.as_dicts(body.messages)]
    tools = fields.as_dicts(body.tools)
    prompt = Chat(messages, tools, "auto" if tools else None, **body.template_options()) if messages else None
    return await _answer(service, body, prompt)


async def embed(service: Service, body: EmbedBody) -> JsonObject:
    began = perf_counter_ns()
    # With no input, Ollama loads the model. An unknown name must still fail.
    vectors, tokens, model = await body.embed(service, body.input or "a", truncate=body.truncate is not False)
    return {
        "model": body.model or model,
        "embeddings": await encode_each(row.tolist() for row in vectors) if body.input else [],
        "total_duration": perf_counter_ns() - began,
        "load_duration": 0,
        "prompt_eval_count": tokens if body.input else 0,
    }


async def embed_one(service: Service, body: EmbeddingsBody) -> JsonObject:
    (vector,) = (await body.embed(service, body.prompt or "a")).vectors
    return {"embedding": vector.tolist() if body.prompt else []}


async def list_loaded(service: Catalog) -> JsonObject:
    def entry(info: Info) -> JsonObject:
        name = info["model"] if ":" in info["model"] else info["model"] + DEFAULT_TAG
        return {
            "name": name,
            "model": name,
            "modified_at": _date(service.started),
            "size": 0,
            "digest": hashlib.sha256(info["revision"].encode()).hexdigest(),
            "details": _details(info),
            "context_length": info["max_model_len"],
        }

    return {"models": [entry(info) for info in await service.llms()]}


async def show(service: Catalog, body: ShowBody) -> JsonObject:
    if not (name := body.model or body.name):
        raise invalid("model", "is required")
    info = await service.describe(name)
    family = info["architecture"]
    return {
        "modified_at": _date(service.started),
        "parameters": "\n".join(
            f"{name.replace('repetition', 'repeat')} {value}" for name, value in _defaults(info).items()
        ),
        "details": _details(info),
        "model_info": {
            "general.architecture": family,
            "general.basename": info["model"],
            f"{family}.context_length": info["max_model_len"],
            f"{family}.vocab_size": info["vocab_size"],
        },
        "capabilities": ["completion", *info.get("capabilities", ())],
    }


async def version(service: Catalog) -> JsonObject:
    return {"version": API_VERSION}


async def _answer(
    service: Service, body: ModelBody, prompt: str | Chat | None, images: Sequence[Image] = ()
) -> Any:
    info, options = await service.describe(body.model), body.options or Options()
    sampling = _defaults(info) | options.options_given()
    sampling |= logprobs.requested(body.logprobs, body.top_logprobs)
    if body.format not in (None, ""):
        sampling["structured_outputs"] = (
            {"json_object": True} if body.format == "json" else {"json": body.format}
        )
    writer = ReplyWriter(body)
    if not prompt:
        # With nothing to answer, Ollama loads the model, or unloads it.
        if body.keep_alive in (0, "0", "0s", "0m", "0h"):
            raise invalid("keep_alive", "cannot unload the model, which stays for as long as the server runs")
        return await writer.last()
    # Even a whole answer reports the time of its first token.
    request = ApiRequest(prompt, sampling_params(sampling), images=images, model=info["model"], stream=True)
    chunks = service.generate(request)
    if body.stream is False:
        return await writer.last(await whole(writer.watch(chunks)))
    return Stream(chunks, _events(chunks, writer))


async def _events(chunks: Chunks, writer: ReplyWriter) -> Events:
    async for chunk in writer.watch(chunks):
        yield [await writer.part(chunk)]
    yield [await writer.last()]


def _defaults(info: Info) -> JsonObject:
    """A checkpoint's own come first, as a Modelfile's do."""
    return DEFAULTS | info.get("sampling_defaults", {})


def _details(info: Info) -> JsonObject:
    family = info["architecture"]
    return {
        "family": family,
        "families": [family],
        "quantization_level": info["quantization"] or info["dtype"],
    }


def _date(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat().replace("+00:00", "Z")


DIALECT = Dialect(
    "Ollama",
    [
        Route("POST", "/api/generate", generate, may_stream=True, takes_images=True),
        Route("POST", "/api/chat", chat, may_stream=True, takes_images=True),
        Route("POST", "/api/embed", embed),
        Route("POST", "/api/embeddings", embed_one),
        Route("POST", "/api/show", show),
        Route("GET", "/api/tags", list_loaded),
        Route("GET", "/api/ps", list_loaded),
        Route("GET", "/api/version", version),
    ],
    other_paths=["/api/*"],
    stream_type=JSON_LINES,
    frame=json_line,
)
