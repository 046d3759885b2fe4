"""Mixtures of experts: a router, the experts that it chooses among, and perhaps one that all tokens share."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from upwell_engine.errors import LoadError
from upwell_engine.kernels.interface import ExpertWeights, Mixture
from upwell_engine.kernels.quantization import Matrix, Quantized, dense
from upwell_engine.models.linear import ColumnParallelLinear, Linear, RowParallelLinear, Width, stacked
from upwell_engine.models.part import Part, WeightLoader

# Tensor cores are much slower on a width that is not a multiple of this.
SCORES_MULTIPLE = 16


class Projections(NamedTuple):
    """An expert's matrices, where it has tensors of its own."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


class Router(Part):
    """The experts' scores. It is never quantised, since a rounded score picks another expert."""

    def __init__(self, rows: dict[str, int], hidden_size: int) -> None:
        """`rows` has each matrix's outputs, by its name. Their scores stand side by side."""
        self._rows, self._hidden_size = rows, hidden_size
        self._padding = -sum(rows.values()) % SCORES_MULTIPLE
        self.size = (sum(rows.values()) + self._padding) * hidden_size

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {f"{name}.weight": (rows, self._hidden_size) for name, rows in self._rows.items()}

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        weight = torch.cat([loader.read(name, *shape) for name, shape in self.shapes().items()])
        self.packed = self.kernels.pack_head(loader.cast(F.pad(weight, (0, 0, 0, self._padding))), False)
        pieces = [loader.piece(name, rows, self._hidden_size) for name, rows in self._rows.items()]
        self._adapters = self.adapters.add(pieces, padding=self._padding)

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.packed, self.adapters.at(self._adapters))


class Experts(Linear):
    """A rank keeps the same run of every expert's channels, so all ranks have equal work in any step."""

    def __init__(
        self,
        name: str,
        mixture: Mixture,
        hidden_size: int,
        size: int,
        projections: Projections = Projections(),  # noqa: B008 (it is immutable)
        *,
        bias: bool = False,
        interleaved: bool = False,
        router_bias: str | None = None,
        scales: str | None = None,
    ) -> None:
        """If `interleaved`, stacked matrices are [inputs, outputs], with gates and ups alternating.

        `router_bias` and `scales` name the tensors for those fields of `ExpertWeights`.
        """
        if not 0 < mixture.chosen <= mixture.experts:
            raise LoadError(f"the model's config gives a token {mixture.chosen} of {mixture.experts} experts")
        self.name, self.mixture, self._size, self._projections = name, mixture, size, projections
        self._interleaved, self._vectors = interleaved, (router_bias, scales)
        sizes = (size, hidden_size), (size, hidden_size), (hidden_size, size)
        self._sizes = dict(zip(projections, sizes, strict=True))
        matrices = {each: shape for kind, shape in self._sizes.items() for each in self._names(kind)}
        super().__init__(matrices, [Width(size, "channels of an expert")], hidden_size, bias)

    def _names(self, projection: str) -> Iterator[str]:
        return (f"{self.name}.{index}.{projection}" for index in range(self.mixture.experts))

    def width(self, ranks: int) -> int:
        return 3 * self.mixture.experts * super().width(ranks)

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        (width,), group, count = self.widths, self.group, self.mixture.experts
        gates, ups, downs = self._matrices(loader)
        if not (_alike(gates + ups) and all(map(_same_order, gates, ups))):
            self._note_widening(loader, "gate_up_proj", gates + ups, "their forms differ")
            gates, ups = _widened(gates, loader), _widened(ups, loader)
        quantized = [each for each in downs if isinstance(each, Quantized)]
        splits = all(each.can_split_inputs(width.per_rank(group.size)) for each in quantized)
        if not (splits and _alike(downs)):
            why = "their forms differ" if splits else "ranks cannot share their groups"
            self._note_widening(loader, "down_proj", downs, why)
            downs = _widened(downs, loader)
        up_bias = down_bias = None
        if self.bias:
            *halves, down_bias = self._biases(loader)
            up_bias = torch.cat([dense(width.shard(each, 1, group)) for each in halves], dim=1)
        pairs = zip(gates, ups, strict=True)
        weights = ExpertWeights(
            (loader.cast(stacked([width.shard(each, 0, group) for each in pair])) for pair in pairs),
            (loader.cast(width.shard(each, 1, group)) for each in downs),
            up_bias,
            down_bias if group.rank == 0 else None,
            *(None if name is None else loader.read(name, count) for name in self._vectors),
        )
        self.packed = self.kernels.pack_experts(self.mixture, weights)

    def _note_widening(self, loader: WeightLoader, side: str, matrices: list[Matrix], why: str) -> None:
        how = f"codes to {str(loader.dtype).removeprefix('torch.')}, since {why}"
        after = len(matrices) * self._size * self.hidden_size * loader.dtype.itemsize
        before = sum(each.nbytes for each in matrices)
        loader.checkpoint.converted(f"{loader.prefix}{self.name}.{side}", how, before, after)

    def _matrices(self, loader: WeightLoader) -> list[list[Matrix]]:
        """Every expert's gate, every one's up and every one's down."""
        if f"{loader.prefix}{self.name}.gate_up_proj" not in loader.checkpoint:
            sizes = self._sizes.items()
            return [[loader.matrix(name, *shape) for name in self._names(kind)] for kind, shape in sizes]

        def read(name: str, *shape: int) -> Tensor:
            name, count = f"{self.name}.{name}", self.mixture.experts
            # Qwen3-VL's are published turned, and transformers saves them upright.
            with suppress(LoadError):
                if not self._interleaved:
                    return loader.read(name, count, *shape)
            return loader.read(name, count, *shape[::-1]).mT

        halves = self._halves(read("gate_up_proj", 2 * self._size, self.hidden_size))
        return [list(each) for each in (*halves, read("down_proj", self.hidden_size, self._size))]

    def _biases(self, loader: WeightLoader) -> list[Tensor]:
        """As `_matrices`, each [experts, outputs]."""
        joined, count = f"{self.name}.gate_up_proj_bias", self.mixture.experts
        if loader.prefix + joined in loader.checkpoint:
            halves = self._halves(loader.read(joined, count, 2 * self._size))
            return [*halves, loader.read(f"{self.name}.down_proj_bias", count, self.hidden_size)]
        return [
            torch.stack([loader.read(f"{name}.bias", outputs) for name in self._names(kind)])
            for kind, (outputs, _) in self._sizes.items()
        ]

    def _halves(self, joined: Tensor) -> tuple[Tensor, ...]:
        return (joined[:, 0::2], joined[:, 1::2]) if self._interleaved else joined.chunk(2, dim=1)

    def __call__(self, x: Tensor, scores: Tensor, shared: Tensor | None = None) -> Tensor:
        """`shared` is this rank's part of a shared expert's result."""
        return self.group.sum(self.kernels.experts(x, scores, self.packed, shared))


