"""Makes inputs for a model that has no tokenizer: an example where it brings none, and others from that."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from upwell_export.errors import ExportError, explained
from upwell_export.source import MASK, Arrays, Run, Source, Tensor

# Rows, and how to scale each other dynamic axis.
PROBE_SHAPES = ((1, 1.0), (3, 2.0), (7, 0.5), (4, 1.6), (1, 4.2), (2, 0.0))
# Rows, and the size of each other dynamic axis. A stack of convolutions needs a large image.
EXAMPLE_SHAPES = ((2, 8), (2, 32), (1, 32), (2, 96), (2, 224), (1, 224))
ASK_FOR_EXAMPLE = "Give --example-inputs FILE.npz, with an array for each input."


def find_example(
    inputs: list[Tensor], run: Run, given: Arrays | None, tables: set[int]
) -> tuple[list[Tensor], Arrays]:
    """Completes declared inputs by experiment, and returns them with an example that the model takes.

    `tables` holds the sizes of whatever may be an embedding table.
    """
    example = _fit(inputs, given) if given is not None else _guess(inputs, run)
    with explained("The model fails on its example inputs."):
        run(example)
    inputs = _name_axes(inputs, run, example)
    find_bounds(inputs, run, example, tables)
    make_mask_optional(inputs)
    for tensor in inputs if given is None else ():
        if tensor.bound and not _is_length(tensor):
            ids = np.random.default_rng(0).integers(tensor.bound, size=example[tensor.name].shape)
            if _runs(run, varied := example | {tensor.name: ids.astype(tensor.dtype)}):
                example = varied
    return inputs, example


def _fit(inputs: list[Tensor], given: Arrays) -> Arrays:
    names = [tensor.name for tensor in inputs]
    if isinstance(given, tuple) and len(given) == len(names):
        given = dict(zip(names, given, strict=True))
    if not isinstance(given, dict) or set(given) != set(names):
        raise ExportError(f"The example inputs must be arrays with the names {', '.join(names)}.")
    example = {}
    for tensor in inputs:
        array = np.asarray(given[tensor.name])
        fixed = ((axis, size) for axis, size in zip(tensor.shape, array.shape, strict=False))
        fits = array.ndim == len(tensor.shape) and all(isinstance(a, str) or a == size for a, size in fixed)
        if not fits or array.dtype.kind not in ("biuf" if tensor.dtype.startswith("float") else "biu"):
            raise ExportError(
                f"The example's {tensor.name} is {array.dtype} {list(array.shape)}, "
                f"and the model takes {tensor.dtype} {tensor.shape}."
            )
        example[tensor.name] = array.astype(tensor.dtype)
    return example


def _guess(inputs: list[Tensor], run: Run) -> Arrays:
    failure = ExportError("Its outputs are not finite.")
    for example in _guesses(inputs):
        try:
            with explained("It said:"):
                if is_finite(run(example)):
                    return example
        except ExportError as error:
            failure = error
    raise ExportError(f"The model fails on made-up inputs. {ASK_FOR_EXAMPLE} {failure}")


def is_finite(outputs: Arrays) -> bool:
    return all(np.isfinite(array).all() for array in outputs.values())


def _guesses(inputs: list[Tensor]) -> Iterator[Arrays]:
    random = np.random.default_rng(0)
    for rows, size in EXAMPLE_SHAPES:
        for lowest in (-1, 0):  # Negative values test more, where the model takes them.
            example = {}
            for tensor in inputs:
                shape = [a if isinstance(a, int) else size if i else rows for i, a in enumerate(tensor.shape)]
                values: np.ndarray
                if "mask" in tensor.name.lower():
                    values = np.ones(shape)
                    if len(shape) == 2:
                        values[1:, max(1, shape[1] - 2) :] = 0
                elif _is_length(tensor):
                    values = np.full(shape, size)
                elif tensor.dtype.startswith("float"):
                    values = random.uniform(lowest, 1, shape)
                else:
                    values = random.integers(256 if tensor.dtype == "uint8" else 2, size=shape)
                example[tensor.name] = np.asarray(values, tensor.dtype)
            yield example


def _name_axes(inputs: list[Tensor], run: Run, example: Arrays) -> list[Tensor]:
    """Calls the first axes `batch`, unless they may differ, and the axis of the token ids `length`."""
    rows = {tensor.shape[0]: len(example[tensor.name]) for tensor in inputs if 0 in tensor.dynamic_axes}
    apart = {axis: 2 + index for index, axis in enumerate(rows)}
    uneven = {
        each.name: example[each.name].take(np.arange(apart[each.shape[0]]), 0, mode="wrap")
        for each in inputs
        if 0 in each.dynamic_axes
    }
    is_shared = len(rows) == 1 or (len(set(rows.values())) == 1 and not _runs(run, example | uneven))
    names: dict[int | str, str] = dict.fromkeys(rows, "batch") if is_shared else {}
    ids = [each for each in inputs if each.dynamic_axes.keys() == {0, 1} and len(each.shape) == 2]
    if ids := sorted(ids, key=lambda each: (each.name != "input_ids", each.name == MASK)):
        names.setdefault(ids[0].shape[1], "length")
    return [replace(each, shape=[names.get(axis, axis) for axis in each.shape]) for each in inputs]


def find_bounds(inputs: list[Tensor], run: Run, example: Arrays, tables: set[int]) -> None:
    """An input indexes a table of n rows if the model takes n - 1 in it, and fails on n."""

    def takes(tensor: Tensor, value: int) -> bool:
        return _runs(
            run, example | {tensor.name: np.full(example[tensor.name].shape, value).astype(tensor.dtype)}
        )

    for tensor in inputs:
        if tables and not _is_length(tensor) and not takes(tensor, max(tables)):
            size = next(size for size in sorted(tables) if size == max(tables) or not takes(tensor, size))
            tensor.bound = size if takes(tensor, size - 1) else None


def _runs(run: Run, inputs: Arrays) -> bool:
    try:
        run(inputs)
    except Exception:
        return False
    return True


def make_mask_optional(inputs: list[Tensor]) -> None:
    # A missing mask takes its shape from the other inputs.
    elsewhere = {axis for tensor in inputs if tensor.name != MASK for axis in tensor.shape}
    for tensor in inputs:
        if tensor.name == MASK and tensor.shape == ["batch", "length"] and {"batch", "length"} <= elsewhere:
            tensor.default = "ones"


def add_probes(source: Source, max_length: int | None) -> None:
    if max_length:
        if "length" not in source.axis_sizes(source.example):
            raise ExportError('--max-length limits the dynamic axis named "length", and no input has one.')
        if source.axis_sizes(source.example)["length"] > max_length:
            raise ExportError("The example, which also warms the model up, is longer than --max-length.")
        source.max_sizes = {"length": max_length}
    source.probes += _vary(source)


def _vary(source: Source) -> list[Arrays]:
    """Inputs of other shapes and values. Those that the module itself refuses are left out."""
    random = np.random.default_rng(0)
    traced = source.axis_sizes(source.example)
    probes = []
    for rows, scale in PROBE_SHAPES:
        # Odd scales also move the axes apart, which shows the one that each output follows.
        sizes = {
            axis: max(1, round(size * scale) + (0 if scale % 0.5 == 0 else 1 + index))
            for index, (axis, size) in enumerate(traced.items())
        } | {"batch": rows}
        sizes |= {axis: min(sizes[axis], limit) for axis, limit in source.max_sizes.items()}
        probe = {each.name: _resize(each, source.example[each.name], sizes, random) for each in source.inputs}
        for tensor in source.inputs:
            if axis := _axis_measured_by(tensor, source.example[tensor.name], traced):
                lengths = np.linspace(sizes[axis], 1, rows)
                probe[tensor.name] = (np.roll(lengths, 1) if rows == 4 else lengths).astype(tensor.dtype)
        if _runs(source.run, probe):
            probes.append(probe)
    return probes


def _resize(
    tensor: Tensor, array: np.ndarray, sizes: dict[str, int], random: np.random.Generator
) -> np.ndarray:
    for index, axis in tensor.dynamic_axes.items():
        array = array.take(np.arange(sizes[axis]), index, mode="wrap")
    if tensor.bound:
        ids = np.asarray(random.integers(tensor.bound, size=array.shape), tensor.dtype)
        if ids.ndim == 2 and (padding := ids.shape[1] // 3):
            # Id 0 is often padding, which a model may mask at either end.
            ids[1:2, :padding] = ids[2:3, -padding:] = 0
        return ids
    if array.dtype.kind == "f" and "mask" not in tensor.name:
        # Scaling keeps each value's sign. An example of zeros would prove nothing, so it gets noise.
        varied = array * random.uniform(0.5, 1, array.shape) if array.any() else random.random(array.shape)
        return np.asarray(varied, tensor.dtype)
    return array


def _axis_measured_by(tensor: Tensor, array: np.ndarray, sizes: dict[str, int]) -> str | None:
    """For an input such as `lengths`, the axis that its values must fit."""
    if tensor.shape != ["batch"] or not _is_length(tensor):
        return None
    return next((axis for axis, size in sizes.items() if axis != "batch" and array.max() <= size), None)


def _is_length(tensor: Tensor) -> bool:
    return len(tensor.shape) == 1 and tensor.dtype.startswith("int") and "len" in tensor.name.lower()
