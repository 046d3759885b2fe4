"""LoRA weights as every implementation of the kernels holds them.

A linear layer has a table with an entry of addresses for each adapter's slot. So a recorded step or a CUDA
graph reads whichever adapters are loaded later, and an adapter takes only the memory that its ranks need.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SLOTS = 256
ALIGNMENT = 64
MOST_INT8_ERROR = 0.03
"""As a share of what an adapter adds to a projection. Factors without outliers lose about 0.01."""


class Lora(NamedTuple):
    """Adds scale * up @ down @ x to a projection of x."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class LowRank(NamedTuple):
    """One adapter's part in a layer, which may be several projections that run as one.

    Their `down` matrices are stacked, and each group of outputs reads only the run of ranks that is its own.
    A gated layer's second half starts a new group.
    """

    down: Tensor  # [ranks, inputs]
    scales: Tensor  # float32 [ranks]
    up: Tensor  # [groups, run, group]
    firsts: Tensor  # int32 [groups], where each one's run starts


class AdapterTable:
    def __init__(
        self, sizes: list[int], inputs: int, gated: bool, group: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        """`sizes` has each projection's outputs. In a gated layer they add up to both halves."""
        self.halves, self.group, self.dtype = 1 + gated, group, dtype
        self.sizes, self.width, self.inputs = sizes, sum(sizes) // self.halves, inputs
        self.entries = torch.zeros(SLOTS, 6, dtype=torch.int64, device=device)
        """The addresses of a `LowRank`, its ranks and its run. Zeros leave the layer as it is."""
        self.held: dict[int, LowRank] = {}

    def pack(self, parts: Sequence[Lora | None]) -> LowRank:
        """On the host. `parts` go with the first of `sizes`."""
        if self.dtype == torch.int8:
            parts = [part and self._refined(part) for part in parts]
        ranks = sum(len(part.down) for part in parts if part)
        up = torch.zeros(self.halves * self.width, ranks, dtype=self.dtype)
        spans = torch.tensor([-ranks, 0]).repeat(len(up), 1)
        downs, scales, rank = [], [], 0
        for part, row in zip(parts, accumulate(self.sizes, initial=0), strict=False):
            if part is None:
                continue
            rows, end = slice(row, row + len(part.up)), rank + len(part.down)
            (down, down_scales), (own, up_scales) = self._rounded(part.down), self._rounded(part.up.T)
            up[rows, rank:end], spans[rows] = own.T, torch.tensor([-rank, end])
            downs.append(down)
            scales.append(part.scale * down_scales * up_scales)
            rank = end
        before, ends = self._grouped(spans, -ranks).amax(1).T
        run = int((ends + before).max())
        firsts = (-before).clamp(max=ranks - run)
        columns = (firsts[:, None] + torch.arange(run))[:, None].expand(-1, self.group, -1)
        banded = self._grouped(up, 0).gather(2, columns).mT.contiguous()
        return LowRank(torch.cat(downs), torch.cat(scales), banded, firsts.int())

    def _refined(self, part: Lora) -> Lora:
        """Outliers, or ranks that nearly cancel as PiSSA's do, get more ranks for what rounding loses."""

        def lost(ranks: Tensor) -> Tensor:
            codes, scales = self._rounded(ranks)
            return ranks - codes * scales[:, None]

        down, up = part.down.float(), part.up.float()
        lost_down, lost_up = lost(down), lost(up.T).T
        probes = torch.randn(self.inputs, 32, generator=torch.Generator().manual_seed(0))
        error = up @ (lost_down @ probes) + lost_up @ (down @ probes)
        if error.norm() <= MOST_INT8_ERROR * (up @ (down @ probes)).norm():
            return part
        return Lora(torch.cat([down, lost_down, down]), torch.cat([up, up, lost_up], 1), part.scale)

    def _rounded(self, ranks: Tensor) -> tuple[Tensor, Tensor]:
        """With a scale for each row. For floats it is a power of two, so float16's range suffices."""
        ranks = ranks.float()
        largest = ranks.abs().amax(1, keepdim=True)
        if self.dtype == torch.int8:
            scales = largest.where(largest > 0, 1) / 127
            return (ranks / scales).round().to(self.dtype), scales[:, 0]
        scales = largest.frexp().exponent.float().exp2()
        return (ranks / scales).to(self.dtype), scales[:, 0]

    def _grouped(self, rows: Tensor, padding: int) -> Tensor:
        padded = F.pad(
            rows.view(self.halves, self.width, -1), (0, 0, 0, -self.width % self.group), value=padding
        )
        return padded.view(-1, self.group, rows.shape[1])

    def set(self, slot: int, placed: LowRank) -> None:
        self.held[slot] = placed
        addresses = [tensor.data_ptr() for tensor in placed]
        self.entries[slot] = torch.tensor([*addresses, len(placed.down), placed.up.shape[1]])

    def clear(self, slot: int) -> None:
        if slot in self.held:
            self.entries[slot] = 0
            del self.held[slot]


class Adapted(NamedTuple):
    """What a linear layer adds to its rows."""

    table: AdapterTable
    slots: Tensor
    """int32, for each row; -1 for none."""


def add_adapters(x: Tensor, y: Tensor, adapted: Adapted) -> None:
    """The definition. `y` is the layer's result for `x`, before any activation."""
    table, slots = adapted
    for slot in table.held.keys() & set(slots.tolist()):
        (down, scales, up, firsts), rows = table.held[slot], (slots == slot).nonzero()[:, 0]
        narrow = F.linear(x[rows].float(), down.float()) * scales
        runs = narrow[:, firsts[:, None] + torch.arange(up.shape[1], device=x.device)]
        change = torch.einsum("tgr,gro->tgo", runs, up.float()).reshape(len(rows), table.halves, -1)
        y[rows] = (y[rows] + change[:, :, : table.width].flatten(1)).to(y.dtype)


def bytes_of(packed: Sequence[LowRank]) -> int:
    return sum(_aligned(tensor.nbytes) for each in packed for tensor in each)


def placed_together(packed: Sequence[LowRank], new_memory: Callable[[int], Tensor]) -> list[LowRank]:
    """In one buffer, which a step reads from end to end, and which goes back to the system whole."""
    rest = new_memory(bytes_of(packed))

    def place(tensor: Tensor) -> Tensor:
        nonlocal rest
        own, rest = rest[: tensor.nbytes], rest[_aligned(tensor.nbytes) :]
        return own.view(tensor.dtype).view(tensor.shape).copy_(tensor)

    return [LowRank(*map(place, each)) for each in packed]


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
