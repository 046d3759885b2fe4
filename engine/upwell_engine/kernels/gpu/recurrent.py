"""The gated delta rule: a convolution, the recurrence, and a gated norm. States lie as the reference's do.

Prefill and decode are one recurrence, so a token's bits do not depend on where a step began.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from upwell_engine.kernels.gpu.formats import narrow, saturate
from upwell_engine.kernels.gpu.rowwise import ELEMENTS_PER_PROGRAM
from upwell_engine.kernels.interface import Batch, DeltaRule

CONVOLUTION_TILE = 8, 128
# One warp holds a strip of a head's matrix in registers, so the loop over tokens has no barrier.
STRIP_COLUMNS = 16
INDICES = ["offsets", "reads", "writes"]


@triton.jit(do_not_specialize=INDICES)
def _convolve(
    qkvz, weights, windows, mixed, offsets, reads, writes, slot_stride, CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, PAST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    sequence, channel = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1)
    slot, past = tl.load(reads + sequence).to(tl.int64), tl.arange(0, PAST)[:, None]
    known = (slot >= 0) & (past < TAPS - 1) & (channel < CHANNELS)
    history = tl.load(windows + slot * slot_stride + past * CHANNELS + channel, known, 0.0)
    # The slot may be written below, and by other threads than those that read it.
    tl.debug_barrier()
    for start in range(first, end, ROWS):
        token = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (token < end) & (channel < CHANNELS)
        target = tl.load(writes + token, token < end, -1).to(tl.int64)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for tap in tl.static_range(TAPS):
            source = token - (TAPS - 1) + tap
            x = tl.load(qkvz + source * WIDTH + channel, inside & (source >= first), 0.0).to(tl.float32)
            is_past = (token - first + tap)[:, :, None] == past[None, :, :]
            before = tl.sum(tl.where(is_past, history[None, :, :], 0.0), 1)
            x = tl.where(source >= first, saturate(x, qkvz.dtype.element_ty), before)
            total += x * tl.load(weights + tap * CHANNELS + channel, channel < CHANNELS, 0.0)
            if tap > 0:
                kept = windows + target * slot_stride + (tap - 1) * CHANNELS + channel
                tl.store(kept, x, inside & (target >= 0))
        tl.store(mixed + token * CHANNELS + channel, total * tl.sigmoid(total), inside)


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 0)[None, :] + 1e-6)


@triton.jit
def _softplus(x):
    # 1 + small would round most of a small number away, and a slow decay is made of it.
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit(do_not_specialize=INDICES)
def _recur(
    mixed, gates, decay_rates, step_biases, states, y, offsets, reads, writes, slot_stride, scale,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    sequence, head = tl.program_id(0), tl.program_id(1)
    row, column = tl.arange(0, KEYS)[:, None], tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cells, inside = (
        states + (head * KEY_DIM + row) * VALUE_DIM + column,
        (row < KEY_DIM) & (column < VALUE_DIM),
    )
    slot = tl.load(reads + sequence).to(tl.int64)
    state = tl.load(cells + slot * slot_stride, inside & (slot >= 0), 0.0)
    rate, bias = tl.load(decay_rates + head), tl.load(step_biases + head)
    in_query = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + row
    for index in range(tl.load(offsets + sequence), tl.load(offsets + sequence + 1)):
        token = tl.cast(index, tl.int64)
        x = mixed + token * (2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM)
        query = _unit(tl.load(x + in_query, row < KEY_DIM, 0.0))
        key = _unit(tl.load(x + KEY_HEADS * KEY_DIM + in_query, row < KEY_DIM, 0.0))
        value = tl.load(x + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column, column < VALUE_DIM, 0.0)
        own_gates = gates + token * (2 * VALUE_HEADS) + head
        state *= tl.exp(-rate * _softplus(tl.load(own_gates + VALUE_HEADS) + bias))
        state += key * ((value - tl.sum(state * key, 0)[None, :]) * tl.sigmoid(tl.load(own_gates)))
        read = tl.sum(state * query, 0)[None, :] * scale
        tl.store(y + (token * VALUE_HEADS + head) * VALUE_DIM + column, read, column < VALUE_DIM)
        target = tl.load(writes + token).to(tl.int64)
        if target >= 0:
            tl.store(cells + target * slot_stride, state, inside)


@triton.jit(do_not_specialize=["rows"])
def _gated_norm(
    x, z, weight, y, rows, eps,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    # A row is one head of one token.
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < SIZE)
    value = tl.load(x + row * SIZE + column, inside, 0.0)
    value *= tl.rsqrt(tl.sum(value * value, 1)[:, None] / SIZE + eps) * tl.load(
        weight + column, column < SIZE, 0.0
    )
    gate = tl.load(z + row // HEADS * WIDTH + row % HEADS * SIZE + column, inside, 0.0).to(tl.float32)
    gate = saturate(gate, z.dtype.element_ty)
    tl.store(y + row * SIZE + column, narrow(value * gate * tl.sigmoid(gate), y.dtype.element_ty), inside)


def delta_rule(qkvz: Tensor, gates: Tensor, rule: DeltaRule, batch: Batch) -> Tensor:
    shape, qkvz, (tokens, width) = rule.shape, qkvz.contiguous(), qkvz.shape
    key_heads, heads, key_dim, size, taps = shape
    mixed = qkvz.new_empty(tokens, shape.channels, dtype=torch.float32)
    read, y = mixed.new_empty(tokens, heads * size), qkvz.new_empty(tokens, heads * size)
    places = batch.query_offsets, batch.state_reads, batch.state_writes, rule.states.stride(0)
    sequences, (rows, columns) = len(batch.context_lengths), CONVOLUTION_TILE
    _convolve[(sequences, triton.cdiv(shape.channels, columns))](
        qkvz, rule.convolution, rule.states[:, shape.matrices_size :], mixed, *places,
        CHANNELS=shape.channels, WIDTH=width, TAPS=taps, PAST=triton.next_power_of_2(taps),
        ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
    _recur[(sequences, heads, triton.cdiv(size, STRIP_COLUMNS))](
        mixed, gates.float().contiguous(), rule.decay_rates, rule.step_biases, rule.states, read, *places,
        key_dim**-0.5, KEY_HEADS=key_heads, VALUE_HEADS=heads, KEY_DIM=key_dim, VALUE_DIM=size,
        KEYS=triton.next_power_of_2(key_dim), COLUMNS=STRIP_COLUMNS, num_warps=1,
    )  # fmt: skip
    columns = triton.next_power_of_2(size)
    rows = max(1, ELEMENTS_PER_PROGRAM // columns)
    _gated_norm[(triton.cdiv(tokens * heads, rows),)](
        read, qkvz[:, shape.channels :], rule.norm.weight, y, tokens * heads, rule.norm.eps,
        HEADS=heads, SIZE=size, WIDTH=width, ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
    return y
