"""/v1/chat/completions."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import Field

from upwell_client import Choice, ToolCall
from upwell_engine.chat.messages import Chat
from upwell_server.apis.common import fields, logprobs
from upwell_server.apis.common.dialect import Events, Stream
from upwell_server.apis.common.fields import JsonObject, Only
from upwell_server.apis.common.request import ApiRequest, sampling_params
from upwell_server.apis.common.service import Chunks, Service, whole
from upwell_server.apis.openai.shared import Envelope, GenerationBody


class ChatCompletionBody(GenerationBody, fields.TemplateOptions):
    messages: Annotated[fields.ChatMessages, Field(min_length=1)]
    max_completion_tokens: fields.PositiveCount | None = None
    max_tokens: fields.PositiveCount | None = None
    logprobs: bool | None = None
    top_logprobs: fields.LogprobCount | None = None
    tools: fields.Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | fields.NamedFunction | None = None
    parallel_tool_calls: bool | None = None

    # Labels and hints, which ask nothing of the answer.
    metadata: JsonObject | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: JsonObject | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    verbosity: str | None = None

    audio: Annotated[Any, Only()] = None
    best_of: Annotated[Any, Only(1)] = None
    echo: Annotated[Any, Only(False)] = None
    function_call: Annotated[Any, Only("none")] = None
    functions: Annotated[Any, Only([])] = None
    modalities: Annotated[Any, Only(["text"])] = None
    moderation: Annotated[Any, Only()] = None
    prediction: Annotated[Any, Only()] = None
    service_tier: Annotated[Any, Only("auto", "default")] = None
    store: Annotated[Any, Only(False)] = None
    web_search_options: Annotated[Any, Only()] = None


async def chat_completion(service: Service, body: ChatCompletionBody) -> Any:
    sampling = body.options_given() | logprobs.requested(body.logprobs, body.top_logprobs)
    sampling |= body.given("max_tokens") | body.given(max_tokens="max_completion_tokens")
    chat = Chat(
        fields.as_dicts(body.messages),
        fields.as_dicts(body.tools),
        body.tool_choice or ("auto" if body.tools else None),
        body.parallel_tool_calls is not False,
        **body.template_options(),
    )
    user = body.user or body.safety_identifier
    request = ApiRequest(
        chat, sampling_params(sampling), model=body.model, user=user, stream=bool(body.stream)
    )
    model = (await service.describe(body.model))["model"]
    envelope = Envelope(
        body, model, "chatcmpl-", "chat.completion.chunk" if body.stream else "chat.completion"
    )
    chunks, top = service.generate(request), body.top_logprobs or 0
    if body.stream:
        return Stream(chunks, _events(chunks, top, envelope))
    answer = await whole(chunks)
    envelope.count(answer, is_first=True)
    # Each is let go once it is worded: freeing a million logprobs at once would hold up others.
    return envelope.whole([await _whole(answer.choices.pop(0), top) for _ in range(request.params.n)])


async def _whole(choice: Choice, top: int) -> JsonObject:
    message: JsonObject = {"role": "assistant", "content": choice.text, "refusal": None} | _reasoning(choice)
    if calls := choice.tool_calls:
        message |= {"content": choice.text or None, "tool_calls": [_call(piece) for piece in calls]}
    return await _choice(choice, top, message=message)


async def _choice(choice: Choice, top: int, **said: JsonObject) -> JsonObject:
    scores = None
    if choice.logprobs is not None:
        scores = {"content": await logprobs.token_entries(choice.logprobs, top), "refusal": None}
    return {"index": choice.index, **said, "logprobs": scores, "finish_reason": choice.finish_reason}


def _reasoning(choice: Choice) -> JsonObject:
    """Clients read one name or the other: vLLM's, or DeepSeek's."""
    return dict.fromkeys(["reasoning", "reasoning_content"], choice.reasoning) if choice.reasoning else {}


def _call(piece: ToolCall) -> JsonObject:
    if piece.name is None:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


async def _events(chunks: Chunks, top: int, envelope: Envelope) -> Events:
    opening: JsonObject = {"role": "assistant", "content": ""}
    async for chunk in chunks:
        envelope.count(chunk, is_first=bool(opening))
        events = []
        for choice in chunk.choices:
            delta = opening | _reasoning(choice) | ({"content": choice.text} if choice.text else {})
            if choice.tool_calls:
                delta["tool_calls"] = [{"index": piece.index} | _call(piece) for piece in choice.tool_calls]
            if delta or choice.logprobs or choice.finish_reason:
                events.append(envelope.event(await _choice(choice, top, delta=delta)))
        opening = {}  # Every chunk lists every choice.
        yield events
    yield envelope.last_events()
