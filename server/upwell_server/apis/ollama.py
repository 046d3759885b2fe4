"""Ollama's dialect, under /api."""

import datetime
import hashlib
import json
import time
from typing import Annotated, Any, Literal

from pydantic import Field

from upwell_client import Completion
from upwell_engine.chat.messages import Chat
from upwell_server.apis.common import fields, logprobs
from upwell_server.apis.common.dialect import JSON_LINES, Dialect, Events, Route, Stream, json_line
from upwell_server.apis.common.errors import HttpError, invalid
from upwell_server.apis.common.fields import Body, JsonObject, Only
from upwell_server.apis.common.request import ApiRequest, sampling_params
from upwell_server.apis.common.service import Catalog, Chunks, Info, Service, whole

DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
DEFAULT_TAG = ":latest"


_Options: Any = fields.body_with(
    *DEFAULTS,
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "stop",
    repetition_penalty="repeat_penalty",
)


class Options(_Options):
    num_predict: Annotated[int, Field(ge=-2, le=fields.LARGEST_COUNT), fields.Whole] | None = None
    num_ctx: fields.PositiveCount | None = None

    mirostat: Annotated[Any, Only(0)] = None
    repeat_last_n: Annotated[Any, Only(-1)] = None
    tfs_z: Annotated[Any, Only(1)] = None
    typical_p: Annotated[Any, Only(1)] = None

    def options_given(self) -> dict[str, Any]:
        limit = self.num_predict if self.num_predict and self.num_predict > 0 else None
        return (
            DEFAULTS
            | super().options_given()
            | {"max_tokens": limit, "seed": None if self.seed == -1 else self.seed}
        )


class ModelBody(Body):
    model: fields.Name
    stream: bool | None = None
    options: Options | None = None
    format: Literal["", "json"] | JsonObject | None = None
    logprobs: bool | None = None
    top_logprobs: fields.LogprobCount | None = None
    keep_alive: float | str | None = Field(None, description="The model is always loaded.")
    think: Annotated[Any, Only(False)] = None


class GenerateBody(ModelBody):
    prompt: str | None = None
    system: str | None = None
    raw: bool | None = None
    context: Annotated[Any, Only([])] = None
    images: Annotated[Any, Only([])] = None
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


class ReplyWriter:
    def __init__(self, body: ModelBody) -> None:
        self._body = body
        self._began = time.perf_counter_ns()
        self._first_token: int | None = None
        self._prompt_tokens = self._new_tokens = 0
        self._finish_reason: str | None = "load"

    async def watch(self, chunks: Chunks) -> Chunks:
        async for chunk in chunks:
            self._first_token = self._first_token or time.perf_counter_ns()
            self._prompt_tokens, self._finish_reason = chunk.num_input_tokens, chunk.finish_reason
            self._new_tokens += len(chunk.token_ids)
            yield chunk

    async def part(self, chunk: Completion | None) -> JsonObject:
        content, calls = (chunk.text, chunk.choices[0].tool_calls) if chunk else ("", [])
        part: JsonObject = {"model": self._body.model, "created_at": _date(time.time()), "done": False}
        if isinstance(self._body, GenerateBody):
            part["response"] = content
        else:
            part["message"] = {"role": "assistant", "content": content}
        if calls:
            functions = [
                {"index": c.index, "name": c.name, "arguments": json.loads(c.arguments)} for c in calls
            ]
            part["message"]["tool_calls"] = [{"function": function} for function in functions]
        if chunk and chunk.logprobs:
            part["logprobs"] = await logprobs.token_entries(chunk.logprobs, self._body.top_logprobs or 0)
        return part

    async def last(self, chunk: Completion | None = None) -> JsonObject:
        now = time.perf_counter_ns()
        first_token = self._first_token or now
        return await self.part(chunk) | {
            "done": True,
            "done_reason": "stop" if self._finish_reason == "tool_calls" else self._finish_reason,
            "total_duration": now - self._began,
            "load_duration": 0,
            "prompt_eval_count": self._prompt_tokens,
            "prompt_eval_duration": first_token - self._began,
            "eval_count": self._new_tokens,
            "eval_duration": now - first_token,
        }


async def generate(service: Service, body: GenerateBody) -> Any:
    if body.raw and body.system:
        raise invalid("system", "cannot go with raw, which skips the chat template")
    if body.raw or not body.prompt:
        return await _answer(service, body, body.prompt)
    system = [{"role": "system", "content": body.system}] if body.system else []
    return await _answer(service, body, Chat([*system, {"role": "user", "content": body.prompt}]))


async def chat(service: Service, body: ChatBody) -> Any:
    if body.tools and (body.format or any(tool.function.strict for tool in body.tools)):
        raise invalid("tools", "cannot be strict, or go with format")
    # Ollama's library leaves out content that is empty.
    messages = [{"content": ""} | message for message in fields.as_dicts(body.messages)]
    tools = fields.as_dicts(body.tools)
    return await _answer(
        service, body, Chat(messages, tools, "auto" if tools else None) if messages else None
    )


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
    info = await _describe(service, name)
    family = info["architecture"]
    return {
        "modified_at": _date(service.started),
        "parameters": "\n".join(f"{name} {value}" for name, value in DEFAULTS.items()),
        "details": _details(info),
        "model_info": {
            "general.architecture": family,
            f"{family}.context_length": info["max_model_len"],
            f"{family}.vocab_size": info["vocab_size"],
        },
        "capabilities": ["completion", "tools"],
    }


async def version(service: Catalog) -> JsonObject:
    return {"version": service.version}


async def _describe(service: Service, name: str) -> Info:
    try:
        return await service.describe(name.removesuffix(DEFAULT_TAG) or name)
    except HttpError:
        # The served name may itself end with the tag.
        return await service.describe(name)


async def _answer(service: Service, body: ModelBody, prompt: str | Chat | None) -> Any:
    info, options = await _describe(service, body.model), body.options or Options()
    if (options.num_ctx or 0) > info["max_model_len"]:
        raise invalid("options.num_ctx", f"may be at most {info['max_model_len']}, the server's context")
    sampling = options.options_given() | logprobs.requested(body.logprobs, body.top_logprobs)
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
    chunks = service.generate(ApiRequest(prompt, sampling_params(sampling), model=info["model"], stream=True))
    if body.stream is False:
        return await writer.last(await whole(writer.watch(chunks)))
    return Stream(chunks, _events(chunks, writer))


async def _events(chunks: Chunks, writer: ReplyWriter) -> Events:
    async for chunk in writer.watch(chunks):
        yield [await writer.part(chunk)]
    yield [await writer.last()]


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
        Route("POST", "/api/generate", generate, may_stream=True),
        Route("POST", "/api/chat", chat, may_stream=True),
        Route("POST", "/api/show", show),
        Route("GET", "/api/tags", list_loaded),
        Route("GET", "/api/ps", list_loaded),
        Route("GET", "/api/version", version),
    ],
    other_paths=["/api/*"],
    stream_type=JSON_LINES,
    frame=json_line,
)