class SharedExpert(Part):
    def __init__(self, name: str, mixture: Mixture, hidden_size: int, size: int) -> None:
        gate, up, down = (f"{name}.{each}" for each in Projections())
        width = Width(size, "channels of the shared expert")
        self.up = ColumnParallelLinear((gate, up), [width] * 2, hidden_size, False, mixture.activation)
        self.down = RowParallelLinear(down, width, hidden_size, False)

    def __call__(self, x: Tensor) -> Tensor:
        """Not yet summed over the ranks: one sum serves it and the other experts."""
        return self.down.own_part(self.up(x))


class SparseMlp(Part):
    def __init__(
        self, blocks: tuple[str, ...], router: Router, experts: Experts, shared: SharedExpert | None = None
    ) -> None:
        """The parts' names lie within a block, and `blocks` has each way that checkpoints spell that."""
        self._blocks, self.router, self.experts, self.shared = blocks, router, experts, shared

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {f"{self._blocks[0]}.{name}": shape for name, shape in super().shapes().items()}

    def load(self, loader: WeightLoader) -> None:
        prefixes, router = [f"{loader.prefix}{each}." for each in self._blocks], min(self.router.shapes())
        found = (prefix for prefix in prefixes if prefix + router in loader.checkpoint)
        super().load(replace(loader, prefix=next(found, prefixes[0])))

    def __call__(self, x: Tensor) -> Tensor:
        return self.experts(x, self.router(x), self.shared(x) if self.shared else None)


def _alike(matrices: list[Matrix]) -> bool:
    """Whether one kernel runs them all."""
    forms = {replace(each, order=None).form if isinstance(each, Quantized) else None for each in matrices}
    return len(forms) == 1


def _widened(matrices: list[Matrix], loader: WeightLoader) -> list[Matrix]:
    return [dense(each).to(loader.dtype) for each in matrices]


def _same_order(gate: Any, up: Any) -> bool:
    return isinstance(gate, Tensor) or gate.can_stack_on(up)
