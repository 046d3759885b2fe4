"""What a family's template writes, its parser reads back, however the text was cut into tokens."""

import pytest

from tests.engine.chat.families import (
    FAMILIES,
    HELLO,
    Model,
    allows,
    calling,
    calls_of,
    family,
    read,
    template,
    tool,
)
from tests.support.reciter import tool_call
from upwell_engine.chat.messages import Events
from upwell_engine.chat.reply import ReplyParser
from upwell_engine.request import Completion, Delta

TEXT = {"type": "string"}
TOOLS = [
    tool(
        "edit",
        ["code"],
        code=TEXT,
        digits=TEXT,
        count={"type": "integer"},
        dry={"type": "boolean"},
        note={"anyOf": [TEXT, {"type": "null"}]},
        more={"type": "array"},
    ),
    tool("edit_all"),
]
ARGUMENTS = {
    "code": '    if a["}"] < b:\n        print("Köln\\n</tool_call></function>")\n',
    "count": -12,
    "digits": "007",
    "dry": True,
    "more": [1.5, None, {"a": ["b", {}]}, ""],
    "note": None,
}
CALLS = [("edit", ARGUMENTS), ("edit_all", {}), ("edit", {"code": "", "note": "12345"})]
DRAFT = f"Perhaps {tool_call('edit_all')}\n\nor not."
CALL = tool_call("edit", code="Köln")
FOUND = ("edit", {"code": "Köln"})


def parsed(job, pieces):
    parser, whole = ReplyParser(job.outline), Completion()
    for piece in [*pieces, None]:
        text = parser.flush() if piece is None else parser.feed(piece)
        reasoning, calls = parser.take()
        whole.add(Delta("r", 0, text, [], events=Events(reasoning, 0, calls)))
    return whole.reasoning, whole.text, calls_of(whole)


def check_every_split(job, text, expected):
    assert parsed(job, text) == expected
    for cut in range(len(text)):
        assert parsed(job, [text[:cut], text[cut:]]) == expected, cut


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("content", "count"), [("  Done:\n\n1 < 2 {}", 0), ("", 1), ("Let me see.", 3)])
def test_a_reply_comes_back_as_the_template_wrote_it(name, content, count):
    model = family(name)
    format = model.tokenizer.prompts.format
    reasoning, calls = DRAFT * format.thinks, CALLS[: count if format.calls.between else min(count, 1)]
    tokens = model.written(calling(*calls, content=content, reasoning=reasoning), TOOLS)
    job = model.job(TOOLS)
    reply = read(job, tokens)
    assert (reply.reasoning, reply.text, calls_of(reply)) == (reasoning, content, calls)
    assert reply.finish_reason == ("tool_calls" if calls else "stop")
    assert len(reasoning) <= reply.num_reasoning_tokens <= 2 * len(reasoning)
    assert allows(job, tokens)
    check_every_split(job, model.tokenizer.decode(tokens[:-1], False), (reasoning, content, calls))


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("llama3", '<|python_tag|>{"type": "function", "name": "edit", "parameters": {"code": "Köln"}}', ""),
        ("hermes", f"{CALL}\n", ""),
        ("mistral-old", '[TOOL_CALLS] [{"name": "edit", "arguments": {"code": "Köln"}}]', ""),
        ("mistral-args", '[TOOL_CALLS]edit[ARGS]{"code":"Köln"}', ""),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"code":"Köln"}',
            "One moment.",
        ),
    ],
)
def test_spellings_that_a_model_uses_and_its_template_does_not(name, text, content):
    model = family(name)
    check_every_split(job := model.job(TOOLS), text, ("", content, [FOUND]))
    assert allows(job, [*model.encode(text), model.end])


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"{CALL}\nDone.", "Done.", [FOUND]),
        (CALL.removesuffix("</tool_call>"), "", [FOUND]),
        ('<tool_call>{"name":"edit","arguments":{"code":"Köln"}}</tool_call>', "", [FOUND]),
        (f"<tool_call>[1]</tool_call> {CALL}", "<tool_call>[1]</tool_call>", [FOUND]),
        (f"Well. {CALL[:20]}", "Well.", []),
        *(
            (text, text, [])
            for text in (" a < b <tool \n", "x <tool_c", "\n<thin", "a <think>", CALL.replace("edit", "rm"))
        ),
    ],
)
def test_what_is_no_call_stays_text(text, content, calls):
    check_every_split(family("hermes").job(TOOLS), text, ("", content, calls))


