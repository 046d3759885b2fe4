"""LoRA for rows with any mix of adapters, in two launches whose sizes depend on no adapter.

Each row has a program. In a tile of rows, the first to have an adapter works for all that have it, and the
others end at once. A row's sums thus have one order in any batch, and the host sorts and plans nothing.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from upwell_engine.kernels.adapters import Adapted
from upwell_engine.kernels.gpu.formats import narrow
from upwell_engine.kernels.gpu.hardware import Gpu

TILE = {"ROWS": 16, "RANKS": 16}
INPUTS = 128
MOST_RANK_PROGRAMS = 8
PROGRAMS_PER_MULTIPROCESSOR = 8


@triton.jit
def _share(entries, slots, rows, ROWS: tl.constexpr):
    """This program's entry, its tile of rows, those that share the entry, and the ranks to compute."""
    own = tl.program_id(0)
    slot, row = tl.load(slots + own), own // ROWS * ROWS + tl.arange(0, ROWS)
    alike = tl.load(slots + row, row < rows, -1) == slot
    entry = entries + tl.maximum(slot, 0) * 6
    works = (slot >= 0) & (tl.min(tl.where(alike, row, rows)) == own)
    return (
        entry,
        row.to(tl.int64)[:, None],
        alike[:, None],
        tl.where(works, tl.load(entry + 4), 0).to(tl.int32),
    )


@triton.jit
def _array(entry, dtype: tl.constexpr):
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(dtype)), 16)


@triton.jit(do_not_specialize=["slots", "rows"])
def _lora_down(
    x, narrowed, entries, slots, rows, inputs, stride,
    ROWS: tl.constexpr, RANKS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    entry, row, alike, ranks = _share(entries, slots, rows, ROWS)
    down, scales = _array(entry, x.dtype.element_ty), _array(entry + 1, tl.float32)
    for first in range(tl.program_id(1) * RANKS, ranks, tl.num_programs(1) * RANKS):
        rank, total = first + tl.arange(0, RANKS), tl.zeros([ROWS, RANKS], tl.float32)
        for start in range(0, inputs, INPUTS):
            index = start + tl.arange(0, INPUTS)[None, :]
            values = tl.load(x + row * inputs + index, alike & (index < inputs), 0.0)
            weights = tl.load(
                down + rank[:, None] * inputs + index, (rank < ranks)[:, None] & (index < inputs), 0.0
            )
            total = tl.dot(values, tl.trans(weights), total)
        total *= tl.load(scales + rank, rank < ranks, 0.0)[None, :]
        inside = alike & (rank < ranks)[None, :]
        tl.store(narrowed + row * stride + rank[None, :], narrow(total, x.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["slots", "rows"])
def _lora_up(
    y, narrowed, entries, slots, rows, width, stride,
    HALVES: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    entry, row, alike, ranks = _share(entries, slots, rows, ROWS)
    up, firsts = _array(entry + 2, y.dtype.element_ty), _array(entry + 3, tl.int32)
    run, groups, lane = tl.load(entry + 5).to(tl.int32), tl.cdiv(width, GROUP), tl.arange(0, GROUP)[None, :]
    for group in range(tl.program_id(1), tl.where(ranks > 0, HALVES * groups, 0), tl.num_programs(1)):
        first, total = tl.load(firsts + group), tl.zeros([ROWS, GROUP], tl.float32)
        for start in range(0, run, RANKS):
            rank = start + tl.arange(0, RANKS)
            values = tl.load(
                narrowed + row * stride + first + rank[None, :], alike & (rank < run)[None, :], 0.0
            )
            weights = tl.load(up + (group * run + rank[:, None]) * GROUP + lane, (rank < run)[:, None], 0.0)
            total = tl.dot(values, weights, total)
        output = group % groups * GROUP + lane
        place, inside = y + (row * HALVES + group // groups) * width + output, alike & (output < width)
        tl.store(
            place, narrow(total + tl.load(place, inside, 0.0).to(tl.float32), y.dtype.element_ty), inside
        )


def add_adapters(x: Tensor, y: Tensor, adapted: Adapted, max_rank: int, gpu: Gpu) -> None:
    (table, slots), rows = adapted, len(x)
    if rows == 0:
        return
    stride = triton.cdiv(len(table.sizes) * max_rank, 16) * 16
    narrowed, common = x.new_empty(rows, stride), (table.entries, slots, rows)
    # Neither split changes a sum: one is over ranks, and the other over outputs.
    splits = triton.cdiv(PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors, triton.cdiv(rows, TILE["ROWS"]))
    grid = rows, min(splits, MOST_RANK_PROGRAMS, stride // TILE["RANKS"])
    _lora_down[grid](x.contiguous(), narrowed, *common, table.inputs, stride, INPUTS=INPUTS, **TILE)
    grid = rows, min(splits, table.halves * triton.cdiv(table.width, table.group))
    _lora_up[grid](y, narrowed, *common, table.width, stride, HALVES=table.halves, GROUP=table.group, **TILE)
