"""The scales of an fp8 KV cache: the checkpoint's, or else measured on a short prompt."""

from dataclasses import replace

import torch

from upwell_engine.checkpoints.source import Source
from upwell_engine.kernels.gpu.samples import Samples
from upwell_engine.kernels.quantization import FP8_MAX
from upwell_engine.models.protocol import CacheSpec, Model

TOKENS = 64
# Real text may give larger numbers than the prompt does. fp8 is a float, so room costs it little precision.
HEADROOM = 8


def cache_scales(
    source: Source, model: Model, device: torch.device, dtype: torch.dtype, context: int
) -> list[tuple[float, float]]:
    prefixes = map(source.native.family.layer.format, range(len(model.cache_specs)))
    stored = [source.checkpoint.cache_scales(prefix) for prefix in prefixes]
    if all(stored):
        return list(filter(None, stored))
    measured = _measure(model, device, dtype, min(TOKENS, context))
    return [given or (key, value) for given, (key, value) in zip(stored, measured, strict=True)]


def _measure(model: Model, device: torch.device, dtype: torch.dtype, tokens: int) -> list[list[float]]:
    samples = Samples(device, dtype)
    ids = samples.integers([index * model.kernel_shapes.vocab_size // tokens for index in range(tokens)])
    cache = [
        torch.zeros(2, *spec.page_shape(TOKENS), dtype=dtype, device=device)
        if isinstance(spec, CacheSpec)
        else torch.zeros(1, spec.size, device=device)
        for spec in model.cache_specs
    ]
    reads, writes = samples.integers([-1]), samples.integers([-1] * (tokens - 1) + [0])
    batch = replace(samples.batch([(0, tokens)], TOKENS), ids=ids, state_reads=reads, state_writes=writes)
    model.forward(batch, cache)
    # What is not pages has no scale, which zeros stand for.
    peaks = [each.abs().amax(dim=(0, 2, 3, 4)) if each.dim() > 2 else each.new_zeros(2) for each in cache]
    largest = torch.stack([peak.float() for peak in peaks]).nan_to_num(0, 0)
    # Powers of two divide exactly, and seldom move with the last bits of what was measured.
    return (largest * HEADROOM / FP8_MAX).log2().ceil().exp2().masked_fill(largest == 0, 1).tolist()
