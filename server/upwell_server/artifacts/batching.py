"""Runs the requests of one Triton batch in groups of similar length, and gives each its own answer."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field

import numpy as np

from upwell_engine.errors import EngineError, InvalidArgument, Unavailable
from upwell_server.artifacts.inputs import Arrays, Sizes, axis_sizes, complete
from upwell_server.artifacts.manifest import FILLER, MASK, Network, Tensor
from upwell_server.artifacts.runtimes import Runtime

Answer = tuple[int, Arrays | EngineError]


@dataclass(eq=False)
class _Piece:
    """Rows of one request that run together: all of them, or one text."""

    request: int
    inputs: Arrays
    sizes: Sizes
    outputs: Arrays | EngineError | None = field(default=None, init=False)

    @property
    def rows(self) -> int:
        return self.sizes.get("batch", 1)

    @property
    def length(self) -> int:
        return self.sizes.get("length", 1)


class Batcher:
    def __init__(self, network: Network, runtime: Runtime) -> None:
        self._network = network
        self._runtime = runtime
        self._pool = ThreadPoolExecutor(runtime.parallel_runs)
        self._has_mask = any(tensor.name == MASK and tensor.default for tensor in network.inputs)

    def answer(self, requests: list[Arrays], wanted: set[str]) -> Iterator[Answer]:
        """Yields each request's index with its outputs or its error, as soon as it is known."""
        outputs = [tensor for tensor in self._network.outputs if tensor.name in wanted]
        pieces_of: dict[int, list[_Piece]] = {}
        for index, given in enumerate(requests):
            try:
                pieces_of[index] = self._split(index, complete(self._network, given))
            except InvalidArgument as error:
                yield index, error
        groups = self._group([piece for pieces in pieces_of.values() for piece in pieces])
        for _ in self._run_all(groups, outputs):
            for index, pieces in list(pieces_of.items()):
                if all(piece.outputs is not None for piece in pieces):
                    yield index, self._reassemble(pieces_of.pop(index), outputs)

    def _run_all(self, groups: list[list[_Piece]], outputs: list[Tensor]) -> Iterator[None]:
        """Yields each time that a group ends."""
        if len(groups) == 1:
            self._run(groups[0], outputs)
            yield
            return
        for run in as_completed([self._pool.submit(self._run, group, outputs) for group in groups]):
            yield run.result()

    def _split(self, request: int, arrays: Arrays) -> list[_Piece]:
        sizes = axis_sizes(self._network, arrays)
        if not self._has_mask or arrays[MASK].min() != FILLER:
            return [_Piece(request, arrays, sizes)]
        pieces = []
        for row, mask in enumerate(arrays[MASK]):
            length = int((mask != FILLER).sum())
            if length == 0 or FILLER in mask[:length] or self._network.axis_sums:
                raise InvalidArgument(f"{MASK} holds {FILLER}, outside the range 0 to 1")
            own = {"batch": 1, "length": length}
            pieces.append(_Piece(request, _cut(arrays, self._network.inputs, row, own), own))
        return pieces

    def _group(self, pieces: list[_Piece]) -> list[list[_Piece]]:
        if not self._network.batched:
            return [[piece] for piece in pieces]
        flexible = {"batch", *self._network.padded_axes}
        alike: dict[frozenset[tuple[str, int]], list[list[_Piece]]] = defaultdict(list)
        for piece in sorted(pieces, key=lambda piece: -piece.length):
            groups = alike[frozenset(item for item in piece.sizes.items() if item[0] not in flexible)]
            if groups and self._is_worth_joining(groups[-1], piece):
                groups[-1].append(piece)
            else:
                groups.append([piece])
        return [group for groups in alike.values() for group in groups]

    def _is_worth_joining(self, group: list[_Piece], piece: _Piece) -> bool:
        longest = group[0].length
        padding = sum((longest - member.length) * member.rows for member in (*group, piece))
        tokens = longest * sum(member.rows for member in (*group, piece))
        return padding <= self._runtime.max_padding and tokens <= self._runtime.max_tokens

    def _run(self, group: list[_Piece], outputs: list[Tensor]) -> None:
        try:
            inputs = _stack([piece.inputs for piece in group], self._network.inputs)
            results = self._runtime.run(inputs, [tensor.name for tensor in outputs])
        except Exception as error:
            if len(group) == 1:
                group[0].outputs = _explain(error)
                return
            # Only the request at fault may fail.
            for piece in group:
                self._run([piece], outputs)
            return
        row = 0
        for piece in group:
            own = {
                axis: piece.sizes[axis] for axis in ("batch", *self._network.padded_axes) if len(group) > 1
            }
            piece.outputs = _cut(results, outputs, row, own) if own else results
            row += piece.rows

    @staticmethod
    def _reassemble(pieces: list[_Piece], outputs: list[Tensor]) -> Arrays | EngineError:
        parts = []
        for piece in pieces:
            if isinstance(piece.outputs, EngineError):
                return piece.outputs
            parts.append(piece.outputs or {})
        return _stack(parts, outputs)


def _stack(parts: list[Arrays], tensors: list[Tensor]) -> Arrays:
    """Joins rows, padding each axis at its end."""
    if len(parts) == 1:
        return parts[0]
    stacked = {}
    for tensor in tensors:
        arrays = [part[tensor.name] for part in parts]
        rows, *others = zip(*(array.shape for array in arrays), strict=True)
        whole = np.full((sum(rows), *map(max, others)), tensor.pad, tensor.dtype)
        row = 0
        for array in arrays:
            whole[(slice(row, row + len(array)), *map(slice, array.shape[1:]))] = array
            row += len(array)
        stacked[tensor.name] = whole
    return stacked


def _cut(arrays: Arrays, tensors: list[Tensor], row: int, sizes: Sizes) -> Arrays:
    """The rows from `row` on, with each axis in `sizes` cut to that size."""
    return {
        tensor.name: arrays[tensor.name][row:][tuple(slice(sizes.get(str(axis))) for axis in tensor.shape)]
        for tensor in tensors
    }


def _explain(error: Exception) -> EngineError:
    # TorchScript puts the model's source before the cause.
    cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
    if isinstance(error, MemoryError) or "allocate" in str(error):
        return Unavailable(f"there is not enough memory for this input: {cause}")
    return InvalidArgument(f"the model failed on this input: {cause}")
