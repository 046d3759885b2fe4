"""Fits a history to what a template can render: ids, arguments, roles, and tools that it does not show."""

import hashlib
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from upwell_engine.chat.formats import Calls
from upwell_engine.chat.messages import REASONING_FIELDS, Message, Tool, parse_json, to_json

TOOL_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, reply in this form:
{sample}"""
_SAMPLE = ("the function's name", {"an argument": "its value"})


def with_calls_completed(messages: list[Message], short_ids: bool, text_arguments: bool) -> list[Message]:
    """Gives each call an id and an object of arguments, and each result its call's id and name."""
    completed, unanswered, count = [], list[dict[str, Any]](), itertools.count()
    for message in messages:
        if "reasoning_content" in message:
            message = message | dict.fromkeys(REASONING_FIELDS, message["reasoning_content"])
        if "tool_calls" in message:
            calls = [
                _call(each, f"call{next(count):05}", short_ids, text_arguments)
                for each in message["tool_calls"]
            ]
            message, unanswered = message | {"tool_calls": calls}, list(calls)
        elif message["role"] == "tool" and unanswered:
            id, name = (
                _id(message.get("tool_call_id"), short_ids),
                message.get("name") or message.get("tool_name"),
            )
            call = max(unanswered, key=lambda each: (each["id"] == id, each["function"]["name"] == name))
            unanswered.remove(call)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": _id(message.get("tool_call_id") or "unmatched", short_ids)}
        completed.append(message)
    return completed


def _call(call: dict[str, Any], spare_id: str, short_ids: bool, text_arguments: bool) -> dict[str, Any]:
    arguments = _arguments(call["function"].get("arguments"))
    function = {
        "name": call["function"]["name"],
        "arguments": to_json(arguments) if text_arguments else arguments,
    }
    return (
        {"type": "function"} | call | {"id": _id(call.get("id") or spare_id, short_ids), "function": function}
    )


def _arguments(given: Any) -> dict[str, Any]:
    """OpenAI's clients send JSON text, which `max_tokens` may have cut short. Templates expect the object."""
    if isinstance(given, str):
        with suppress(ValueError):
            given = parse_json(from_json(given, allow_partial="trailing-strings"))
    return given if isinstance(given, dict) else {}


def _id(given: Any, short: bool) -> Any:
    """Mistral's templates take nine letters and digits."""
    if not short or (isinstance(given, str) and len(given) == 9 and given.isalnum()):
        return given
    return hashlib.sha256(str(given).encode()).hexdigest()[:9]


def with_single_calls(messages: list[Message]) -> list[Message]:
    """For a template with room for one call in a message. Each is followed by its result."""
    split, waiting = list[Message](), dict[str, Message]()
    for message in messages:
        if message["role"] == "tool":
            split += filter(None, [waiting.pop(str(message["tool_call_id"]), None), message])
            continue
        split += waiting.values()
        waiting = {}
        if len(calls := message.get("tool_calls", [])) < 2:
            split.append(message)
            continue
        for call in calls:
            waiting[str(call["id"])] = message | {"tool_calls": [call]}
            message = {"role": message["role"], "content": ""}
    return [*split, *waiting.values()]


def with_instructions(messages: list[Message], tools: list[Tool], calls: Calls) -> list[Message]:
    instructions = TOOL_INSTRUCTIONS.format(
        tools="\n".join(map(to_json, tools)), sample=calls.write([_SAMPLE])
    )
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, *messages]


def with_calls_as_text(messages: list[Message], calls: Calls) -> list[Message]:
    def as_text(message: Message) -> Message:
        made = [
            (each["function"]["name"], _arguments(each["function"]["arguments"]))
            for each in message["tool_calls"]
        ]
        return {
            "role": message["role"],
            "content": "\n".join(filter(None, [message["content"], calls.write(made)])),
        }

    return [as_text(each) if "tool_calls" in each else each for each in messages]


def as_users(messages: list[Message], role: str, start: int = 0) -> list[Message]:
    """Has the user say what `role` does, from the message at `start` on."""
    return [
        {"role": "user", "content": each["content"]} if each["role"] == role and index >= start else each
        for index, each in enumerate(messages)
    ]


def merged(messages: list[Message]) -> list[Message]:
    """Joins neighbours of one role, for templates that demand that roles alternate."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else {}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            content = "\n\n".join(filter(None, [joined.pop()["content"], message["content"]]))
            message = last | message | {"content": content}
        joined.append(message)
    return joined


def fallbacks(
    messages: list[Message], tools: list[Tool], calls: Calls
) -> Iterator[tuple[list[Message], list[Tool]]]:
    """The history as it is, and then in ever plainer forms, for as long as the template rejects it."""
    yield messages, tools
    # gpt-oss takes no call with both text and reasoning, and some templates need every field of a tool.
    messages = [
        {key: value for key, value in each.items() if key not in REASONING_FIELDS} for each in messages
    ]
    blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
    tools = [
        each | {"function": blank | each["function"]} if "function" in each else blank | each
        for each in tools
    ]
    yield messages, tools
    messages = merged(as_users(merged(messages), "system", 1))
    yield messages, tools
    messages = merged(as_users(with_calls_as_text(messages, calls), "tool"))
    yield messages, tools
    messages = with_instructions(messages, tools, calls) if tools else messages
    yield messages, []
    yield merged(as_users(messages, "system")), []
