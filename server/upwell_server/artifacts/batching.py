"""Runs the requests of one Triton batch in groups of similar length, and gives each its own answer."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from upwell_engine.errors import EngineError, InvalidArgument, Unavailable
from upwell_engine.runtime.host import memory_limit
from upwell_server.artifacts.inputs import Arrays, Sizes, axis_sizes, complete
from upwell_server.artifacts.manifest import FILLER, MASK, Network, Tensor
from upwell_server.artifacts.runtimes import Runtime

Answer = Arrays | EngineError
BYTES_PER_SCORE = 16  # In float32: the scores, their masked copy, their softmax and the mask.


@dataclass(eq=False)
class _Piece:
    """Rows of one request that run together: all of them, or one."""

    inputs: Arrays
    sizes: Sizes
    whole: Sizes  # Of its request.
    outputs: Answer = field(default_factory=dict)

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
        self.device = runtime.device
        self._memory = memory_limit()
        self._pool = ThreadPoolExecutor(runtime.lanes)
        self._has_mask = any(tensor.name == MASK and tensor.default for tensor in network.inputs)

    def answer(self, requests: list[Arrays], wanted: set[str]) -> list[Answer]:
        outputs = [tensor for tensor in self._network.outputs if tensor.name in wanted]
        work: list[list[_Piece] | EngineError] = []
        for given in requests:
            try:
                pieces = self._split(complete(self._network, given))
                self._check_memory(pieces)
                work.append(pieces)
            except InvalidArgument as error:
                work.append(error)
        groups = self._group([piece for each in work if isinstance(each, list) for piece in each])
        # Where there are enough groups, giving each a core beats dividing every operator among the cores.
        if self._runtime.lanes > 1 and len(groups) > self._runtime.lanes // 2:
            # The batch ends with its last group, so the small ones go last and no core waits long.
            groups.sort(key=lambda group: -group[0].length * sum(piece.rows for piece in group))
            list(self._pool.map(lambda group: self._run(group, outputs, in_lane=True), groups))
        else:
            for group in groups:
                self._run(group, outputs, in_lane=False)
        return [self._reassemble(each, outputs) if isinstance(each, list) else each for each in work]

    def _split(self, arrays: Arrays) -> list[_Piece]:
        sizes = axis_sizes(self._network, arrays)
        has_filler = self._has_mask and arrays[MASK].min() == FILLER
        if not (has_filler or self._network.row_by_row):
            return [_Piece(arrays, sizes, sizes)]
        pieces = []
        for row in range(sizes["batch"]):
            own = sizes | {"batch": 1}
            if has_filler:
                own["length"] = length = int((arrays[MASK][row] != FILLER).sum())
                if length == 0 or FILLER in arrays[MASK][row, :length] or self._network.axis_sums:
                    raise InvalidArgument(f"{MASK} holds {FILLER}, outside the range 0 to 1")
            elif self._network.padded_axes == ["length"] and arrays[MASK][row].any():
                # Padding would count in the row's scales, and how much there is depends on the other rows.
                own["length"] = int(arrays[MASK][row].nonzero()[0][-1]) + 1
            pieces.append(_Piece(_cut(arrays, self._network.inputs, row, own), own, sizes))
        return pieces

    def _check_memory(self, pieces: list[_Piece]) -> None:
        """A GPU's allocator would fail for this request alone, but the kernel would kill the process."""
        for piece in pieces:
            scores = piece.rows * piece.length * piece.sizes.get("total_length", piece.length)
            needed = BYTES_PER_SCORE * self._network.attention_heads * scores
            if self.device == "cpu" and needed > self._memory / 2:
                raise InvalidArgument(
                    f"attention over {piece.rows} x {piece.length} tokens takes {needed / 2**30:.1f} GiB, "
                    "over half of the server's memory; send less, or export with a lower --max-length"
                )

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

    def _run(self, group: list[_Piece], outputs: list[Tensor], in_lane: bool) -> None:
        try:
            inputs = _stack([piece.inputs for piece in group], self._network.inputs, {})
            results = self._runtime.run(inputs, [tensor.name for tensor in outputs], in_lane)
        except Exception as error:
            if len(group) == 1:
                group[0].outputs = _explain(error)
                return
            # Only the request at fault may fail.
            for piece in group:
                self._run([piece], outputs, in_lane)
            return
        row = 0
        for piece in group:
            own = {
                axis: piece.sizes[axis] for axis in ("batch", *self._network.padded_axes) if len(group) > 1
            }
            piece.outputs = _cut(results, outputs, row, own) if own else results
            row += piece.rows

    @staticmethod
    def _reassemble(pieces: list[_Piece], outputs: list[Tensor]) -> Answer:
        parts = []
        for piece in pieces:
            if isinstance(piece.outputs, EngineError):
                return piece.outputs
            parts.append(piece.outputs)
        return _stack(parts, outputs, {} if pieces[0].sizes == pieces[0].whole else pieces[0].whole)


def _stack(parts: list[Arrays], tensors: list[Tensor], sizes: Sizes) -> Arrays:
    """Joins rows, padding each axis at its end: to its size in `sizes`, or else to the largest."""
    if len(parts) == 1 and not sizes:
        return parts[0]
    stacked = {}
    for tensor in tensors:
        arrays = [part[tensor.name] for part in parts]
        rows, *others = zip(*(array.shape for array in arrays), strict=True)
        widths = [
            sizes.get(str(axis), max(each)) for axis, each in zip(tensor.shape[1:], others, strict=True)
        ]
        whole = np.full((sum(rows), *widths), tensor.pad, tensor.dtype)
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
