"""A mixture of experts in plain PyTorch, on weights laid out as the GPU's kernels read them too."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from upwell_engine.kernels.interface import Mixture
from upwell_engine.kernels.memory import zeros_on_demand
from upwell_engine.kernels.quantization import Matrix, Quantized, dense, moved, stack


@dataclass(frozen=True)
class Stacked:
    """The same matrix of every expert, each under the one before."""

    weight: Matrix
    outputs: int
    """Of one expert."""
    bias: Tensor | None  # [experts, outputs]
    orders: Tensor | None  # int32 [experts, inputs]: each one's `Quantized.order`

    @classmethod
    def of(cls, matrices: Iterable[Matrix], count: int, bias: Tensor | None) -> "Stacked":
        """Holds one expert at a time."""
        rest = iter(matrices)
        first = next(rest)
        (outputs, inputs), matrices = first.shape, itertools.chain([first], rest)
        if isinstance(first, Tensor):
            whole = zeros_on_demand((count * outputs, inputs), first.dtype, first.device)
            for rows, matrix in zip(whole.split(outputs), matrices, strict=True):
                rows.copy_(dense(matrix))
            return cls(whole, outputs, bias, None)
        orders: list[Tensor | None] = []

        def without_order(matrix: Matrix) -> Quantized:
            assert isinstance(matrix, Quantized)
            orders.append(matrix.order)
            return replace(matrix, order=None)

        weight = stack(map(without_order, matrices), count * outputs)
        if all(order is None for order in orders):
            return cls(weight, outputs, bias, None)
        plain = torch.arange(inputs, dtype=torch.int32, device=first.codes.device)
        return cls(weight, outputs, bias, torch.stack([plain if each is None else each for each in orders]))

    def expert(self, index: int) -> tuple[Matrix, Tensor | None]:
        """Its weight and bias."""
        weight = self.weight.narrow(0, index * self.outputs, self.outputs)
        if isinstance(weight, Quantized) and self.orders is not None:
            weight = replace(weight, order=self.orders[index])
        return weight, None if self.bias is None else self.bias[index]


@dataclass(frozen=True)
class StackedExperts:
    mixture: Mixture
    up: Stacked
    down: Stacked
    router_bias: Tensor | None
    scales: Tensor | None

    @property
    def form(self) -> tuple[Any, ...]:
        """What a kernel's work depends on."""
        sides = (
            (getattr(side.weight, "form", None), side.weight.shape, side.bias is None, side.orders is None)
            for side in (self.up, self.down)
        )
        return self.mixture, *sides, self.router_bias is None, self.scales is None

    def moved(self, move: Callable[[Tensor], Tensor]) -> "StackedExperts":
        """Only the matrices move."""
        up, down = (replace(side, weight=moved(side.weight, move)) for side in (self.up, self.down))
        return replace(self, up=up, down=down)


def route(scores: Tensor, experts: StackedExperts) -> tuple[Tensor, Tensor]:
    """Each row's experts, the best first, and their float32 weights. Both are [T, chosen]."""
    mixture = experts.mixture
    scores = scores[:, : mixture.experts].float()
    if experts.router_bias is not None:
        scores = scores + experts.router_bias
    best, chosen = (each[:, : mixture.chosen] for each in scores.sort(dim=1, descending=True, stable=True))
    weights = best.softmax(1) if mixture.normalize else scores.softmax(1).gather(1, chosen)
    return chosen, weights if experts.scales is None else weights * experts.scales[chosen]


def clamped_swiglu(x: Tensor, alpha: float, limit: float) -> Tensor:
    gate, up = x.chunk(2, dim=1)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


def mix(
    x: Tensor,
    scores: Tensor,
    experts: StackedExperts,
    shared: Tensor | None,
    run: Callable[[Tensor, int], Tensor],
) -> Tensor:
    """`run` takes rows through the expert of that index."""
    chosen, weights = route(scores, experts)
    results = x.new_empty(*chosen.shape, x.shape[1])
    for index in chosen.unique().tolist():
        rows, ranks = torch.where(chosen == index)
        results[rows, ranks] = run(x[rows], index)
    total = (results * weights[:, :, None]).sum(1)
    if shared is not None:
        total += scores[:, experts.mixture.experts, None].float().sigmoid() * shared
    largest = torch.finfo(x.dtype).max
    return total.clamp_(-largest, largest).to(x.dtype)
