"""What the gateway makes of a reply must not depend on how the reply was cut into chunks."""

import json

import jsonschema
import pytest

from tests.server.gateway.support import WEATHER_TOOL
from upwell_server.apis.common.dialect import OLLAMA, OPENAI
from upwell_server.apis.common.tools import ForcedCallReader, TaggedCallReader, Tool, call_schema

TOOLS = [Tool.model_validate(WEATHER_TOOL)]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
FOUND = ("weather", '{"city": "Köln"}')


def read(reader, text, size, reason="stop"):
    content, calls = "", {}
    for start in range(0, len(text), size):
        more, pieces = reader.feed(text[start : start + size], reason if start + size >= len(text) else None)
        content += more
        for piece in pieces:
            name, arguments = calls.get(piece.index, (piece.name, ""))
            calls[piece.index] = name, arguments + piece.arguments
    return content, list(calls.values())


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Let me see.\n\n{CALL}\n{CALL}\n", "Let me see.", [FOUND, FOUND]),
        (f"{CALL}\nDone.", "Done.", [FOUND]),
        (CALL.removesuffix("</tool_call>"), "", [FOUND]),
        ('<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"Köln\\"}"}</tool_call>', "", [FOUND]),
        ('<tool_call>{"name": "weather"}</tool_call>', "", [("weather", "{}")]),
        (f"<tool_call>[1]</tool_call> {CALL}", "<tool_call>[1]</tool_call>", [FOUND]),
        *(
            (text, text, [])
            for text in (
                " a < b <tool \n",
                "x <tool_c",
                CALL[:30],
                CALL.replace("weather", "rm"),
                CALL.replace('"Köln"', "NaN"),
            )
        ),
    ],
)
def test_tagged_calls(text, content, calls):
    for size in range(1, len(text) + 1):
        assert read(TaggedCallReader(TOOLS), text, size) == (content, calls), size


def test_a_forced_call_gives_its_arguments_exactly():
    arguments = '{"a": {"b": "}}"}}'
    text = f'{{"name": "weather", "arguments": {arguments}}}'
    for size in range(1, len(text) + 1):
        assert read(ForcedCallReader(), text, size) == ("", [("weather", arguments)])
        assert read(ForcedCallReader(), text[:-2], size, "length") == ("", [("weather", arguments[:-1])])
        assert read(ForcedCallReader(), text, size, "length") == ("", [("weather", arguments)])


def test_each_tools_references_stay_its_own():
    def tool(name, kind):
        properties = {"x": {"$ref": "#/$defs/X"}, "next": {"$ref": "#"}}
        parameters = {"properties": properties, "$defs": {"X": {"type": kind}}}
        return Tool.model_validate({"function": {"name": name, "parameters": parameters}})

    check = jsonschema.Draft202012Validator(call_schema([tool("a", "integer"), tool("b", "string")])).is_valid
    assert check({"name": "a", "arguments": {"next": {"x": 1}}}) and check(
        {"name": "b", "arguments": {"x": ""}}
    )
    assert not check({"name": "b", "arguments": {"next": {"x": 1}}})


def test_a_frame_is_one_line_for_any_reader():
    text = "a\r\n\x0b\x1c\x85\u2028\u2029é"
    assert [json.loads(line) for line in OLLAMA.frame(text).decode().splitlines()] == [text]
    assert OPENAI.frame(text) == b"data: " + OLLAMA.frame(text) + b"\n"
