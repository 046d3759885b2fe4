"""GGUF's quantised types as `Quantized` matrices. Codes and scales are moved, never rounded.

Each function takes bytes [rows, blocks, bytes of a block].
"""

from collections.abc import Callable

import torch
from torch import Tensor

from upwell_engine.checkpoints.packed.mxfp4 import float4_matrix
from upwell_engine.kernels.quantization import Quantized, pack_nibbles

# What IQ4_NL's sixteen codes stand for. llama.cpp puts that type in Q2_K and Q3_K files of narrow models.
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes give `run` values from their lowest `bits`, then as many from the next, and so on."""
    runs = packed.unflatten(2, (-1, run))
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=3).flatten(2)


def _half(packed: Tensor) -> Tensor:
    return packed.flatten(1).clone(memory_format=torch.contiguous_format).view(torch.float16)


def _signed(values: Tensor, centre: int = 0) -> Tensor:
    return values.view(torch.int8) - centre


def _matrix(
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    multipliers: Tensor | None = None,
    zeros: Tensor | None = None,
) -> Quantized:
    """`codes` has one to a byte: uint8 to be kept in 4 bits, or int8."""
    rows, blocks, block = codes.shape
    flat = codes.flatten(1)
    return Quantized(
        codes=pack_nibbles(flat) if flat.dtype == torch.uint8 else flat,
        scales=_half(scales),
        offsets=None if offsets is None else _half(offsets),
        shape=(rows, blocks * block),
        group=block if multipliers is None else block // multipliers.shape[2],
        block=block,
        multipliers=None if multipliers is None else multipliers.flatten(1),
        zeros=None if zeros is None else zeros.flatten(1),
    )


def _q4_0(blocks: Tensor) -> Quantized:
    return _matrix(_fields(blocks[..., 2:], 4, 16), blocks[..., :2])


def _q4_1(blocks: Tensor) -> Quantized:
    return _matrix(_fields(blocks[..., 4:], 4, 16), blocks[..., :2], blocks[..., 2:4])


def _five_bits(blocks: Tensor) -> Tensor:
    return _fields(blocks[..., -16:], 4, 16) | _fields(blocks[..., -20:-16], 1, 1) << 4


def _q5_0(blocks: Tensor) -> Quantized:
    return _matrix(_signed(_five_bits(blocks), 16), blocks[..., :2])


def _q5_1(blocks: Tensor) -> Quantized:
    return _matrix(_signed(_five_bits(blocks)), blocks[..., :2], blocks[..., 2:4])


def _q8_0(blocks: Tensor) -> Quantized:
    return _matrix(_signed(blocks[..., 2:]), blocks[..., :2])


def _iq4_levels(codes: Tensor) -> Tensor:
    return torch.tensor(IQ4_LEVELS, dtype=torch.int8)[_fields(codes, 4, 16).int()]


def _iq4_nl(blocks: Tensor) -> Quantized:
    return _matrix(_iq4_levels(blocks[..., 2:]), blocks[..., :2])


def _iq4_xs(blocks: Tensor) -> Quantized:
    scale, high, low, codes = blocks.split_with_sizes([2, 2, 4, 128], dim=2)
    multipliers = _fields(low, 4, 1) | _fields(high, 2, 1) << 4
    return _matrix(_iq4_levels(codes), scale, multipliers=_signed(multipliers, 32))


def _mxfp4(blocks: Tensor) -> Quantized:
    return float4_matrix(pack_nibbles(_fields(blocks[..., 1:], 4, 16).flatten(1)), blocks[..., 0])


def _q2_k(blocks: Tensor) -> Quantized:
    factors, codes, scale, minimum = blocks.split_with_sizes([16, 64, 2, 2], dim=2)
    return _matrix(_fields(codes, 2, 32), scale, minimum, _signed(factors & 15), -_signed(factors >> 4))


def _q3_k(blocks: Tensor) -> Quantized:
    high, low, low_factors, high_factors, scale = blocks.split_with_sizes([32, 64, 8, 4, 2], dim=2)
    multipliers = _fields(low_factors, 4, 8) | _fields(high_factors, 2, 4) << 4
    # The codes' centre is 4, and a 4-bit matrix's is 8.
    codes = (_fields(low, 2, 32) | _fields(high, 1, 32) << 2) + 4
    return _matrix(codes, scale, multipliers=_signed(multipliers, 32))


def _with_six_bit_factors(codes: Tensor, blocks: Tensor) -> Quantized:
    """Twelve bytes hold eight multipliers of the scale and eight of the minimum."""
    first, second, shared = blocks[..., 4:16].chunk(3, dim=2)
    multipliers = torch.cat([first & 63, shared & 15 | first >> 6 << 4], dim=2)
    minimums = torch.cat([second & 63, shared >> 4 | second >> 6 << 4], dim=2)
    return _matrix(codes, blocks[..., :2], blocks[..., 2:4], _signed(multipliers), -_signed(minimums))


def _q4_k(blocks: Tensor) -> Quantized:
    return _with_six_bit_factors(_fields(blocks[..., 16:], 4, 32), blocks)


def _q5_k(blocks: Tensor) -> Quantized:
    codes = _fields(blocks[..., 48:], 4, 32) | _fields(blocks[..., 16:48], 1, 32) << 4
    return _with_six_bit_factors(_signed(codes), blocks)


def _q6_k(blocks: Tensor) -> Quantized:
    low, high, multipliers, scale = blocks.split_with_sizes([128, 64, 16, 2], dim=2)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return _matrix(_signed(codes, 32), scale, multipliers=_signed(multipliers))


# Each type's reader, and the bits of one stored code.
BLOCK_TYPES: dict[str, tuple[Callable[[Tensor], Quantized], int]] = {
    "Q8_0": (_q8_0, 8),
    "Q4_0": (_q4_0, 4),
    "Q4_1": (_q4_1, 4),
    "Q5_0": (_q5_0, 5),
    "Q5_1": (_q5_1, 5),
    "Q2_K": (_q2_k, 2),
    "Q3_K": (_q3_k, 3),
    "Q4_K": (_q4_k, 4),
    "Q5_K": (_q5_k, 5),
    "Q6_K": (_q6_k, 6),
    "IQ4_NL": (_iq4_nl, 4),
    "IQ4_XS": (_iq4_xs, 4),
    "MXFP4": (_mxfp4, 4),
}
