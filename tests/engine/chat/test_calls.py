"""Whatever tokens a grammar lets through make valid calls."""

import datetime
import decimal
import enum
import json
import pathlib
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tests.engine.chat.families import (
    FAMILIES,
    HELLO,
    allows,
    calling,
    calls_of,
    family,
    masks,
    read,
    tool,
    wander,
)
from tests.support.engines import steady_clock
from tests.support.reciter import tool_call, write_reciter
from upwell_engine import LLM, SamplingParams
from upwell_engine.chat import schemas
from upwell_engine.chat.messages import Chat
from upwell_engine.errors import InvalidArgument
from upwell_engine.sampling import grammar, grammar_reply
from upwell_engine.speculation.ngram import NgramDrafter
from upwell_engine.speculation.speculator import Speculator

SYNTAXES = ["hermes", "qwen3.5", "gemma4"]
SHORT = {"type": "string", "maxLength": 3}
SMALL = {"type": "integer", "minimum": 0, "maximum": 20}
POINT = {"type": "object", "properties": {"x": SMALL, "y": SHORT}, "required": ["x"]}
TOOLS = [
    tool(
        "get",
        ["city"],
        city=SHORT,
        unit={"enum": ["C", "F", 1, None]},
        code={"type": "string", "pattern": r"^\d{2}$"},
    ),
    tool(
        "get_all",
        ["at", "sure"],
        at={"type": "array", "items": POINT, "maxItems": 2},
        sure={"type": "boolean"},
    ),
    tool("wait"),
]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
ANSWER = {
    "type": "object",
    "properties": {"note": SHORT},
    "required": ["note"],
    "additionalProperties": False,
}


def past_reasoning(model):
    """A wanderer would never close the reasoning."""
    format, start = model.tokenizer.prompts.format, model.job().outline.start
    return (
        model.encode(("" if start.name == "REASONING" else format.reasoning[0]) + format.reasoning[1])
        * format.thinks
    )


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_any_way_through_the_grammar_is_valid(name, choice):
    model, rng, made = family(name), random.Random(0), []
    job, start = model.job(TOOLS, choice), past_reasoning(model)
    if choice == "auto":
        start += model.encode("So: " + model.tokenizer.prompts.format.calls.triggers(["get"])[0])
    for tokens in filter(None, (wander(model, job, rng, start) for _ in range(6))):
        reply = read(job, tokens)
        assert (reply.finish_reason, reply.text) == ("tool_calls", "So:" if choice == "auto" else ""), reply
        made.append(calls_of(reply))
        for called, arguments in made[-1]:
            jsonschema.validate(arguments, SCHEMAS[called] | {"additionalProperties": False})
    assert len(made) >= 4


@pytest.mark.parametrize("name", FAMILIES)
def test_a_typed_answer_or_calls_follow_the_reasoning(name):
    model = family(name)
    job = model.job(TOOLS, params={"structured_outputs": {"json": ANSWER}})

    def allowed(*calls, content=""):
        return allows(job, model.written(calling(*calls, content=content, reasoning="Not JSON."), TOOLS))

    assert allowed(("wait", {})) and allowed(content='{"note": "a"}')
    assert not (allowed(content="Hello") or allowed(content='{"note": 1}') or allowed(("rm", {})))
    if model.tokenizer.prompts.format.thinks:
        thinking = model.written(calling(content="a", reasoning="Hm~"), TOOLS)
        assert not allows(job, [*thinking[: thinking.index(model.encode("~")[0])], model.end])


@pytest.mark.parametrize("name", SYNTAXES)
def test_which_calls_each_choice_allows(name):
    model, get, wait = family(name), ("get", {"unit": "C", "city": "Rom"}), ("wait", {})

    def allowed(choice, *calls, **options):
        return allows(
            model.job(TOOLS, choice, **options), model.written(calling(*calls, reasoning="a"), TOOLS)
        )

    assert allowed("required", get, wait) and allowed("auto") and not allowed("required")
    assert allowed("auto", get, parallel_tool_calls=False) and not allowed(
        "auto", get, wait, parallel_tool_calls=False
    )
    assert allowed(TOOLS[2], wait) and not allowed(TOOLS[2], get) and not allowed(TOOLS[2], wait, wait)
    for wrong in (
        {},
        {"city": "Roma"},
        {"city": "a", "unit": "K"},
        {"city": "a", "other": 1},
        {"city": "a", "code": "1"},
    ):
        assert not allowed("auto", ("get", wrong)), wrong


