"""Ollama's dialect, under /api."""

import datetime
import hashlib
import json
import time
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import PlainTextResponse, Response

from upwell_client import Completion
from upwell_server.apis.common import fields, tools
from upwell_server.apis.common.dialect import OLLAMA, Json
from upwell_server.apis.common.errors import HttpError, invalid
from upwell_server.apis.common.fields import Body, JsonObject, Only
from upwell_server.apis.common.logprobs import token_entries
from upwell_server.apis.common.request import GenerationRequest
from upwell_server.gateway.fleet.backend import Info
from upwell_server.gateway.http.streaming import Frames, Stream
from upwell_server.gateway.service import Caller, Chunks, CurrentGateway, Gateway, whole

DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
DEFAULT_TAG = ":latest"

router = OLLAMA.router()


class Options(Body):
    num_predict: Annotated[int, Field(ge=-2, le=fields.LARGEST_COUNT), fields.Whole] | None = None
    num_ctx: fields.PositiveCount | None = None
    temperature: fields.Temperature | None = None
    top_k: fields.TopK | None = None
    top_p: fields.Share | None = None
    min_p: fields.Share | None = None
    repeat_penalty: fields.RepetitionPenalty | None = None
    presence_penalty: fields.Penalty | None = None
    frequency_penalty: fields.Penalty | None = None
    seed: fields.Seed | None = None
    stop: fields.Phrases | None = None

    mirostat: Annotated[Any, Only(0)] = None
    repeat_last_n: Annotated[Any, Only(-1)] = None
    tfs_z: Annotated[Any, Only(1)] = None
    typical_p: Annotated[Any, Only(1)] = None

    def sampling(self) -> dict[str, Any]:
        same = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "stop")
        sampling = DEFAULTS | self.given(*same, repetition_penalty="repeat_penalty")
        limit = self.num_predict if self.num_predict and self.num_predict > 0 else None
        return sampling | {"max_tokens": limit, "seed": None if self.seed == -1 else self.seed}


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
    offered_tools: tools.Tools | None = Field(None, alias="tools")


class ShowBody(Body):
    model: fields.Name | None = None
    name: fields.Name | None = Field(None, description="The older name of `model`.")
    verbose: bool | None = None
    # Ollama's command line sends these, empty.
    options: Annotated[Any, Only({})] = None
    system: Annotated[Any, Only("")] = None
    template: Annotated[Any, Only("")] = None


class ReplyWriter:
    def __init__(self, body: ModelBody, reader: tools.ReplyReader) -> None:
        self._body, self._reader = body, reader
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
        content, calls = self._reader.feed(chunk.text, chunk.finish_reason) if chunk else ("", [])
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
            part["logprobs"] = await token_entries(chunk.logprobs, self._body.top_logprobs or 0)
        return part

    async def last(self, chunk: Completion | None = None) -> JsonObject:
        now = time.perf_counter_ns()
        first_token = self._first_token or now
        return await self.part(chunk) | {
            "done": True,
            "done_reason": self._finish_reason,
            "total_duration": now - self._began,
            "load_duration": 0,
            "prompt_eval_count": self._prompt_tokens,
            "prompt_eval_duration": first_token - self._began,
            "eval_count": self._new_tokens,
            "eval_duration": now - first_token,
        }


@router.post("/api/generate", responses=OLLAMA.may_stream)
async def generate(body: GenerateBody, gateway: CurrentGateway, caller: Caller) -> Response:
    request = await _translate(body, gateway, caller)
    if body.raw and body.system:
        raise invalid("system", "cannot go with raw, which skips the chat template")
    if body.raw:
        request.prompt = body.prompt
    elif body.prompt:
        system = [{"role": "system", "content": body.system}] if body.system else []
        request.messages = [*system, {"role": "user", "content": body.prompt}]
    return await _answer(body, gateway, request, tools.ReplyReader())


