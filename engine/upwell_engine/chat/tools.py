"""How tools and calls are written: Hermes' tags where a template has no way, and a forced call's schema."""

from typing import Any

from upwell_engine.chat.messages import Message, Tool, to_json
from upwell_engine.options import json_object

OPENING, CLOSING = "<tool_call>", "</tool_call>"
TOOL_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, reply in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def with_instructions(messages: list[Message], tools: list[Tool]) -> list[Message]:
    instructions = TOOL_INSTRUCTIONS.format(tools="\n".join(map(to_json, tools)))
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, *messages]


def with_calls_as_text(message: Message) -> Message:
    lines = [f"{OPENING}\n{to_json(call['function'])}\n{CLOSING}" for call in message["tool_calls"]]
    return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *lines]))}


def call_schema(functions: list[Tool]) -> dict[str, Any]:
    """The JSON schema of one call to any of `functions`."""
    calls, definitions = [], {}
    for index, function in enumerate(functions):
        place = f"#/$defs/tool{index}"
        parameters = {"type": "object"} | json_object(
            "parameters", function.get("parameters") or _NO_PARAMETERS
        )
        definitions[f"tool{index}"] = parameters if "$id" in parameters else _moved(parameters, place)
        properties = {"name": {"const": function["name"]}, "arguments": {"$ref": place}}
        closed = {"required": [*properties], "additionalProperties": False}
        calls.append({"type": "object", "properties": properties} | closed)
    return {"anyOf": calls, "$defs": definitions}


def _moved(schema: Any, place: str) -> Any:
    """Points a schema's references to itself at its new place."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = place + target[1:]
    return moved