@pytest.mark.parametrize("name", ["hermes", "qwen3.5", "mistral-args", "gpt-oss"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_drafts_across_any_boundary_change_no_mask(name, choice):
    model, rng = family(name), random.Random(0)
    job = model.job(TOOLS, choice)
    tokens = model.written(calling(("get", {"city": "Rom"}), reasoning="Hm."), TOOLS)
    plain = job.grammar.copy()
    expected = [masks(plain, tokens[:count])[0] for count in range(len(tokens))]
    drafting, so_far = job.grammar.copy(), []
    while len(so_far) < len(tokens) - 1:
        right = tokens[len(so_far) : -1][: rng.randrange(12)]
        found = masks(drafting, so_far, right + rng.sample(tokens[:-1], 3))
        assert found[: len(right) + 1] == expected[len(so_far) :][: len(right) + 1]
        so_far += tokens[len(so_far) :][: rng.randint(1, len(right) + 1)]
        drafting.check(so_far, 0, len(so_far))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list["Dog"] = []


Colour = enum.Enum("Colour", {"red": "red", "blue": "blue"})


class Order(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    when: datetime.datetime
    id: pydantic.UUID4
    price: decimal.Decimal
    path: pathlib.Path
    site: pydantic.HttpUrl
    secret: pydantic.SecretStr
    stock: dict[Colour, int]
    owners: dict[uuid.UUID, str]
    pair: tuple[int, str]
    colour: Colour | None = None


ID = "9f1c1a6e-3b1d-4c55-8e0a-0a1b2c3d4e5f"
ORDER = {
    "pet": {"kind": "dog", "friends": [{"kind": "dog"}]},
    "when": "2024-05-06T07:08:09Z",
    "id": ID,
    "price": 1.5,
    "path": "/tmp",
    "site": "https://example.com/a",
    "secret": "s",
    "stock": {"blue": 2},
    "owners": {ID: "Ada"},
    "pair": [1, "a"],
    "colour": "red",
}
# In the shapes of zod 4's toJSONSchema.
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "email": {
            "type": "string",
            "format": "email",
            "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2,}$",
        },
        "count": {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
        "env": {
            "type": "object",
            "propertyNames": {"type": "string"},
            "additionalProperties": {"type": "string"},
        },
        "key": {"type": "string", "format": "nanoid", "pattern": "^[a-z]{3}$"},
        "step": {"oneOf": [{"type": "object", "properties": {"op": {"const": op}}} for op in ("go", "halt")]},
        "next": {"$ref": "#"},
    },
    "additionalProperties": False,
}
FORM = {
    "email": "a.b@c.de",
    "count": 3,
    "env": {"A": "b"},
    "key": "abc",
    "step": {"op": "go"},
    "next": {"count": 1},
}


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize(
    ("schema", "right", "wrongs"),
    [
        (
            Order.model_json_schema(),
            ORDER,
            [
                {"pet": {}},
                {"when": "today"},
                {"id": "1"},
                {"stock": {"green": 1}},
                {"owners": {"a": ""}},
                {"pair": [1]},
            ],
        ),
        (
            ZOD,
            FORM,
            [{"email": "a..b@c.de"}, {"env": {"A": 1}}, {"key": "a"}, {"step": {}}, {"next": {"count": ""}}],
        ),
    ],
    ids=["pydantic", "zod"],
)
def test_ordinary_schemas_are_followed_as_tools_and_as_answers(name, schema, right, wrongs):
    model, tools = family(name), [{"name": "f", "parameters": schema, "strict": True}]
    calls, answers = model.job(tools, "required"), model.job(params={"structured_outputs": {"json": schema}})
    tokens = model.written(calling(("f", right), reasoning="a"), tools)
    assert calls_of(read(calls, tokens)) == [("f", right)]
    for change in [{}, *wrongs]:
        assert allows(calls, model.written(calling(("f", right | change), reasoning="a"), tools)) == (
            not change
        ), change
        answer = calling(content=json.dumps(right | change), reasoning="a")
        assert allows(answers, model.written(answer, [])) == (not change), change


@pytest.mark.parametrize("name", SYNTAXES)
def test_an_agents_tools_are_compiled_once_and_an_odd_one_costs_no_other(name, monkeypatch):
    many = {f"field{index}": {"type": "string", "description": "Long. " * 40} for index in range(8)}
    odd = tool(
        "odd", ["a"], a={"type": "string", "pattern": r"(a)\1"}, b={"$ref": "https://example.invalid/b"}
    )
    model, tools = (
        family(name),
        [*TOOLS, odd, *(tool(f"t{index}", set={"uniqueItems": True}, **many) for index in range(30))],
    )
    job = model.job(tools)
    for call, right in (("odd", {"a": "aa"}), True), (("odd", {}), False), (("get", {"city": "Roma"}), False):
        assert allows(job, model.written(calling(call, reasoning="a"), tools)) == right
    with pytest.raises(InvalidArgument, match="tools is not supported"):
        model.job([odd], "required")
    monkeypatch.setattr(grammar, "LLMatcher", None)
    assert model.job(
        tools, messages=[*HELLO, calling(("wait", {})), {"role": "tool", "content": "ok"}]
    ).grammar


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_malformed_schema_fails_no_request_under_auto(name):
    loop = {"anyOf": [{"$ref": "#/properties/a"}] * 900}
    odd = [
        loop,
        {"type": 5},
        {"enum": []},
        {"properties": [], "required": "a"},
        {"pattern": 1},
        {"minLength": "x"},
    ]
    tools = [tool(f"t{index}", ["a"], a=each) for index, each in enumerate(odd)] + [
        {"name": "f", "parameters": 1}
    ]
    model = family(name)
    tokens = model.written(calling(("t4", {"a": "b"}), reasoning="a"), tools)
    assert allows(job := model.job(tools), tokens) and calls_of(read(job, tokens)) == [("t4", {"a": "b"})]


def test_the_search_for_odd_schemas_is_bounded(monkeypatch):
    monkeypatch.setattr(grammar_reply, "MOST_TRIALS", 4)
    with pytest.raises(InvalidArgument, match="too many schemas"):
        family("hermes").job([tool(f"t{index}", ["a"], a={"pattern": "("}) for index in range(4)])


@pytest.mark.parametrize("piece", ["(?=[", "[(?=]"])
def test_a_pattern_of_unclosed_lookarounds_is_read_in_one_pass(piece):
    # Searched from each start, it would hold the interpreter for hours.
    schema = {"pattern": piece * 200_000}
    assert schemas.enforceable(schema, lenient=True) == schema


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"properties": {"a": SHORT, "b": SMALL}, "anyOf": [{"properties": {"a": {"const": "x"}}}]},
    ],
    ids=["any object", "a union beside properties"],
)
def test_no_argument_that_a_schema_asks_for_is_shut_out(name, schema):
    model, tools, call = family(name), [{"name": "f", "parameters": schema}], ("f", {"a": "x", "b": 1})
    tokens = model.written(calling(call, reasoning="a"), tools)
    assert allows(job := model.job(tools), tokens) and calls_of(read(job, tokens)) == [call]


