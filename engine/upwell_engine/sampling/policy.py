"""How one sequence's logits become its tokens."""

import secrets
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from upwell_engine.request import SamplingParams
from upwell_engine.sampling.logits_processor import LOWEST_TEMPERATURE, LogitsProcessor, is_typical

DRAW = np.dtype([("seed", "u8"), ("temperature", "f4"), ("top_k", "i4"), ("top_p", "f4"), ("min_p", "f4")])
GOLDEN_STEP = np.int64(0x9E3779B97F4A7C15 - 2**64)


@dataclass(slots=True)
class Policy:
    draw: bytes
    """One DRAW record, so that a step's records can be joined without a Python loop over fields."""
    prompt_length: int = 0
    logits_processor: LogitsProcessor | None = None
    prompt_logprobs: int | None = None
    logprobs: int | None = None
    candidates: int = 0
    """For a beam: how many of the best next tokens to report."""
    plain: bool = field(init=False)

    def __post_init__(self) -> None:
        is_scored = self.prompt_logprobs is not None or self.logprobs is not None
        self.plain = not (self.logits_processor or is_scored or self.candidates)


def draw_record(params: SamplingParams, choice: int) -> bytes:
    seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
    # Hashed first, so that choice 1 of seed 0 is not choice 0 of seed 1.
    stream = _mix64(np.array([seed], np.uint64)) + np.uint64(choice)
    temperature = 1 if params.temperature is None else params.temperature
    temperature = temperature if temperature >= LOWEST_TEMPERATURE else 0
    filters = max(params.top_k or 0, 0), params.top_p or 1, params.min_p or 0
    # The typical filter comes after these, so it applies them itself.
    fields = (_mix64(stream)[0], temperature, *((0, 1, 0) if is_typical(params) else filters))
    return np.array([fields], DRAW).tobytes()


def noise_keys(seeds: NDArray[np.int64], positions: NDArray[Any]) -> NDArray[np.int64]:
    """Noise depends on the seed and the position alone, so batching and preemption cannot change a draw.

    The kernels hash each key with each token, so it need only differ throughout from its neighbours.
    """
    return np.multiply(positions, GOLDEN_STEP, dtype=np.int64) + seeds


def _mix64(x: NDArray[Any]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
