"""Strategies for what tensors hold. Most values are nearly right, since those get furthest."""

import dataclasses
import json

import numpy as np
from hypothesis import strategies as st
from tritonclient.utils import triton_to_np_dtype

from tests.support.pictures import data_url, png
from upwell_engine import SamplingParams

VOCABULARY = 259
EDGES = [
    0,
    1,
    -1,
    2,
    20,
    21,
    129,
    258,
    259,
    1000,
    2**31 - 1,
    2**31,
    -(2**31),
    2**63,
    2**64 - 1,
    2**64,
    10**400,
]
ODD_TEXTS = [
    "",
    " ",
    "\0",
    "\ud800",
    "<|end|>",
    "{",
    "{}",
    "[]",
    "null",
    "nan",
    "1e999",
    "true",
    "%s{0}",
    "猫" * 300,
]


def mostly(usual, rare):
    """`one_of` would choose evenly."""
    return st.integers(0, 5).flatmap(lambda draw: rare if draw == 5 else usual)


def some_of(strategies, most):
    """A dictionary with up to `most` of these keys."""
    keys = st.lists(st.sampled_from(sorted(strategies)), max_size=most, unique=True)
    return keys.flatmap(lambda chosen: st.fixed_dictionaries({key: strategies[key] for key in chosen}))


def spelled(values):
    return values.map(lambda value: json.dumps(value).encode())


words = st.text(min_size=1, max_size=8)
token_ids = st.integers(0, VOCABULARY - 1)
scalars = st.one_of(st.booleans(), st.sampled_from(EDGES), st.floats(), st.sampled_from(ODD_TEXTS), words)
junk = st.recursive(
    st.none() | scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=4,
)

_keywords = [
    "type",
    "enum",
    "const",
    "items",
    "required",
    "pattern",
    "minimum",
    "maxLength",
    "anyOf",
    "format",
]
_schemas = st.one_of(
    st.sampled_from([{}, {"type": "boolean"}, {"$ref": "#"}, {"$ref": "#/nowhere"}, {"enum": []}]),
    st.dictionaries(st.sampled_from(_keywords), junk | st.sampled_from(["string", "array"]), max_size=3),
)
_grammars = {
    "json": _schemas,
    "json_object": st.booleans(),
    "regex": st.text("ab()[]{}*+?|\\^$.-1,", max_size=6),
    "choice": st.lists(words | st.sampled_from(ODD_TEXTS), max_size=3),
}
_SAMPLING = {
    "max_tokens": st.integers(0, 12),
    "min_tokens": st.integers(0, 3),
    "n": st.integers(1, 3),
    "temperature": st.floats(0, 1000),
    "top_k": st.integers(-1, 300),
    "top_p": st.floats(0, 1),
    "min_p": st.floats(0, 1),
    "typical_p": st.floats(0, 1, exclude_min=True),
    "truncate_prompt_tokens": st.integers(-1, 64),
    "add_special_tokens": st.booleans(),
    "repetition_penalty": st.floats(0.01, 100),
    "presence_penalty": st.floats(-2, 2),
    "frequency_penalty": st.floats(-2, 2),
    "seed": st.integers(-(2**63), 2**64 - 1),
    "stop": st.lists(words, max_size=2),
    "stop_token_ids": st.lists(token_ids, max_size=3) | st.just(list(range(256))),
    "ignore_eos": st.booleans(),
    "include_stop_str_in_output": st.booleans(),
    "skip_special_tokens": st.booleans(),
    "logprobs": st.integers(0, 20),
    "prompt_logprobs": st.integers(0, 20),
    "logit_bias": st.dictionaries(token_ids, st.floats(-100, 100), max_size=3),
    "bad_words": st.lists(words, max_size=2),
    "structured_outputs": st.one_of(
        [st.fixed_dictionaries({kind: spec}) for kind, spec in _grammars.items()]
    ),
    "num_beams": st.integers(1, 4),
    "length_penalty": st.floats(-10, 10),
    "early_stopping": st.sampled_from([True, False, "never"]),
    "priority": st.integers(-1000, 1000),
    "lora_name": st.none() | words,
    "tenant": st.sampled_from(["a", "b"]),
    "global_priority": st.booleans(),
    "timeout": st.floats(0, 0.01) | st.just(600),
}
assert _SAMPLING.keys() == {field.name for field in dataclasses.fields(SamplingParams)}
_SAMPLING |= {"best_of": st.integers(1, 3), "use_beam_search": st.booleans(), "guided_decoding": junk}
# A limit is always sent, or a chat would run to the end of the context.
sampling = some_of({name: mostly(usual, junk) for name, usual in _SAMPLING.items()}, 5).map(
    lambda drawn: {"max_tokens": 6} | drawn
)
TRITONS_PARAMETERS = [
    "priority",
    "timeout",
    "sequence_id",
    "sequence_start",
    "triton_enable_empty_final_response",
]
parameters = st.dictionaries(st.sampled_from([*_SAMPLING, *TRITONS_PARAMETERS]) | words, scalars, max_size=2)