def test_a_typed_answer_that_names_a_tool_is_not_lost():
    model, answer = family("llama3"), '{"best": {"name": "get", "uses": 3}}'
    job = model.job(TOOLS, params={"structured_outputs": {"json_object": True}})
    tokens = model.written(calling(content=answer), TOOLS)
    assert allows(job, tokens) and read(job, tokens).text == answer


def test_an_argument_may_escape_any_character():
    model = family("hermes")
    assert allows(
        model.job(TOOLS), model.encode(r'<tool_call>{"name": "get", "arguments": {"city": "K\u00f6"')
    )


def test_a_grammar_offers_no_reasoning_once_it_is_turned_off():
    model = family("gemma4")
    tokens = model.written(calling(("wait", {}), reasoning="a"), TOOLS)
    assert allows(model.job(TOOLS, "required"), tokens)
    assert not allows(model.job(TOOLS, "required", reasoning_effort="none"), tokens)


@pytest.mark.parametrize(
    ("tools", "choice", "params", "field"),
    [
        (TOOLS, "any", {}, "tool_choice"),
        (TOOLS, 1, {}, "tool_choice"),
        ([], "required", {}, "tool_choice"),
        (TOOLS[:1], TOOLS[1], {}, "tool_choice"),
        (TOOLS, "required", {"stop_token_ids": [9]}, "stop_token_ids"),
        (TOOLS, "required", {"ignore_eos": True}, "ignore_eos"),
    ],
)
def test_what_cannot_go_with_tools_is_refused_by_name(tools, choice, params, field):
    with pytest.raises(InvalidArgument, match=f"^{field} "):
        family("hermes").job(tools, choice, params=params)


