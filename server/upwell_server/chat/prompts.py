"""From messages and tools to token ids, by way of the chat template."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from upwell_engine.errors import InvalidArgument
from upwell_server.chat.messages import Message, Tool, parse_json, to_json

MAX_BYTES_PER_TOKEN = 64
"""Bounds the work of tokenising, and what a conversation stores in fields that the template skips."""
TOOL_INSTRUCTIONS = """\
You can call these functions:
<tools>
{tools}
</tools>
To call one, reply in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""

_QUESTION = {"role": "user", "content": "?"}
_SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}},
}


class Prompter:
    """Many templates pass over tools or tool calls in silence. For those, they are spelled out as text."""

    def __init__(self, apply_template: Callable[[str, str], list[int] | None], context: int) -> None:
        """`apply_template` takes messages and tools as JSON."""
        self._apply_template = apply_template
        self._most_bytes = context * MAX_BYTES_PER_TOKEN
        self._shows_tools = self._tells_apart(([_QUESTION], []), ([_QUESTION], [_SAMPLE_TOOL]))
        self._shows_calls = self._tells_apart((_sample_call("f"), []), (_sample_call("g"), []))

    def encode(self, messages: list[Message], tools: list[Tool]) -> list[int] | None:
        """None if they are too large to be worth tokenising."""
        messages = [self._with_calls(each) if "tool_calls" in each else each for each in messages]
        if tools and not self._shows_tools:
            messages, tools = _with_instructions(messages, tools), []
        spelled = to_json(messages), to_json(tools)
        if sum(len(part.encode()) for part in spelled) > self._most_bytes:
            return None
        return self._apply_template(*spelled)

    def _with_calls(self, message: Message) -> Message:
        calls = [call | {"function": _with_arguments(call["function"])} for call in message["tool_calls"]]
        if self._shows_calls:
            return message | {"tool_calls": calls}
        lines = [f"<tool_call>\n{to_json(call['function'])}\n</tool_call>" for call in calls]
        return {"role": message["role"], "content": "\n".join(filter(None, [message["content"], *lines]))}

    def _tells_apart(self, *samples: tuple[list[Message], list[Tool]]) -> bool:
        try:
            first, second = (self._apply_template(*map(to_json, sample)) for sample in samples)
        except InvalidArgument:
            # The template has rules of its own for these, and will explain them to whoever breaks one.
            return True
        return first != second


def _with_arguments(function: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's clients send arguments as JSON text, but templates expect the object."""
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = parse_json(arguments)
    return {"name": function["name"], "arguments": arguments}


def _with_instructions(messages: list[Message], tools: list[Tool]) -> list[Message]:
    instructions = TOOL_INSTRUCTIONS.format(tools="\n".join(map(to_json, tools)))
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, *messages]


def _sample_call(name: str) -> list[Message]:
    call = {"id": "123456789", "type": "function", "function": {"name": name, "arguments": {}}}
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
