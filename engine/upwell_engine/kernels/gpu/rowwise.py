"""The kernels that treat each row alone: add with norm, activation, rounding, and rope with the KV write."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from upwell_engine.kernels.gpu.formats import narrow, saturate
from upwell_engine.kernels.interface import Activation, Attention, Batch, Norm
from upwell_engine.kernels.quantization import FP8

ELEMENTS_PER_PROGRAM = 1024


@triton.jit(do_not_specialize=["rows"])
def _add_norm(
    x, residual, weight, bias, normed, total, rows, width, eps, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    place = row.to(tl.int64) * width + column
    value = saturate(tl.load(x + place, inside, 0.0).to(tl.float32), x.dtype.element_ty)
    if residual is not None:
        value += tl.load(residual + place, inside, 0.0)
    tl.store(total + place, value, inside)
    if bias is not None:
        value = tl.where(inside, value - tl.sum(value, 1)[:, None] / width, 0.0)
    value *= tl.rsqrt(tl.sum(value * value, 1)[:, None] / width + eps)
    value *= tl.load(weight + column, column < width, 0.0)
    if bias is not None:
        value += tl.load(bias + column, column < width, 0.0)
    tl.store(normed + place, narrow(value, normed.dtype.element_ty), inside)


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """The sum is float32: it grows with depth, and in some models past the range of float16."""
    x, (rows, width) = x.contiguous(), x.shape
    normed, total = torch.empty_like(x), torch.empty_like(x, dtype=torch.float32)
    columns = triton.next_power_of_2(width)
    tile_rows = max(1, ELEMENTS_PER_PROGRAM // columns)
    _add_norm[(triton.cdiv(rows, tile_rows),)](
        x, None if residual is None else residual.float().contiguous(), norm.weight, norm.bias, normed, total,
        rows, width, norm.eps, ROWS=tile_rows, COLUMNS=columns, num_warps=4 if columns <= 2048 else 8,
    )  # fmt: skip
    return normed, total


@triton.jit(do_not_specialize=["rows"])
def _activate(
    x, y, rows, width, KIND: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    source = x + row * width * (2 if GATED else 1) + column
    value = saturate(tl.load(source, inside, 0.0).to(tl.float32), x.dtype.element_ty)
    if KIND == "silu":
        value *= tl.sigmoid(value)
    elif KIND == "gelu":
        value *= 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z).
        value *= tl.sigmoid(1.5957691216057308 * (value + 0.044715 * value * value * value))
    else:
        value = tl.maximum(value, 0.0)
    if GATED:
        value *= saturate(tl.load(source + width, inside, 0.0).to(tl.float32), x.dtype.element_ty)
    tl.store(y + row * width + column, narrow(value, y.dtype.element_ty), inside)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    rows, width = len(x), x.shape[1] // (1 + gated)
    y = x.new_empty(rows, width)
    columns = min(triton.next_power_of_2(width), ELEMENTS_PER_PROGRAM)
    tile_rows = ELEMENTS_PER_PROGRAM // columns
    _activate[(triton.cdiv(rows, tile_rows), triton.cdiv(width, columns))](
        x.contiguous(), y, rows, width, KIND=activation, GATED=gated, ROWS=tile_rows, COLUMNS=columns
    )
    return y


@triton.jit
def _round_to_fp8(x, codes, scales, width, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    value = saturate(
        tl.load(x + row * width + column, column < width, 0.0).to(tl.float32), x.dtype.element_ty
    )
    scale = tl.maximum(tl.max(tl.abs(value)), 1e-20) / 448.0
    tl.store(codes + row * width + column, narrow(value * (1 / scale), tl.uint8), column < width)
    tl.store(scales + row, scale)


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and a float32 scale for each row."""
    x, (rows, width) = x.contiguous(), x.shape
    codes, scales = torch.empty_like(x, dtype=torch.uint8), x.new_empty(rows, 1, dtype=torch.float32)
    columns = triton.next_power_of_2(width)
    _round_to_fp8[(rows,)](
        x, codes, scales, width, COLUMNS=columns, num_warps=min(16, max(4, columns // 512))
    )
    return codes.view(FP8), scales


@triton.jit
def _normed(x, gain, query_weight, key_weight, value_weight, is_query, is_value, element, inside):
    weight = tl.where(
        is_query, tl.load(query_weight + element, inside), tl.load(key_weight + element, inside)
    )
    value = x
    if value_weight is not None:
        value = x * gain * tl.load(value_weight + element, inside)
    return tl.where(is_value, value, x * gain * weight)


@triton.jit(do_not_specialize=["positions", "slots", "tokens", "heads", "kv_heads", "page_size"])
def _rope_and_store(
    qkv, query, cache, positions, slots, rope, query_weight, key_weight, value_weight, eps,
    key_gain, value_gain, tokens, heads, kv_heads, page_size,
    HALF: tl.constexpr, TURNING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    # A row is one head of one token, be it of Q, K or V. A column is a pair of its elements.
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    low, high = column, column + HALF
    if TURNING < HALF:
        # The elements that do not turn are paired among themselves.
        low = tl.where(column < TURNING, low, column + TURNING)
        high = tl.where(column < TURNING, column + TURNING, high)
    token, head = row // (heads + 2 * kv_heads), row % (heads + 2 * kv_heads)
    is_query, is_value = head < heads, head >= heads + kv_heads
    is_pair = column < HALF
    inside = (token < tokens) & is_pair
    source = qkv + row.to(tl.int64) * (2 * HALF)
    first = saturate(tl.load(source + low, inside, 0.0).to(tl.float32), qkv.dtype.element_ty)
    second = saturate(tl.load(source + high, inside, 0.0).to(tl.float32), qkv.dtype.element_ty)
    if query_weight is not None:
        gain = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / (2 * HALF) + eps)
        first = _normed(first, gain, query_weight, key_weight, value_weight, is_query, is_value, low, is_pair)
        second = _normed(
            second, gain, query_weight, key_weight, value_weight, is_query, is_value, high, is_pair
        )
    if rope is not None:
        angles = rope + tl.load(positions + token, token < tokens, 0).to(tl.int64) * (2 * TURNING) + column
        turns = (token < tokens) & (column < TURNING) & ~is_value
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + TURNING, turns, 0.0)
        first, second = first * cos - second * sin, second * cos + first * sin

    target = query + (token.to(tl.int64) * heads + head) * (2 * HALF)
    tl.store(target + low, narrow(first, query.dtype.element_ty), inside & is_query)
    tl.store(target + high, narrow(second, query.dtype.element_ty), inside & is_query)

    slot = tl.load(slots + token, token < tokens, -1)
    # A page holds the K heads and then the V heads, just as the row does.
    plane = (slot // page_size).to(tl.int64) * (2 * kv_heads) + head - heads
    stored = cache + (plane * page_size + slot % page_size) * (2 * HALF)
    kept = inside & ~is_query & (slot >= 0)
    to_cache = tl.where(is_value, value_gain, key_gain)
    tl.store(stored + low, narrow(first * to_cache, cache.dtype.element_ty), kept)
    tl.store(stored + high, narrow(second * to_cache, cache.dtype.element_ty), kept)


def rope_and_store(qkv: Tensor, attention: Attention, batch: Batch) -> Tensor:
    tokens, heads, half = len(qkv), attention.heads, attention.head_dim // 2
    kv_heads, rope = attention.kv_heads * attention.stores, attention.rope
    query, cache = qkv.new_empty(tokens, heads * attention.head_dim), attention.cache
    norms = (attention.query_norm, attention.key_norm or attention.query_norm, attention.value_norm)
    columns, (key_scale, value_scale) = triton.next_power_of_2(half), attention.cache_scales
    tile_rows = max(1, ELEMENTS_PER_PROGRAM // columns)
    _rope_and_store[(triton.cdiv(tokens * (heads + 2 * kv_heads), tile_rows),)](
        qkv.contiguous(), query, cache.view(torch.uint8) if cache.itemsize == 1 else cache,
        batch.positions, batch.slots, rope, *(norm.weight if norm else None for norm in norms),
        norms[0].eps if norms[0] else 0.0, 1 / key_scale, 1 / value_scale,
        tokens, heads, kv_heads, cache.shape[3],
        HALF=half, TURNING=half if rope is None else rope.shape[1] // 2, ROWS=tile_rows, COLUMNS=columns,
    )  # fmt: skip
    return query
