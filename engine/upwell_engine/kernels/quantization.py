"""Weight-only quantisation in a plain layout, for the reference and GPU kernels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_SIZE = 64
ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Quantized:
    """A matrix whose rows are cut into groups of GROUP_SIZE inputs, the last one padded with zeros.

    At 8 bits `codes` is int8 and a weight is code * scale. At 4 bits each uint8 holds two codes, the even
    input in its low half, and a weight is code * scale + offset.
    """

    codes: Tensor  # [outputs, padded inputs * bits / 8]
    scales: Tensor  # float16 [outputs, groups]
    offsets: Tensor | None  # float16 [outputs, groups], at 4 bits
    shape: tuple[int, int]

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        """Those rows in float32."""
        codes = self.codes[rows]
        if self.offsets is not None:
            codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
        weights = codes.float().unflatten(1, (-1, GROUP_SIZE)) * self.scales[rows][..., None]
        if self.offsets is not None:
            weights += self.offsets[rows][..., None]
        return weights.flatten(1)[:, : self.shape[1]]


def quantize(weight: Tensor, method: str, device: torch.device) -> Quantized:
    """Rounds to nearest. `method` is int8 or int4."""
    rounding = {"int8": _round_to_int8, "int4": _round_to_int4}[method]
    outputs, inputs = weight.shape
    blocks = (
        F.pad(rows.to(device).float(), (0, -inputs % GROUP_SIZE)) for rows in weight.split(ROWS_AT_ONCE)
    )
    parts = [rounding(block.unflatten(1, (-1, GROUP_SIZE))) for block in blocks]
    codes, scales, *offsets = (
        torch.cat(pieces).flatten(1).contiguous() for pieces in zip(*parts, strict=True)
    )
    return Quantized(codes, scales, offsets[0] if offsets else None, (outputs, inputs))


def _step(span: Tensor, levels: int) -> Tensor:
    return (span / levels).clamp(min=2**-24).half()


def _round_to_int8(groups: Tensor) -> tuple[Tensor, ...]:
    scales = _step(groups.abs().amax(dim=2, keepdim=True), 127)
    return (groups / scales).round().clamp(-127, 127).to(torch.int8), scales


def _round_to_int4(groups: Tensor) -> tuple[Tensor, ...]:
    offsets = groups.amin(dim=2, keepdim=True).half()
    scales = _step(groups.amax(dim=2, keepdim=True) - offsets, 15)
    codes = ((groups - offsets) / scales).round().clamp(0, 15).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales, offsets
