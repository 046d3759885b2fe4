"""Penalties, masks, and a draw with no sort: one program to a row finds each cut by bisection."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from upwell_engine.kernels.interface import Draws, Penalties

LARGEST_BLOCK = 4096
EDIT_BLOCK = 2048


@triton.jit
def _load(row, token, vocabulary):
    logits = tl.load(row + token, token < vocabulary, float("-inf"))
    # NaN fails this too. With every logit finite or -inf, each search below must end.
    return tl.where(logits > -1e38, tl.minimum(logits, 1e38), float("-inf"))


@triton.jit
def _survey(row, vocabulary, cut, peak, sharpness, BLOCK: tl.constexpr):
    """The mass of the logits from `cut` up, the lowest of those, and the highest of the others."""
    mass = tl.zeros([BLOCK], tl.float32)
    lowest = tl.full([BLOCK], float("inf"), tl.float32)
    highest = tl.full([BLOCK], float("-inf"), tl.float32)
    for first in range(0, vocabulary, BLOCK):
        logits = _load(row, first + tl.arange(0, BLOCK), vocabulary)
        above = logits >= cut
        mass += tl.where(above, tl.exp((tl.maximum(logits, cut) - peak) * sharpness), 0.0)
        lowest = tl.minimum(lowest, tl.where(above, logits, float("inf")))
        highest = tl.maximum(highest, tl.where(above, float("-inf"), logits))
    return tl.sum(mass), tl.min(lowest), tl.max(highest)


@triton.jit
def _cut(row, vocabulary, low, peak, sharpness, wanted, BLOCK: tl.constexpr):
    """The highest logit from which up the mass is at least `wanted`. At a sharpness of 0, mass is a count."""
    high = peak
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((middle > low) & (middle <= high), middle, high)
        mass, lowest, highest = _survey(row, vocabulary, middle, peak, sharpness, BLOCK)
        low = tl.where(mass >= wanted, lowest, low)
        high = tl.where(mass >= wanted, high, highest)
    return low


@triton.jit
def _mix32(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit(do_not_specialize=["temperatures", "top_ks", "top_ps", "min_ps", "keys"])
def _sample(logits, temperatures, top_ks, top_ps, min_ps, keys, tokens, vocabulary, BLOCK: tl.constexpr):
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * vocabulary
    temperature, key = tl.load(temperatures + index), tl.load(keys + index)
    top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
    drawing = temperature > 0
    sharpness = 1.0 / tl.where(drawing, temperature, 1.0)

    peaks = tl.full([BLOCK], -1e38, tl.float32)
    for first in range(0, vocabulary, BLOCK):
        peaks = tl.maximum(peaks, _load(row, first + tl.arange(0, BLOCK), vocabulary))
    peak = tl.max(peaks)
    cut = tl.full([], -1e38, tl.float32)
    if drawing & (top_k > 0):
        cut = _cut(row, vocabulary, cut, peak, 0.0, top_k, BLOCK)
    if drawing & (top_p < 1):
        mass, _lowest, _highest = _survey(row, vocabulary, cut, peak, sharpness, BLOCK)
        cut = _cut(row, vocabulary, cut, peak, sharpness, top_p * mass, BLOCK)
    lowest_score = tl.log(tl.load(min_ps + index))

    best = tl.full([BLOCK], float("-inf"), tl.float32)
    best_token = tl.zeros([BLOCK], tl.int32)
    for first in range(0, vocabulary, BLOCK):
        token = first + tl.arange(0, BLOCK)
        values = _load(row, token, vocabulary)
        bits = _mix32(_mix32(token.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
        noise = -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)))
        scores = (values - peak) * sharpness
        passing = (values >= cut) & (scores >= lowest_score)
        scores = tl.where(passing, scores + tl.where(drawing, noise, 0.0), float("-inf"))
        best_token = tl.where(scores > best, token, best_token)
        best = tl.maximum(best, scores)
    tl.store(tokens + index, tl.min(tl.where(best == tl.max(best), best_token, vocabulary - 1)))


@triton.jit(do_not_specialize=["rows", "slots", "strengths"])
def _penalize(logits, rows, slots, strengths, counts, vocabulary, BLOCK: tl.constexpr):
    index, token = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    count = tl.load(counts + tl.load(slots + index).to(tl.int64) * vocabulary + token, token < vocabulary, 0)
    places = logits + tl.load(rows + index).to(tl.int64) * vocabulary + token
    values, repetition = tl.load(places, count > 0, 0.0), tl.load(strengths + 3 * index)
    presence, frequency = tl.load(strengths + 3 * index + 1), tl.load(strengths + 3 * index + 2)
    repeated = tl.where(values > 0, values / repetition, values * repetition)
    fines = tl.where(count > 1, presence + frequency * (count >> 1).to(tl.float32), 0.0)
    tl.store(places, repeated - fines, count > 0)


@triton.jit(do_not_specialize=["rows", "allowed", "width"])
def _mask(logits, rows, allowed, width, vocabulary, BLOCK: tl.constexpr):
    index, token = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    byte = tl.load(allowed + index * width + (token >> 3), token < vocabulary, 0).to(tl.int32)
    places = logits + tl.load(rows + index).to(tl.int64) * vocabulary + token
    forbidden = (token < vocabulary) & (((byte >> (token & 7)) & 1) == 0)
    tl.store(places, tl.full([BLOCK], float("-inf"), tl.float32), forbidden)


def penalize(logits: Tensor, penalties: Penalties) -> None:
    vocabulary = logits.shape[1]
    _penalize[len(penalties.rows), triton.cdiv(vocabulary, EDIT_BLOCK)](
        logits, penalties.rows, penalties.slots, penalties.strengths, penalties.counts, vocabulary, EDIT_BLOCK
    )


def mask(logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
    vocabulary = logits.shape[1]
    _mask[len(rows), triton.cdiv(vocabulary, EDIT_BLOCK)](
        logits, rows, allowed, allowed.shape[1], vocabulary, EDIT_BLOCK
    )


def sample(logits: Tensor, draws: Draws) -> Tensor:
    rows, vocabulary = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int32)
    _sample[(rows,)](
        logits.contiguous(), draws.temperature, draws.top_k, draws.top_p, draws.min_p, draws.keys,
        tokens, vocabulary, BLOCK=min(triton.next_power_of_2(vocabulary), LARGEST_BLOCK), num_warps=16,
    )  # fmt: skip
    return tokens