def test_json_that_names_no_tool_is_text_to_llama():
    model, text = family("llama3"), '{"name": "editor", "age": 3}'
    tokens = [*model.encode(text), model.end]
    assert read(job := model.job(TOOLS), tokens).text == text and allows(job, tokens)


@pytest.mark.parametrize("tool_choice", [None, "none"])
def test_without_a_tool_choice_a_call_stays_text(tool_choice):
    check_every_split(family("hermes").job(TOOLS, tool_choice), f"<think>a</think>\n{CALL}", ("a", CALL, []))


@pytest.mark.parametrize("name", FAMILIES)
def test_arguments_stream_and_a_cut_call_can_come_back(name):
    model = family(name)
    tokens = model.written(calling(("edit", {"code": "abc~def"}), reasoning="Hm."), TOOLS)
    cut = tokens.index(model.encode("~")[0])
    reply = read(model.job(TOOLS, params={"max_tokens": cut}), tokens)
    (call,) = reply.tool_calls
    assert (call.name, call.arguments, reply.finish_reason) == ("edit", '{"code": "abc', "length")
    cut_short = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "edit", "arguments": call.arguments}}],
    }
    assert model.prompt([*HELLO, cut_short, *HELLO]) == model.prompt(
        [*HELLO, calling(("edit", {"code": "abc"})), *HELLO]
    )


def test_the_prompt_tells_whether_reasoning_is_open():
    model, text = family("qwen3.5"), "a</think>\n\nb"
    assert parsed(model.job(), text) == ("a", "b", [])
    assert parsed(model.job(reasoning_effort="none"), text) == ("", text, [])
    for begun, expected in (("<think>Hm, ", ("a", "b", [])), ("Yes, ", ("", text, []))):
        messages = [*HELLO, {"role": "assistant", "content": begun}]
        job = model.job(messages=messages, continue_final_message=True)
        assert model.tokenizer.decode(job.prompt).endswith(begun) and parsed(job, text) == expected


def test_stop_strings_cut_neither_reasoning_nor_calls():
    model = family("hermes")
    job = model.job(TOOLS, params={"stop": ["\n", "ö"]})
    reply = read(job, [*model.encode(f"<think>\nö\n</think>\n\n{CALL}"), model.end])
    assert (reply.reasoning, calls_of(reply), reply.stop_reason) == ("ö", [FOUND], None)
    reply = read(job, model.encode("<think>\na\n</think>\n\nKöln"))
    assert (reply.text, reply.finish_reason, reply.stop_reason) == ("K", "stop", "ö")


@pytest.mark.parametrize(
    "stop", ["<|start|>", "\n<|start|>", "<|start|>user", "<|start|>user<|pad|>", "[ARGS]"]
)
def test_a_stop_string_may_be_or_hold_a_special_token(stop):
    model = family("mistral-args")
    job = model.job(params={"stop": stop})
    reply = read(job, model.encode(f"a<|pad|>b{stop}c"))
    assert (reply.text, reply.finish_reason, reply.stop_reason) == ("ab", "stop", stop)
    if stop != "<|start|>":
        assert read(job, [*model.encode("a<|start|>b<|start|>"), model.end]).text == "ab"


def test_a_response_template_comes_before_the_chat_template():
    fields = {
        "thinking": {"open": "<plan>", "close_pattern": r"</plan>\s*"},
        "tool_calls": {
            "open_pattern": r"\s*<use>(?P<name>\w+)\n",
            "close": ["</use>"],
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    }
    model = Model(template(""), response_template={"start_anchor": "assistant:", "fields": fields})
    text = '<plan>a</plan>b <use>edit\n{"code": "Köln"}</use><use>edit_all\n{}</use>'
    check_every_split(job := model.job(TOOLS), text, ("a", "b", [FOUND, ("edit_all", {})]))
    assert allows(job, [*model.encode(text), model.end])
    assert model.tokenizer.prompts.capabilities == ["tools", "thinking"]


def test_capabilities_are_what_the_template_shows():
    assert family("llama3").tokenizer.prompts.capabilities == ["tools"]
    assert family("gpt-oss").tokenizer.prompts.capabilities == ["tools", "thinking"]
    assert Model("{{ messages | map(attribute='content') | join }}").tokenizer.prompts.capabilities == []