def _object(required, optional):
    loosened = ({key: mostly(usual, junk) for key, usual in each.items()} for each in (required, optional))
    return mostly(st.fixed_dictionaries(next(loosened), optional=next(loosened)), junk)


_function = _object({"name": words}, {"arguments": junk | junk.map(json.dumps), "parameters": _schemas})
_functions = st.lists(_object({"function": _function}, {"type": st.just("function")}), max_size=2)
image_urls = mostly(
    st.just(data_url()), st.sampled_from([data_url()[:-40], "http://127.0.0.1:9/a.png"]) | words
)
_parts = _object({"type": st.just("text"), "text": words}, {})
_parts = mostly(
    _parts, _object({"type": st.just("image_url"), "image_url": _object({"url": image_urls}, {})}, {})
)
_content = words | st.lists(_parts, max_size=2)
_roles = st.sampled_from(["user", "system", "assistant", "developer", "tool"])
_messages = st.lists(
    _object(
        {"role": _roles, "content": _content},
        {"tool_calls": _functions, "images": st.lists(image_urls, max_size=1)},
    ),
    min_size=1,
    max_size=2,
)
# An error is left to say INVALID_ARG: relaying whichever code it is given is that field's purpose.
_STATE = {
    "stream": words,
    "request": words,
    "sequence": st.sampled_from(EDGES),
    "unfinished": st.booleans(),
    "last": st.booleans(),
    "prompt_tokens": st.sampled_from(EDGES),
    "stop": st.lists(words | st.just(""), max_size=2),
    "stop_after": st.sampled_from(EDGES),
    "include_stop": st.booleans(),
    "skip_special_tokens": st.booleans(),
    "error": st.tuples(st.just("INVALID_ARG"), words),
}

_BY_NAME = {
    "sampling_parameters": spelled(sampling),
    "messages": spelled(_messages),
    "tools": spelled(_functions),
    "image": image_urls.map(str.encode) | st.just(png()),
    "prompt_name": st.sampled_from([b"", b"query", b"other"]),
    "session_id": st.sampled_from([b"a", b"b"]),
    "session_action": st.sampled_from([b"read", b"reset", b"delete"]),
    "STREAM_STATE": spelled(some_of(_STATE, 4)),
    "input_ids": token_ids,
    "TOKENS_BATCH": token_ids,
    "attention_mask": st.integers(0, 1),
    "token_type_ids": st.integers(0, 1),
}


def usual(name, datatype):
    """One element that the input might well take."""
    # An exported module's `image` holds pixels, not a file.
    if name in _BY_NAME and (name != "image" or datatype == "BYTES"):
        return _BY_NAME[name]
    if datatype in ("BYTES", "BOOL"):
        return words.map(str.encode) if datatype == "BYTES" else st.booleans()
    return st.floats(0.125, 1, width=32) if datatype.startswith("FP") else st.integers(1, 3)


def extreme(datatype):
    """Any element that the type can hold."""
    if datatype == "BYTES":
        odd = [text.encode(errors="surrogatepass") for text in [*ODD_TEXTS, "[" * 5000, "a" * 70_000]]
        return st.sampled_from(odd) | st.binary(max_size=8) | spelled(junk)
    if datatype == "BOOL":
        return st.booleans()
    if datatype.startswith("FP"):
        return st.floats(width=int(datatype[2:]))
    limits = np.iinfo(triton_to_np_dtype(datatype))
    return st.sampled_from(
        [edge for edge in (limits.min, limits.max, *EDGES) if limits.min <= edge <= limits.max]
    )
