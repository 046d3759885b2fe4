"""Paged attention for any mix of prefill and decode.

A program takes one KV head and a tile whose rows are that head's query heads, for a few tokens of one
sequence. It walks the keys in blocks that start at fixed positions, with an online softmax. A sequence that
holds much of the step's work has its blocks dealt in turn to several programs, and a last launch merges.

Under a CUDA graph the host knows no lengths. So each tile has a launch as large as any batch could need, and
a plan, made on the device, says which sequences take that tile and how many ways each is split.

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

from upwell_engine.kernels.gpu.formats import readable, widen
from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.kernels.gpu.tiles import AttentionTile, Tiles
from upwell_engine.kernels.interface import Attention, Batch

MOST_SPLITS = 32
UNLIMITED = 2**30


class Launch(NamedTuple):
    """All that a plan depends on besides the batch, so layers that agree on it share one."""

    more_than: int
    at_most: int
    """It takes the sequences with that many new tokens."""
    tile_tokens: int
    window: int
    least_keys: int
    """A shorter split would spend more on its partial result than on its keys."""
    budget: int
    """The splits of all sequences that are split, counting each of their tiles, add up to no more."""
    first_part: int

    @property
    def end_part(self) -> int:
        """A part is the result of one split for one token."""
        return self.first_part + self.budget * self.tile_tokens


@triton.jit
def _sizes(query_offsets, context_lengths, index, sequences, more_than, at_most, tile_tokens, window):
    inside = index < sequences
    count = tl.load(query_offsets + index + 1, inside, 0) - tl.load(query_offsets + index, inside, 0)
    count = tl.where((count > more_than) & (count <= at_most), count, 0)
    keys = tl.minimum(tl.load(context_lengths + index, inside, 0), window)
    return count, tl.cdiv(count, tile_tokens), keys.to(tl.int64)


@triton.jit(do_not_specialize=["query_offsets", "context_lengths", "sequences", *Launch._fields])
def _plan(
    plan, query_offsets, context_lengths, sequences,
    more_than, at_most, tile_tokens, window, least_keys, budget, first_part, SPLITS: tl.constexpr,
):  # fmt: skip
    work = tl.zeros([256], tl.int64)
    for first in range(0, sequences, 256):
        index = first + tl.arange(0, 256)
        count, tiles, keys = _sizes(
            query_offsets, context_lengths, index, sequences, more_than, at_most, tile_tokens, window
        )
        work += tiles * keys
    total, programs_before, parts_before = tl.maximum(tl.sum(work), 1), 0, first_part
    for first in range(0, sequences, 256):
        index = first + tl.arange(0, 256)
        count, tiles, keys = _sizes(
            query_offsets, context_lengths, index, sequences, more_than, at_most, tile_tokens, window
        )
        splits = tl.minimum(keys * budget // total, tl.cdiv(keys, least_keys)).to(tl.int32)
        splits = tl.maximum(tl.minimum(splits, SPLITS), 1)
        programs, parts = tiles * splits, tl.where(splits > 1, count * splits, 0)
        tl.store(plan + index, programs_before + tl.cumsum(programs, 0), index < sequences)
        tl.store(plan + sequences + index, splits, index < sequences)
        tl.store(plan + 2 * sequences + index, parts_before + tl.cumsum(parts, 0) - parts, index < sequences)
        programs_before += tl.sum(programs)
        parts_before += tl.sum(parts)


@triton.jit(
    do_not_specialize=[
        "query_offsets", "context_lengths", "page_table", "horizons",
        "table_stride", "sequences", "group", "page_bits", "window",
    ]
)  # fmt: skip
def _attend(
    query, cache, output, partial, log_mass, parts_of, plan, query_offsets, context_lengths, page_table,
    table_stride, sequences, group, page_bits, window, scale, value_scale, softcap, sinks, horizons,
    HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    program, kv_head, kv_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if program >= tl.load(plan + sequences - 1):
        return
    ended = tl.zeros([256], tl.int32)
    for first in range(0, sequences, 256):
        index = first + tl.arange(0, 256)
        ended += (tl.load(plan + index, index < sequences, program + 1) <= program).to(tl.int32)
    sequence = tl.sum(ended)
    # Counted from the end, so that the tiles with the most keys start first.
    own, splits = tl.load(plan + sequence) - 1 - program, tl.load(plan + sequences + sequence)
    tile_tokens = ROWS // group
    first_token, split = own // splits * tile_tokens, own % splits
    offset = tl.load(query_offsets + sequence)
    count = tl.load(query_offsets + sequence + 1) - offset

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
    if sinks is not None:
        # A key with a value of zero, which only the first split counts.
        sink = tl.load(sinks + kv_head * group + row % group) * 1.4426950408889634
        peak, mass = tl.where(split == 0, sink, peak), tl.where(split == 0, 1.0, mass)
    mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
    pages = page_table + sequence.to(tl.int64) * table_stride
    to_values = (kv_heads << page_bits) * HEAD_DIM
    stride, end = splits * KEYS, earlier + last_token
    if horizons is not None:
        horizon = tl.load(horizons + offset + token, live, 0)
        end = tl.max(horizon)
    oldest = tl.maximum(earlier + first_token - window + 1, 0)
    begin = oldest // stride * stride + split * KEYS
    # With a step known only at run time, the compiler would neither widen nor prefetch the loads.
    for block in range(tl.cdiv(end - begin, stride)):
        key = begin + block * stride + tl.arange(0, KEYS)
        page = tl.load(pages + (key >> page_bits), key < end, 0).to(tl.int64)
        slot = ((page * 2 * kv_heads + kv_head) << page_bits) + (key & ((1 << page_bits) - 1))
        place = cache + slot[:, None] * HEAD_DIM + column
        # Slots behind the window or past the end may hold NaN, which a weight of zero would not cancel.
        written = ((key >= oldest) & (key < end))[:, None] & (column < HEAD_DIM)
        keys = widen(tl.load(place, written, 0.0), queries.dtype)
        values = widen(tl.load(place + to_values, written, 0.0), queries.dtype)

        distance = (earlier + token)[:, None] - key[None, :]
        scores = tl.dot(queries, tl.trans(keys)) * scale
        if softcap is not None:
            # tanh(z) is 2 sigmoid(2z) - 1.
            scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)
        reached = distance >= 0 if horizons is None else key[None, :] < horizon[:, None]
        scores = tl.where(reached & (distance < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(queries.dtype), values, mixed * decay[:, None])
        peak = new_peak

    # A row that saw a key has a mass of at least 1. Padding sees none, and comes out as zeros.
    mass = tl.where(mass == 0, 1.0, mass)
    mixed *= (value_scale / mass)[:, None]
    first_part = tl.load(plan + 2 * sequences + sequence) + token * splits
    is_recorder = live & (row % group == 0) & (kv_head == 0) & (split == 0)
    tl.store(parts_of + 2 * (offset + token), first_part, is_recorder)
    tl.store(parts_of + 2 * (offset + token) + 1, splits, is_recorder)
    if splits == 1:
        tl.store(output + head_row[:, None] * HEAD_DIM + column, mixed.to(queries.dtype), inside)
    else:
        part = ((first_part + split) * kv_heads + kv_head) * group + row % group
        tl.store(partial + part[:, None] * HEAD_DIM + column, mixed, inside)
        tl.store(log_mass + part, peak + tl.log2(mass), live)


@triton.jit(do_not_specialize=["tokens"])
def _merge(
    partial, log_mass, parts_of, output, tokens,
    HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    head, heads = tl.program_id(1), tl.num_programs(1)
    split, column = tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    # Most tokens are not split, and a program for each would cost more than the merging.
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        splits = tl.load(parts_of + 2 * token + 1)
        if splits > 1:
            part = (tl.load(parts_of + 2 * token) + split) * heads + head
            logs = tl.load(log_mass + part, split < splits, float("-inf"))
            weights = tl.exp2(logs - tl.max(logs))
            inside = (split < splits)[:, None] & (column < HEAD_DIM)[None, :]
            parts = tl.load(partial + part[:, None] * HEAD_DIM + column[None, :], inside, 0.0)
            mixed = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
            place = output + (token * heads + head).to(tl.int64) * HEAD_DIM + column
            tl.store(place, mixed.to(output.dtype.element_ty), column < HEAD_DIM)


def launches(
    tokens: int, attention: Attention, gpu: Gpu, tiles: Tiles, deterministic: bool
) -> dict[Launch, AttentionTile]:
    """Between them they take every sequence that a batch of that many tokens could have."""
    group, window = attention.heads // attention.kv_heads, min(attention.window or UNLIMITED, UNLIMITED)
    chosen, more_than, first_part = {}, 0, 0
    kinds = [tiles.prefill._replace(programs=0)] if deterministic else [tiles.decode, tiles.prefill]
    for index, tile in enumerate(kinds, 1):
        # Shared memory holds few rows of the widest heads.
        rows = max(tile.rows if attention.head_dim <= 256 else 16, triton.next_power_of_2(group))
        at_most = rows // group if index < len(kinds) else UNLIMITED
        budget = tile.programs * gpu.multiprocessors // attention.kv_heads
        launch = Launch(more_than, at_most, rows // group, window, 4 * rows, budget, first_part)
        if tokens > more_than:
            chosen[launch] = tile._replace(rows=rows, keys=tile.keys if attention.head_dim <= 128 else 16)
        more_than, first_part = at_most, launch.end_part
    return chosen


def make_plan(batch: Batch, launch: Launch) -> Tensor:
    """int32 [3, S]: where each sequence's programs end, its splits if it has any, and its first part."""
    sequences = len(batch.context_lengths)
    plan = batch.context_lengths.new_empty(3, sequences)
    _plan[(1,)](plan, batch.query_offsets, batch.context_lengths, sequences, *launch, SPLITS=MOST_SPLITS)
    return plan


