"""Checks one request's tensors, and fills in the optional ones."""

import numpy as np

from upwell_engine.errors import InvalidArgument
from upwell_server.artifacts.manifest import FILLER, MASK, Network, Tensor

Arrays = dict[str, np.ndarray]
Sizes = dict[str, int]


def complete(network: Network, given: Arrays) -> Arrays:
    """Every input of the network. Raises InvalidArgument for what it would refuse or silently misread."""
    arrays = {}
    for tensor in network.inputs:
        if (array := given.get(tensor.name)) is None:
            continue
        if array.size == 0 and tensor.default != "empty":
            raise InvalidArgument(f"{tensor.name} is empty")
        # Triton has no scalars, so one arrives with an extra axis of size 1.
        arrays[tensor.name] = array.reshape(array.shape[: len(tensor.shape)])
        _check_values(tensor, array)
    sizes = axis_sizes(network, arrays)
    for axis, limit in network.max_sizes.items():
        if sizes[axis] > limit:
            raise InvalidArgument(f"the input's {axis} is {sizes[axis]}, over this model's limit of {limit}")
    for tensor in network.inputs:
        if tensor.name not in arrays:
            arrays[tensor.name] = _default(tensor, sizes, arrays)
    return arrays


def axis_sizes(network: Network, arrays: Arrays) -> Sizes:
    sizes: Sizes = {}
    for tensor in network.inputs:
        if tensor.name not in arrays:
            continue
        for axis, size in zip(tensor.shape, arrays[tensor.name].shape, strict=True):
            if isinstance(axis, str) and sizes.setdefault(axis, size) != size:
                raise InvalidArgument(f"{tensor.name} has {axis} {size}, but another input has {sizes[axis]}")
    for axis, terms in network.axis_sums.items():
        total = sum(sizes.setdefault(term, 0) for term in terms)
        if sizes.setdefault(axis, total) != total:
            raise InvalidArgument(
                f"{MASK} must cover {' + '.join(terms)} = {total} tokens, not {sizes[axis]}"
            )
    return sizes


def _check_values(tensor: Tensor, array: np.ndarray) -> None:
    if tensor.bound is None:
        return
    # ONNX reads a negative id from the end of the table, and a GPU may not check at all.
    lowest = FILLER if tensor.name == MASK else 0
    for value in (array.min(), array.max()):
        if not lowest <= value < tensor.bound:
            raise InvalidArgument(f"{tensor.name} holds {value}, outside the range 0 to {tensor.bound - 1}")


def _default(tensor: Tensor, sizes: Sizes, arrays: Arrays) -> np.ndarray:
    shape = [sizes[axis] if isinstance(axis, str) else axis for axis in tensor.shape]
    if tensor.default == "positions":
        return np.maximum(arrays[MASK].cumsum(axis=1) - 1, 0)[:, -shape[1] :].astype(tensor.dtype)
    if tensor.default is None or (tensor.default == "empty" and all(shape)):
        raise InvalidArgument(f"{tensor.name} is missing")
    return np.full(shape, tensor.default == "ones", tensor.dtype)
