"""Matrices that hold several projections head by head, read as if each projection had its own."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from upwell_engine.kernels.quantization import Matrix, Quantized
from upwell_engine.models.part import StoredTensors, WeightLoader


def unfused(
    loader: WeightLoader, name: str, sizes: dict[str, int], inputs: int, heads: int = 1
) -> WeightLoader:
    """Adds the projections in `sizes`. The rows of `name` are all their first heads, then the second."""
    owners = (
        torch.arange(len(sizes)).repeat_interleave(torch.tensor([*sizes.values()]) // heads).repeat(heads)
    )
    rows = {loader.prefix + part: (owners == index).nonzero()[:, 0] for index, part in enumerate(sizes)}
    whole = loader.piece(name, len(owners), inputs)
    return replace(
        loader,
        checkpoint=_Unfused(loader.checkpoint, loader.prefix + name, len(owners), inputs, rows),
        pieces=loader.pieces | {part: whole._replace(rows=own) for part, own in rows.items()},
    )


@dataclass
class _Unfused:
    stored: StoredTensors
    name: str
    outputs: int
    inputs: int
    rows: dict[str, Tensor]

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def read(self, name: str, *shape: int) -> Tensor:
        if (rows := self.rows.get(name.removesuffix(".bias"))) is None:
            return self.stored.read(name, *shape)
        return self.stored.read(f"{self.name}.bias", self.outputs)[rows]

    def matrix(self, name: str, outputs: int, inputs: int, inputs_first: bool = False) -> Matrix:
        if (rows := self.rows.get(name.removesuffix(".weight"))) is None:
            return self.stored.matrix(name, outputs, inputs, inputs_first)
        if rows[-1] - rows[0] + 1 == len(rows):
            return self._whole.narrow(0, int(rows[0]), len(rows))
        return self._whole.take(rows) if isinstance(self._whole, Quantized) else self._whole[rows]

    def converted(self, name: str, how: str, bytes_before: int, bytes_after: int) -> None:
        self.stored.converted(name, how, bytes_before, bytes_after)

    @cached_property
    def _whole(self) -> Matrix:
        return self.stored.matrix(f"{self.name}.weight", self.outputs, self.inputs)
