"""Quantises an ONNX file to int8, keeping the layers that suffer most in float32 where it must."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from upwell_export import onnx_graph
from upwell_export.errors import CheckFailed, ExportError
from upwell_export.source import Arrays

# An embedding table stays float32: one scale for all its rows costs more accuracy than any other layer.
OPERATORS = {"dynamic": ("MatMul", "Gemm", "Attention", "LSTM"), "static": ("MatMul", "Gemm", "Conv")}
SHARES_KEPT_IN_FLOAT = (0, 1 / 8, 1 / 4, 1 / 2)


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: list[Arrays]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> Arrays | None:
        return next(self._samples, None)


def quantize(path: Path, mode: str, samples: list[Arrays], check: Callable[[Path], object]) -> str:
    """Replaces the file with the most fully quantised version that `check` accepts, and describes it."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        trial = Path(scratch, "trial.onnx")
        layers = _rank_layers(path, trial, OPERATORS[mode], samples[:8])
        if not layers:
            raise ExportError(
                f"--quantize {mode} converts {', '.join(OPERATORS[mode])} layers, and found none."
            )
        counts = sorted({int(share * len(layers)) for share in SHARES_KEPT_IN_FLOAT})
        for kept in counts:
            _convert(path, trial, mode, layers[kept:], samples)
            try:
                check(trial)
                break
            except CheckFailed:
                if kept == counts[-1]:
                    raise
        model = onnx.load(trial)
        converted = _count_int8_layers(model)
        onnx_graph.save(model, path)
    return f"{converted} of {len(layers)} layers are int8."


def _count_int8_layers(model: onnx.ModelProto) -> int:
    weights = {each.name for each in model.graph.initializer if each.data_type == onnx.TensorProto.INT8}
    weights |= {
        node.output[0]
        for node in model.graph.node
        if node.op_type == "DequantizeLinear" and node.input[0] in weights
    }
    return sum(node.input[1] in weights for node in model.graph.node if len(node.input) > 1)


def _rank_layers(path: Path, scratch: Path, operators: tuple[str, ...], samples: list[Arrays]) -> list[str]:
    """The layers with weights, those first whose input has outliers that one int8 scale serves worst."""
    model = onnx.load(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    input_of = {
        node.name: node.input[0]
        for node in model.graph.node
        if node.op_type in operators and node.input[1] in weights
    }
    watched = set(input_of.values()) - {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(watched))
    onnx_graph.save(model, scratch, check=False)
    run = onnx_graph.open_session(scratch)
    spread = dict.fromkeys(input_of.values(), 0.0)
    for sample in samples:
        values = run(sample)
        for name in spread:
            magnitudes = np.abs(values[name])
            spread[name] += magnitudes.max() / (magnitudes.mean() or 1)
    return sorted(input_of, key=lambda layer: -spread[input_of[layer]])


def _convert(path: Path, target: Path, mode: str, layers: list[str], samples: list[Arrays]) -> None:
    data = target.with_name(f"{target.name}.data")
    data.unlink(missing_ok=True)  # ONNX would append to it.
    common = {
        # The dynamic quantiser first turns each Gemm into a MatMul, which it renames.
        "nodes_to_quantize": [name for layer in layers for name in (layer, f"{layer}_MatMul")],
        "op_types_to_quantize": list(OPERATORS[mode]),
        "per_channel": True,
        # Without VNNI, ONNX Runtime adds pairs of products in 16 bits, which full-range weights overflow.
        "reduce_range": True,
        "weight_type": quantization.QuantType.QInt8,
        "use_external_data_format": path.with_name(f"{path.name}.data").exists(),
    }
    # Shape inference cannot see through fused operators.
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    if mode == "dynamic":
        quantization.quantize_dynamic(path, target, extra_options=extra, **common)
        return
    quantization.quantize_static(
        path,
        target,
        _Reader(samples),
        activation_type=quantization.QuantType.QUInt8,
        extra_options=extra | {"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
        **common,
    )
