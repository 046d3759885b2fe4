"""/v1/chat/completions."""

import functools
import secrets
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response

from upwell_client import Choice
from upwell_server.apis.common import fields, tools
from upwell_server.apis.common.dialect import OPENAI, Json
from upwell_server.apis.common.errors import invalid
from upwell_server.apis.common.fields import Body, JsonObject, Only
from upwell_server.apis.common.logprobs import token_entries
from upwell_server.apis.common.request import GenerationRequest
from upwell_server.apis.openai.shared import Envelope, GenerationBody
from upwell_server.gateway.http.streaming import Frames, Stream
from upwell_server.gateway.service import Caller, Chunks, CurrentGateway, whole

router = OPENAI.router()


class FunctionName(Body):
    name: str


class NamedToolChoice(Body):
    type: Literal["function"]
    function: FunctionName


class ChatCompletionBody(GenerationBody):
    messages: Annotated[fields.ChatMessages, Field(min_length=1)]
    max_completion_tokens: fields.PositiveCount | None = None
    max_tokens: fields.PositiveCount | None = None
    logprobs: bool | None = None
    top_logprobs: fields.LogprobCount | None = None
    offered_tools: tools.Tools | None = Field(None, alias="tools")
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None

    # Labels, which ask nothing of the answer.
    metadata: JsonObject | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    audio: Annotated[Any, Only()] = None
    function_call: Annotated[Any, Only("none")] = None
    functions: Annotated[Any, Only([])] = None
    modalities: Annotated[Any, Only(["text"])] = None
    prediction: Annotated[Any, Only()] = None
    reasoning_effort: Annotated[Any, Only()] = None
    service_tier: Annotated[Any, Only("auto", "default")] = None
    store: Annotated[Any, Only(False)] = None
    verbosity: Annotated[Any, Only("medium")] = None
    web_search_options: Annotated[Any, Only()] = None


@router.post("/v1/chat/completions", responses=OPENAI.may_stream)
async def chat_completion(body: ChatCompletionBody, gateway: CurrentGateway, caller: Caller) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    request = GenerationRequest(
        model=body.model,
        caller=caller,
        user=body.user or body.safety_identifier,
        messages=fields.as_dicts(body.messages),
        sampling=body.sampling() | {"max_tokens": body.max_completion_tokens or body.max_tokens},
        stream=bool(body.stream),
    )
    if body.logprobs:
        request.sampling["logprobs"] = body.top_logprobs or 0
    new_reader = _offer_tools(body, request)
    writers = [ChoiceWriter(new_reader(), body.top_logprobs or 0) for _ in range(body.n or 1)]
    model = (await gateway.fleet.describe(body.model))["model"]
    envelope = Envelope(
        body, model, "chatcmpl-", "chat.completion.chunk" if body.stream else "chat.completion"
    )
    chunks = gateway.generate(request)
    if body.stream:
        return Stream(OPENAI, chunks, _frames(chunks, writers, envelope))
    answer = await whole(chunks)
    envelope.prompt_tokens, envelope.completion_tokens = answer.num_input_tokens, answer.num_output_tokens
    # Each is let go once it is worded: freeing a million logprobs at once would hold up others.
    return Json(envelope.whole([await writer.whole(answer.choices.pop(0)) for writer in writers]))


def _offer_tools(body: ChatCompletionBody, request: GenerationRequest) -> Callable[[], tools.ReplyReader]:
    """Adds to the request what its tools need, and returns how to read the replies."""
    offered, choice, sampling = body.offered_tools or [], body.tool_choice or "auto", request.sampling
    if choice == "none" or (choice == "auto" and not offered):
        return tools.ReplyReader
    request.tools = tools.for_template(offered)
    if "structured_outputs" in sampling:
        raise invalid(
            "tools", "cannot go with response_format or structured_outputs, unless tool_choice is none"
        )
    if choice == "auto":
        if any(tool.function.strict for tool in offered):
            raise invalid("tools", "can be strict only when tool_choice is required, or names a function")
        if body.parallel_tool_calls is False:
            stop = body.stop or []
            sampling["stop"] = [*([stop] if isinstance(stop, str) else stop), tools.CLOSING]
        return functools.partial(tools.TaggedCallReader, offered)
    if body.stop or body.stop_token_ids:
        raise invalid("stop", "cannot go with a forced tool call, which it could cut short")
    if isinstance(choice, NamedToolChoice):
        offered = [tool for tool in offered if tool.function.name == choice.function.name]
    if not offered:
        raise invalid("tool_choice", "asks for a function that is not in tools")
    sampling["structured_outputs"] = {"json": tools.call_schema(offered)}
    return tools.ForcedCallReader


class ChoiceWriter:
    def __init__(self, reader: tools.ReplyReader, top_logprobs: int) -> None:
        self._reader, self._top_logprobs = reader, top_logprobs
        self._begun = False

    async def whole(self, choice: Choice) -> JsonObject:
        content, calls = self._reader.feed(choice.text, choice.finish_reason)
        message: JsonObject = {
            "role": "assistant",
            "content": content or (None if calls else ""),
            "refusal": None,
        }
        if calls:
            message["tool_calls"] = [_call(piece) for piece in calls]
        return await self._choice(choice, "message", message)

    async def delta(self, choice: Choice) -> JsonObject | None:
        content, calls = self._reader.feed(choice.text, choice.finish_reason)
        delta: JsonObject = {"content": content} if content else {}
        if calls:
            delta["tool_calls"] = [{"index": piece.index} | _call(piece) for piece in calls]
        if not self._begun:
            self._begun, delta = True, {"role": "assistant", "content": ""} | delta
        is_news = delta or choice.logprobs or choice.finish_reason
        return await self._choice(choice, "delta", delta) if is_news else None

    async def _choice(self, choice: Choice, key: str, said: JsonObject) -> JsonObject:
        reason = (
            "tool_calls" if choice.finish_reason == "stop" and self._reader.calls else choice.finish_reason
        )
        logprobs = None
        if choice.logprobs is not None:
            logprobs = {"content": await token_entries(choice.logprobs, self._top_logprobs), "refusal": None}
        return {"index": choice.index, key: said, "logprobs": logprobs, "finish_reason": reason}


def _call(piece: tools.CallPiece) -> JsonObject:
    if piece.name is None:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


async def _frames(chunks: Chunks, writers: list[ChoiceWriter], envelope: Envelope) -> Frames:
    async for chunk in chunks:
        envelope.prompt_tokens = chunk.num_input_tokens
        envelope.completion_tokens += chunk.num_output_tokens
        deltas = [await writers[choice.index].delta(choice) for choice in chunk.choices]
        yield b"".join([envelope.event(delta) for delta in deltas if delta])
    yield envelope.last_events()