def most_programs(tokens: int, sequences: int, launch: Launch) -> int:
    tiles = min(sequences, tokens // (launch.more_than + 1))
    if launch.at_most > launch.tile_tokens:
        tiles += (tokens - tiles) // launch.tile_tokens
    return min(tiles + launch.budget, tiles * MOST_SPLITS)


def attend(
    query: Tensor,
    attention: Attention,
    batch: Batch,
    gpu: Gpu,
    chosen: dict[Launch, AttentionTile],
    plans: dict[Launch, Tensor],
) -> Tensor:
    """`plans` holds those that were already made for this batch, and gains the others."""
    query, tokens, sequences = query.contiguous(), len(query), len(batch.context_lengths)
    heads, head_dim, cache = attention.heads, attention.head_dim, readable(attention.cache, gpu)
    sizes = {"HEAD_DIM": head_dim, "COLUMNS": max(16, triton.next_power_of_2(head_dim))}
    output, parts = torch.empty_like(query), max(1, *(launch.end_part for launch in chosen))
    partial = query.new_empty(parts, heads, head_dim, dtype=torch.float32)
    log_mass = query.new_empty(parts, heads, dtype=torch.float32)
    parts_of = query.new_empty(tokens, 2, dtype=torch.int32)
    key_scale, value_scale = attention.cache_scales
    for launch, tile in chosen.items():
        if launch not in plans:
            plans[launch] = make_plan(batch, launch)
        _attend[(most_programs(tokens, sequences, launch), attention.kv_heads)](
            query, cache, output, partial, log_mass, parts_of, plans[launch],
            batch.query_offsets, batch.context_lengths, batch.page_table, batch.page_table.stride(0),
            sequences, heads // attention.kv_heads, cache.shape[3].bit_length() - 1, launch.window,
            attention.scale * key_scale * math.log2(math.e), value_scale,
            attention.softcap * math.log2(math.e) if attention.softcap else None, attention.sinks,
            attention.horizons,
            **sizes, ROWS=tile.rows, KEYS=tile.keys, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
    if any(launch.budget > 1 for launch in chosen):
        _merge[(min(tokens, gpu.multiprocessors), heads)](
            partial, log_mass, parts_of, output, tokens, **sizes, SPLITS=MOST_SPLITS
        )
    return output
