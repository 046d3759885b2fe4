"""Writes, rewrites and opens ONNX files."""

import shutil
from pathlib import Path

import onnx
import onnxruntime

from upwell_export.source import Arrays, Run

OPSET = 18  # The lowest that `torch.export` writes, and the highest that tf2onnx is tested at.
# Protobuf stops at 2 GiB, and the graph itself needs some of that.
MAX_INLINE_BYTES = 2 * 10**9


def is_large(model: onnx.ModelProto) -> bool:
    constants = (attribute.t for node in model.graph.node for attribute in node.attribute)
    return sum(len(tensor.raw_data) for tensor in (*model.graph.initializer, *constants)) > MAX_INLINE_BYTES


def save(model: onnx.ModelProto, path: Path, *, check: bool = True) -> None:
    """Replaces the file, keeping large weights in one file beside it, and runs ONNX's checker."""
    data = path.with_name(f"{path.name}.data")
    data.unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=is_large(model), location=data.name, convert_attribute=True)
    if data.exists():
        shutil.copymode(path, data)  # Triton may run as another user.
    if check:
        onnx.checker.check_model(path)


def cast_to_float16(path: Path) -> None:
    """Inputs and outputs stay float32, so clients need not know."""
    from onnxruntime.transformers import onnx_model

    graph = onnx_model.OnnxModel(onnx.load(path))
    graph.convert_float_to_float16(
        use_symbolic_shape_infer=False, keep_io_types=True, disable_shape_infer=is_large(graph.model)
    )
    graph.topological_sort()
    save(graph.model, path)


def open_session(path: Path) -> Run:
    session = onnxruntime.InferenceSession(path, session_options(), ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Arrays) -> Arrays:
        return dict(zip(names, session.run(names, inputs), strict=True))

    return run


def session_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures are raised as well as logged.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options
