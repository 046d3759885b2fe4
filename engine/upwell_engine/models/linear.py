"""Linear layers, and how tensor parallel splits them."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from upwell_engine.kernels.adapters import AdapterTable
from upwell_engine.kernels.interface import Activation, Packed
from upwell_engine.kernels.memory import zeros_on_demand
from upwell_engine.kernels.quantization import Matrix, Quantized, stack
from upwell_engine.models.adapters import Piece
from upwell_engine.models.part import Part, WeightLoader
from upwell_engine.parallel.group import Group

Sliced = TypeVar("Sliced", Matrix, Piece)


@dataclass(frozen=True)
class Width:
    """The side of a matrix that ranks split: `count` units, such as heads, of `size` numbers each."""

    count: int
    units: str
    size: int = 1
    replicable: bool = False
    """With fewer units than ranks, neighbours hold copies of the same."""

    def splits(self, ranks: int) -> bool:
        return self.count % ranks == 0 or (self.replicable and ranks % self.count == 0)

    def per_rank(self, ranks: int = 1) -> int:
        return max(1, self.count // ranks) * self.size

    def first(self, group: Group) -> int:
        return group.rank * self.count // group.size * self.size

    def shard(self, matrix: Sliced, dimension: int, group: Group) -> Sliced:
        return matrix.narrow(dimension, self.first(group), self.per_rank(group.size))


class Linear(Part):
    def __init__(
        self, matrices: dict[str, tuple[int, int]], widths: list[Width], hidden_size: int, bias: bool
    ) -> None:
        """`matrices` has (outputs, inputs) for each name, which lacks `.weight`."""
        self.matrices, self.widths, self.hidden_size, self.bias = matrices, widths, hidden_size, bias
        self.names = tuple(matrices)

    def width(self, ranks: int) -> int:
        return sum(width.per_rank(ranks) for width in self.widths)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        dims = {"weight": 2, "bias": 1} if self.bias else {"weight": 2}
        return {
            f"{name}.{kind}": shape[: dims[kind]] for name, shape in self.matrices.items() for kind in dims
        }


class Joined(NamedTuple):
    """Projections that cannot be one matrix, because they are quantised in different ways."""

    left: Packed
    right: Packed
    multiply: bool


class ColumnParallelLinear(Linear):
    """Projections of the hidden state, run as one. A rank keeps some of each one's outputs."""

    def __init__(
        self,
        names: tuple[str, ...],
        widths: list[Width],
        hidden_size: int,
        bias: bool,
        activation: Activation | None = None,
    ) -> None:
        """One name for several widths is stored joined. With an activation, two widths are gate and up."""
        sizes = [width.per_rank() for width in widths]
        stored = zip(names, sizes if len(names) > 1 else [sum(sizes)], strict=True)
        # A name may come twice, as where keys serve as values.
        self._stored = [(name, (rows, hidden_size)) for name, rows in stored]
        super().__init__(dict(self._stored), widths, hidden_size, bias)
        self.activation, self.gated = activation, activation is not None and len(widths) == 2

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        stored = self._stored
        weights = self._shards([loader.matrix(name, *shape) for name, shape in stored])
        biases = self._shards([loader.read(f"{name}.bias", rows) for name, (rows, _) in stored if self.bias])
        pieces = self._shards([loader.piece(name, *shape) for name, shape in stored])
        self.packed, self._adapters = _pack(loader, weights, biases, pieces, self.activation, self.gated)

    def _shards(self, tensors: list[Any]) -> list[Any]:
        if not tensors or len(tensors) == 1 == self.group.size:
            return tensors
        if len(tensors) == 1:
            sizes = [width.per_rank() for width in self.widths]
            tensors = [tensors[0].narrow(0, sum(sizes[:i]), size) for i, size in enumerate(sizes)]
        return [width.shard(each, 0, self.group) for each, width in zip(tensors, self.widths, strict=True)]

    def __call__(self, x: Tensor) -> Tensor:
        return self._project(x, self.packed, self._adapters)

    def _project(self, x: Tensor, packed: Packed, tables: list[AdapterTable]) -> Tensor:
        if isinstance(packed, Joined):
            left, right = (
                self._project(x, packed.left, tables[:-1]),
                self._project(x, packed.right, tables[-1:]),
            )
            return self.kernels.join(left, right, packed.multiply)
        return self.kernels.linear(x, packed, self.adapters.at(tables[0]))


class RowParallelLinear(Linear):
    """A projection to the hidden state. A rank keeps some inputs, and the ranks' results are summed."""

    def __init__(self, name: str, width: Width, hidden_size: int, bias: bool) -> None:
        super().__init__({name: (hidden_size, width.per_rank())}, [width], hidden_size, bias)
        self.name = name

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        weight = loader.matrix(self.name, *self.matrices[self.name])
        if isinstance(weight, Quantized) and not weight.can_split_inputs(self.width(self.group.size)):
            how = (
                f"codes to {str(loader.dtype).removeprefix('torch.')}, since ranks cannot share their groups"
            )
            after = self.hidden_size * self.width(1) * loader.dtype.itemsize
            loader.checkpoint.converted(loader.prefix + self.name, how, weight.nbytes, after)
            weight = weight.dense()
        bias = loader.read(f"{self.name}.bias", self.hidden_size) if self.bias else None
        own = loader.cast(self.widths[0].shard(weight, 1, self.group))
        self.packed = self.kernels.pack_linear(own, bias if self.group.rank == 0 else None)
        piece = loader.piece(self.name, *self.matrices[self.name])
        self._adapters = self.adapters.add([self.widths[0].shard(piece, 1, self.group)])

    def __call__(self, x: Tensor) -> Tensor:
        return self.group.sum(self.own_part(x))

    def own_part(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.packed, self.adapters.at(self._adapters))


def _pack(
    loader: WeightLoader,
    weights: list[Matrix],
    biases: list[Tensor],
    pieces: list[Piece],
    activation: Activation | None = None,
    gated: bool = False,
) -> tuple[Packed, list[AdapterTable]]:
    """With a table for each matrix that results."""
    if all(_can_stack(weights[0], other) for other in weights[1:]):
        weight, bias = loader.cast(stacked(weights)), stacked(biases) if biases else None
        packed = loader.kernels.pack_linear(weight, bias, activation=activation, gated=gated)
        return packed, [loader.adapters.add(pieces, gated)]
    left, tables = _pack(loader, weights[:-1], biases[:-1], pieces[:-1], activation)
    right, last = _pack(loader, weights[-1:], biases[-1:], pieces[-1:])
    return Joined(left, right, multiply=gated), tables + last


def _can_stack(top: Matrix, bottom: Matrix) -> bool:
    if isinstance(top, Quantized) and isinstance(bottom, Quantized):
        return top.can_stack_on(bottom)
    return isinstance(top, Tensor) and isinstance(bottom, Tensor)


def stacked(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    rows = sum(part.shape[0] for part in parts)
    if isinstance(parts[0], Quantized):
        return stack(parts, rows)
    # Off the heap, where each layer's passing copy would leave a hole that stays resident.
    return torch.cat(parts, out=zeros_on_demand((rows, *parts[0].shape[1:]), parts[0].dtype, parts[0].device))
