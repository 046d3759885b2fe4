import functools
import json
import threading

import jsonschema
import pytest
import regex
from transformers import AutoTokenizer

from tests.support.checkpoints import SMOLLM, write_tiny_checkpoint
from tests.support.engines import Driver, steady_clock
from upwell_engine import LLM, SamplingParams
from upwell_engine.errors import InvalidArgument
from upwell_engine.loading import load_engine
from upwell_engine.sampling import grammar
from upwell_engine.settings import EngineSettings
from upwell_engine.speculation.ngram import NgramDrafter
from upwell_engine.speculation.speculator import Speculator


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


SHORT = {"type": "string", "maxLength": 8}
FLAG = record(ok={"type": "boolean"})
TREE = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}]}
SCHEMAS = [
    FLAG,
    record(name=SHORT, age={"type": "integer", "minimum": 3, "maximum": 120}),
    {"enum": ["café", "猫", 'say "hi"', 7, None]},
    {
        "type": "array",
        "items": {"type": "integer", "multipleOf": 5, "maximum": 99, "minimum": 0},
        "maxItems": 4,
    },
    record(
        when={"type": "string", "format": "date"}, code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}
    ),
    record(inner=record(score={"type": "number", "minimum": 0, "exclusiveMaximum": 1})),
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    {"type": "array", "prefixItems": [{"const": "x"}, SHORT], "items": False, "minItems": 2},
    {"anyOf": [record(a={"type": "null"}), record(b=SHORT | {"minLength": 3})]},
    record(a=SHORT, b={"type": ["boolean", "null"]}) | {"required": ["b"]},
]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """A real vocabulary, whose tokens span a grammar's parts, with weights that wander all over it."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    return LLM(write_tiny_checkpoint(tmp_path_factory.mktemp("wordy"), tokenizer=tokenizer))


def outputs_of(llm, structured_outputs, **params):
    params = SamplingParams(**{"max_tokens": 64, "seed": 0} | params, structured_outputs=structured_outputs)
    return llm.generate("Answer:", params, use_tqdm=False)[0].outputs


def test_200_sampled_generations_validate(llm):
    stopped = 0
    for schema in SCHEMAS:
        for output in outputs_of(llm, {"json": schema}, n=20, temperature=1.3):
            if output.finish_reason == "stop":
                jsonschema.validate(json.loads(output.text), schema)
                stopped += 1
    assert stopped >= 180


@pytest.mark.parametrize(("schema", "pushed"), [(FLAG, "\n"), (FLAG, " "), (record(text=SHORT), "\t")])
def test_a_model_pushed_towards_whitespace_still_ends(llm, schema, pushed):
    (token,) = llm._engine.tokenizer.encode(pushed)
    (output,) = outputs_of(llm, {"json": schema}, logit_bias={token: 100}, max_tokens=128)
    assert output.finish_reason == "stop"
    jsonschema.validate(json.loads(output.text), schema)


def test_regex_choice_and_any_object(llm):
    pattern, choices = r"[a-f]{3}/\d{2}", ["yes", 'a "b" | c\\', "猫\n"]
    for output in outputs_of(llm, {"regex": pattern}, n=8):
        # Unlike `re`, this knows the digits of the latest Unicode.
        assert regex.fullmatch(pattern, output.text)
    assert {output.text for output in outputs_of(llm, {"choice": choices}, n=40, temperature=50)} == set(
        choices
    )
    # Random weights would never close a string, or the object.
    encode = llm._engine.tokenizer.encode
    bias = {encode(piece)[0]: 30 for piece in "{:}"} | {encode('"')[0]: 60}
    assert json.loads(outputs_of(llm, {"json_object": True}, logit_bias=bias)[0].text).keys() == {""}


def test_beams_follow_a_grammar(llm):
    beams = outputs_of(llm, {"json": SCHEMAS[1]}, num_beams=3, n=3)
    for beam in beams:
        jsonschema.validate(json.loads(beam.text), SCHEMAS[1])
    assert len({tuple(beam.token_ids) for beam in beams}) == 3


@pytest.mark.parametrize(
    ("structured_outputs", "reason"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"not": {"type": "string"}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json": {"type": "integer", "minimum": 5, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"regex": "(a"}, "unclosed group"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_the_reason(llm, structured_outputs, reason):
    with pytest.raises(InvalidArgument, match=f"is not supported: .*{reason}"):
        outputs_of(llm, structured_outputs)


def test_a_dead_end_fails_that_request_alone(tiny_llama):
    driver = Driver(load_engine(EngineSettings(model=tiny_llama)))
    stuck = driver.submit("x", structured_outputs={"choice": ["ab"]}, bad_words=["b"], n=2)
    good = driver.submit("x", structured_outputs={"choice": ["ab"]})
    driver.finish()
    assert "could not be followed" in driver.answers[stuck].failure.message
    assert driver.answers[good].text[0] == "ab"


def test_preemption_and_drafts_change_nothing(tiny_llama):
    params = {"structured_outputs": {"regex": "(abc|abd|x){20}"}, "max_tokens": 80, "n": 2}
    solo = load_engine(EngineSettings(model=tiny_llama))
    crowded = load_engine(EngineSettings(model=tiny_llama, num_kv_blocks=12))
    crowded._speculator = Speculator(NgramDrafter(), steady_clock())
    driver = Driver(crowded)
    names = [driver.submit("abc", seed=seed, **params) for seed in range(4)]
    driver.finish()
    for seed, name in enumerate(names):
        assert driver.answers[name] == Driver(solo).run("abc", seed=seed, **params)
    stats = crowded.stats()
    assert stats.preemptions > 0
    assert 0 < stats.accepted_draft_tokens < stats.drafted_tokens


def test_streams_go_on_while_a_grammar_compiles(tiny_llama, monkeypatch):
    compiling, may_finish, real_source = threading.Event(), threading.Event(), grammar._grammar_source

    def slow_source(*arguments):
        compiling.set()
        may_finish.wait(60)
        return real_source(*arguments)

    monkeypatch.setattr(grammar, "_grammar_source", slow_source)
    engine = load_engine(EngineSettings(model=tiny_llama))
    slow = Driver(engine)
    thread = threading.Thread(target=lambda: slow.submit("x", structured_outputs={"choice": ["ab"]}))
    thread.start()
    assert compiling.wait(60)
    assert Driver(engine).run("x").done
    assert thread.is_alive()
    may_finish.set()
    thread.join()
    slow.finish()
    assert slow.answers["0"].text[0] == "ab"


def chain_of_references(length):
    links = {str(index): {"items": {"$ref": f"#/$defs/{index + 1}"}} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    "structured_outputs",
    [{"json": chain_of_references(5000)}, {"regex": "a?" * 100_000}],
    ids=["overflows the stack", "takes gigabytes"],
)
def test_a_grammar_that_would_end_the_process_is_refused(llm, structured_outputs):
    with pytest.raises(InvalidArgument, match=r"too complex.*256 MiB"):
        outputs_of(llm, structured_outputs)
    assert outputs_of(llm, {"json": chain_of_references(50)}, max_tokens=1)[0].token_ids


def optional_properties(count):
    return {"type": "object", "properties": {f"p{index}": {"type": "null"} for index in range(count)}}


def test_too_many_optional_properties_are_refused_before_any_compiling(tiny_llama, monkeypatch):
    llm = LLM(tiny_llama)
    most = optional_properties(1000) | {"additionalProperties": False}
    jsonschema.validate(json.loads(outputs_of(llm, {"json": most}, max_tokens=512)[0].text), most)
    monkeypatch.setattr(grammar, "_passes_trial", None)
    for schema in (optional_properties(3000), record(inner=optional_properties(3000))):
        with pytest.raises(InvalidArgument, match="at most 1000 optional properties, not 3000"):
            outputs_of(llm, {"json": schema})


def test_too_many_alternatives_are_refused_in_our_own_words(tiny_llama, monkeypatch):
    monkeypatch.setattr(grammar.grammar_trial, "MAX_PARSER_ITEMS", 50)
    with pytest.raises(InvalidArgument, match="over 50 ways to go on from one point"):
        outputs_of(LLM(tiny_llama), {"json": optional_properties(100)})


def test_a_choice_may_hold_any_character(tiny_llama):
    every = "".join(map(chr, range(0xA1))) + "\u2028\U0001f642"
    assert outputs_of(LLM(tiny_llama), {"choice": [every]}, max_tokens=256)[0].text == every


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_stop_token_of_ones_own_cuts_the_text_as_a_stop_string_does(tiny_llama, num_beams):
    llm = LLM(tiny_llama)
    stop_ids = llm._engine.tokenizer.encode(",")
    (output,) = outputs_of(llm, {"choice": ["a,b"]}, stop_token_ids=stop_ids, num_beams=num_beams)
    assert (output.text, output.finish_reason) == ("a", "stop")


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_grammar_that_outgrows_its_limits_midway_fails_the_request(tiny_llama, monkeypatch, num_beams):
    few_states = functools.partial(grammar.LLParserLimits, max_lexer_states=20)
    monkeypatch.setattr(grammar, "LLParserLimits", few_states)
    with pytest.raises(InvalidArgument, match="prompt 0: structured_outputs could not be followed"):
        outputs_of(LLM(tiny_llama), {"regex": "[ab]{50}"}, num_beams=num_beams)
