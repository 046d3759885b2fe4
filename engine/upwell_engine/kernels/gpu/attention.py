"""Paged attention for any mix of prefill and decode.

A program takes one KV head and a tile whose rows are that head's query heads, for a few tokens of one
sequence. It walks the keys in blocks that start at fixed positions, with an online softmax. When a batch has
too few tiles to fill the GPU, the blocks are dealt in turn to several programs, and a second launch merges.

    rows of a tile, for 3 query heads to a KV head:   t0h0 t0h1 t0h2  t1h0 t1h1 t1h2 ...
    key blocks, split two ways:                       [0][1][0][1][0]...
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from upwell_engine.kernels.gpu.formats import widen
from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.kernels.interface import Attention, Batch

MOST_SPLITS = 32
PROGRAMS_PER_MULTIPROCESSOR = 4
# A batch with this many query rows beyond one token a sequence is worth the taller tile.
TALL_FROM_ROWS = 256
NO_WINDOW = 2**30


class Tile(NamedTuple):
    rows: int
    keys: int
    stages: int


SHORT, TALL = Tile(16, 64, 3), Tile(64, 64, 3)
SHORT_BEFORE_AMPERE, TALL_BEFORE_AMPERE = Tile(16, 16, 1), Tile(32, 16, 1)


@triton.jit
def _sequence_of_tile(tile, query_offsets, sequences, tile_tokens):
    """Sequence i's tiles start at offset // tile_tokens + i, so the host needs no lengths for the grid."""
    started = tl.zeros([256], tl.int32)
    for first in range(0, sequences, 256):
        index = first + tl.arange(0, 256)
        offset = tl.load(query_offsets + index, index < sequences, 0)
        started += ((index < sequences) & (offset // tile_tokens + index <= tile)).to(tl.int32)
    return tl.sum(started) - 1


@triton.jit(
    do_not_specialize=[
        "query_offsets", "context_lengths", "page_table",
        "table_stride", "sequences", "group", "page_bits", "window",
    ]
)  # fmt: skip
def _attend(
    query, cache, output, partial, log_mass, query_offsets, context_lengths, page_table,
    table_stride, sequences, group, page_bits, window, scale,
    HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, splits = tl.num_programs(1), tl.num_programs(2)
    tile_tokens = ROWS // group
    sequence = _sequence_of_tile(tile, query_offsets, sequences, tile_tokens)
    offset = tl.load(query_offsets + sequence)
    count = tl.load(query_offsets + sequence + 1) - offset
    first_token = (tile - offset // tile_tokens - sequence) * tile_tokens
    if first_token >= count:
        return

    earlier = tl.load(context_lengths + sequence) - count
    last_token = tl.minimum(first_token + tile_tokens, count)
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    token = first_token + row // group
    live = token < last_token
    inside = live[:, None] & (column < HEAD_DIM)
    head_row = ((offset + token).to(tl.int64) * kv_heads + kv_head) * group + row % group
    queries = tl.load(query + head_row[:, None] * HEAD_DIM + column, inside, 0.0)

    # Finite, so that a block with no visible key changes nothing, where -inf would give NaN.
    peak = tl.full([ROWS], -1e30, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
    pages = page_table + sequence.to(tl.int64) * table_stride
    to_values = (kv_heads << page_bits) * HEAD_DIM
    stride, end = splits * KEYS, earlier + last_token
    begin = tl.maximum(earlier + first_token - window + 1, 0) // stride * stride + split * KEYS
    # With a step known only at run time, the compiler would neither widen nor prefetch the loads.
    for block in range(tl.cdiv(end - begin, stride)):
        key = begin + block * stride + tl.arange(0, KEYS)
        page = tl.load(pages + (key >> page_bits), key < end, 0).to(tl.int64)
        slot = ((page * 2 * kv_heads + kv_head) << page_bits) + (key & ((1 << page_bits) - 1))
        place = cache + slot[:, None] * HEAD_DIM + column
        # Slots past the end are stale and may hold NaN, which a weight of zero would not cancel.
        written = (key < end)[:, None] & (column < HEAD_DIM)
        keys = widen(tl.load(place, written, 0.0), queries.dtype)
        values = widen(tl.load(place + to_values, written, 0.0), queries.dtype)

        distance = (earlier + token)[:, None] - key[None, :]
        scores = tl.dot(queries, tl.trans(keys)) * scale
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(queries.dtype), values, mixed * decay[:, None])
        peak = new_peak

    # A row that saw a key has a mass of at least 1. Padding sees none, and comes out as zeros.
    mass = tl.where(mass == 0, 1.0, mass)
    mixed /= mass[:, None]
    if splits == 1:
        tl.store(output + head_row[:, None] * HEAD_DIM + column, mixed.to(queries.dtype), inside)
    else:
        part = head_row * splits + split
        tl.store(partial + part[:, None] * HEAD_DIM + column, mixed, inside)
        tl.store(log_mass + part, peak + tl.log2(mass), live)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partial, log_mass, output, splits, HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr
):
    head_row, split, column = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    part = head_row * splits + split
    logs = tl.load(log_mass + part, split < splits, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    inside = (split < splits)[:, None] & (column < HEAD_DIM)[None, :]
    parts = tl.load(partial + part[:, None] * HEAD_DIM + column[None, :], inside, 0.0)
    mixed = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(output + head_row * HEAD_DIM + column, mixed.to(output.dtype.element_ty), column < HEAD_DIM)


def attend(query: Tensor, attention: Attention, batch: Batch, gpu: Gpu, deterministic: bool) -> Tensor:
    query, tokens, sequences = query.contiguous(), len(query), len(batch.context_lengths)
    head_dim, group = attention.head_dim, attention.heads // attention.kv_heads
    columns = max(16, triton.next_power_of_2(head_dim))
    short, tall = (SHORT_BEFORE_AMPERE, TALL_BEFORE_AMPERE) if gpu.is_before_ampere else (SHORT, TALL)
    tile, splits = tall, 1
    if not deterministic and (tokens - sequences) * group < TALL_FROM_ROWS:
        wanted = PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors // (sequences * attention.kv_heads)
        tile, splits = short, max(1, min(wanted, MOST_SPLITS))
    rows = max(tile.rows, triton.next_power_of_2(group))

    output = torch.empty_like(query)
    parts = tokens * attention.heads * splits if splits > 1 else 1
    partial = query.new_empty(parts, head_dim, dtype=torch.float32)
    log_mass = query.new_empty(parts, dtype=torch.float32)
    cache = attention.cache
    if cache.itemsize == 1 and gpu.capability < 90:
        cache = cache.view(torch.uint8)
    _attend[(tokens // (rows // group) + sequences, attention.kv_heads, splits)](
        query, cache, output, partial, log_mass, batch.query_offsets, batch.context_lengths, batch.page_table,
        batch.page_table.stride(0), sequences, group, cache.shape[3].bit_length() - 1,
        min(attention.window or NO_WINDOW, NO_WINDOW), attention.scale * math.log2(math.e),
        HEAD_DIM=head_dim, COLUMNS=columns, ROWS=rows, KEYS=tile.keys if columns <= 128 else 16,
        num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        _merge[(tokens * attention.heads,)](
            partial, log_mass, output, splits, HEAD_DIM=head_dim, COLUMNS=columns, SPLITS=MOST_SPLITS
        )
    return output
