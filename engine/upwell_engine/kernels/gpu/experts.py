"""A mixture of experts in launches whose shapes do not depend on the routing, so that a graph can hold them.

A pair is a token and one of its experts, numbered token * chosen + rank. Routing lists each expert's pairs,
and a tile of a matmul takes some of one list. An expert that nobody chose gets no tile, and is never read.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from upwell_engine.kernels.experts import Stacked, StackedExperts
from upwell_engine.kernels.gpu.formats import narrow, saturate
from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.kernels.gpu.matmul import _weights, operands
from upwell_engine.kernels.gpu.tiles import MatmulTile
from upwell_engine.kernels.interface import Activation

ELEMENTS_PER_PROGRAM = 1024


@triton.jit(do_not_specialize=["rows", "width"])
def _route(
    scores, bias, scales, counts, lists, weights, rows, width, experts,
    CHOSEN: tl.constexpr, NORMALIZE: tl.constexpr, ROWS: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    row, expert = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, EXPERTS)[None, :]
    inside = (row < rows)[:, None] & (expert < experts)
    value = tl.load(scores + row[:, None] * width + expert, inside, 0.0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + expert, expert < experts, 0.0)
    # Only what cannot be chosen is -inf, so even a row of NaN gets distinct experts, and no list overflows.
    value = tl.where(expert < experts, tl.where(value > -3e38, value, -3e38), -float("inf"))
    shares = tl.exp(value - tl.max(value, 1)[:, None])
    ranks = tl.full([ROWS, EXPERTS], CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        best = tl.min(tl.where(value == tl.max(value, 1)[:, None], expert, EXPERTS), 1)[:, None]
        ranks = tl.where(expert == best, rank, ranks)
        value = tl.where(expert == best, -float("inf"), value)
    if NORMALIZE:
        shares = tl.where(ranks < CHOSEN, shares, 0.0)
    shares /= tl.sum(shares, 1)[:, None]
    if scales is not None:
        shares *= tl.load(scales + expert, expert < experts, 0.0)
    pair, taken = row[:, None] * CHOSEN + ranks, inside & (ranks < CHOSEN)
    tl.store(weights + pair, shares, taken)
    # The order within a list varies from run to run. No result depends on a row's place in its tile.
    place = tl.atomic_add(counts + tl.broadcast_to(expert, [ROWS, EXPERTS]), 1, taken, sem="relaxed")
    tl.store(lists + expert * rows + place, pair, taken)


@triton.jit(do_not_specialize=["rows", "tiles"])
def _experts_matmul(
    x, codes, scales, offsets, multipliers, zeros, orders, bias, counts, lists, y,
    rows, tiles, experts, outputs, inputs, PAIRS_PER_ROW: tl.constexpr, EXPERTS: tl.constexpr,
    BITS: tl.constexpr, FLOAT4: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share their weights, which then come from the L2 cache.
    tile, each = tl.program_id(0) % tiles, tl.arange(0, EXPERTS)
    needs = tl.cdiv(tl.load(counts + each, each < experts, 0), ROWS)
    earlier = tl.cumsum(needs, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= experts:
        return
    place = (tile - tl.sum(tl.where(earlier, needs, 0))) * ROWS + tl.arange(0, ROWS)
    listed = place < tl.load(counts + expert)
    pair = tl.load(lists + expert * rows + place, listed, 0).to(tl.int64)
    source = x + (pair // PAIRS_PER_ROW)[:, None] * inputs
    output = tl.program_id(0) // tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    weight_row = (expert * outputs + tl.minimum(output, outputs - 1)).to(tl.int64)[:, None]
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for step in range(tl.cdiv(inputs, INPUTS)):
        index = step * INPUTS + tl.arange(0, INPUTS)[None, :]
        column = index
        if orders is not None:
            column = tl.load(orders + expert * inputs + index, index < inputs, 0)
        values = tl.load(source + column, listed[:, None] & (index < inputs), 0.0)
        if scales is None:
            weights = tl.load(codes + weight_row * inputs + index, index < inputs, 0.0)
        else:
            weights = _weights(
                codes, scales, offsets, multipliers, zeros, weight_row, step * INPUTS, inputs,
                BITS, FLOAT4, GROUP, BLOCK, RUN, OUTPUTS, INPUTS,
            )  # fmt: skip
        total = tl.dot(weights.to(values.dtype), tl.trans(values), total)
    if bias is not None:
        total += tl.load(bias + weight_row).to(tl.float32)
    inside = listed[None, :] & (output < outputs)[:, None]
    tl.store(y + pair[None, :] * outputs + output[:, None], narrow(total, y.dtype.element_ty), inside)


@triton.jit
def _clamped_swiglu(x, y, width, alpha, limit, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    source = x + row * 2 * width + column
    gate = tl.minimum(tl.load(source, column < width, 0.0).to(tl.float32), limit)
    up = tl.minimum(tl.maximum(tl.load(source + width, column < width, 0.0).to(tl.float32), -limit), limit)
    value = gate * tl.sigmoid(alpha * gate) * (up + 1)
    tl.store(y + row * width + column, narrow(value, y.dtype.element_ty), column < width)


@triton.jit(do_not_specialize=["scores_width"])
def _combine(
    results, weights, shared, scores, y, width, scores_width, experts,
    CHOSEN: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for rank in tl.static_range(CHOSEN):
        pair = row * CHOSEN + rank
        total += tl.load(weights + pair) * tl.load(results + pair * width + column, column < width, 0.0)
    if shared is not None:
        value = tl.load(shared + row * width + column, column < width, 0.0).to(tl.float32)
        gate = tl.load(scores + row * scores_width + experts).to(tl.float32)
        total += tl.sigmoid(gate) * saturate(value, shared.dtype.element_ty)
    tl.store(y + row * width + column, narrow(total, y.dtype.element_ty), column < width)


def mix(
    x: Tensor,
    scores: Tensor,
    experts: StackedExperts,
    shared: Tensor | None,
    gpu: Gpu,
    tile: MatmulTile,
    activate: Callable[[Tensor, Activation, bool], Tensor],
) -> Tensor:
    x, scores, (rows, width), mixture = x.contiguous(), scores.contiguous(), x.shape, experts.mixture
    count, pairs, y = mixture.experts, rows * mixture.chosen, torch.empty_like(x)
    if rows == 0:
        return y
    counts, lists = x.new_zeros(count, dtype=torch.int32), x.new_empty(count, rows, dtype=torch.int32)
    weights, padded = x.new_empty(pairs, dtype=torch.float32), triton.next_power_of_2(count)
    routed = max(1, min(16, ELEMENTS_PER_PROGRAM // padded))
    _route[(triton.cdiv(rows, routed),)](
        scores, experts.router_bias, experts.scales, counts, lists, weights, rows, scores.shape[1], count,
        CHOSEN=mixture.chosen, NORMALIZE=mixture.normalize, ROWS=routed, EXPERTS=padded,
    )  # fmt: skip
    # At worst each expert leaves one tile partly empty.
    tiles = min(pairs, pairs // tile.rows + count)

    def multiply(x: Tensor, side: Stacked, pairs_per_row: int) -> Tensor:
        result, (arrays, form) = x.new_empty(pairs, side.outputs), operands(side.weight, gpu, tile)
        _experts_matmul[(tiles * triton.cdiv(side.outputs, tile.outputs),)](
            x, *arrays, side.orders, side.bias, counts, lists, result,
            rows, tiles, count, side.outputs, x.shape[1], PAIRS_PER_ROW=pairs_per_row, EXPERTS=padded, **form,
        )  # fmt: skip
        return result

    both = multiply(x, experts.up, mixture.chosen)
    gated = _clamped(both, *mixture.clamp) if mixture.clamp else activate(both, mixture.activation, True)
    _combine[(rows, triton.cdiv(width, ELEMENTS_PER_PROGRAM))](
        multiply(gated, experts.down, 1), weights, None if shared is None else shared.contiguous(), scores, y,
        width, scores.shape[1], count, CHOSEN=mixture.chosen, COLUMNS=ELEMENTS_PER_PROGRAM,
    )  # fmt: skip
    return y


def _clamped(x: Tensor, alpha: float, limit: float) -> Tensor:
    y = x.new_empty(len(x), x.shape[1] // 2)
    _clamped_swiglu[(len(y), triton.cdiv(y.shape[1], ELEMENTS_PER_PROGRAM))](
        x, y, y.shape[1], float(alpha), float(limit), COLUMNS=ELEMENTS_PER_PROGRAM
    )
    return y
