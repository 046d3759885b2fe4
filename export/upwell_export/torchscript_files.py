"""Loads a saved TorchScript module, which does not say what it takes."""

import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from tritonclient.grpc.model_config_pb2 import DataType

from upwell_export import graphs, probes
from upwell_export.errors import ExportError, explained
from upwell_export.modules import load_module, parameter_names
from upwell_export.source import TRITON_TYPES, Arrays, Source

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
    if config and config.input:
        described = (
            _from_config(module, parameters, config, tables, described.pop("example_inputs", None))
            | described
        )
    elif "example_inputs" not in described:
        if "traced_inputs.pkl" not in members:
            raise ExportError(
                f"{path} does not give its inputs, {', '.join(parameters)}. {probes.ASK_FOR_EXAMPLE}"
            )
        # Another copy, since reading a trace's example also fixes its graph to those shapes.
        with explained(f"Cannot read the example in {path}. {probes.ASK_FOR_EXAMPLE}"):
            traced = torch.jit.load(path, map_location="cpu", _restore_shapes=True)
            described["example_inputs"] = tuple(traced._c._retrieve_traced_inputs()["forward"])
    source = load_module(module, **described, max_length=max_length)
    probes.find_bounds(source.inputs, source.run, source.example, tables)
    return source


def _members(path: Path) -> set[str]:
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2] for name in archive.namelist()}


def _from_config(
    module: Any, parameters: list[str], config: Any, tables: set[int], example: Arrays | None
) -> dict[str, Any]:
    rows: list[Any] = [None] if config.max_batch_size else []
    declared = []
    for each in _in_order(config.input, parameters):
        dims = each.reshape.shape if each.HasField("reshape") else each.dims
        dtype = DataType.Name(each.data_type)
        declared.append(
            (each.name, DTYPE_OF.get(dtype, dtype), rows + [None if dim < 0 else dim for dim in dims])
        )

    def run(arrays: Arrays) -> Any:
        with torch.no_grad():
            module(*(torch.from_numpy(array.copy()) for array in arrays.values()))
        return {}

    inputs, example = probes.find_example(graphs.declare(declared, example), run, example, tables)
    return {
        "example_inputs": example,
        "dynamic_axes": {tensor.name: tensor.dynamic_axes for tensor in inputs},
        "output_names": [each.name for each in _in_order(config.output, [])],
    }


def _in_order(tensors: Any, parameters: list[str]) -> list[Any]:
    """As Triton's pytorch backend orders them: by `forward`'s names, by `NAME__INDEX`, or as listed."""
    if all(each.name in parameters for each in tensors):
        return sorted(tensors, key=lambda each: parameters.index(each.name))
    if all(re.search(r"__\d+$", each.name) for each in tensors):
        return sorted(tensors, key=lambda each: int(each.name.rpartition("__")[2]))
    return list(tensors)
