"""What is made of a reply must not depend on how the reply was cut into chunks."""

import jsonschema
import pytest

from upwell_engine.chat.messages import Chat
from upwell_engine.chat.tools import call_schema
from upwell_engine.errors import InvalidArgument
from upwell_engine.request import Delta, Request, Result, SamplingParams

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "time")]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
FOUND = ("weather", '{"city": "Köln"}')


def read(tool_choice, text, size, reason="stop"):
    result = Result.of(Request("r", Chat(HELLO, TOOLS, tool_choice), SamplingParams()))
    for start in range(0, len(text), size):
        result.add(
            Delta("r", 0, text[start : start + size], [], reason if start + size >= len(text) else None)
        )
    (reply,) = result.outputs
    assert reply.finish_reason == ("tool_calls" if reply.tool_calls and reason == "stop" else reason)
    assert [call.index for call in reply.tool_calls] == list(range(len(reply.tool_calls)))
    return reply.text, [(call.name, call.arguments) for call in reply.tool_calls]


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
        assert read("auto", text, size) == (content, calls), size


def test_a_forced_call_gives_its_arguments_exactly():
    arguments = '{"a": {"b": "}}"}}'
    text = f'{{"name": "weather", "arguments": {arguments}}}'
    for size in range(1, len(text) + 1):
        assert read("required", text, size) == ("", [("weather", arguments)])
        assert read("required", text[:-2], size, "length") == ("", [("weather", arguments[:-1])])
        assert read("required", text, size, "length") == ("", [("weather", arguments)])


def test_each_tools_references_stay_its_own():
    def tool(name, kind):
        properties = {"x": {"$ref": "#/$defs/X"}, "next": {"$ref": "#"}}
        parameters = {"properties": properties, "$defs": {"X": {"type": kind}}}
        return {"name": name, "parameters": parameters}

    check = jsonschema.Draft202012Validator(call_schema([tool("a", "integer"), tool("b", "string")])).is_valid
    assert check({"name": "a", "arguments": {"next": {"x": 1}}}) and check(
        {"name": "b", "arguments": {"x": ""}}
    )
    assert not check({"name": "b", "arguments": {"next": {"x": 1}}})


@pytest.mark.parametrize("tool_choice", [None, "none"])
def test_without_a_tool_choice_the_reply_stays_text(tool_choice):
    assert read(tool_choice, CALL, 5) == (CALL, [])


def test_tools_add_a_grammar_or_a_stop():
    def params(*options):
        return Request("r", Chat(HELLO, TOOLS, *options), SamplingParams()).decoding_params()

    assert params("auto") == params("none") == SamplingParams()
    assert params("auto", False).stop == ("</tool_call>",)
    for named in (TOOLS[1], '{"type": "function", "function": {"name": "time"}}'):
        schema = params(named).structured_outputs["json"]
        assert '"time"' in schema and '"weather"' not in schema


@pytest.mark.parametrize(
    ("tools", "choice", "params", "field"),
    [
        (TOOLS, "any", {}, "tool_choice"),
        (TOOLS, 1, {}, "tool_choice"),
        ([], "required", {}, "tool_choice"),
        (TOOLS[:1], TOOLS[1], {}, "tool_choice"),
        ([{"name": "f", "strict": True}], "auto", {}, "tools"),
        (TOOLS, "auto", {"structured_outputs": {"json_object": True}}, "tools"),
        (TOOLS, "required", {"stop": "}"}, "stop"),
    ],
)
def test_what_cannot_go_with_tools_is_refused_by_name(tools, choice, params, field):
    with pytest.raises(InvalidArgument, match=f"^{field} ") as raised:
        Request("r", Chat(HELLO, tools, choice), SamplingParams(**params))
    assert raised.value.param == field
