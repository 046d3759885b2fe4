"""Compares one build of the kernels with another, on all that the matrix unit does."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from upwell_engine.kernels.interface import Attention, Batch, Kernels
from upwell_engine.kernels.quantization import Matrix, Quantized

KernelsFor = Callable[[torch.dtype, str | None], Kernels]
"""From the cache's type and the quantisation."""
Result = tuple[str, float, Tensor]
"""Its name, its tolerance, and its values."""

TOKENS, PAGE_SIZE = 150, 16
EXACT, FLOAT32, BFLOAT16 = 0.0, 1e-5, 1e-2


def first_difference(build: KernelsFor, trusted: KernelsFor) -> str | None:
    for (name, tolerance, actual), (_, _, expected) in zip(_results(build), _results(trusted), strict=True):
        if not (actual - expected).norm() <= tolerance * expected.norm():
            return name
    return None


def _results(kernels_for: KernelsFor) -> Iterator[Result]:
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 320, generator=generator) for rows in (TOKENS, 80))
    for name, tolerance, cache, quantization in [
        ("int8", EXACT, torch.bfloat16, "int8"),
        ("int4", EXACT, torch.bfloat16, "int4"),
        ("bfloat16", BFLOAT16, torch.bfloat16, None),
        ("bfloat16 in parts", FLOAT32, torch.float32, None),
    ]:
        kernels = kernels_for(cache, quantization)
        yield from _products(kernels, x, weight.bfloat16(), f"a product in {name}", tolerance)

    kernels = kernels_for(torch.bfloat16, None)
    for group in (16, 32):
        codes = torch.randint(256, (80, 320), generator=generator, dtype=torch.uint8)
        for each in (codes.view(torch.int8), codes[:, :160]):
            matrix = Quantized(each, weight[:, : 320 // group], None, (80, 320), group, group)
            yield from _products(
                kernels, x, matrix, f"a product with {matrix.bits}-bit groups of {group}", EXACT
            )

    pages, rows = -(-TOKENS // PAGE_SIZE), torch.arange(TOKENS, dtype=torch.int32)
    ends = torch.tensor([0, TOKENS], dtype=torch.int32)
    batch = Batch(rows, rows, rows, ends, ends[1:], rows[None, :pages], rows)
    cache_pages = torch.full((pages, 2, 1, PAGE_SIZE, 80), torch.nan, dtype=torch.bfloat16)
    attention = Attention(2, 1, 80, 80**-0.5, None, None, None, None, cache_pages)
    query = kernels.rope_and_store(x, attention, batch)
    yield "attention", BFLOAT16, (whole := kernels.attend(query, attention, batch))
    last = replace(batch, positions=rows[-1:], slots=rows[-1:], query_offsets=rows[:2])
    yield "attention, for one token", EXACT, kernels.attend(query[-1:], attention, last) - whole[-1:]


def _products(kernels: Kernels, x: Tensor, matrix: Matrix, name: str, tolerance: float) -> Iterator[Result]:
    weights = kernels.pack_linear(matrix)
    yield name, tolerance, (whole := kernels.linear(x, weights))
    # Batch invariance: the trusted build gives zeros here.
    for rows in (1, 9):
        yield f"{name}, for a few rows", EXACT, kernels.linear(x[:rows], weights) - whole[:rows]
