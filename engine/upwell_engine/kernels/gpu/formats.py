"""Conversions between number formats, for use inside kernels.

fp8 is E4M3. It is converted with integer operations, since most GPUs have no instruction for it.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from upwell_engine.kernels.gpu.hardware import Gpu
from upwell_engine.kernels.quantization import FP8


def readable(tensor: Tensor, gpu: Gpu) -> Tensor:
    """As `widen` takes it: fp8 goes as bytes to a GPU that has no such type."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 and gpu.capability < 90 else tensor


@triton.jit
def saturate(x, dtype: tl.constexpr):
    """float32 within `dtype`'s range. A model trained in bfloat16 can pass float16's, and inf breeds NaN."""
    if dtype == tl.float16:
        x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
    return x


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """float32 to `dtype`, where uint8 stands for fp8."""
    if dtype == tl.uint8:
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        # Round 23 bits of mantissa to 3, ties to even, and move the exponent's bias from 127 to 7.
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        # Next to 2**14, float32 counts in steps of 2**-9, as fp8's subnormals do.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 128
        result = (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)
    else:
        result = saturate(x, dtype).to(dtype)
    return result


@triton.jit
def level(code):
    """A small integer to float32. Next to 1.5 * 2**23, float32 counts in ones; a conversion is far slower."""
    return (code.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def float4_level(code):
    """`float4_levels` in float32. The same fields in a float16, whose exponent's bias is 14 more."""
    bits = code.to(tl.uint16)
    shifted = (((bits & 8) << 12) | ((bits & 7) << 9)).to(tl.uint16)
    return shifted.to(tl.float16, bitcast=True).to(tl.float32) * 32768.0


@triton.jit
def widen(x, dtype: tl.constexpr):
    """To `dtype`, where uint8 stands for fp8."""
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)
        # The same fields in a float16, whose exponent's bias is 8 more.
        shifted = (((bits & 128) << 8) | ((bits & 127) << 7)).to(tl.uint16)
        result = (shifted.to(tl.float16, bitcast=True) * 256.0).to(dtype)
    else:
        result = x.to(dtype)
    return result
