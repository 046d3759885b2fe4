"""Loads a user's own `nn.Module` for export."""

import copy
import importlib.util
import inspect
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from upwell_export import probes
from upwell_export.errors import ExportError, explained
from upwell_export.source import MASK, Arrays, Source, Tensor, flatten, to_array

FACTORY_KEYS = ("model", "example_inputs", "dynamic_axes", "output_names", "labels")


class _ByName(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, names: list[str], in_order: bool) -> None:
        super().__init__()
        self.module, self.names, self.in_order = module, names, in_order

    def call(self, *tensors: torch.Tensor) -> Any:
        if self.in_order:
            return self.module(*tensors)
        return self.module(**dict(zip(self.names, tensors, strict=True)))

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return flatten(self.call(*tensors))


def call_factory(reference: str) -> dict[str, Any]:
    """What the function in `file.py:factory` returns, as arguments of `load_module`."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"_exported_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ExportError(f"There is no file {file}.")
    # TorchScript finds a class's source through sys.modules, and the file may import its neighbours.
    code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        with explained(f"{reference} failed."):
            spec.loader.exec_module(code)
            made = getattr(code, name)()
    finally:
        sys.path.remove(str(path.parent))
    if isinstance(made, torch.nn.Module):
        made = (made,)
    if isinstance(made, tuple):
        made = dict(zip(FACTORY_KEYS, made, strict=False))
    is_known = isinstance(made, dict) and set(made) <= set(FACTORY_KEYS)
    if not is_known or not isinstance(made.get("model"), torch.nn.Module):
        raise ExportError(f"{reference} must return (model, example_inputs), or a dict of {FACTORY_KEYS}.")
    return made


def load_module(
    model: torch.nn.Module,
    example_inputs: Any = None,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    output_names: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    *,
    weights: str | Path | None = None,
    max_length: int | None,
) -> Source:
    model = copy_module(model).cpu().eval()
    if weights:
        _load_weights(model, Path(weights))
    parameters = parameter_names(model)
    example, *others = _read_examples(example_inputs, parameters)
    names = list(example)
    inputs = _describe(example, dynamic_axes)
    # Names that the module does not know are only labels for its positional arguments.
    in_order = names == parameters[: len(names)] or not (set(names) & set(parameters) or "**" in parameters)
    module = _ByName(model, names, in_order).eval()
    source = Source(module, inputs, [], example, others, labels=[str(label) for label in labels or ()])
    result = _run_example(source, module)
    source.output_names = _name_outputs(result, output_names, names)
    is_flat = len(flatten(result)) == (1 if isinstance(result, torch.Tensor) else len(result))
    source.scriptable = model if in_order and is_flat else None
    probes.add_probes(source, max_length)
    return source


def copy_module(model: torch.nn.Module) -> torch.nn.Module:
    # deepcopy refuses a tensor that autograd computed, such as the weight that weight_norm keeps.
    kept = (value for part in model.modules() for value in vars(part).values())
    computed = {id(each): each.detach() for each in kept if isinstance(each, torch.Tensor) and each.grad_fn}
    with explained("The model cannot be copied for export."):
        return copy.deepcopy(model, computed)


def _load_weights(model: torch.nn.Module, path: Path) -> None:
    with explained(f"Cannot load the weights {path}."):
        if path.suffix == ".safetensors":
            safetensors.torch.load_model(model, path)
            return
        state = torch.load(path, "cpu", weights_only=True)
        # A training checkpoint holds the weights beside the optimiser's state.
        nested = [state[key] for key in ("state_dict", "model_state_dict", "model") if key in state]
        model.load_state_dict(nested[0] if nested else state)


def parameter_names(model: torch.nn.Module) -> list[str]:
    if isinstance(model, torch.jit.ScriptModule):
        return [argument.name for argument in model._c._get_method("forward").schema.arguments[1:]]
    parameters = inspect.signature(model.forward).parameters.values()
    return ["**" if each.kind is each.VAR_KEYWORD else each.name for each in parameters]


def _read_examples(given: Any, parameters: list[str]) -> list[Arrays]:
    if isinstance(given, torch.Tensor | np.ndarray):
        given = (given,)
    if isinstance(given, tuple | list) and given and not isinstance(given[0], Mapping):
        if len(given) > len(parameters):
            raise ExportError(f"There are {len(given)} example inputs for the arguments {parameters}.")
        given = dict(zip(parameters, given, strict=False))
    examples = [given] if isinstance(given, Mapping) else given
    if not examples or not examples[0] or any(set(each) != set(examples[0]) for each in examples):
        raise ExportError(
            "A module needs example_inputs: a dict of tensors by name, or a list of such dicts."
        )
    order = sorted(examples[0], key=lambda name: [*parameters, name].index(name))
    return [{name: to_array(name, each[name]) for name in order} for each in examples]


def _describe(example: Arrays, dynamic_axes: Mapping[str, Mapping[int, str]] | None) -> list[Tensor]:
    if dynamic_axes is None:
        dynamic_axes = {
            name: {0: "batch", 1: "length"} if _is_sequence(name, array) else {0: "batch"}
            for name, array in example.items()
            if array.ndim
        }
    inputs = {name: Tensor(name, array.dtype.name, list(array.shape)) for name, array in example.items()}
    sizes: dict[str, int] = {}
    for name, axes in dynamic_axes.items():
        if name not in inputs or not isinstance(axes, Mapping):
            raise ExportError(
                f"dynamic_axes maps inputs ({', '.join(inputs)}) to {{axis: name}}, unlike {name}."
            )
        for index, axis in axes.items():
            if index not in range(-example[name].ndim, example[name].ndim):
                raise ExportError(f"dynamic_axes names axis {index} of {name}, which has no such axis.")
            size = example[name].shape[index]
            if sizes.setdefault(axis, size) != size:
                raise ExportError(
                    f"The axis {axis} is {size} in {name} and {sizes[axis]} in another input. "
                    "Name each input's axes with dynamic_axes."
                )
            inputs[name].shape[index] = axis
    probes.make_mask_optional(list(inputs.values()))
    return list(inputs.values())


def _is_sequence(name: str, array: np.ndarray) -> bool:
    return array.ndim == 2 and (array.dtype.kind == "i" or name == MASK)


def _run_example(source: Source, module: _ByName) -> Any:
    """Runs the example, and learns the range of each input that indexes an embedding table."""
    arguments = source.arguments(source.example)
    tensor_at = {each.data_ptr(): tensor for each, tensor in zip(arguments, source.inputs, strict=True)}

    def note_bound(table: Any, received: tuple[torch.Tensor, ...]) -> None:
        if received and (tensor := tensor_at.get(received[0].data_ptr())):
            tensor.bound = min(table.num_embeddings, tensor.bound or table.num_embeddings)

    with ExitStack() as hooks, torch.no_grad(), explained("The model fails on its own example inputs."):
        for part in module.modules():
            if isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag):
                hooks.enter_context(part.register_forward_pre_hook(note_bound))
        return module.call(*arguments)


def _name_outputs(result: Any, given: Sequence[str] | None, inputs: list[str]) -> list[str]:
    count = len(flatten(result))
    own = list(result) if isinstance(result, dict) else list(getattr(result, "_fields", ()))
    if len(own) != count:
        own = ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
    names = list(given or own)
    if len(names) != count or len({*names, *inputs}) != count + len(inputs):
        raise ExportError(f"The model has {count} outputs, which need names of their own. It has {names}.")
    return names
