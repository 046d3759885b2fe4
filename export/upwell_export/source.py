"""A model that is ready to export, whatever it was loaded from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import tokenizers
import torch

from upwell_export.errors import ExportError

Arrays = dict[str, np.ndarray]
Run = Callable[[Arrays], Arrays]
Task = Literal["classify", "classify-image", "embed", "generate", "rerank"]
MASK = "attention_mask"
TRITON_TYPES = {
    "bool": "BOOL",
    "uint8": "UINT8",
    "int8": "INT8",
    "int16": "INT16",
    "int32": "INT32",
    "int64": "INT64",
    "float16": "FP16",
    "float32": "FP32",
    "float64": "FP64",
}


@dataclass
class Tensor:
    """Stored in `upwell.json`, field for field."""

    name: str
    dtype: str
    shape: list[int | str]  # A string names a dynamic axis.
    bound: int | None = None  # Values lie in range(bound).
    default: Literal["zeros", "ones", "positions", "empty"] | None = None  # Makes an input optional.
    pad: int = 0

    @property
    def dynamic_axes(self) -> dict[int, str]:
        return {index: axis for index, axis in enumerate(self.shape) if isinstance(axis, str)}


@dataclass
class Source:
    module: torch.nn.Module  # Takes the inputs in order, and returns a tuple of the outputs.
    inputs: list[Tensor]
    output_names: list[str]
    example: Arrays  # What is traced.
    probes: list[Arrays]  # Other shapes and values, for the checks.
    task: Task | None = None
    scriptable: torch.nn.Module | None = None  # The user's own module, where it takes the inputs in order.
    labels: list[str] = field(default_factory=list)
    activation: str = "softmax"
    max_sizes: dict[str, int] = field(default_factory=dict)
    axis_sums: dict[str, list[str]] = field(default_factory=dict)
    heads_and_width: tuple[int, int] = (0, 0)  # A traced graph does not show them, and fusion needs them.
    tokenizer: tokenizers.Tokenizer | None = None
    from_ids: Callable[[list[list[int]]], Arrays] | None = None  # Builds every input from rows of token ids.
    notes: list[str] = field(default_factory=list)

    def arguments(self, arrays: Arrays) -> tuple[torch.Tensor, ...]:
        return tuple(torch.from_numpy(np.array(arrays[tensor.name])) for tensor in self.inputs)

    def run(self, arrays: Arrays, module: Any = None) -> Arrays:
        """The outputs of the source, or of a TorchScript `module` made from it."""
        with torch.no_grad(), torch.jit.optimized_execution(False):
            results = flatten((self.module if module is None else module)(*self.arguments(arrays)))
        return {name: to_array(name, each) for name, each in zip(self.output_names, results, strict=True)}

    def axis_sizes(self, arrays: Arrays) -> dict[str, int]:
        return {
            axis: arrays[tensor.name].shape[index]
            for tensor in self.inputs
            for index, axis in tensor.dynamic_axes.items()
        }


def flatten(result: Any) -> tuple[torch.Tensor, ...]:
    if isinstance(result, torch.Tensor):
        return (result,)
    if isinstance(result, dict):
        result = list(result.values())
    if not isinstance(result, tuple | list):
        raise ExportError(f"The model must return tensors, and it returned {type(result).__name__}.")
    return tuple(tensor for part in result if part is not None for tensor in flatten(part))


def to_array(name: str, value: Any) -> np.ndarray:
    dtype = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
    if dtype not in TRITON_TYPES:
        raise ExportError(f"{name} is {dtype}. Use a tensor of one of: {', '.join(TRITON_TYPES)}.")
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
