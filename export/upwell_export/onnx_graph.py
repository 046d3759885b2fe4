"""Writes, rewrites and opens ONNX files."""

import contextlib
import io
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch.nn.utils import rnn

from upwell_export.source import Arrays, Run, Source, Tensor

OPSET = 17  # The shape inference behind ONNX Runtime's fusions misreads later reductions.
FUSED_DOMAIN = "com.microsoft"
# Protobuf stops at 2 GiB, and the graph itself needs some of that.
MAX_INLINE_BYTES = 2 * 10**9


class _KeepPackedOutputs(torch.nn.Module):
    """The exporter crashes on an RNN whose packed output goes unused. `write` drops these outputs."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        extras = []

        def keep(layer: Any, received: Any, result: Any) -> None:
            if isinstance(result[0], rnn.PackedSequence):
                extras.append(rnn.pad_packed_sequence(result[0])[0])

        with contextlib.ExitStack() as hooks:
            for layer in self.module.modules():
                if isinstance(layer, torch.nn.RNNBase):
                    hooks.enter_context(layer.register_forward_hook(keep))
            return (*self.module(*inputs), *extras)


def write(source: Source, module: torch.nn.Module, outputs: list[Tensor], path: Path) -> None:
    if not isinstance(module, torch.jit.ScriptModule):
        module = _KeepPackedOutputs(module).eval()
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch, torch.no_grad():
        raw = Path(scratch, path.name)
        # The TorchScript-based exporter keeps a scripted module's branches, and takes seconds.
        torch.onnx.export(
            module,
            source.arguments(source.example),
            str(raw),
            dynamo=False,
            opset_version=OPSET,
            input_names=[tensor.name for tensor in source.inputs],
            output_names=source.output_names,
            dynamic_axes={tensor.name: tensor.dynamic_axes for tensor in source.inputs + outputs},
        )
        model = onnx.load(raw)
    # The exporter drops inputs that the model ignores, and leaves some fixed output sizes open.
    kept = {value.name: value for value in model.graph.input}
    inputs = [kept.get(tensor.name) or _declare(tensor) for tensor in source.inputs]
    del model.graph.input[:], model.graph.output[:]
    model.graph.input.extend(inputs)
    model.graph.output.extend(map(_declare, outputs))
    save(model, path)


def _declare(tensor: Tensor) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
    return onnx.helper.make_tensor_value_info(tensor.name, element, tensor.shape)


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


def optimize(path: Path, heads: int, width: int, *, fuse_attention: bool) -> None:
    """Fuses attention, norms and activations into ONNX Runtime's operators, and folds constants."""
    from onnxruntime.transformers import fusion_options, optimizer

    fusions = fusion_options.FusionOptions("bert")
    # Left to themselves, these assume that positions count from 0 and that all padding is on the right.
    fusions.use_raw_attention_mask(True)
    fusions.enable_embed_layer_norm = False
    fusions.enable_layer_norm = False  # Its RMS norm fails ONNX's checker. The runtime fuses that on loading.
    fusions.enable_attention = fuse_attention
    with contextlib.redirect_stdout(io.StringIO()):  # It prints each fusion that it has to give up.
        fused = optimizer.optimize_by_fusion(onnx.load(path), "bert", heads, width, fusions)
    fused.topological_sort()
    if all(opset.domain != FUSED_DOMAIN for opset in fused.model.opset_import):
        fused.model.opset_import.add(domain=FUSED_DOMAIN, version=1)
    save(fused.model, path)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        options = _options()
        # Higher levels would tie the file to this processor.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = f"{scratch}/model.onnx"
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "data")
        onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        save(onnx.load(options.optimized_model_filepath), path)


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
    session = onnxruntime.InferenceSession(path, _options(), ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Arrays) -> Arrays:
        return dict(zip(names, session.run(names, inputs), strict=True))

    return run


def _options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures are raised as well as logged.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options
