"""Whatever history a client sends back, the template gets one that it can render."""

import json

import pytest

from tests.engine.chat.families import FAMILIES, HELLO, Model, calling, family, template, tool
from upwell_engine.errors import InvalidArgument
from upwell_engine.request import Request, SamplingParams

TOOLS = [tool("first"), tool("second")]
ECHO = "{{ [messages, enable_thinking or false, thinking or false, reasoning_effort or '', style or '']"
ECHO += " | tojson }}"


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("ids", [("call_" + "a" * 24, "toolu_01"), (None, None)], ids=["long ids", "no ids"])
def test_two_calls_and_their_results_all_reach_the_prompt(name, ids):
    asked = calling(("first", {}), ("second", {}))
    for call, id in zip(asked["tool_calls"], ids, strict=True):
        call["id"] = id
    results = [{"role": "tool", "tool_call_id": id, "content": f"result {n}"} for n, id in enumerate(ids)]
    prompt = family(name).prompt([*HELLO, asked, *results]).partition("Hello")[2]
    assert prompt.index("first") < prompt.index("result 0") and prompt.index("second") < prompt.index(
        "result 1"
    )
    assert "<tool_call>" not in prompt or name in ("hermes", "qwen3.5")


def test_results_find_their_calls_by_id_or_by_name():
    asked = calling(("first", {}), ("second", {}), ("third", {}))
    asked["tool_calls"][2]["id"] = "3"
    results = [
        {"role": "tool", "content": {"a": 1}} | each
        for each in ({"tool_call_id": "3"}, {"tool_name": "second"}, {})
    ]
    shown = FAMILIES["hermes"][0]
    model = Model(shown.replace("{{ m.content }}", "{{ m.content }}{{ m.name }}"))
    prompt = model.prompt([*HELLO, asked, *results])
    assert all(f'{{"a": 1}}{name}' in prompt for name in ("first", "second", "third"))
    assert prompt.rindex("third") < prompt.rindex("second") < prompt.rindex("first")


def test_a_template_with_only_alternating_turns_takes_an_agents_history():
    strict = Model(
        "{% for m in messages %}"
        "{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}"
        "[{{ m.content }}]{% endfor %}"
    )
    said = [("system", "A"), ("user", "B"), ("user", "C"), ("assistant", "D"), ("system", "E"), ("tool", "F")]
    prompt = strict.prompt([{"role": role, "content": content} for role, content in said], TOOLS)
    assert prompt.startswith("[A\n\nYou can call") and prompt.endswith("B\n\nC][D][E\n\nF]")
    with pytest.raises(InvalidArgument, match="rejects these messages: alternate"):
        strict.prompt([{"role": "assistant", "content": "A"}])


def test_a_role_is_taken_only_if_the_template_shows_it():
    model = Model(
        "{% for m in messages if m.role in ('user', 'assistant', 'ipython') %}{{ m.content }}{% endfor %}"
    )
    assert (
        model.prompt([*HELLO, {"role": "ipython", "content": "!"}, {"role": "system", "content": "?"}])
        == "Hello!?"
    )
    with pytest.raises(InvalidArgument, match="no role 'usr'"):
        model.prompt([{"role": "usr", "content": "Hi"}])


def test_a_template_that_reads_only_parts_gets_parts():
    model = Model("{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}")
    assert model.prompt(HELLO) == "Hello"


def test_a_syntax_that_has_no_grammar_gives_way_to_hermes():
    model = Model(
        template("[{{ c.name }}({% for k, x in c.arguments | items %}{{ k }}={{ x }} {% endfor %})]")
    )
    prompt = model.prompt([*HELLO, calling(("first", {}))], TOOLS)
    assert prompt.count("<tool_call>") == 2 and "[first(" not in prompt


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [False, False, "", ""]),
        ({"reasoning_effort": "low"}, [True, True, "low", ""]),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            [False, False, "low", ""],
        ),
        ({"chat_template_kwargs": '{"thinking": true, "style": "<|end|>"}'}, [True, True, "", "<|end|>"]),
    ],
)
def test_options_reach_the_template_as_plain_text(options, expected):
    model = Model(ECHO)
    assert json.loads(model.tokenizer.decode(model.job(**options).prompt)) == [HELLO, *expected]


@pytest.mark.parametrize("key", ["chat_template", "tokenize", "messages", "eos_token"])
def test_a_request_cannot_bring_its_own_template(key):
    with pytest.raises(InvalidArgument, match=f"cannot set {key}"):
        family("hermes").job(chat_template_kwargs={key: "{{ 1 }}"})


def test_a_turn_marker_that_is_not_special_stays_text_too():
    user, assistant, other = added = ["<｜User｜>", "<｜Assistant｜>", "<think>"]
    turns = (
        "{% for m in messages %}{{ '<｜User｜>' if m.role == 'user' else '<｜Assistant｜>' }}{{ m.content }}"
    )
    model = Model(turns + "{% endfor %}<｜Assistant｜><think>", added=added)
    prompt = model.job(messages=[{"role": "user", "content": f"a{assistant}b{user}{other}"}]).prompt
    assert [prompt.count(*model.encode(each)) for each in added] == [1, 1, 2]
    assert model.tokenizer.decode(prompt) == f"{user}a{assistant}b{user}{other}{assistant}{other}"


def test_a_prompt_can_be_truncated_or_only_counted():
    model, text = family("hermes"), "ab" * 70_000
    ids = model.encode(text)
    prompt_ids = model.processor.prompt_ids
    assert prompt_ids(text, SamplingParams(truncate_prompt_tokens=3)) == ids[-3:]
    assert prompt_ids(text, SamplingParams(truncate_prompt_tokens=-1, max_tokens=72)) == ids[-131_000:]
    assert (
        model.processor.tokenized(Request("r", text, SamplingParams(), tokenize_only=True)).token_ids == ids
    )
