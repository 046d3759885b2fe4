"""Matmul with int8 or int4 weights, and with plain ones where the order of the sum must be fixed."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from upwell_engine.kernels.gpu.formats import narrow
from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.kernels.quantization import ARRAYS, GROUP_SIZE, Matrix


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# Each with the most rows that it is for. Few rows wait on memory, so they take many thin, deep tiles.
TILES = {32: Tile(16, 32, 256, 4, 3), 512: Tile(64, 64, 64, 4, 4), 2**31: Tile(128, 128, 64, 8, 3)}
TILES_BEFORE_AMPERE = {32: Tile(16, 16, 64, 4, 1), 2**31: Tile(32, 32, 64, 4, 1)}
DETERMINISTIC_ROWS = 64


@triton.jit
def _factors(array, output, first, inputs, SPAN: tl.constexpr, RUN: tl.constexpr, INPUTS: tl.constexpr):
    """float32 [OUTPUTS, INPUTS / RUN], from an array with an entry for every SPAN inputs."""
    count = tl.cdiv(inputs, SPAN)
    index = (first // RUN + tl.arange(0, INPUTS // RUN)[None, :]) // (SPAN // RUN)
    return tl.load(array + output * count + index, index < count, 0.0).to(tl.float32)


@triton.jit
def _weights(
    codes, scales, offsets, multipliers, zeros, output, first, inputs,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """float32 [OUTPUTS, INPUTS], from the layout of `Quantized`. Each RUN inputs share their factors."""
    groups = tl.cdiv(inputs, GROUP)
    if codes.dtype.element_ty == tl.int8:
        index = first + tl.arange(0, INPUTS)[None, :]
        levels = tl.load(codes + output * groups * GROUP + index, index < groups * GROUP, 0)
    else:
        index = tl.multiple_of(first // 2, INPUTS // 2) + tl.arange(0, INPUTS // 2)[None, :]
        pairs = tl.load(codes + output * groups * (GROUP // 2) + index, index < groups * (GROUP // 2), 0)
        levels = tl.interleave(pairs & 15, pairs >> 4)
    weights = tl.reshape(levels.to(tl.float32), [OUTPUTS, INPUTS // RUN, RUN])
    scale = _factors(scales, output, first, inputs, BLOCK, RUN, INPUTS)
    offset = -scale
    if offsets is not None:
        offset = _factors(offsets, output, first, inputs, BLOCK, RUN, INPUTS)
    if multipliers is not None:
        scale *= _factors(multipliers, output, first, inputs, GROUP, RUN, INPUTS)
    weights *= scale[:, :, None]
    if zeros is not None:
        weights += (offset * _factors(zeros, output, first, inputs, GROUP, RUN, INPUTS))[:, :, None]
    elif offsets is not None:
        weights += offset[:, :, None]
    elif codes.dtype.element_ty == tl.uint8:
        weights -= 8 * scale[:, :, None]
    return tl.reshape(weights, [OUTPUTS, INPUTS])


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x, codes, scales, offsets, multipliers, zeros, y, rows, outputs, inputs,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share their weights, which then come from the L2 cache.
    row_tiles = tl.cdiv(rows, ROWS)
    row = (tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    output = tl.program_id(0) // row_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    weight_row = tl.minimum(output, outputs - 1).to(tl.int64)[:, None]
    # Transposed, because tensor cores take only their left operand from registers, where weights unpack.
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for step in range(tl.cdiv(inputs, INPUTS)):
        index = step * INPUTS + tl.arange(0, INPUTS)[None, :]
        values = tl.load(x + row[:, None] * inputs + index, (row < rows)[:, None] & (index < inputs), 0.0)
        if scales is None:
            weights = tl.load(codes + weight_row * inputs + index, index < inputs, 0.0)
        else:
            weights = _weights(
                codes, scales, offsets, multipliers, zeros, weight_row, step * INPUTS, inputs,
                GROUP, BLOCK, RUN, OUTPUTS, INPUTS,
            )  # fmt: skip
        total = tl.dot(weights.to(values.dtype), tl.trans(values), total)
    inside = (row < rows)[None, :] & (output < outputs)[:, None]
    tl.store(y + row[None, :] * outputs + output[:, None], narrow(total, y.dtype.element_ty), inside)


def tiles(gpu: Gpu) -> dict[int, Tile]:
    return TILES_BEFORE_AMPERE if gpu.is_before_ampere else TILES


def matmul(x: Tensor, weight: Matrix, gpu: Gpu, deterministic: bool) -> Tensor:
    x, rows, (outputs, inputs) = x.contiguous(), len(x), weight.shape
    as_if_rows = DETERMINISTIC_ROWS if deterministic else rows
    tile = next(tile for most, tile in tiles(gpu).items() if as_if_rows <= most)
    if isinstance(weight, Tensor):
        arrays, group, block = {"codes": weight}, GROUP_SIZE, GROUP_SIZE
    else:
        arrays, group, block = weight.arrays, weight.group, weight.block
        if weight.order is not None:
            x = x.index_select(1, weight.order)
    y = x.new_empty(rows, outputs)
    _matmul[(triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs),)](
        x, *map(arrays.get, ARRAYS), y, rows, outputs, inputs,
        GROUP=group, BLOCK=block, RUN=math.gcd(group, tile.inputs),
        ROWS=tile.rows, OUTPUTS=tile.outputs, INPUTS=tile.inputs,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return y
