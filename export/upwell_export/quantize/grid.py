"""The values that a quantised weight can take: (code - zero) * scale, with a scale and a zero per group."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from upwell_export.errors import ExportError

SMALLEST_SCALE = 2**-24  # float16's
WEIGHTS_AT_ONCE = 2**18  # A search passes over them many times, so they should fit in the cache.
# Shares of a group's range that a search tries to span. Below 1, the extremes are clipped for finer steps.
SPANS = tuple(1 - step / 40 for step in range(-3, 13))

Cost = Callable[[Tensor], Tensor]
"""From rounding errors [rows, groups, group size] to each group's harm, [rows, groups]."""


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int
    symmetric: bool

    @property
    def lowest(self) -> int:
        """int8 kernels may negate a weight, which -128 would not survive."""
        return 1 if self.bits == 8 else 0

    @property
    def middle(self) -> int:
        """A symmetric grid's zero."""
        return 2 ** (self.bits - 1)

    @property
    def highest(self) -> int:
        return 2**self.bits - 1


@dataclass(frozen=True)
class Rounded:
    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # float16 [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups]


@dataclass(frozen=True)
class Grid:
    scheme: Scheme
    scales: Tensor
    zeros: Tensor
    """Both are float32 [outputs, groups, 1], and hold only values that the stored types can."""

    @classmethod
    def spanning(cls, weight: Tensor, scheme: Scheme) -> "Grid":
        """Plain rounding's grid, which just reaches each group's extremes."""
        groups = weight.unflatten(1, (-1, scheme.group_size))
        return cls._between(groups.amin(2, keepdim=True), groups.amax(2, keepdim=True), scheme)

    @classmethod
    def searched(cls, weight: Tensor, scheme: Scheme, cost: Cost) -> "Grid":
        """For each group, the span that costs least."""
        if scheme.bits == 8:  # Steps this fine leave nothing to gain by clipping.
            return cls.spanning(weight, scheme)
        spans, parts = torch.tensor(SPANS), []
        for rows in weight.split(max(1, WEIGHTS_AT_ONCE // weight.shape[1])):
            groups = rows.unflatten(1, (-1, scheme.group_size))
            low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
            grids = (cls._between(low * span, high * span, scheme) for span in SPANS)
            costs = torch.stack([cost(grid.nearest(rows).view_as(groups).sub_(groups)) for grid in grids], 2)
            best = spans[costs.argmin(2, keepdim=True)]
            parts.append(cls._between(low * best, high * best, scheme))
        return cls(
            scheme, torch.cat([part.scales for part in parts]), torch.cat([part.zeros for part in parts])
        )

    @classmethod
    def _between(cls, low: Tensor, high: Tensor, scheme: Scheme) -> "Grid":
        if scheme.symmetric:
            # 4 bits have one more code below zero than above. The scale's sign gives it to the extreme.
            scales = _storable(torch.where(high > -low, high, low) / (scheme.lowest - scheme.middle))
            return cls(scheme, scales, torch.full_like(scales, scheme.middle))
        low, high = low.clamp(max=0), high.clamp(min=0)
        scales = _storable((high - low) / (scheme.highest - scheme.lowest))
        return cls(
            scheme, scales, (scheme.lowest - low / scales).round().clamp(scheme.lowest, scheme.highest)
        )

    def nearest(self, weight: Tensor) -> Tensor:
        return self._steps(weight).mul_(self.scales).flatten(1)

    def round(self, weight: Tensor) -> Rounded:
        if not self.scales.isfinite().all():
            raise ExportError("The model has weights too large for a float16 scale.")
        codes = self._steps(weight).add_(self.zeros).flatten(1).to(torch.uint8)
        return Rounded(codes, self.scales[..., 0].half(), self.zeros[..., 0].to(torch.uint8))

    def _steps(self, weight: Tensor) -> Tensor:
        steps = (weight.unflatten(1, (-1, self.scheme.group_size)) / self.scales).round_()
        # Clamping between numbers is several times as fast as between tensors.
        zeros = self.scheme.middle if self.scheme.symmetric else self.zeros
        return steps.clamp_(self.scheme.lowest - zeros, self.scheme.highest - zeros)


def _storable(scales: Tensor) -> Tensor:
    stored = scales.half().float()
    return stored.masked_fill_(stored == 0, SMALLEST_SCALE)


def round_to_nearest(weight: Tensor, scheme: Scheme) -> Rounded:
    return Grid.spanning(weight, scheme).round(weight)
