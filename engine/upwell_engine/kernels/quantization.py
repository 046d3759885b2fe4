"""Quantised matrices in a plain layout.

Quantised checkpoints are read into it without rounding. The reference and GPU kernels run it as it is.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from upwell_engine.kernels.memory import zeros_on_demand

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
GROUP_SIZE = 64
GROUP_MULTIPLE = 16
ROWS_AT_ONCE = 1024
WEIGHTS_AT_ONCE = 1 << 19
ARRAYS = ("codes", "scales", "offsets", "multipliers", "zeros")


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix whose rows are cut into groups of inputs, the last one padded. A block is one or more groups.

    At 8 bits `codes` is int8 or fp8. At 4 bits each uint8 holds two codes, the even input in its low half.
    With s = scale * multiplier, or just the scale where there are no multipliers, a weight is:

        code * s, less 8 * s at 4 bits     without offsets or zeros
        code * s - scale * zero            with zeros
        code * s + offset                  with offsets
        code * s + offset * zero           with both
    """

    codes: Tensor  # [outputs, groups * group * bits / 8]
    scales: Tensor  # float16, bfloat16 or float32 [outputs, blocks]
    offsets: Tensor | None  # as `scales`
    shape: tuple[int, int]
    group: int = GROUP_SIZE
    block: int = GROUP_SIZE
    """Both count inputs, and are multiples of GROUP_MULTIPLE."""
    multipliers: Tensor | None = None  # int8 [outputs, groups]
    zeros: Tensor | None = None  # int8 [outputs, groups]
    order: Tensor | None = None
    """int32 [inputs]: the input that each column of codes stands for, if they are not in order."""
    fp8_inputs: bool = False
    """Kernels may round what it multiplies to fp8 as well. The codes are then fp8, and the scales float32."""
    float4: bool = False
    """A weight is `float4_levels(code)` * scale."""

    @property
    def bits(self) -> int:
        return 4 if self.codes.dtype == torch.uint8 else 8

    @property
    def arrays(self) -> dict[str, Tensor]:
        """Those that it has, of the tensors with a row for each output."""
        return {name: array for name in ARRAYS if (array := getattr(self, name)) is not None}

    @property
    def form(self) -> tuple[Any, ...]:
        """What a kernel's work depends on, besides the shape."""
        types = self.codes.dtype, self.scales.dtype, self.fp8_inputs, self.float4
        return *types, self.group, self.block, tuple(self.arrays), self.order is None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def check(self) -> None:
        """Raises ValueError if the parts disagree. Kernels see only their addresses."""
        outputs, inputs = self.shape
        if self.group % GROUP_MULTIPLE or self.block % self.group:
            raise ValueError(f"a group of {self.group} in a block of {self.block} is not supported")
        if self.float4 and (self.bits != 4 or len(self.arrays) > 2):
            raise ValueError("four-bit floats have two codes to a byte, and no factors but scales")
        groups, blocks = -(-inputs // self.group), -(-inputs // self.block)
        wanted = {
            "codes": (groups * self.group * self.bits // 8, torch.uint8 if self.bits == 4 else torch.int8),
            **dict.fromkeys(["scales", "offsets"], (blocks, self.scales.dtype)),
            **dict.fromkeys(["multipliers", "zeros"], (groups, torch.int8)),
        }
        for name, array in self.arrays.items():
            if (*array.shape, array.dtype) != (outputs, *wanted[name]):
                raise ValueError(f"{name} of {array.dtype} {list(array.shape)} do not fit {self.shape}")
        if self.order is not None and not torch.equal(self.order.sort().values, torch.arange(inputs).int()):
            raise ValueError("the order must list each input once")

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        """Those rows in float32."""
        # As bytes, because PyTorch cannot index fp8 on every device.
        codes = self.codes.view(torch.uint8)[rows].view(self.codes.dtype)
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
        if self.float4:
            codes = float4_levels(codes)
        weights = codes.float().unflatten(1, (-1, self.group))

        def by_group(array: Tensor) -> Tensor:
            repeated = array[rows].float().repeat_interleave(self.block // self.group, dim=1)
            return repeated[:, : weights.shape[1], None]

        scales = by_group(self.scales)
        offsets = None if self.offsets is None else by_group(self.offsets)
        if self.zeros is not None:
            offsets = (-scales if offsets is None else offsets) * self.zeros[rows][..., None]
        if offsets is None and self.bits == 4 and not self.float4:
            weights -= 8
        weights *= scales if self.multipliers is None else scales * self.multipliers[rows][..., None]
        if offsets is not None:
            weights += offsets
        weights = weights.flatten(1)[:, : self.shape[1]]
        if self.order is None:
            return weights
        return torch.empty_like(weights).index_copy_(1, self.order.long(), weights)

    def dense(self) -> Tensor:
        """The whole matrix in float32."""
        whole = torch.empty(self.shape, dtype=torch.float32, device=self.codes.device)
        for rows in row_slices(*self.shape):
            whole[rows] = self[rows]
        return whole

    def _with(self, arrays: dict[str, Any], **changes: Any) -> "Quantized":
        return replace(self, **arrays, **changes)

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Quantized":
        order = None if self.order is None else move(self.order)
        return self._with({name: move(array) for name, array in self.arrays.items()}, order=order)

    def narrow(self, dimension: int, start: int, length: int) -> "Quantized":
        """As a tensor's. A run of inputs must be one of equal parts, and pass `can_split_inputs`."""
        if length == self.shape[dimension]:
            return self
        if dimension == 0:
            arrays = {name: array.narrow(0, start, length) for name, array in self.arrays.items()}
            return self._with(arrays, shape=(length, self.shape[1]))

        def regrouped(array: Tensor, size: int) -> Tensor:
            """A group that the cut passes through becomes several smaller ones with the same factors."""
            return array[:, torch.arange(start, start + length, math.gcd(size, length)) // size]

        arrays = {
            name: array.narrow(1, start * self.bits // 8, length * self.bits // 8)
            if name == "codes"
            else regrouped(array, self.block if array.is_floating_point() else self.group)
            for name, array in self.arrays.items()
        }
        group, block = math.gcd(self.group, length), math.gcd(self.block, length)
        return self._with(arrays, shape=(self.shape[0], length), group=group, block=block)

    def take(self, rows: Tensor) -> "Quantized":
        """Those rows, still quantised."""
        arrays = {name: array[rows] for name, array in self.arrays.items()}
        return self._with(arrays, shape=(len(rows), self.shape[1]))

    def can_split_inputs(self, length: int) -> bool:
        return length == self.shape[1] or (self.order is None and length % GROUP_MULTIPLE == 0)

    def can_stack_on(self, other: "Quantized") -> bool:
        if self.order is not None and other.order is not None and not torch.equal(self.order, other.order):
            return False
        return self.form == other.form


Matrix = Tensor | Quantized


def row_slices(outputs: int, inputs: int) -> Iterator[slice]:
    """Small enough to work on in the processor's cache. Each starts at a multiple of 32."""
    step = max(1, WEIGHTS_AT_ONCE // (32 * inputs)) * 32
    return (slice(start, min(start + step, outputs)) for start in range(0, outputs, step))


def dense(matrix: Matrix) -> Tensor:
    return matrix.dense() if isinstance(matrix, Quantized) else matrix


def moved(matrix: Matrix, move: Callable[[Tensor], Tensor]) -> Matrix:
    return move(matrix) if isinstance(matrix, Tensor) else matrix.moved(move)


def stack(parts: Iterable[Quantized], outputs: int) -> Quantized:
    """The parts' rows, then rows of zeros up to `outputs`. It holds one part at a time."""
    whole, filled = None, 0
    for part in parts:
        if whole is None:
            # Off the heap, where each passing copy would leave a hole that stays resident.
            arrays = {
                name: zeros_on_demand((outputs, array.shape[1]), array.dtype, array.device)
                for name, array in part.arrays.items()
            }
            whole = part._with(arrays, shape=(outputs, part.shape[1]))
        for name, array in part.arrays.items():
            arrays[name][filled : filled + len(array)] = array
        filled += part.shape[0]
    assert whole is not None
    return whole


def float4_levels(codes: Tensor) -> Tensor:
    """Twice the value of each E2M1 float, which is an integer: 0, 1, 2, 3, 4, 6, 8 or 12, and a sign."""
    size = (codes & 7).to(torch.int8)
    size = size + (size - 4).clamp(min=0) + 2 * (size // 7)
    return torch.where(codes < 8, size, -size)


def pack_nibbles(codes: Tensor) -> Tensor:
    """uint8 codes under 16, one to a byte, to two to a byte."""
    pairs = codes.contiguous().view(torch.int16)
    return (pairs | pairs >> 4).to(torch.uint8)


def quantize(weight: Tensor, method: str, device: torch.device) -> Quantized:
    """Rounds to nearest. `method` is int8 or int4, in groups, or fp8, with a scale for each row."""
    rounding = {"int8": _round_to_int8, "int4": _round_to_int4, "fp8": _round_to_fp8}[method]
    outputs, inputs = weight.shape
    group = inputs + -inputs % GROUP_MULTIPLE if method == "fp8" else GROUP_SIZE
    blocks = (F.pad(rows.to(device).float(), (0, -inputs % group)) for rows in weight.split(ROWS_AT_ONCE))
    parts = [rounding(block.unflatten(1, (-1, group))) for block in blocks]
    codes, scales, *offsets = (
        torch.cat(pieces).flatten(1).contiguous() for pieces in zip(*parts, strict=True)
    )
    offset = offsets[0] if offsets else None
    return Quantized(codes, scales, offset, (outputs, inputs), group, group, fp8_inputs=method == "fp8")


def _round_to_fp8(groups: Tensor) -> tuple[Tensor, ...]:
    scales = groups.abs().amax(dim=2, keepdim=True).clamp(min=1e-20) / FP8_MAX
    return (groups / scales).to(FP8), scales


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
