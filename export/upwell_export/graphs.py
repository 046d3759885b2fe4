"""A model that comes as a graph with declared tensors: an ONNX file, or one that was converted to ONNX."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from upwell_export import onnx_graph, probes
from upwell_export.errors import ExportError, explained
from upwell_export.source import MASK, TRITON_TYPES, Arrays, Run, Source, Tensor

TOKEN_INPUTS = ("input_ids", MASK, "token_type_ids", "position_ids")
Shape = list[int | str | None] | None  # None for an axis without a name, or for an unknown rank.
Declared = tuple[str, str, Shape]  # With the name and the type.


@dataclass(kw_only=True)
class GraphSource(Source):
    graph: onnx.ModelProto
    method: str  # What made the graph.
    reference: Run  # The model in its own runtime.

    def run(self, arrays: Arrays, module: Any = None) -> Arrays:
        return self.reference(arrays)


def load_onnx(path: Path, example: Arrays | None, max_length: int | None) -> GraphSource:
    with explained(f"Cannot load {path}."):
        graph = onnx.load(path, format="protobuf")
        run = onnx_graph.open_session(path)
    for index, node in enumerate(graph.graph.node):
        node.name = node.name or f"unnamed_{index}"  # int8 chooses layers by name.
    # Older files list their weights as inputs too.
    weights = {tensor.name for tensor in graph.graph.initializer}
    inputs = declare([_read(each) for each in graph.graph.input if each.name not in weights], example)
    outputs = [_read(each)[:2] for each in graph.graph.output]
    require_servable(outputs)
    return graph_source(graph, "copy", run, inputs, [name for name, _ in outputs], example, max_length)


def _read(value: onnx.ValueInfoProto) -> Declared:
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        return value.name, f"a {str(kind).removesuffix('_type')}", None
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name.replace("object", "string")
    # Converters make up a name for each axis that has none.
    shape: Shape = [
        dim.dim_value if dim.dim_value > 0 else re.sub(r"^(unk__\d+|\?|None)$", "", dim.dim_param) or None
        for dim in tensor.shape.dim
    ]
    return value.name, dtype, shape if tensor.HasField("shape") else None


def require_servable(tensors: list[tuple[str, str]]) -> None:
    for name, dtype in tensors:
        if dtype not in TRITON_TYPES:
            raise ExportError(f"{name} is {dtype}, and an export takes tensors of {', '.join(TRITON_TYPES)}.")


def declare(declared: list[Declared], example: Arrays | None) -> list[Tensor]:
    """Names the dynamic axes. The server refuses unequal sizes under one name, so few are shared."""
    if not declared:
        raise ExportError("The model has no inputs.")
    require_servable([(name, dtype) for name, dtype, _ in declared])
    inputs: list[Tensor] = []
    names: dict[Any, str] = {}
    has_tokens = {"input_ids", MASK} <= {name for name, _, _ in declared}
    for name, dtype, shape in declared:
        if shape is None and isinstance(example, dict) and name in example:
            shape = [size if index else None for index, size in enumerate(example[name].shape)]
        if shape is None:
            raise ExportError(f"The model does not give the rank of {name}. {probes.ASK_FOR_EXAMPLE}")
        tensor = Tensor(name, dtype, [])
        for index, axis in enumerate(shape):
            if axis is None:
                axis = "length" if has_tokens and name in TOKEN_INPUTS and index == 1 else f"{name}_{index}"
            tensor.shape.append(axis if isinstance(axis, int) else names.setdefault(axis, f"{name}_{index}"))
        inputs.append(tensor)
    return inputs


def graph_source(
    graph: onnx.ModelProto,
    method: str,
    run: Run,
    inputs: list[Tensor],
    output_names: list[str],
    example: Arrays | None,
    max_length: int | None,
) -> GraphSource:
    weights = {tensor.name: tensor.dims for tensor in graph.graph.initializer}
    tables = (weights.get(node.input[0]) for node in graph.graph.node if node.op_type == "Gather")
    inputs, example = probes.find_example(inputs, run, example, {dims[0] for dims in tables if dims})
    source = GraphSource(
        None,  # type: ignore[arg-type]
        inputs,
        output_names,
        example,
        [],
        graph=graph,
        method=method,
        reference=run,
    )
    probes.add_probes(source, max_length)
    # On an image smaller than a kernel, TensorFlow averages nothing and gives NaN, where others refuse.
    if probes.is_finite(run(example)):
        source.probes = [probe for probe in source.probes if probes.is_finite(run(probe))]
    # A graph may declare more freedom than it has.
    sizes = source.axis_sizes(example)
    for axis, size in sizes.items():
        if all(source.axis_sizes(probe).get(axis) == size for probe in source.probes):
            source.inputs = [
                replace(tensor, shape=[size if each == axis else each for each in tensor.shape])
                for tensor in source.inputs
            ]
            source.max_sizes.pop(axis, None)
            source.notes.append(f"The axis {axis} is fixed at {size}: the model ran at no other size.")
    return source
