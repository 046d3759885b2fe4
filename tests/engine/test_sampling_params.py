import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from upwell_engine import SamplingParams
from upwell_engine.errors import InvalidArgument


def test_strings_from_the_wire_are_cast():
    wire = {"max_tokens": "100", "temperature": "0.1", "ignore_eos": "false", "stop": "x", "top_p": None}
    assert SamplingParams.from_dict(wire) == SamplingParams(max_tokens=100, temperature=0.1, stop=["x"])
    assert SamplingParams.from_dict({"logit_bias": '{"5": "-2"}'}).logit_bias == {5: -2.0}
    assert SamplingParams.from_dict({"max_tokens": None}).max_tokens is None


def test_older_names_for_beams():
    assert SamplingParams.from_dict({"use_beam_search": True, "best_of": 4}).num_beams == 4
    assert SamplingParams.from_dict({"use_beam_search": "false", "best_of": 1}) == SamplingParams()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"temperature": -1}, "temperature must be a number from 0 to 1000, not -1"),
        ({"temperature": math.nan}, "temperature must be"),
        ({"top_p": 0}, "top_p must be a number above 0 and at most 1"),
        ({"top_k": 1.5}, "top_k must be an integer"),
        ({"max_tokens": True}, "max_tokens must be an integer"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"min_tokens": 17}, r"min_tokens must be at most max_tokens \(16\)"),
        ({"ignore_eos": "maybe"}, "ignore_eos must be true or false"),
        ({"stop": [""]}, "stop must be made of strings of 1 to 256"),
        ({"stop": ["x"] * 65}, "stop may hold at most 64"),
        ({"n": 3, "num_beams": 2}, "n must be at most num_beams"),
        ({"best_of": 3}, "best_of must be equal to n"),
        ({"temprature": 1}, "unknown parameter 'temprature'; did you mean temperature"),
        (
            {"structured_outputs": {"grammar": "x"}},
            "exactly one of the keys json, json_object, regex, choice",
        ),
        ({"structured_outputs": "{"}, "structured_outputs must be valid JSON"),
        ({"structured_outputs": {"choice": []}}, "at least one string"),
    ],
)
def test_a_bad_value_names_the_field_and_the_limit(values, message):
    with pytest.raises(InvalidArgument, match=message):
        SamplingParams.from_dict(values)


KEYS = st.sampled_from(["json", "regex", "choice", "json_object", "1"])
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)
NAMES = st.sampled_from([*vars(SamplingParams()), "best_of", "use_beam_search"])


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.dictionaries(NAMES, ANY_JSON, max_size=2))
def test_any_json_is_refused_cleanly_or_survives_a_round_trip(values):
    try:
        params = SamplingParams.from_dict(values)
    except InvalidArgument as error:
        assert any(name in str(error) for name in values)
        return
    assert SamplingParams.from_dict(json.loads(json.dumps(params.to_dict()))) == params
