"""Strategies for whole requests: one that fits a model's metadata, and then what is done to it.

No request asks for `classification` or declares a huge shape. docs/internals/testing.md says why.
"""

import math
from dataclasses import dataclass, field

from hypothesis import strategies as st

from tests.fuzz import values

DATATYPES = ["BOOL", "UINT8", "INT32", "INT64", "UINT64", "FP16", "FP32", "FP64", "BYTES"]
SIZES = [0, 0, 1, 2, 5, 65, 600]
MOST_ELEMENTS = 20_000
PROMPTS = ("text_input", "input_ids", "messages")


@dataclass
class Tensor:
    name: str
    datatype: str
    shape: list[int]
    pattern: list
    """The elements repeat it."""
    count: int
    cut: int = 0
    """Bytes that are missing from the end of its binary form."""

    @property
    def elements(self):
        return [self.pattern[index % len(self.pattern)] for index in range(self.count)]


@dataclass
class Request:
    tensors: list[Tensor]
    parameters: dict = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)


@st.composite
def requests(draw, metadata, config):
    optional = [each["name"] for each in config["input"] if each["optional"]]
    # Of the inputs that can hold the prompt, one is needed.
    prompts = [name for name in optional if name in PROMPTS]
    chosen = {draw(st.sampled_from(prompts))} if prompts else set()
    if "sampling_parameters" in optional and draw(values.mostly(st.just(True), st.just(False))):
        chosen.add("sampling_parameters")
    if optional:
        chosen |= draw(st.sets(st.sampled_from(optional), max_size=3))
    rows, length = draw(st.integers(1, 2)), draw(st.integers(3, 6))
    request = Request([])
    for declared in metadata["inputs"]:
        name, datatype = declared["name"], declared["datatype"]
        if name in chosen or name not in optional:
            shape = [length if size == -1 else size for size in declared["shape"]]
            if config["max_batch_size"]:
                shape[0] = rows
            pattern = draw(st.lists(values.usual(name, datatype), min_size=1, max_size=2))
            request.tensors.append(Tensor(name, datatype, shape, pattern, math.prod(shape)))
    for damage in draw(st.lists(st.sampled_from(DAMAGES), max_size=2)):
        if request.tensors or damage in (_add_parameters, _choose_outputs, _add_tensor):
            damage(draw, request, metadata)
    return request


def _any_tensor(draw, request):
    return request.tensors[draw(st.integers(0, len(request.tensors) - 1))]


def _refill(tensor):
    count = abs(math.prod(tensor.shape))
    tensor.count = count if count <= MOST_ELEMENTS else tensor.count


def _use_extremes(draw, request, metadata):
    tensor = _any_tensor(draw, request)
    tensor.pattern = [draw(values.extreme(tensor.datatype)), *tensor.pattern[: draw(st.integers(0, 1))]]


def _resize_one_axis(draw, request, metadata):
    tensor = _any_tensor(draw, request)
    if tensor.shape:
        tensor.shape[draw(st.integers(0, len(tensor.shape) - 1))] = draw(st.sampled_from([*SIZES, -1]))
        _refill(tensor)


def _resize_together(draw, request, metadata):
    """Triton refuses inputs that disagree, so this reaches the model more often."""
    axis, size = draw(st.sampled_from([0, -1])), draw(st.sampled_from(SIZES))
    for tensor in request.tensors:
        if tensor.shape and (axis == 0 or tensor.shape[axis] > 1):
            tensor.shape[axis] = size
            _refill(tensor)


def _claim_no_rows(draw, request, metadata):
    """Triton takes this for a request without a batch axis, if it brings one row of data."""
    for tensor in request.tensors:
        tensor.shape[:1] = [0]
        tensor.count = min(MOST_ELEMENTS, abs(math.prod(tensor.shape[1:])))


def _change_rank(draw, request, metadata):
    tensor = _any_tensor(draw, request)
    tensor.shape = draw(st.sampled_from([[], [tensor.count], [1, *tensor.shape], [*tensor.shape, 1]]))


def _change_type(draw, request, metadata):
    tensor = _any_tensor(draw, request)
    tensor.datatype = draw(st.sampled_from(DATATYPES))
    tensor.pattern = [draw(values.extreme(tensor.datatype))]


def _misstate_length(draw, request, metadata):
    tensor = _any_tensor(draw, request)
    tensor.count, tensor.cut = max(0, tensor.count + draw(st.integers(-1, 1))), draw(st.integers(0, 3))


def _drop_tensor(draw, request, metadata):
    request.tensors.remove(_any_tensor(draw, request))


def _add_tensor(draw, request, metadata):
    names = st.sampled_from(["", *(each["name"] for each in metadata["inputs"])]) | values.words
    request.tensors.append(Tensor(draw(names), "INT32", [1], [1], 1))


def _add_parameters(draw, request, metadata):
    request.parameters = draw(values.parameters)
    # It would replace them.
    request.tensors = [tensor for tensor in request.tensors if tensor.name != "sampling_parameters"]


def _choose_outputs(draw, request, metadata):
    names = st.sampled_from([each["name"] for each in metadata["outputs"]])
    request.outputs = draw(st.lists(values.mostly(names, values.words), min_size=1, max_size=2))


DAMAGES = [
    *[_use_extremes] * 4,
    _resize_one_axis,
    _resize_together,
    _claim_no_rows,
    _change_rank,
    _change_type,
    _misstate_length,
    _drop_tensor,
    _add_tensor,
    _add_parameters,
    _choose_outputs,
]
