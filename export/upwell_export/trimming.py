"""Takes work that changes no answer out of a transformer's fused graph."""

from collections import defaultdict

import numpy as np
import onnx
from onnx.helper import get_attribute_value, make_node

# Each computes a token from that token alone.
TOKENWISE = {"Add", "Mul", "MatMul", "LayerNormalization", "BiasGelu", "Gelu", "FastGelu", "Relu"}


def trim(graph: onnx.GraphProto) -> None:
    """The graph's constants must be initializers, and its states [batch, length, width]."""
    nodes = [part for node in graph.node for part in _unfuse_skip_norm(node)]
    nodes = _keep_first_token(graph, nodes)
    del graph.node[:]
    graph.node.extend(nodes)


def _unfuse_skip_norm(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """On the CPU it takes four times as long as its parts. On a GPU, the runtime may fuse them on loading."""
    if node.op_type != "SkipLayerNormalization" or any(node.output[1:3]):
        return [node]
    states, skip, scale, shift, bias = [*node.input, "", ""][:5]
    output, _, _, total = [*node.output, "", "", ""][:4]
    biased, total = f"{output}_biased" if bias else states, total or f"{output}_sum"
    epsilon = _attribute(node, "epsilon", 1e-12)
    return [
        *([make_node("Add", [states, bias], [biased], biased)] if bias else []),
        make_node("Add", [biased, skip], [total], total),
        make_node("LayerNormalization", [total, scale, shift], [output], node.name, epsilon=epsilon),
    ]


def _keep_first_token(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Where a head reads only the first token, all that follows the last attention needs no other."""
    constants = {each.name: each for each in graph.initializer}
    readers = defaultdict(list, {each.name: [-1] for each in graph.output})
    for index, node in enumerate(nodes):
        for name in node.input:
            readers[name].append(index)

    def takes_first(node: onnx.NodeProto) -> bool:
        place = constants.get(node.input[1]) if node.op_type == "Gather" else None
        is_first = place is not None and not place.dims and onnx.numpy_helper.to_array(place) == 0
        return is_first and _attribute(node, "axis", 0) == 1

    def is_tokenwise(node: onnx.NodeProto) -> bool:
        ranks = [len(constants[name].dims) if name in constants else None for name in node.input]
        fits = ranks == [None, 2] if node.op_type == "MatMul" else all((rank or 0) < 2 for rank in ranks)
        return node.op_type in TOKENWISE and fits and _attribute(node, "axis", -1) == -1

    heads = {index for index, node in enumerate(nodes) if takes_first(node)}
    short: set[int] = set()
    for index, node in reversed(list(enumerate(nodes))):
        if is_tokenwise(node) and all(
            each in heads | short for name in node.output for each in readers[name]
        ):
            short.add(index)
    # A sum of embeddings, say, saves nothing, and its parts may have any rank.
    if not any(nodes[index].op_type == "MatMul" for index in short):
        return nodes
    bounds = {"first_token_start": 0, "first_token_end": 1, "first_token_axis": -2}
    graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array([at]), name) for name, at in bounds.items()
    )
    cut = {name: name for index in short for name in nodes[index].output}
    shapes = [each for each in graph.value_info if each.name not in cut]
    del graph.value_info[:]
    graph.value_info.extend(shapes)
    result = []
    for index, node in enumerate(nodes):
        for place, name in enumerate(node.input if index in short else ()):
            if name and name not in constants:
                if name not in cut:
                    cut[name] = f"{name}_first"
                    result.append(make_node("Slice", [name, *bounds], [cut[name]], cut[name]))
                node.input[place] = cut[name]
        result.append(node)
    return result


def _attribute(node: onnx.NodeProto, name: str, default: float) -> float:
    return next((get_attribute_value(each) for each in node.attribute if each.name == name), default)
