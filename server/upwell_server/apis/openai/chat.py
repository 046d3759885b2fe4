"""/v1/chat/completions."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import Field

from upwell_client import Choice, ToolCall
from upwell_engine.chat.messages import Chat
from upwell_server.apis.common import fields, logprobs
from upwell_server.apis.common.dialect import (
    Events,
    Stream,
)
from upwell_server.apis.common.fields import Body, JsonObject, Only
from upwell_server.apis.common.request import ApiRequest, sampling_params
from upwell_server.apis.common.service import Chunks, Service, whole
from upwell_server.apis.openai.shared import Envelope, GenerationBody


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
    tools: fields.Tools | None = None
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


async def chat_completion(service: Service, body: ChatCompletionBody) -> Any:
    sampling = body.sampling() | logprobs.requested(body.logprobs, body.top_logprobs)
    sampling |= body.given("max_tokens") | body.given(max_tokens="max_completion_tokens")
    choice = body.tool_choice.model_dump() if isinstance(body.tool_choice, Body) else body.tool_choice
    chat = Chat(
        fields.as_dicts(body.messages),
        fields.as_dicts(body.tools),
        choice or ("auto" if body.tools else None),
        body.parallel_tool_calls is not False,
    )
    user = body.user or body.safety_identifier
    request = ApiRequest(
        chat, sampling_params(sampling), model=body.model, user=user, stream=bool(body.stream)
    )
    writers = [ChoiceWriter(body.top_logprobs or 0) for _ in range(request.params.n)]
    model = (await service.describe(body.model))["model"]
    envelope = Envelope(
        body, model, "chatcmpl-", "chat.completion.chunk" if body.stream else "chat.completion"
    )
    chunks = service.generate(request)
    if body.stream:
        return Stream(chunks, _events(chunks, writers, envelope))
    answer = await whole(chunks)
    envelope.prompt_tokens, envelope.completion_tokens = answer.num_input_tokens, answer.num_output_tokens
    # Each is let go once it is worded: freeing a million logprobs at once would hold up others.
    return envelope.whole([await writer.whole(answer.choices.pop(0)) for writer in writers])


class ChoiceWriter:
    def __init__(self, top_logprobs: int) -> None:
        self._top_logprobs = top_logprobs
        self._begun = False

    async def whole(self, choice: Choice) -> JsonObject:
        content, calls = choice.text, choice.tool_calls
        message: JsonObject = {
            "role": "assistant",
            "content": content or (None if calls else ""),
            "refusal": None,
        }
        if calls:
            message["tool_calls"] = [_call(piece) for piece in calls]
        return await self._choice(choice, "message", message)

    async def delta(self, choice: Choice) -> JsonObject | None:
        content, calls = choice.text, choice.tool_calls
        delta: JsonObject = {"content": content} if content else {}
        if calls:
            delta["tool_calls"] = [{"index": piece.index} | _call(piece) for piece in calls]
        if not self._begun:
            self._begun, delta = True, {"role": "assistant", "content": ""} | delta
        is_news = delta or choice.logprobs or choice.finish_reason
        return await self._choice(choice, "delta", delta) if is_news else None

    async def _choice(self, choice: Choice, key: str, said: JsonObject) -> JsonObject:
        scores = None
        if choice.logprobs is not None:
            scores = {
                "content": await logprobs.token_entries(choice.logprobs, self._top_logprobs),
                "refusal": None,
            }
        return {"index": choice.index, key: said, "logprobs": scores, "finish_reason": choice.finish_reason}


def _call(piece: ToolCall) -> JsonObject:
    if piece.name is None:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


async def _events(chunks: Chunks, writers: list[ChoiceWriter], envelope: Envelope) -> Events:
    async for chunk in chunks:
        envelope.prompt_tokens = chunk.num_input_tokens
        envelope.completion_tokens += chunk.num_output_tokens
        deltas = [await writers[choice.index].delta(choice) for choice in chunk.choices]
        yield [envelope.event(delta) for delta in deltas if delta]
    yield envelope.last_events()
