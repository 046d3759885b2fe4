"""PyTorch to ONNX: through `torch.export`, or through TorchScript for a model that it cannot do."""

import contextlib
import copy
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript.optimizer
import onnxscript.rewriter
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch.nn.utils import rnn

from upwell_export import onnx_graph
from upwell_export.capture import export_program
from upwell_export.errors import silenced
from upwell_export.modules import parameter_names
from upwell_export.source import Source, Tensor

# The shape inference behind ONNX Runtime's fusions misreads later reductions, and these graphs need it.
TORCHSCRIPT_OPSET = 17
# ONNX Runtime recognises a GELU only where the factor 0.5 comes first or last.
GELU_ORDER = onnxscript.rewriter.RewriteRule(
    lambda op, x, half, z, one: op.Mul(x, op.Mul(half, op.Add(op.Erf(z), one))),
    lambda op, x, half, z, one: op.Mul(op.Mul(x, op.Add(op.Erf(z), one)), half),
)


def write_exported(source: Source, outputs: list[Tensor], path: Path) -> list[onnx.ValueInfoProto]:
    """Returns the shapes of the inner tensors, for `fusion`.

    Given those in the file, ONNX Runtime would fuse each sum with its norm, which is slower on the CPU.
    """
    # Both steps print graphs when they fail.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        program = torch.onnx.export(
            export_program(source),
            opset_version=onnx_graph.OPSET,
            input_names=[tensor.name for tensor in source.inputs],
            output_names=source.output_names,
            dynamic_shapes=(tuple(tensor.dynamic_axes for tensor in source.inputs),),
            optimize=False,
            verbose=False,
        )
    assert program
    # Left alone, a tied weight stays behind its Transpose, where the quantiser does not find it.
    onnxscript.optimizer.optimize_ir(
        program.model, should_fold=lambda node: node.op_type == "Transpose" or None
    )
    onnxscript.rewriter.rewrite(program.model, [GELU_ORDER])
    # Each node carries a stack trace, with the paths of the user's files.
    ClearMetadataAndDocStringPass()(program.model)
    model = program.model_proto
    # Without that metadata the file needs no newer format than its opset's, which older runtimes read.
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    shapes = [copy.copy(each) for each in model.graph.value_info]
    model.graph.ClearField("value_info")
    _save(model, source.inputs, outputs, path)
    return shapes


class _KeepPackedOutputs(torch.nn.Module):
    """The exporter crashes on an RNN whose packed output goes unused. `_save` drops these outputs."""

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


def _with_tensors_alone(source: Source, module: torch.jit.ScriptModule) -> torch.jit.ScriptModule:
    """The exporter fills in no argument's default, and cannot return a dict."""
    result = module(*source.arguments(source.example))
    is_dict = isinstance(result, dict)
    if not is_dict and len(parameter_names(module)) == len(source.inputs):
        return module
    arguments = ", ".join(f"input_{index}" for index in range(len(source.inputs)))
    returned = "".join(f"result[{key!r}], " for key in result) if is_dict else "result"
    holder = torch.nn.Module()
    holder.inner = module
    outer = torch.jit.script(holder)
    outer.define(
        f"def forward(self, {arguments}):\n  result = self.inner({arguments})\n  return ({returned})\n"
    )
    return outer.eval()


def write_torchscript(source: Source, module: torch.nn.Module, outputs: list[Tensor], path: Path) -> None:
    """Keeps a scripted module's branches, and traces any other."""
    if isinstance(module, torch.jit.ScriptModule):
        module = _with_tensors_alone(source, module)
    else:
        module = _KeepPackedOutputs(module).eval()
    # The exporter prints the graph when it fails.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch, torch.no_grad(), silenced(1):
        raw = Path(scratch, path.name)
        torch.onnx.export(
            module,
            source.arguments(source.example),
            str(raw),
            dynamo=False,
            opset_version=TORCHSCRIPT_OPSET,
            input_names=[tensor.name for tensor in source.inputs],
            output_names=source.output_names,
            dynamic_axes={tensor.name: tensor.dynamic_axes for tensor in source.inputs + outputs},
        )
        model = onnx.load(raw)
    _save(model, source.inputs, outputs, path)


def _save(model: onnx.ModelProto, inputs: list[Tensor], outputs: list[Tensor], path: Path) -> None:
    # An exporter may drop an input that the model ignores, or leave a fixed output size open.
    _replace(model.graph.input, [_declare(tensor) for tensor in inputs])
    _replace(model.graph.output, [_declare(tensor) for tensor in outputs])
    onnx_graph.save(model, path)


def _replace(field: Any, values: list[onnx.ValueInfoProto]) -> None:
    del field[:]
    field.extend(values)


def _declare(tensor: Tensor) -> onnx.ValueInfoProto:
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
    return onnx.helper.make_tensor_value_info(tensor.name, element, tensor.shape)
