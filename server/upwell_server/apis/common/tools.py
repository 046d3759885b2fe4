"""Tool calls: the grammar that forces one, and readers that find them in a reply as it streams."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from upwell_server.apis.common.fields import Body, JsonObject
from upwell_server.gateway.http.bodies import parse_json

OPENING, CLOSING = "<tool_call>", "</tool_call>"
_FORCED_START = re.compile(r'\{"name": ("[^"]*"), "arguments": ')
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


Tools = Annotated[list[Tool], Field(max_length=128)]


@dataclass(slots=True)
class CallPiece:
    index: int
    name: str | None
    """On a call's first piece only."""
    arguments: str


def for_template(tools: list[Tool]) -> list[JsonObject]:
    return [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools]


def call_schema(tools: list[Tool]) -> JsonObject:
    """The JSON schema of one call to any of `tools`."""
    calls, definitions = [], {}
    for index, tool in enumerate(tools):
        place = f"#/$defs/tool{index}"
        parameters = {"type": "object"} | (tool.function.parameters or _NO_PARAMETERS)
        definitions[f"tool{index}"] = parameters if "$id" in parameters else _moved(parameters, place)
        properties = {"name": {"const": tool.function.name}, "arguments": {"$ref": place}}
        calls.append(
            {
                "type": "object",
                "properties": properties,
                "required": [*properties],
                "additionalProperties": False,
            }
        )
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


class ReplyReader:
    """Reads a reply that cannot hold calls."""

    calls = 0

    def feed(self, text: str, finish_reason: str | None) -> tuple[str, list[CallPiece]]:
        """Takes the reply's next text. Returns the content and the calls that are now certain."""
        return text, []


class ForcedCallReader(ReplyReader):
    """Reads a reply that follows `call_schema`. The arguments stream as they come."""

    def __init__(self) -> None:
        self._text = ""
        self._sent = 0

    def feed(self, text: str, finish_reason: str | None) -> tuple[str, list[CallPiece]]:
        self._text += text
        name = None
        if not self.calls:
            if not (start := _FORCED_START.match(self._text)):
                return "", []
            self.calls, name, self._sent = 1, json.loads(start[1]), start.end()
        arguments = self._text[self._sent :]
        # The last brace of a whole reply closes the call, not its arguments.
        if finish_reason in (None, "stop") or _is_json(self._text):
            arguments = arguments.removesuffix("}")
        self._sent += len(arguments)
        return "", [CallPiece(0, name, arguments)] if name or arguments else []


class TaggedCallReader(ReplyReader):
    """Reads Hermes-style calls, each JSON between tags. What is not a call to a known tool stays content."""

    def __init__(self, tools: list[Tool]) -> None:
        self._names = [tool.function.name for tool in tools]
        self._held = ""
        self._after_call = False

    def feed(self, text: str, finish_reason: str | None) -> tuple[str, list[CallPiece]]:
        self._held += text
        content = ""
        pieces: list[CallPiece] = []
        while True:
            before, opening, rest = self._held.partition(OPENING)
            if not opening:
                return content + self._release(len(before) if finish_reason else _certain(before)), pieces
            content += self._release(len(before.rstrip()))
            inside, closing, after = rest.partition(CLOSING)
            if not (closing or finish_reason):
                return content, pieces
            if call := self._call(inside):
                pieces.append(call)
                self.calls, self._held, self._after_call = self.calls + 1, after, True
            else:
                content += self._release(len(self._held) - len(after))

    def _call(self, spelled: str) -> CallPiece | None:
        try:
            call = parse_json(spelled)
            arguments = call.get("arguments") or {}
            arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, AttributeError):
            return None
        if call.get("name") not in self._names or not isinstance(arguments, dict):
            return None
        return CallPiece(self.calls, call["name"], json.dumps(arguments, ensure_ascii=False))

    def _release(self, length: int) -> str:
        released, self._held = self._held[:length], self._held[length:]
        if self._after_call:
            released = released.lstrip()
            self._after_call = not released
        return released


def _is_json(text: str) -> bool:
    try:
        parse_json(text)
    except ValueError:
        return False
    return True


def _certain(text: str) -> int:
    """The length of what cannot be the start of a tag, or the space before one."""
    start = text.rfind("<")
    return len((text[:start] if start >= 0 and OPENING.startswith(text[start:]) else text).rstrip())
