"""Learns by experiment what a server may do to a model's requests without changing an answer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from upwell_export.errors import ExportError, explained
from upwell_export.source import MASK, Arrays, Source, Tensor

Case = tuple[Arrays, Arrays]  # Inputs, and the source's outputs for them.
Agree = Callable[[Arrays, Arrays, Arrays], bool]  # On inputs, expected and actual outputs.
ROUNDING = 1e-4  # Of an output's largest value.


@dataclass
class Layout:
    outputs: list[Tensor]
    batched: bool
    padded_axes: list[str]


def run_probes(source: Source) -> list[Case]:
    with explained("The source model fails, before any export."):
        cases = [(probe, source.run(probe)) for probe in (source.example, *source.probes)]
    for axis, traced in source.axis_sizes(source.example).items():
        if all(source.axis_sizes(probe)[axis] == traced for probe in source.probes):
            raise ExportError(
                f"The model ran at no other size of the dynamic axis {axis}, so an export cannot be checked. "
                "Leave that axis out of dynamic_axes, or give example_inputs as a list with other sizes."
            )
    return cases


def find_layout(source: Source, cases: list[Case]) -> Layout:
    outputs = [_describe_output(name, source, cases) for name in source.output_names]
    if source.labels and outputs[0].shape[-1:] != [len(source.labels)]:
        raise ExportError(f"There are {len(source.labels)} labels for an output of shape {outputs[0].shape}.")
    has_rows = all(
        tensor.shape[:1] == ["batch"] and "batch" not in tensor.shape[1:]
        for tensor in source.inputs + outputs
    )
    small_batches = sorted(
        (case for case in cases if source.axis_sizes(case[0]).get("batch", 1) > 1),
        key=lambda case: source.axis_sizes(case[0])["batch"],
    )[:3]
    # Over every case, since an output of one number may happen to lie near 0.
    allowed = {
        tensor.name: ROUNDING
        * max(_largest(unmasked(tensor, out[tensor.name], given)) for given, out in cases)
        for tensor in outputs
    }
    agree = partial(_agree, outputs, allowed)
    if not (has_rows and all(_rows_are_independent(source, case, agree) for case in small_batches)):
        source.notes.append("Requests run one at a time: the model has no first axis of independent rows.")
        return Layout(outputs, False, [])
    mask = next((tensor for tensor in source.inputs if tensor.name == MASK and tensor.default), None)
    axes = sorted({"length", str(mask.shape[1])}) if mask else []
    # An output axis of its own, as after a stride, could not be cut back to each request's size.
    known = set(source.axis_sizes(source.example))
    can_cut = all(set(tensor.dynamic_axes.values()) <= known for tensor in outputs)
    if axes and not (
        can_cut and all(_ignores_padding(source, case, outputs, axes, agree) for case in small_batches)
    ):
        source.notes.append("Padding changes this model's answers, so only equal lengths share a batch.")
        axes = []
    return Layout(outputs, True, axes)


def _describe_output(name: str, source: Source, cases: list[Case]) -> Tensor:
    arrays = [outputs[name] for _, outputs in cases]
    if len({array.ndim for array in arrays}) > 1:
        raise ExportError(f"The rank of {name} changes with the input. Does the model call squeeze() bare?")
    sizes = [source.axis_sizes(inputs) for inputs, _ in cases]
    axis_with = {tuple(each[axis] for each in sizes): axis for axis in sizes[0]}
    shape: list[int | str] = [
        seen[0] if len(set(seen)) == 1 else axis_with.get(seen, f"{name}_{index}")
        for index, seen in enumerate(zip(*(array.shape for array in arrays), strict=True))
    ]
    return Tensor(name, arrays[0].dtype.name, shape)


def _rows_are_independent(source: Source, case: Case, agree: Agree) -> bool:
    for rows in (slice(1), slice(1, None)):
        inputs, expected = ({name: array[rows] for name, array in side.items()} for side in case)
        try:
            actual = source.run(inputs)
        except Exception:
            return False
        if not agree(inputs, expected, actual):
            return False
    return True


def _ignores_padding(
    source: Source, case: Case, outputs: list[Tensor], axes: list[str], agree: Agree
) -> bool:
    inputs, expected = case
    sizes = source.axis_sizes(inputs)
    extra = min([3, *(max(0, limit - sizes[axis]) for axis, limit in source.max_sizes.items())])
    padded = {}
    for tensor in source.inputs:
        widths = [(0, extra if axis in axes else 0) for axis in tensor.shape]
        padded[tensor.name] = np.pad(inputs[tensor.name], widths, constant_values=tensor.pad)
    try:
        actual = source.run(padded)
    except Exception:
        return False
    for tensor in outputs:
        cut = tuple(slice(sizes[str(axis)] if axis in axes else None) for axis in tensor.shape)
        actual[tensor.name] = actual[tensor.name][cut]
    return agree(inputs, expected, actual)


def _largest(values: np.ndarray) -> float:
    return np.abs(values[np.isfinite(values)]).max(initial=0)


def _agree(
    outputs: list[Tensor], allowed: dict[str, float], inputs: Arrays, expected: Arrays, actual: Arrays
) -> bool:
    for tensor in outputs:
        if expected[tensor.name].shape != actual[tensor.name].shape:
            return False
        want, got = (unmasked(tensor, side[tensor.name], inputs) for side in (expected, actual))
        if not np.allclose(got, want, rtol=0, atol=allowed[tensor.name], equal_nan=True):
            return False
    return True


def unmasked(tensor: Tensor, array: np.ndarray, inputs: Arrays) -> np.ndarray:
    """An output's values, flat, without those at masked tokens, which mean nothing."""
    token_axes = [index for index, axis in enumerate(tensor.shape) if axis in ("length", "total_length")]
    mask = inputs.get(MASK)
    if mask is not None and mask.ndim == 2 and tensor.shape[:1] == ["batch"] and token_axes:
        array = np.moveaxis(array, token_axes[0], 1)
        array = array[mask[:, -array.shape[1] :] > 0]
    return array.ravel().astype(np.float64)
