import json

import pytest

from tests.support.checkpoints import byte_tokenizer
from upwell_engine.chat.messages import Chat
from upwell_engine.chat.template import ChatTokenizer
from upwell_engine.errors import InvalidArgument

CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TOOL = {"type": "function", "function": {"name": "weather"}}


def test_openai_forms_become_plain_strings():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    given = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "refusal": None},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
        {"role": "assistant", "content": "Rain.", "tool_calls": []},
    ]
    assert (
        Chat(json.dumps(given)).messages
        == Chat(given).messages
        == [
            {"role": "system", "content": "a\nb"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            given[2],
            {"role": "assistant", "content": "Rain."},
        ]
    )


def test_shapes_that_only_templates_know_are_taken():
    parts = [{"type": kind, kind: kind.upper()} for kind in ("thinking", "text", "refusal")]
    given = [
        {"role": "assistant", "content": parts, "tool_calls": [{"id": "1", **CALL["function"]}]},
        {"role": "ipython", "content": {"sky": "rain"}},
    ]
    assert Chat(given).messages == [
        {
            "role": "assistant",
            "content": "TEXT\nREFUSAL",
            "reasoning_content": "THINKING",
            "tool_calls": [{"id": "1", "function": CALL["function"]}],
        },
        {"role": "ipython", "content": '{"sky": "rain"}'},
    ]


@pytest.mark.parametrize(
    ("spelled", "reason"),
    [
        ("Hello", "valid JSON"),
        ("{}", "must be a list"),
        ("[]", "at least one"),
        ('["Hello"]', r"messages\[0\] must be an object"),
        ('[{"content": "a"}]', r"messages\[0\].role must be one of"),
        ('[{"role": "user"}]', r"messages\[0\].content must be a string"),
        ('[{"role": "user", "content": [{"type": "image_url"}]}]', r"content\[0\] has the type 'image_url'"),
        ('[{"role": "user", "content": "a", "images": ["AA=="]}]', "is not an image"),
        ('[{"role": "user", "content": [{"type": "text"}]}]', r"content\[0\].text must be a string"),
        ('[{"role": "user", "content": "\\ud800"}]', "surrogate"),
        ('[{"role": "user", "content": "a", "x": NaN}]', "valid JSON"),
        ('[{"role": "assistant", "tool_calls": [1]}]', r"tool_calls\[0\].function must be"),
        ('[{"role": "assistant", "tool_calls": [{"id": "1"}]}]', r"tool_calls\[0\].function must be"),
        ('[{"role": "user", "content": [{"type": "thinking", "thinking": "a"}]}]', "has the type 'thinking'"),
        pytest.param("[" * 65 + "]" * 65, "nests more than 64", id="deep"),
        pytest.param("[" * 100_000, "nests more than 64", id="bottomless"),
    ],
)
def test_bad_messages_are_refused_by_name(spelled, reason):
    with pytest.raises(InvalidArgument, match=reason):
        Chat(spelled)


def test_tools():
    def read_tools(tools):
        return Chat([{"role": "user", "content": "Hi"}], tools).tools

    assert read_tools(None) == read_tools("[]") == []
    assert read_tools(json.dumps([TOOL, TOOL["function"]])) == [TOOL, TOOL["function"]]
    with pytest.raises(InvalidArgument, match=r"tools\[1\] must be a function with a name"):
        read_tools(json.dumps([TOOL, {"type": "web_search"}]))


def rendered(template, messages, tools):
    tokenizer = ChatTokenizer(None, template, byte_tokenizer())
    return json.loads(tokenizer.decode(tokenizer.render(Chat(messages, tools), 4096)))


def test_a_template_that_knows_tools_gets_them_with_arguments_as_objects():
    called = [{"role": "assistant", "content": "", "tool_calls": [CALL]}]
    (message,), tools = rendered("{{ [messages, tools] | tojson }}", called, [TOOL])
    assert message["tool_calls"] == [CALL | {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}]
    assert tools == [TOOL]


def test_a_template_that_skips_tools_gets_them_as_text():
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
    ]
    system, call = rendered("{{ messages | map(attribute='content') | list | tojson }}", messages, [TOOL])
    assert system.startswith("Be brief.\n\n") and json.dumps(TOOL) in system
    assert call == '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def test_a_key_in_a_tool_cannot_spell_a_special_token():
    tool = {"name": "f", "parameters": {"properties": {"<|start|>": {}}}}
    assert rendered("{{ tools | tojson }}", [{"role": "user", "content": "Hi"}], [tool]) == [tool]