@router.post("/api/chat", responses=OLLAMA.may_stream)
async def chat(body: ChatBody, gateway: CurrentGateway, caller: Caller) -> Response:
    request = await _translate(body, gateway, caller)
    # Ollama's library leaves out content that is empty.
    request.messages = [{"content": ""} | message for message in fields.as_dicts(body.messages or [])]
    if not body.offered_tools:
        return await _answer(body, gateway, request, tools.ReplyReader())
    if body.format or any(tool.function.strict for tool in body.offered_tools):
        raise invalid("tools", "cannot be strict, or go with format")
    request.tools = tools.for_template(body.offered_tools)
    return await _answer(body, gateway, request, tools.TaggedCallReader(body.offered_tools))


@router.get("/api/tags")
@router.get("/api/ps")
async def list_loaded(gateway: CurrentGateway) -> JsonObject:
    def entry(info: Info) -> JsonObject:
        name = info["model"] if ":" in info["model"] else info["model"] + DEFAULT_TAG
        return {
            "name": name,
            "model": name,
            "modified_at": _date(gateway.started),
            "size": 0,
            "digest": hashlib.sha256(info["revision"].encode()).hexdigest(),
            "details": _details(info),
            "context_length": info["max_model_len"],
        }

    return {"models": [entry(info) for info in await gateway.fleet.llms()]}


@router.post("/api/show")
async def show(body: ShowBody, gateway: CurrentGateway) -> JsonObject:
    if not (name := body.model or body.name):
        raise invalid("model", "is required")
    info = await _describe(gateway, name)
    family = info["architecture"]
    return {
        "modified_at": _date(gateway.started),
        "parameters": "\n".join(f"{name} {value}" for name, value in DEFAULTS.items()),
        "details": _details(info),
        "model_info": {
            "general.architecture": family,
            f"{family}.context_length": info["max_model_len"],
            f"{family}.vocab_size": info["vocab_size"],
        },
        "capabilities": ["completion", "tools"],
    }


@router.get("/api/version")
async def version(gateway: CurrentGateway) -> JsonObject:
    return {"version": gateway.version}


@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def greet() -> Response:
    """Ollama's clients look here to see whether a server is running."""
    return PlainTextResponse("Upwell is running")


async def _describe(gateway: Gateway, name: str) -> Info:
    try:
        return await gateway.fleet.describe(name.removesuffix(DEFAULT_TAG) or name)
    except HttpError:
        # The served name may itself end with the tag.
        return await gateway.fleet.describe(name)


async def _translate(body: ModelBody, gateway: Gateway, caller: str) -> GenerationRequest:
    info, options = await _describe(gateway, body.model), body.options or Options()
    if (options.num_ctx or 0) > info["max_model_len"]:
        raise invalid("options.num_ctx", f"may be at most {info['max_model_len']}, the server's context")
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    sampling = options.sampling()
    if body.logprobs:
        sampling["logprobs"] = body.top_logprobs or 0
    if body.format not in (None, ""):
        sampling["structured_outputs"] = (
            {"json_object": True} if body.format == "json" else {"json": body.format}
        )
    # Even a whole answer reports the time of its first token.
    return GenerationRequest(model=info["model"], caller=caller, sampling=sampling, stream=True)


async def _answer(
    body: ModelBody, gateway: Gateway, request: GenerationRequest, reader: tools.ReplyReader
) -> Response:
    writer = ReplyWriter(body, reader)
    if not (request.prompt or request.messages):
        # With nothing to answer, Ollama loads the model, or unloads it.
        if body.keep_alive in (0, "0", "0s", "0m", "0h"):
            raise invalid("keep_alive", "cannot unload the model, which stays for as long as the server runs")
        return Response(OLLAMA.frame(await writer.last()), media_type=Json.media_type)
    chunks = gateway.generate(request)
    if body.stream is False:
        return Json(await writer.last(await whole(writer.watch(chunks))))
    return Stream(OLLAMA, chunks, _frames(chunks, writer))


async def _frames(chunks: Chunks, writer: ReplyWriter) -> Frames:
    async for chunk in writer.watch(chunks):
        yield OLLAMA.frame(await writer.part(chunk))
    yield OLLAMA.frame(await writer.last())


def _details(info: Info) -> JsonObject:
    family = info["architecture"]
    return {
        "family": family,
        "families": [family],
        "quantization_level": info["quantization"] or info["dtype"],
    }


def _date(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat().replace("+00:00", "Z")
