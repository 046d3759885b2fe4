"""Fuses attention, norms and activations into ONNX Runtime's operators, and folds constants."""

import contextlib
import io
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.transformers import fusion_options, onnx_model_bert

from upwell_export import onnx_graph, trimming

FUSED_DOMAIN = "com.microsoft"


def optimize(
    source: Path,
    path: Path,
    heads: int,
    width: int,
    *,
    fuse_attention: bool,
    shapes: Sequence[onnx.ValueInfoProto] = (),
) -> None:
    """`shapes` are those that `torch.export` gave the inner tensors, if it wrote the graph."""
    fusions = fusion_options.FusionOptions("bert")
    # Left to themselves, these assume that positions count from 0 and that all padding is on the right.
    fusions.use_raw_attention_mask(True)
    fusions.enable_embed_layer_norm = False
    fusions.enable_layer_norm = False  # Its RMS norm fails ONNX's checker. The runtime fuses that on loading.
    fusions.enable_attention = fuse_attention
    graph = onnx_model_bert.BertOnnxModel(onnx.load(source), heads, width)
    graph.model.graph.value_info.extend(shapes)
    if graph.model.producer_name == "pytorch" and graph.model.graph.value_info:
        _restate_padding_masks(graph)
        recorded = _RecordedShapes(graph.model.graph)
        graph.infer_runtime_shape = lambda *_, **__: recorded
    with contextlib.redirect_stdout(io.StringIO()):  # It prints each fusion that it has to give up.
        graph.optimize(fusions)
    graph.topological_sort()
    graph.model.graph.ClearField("value_info")
    if all(opset.domain != FUSED_DOMAIN for opset in graph.model.opset_import):
        graph.model.opset_import.add(domain=FUSED_DOMAIN, version=1)
    onnx_graph.save(graph.model, path)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        options = onnx_graph.session_options()
        # Higher levels would tie the file to this processor.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = f"{scratch}/model.onnx"
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "data")
        onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        model = onnx.load(options.optimized_model_filepath)
    model.graph.ClearField("value_info")  # With them, the runtime would fuse again what `trim` splits.
    if heads:
        trimming.trim(model.graph)
    onnx_graph.save(model, path)


class _RecordedShapes:
    """The shapes that `torch.export` proved. ONNX Runtime's own inference gives up on its graphs."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.known_vi_ = {each.name: each for each in (*graph.input, *graph.value_info, *graph.output)}

    def get_edge_shape(self, name: str) -> list[int | str] | None:
        if name not in self.known_vi_:
            return None
        dims = self.known_vi_[name].type.tensor_type.shape.dim
        return [dim.dim_param or dim.dim_value for dim in dims]


def _restate_padding_masks(graph: Any) -> None:
    """Rewrites transformers' padding mask as `where(1 - mask, lowest, 0)`, the form that the fusion knows."""
    producers, consumers = graph.output_name_to_node(), graph.input_name_to_nodes()
    for where in graph.get_nodes_by_op_type("Where"):
        name = where.output[0]
        mask = _padding_mask_behind(graph, where, producers)
        if mask is None or any(node.op_type != "Add" for node in consumers.get(name, ())):
            continue
        one, two = f"{name}_one", f"{name}_two"
        graph.add_initializer(onnx.numpy_helper.from_array(np.array([1]), one))
        graph.add_initializer(onnx.numpy_helper.from_array(np.array([2]), two))
        step = [f"{name}_{index}_restated" for index in range(6)]
        graph.add_nodes(
            [
                onnx.helper.make_node("Unsqueeze", [mask, one], [step[0]]),
                onnx.helper.make_node("Unsqueeze", [step[0], two], [step[1]]),
                onnx.helper.make_node("Expand", [step[1], one], [step[2]]),
                onnx.helper.make_node("Cast", [step[2]], [step[3]], to=onnx.TensorProto.INT64),
                onnx.helper.make_node("Sub", [one, step[3]], [step[4]]),
                onnx.helper.make_node("Cast", [step[4]], [step[5]], to=onnx.TensorProto.BOOL),
            ]
        )
        where.input[:] = step[5], where.input[2], where.input[1]
    graph.prune_graph()


def _padding_mask_behind(graph: Any, where: onnx.NodeProto, producers: dict[str, Any]) -> str | None:
    """The input behind `where(true & (query >= 0) & mask[row, key], 0, lowest)`, unless that is causal."""
    padding = graph.match_parent_path(where, ["And", "GatherND", "Cast"], [0, 1, 0], producers)
    everywhere = graph.match_parent_path(where, ["And", "And", "GreaterOrEqual"], [0, 0, 1], producers)
    if not padding or not everywhere or not graph.find_graph_input(padding[-1].input[0]):
        return None
    names = (everywhere[1].input[0], everywhere[2].input[1], where.input[1], where.input[2])
    *constants, lowest = (graph.get_constant_value(name) for name in names)
    return (
        padding[-1].input[0]
        if lowest is not None and all(map(np.array_equal, constants, (1, 0, 0)))
        else None
    )
