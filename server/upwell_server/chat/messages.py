"""Reads OpenAI-style messages and tools, and leaves each message's content as one string."""

import json
from typing import Any

from upwell_engine.errors import InvalidArgument
from upwell_engine.options import one_of, refusal, text

Message = dict[str, Any]
Tool = dict[str, Any]

MAX_NESTING = 64
_role = one_of("system", "developer", "user", "assistant", "tool")


def read_messages(spelled: str) -> list[Message]:
    listed = _json_list("messages", spelled)
    if not listed:
        raise InvalidArgument("messages must hold at least one message")
    return [_message(f"messages[{index}]", item) for index, item in enumerate(listed)]


def read_tools(spelled: str | None) -> list[Tool]:
    tools = _json_list("tools", spelled) if spelled else []
    for index, tool in enumerate(tools):
        # Templates also take a function's schema without OpenAI's wrapper.
        _named(f"tools[{index}]", tool.get("function", tool) if isinstance(tool, dict) else tool)
    return tools


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def parse_json(spelled: str) -> Any:
    """Only what can be written again: no NaN, no half of a surrogate pair, no deep nesting."""
    try:
        parsed = json.loads(spelled)
        _check_nesting(parsed, MAX_NESTING)
    except RecursionError:
        raise ValueError(f"it nests more than {MAX_NESTING} deep") from None
    try:
        to_json(parsed).encode()
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair") from None
    return parsed


def _check_nesting(value: Any, room: int) -> None:
    if isinstance(value, dict | list):
        if not room:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, room - 1)


def _json_list(name: str, spelled: str) -> list[Any]:
    try:
        parsed = parse_json(spelled)
    except ValueError as error:
        raise InvalidArgument(f"{name} must be a list in valid JSON: {error}") from None
    return _list(name, parsed)


def _message(name: str, given: Any) -> Message:
    if not isinstance(given, dict):
        raise refusal(name, "an object with a role and content", given)
    # OpenAI's libraries send a reply back with all of its unset fields, and templates test for presence.
    message = {key: value for key, value in given.items() if value is not None and value != []}
    role = _role(f"{name}.role", given.get("role"))
    for index, call in enumerate(_list(f"{name}.tool_calls", message.get("tool_calls", []))):
        _named(
            f"{name}.tool_calls[{index}].function", call.get("function") if isinstance(call, dict) else call
        )
    content = message.get("content", "") if role == "assistant" else given.get("content")
    if isinstance(content, list):
        content = "\n".join(_part(f"{name}.content[{index}]", part) for index, part in enumerate(content))
    if not isinstance(content, str):
        raise refusal(f"{name}.content", "a string or a list of text parts", content)
    if message.get("images"):
        raise InvalidArgument(f"{name} has images, but this server reads only text")
    return message | {"role": "system" if role == "developer" else role, "content": content}


def _part(name: str, part: Any) -> str:
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        raise refusal(name, 'an object such as {"type": "text", "text": "Hello"}', part)
    if part["type"] != "text":
        raise InvalidArgument(f"{name} has the type {part['type'][:40]!r}, but this server reads only text")
    return text(f"{name}.text", part.get("text"))


def _list(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise refusal(name, "a list", value)
    return value


def _named(name: str, function: Any) -> None:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise refusal(name, "a function with a name", function)
