"""/v1/responses."""

from contextlib import aclosing
from typing import Any

from upwell_engine.chat.messages import Chat, Message
from upwell_server.apis.common.dialect import Events, Stream
from upwell_server.apis.common.errors import HttpError, invalid
from upwell_server.apis.common.fields import JsonObject
from upwell_server.apis.common.history import History, has_pictures
from upwell_server.apis.common.request import ApiRequest, sampling_params
from upwell_server.apis.common.service import Catalog, Chunks, Info, whole, with_pauses
from upwell_server.apis.openai.responses.items import add_item
from upwell_server.apis.openai.responses.request import ResponseBody
from upwell_server.apis.openai.responses.writer import ResponseWriter, response_of
from upwell_server.inline_images import aside

OUTPUT = "output"
"""The key under which a stored response's last message holds its output items, for references to them."""


async def create_response(service: Catalog, body: ResponseBody) -> Any:
    info = await service.describe(body.model)
    model, history, tools = info["model"], await _history(service, info, body), body.functions()
    # Instructions hold for this response only, so they stay out of the history.
    prompt = History(info)
    prompt.system(body.instructions or "")
    has_system = bool(history.messages) and history.messages[0]["role"] == "system"
    prompt.system(history.messages[0]["content"] if has_system else "")
    chat = Chat(
        prompt.messages + history.messages[has_system:],
        [{"type": "function", "function": tool.function(name)} for name, (_, tool) in tools.items()],
        body.choice(),
        body.parallel_tool_calls is not False,
        chat_template_kwargs=body.chat_template_kwargs or {},
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
    )
    user = body.user or body.safety_identifier
    params = sampling_params(body.options_given())
    chunks = service.generate(ApiRequest(chat, params, model=model, user=user, stream=bool(body.stream)))
    writer = ResponseWriter(body, model, tools)

    async def finish() -> list[JsonObject]:
        """The response is stored before it ends, so that the caller's next one finds it."""
        events, response = writer.close(), writer.response
        if response["store"]:
            for item in response["output"]:
                add_item(history, "output", item)
            history.say("assistant", "")
            history.messages[-1][OUTPUT] = response["output"]
            response["store"] = await service.store_response(model, response["id"], history.messages)
        return [*events, writer.event(response["status"], response=response)]

    async def stream(chunks: Chunks) -> Events:
        async with aclosing(with_pauses(chunks)) as paused:
            async for chunk in paused:
                yield writer.write(chunk)
        yield await finish()

    if body.stream:
        return Stream(chunks, stream(chunks), writer.failed)
    writer.write(await whole(chunks))
    await finish()
    return writer.response


async def _history(service: Catalog, info: Info, body: ResponseBody) -> History:
    async def stored(id: str, field: str) -> list[Message]:
        if not (messages := await service.stored_response(info["model"], id)):
            problem = "names no stored response; it may have expired, or been made with store false"
            raise HttpError(400, f"{field} {problem}", field, "previous_response_not_found")
        return messages

    history = History(info)
    if body.previous_response_id:
        history = History(info, await stored(body.previous_response_id, "previous_response_id"))
        history.messages[-1].pop(OUTPUT, None)
    outputs: dict[str, list[JsonObject]] = {}
    referred = set[str]()
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input or []
    for index, item in enumerate(items):
        if item.get("type", "message" if "role" in item else "item_reference") == "item_reference" and (
            isinstance(id := item.get("id"), str)
        ):
            # A few bytes stand for a whole item, so repeats could add up to gigabytes.
            if id in referred:
                raise invalid(f"input[{index}].id", "refers to an item that the input has already")
            referred.add(id)
            if (owner := response_of(id)) not in outputs:
                outputs[owner] = (await stored(owner, f"input[{index}].id"))[-1].get(OUTPUT, [])
            item = next((each for each in outputs[owner] if each["id"] == id), item)
        await aside(has_pictures(item), add_item, history, f"input[{index}]", item)
    if not (history.messages or body.instructions):
        raise HttpError(400, "input is required", "input")
    return history
