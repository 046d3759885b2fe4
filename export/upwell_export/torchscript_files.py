"""Loads a saved TorchScript module, whose code does not say what it takes."""

import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from tritonclient.grpc.model_config_pb2 import DataType

from upwell_export import graphs, probes
from upwell_export.errors import ExportError, explained
from upwell_export.modules import load_module, parameter_names
from upwell_export.source import TRITON_TYPES, Arrays, Source, flatten

DTYPE_OF = {f"TYPE_{kind}": dtype for dtype, kind in TRITON_TYPES.items()}


def load(path: Path, config: Any, max_length: int | None, **described: Any) -> Source:
    """`config` is that of the Triton model that held the file, if any."""
    with explained(f"Cannot load {path}.", keep_ours=True):
        members = _members(path)
        if "constants.pkl" not in members:
            raise ExportError(
                f"{path} is not TorchScript, or is cut short. For weights from torch.save, export the code "
                f"that builds the model: file.py:factory --weights {path}."
            )
        module = torch.jit.load(path, map_location="cpu").eval()
        parameters = parameter_names(module)
    tables = {len(weight) for weight in module.state_dict().values() if weight.ndim == 2}

    def run(arrays: Arrays) -> Arrays:
        with torch.no_grad():
            module(*(torch.from_numpy(array.copy()) for array in arrays.values()))
        return {}

    example = described.pop("example_inputs", None)
    if config and config.input:
        inputs = graphs.declare(_configured_inputs(config, parameters), example)
        inputs, example = probes.find_example(inputs, run, example, tables)
        described.setdefault("dynamic_axes", {tensor.name: tensor.dynamic_axes for tensor in inputs})
        result = module(*map(torch.tensor, example.values()))
        described.setdefault("output_names", _configured_outputs(config, result))
    elif example is None:
        if "traced_inputs.pkl" not in members:
            names = ", ".join(parameters)
            raise ExportError(f"{path} does not give its inputs, {names}. {probes.ASK_FOR_EXAMPLE}")
        _, example = probes.find_example(graphs.declare(_traced_inputs(path), None), run, None, tables)
    source = load_module(module, example, **described, max_length=max_length)
    probes.find_bounds(source.inputs, source.run, source.example, tables)
    return source


def _members(path: Path) -> set[str]:
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2] for name in archive.namelist()}


def _traced_inputs(path: Path) -> list[graphs.Declared]:
    with explained(f"Cannot tell the inputs of {path}. {probes.ASK_FOR_EXAMPLE}"):
        # Another copy, since restoring a trace's shapes also ties its graph to them.
        traced = torch.jit.load(path, map_location="cpu", _restore_shapes=True)
        types = [value.type() for value in traced.graph.inputs()][1:]
        return [
            (name, str(each.dtype()).removeprefix("torch."), each.sizes())
            for name, each in zip(parameter_names(traced), types, strict=True)
        ]


def _configured_inputs(config: Any, parameters: list[str]) -> list[graphs.Declared]:
    declared: list[graphs.Declared] = []
    for each in _in_order(config.input, parameters):
        dims = [-1] * bool(config.max_batch_size)
        dims += each.reshape.shape if each.HasField("reshape") else each.dims
        dtype = DataType.Name(each.data_type)
        declared.append((each.name, DTYPE_OF.get(dtype, dtype), [None if dim < 0 else dim for dim in dims]))
    return declared


def _configured_outputs(config: Any, result: Any) -> list[str]:
    """A config may list the outputs in any order, and leave some out."""
    listed = [each.name for each in config.output]
    if isinstance(result, dict) and set(listed) <= result.keys():
        return list(result)
    names = [f"OUTPUT__{index}" for index in range(len(flatten(result)))]
    is_numbered = all(re.search(r"__\d+$", name) for name in listed)
    for place, name in enumerate(listed):
        index = int(name.rpartition("__")[2]) if is_numbered else place
        if index >= len(names):
            raise ExportError(f"config.pbtxt names the output {name}, and the model gives only {len(names)}.")
        names[index] = name
    return names


def _in_order(tensors: Any, parameters: list[str]) -> list[Any]:
    """As Triton's pytorch backend orders them: by `forward`'s names, by `NAME__INDEX`, or as listed."""
    if all(each.name in parameters for each in tensors):
        return sorted(tensors, key=lambda each: parameters.index(each.name))
    if all(re.search(r"__\d+$", each.name) for each in tensors):
        return sorted(tensors, key=lambda each: int(each.name.rpartition("__")[2]))
    return list(tensors)