DRAFT, CALL = tool_call("wait"), tool_call("get", city="Rom")
REPLIES = {
    "sunny": "It is sunny.",
    "Invent": tool_call("rm", all=True),
    "": f"<think>\n{DRAFT}\n</think>\n\n{CALL}",
}


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("reciter"), REPLIES, context=2048)


def reply_of(llm, messages, **params):
    params = SamplingParams(**{"max_tokens": 200, "seed": 0} | params)
    return llm.generate([Chat(messages, TOOLS, "auto")], params, use_tqdm=False)[0].outputs[0]


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_tool_loop_runs_to_its_end_and_a_draft_in_reasoning_is_no_call(reciter, num_beams):
    llm = LLM(reciter)
    reply = reply_of(llm, HELLO, num_beams=num_beams)
    assert (reply.reasoning, calls_of(reply), reply.finish_reason) == (
        DRAFT,
        [("get", {"city": "Rom"})],
        "tool_calls",
    )
    history = [
        *HELLO,
        calling(*calls_of(reply), reasoning=reply.reasoning),
        {"role": "tool", "content": "sunny"},
    ]
    assert reply_of(llm, history, num_beams=num_beams).text == "It is sunny."


def test_a_model_that_invents_a_tool_is_held_to_one_that_was_offered(reciter):
    reply = reply_of(LLM(reciter), [{"role": "user", "content": "Invent"}])
    assert reply.tool_calls[0].name in SCHEMAS and not reply.text


def test_the_guard_screens_reasoning_and_arguments(reciter, tmp_path):
    (tmp_path / "blocked.txt").write_text("Rom\nwait\n")
    reply = reply_of(LLM(reciter, guard_file=str(tmp_path / "blocked.txt")), HELLO)
    assert (reply.reasoning, calls_of(reply)) == (DRAFT.replace("wait", "***"), [("get", {"city": "***"})])


def test_speculation_changes_no_call(tiny_llama):
    plain, drafting = LLM(tiny_llama), LLM(tiny_llama)
    plain._engine._speculator, drafting._engine._speculator = None, Speculator(NgramDrafter(), steady_clock())
    chats = [Chat([*HELLO, calling(("get", {"city": "Rom"}), ("wait", {})), *HELLO], TOOLS, "required")] * 4
    params = [SamplingParams(max_tokens=200, seed=seed) for seed in range(4)]
    results = plain.generate(chats, params, use_tqdm=False)
    assert drafting.generate(chats, params, use_tqdm=False) == results
    assert all(result.outputs[0].tool_calls for result in results)
    assert 0 < drafting._engine.stats().accepted_draft_tokens < drafting._engine.stats().drafted_tokens
