"""Matmul with quantised weights, and with plain ones where the order of the sum must be fixed."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from upwell_engine.kernels.gpu.formats import float4_level, level, narrow, readable, widen
from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.kernels.gpu.rowwise import round_to_fp8
from upwell_engine.kernels.gpu.tiles import MatmulTile, Tiles
from upwell_engine.kernels.quantization import ARRAYS, GROUP_SIZE, Matrix, Quantized

DETERMINISTIC_ROWS = 64
MOST_SPLITS = 8
SUMS_PER_PROGRAM = 512


@triton.jit
def _factors(array, output, first, inputs, SPAN: tl.constexpr, RUN: tl.constexpr, INPUTS: tl.constexpr):
    """float32 [OUTPUTS, INPUTS / RUN], from an array with an entry for every SPAN inputs."""
    count = tl.cdiv(inputs, SPAN)
    index = (first // RUN + tl.arange(0, INPUTS // RUN)[None, :]) // (SPAN // RUN)
    return tl.load(array + output * count + index, index < count, 0.0).to(tl.float32)


@triton.jit
def _weights(
    codes, scales, offsets, multipliers, zeros, output, first, inputs,
    BITS: tl.constexpr, FLOAT4: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """float32 [OUTPUTS, INPUTS], from the layout of `Quantized`. Each RUN inputs share their factors."""
    groups = tl.cdiv(inputs, GROUP)
    if BITS == 8:
        index = first + tl.arange(0, INPUTS)[None, :]
        stored = tl.load(codes + output * groups * GROUP + index, index < groups * GROUP, 0.0)
        levels = level(stored) if stored.dtype == tl.int8 else widen(stored, tl.float32)
    else:
        index = tl.multiple_of(first // 2, INPUTS // 2) + tl.arange(0, INPUTS // 2)[None, :]
        pairs = tl.load(codes + output * groups * (GROUP // 2) + index, index < groups * (GROUP // 2), 0)
        stored = tl.interleave(pairs & 15, pairs >> 4)
        levels = float4_level(stored) if FLOAT4 else level(stored)
    weights = tl.reshape(levels, [OUTPUTS, INPUTS // RUN, RUN])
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
    elif BITS == 4 and not FLOAT4:
        weights -= 8 * scale[:, :, None]
    return tl.reshape(weights, [OUTPUTS, INPUTS])


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x, codes, scales, offsets, multipliers, zeros, y, partial, rows, outputs, inputs,
    BITS: tl.constexpr, FLOAT4: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share their weights, which then come from the L2 cache.
    row_tiles = tl.cdiv(rows, ROWS)
    row = (tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    output = tl.program_id(0) // row_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    weight_row = tl.minimum(output, outputs - 1).to(tl.int64)[:, None]
    # Transposed, because tensor cores take only their left operand from registers, where weights unpack.
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    split, splits, steps = tl.program_id(1), tl.num_programs(1), tl.cdiv(inputs, INPUTS)
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        index = step * INPUTS + tl.arange(0, INPUTS)[None, :]
        values = tl.load(x + row[:, None] * inputs + index, (row < rows)[:, None] & (index < inputs), 0.0)
        if scales is None:
            weights = tl.load(codes + weight_row * inputs + index, index < inputs, 0.0)
        else:
            weights = _weights(
                codes, scales, offsets, multipliers, zeros, weight_row, step * INPUTS, inputs,
                BITS, FLOAT4, GROUP, BLOCK, RUN, OUTPUTS, INPUTS,
            )  # fmt: skip
        total = tl.dot(weights.to(values.dtype), tl.trans(values), total)
    inside = (row < rows)[None, :] & (output < outputs)[:, None]
    place = row[None, :] * outputs + output[:, None]
    if splits == 1:
        tl.store(y + place, narrow(total, y.dtype.element_ty), inside)
    else:
        tl.store(partial + split * rows * outputs + place, total, inside)


@triton.jit(do_not_specialize=["count", "splits"])
def _sum_splits(partial, y, count, splits, SPLITS: tl.constexpr, SUMS: tl.constexpr):
    place, split = tl.program_id(0) * SUMS + tl.arange(0, SUMS), tl.arange(0, SPLITS)[:, None]
    parts = tl.load(
        partial + split * count + place[None, :], (split < splits) & (place < count)[None, :], 0.0
    )
    tl.store(y + place, narrow(tl.sum(parts, 0), y.dtype.element_ty), place < count)


def grid(rows: int, outputs: int, inputs: int, tile: MatmulTile, gpu: Gpu) -> tuple[int, int]:
    """The result's tiles, and the ways that the inputs are split. Each split at least fills the pipeline."""
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs)
    wanted = tile.programs * gpu.multiprocessors // max(tiles, 1)
    return tiles, max(1, min(wanted, inputs // (tile.inputs * tile.stages), MOST_SPLITS))


def operands(weight: Matrix, gpu: Gpu, tile: MatmulTile) -> tuple[list[Tensor | None], dict[str, Any]]:
    """A launch's arrays of weights, and the options that say how to read them."""
    if isinstance(weight, Tensor):
        arrays, bits, float4, group, block = {"codes": weight}, 16, False, GROUP_SIZE, GROUP_SIZE
    else:
        arrays = weight.arrays | {"codes": readable(weight.codes, gpu)}
        bits, float4, group, block = weight.bits, weight.float4, weight.group, weight.block
    return [arrays.get(name) for name in ARRAYS], dict(  # noqa: C408 (they are keywords)
        BITS=bits, FLOAT4=float4, GROUP=group, BLOCK=block, RUN=math.gcd(group, tile.inputs),
        ROWS=tile.rows, OUTPUTS=tile.outputs, INPUTS=tile.inputs,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def tile_for(rows: int, tiles: Tiles, deterministic: bool) -> MatmulTile:
    return tiles.for_rows(DETERMINISTIC_ROWS)._replace(programs=0) if deterministic else tiles.for_rows(rows)


def matmul(x: Tensor, weight: Matrix, gpu: Gpu, tiles: Tiles, deterministic: bool) -> Tensor:
    x, rows, (outputs, inputs) = x.contiguous(), len(x), weight.shape
    tile = tile_for(rows, tiles, deterministic)
    if isinstance(weight, Quantized) and not deterministic and is_for_scaled_matmul(weight, gpu):
        codes, scales = round_to_fp8(x)
        return torch._scaled_mm(
            codes, weight.codes.T, scales, weight.scales.view(1, -1), out_dtype=x.dtype, use_fast_accum=True
        )
    if isinstance(weight, Quantized) and weight.order is not None:
        x = x.index_select(1, weight.order)
    arrays, form = operands(weight, gpu, tile)
    y, (programs, splits) = x.new_empty(rows, outputs), grid(rows, outputs, inputs, tile, gpu)
    partial = x.new_empty(splits * y.numel() if splits > 1 else 1, dtype=torch.float32)
    _matmul[(programs, splits)](x, *arrays, y, partial, rows, outputs, inputs, **form)
    if splits > 1:
        _sum_splits[(triton.cdiv(y.numel(), SUMS_PER_PROGRAM),)](
            partial, y, y.numel(), splits, SPLITS=MOST_SPLITS, SUMS=SUMS_PER_PROGRAM
        )
    return y


def is_for_scaled_matmul(weight: Quantized, gpu: Gpu) -> bool:
    """PyTorch's takes one scale a row, and sides that divide by 16."""
    outputs, inputs = weight.shape
    return gpu.multiplies_fp8 and weight.fp8_inputs and weight.block == inputs and outputs % 16 == 0
